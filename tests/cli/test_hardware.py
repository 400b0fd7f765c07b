"""The commands about faults, repairs and reliability."""

from typer.testing import CliRunner

from gpuledger.cli import app
from tests.analysis.reliability.hardware import Node
from tests.books.months import RATE
from tests.scenario import HOUR


def test_a_fault_is_listed_repaired_and_counted(books):
    def invoke(words, expect=0):
        result = CliRunner().invoke(app, [*words.split(), "--ledger", str(books.path)], env={"COLUMNS": "200"})
        assert result.exit_code == expect, result.exception
        return " ".join(result.stdout.split())

    books.configure(RATE).ingest(Node().idles(0, 0, 4 * HOUR, "a/p").xid(79, HOUR, 4 * HOUR))
    assert "n1 GPU-0 critical XID 79 (fallen off the bus) 2026-11-02 01:00" in invoke("faults --open", expect=1)
    assert "That leaves 1 fault open" in invoke("repair n1 --note Dusted --at 2026-11-02T00:30")
    assert (
        invoke("repair n1 --note Reseated --at 2026-11-02T02:00") == "Recorded the repair of n1, at 2026-11-02 02:00."
    )
    assert invoke("faults").endswith("2026-11-02 02:00 repair")
    assert "n1 75.000% 1 3h 00m 1h 00m 1.0 $2.00 0 $2.00" in invoke("reliability")
    assert invoke("reliability --by team --format csv") == "team,failed_jobs,refund_gpu_hours,refund_cost a,0,1.0,2.00"
