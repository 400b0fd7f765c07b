"""The bytes that the ingest data takes, before and after compaction."""

import os
from typing import NamedTuple

from benchmarks.harness.bench import Bench
from benchmarks.harness.cache import served
from benchmarks.harness.checks import require_truth
from benchmarks.harness.commands import fresh_ledger, run, run_on
from benchmarks.harness.progress import say
from benchmarks.harness.table import Row, megabytes, seconds
from gpuledger import Ledger
from gpuledger.ledger.catalog.files import SUMMARIES, FileKind
from gpuledger.ledger.store import Store

TITLE = "the ingest data on disk"
_BYTES_A_SAMPLE, _BYTES_A_ROW = 1, 25


class _Sizes(NamedTuple):
    evidence: float
    """Bytes a GPU sample, with kube-state-metrics' facts counted in."""
    usage: float
    """Bytes a row, as are those of the rollups and the partial results."""
    rollups: float
    partials: float


def measure(bench: Bench) -> list[Row]:
    dataset = bench.datasets["ingest"]
    with fresh_ledger() as ledger:
        with served(dataset) as server:
            say("Ingesting")
            run(ledger, dataset.period(), "ingest", server.url)
        loose = _sizes(ledger)
        say("Compacting")
        cost = run_on(ledger.path, os.devnull, "compact")
        require_truth(ledger, dataset)
        evidence, usage, rollups, partials = _sizes(ledger)
    return [
        Row(f"Evidence a GPU sample of {dataset}, as ingested", f"{loose.evidence:.2f} B"),
        Row("The same, compacted", f"{evidence:.2f} B", f"at most {_BYTES_A_SAMPLE} B", evidence <= _BYTES_A_SAMPLE),
        Row("A row of hourly usage, as ingested", f"{loose.usage:.1f} B"),
        Row("The same, compacted", f"{usage:.1f} B", f"at most {_BYTES_A_ROW} B", usage <= _BYTES_A_ROW),
        Row("Rollups besides, for each such row", f"{rollups:.1f} B"),
        Row("Partial results besides, for each such row", f"{partials:.1f} B"),
        Row("`gpuledger compact`", f"{seconds([cost.seconds])}, {megabytes([cost.peak_bytes])}"),
    ]


def _sizes(ledger: Ledger) -> _Sizes:
    with Store(ledger.path).read() as snapshot:
        files = snapshot.catalog.files()
    usage, *summaries = ([one for one in files if one.kind == kind] for kind in (FileKind.USAGE, *SUMMARIES))
    samples, rows = ledger.ingests()[0].samples, sum(one.entries for one in usage)
    evidence_bytes = sum(one.bytes for one in files if one.is_evidence)
    return _Sizes(evidence_bytes / samples, *(sum(one.bytes for one in own) / rows for own in (usage, *summaries)))
