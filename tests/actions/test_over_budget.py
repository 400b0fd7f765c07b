"""Which places a budget holds, and when it lets them go. The lever is a stand-in."""

import pytest

import gpuledger
from gpuledger.actions.over_budget import BudgetPolicies
from tests.actions.stand_ins import Site, idle
from tests.books.test_departments import with_accounts
from tests.scenario import DAY, HOUR, Recording, Sacct, stop_clock, unix
from tests.sources.kubernetes.kueue import watch

NOW = 2 * HOUR


def policy(more='match = { team = ["a", "b", "nlp"] }'):
    return f'\n[[policy]]\nname = "budgets"\nwhen = "over_budget"\nenforce = true\n{more}\n'


def pods(*names, **labels_by_pod):
    """Each pod works on one GPU for two hours."""
    recording = Recording()
    for name in names:
        recording.pod(name, 0, NOW, node=name, labels=labels_by_pod.get(name.partition("/")[2]))
        idle(recording, name, 0, NOW, name, 90, node=name)
    return recording


def due(books, settings):
    stop_clock(unix(NOW))
    result = books.configure(settings).ledger.act()
    return sorted(one.subject for one in result.actions if one.step == "warn"), [one.code for one in result.findings]


@pytest.mark.parametrize(("limit", "held"), [(2.01, []), (2, ["Namespace/a"])])
def test_a_hold_comes_at_the_limit(books, limit, held):
    books.ingest(pods("a/x", "c/y"))
    assert due(books, f'budget = [{{ team = "*", gpu_hours = {limit} }}]' + policy()) == (held, [])


@pytest.mark.parametrize(
    ("rules", "held"),
    [
        ("", ["Namespace/a", "Namespace/b"]),
        # Another team has worked there.
        ('{ name_from = "label:team" }, ', ["Namespace/a"]),
        # Another team has not worked there yet, but has a place there by the rules.
        ('{ name = "guests", match = { namespace = "b", user = "eve" } }, ', ["Namespace/a"]),
        ('{ name_from = "label:project", match = { namespace = "b" } }, ', ["Namespace/a"]),
        ('{ name = "nlp", match = { namespace = "b", user = "ann" } }, ', ["Namespace/a", "Namespace/b"]),
    ],
)
def test_a_namespace_that_another_team_shares_is_not_held(books, rules, held):
    books.ingest(pods("a/x", "b/y", "b/guest", guest={"team": "guests"}))
    teams = f'team = [{rules}{{ name = "nlp", match = {{ namespace = ["a", "b"] }} }}]\n'
    findings = [] if len(held) == 2 else ["budget_not_held"]
    assert due(books, teams + 'budget = [{ team = "nlp", gpu_hours = 1 }]' + policy()) == (held, findings)


def test_a_namespace_that_has_changed_hands_is_its_new_teams(books):
    books.ingest(
        Recording().pod("a/old", -2 * DAY, HOUR - 2 * DAY).gpu(0, -2 * DAY, HOUR - 2 * DAY, "a/old"), pods("a/x")
    )
    teams = 'team = [{ name = "nlp", match = { namespace = "a" }, from = 2026-11-01 }]\n'
    stop_clock(unix(NOW))
    books.configure(teams + 'budget = [{ team = "nlp", gpu_hours = 1 }]' + policy())
    assert [(one.subject, one.team) for one in books.ledger.act().actions] == [("Namespace/a", "nlp")]


@pytest.mark.parametrize(
    ("budget", "choice", "expected"),
    [
        ('department = "science"', 'budget = "grant"', (["Namespace/a", "Namespace/b"], [])),
        ('department = "science"', 'budget = "other"', ([], [])),
        ('department = "science"', 'budget = "grant"\nexempt = [{ team = "b" }]', (["Namespace/a"], [])),
        ('match = { namespace = "c" }', 'budget = "grant"', (["Namespace/c"], [])),
        ('team = "a", match = { gpu_model = "*H100*" }', 'budget = "grant"', ([], ["budget_not_held"])),
        ('team = "a"', 'budget = "grant"\nhold = ["slurm"]', ([], ["budget_not_held"])),
        ('per = "month"', 'budget = "grant"', ([], [])),
        ('match = { cluster = "default" }', 'budget = "grant"', ([], [])),
    ],
)
def test_the_places_of_each_kind_of_budget(books, budget, choice, expected):
    books.ingest(pods("a/x", "b/y", "c/z"))
    settings = 'department = [{ name = "science", teams = ["a", "b"] }]\n'
    settings += f'budget = [{{ name = "grant", gpu_hours = 1, {budget} }}]'
    assert due(books, settings + policy(choice)) == expected


def test_a_teams_queue_in_a_shared_namespace_is_held_alone(books, monkeypatch):
    books.ingest(pods("b/x", "b/y", x={"kueue_x_k8s_io_cluster_queue_name": "research"}))
    watch(books, monkeypatch, 0, NOW)
    settings = 'team = [{ name = "nlp", match = { queue = "research" } }]\nbudget = [{ team = "*", gpu_hours = 1 }]'
    choice = 'match = { team = ["nlp", "b"] }\nhold = ["kueue", "quota"]'
    assert due(books, settings + policy(choice)) == (["b/LocalQueue/main"], ["budget_not_held"])


@pytest.mark.parametrize(
    ("holder", "held"),
    [('team = "physics"', []), ('team = "smith"', ["smith"]), ('department = "physics"', ["physics", "smith"])],
)
def test_an_account_is_held_only_with_all_those_below_it(books, holder, held):
    books.ingest(Sacct().run(1, 0, NOW, account="physics").run(2, 0, NOW, account="smith"))
    with_accounts(books, physics="root", smith="physics", guest="root")
    settings = f'department = [{{ from_slurm = true }}]\nbudget = [{{ name = "grant", gpu_hours = 1, {holder} }}]'
    assert due(books, settings + policy('budget = "grant"'))[0] == [f"SlurmAccount/{name}" for name in held]


def test_doubt_sets_no_hold_and_keeps_none_from_being_lifted(books):
    site, budget = Site(books, BudgetPolicies()), 'budget = [{{ team = "*", gpu_hours = {} }}]'
    # Two pods hold the one card of b's node.
    books.ingest(pods("a/x", "b/y").pod("b/more", 0, NOW, node="b/y")).configure(budget.format(1) + policy())
    site.round(NOW)
    assert [*site.lever.off] == ["a"]
    assert [one.subject for one in site.result.actions if "The open break" in one.detail] == ["Namespace/b"]
    books.ingest(Recording().pod("a/more", 0, NOW, node="a/x"))
    site.round(NOW)
    assert [*site.lever.off] == ["a"]
    books.configure(budget.format(9) + policy())
    assert site.round(NOW)["Namespace/a"] == "lift" and not site.lever.off


def test_spending_that_is_not_known_changes_nothing_until_the_budget_renews(books):
    site, budget = Site(books, BudgetPolicies()), 'budget = [{ team = "*", amount = 1 }]\n'
    books.ingest(pods("a/x", "b/y", "b/unpriced", "c/z", x={"paid": "yes"}, y={"paid": "yes"}))
    books.configure(budget + 'rate = [{ per_gpu_hour = 1, match = { "label:paid" = "yes" } }]' + policy())
    assert site.round(NOW)["Namespace/b"] == "held_back" and [*site.lever.off] == ["a"]
    books.configure(budget + policy())
    assert site.round(NOW + HOUR) == {} and [*site.lever.off] == ["a"]
    assert site.round(29 * DAY) == {"Namespace/a": "lift"}


def test_a_place_is_held_until_the_last_of_its_budgets_is_raised(books):
    site = Site(books.ingest(pods("a/x")), BudgetPolicies())
    for later, (first, second, is_held) in enumerate([(1, 1, True), (9, 1, True), (9, 9, False), (1, 9, True)]):
        budgets = f'{{ team = "a", gpu_hours = {first} }}, {{ match = {{ namespace = "a" }}, gpu_hours = {second} }}'
        books.configure(f"budget = [{budgets}]" + policy())
        site.round(NOW + later)
        assert ("a" in site.lever.off) == is_held
    assert (site.lever.applied, site.lever.undone) == (["a", "a"], ["a"])


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        (policy('budget = "*"'), "fits everything"),
        (policy('budget = "x"\nexempt = [{ user = "ann" }]'), "cannot go by user"),
        (policy('budget = "x"').replace("over_budget", "idle"), "applies only to"),
    ],
)
def test_a_policy_is_refused(books, settings, problem):
    with pytest.raises(gpuledger.InputError, match=problem):
        books.configure(settings).ledger.act()
