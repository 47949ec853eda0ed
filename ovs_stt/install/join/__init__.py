"""Sets a host's bridge up for our controller, and finds out whether the controller takes it."""

from ovs_stt.install.join.answer import wait_for_controller
from ovs_stt.install.join.bridge import join
from ovs_stt.install.join.membership import Certificates, Membership, Target

__all__ = ["Certificates", "Membership", "Target", "join", "wait_for_controller"]
