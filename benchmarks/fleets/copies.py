"""Makes a large fleet cheaply: a small one is encoded once, and sent to Prometheus again and again under new names."""

import tempfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import cramjam

from benchmarks.fleets.datasets import Dataset
from benchmarks.harness.progress import say
from gpuledger.simulator import Series
from tests.testbed import prometheus, remote_write

# Each copy's number takes the place of this, and is as long, so that no length in a request changes.
MARK = "<copy>"
_NAMES = {"Hostname", "node", "UUID", "pod", "exported_pod", "uid"}
_OWNERS = {"job_name", "replicaset", "owner_name", "created_by_name"}
# Prometheus needs about 100 MB for each thousand GPUs that it has yet to write to a block.
_COPIES_A_BLOCK = 25
_HOUR_MS = 3_600_000


def write_blocks(dataset: Dataset, data: Path) -> None:
    """They overlap in time, and the next Prometheus on that folder merges them."""
    data.mkdir(parents=True)
    fleet = dataset.fleet
    requests_by_hour = [
        list(remote_write.requests(map(marked, fleet.series(start_ms, start_ms + _HOUR_MS, stale_markers=True))))
        for start_ms in range(fleet.start_ms, fleet.end_ms, _HOUR_MS)
    ]
    for first in range(0, dataset.copies, _COPIES_A_BLOCK):
        say(f"Loading {dataset}, once: copy {first} of {dataset.copies}")
        numbers = range(first, min(first + _COPIES_A_BLOCK, dataset.copies))
        with (
            tempfile.TemporaryDirectory(dir=data.parent) as folder,
            prometheus(Path(folder), flags=["--web.enable-admin-api"]) as server,
        ):
            for request in (request for requests in requests_by_hour for request in requests):
                plain = bytes(cramjam.snappy.decompress_raw(request))
                for number in numbers:
                    body = bytes(cramjam.snappy.compress_raw(plain.replace(MARK.encode(), copy_name(number).encode())))
                    sent = server.client.post(f"{server.url}/api/v1/write", content=body, headers=remote_write.HEADERS)
                    sent.raise_for_status()
            server.client.post(f"{server.url}/api/v1/admin/tsdb/snapshot", timeout=None).raise_for_status()
            for block in Path(folder).glob("data/snapshots/*/*"):
                block.rename(data / block.name)


def copy_name(number: int) -> str:
    return f"c{number:05}"


def marked(series: Series, more_labels: Collection[str] = ()) -> Series:
    """Puts `MARK` into the labels that name a node, card, pod or owner, and into `more_labels`."""
    names = _NAMES.union(_OWNERS, more_labels)
    labels = {name: f"{value}-{MARK}" for name, value in series.labels.items() if name in names}
    return replace(series, labels=series.labels | labels | {"instance": f"{MARK}.{series.labels['instance']}"})


def match_tens(dataset: Dataset) -> list[str]:
    """Returns a label matcher for each ten of the copies."""
    return [f'instance=~"c{first // 10:04d}.*"' for first in range(0, dataset.copies, 10)]
