"""Joins the port vm0 of two hosts by a wire over STT, under a 64-bit key."""

from ryu.base.app_manager import RyuApp
from ryu.controller import ofp_event
from ryu.controller.handler import MAIN_DISPATCHER, set_ev_cls
from ryu.ofproto import ofproto_v1_3

from ovs_stt_controller.tunnel import Tunnel, TunnelError

KEY = 0xFEDCBA9876543210
PORT = b"vm0"
# The far end for each switch, by the address from which the switch connects.
PEERS = {"192.0.2.1": "192.0.2.2", "192.0.2.2": "192.0.2.1"}
COOKIE = 0x1234
# Above the flow with which ovs-stt's own app drops unknown keys, should it run too.
PRIORITY = 45000


class Wire(RyuApp):
    OFP_VERSIONS = (ofproto_v1_3.OFP_VERSION,)

    @set_ev_cls([ofp_event.EventOFPStateChange, ofp_event.EventOFPPortStateChange], MAIN_DISPATCHER)
    def connected_or_ports_changed(self, event):
        datapath = event.datapath
        ofproto, parser = datapath.ofproto, datapath.ofproto_parser
        # A port's number may have passed to another port.
        everywhere = {
            "table_id": ofproto.OFPTT_ALL,
            "out_port": ofproto.OFPP_ANY,
            "out_group": ofproto.OFPG_ANY,
        }
        self.change(datapath, command=ofproto.OFPFC_DELETE, cookie_mask=2**64 - 1, **everywhere)

        peer = PEERS.get(datapath.address[0])
        port = next((number for number, each in datapath.ports.items() if each.name == PORT), None)
        if peer is None or port is None:
            return
        try:
            tunnel = Tunnel(datapath, "stt0")
            self.add(datapath, parser.OFPMatch(in_port=port), tunnel.send(KEY, peer))
            self.add(datapath, tunnel.match(KEY, peer), [parser.OFPActionOutput(port)])
        except TunnelError as error:
            self.logger.error("%s: %s", datapath.address[0], error)

    def add(self, datapath, match, actions):
        apply = datapath.ofproto_parser.OFPInstructionActions(datapath.ofproto.OFPIT_APPLY_ACTIONS, actions)
        self.change(datapath, priority=PRIORITY, match=match, instructions=[apply])

    def change(self, datapath, **fields):
        datapath.send_msg(datapath.ofproto_parser.OFPFlowMod(datapath, cookie=COOKIE, **fields))
