"""A priced report against an unpriced one, and a month's close with every team's statement."""

import os
import time
from decimal import Decimal
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.fleets.large_fleet import TEAMS, account_name, jobs_of, model_of, team_name
from benchmarks.fleets.large_ledger import FLEET, MONTH, MONTH_DAYS, PERIOD, POOL, RATES, held_by_team, large_copy
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import by_team, period_of, require_close
from benchmarks.harness.commands import Cost, run_on
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.table import Row, at_most, megabytes, ratio, seconds
from benchmarks.queries.organisation import compare_statements
from gpuledger import Ledger, Report

TITLE = f"{FLEET}, {MONTH_DAYS} days"
_LIMIT_SECONDS = 10
_LIMIT_BYTES = 10**9
# One call is so short that a hiccup would decide it.
_CALLS_A_ROUND = 5


def measure(bench: Bench) -> list[Row]:
    with large_copy() as (folder, config):
        plain, priced = Ledger(folder, config=os.devnull), Ledger(folder, config=config)
        _require_true_reports(_report(plain), _report(priced))
        without, with_prices, months = bench.interleaved(
            {
                "unpriced report": lambda: _report_seconds(plain),
                "priced report": lambda: _report_seconds(priced),
                "close and statements": _checked_month_end,
            }
        )
    closes, statements = ([cost.seconds for cost in costs] for costs in zip(*months, strict=True))
    both = [sum(cost.seconds for cost in month) for month in months]
    peaks = [max(cost.peak_bytes for cost in month) for month in months]
    return [
        Row("`Ledger.report` with no settings", seconds(without)),
        Row(f"With {TEAMS} team rules, {len(RATES)} rates and a pool", seconds(with_prices)),
        at_most("Priced / unpriced", ratio(with_prices, without), 3),
        Row("`gpuledger close`", seconds(closes)),
        Row(f"`gpuledger statement`, {TEAMS} HTML files", seconds(statements)),
        Row("Both commands", seconds(both), f"under {_LIMIT_SECONDS} s", median(both) < _LIMIT_SECONDS),
        Row("Peak memory of either", megabytes(peaks), "under 1 GB", max(peaks) < _LIMIT_BYTES),
        *compare_statements(bench),
    ]


def _report(ledger: Ledger) -> Report:
    return ledger.report(period_of(PERIOD), by="team")


def _report_seconds(ledger: Ledger) -> float:
    def once() -> float:
        started = time.perf_counter()
        _report(ledger)
        return time.perf_counter() - started

    return median(once() for _ in range(_CALLS_A_ROUND))


def _checked_month_end() -> tuple[Cost, Cost]:
    with large_copy() as (folder, config):
        pages = folder.with_name("statements")
        close = run_on(folder, config, "close", MONTH)
        statements = run_on(folder, config, "statement", MONTH, "--html", pages, "--each-team")
        statement = Ledger(folder, config=config).statement(MONTH)
        if statement.status != "closed":
            raise BenchmarkError(f"{MONTH} is still {statement.status}.")
        bills = {summary.team: summary.total for summary in statement.teams}
        _require_true_bills("The statement", bills)
        _require_pages(pages, bills)
    return close, statements


def _require_true_reports(plain: Report, priced: Report) -> None:
    held = held_by_team()
    by_account = {account_name(team): held[team_name(team)] for team in range(TEAMS)}
    require_close("The unpriced report", by_team(plain), by_account)
    _require_true_bills("The priced report", {row["team"]: row["cost"] for row in priced.rows})


def _require_true_bills(what: str, bills: dict[str, Decimal]) -> None:
    """The pool is spent exactly, in proportion to held hours times their rate."""
    if sum(bills.values()) != Decimal(POOL):
        raise BenchmarkError(f"{what} adds up to {sum(bills.values())}, and the pool is {POOL}.")
    jobs = jobs_of(MONTH_DAYS)
    rates = [float(RATES[model_of(card).partition]) for card in jobs.first_card]
    weights = np.bincount(jobs.team, jobs.held_gpu_hours * rates)
    expected = {team_name(team): float(POOL) * weight / weights.sum() for team, weight in enumerate(weights)}
    require_close(what, {team: float(bill) for team, bill in bills.items()}, expected)


def _require_pages(folder: Path, bills: dict[str, Decimal]) -> None:
    for team, bill in bills.items():
        if not any(f"{bill:,}" in page.read_text() for page in folder.glob(f"*{team}*.html")):
            raise BenchmarkError(f"No page of {team} shows its total of {bill:,}.")
