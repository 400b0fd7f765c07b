"""Token counters are read from real servers, and from a server's own page."""

from concurrent.futures import wait

import numpy as np
import pytest

import gpuledger
from gpuledger.model.settings.schema import Telemetry
from gpuledger.simulator.scrape import Series
from gpuledger.sources.exporters.normalise import Normaliser
from gpuledger.sources.scrape.scraper import Scraper
from gpuledger.sources.scrape.targets import Target
from tests.metering.tokens.counting import tokens
from tests.pipeline.fleets import MIDNIGHT_MS, PERIOD, SMALL
from tests.pipeline.splits import split_everything
from tests.pipeline.stand_in import Response, api_error, forward, stand_in
from tests.scenario import stop_clock
from tests.testbed import prometheus, victoria_metrics

# The scrapes are a minute apart, from an hour before midnight.
MINUTES = np.arange(100)
TIMES_MS = MIDNIGHT_MS + (MINUTES - 60) * 60_000


def engine(pod, minutes=slice(None)):
    """It serves 10 tokens a minute, and restarts before minute 65, by when it has passed its old value."""
    target = {"namespace": "ml", "pod": pod, "instance": f"{pod}:8000"}
    output = np.where(MINUTES < 65, 100 + 10 * MINUTES, 5000 + 10 * (MINUTES - 65))
    started = np.where(MINUTES < 65, TIMES_MS[0] - 86_400_000, TIMES_MS[65] - 20_000) / 1000
    counter = target | {"__name__": "vllm:generation_tokens_total", "model_name": "m"}
    return [
        Series(labels, TIMES_MS[minutes], values[minutes].astype(float))
        for labels, values in ((counter, output), (target | {"__name__": "process_start_time_seconds"}, started))
    ]


SERVED = 640 + 5000 + 340


@pytest.mark.parametrize("start", [prometheus, victoria_metrics])
def test_a_server_with_only_counters_is_read(books, tmp_path, start):
    with start(tmp_path / "server") as server:
        server.load([*engine("a"), *engine("b")])
        assert "no_gpu_telemetry" not in {one.code for one in books.ledger.ingest(server.url, PERIOD).findings}
    assert tokens(books, by="pod") == {"a": SERVED, "b": SERVED}


@pytest.mark.parametrize("lists_names", [True, False])
def test_counters_are_read_beside_a_fleet_that_is_read_in_shares(books, tmp_path, monkeypatch, lists_names):
    def answer(request):
        return forward(server, request) if lists_names or "__name__" not in request.path else api_error(403, "no")

    split_everything(monkeypatch, processes=2 if lists_names else 0)
    with prometheus(tmp_path / "server") as server, stand_in(answer) as proxy:
        server.load([*SMALL.series(SMALL.start_ms, SMALL.end_ms), *engine("a")])
        assert books.ledger.ingest(proxy.url, PERIOD).cards
    assert tokens(books) == {"m": SERVED}


def test_late_counters_are_read_when_the_ingest_resumes(books, tmp_path):
    stop_clock(TIMES_MS[-1] / 1000 + 1)
    with victoria_metrics(tmp_path / "server") as server:
        server.load(engine("a"))
        books.ledger.ingest(server.url, PERIOD)
        server.load(engine("b"))
        assert "late_samples" in {one.code for one in books.ledger.ingest(server.url).findings}
    assert tokens(books, by="pod") == {"a": SERVED, "b": SERVED}


def test_a_site_with_no_counters_pays_for_one_list_of_names(books, tmp_path):
    with prometheus(tmp_path / "server") as server, stand_in(lambda request: forward(server, request)) as proxy:
        server.load_fleet(SMALL)
        books.ledger.ingest(proxy.url, PERIOD)
    assert sum("__name__" in request.path for request in proxy.requests) == 1
    assert not any("tokens" in str(request.form) for request in proxy.requests)


def test_a_page_of_counters_can_be_scraped():
    normaliser = Normaliser(Telemetry())
    scraper = Scraper(normaliser.wants, lambda: MIDNIGHT_MS)
    with stand_in(lambda _: Response(b'vllm:generation_tokens_total{model_name="m"} 7\n')) as page:
        wait(scraper.scrape([Target(f"{page.url}/metrics", (("pod", "a"),))], gpuledger.Connection()))
    scraper.close()
    (batch,) = normaliser.batches(scraper.buffered()[0], "a page")
    assert (batch.counters.series[0].server.pod, batch.counters.values.tolist()) == ("a", [7])
