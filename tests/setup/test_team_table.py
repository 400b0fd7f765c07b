import re
from datetime import date

import pytest

import gpuledger
from gpuledger.api.setup import check_settings
from gpuledger.billing.rules.cost_centres import CostCentres
from gpuledger.setup.load import read_settings
from tests.scenario import HOUR, Recording

PLAIN = "team,namespace,from,until\nMünster,v-*,,2026-11-16\nnlp,v-*,2026-11-16,\n"
NOVEMBER, CHANGE, DECEMBER = date(2026, 11, 1), date(2026, 11, 16), date(2026, 12, 1)


def read(books, table, rule="", more="", encoding="utf-8"):
    (books.folder / "teams.csv").write_bytes(table.encode(encoding))
    return read_settings(books.configure(f'[[team]]\ncsv = "teams.csv"\n{rule}\n{more}').config)


@pytest.mark.parametrize(
    ("table", "encoding"),
    [
        (PLAIN, "utf-8-sig"),
        (PLAIN.replace(",", "\t").replace("\n", "\r\n"), "utf-16"),
        ("sep=;\nTeams, as of today\n;;;\n" + PLAIN.replace(",", ";") + ";;;\n", "cp1252"),
        (PLAIN.replace("team,namespace,from,until", " Team Name, NAMESPACE ,Valid from,Until"), "utf-8"),
        (PLAIN.replace("2026-11-16", "16.11.2026"), "utf-8"),
        (PLAIN.replace("2026-11-16", "11/16/26 00:00"), "utf-8"),
        (PLAIN.replace("2026-11-16", '"Nov 16, 2026"'), "utf-8"),
        (PLAIN.replace("16,\n", "16,9999-12-31\n"), "utf-8"),
        ("notes,until,namespace,team,from\nhi,2026-11-16,v-*,Münster\n,,v-*,nlp,2026-11-16", "utf-8"),
    ],
)
def test_as_people_save_it(books, table, encoding):
    rules = read(books, table, encoding=encoding).team
    assert [(rule.name, rule.match, rule.start, rule.until, rule.csv) for rule in rules] == [
        ("Münster", {"namespace": "v-*"}, None, CHANGE, None),
        ("nlp", {"namespace": "v-*"}, CHANGE, None, None),
    ]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("", "line 1: The header lacks"),
        ("team,namespace\n", "no rows"),
        ("team,owner\na,b", "lacks a column: it has 'owner', 'team'"),
        ("team,user,namspace\na,b,c", "line 1.*Did you mean 'namespace'"),
        ("team,user,untill\na,b,", "Did you mean 'until'"),
        ("team,user,to\na,b,2026-11-30", "may or may not include its day"),
        ("team,user,User\na,b,c", "Two columns"),
        ("team,user\n\n,b", "line 3: The row names no team"),
        ("team,user\na,b\nTotal,", "line 3: The row has nothing to match on"),
        ("team,user\nnlp,b\nNLP,c", "line 3: The team 'NLP' is 'nlp' on line 2"),
        ("team,user\na,b\0\nc,d", "control character"),
        ("team,user,cost_centre\na,b,4.1E+11", "rounded by a spreadsheet"),
        ("team,user\na,b,c", "line 2: The row has more cells"),
        ('team,user\na,"b, c"', "looks like a list"),
        ('team,user\na,"b\nc,d\n', "line 2: a quote is not closed"),
        ("team,user\na,b\nc,b", "line 3.*to 'c', and line 2 gives it to 'a'"),
        ("team,user,cost center\na,b,1\na,b,2", "line 3.*the same usage to '2', and line 2"),
        ("team,user,from\na,b,01/02/2026", "line 2.*day first or the month first"),
        ("team,user,from\na,b,13/02/2026\na,c,02/13/2026", "line 3.*month first, and line 2"),
        ("team,user,from\na,b,2026-11-02 08:00", "no time of day"),
        ("team,user,from\na,b,2026-02-30", "line 2: from '2026-02-30' is not a date"),
        ("team,user,from,until\na,b,2026-02-01,2026-02-01", "never in force"),
    ],
)
def test_what_is_unclear_is_refused(books, table, message):
    with pytest.raises(gpuledger.InputError, match=message):
        read(books, table)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("team,user,department\na,b,x\na,c,y", "line 3.*the team 'a' in 'y', and teams.csv line 2 puts it in 'x'"),
        ("team,user,department\na,b,Physics\nc,d,physics", "line 3: The department 'physics' is 'Physics'"),
        ("team,user,department\na,b,x > y\nc,d,z > y", "line 3.*puts 'y' in 'z', and teams.csv line 2 in 'x'"),
        ("team,user,department\na,b,x > y\nc,d,y > x", "line 3: This row makes a cycle"),
        ("team,user,department\na,b,x > > y", "line 2.*has an empty level"),
        ("team,user,department\na,b,#N/A", "line 2.*a spreadsheet's error"),
        ("team,user,Department,Dept\na,b,x,y", "Two columns could be department"),
        ("team,user,Departments,Email,Mail\na,b,x,y,z", "Did you mean 'department'"),
    ],
)
def test_unclear_departments_stop_only_settings_that_use_departments(books, table, message):
    settings = read(books, table)
    assert (settings.team[0].name, settings.department) == ("a", ())
    for findings in (check_settings(books.config, ledger=books.path).findings, books.ledger.apply().findings):
        said = [f"{one.message} {one.remedy}" for one in findings if one.code == "column_not_read"]
        assert re.search(message, said[0])
    (books.folder / "budgets.csv").write_text("department,amount,per\nx,5,month")
    for more in (
        '[[rate]]\nmatch.department = "x"\nper_gpu_hour = 1',
        '[[budget]]\ncsv = "budgets.csv"',
        '[[department]]\nname = "other"',
    ):
        with pytest.raises(gpuledger.InputError, match=message):
            read(books, table, more=more)


def test_two_columns_of_addresses_stop_nothing_else(books):
    settings = read(books, "team,user,department,Email,Mail\na,b,x,b@example.org,Main Street")
    assert (settings.team[0].email, settings.department[0].name) == ((), "x")


def test_a_mistake_does_not_cost_a_ledger_its_departments(books):
    read(books, "team,user,department\na,b,x")
    books.ledger.apply()
    read(books, "team,user,department\na,b,x\na,c,y")
    with pytest.raises(gpuledger.InputError, match=r"would lose its departments.*line 3"):
        books.ledger.apply()
    read(books, "team,user\na,b")
    assert books.ledger.apply().changes


def test_rows_inherit_the_rules_match_and_dates(books):
    [rule] = read(books, PLAIN, 'match.cluster = "a"\nfrom = 2026-11-20').team
    assert (rule.name, rule.start, rule.place) == ("nlp", date(2026, 11, 20), "teams.csv line 3")
    assert rule.match == {"cluster": "a", "namespace": "v-*"}
    with pytest.raises(gpuledger.InputError, match=r"line 3: team\[1\].match.namespace is also a column"):
        read(books, PLAIN, 'match.namespace = "a"')


def test_cost_centres_go_by_their_dates_between_the_exceptions_and_the_globs(books):
    table = """team,user,cost_centre,from,until
        a,u1,new,2026-11-16,
        a,u1,old,,2026-11-16
        b*,u2,007,2026-11-16,
        c,u3,overruled,,"""
    more = '[[cost_centre]]\nteam = "c"\nname = "own"\n[[cost_centre]]\nteam = "*"\nname = "rest"'
    centres = CostCentres(read(books, table, more=more))
    found = {
        team: [centres.of_usage(team, day, {}.get)[0][0] for day in (NOVEMBER, CHANGE)]
        for team in ("a", "b*", "bb", "c")
    }
    assert found == {"a": ["old", "new"], "b*": ["rest", "007"], "bb": ["rest", "rest"], "c": ["own", "own"]}


def test_a_teams_grants_go_by_their_rows_while_it_has_several(books):
    table = "team,account,cost_centre,from\na,x,NSF,\na,y,NIH,2026-11-16\na,z,,"
    centres = CostCentres(read(books, table))
    found = {
        one: [centres.of_usage("a", day, {"account": one}.get)[0][0] for day in (NOVEMBER, CHANGE)] for one in "xz"
    }
    assert found == {"x": ["NSF", "NSF"], "z": ["NSF", None]}
    assert centres.of_usage("a", DECEMBER, {"account": "y"}.get)[0][0] == "NIH"


def test_mail_addresses_as_people_paste_them(books):
    table = (
        'team,user,E-mail\na,u1,"""Lee, Ann"" <ann@example.org>; bo@example.org, cy@example.org"\nb,u2,ask Bo\nc,u3,'
    )
    addresses = [rule.email for rule in read(books, table).team]
    assert addresses == [("ann@example.org", "bo@example.org", "cy@example.org"), (), ()]
    said = [one.message for one in check_settings(books.config, ledger=books.path).findings]
    assert any("line 3: email 'ask' is not a mail address" in message for message in said)


def test_it_is_found_beside_the_settings_and_names_the_teams(books):
    read(books, "team,namespace,label:env,phone\nvision,v-*,,x\nnlp,n,prod,y\nrobots,r,,z")
    books.ingest(Recording().gpu(0, 0, HOUR, "v-1/p").gpu(1, 0, HOUR, "n/p"))
    assert books.held() == {"vision": 1, "n": 1}
    said = {one.code: one.message for one in check_settings(books.config, ledger=books.path).findings}
    assert "2 rows (line 3, 4)" in said["rule_matches_nothing"]
    assert "not read: 'phone'" in said["team_table_reading"]
    (books.folder / "teams.csv").unlink()
    with pytest.raises(gpuledger.InputError, match=r"line 2: team\[1\].csv 'teams.csv' cannot be read"):
        books.report()
