import json

import pytest

import gpuledger
from gpuledger.api.setup import check_settings
from tests.scenario import A100, DAY, H100, HOUR, Books, Recording

A10 = "NVIDIA A10"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """For four hours. Node n2 has one card, which is free for the last three."""
    recording = Recording().gpu(0, 0, 4 * HOUR, "vision-a/p").gpu(1, 0, 4 * HOUR, "vision-b/p", model=A10)
    recording.gpu(2, 0, HOUR, "nlp/p", model=A100, node="n2").gpu(2, HOUR, 4 * HOUR, model=A100, node="n2")
    return Books(tmp_path_factory.mktemp("fleet")).ingest(recording)


def check(books, text):
    return check_settings(books.configure(text).config, ledger=books.path)


def rows(result):
    return [(row.rule, row.matched, row.gpu_hours) for row in result.rows]


def said(result, code):
    return [
        f"{one.message} {one.remedy}".partition("toml, ")[2] or one.message
        for one in result.findings
        if one.code == code
    ]


def test_each_rate_shows_its_models_and_a_loose_glob_is_pointed_out(fleet):
    result = check(
        fleet, 'rate = [{ gpu_model = "*A10*", per_gpu_hour = 1 },\n{ gpu_model = "H100", per_gpu_hour = 2 }]'
    )
    assert rows(result) == [("rate[1]", A10, 4), ("rate[1]", A100, 1), ("rate[2]", None, 0)]
    assert result.ok
    assert said(result, "glob_matches_more")[0].startswith(
        f"line 1: rate[1] has the glob '*A10*', which also takes {A100}."
    )
    [nothing] = said(result, "rule_matches_nothing")
    assert nothing.startswith("line 2: rate[2]") and H100 in nothing
    assert said(result, "unpriced_usage") == [f"No rate applies to {H100} (4.0 GPU-hours)."]


def test_sound_settings_get_no_finding(fleet):
    result = check(
        fleet,
        """rate = [{ gpu_model = "*A100*", per_gpu_hour = 2 }, { gpu_model = "*A10*", per_gpu_hour = 1 }]
        pool = [{ gpu_model = "*H100*", amount = 100 }]
        team = [{ name = "vision", match.namespace = "vision-*" }, { name_from = "namespace" }]
        cost_centre = [{ team = "nlp", name = "1" }, { team = "*", split = { a = 50, b = 50 } }]
        reservation = [{ nodes = "n1", team = "vision" }, { nodes = "n2", team = "nlp" }]
        budget = [{ team = "v*", gpu_hours = 5, match.gpu_model = "*H100*" }]""",
    )
    assert result.findings == []
    assert rows(result) == [
        ("rate[1]", A100, 4),
        ("rate[2]", A10, 4),
        ("rate[2]", A100, 0),
        ("pool[1]", H100, 4),
        ("team[1]", "vision", 8),
        ("team[2]", "nlp", 1),
        ("cost_centre[1]", "nlp", 4),
        ("cost_centre[2]", "vision", 8),
        ("reservation[1]", None, 0),
        ("reservation[2]", "nlp", 3),
        ("budget[1]", "vision", 4),
    ]


def test_what_matches_nothing_and_what_nothing_matches(fleet):
    result = check(
        fleet,
        """team = [{ name = "vision", match.namespace = "vision-*", spread = { nlpp = 100 } },
            { name = "nlp", match.namespace = "npl" },
            { name = "later", from = 2027-01-01 }]
        cost_centre = [{ team = "vison", name = "1" }]
        budget = [{ team = "nlp", amount = 1, match.cluster = "other" }]
        reservation = [{ nodes = "x[1-2]", team = "a" },
            { owner = "a" },
            { name = "a" }]
        pool = [{ amount = 1, cluster = "other" },
            { amount = 1, month = "2026-10" }]
        rate = [{ per_gpu_hour = 0 }]""",
    )

    def lines(code):
        return sorted(int(text.split()[1].rstrip(":")) for text in said(result, code))

    assert lines("rule_matches_nothing") == [2, 4, 5, 6, 7, 8]
    assert "Did you mean 'nlp'" in said(result, "rule_matches_nothing")[0]
    assert "Did you mean 'vision'" in said(result, "rule_matches_nothing")[1]
    assert (lines("spread_to_unknown_team"), lines("rule_not_tried"), lines("zero_rate")) == ([1], [3], [11])
    assert lines("pool_without_usage") == [9, 10]
    assert said(result, "unmapped_usage") == ["No team rule matches namespace nlp (1.0 GPU-hours)."]
    assert said(result, "no_cost_centre") == ["There is no cost centre for nlp (1.0 GPU-hours)."]


def test_the_file_is_not_remembered_and_with_none_the_remembered_settings_are_checked(books, monkeypatch):
    monkeypatch.chdir(books.folder)
    books.configure("rate = [{ per_gpu_hour = 2 }]").ingest(Recording().gpu(0, 0, HOUR, "a/p")).report()
    check(books, 'timezone = "Asia/Kolkata"\nrate = [{ per_gpu_hour = 7 }]')
    assert gpuledger.Ledger(books.path).report().totals["cost"] == 2
    result = check_settings(ledger=books.path)
    assert (result.file, [row.says for row in result.rows]) == (None, ["all: 2"])


def test_a_closed_month_fixes_the_zone(books):
    books.configure("rate = [{ per_gpu_hour = 2 }]").ingest(Recording().gpu(0, -300 * DAY, HOUR - 300 * DAY, "a/p"))
    assert books.ledger.close("2026-01", force="The samples end while the pod runs").outcome == "closed"
    result = check(books, '\ntimezone = "Asia/Kolkata"')
    assert not result.ok
    assert said(result, "settings_mistake")[0].startswith('line 2: This ledger closed 2026-01 with timezone = "UTC"')


def test_the_command(fleet, run, tmp_path):
    arguments = "check", fleet.config, "--ledger", fleet.path
    fleet.configure('team = [{ name = "=cmd\\u001b" }]')
    table = run(*arguments).stdout
    assert "=cmd\\x1b" in table and "9.0" in table and "0 errors" in table
    fleet.configure('team = [{ name = "a" }, { name = "b" }]')
    assert "team[2] can never apply" in run(*arguments, expect=1).stdout
    fleet.configure("\ncurrency = USD")
    [finding] = json.loads(run(*arguments, "--format", "json", expect=1).stdout)["findings"]
    assert (finding["code"], finding["subject"]) == ("settings_mistake", f"{fleet.config}, line 2")
    assert "Cannot read" in run("check", "absent.toml", expect=2).stderr
    assert not (tmp_path / "default-ledger").exists()


def test_a_policy_or_an_exemption_that_fits_nothing_is_pointed_out(fleet):
    policy = '[[policy]]\nname = "{}"\nwhen = "idle"\nmatch = {{ team = "{}" }}\n'
    exempt = 'exempt = [{ team = "vision-b" }, { team = "vison-a" }]\n'
    result = check(fleet, policy.format("a", "vision-*") + exempt + policy.format("b", "robots"))
    typo, unused = said(result, "rule_matches_nothing")
    assert "policy[1] exempts team=vison-a, which fits nothing" in typo and "vision-a" in typo
    assert "policy[2] is for team=robots" in unused


@pytest.mark.parametrize(("name", "warnings"), [("nlp", 0), ("grant", 0), ("grnt", 1), ("all", 1)])
def test_a_policy_for_no_budget_that_can_hold_work_is_pointed_out(fleet, name, warnings):
    budgets = 'budget = [{ team = "nlp", gpu_hours = 9 }, { name = "grant", team = "vision-a", gpu_hours = 9 }, '
    budgets += '{ name = "all", gpu_hours = 9 }]\n'
    result = check(fleet, f'{budgets}policy = [{{ name = "p", when = "over_budget", budget = "{name}" }}]')
    assert len(said(result, "rule_matches_nothing")) == warnings
