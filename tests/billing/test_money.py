"""The rules for money: rules 13 to 15, and 17."""

from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuledger
from gpuledger.billing.rules.apportion import apportion, apportion_many
from tests.scenario import A100, DAY, H100, HOUR, Recording, exactly, period


def test_rule_13_teams_and_rates_are_dated_and_applied_when_asked(books):
    books.ingest(Recording().gpu(0, 0, 2 * DAY, "vision-1/p", step=300).gpu(1, 0, HOUR, "other/p", model=A100))
    books.configure("""
        [[team]]
        name = "vision"
        match = { namespace = "vision-*" }
        until = 2026-11-03
        [[team]]
        name = "robotics"
        match = { namespace = ["arm", "vision-1"] }
        [[rate]]
        per_gpu_hour = 1.10
        [[rate]]
        gpu_model = "*h100*"
        per_gpu_hour = "3"
        [[rate]]
        gpu_model = "*h100*"
        per_gpu_hour = "2"
        from = 2026-11-03
    """)
    assert books.column("cost") == {"vision": "72.00", "robotics": "48.00", "other": "1.10"}
    assert books.column("cost", rate="1") == {"vision": "24.00", "robotics": "24.00", "other": "1.00"}


def test_rule_13_a_rate_with_a_match_comes_first(books):
    books.ingest(Recording().pod("a/p", 0, HOUR, priority_class="spot").pod("b/p", 0, HOUR, labels={"team": "nlp"}))
    books.configure("""
        team = [{ name = "nlp", match = { "label:team" = "nlp" } }]
        rate = [{ per_gpu_hour = 4 }, { per_gpu_hour = 0, match = { priority_class = "spot" } }]
    """)
    assert books.column("cost") == {"a": "0.00", "nlp": "4.00"}


@pytest.mark.parametrize(("model", "billed"), [("held", 2), ("active", 1), ("effective", 0.4), ("blend", 1.2)])
def test_rule_14_the_four_models(books, model, billed):
    books.ingest(Recording().gpu(0, 0, HOUR, "a/p", util=90, occupancy=0.4).gpu(1, 0, HOUR, "a/p", util=0, occupancy=0))
    assert books.column("billed", model=model) == {"a": billed}
    assert books.column("cost", model=model, rate=10) == {"a": f"{10 * billed:.2f}"}


def test_rule_14_billed_never_exceeds_held_for_a_workload_in_an_hour(books):
    recording = Recording().gpu(0, 0, 2 * HOUR, "a/p", occupancy=0.8)
    books.ingest(recording.gpu(1, 0, 2 * HOUR, "a/p", occupancy=lambda at: 0.1 if at < HOUR else 0.7))
    books.configure('billing = { model = "effective", calibration = 0.5 }')
    assert list(books.column("billed", "hour").values()) == [1.8, exactly(2)]
    assert books.total("effective") == 4.8
    assert books.column("billed", "gpu") == {"GPU-0": 2, "GPU-1": 1.8}


def test_rule_14_the_signal_is_a_setting_and_changes_with_the_month(books):
    books.ingest(Recording().gpu(0, -DAY - HOUR, -DAY + HOUR, "a/p", util=90, sm=0.7, occupancy=0.4))
    books.configure("""
        billing.model = "effective"
        billing.signal = "activity"
        billing.change = [{ from = "2026-11", model = "blend", signal = "sm_activity", floor = 0.2 }]
    """)
    assert books.column("billed", "month", during=period(-2 * DAY, 0)) == {"2026-10": 0.9, "2026-11": 0.76}


def test_rule_15_a_gap_is_billed_at_the_workloads_mean_for_the_whole_month(books):
    recording = Recording().pod("a/p", 0, 3 * HOUR).gpu(0, 0, HOUR, "a/p", util=50, occupancy=0.2)
    books.ingest(recording.gpu(0, 2 * HOUR, 3 * HOUR, "a/p", util=50, occupancy=0.6))
    assert [books.total(name, model="effective") for name in ("effective", "billed", "estimated")] == [0.8, 1.2, 0.4]
    assert books.total("billed", model="effective", during=period(HOUR, 2 * HOUR)) == 0.4
    assert books.total("estimated", model="blend") == 0.2
    assert books.total("estimated") == 0


def test_rule_15_or_else_at_the_fleets_mean_for_that_model(books):
    recording = Recording().gpu(0, 0, HOUR, "a/p", occupancy=0.3).gpu(1, 0, HOUR, "b/p", occupancy=0.9, model=A100)
    books.ingest(recording.gpu(2, 0, 2 * HOUR, "c/p", util=99).gpu(3, 0, HOUR, occupancy=0))
    assert books.column("estimated", model="effective", where="team=c") == {"c": 0.6}


def test_rule_15_with_no_signal_at_all_it_refuses(books):
    books.ingest(Recording().gpu(0, 0, HOUR, "a/p", occupancy=0.3).gpu(1, 0, HOUR, "b/p", util=50, model=A100))
    with pytest.raises(gpuledger.InputError, match=f"{A100}.*DCGM_FI_PROF_SM_OCCUPANCY.*billing.signal"):
        books.report(model="effective")
    assert books.column("billed", model="effective", where={"gpu_model": H100}) == {"a": 0.3}


def test_a_stock_exporter_gives_all_but_effective_hours_and_names_the_counter(books):
    report = books.ingest(Recording().gpu(0, 0, HOUR, "a/p", util=50)).report(period(0, HOUR), rate=1)
    assert [report.totals[f"{name}_gpu_hours"] for name in ("held", "active", "busy", "effective")] == [1, 1, 0.5, None]
    (finding,) = report.findings
    assert "DCGM_FI_PROF_SM_OCCUPANCY" in finding.remedy


def test_rule_17_rows_add_up_and_ties_go_in_key_order(books):
    recording = Recording()
    for card, team in enumerate("cab"):
        recording.gpu(card, 0, 1200, f"{team}/p")
    books.ingest(recording)
    assert books.column("cost", rate=1) == {"a": "0.34", "b": "0.33", "c": "0.33"}
    assert books.column("cost", "gpu", rate=1, where="team=a") == {"GPU-1": "0.34"}


@pytest.mark.parametrize(
    ("currency", "rate", "cost"),
    [("USD", "0.125", "0.12"), ("USD", "0.135", "0.14"), ("JPY", "2.5", "2"), ("KWD", "0.0015", "0.002")],
)
def test_rule_17_half_to_even_in_the_minor_unit(books, currency, rate, cost):
    books.configure(f'currency = "{currency}"').ingest(Recording().gpu(0, 0, HOUR, "a/p"))
    assert books.column("cost", rate=rate) == {"a": cost}


def test_rule_17_usage_with_no_rate_is_never_priced_at_zero(books):
    recording = Recording().gpu(0, 0, HOUR, "a/p").gpu(1, 0, HOUR, "a/p", model=A100).gpu(2, 0, HOUR, "b/p", model=A100)
    books.ingest(recording)
    assert books.report().totals["cost"] is None
    books.configure('rate = [{ gpu_model = "*H100*", per_gpu_hour = 3 }]')
    assert (books.column("cost"), books.report().totals["cost"]) == ({"a": "3.00", "b": None}, Decimal("3.00"))
    assert "unpriced_usage" in books.codes()


@given(st.lists(st.fractions(0, 3, max_denominator=6) | st.fractions(0, 1000), max_size=20))
def test_many_amounts_are_apportioned_as_few_are(amounts):
    assert apportion_many(amounts) == apportion(amounts)


@given(st.lists(st.fractions(0, 1000), min_size=1, max_size=20), st.integers(-30, 30))
def test_shares_add_up_and_stay_within_a_unit(amounts, off_by):
    shares = apportion(amounts)
    assert sum(shares) == round(sum(amounts, Fraction()))
    assert all(abs(share - amount) < 1 for share, amount in zip(shares, amounts, strict=True))
    if any(amounts):
        other = apportion(amounts, max(0, sum(shares) + off_by))
        assert sum(other) == max(0, sum(shares) + off_by)
        assert min(other) >= 0
