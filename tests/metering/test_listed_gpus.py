"""The GPUs of nodes that Kubernetes lists and that no exporter has shown (rule 4)."""

import itertools

import pytest

from tests.scenario import HOUR, MINUTE, Books, Recording, exactly, period
from tests.sources.kubernetes.stand_in import ScriptedServer, node, pod, stopped

PARTS = ("held", "free", "unavailable", "unknown")


def listed(gpus, start, end, name="n1", resource="nvidia_com_gpu", into=None):
    return (into or Recording()).node("status_capacity", gpus, start, end, name, resource=resource)


def hours(books, **options):
    totals = books.report(**options).totals
    return tuple(totals[f"{part}_gpu_hours"] for part in PARTS)


def test_what_no_pod_holds_is_free(books):
    books.ingest(listed(4, 0, 2 * HOUR).pod("nlp/train", 0, HOUR, 3))
    assert hours(books) == exactly((3, 5, 0, 0))
    plan = books.ledger.capacity(period(0, 2 * HOUR))
    assert (plan.capacity_gpus, plan.allocation_ratio) == (4, exactly(3 / 8))
    assert not books.ledger.reconcile(period(0, 2 * HOUR)).breaks


def test_a_node_that_is_always_full_has_a_size(books):
    assert hours(books.ingest(listed(2, 0, HOUR).pod("nlp/train", 0, HOUR, 2))) == exactly((2, 0, 0, 0))


def test_cordoned_and_unhealthy_gpus_are_unavailable(books):
    recording = listed(4, 0, 2 * HOUR).pod("nlp/train", 0, 2 * HOUR)
    recording.node("status_allocatable", 3, 0, 2 * HOUR, resource="nvidia_com_gpu")
    recording.node("spec_unschedulable", lambda at: int(at >= HOUR), 0, 2 * HOUR)
    assert hours(books.ingest(recording)) == exactly((2, 2, 1 + 3, 0))


def test_replicas_and_slices_count_as_their_part_and_only_while_they_are_offered(books):
    recording = listed(8, 0, HOUR, "shared").node("labels", 1, 0, HOUR, "shared", label_nvidia_com_gpu_replicas=4)
    recording.node("status_capacity", lambda at: int(at < HOUR), 0, 2 * HOUR, resource="nvidia_com_gpu")
    books.ingest(listed(7, HOUR, 2 * HOUR, resource="nvidia_com_mig_1g_10gb", into=recording))
    assert books.total("free") == exactly(2 + 2)


def test_an_outage_is_unknown_and_a_node_that_left_is_not_in_the_fleet(books):
    recording = Recording()
    for start in (0, 2 * HOUR):
        listed(2, start, start + HOUR, into=recording)
    for start in (0, 2 * HOUR + 30 * MINUTE):
        listed(1, start, start + 30 * MINUTE, "cloud", into=recording)
    assert hours(books.ingest(recording)) == exactly((0, 4 + 1, 0, 2))
    assert {one.code for one in books.ledger.reconcile(period(0, 3 * HOUR)).breaks} == {"missing_data"}


def test_cards_of_a_host_that_matches_no_node_are_not_counted_twice(books):
    books.ingest(listed(1, 0, HOUR).gpu("a", 0, HOUR, node="dcgm-exporter-x7k2p", util=0))
    assert books.total("capacity") == exactly(1)


def test_the_inventory_decides_the_size_of_a_node_that_it_declares(books):
    books.configure('[[inventory]]\nnodes = "n1"\ngpu_model = "H100"\ngpus_per_node = 2')
    assert hours(books.ingest(listed(8, 0, HOUR)), during=period(0, HOUR)) == exactly((0, 2, 0, 0))
    books.configure("")
    assert hours(books, during=period(0, HOUR)) == exactly((0, 8, 0, 0))


@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[::5])
def test_the_order_of_ingests_makes_no_difference(tmp_path, order):
    parts = [
        listed(1, 0, HOUR, "n2", into=listed(2, 0, HOUR)),
        listed(1, 2 * HOUR, 3 * HOUR, "n2", into=listed(2, 2 * HOUR, 3 * HOUR)),
        Recording().pod("nlp/train", HOUR, HOUR + 2 * MINUTE).pod("nlp/tune", 0, HOUR),
        Recording().gpu("b", 0, HOUR, node="n2", util=0),
    ]
    books = Books(tmp_path).ingest(*(parts[number] for number in order))
    assert not books.ledger.verify(deep=True).findings
    assert books.total("held") == exactly(1 + 2 / 60)


def test_the_api_server_alone_gives_capacity(books, monkeypatch):
    server = ScriptedServer(monkeypatch).put(-1, "nodes", node(gpus=4))
    server.put(0, "pods", pod("nlp/train", 0, 2))
    server.put(1800, "pods", pod("nlp/train", 0, 2, phase="Succeeded", containerStatuses=[stopped(1800)]))
    server.read(books, 0, 1800, HOUR)
    assert hours(books, during=period(0, HOUR)) == exactly((1, 3, 0, 0))
    server.read(books, 2 * HOUR, forgetting=True)
    assert hours(books, during=period(HOUR, 2 * HOUR)) == pytest.approx((0, 0, 0, 4), abs=1e-4)
    assert not books.ledger.verify(deep=True).findings


@pytest.mark.parametrize(
    "register",
    [
        "GPU-a,10,15360,100,NVIDIA-Tesla T4,0,true:",
        '[{"id": "GPU-a", "count": 10, "devmem": 15360, "type": "NVIDIA-Tesla T4"}]',
    ],
)
def test_a_register_of_cards_gives_their_number_and_model(books, monkeypatch, register):
    divided = node(gpus=10)
    divided["metadata"]["annotations"] = {"hami.io/node-nvidia-register": register}
    ScriptedServer(monkeypatch).put(-1, "nodes", divided).put(0, "pods", pod("nlp/train", 0)).read(books, 0, 1800, HOUR)
    assert books.held("gpu_model", during=period(0, HOUR)) == {"Tesla T4": exactly(1)}
    assert books.total("capacity", during=period(0, HOUR)) == exactly(1)


def test_a_finished_pod_on_a_dra_node_is_a_break_until_its_claim_is_read(books, monkeypatch):
    device = {"name": "gpu-0", "attributes": {"uuid": {"string": "GPU-a"}, "productName": {"string": "NVIDIA H200"}}}
    spec = {"driver": "gpu.nvidia.com", "nodeName": "n1", "pool": {"name": "n1"}, "devices": [device]}
    finished = pod("nlp/train", 0, 0, phase="Succeeded", containerStatuses=[stopped(600)])
    finished["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": "gone"}]
    server = ScriptedServer(monkeypatch).put(-1, "nodes", node() | {"status": {}}).put(600, "pods", finished)
    server.put(-1, "resourceslices", {"metadata": {"name": "n1", "uid": "slice"}, "spec": spec})
    monkeypatch.setattr(server, "find_path", lambda resource: resource.plural)
    server.read(books, HOUR, HOUR + 30 * MINUTE, 2 * HOUR)
    assert books.total("free", during=period(HOUR, 2 * HOUR)) == exactly(1)
    assert [one.code for one in books.ledger.reconcile(period(0, 2 * HOUR)).breaks] == ["unknown_share"]
    results = [{"driver": "gpu.nvidia.com", "pool": "n1", "device": "gpu-0"}]
    reserved = [{"resource": "pods", "name": "train", "uid": "uid-train"}]
    status = {"allocation": {"devices": {"results": results}}, "reservedFor": reserved}
    claim = {"metadata": {"namespace": "nlp", "name": "gone", "uid": "claim"}, "status": status}
    server.put(2 * HOUR + 1, "resourceclaims", claim).read(books, 2 * HOUR + MINUTE)
    assert books.held() == {"nlp": exactly(600 / HOUR)}


def test_a_rate_for_the_exporters_name_of_a_model_fits_the_nodes_label(books):
    books.configure('[[rate]]\ngpu_model = "NVIDIA H100 80GB HBM3"\nper_gpu_hour = "4"\n[[rate]]\nper_gpu_hour = "1"')
    recording = listed(1, 0, HOUR).node("labels", 1, 0, HOUR, label_nvidia_com_gpu_product="NVIDIA-H100-80GB-HBM3")
    assert books.ingest(recording.pod("nlp/train", 0, HOUR)).column("cost") == {"nlp": "4.00"}
