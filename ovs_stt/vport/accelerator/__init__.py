"""Carries the switch's ordinary Geneve and VXLAN ports over STT. See docs/accelerator.md."""

from ovs_stt.vport.accelerator.setting import SETTING, parse_networks

__all__ = ["SETTING", "parse_networks"]
