"""The relay between ovs-vswitchd and its database.

`server` owns the sockets, and gives each client a `session`, the state machine. That edits the messages
through a `view`, which reads the database into a `configuration`. The `keeper` outlives the daemon.
"""
