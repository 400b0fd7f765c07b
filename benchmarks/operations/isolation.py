"""Fault isolation on simulated fleets: how many tests it needs, what it catches, and the engine's own time."""

import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from unittest.mock import patch

from benchmarks.harness.bench import Bench
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.table import Row
from gpuledger import Ledger
from gpuledger.certification.grouping import even_parts, screening_groups
from gpuledger.certification.launchers.protocol import Launch, Observation, Workload
from tests.certification.fleets import fleet, isolate, with_faults

TITLE = "simulated fleets of 232 and 4,096 nodes"
FLEETS = 1000


def measure(bench: Bench) -> list[Row]:
    chance = random.Random(1)
    rows = [*_persistent(chance, None), *_persistent(chance, 18)]
    rows += [_intermittent(chance, repeats, others) for others in (0, 5) for repeats in (1, 2, 4)]
    return [*rows, _own_time(chance, "diagnose"), _own_time(chance, "node")]


def _persistent(chance: random.Random, rack_size: int | None) -> list[Row]:
    nodes, tests, rounds, plain = fleet(232, rack_size), [], [], []
    for _ in range(FLEETS):
        bad = set(chance.sample(list(nodes), 5))
        search = isolate(nodes, with_faults(bad))
        if set(search.diagnosis.faulty) != bad or search.diagnosis.cleared != set(nodes) - bad:
            raise BenchmarkError(f"Isolation found faults in {sorted(search.diagnosis.faulty)}, for {sorted(bad)}.")
        tests.append(search.tests)
        rounds.append(len(search.rounds))
        plain.append(1 + sum(_plain_bisection(group, bad) for group in screening_groups(nodes)))
    fleet_name = f"5 bad of 232, {f'in racks of {rack_size}' if rack_size else 'no racks'}"
    return [
        Row(f"{fleet_name}: mean tests (most)", f"{mean(tests):.1f} ({max(tests)})", "under 45", mean(tests) < 45),
        Row(f"{fleet_name}: most rounds", str(max(rounds)), "at most 7", max(rounds) <= 7),
        Row(f"{fleet_name}: mean tests, testing both halves", f"{mean(plain):.1f}"),
    ]


def _plain_bisection(group: Sequence[str], bad: set[str]) -> int:
    """Both halves of each failed group, down to two nodes, and then each of those beside a healthy one."""
    if bad.isdisjoint(group):
        return 1
    return 1 + (len(group) if len(group) <= 2 else sum(_plain_bisection(half, bad) for half in even_parts(group, 2)))


def _intermittent(chance: random.Random, repeats: int, others: int) -> Row:
    nodes, caught, wrong, tests = fleet(232), 0, 0, 0
    for _ in range(FLEETS):
        flaky, *bad = chance.sample(list(nodes), 1 + others)
        search = isolate(nodes, with_faults(bad, [flaky], chance), repeats)
        caught += flaky in search.diagnosis.faulty
        wrong += not set(search.diagnosis.faulty) <= {flaky, *bad}
        tests += search.tests
    found = f"{caught / FLEETS:.1%}; {wrong / FLEETS:.1%}; {tests / FLEETS:.0f}"
    return Row(
        f"One fails half its tests, {others} always, iterations = {repeats}: caught; good node blamed; tests", found
    )


class _Instant:
    """A launcher whose tests take no time."""

    def __init__(self, bad: set[str]) -> None:
        self._bad = bad

    def fleet(self) -> None: ...

    def leader(self, launch: Launch) -> str:
        return launch.nodes[0]

    def start(self, launch: Launch, workload: Workload) -> None: ...

    def observe(self, launches: Sequence[Launch]) -> list[Observation]:
        now_ms = time.time_ns() // 1_000_000
        return [Observation("exited", now_ms, now_ms, int(not self._bad.isdisjoint(one.nodes))) for one in launches]

    def stop(self, launches: Sequence[Launch]) -> None: ...


def _own_time(chance: random.Random, scale: str) -> Row:
    """A whole run, from reading the plan to its last write to the ledger."""
    bad = set(chance.sample(list(fleet(4096)), 80))
    with tempfile.TemporaryDirectory() as folder:
        (plan := Path(folder, "plan.toml")).write_text(
            f'target.nodes = "n[0000-4095]"\n[[category]]\nuse = "command"\ncommand = ["-"]\nscale = "{scale}"\n'
        )
        with patch("gpuledger.certification.runs.launcher_for", return_value=_Instant(bad)):
            began, cpu_began = time.perf_counter(), time.process_time()
            (workflow,) = Ledger(Path(folder, "ledger")).certify(plan).workflows
            wall, cpu = time.perf_counter() - began, time.process_time() - cpu_began
    if set(workflow.failed_nodes) != bad:
        raise BenchmarkError(f"At scale {scale}, the engine failed other nodes than the bad ones.")
    rounds = workflow.jobs[-1].round
    measure = f"80 bad of 4,096, scale {scale}, {len(workflow.jobs):,} jobs in {rounds}: time a round (CPU)"
    return Row(measure, f"{wall / rounds:.2f} s ({cpu / rounds:.2f} s)", "under 1 s", wall / rounds < 1)
