"""Health verdicts and an exporter's gauges, read from a real server."""

from tests.analysis.reliability.hardware import Node
from tests.analysis.reliability.test_faults import ECC, FLAPS, faults, flapping_port
from tests.pipeline.ingest.test_fractions import as_series
from tests.scenario import HOUR, period
from tests.testbed import prometheus


def test_a_server_gives_the_same_faults_as_a_file_with_its_periods_in_any_order(books, tmp_path):
    recording = flapping_port().gauge(ECC, lambda now: int(now >= 5.5 * HOUR), 0, 6 * HOUR)
    # This node's agent sends verdicts and no telemetry.
    recording.lines += Node("n2").fault("fabric", "not_ready", 2 * HOUR, 6 * HOUR).lines
    with prometheus(tmp_path / "server") as server:
        server.load(as_series(recording, "hpc"))
        for start, end in ((3, 6), (0, 2), (1, 4)):
            books.ledger.ingest(server.url, period(start * HOUR, end * HOUR))
    assert faults(books) == [*FLAPS, ("ecc", 5.5, None, None), ("fabric", 2, None, None)]
