"""Cards whose series the stack has marked as a tenant's."""

import pytest

from tests.scenario import HOUR, Recording, period

MARKED = {"_gpuledger_tenant": "nvidia"}
FIRST_HOUR = period(0, HOUR)


def two_nodes():
    """The exporter of n2 has its monitor in a namespace that is not trusted."""
    recording = Recording().gpu(0, 0, HOUR, "vision/train")
    return recording.gpu(1, 0, HOUR, "nlp/tune", node="n2", **MARKED).gpu(2, 0, HOUR, node="n2", util=0, **MARKED)


def breaks_of(books):
    return books.ledger.reconcile(FIRST_HOUR).breaks


def test_cards_that_are_left_out_are_a_break_until_their_namespace_is_trusted(books):
    (found,) = breaks_of(books.ingest(two_nodes()))
    assert (found.cause, found.gpu_hours) == ("cards_left_out", pytest.approx(2, abs=0.02))
    assert "in the namespace nvidia," in found.message
    assert books.held("namespace", during=FIRST_HOUR) == {"vision": pytest.approx(1)}

    books.configure('[telemetry]\ntrusted_namespaces = ["nvidia"]')
    assert breaks_of(books.ingest(two_nodes())) == []
    assert books.held("namespace", during=FIRST_HOUR) == {"vision": pytest.approx(1), "nlp": pytest.approx(1)}


def test_a_second_scrape_of_a_card_is_no_break(books):
    recording = Recording().gpu(0, 20, HOUR, "vision/train").gpu(0, 0, HOUR, "rival/train", **MARKED)
    assert breaks_of(books.ingest(recording)) == []


def test_a_node_whose_pods_are_billed_from_their_records_is_no_break(books):
    recording = two_nodes().node("status_capacity", 2, 0, HOUR, node="n2", resource="nvidia_com_gpu")
    books.ingest(recording.pod("nlp/tune", 0, HOUR, node="n2"))
    assert "cards_left_out" not in {one.cause for one in breaks_of(books)}


def test_a_forged_label_starts_no_cluster_and_hides_no_break(books):
    books.ingest(Recording().gpu(0, 0, HOUR, "vision/train").gpu(1, 0, HOUR, cluster="made-up", **MARKED))
    assert [(one.cause, one.cluster) for one in breaks_of(books)] == [("cards_left_out", "default")]


def records(**labels):
    """n2 has four GPUs and no exporter, and a pod holds two of them."""
    recording = Recording().node("status_capacity", 4, 0, HOUR, node="n2", resource="nvidia_com_gpu")
    lines = recording.pod("nlp/tune", 0, HOUR, 2, node="n2").lines
    return [line.replace("{", "{" + "".join(f'{name}="{value}",' for name, value in labels.items())) for line in lines]


def test_records_that_are_left_out_are_a_break_until_their_namespace_is_trusted(books):
    recording = Recording(records(**MARKED)).gpu(0, 0, HOUR, "vision/train")
    (found,) = breaks_of(books.ingest(recording))
    assert (found.cause, found.gpu_hours) == ("records_left_out", pytest.approx(4, abs=0.04))

    books.configure('[telemetry]\ntrusted_namespaces = ["nvidia"]')
    assert "records_left_out" not in {one.cause for one in breaks_of(books.ingest(recording))}
    assert books.held("namespace", during=FIRST_HOUR)["nlp"] == pytest.approx(2)


def test_a_tenants_own_copy_of_kube_state_metrics_is_no_break(books):
    books.ingest(Recording([*records(), *records(**MARKED)]))
    assert "records_left_out" not in {one.cause for one in breaks_of(books)}


def test_a_node_whose_cards_and_records_are_both_left_out_is_at_stake_once(books):
    books.ingest(Recording([*two_nodes().lines, *records(**MARKED)]))
    assert [one.cause for one in breaks_of(books)] == ["cards_left_out"]
