"""The scheduled task for exporters that are scraped directly, with no Prometheus in between."""

import time
from concurrent.futures import Future, wait
from dataclasses import replace

from gpuledger.core.errors import GpuLedgerError, SourceError
from gpuledger.core.findings import Finding, counted
from gpuledger.core.times import SECOND_MS, parse_duration_ms
from gpuledger.model.settings.sections.schedule import Source
from gpuledger.pipeline.ingest.sources.scraped import ScrapedSource
from gpuledger.schedule.context import TaskContext
from gpuledger.schedule.polling import SourceTask
from gpuledger.sources.exporters.normalise import Normaliser
from gpuledger.sources.samples import Samples
from gpuledger.sources.scrape.scraper import MAX_BUFFERED_SAMPLES, Scraper
from gpuledger.sources.scrape.targets import TargetsFile, listed_targets


class ScrapeTask(SourceTask):
    """One thread scrapes into a buffer, and so never waits for the ledger. Each round commits what is buffered."""

    kind = "exporters"
    default_every = "5m"

    def __init__(self, context: TaskContext, name: str, entry: Source) -> None:
        super().__init__(context, name, entry)
        self._scrape_ms = parse_duration_ms(entry.scrape_every or "30s")
        self._listed = listed_targets(entry.targets, {}, f"the source {name}")
        self._file = TargetsFile(context.path(entry.targets_file)) if entry.targets_file else None
        self._trouble: Finding | None = None
        self.scraper = Scraper(Normaliser(context.settings.telemetry).wants, context.clock)

    @staticmethod
    def handles(entry: Source) -> bool:
        return bool(entry.targets or entry.targets_file)

    def first_ms(self, now_ms: int) -> int:
        """Returns a time at most one scrape interval from now, so that a wrong setting shows early."""
        return now_ms + min(self.every_ms, self._scrape_ms)

    def keep_scraping(self) -> None:
        with self.context.stop_signal.closing_on_stop(self.scraper.close):
            while True:
                started = time.monotonic()
                self._scrape()
                self.context.stop_signal.event.wait(started + self._scrape_ms / SECOND_MS - time.monotonic())
                self.context.stop_signal.check()

    def scrape_once(self) -> None:
        wait(self._scrape())
        self.scraper.close()

    def run(self) -> list[Finding]:
        while self.scraper.awaits_first_page():
            time.sleep(0.05)
        (samples, pages), (up, down) = self.scraper.buffered(), self.scraper.health()
        findings = [self._trouble] if self._trouble else []
        if self._scrape_ms * 2 > self.context.settings.telemetry.max_gap_ms:
            message = "scrape_every is over half of telemetry.max_gap, so one missed scrape leaves unknown time."
            findings.append(Finding("rare_scrapes", "warning", self.name, message, "Lower it, or raise max_gap."))
        findings += self._ingest_samples(samples, pages) if len(samples) else []
        if lost := self.scraper.release(pages):
            message = f"{counted(lost, 'sample')} were lost, since {MAX_BUFFERED_SAMPLES:,} were waiting to be stored."
            remedy = "Lower `every`, or fix what kept them from the ledger."
            findings.append(Finding("scrapes_lost", "error", self.name, message, remedy))
        if not len(samples) and self._trouble:
            raise SourceError(self._trouble.message)
        if not len(samples) and not up and (down or not self.context.stop_signal.event.is_set()):
            cause = down[min(down)] if down else "Check that the list has some."
            raise SourceError(f"No target has answered, of {len(down):,} that were tried. {cause}")
        remedy = "Its GPUs' time is unknown until it answers."
        return findings + [Finding("target_down", "warning", url, down[url], remedy) for url in sorted(down)]

    def read_newest(self) -> None:
        if len(self.scraper.buffered()[0]):
            self.attempt()

    def _scrape(self) -> list[Future[None]]:
        entry, trouble = self._entry, None
        try:
            if self._file:
                self._file.refresh()
        except GpuLedgerError as error:
            trouble = Finding("targets_unreadable", "error", self.name, str(error), "The last good list is scraped.")
        timeout_ms = parse_duration_ms(entry.timeout) if entry.timeout else min(10 * SECOND_MS, self._scrape_ms)
        try:
            connection = replace(self.context.connection(entry, timeout_ms / SECOND_MS), compress=entry.compress)
        except GpuLedgerError as error:
            self._trouble = Finding(
                "secret_unreadable", "error", self.name, str(error), "Nothing is scraped until then."
            )
            return []
        self._trouble = trouble
        return self.scraper.scrape([*self._listed, *(self._file.targets if self._file else ())], connection)

    def _ingest_samples(self, samples: Samples, pages: int) -> list[Finding]:
        # A stop does not interrupt this commit, since nobody could scrape these samples again.
        unstoppable = replace(self._ingest_context, check_stop=lambda: None)
        source = ScrapedSource(unstoppable, self.name, samples)
        if source.is_empty:
            # The round is about to fail, and these samples would be no better in the next one.
            self.scraper.release(pages)
        return self._ingest_round(source)
