import json
import random
from decimal import Decimal
from itertools import product

import pytest

from gpuledger import InputError
from gpuledger.model.results.changes import GPU_PARTS, OTHER_PARTS
from gpuledger.model.results.statements import describe_difference
from tests.books.months import RATE, jobs
from tests.books.test_properties import MONTHS, SEEDS, some_jobs, some_settings
from tests.scenario import DAY, HOUR, Recording
from tests.sources.slurm.sacct import job, records
from tests.web.conftest import Served, serving

MODEL_RATES = 'rate = [{ gpu_model = "A100", per_gpu_hour = 2 }, { gpu_model = "H100", per_gpu_hour = 4 }'


def parts(books, month="2026-11"):
    """Each team's parts that are not 0."""
    rows = books.ledger.changes(month).rows
    names = (*GPU_PARTS, *OTHER_PARTS)
    return {row.team: {name: getattr(row, name) for name in names if getattr(row, name)} for row in rows}


def behind(books, team):
    row = books.ledger.changes("2026-11", team=team).rows[0]
    return row.largest, [(one.name, one.amount) for one in row.workloads]


@pytest.fixture
def grown(books):
    """The example of the manual."""
    books.configure(MODEL_RATES + ', { gpu_model = "H100", per_gpu_hour = 5, from = 2026-11-01 }]')
    return books.ingest(
        jobs("1 a 1 10-05 10 A100", "2 a 1 10-05 10", "3 a 1 11-05 10 A100", "4 a 1 11-05 30", "secret b 1 10-05 1")
    )


def test_volume_mix_and_rate(grown):
    assert parts(grown) == {"a": {"volume": 60, "mix": 20, "rate": 30}, "b": {"volume": -4}}
    assert (behind(grown, "a"), behind(grown, "b")) == (
        ("volume", [("4", 90), ("3", 30)]),
        ("volume", [("secret", -4)]),
    )
    assert describe_difference(grown.ledger.statement("2026-11", team="a")) == (
        "This is $110.00 more than in October: +$60.00 from more GPU-hours, +$30.00 from higher mean rates and "
        "+$20.00 from a shift to dearer GPU models."
    )
    whole = describe_difference(grown.ledger.statement("2026-11"))
    assert whole.startswith("This is $106.00 more") and "-$4.00 from teams that have nothing this month" in whole
    assert describe_difference(grown.ledger.statement("2026-10")) is None


def test_the_rounding_of_a_small_month_is_no_change_of_rate(books):
    books.configure('rate = [{ per_gpu_hour = "1.234" }]').ingest(jobs("1 a 1 10-05 0.01", "2 a 100 11-05 100"))
    assert parts(books) == {"a": {"volume": Decimal("12339.99")}}


def moving_on(day):
    old, new = 'name = "old", match = { team = "x" }', 'name = "new", match = { team = "x" }'
    return RATE + f'team = [{{ {old}, until = {day} }}, {{ {new} }}, {{ name_from = "team" }}]'


@pytest.mark.parametrize(("day", "moved"), [("2026-11-01", 40), ("2026-10-15", 20), ("2026-11-15", 20)])
def test_usage_that_a_dated_rule_moves(books, day, moved):
    books.configure(moving_on(day)).ingest(jobs(*(f"{at} x 1 {at} 10" for at in ("10-05", "10-20", "11-05", "11-20"))))
    assert parts(books) == {"old": {"moved": -moved}, "new": {"moved": moved}}


def test_each_team_sees_moved_usage_at_what_it_paid_itself(books):
    books.configure(moving_on("2026-11-01")).ingest(jobs("1 x 1 10-05 10", "2 x 1 11-05 70"))
    assert parts(books) == {"old": {"moved": -20}, "new": {"moved": 140}}
    assert (behind(books, "old"), behind(books, "new")) == (("moved", [("1", -20)]), ("moved", [("2", 140)]))


def test_a_rule_that_was_edited_after_the_close_moves_usage(books):
    rule = RATE + 'team = [{ name = "NAME", match = { team = "x" } }]'
    books.configure(rule.replace("NAME", "old")).ingest(jobs("1 x 1 10-05 10", "2 x 1 11-05 10")).ledger.close(
        "2026-10"
    )
    books.configure(rule.replace("NAME", "new"))
    assert parts(books) == {"old": {"moved": -20, "adjustments": -20}, "new": {"moved": 20, "adjustments": 20}}


def test_a_namespace_that_was_labelled_anew_moves_and_one_that_is_new_does_not(books):
    recording = Recording()
    for card, (namespace, team, start) in enumerate([("x", "old", -10 * DAY), ("x", "new", 0), ("y", "c", 0)]):
        recording.gpu(card, start, start + HOUR, f"{namespace}/pod-{card}")
        recording.series("kube_namespace_labels", {"namespace": namespace, "label_team": team}, 1, start, start + HOUR)
    recording.series("kube_namespace_labels", {"namespace": "x", "label_team": "new"}, 1, -DAY, -DAY + HOUR)
    books.configure(RATE + 'team = [{ name_from = "label:team" }]').ingest(recording)
    assert parts(books) == {"old": {"moved": -2}, "new": {"moved": 2}, "c": {"volume": 2}}


def test_reassignments_and_refunds_are_moves_at_each_teams_own_rate(books):
    books.configure('rate = [{ per_gpu_hour = 2 }, { per_gpu_hour = 7, match = { team = "b" } }]')
    books.ingest(
        jobs("1 a 1 10-05 10", "2 a 1 11-05 5", "3 a 1 11-06 3", "4 a 1 11-07 2", "5 b 1 10-05 1", "6 b 1 11-05 1")
    )
    books.ledger.reassign("3", team="b", reason="Wrong account")
    books.ledger.reassign("4", refund=True, reason="Outage")
    assert parts(books) == {"a": {"moved": -10}, "b": {"moved": 21}}
    assert behind(books, "a") == ("moved", [("3", -6), ("4", -4)])


def test_late_data_and_credits_have_their_own_parts_and_leave_a_closed_month_alone(grown):
    ledger = grown.ledger
    ledger.close("2026-10")
    grown.ingest(jobs("5 a 1 10-09 2")).ledger.credit("a", 3, reason="Outage", month="2026-11")
    expected = {"volume": 60, "mix": 20, "rate": 30, "adjustments": 8, "credits": -3}
    assert parts(grown)["a"] == expected
    frozen, changes = ledger.close("2026-11").statement, ledger.changes("2026-11")
    grown.ingest(jobs("6 a 1 11-09 500")).configure("rate = [{ per_gpu_hour = 9 }]")
    assert (grown.ledger.statement("2026-11"), grown.ledger.changes("2026-11")) == (frozen, changes)
    assert parts(grown)["a"] == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_the_parts_add_up_to_the_difference_between_the_statements(books, seed):
    chance = random.Random(seed)
    books.configure(some_settings(chance, seed % 2)).ingest(*(some_jobs(chance, first) for first in (0, 10, 20)))
    steps = [*chance.sample(MONTHS, 2), "ingest", "settings", "credit", "move", "refund"]
    chance.shuffle(steps)
    for step in steps:
        if step == "ingest":
            books.ingest(some_jobs(chance, 30))
        elif step == "settings":
            books.configure(some_settings(chance, chance.randrange(2)))
        elif step == "credit":
            books.ledger.credit(books.ledger.job("0").team[:1], "1.23", reason="At random", month="2026-09")
        elif step == "refund":
            books.ledger.reassign("11", refund=True, reason="At random")
        elif step == "move":
            others = {row["team"] for row in books.ledger.report().rows} - {books.ledger.job("22").team}
            books.ledger.reassign("22", team=min(others), reason="At random")
        else:
            books.ledger.close(step, force="At random")
    for month in MONTHS[1:]:
        changes = books.ledger.changes(month)
        old, new = (books.ledger.statement(own) for own in (changes.previous_month, month))
        assert (changes.totals.total_before, changes.totals.total_after) == (old.total, new.total)
        for row in changes.rows:
            for statement, gpus, total in ((old, row.before, row.total_before), (new, row.after, row.total_after)):
                own = [line for line in statement.lines if line.team == row.team]
                assert total == sum(line.amount for line in own)
                assert gpus == sum(line.amount for line in own if (line.kind, line.charge) == ("usage", "gpus"))
            assert row.volume + row.mix + row.rate + row.moved == row.after - row.before
            assert sum(getattr(row, name) for name in (*GPU_PARTS, *OTHER_PARTS)) == row.total_after - row.total_before
        by_team = {}
        for one in books.ledger.workload_costs(month).rows:
            by_team[one.team] = by_team.get(one.team, 0) + one.cost
        assert by_team == {row.team: row.after for row in changes.rows if row.team in by_team}


def test_a_tenant_gets_its_own_row_alone(grown):
    with serving(grown.ledger) as url:
        site = Served(grown, {"a": grown.ledger.create_token(team="a")[1]}, url)
        own = site.get("a", "changes", month="2026-11")
        site.get("a", "changes", 404, team="b")
    assert [row["team"] for row in own["rows"]] == ["a"] and own["totals"]["total_before"] == "60.00"
    assert "secret" not in json.dumps(own)


def test_the_command_and_its_filters(grown, run):
    shown = run("changes", "--month", "2026-11", "--ledger", grown.path, "--config", grown.config).stdout
    assert "a $60.00 +$60.00 +$20.00 +$30.00 $170.00" in " ".join(shown.split())
    assert "a, volume: 4 (+$90.00), 3 (+$30.00)" in shown
    assert [row.team for row in grown.ledger.changes(where="team!=a").rows] == ["b"]
    for options, says in (({"team": "aa"}, "has a line for 'aa'"), ({"where": "user=x"}, "cannot have user")):
        with pytest.raises(InputError, match=says):
            grown.ledger.changes(**options)


FACTORS = 'usage_factor = [{ qos = "high", factor = 2 }, { factor = 1 }]\n'
IN_OCTOBER = -10 * DAY


@pytest.mark.parametrize(
    ("later_rate", "expected"),
    [
        ("per_service_unit = 0.1", {"volume": 10, "mix": 40}),
        ("per_service_unit = 0.15", {"volume": 10, "mix": 40, "rate": 30}),
        ("per_gpu_hour = 3", {"volume": 10, "rate": 40}),
    ],
)
def test_more_service_units_for_each_hour_are_no_change_of_rate(books, later_rate, expected):
    rates = f"rate = [{{ per_service_unit = 0.1, until = 2026-11-01 }}, {{ {later_rate}, from = 2026-11-01 }}]"
    books.configure(FACTORS + rates)
    books.ingest(records(job(1, IN_OCTOBER, IN_OCTOBER + 10 * HOUR, 10), job(2, 0, 20 * HOUR, 15, qos="high")))
    assert parts(books) == {"a": expected}
    if "mix" in expected:
        assert behind(books, "a") == ("mix", [("train", 40)])
        assert "+$40.00 from more service units per GPU-hour" in books.ledger.changes("2026-11").rows[0].summary


def test_a_job_that_moves_between_a_rate_for_hours_and_one_for_service_units(books):
    books.configure(FACTORS + 'rate = [{ per_service_unit = 0.1 }, { match.team = "b", per_gpu_hour = 3 }]')
    usual = [
        job(number, start, start + 10 * HOUR, 20, nodes=f"n{number}", account=account)
        for number, (account, start) in enumerate(product("ab", (IN_OCTOBER, 0)), 1)
    ]
    books.ingest(records(*usual))
    books.ledger.reassign("2", team="b", reason="The wrong account")
    assert parts(books) == {"a": {"moved": -20}, "b": {"moved": 30}}
    books.ledger.reassign("4", team="a", reason="The wrong account")
    assert parts(books) == {"a": {}, "b": {}}
