"""The dashboard of what all tenants cost, and of their budgets."""

from gpuledger.monitoring.stack.dashboards.layout import (
    CLUSTER,
    IN_CLUSTER,
    NEEDS_PRICE,
    NEEDS_SERVICE,
    Dashboard,
    Kind,
    Panel,
    ahead,
    if_empty,
    money,
    once,
    with_running_step,
)
from gpuledger.monitoring.stack.options import Options
from gpuledger.monitoring.stack.rules.promql import by, copy_label, gpu_hours, join_labels
from gpuledger.monitoring.stack.rules.usage_alerts import BUDGET

HELD_TIME = "Held time in the chosen period, idle or not. A slice or a replica counts its share."
_FROM_THE_LEDGER = "From gpuledger serve, with the ledger's own teams, prices and billing model. It has all clusters."
_RECONCILED = "Below 100%, the bill may lack usage or have too much. gpuledger reconcile says where."


def cost_board(options: Options) -> Dashboard:
    rows = {
        "The month's bill so far": _bill(options),
        "Held time, from Prometheus": if_empty("No GPU held", *_held_time(options)),
        "Budgets": if_empty("Needs gpuledger serve, with a [[budget]]", *_budgets(options)),
    }
    about = "The ledger's costs and budgets, and the held time that Prometheus saw."
    return Dashboard("GPU cost and budget", about, "now/M", (CLUSTER,), rows)


def held_hours(matchers: str, *labels: str) -> str:
    """Returns the GPU-hours of some tenants in the dashboard's period."""
    each = gpu_hours(f"tenant:gpus_held:sum{{{matchers}}}", "$__range", 60)
    return by("sum", labels, once(each, "namespace", "gpu_model"))


def estimate_cost(options: Options, kind: Kind, legend: str, hours: str, width: int) -> list[Panel]:
    """Returns the panel of estimated cost, or none if there is no single price, since any figure would be made up."""
    if options.rate is None:
        return []
    about = f"Held GPU-hours at {options.rate:f} {options.currency}. An estimate: the bill is the ledger's statement."
    cost = {legend: f"{hours} * {options.rate:f}"}
    return [Panel(kind, "Estimated cost", money(options.currency), cost, about, width=width)]


def _held_time(options: Options) -> list[Panel]:
    hours = f"sort_desc({held_hours(IN_CLUSTER, 'namespace')})"
    estimate = estimate_cost(options, Kind.RANKING, "{{namespace}}", hours, 12)
    daily = {"{{namespace}} {{gpu_model}}": _hours_a_day()}
    about = "Each bar is the day that begins at its time."
    width = 12 if estimate else 24
    return [
        Panel(
            Kind.RANKING, "GPU-hours by tenant", "locale", {"{{namespace}}": hours}, HELD_TIME, width=width, decimals=1
        ),
        *estimate,
        Panel(Kind.BARS, "GPU-hours a day, by tenant and GPU model", "locale", daily, about, width=24, step="1d"),
    ]


def _hours_a_day() -> str:
    """Each point looks a day ahead, so that today has a bar. The millisecond keeps midnight in only one of two days."""
    held = f"tenant:gpus_held:sum{{{IN_CLUSTER}}}"
    past = f"sum_over_time({held}[1d:5m] offset -1d1ms) / 12"
    # Prometheus would take the newest sample to last for another five minutes.
    today = f"sum_over_time(({held} and on () vector(time()) <= $__to / 1000)[1d:1m] @ end() offset -1d1ms) / 60"
    tenant = ("namespace", "gpu_model")
    return by("sum", tenant, once(with_running_step(past, today, 86400), *tenant))


def _bill(options: Options) -> list[Panel]:
    costs, unit = "max by (team) (gpuledger_team_month_cost)", money(options.currency)
    billed = {"{{team}}": 'sort_desc(max by (team) (gpuledger_team_month_gpu_hours{measure="billed"}))'}
    coverage = "max(gpuledger_fleet_month_coverage_ratio)"
    fleet = {"{{status}}": "max by (status) (gpuledger_fleet_month_gpu_hours)"}
    by_team = {"{{team}}": f"sort_desc({costs})"}
    return if_empty(
        NEEDS_SERVICE,
        Panel(Kind.STAT, "Cost", unit, f"sum({costs})", _FROM_THE_LEDGER, width=6, if_empty=NEEDS_PRICE),
        Panel(Kind.STAT, "Coverage", "percentunit", coverage, "The part of held time that was measured.", width=4),
        Panel(Kind.STAT, "Reconciled", "percentunit", "max(gpuledger_month_reconciled_ratio)", _RECONCILED, width=4),
        Panel(Kind.STAT, "The fleet's GPU-hours", "locale", fleet, width=10, decimals=1),
        Panel(Kind.RANKING, "Cost by team", unit, by_team, _FROM_THE_LEDGER, if_empty=NEEDS_PRICE),
        Panel(Kind.RANKING, "Billed GPU-hours by team", "locale", billed, _FROM_THE_LEDGER, decimals=1),
    )


def _budgets(options: Options) -> list[Panel]:
    def chart(figure: str, unit: str = "") -> dict[str, str]:
        matcher = f'{{unit="{unit}"}}' if unit else ""
        return {"{{name}}": _named(by("max", BUDGET, ahead(f"gpuledger_budget_{figure}{matcher}")))}

    forecast, limit = (by("max", BUDGET, f"gpuledger_budget_{figure}") for figure in ("forecast", "limit"))
    outlook = {"{{name}}": f"sort_desc({_named(f'({forecast} / {limit})')})"}
    about = "What will be spent by the budget's end, at the last week's burn."
    # The line is left out where there is no budget, so that the panel can say so.
    spent = chart("spent_ratio") | {"Budget": f"group({ahead('gpuledger_budget_limit')})"}
    # Each unit has a chart, and so an axis, of its own.
    burns = [("money", options.currency, money(options.currency)), ("GPU-hours", "gpu_hours", "locale")]
    if any(budget.service_units for budget in options.budgets):
        burns.append(("service units", "service_units", "locale"))
    return [
        Panel(Kind.LINES, "Spend against budget", "percentunit", spent, _FROM_THE_LEDGER, step="2m"),
        Panel(Kind.RANKING, "Forecast against budget", "percentunit", outlook, about, warn_above=1),
        *(
            Panel(
                Kind.LINES,
                f"Burn a day, in {words}",
                unit,
                chart("burn_per_day", label),
                width=24 // len(burns),
                step="2m",
                if_empty=f"Needs gpuledger serve, with a [[budget]] in {words}",
            )
            for words, label, unit in burns
        ),
    ]


def _named(figures: str) -> str:
    """Adds the label `name`, with a budget's name and its team. A budget that is named after its team says it once, and
    one with no team has only its name.
    """
    after_the_team = copy_label(by("group", ("team",), figures), "team", "budget")
    plain = f"{figures} and on (budget, team) {after_the_team} or {figures} and on (team) vector(1)"
    once_only = copy_label(plain, "budget", "name")
    return f"{once_only} or on (budget, team, unit) {join_labels(figures, 'name', ' ', ('budget', 'team'))}"
