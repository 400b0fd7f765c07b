"""The `inspect` command."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.connection_options import with_connection_options
from gpuledger.cli.options import Format
from gpuledger.cli.output import View, show
from gpuledger.core.connection import Connection

if TYPE_CHECKING:
    from rich.console import Console


@with_connection_options(timeout_seconds=120, retries=2)
def inspect(
    source: Annotated[str, Argument(metavar="SOURCE", help="Read this file, exporter's /metrics URL or server's URL.")],
    *,
    connection: Connection,
    output: options.Output = Format.TABLE,
    ledger: options.UnusedPath = None,
    config: options.Config = None,
) -> None:
    """Show the GPUs, holders and token counters in one scrape, with no ledger."""
    result = gpuledger.inspect(source, config=config, connection=connection)
    rows = []
    for card in result.cards:
        same = {"cluster": card.cluster, "node": card.node, "uuid": card.uuid, "gpu_model": card.gpu_model}
        whole = {"slice": None, "power_watts": card.power_watts, "holders": _names([] if card.slices else card.holders)}
        rows.append(same | whole | card.readings)
        for part in card.slices:
            own = {"slice": f"{part.id} ({part.profile})", "power_watts": None, "holders": _names(part.holders)}
            rows.append(same | own | part.readings)
    models = [{name: getattr(model, name) for name in model.__struct_fields__} for model in result.models]

    def print_all(console: "Console") -> None:
        if rows:
            _print(console, result, rows)
        if rows and models:
            console.print()
        if models:
            _print_models(console, models)

    # A table has one kind of row, and JSON has both.
    shown = rows or models
    show(View(result, list(shown[0]), shown, print_all, result.findings), output)


def _print_models(console: "Console", rows: list[dict[str, Any]]) -> None:
    from gpuledger.cli.tables import number_column, print_table, text_column

    console.print("Token counters, since each process began\n", style="bold")
    columns = [text_column("model"), text_column("pod", drop_rank=2), text_column("dialect", drop_rank=3)]
    columns += [text_column("caller")] if any(row["caller"] for row in rows) else []
    columns += [
        number_column("input", "input_tokens", decimals=0),
        number_column("cached", "cached_tokens", drop_rank=1, decimals=0),
        number_column("output", "output_tokens", decimals=0),
        number_column("requests", "requests", decimals=0),
    ]
    print_table(console, columns, rows)


def _names(holders: list[Any]) -> str:
    return " ".join("/".join(filter(None, (holder.namespace, holder.workload))) for holder in holders)


def _print(console: "Console", result: "gpuledger.Inspection", rows: list[dict[str, Any]]) -> None:
    from gpuledger.cli.tables import Column, number_column, print_table, text_column
    from gpuledger.core.findings import counted
    from gpuledger.core.formatting import percent

    held, slices = sum(bool(card.holders) for card in result.cards), sum(len(card.slices) for card in result.cards)
    parts = [counted(len(result.cards), "GPU"), counted(slices, "slice") if slices else "", f"{held} with a holder"]
    console.print(", ".join(filter(None, parts)) + "\n", style="bold")
    columns = [
        text_column("node"),
        text_column("gpu"),
        text_column("gpu_model", "model", drop_rank=4),
        Column("util", lambda row: percent(row["utilization_ratio"])),
        Column("engine", lambda row: percent(row["engine_activity_ratio"]), drop_rank=1),
        Column("occupancy", lambda row: percent(row["occupancy_ratio"]), drop_rank=3),
        number_column("MiB", "memory_used_mib", drop_rank=2, decimals=0),
        number_column("watts", "power_watts", drop_rank=2),
        number_column("°C", "temperature_celsius", drop_rank=5, decimals=0),
        text_column("holders"),
    ]
    labelled = [row | {"gpu": f"  slice {row['slice']}" if row["slice"] else row["uuid"][:12]} for row in rows]
    print_table(console, columns, labelled)
