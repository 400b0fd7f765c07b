"""Data health over real Prometheus and real Slurm, when one cluster stops and the others go on."""

import time

import httpx
import numpy as np
import pytest

import gpuledger
from gpuledger.core.times import HOUR_MS
from gpuledger.simulator import Series
from tests.testbed.servers import prometheus
from tests.testbed.slurm import slurm
from tests.web.conftest import serving
from tests.web.pages.reading import rows_in
from tests.web.test_pages import page, text_of


def busy_card(cluster, start_ms, end_ms):
    labels = {"__name__": "DCGM_FI_DEV_GPU_UTIL", "UUID": f"GPU-{cluster}", "Hostname": f"{cluster}-1"}
    labels |= {"cluster": cluster, "modelName": "NVIDIA L4", "namespace": f"{cluster}-team", "pod": "train"}
    moments = np.arange(start_ms, end_ms, 30_000)
    return Series(labels, moments, 50.0 + moments // 30_000 % 2)


def test_a_cluster_that_stops_is_named_with_its_gap_while_the_others_go_on(books, tmp_path, monkeypatch):
    """One Prometheus has two clusters, so the source itself stays fresh after `west` has stopped."""
    now_ms = time.time_ns() // 10**6
    start_ms = now_ms - now_ms % HOUR_MS - 6 * HOUR_MS
    stop_ms, since = start_ms + 2 * HOUR_MS, time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(start_ms // 1000))
    with prometheus(tmp_path / "prometheus") as server, slurm() as lab:
        for name, value in lab.environment.items():
            monkeypatch.setenv(name, value)
        lab.submit("--gres=gpu:2", "sleep 600")
        server.load([busy_card("east", start_ms, now_ms), busy_card("west", start_ms, stop_ms)])
        lab.wait("the record", lambda: "RUNNING" in lab.run("sacct --allusers --noheader --format=State"))
        for source in (server.url, "sacct"):
            books.ledger.ingest(source, gpuledger.Period(start=since))
    with serving(books.ledger) as url:
        html, health = (
            page(url, f"/data-health?from={since}"),
            httpx.get(f"{url}/api/v1/data-health?from={since}").json(),
        )
    clusters = {one["cluster"]: one for one in health["clusters"]}
    assert {name: [gap["lacks"] for gap in one["gaps"]] for name, one in clusters.items()} == {
        "east": [],
        "lab": [],
        "west": ["all"],
    }
    assert clusters["west"]["missing_hours"] == pytest.approx(clusters["west"]["period_hours"] - 2, abs=0.01)
    assert (
        max(clusters[name]["lag_seconds"] for name in ("east", "lab"))
        < 900
        < 4 * 3600
        < clusters["west"]["lag_seconds"] + 60
    )
    assert all(source["lag_seconds"] < 900 for source in health["sources"]) and health["coverage"] > 0.9
    assert "west lacks data for" in html and text_of(html, "behind").startswith("west is ")
    assert rows_in(html, "gaps")[0][2] == time.strftime("%Y-%m-%d %H:%M", time.gmtime(stop_ms // 1000))
    assert 0.7 < health["complete_ratio"] < 0.8
