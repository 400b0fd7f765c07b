"""What the reader accepts and refuses, with no data involved."""

import random
import tomllib
from datetime import date, timedelta
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuledger
from gpuledger.billing.rules.rules import Rules
from gpuledger.core.documents.toml import KeyLines, format_value
from gpuledger.model.settings import overlaps
from gpuledger.model.settings.overlaps import conditions_of, find_shadowed
from gpuledger.model.settings.schema import Settings, TeamRule
from gpuledger.setup.load import LoadedSettings, read_settings


def said(findings):
    return [
        (int(one.subject.rpartition(" ")[2]), one.message.partition(": ")[2] + " " + one.remedy) for one in findings
    ]


def mistakes(books, text):
    return said(LoadedSettings(books.configure(text).config).errors)


def remarks(books, text):
    return said(LoadedSettings(books.configure(text).config).remarks())


def test_wrong_kinds_and_contradictions_come_together_in_the_order_of_the_file(books):
    found = mistakes(
        books,
        """timezone = "europe/berln"
        [[rate]]
        per_gpu_hour = "-1"
        from = 2026-03-01
        until = 2026-02-01
        [[team]]
        nme = "a"
        match.nmespace = "a"
        [[rate]]
        gpu_model = "*"
        """,
    )
    assert [(line, text.split()[0]) for line, text in found] == [
        (1, "timezone"),
        (3, "rate[1].per_gpu_hour"),
        (5, "rate[1]"),
        (7, "team[1].nme"),
        (8, "team[1].match"),
        (9, "rate[2]"),
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('currency = "EUO"', "Did you mean 'EUR'"),
        ('currency = "eur"', "three capital letters"),
        ('cost_center = [{ team = "a", name = "b" }]', "Did you mean 'cost_centre'"),
        ("floor = 0.5", "belongs under [billing]"),
        ('billing.timezone = "UTC"', "top of the file"),
        ('billing.model = "efective"', "Did you mean 'effective'"),
        ('billing.idle = "platfrom"', "Did you mean 'platform'"),
        ("billing.calibration = nan", "at least 0.001"),
        ("rate = { per_gpu_hour = 1 }", "[[rate]]"),
        ("rate = [{ price = 1 }]", "Did you mean 'per_gpu_hour'"),
        ('rate = [{ per_gpu_hour = "3,50" }]', "decimal point"),
        ("rate = [{ per_gpu_hour = true }]", "cannot be true"),
        ("rate = [{ per_gpu_hour = inf }]", "from 0 to 10^9"),
        ('rate = [{ per_gpu_hour = 1, qos = "low" }]', "belongs in `match`"),
        ('rate = [{ per_gpu_hour = 1, match = { gpu_model = "a" } }]', "beside `match`"),
        ('team = [{ name = "a", place = "x" }]', "place is not a setting"),
        ('team = [{ name = "a", name_from = "user" }]', "Keep one"),
        ('team = [{ match = { user = "a" } }]', "has no `name`, `name_from` or `csv`"),
        ('team = [{ name_from = "labels.team" }]', "Did you mean 'label:team'"),
        ('team = [{ name = "a", match = { user = [] } }]', "can never match"),
        ('team = [{ name = "a", match = { qos = "x" } }]', "cannot match on 'qos'"),
        ('team = [{ name = "a", spread = "evn" }]', "Did you mean 'even'"),
        ('team = [{ name = "a", spread = { b = 33.3, c = 66.6 } }]', "adds up to 99.9"),
        ('team = [{ name = "a", spread = { a = 50, c = 50 } }]', "own team"),
        ('cost_centre = [{ team = "a", split = {} }]', "adds up to 0"),
        ('cost_centre = [{ team = "a", name = "b", match = { department = "c" } }]', "cannot match on 'department'"),
        ("pool = [{ amount = 1, until = 2026-12-31 }]", "2027-01-01"),
        ('pool = [{ amount = 1, month = "2026-11", from = 2026-01-01 }]', "cannot go with"),
        ('pool = [{ amount = 1, month = "2026-13" }]', '"2026-11"'),
        ("pool = [{ amount = 1.005 }]", "more decimals than USD"),
        ("pool = [{ amount = 120.000 }]", "no thousands separator"),
        ('currency = "JPY"\npool = [{ amount = 1.5 }]', "no decimals"),
        ("pool = [{ amount = 1.1e15 }]", "10^15"),
        ('reservation = [{ nodes = "n1" }]', "team is missing"),
        ('reservation = [{ nodes = "n[2-1]", team = "a" }]', "rising ranges"),
        ('reservation = [{ name = "a", owner = "b" }]', "Keep one"),
        ("budget = [{ amount = 0 }]", "more than zero"),
        ('budget = [{ gpu_hours = 1, per = "period", from = 2026-01-01 }]', "both `from` and `until`"),
        ('waste.idle_for = "soon"', "not a duration"),
        ('job_table.columns.jobb = "x"', "Did you mean 'job'"),
        ('telemetry.labels.nod = "x"', "Did you mean 'node'"),
        ("currency = \u201cEUR\u201d", "curly quotes"),
        ('team = [{ name = "a", match = { label:team = "a" } }]', "quotes around the key"),
    ],
)
def test_one_error_gets_one_message(books, text, words):
    [(line, message)] = mistakes(books, f"# A comment\n\n{text}\n")
    assert line == 3 + text.count("\n")
    assert words in message


def test_a_sections_own_objection_has_the_line_of_its_key(books):
    assert mistakes(books, '[waste]\nhot_for = "5m"\nidle_for = "90s"')[0][0] == 3


@pytest.mark.parametrize(
    "text",
    [
        'warehouse_url = "postgresql://me:hunter2@db"',
        "export.warehouse_url = postgresql://me:hunter2@db",
        'export.warehouse_url = ["postgresql://me:hunter2@db"]',
        'export = "postgresql://me:hunter2@db"',
    ],
)
def test_a_password_is_never_shown(books, text):
    with pytest.raises(gpuledger.InputError) as error:
        read_settings(books.configure(text).config)
    assert "hunter2" not in str(error.value)


def test_numbers_are_as_typed_wherever_they_stand(books):
    books.configure("""
        pool = [{ amount = 999999999999999.99 }]
        budget = [{ amount = 0.1 }]
        team = [{ name = "x" }, { name = "a", spread = { b = 33.3333333333333333333, c = "66.6666666666666666667" } }]
        cost_centre = [{ team = "a", split = { x = 0.1, y = 99.9 } }]
    """)
    settings = read_settings(books.config)
    assert (settings.pool[0].amount, settings.budget[0].amount) == (Decimal("999999999999999.99"), Decimal("0.1"))
    assert settings.team[1].spread["b"] == Decimal("33.3333333333333333333")
    assert settings.cost_centre[0].split == {"x": Decimal("0.1"), "y": Decimal("99.9")}
    assert [rule.place for rule in settings.team] == ["team[1]", "team[2]"]


def test_lines_in_every_form_of_toml():
    text = '''a = """
[[t]]
x = "\\""" # not a key
"""
b.'c.d' . "e\\u0041" = 1979-05-27 07:32:00 # [[t]]
[[t]]
x = [  # ]
  1.5,

  { y = "]#", z = [
    'a', \'\'\'it's
\'\'\' ] },
]
[t.u]
x = 1
[[t]]
[[t.v]]
[[t.v]]
x = 1
'''
    assert tomllib.loads(text)["t"][1]["v"][1] == {"x": 1}
    expected = {
        ("b", "c.d", "eA"): 5,
        ("t", 1): 6,
        ("t", 1, "x", 1): 8,
        ("t", 1, "x", 2, "z"): 10,
        ("t", 1, "x", 2, "z", 2): 11,
        ("t", 1, "u", "x"): 15,
        ("t", 2, "absent"): 16,
        ("t", 2, "v", 2, "x"): 19,
    }
    assert {path: KeyLines(text).line_of(path) for path in expected} == expected


@given(st.dictionaries(st.text(), st.text() | st.lists(st.text()), max_size=4))
def test_any_text_is_written_on_one_line_and_read_back(table):
    text = f"a = {format_value(table)}\nb = 1"
    assert tomllib.loads(text)["a"] == table
    assert len(text.splitlines()) == KeyLines(text).line_of(("b",)) == 2


@pytest.mark.parametrize(
    ("earlier", "later", "is_dead"),
    [
        ('name = "a"', 'match.user = "x"', True),
        ('name = "a", match.namespace = "v-*"', 'match = { namespace = ["v-1", "v-2*"], user = "x" }', True),
        ('name = "a", match.namespace = "*-dev"', 'match.namespace = "v*-dev"', True),
        ('name_from = "namespace"', 'match.namespace = "v"', True),
        ('name_from = "label:team"', 'match.namespace = "v"', False),
        ('name = "a", match.namespace = "v-*"', 'match.namespace = ["v-1", "w"]', False),
        ('name = "a", match.namespace = "v?"', 'match.namespace = "v*"', False),
        ('name = "a", match = { namespace = "v", user = "x" }', 'match.namespace = "v"', False),
        ('name = "a", until = 2026-11-16', 'match.namespace = "v"', False),
    ],
)
def test_a_shadowed_team_rule(books, earlier, later, is_dead):
    found = remarks(books, f'team = [\n{{ {earlier} }},\n{{ name = "b", {later} }}]')
    assert [(line, "goes to team[1] first" in text) for line, text in found] == [(3, True)] * is_dead


def test_a_rule_that_is_called_shadowed_never_wins():
    chance, dead_in_all = random.Random(1), 0
    globs, names = ["a", "ab", "a*", "*b", "*", "?", "a?", "[ab]*", "*a*"], [None, "a", "b", "ab", "ba", "aab"]
    days = [date(2026, 1, 1) + timedelta(days=n) for n in range(3)]
    for _ in range(150):
        rules = [
            TeamRule(
                **chance.choice([{"name": "x"}, {"name_from": "user"}]),
                **chance.choice([{}, {"start": days[1]}, {"until": days[1]}, {"until": days[2]}]),
                match={key: chance.sample(globs, 2) for key in ("user", "namespace") if chance.random() < 0.8},
                place=str(position),
            )
            for position in range(6)
        ]
        dead = {position for position, _ in find_shadowed([(rule, conditions_of(rule)) for rule in rules])}
        book, cases = Rules(Settings(team=tuple(rules))), [{"user": a, "namespace": b} for a in names for b in names]
        winners = {int(rule.place) for day in days for case in cases if (rule := book.team(day, case.get)[1])}
        assert not dead & winners
        dead_in_all += len(dead)
    assert dead_in_all > 100


def test_rules_are_not_compared_each_with_each(monkeypatch):
    compared, takes = [], overlaps._Earlier.takes
    monkeypatch.setattr(overlaps._Earlier, "takes", lambda *both: compared.append(1) or takes(*both))
    rules = [TeamRule(name="x", match={"cluster": "c", "user": f"*{n:04}*"}) for n in range(1000)]
    assert list(find_shadowed([(rule, rule.match) for rule in rules])) == []
    assert len(compared) < 64 * len(rules)


def test_what_never_applies_or_repeats_is_remarked_on_and_stops_nothing(books):
    found = remarks(
        books,
        """rate = [{ gpu_model = "*H100*", per_gpu_hour = 1 },
            { gpu_model = "*h100*", per_gpu_hour = 2 },
            { gpu_model = "*h100*", per_gpu_hour = 3, from = 2026-01-01 }]
        pool = [{ amount = 5 },
            { amount = 5.00 }]
        cost_centre = [{ team = "*", name = "a" },
            { team = "b", name = "b" }]
        team = [{ name = "a", match = { namespace = "a", account = "a" } }]""",
    )
    assert sorted(line for line, _ in found) == [2, 5, 7, 8]
    assert len(read_settings(books.config).rate) == 3
