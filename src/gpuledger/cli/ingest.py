"""The `ingest` command."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.connection_options import with_connection_options
from gpuledger.cli.ingests import INGEST_COLUMNS
from gpuledger.cli.options import Format
from gpuledger.cli.output import View, progress_bar, show
from gpuledger.core.connection import Connection
from gpuledger.core.errors import GpuLedgerError, InputError
from gpuledger.core.formatting import printable
from gpuledger.core.source_names import KUBERNETES, is_kubernetes

if TYPE_CHECKING:
    from rich.console import Console


@with_connection_options(timeout_seconds=120, retries=4)
def ingest(
    sources: Annotated[
        list[str],
        Argument(
            metavar="SOURCE...",
            help="Read from these sources. Each is a server's URL, the word sacct or kubernetes, or a file.",
            show_default=False,
        ),
    ],
    month: options.Month = None,
    last: options.Last = None,
    start: options.From = None,
    end: options.To = None,
    cluster: Annotated[
        str | None,
        Option(
            metavar="NAME", help="Put data that names no cluster, such as series with no `cluster` label, in this one."
        ),
    ] = None,
    context: Annotated[
        str | None,
        Option(metavar="NAME", help="Read kubernetes through this context of the kubeconfig. [default: the current]"),
    ] = None,
    timezone: Annotated[
        str | None, Option(metavar="ZONE", help="Read a file's times in this time zone. [default: the settings']")
    ] = None,
    skip_bad_rows: Annotated[
        bool, Option("--skip-bad-rows", help="Take a file's good rows, and list the rest.")
    ] = False,
    table: Annotated[
        str, Option(metavar="NAME", help="Name the job table, to keep apart tables that number their jobs alike.")
    ] = "jobs",
    replace: Annotated[bool, Option("--replace", help="Let a job table correct jobs that are in the ledger.")] = False,
    column: Annotated[
        list[str] | None,
        Option(metavar="NAME=YOURS", help="Give a job table's own name for a column, such as job=JobID. Repeatable."),
    ] = None,
    date_order: Annotated[
        str | None, Option(metavar="dmy|mdy", help="Say in which order a job table writes dates such as 01/02/2026.")
    ] = None,
    sheet: Annotated[
        str | None, Option(metavar="NAME", help="Read the job table from this sheet of a workbook.")
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Do the work on this Dask cluster. [default: on this machine]")
    ] = None,
    *,
    connection: Connection,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
) -> None:
    """Read telemetry and scheduler records into the ledger.

    A source is a Prometheus-compatible server, the word sacct or kubernetes, or a file: exposition text, OpenMetrics,
    a saved API reply, sacct output, or a table of jobs or outages. With no period, a server or Slurm is read from
    where the last ingest stopped, or for 31 days the first time. The Kubernetes API server has no history, and is read
    as it is now. It is always safe to repeat an ingest.
    """
    period = options.period_of(month, last, start, end)
    if not all("=" in mapping for mapping in column or ()):
        raise InputError("A --column has no '='. Write it as job=JobID.")
    if context and KUBERNETES not in sources:
        raise InputError(f"--context is for the source {KUBERNETES}. Leave it out.")
    columns = {name.strip(): own for name, _, own in (mapping.partition("=") for mapping in column or ())}
    results: list[gpuledger.IngestResult] = []
    with progress_bar() as progress:
        books = gpuledger.Ledger(ledger, config=config, progress=progress)
        for source in sources:
            try:
                results.append(
                    books.ingest(
                        source,
                        period,
                        cluster=cluster,
                        connection=connection,
                        scheduler=scheduler,
                        context=context,
                        timezone=timezone,
                        skip_bad_rows=skip_bad_rows,
                        table=table,
                        replace=replace,
                        columns=columns,
                        date_order=date_order,
                        sheet=sheet,
                    )
                )
            except GpuLedgerError as error:
                committed = f" Of the {len(sources)} sources, the {len(results)} before it are in the ledger."
                raise type(error)(f"{error}{committed if results else ''}") from None

    rows = [result.ingest.to_dict() | {"clusters": result.clusters, "cards": result.cards} for result in results]
    findings = [finding for result in results for finding in result.findings]
    show(
        View(
            {"ingests": rows, "findings": findings},
            INGEST_COLUMNS,
            rows,
            lambda console: _print(console, results, books.timezone),
            findings,
        ),
        output,
    )


def _print(console: "Console", results: "list[gpuledger.IngestResult]", zone: str) -> None:
    from gpuledger.core.findings import counted, some_of
    from gpuledger.core.formatting import moment

    for result in results:
        done = result.ingest
        console.print(printable(f"Ingest {done.id}: {done.source}"), style="bold", soft_wrap=True)
        if any(finding.code == "outages_read" for finding in result.findings):
            continue
        console.print(f"  {moment(done.start, zone)} to {moment(done.end, zone)} {zone}")
        if result.cards:
            read = f"{counted(done.samples, 'sample')} of {counted(result.cards, 'GPU')}"
        elif done.job_records:
            read = counted(done.job_records, "job record")
        elif is_kubernetes(done.source):
            read = "Nodes and GPU pods"
        elif result.has_health:
            read = "Health verdicts"
        else:
            read = "Token counters" if result.has_token_counters else "No samples or jobs"
        console.print(printable(f"  {read}, in cluster {some_of(result.clusters) or 'default'}"))
