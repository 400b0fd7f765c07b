"""A run that crosses the edge of a month was suspended, and Slurm records only for how long.

The ledger takes the suspension off the run's end (rule 7). The run's total is right, but the two months' shares of it
are a guess.
"""

from collections.abc import Iterator

import numpy as np

from gpuledger.books.reconciliation.doubts import Cause, Doubt
from gpuledger.books.reconciliation.runs import make_doubts, read_suspect_runs
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core import times
from gpuledger.metering.runs.run_records import has_doubt, held_intervals, ints
from gpuledger.model.runs import RunDoubt

_ACROSS_MONTHS = Cause(
    "doubtful_source",
    "suspension_across_months",
    "jobs that ran in two months were suspended, and Slurm does not say in which",
    "Each job's total is right, and it is billed as if it ran first and was suspended last. If that will do, accept "
    "this break. Otherwise look up the suspension in slurmctld's log, and move the difference with `gpuledger credit`.",
)


def check(scope: Scope) -> Iterator[Doubt]:
    zone = scope.settings.zone
    month_start_ms, month_end_ms = times.month_interval(times.local_date(scope.during[0], zone), zone)
    for cluster_id in scope.clusters:
        runs = read_suspect_runs(scope, cluster_id, lambda job_file: job_file.doubts & RunDoubt.SUSPENDED)
        runs = runs.filter(has_doubt(runs, RunDoubt.SUSPENDED))
        start_ms, billed_until_ms = held_intervals(runs)
        suspended_ms = ints(runs, "suspended_ms")
        end_ms = billed_until_ms + suspended_ms
        for edge_ms in (month_start_ms, month_end_ms):
            # Had the suspension come first, this much of the running time would lie after the edge, and not before it.
            billed_before_ms = np.minimum(billed_until_ms, edge_ms) - start_ms
            least_before_ms = np.maximum(edge_ms - start_ms - suspended_ms, 0)
            movable_ms = np.where(edge_ms < end_ms, billed_before_ms - least_before_ms, 0).clip(min=0)
            is_billed = edge_ms == month_end_ms
            first_ms = start_ms + least_before_ms if is_billed else np.maximum(billed_until_ms, edge_ms)
            during = first_ms, first_ms + movable_ms
            yield from make_doubts(scope, cluster_id, _ACROSS_MONTHS, runs, is_billed=is_billed, times_ms=during)
