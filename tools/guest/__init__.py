"""QEMU guests with the kernel, Open vSwitch and Python of a Debian release. They need a checkout.

A `Root` holds a release's files, fetched through an `archive`. A `Machine` boots it and runs one command.
"""
