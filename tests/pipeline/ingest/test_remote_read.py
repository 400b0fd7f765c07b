"""Remote read gives what the query API gives, from a real Prometheus, whatever happens to its stream."""

import json
from dataclasses import replace

import google_crc32c
import numpy as np
import pytest

import gpuledger
from gpuledger.simulator import Series
from gpuledger.sources.prometheus.client import Prometheus
from gpuledger.sources.prometheus.remote_read.messages import CLASSES, split_frames
from gpuledger.sources.prometheus.remote_read.negotiation import Negotiation
from gpuledger.sources.prometheus.selectors import Selector
from tests.pipeline.fleets import MIDNIGHT_MS, PERIOD, PERIOD_FLAGS, SMALL, WINDOW_EDGE, accounts, one_message, read
from tests.pipeline.stand_in import Response, api_error, forward_all, stand_in
from tests.testbed import prometheus

EXTERNAL = {"cluster": "prod", "prometheus_replica": "a", "region": "west"}
HOUR = (MIDNIGHT_MS, MIDNIGHT_MS + 3_600_000)
STALE = np.array([0x7FF0000000000002], np.uint64).view(np.float64)[0]


def probe(minutes, values, **labels):
    return Series({"__name__": "probe", **labels}, MIDNIGHT_MS + 60_000 * np.array(minutes), np.array(values, float))


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """A server with external labels, which some series also have of their own, and with out-of-order samples."""
    folder, late_is_allowed = tmp_path_factory.mktemp("labelled"), {"tsdb": {"out_of_order_time_window": "1d"}}
    flags = ["--storage.remote.read-max-bytes-in-frame=300"]
    with prometheus(folder, flags=flags, storage=late_is_allowed, external_labels=EXTERNAL) as server:
        fleet = list(SMALL.series(stale_markers=True))
        server.load(Series(one.labels, one.times_ms[::2], one.values[::2]) for one in fleet)
        server.load(Series(one.labels, one.times_ms[1::2], one.values[1::2]) for one in fleet)
        server.load(
            [
                probe([0, 2, 4, 60], [1, np.nan, STALE, 9]),
                probe([0, 3], [2, -np.inf], cluster="prod"),
                probe([0], [3], cluster="test", region="west", note='é "x"\n'),
            ]
        )
        server.load([probe([-1, 1], [8, 0.1])])
        yield server


def remote_reads(proxy):
    return [request for request in proxy.requests if request.path.endswith("/read")]


def raw_queries(proxy):
    return [request for request in proxy.requests if request.form.get("query", "").endswith("s]") and request.reads_at]


def stored(ledger):
    return sorted(
        path.read_bytes() for kind in ("readings", "facts") for path in (ledger.path / kind).rglob("*.parquet")
    )


@pytest.mark.parametrize(
    ("selector", "series"),
    [(None, 3), ('cluster="prod"', 1), ('cluster=""', 1), ('cluster!="prod"', 2), ('prometheus_replica="a"', 0)],
)
def test_both_ways_give_the_same_labels_and_samples(selector, series, labelled):
    def listed(samples):
        return sorted((sorted(labels.items()), times.tolist(), str(values)) for labels, times, values in samples)

    with stand_in(lambda request: forward_all(labelled, request)) as proxy:
        server = Prometheus(proxy.url, gpuledger.Connection(selector=selector))
        by_query = listed(server.read(Selector(("probe",)), *HOUR))
        is_on = Negotiation(server, Selector(("probe",))).prepare(HOUR)
        proxy.requests.clear()
        assert listed(server.read(Selector(("probe",)), *HOUR)) == by_query
        server.close()
    assert len(by_query) == series
    assert is_on == bool(series) == (not raw_queries(proxy))
    if selector == 'cluster=""':
        minutes = [MIDNIGHT_MS + 60_000 * minute for minute in (0, 1, 2)]
        assert by_query == [([("__name__", "probe")], minutes, str(np.array([1, 0.1, np.nan])))]


def test_a_large_fleets_end_mark_is_looked_for_only_among_the_given_targets(labelled):
    server = Prometheus(labelled.url, gpuledger.Connection())
    gpus, fleet_time = Selector(("DCGM_FI_DEV_GPU_UTIL",)), (MIDNIGHT_MS - 3_600_000, MIDNIGHT_MS)
    targets = tuple(server.label_values("instance", gpus, *fleet_time))
    assert not Negotiation(server, gpus).prepare(fleet_time, ("no such target",))
    assert Negotiation(server, gpus).prepare(fleet_time, targets[:1])
    server.close()


def test_both_ways_give_the_same_ledger_and_one_carries_on_from_the_other(labelled, undisturbed, tmp_path):
    with stand_in(lambda request: forward_all(labelled, request)) as proxy:
        remotely = read(tmp_path / "remote", proxy.url)
        assert remote_reads(proxy) and not raw_queries(proxy)
        proxy.requests.clear()
        by_query = read(tmp_path / "query", proxy.url, remote_read=False)
        assert raw_queries(proxy) and not remote_reads(proxy)
        for first in (True, False):
            read(tmp_path / f"{first}", proxy.url, replace(PERIOD, end=WINDOW_EDGE), remote_read=first)
            assert accounts(read(tmp_path / f"{first}", proxy.url, remote_read=not first)) == undisturbed
    assert accounts(remotely) == accounts(by_query) == undisturbed
    assert stored(remotely) == stored(by_query)


def framed(messages):
    def frame(message):
        assert len(message) < 2**14
        return bytes([len(message) & 127 | 128, len(message) >> 7]) + google_crc32c.value(message).to_bytes(4) + message

    return b"".join(map(frame, messages))


def with_first_chunk(body, **fields):
    first, *rest = split_frames(body)
    frame = CLASSES["Frame"].FromString(first)
    for name, value in fields.items():
        setattr(frame.series[0].chunks[0], name, value)
    return framed([frame.SerializeToString(), *rest])


SPOILERS = {
    "cut in a frame": lambda body: body[: len(body) // 2 + 1],
    "cut between frames": lambda body: framed(list(split_frames(body))[:10]),
    "no body": lambda body: b"",
    "an error after data": lambda body: framed(list(split_frames(body))[:10]) + b"cannot read block\n",
    "a flipped bit": lambda body: body[:200] + bytes([body[200] ^ 1]) + body[201:],
    "a chunk of a newer encoding": lambda body: with_first_chunk(body, encoding=4),
    "a chunk that ends early": lambda body: with_first_chunk(body, data=b"\x00\x09\x02"),
    "a frame that is no message": lambda body: framed([b"\xff\xff"]) + body,
}


@pytest.mark.parametrize("name", SPOILERS)
def test_a_spoiled_stream_is_read_again_by_the_query_api_or_not_at_all(name, small, undisturbed, run, tmp_path):
    def answer(request):
        good = forward_all(small, request)
        if request.path.endswith("/read") and b"DCGM_FI_DEV_FB_USED" in good.body and len(good.body) > 5000:
            return replace(good, body=SPOILERS[name](good.body))
        return api_error(503, "down") if query_api_is_down and request in raw_queries(proxy) else good

    with stand_in(answer) as proxy:
        query_api_is_down = True
        done = run("ingest", proxy.url, *PERIOD_FLAGS, "--retries", 0, "--ledger", tmp_path / "ledger", expect=2)
        one_message(done, "503")
        assert not list(tmp_path.rglob("*.parquet"))
        query_api_is_down = False
        assert accounts(read(tmp_path / "ledger", proxy.url)) == undisturbed


def with_configuration(good, change):
    return good.with_json(data={"yaml": change(json.loads(good.body)["data"]["yaml"])})


NOT_TRUSTED = {
    "no configuration": ("/config", lambda good: Response(b"forbidden", 403)),
    "other stores": ("/config", lambda good: with_configuration(good, lambda text: text + "remote_read:\n- url: x\n")),
    "labels that it does not tell of": (
        "/config",
        lambda good: with_configuration(good, lambda _: "global:\n  a: b\n"),
    ),
    "no route": ("/read", lambda good: Response(b"not found", 404)),
    "samples only": ("/read", lambda good: replace(good, headers={"Content-Type": "application/x-protobuf"})),
}


@pytest.mark.parametrize("name", NOT_TRUSTED)
def test_the_query_api_is_used_where_remote_read_is_missing_or_doubtful(name, labelled, undisturbed, tmp_path):
    path, change = NOT_TRUSTED[name]

    def answer(request):
        good = forward_all(labelled, request)
        return change(good) if request.path.endswith(path) else good

    with stand_in(answer) as proxy:
        assert accounts(read(tmp_path, proxy.url)) == undisturbed
    assert len(remote_reads(proxy)) == (name not in ("no configuration", "other stores"))


def test_mimir_is_known_by_its_name(small, undisturbed, tmp_path):
    def answer(request):
        if request.path.endswith("/buildinfo"):
            return Response(json.dumps({"status": "success", "data": {"application": "Grafana Mimir"}}).encode())
        return Response(b"not found", 404) if request.path.endswith("/config") else forward_all(small, request)

    with stand_in(answer) as proxy:
        assert accounts(read(tmp_path, proxy.url)) == undisturbed
    assert remote_reads(proxy) and not raw_queries(proxy)


def test_an_external_label_that_is_added_during_a_read_stops_it(small, labelled, tmp_path):
    def answer(request):
        return forward_all(labelled if len(remote_reads(proxy)) > 1 else small, request)

    with stand_in(answer) as proxy, pytest.raises(gpuledger.SourceError, match="changed its external labels"):
        read(tmp_path, proxy.url)
    assert not list(tmp_path.rglob("*.parquet"))
