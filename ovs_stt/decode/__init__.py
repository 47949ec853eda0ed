"""Capture files, and the STT in them: the parts of `ovs-stt decode`."""
