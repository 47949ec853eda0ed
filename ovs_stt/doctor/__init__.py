"""The checks of `ovs-stt doctor`."""
