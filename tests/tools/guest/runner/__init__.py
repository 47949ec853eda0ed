"""Run the tests marked `guest` on a Debian release's own kernel, in QEMU.

`selection` says which test belongs to which guest. `outside` is the pytest plugin on this machine. It has
a `run` boot each guest, where a second pytest works with the plugin `inside`, and replays that one's reports.
"""
