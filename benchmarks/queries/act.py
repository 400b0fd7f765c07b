"""One round of ten idle policies, beside `waste` for the hours that the round judges.

Policies leave ended jobs alone, and all of the large ledger's have ended. So this ledger has one day of the same fleet,
whose last jobs still run. Everything is timed in this process, with a clock that stands at the end of that day. The
round is the engine's own, with a lever and a messenger that live in memory.
"""

import hashlib
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.fleets import large_fleet
from benchmarks.fleets.large_fleet import START, TICK_SECONDS, jobs_of
from benchmarks.fleets.large_ledger import FLEET, SETTINGS, kept, large_copy
from benchmarks.harness.bench import Bench
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.table import Row, at_most, ratio, seconds
from gpuledger import ActionRound, Ledger, Period
from gpuledger.actions import registry
from gpuledger.actions.engine import Round
from gpuledger.actions.surroundings import Surroundings
from gpuledger.actions.surveys import Surveyor
from gpuledger.core.clock import Clock
from gpuledger.core.times import to_datetime
from gpuledger.ledger.catalog.migrations import FORMAT_VERSION
from tests.actions.stand_ins import Inbox, Switches

TITLE = f"{FLEET}, 10 policies"
_END = START + np.timedelta64(1, "D")
_NOW_MS = int(_END.astype(int)) * 1000
_WARN_AFTER_SECONDS = 2 * 3600
# Each policy is for the teams whose numbers end in one digit.
_POLICIES = "".join(
    f'\n[[policy]]\nname = "idle {digit}"\nwhen = "idle"\nmatch = {{ team = "team-*{digit}" }}\nenforce = true\n'
    for digit in range(10)
)
# The fleet is sampled only every five minutes.
_ACTIONS = '\n[actions]\nfresh_within = "15m"\n'


def measure(bench: Bench) -> list[Row]:
    key = hashlib.sha256(Path(large_fleet.__file__).read_bytes()).hexdigest()[:10]
    source = kept(f"running-{key}-format-{FORMAT_VERSION}", _build)
    idle_jobs = _idle_jobs()

    def time_on_copy(work: Callable[[Ledger], object], before: Callable[[Ledger], object] = _find_waste) -> float:
        with large_copy(source) as (folder, config):
            config.write_text(SETTINGS + _POLICIES + _ACTIONS)
            # This also meters again if the rules have changed, and loads what the timed call would have to import.
            before(Ledger(folder, config=config, clock=Clock(_NOW_MS)))
            ledger, started = Ledger(folder, config=config, clock=Clock(_NOW_MS)), time.perf_counter()
            work(ledger)
            return time.perf_counter() - started

    wastes, previews, rounds, next_rounds = bench.interleaved(
        {
            "waste": lambda: time_on_copy(_find_waste),
            "act": lambda: time_on_copy(lambda ledger: _require_true_warnings(ledger.act())),
            "a round": lambda: time_on_copy(lambda ledger: _require_true_warnings(_run_round(ledger))),
            "the next round": lambda: time_on_copy(_run_round, before=_run_round),
        }
    )
    return [
        Row("`waste` for the hours that a round judges", seconds(wastes)),
        Row("`act`, which says what would be done", seconds(previews)),
        Row(f"A round that checks again, and warns {len(idle_jobs)} jobs", seconds(rounds)),
        Row("The next round, in which their countdowns run", seconds(next_rounds)),
        at_most("`act` / `waste`", ratio(previews, wastes), 2),
        at_most("The round that warns / `waste`", ratio(rounds, wastes), 2),
        at_most("The next round / `waste`", ratio(next_rounds, wastes), 2),
    ]


@cache
def _idle_jobs() -> set[str]:
    """The jobs that still run, and have used none of their GPUs for long enough."""
    jobs = jobs_of(1)
    is_long = (jobs.end_tick - jobs.start_tick) * TICK_SECONDS >= _WARN_AFTER_SECONDS
    ids = [line.partition("|")[0] for line in large_fleet.sacct_lines(jobs)][1:]
    idle = np.flatnonzero((jobs.end_tick == jobs.ticks) & is_long & (jobs.working_gpus == 0))
    return {f"job {ids[job]}" for job in idle}


def _require_true_warnings(result: ActionRound) -> None:
    if (warned := {one.subject for one in result.actions if one.step == "warn"}) != _idle_jobs():
        raise BenchmarkError(f"The warnings differ from the idle jobs in {sorted(warned ^ _idle_jobs())}.")


def _find_waste(ledger: Ledger) -> None:
    ((start_ms, end_ms),) = Surveyor(ledger._settings, registry.KINDS).usage_needed([], _NOW_MS)
    ledger.waste(Period(start=to_datetime(start_ms), end=to_datetime(end_ms)))


def _run_round(ledger: Ledger) -> ActionRound:
    around = Surroundings(
        store=ledger._store,
        settings=ledger._settings,
        clock=lambda: _NOW_MS,
        kinds=registry.KINDS,
        levers=[Switches()],
        messenger=Inbox(),
        open_metered=lambda intervals: ledger._metered(*intervals),
        read_newest=list,
        require_lead=lambda: None,
    )
    return Round(around).run()


def _build(folder: Path) -> None:
    jobs, scratch = jobs_of(1), folder.parent
    (records := scratch / "sacct.psv").write_text("".join(map(_as_running, large_fleet.sacct_lines(jobs))))
    (reply := scratch / "day.json").write_bytes(large_fleet.telemetry_reply(jobs, 0))
    ledger = Ledger(folder, config=scratch / "settings.toml")
    ledger.ingest(records)
    ledger.ingest(reply)


def _as_running(line: str) -> str:
    """Rewrites the record of a job that lasts until the end of the day as that of one which still runs."""
    state, end, fields = 8, 12, line.split("|")
    if fields[end] == str(_END):
        fields[state], fields[end] = "RUNNING", "Unknown"
    return "|".join(fields)
