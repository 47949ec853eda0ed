"""The relay's state machine, with the test playing the switch, the database, the planner and the clock."""

import copy
import json
import random

import pytest

from ovs_stt.ovs.jsonrpc import Message, ProtocolError
from ovs_stt.relay.options import parse_options
from ovs_stt.relay.plan import Answer, HiddenBridge, Plan, PlannedPort, ShownType
from ovs_stt.relay.session import TIMEOUTS, TRANSITIONS, Event, Session, State
from ovs_stt.relay.view import View

pytestmark = pytest.mark.unit

DATABASE = "Open_vSwitch"
MONITOR = ["monid", DATABASE]
OPTIONS = [{"remote_ip": "192.0.2.2"}, {"remote_ip": "192.0.2.3"}, {"remote_ip": "nowhere"}]
SYSTEM = ShownType("system")


def interface(name, type="stt", options=OPTIONS[0]):
    return {"name": name, "type": type, "options": ["map", [list(pair) for pair in options.items()]]}


def bridge(*names):
    return {"name": "br0", "datapath_type": "", "ports": ["set", [["uuid", f"port {n}"] for n in names]]}


def new_rows(*rows):
    return {
        "Port": {f"port {row['name']}": {"new": {"interfaces": ["uuid", row["name"]]}} for row in rows},
        "Interface": {row["name"]: {"new": row} for row in rows},
    }


def write(uuid, **row):
    return {"op": "update", "where": [["_uuid", "==", ["uuid", uuid]]], "row": row}


def plan_for(specs):
    return Plan({name: PlannedPort(spec, SYSTEM) for name, spec in specs.items()})


def apply_strictly(rows, tables):
    """As the switch does, which reconnects on an update that does not fit what it has."""
    for uuid, change in tables.get("Interface", {}).items():
        assert (uuid in rows) == ("old" in change)
        if "new" in change:
            rows[uuid] = rows.get(uuid, {}) | json.loads(json.dumps(change["new"]))
        else:
            del rows[uuid]


class Peers:
    """A session and everything around it. A row's UUID is its name."""

    def __init__(self, resumed=False):
        self.switch_heard, self.database_heard, self.requests = [], [], []
        self.names, self.echoes = [], []
        self.timer = None
        self.session = Session(self, 1, Answer(0, Plan()), resumed)

    def to_client(self, text):
        self.switch_heard.append(body := json.loads(text))
        if body.get("method") == "echo":
            self.echoes.append(body["id"])

    def to_database(self, text):
        self.database_heard.append(json.loads(text))

    def to_planner(self, request):
        self.requests.append(request)

    def set_timer(self, seconds):
        self.timer = seconds

    def _say(self, receive, body):
        text = json.dumps(body)
        receive(Message(json.loads(text), text))

    def switch_says(self, method, *params, id=0):
        self._say(self.session.from_client, {"method": method, "params": list(params), "id": id})

    def database_says(self, method, *params):
        self._say(self.session.from_database, {"method": method, "params": list(params), "id": None})

    def database_replies(self, id, result):
        self._say(self.session.from_database, {"id": id, "result": result, "error": None})

    def switch_catches_up(self, echoes=None):
        for _ in range(len(self.echoes) if echoes is None else echoes):
            self._say(self.session.from_client, {"id": self.echoes.pop(0), "result": [], "error": None})

    def switch_reports(self, *operations, cfg=1):
        self.switch_says("transact", DATABASE, write("root", cur_cfg=cfg, datapath_types=[]), *operations)

    def planner_answers(self, plan=None, **more):
        request = self.requests[-1]
        plan = plan or plan_for({name: port.spec for name, port in request.wanted.ports.items()})
        self.session.on_answer(Answer(request.serial, plan, **more))

    def connect(self, *rows, locked=True):
        self.switch_says("lock", "ovs_vswitchd", id=1)
        self.database_replies(1, {"locked": locked})
        return self.monitor(*rows)

    def monitor(self, *rows):
        self.names = [row["name"] for row in rows]
        columns = {DATABASE: [{"columns": ["bridges", "datapath_types"]}]}
        self.switch_says("monitor", DATABASE, MONITOR, columns, id="snapshot")
        root = {"root": {"new": {"bridges": ["uuid", "b"], "other_config": ["map", []]}}}
        tables = {DATABASE: root, "Bridge": {"b": {"new": bridge(*self.names)}}, **new_rows(*rows)}
        self.database_replies("snapshot", tables)
        return self

    def settle(self):
        self.planner_answers()
        self.switch_catches_up()
        self.database_heard.clear()
        return self

    def add(self, *rows):
        self.names += [row["name"] for row in rows]
        changed = {"b": {"old": {"ports": []}, "new": bridge(*self.names)}}
        self.database_says("update", MONITOR, {"Bridge": changed, **new_rows(*rows)})

    def types_seen(self):
        rows = {}
        for body in self.switch_heard:
            if body.get("id") == "snapshot":
                rows = {}
                apply_strictly(rows, body["result"])
            elif body.get("method") == "update":
                apply_strictly(rows, body["params"][1])
        return {uuid: row["type"] for uuid, row in rows.items()}

    def written(self, uuid):
        """The columns of a row after the transactions that have reached the database."""
        columns = {}
        for body in self.database_heard:
            for operation in body["params"][1:] if body["method"] == "transact" else ():
                if operation.get("where") == write(uuid)["where"]:
                    columns |= operation["row"]
        return columns


@pytest.fixture
def idle():
    peers = Peers().connect(interface("stt0")).settle()
    assert peers.session.state is State.IDLE
    return peers


def test_the_table_is_whole_and_every_state_leads_to_idle():
    assert TRANSITIONS.keys() == set(State)
    assert {event for row in TRANSITIONS.values() for event in row} == set(Event)
    assert {state for state, row in TRANSITIONS.items() if Event.TIMEOUT in row} <= TIMEOUTS.keys()
    leading = {State.IDLE}
    for _ in State:
        leading |= {state for state, row in TRANSITIONS.items() if leading & {*row.values()}}
    assert leading == set(State)


def test_a_client_that_is_no_switch_is_not_meddled_with():
    peers = Peers()
    peers.switch_says("monitor_cond", DATABASE, "m", {})
    peers.database_replies(0, new_rows(interface("stt0")))
    assert [body["method"] for body in peers.database_heard] == ["monitor_cond"]
    assert [body["result"] for body in peers.switch_heard] == [new_rows(interface("stt0"))]
    assert (peers.session.state, peers.requests) == (State.PASS_THROUGH, [])


def test_a_switch_is_made_to_use_the_plain_monitor_without_the_marker_column():
    peers = Peers()
    peers.switch_says("lock", "ovs_vswitchd", id=1)
    for method in ("monitor_cond_since", "monitor_cond"):
        peers.switch_says(method, DATABASE, MONITOR, {}, id=2)
        assert peers.switch_heard.pop() == {"id": 2, "result": None, "error": "unknown method"}
    peers.monitor()
    assert [body["method"] for body in peers.database_heard] == ["lock", "monitor"]
    assert peers.database_heard[1]["params"][2] == {DATABASE: [{"columns": ["bridges"]}]}


def test_the_snapshot_waits_for_the_planner_and_later_updates_follow_it():
    peers = Peers().connect(interface("stt0"))
    peers.add(interface("vm0", ""))
    assert (peers.session.state, peers.types_seen()) == (State.HOLDING_SNAPSHOT, {})
    peers.planner_answers()
    assert peers.types_seen() == {"stt0": "system", "vm0": ""}


def test_a_late_planner_costs_the_snapshot_only_its_stt_rows():
    peers = Peers().connect(interface("stt0"), interface("vm0", ""))
    assert peers.timer == TIMEOUTS[State.HOLDING_SNAPSHOT]
    peers.session.on_timeout()
    assert (peers.session.state, peers.types_seen()) == (State.AWAITING_ENGINE, {"vm0": ""})
    assert peers.settle().types_seen() == {"stt0": "system", "vm0": ""}
    assert (peers.session.state, peers.timer) == (State.IDLE, None)


def test_a_standby_switch_asks_for_nothing_until_it_has_the_lock():
    peers = Peers().connect(interface("stt0"), locked=False)
    peers.switch_catches_up()
    assert (peers.session.state, peers.requests, peers.types_seen()) == (State.IDLE, [], {})
    peers.database_says("locked", "ovs_vswitchd")
    assert peers.settle().types_seen() == {"stt0": "system"}


def test_other_rows_cost_no_request_and_no_wait(idle):
    idle.add(interface("vm0", ""))
    idle.switch_reports(write("vm0", ofport=2))
    assert (len(idle.requests), idle.written("vm0")) == (1, {"ofport": 2})


def test_a_new_port_is_reported_only_when_the_switch_has_it(idle):
    idle.add(interface("stt1"), interface("vm0", ""))
    assert idle.types_seen() == {"stt0": "system", "vm0": ""}
    idle.switch_reports(write("vm0", ofport=2))
    idle.planner_answers(status={"stt1": {"tunnel_egress_iface": "eth0"}})
    assert idle.types_seen()["stt1"] == "system"
    assert (idle.session.state, idle.database_heard) == (State.AWAITING_SWITCH, [])
    # Its report on the update ends the wait, even ahead of the second echo.
    idle.switch_catches_up(echoes=1)
    idle.switch_reports(write("stt1", ofport=3))
    assert idle.session.state is State.IDLE
    assert idle.written("stt1") == {"status": ["map", [["tunnel_egress_iface", "eth0"]]], "ofport": 3}
    # Only the last of the two reports may end the wait of `ovs-vsctl`.
    assert ["cur_cfg" in body["params"][1]["row"] for body in idle.database_heard[-2:]] == [False, True]


def test_an_answer_to_an_older_request_ends_no_wait(idle):
    idle.add(interface("stt1"))
    idle.add(interface("stt2"))
    older = idle.requests[-2]
    idle.session.on_answer(Answer(older.serial, plan_for({n: p.spec for n, p in older.wanted.ports.items()})))
    idle.switch_catches_up()
    idle.switch_reports()
    assert (idle.session.state, idle.database_heard) == (State.AWAITING_ENGINE, [])
    assert idle.types_seen().keys() == {"stt0", "stt1"}


def test_the_planner_may_ask_to_hear_that_its_plan_is_applied(idle):
    idle.add(interface("stt1"))
    idle.planner_answers(wants_confirmation=True)
    idle.switch_reports()
    assert idle.requests[-1].applied is None
    idle.switch_catches_up()
    assert idle.requests[-1].applied.ports.keys() == {"stt0", "stt1"}
    assert (idle.session.state, idle.database_heard) == (State.AWAITING_ENGINE, [])
    idle.planner_answers(wants_confirmation=True)
    assert (idle.session.state, idle.written("root")["cur_cfg"]) == (State.IDLE, 1)


def test_a_refusal_replaces_the_switchs_own_error(idle):
    idle.add(interface("stt1"))
    idle.planner_answers(Plan(idle.session.view.answer.plan.ports, {"stt1": "stt1: no room"}))
    idle.switch_catches_up()
    idle.switch_reports(write("stt1", ofport=-1, error="unknown type stt-refused"))
    assert idle.written("stt1") == {"ofport": -1, "error": "stt1: no room", "status": ["map", []]}


def test_a_stalled_planner_holds_no_transaction(idle):
    idle.add(interface("stt1"))
    idle.switch_reports()
    assert idle.timer > TIMEOUTS[State.AWAITING_ENGINE]
    idle.session.on_timeout()
    assert (idle.session.state, idle.written("root")["cur_cfg"]) == (State.STALLED, 1)
    assert "not answering" in idle.written("stt1")["error"]
    idle.switch_reports(cfg=2)
    assert idle.written("root")["cur_cfg"] == 2
    assert idle.settle().types_seen()["stt1"] == "system"
    assert idle.session.state is State.IDLE


def test_a_hidden_bridge_reaches_the_switch_unasked(idle):
    hidden = frozenset({HiddenBridge("helper", "netdev", ())})
    idle.planner_answers(Plan(idle.session.view.answer.plan.ports, hidden_bridges=hidden))
    assert idle.session.state is State.AWAITING_SWITCH
    assert sorted(idle.types_seen().values()) == ["internal", "system"]


def test_a_canceled_monitor_releases_what_was_held_and_begins_again(idle):
    idle.add(interface("stt1"))
    idle.switch_reports()
    idle.database_says("monitor_canceled", MONITOR)
    assert (idle.session.state, idle.written("root")["cur_cfg"]) == (State.AWAITING_SNAPSHOT, 1)
    assert idle.monitor(interface("stt1")).settle().types_seen() == {"stt1": "system"}


def test_a_resumed_switch_gets_its_lost_replies_and_reads_the_database_again():
    peers = Peers(resumed=True)
    (lock,) = peers.database_heard
    peers.switch_says("transact", DATABASE, id=3)
    assert [body["id"] for body in peers.switch_heard] == [0, 1, 2, 3]
    peers.database_replies(lock["id"], {"locked": True})
    assert peers.switch_heard[-1] == {"id": None, "method": "monitor_canceled", "params": [MONITOR]}
    peers.switch_says("get_schema", DATABASE, id=4)
    assert [body["method"] for body in peers.database_heard] == ["lock", "get_schema"]
    assert peers.monitor(interface("stt0")).settle().types_seen() == {"stt0": "system"}


def test_a_switch_that_does_not_resume_is_sent_away():
    peers = Peers(resumed=True)
    assert peers.timer == TIMEOUTS[State.RESUMING]
    with pytest.raises(ProtocolError, match="did not resume"):
        peers.session.on_timeout()


def test_an_event_that_the_table_lacks_is_an_error(idle):
    with pytest.raises(ProtocolError, match="SNAPSHOT cannot happen in state IDLE"):
        idle.database_replies("snapshot", {})


@pytest.mark.parametrize("seed", range(20))
def test_events_in_any_order_end_idle_with_every_transaction_passed_on(seed):
    rng = random.Random(seed)
    peers = Peers().connect()
    reports = 0
    for step in range(100):
        has_snapshot = peers.session.state is not State.HOLDING_SNAPSHOT
        match rng.randrange(5):
            case 0:
                peers.add(interface(f"p{step}", rng.choice(["stt", ""]), rng.choice(OPTIONS)))
            case 1:
                peers.planner_answers(wants_confirmation=rng.random() < 0.5)
            case 2:
                peers.switch_catches_up(rng.randint(0, len(peers.echoes)))
            case 3 if has_snapshot:
                reports += 1
                peers.switch_reports(cfg=reports)
            case 4 if peers.timer:
                peers.session.on_timeout()
        assert "stt" not in peers.types_seen().values()
    for _ in range(3):
        peers.planner_answers()
        peers.switch_catches_up()
    assert (peers.session.state, peers.timer) == (State.IDLE, None)
    assert list(peers.types_seen().keys() ^ peers.names) == []
    assert [body["id"] for body in peers.database_heard].count(0) == reports
    assert peers.written("root")["cur_cfg"] == reports


@pytest.mark.parametrize("seed", range(5))
def test_the_switch_sees_a_consistent_table_however_late_the_engine_answers(seed):
    rng = random.Random(seed)
    view = View(1, Answer(0, Plan()))
    database, switch, earlier_wishes = {}, {}, [{}]
    for step in range(1000):
        name = rng.choice("abc")
        uuid = next((uuid for uuid, row in database.items() if row["name"] == name), None)
        row = interface(name, rng.choice(["stt", "stt", "geneve"]), rng.choice(OPTIONS))
        changes = {}
        if uuid and rng.random() < 0.3:
            changes[uuid] = {"old": database.pop(uuid)}
            uuid = None
        if uuid:
            changes[uuid] = {"old": database[uuid], "new": row}
            database[uuid] = row
        elif rng.random() < 0.8:
            changes[str(step)] = {"new": row}
            database[str(step)] = row
        tables = {"Interface": copy.deepcopy(changes)}
        view.configuration.update(tables)
        view.rewrite_update(tables)
        apply_strictly(switch, tables)
        apply_strictly(switch, view.refresh())
        assert all(row["type"] != "stt" for row in switch.values())

        wishes = {
            row["name"]: parse_options(row["name"], options).spec
            for row in database.values()
            if row["type"] == "stt" and (options := dict(row["options"][1])) != OPTIONS[2]
        }
        earlier_wishes = [*earlier_wishes[-3:], wishes]
        answered = rng.choice(earlier_wishes)
        view.answer = Answer(step, plan_for(answered))
        apply_strictly(switch, view.refresh())
        if answered is wishes:
            assert switch.keys() == database.keys()
            for uuid, row in database.items():
                shown = "system" if row["name"] in wishes else "stt-refused"
                assert switch[uuid] == (interface(row["name"], shown, {}) if row["type"] == "stt" else row)
