"""Clusters whose only source is the API server."""

import pytest

from tests.scenario import HOUR, Recording, exactly, period
from tests.sources.kubernetes.stand_in import ScriptedServer, node, pod

FIRST_HOUR = period(0, HOUR)


def time_sliced():
    """Two cards, with four replicas each."""
    manifest = node(gpus=8)
    manifest["metadata"]["labels"] = {"nvidia.com/gpu.replicas": "4"}
    return manifest


def at_stake(books, during=FIRST_HOUR):
    return {(one.cause, one.node): one.gpu_hours for one in books.ledger.reconcile(during).breaks}


def test_pods_on_a_node_that_is_not_described_are_a_break_until_it_is(books, monkeypatch):
    of_a_slice = pod("nlp/small", 0)
    of_a_slice["spec"]["containers"][0]["resources"]["requests"] = {"nvidia.com/mig-1g.10gb": "1"}
    server = ScriptedServer(monkeypatch).put(0, "pods", pod("nlp/train", 0, 2)).put(1, "pods", of_a_slice)
    server.read(books, 1, 1800, HOUR)
    assert at_stake(books) == {("node_not_described", "n1"): exactly(2)}
    server.put(HOUR + 1, "nodes", time_sliced()).read(books, HOUR + 60)
    assert (at_stake(books), books.held("workload", during=FIRST_HOUR)["train"]) == ({}, exactly(0.5))


def test_an_exporter_describes_a_node(books, monkeypatch):
    ScriptedServer(monkeypatch).put(0, "pods", pod("nlp/train", 0)).read(books, 0, 1800, HOUR)
    assert at_stake(books.ingest(Recording().gpu(0, 0, HOUR, "nlp/train", util=50))) == {}


def test_only_gpus_that_the_api_server_does_not_list_are_held_without_a_card(books, monkeypatch):
    server = ScriptedServer(monkeypatch).put(-1, "nodes", node()).put(0, "pods", pod("nlp/train", 0, 8))
    server.read(books, 0, 1800, HOUR)
    assert "held_without_card" not in books.codes(during=FIRST_HOUR)
    books.ingest(Recording().pod("nlp/tune", 0, HOUR, node="n2"))
    (finding,) = (one for one in books.report(FIRST_HOUR).findings if one.code == "held_without_card")
    assert finding.message.startswith("1.0") and "on n2 for nlp/tune" in finding.message


def test_a_node_that_only_a_scrape_lists_may_lack_its_labels(books):
    recording = Recording().node("status_capacity", 8, 0, HOUR, resource="nvidia_com_gpu").pod("nlp/train", 0, HOUR)
    assert "held_without_card" in books.ingest(recording).codes()


@pytest.mark.parametrize(("has_vanished", "gpu_hours"), [(True, 2), (False, 1.5)])
def test_a_gap_puts_cards_at_stake_and_not_replicas(books, monkeypatch, has_vanished, gpu_hours):
    server = ScriptedServer(monkeypatch).put(-1, "nodes", time_sliced()).put(0, "pods", pod("nlp/train", 0, 2))
    if has_vanished:
        server.delete(HOUR + 600, "pods", pod("nlp/train", 0, 2))
    server.read(books, 0, 1800, HOUR)
    server.read(books, 2 * HOUR, forgetting=True)
    assert at_stake(books, period(0, 2 * HOUR)) == {("not_watched", None): pytest.approx(gpu_hours, abs=1e-3)}
