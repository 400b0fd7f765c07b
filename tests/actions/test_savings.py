"""The policy warns after 20 idle minutes and acts after 40. A GPU-hour costs 3, and a stop saves at most 2 hours."""

import json
from decimal import Decimal

import pytest

from gpuledger.actions import registry
from gpuledger.actions.savings import replay
from tests.actions.stand_ins import POLICY, Listed, Site, idle
from tests.analysis.waste.cases import pausing
from tests.scenario import DAY, HOUR, MINUTE, Recording, Sacct, period, stop_clock, unix

MORE = '[actions]\nsaving_cap = "2h"\nmax_fleet_ratio = 1\n[[rate]]\nper_gpu_hour = 3\n'
ON_TRIAL = POLICY.replace("true", "false") + MORE
ALL = period(0, DAY)


def notebook(pod, start, end, cards=(0, 1), util=0, namespace="lab"):
    recording = Recording().pod(
        f"{namespace}/{pod}", start, end, len(cards), created_by_kind="StatefulSet", created_by_name="nb"
    )
    for card in cards:
        idle(recording, card, start, end, f"{namespace}/{pod}", util)
    return recording


def free(start, end):
    return idle(idle(Recording(), 0, start, end, None), 1, start, end, None)


def stop_after_an_hour(books, recordings_between, settings=POLICY):
    site = Site(books.configure(settings + MORE))
    for start, end, step in ((0, 30 * MINUTE, "warn"), (30 * MINUTE, HOUR, "act")):
        stop_clock(unix(end))
        books.ingest(*recordings_between(start, end))
        assert list(site.round(end).values()) == [step]
    stop_clock(unix(DAY))
    return site


@pytest.fixture
def stopped(books):
    def until(start, end):
        recording = notebook("nb-0", start, end)
        # The pod was scheduled once, at 0.
        return [Recording(line.replace(f" {unix(start)} ", f" {unix(0)} ") for line in recording.lines)]

    return stop_after_an_hour(books, until)


def figures(table):
    return tuple(table["totals"][name] for name in ("warnings", "actions", "came_back", "gpu_hours", "cost"))


def test_a_stop_saves_until_the_cap_and_no_further_than_the_data(books, stopped):
    assert figures(books.ledger.savings(ALL).saved) == (1, 1, 0, 0, 0)
    books.ingest(free(HOUR, 6 * HOUR))
    savings = books.ledger.savings(ALL)
    assert figures(savings.saved) == (1, 1, 0, 4, 12) and savings.estimated and "at most 2h" in savings.method
    assert [(row["policy"], row["team"]) for row in savings.saved["rows"]] == [("idle", "lab")]
    assert books.ledger.savings(ALL, where="team=other").saved["rows"] == savings.would_save["rows"] == []


def test_the_savings_of_two_periods_add_up(books, stopped):
    books.ingest(free(HOUR, 6 * HOUR))
    first, second = (books.ledger.savings(period(*own)).saved for own in ((0, 2 * HOUR), (2 * HOUR, DAY)))
    assert (figures(first), figures(second)) == ((1, 1, 0, 2, 6), (0, 0, 0, 2, 6))


def test_a_saving_ends_when_the_workload_is_back(books, stopped):
    books.ingest(free(HOUR, 90 * MINUTE), notebook("nb-1", 90 * MINUTE, 6 * HOUR))
    assert figures(books.ledger.savings(ALL).saved) == (1, 1, 1, 1, 3)


def test_nothing_is_saved_by_a_stop_that_did_not_free_the_gpus(books, stopped):
    lines = notebook("nb-0", HOUR, 2 * HOUR).lines
    books.ingest(Recording(line.replace(f" {unix(HOUR)} ", f" {unix(0)} ") for line in lines), free(2 * HOUR, 6 * HOUR))
    assert figures(books.ledger.savings(ALL).saved) == (1, 1, 1, 0, 0)


def test_nothing_is_saved_by_what_was_undone(books, stopped, use_lever):
    use_lever(stopped.lever)
    books.ingest(free(HOUR, 6 * HOUR)).ledger.undo_action(stopped.cases[0].id)
    totals = books.ledger.savings(ALL).saved["totals"]
    assert (totals["actions"], totals["undone"], totals["gpu_hours"]) == (1, 1, 0)


@pytest.mark.parametrize(("limit", "again", "hours"), [(None, None, 2), (90 * MINUTE, None, 0.5), (None, 2 * HOUR, 1)])
def test_a_job_saves_no_longer_than_its_limit_or_until_it_is_submitted_again(books, limit, again, hours):
    def until(start, end):
        running = Sacct().run(7, 0, end, account="lab", state="RUNNING", limit=limit)
        return running, idle(Recording(), 0, start, end, None, hpc_job=7)

    stop_after_an_hour(books, until, POLICY.replace("namespace", "account"))
    ended = Sacct().run(7, 0, HOUR, account="lab", state="CANCELLED", limit=limit)
    books.ingest(ended.run(8, again, 6 * HOUR, account="lab") if again else ended, free(HOUR, 6 * HOUR))
    assert books.ledger.savings(ALL).saved["totals"]["gpu_hours"] == hours


@pytest.mark.parametrize("window_ms", [replay._WINDOW_MS, HOUR * 1000])
def test_a_policy_that_is_not_enforced_is_replayed(books, monkeypatch, window_ms):
    """A pause of 30 minutes gets a warning. One of 70 saves 30 minutes, and one of 5 hours saves the cap."""
    monkeypatch.setattr(replay, "_WINDOW_MS", window_ms)
    util = pausing((10, 40), (50, 120), (150, 450))
    books.configure(ON_TRIAL).ingest(notebook("nb-0", 0, 8 * HOUR, util=util), notebook("x", 0, HOUR, (2,), 0, "other"))
    savings = books.ledger.savings(ALL)
    assert figures(savings.would_save) == (3, 2, 1, 5, Decimal(15)) and savings.saved["rows"] == []


@pytest.mark.parametrize("window_ms", [replay._WINDOW_MS, HOUR * 1000])
def test_a_gap_in_the_readings_does_not_have_a_workload_stopped_twice(books, monkeypatch, window_ms):
    monkeypatch.setattr(replay, "_WINDOW_MS", window_ms)
    books.configure(ON_TRIAL).ingest(notebook("nb-0", 0, 8 * HOUR, util=lambda at: "NaN" if at == 4 * HOUR else 0))
    assert figures(books.ledger.savings(ALL).would_save) == (1, 1, 0, 4, 12)


def test_a_hold_is_counted_and_claims_no_saving(books, monkeypatch):
    monkeypatch.setitem(registry.KINDS, "over_budget", Listed("a", lifts=True))
    books.configure('[[policy]]\nname = "hold"\nwhen = "over_budget"\nmatch = { team = "lab" }\n').ingest(free(0, HOUR))
    assert figures(books.ledger.savings(ALL).would_save) == (1, 1, 0, None, None)


def test_the_command(books, run):
    books.configure(ON_TRIAL).ingest(notebook("nb-0", 0, HOUR))
    asked = "act", "saved", "--month", "2026-11", "--ledger", books.path, "--config", books.config
    shown = run(*asked).stdout
    assert "would have done" in shown and "$2.00" in shown and "These are estimates" in shown
    assert json.loads(run(*asked, "--format", "json").stdout)["would_save"]["totals"]["actions"] == 1
