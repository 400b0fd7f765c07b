"""A team rule or a rate goes by a label or an annotation that the site does not export."""

import pytest

from gpuledger.api.setup import check_settings
from tests.books.reconciliation.helpers import at_stake
from tests.scenario import HOUR, Recording

END = 2 * HOUR
# For each key, a series that shows that its kind is exported, and the label that gives the key on it.
KEYS = {
    "node_label:pool": ("kube_node_labels", {"node": "n1"}, "label_pool"),
    "namespace_label:pool": ("kube_namespace_labels", {"namespace": "a"}, "label_pool"),
    "annotation:pool": ("kube_pod_annotations", {"namespace": "a", "pod": "p", "uid": "uid-p"}, "annotation_pool"),
}


def one_pod():
    return Recording().pod("a/p", 0, END)


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("rule", ['[[team]]\nname_from = "%s"', '[[rate]]\nper_gpu_hour = 1\nmatch = { "%s" = "x" }'])
def test_it_is_a_break_until_that_kind_of_metadata_is_exported(books, key, rule):
    books.configure(rule % key).ingest(one_pod())
    assert at_stake(books) == {("metadata_not_exported", None): 2}
    metric, labels, name = KEYS[key]
    books.ingest(Recording().series(metric, labels | {name: "x"}, 1, HOUR, END))
    assert at_stake(books) == {}
    assert "key_never_seen" not in books.codes()


@pytest.mark.parametrize("key", KEYS)
def test_a_name_that_nothing_has_may_be_left_out_of_the_allowlist_and_is_only_a_warning(books, key):
    metric, labels, _ = KEYS[key]
    books.configure(f'[[team]]\nname_from = "{key}"').ingest(one_pod().series(metric, labels, 1, 0, END))
    assert at_stake(books) == {}
    assert "key_never_seen" in books.codes()
    checked = check_settings(books.config, ledger=books.folder / "ledger")
    assert [one.subject for one in checked.findings if one.code == "key_never_seen"] == [key]


@pytest.mark.parametrize(
    "rules",
    [
        '[[team]]\nname = "x"\nmatch = { namespace = "a" }\n[[team]]\nname_from = "node_label:pool"',
        '[[team]]\nname = "x"\nmatch = { namespace = "b", "node_label:pool" = "x" }',
        '[[team]]\nname_from = "node_label:pool"\nfrom = 2099-01-01',
        '[[rate]]\nper_gpu_hour = 1\ngpu_model = "*T4*"\nmatch = { "node_label:pool" = "x" }',
    ],
)
def test_nothing_is_at_stake_where_the_rule_could_not_have_applied(books, rules):
    assert at_stake(books.configure(rules).ingest(one_pod())) == {}


@pytest.mark.parametrize(("date", "is_break"), [("from = 2026-01-01", True), ("", False)])
def test_an_exception_below_the_winning_rate_could_have_applied(books, date, is_break):
    broad = '[[rate]]\nper_gpu_hour = 2\nmatch = { team = "a" }\n'
    narrow = f'[[rate]]\nper_gpu_hour = 1\nmatch = {{ team = "a", "node_label:pool" = "x" }}\n{date}'
    assert bool(at_stake(books.configure(broad + narrow).ingest(one_pod()))) == is_break
