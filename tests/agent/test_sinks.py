"""What each sink writes, and what happens while one is down."""

import json
import os
import ssl
import subprocess
import threading
import time
from email.utils import formatdate

import httpx
import pytest
import trustme
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse

from gpuledger import InputError
from gpuledger.agent.sinks import choose_sinks, lines, open_sinks, prometheus
from gpuledger.agent.sinks.otlp_http import Exporter
from gpuledger.agent.sinks.outbox import Outbox, Unavailable
from gpuledger.model.metrics import AGENT_INFO
from tests.agent.collector import attributes, collecting
from tests.agent.node import assert_no_gap, eventually, subset
from tests.agent.script import CARDS, busy, jobs, play
from tests.scenario import unix
from tests.testbed.servers import require


@pytest.fixture(autouse=True)
def no_site_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def collector():
    with collecting() as server:
        yield server


def windows(count):
    return play(lambda t: {CARDS[0]: (busy(0.5), jobs(**{'a"\\\n': 7}) if t < 30 else jobs())}, 60 * count)


def sent(*options):
    """What the otel sink says it lost of one window."""
    sinks = open_sinks(choose_sinks(["otel"], options))
    for sink in sinks:
        sink.put(windows(1)[0])
    return [lost for sink in sinks if (lost := sink.finish(time.monotonic() + 30))]


def test_stdout_has_gcms_lines_and_can_be_ingested(node, books):
    node.cards[1].set(utilization=40).run(node.proc.job(7, 11))
    printed = node.once().stdout
    (first,), (second,), metrics = map(json.loads, printed.splitlines())
    assert [(one["gpu_id"], one["job_id"], one["hostname"]) for one in (first, second)] == [(0, -1, "n1"), (1, 7, "n1")]
    assert [(one["gpu_index"], one["gpu_util"]) for one in metrics[:2]] == [(0, 0), (1, 40)]
    subset(metrics[2], {"max_gpu_util": 40, "avg_gpu_util": 20, "ram_util": 0.25})
    node.file.write_text(printed)
    assert books.ledger.ingest(node.file).cards == 2


def test_rotation_keeps_the_newest_windows_whole(tmp_path):
    file = lines.RotatingFile(str(tmp_path / "new/f"), 1, 2, True)
    for window in windows(5):
        file.append(window)
    first_lines = {path.name: json.loads(path.read_text().splitlines()[0]) for path in (tmp_path / "new").iterdir()}
    starts = {name: line["int"]["start_ms"] / 1000 - unix(0) for name, line in first_lines.items()}
    assert starts == {"f": 240, "f.1": 180, "f.2": 120}
    assert (first_lines["f"]["int"]["gpu_util"], first_lines["f"]["normal"]["hostname"]) == (50, "n1")


@pytest.mark.parametrize(("tail", "kept"), [('{"gpuledger_agent":1,"rec', ""), ('{"gpul', ""), ("theirs", "theirs\n")])
def test_only_our_own_half_line_is_cut_after_a_crash(tmp_path, tail, kept):
    (tmp_path / "f").write_text("whole\n" + tail)
    lines.RotatingFile(str(tmp_path / "f"), 100, 1, False)
    assert (tmp_path / "f").read_text() == "whole\n" + kept


def test_a_disk_that_fills_leaves_no_half_window(node):
    done = node.once(*node.to_file, before=("prlimit", "--fsize=1000"), expect=2, PYTHONDONTWRITEBYTECODE="1")
    assert "Error: The file sink lost 1 window. Cannot write" in done.stderr
    assert node.file.read_text() == ""


def test_a_buffer_is_bounded_and_keeps_the_newest():
    tried, mended, delivered = threading.Event(), threading.Event(), []

    def deliver(records):
        if not mended.is_set():
            tried.set()
            raise Unavailable("It is down.")
        delivered.append(records[0]["n"])

    outbox = Outbox("test", deliver, most_bytes=200, pause_seconds=0.01)
    for number in range(100):
        outbox.put([{"n": number}])
        assert tried.wait(30)
    mended.set()
    assert outbox.finish(time.monotonic() + 30) == f"The test sink lost {100 - len(delivered)} windows. {outbox._cause}"
    assert 3 < len(delivered) < 20
    assert delivered == [0, *range(101 - len(delivered), 100)]


def test_a_sink_that_hangs_holds_up_neither_samples_nor_the_exit():
    released = threading.Event()
    outbox = Outbox("test", lambda _: released.wait())
    for _ in range(3):
        outbox.put([{}])
    assert outbox.finish(time.monotonic()) == "The test sink lost 3 windows. It does not answer."
    released.set()


def test_a_collector_that_is_down_gets_every_window_later(node, collector):
    collector.status = 503
    with node.running("--sink", "otel", OTEL_EXPORTER_OTLP_ENDPOINT=collector.url):
        node.next(host_faults=["sink_down"])
        collector.status = 200
        node.next(record="host", host_faults=None)
    assert_no_gap(node.records(gpu_id=0))
    times = [point.time_unix_nano // 10**6 for point in collector.points("ram_util")]
    assert times == [one["start_ms"] for one in node.records(record="host")]


def test_otlp_and_its_variables(collector, monkeypatch):
    variables = {
        "EXPORTER_OTLP_ENDPOINT": f"{collector.url}/base/",
        "EXPORTER_OTLP_LOGS_ENDPOINT": f"{collector.url}/own/logs",
        "EXPORTER_OTLP_HEADERS": "Authorization=Bearer%20abc",
        "EXPORTER_OTLP_COMPRESSION": "gzip",
        "EXPORTER_OTLP_TIMEOUT": "10000",
        "RESOURCE_ATTRIBUTES": "site=a,environment=test",
        "SERVICE_NAME": "gpus",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    assert sent("metric_resource_attributes={'environment': 'production'}") == []
    asked = {(path, headers["Authorization"]) for path, headers in collector.requests}
    assert asked == {("/base/v1/metrics", "Bearer abc"), ("/own/logs", "Bearer abc")}
    assert attributes(collector.metrics[0].resource) == {
        "service.name": "gpus",
        "site": "a",
        "environment": "production",
    }
    assert attributes(collector.logs[0].resource)["environment"] == "test"
    held, free = collector.points("gpu_util")
    assert (held.as_double, attributes(held)["UUID"], attributes(held)) == (50, "GPU-0", attributes(free))
    assert [attributes(one).get("hpc_job") for one in collector.points("gpuledger_agent_power_watts")] == ["7", None]
    log = collector.logs[0].scope_logs[0].log_records[0]
    subset(attributes(log), {"job_id": 7, "gpu_util": 50, "gpu_id": 0, "hostname": "n1", "time": unix(30)})


@pytest.mark.parametrize("status", [302, 404])
def test_what_is_refused_is_not_sent_again_or_elsewhere(collector, status):
    collector.status = status
    _, lost = sent(f"otel_endpoint={collector.url}?key=hunter2")
    assert (len(collector.requests), "hunter2" in lost) == (2, False)
    assert f"answered {status}" in lost and "OTEL_LOGS_EXPORTER=none" in lost


@pytest.mark.parametrize("status", [401, 408, 500])
def test_a_window_that_otlp_forbids_retrying_holds_up_no_other(collector, monkeypatch, status):
    monkeypatch.setenv("OTEL_LOGS_EXPORTER", "none")
    collector.status = status
    (sink,) = open_sinks(choose_sinks(["otel"], [f"otel_endpoint={collector.url}"]))
    first, second = windows(2)
    sink.put(first)
    eventually(lambda: sink.dropped)
    collector.status = 200
    sink.put(second)
    assert f"lost 1 window. {collector.url}/v1/metrics answered {status}" in sink.finish(time.monotonic() + 30)
    assert (len(collector.requests), len(collector.metrics)) == (2, 1)


def test_a_busy_server_says_how_long_to_wait(collector):
    collector.status, waits = 429, []
    for header in ("120", formatdate(time.time() + 600, usegmt=True), "soon"):
        collector.reply_headers = {"Retry-After": header}
        with pytest.raises(Unavailable) as raised:
            Exporter("metrics", collector.url, None).send(b"")
        waits.append(raised.value.wait_seconds)
    assert waits == [120, pytest.approx(600, abs=60), 0]

    def deliver(_):
        tries.append(time.monotonic())
        if len(tries) == 1:
            raise Unavailable("It is busy.", 0.3)

    tries = []
    outbox = Outbox("test", deliver, pause_seconds=0.001)
    outbox.put([{}])
    eventually(lambda: len(tries) == 2)
    assert (tries[1] - tries[0] >= 0.3, outbox.finish(time.monotonic() + 30)) == (True, None)


def test_points_that_a_server_rejects_are_a_loss(collector, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_LOGS_EXPORTER", "none")

    def lost_after(**partial_success):
        collector.reply = ExportMetricsServiceResponse(partial_success=partial_success).SerializeToString()
        return sent(f"otel_endpoint={collector.url}")

    assert lost_after(rejected_data_points=500, error_message="too old") == [
        "The otel metrics sink lost 1 window. The server rejected 500 of a window's metrics. too old"
    ]
    assert (lost_after(error_message="mind the quota"), "mind the quota" in caplog.text) == ([], True)
    collector.reply = b"{}"
    assert (sent(f"otel_endpoint={collector.url}"), len(collector.requests)) == ([], 3)


def test_a_counter_starts_at_its_first_point_and_again_after_a_reset(collector):
    def describe(t):
        reading = busy(0.5)
        reading.totals["energy_joules"] = 1000 + t if t <= 120 else t
        return {CARDS[0]: (reading, jobs())}

    metrics, _ = open_sinks(choose_sinks(["otel"], [f"otel_endpoint={collector.url}"]))
    for window in play(describe, 240):
        metrics.put(window)
    assert metrics.finish(time.monotonic() + 30) is None
    points = collector.points("gpuledger_agent_energy_joules_total")
    assert [point.start_time_unix_nano / 10**9 - unix(0) for point in points] == [0, 0, 120, 120]


def test_otlp_over_tls(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("OTEL_LOGS_EXPORTER", "none")
    with collecting(context) as collector:
        assert "certificate verify failed" in sent(f"otel_endpoint={collector.url}")[0]
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_CERTIFICATE", str(tmp_path / "ca.pem"))
        assert (sent(f"otel_endpoint={collector.url}"), len(collector.metrics), collector.logs) == ([], 1, [])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("ENDPOINT", "", "needs an address"),
        ("ENDPOINT", "127.0.0.1:4317", "must be like"),
        ("ENDPOINT", "http://user:hunter2@127.0.0.1", "credentials in"),
        ("PROTOCOL", "grpc", "port 4318"),
        ("HEADERS", "hunter2", "list of pairs"),
        ("HEADERS", "a=hunter2%0Ab", "no HTTP header"),
        ("TIMEOUT", "soon", "must be a time"),
        ("COMPRESSION", "zstd", "gzip or none"),
    ],
)
def test_bad_otel_settings(collector, monkeypatch, name, value, message):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)
    with pytest.raises(InputError, match=message) as raised:
        sent()
    assert "hunter2" not in str(raised.value)


def test_the_page_keeps_windows_until_a_scrape_takes_them():
    require("promtool")
    (page,) = open_sinks(choose_sinks(["prometheus"], ["listen=:0"]))
    host, port = page._server.server_address

    def scrape(name):
        text = httpx.get(f"http://{host}:{port}/metrics").text
        checked = subprocess.run(["promtool", "check", "metrics"], input=text, text=True, capture_output=True)
        # Status 3 is advice on names, of which GCM's break some.
        assert checked.returncode in (0, 3), checked.stderr
        return [line for line in text.splitlines() if line.startswith(name + "{")]

    def seconds():
        return sorted(int(line.split()[-1]) / 1000 - unix(0) for line in scrape("gpuledger_agent_utilization_ratio"))

    try:
        assert (host, seconds()) == ("127.0.0.1", [])
        for window in windows(2):
            page.put(window)
        assert (seconds(), seconds()) == ([0, 30, 60], [60])
        (info,) = scrape(AGENT_INFO)
        assert info.endswith("} 1.0") and "hpc_job" not in info
        for window in windows(prometheus.MOST_WINDOWS + 2):
            page.put(window)
        assert (page.down, page.dropped, seconds()[0], page.down) == (True, 2, 120, False)
        with pytest.raises(InputError, match="Cannot listen"):
            prometheus.Page(host, port)
    finally:
        page.finish(0)
