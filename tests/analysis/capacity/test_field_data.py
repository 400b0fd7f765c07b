"""A month of one tenant of the Helios cluster, as a job table with the same GPUs running and waiting in each minute."""

from itertools import pairwise

import numpy as np
import pytest
from pyarrow import csv

from benchmarks.queries.forecast import hourly_demand
from gpuledger.analysis.capacity.forecast import WEEK, project
from tests.analysis.capacity.fleets import inventory, plan, table_of
from tests.scenario import MINUTE


def intervals_of(gpus):
    edges = [0, *(np.flatnonzero(np.diff(gpus)) + 1).tolist(), len(gpus)]
    return [(int(gpus[a]), a * MINUTE, b * MINUTE) for a, b in pairwise(edges) if gpus[a]]


def test_the_helios_trace(books, field_data):
    trace = field_data / "traces/helios-earth-vc6YE-per-minute.csv.gz"
    running, waiting = (csv.read_csv(trace)[f"{name}_gpu_num"].to_numpy() for name in ("running", "pending"))
    jobs = [("vc", gpus, start, start, end) for gpus, start, end in intervals_of(running)]
    jobs += [("vc", gpus, start, None, end) for gpus, start, end in intervals_of(waiting)]
    books.configure('quota = [{ team = "vc", gpus = 208 }]\n' + inventory(8, "n[1-26]")).ingest(table_of(jobs))
    report = plan(books, 744)
    assert (report.peak_held_gpus, report.allocation_ratio) == (208, pytest.approx(0.902629, abs=5e-7))
    assert report.mean_held_gpus * 744 == pytest.approx(139683.7167, abs=1e-3)
    assert report.reclaim.waiting_gpu_hours == pytest.approx(14803.1667, abs=1e-3)
    assert report.hours_at_ceiling == pytest.approx((running >= 0.95 * 208).sum() / 60)
    assert (report.quotas[0].hours_over_quota, report.quotas[0].peak_held_gpus) == (0, 208)
    direct = project(hourly_demand(trace), WEEK)
    assert report.forecast.backtest_error_gpus == round(direct.error, 2) <= report.forecast.last_week_error_gpus
