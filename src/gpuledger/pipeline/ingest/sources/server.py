"""A Prometheus server, or one with the same query API, as a source."""

from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Self

from gpuledger.core.errors import SourceError
from gpuledger.core.findings import Finding, Severity
from gpuledger.core.times import HOUR_MS, MINUTE_MS, Interval, rfc3339
from gpuledger.model.object_metadata import telemetry_for_ingest
from gpuledger.pipeline.ingest.checkpoints import Checkpoint
from gpuledger.pipeline.ingest.commit import Committed, Window
from gpuledger.pipeline.ingest.encode import Staging
from gpuledger.pipeline.ingest.fetch import Fetcher
from gpuledger.pipeline.ingest.late_samples import LATEST_ARRIVAL_MS, LateSamples
from gpuledger.pipeline.ingest.sources.protocol import AddressedSource, IngestContext, IngestRequest, ReadPlan
from gpuledger.pipeline.workers import Workers
from gpuledger.sources.exporters.normalise import Normaliser
from gpuledger.sources.http import is_url
from gpuledger.sources.inference.fetch import find_counter_names, output_names
from gpuledger.sources.prometheus.client import Prometheus, Retention
from gpuledger.sources.prometheus.fetch_plan import select_end_marks
from gpuledger.sources.prometheus.remote_read.negotiation import Negotiation

_MOST_CLOCK_SKEW_MS = 5 * MINUTE_MS


class NoGpuData(SourceError):
    """The server answers, and has no GPU series in the period."""


class ServerSource(AddressedSource):
    """A server with Prometheus's query API. Later windows are fetched while an earlier one is committed."""

    needs_gpu_series = True
    takes_selector = True

    def __init__(self, context: IngestContext, server: Prometheus) -> None:
        super().__init__(context)
        self._server = server
        self._normaliser = Normaliser(telemetry_for_ingest(context.settings), context.cluster)
        self._late_samples = LateSamples(context.store, server, self._normaliser, context.cluster)
        self._findings: list[Finding] = []
        # The time from which the server has no data yet, if its clock is behind the period's end.
        self._server_now_ms: int | None = None

    @staticmethod
    def recognises(address: str | Path) -> bool:
        return isinstance(address, str) and is_url(address)

    @classmethod
    def open(cls, context: IngestContext, request: IngestRequest) -> Self:
        return cls(context, Prometheus(str(request.address), request.connection))

    @property
    def name(self) -> str:
        return self._server.name

    def close(self) -> None:
        self._server.close()

    def plan_round(self, checkpoint: Checkpoint) -> ReadPlan:
        """Plans a round that stops short of the newest minutes, so its period can be empty.

        Samples for those minutes may still arrive, and to read them again in each round would store them many times.
        """
        end_ms = self.context.clock() - self.context.settle_ms
        if checkpoint.last_sample_ms:
            # This is earlier than the last window's end if the server was behind, and it may have more by now.
            start_ms, resumes = checkpoint.last_sample_ms, True
        else:
            start_ms, resumes = self._first_round_start(checkpoint, end_ms)
        return ReadPlan((start_ms, end_ms), resumes=resumes, expects_data=bool(checkpoint.ingest_id))

    def windows(self, plan: ReadPlan, workers: Workers, staging: Staging) -> Generator[Window, None, None]:
        """Yields the period's windows.

        A read that resumes an earlier one begins with the time for which samples have arrived late.
        """
        self._compare_clocks(plan.period)
        context, period = self.context, self._readable_period(plan)
        start_ms, end_ms = period
        furthest_ms: float = start_ms

        def show_progress(instant_ms: float) -> None:
            nonlocal furthest_ms
            furthest_ms = max(furthest_ms, instant_ms)
            context.progress(f"Reading {self.name}", (furthest_ms - start_ms) / (end_ms - start_ms))

        vocabulary = self._normaliser.counters.labels.vocabulary
        counters = find_counter_names(self._server, vocabulary, (start_ms - LATEST_ARRIVAL_MS, end_ms))
        self._late_samples.counter.count_too(output_names(counters, vocabulary))
        negotiation = Negotiation(self._server, select_end_marks(self._normaliser))
        fetcher = Fetcher(
            self._server,
            self._normaliser,
            context.cluster,
            workers,
            staging.destination,
            show_progress,
            counters,
            negotiation,
        )
        has_begun = False
        for part in (*self._late_samples.find(period, context.clock(), plan.resumes), period):
            with closing(fetcher.windows(part)) as fetched:
                for interval, batches in fetched:
                    # Empty windows before the first data are not recorded as read.
                    if batches or has_begun:
                        has_begun = True
                        # Each batch leaves the list as it is stored, so that its memory is free for metering.
                        yield Window((batches.pop(0) for _ in range(len(batches))), interval)
                    show_progress(interval[1])

    def conclude(self, plan: ReadPlan, committed: Committed) -> list[Finding]:
        period = self._readable_period(plan)
        tally = self._normaliser.tally
        if not committed.sampled or (tally.from_tenants and not tally.has_believed_series):
            raise self._no_data_error(period, plan.expects_data)
        self._late_samples.save(self.context.clock())
        findings = [*self._findings, *self._late_samples.findings, *tally.findings(self.name)]
        start_ms, first_sample_ms = period[0], committed.sampled[0]
        if first_sample_ms - start_ms > HOUR_MS:
            findings.append(self._late_start_finding((start_ms, first_sample_ms), plan.expects_data))
        return findings

    def _compare_clocks(self, period: Interval) -> None:
        """Ends the read at the server's own time if its clock is behind, and raises if that leaves nothing.

        Time that has not come yet for the server must not be recorded as read, whatever our own clock says.
        """
        context, (start_ms, end_ms), server_ms = self.context, period, self._server.clock_ms()
        if server_ms is None or end_ms <= server_ms + _MOST_CLOCK_SKEW_MS:
            return
        theirs, ours = (rfc3339(instant_ms, context.settings.zone) for instant_ms in (server_ms, context.clock()))
        clocks = f"The clock of {self.name} says {theirs}, and this machine's says {ours}."
        if start_ms >= server_ms:
            during = context.format_interval(period)
            raise SourceError(f"{clocks} So the server has nothing {during} yet. Set the wrong clock.")
        message = f"{clocks} It was read up to its own time."
        self._findings.append(Finding("clocks_differ", "warning", self.name, message, "Set the clock that is wrong."))
        self._server_now_ms = server_ms

    def _readable_period(self, plan: ReadPlan) -> Interval:
        start_ms, end_ms = plan.period
        return start_ms, self._server_now_ms or end_ms

    def _no_data_error(self, period: Interval, expects_data: bool) -> NoGpuData:
        (start_ms, end_ms), during = period, self.context.format_interval(period)
        retention = self._server.retention() if expects_data else None
        if retention and self._has_expired(end_ms, retention):
            return NoGpuData(
                f"The period {during} is beyond the retention of {self.name}, which is "
                f"{retention.description}. Give a later period, or read a long-term store."
            )
        message = str(self._normaliser.no_gpu_series(f"{self.name}, {during},"))
        return NoGpuData(f"{message} {self._explain_retention(start_ms, retention) if expects_data else ''}".strip())

    def _late_start_finding(self, silence: Interval, expects_data: bool) -> Finding:
        severity: Severity = "warning" if expects_data else "info"
        message = f"The server has no GPU data {self.context.format_interval(silence)}."
        if reason := self._explain_retention(silence[0], self._server.retention()):
            remedy = "That time is not in the ledger. Ingest more often than the retention, or read a long-term store."
            return Finding("beyond_retention", severity, self.name, f"{message} {reason}", remedy)
        remedy = "That is within its retention. If the GPUs were in use then, check that their exporter was scraped."
        return Finding("no_early_data", severity, self.name, message, remedy)

    def _explain_retention(self, start_ms: int, retention: Retention | None) -> str:
        """Returns a sentence if retention may be why the server has nothing at `start_ms`, and otherwise ""."""
        if retention is None:
            return "The period may reach beyond the server's retention."
        if self._has_expired(start_ms, retention):
            return f"The period reaches beyond the server's retention of {retention.description}."
        if retention.by_size or retention.length_ms is None:
            return f"The period may reach beyond the server's retention of {retention.description}."
        return ""

    def _has_expired(self, instant_ms: int, retention: Retention) -> bool:
        return retention.length_ms is not None and instant_ms < self.context.clock() - retention.length_ms
