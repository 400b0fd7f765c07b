"""How sites differ: what is scraped, how it is labelled, and how many clusters share a server."""

import json
import re
import time

import numpy as np
import pytest

import gpuledger
from gpuledger.simulator import Series
from tests.pipeline.fleets import MIDNIGHT_MS, PERIOD, SMALL, accounts, read, read_as_file, small_fleet
from tests.pipeline.splits import split_everything
from tests.pipeline.stand_in import Response, forward, stand_in
from tests.simulator.truth import truth_of
from tests.testbed import prometheus, victoria_metrics

MINUTE_MS = 60_000
OWN_POD = {"namespace": "monitoring", "pod": "kube-state-metrics-7d9c6b8f54-x2lqp", "container": "kube-state-metrics"}
CLUSTERS = {"east": small_fleet(cluster="east", seed=2), "west": small_fleet(cluster="west", seed=3)}


def without_honor_labels(labels):
    if labels["job"] != "kube-state-metrics":
        return labels
    return labels | {f"exported_{name}": labels[name] for name in OWN_POD if labels[name] != OWN_POD[name]} | OWN_POD


def with_dra(labels):
    if labels["__name__"] == "kube_pod_container_resource_requests" and labels["resource"].startswith("nvidia"):
        return None
    if "UUID" in labels and "exported_pod" in labels:
        return labels | {"dra_claim_name": labels["exported_pod"] + "-gpu"}
    return labels


SITES = {
    "no-honor-labels": [without_honor_labels],
    "dra": [with_dra],
    "dra-no-honor-labels": [with_dra, without_honor_labels],
}


def site_series(site):
    for one in SMALL.series():
        labels = one.labels | {"cluster": site}
        for change in SITES[site]:
            labels = labels and change(labels)
        if labels:
            yield Series(labels, one.times_ms, one.values)


def silent_exporter():
    """A DRA pod holds two cards from 22:10 until 00:40. Their exporter is silent from 23:30."""

    def series(name, labels, value, start, end):
        times_ms = MIDNIGHT_MS + np.arange(start, end) * MINUTE_MS
        return Series({"__name__": name, "cluster": "silent"} | labels, times_ms, np.full(len(times_ms), float(value)))

    pod = {"namespace": "nlp", "pod": "train"}
    for card in "ab":
        labels = pod | {"UUID": f"GPU-{card}", "Hostname": "n1", "dra_claim_name": "train-gpus"}
        yield series("DCGM_FI_DEV_GPU_UTIL", labels, 50, -105, -30)
        yield series("DCGM_FI_DEV_FB_USED", labels, 1000, -105, -30)
    pod |= {"uid": "u1"}
    yield series("kube_pod_info", pod | {"node": "n1"}, 1, -110, 55)
    yield series("kube_pod_status_scheduled_time", pod, MIDNIGHT_MS / 1000 - 110 * 60, -110, 55)
    yield series("kube_pod_completion_time", pod, MIDNIGHT_MS / 1000 + 40 * 60, 41, 55)
    yield series("kube_pod_status_phase", pod | {"phase": "Succeeded"}, 1, 41, 55)


@pytest.fixture(scope="module", params=[prometheus, victoria_metrics])
def sites(request, tmp_path_factory):
    """One server, with each site as a cluster."""
    parts = [*map(site_series, SITES), *(fleet.series() for fleet in CLUSTERS.values()), silent_exporter()]
    with request.param(tmp_path_factory.mktemp("sites")) as server:
        server.load(one for part in parts for one in part)
        yield server


@pytest.mark.parametrize("site", SITES)
def test_a_site_gives_the_same_accounts_as_its_file(site, sites, tmp_path):
    ledger = read(tmp_path / "ledger", sites.url, selector=f"cluster={site}")
    assert accounts(ledger) == accounts(read_as_file(tmp_path, site_series(site)))
    found = {row["owner"] for row in ledger.report(PERIOD, by="owner").rows}
    assert found == {pod.owner for pod in truth_of(SMALL).pods}


def test_honor_labels_changes_nothing(sites, undisturbed, tmp_path):
    found = accounts(read(tmp_path, sites.url, selector="cluster=no-honor-labels"))
    assert [row | {"cluster": "default"} for row in found["rows"]] == undisturbed["rows"]
    assert found["totals"] == undisturbed["totals"]


def test_a_dra_pods_record_is_read_also_while_its_exporter_is_silent(sites, tmp_path):
    ledger, saved = (
        read(tmp_path / "ledger", sites.url, selector="cluster=silent"),
        read_as_file(tmp_path, silent_exporter()),
    )
    assert accounts(ledger) == accounts(saved)
    assert ledger.job("nlp/train").runs == saved.job("nlp/train").runs
    assert [row["state"] for row in ledger.report(PERIOD, by="state").rows] == ["Succeeded"]


def test_a_dra_pod_loses_no_held_time_while_its_exporter_is_silent(tmp_path):
    assert read_as_file(tmp_path, silent_exporter()).report(PERIOD).totals["held_gpu_hours"] == pytest.approx(2 * 2.5)


def test_two_clusters_together_equal_each_by_its_selector(sites, tmp_path):
    together = read(tmp_path / "together", sites.url, selector='{cluster=~"east|west"}')
    for name in CLUSTERS:
        apart = read(tmp_path / "apart", sites.url, selector=f'cluster="{name}"')
    assert accounts(apart) == accounts(together)
    held = {row["cluster"]: row["held_gpu_hours"] for row in together.report(PERIOD, by="cluster").rows}
    assert held == pytest.approx({name: truth_of(fleet).held_gpu_hours for name, fleet in CLUSTERS.items()}, rel=1e-3)


def test_pods_without_gpus_are_not_fetched(small, undisturbed, tmp_path):
    sent = []

    def watch(request):
        response = forward(small, request)
        sent.append(response.body)
        return response

    with stand_in(watch) as proxy:
        assert accounts(read(tmp_path, proxy.url)) == undisturbed
    fetched = {name.decode() for body in sent for name in re.findall(rb'"pod":"([^"]*)"', body)}
    cpu_pods = {one.labels["pod"] for one in SMALL.series() if one.labels.get("label_app") == "workers"}
    assert cpu_pods and not fetched & cpu_pods
    assert fetched >= {pod.name for pod in truth_of(SMALL).pods}


EXPORTER_PAGE = b"""# TYPE DCGM_FI_DEV_GPU_UTIL gauge
DCGM_FI_DEV_GPU_UTIL{gpu="0",UUID="GPU-a",modelName="NVIDIA L4",Hostname="n1",namespace="nlp",pod="train"} 80
DCGM_FI_DEV_GPU_UTIL{gpu="1",UUID="GPU-b",modelName="NVIDIA L4",Hostname="n1",namespace="",pod=""} 0
# TYPE DCGM_FI_DEV_POWER_USAGE gauge
DCGM_FI_DEV_POWER_USAGE{gpu="0",UUID="GPU-a",modelName="NVIDIA L4",Hostname="n1",namespace="nlp",pod="train"} 61.5
DCGM_FI_DEV_POWER_USAGE{gpu="1",UUID="GPU-b",modelName="NVIDIA L4",Hostname="n1",namespace="",pod=""} 16
"""
RECORDS_PAGE = b"""\
kube_pod_info{namespace="nlp",pod="train",uid="u",node="n1",created_by_kind="Job",created_by_name="tune"} 1
kube_pod_container_resource_requests{namespace="nlp",pod="train",uid="u",node="n1",resource="nvidia_com_gpu"} 1
"""
CARDS = [("GPU-a", "n1", 61.5, 0.8, [("nlp", "train")]), ("GPU-b", "n1", 16, 0, [])]


def cards_of(inspection):
    return sorted(
        (c.uuid, c.node, c.power_watts, c.readings["utilization_ratio"], [(h.namespace, h.workload) for h in c.holders])
        for c in inspection.cards
    )


def exporter(request):
    page = {"/metrics": EXPORTER_PAGE, "/records": RECORDS_PAGE}.get(request.path)
    if request.path == "/":
        return Response(b'<html><a href="./metrics">Metrics</a></html>')
    return Response(page, headers={"Content-Type": "text/plain; version=0.0.4"}) if page else Response(status=404)


def test_a_prometheus_that_really_scrapes_without_honor_labels(run, tmp_path):
    def job(name, path):
        target = {"targets": [pages.url.removeprefix("http://")], "labels": {"namespace": "ops", "pod": f"{name}-x1"}}
        timing = {"scrape_interval": "1s", "scrape_timeout": "1s"}
        return {"job_name": name, "metrics_path": path, "honor_labels": False, "static_configs": [target], **timing}

    def scrapes(metric):
        reply = server.client.get(f"{server.url}/api/v1/query", params={"query": f"max(count_over_time({metric}[5m]))"})
        return sum(int(one["value"][1]) for one in reply.json()["data"]["result"])

    with (
        stand_in(exporter) as pages,
        prometheus(tmp_path, scrape=[job("gpus", "/metrics"), job("ksm", "/records")]) as server,
    ):
        for _ in range(1200):
            if min(scrapes("DCGM_FI_DEV_GPU_UTIL"), scrapes("kube_pod_info")) >= 2:
                break
            time.sleep(0.1)
        inspection = gpuledger.inspect(server.url)
        ledger = read(tmp_path / "ledger", server.url, gpuledger.Period(last="2h"))
        assert [card["uuid"] for card in json.loads(run("inspect", server.url, "--format", "json").stdout)["cards"]]
    assert cards_of(inspection) == CARDS
    report = ledger.report(by=["team", "workload", "owner"])
    (row,) = report.rows
    assert (row["team"], row["workload"], row["owner"]) == ("nlp", "train", "Job/tune")
    assert row["busy_gpu_hours"] == pytest.approx(0.8 * row["held_gpu_hours"] * row["coverage"], rel=1e-3)
    assert row["busy_gpu_hours"] > 0 and report.totals["free_gpu_hours"] > 0


@pytest.mark.parametrize("path", ["", "/", "/metrics"])
@pytest.mark.parametrize("answer", [exporter, lambda _: Response(EXPORTER_PAGE)], ids=["at /metrics", "at any path"])
def test_inspect_finds_an_exporters_page(answer, path):
    with stand_in(answer) as pages:
        assert cards_of(gpuledger.inspect(pages.url + path)) == CARDS


def test_an_exporter_is_no_server_to_ingest_or_to_select_from(tmp_path):
    with stand_in(exporter) as pages:
        with pytest.raises(gpuledger.SourceError, match="not of an exporter"):
            read(tmp_path, pages.url + "/metrics")
        with pytest.raises(gpuledger.InputError, match="--selector narrows"):
            gpuledger.inspect(pages.url, connection=gpuledger.Connection(selector="gpu=0"))


def test_inspect_of_a_server_gives_the_servers_own_reason(small):
    with pytest.raises(gpuledger.SourceError, match="in the last 5m, has no GPU series"):
        gpuledger.inspect(small.url)
    with pytest.raises(gpuledger.SourceError, match="Check --selector"):
        gpuledger.inspect(small.url, connection=gpuledger.Connection(selector='node=~"("'))


@pytest.mark.parametrize("in_shares", [False, True])
def test_a_pod_is_read_although_its_namesake_in_another_cluster_requests_gpus(in_shares, tmp_path, monkeypatch):
    def in_both_clusters():
        for one in SMALL.series():
            yield Series(one.labels | {"cluster": "requests"}, one.times_ms, one.values)
            if labels := with_dra(one.labels | {"cluster": "claims"}):
                own_card = {"UUID": labels["UUID"] + "-2"} if "UUID" in labels else {}
                yield Series(labels | own_card, one.times_ms, one.values)

    if in_shares:
        split_everything(monkeypatch)
    with prometheus(tmp_path / "server") as server:
        server.load(list(in_both_clusters()))
        ledger = read(tmp_path / "ledger", server.url)
    rows = ledger.report(PERIOD, by="cluster,owner").rows
    owners = {name: {row["owner"] for row in rows if row["cluster"] == name} for name in ("requests", "claims")}
    assert owners["claims"] == owners["requests"] != {None}
