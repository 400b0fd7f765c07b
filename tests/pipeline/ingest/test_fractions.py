"""A live read fetches all that fractions need, and cuts between ingests change nothing (rule 6)."""

import random
import re

import numpy as np
import pytest

from gpuledger import Connection
from gpuledger.simulator import Series
from tests.metering.test_fractions import END, ask, kai, node, tenant, with_gauges
from tests.scenario import Books, Recording, period
from tests.testbed import prometheus


def under_kai():
    recording = tenant(kai(80, 20, groups="xy"), "a/p", 600, group="x", gpu_fraction="0.5")
    return tenant(recording, "b/q", 0, 3600, "y", nvidia_com_container_main_gpu_memory_request="20Gi")


def under_hami():
    recording, gauges = with_gauges()
    return Recording(recording.lines + gauges.lines)


def under_volcano():
    recording = node(10, 50, resource="volcano_sh_vgpu_number", model="Unheard of")
    recording.series("DCGM_FI_DEV_FB_TOTAL", {"UUID": "GPU-0"}, 10000, 0, END)
    return ask(recording, "a/p", prefix="volcano_sh_", vgpu_memory=2500)


SITES = {"kai": under_kai, "hami": under_hami, "volcano": under_volcano}


def figures(books):
    rows = books.report(by=["workload", "gpu"]).rows
    return {(row["workload"], row["gpu"]): (row["held_gpu_hours"], row["busy_gpu_hours"]) for row in rows}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with prometheus(tmp_path_factory.mktemp("fractions")) as server:
        server.load(series for site, make in SITES.items() for series in as_series(make(), site))
        yield server


def as_series(recording, cluster):
    samples = {}
    for line in recording.lines:
        name, value, time_ms = line.rsplit(" ", 2)
        samples.setdefault(name, {})[int(time_ms)] = float(value)
    for name, own in samples.items():
        labels = dict(re.findall(r'(\w+)="([^"]*)"', name)) | {"__name__": name.partition("{")[0], "cluster": cluster}
        yield Series(labels, np.array(list(own)), np.array(list(own.values())))


@pytest.mark.parametrize("site", SITES)
def test_a_server_gives_what_its_file_does(server, site, tmp_path):
    live, saved = Books(tmp_path / "live"), Books(tmp_path / "saved").ingest(SITES[site]())
    live.ledger.ingest(server.url, period(0, END), connection=Connection(selector=f'cluster="{site}"'))
    assert figures(live) == figures(saved) != {}


@pytest.mark.parametrize("site", SITES)
def test_any_cuts_in_any_order_give_the_same(site, tmp_path):
    whole, pieces = SITES[site](), {}
    for line in whole.lines:
        metric = line.partition("{")[0]
        source = "annotations" if "annotations" in metric else metric[:4]
        pieces.setdefault((source, int(line.rpartition(" ")[2]) // 3_300_000), []).append(line)
    shuffled = random.Random(7).sample(list(pieces.values()), len(pieces))
    books = Books(tmp_path / "cut").ingest(*map(Recording, shuffled))
    assert figures(books) == figures(Books(tmp_path / "whole").ingest(whole))
    assert not books.ledger.verify(deep=True).findings
