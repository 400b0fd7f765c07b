"""A rule names an annotation that earlier ingests did not store."""

import pytest

from tests.books.reconciliation.helpers import at_stake
from tests.scenario import HOUR, Recording

RULE = '[[team]]\nname_from = "annotation:payer"\n'


def two_pods(**more):
    return Recording().pod("a/p", 0, 2 * HOUR, **more).pod("b/q", 0, 2 * HOUR, 4, annotations={"other": "x"})


def on_the_namespace():
    return two_pods().series("kube_namespace_annotations", {"namespace": "a", "annotation_payer": "red"}, 1, 0, 7200)


@pytest.mark.parametrize("recording", [two_pods(annotations={"payer": "red"}), on_the_namespace()])
def test_the_pods_are_a_break_until_they_are_ingested_again(books, recording):
    assert at_stake(books.ingest(recording)) == {}
    assert at_stake(books.configure(RULE)) == {("annotation_omitted", None): 2}
    assert at_stake(books.ingest(recording)) == {}
    assert books.held() == {"red": 2, "b": 8}
