from decimal import Decimal

import pytest
from msgspec import UNSET

import gpuledger
from tests.scenario import HOUR, Sacct

FREE = '{ match = { qos = "normal" }, per_gpu_hour = 0 }'
INDUSTRY = '{ match = { account = "ind_*" }, per_gpu_hour = 4 }'
RAISED = '{ match = { account = ["ind_*"] }, per_gpu_hour = 5, from = 2026-11-01 }'
BY_MODEL = '{ match = { account = "ind_*" }, gpu_model = "*", per_gpu_hour = 6 }'


def rates(*entries):
    return f"rate = [{', '.join(entries)}]\n"


@pytest.mark.parametrize(
    ("entries", "cost"),
    [
        ((FREE, INDUSTRY, RAISED), 0),
        ((FREE, BY_MODEL), 0),
        ((INDUSTRY, FREE, RAISED), 5),
        ((INDUSTRY, FREE, RAISED, BY_MODEL), 6),
        (("{ per_gpu_hour = 9, from = 2026-11-01 }", INDUSTRY), 4),
        ((RAISED.replace("11-01", "12-01"), FREE), 0),
    ],
)
def test_the_first_group_that_applies_wins(books, entries, cost):
    books.configure(rates(*entries)).ingest(Sacct().run("1", 0, HOUR, account="ind_acme"))
    assert books.report().totals["cost"] == cost


@pytest.mark.parametrize(
    "dead",
    [
        '{ match = { account = "ind_acme", qos = "high" }, per_gpu_hour = 7, from = 2026-11-01 }',
        '{ match = { account = "ind_a*" }, gpu_model = "H100", per_gpu_hour = 7 }',
        '{ match = { account = "a", namespace = "b" }, per_gpu_hour = 7 }',
    ],
)
def test_a_rate_that_can_never_apply_is_named(books, dead):
    books.configure(rates(INDUSTRY, dead, RAISED, FREE, "{ per_gpu_hour = 1 }"))
    for result in (gpuledger.check_settings(books.config, ledger=books.path), books.ledger.apply()):
        (message,) = [one.message for one in result.findings if one.code == "rule_never_applies"]
        assert "line 1: rate[2] can never apply" in message


def test_rates_of_one_price_keep_their_own_named_lines(books):
    books.configure(
        rates(
            '{ name = "Industry", match = { qos = "*" }, per_gpu_hour = 2, until = 2026-11-03 }', "{ per_gpu_hour = 2 }"
        )
    )
    named, plain = sorted(
        books.ingest(Sacct().run("1", 0, 25 * HOUR)).ledger.statement("2026-11").lines, key=lambda line: -line.amount
    )
    assert (named.rate_name, named.amount, plain.rate_name, plain.amount) == ("Industry", 48, UNSET, 2)
    assert named.description.endswith(" (Industry)")
    assert books.ledger.explain(named.id).totals["billed_gpu_hours"] == Decimal(24)
