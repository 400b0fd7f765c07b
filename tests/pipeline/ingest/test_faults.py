"""What goes wrong between gpuledger and a real server, played by a proxy."""

import gzip
import socket
import threading
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

import gpuledger
from gpuledger.sources.http import HttpClient
from tests.pipeline.fleets import PERIOD, PERIOD_FLAGS, WINDOW_EDGE, WINDOW_EDGE_MS, accounts, one_message, read
from tests.pipeline.stand_in import Response, api_error, forward, stand_in

STORE_DOWN = "receive series from Addr: store-1:10901: rpc error: code = Unavailable desc = connection refused"
SIGN_IN = Response(b"\n<!DOCTYPE html><html><form>Sign in</form></html>")
# What becomes of a good reply, then the cause and the remedy that the message must give.
FAULTS = {
    "401": (lambda _: Response(b"Unauthorized", 401), "401 Unauthorized", "--bearer-token-file"),
    "sign-in page": (lambda _: SIGN_IN, "HTML page", "credentials"),
    "redirect": (
        lambda _: Response(status=302, headers={"Location": "https://me:pw@sso.invalid/start?state=1"}),
        "points to https://sso.invalid/start.",
        "credentials",
    ),
    "429": (lambda _: Response(b"too many outstanding requests", 429), "429 Too Many Requests", "Try again"),
    "503": (lambda _: replace(SIGN_IN, status=503), "503 Service Unavailable.", "Try again"),
    "broken off": (
        lambda good: Response(good.body[:40], headers={"Content-Length": str(len(good.body))}),
        "broke off its reply",
        "try again",
    ),
    "cut short": (lambda good: Response(good.body[:-2]), "truncated", "again"),
    "Thanos warning": (lambda good: good.with_json(warnings=[STORE_DOWN]), "is partial: receive series", "Try again"),
    "Thanos abort": (lambda _: api_error(422, STORE_DOWN), "connection refused", "Try again"),
    "isPartial": (lambda good: good.with_json(isPartial=True), "isPartial", "Try again"),
    "error after data": (
        lambda good: Response(good.body + b'{"status":"error","errorType":"422","error":"cannot read block"}'),
        "failed during its reply (cannot read block)",
        "Try again",
    ),
    "endless limit": (lambda _: api_error(422, "would load too many samples"), "too many samples", "Raise the server"),
    "silence": (lambda _: None, "did not answer in time", "--timeout"),
}
UNMEASURED, GZIPPED = {"Content-Length": ""}, {"Content-Encoding": "gzip"}
CHUNKED = UNMEASURED | {"Transfer-Encoding": "chunked"}
CUTS = {
    "reset": lambda body: Response(body[:40], headers=UNMEASURED, resets=True),
    "no length": lambda body: Response(body[: len(body) // 2], headers=UNMEASURED),
    "no length and no body": lambda _: Response(headers=UNMEASURED),
    "no last chunk": lambda body: Response(b"%x\r\n%b\r\n" % (len(body), body), headers=CHUNKED),
    "gzip": lambda body: Response(gzip.compress(body)[:-20], headers=GZIPPED),
    "gzip with no length": lambda body: Response(gzip.compress(body)[:-20], headers=GZIPPED | UNMEASURED),
    "gzip with a wrong checksum": lambda body: Response(gzip.compress(body)[:-8] + bytes(8), headers=GZIPPED),
}
PASSING = ["429", "503", "broken off", "cut short", "Thanos warning", "Thanos abort", "isPartial", "error after data"]


def in_second_window(request):
    return request.reads_at * 1000 > WINDOW_EDGE_MS


def stored(folder):
    return sorted(path.read_bytes() for kind in ("readings", "facts") for path in (folder / kind).rglob("*.parquet"))


@pytest.fixture(scope="module")
def first_window(small, tmp_path_factory):
    return read(tmp_path_factory.mktemp("first"), small.url, replace(PERIOD, end=WINDOW_EDGE))


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_keeps_the_windows_before_it_and_a_rerun_heals(name, small, first_window, undisturbed, run, tmp_path):
    spoil, cause, remedy = FAULTS[name]
    healed = threading.Event()

    def answer(request):
        good = forward(small, request)
        # Late in the window, when its GPU samples have been read already.
        late = in_second_window(request) and "kube_node_labels" in request.form["query"]
        return spoil(good) if late and not healed.is_set() else good

    with stand_in(answer) as proxy:
        flags = ("--retries", 0, "--timeout", 3 if name == "silence" else 100, "--ledger", tmp_path / "ledger")
        done = run("ingest", proxy.url, *PERIOD_FLAGS, *flags, expect=2)
        one_message(done, proxy.url, cause, remedy, "All before 2025-03-04T00:05:00Z is in the ledger")
        ledger = gpuledger.Ledger(tmp_path / "ledger")
        assert stored(ledger.path) == stored(first_window.path) != []
        assert accounts(ledger) == accounts(first_window)
        healed.set()
        assert accounts(read(ledger.path, proxy.url)) == undisturbed
    assert [ingest.status for ingest in ledger.ingests()] == ["incomplete", "complete"]


@pytest.mark.parametrize(
    "spoilers",
    [[FAULTS[name][0] for name in PASSING], [lambda good, cut=cut: cut(good.body) for cut in CUTS.values()]],
    ids=["errors", "cuts"],
)
def test_faults_that_pass_are_retried(spoilers, small, undisturbed, tmp_path):
    waiting, asked = list(spoilers), Counter()

    def answer(request):
        asked[key := f"{request.path} {request.form}"] += 1
        good = forward(small, request)
        return waiting.pop()(good) if waiting and asked[key] == 1 and in_second_window(request) else good

    with stand_in(answer) as proxy:
        assert accounts(read(tmp_path, proxy.url, retries=1)) == undisturbed
    assert list(asked.values()).count(2) == len(spoilers)


@pytest.mark.parametrize("name", [name for name in CUTS if not name.startswith("no length")])
def test_a_cut_is_noticed_in_text_that_has_no_end_mark(name):
    exposition = b"".join(b'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-%d"} 50\n' % card for card in range(50))
    with (
        stand_in(lambda _: CUTS[name](exposition)) as exporter,
        pytest.raises(gpuledger.SourceError, match="broke off"),
    ):
        gpuledger.inspect(f"{exporter.url}/metrics", connection=gpuledger.Connection(retries=0))


@pytest.mark.parametrize(
    ("status", "retry_after", "expected"),
    [
        (503, None, [0.25, 0.5, 1]),
        (429, "7", [7, 7, 7]),
        (429, "soon", [0.25, 0.5, 1]),
        (503, "86400", [60, 60, 60]),
        (503, format_datetime(datetime.now(UTC) + timedelta(days=1), usegmt=True), [60, 60, 60]),
        (401, None, []),
    ],
    ids=["backoff", "seconds", "nonsense", "capped", "date", "never"],
)
def test_retries_back_off_and_heed_retry_after(status, retry_after, expected, monkeypatch):
    waits = []
    with stand_in(lambda _: Response(b"", status, {"Retry-After": retry_after} if retry_after else {})) as server:
        client = HttpClient(server.url, gpuledger.Connection(retries=3))
        monkeypatch.setattr(client._closed, "wait", waits.append)
        with pytest.raises(gpuledger.SourceError, match=str(status)):
            client.get(server.url)
        client.close()
    assert waits == pytest.approx(expected, abs=0.1)
    assert len(server.requests) == 1 + len(expected)


def test_a_failure_does_not_wait_for_the_windows_being_fetched_ahead(small, run, tmp_path):
    stuck = threading.Event()

    def answer(request):
        if in_second_window(request):
            return stuck.set()
        if request.reads_at and stuck.wait(100):
            return Response(status=401)
        return forward(small, request)

    with stand_in(answer) as proxy:
        done = run("ingest", proxy.url, *PERIOD_FLAGS, "--timeout", 86400, "--ledger", tmp_path / "new", expect=2)
    one_message(done, "401")
    assert not (tmp_path / "new").exists()


def test_a_timeout_covers_a_reply_that_trickles():
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def trickle():
            with listener.accept()[0] as connected, pytest.raises(ConnectionError):
                connected.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                while not threading.Event().wait(0.01):
                    connected.sendall(b" ")

        threading.Thread(target=trickle, daemon=True).start()
        connection = gpuledger.Connection(timeout_seconds=0.3, retries=0)
        with pytest.raises(gpuledger.SourceError, match="did not answer in time"):
            gpuledger.inspect(f"http://127.0.0.1:{listener.getsockname()[1]}/metrics", connection=connection)


def test_an_unreachable_server_makes_no_ledger(run, tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        done = run("ingest", url, "--retries", 1, "--ledger", tmp_path / "new", expect=2)
    one_message(done, f"Cannot reach {url}", "refused", "that the server is running")
    assert not (tmp_path / "new").exists()


def test_warnings_that_say_nothing_against_the_data_are_no_fault(small, undisturbed, tmp_path):
    def answer(request):
        good = forward(small, request)
        empty = b'"result":[]' in good.body
        return good.with_json(warnings=["No StoreAPIs matched for this query" if empty else "PromQL info: a remark"])

    with stand_in(answer) as proxy:
        assert accounts(read(tmp_path, proxy.url, retries=0)) == undisturbed


@pytest.mark.parametrize(("query_string", "dedup"), [("", None), ("?dedup=false", "false")])
def test_every_query_asks_for_whole_raw_data(query_string, dedup, small, tmp_path):
    with stand_in(lambda request: forward(small, request)) as proxy:
        read(tmp_path, proxy.url + query_string)
    names = ("partial_response", "max_source_resolution", "dedup", "deny_partial_response", "nocache")
    queries = [request for request in proxy.requests if "/status/" not in request.path]
    sent = {tuple(request.form.get(name) for name in names) for request in queries}
    assert sent == {("false", "0s", dedup, "1", "1")}
