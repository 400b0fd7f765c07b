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


def exception(match='account = "ind_*", qos = "normal"', reason="from = 2026-10-01"):
    return f"{{ match = {{ {match} }}, per_gpu_hour = 1, {reason} }}"


@pytest.mark.parametrize(
    ("entries", "cost"),
    [
        ((INDUSTRY, exception()), 1),
        ((INDUSTRY, exception(reason='gpu_model = "*"')), 1),
        ((INDUSTRY, exception('account = "ind_a*"')), 1),
        ((INDUSTRY, exception('account = ["ind_acme", "lab"], qos = "normal"')), 1),
        ((INDUSTRY, exception(reason="from = 2026-11-01"), RAISED), 1),
        ((INDUSTRY, exception(), exception(reason="from = 2026-11-01").replace("= 1,", "= 2,")), 2),
        ((INDUSTRY, exception(reason="from = 2026-12-01")), 4),
        ((INDUSTRY, exception(), RAISED), 5),
        ((exception(), INDUSTRY, RAISED), 1),
        ((INDUSTRY, exception('account = ["ind_*", "lab"]')), 4),
        ((FREE, INDUSTRY, exception('account = "ind_acme"')), 0),
    ],
)
def test_a_narrower_rate_with_a_model_or_a_later_date_wins_from_below(books, entries, cost):
    books.configure(rates(*entries)).ingest(Sacct().run("1", 0, HOUR, account="ind_acme"))
    assert books.report().totals["cost"] == cost
    assert "rule_never_applies" not in {one.code for one in gpuledger.check_settings(books.config).findings}


def test_an_exception_that_is_never_the_newer_rate_is_named(books):
    books.configure(rates(INDUSTRY, RAISED, exception(reason="from = 2026-11-01")))
    (message,) = [one.message for one in gpuledger.check_settings(books.config).findings if one.severity == "error"]
    assert "rate[3] can never apply: all that it matches goes to rate[2] first" in message


@pytest.mark.parametrize(
    "dead",
    [
        '{ match = { account = "ind_acme", qos = "high" }, per_gpu_hour = 7 }',
        '{ match = { account = "ind_a*" }, per_gpu_hour = 7, until = 2026-12-01 }',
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
