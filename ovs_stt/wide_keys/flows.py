"""The helper bridge's flows, which join a key's two halves. bpf/ports/helper.h prepares the frames."""

from __future__ import annotations

import itertools
from typing import Final

from ovs_stt.engine.key_path import KeyForm
from ovs_stt.engine.spec import WIDE_KEY_ID, WIDE_KEY_OPTION
from ovs_stt.ovs import openflow as of

# The Geneve options that the bridge maps, from tun_metadata0 on.
OPTIONS: Final = (WIDE_KEY_OPTION,)

# From `enum label`: the first byte of the destination address picks the flow. Its top bit marks a probe.
_BASE, _IPV6, _FROM_THIS_HOST, _FORM_SHIFT, _LABEL_MASK = 0x02, 0x04, 0x08, 4, 0x7F

_WIDE_KEY, _OVN_PORTS = of.Field(40, 8), of.Field(41, 4)
# Source and destination. A flow touches one family only, since the kernel refuses a mask with both.
_IPV4_ENDS, _IPV6_ENDS = (of.TUN_SRC, of.TUN_DST), (of.TUN_IPV6_SRC, of.TUN_IPV6_DST)

_JOIN_KEY: Final = {
    KeyForm.TUN_ID: of.move(of.PKT_MARK, of.TUN_ID, 32, to_bit=32),
    KeyForm.OPTION: of.move(of.TUN_ID, _WIDE_KEY, 32)
    + of.move(of.PKT_MARK, _WIDE_KEY, 32, to_bit=32)
    + of.load(WIDE_KEY_ID, of.TUN_ID),
}


def _flow(form: KeyForm, ipv6: bool, from_this_host: bool) -> of.FlowEntry:
    label = _BASE | form << _FORM_SHIFT | _IPV6 * ipv6 | _FROM_THIS_HOST * from_this_host
    source, destination = _IPV6_ENDS if ipv6 else _IPV4_ENDS
    addresses = of.move(source, destination, source.bits)
    if not from_this_host:
        addresses = of.push(destination) + addresses + of.pop(source)
    match = of.ETH_DST.masked(bytes([label]) + bytes(5), bytes([_LABEL_MASK]) + bytes(5))
    return of.FlowEntry(
        0xFFFF, match, _JOIN_KEY[form] + addresses + of.load(0, of.PKT_MARK) + of.output(of.INGRESS)
    )


FLOWS: Final = tuple(itertools.starmap(_flow, itertools.product(KeyForm, (False, True), (False, True))))
