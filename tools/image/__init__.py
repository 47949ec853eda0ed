"""The container image: Debian's packages and ours, unpacked into one layer. scripts/image runs it."""
