"""A real Prometheus, read on a schedule."""

import os
import signal
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta

import psutil
import pytest

import gpuledger
from gpuledger.api.schedule import PeriodicRun
from gpuledger.pipeline.derive.remeter import remeter
from gpuledger.pipeline.ingest import commit
from tests.pipeline.fleets import accounts, period_of, read, small_fleet
from tests.pipeline.splits import sender_of
from tests.pipeline.stand_in import Response, forward, stand_in
from tests.scenario import START
from tests.schedule.helpers import by_name, one_round, running, series, stored_bytes, until
from tests.testbed import prometheus
from tests.testbed.servers import _free_address

TODAY = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
# It crosses two midnights, and so is read in three windows or more.
FLEET = small_fleet(TODAY - timedelta(days=3, hours=2), hours=28, nodes=2)
PERIOD = period_of(FLEET)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with prometheus(tmp_path_factory.mktemp("periodic")) as server:
        server.load_fleet(FLEET, stale_markers=True)
        yield server


@pytest.fixture(scope="module")
def uninterrupted(server, tmp_path_factory):
    return read(tmp_path_factory.mktemp("uninterrupted"), server.url, PERIOD)


def source(url, more=""):
    return f'[schedule]\nlook_back = "5d"\n[[source]]\nname = "prom"\nurl = "{url}"\nretries = 0\n{more}\n'


def after(**length):
    return (PERIOD.start + timedelta(**length) - START).total_seconds()


def samples_in(ledger):
    return sum(ingest.samples for ingest in ledger.ingests())


def test_a_service_that_is_killed_and_restarted_gives_the_ledger_of_one_run(server, uninterrupted, books):
    open_until = [(PERIOD.start + timedelta(hours=3)).timestamp()]

    def answer(request):
        return None if request.reads_at > open_until[0] else forward(server, request)

    def serve_until(condition, ending):
        flags = ["--listen", _free_address(), "--ledger", books.path, "--config", books.config]
        with (books.folder / "log").open("ab") as log:
            service = subprocess.Popen([sys.executable, "-m", "gpuledger", "serve", *flags], stdout=log, stderr=log)
        try:
            until(lambda: service.poll() is not None or condition())
            assert service.poll() is None, (books.folder / "log").read_text()
            service.send_signal(ending)
            return service.wait(60)
        finally:
            service.kill()
            service.wait()

    def files():
        return len(list(books.path.glob("readings/*/*")))

    with stand_in(answer) as proxy:
        ledger = books.configure(source(proxy.url)).ledger
        # Between two windows, with requests under way.
        serve_until(ledger.ingests, signal.SIGKILL)
        assert [ingest.status for ingest in ledger.ingests()] == ["incomplete"]
        assert 0 < samples_in(ledger) < samples_in(uninterrupted) / 4
        # As soon as a window's first file is written, which is before its commit.
        open_until[0], before = (PERIOD.start + timedelta(hours=27)).timestamp(), files()
        serve_until(lambda: files() > before, signal.SIGKILL)
        open_until[0] = float("inf")
        ending = serve_until(lambda: by_name(PeriodicRun(ledger).status())["prom"].state == "ok", signal.SIGTERM)
    assert ending == 0
    assert accounts(ledger, PERIOD) == accounts(uninterrupted, PERIOD)
    assert ledger.verify(deep=True).ok


def test_rounds_and_downtime_give_the_same_ledger_in_one_ingest_a_day(server, uninterrupted, books, set_clock):
    books.configure(source(server.url))
    for minutes in (60, 65, 70, 133, 138, 143, 30 * 60):
        set_clock(after(minutes=minutes))
        task = one_round(books)["prom"]
        assert task.state == "ok"
        if minutes < 200:
            assert timedelta(minutes=15) <= task.last_success - task.data_until <= timedelta(minutes=20)
    assert [finding.code for finding in task.findings] == ["source_silent"]
    assert accounts(books.ledger, PERIOD) == accounts(uninterrupted, PERIOD)
    assert [ingest.status for ingest in books.ledger.ingests()] == ["complete"] * 3
    assert samples_in(books.ledger) < 1.02 * samples_in(uninterrupted)


def test_a_stop_in_the_middle_of_a_window_commits_none_of_it(server, uninterrupted, books, monkeypatch):
    def stop_in_the_second(transaction, cluster, changes, progress):
        if books.ledger.ingests():
            periodic._runner._context.stop_signal.set()
        remeter(transaction, cluster, changes, progress)

    periodic = PeriodicRun(books.configure(source(server.url)).ledger)
    with monkeypatch.context() as patched:
        patched.setattr(commit, "remeter", stop_in_the_second)
        assert periodic.once().tasks[0].state == "waiting"
    assert books.ledger.ingests()[0].end == PERIOD.start + timedelta(hours=2, minutes=5)
    assert books.ledger.verify(deep=True).ok
    one_round(books)
    assert accounts(books.ledger, PERIOD) == accounts(uninterrupted, PERIOD)


def test_a_large_ledgers_rounds_run_in_a_process_of_low_priority_that_a_stop_ends(server, uninterrupted, books):
    open_until, senders = [(PERIOD.start + timedelta(hours=3)).timestamp()], {}

    def answer(request):
        if not senders and (sender := sender_of(request, [child.pid for child in psutil.Process().children()])):
            senders[sender] = sender.nice()
        return None if request.reads_at > open_until[0] else forward(server, request)

    with stand_in(answer) as proxy:
        ledger = books.configure(source(proxy.url)).ledger
        with running(ledger, apart_from_rows=0) as periodic:
            until(ledger.ingests, 300)
            assert periodic.is_ingesting
        assert not periodic.is_ingesting
        ((sender, niceness),) = senders.items()
        assert niceness == min(19, os.nice(0) + 10) and not sender.is_running()
        assert [ingest.status for ingest in ledger.ingests()] == ["incomplete"]
        open_until[0] = float("inf")
        tasks = by_name(PeriodicRun(ledger, apart_from_rows=0).once())
    assert [task.state for task in tasks.values()] == ["ok", "ok"] and "compaction" in tasks
    assert [finding.code for finding in tasks["prom"].findings] == ["source_silent"]
    assert timedelta(0) < PERIOD.end - tasks["prom"].data_until <= timedelta(minutes=5)
    assert accounts(ledger, PERIOD) == accounts(uninterrupted, PERIOD) and ledger.verify().ok


def test_a_retracted_day_is_not_read_again_and_a_later_ingest_by_hand_skips_nothing(server, books, set_clock):
    books.configure(source(server.url))
    set_clock(after(minutes=60))
    first_until = one_round(books)["prom"].data_until
    books.ledger.retract(1)
    set_clock(after(minutes=110))
    books.ledger.ingest(server.url, gpuledger.Period(start=PERIOD.start + timedelta(minutes=100)))
    one_round(books)
    retracted, _, resumed = books.ledger.ingests()
    assert (retracted.status, resumed.status, resumed.start) == ("retracted", "complete", first_until)


def test_failing_and_hanging_sources_stop_neither_the_others_nor_a_stop(server, uninterrupted, books):
    with stand_in(lambda request: None) as silent, stand_in(lambda request: Response(status=401)) as locked:
        others = f'[[source]]\nname = "silent"\nurl = "{silent.url}"\n[[source]]\nname = "locked"\nurl = "{locked.url}"'
        books.configure(source(server.url, others))
        with running(books.ledger) as periodic:
            until(lambda: [task.state for task in periodic.status().tasks[:3]] == ["ok", "waiting", "failing"])
            assert accounts(books.ledger, PERIOD) == accounts(uninterrupted, PERIOD)
            assert "bearer_token_file" in by_name(periodic.status())["locked"].last_error
            text = periodic.metrics()
        assert silent.requests
        assert "silent" not in [thread.name for thread in threading.enumerate()]
    assert by_name(periodic.status())["silent"].failures == 0
    assert series(text, "task_up").items() >= {("prometheus", "prom"): 1, ("prometheus", "locked"): 0}.items()
    assert ("prometheus", "silent") not in series(text, "task_up")
    assert series(text, "task_failures_total")["prometheus", "locked"] == 1
    behind = (datetime.now(UTC) - PERIOD.end).total_seconds()
    assert series(text, "ingest_lag_seconds") == {("prometheus", "prom"): pytest.approx(behind, abs=600)}


def test_secrets_are_read_each_round_and_kept_nowhere(server, books, monkeypatch, set_clock, caplog):
    def answer(request):
        given = request.headers["Authorization"], request.headers["X-Key"], request.headers["X-Scope-OrgID"]
        good = given == ("Bearer second-secret", "header-secret", "a")
        return forward(server, request) if good else Response(repr(given).encode(), 403)

    set_clock(after(minutes=60))
    monkeypatch.setenv("KEY", "header-secret")
    (books.folder / "token").write_text("first-secret\n")
    with stand_in(answer) as proxy:
        more = 'every = "1s"\nbearer_token_file = "token"\nheader_envs = { X-Key = "KEY" }\ntenant = "a"'
        with running(books.configure(source(proxy.url, more)).ledger) as periodic:
            assert "403" in until(lambda: periodic.status().tasks[0].last_error)
            (books.folder / "token").write_text("second-secret\n")
            until(lambda: periodic.status().tasks[0].state == "ok")
    assert "403" in caplog.text
    assert b"-secret" not in stored_bytes(books) + (caplog.text + repr(periodic.status())).encode()


def test_one_of_two_services_runs_the_schedule_and_the_other_takes_over(books):
    with stand_in(lambda request: Response(status=401)) as locked:
        books.configure(source(locked.url))
        with running(books.ledger) as first, running(books.ledger) as second:
            until(lambda: second.status().tasks[0].failures)
            assert (first.status().role, second.status().role, len(locked.requests)) == ("running", "standby", 1)
            with pytest.raises(gpuledger.InputError, match="Another process"):
                one_round(books)
            first.stop()
            until(lambda: second.status().tasks[0].failures == 2)
            assert second.status().role == "running"
