"""Departments above teams: the tree, its keys, and what closed statements keep."""

import csv
import random
from collections import Counter
from decimal import Decimal

import pytest

import gpuledger
from gpuledger.api.setup import check_settings
from gpuledger.ledger.catalog.packed_facts import pack
from gpuledger.ledger.store import Store
from gpuledger.model.departments import levels_of
from gpuledger.model.evidence import Kind, Span, Subject, pairs
from gpuledger.model.results.statements import describe_difference
from tests.books.months import NOVEMBER, RATE, amounts, jobs
from tests.scenario import DAY, HOUR, Sacct, unix

TEAMS = 'team = [{ name_from = "team" }]\n'
TREE = """
department = [
    { name = "science" },
    { name = "physics", parent = "science", teams = ["optics", "laser-*"] },
    { name = "physics", teams = "mover", until = 2026-11-16 },
    { name = "arts", teams = "mover", from = 2026-11-16 },
]
"""
JOBS = ("1 optics 1 11-02 10", "2 laser-x 1 11-02 5", "3 mover 1 11-15T20 10", "4 loner 1 11-02 1")


@pytest.fixture
def faculty(books):
    return books.configure(RATE + TEAMS + TREE).ingest(jobs(*JOBS))


def cost_by(books, by="team", where=()):
    return books.column("cost", by, during=NOVEMBER, where=where)


def test_a_team_is_in_the_department_of_the_time_of_use(faculty):
    assert cost_by(faculty, "department") == {"physics": "38.00", "arts": "12.00", None: "2.00"}
    assert cost_by(faculty, "department_path") == {"science > physics": "38.00", "arts": "12.00", None: "2.00"}
    waits = faculty.ledger.queue(NOVEMBER, by="department").rows
    assert {row["department"]: row["started"] for row in waits} == {"physics": 3, None: 1}


def test_a_condition_fits_any_level(faculty):
    under = {"optics": "20.00", "laser-x": "10.00", "mover": "8.00"}
    assert cost_by(faculty, where="department=science") == cost_by(faculty, where="department=phys*") == under
    assert cost_by(faculty, where="department!=science") == {"mover": "12.00", "loner": "2.00"}
    assert cost_by(faculty, where="department=") == {"loner": "2.00"}
    assert cost_by(faculty, where="department=sci*ics") == {}


def test_the_tree_has_a_subtotal_at_every_level(faculty):
    rows = [(row.depth, row.team or row.department, str(row.cost)) for row in faculty.ledger.departments(NOVEMBER).rows]
    assert rows == [
        (0, "arts", "12.00"),
        (1, "mover", "12.00"),
        (0, "science", "38.00"),
        (1, "physics", "38.00"),
        (2, "laser-x", "10.00"),
        (2, "mover", "8.00"),
        (2, "optics", "20.00"),
        (0, "loner", "2.00"),
    ]


def test_rates_and_budgets_match_any_level(faculty):
    rates = 'rate = [{ per_gpu_hour = 2 }, { per_gpu_hour = 1, match = { department = "science" } }]\n'
    faculty.configure(rates + TEAMS + TREE + 'budget = [{ amount = 100, match = { department = "science" } }]')
    assert cost_by(faculty, "department") == {"physics": "19.00", "arts": "12.00", None: "2.00"}
    assert [row["spent"] for row in faculty.ledger.budget("2026-11").rows] == [19]


def test_a_departments_statement_has_its_part_of_a_team_that_moved(faculty):
    faculty.ledger.credit("mover", 5, reason="A node failed", month="2026-11")
    part = faculty.ledger.statement("2026-11", department="science")
    assert (amounts(part), str(part.total)) == ({"laser-x": "10.00", "mover": "6.00", "optics": "20.00"}, "36.00")
    assert [(one.held_gpu_hours, len(one.top_workloads)) for one in part.teams] == [(5, 1), (4, 0), (10, 1)]
    with pytest.raises(gpuledger.InputError, match="Did you mean 'science'"):
        faculty.ledger.statement("2026-11", department="sciense")


def test_a_departments_export_has_its_own_lines_and_workloads(faculty):
    assert faculty.ledger.close("2026-11").outcome == "closed"
    found = {}
    for view, column in (("lines", "amount"), ("workloads", "cost")):
        faculty.ledger.export("csv", faculty.folder / "out.csv", department="arts", view=view)
        rows = csv.DictReader((faculty.folder / "out.csv").read_text("utf-8-sig").splitlines())
        found[view] = [(row["team"], row["department_path"], row[column]) for row in rows]
    assert found["lines"] == found["workloads"] == [("mover", "arts", "12.00")]


def test_a_closed_statement_keeps_its_departments_and_a_new_tree_adjusts_nothing(faculty):
    closed = faculty.ledger.close("2026-11").statement
    faculty.configure(RATE + TEAMS + 'department = [{ name = "all", teams = "*" }]')
    assert faculty.ledger.statement("2026-11") == closed
    assert faculty.ledger.departments(NOVEMBER, statement=True).rows[0].department == "arts"
    assert cost_by(faculty, "department") == {"all": "52.00"}
    assert faculty.ledger.statement("2026-12").lines == []


def test_late_usage_goes_to_the_department_of_its_time(faculty):
    assert faculty.ledger.close("2026-11").outcome == "closed"
    december = faculty.ingest(jobs("5 mover 1 11-03 1", "6 mover 1 11-20 2")).ledger.statement("2026-12")
    found = {(line.department_path, line.cause, line.held_gpu_hours, str(line.amount)) for line in december.lines}
    assert found == {("science > physics", "data", 1, "2.00"), ("arts", "data", 2, "4.00")}


def with_accounts(books, **parents):
    """Each account has a parent, or a list of parents with the seconds at which each was read."""
    with Store(books.path).write() as transaction:
        for account, seen in parents.items():
            readings = [(seen, 0)] if isinstance(seen, str) else seen
            spans = [Span("parent", pairs(name=name), "", *[int(unix(at)) * 1000] * 2, 0) for name, at in readings]
            transaction.index(1).save([(Subject(Kind.ACCOUNT, account), pack(spans), None)])
    return books


@pytest.fixture
def slurm(books):
    runs = Sacct().run(1, 0, 2 * DAY, account="smith").run(2, 0, HOUR, account="physics")
    books.ingest(runs.run(3, 0, HOUR, account="lee").run(4, 0, HOUR, account="guest"))
    moves = [("physics", 0), ("chemistry", DAY - 1)]
    tree = {"science": "root", "physics": "science", "chemistry": "science", "guest": "root"}
    return with_accounts(books, **tree, smith=moves, lee="chemistry", jones="physics")


def test_slurms_whole_tree_as_it_was_on_each_day(slurm):
    slurm.configure('department = [{ from_slurm = true, parent = "uni" }, { name = "uni" }]')
    rows = slurm.report(by="department_path,team").rows
    assert {(row["department_path"], row["team"]): row["held_gpu_hours"] for row in rows} == {
        ("uni > science > physics", "smith"): 24,
        ("uni > science > chemistry", "smith"): 24,
        ("uni > science > physics", "physics"): 1,
        ("uni > science > chemistry", "lee"): 1,
        ("uni", "guest"): 1,
    }


def test_a_team_of_several_accounts_and_an_exception_to_slurms_tree(slurm):
    slurm.configure("""
        team = [{ name = "joint", match = { account = ["lee", "physics"] } }]
        department = [{ from_slurm = true }, { name = "chemistry", teams = "guest" }]
    """)
    rows = slurm.report(by="team,department_path", where="team!=smith").rows
    assert {row["team"]: row["department_path"] for row in rows} == {"joint": "science", "guest": "science > chemistry"}


def test_a_cycle_through_slurms_accounts_is_named(slurm):
    slurm.configure(
        'department = [{ from_slurm = true }, { name = "science", parent = "physics" }, { name = "physics" }]'
    )
    with pytest.raises(gpuledger.InputError, match=r"cycle of departments: .*science is in physics"):
        slurm.report(by="department")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ('name = "a"\nparent = "b"|name = "b"\nparent = "a"', r"line 4: department\[2\] makes a cycle.*'a' is in 'b'"),
        ('name = "a"\nparent = "a"', "makes a cycle of departments: 'a' is in 'a'"),
        (
            'name = "a"\nparent = "sciense"|name = "science"',
            "line 1: .*'sciense', which is not.*Did you mean 'science'",
        ),
        ('name = "a"\nteams = "x"|name = "b"\nteams = ["x"]', r"line 4: .*team 'x' in 'b', and department\[1\] .* 'a'"),
        ('name = "a"\nteams = "nlp-*"|name = "b"\nteams = "nlp-1"', "the team 'nlp-1' in 'a', and .* in 'b'"),
        ('name = "a"\nparent = "b"|name = "a"\nparent = "c"|name = "b"|name = "c"', "puts 'a' in 'c', and .* in 'b'"),
        ('name = "a > b"', "line 2.*cannot have '>'"),
        ('teams = "x"', "either a name or from_slurm"),
    ],
)
def test_what_is_no_tree_is_refused_with_its_place(books, entries, message):
    books.configure("".join(f"[[department]]\n{entry}\n" for entry in entries.split("|")))
    with pytest.raises(gpuledger.InputError, match=message):
        books.report()


def test_two_departments_may_swap_places(faculty):
    swap = '{ name = "a", parent = "b", until = 2026-11-16 }, { name = "b", parent = "a", from = 2026-11-16 }'
    faculty.configure(f'{RATE}department = [{swap}, {{ name = "a", teams = "mover" }}]')
    assert cost_by(faculty, "department_path", "team=mover") == {"b > a": "8.00", "a": "12.00"}


def test_what_only_the_data_can_show(faculty):
    tree = '{ name = "a", teams = "laser-*" }, { name = "b", teams = "*-x" }, { name = "c", teams = "optiks" }'
    faculty.configure(f"{RATE}{TEAMS}department = [{tree}]")
    said = {one.code: one.message for one in faculty.ledger.statement("2026-11").findings}
    assert said["two_departments"] == "The team laser-x fits the departments a and b. It is counted in a."
    said = {one.code: one.message for one in check_settings(faculty.config, ledger=faculty.path).findings}
    assert "optics (10.0 GPU-hours)" in said["no_department"]


def random_site(books, seed):
    """Awkward prices, a pool, a shared team, splits, and teams and departments that move in the middle of the month."""
    pick, teams = random.Random(seed), [f"t{number}" for number in range(8)]
    tree, centres = [{"name": "d0"}], []
    for number in range(1, 7):
        day = f"2026-11-{pick.randint(2, 28):02}"
        tree += [
            {"name": f"d{number}", "parent": f"d{pick.randrange(number)}", edge: day} for edge in ("until", "from")
        ]
    for team in teams[1:]:
        day = f"2026-11-{pick.randint(2, 28):02}"
        tree += [{"name": f"d{pick.randrange(7)}", "teams": team, edge: day} for edge in ("until", "from")]
        centres.append(
            f'{{ team = "{team}", name = "c{pick.randrange(3)}", until = 2026-11-{pick.randint(2, 28):02} }}'
        )
    entries = ["{" + ", ".join(f'{key} = "{value}"' for key, value in entry.items()) + "}" for entry in tree]
    settings = f"""
        rate = [{{ per_gpu_hour = 1.3337 }}, {{ per_gpu_hour = 0.0171, gpu_model = "A100" }}]
        pool = [{{ amount = {pick.randint(1, 999)}.01, gpu_model = "H100" }}]
        team = [{{ name = "t7", match = {{ team = "t7" }}, spread = "even" }}, {{ name_from = "team" }}]
        cost_centre = [{", ".join(centres)}, {{ team = "*", split = {{ c0 = 33.3, c1 = 66.7 }} }}]
    """
    rows = [
        f"{job} {pick.choice(teams)} 1 11-{pick.randint(1, 26):02} {pick.randint(1, 900) / 10} "
        + pick.choice(["H100", "A100"])
        for job in range(40)
    ]
    books.configure(settings).ingest(jobs(*rows))
    books.ledger.credit(pick.choice(teams), "10.01", reason="A node failed", month="2026-11")
    return settings, f"department = [{', '.join(entries)}]"


def sums(rows, key, amount):
    found = Counter()
    for row in rows:
        found[key(row)] += amount(row)
    return found


@pytest.mark.parametrize("seed", range(3))
def test_every_level_adds_up_to_the_minor_unit(books, seed):
    settings, tree = random_site(books, seed)
    flat = books.ledger.statement("2026-11")
    ledger = books.configure(settings + tree).ledger
    statement, by_team = ledger.statement("2026-11"), ledger.report(NOVEMBER)
    # The tree moves no cent between teams or cost centres.
    payer, amount = (lambda line: (line.team, line.cost_centre)), (lambda line: line.amount)
    assert sums(statement.lines, payer, amount) == sums(flat.lines, payer, amount)
    assert len({line.id for line in statement.lines}) == len(statement.lines)
    of_days = sums(statement.days, lambda day: day.line, amount)
    assert all(of_days[line.id] == line.amount for line in statement.lines if line.charge == "gpus")
    of_usage, of_lines = ledger.departments(NOVEMBER), ledger.departments(NOVEMBER, statement=True)
    for whole, total in ((of_usage, by_team.totals["cost"]), (of_lines, statement.total)):
        subtotals = {tuple(levels_of(row.department_path)): row.cost for row in whole.rows if row.team is None}
        parts = sums(whole.rows, lambda row: tuple(levels_of(row.department_path)[: row.depth]), lambda row: row.cost)
        assert parts == subtotals | {(): total} and len(subtotals) > 3
    of_teams = sums((row for row in of_usage.rows if row.team), lambda row: row.team, lambda row: row.cost)
    assert of_teams == {row["team"]: row["cost"] for row in by_team.rows}
    for name in random.Random(seed).sample(sorted({row.department for row in of_usage.rows} - {None}), 2):
        usage_cost, lines_cost = (
            sum((row.cost for row in whole.rows if row.team is None and row.department == name), Decimal())
            for whole in (of_usage, of_lines)
        )
        report = ledger.report(NOVEMBER, by="day,cost_centre", where={"department": name})
        assert report.totals["cost"] == sum(row["cost"] for row in report.rows) == usage_cost
        assert ledger.statement("2026-11", department=name).total == lines_cost
    assert ledger.report(NOVEMBER, by="cost_centre,day").totals["cost"] == by_team.totals["cost"]


def test_a_departments_statement_has_its_own_last_month(books):
    october = ("5 optics 1 10-02 4", "6 mover 1 10-03 20", "7 laser-gone 1 10-05 3", "8 loner 1 10-06 9")
    books.configure(RATE + TEAMS + TREE).ingest(jobs(*JOBS, *october))
    science = books.ledger.statement("2026-11", department="science")
    assert (science.total, science.previous_total) == (38, 54)
    assert {one.team: one.previous_total for one in science.teams} == {"optics": 8, "laser-x": None, "mover": 40}
    assert describe_difference(science) == (
        "This is $16.00 less than in October: -$38.00 from teams that joined or left and +$22.00 from more GPU-hours."
    )
    arts = books.ledger.statement("2026-11", department="arts")
    assert (arts.previous_total, arts.teams[0].previous_total, describe_difference(arts)) == (None, None, None)
