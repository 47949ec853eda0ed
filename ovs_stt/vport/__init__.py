"""The Open vSwitch adapter: makes `type=stt` real on an unmodified switch.

The adapter runs two things side by side. The relay (the package `relay`) is on the event loop, and says
what the database wants. The planner is in a worker thread: it applies that to the engine, has `kernel` and
`userspace` back the flow ports, and answers with what the switch may be shown.
"""

from ovs_stt.vport.adapter import Adapter
from ovs_stt.vport.removal import cleanup

__all__ = ["Adapter", "cleanup"]
