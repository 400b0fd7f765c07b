"""The forecast's back-test on a real trace: `python -m benchmarks.queries.forecast TRACE.csv[.gz] ...`.

A trace is one of the per-minute series of the Helios artifact, with `time`, `running_gpu_num` and `pending_gpu_num`.
"""

import sys
from pathlib import Path

import numpy as np
from pyarrow import csv

from gpuledger.analysis.capacity.forecast import DAY, WEEK, backtest, pattern_and_trend, project, same_as_last_week


def hourly_demand(trace: Path) -> np.ndarray:
    table = csv.read_csv(trace)
    by_minute = table["running_gpu_num"].to_numpy() + table["pending_gpu_num"].to_numpy()
    return by_minute[: len(by_minute) // 60 * 60].reshape(-1, 60).mean(axis=1)


def scores(demand: np.ndarray) -> np.ndarray:
    """Mean demand; three mean absolute errors, of which the last is the command's; and the part within the interval."""
    errors = [np.abs(backtest(demand, method)).mean() for method in (same_as_last_week, pattern_and_trend)]
    # Here the choice of method, and the interval, also come only from the days before.
    origins = range(2 * WEEK, len(demand) - WEEK + 1, DAY)
    made = [(project(demand[:origin], WEEK), demand[origin : origin + WEEK]) for origin in origins]
    error = np.mean([np.abs(one.gpus - actual) for one, actual in made])
    within = np.mean([(one.low <= actual) & (actual <= one.high) for one, actual in made])
    return np.array([demand.mean(), *errors, error, within])


def main(paths: list[str]) -> None:
    rows = {path: scores(hourly_demand(Path(path))) for path in paths}
    if len(rows) > 1:
        rows[f"Mean of {len(rows)}"] = np.mean(list(rows.values()), axis=0)
    print("| Trace | Mean demand | Same as last week | Pattern and trend | As shipped | In the 80% interval |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (*gpus, within) in rows.items():
        print(f"| {name} | {' | '.join(f'{one:.1f}' for one in gpus)} | {within:.0%} |")


if __name__ == "__main__":
    main(sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
