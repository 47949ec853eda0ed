"""Keeps the helper bridge's flows, which carry 64-bit keys into Open vSwitch's kernel datapath."""
