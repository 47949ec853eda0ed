"""Rows that count instructions: OVS's kernel datapath on emulated NICs, in a guest.

There each instruction takes one nanosecond, so the time less the idle time is the count. `outside` boots
the guest, and `inside` has the `meters` measure the `contenders`.
"""
