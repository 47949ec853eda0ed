"""STT tunnels for a stock Open vSwitch on a stock Linux kernel."""

__version__ = "0.2.0"
