"""A rule misses a label's or an annotation's value only by its letter case."""

import pytest

from gpuledger.billing.pricing.lookup.own_labels import LabelValues
from tests.books.reconciliation.helpers import at_stake
from tests.scenario import HOUR, Recording

END = 2 * HOUR
BREAK = {("letter_case_differs", None): 2}
TEAM = '[[team]]\nname = "red"\nmatch = { "label:cc" = "CC-1" }\n'
FROM_LABEL = '[[team]]\nname_from = "label:cc"\n'
ANY_RATE = "[[rate]]\nper_gpu_hour = 1\n"


def labelled(value):
    recording = Recording().pod("a/p", 0, END, labels={"cc": value}, annotations={"cc": value})
    recording.series("kube_namespace_labels", {"namespace": "a", "label_unit": value}, 1, 0, END)
    return recording.node("labels", 1, 0, END, label_cc=value)


@pytest.mark.parametrize(
    "settings",
    [
        TEAM,
        TEAM.replace("CC-1", "CC-*"),
        TEAM.replace("label:cc", "annotation:cc"),
        TEAM.replace("label:cc", "label:unit"),
        TEAM.replace("label:cc", "namespace_label:unit"),
        TEAM.replace("label:cc", "user") + '[telemetry]\nuser_from = ["label:cc"]',
        '[[rate]]\nper_gpu_hour = 2\nmatch = { "node_label:cc" = "CC-1" }\n' + ANY_RATE,
        FROM_LABEL + '[[rate]]\nper_gpu_hour = 2\nmatch = { team = "CC-1" }\n' + ANY_RATE,
        '[[cost_centre]]\nteam = "a"\nname = "x"\nmatch = { "label:cc" = "CC-1" }',
        FROM_LABEL + '[[cost_centre]]\nteam = "CC-1"\nname = "x"',
        '[[cloud_node]]\nper_hour = 8\nmatch = { "node_label:cc" = "CC-1" }',
    ],
)
def test_it_is_a_break_until_the_rule_has_the_spelling(books, settings):
    assert at_stake(books.configure(settings).ingest(labelled("cc-1"))) == BREAK
    assert at_stake(books.configure(settings.replace("CC-", "cc-"))) == {}


def test_a_value_in_upper_case_is_missed_too(books):
    assert at_stake(books.configure(TEAM.lower()).ingest(labelled("CC-1"))) == BREAK
    assert books.held() == {"a": 2}


@pytest.mark.parametrize(
    "settings",
    [
        TEAM.replace('"CC-1"', '["CC-1", "cc-1"]'),
        TEAM + TEAM.replace("red", "blue").lower(),
        TEAM.replace("red", "a"),
        TEAM.replace(" }", ', namespace = "b" }'),
        '[[team]]\nname = "first"\nmatch = { namespace = "a" }\n' + TEAM,
        '[[rate]]\nper_gpu_hour = 1\nmatch = { "label:cc" = "CC-1" }\n' + ANY_RATE,
    ],
    ids=["both listed", "a rule of its own", "the same team", "another key", "an earlier rule", "the same price"],
)
def test_a_bill_that_the_letter_case_does_not_decide_has_no_break(books, settings):
    assert at_stake(books.configure(settings).ingest(labelled("cc-1"))) == {}


def test_a_site_with_both_spellings_has_two_values(books):
    books.configure(TEAM).ingest(labelled("cc-1").pod("b/q", 0, END, labels={"cc": "CC-1"}))
    assert (at_stake(books), books.held()) == ({}, {"a": 2, "red": 2})


def test_two_spellings_of_one_pods_label_are_one_value(books):
    recording = labelled("cc-1").pod("b/q", 0, END, labels={"cc": "CC-1"})
    lower = {"namespace": "b", "pod": "q", "uid": "uid-q", "label_cc": "cc-1", "instance": "other"}
    books.configure(TEAM).ingest(recording.series("kube_pod_labels", lower, 1, -HOUR, END))
    assert at_stake(books) == BREAK


def test_no_labels_are_read_without_such_a_rule(books, monkeypatch):
    monkeypatch.delattr(LabelValues, "distinct")
    assert at_stake(books.configure(FROM_LABEL + ANY_RATE).ingest(labelled("cc-1"))) == {}
