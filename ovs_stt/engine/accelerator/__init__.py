"""Carries the large TCP frames of the host's VXLAN and Geneve devices as STT. See docs/accelerator.md."""
