"""The `certify` commands that read logs and records."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.options import File, Format, Text
from gpuledger.cli.output import console, progress_bar, show
from gpuledger.core.errors import InputError, did_you_mean
from gpuledger.core.formatting import printable

if TYPE_CHECKING:
    from gpuledger.model.results.certification import Certification


def read(
    log: Annotated[
        Path, Argument(metavar="LOG", help="Read this file, which may be gzipped, or - for standard input.")
    ],
    threshold: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Set a threshold to pass, such as min_busbw_gbs=300. Repeatable."),
    ] = None,
    profile: Annotated[
        Text,
        Option(metavar="NAME|FILE", help="Read a training log's lines with this built-in profile or profile file."),
    ] = None,
    gpu_model: Annotated[
        Text, Option(metavar="MODEL", help="Judge the log as being from this GPU model, whichever it names.")
    ] = None,
    test: Annotated[
        Text, Option(metavar="NAME", help="Name the NCCL test that was run, such as all_reduce or loopback.")
    ] = None,
    nodes: Annotated[
        int | None, Option(metavar="N", min=1, help="Give the number of nodes that the test was to span.")
    ] = None,
    gpus: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Give the number of GPUs that it was to have on all nodes together."),
    ] = None,
    racks: Annotated[
        int | None, Option(metavar="N", min=1, help="Give the number of racks that the nodes are in.")
    ] = None,
    output: options.Output = Format.TABLE,
    ledger: options.UnusedPath = None,
    config: options.UnusedPath = None,
) -> None:
    """Measure and judge a log of nccl-tests, training or dcgmi diag. Exits with 1 unless it passes."""
    from gpuledger.api.certification_logs import read_log
    from gpuledger.cli.certify_tables import reading_view

    with progress_bar() as progress:
        reading = read_log(
            log,
            profile=profile,
            thresholds=dict(map(_parse_threshold, threshold or ())),
            gpu_model=gpu_model,
            test=test,
            nodes=nodes,
            gpus=gpus,
            racks=racks,
            progress=progress,
        )
    show(reading_view(reading), output)
    if reading.verdict != "passed":
        raise Exit(1)


def report(
    run: Annotated[
        Text,
        Argument(
            metavar="[RUN]",
            help="Show the run with this id, or the latest run of the plan with this name. [default: the latest]",
        ),
    ] = None,
    html: Annotated[File, Option(metavar="FILE", help="Also write a page with charts, as one file.")] = None,
    junit: Annotated[File, Option(metavar="FILE", help="Also write JUnit XML.")] = None,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
) -> None:
    """Show a certification's verdicts, jobs and measurements. Exits with 1 unless it passed."""
    from gpuledger.api.certification_logs import write_certification_report
    from gpuledger.cli.certify_tables import certification_view

    books = gpuledger.Ledger(ledger, config=config)
    record = _choose_run(books.certifications(), run, books.path)
    write_certification_report(record, html=html, junit=junit, timezone=books.timezone)
    for path in filter(None, (html, junit)):
        console(stderr=True).print(f"Wrote {printable(str(path))}", soft_wrap=True)
    show(certification_view(record, books.timezone), output)
    if record.status != "passed":
        raise Exit(1)


def _parse_threshold(text: str) -> tuple[str, object]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"--threshold {text!r} has no value. Write it as KEY=VALUE, such as min_busbw_gbs=300.")
    try:
        return key, float(value)
    except ValueError:
        return key, {"true": True, "false": False}.get(value.lower(), value)


def _choose_run(records: "list[Certification]", run: Text, ledger: Path | str) -> "Certification":
    if not records:
        raise InputError(f"The ledger at {ledger} holds no certification. Run one with `gpuledger certify run PLAN`.")
    fitting = [one for one in records if one.id == run] or [one for one in records if run in (None, one.name)]
    if not fitting:
        hint = did_you_mean(run or "", [name for one in records for name in (one.id, one.name)])
        latest = ", ".join(one.id for one in reversed(records[-5:]))
        raise InputError(f"There is no certification {run!r}.{hint} The latest are {latest}.")
    return fitting[-1]


COMMANDS: tuple[Callable[..., None], ...] = (read, report)
