"""Every command, route, page and method on two Kubernetes ledgers, each against DuckDB alone. The worst come first.

The ratios are of CPU time, which other work on the machine disturbs least.
"""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from statistics import median

from benchmarks.fleets.kubernetes_fleet import KubernetesFleet
from benchmarks.fleets.kubernetes_ledger import LARGE, SMALL
from benchmarks.harness.bench import Bench
from benchmarks.harness.commands import run_bare_query
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.progress import say
from benchmarks.harness.table import Row, megabytes, seconds
from benchmarks.wide import commands, methods, requests
from benchmarks.wide.site import Case, open_site
from gpuledger.core.process import tune_process

TITLE = "everything that can be asked, against DuckDB alone"
_FLEETS = {"small": SMALL, "large": LARGE}
_BASELINE_ROUNDS = 5


def measure(bench: Bench) -> list[Row]:
    # As the command and the service do.
    tune_process()
    cases = [*commands.list_cases(), *methods.list_cases(), *requests.list_cases()]
    chosen = {size: [case for case in cases if _is_chosen(bench, f"{size} {case.name}")] for size in _FLEETS}
    if not any(chosen.values()):
        raise BenchmarkError(
            "--only matches nothing. It takes globs such as 'large gpuledger report*' or '*GET /waste*'."
        )
    return [row for size, own in chosen.items() if own for row in _measure_fleet(bench, size, _FLEETS[size], own)]


def _is_chosen(bench: Bench, name: str) -> bool:
    return not bench.only or any(fnmatchcase(name, pattern) for pattern in bench.only)


def _measure_fleet(bench: Bench, size: str, fleet: KubernetesFleet, cases: list[Case]) -> Iterator[Row]:
    with open_site(fleet) as site:
        bare = median(run_bare_query(site.folder, "namespace").cpu_seconds for _ in range(_BASELINE_ROUNDS))
        yield Row(f"**The {size} ledger: {fleet}.** DuckDB alone, by namespace", f"{seconds([bare])} of CPU")
        rows = []
        for case in cases:
            costs = [case.run(site) for _ in range(bench.repeat)]
            cpu, peak_bytes = median(cost.cpu_seconds for cost in costs), max(cost.peak_bytes for cost in costs)
            value = f"{cpu / bare:.1f}x: {seconds([cpu])} of CPU, in {seconds([cost.seconds for cost in costs])}"
            rows.append((cpu, Row(f"`{case.name}`", value + (f", {megabytes([peak_bytes])}" if peak_bytes else ""))))
            say(f"{size} {case.name}: {rows[-1][1].value}")
    yield from (row for _, row in sorted(rows, reverse=True))
