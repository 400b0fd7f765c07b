"""Fractions and DRA claims on the real API server. The real scheduler allocates the claims."""

import pytest

from tests.sources.kubernetes.site import around_now, next_second

DRIVER, DRA = "gpu.nvidia.com", "resource.k8s.io/v1"


def offer_devices(site, node):
    def device(name, **attributes):
        strings = {key: {"string": text} for key, text in attributes.items()}
        return {"name": name, "attributes": strings, "capacity": {"memory": {"value": "80Gi"}}}

    devices = [
        device("gpu-0", type="gpu", uuid="GPU-0", productName="NVIDIA A100-SXM4-80GB"),
        device("gpu-1-mig-9-0-4", type="mig", uuid="MIG-1", parentUUID="GPU-1", profile="3g.40gb"),
    ]
    pool = {"name": site.node(node), "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": DRIVER, "nodeName": site.node(node), "pool": pool, "devices": devices}
    metadata = {"name": site.namespace}
    site.cluster.create(
        {"apiVersion": DRA, "kind": "ResourceSlice", "metadata": metadata, "spec": spec},
        {"apiVersion": DRA, "kind": "DeviceClass", "metadata": metadata, "spec": {}},
    )
    for kind in ("gpu", "mig"):
        selector = {"cel": {"expression": f"device.attributes['{DRIVER}'].type == '{kind}'"}}
        requests = [{"name": "one", "exactly": {"deviceClassName": site.namespace, "selectors": [selector]}}]
        claim = {"metadata": {"name": kind, "namespace": site.namespace}, "spec": {"devices": {"requests": requests}}}
        site.cluster.create({"apiVersion": DRA, "kind": "ResourceClaim", **claim})


def test_fractions_and_claims_hold_their_parts_to_the_second(site, books):
    site.add_node("kai", 1, {"nvidia.com/gpu.memory": "40000"})
    site.add_node("hami", 20)
    site.add_node("dra", 0)
    cards = ":".join(f"GPU-{card},10,20000,100,NVIDIA-T4,0,true" for card in "ab")
    site.kubectl("annotate", "node", site.node("hami"), f"hami.io/node-nvidia-register={cards}:")
    offer_devices(site, "dra")

    site.submit("tenant", "kai", 0, {"gpu-memory": "10000"})
    site.submit("malformed", "kai", 0, {"gpu-fraction": "half"})
    site.submit("whole", "hami")
    # HAMi's own scheduler binds its pods, since the node does not advertise memory.
    limits = {"nvidia.com/gpu": 1, "nvidia.com/gpumem": "15k", "nvidia.com/gpucores": 10}
    site.submit("part", "hami", containers=[{"name": "main", "image": "train", "resources": {"limits": limits}}])
    binding = {"apiVersion": "v1", "kind": "Binding", "target": {"kind": "Node", "name": site.node("hami")}}
    site.cluster.create(binding | {"metadata": {"name": "part", "namespace": site.namespace}})
    for name, claim in (("one", "gpu"), ("other", "gpu"), ("slice", "mig")):
        site.submit(name, "dra", 0, resourceClaims=[{"name": "device", "resourceClaimName": claim}])
    shares = {"tenant": 0.25, "whole": 1, "part": 0.75, "slice": 3 / 7, "one": 1, "other": 1}
    site.start("malformed", *shares)
    books.ledger.ingest("kubernetes")
    ends = {name: site.finish(name) for name in ("one", "other")}
    ends |= {name: site.finish(name) for name in shares.keys() - ends}
    next_second()
    books.ledger.ingest("kubernetes")

    truth = {name: share * (ends[name] - site.scheduled(name)) for name, share in shares.items()}
    together = ends["one"] - max(site.scheduled("one"), site.scheduled("other"))
    truth |= {name: truth[name] - together / 2 for name in ("one", "other")}
    assert site.held_seconds(books) == pytest.approx(truth, abs=0.01)
    causes = {one.cause for one in books.ledger.reconcile(around_now()).breaks}
    # The server is not watched between two ingests.
    assert causes - {"not_watched"} == {"fraction_malformed"}
