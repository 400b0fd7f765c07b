import json

import pytest

import gpuledger
from gpuledger import InputError, Period
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.query import rollups
from gpuledger.ledger.store import Store
from tests.books.months import NOVEMBER, OCTOBER, RATE, amounts, errors, jobs
from tests.scenario import DAY, HOUR, Books, Recording, Sacct, period
from tests.web.conftest import Served, serving

WHY = {"reason": "Wrong account"}


@pytest.fixture
def october(books):
    """Open, with 20.00 + 6.00 for a and 10.00 for b."""
    return books.configure(RATE).ingest(jobs("1 a 1 10-05 10", "2 a 1 10-07 3", "3 b 1 10-06 5"))


def costs(books, during=OCTOBER):
    return books.column("cost", during=during)


def adjustments(books, month="2026-11"):
    lines = books.ledger.statement(month).lines
    return [(line.team, line.cause, str(line.amount)) for line in lines if line.kind == "adjustment"]


def test_a_moved_job_is_the_new_teams_everywhere_at_its_rate(october):
    october.configure(
        'rate = [{ per_gpu_hour = 2 }, { per_gpu_hour = 1, match = { team = "b" } }]\n'
        'budget = [{ team = "b", amount = 100 }]'
    )
    ledger = october.ledger
    assert ledger.reassign("2", team="b", dry_run=True, **WHY).outcome == "would_reassign"
    assert costs(october) == {"a": "26.00", "b": "5.00"}
    done = ledger.reassign("2", team="b", **WHY)
    assert [(row.team, row.before, row.after) for row in done.rows] == [("a", 6, 0), ("b", 0, 3)]
    assert costs(october) == amounts(ledger.statement("2026-10")) == {"a": "20.00", "b": "8.00"}
    assert october.column("cost", "day", during=OCTOBER, where="team=b") == {"2026-10-06": "5.00", "2026-10-07": "3.00"}
    assert [one.workload for one in ledger.statement("2026-10", team="b").teams[0].top_workloads] == ["3", "2"]
    assert ledger.budget("2026-10").rows[0]["spent"] == 8
    note = "2 was moved to b (reassignment 1): Wrong account."
    assert (ledger.job("2").team, ledger.job("2").findings[0].message) == ("b", note)
    assert note in ledger.explain(team="b").steps
    assert [entry.subject for entry in ledger.log() if entry.action == "reassign"] == ["2"]


def test_a_repeat_does_nothing_and_an_undo_goes_back_one_step(october):
    ledger = october.ingest(jobs("4 c 1 10-09 1")).ledger
    outcomes = [ledger.reassign("2", team=team, **WHY) for team in "bbc"]
    assert [(one.outcome, one.id) for one in outcomes] == [("reassigned", 1), ("unchanged", 1), ("reassigned", 2)]
    assert [ledger.undo_reassignment(2, **WHY).outcome for _ in range(2)] == ["undone", "unchanged"]
    assert costs(october) == {"a": "20.00", "b": "16.00", "c": "2.00"}
    ledger.undo_reassignment(1, **WHY)
    assert costs(october) == {"a": "26.00", "b": "10.00", "c": "2.00"}
    assert len([entry for entry in ledger.log() if entry.action == "reassign"]) == 4


def test_a_closed_month_gets_one_adjustment_and_its_undo_another(october):
    frozen = october.ledger.close("2026-10").statement
    ledger = october.ingest(jobs("4 a 1 10-09 1")).ledger
    assert {row.statement for row in ledger.reassign("2", team="b", **WHY).rows} == {"2026-11"}
    moved = [("a", "data", "2.00"), ("a", "reassignment", "-6.00"), ("b", "reassignment", "6.00")]
    assert adjustments(october) == moved
    line = ledger.statement("2026-11", team="b").lines[0]
    assert line.description.endswith("H100 (2: Wrong account)")
    assert any("reassigned" in step for step in ledger.explain(line.id).steps)
    assert ledger.close("2026-11").outcome == "closed"
    assert adjustments(october, "2026-12") == []
    ledger.undo_reassignment(1, reason="It was right")
    assert adjustments(october, "2026-12") == [("a", "reassignment", "6.00"), ("b", "reassignment", "-6.00")]
    assert ledger.statement("2026-10") == frozen
    assert ledger.explain(frozen.lines[1].id).totals["cost"] == 10


@pytest.mark.parametrize("idle", ["shared", "platform"])
def test_a_refund_from_a_pool_costs_no_other_team(books, idle):
    books.configure(
        f'billing.idle = "{idle}"\npool = [{{ amount = 300, month = "2026-10" }}]\n'
        'budget = [{ team = "a", gpu_hours = 100 }]'
    )
    ledger = books.ingest(jobs("1 a 1 10-05 5", "2 a 1 10-07 5", "3 b 1 10-06 20")).ledger
    ledger.reassign("2", refund=True, reason="Outage")
    statement = ledger.statement("2026-10")
    assert amounts(statement) == {"a": "50.00", "b": "200.00", "(platform)": "50.00"}
    assert [(one.held_gpu_hours, one.amount) for one in statement.lines if "refunded" in one.description] == [(5, 0)]
    assert (ledger.job("2").team, ledger.job("2").totals["cost"]) == ("a", 0)
    assert ledger.budget("2026-10").rows[0]["spent"] == 5


def test_a_job_moves_to_a_grant_of_its_team_within_the_grants_dates(october):
    october.configure(
        RATE + 'cost_centre = [{ team = "a", name = "NSF", match = { user = "ann" }, from = 2026-10-06 }, '
        '{ team = "a", name = "core" }]'
    )
    ledger = october.ledger
    ledger.close("2026-10")
    for job, says in (("1", "a has no grant or cost centre 'NSF' on 2026-10-05"), ("3", "b has no grant")):
        with pytest.raises(InputError, match=says):
            ledger.reassign(job, grant="NSF", **WHY)
    assert [ledger.reassign("2", grant="NSF", **WHY).outcome for _ in range(2)] == ["reassigned", "unchanged"]
    assert amounts(ledger.statement("2026-11"), by="cost_centre") == {"NSF": "6.00", "core": "-6.00"}
    assert october.column("cost", "cost_centre", during=OCTOBER) == {"NSF": "6.00", "core": "20.00", None: "10.00"}


def test_with_a_period_only_that_part_moves(books):
    books.configure(RATE).ingest(jobs("1 a 1 10-31 72", "2 b 1 10-06 5"))
    books.ledger.reassign("1", Period(start="2026-11-02", end="2026-11-03"), team="b", **WHY)
    assert (costs(books), costs(books, NOVEMBER)) == ({"a": "48.00", "b": "10.00"}, {"a": "48.00", "b": "48.00"})


def test_usage_that_no_rule_matches_can_be_given_a_team(october):
    october.configure(RATE + 'team = [{ name = "a", match = { team = "a" } }]')
    assert errors(october.ledger.close("2026-10")) == ["unmapped_usage"]
    october.ledger.reassign("3", team="a", **WHY)
    assert october.ledger.close("2026-10").statement.total == 36


def test_an_array_and_a_requeued_job_move_whole_and_a_reused_id_is_refused(books):
    records = Sacct().run("7_1", 0, HOUR, raw=8).run("7_2", 0, HOUR, raw=7).run(20, 0, HOUR, account="b")
    records.run(9, HOUR, 2 * HOUR, state="REQUEUED").run(9, 3 * HOUR, 4 * HOUR)
    records.run(11, HOUR, 2 * HOUR).run(11, DAY, DAY + 3 * HOUR)
    ledger = books.configure(RATE).ingest(records).ledger
    assert [ledger.reassign(name, team="b", **WHY).runs for name in ("7", "9")] == [2, 2]
    with pytest.raises(InputError, match="2 workloads are called '11'"):
        ledger.reassign("11", team="b", **WHY)
    ledger.reassign("11", period(DAY, 2 * DAY), team="b", **WHY)
    assert books.held() == {"a": 1, "b": 8}


def test_an_owners_pods_move_and_a_shared_name_is_refused(books):
    recording = Recording()
    pods = [("a/x-0", "PyTorchJob"), ("a/x-1", "PyTorchJob"), ("a/x-run", "Job"), ("b/x-0", "PyTorchJob")]
    for card, (pod, kind) in enumerate(pods):
        recording.pod(pod, 0, 3 * HOUR, uid=f"u{card}", created_by_kind=kind, created_by_name="x")
        recording.gpu(card, 0, 3 * HOUR, pod, util=0, power=60)
    ledger = books.configure(RATE).ingest(recording).ledger
    for name, choices in (("PyTorchJob/x", "a/x and b/x|a/x, b/x"), ("a/x", "a/Job/x.*a/PyTorchJob/x")):
        with pytest.raises(InputError, match=choices):
            ledger.reassign(name, team="b", **WHY)
    assert [one.code for one in ledger.reassign("a/PyTorchJob/x", team="b", **WHY).findings] == ["not_finished"]
    assert books.held() == books.held(model="active") == {"a": 3, "b": 9}
    wasted = {(one.subject, one.team) for one in ledger.waste(period(0, DAY)).findings if one.code == "held_idle"}
    assert {("a/PyTorchJob/x", "b"), ("a/x-run", "a")} <= wasted


@pytest.mark.parametrize("model", ["held", "effective"])
def test_rollups_give_a_moved_workload_what_the_hourly_rows_give(books, monkeypatch, model):
    monkeypatch.setattr(rollups, "FEWEST_ROWS", 1)
    books.configure(RATE + f'billing.model = "{model}"')
    recording = Recording()
    for card, pod in enumerate(("a/x", "a/y", "b/z")):
        recording.gpu(card, 0, 6 * HOUR, pod, step=120, util=50, occupancy=0.5)
    books.ingest(recording).ledger.reassign("x", team="b", **WHY)
    with Store(books.path).read() as snapshot:
        assert snapshot.catalog.files(FileKind.ROLLUPS)
    hours = 6 if model == "held" else 3
    assert books.column("billed") == {"a": hours, "b": 2 * hours}


def test_a_pod_that_only_labels_named_stays_moved_when_its_record_arrives(books):
    books.configure(RATE).ingest(Recording().gpu(0, 0, HOUR, "a/x").gpu(1, 0, HOUR, "b/y"))
    books.ledger.reassign("x", team="b", **WHY)
    books.ingest(Recording().pod("a/x", 0, HOUR).pod("a/x", DAY, DAY + HOUR, uid="later"))
    assert books.held() == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("name", "options", "says"),
    [
        ("2", {"team": "bb"}, "No team is called 'bb'"),
        ("2", {"team": "a"}, "a pays for 2 already"),
        ("2", {"team": "b", "refund": True}, "Say who is to pay"),
        ("2", {"team": "(platform)"}, "refund it"),
        ("99", {"refund": True}, "no workload '99'"),
        ("2", {"refund": True, "period": NOVEMBER}, "held no GPU in this period"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_stored(october, name, options, says):
    with pytest.raises(InputError, match=says):
        october.ledger.reassign(name, **options, **WHY)
    with pytest.raises(InputError, match="no reassignment 1"):
        october.ledger.undo_reassignment(1, **WHY)


@pytest.mark.embedded
@pytest.mark.usefixtures("new_shared_ledger")
def test_it_survives_a_rename_a_backup_a_move_to_postgresql_and_a_new_ingest(october, tmp_path, shared_storage):
    ledger, moved = october.ledger, {"a": "20.00", "b": "16.00"}
    ledger.reassign("2", team="b", **WHY)
    ledger.rename_cluster(ledger.job("2").cluster, "lab")
    ledger.backup(tmp_path / "backup")
    restored, (url, files) = gpuledger.Ledger(tmp_path / "restored"), shared_storage.place()
    restored.restore(tmp_path / "backup")
    restored.move(url, files=files)
    shared = Books(tmp_path / "shared", RATE, url)
    assert costs(october) == costs(shared) == moved
    assert shared.ledger.reassign("1", refund=True, **WHY).id == 2
    assert costs(shared) == moved | {"a": "0.00"}
    ledger.retract(1)
    october.ingest(jobs("2 a 1 10-07 1"), cluster="other")
    october.ingest(jobs("2 a 1 10-07T00:10 3"), cluster="lab")
    assert costs(october) == {"a": "2.00", "b": "6.00"}


def test_the_service_lets_only_admins_reassign_and_tenants_see_the_move_at_once(october):
    tokens = {team: october.ledger.create_token(team=team)[1] for team in "ab"}
    tokens["admin"] = october.ledger.create_token(admin=True)[1]
    with serving(october.ledger) as url:
        site, body = Served(october, tokens, url), {"workload": "2", "team": "b", **WHY}
        assert site.get("b", "report")["totals"]["cost"] == "10.00"
        for caller, status in (("a", 403), ("admin", 200)):
            with site.client(caller) as client:
                assert client.post("/api/v1/reassign", json=body).status_code == status
        assert site.get("b", "report")["totals"]["cost"] == "16.00"
        assert site.get("b", "job", name="2")["findings"][0]["code"] == "reassigned"
        site.get("a", "job", 404, name="2")


def test_the_command(october, run):
    common = "--reason", "Wrong account", "--ledger", october.path, "--config", october.config
    assert "2 (1 run) is moved to b. This is reassignment 1." in run("reassign", "2", "--team", "b", *common).stdout
    assert json.loads(run("reassign", "--undo", "1", "--format", "json", *common).stdout)["outcome"] == "undone"
    assert isinstance(october.ledger.undo_reassignment(1, **WHY), gpuledger.ReassignResult)


def test_a_refund_warns_of_a_credit_for_usage_that_includes_the_workload(books):
    ledger = books.configure(RATE).ingest(jobs("1 a 1 10-05 10", "2 a 1 10-06 10")).ledger
    ledger.credit("a", 5, month="2026-10", where="day=2026-10-05", reason="A bad node")
    ledger.credit("a", 3, month="2026-10", reason="Goodwill")
    assert ledger.reassign("2", refund=True, **WHY).findings == []
    (warning,) = ledger.reassign("1", refund=True, **WHY).findings
    assert (warning.code, warning.message[:21]) == ("credited_already", "Credit 1 gave a $5.00")
