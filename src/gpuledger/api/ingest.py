"""The public calls that put evidence into the ledger, list it and take it out again."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from gpuledger.api.arguments import one_of
from gpuledger.api.base import LedgerBase, PathLike
from gpuledger.core import period as periods
from gpuledger.core.connection import Connection
from gpuledger.core.errors import InputError
from gpuledger.core.period import Period
from gpuledger.model.results.usage import Ingest, IngestResult
from gpuledger.model.settings.file import parse_zone
from gpuledger.model.settings.schema import DATE_ORDERS


class Ingests(LedgerBase):
    def ingest(
        self,
        source: PathLike,
        period: Period | None = None,
        *,
        cluster: str | None = None,
        connection: Connection | None = None,
        scheduler: str | None = None,
        context: str | None = None,
        timezone: str | None = None,
        skip_bad_rows: bool = False,
        table: str = "jobs",
        replace: bool = False,
        columns: Mapping[str, str] | None = None,
        date_order: str | None = None,
        sheet: str | None = None,
    ) -> IngestResult:
        """Reads a server's URL, "sacct", "kubernetes" or a file.

        With no period it reads all of a file, and anything else from where the last read stopped. `context` is the
        kubeconfig's context for "kubernetes", which takes no period.

        `scheduler` is the address of a Dask cluster to do the work on. Its workers get `connection`'s credentials. The
        arguments from `timezone` on are for scheduler records, and those from `table` on for job tables.
        """
        from gpuledger.pipeline.ingest.run import run_ingest
        from gpuledger.pipeline.ingest.sources.kinds import open_source
        from gpuledger.pipeline.ingest.sources.protocol import IngestContext, IngestRequest
        from gpuledger.sources.run_options import RecordOptions

        settings, cluster = self._settings, (cluster or "").strip() or None
        interval = periods.resolve(period, settings.zone, self._clock.now_ms()) if period else None

        def record_options() -> RecordOptions:
            if not table.strip():
                raise InputError("--table needs a name.")
            return RecordOptions(
                zone=parse_zone(timezone, "--timezone") if timezone else settings.zone,
                cluster=cluster,
                skip_bad_rows=skip_bad_rows,
                table=table.strip(),
                columns={**settings.job_table.columns, **(columns or {})},
                date_order=one_of(DATE_ORDERS, date_order, "--date-order") or settings.job_table.date_order,
                sheet=sheet,
            )

        ingest_context = IngestContext(self._store, settings, cluster, self._clock.now_ms, self._progress, scheduler)
        address = source if isinstance(source, str) else Path(source)
        request = IngestRequest(address, connection or Connection(), record_options, replace, context)
        with closing(open_source(ingest_context, request)) as opened, self._applying_settings():
            return run_ingest(opened, opened.plan_read(interval))

    def ingests(self) -> list[Ingest]:
        """Returns every ingest, the oldest first."""
        from gpuledger.pipeline.maintenance import ingests

        return ingests.list_ingests(self._store)

    def retract(self, ingest_id: int) -> Ingest:
        """Leaves the ledger as if the ingest with this id had never run."""
        from gpuledger.pipeline.maintenance import ingests

        return ingests.retract(self._store, ingest_id, self._apply_settings(), self._clock.now_ms(), self._progress)

    def rename_cluster(self, old: str, new: str) -> None:
        from gpuledger.pipeline.maintenance import rename

        self._apply_settings()
        rename.rename_cluster(self._store, old, new.strip(), self._clock.now_ms())
