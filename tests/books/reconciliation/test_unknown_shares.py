"""Breaks for replicas, slices, claims and resources whose size nothing gives."""

import pytest

from tests.books.reconciliation.helpers import at_stake
from tests.scenario import H100, HOUR, Recording

POD = {"namespace": "a", "pod": "p", "uid": "uid-p"}


def advertising(units):
    return Recording().node("status_capacity", units, 0, 2 * HOUR, resource="nvidia_com_gpu")


def one_pod_on_four_units():
    return advertising(4).pod("a/p", 0, 2 * HOUR).gpu(0, 0, 2 * HOUR, "a/p")


def test_guessed_time_slicing_puts_the_rest_of_a_whole_card_at_stake(books):
    assert at_stake(books.ingest(one_pod_on_four_units())) == {("replicas_guessed", "n1"): 1.5}


@pytest.mark.parametrize(
    "evidence",
    [
        Recording().node("labels", 1, 0, HOUR, label_nvidia_com_gpu_replicas=4),
        Recording().node("labels", 1, 0, HOUR, label_nvidia_com_gpu_count=1),
        Recording().gpu(0, 0, HOUR, "b/q"),
    ],
    ids=["replicas", "count", "two pods on a card"],
)
def test_evidence_of_sharing_settles_the_guess(books, evidence):
    assert at_stake(books.ingest(one_pod_on_four_units(), evidence)) == {}


@pytest.mark.parametrize("cards", [1, 4])
def test_an_inventory_settles_the_guess(books, cards):
    books.configure(f'[[inventory]]\nnodes = "n1"\ngpu_model = "{H100}"\ngpus_per_node = {cards}')
    assert ("replicas_guessed", "n1") not in at_stake(books.ingest(one_pod_on_four_units()))


def test_replicas_with_no_count_are_at_stake_until_the_node_gives_one(books):
    books.ingest(Recording().gpu(0, 0, 2 * HOUR, "a/p", vgpu=0))
    assert at_stake(books) == {("replicas_unknown", "n1"): 2}
    assert at_stake(books.ingest(advertising(4))) == {}


@pytest.mark.parametrize("profile", ["<<<NULL>>>", None])
def test_a_slice_with_no_profile_may_be_a_whole_card(books, profile):
    books.ingest(Recording().gpu(0, 0, 7 * HOUR, "a/p", engine=0, GPU_I_ID=1, GPU_I_PROFILE=profile))
    assert at_stake(books) == {("slice_size_unknown", "n1"): 6}


@pytest.mark.parametrize(
    "evidence",
    [
        Recording().pod("a/p", 0, 7 * HOUR, resource="nvidia_com_mig_3g_40gb"),
        Recording().node("labels", 1, 0, 7 * HOUR, label_nvidia_com_gpu_product="NVIDIA-H100-MIG-3g.40gb"),
    ],
    ids=["request", "product"],
)
def test_the_scheduler_can_give_a_slices_size(books, evidence):
    books.ingest(Recording().gpu(0, 0, 7 * HOUR, "a/p", engine=0, GPU_I_ID=1, GPU_I_PROFILE="<<<NULL>>>"), evidence)
    assert at_stake(books) == {}
    assert books.held() == {"a": pytest.approx(3)}


def claiming(name):
    recording = Recording().pod("a/p", 0, 2 * HOUR, gpus=0).gpu(0, 0, 2 * HOUR, util=0).gpu(1, 0, 2 * HOUR, "b/q")
    return recording.series("kube_pod_resourceclaim_info", POD | {"claim_name": name}, 1, 0, 2 * HOUR)


def test_a_claim_may_be_for_any_unheld_card_until_a_label_sizes_it(books):
    assert at_stake(books.ingest(claiming("gpu"))) == {("claim_not_sized", "n1"): 2}
    assert at_stake(books.ingest(Recording().gpu(0, 0, 2 * HOUR, "a/p", dra_claim_name="gpu"))) == {}


def test_a_claim_for_a_network_device_is_no_break(books):
    assert at_stake(books.ingest(claiming("rdma-nic"))) == {}


@pytest.mark.parametrize(
    ("resource", "count", "hours"),
    [
        ("nvidia_com_GA100_A100_PCIE_40GB", 2, 4),
        ("aliyun_com_gpu_mem", 8000, 2),
        ("nvidia_com_hostdev", 2, None),
        ("networking_gke_io_networks_gpu_0", 2, None),
    ],
)
def test_a_resource_that_looks_like_a_gpu_is_unowned_work(books, resource, count, hours):
    books.ingest(Recording().pod("a/p", 0, 2 * HOUR, count, resource=resource).gpu(0, 0, 2 * HOUR, "b/q", node="n2"))
    assert at_stake(books) == ({("unknown_gpu_resource", "n1"): hours} if hours else {})


def test_the_break_goes_when_the_resource_is_declared_and_read_again(books):
    recording = Recording().pod("a/p", 0, 2 * HOUR, 2, resource="nvidia_com_GA100")
    assert at_stake(books.ingest(recording)) == {("unknown_gpu_resource", "n1"): 4}
    books.configure('telemetry.gpu_resources = ["nvidia.com/GA100"]').ingest(recording)
    assert at_stake(books) == {}
    assert books.held() == {"a": 4}


def test_slices_of_one_size_without_ids_are_in_doubt_until_records_size_their_holders(books):
    """Two slices of 1/7 are read as one for 7 hours, and that one hour may have been up to seven."""
    fleet = Recording()
    for holder in ("a/p", "b/q"):
        fleet.gpu(0, 0, 7 * HOUR, holder, engine=0, GPU_I_PROFILE="1g.10gb")
    assert at_stake(books.ingest(fleet)) == {("slices_unnumbered", "n1"): 6}
    records = Recording()
    for holder in ("a/p", "b/q"):
        records.pod(holder, 0, 7 * HOUR, resource="nvidia_com_mig_1g_10gb")
    # Without the node's capacity, the two pods could still be sharing one slice.
    assert at_stake(books.ingest(records)) == {("slices_unnumbered", "n1"): 6}
    books.ingest(Recording().node("status_capacity", 7, 0, 7 * HOUR, resource="nvidia_com_mig_1g_10gb"))
    assert books.held() == {"a": pytest.approx(1), "b": pytest.approx(1)}
    assert at_stake(books) == {}


def test_a_device_plugin_that_is_down_leaves_the_count_of_replicas_known(books):
    fleet = Recording().node(
        "status_capacity", lambda at: 4 if at < HOUR else 0, 0, 2 * HOUR, resource="nvidia_com_gpu"
    )
    assert at_stake(books.ingest(fleet.pod("a/p", 0, 2 * HOUR).gpu(0, 0, 2 * HOUR, "a/p", vgpu=0))) == {}
