"""The policy for faulty nodes, on a real ledger with a stand-in scheduler. A fault comes at minute 10."""

import pytest

from gpuledger.actions.protocols import Actionable, Spared
from gpuledger.actions.unhealthy import NodePolicies
from gpuledger.core.errors import InputError
from gpuledger.model.cases import Change
from tests.actions.stand_ins import Site, Switches, idle
from tests.analysis.reliability.hardware import Node
from tests.certification.benches import toml
from tests.certification.sample_logs import dcgm_json, nccl, write
from tests.scenario import H100, MINUTE, Recording, stop_clock, unix

POLICY = '[[policy]]\nname = "bad nodes"\nwhen = "unhealthy"\nmatch = { node = "n*" }\nenforce = true\n'
NODES = [f"n{number}" for number in range(1, 9)]


class Scheduler(Switches):
    """`off` has, for each node that is out of service, the id of its case or somebody else's reason."""

    def __init__(self):
        super().__init__()
        self.repaired = {}

    def look(self, subject):
        self._call("look")
        if subject.name in self.off:
            return Spared("Somebody else has drained it.")
        return Actionable(Change(lever=self.name, action="drain it", undo="resume it", data={"name": subject.name}))

    def find_hold(self, case):
        return {None: "returned", case.id: "ours"}.get(self.off.get(case.subject.name), "theirs")

    def note_repair(self, case, repaired_ms):
        self.repaired[case.subject.name] = repaired_ms / 1000


class Fleet(Site):
    """Eight nodes of one GPU. `xids` has the code that each node's exporter shows from each minute on."""

    def __init__(self, books, settings=POLICY, **xids):
        super().__init__(books.configure(settings), NodePolicies())
        self.lever, self.xids, self._read_until = Scheduler(), xids or {"n1": {10: 79}}, 0

    def read(self, minute):
        recording, during = Recording(), (self._read_until * MINUTE, minute * MINUTE)
        for node in NODES:
            idle(recording, node, *during, None, node=node)
            codes = {0: 0} | self.xids.get(node, {})
            labels = {"UUID": f"GPU-{node}", "Hostname": node, "modelName": H100}
            recording.series(
                "DCGM_FI_DEV_XID_ERRORS",
                labels,
                lambda at, codes=codes: codes[max(since for since in codes if since * MINUTE <= at)],
                *during,
            )
        stop_clock(unix(minute * MINUTE))
        self._read_until = minute
        self.books.ingest(recording)

    def at(self, minute):
        self.read(minute)
        return self.round(minute * MINUTE)

    def repair(self, minute):
        self.xids["n1"][minute] = 0
        self.read(minute)
        self.books.ledger.repair(["n1"], note="Reseated it.")

    def certify(self, minute, use, lines):
        self.read(minute)
        log, plan = write(self.books.folder / "log", lines), self.books.folder / "plan.toml"
        keys = {"target": {"nodes": "n1", "gpus_per_node": 1}, "launcher": {"poll_seconds": 0.01}}
        keys["category"] = [{"use": use, "command": ["cat", log]}]
        plan.write_text("".join(f"{key} = {toml(value)}\n" for key, value in keys.items()))
        return self.books.ledger.certify(plan).status

    @property
    def detail(self):
        return self.result.actions[0].detail


def drained(books, **xids):
    fleet = Fleet(books, **xids)
    assert fleet.at(12) == {"node n1": "act"}
    return fleet


def test_a_node_is_drained_with_no_warning_and_returns_only_on_a_pass(books):
    fleet = Fleet(books)
    fleet.inbox.is_down = True
    assert [fleet.at(minute) for minute in (9, 12)] == [{}, {"node n1": "act"}]
    fleet.inbox.is_down = False
    assert fleet.at(13) == {"node n1": "wait"} and "gpuledger repair n1" in fleet.detail
    fleet.repair(20)
    assert fleet.at(30) == {"node n1": "wait"} and "waits to pass" in fleet.detail
    assert fleet.lever.repaired == {"n1": unix(20 * MINUTE)}
    assert fleet.certify(31, "dcgm-diag", dcgm_json()) == "passed"
    assert [fleet.at(minute) for minute in (32, 33)] == [{"node n1": "lift"}, {}]
    assert fleet.lever.applied == fleet.lever.undone == ["n1"]
    assert fleet.lever.repaired == {"n1": unix(20 * MINUTE)}, "The pass must not hide an XID from its own last minute."
    [case] = fleet.cases
    assert [step.step for step in case.steps] == ["notice", "intend", "act", "repair", "intend_undo", "lift"]
    assert (
        case.gpus == 1 and "on GPU-n1, since 2026-11-02T00:10:00Z" in case.evidence["faults"][0] and "79" in case.reason
    )
    assert fleet.inbox.codes == ["action_taken", "action_undone"]


def test_a_reboot_and_a_pass_that_did_not_test_the_fault_return_nothing(books):
    fleet = drained(books, n1={10: 48, 15: 0})
    assert fleet.at(18) == {"node n1": "wait"}
    fleet.repair(20)
    assert fleet.certify(21, "nccl-loopback-nvswitch", nccl()) == "passed"
    assert fleet.at(22) == {"node n1": "wait"} and "memory" in fleet.detail


def test_a_failed_certification_needs_another_repair_and_another_pass(books):
    fleet = drained(books)
    fleet.repair(20)
    assert fleet.certify(21, "dcgm-diag", dcgm_json(memory="Fail")) == "failed"
    assert fleet.at(22) == {"node n1": "wait"} and "gpuledger repair n1" in fleet.detail
    fleet.repair(23)
    assert fleet.at(24) == {"node n1": "wait"}
    fleet.certify(25, "dcgm-diag", dcgm_json())
    assert fleet.at(26) == {"node n1": "lift"}


def test_a_failed_certification_drains_however_old_it_is(books):
    fleet = Fleet(books, n1={})
    fleet.certify(5, "dcgm-diag", dcgm_json(memory="Fail"))
    assert fleet.round(600 * MINUTE) == {"node n1": "act"}


def test_a_stale_fault_drains_nothing(books):
    fleet = Fleet(books)
    fleet.read(12)
    assert fleet.round(28 * MINUTE) == {"node n1": "held_back"} and "too long ago" in fleet.detail
    assert fleet.at(29) == {"node n1": "act"}


@pytest.mark.parametrize(
    ("settings", "code", "steps"),
    [
        (POLICY, 13, {}),
        (POLICY + 'exempt = [{ node = "n1" }]\n', 79, {}),
        (POLICY.replace("n*", "n2"), 79, {}),
        (POLICY + 'act_after = "5m"\n', 79, {"node n1": "wait"}),
        (POLICY.replace("enforce = true\n", ""), 79, {"node n1": "act"}),
    ],
)
def test_what_is_left_alone(books, settings, code, steps):
    fleet = Fleet(books, settings, n1={10: code})
    assert fleet.at(12) == steps
    assert fleet.lever.applied == fleet.cases == []


def test_a_node_that_somebody_else_drained_is_never_ours(books):
    fleet = Fleet(books)
    fleet.lever.off["n1"] = "RMA 4711"
    assert [fleet.at(minute) for minute in (12, 13)] == [{"node n1": "held_back"}] * 2
    fleet.repair(20)
    fleet.certify(21, "dcgm-diag", dcgm_json())
    assert fleet.at(22) == {} and fleet.lever.off == {"n1": "RMA 4711"} and fleet.cases == []


def test_a_node_that_somebody_takes_over_is_theirs_until_they_return_it(books):
    fleet = drained(books)
    fleet.lever.off["n1"] = "RMA 4711"
    fleet.at(13)
    assert fleet.cases[0].stage == "undone" and fleet.lever.off == {"n1": "RMA 4711"}
    del fleet.lever.off["n1"]
    assert fleet.at(14) == {"node n1": "act"}


@pytest.mark.parametrize("by_command", [False, True])
def test_a_return_by_hand_stands_until_a_new_fault(books, use_lever, by_command):
    fleet = drained(books, n1={10: 79, 20: 48})
    if by_command:
        use_lever(fleet.lever)
        books.ledger.undo_action(fleet.cases[0].id)
    else:
        del fleet.lever.off["n1"]
        assert fleet.at(13) == {"node n1": "undo"}
    assert fleet.at(15) == {} and not fleet.lever.off
    assert fleet.at(22) == {"node n1": "act"}


def test_a_node_that_was_returned_by_hand_is_drained_when_the_same_xid_comes_back(books):
    fleet = drained(books, n1={10: 79, 20: 13, 40: 79})
    del fleet.lever.off["n1"]
    assert [fleet.at(minute) for minute in (13, 30, 42)] == [{"node n1": "undo"}, {}, {"node n1": "act"}]


def test_a_policy_that_is_no_longer_enforced_returns_nothing(books):
    fleet = drained(books)
    books.configure(POLICY.replace("true", "false"))
    fleet.repair(20)
    fleet.certify(21, "dcgm-diag", dcgm_json())
    fleet.at(22)
    assert "n1" in fleet.lever.off and fleet.findings == ["hold_left"]


def test_faults_on_over_a_quarter_of_the_fleet_trip_the_breaker_until_it_is_reset(books):
    fleet = Fleet(books, **{node: {10: 79} for node in NODES[:3]})
    fleet.read(12)
    assert [finding.code for finding in books.ledger.act().findings] == ["breaker_would_trip"]
    assert set(fleet.round(12 * MINUTE).values()) == {"held_back"}
    assert fleet.findings == ["breaker_tripped"] and not fleet.lever.off
    books.ledger.reset_breaker(reason="They are all bad.")
    assert list(fleet.at(13).values()) == ["act"] * 3


@pytest.mark.parametrize("gpus", [1, 8], ids=["of unknown size", "declared"])
@pytest.mark.parametrize("faulty", [2, 3])
def test_nodes_whose_agents_give_only_verdicts_are_of_the_breakers_fleet(books, gpus, faulty):
    inventory = '[[inventory]]\nnodes = "n[1-8]"\ngpu_model = "H100"\ngpus_per_node = 8\n'
    nodes = [Node(name).fault("xid", "xid_79", 600, 720) for name in NODES[:faulty]]
    nodes += [Node(name).checked("xid", 0, 600, 720) for name in NODES[faulty:]]
    stop_clock(unix(720))
    books.configure(POLICY + inventory * (gpus > 1)).ingest(Recording(line for node in nodes for line in node.lines))
    result = books.ledger.act()
    assert [action.gpus for action in result.actions] == [gpus] * faulty
    trips = [finding.message for finding in result.findings if finding.code == "breaker_would_trip"]
    assert [f"of the fleet's {8 * gpus}.0 GPUs" in message for message in trips] == [True] * (faulty > 2)


@pytest.mark.parametrize("rival", [False, True])
@pytest.mark.parametrize("step", range(1, 13))
def test_a_kill_or_a_second_replica_at_any_step_drains_once(books, step, rival):
    fleet, steps = Fleet(books), iter(range(1, 1000))

    def strike():
        if next(steps) == step:
            fleet.round(12 * MINUTE) if rival else pytest.fail("killed")

    fleet.read(12)
    fleet.at_step = fleet.lever.at_step = strike
    if rival:
        fleet.round(12 * MINUTE)
    else:
        with pytest.raises(pytest.fail.Exception):
            fleet.round(12 * MINUTE)
    fleet.round(15 * MINUTE)
    assert fleet.lever.applied == ["n1"] and [case.stage for case in fleet.cases] == ["applied"]


@pytest.mark.parametrize(
    ("plan", "said"),
    [(None, "Cannot read"), ('[[category]]\nuse = "dcgm-diag"\n', "would test this host in place of the node")],
)
def test_a_plan_that_cannot_test_the_node_is_an_error_and_returns_nothing(books, plan, said):
    path = books.folder / "after.toml"
    if plan:
        path.write_text(plan)
    fleet = drained(books, settings=f'{POLICY}plan = "{path}"\n')
    fleet.repair(20)
    fleet.at(21)
    assert fleet.findings == ["lever_failed"] and said in fleet.result.findings[0].message
    assert "n1" in fleet.lever.off and not books.ledger.certifications()


@pytest.mark.parametrize("state", ["reboot^", "draining@", "drained*"])
def test_the_test_waits_for_a_node_that_is_rebooting_or_off(books, monkeypatch, state):
    listed = f"n1|{state}|gpu:1|gpu|(null)|gpuledger case 1: XID 79\n".encode()
    monkeypatch.setattr("gpuledger.certification.launchers.slurm.run_client", lambda _: listed)
    (path := books.folder / "after.toml").write_text('launcher.kind = "slurm"\n[[category]]\nuse = "dcgm-diag"\n')
    fleet = drained(books, settings=f'{POLICY}plan = "{path}"\n')
    fleet.repair(20)
    assert [fleet.at(minute) for minute in (21, 22)] == [{"node n1": "certify"}, {"node n1": "wait"}]
    assert "waits until the node can run it" in fleet.detail
    assert not fleet.findings and not books.ledger.certifications()


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (POLICY.replace("node =", "team ="), "cannot go by team"),
        (POLICY.replace("n*", "*"), 'cluster = "berlin"'),
        (POLICY + 'warn_after = "1h"\n', "drained with no warning"),
        (POLICY.replace("unhealthy", "idle") + 'plan = "p.toml"\n', "plan applies only"),
    ],
)
def test_settings_that_do_not_suit_nodes_are_refused(books, settings, said):
    with pytest.raises(InputError, match=said):
        books.configure(settings).ledger.act()
