"""DRA claims, from their manifests to the hours that they hold (rule 11). Every scenario lasts two hours."""

import pytest
import yaml

from gpuledger.core.times import to_ms
from gpuledger.model.readings import Batch
from gpuledger.pipeline.ingest.commit import Window
from gpuledger.pipeline.ingest.sources import kinds
from gpuledger.pipeline.ingest.sources.protocol import AddressedSource
from gpuledger.sources.kubernetes.claims import CLAIMS, SLICES
from gpuledger.sources.kubernetes.tracker import Tracker
from tests.books.reconciliation.helpers import at_stake
from tests.scenario import A100, HOUR, START, Recording, exactly, period
from tests.sources.kubernetes.manifests import details_of, facts_of

END, DRIVER = 2 * HOUR, "gpu.nvidia.com"


@pytest.fixture
def read(books, monkeypatch):
    """Ingests claims and slices, as one listing of the API server after ten minutes gives them."""

    def read(*manifests):
        tracker, at_ms = Tracker(), to_ms(START) + 600_000
        for number, manifest in enumerate(manifests):
            tracker.see(str(number), facts_of(CLAIMS if "status" in manifest else SLICES, manifest), at_ms, at_ms)

        class Listing(AddressedSource):
            name = "listing"
            recognises = staticmethod(lambda address: address == "listing")
            open = classmethod(lambda cls, context, request: cls(context))

            def windows(self, plan, workers, staging):
                yield Window([Batch("default", facts=dict(tracker.take(at_ms + 1)))], plan.period)

        with monkeypatch.context() as patched:
            patched.setattr(kinds, "SOURCES", (Listing, *kinds.SOURCES))
            books.ledger.ingest("listing", period(0, END))
        return books

    return read


def device(name, capacity=None, **attributes):
    return {
        "name": name,
        "attributes": {key: {"string": text} for key, text in attributes.items()},
        "capacity": {key: {"value": value} for key, value in (capacity or {"memory": "80Gi"}).items()},
    }


def resource_slice(*devices, node="n1"):
    return {"spec": {"driver": DRIVER, "nodeName": node, "pool": {"name": node}, "devices": devices}}


def claim(name, pods, driver=DRIVER, **result):
    consumers = [{"resource": "pods", "name": pod, "uid": f"uid-{pod}"} for pod in pods]
    results = [{"driver": driver, "pool": "n1", "device": name, **result}]
    status = {"allocation": {"devices": {"results": results}}, "reservedFor": consumers}
    return {"metadata": {"namespace": "a", "uid": f"claim-{pods}"}, "status": status}


TWO_CARDS = resource_slice(*(device(f"gpu-{card}", type="gpu", uuid=f"GPU-{card}") for card in (0, 1)))


def claiming(cards=None, **ends):
    recording = cards or Recording().gpu(0, 0, END, util=0).gpu(1, 0, END, util=0)
    for pod, end in ends.items():
        own = {"namespace": "a", "pod": pod, "uid": f"uid-{pod}", "claim_name": "device"}
        recording.pod(f"a/{pod}", 0, end, 0).series("kube_pod_resourceclaim_info", own, 1, 0, end)
    return recording


def held(books):
    return {row["workload"]: round(row["held_gpu_hours"], 6) for row in books.report(by="workload").rows}


def test_a_claim_holds_its_card_for_the_pods_life_and_the_slice_may_come_later(books, read):
    books.ingest(claiming(p=END))
    assert at_stake(books) == {("claim_not_sized", "n1"): 4}
    assert (held(read(claim("gpu-1", "p"))), at_stake(books)) == ({"p": 2}, {})
    assert read(TWO_CARDS).held("gpu") == {"GPU-1": exactly(2)}
    assert not books.ledger.verify(deep=True).findings


def test_pods_divide_a_shared_claim_while_they_both_run(books, read):
    read(TWO_CARDS, claim("gpu-0", "pq")).ingest(claiming(p=END, q=HOUR))
    assert (held(books), at_stake(books)) == ({"p": 1.5, "q": 0.5}, {})


def test_consumed_capacity_is_a_part_of_the_device_which_only_a_slice_can_size(books, read):
    books.ingest(claiming(p=END, q=END))
    read(*(claim("gpu-0", pod, consumedCapacity={"memory": size}) for pod, size in (("p", "20Gi"), ("q", "40Gi"))))
    assert (held(books), at_stake(books)) == ({}, {("device_not_sized", "n1"): 4})
    assert (held(read(TWO_CARDS)), at_stake(books)) == ({"p": 0.5, "q": 1}, {})


def test_claims_that_consume_nothing_share_the_device_equally(books, read):
    read(TWO_CARDS, *(claim("gpu-0", pod, consumedCapacity={"memory": "0"}) for pod in "pq"))
    assert (held(books.ingest(claiming(p=END, q=END))), at_stake(books)) == ({"p": 1, "q": 1}, {})


def test_a_mig_device_is_its_slice_of_its_parent_card(books, read):
    cards = Recording()
    for card in (0, 1):
        for number, profile in enumerate(("3g.40gb", "1g.10gb")):
            engine = 0.5 * (card == 1 and number == 0)
            cards.gpu(card, 0, END, model=A100, engine=engine, GPU_I_ID=number + 1, GPU_I_PROFILE=profile)
    name = "gpu-1-mig-9-0-4"
    read(
        resource_slice(device(name, type="mig", uuid="MIG-x", parentUUID="GPU-1", profile="3g.40gb")), claim(name, "p")
    )
    books.ingest(claiming(cards, p=END))
    assert (books.held("gpu"), books.column("busy")) == ({"GPU-1": exactly(6 / 7)}, {"a": exactly(3 / 7)})
    assert at_stake(books) == {}


def test_admin_access_holds_nothing_even_where_a_label_names_the_pod(books, read):
    cards = Recording().gpu(0, 0, END, "a/q", util=0, dra_claim_name="all")
    read(TWO_CARDS, claim("gpu-0", "p"), claim("gpu-0", "q", adminAccess=True)).ingest(claiming(cards, p=END, q=END))
    assert (held(books), at_stake(books)) == ({"p": 2}, {})


def test_a_compute_domain_is_no_gpu(books, read):
    recording = claiming(p=END).pod("a/q", 0, END, 2)
    read(claim("channel-0", "pq", driver="compute-domain.nvidia.com")).ingest(recording)
    assert (held(books), at_stake(books)) == ({"q": 4}, {})


def test_a_request_that_a_claim_meets_counts_once(books, read):
    read(TWO_CARDS, claim("gpu-1", "p")).ingest(claiming().pod("a/p", 0, END))
    assert books.held("gpu") == {"GPU-1": exactly(2)}


def test_a_real_claim(field_data):
    (manifest,) = yaml.safe_load((field_data / "kubernetes/dra-resourceclaim-allocated.yaml").read_text())["items"]
    (detail,) = details_of(CLAIMS, manifest)["gpu-test1/dra-gpu-example-798fccd4d-sfl2p", "claimed_device"]
    assert detail["device"] == "gpu.nvidia.com/conformance-test-np1-qcqc8-bpdtl-wv2gs/gpu-0"
    assert detail["uid"] == "d36ca24f-9949-4c33-9d47-c06846f775b1"
