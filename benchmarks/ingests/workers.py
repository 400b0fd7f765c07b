"""Two Dask workers against one. A late record of one long job makes an ingest meter those days again, on all nodes."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.fleets.large_fleet import CLUSTER, account_name, team_name
from benchmarks.fleets.large_ledger import FLEET, PERIOD, held_by_team, large_copy, period
from benchmarks.harness.bench import Bench
from benchmarks.harness.cache import CACHE
from benchmarks.harness.checks import by_team, period_of, require_close
from benchmarks.harness.commands import Cost, run_on
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.table import Row, ratio, seconds
from gpuledger import Ledger, Report
from tests.testbed.dask_cluster import dask_cluster

_DAYS = 8
_AT_LEAST = 1.7
TITLE = f"metering {_DAYS} days of {FLEET} again; the command, the scheduler and the workers share the cores"


def measure(bench: Bench) -> list[Row]:
    one, two = bench.interleaved({f"{count} Dask workers": partial(_ingest, count) for count in (1, 2)})
    if any(report.rows != one[0][1].rows for _, report in (*one, *two)):
        raise BenchmarkError("One worker and two gave different reports.")
    times = [[cost.seconds for cost, _ in runs] for runs in (one, two)]
    return [
        Row("One worker", seconds(times[0])),
        Row("Two workers", seconds(times[1])),
        Row("CPU time of the command itself, with two", seconds([cost.cpu_seconds for cost, _ in two])),
        Row("Two against one", f"{ratio(*times):.2f}x faster", f"at least {_AT_LEAST}x", ratio(*times) >= _AT_LEAST),
    ]


def _ingest(workers: int) -> tuple[Cost, Report]:
    start, end = (edge.removesuffix("Z") for edge in period(_DAYS))
    with (
        large_copy() as (ledger, config),
        tempfile.TemporaryDirectory(prefix="dask-", dir=CACHE) as scratch,
        dask_cluster(Path(scratch), workers) as cluster,
    ):
        (record := Path(scratch) / "late.psv").write_text(
            "JobID|Cluster|User|Account|State|Submit|Start|End|NodeList|AllocTRES\n"
            f"7|{CLUSTER}|late|{account_name(0)}|COMPLETED|{start}|{start}|{end}|spare|gres/gpu=1\n"
        )
        cost = run_on(ledger, config, "ingest", record, "--scheduler", cluster.address)
        report = Ledger(ledger, config=config).report(period_of(PERIOD))
    expected = held_by_team()
    expected[team_name(0)] += 24 * _DAYS
    require_close("The held hours after the late record", by_team(report), expected)
    return cost, report
