"""The protocols of Open vSwitch: JSON-RPC, database values, control sockets and OpenFlow."""
