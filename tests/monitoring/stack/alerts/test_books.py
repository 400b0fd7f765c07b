"""The alerts about budgets and the bill."""

import pytest

from tests.monitoring.stack.alerts.cases import Case, check_case
from tests.monitoring.stack.promtool import series


def budget(name, spent_ratio, forecast):
    figures = {"limit": "1000x20", "spent_ratio": spent_ratio, "forecast": forecast}
    return {
        series(f"gpuledger_budget_{figure}", budget=name, unit="USD", instance=instance): values
        for figure, values in figures.items()
        for instance in ("running", "standby")
    }


BUDGETS = (
    budget("fast", "0.5x20", "1200x13 900x6")
    | budget("gone", "0.9 1.1x13 0x5", "900 1500x13 0x5")
    | budget("fine", "0.5x20", "999x20")
)

CASES = [
    Case(
        "GPUBudgetBurn",
        BUDGETS,
        (55, 65, 70),
        [
            (
                {"budget": "fast", "unit": "USD"},
                "The budget fast will not last: At the last week's burn, 120% of it will be spent by its end.",
            )
        ],
    ),
    Case(
        "GPUBudgetSpent",
        BUDGETS,
        (5, 10, 75),
        [({"budget": "gone", "unit": "USD"}, "The budget gone is spent: 110% of it is gone.")],
    ),
    Case(
        "GPUBillUnreconciled",
        {"gpuledger_month_reconciled_ratio": "0.9x20", "gpuledger_month_within_tolerance": "0x13 1x6"},
        (55, 65, 70),
        [
            (
                {},
                "This month's bill does not reconcile: Its open breaks are over the tolerance, "
                "and 90% of it reconciles.",
            )
        ],
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.alert)
def test_an_alert_is_silent_then_fires_then_clears(case, tmp_path):
    check_case(case, tmp_path)
