"""Why a peer is not accelerated, in the operator's words."""

from typing import Final

from ovs_stt.engine.accelerator.spec import Reason

REASONS: Final = {
    Reason.NOT_ASKED: "it has not been asked yet",
    Reason.NO_ANSWER: "it does not answer on TCP 7471",
    Reason.TOO_BIG: "small STT segments get through, but full-size ones do not",
    Reason.OFF: "the setting is being turned off for it",
    Reason.NOT_LISTED: "it is outside the listed networks",
    Reason.NOT_ALLOWED: "it is outside --allow",
    Reason.IPSEC: "IPsec protects its traffic",
    Reason.NO_DEVICE: "the tunnel's device is missing, or does not carry Ethernet",
    Reason.OTHER_ROUTE: "the tunnel's UDP port is routed through another device than STT",
    Reason.NO_ROUTE: "the engine finds no route to it",
    Reason.PEER_OFF: "the setting is off there",
    Reason.PEER_NOT_LISTED: "its setting does not list this host",
    Reason.PEER_IPSEC: "it expects IPsec from this host",
    Reason.PEER_DAEMON_DOWN: "its daemon is not running",
    Reason.PEER_NO_DEVICE: "it has no tunnel of this type and UDP port on the kernel datapath",
    Reason.PEER_OTHER_ROUTE: "it routes the tunnel's UDP port through another device than STT",
    Reason.PEER_REFUSES: "it refuses, for a reason that this release does not know",
    Reason.PEER_NO_OPTION: "it cannot deliver OVN's option, so frames with that take the real tunnel",
}
