from datetime import date
from decimal import Decimal
from fractions import Fraction

import pytest

import gpuledger
from gpuledger import Period
from gpuledger.billing.rules.assets import write_down, write_off
from gpuledger.core.times import first_day, month_after
from gpuledger.model.settings.sections.costs import Asset
from tests.books.months import NOVEMBER, amounts, errors, jobs
from tests.scenario import A100, DAY, H100, HOUR, Recording, Sacct

INVENTORY = 'inventory = [{ nodes = "n[1-2]", gpu_model = "H100", gpus_per_node = 2 }]\n'
# 1,440 a month is 1.00 for each hour of n1's two GPUs in November.
ASSET = '{ nodes = "n1", price = 17280, from = 2026-01-01, life_months = 12 }'


def two_runs(books, settings):
    """Team a holds one GPU of n1 for 360 hours, and team b one of n2 for 100."""
    runs = Sacct().run("1", 0, 360 * HOUR).run("2", 0, 100 * HOUR, account="b", nodes="n2")
    return books.configure(INVENTORY + settings).ingest(runs, period=NOVEMBER)


def lines_of(statement):
    return [(line.team, line.rate_name or None, str(line.amount)) for line in statement.lines]


@pytest.mark.parametrize(("price", "residual", "months", "scale"), [("1000.00", "0.01", 7, 100), (100, 0, 36, 1)])
def test_the_write_downs_and_any_write_off_add_up(price, residual, months, scale):
    for kept in (months + 3, months - 2):
        names = [month_after("2026-03", number) for number in range(kept)]
        until = first_day(month_after(names[-1]))
        asset = Asset(
            price=Decimal(price), residual=Decimal(residual), life_months=months, start=date(2026, 3, 1), until=until
        )
        downs = [write_down(asset, name, scale) * scale for name in names]
        assert {one.denominator for one in downs} == {1} and max(downs[:months]) - min(downs[:months]) <= 1
        assert sum(downs) / scale + sum(write_off(asset, name, scale) for name in names) == Fraction(price) - Fraction(
            residual
        )


def test_an_asset_is_the_pool_of_its_nodes_and_other_nodes_pay_their_rate(books):
    two_runs(books, f"rate = [{{ per_gpu_hour = 3 }}]\nasset = [{ASSET}]")
    statement = books.ledger.statement("2026-11")
    assert lines_of(statement) == [("a", "owned", "1440.00"), ("b", None, "300.00")]
    explained = books.ledger.explain(statement.lines[0].id)
    assert "asset[1]" in {rule["place"] for rule in explained.rules}
    assert "360.0000 billed GPU-hours of H100 (owned) x $4.00 = $1,440.00." in explained.steps


def test_idle_cost_of_an_asset_and_of_a_pool_on_other_nodes_stay_apart(books):
    pool = 'pool = [{ name = "Leased", match = { node = "n2*" }, amount = 2880 }]'
    two_runs(books, f'billing.idle = "platform"\nasset = [{ASSET}]\n{pool}')
    assert lines_of(books.ledger.statement("2026-11")) == [
        ("(platform)", "owned", "1080.00"),
        ("(platform)", "Leased", "2680.00"),
        ("a", "owned", "360.00"),
        ("b", "Leased", "200.00"),
    ]


def test_the_owner_of_reserved_nodes_pays_their_own_price(books):
    rate = 'rate = [{ per_gpu_hour = 3 }]\nreservation = [{ nodes = "n1", team = "lab" }]\n'
    two_runs(books, f"{rate}asset = [{ASSET}]")
    assert amounts(books.ledger.statement("2026-11")) == {"a": "360.00", "b": "300.00", "lab": "1080.00"}


def test_support_goes_on_after_the_life(books):
    books.configure("asset = [{ price = 900, from = 2026-08-01, life_months = 3, monthly = 10 }]")
    books.ingest(jobs("1 a 1 10-01 1", "2 a 1 11-01 1"))
    assert [books.ledger.statement(month).total for month in ("2026-10", "2026-11")] == [310, 10]


def test_what_is_left_of_a_retired_asset_goes_to_the_platform(books):
    books.configure(
        "asset = [{ price = 1000, residual = 100, from = 2026-10-01, until = 2026-12-01, life_months = 9 }]"
    )
    closing = books.ingest(jobs("1 a 1 11-01 720")).ledger.close("2026-11")
    assert (closing.outcome, amounts(closing.statement)) == ("closed", {"(platform)": "700.00", "a": "100.00"})


def test_an_asset_that_is_not_pooled_shows_only_in_the_rates(books):
    two_runs(books, f"rate = [{{ per_gpu_hour = 3 }}]\nasset = [{ASSET[:-1]}, pooled = false }}]")
    assert amounts(books.ledger.statement("2026-11")) == {"a": "1080.00", "b": "300.00"}
    result = books.ledger.rates(NOVEMBER, occupancy=0.5)
    (row,) = result.rows
    assert (row["gpu_model"], row["cost"], row["capacity_gpu_hours"], row["occupancy_ratio"]) == (
        "H100",
        1440,
        1440,
        0.25,
    )
    assert (row["break_even_rate"], row["break_even_rate_at_occupancy"]) == (4, 2)
    assert [one.code for one in result.findings] == ["no_hardware_cost"]
    assert books.ledger.rates(Period(start="2026-11-01", end="2026-11-16")).totals["cost"] == 720


ENERGY = """
    energy = { per_kwh = 0.2, pue = 1.5, kg_co2e_per_kwh = 0.4, change = [{ from = 2026-12-01, per_kwh = 9 }] }
    asset = [{ price = 0, from = 2026-11-01, life_months = 1 }]
"""


def drawing(watts):
    return lambda at: watts + (10 if at % 600 else -10)


def test_the_energy_of_held_and_free_cards_is_paid_for(books):
    cards = Recording().gpu(0, 0, DAY, "a/p", util=80, power=drawing(400), step=300)
    books.configure(ENERGY).ingest(cards.gpu(1, 0, DAY, util=0, power=drawing(100), step=300))
    statement, totals = books.ledger.statement("2026-11"), books.ledger.rates(NOVEMBER).totals
    assert amounts(statement) == {"a": "3.60"} and "energy_not_measured" not in {one.code for one in statement.findings}
    assert (totals["energy_kwh"], str(totals["energy_cost"]), totals["carbon_kg_co2e"]) == (12, "3.60", 7.2)


def test_energy_that_was_not_measured_is_named_and_not_guessed(books):
    cards = Recording().gpu(0, 0, DAY, "a/p", util=80, power=drawing(500), step=300).gpu(1, 0, DAY, "b/p", step=300)
    statement = books.configure(ENERGY).ingest(cards).ledger.statement("2026-11")
    (finding,) = [one for one in statement.findings if one.code == "energy_not_measured"]
    assert str(statement.total) == "3.60" and "50.0%" in finding.message and "24.0 GPU-hours" in finding.message


def test_the_rates_of_an_asset_with_two_models_go_by_their_typed_rates(books):
    books.configure("""
        rate = [{ per_gpu_hour = 1 }, { gpu_model = "*H100*", per_gpu_hour = 3 }]
        asset = [{ price = 100, from = 2026-11-01, life_months = 1 }]
    """).ingest(Recording().gpu(0, 0, HOUR, "a/p").gpu(1, 0, HOUR, node="n2", model=A100))
    rows = books.ledger.rates(NOVEMBER, occupancy=1).rows
    assert [
        (row["gpu_model"], row["cost"], row["break_even_rate"], row["break_even_rate_at_occupancy"]) for row in rows
    ] == [
        (A100, 25, None, 25),
        (H100, 75, 75, 75),
    ]
    assert books.ledger.rates(NOVEMBER, where="gpu_model=*a100*").totals["cost"] == 25


@pytest.mark.parametrize("arguments", [{"occupancy": 80}, {"occupancy": 0}, {"by": "team"}, {"where": "label:a=b"}])
def test_rates_refuses_what_it_cannot_answer(books, arguments):
    with pytest.raises(gpuledger.InputError):
        books.ingest(jobs("1 a 1 11-01 1")).ledger.rates(NOVEMBER, **arguments)


def test_a_changed_asset_reprices_a_closed_month_only_on_purpose(books):
    asset = "asset = [{ price = 200, from = 2026-10-01, life_months = 2 }]"
    books.configure(asset).ingest(jobs("1 a 1 10-01 1464")).ledger.close("2026-10")
    closing = books.configure(asset.replace("200", "300")).ledger.close("2026-11")
    assert errors(closing) == ["repricing"] and amounts(closing.statement, "adjustment") == {"a": "50.00"}


@pytest.mark.parametrize(
    ("first", "second", "problem"),
    [
        ('nodes = "n[1-4]"', 'nodes = "N4.example.org,n5"', "asset[2] and asset[1] are both for n4"),
        ('cluster = "c*"', 'cluster = "c1", nodes = "n1"', "are both for the same GPUs"),
        ('match = { "node_label:a" = "x" }', 'match = { "node_label:a" = "x", node = "n*" }', "are both for"),
        ('nodes = "n1", until = 2026-01-01', 'nodes = "n2"', "never in force"),
        ('match = { team = "a" }', 'nodes = "n2"', "says nothing of a node"),
        ('nodes = "n1", residual = 13', 'nodes = "n2"', "more than the price"),
        ('nodes = "n1", monthly = 1.005', 'nodes = "n2"', "more decimals"),
        ('nodes = "n[1"', 'nodes = "n2"', "cannot be read"),
        ('nodes = "n1", cluster = "a"', 'nodes = "n1", cluster = "b"', None),
        ('nodes = "n1", gpu_model = "*A100*"', 'nodes = "n1", gpu_model = "*H100*"', None),
        ('nodes = "n1"', 'match = { "node_label:a" = "x" }', None),
    ],
)
def test_a_bad_asset_is_named_with_its_line(books, first, second, problem):
    entries = (f"{{ price = 12, from = 2026-01-01, life_months = 12, {own} }}" for own in (first, second))
    books.configure("asset = [{},\n{}]".format(*entries))
    found = [
        one for one in gpuledger.check_settings(books.config, ledger=books.path).findings if one.severity == "error"
    ]
    assert [problem in one.message and ", line " in one.message for one in found] == ([True] if problem else [])


def test_assets_that_overlap_through_labels_stop_the_close(books):
    labelled = ASSET.replace('nodes = "n1"', 'match = { "node_label:rack" = "r1" }')
    books.configure(f"asset = [{ASSET}, {labelled}]")
    books.ingest(Recording().gpu(0, 0, HOUR, "a/p").node("labels", 1, 0, HOUR, label_rack="r1"))
    (finding,) = [one for one in books.ledger.close("2026-11").findings if one.code == "overlapping_assets"]
    assert (finding.severity, finding.subject) == ("error", "asset[1], asset[2]")
    checked = gpuledger.check_settings(books.config, ledger=books.path).findings
    assert [one.subject for one in checked if one.code == "overlapping_assets"] == ["asset[1], asset[2]"]


def test_the_platforms_line_is_explained_by_its_pool(books):
    settings = f'billing.idle = "platform"\nasset = [{ASSET.replace(" }", ", monthly = 144 }")}]'
    ledger = two_runs(books, settings).ledger
    ledger.reassign("1", refund=True, reason="An outage")
    steps = {
        str(line.amount): ledger.explain(line.id).steps[1:]
        for line in ledger.statement("2026-11").lines
        if line.charge == "idle"
    }
    assert steps == {
        "1188.00": [
            "asset[1] costs $1,584.00 in 2026-11: $1,440.00 of write-down and $144.00 of support. Its usage bears "
            "$396.00, which leaves $1,188.00 on all its GPU models."
        ],
        "396.00": ["Workloads that were refunded account for $396.00."],
    }


def test_a_budget_for_each_team_is_not_one_for_the_platforms_line(books):
    budgets = '[{ team = "*", amount = 1 }, { team = "(platform)", amount = 2 }, { amount = 3 }]'
    ledger = two_runs(books, f'billing.idle = "platform"\nasset = [{ASSET}]\nbudget = {budgets}').ledger
    rows = [(row["name"], row["budget"], row["spent"]) for row in ledger.budget("2026-11").rows if row["spent"]]
    assert rows == [("a", 1, 360), ("(platform)", 2, 1080), ("fleet", 3, 1440)]
