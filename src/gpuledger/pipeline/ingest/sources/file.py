"""A saved file as a source: samples, sacct's output, or a table of jobs or outages."""

import dataclasses
from collections.abc import Generator, Iterator
from itertools import chain
from pathlib import Path
from typing import Self

from gpuledger.core.errors import GpuLedgerError, SourceError
from gpuledger.core.findings import Finding
from gpuledger.core.times import BEGINNING_MS, FOREVER_MS, Interval
from gpuledger.model.evidence import OUTAGE_TABLES
from gpuledger.model.object_metadata import telemetry_for_ingest
from gpuledger.model.readings import Batch
from gpuledger.pipeline.derive.tokens import lookalike_findings
from gpuledger.pipeline.ingest.commit import Committed, Window
from gpuledger.pipeline.ingest.encode import Staging
from gpuledger.pipeline.ingest.records import check_records, read_records
from gpuledger.pipeline.ingest.sources.protocol import AddressedSource, IngestContext, IngestRequest, ReadPlan
from gpuledger.pipeline.ingest.table_clusters import refuse_moved_rows
from gpuledger.pipeline.workers import Workers
from gpuledger.sources.exporters.normalise import Normaliser
from gpuledger.sources.formats.detect import Document, head_of, open_document
from gpuledger.sources.run_options import Notes, RecordOptions
from gpuledger.sources.samples import NO_TIME, Samples


class FileSource(AddressedSource):
    """A file is one window, so either all of it is committed or none of it."""

    needs_gpu_series = True

    def __init__(self, context: IngestContext, path: Path, options: RecordOptions, replace: bool) -> None:
        super().__init__(context)
        self._path, self._options, self._replace = path, options, replace
        self._normaliser = Normaliser(telemetry_for_ingest(context.settings), context.cluster, context.clock())
        self._notes = Notes(str(path))
        self._document = Document(str(path), self._normaliser.reads)

    @staticmethod
    def recognises(address: str | Path) -> bool:
        return True

    @classmethod
    def open(cls, context: IngestContext, request: IngestRequest) -> Self:
        return cls(context, Path(request.address), request.record_options(), request.replace)

    @property
    def name(self) -> str:
        return str(self._path.absolute())

    @property
    def display_name(self) -> str:
        return str(self._path)

    def plan_read(self, period: Interval | None) -> ReadPlan:
        """Plans to read the period, or the whole file if none is given. A file is never resumed."""
        return ReadPlan(period or (BEGINNING_MS, FOREVER_MS), is_given=period is not None)

    def skips_expired_samples(self, plan: ReadPlan) -> bool:
        return False

    def windows(self, plan: ReadPlan, workers: Workers, staging: Staging) -> Generator[Window, None, None]:
        period = plan.period if plan.is_given else None
        batches = self._read_batches(period)
        # A file with nothing in it is refused before the transaction begins, which would create the ledger.
        if (first := next(batches, None)) is None:
            raise self._no_data_error(period)
        interval = None
        if listed := first.facts.get(OUTAGE_TABLES):
            # Outages say nothing of who held what, so they cover no time.
            interval = listed[0].last_ms, listed[0].last_ms
        yield Window(chain([first], batches), interval, replace=self._replace, shows_progress=True)

    def conclude(self, plan: ReadPlan, committed: Committed) -> list[Finding]:
        findings = [*self._notes.findings, *self._normaliser.tally.findings(self.display_name)]
        # A saved range query gives all series the same instants, by which scrapers are otherwise told apart.
        if committed.has_counters and committed.sampled:
            with self.context.store.read() as snapshot:
                findings += lookalike_findings(snapshot, committed.clusters, committed.sampled)
        return findings

    def _read_batches(self, period: Interval | None) -> Iterator[Batch]:
        context = self.context
        options = dataclasses.replace(self._options, period=period, now_ms=context.clock())
        with open_document(self._path) as (stream, finished):
            if records := read_records(stream, head_of(stream), options, self._notes):
                batches = check_records(records, options, self._notes, context.settings, context.clock)
                if not options.cluster:
                    batches = refuse_moved_rows(batches, options.table, context.store)
            else:
                batches = self._normalise(self._document.read_plain(stream), period)
            for batch in batches:
                context.progress(f"Reading {self._path.name}", finished())
                yield batch

    def _normalise(self, parts: Iterator[Samples], period: Interval | None) -> Iterator[Batch]:
        for samples in parts:
            lacks_times = len(samples) and samples.times_ms.min() == NO_TIME
            in_period = samples.between(*period) if period and not lacks_times else samples
            yield from self._normaliser.batches(in_period, self.display_name)

    def _no_data_error(self, period: Interval | None) -> GpuLedgerError:
        normaliser, metric_names = self._normaliser, self._document.metric_names
        left_out = normaliser.tally.without_card or normaliser.tally.from_the_future
        if period and not left_out and any(map(normaliser.wants, metric_names)):
            during = self.context.format_interval(period)
            return SourceError(f"{self._path} has no GPU samples {during}. Give another period, or none.")
        return normaliser.no_gpu_series(self.display_name, metric_names)
