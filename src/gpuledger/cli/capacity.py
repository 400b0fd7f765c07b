"""The `capacity` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.cli.output import View, console, progress_bar, show
from gpuledger.cli.service import open_ledger
from gpuledger.core.formatting import printable, time_range

if TYPE_CHECKING:
    from rich.console import Console

    from gpuledger.model.results.capacity import CapacityReport

_ACTION_STYLES = {"buy": "bold red", "keep": "bold green"} | dict.fromkeys(
    ("reclaim", "schedule", "repair"), "bold yellow"
)


def capacity(
    month: options.Month = None,
    last: options.Last = None,
    start: options.From = None,
    end: options.To = None,
    by: Annotated[
        list[str] | None, Option(metavar="KEYS", help="Group by cluster, by gpu_model, or by both (default).")
    ] = None,
    where: options.Where = None,
    headroom: Annotated[
        float | None,
        Option(metavar="0.2", help="Keep this part of the fleet spare. [default: the settings', or 0.2]"),
    ] = None,
    rate: options.Rate = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a report with charts, as one file.")] = None,
    details: Annotated[
        bool, Option("--details", help="Also show the charts, why work waited, the forecast and the quotas.")
    ] = False,
    all_findings: options.AllFindings = False,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
    service: options.Service = None,
) -> None:
    """Show supply and demand, forecast it, and say whether to buy or reclaim."""
    from msgspec import to_builtins

    from gpuledger.model.results.capacity import CapacityHour

    period = options.period_of(month, last, start, end)
    with progress_bar() as progress:
        books = open_ledger(ledger, config, service, progress)
        result = books.capacity(period, by=by or (), where=where or (), headroom=headroom, rate=rate, html=html)
    if html:
        console(stderr=True).print(f"Wrote {printable(str(html))}", soft_wrap=True)
    hours = [
        {"cluster": row.cluster, "gpu_model": row.gpu_model} | to_builtins(hour)
        for row in (result.rows if output == Format.CSV else ())
        for hour in row.hours
    ]
    columns = [*result.by, *CapacityHour.__struct_fields__]
    view = View(result, columns, hours, lambda terminal: _print(terminal, result, details), result.findings)
    show(view, output, all_findings)


def _print(terminal: "Console", result: "CapacityReport", details: bool) -> None:

    if not result.rows:
        terminal.print("Nothing to report.", style="bold")
        return
    zone = result.timezone
    terminal.print(f"GPU capacity, {time_range(result.start, result.end, zone)}\n", style="bold")
    terminal.print(printable(result.verdict.headline), style=_ACTION_STYLES.get(result.verdict.action, "bold"))
    for reason in result.verdict.reasons:
        terminal.print(f"  {reason}")
    if not details:
        _print_rows(terminal, result, details)
        terminal.print("\n--details shows the charts, why work waited, the forecast and the quotas.", style="dim")
        return
    terminal.print()
    _print_sparklines(terminal, result)
    _print_rows(terminal, result, details)
    if result.quotas:
        _print_quotas(terminal, result)
    if result.queues:
        _print_queues(terminal, result)


def _print_sparklines(terminal: "Console", result: "CapacityReport") -> None:
    from gpuledger.cli.capacity_tables import sparkline
    from gpuledger.core.formatting import number

    names = ("capacity", "held", "busy", "effective", "waiting")
    series = {name: result.series(f"{name}_gpus") for name in names}
    peaks = {name: max(filter(None, values), default=0) for name, values in series.items()}
    for name, values in series.items():
        if (mean := getattr(result, f"mean_{name}_gpus")) is not None:
            # A long queue would flatten the others, so it alone may have a larger scale.
            top = max(peaks["capacity"], peaks["held"], peaks[name])
            blocks = sparkline(values, top, max(8, min(72, terminal.width - 40)))
            terminal.print(f"{name:<10}{blocks}  mean {number(mean)}, most {number(peaks[name])}", soft_wrap=True)


def _print_rows(terminal: "Console", result: "CapacityReport", details: bool) -> None:
    from msgspec.structs import asdict

    from gpuledger.cli import capacity_tables
    from gpuledger.cli.tables import print_table, text_column

    keys = list(map(text_column, result.by))
    *rows, whole = (
        asdict(one) | asdict(one.reclaim) | {"held": one.series("held_gpus")} for one in (*result.rows, result)
    )
    total = whole if len(rows) > 1 else None
    if details:
        with_gpus = [row for row in rows if row["capacity_gpus"] or row["peak_held_gpus"]]
        tables = [
            (capacity_tables.HELD_COLUMNS, with_gpus, total),
            (capacity_tables.WAITING_COLUMNS, rows, total),
            (capacity_tables.FORECAST_COLUMNS, [row for row in rows if row["forecast"]], None),
        ]
    else:
        tables = [(capacity_tables.SUMMARY_COLUMNS, rows, total)]
    for columns, own_rows, last_row in tables:
        if own_rows:
            terminal.print()
            print_table(terminal, [*keys, *columns], own_rows, last_row)


def _print_quotas(terminal: "Console", result: "CapacityReport") -> None:
    from msgspec.structs import asdict

    from gpuledger.cli.tables import Column, bar, number_column, print_table, text_column
    from gpuledger.core.formatting import percent

    rows = [asdict(use) for use in result.quotas]
    columns = [
        *(text_column(key) for key in ("team", "cluster", "gpu_model") if any(row[key] for row in rows)),
        number_column("quota", "quota_gpus"),
        number_column("mean held", "mean_held_gpus", drop_rank=1),
        number_column("peak", "peak_held_gpus"),
        Column("used", lambda row: percent(row["use_ratio"])),
        Column("", lambda row: bar(row["use_ratio"]), numeric=False, drop_rank=3, style="green"),
        number_column("h at quota", "hours_at_quota", drop_rank=2),
        number_column("h over", "hours_over_quota"),
    ]
    terminal.print()
    print_table(terminal, columns, rows)


def _print_queues(terminal: "Console", result: "CapacityReport") -> None:
    from msgspec.structs import asdict

    from gpuledger.cli.capacity_tables import QUEUE_COLUMNS
    from gpuledger.cli.tables import print_table, text_column

    rows = [asdict(use) for use in result.queues]
    differing = [key for key in ("cluster", "scheduler", "flavor") if len({row[key] for row in rows}) > 1]
    terminal.print()
    print_table(terminal, [*map(text_column, ["queue", *differing]), *QUEUE_COLUMNS], rows)
