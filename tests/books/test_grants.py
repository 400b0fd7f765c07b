"""Rule 16: a cost centre goes by the time of use, and one team can hold several."""

from msgspec.structs import replace

from gpuledger.books import close
from gpuledger.setup.load import read_settings
from tests.books.months import NOVEMBER, RATE, amounts, errors
from tests.scenario import DAY, HOUR, Sacct

TABLE = '[[team]]\ncsv = "teams.csv"\n'
RENEWED = "team,account,cost_centre,from,until\nlab,lab,OLD,,2026-11-16\nlab,lab,NEW,2026-11-16,\n"
# Ten hours before the 16th, and thirty after.
ACROSS = Sacct().run(1, 14 * DAY - 10 * HOUR, 14 * DAY + 30 * HOUR, account="lab")


def with_table(books, table, more=""):
    (books.folder / "teams.csv").write_text(table)
    return books.configure(RATE + more + TABLE)


def by_centre(books, kind=None, month="2026-11"):
    return amounts(books.ledger.statement(month), kind, by="cost_centre")


def test_a_job_that_runs_past_a_grants_end_is_cut_there(books):
    statement = with_table(books, RENEWED).ingest(ACROSS).ledger.statement("2026-11")
    assert [(line.cost_centre, line.held_gpu_hours, line.amount) for line in statement.lines] == [
        ("NEW", 30, 60),
        ("OLD", 10, 20),
    ]
    assert books.column("cost", "cost_centre", during=NOVEMBER) == {"OLD": "20.00", "NEW": "60.00"}
    explained = books.ledger.explain(statement.lines[1].id)
    assert (explained.totals["held_gpu_hours"], explained.totals["cost"]) == (10, 20)


def test_two_grants_at_once_go_by_the_account_and_have_their_own_budgets_and_rates(books):
    budget = 'budget = [{ amount = 100, match = { cost_centre = "NIH" } }]\n'
    with_table(books, "team,account,cost_centre\nlab,nsf,NSF\nlab,nih,NIH\nlab,own,\n", budget)
    books.ingest(
        Sacct().run(1, 0, HOUR, account="nsf").run(2, 0, 2 * HOUR, account="nih").run(3, 0, 3 * HOUR, account="own")
    )
    assert by_centre(books) == {"NSF": "2.00", "NIH": "4.00", None: "6.00"}
    assert [row["spent"] for row in books.ledger.budget("2026-11").rows] == [4]
    books.configure('rate = [{ per_gpu_hour = 2 }, { per_gpu_hour = 1, match = { cost_centre = "N*" } }]\n' + TABLE)
    assert by_centre(books) == {"NSF": "1.00", "NIH": "2.00", None: "6.00"}


def test_a_split_that_begins_in_the_month_joins_the_same_centres_line(books):
    centres = '{ team = "lab", name = "A", until = 2026-11-16 }, { team = "lab", split = { A = 60, B = 40 } }'
    statement = books.configure(f"{RATE}cost_centre = [{centres}]").ingest(ACROSS).ledger.statement("2026-11")
    assert [(line.cost_centre, line.held_gpu_hours, line.amount) for line in statement.lines] == [
        ("A", 28, 56),
        ("B", 12, 24),
    ]
    assert books.held("cost_centre", during=NOVEMBER) == {"A": 28, "B": 12}
    days = books.report(NOVEMBER, by="day", where="cost_centre=B").rows
    assert [(row["day"], str(row["cost"])) for row in days] == [("2026-11-16", "19.20"), ("2026-11-17", "4.80")]


def test_shared_cost_and_credits_go_where_the_teams_own_cost_went(books):
    shared = '[[team]]\nname = "all"\nmatch = { account = "all" }\nspread = "even"\n'
    with_table(books, RENEWED, shared).ingest(ACROSS, Sacct().run(2, 0, 4 * HOUR, account="all"))
    assert by_centre(books, "shared") == {None: "-8.00", "OLD": "2.00", "NEW": "6.00"}
    assert books.ledger.close("2026-11", force="The test has two jobs.").outcome == "closed"
    books.ledger.credit("lab", 4, reason="A node failed", month="2026-11")
    books.ledger.credit("lab", 1, reason="A gift", month="2026-12")
    assert by_centre(books, "credit", "2026-12") == {"OLD": "-1.00", "NEW": "-4.00"}


def test_unused_reserved_time_goes_by_its_day(books):
    owned = 'inventory = [{ nodes = "n9", gpu_model = "H100", gpus_per_node = 1, owner = "lab" }]\n'
    with_table(books, RENEWED, owned + 'reservation = [{ owner = "*" }]\n').ingest(ACROSS, period=NOVEMBER)
    assert by_centre(books, "unused") == {"OLD": "720.00", "NEW": "720.00"}


def test_a_workload_can_be_moved_to_another_grant(books):
    with_table(books, RENEWED + "lab,other,NIH,,\n").ingest(ACROSS)
    done = books.ledger.reassign("1", grant="NIH", reason="It ran under the wrong account")
    assert [(row.cost_centre, row.before, row.after) for row in done.rows] == [
        ("NEW", 60, 0),
        ("NIH", 0, 80),
        ("OLD", 20, 0),
    ]
    assert by_centre(books) == books.column("cost", "cost_centre", during=NOVEMBER) == {"NIH": "80.00"}


def closed_by_whole_months(books, monkeypatch, table):
    """Closes November as version 2 of the rules did, which widened a table's cost centres to whole months."""
    settings = read_settings(with_table(books, table).ingest(ACROSS).config)

    def widen(entry):
        start, until = entry.start and entry.start.replace(day=1), entry.until and entry.until.replace(month=12, day=1)
        return replace(entry, start=start, until=until)

    with monkeypatch.context() as former:
        former.setattr(close, "RULES_VERSION", 2)
        former.setattr(
            "gpuledger.setup.team_table.make_cost_centres", lambda _: [(widen(one), 2) for one in settings.cost_centre]
        )
        return books.ledger.close("2026-11", force="The test has one job.").statement


def test_the_corrected_rule_adjusts_a_closed_month_with_the_cause_rules(books, monkeypatch):
    closed = closed_by_whole_months(books, monkeypatch, RENEWED)
    assert amounts(closed, by="cost_centre") == {"OLD": "80.00"}
    lines = books.ledger.statement("2026-12").lines
    assert {(line.cost_centre, line.cause, line.amount) for line in lines} == {
        ("OLD", "rules", -60),
        ("NEW", "rules", 60),
    }
    assert "repricing" in errors(books.ledger.close("2026-12", dry_run=True))
    assert books.ledger.statement("2026-11") == closed
    # A date that was changed after the close is still a change of settings.
    with_table(books, RENEWED.replace("11-16", "11-17"))
    assert {line.cause for line in books.ledger.statement("2026-12").lines} == {"settings"}


def test_a_closed_month_that_the_corrected_rule_leaves_alone_gets_no_adjustment(books, monkeypatch):
    closed_by_whole_months(books, monkeypatch, RENEWED.replace("11-16", "11-25"))
    assert books.ledger.statement("2026-12").lines == []
