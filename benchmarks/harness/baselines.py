"""What gpuledger is compared with: bare requests, through the leanest client that Python has."""

import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from urllib.parse import urlencode, urlsplit

from benchmarks.fleets.copies import match_tens
from benchmarks.fleets.datasets import UTILIZATION, Dataset
from benchmarks.harness.errors import BenchmarkError
from gpuledger.model.hardware import GPU_RESOURCE_PATTERN
from gpuledger.model.metrics import DCGM_METRICS, KUBE_METRICS
from gpuledger.sources.exporters import kube_state

GPU_METRICS = f'{{__name__=~"{"|".join(DCGM_METRICS)}"}}'
# Every pod of the ingest data is a GPU pod, so one selector with no list of pods matches what the ingest reads.
# An empty alternative lets through the series that do not have that label.
KUBE_STATE = (
    f'{{__name__=~"{"|".join(sorted(KUBE_METRICS))}",resource=~`|{GPU_RESOURCE_PATTERN}`,'
    f'phase=~"|{"|".join(kube_state.FINISHED_PHASES)}",condition=~"|Ready",status=~"|true"}}'
)
_HOUR_SECONDS = 3600
_TIMEOUT_SECONDS = 900


@dataclass(frozen=True)
class Fetch:
    seconds: float
    reply_bytes: int


@dataclass(frozen=True)
class Panel:
    seconds: float
    gpu_hours: dict[str, float]


def fetch_and_discard(url: str, dataset: Dataset, selector: str) -> Fetch:
    """Serially, uncompressed, an hour a request."""
    buffer, reply_bytes = bytearray(2**20), 0
    started = time.perf_counter()
    with _connection(url) as connection:
        for hour_end in _hour_ends(dataset):
            reply = _post(connection, "query", query=f"{selector}[1h]", time=hour_end)
            while count := reply.readinto(buffer):
                reply_bytes += count
    return Fetch(time.perf_counter() - started, reply_bytes)


def fetch_all_and_discard(url: str, dataset: Dataset) -> Fetch:
    """Fetches all that an ingest reads: the GPU metrics, and those of kube-state-metrics if the fleet has it."""
    selectors = [GPU_METRICS, KUBE_STATE] if dataset.spec.kube_state else [GPU_METRICS]
    if dataset.copies > 1:
        # Prometheus refuses to load an hour of all copies at once.
        selectors = [f"{one.removesuffix('}')},{matcher}}}" for one in selectors for matcher in match_tens(dataset)]
    fetches = [fetch_and_discard(url, dataset, selector) for selector in selectors]
    return Fetch(sum(one.seconds for one in fetches), sum(one.reply_bytes for one in fetches))


def gpu_hours_panel(url: str, dataset: Dataset, holders: str = 'exported_namespace!=""') -> Panel:
    """GPU-hours by namespace as a dashboard asks for them: an hour a step, from every sample."""
    hour_ends = _hour_ends(dataset)
    samples = f"sum by (exported_namespace) (count_over_time({UTILIZATION}{{{holders}}}[1h]))"
    query = f"{samples} * {dataset.spec.scrape_seconds} / {_HOUR_SECONDS}"
    started = time.perf_counter()
    with _connection(url) as connection:
        body = _post(connection, "query_range", query=query, start=hour_ends[0], end=hour_ends[-1], step="1h").read()
    seconds = time.perf_counter() - started
    lines = json.loads(body)["data"]["result"]
    hours = {line["metric"]["exported_namespace"]: sum(float(value) for _, value in line["values"]) for line in lines}
    return Panel(seconds, hours)


def _hour_ends(dataset: Dataset) -> list[int]:
    return [dataset.spec.start_seconds + (hour + 1) * _HOUR_SECONDS for hour in range(dataset.spec.hours)]


@contextmanager
def _connection(url: str) -> Iterator[HTTPConnection]:
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=_TIMEOUT_SECONDS)) as connection:
        yield connection


def _post(connection: HTTPConnection, endpoint: str, **form: str | int) -> HTTPResponse:
    headers = {"Content-Type": "application/x-www-form-urlencoded", "Accept-Encoding": "identity"}
    connection.request("POST", f"/api/v1/{endpoint}", urlencode(form), headers)
    reply = connection.getresponse()
    if reply.status != 200:
        raise BenchmarkError(f"Prometheus refused {form['query']} with {reply.status}: {reply.read(500).decode()}")
    return reply
