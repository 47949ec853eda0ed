"""Backing ports on the userspace datapath, where the switch builds and parses Geneve packets itself.

    stt0 (Geneve port) <-> our routes <-> helper bridge <-> veth pair <-> the engine

`support` sets all of this up and keeps it so. relay/receive_flows.py says why nobody else can pose as
the engine.
"""
