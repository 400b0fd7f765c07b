"""Accepted findings, and the findings of one workload."""

from datetime import UTC, datetime, timedelta

import pytest

from gpuledger import InputError
from tests.analysis.waste.cases import found
from tests.scenario import DAY, HOUR, START, Recording, job_table, period, stop_clock, unix

TOMORROW = (START + timedelta(days=1)).date()


def notebook(pod, start, end, card=0):
    recording = Recording().pod(
        f"a/{pod}", start, end, created_by_kind="StatefulSet", created_by_name="nb", labels={"who": "ann"}
    )
    return recording.gpu(card, start, end, f"a/{pod}", util=0)


@pytest.fixture
def idle(books):
    stop_clock(unix(12 * HOUR))
    books.configure('[telemetry]\nuser_from = ["label:who"]\n[[rate]]\nper_gpu_hour = 2')
    books.ingest(notebook("nb-0", 0, 3 * HOUR), Recording().gpu(1, 0, HOUR, "b/q", util=0))
    return books.ledger.waste().findings[0]


def test_an_accepted_finding_leaves_the_totals_until_it_is_withdrawn(books, idle):
    books.ledger.accept_waste(idle.id, until=TOMORROW, reason="Kept warm")
    report = books.ledger.waste()
    assert (report.totals["gpu_hours"], report.totals["cost"], report.checks[0]["findings"]) == (1, 2, 1)
    assert [(one.id, one.cost, one.acceptance.reason) for one in report.accepted] == [(idle.id, 6, "Kept warm")]
    assert books.ledger.waste(where="team=b").accepted == []
    books.ledger.withdraw_waste_acceptance(idle.id, reason="No longer")
    assert books.ledger.waste().totals["gpu_hours"] == 4
    assert [entry.action for entry in books.ledger.log()][-2:] == ["accept", "withdraw"]


def test_an_acceptance_covers_an_owners_new_pods_and_nothing_past_its_expiry(books, idle):
    books.ledger.accept_waste(idle.id, until=TOMORROW, reason="Kept warm")
    stop_clock(unix(2 * DAY))
    books.ingest(notebook("nb-1", 5 * HOUR, 6 * HOUR), notebook("nb-2", DAY, DAY + HOUR))
    assert found(books, period(0, DAY), where="team=a") == {}
    assert found(books, period(DAY, 2 * DAY), where="team=a") == {("held_idle", "a/nb-2"): 1}


@pytest.mark.parametrize(
    ("more_ids", "until", "reason", "error"),
    [
        (["nothing"], TOMORROW, "x", "no finding 'nothing'"),
        ([], "soon", "x", "not a date"),
        ([], START.date(), "x", "from 1 to 366 days"),
        ([], "2099-01-01", "x", "from 1 to 366 days"),
        ([], TOMORROW, " ", "reason"),
    ],
)
def test_a_bad_request_accepts_nothing(books, idle, more_ids, until, reason, error):
    with pytest.raises(InputError, match=error):
        books.ledger.accept_waste([idle.id, *more_ids], until=until, reason=reason)
    assert books.ledger.waste().accepted == []


def test_the_command_accepts_and_lists(books, idle, run):
    place = "--ledger", str(books.path), "--config", str(books.config)
    until = datetime.now(UTC).date() + timedelta(days=30)
    assert "--until" in run("waste", "--accept", idle.id, "--reason", "x", *place, expect=2).stderr
    run("waste", "--accept", idle.id, "--until", until, "--reason", "Warm", *place)
    assert "Accepted, and not counted" in run("waste", *place).stdout
    shown = run("job", "nb-0", *place).stdout
    assert idle.id in shown and "user ann, team a" in shown


def test_a_job_has_its_user_and_its_own_findings_only(books, idle):
    job = books.ledger.job("a/nb")
    assert (job.user, idle.user, job.waste) == ("ann", "ann", [idle])
    assert [one.gpu_hours for one in books.ledger.job("nb-0", period(0, HOUR)).waste] == [1]


def test_a_row_of_a_table_has_its_findings(books):
    books.ingest(job_table("1,a,2,0,3,0,ann", "2,a,2,0,3,0,bob", more="utilization,user"))
    assert [(one.subject, one.user, one.gpu_hours) for one in books.ledger.job("1").waste] == [("1", "ann", 6)]
