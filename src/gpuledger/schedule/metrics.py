"""The content of /metrics. A value that is unknown is left out.

The figures from the books are worked out after each round, and never during a scrape.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from gpuledger import __version__
from gpuledger.billing.pricing.token_hours import has_tokens
from gpuledger.core import times
from gpuledger.core.findings import Finding
from gpuledger.core.period import Period
from gpuledger.model.results.inference import InferenceReport
from gpuledger.model.results.reconciliation import BREAK_CODES, Break, Reconciliation
from gpuledger.model.results.service import SOURCE_KINDS, ScheduleStatus
from gpuledger.model.results.usage import BudgetReport, Report
from gpuledger.schedule.context import TaskContext, number_repeats
from gpuledger.schedule.tasks import Task

_Values = Iterable[tuple[Mapping[str, str], float | Decimal | datetime | None]]
_TEAM_MEASURES = ("held", "active", "busy", "effective", "billed", "estimated")
_FLEET_STATUSES = ("held", "free", "unavailable", "unknown")
_TOKEN_KINDS = ("input", "cached", "output")
_BUDGET_FIGURES = (
    ("limit", "budget", "The budget, in its unit."),
    ("spent", "spent", "What was spent of the budget, in its unit."),
    ("spent_ratio", "spent_ratio", "What was spent, as a part of the budget."),
    ("burn_per_day", "burn_per_day", "The last week's spending for each day, in the budget's unit."),
    ("forecast", "forecast", "What will be spent by the budget's end at that burn, in its unit."),
)


class MetricsTask(Task):
    """Works out this month's figures. A standby process runs this task too, so its outcome is not stored."""

    kind = "metrics"
    is_recorded = False

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context, "metrics", times.parse_duration_ms(context.settings.schedule.every))
        self.text = b""

    def run(self) -> list[Finding]:
        context, text = self.context, b""
        month = times.month_name(times.local_date(context.clock(), context.settings.zone))
        try:
            with context.store.read() as snapshot:
                has_data = snapshot.catalog.all_data() is not None
                serves_models = has_tokens(snapshot)
            if has_data:
                usage = list(_usage(context.questions.report(Period(month=month))))
                context.stop_signal.check()
                usage += _breaks(context.questions.reconcile(Period(month=month)))
                context.stop_signal.check()
                if serves_models:
                    usage += _models(context.questions.inference(Period(month=month)))
                    context.stop_signal.check()
                text = _render(
                    [*usage, *(_budgets(context.questions.budget(month)) if context.settings.budget else ())]
                )
        finally:
            # A failure empties the text, since old figures would pass for new ones.
            self.text = text
        return []


def health_text(status: ScheduleStatus, targets: Mapping[str, tuple[int, int]], now_ms: int) -> bytes:
    """Returns the schedule's own metrics. `targets` has the counts of up and down targets of each scraped source."""
    tasks = [({"task": task.name, "kind": task.kind}, task) for task in status.tasks]
    lags = (
        ({"source": task.name, "kind": task.kind}, now_ms / times.SECOND_MS - task.data_until.timestamp())
        for task in status.tasks
        if task.kind in SOURCE_KINDS and task.data_until
    )
    states = (
        ({"source": name, "state": state}, count)
        for name, counts in targets.items()
        for state, count in zip(("up", "down"), counts, strict=True)
    )
    return _render(
        [
            _family("build_info", "The version.", [({"version": __version__}, 1)]),
            _family("schedule_running", "1 if this process runs the schedule.", [({}, status.role == "running")]),
            _family("ingest_lag_seconds", "The age of the source's newest sample in the ledger.", lags),
            _family("scrape_targets", "The exporters that are scraped directly.", states),
            _family(
                "task_up",
                "1 if the task's last run succeeded, and 0 if it failed.",
                ((labels, task.state == "ok") for labels, task in tasks if task.state != "waiting"),
            ),
            _family(
                "task_last_success_timestamp_seconds",
                "When the task last succeeded.",
                ((labels, task.last_success) for labels, task in tasks),
            ),
            _family(
                "task_failures", "Runs that failed.", ((labels, task.failures) for labels, task in tasks), "counter"
            ),
        ]
    )


def _usage(report: Report) -> Iterator[Metric]:
    rows: Sequence[Mapping[str, Any]] = report.rows
    totals: Mapping[str, Any] = report.totals
    teams = [({"team": row["team"] or ""}, row) for row in rows]
    yield _family(
        "team_month_gpu_hours",
        "GPU-hours this month.",
        ((team | {"measure": name}, row[f"{name}_gpu_hours"]) for team, row in teams for name in _TEAM_MEASURES),
    )
    currency = {"currency": report.currency}
    yield _family(
        "team_month_cost",
        "Cost of held GPUs this month, without the statement's other lines.",
        ((team | currency, row["cost"]) for team, row in teams),
    )
    yield _family(
        "team_month_coverage_ratio",
        "The part of this month's held time that was measured.",
        ((team, row["coverage"]) for team, row in teams),
    )
    yield _family(
        "fleet_month_gpu_hours",
        "The fleet's GPU-hours this month.",
        (({"status": status}, totals[f"{status}_gpu_hours"]) for status in _FLEET_STATUSES),
    )
    yield _family("fleet_month_coverage_ratio", "Coverage of all held time this month.", [({}, totals["coverage"])])


def _models(report: InferenceReport) -> Iterator[Metric]:
    rows: Sequence[Mapping[str, Any]] = report.rows
    models, currency = [({"model": row["model"]}, row) for row in rows], {"currency": report.currency}
    yield _family(
        "model_month_tokens",
        "The tokens that the model served this month. Cached tokens are a part of the input.",
        ((model | {"kind": kind}, row[f"{kind}_tokens"]) for model, row in models for kind in _TOKEN_KINDS),
    )
    yield _family(
        "model_month_gpu_hours",
        "The GPU-hours that the model's pods held this month.",
        ((model, row["held_gpu_hours"]) for model, row in models),
    )
    yield _family(
        "model_month_cost",
        "What the model's pods cost this month.",
        ((model | currency, row["cost"]) for model, row in models),
    )
    prices = [(model | {"kind": "all"}, row["cost_per_million_tokens"]) for model, row in models]
    prices += [
        (model | {"kind": kind, "split": row["split"]}, row[f"cost_per_million_{kind}_tokens"])
        for model, row in models
        for kind in ("input", "output")
    ]
    yield _family(
        "model_month_cost_per_million_tokens",
        "What a million of the model's tokens cost this month, with its idle time.",
        ((labels | currency, price) for labels, price in prices),
    )
    yield _family(
        "model_month_counted_ratio",
        "The part of the model's held time this month in which its token counters were read.",
        ((model, row["counter_coverage"]) for model, row in models),
    )


def _breaks(result: Reconciliation) -> Iterator[Metric]:
    by_code = [
        ({"code": code}, [one for one in result.breaks if one.code == code and not one.accepted])
        for code in BREAK_CODES
    ]
    yield _family(
        "month_reconciled_ratio", "The part of this month's bill that reconciles.", [({}, result.reconciled_ratio)]
    )
    yield _family(
        "month_within_tolerance",
        "1 if this month's open breaks are within the tolerance.",
        [({}, result.within_tolerance)],
    )
    yield _family("month_open_breaks", "This month's open breaks.", ((code, len(own)) for code, own in by_code))
    yield _family(
        "month_at_stake_gpu_hours",
        "The GPU-hours at stake in this month's open breaks.",
        ((code, sum(one.gpu_hours for one in own)) for code, own in by_code),
    )
    yield _family(
        "month_at_stake_cost",
        "The money at stake in this month's open breaks.",
        ((code | {"currency": result.currency}, _cost_of(own)) for code, own in by_code),
    )


def _cost_of(breaks: Sequence[Break]) -> Decimal | None:
    """Returns the money at stake, or None if there are breaks and no rate applies to any of them."""
    costs = [one.cost for one in breaks if one.cost is not None]
    return sum(costs, Decimal()) if costs or not breaks else None


def _budgets(report: BudgetReport) -> Iterator[Metric]:
    by_team: dict[str | None, list[Mapping[str, Any]]] = {}
    for row in report.rows:
        by_team.setdefault(row["team"], []).append(row)
    labelled = [
        ({"budget": name, "team": team or "", "unit": report.currency if row["unit"] == "money" else row["unit"]}, row)
        for team, rows in by_team.items()
        for name, row in zip(number_repeats(row["name"] for row in rows), rows, strict=True)
    ]
    for name, column, meaning in _BUDGET_FIGURES:
        yield _family(f"budget_{name}", meaning, ((labels, row[column]) for labels, row in labelled))


def _family(name: str, meaning: str, values: _Values, kind: str = "gauge") -> Metric:
    family = Metric(f"gpuledger_{name}", meaning, kind)
    for labels, value in values:
        if value is not None:
            number = value.timestamp() if isinstance(value, datetime) else float(value)
            given = {label: text for label, text in labels.items() if text}
            family.add_sample(f"{family.name}_total" if kind == "counter" else family.name, given, number)
    return family


class _Fixed(Collector):
    def __init__(self, families: Sequence[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return (family for family in self._families if family.samples)


def _render(families: Sequence[Metric]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Fixed(families))
    return generate_latest(registry)
