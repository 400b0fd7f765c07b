"""A live read of a server that exports every annotation stores only those that are named."""

import numpy as np

from gpuledger.simulator.scrape import Series
from tests.scenario import HOUR, period, unix
from tests.testbed.servers import prometheus

POD = {"namespace": "a", "pod": "p", "uid": "1"}
SERIES = {
    "kube_pod_container_resource_requests": POD | {"node": "n1", "container": "c", "resource": "nvidia_com_gpu"},
    "kube_pod_annotations": POD | {"annotation_payer": "red", "annotation_token": "secret"},
    "kube_namespace_annotations": {"namespace": "a", "annotation_grant": "7", "annotation_key": "secret"},
}


def test_the_annotations_of_pods_and_namespaces_are_fetched(books, tmp_path):
    times_ms = np.arange(round(unix(0) * 1000), round(unix(HOUR) * 1000), 30_000)
    books.configure('[telemetry]\nannotations = ["payer", "gr*"]')
    with prometheus(tmp_path / "server") as server:
        server.load(Series({"__name__": name} | own, times_ms, np.ones(len(times_ms))) for name, own in SERIES.items())
        books.ledger.ingest(server.url, period(0, HOUR))
    keys = [f"annotation:{name}" for name in ("payer", "grant", "token", "key")]
    (row,) = books.report(by=keys).rows
    assert [row[key] for key in keys] == ["red", "7", None, None]
