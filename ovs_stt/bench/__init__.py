"""The benchmark: STT against the bare link and VXLAN, in alternating rounds."""
