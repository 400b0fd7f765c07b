"""The commands that size and render the monitoring stack."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, Typer

from gpuledger.cli import options
from gpuledger.cli.connection_options import with_connection_options
from gpuledger.cli.options import File, Format, Text
from gpuledger.cli.output import View, show
from gpuledger.core.connection import Connection
from gpuledger.core.formatting import printable

if TYPE_CHECKING:
    from rich.console import Console

    from gpuledger.model.results.monitoring import RenderedStack

stack = Typer(name="stack", help="Size and render Prometheus, Alertmanager and Grafana.", no_args_is_help=True)

Fleet = Annotated[File, Option("--fleet", metavar="FILE", help="The fleet's description. Options stand before it.")]
Target = Annotated[
    str,
    Option(
        "--target",
        metavar="TARGET",
        help="kubernetes or bare-metal.",
        autocompletion=options.completing("kubernetes", "bare-metal"),
    ),
]
Nodes = Annotated[int | None, Option("--nodes", metavar="N", help="The number of GPU nodes.")]
GpusPerNode = Annotated[int | None, Option("--gpus-per-node", metavar="N", help="[default: 8]")]
Retention = Annotated[Text, Option("--retention", metavar="45d", help="How long the server keeps samples.")]
Profile = Annotated[Text, Option("--profile", metavar="NAME", help="Scrape for monitoring (15 s) or for cost (60 s).")]
Number = float | None


@stack.command()
@with_connection_options(timeout_seconds=30, retries=2)
def size(
    fleet: Fleet = None,
    target: Target = "kubernetes",
    nodes: Nodes = None,
    gpus_per_node: GpusPerNode = None,
    retention: Retention = None,
    profile: Profile = None,
    series: Annotated[int | None, Option(metavar="N", help="Active series, if you know them.")] = None,
    samples_per_second: Annotated[Number, Option(metavar="N", help="If you know them.")] = None,
    bytes_per_sample: Annotated[Number, Option(metavar="N", help="[default: 1.5]")] = None,
    server: Annotated[Text, Option("--server", metavar="URL", help="Measure the load on this server.")] = None,
    *,
    connection: Connection,
    output: options.Output = Format.TABLE,
    ledger: options.UnusedPath = None,
    config: options.Config = None,
) -> None:
    """Work out the disk and memory that Prometheus needs."""
    from gpuledger.api.stack import size_stack

    load = {"series": series, "samples_per_second": samples_per_second, "bytes_per_sample": bytes_per_sample}
    changes = {"nodes": nodes, "gpus_per_node": gpus_per_node, "retention": retention, "profile": profile, "load": load}
    result = size_stack(fleet, target=target, changes=changes, server=server, connection=connection, config=config)
    rows = [{"figure": name, "value": getattr(result, name), "formula": how} for name, how in result.formulas.items()]
    show(View(result, list(rows[0]), rows, lambda console: _print_size(console, rows), result.findings), output)


@stack.command()
def render(
    target: Target,
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write in.")],
    fleet: Fleet = None,
    cluster: Annotated[Text, Option(metavar="NAME", help="The value of the cluster label.")] = None,
    nodes: Nodes = None,
    gpus_per_node: GpusPerNode = None,
    retention: Retention = None,
    profile: Profile = None,
    tenant_namespaces: Annotated[Text, Option(metavar="REGEX", help="Such as 'tenant-.*'. [default: all]")] = None,
    agent_only: Annotated[bool, Option("--agent-only", help="gpuledger's agent in place of dcgm-exporter.")] = False,
    existing: Annotated[bool, Option("--existing", help="Only what a running kube-prometheus-stack lacks.")] = False,
    release: Annotated[Text, Option(metavar="NAME", help="The chart's Helm release.")] = None,
    namespace: Annotated[Text, Option(metavar="NAME", help="That release's namespace.")] = None,
    rate: options.Rate = None,
    output: options.Output = Format.TABLE,
    ledger: options.UnusedPath = None,
    config: options.Config = None,
) -> None:
    """Write the stack's configuration, rules and dashboards."""
    from gpuledger.api.stack import render_stack

    changes = {
        "cluster": cluster,
        "nodes": nodes,
        "gpus_per_node": gpus_per_node,
        "retention": retention,
        "profile": profile,
        "tenant_namespaces": tenant_namespaces,
        "dcgm": False if agent_only else None,
        "kubernetes": {"existing": existing or None, "release": release, "namespace": namespace},
    }
    result = render_stack(out, target=target, fleet=fleet, changes=changes, rate=rate, config=config)
    rows = [{"file": name, "outcome": outcome} for name, outcome in result.files.items()]
    show(
        View(result, ["file", "outcome"], rows, lambda console: _print_files(console, result), result.findings), output
    )


def _print_size(console: "Console", rows: list[dict[str, Any]]) -> None:
    from gpuledger.cli.tables import Column, print_table, text_column

    def name(row: Any) -> str:
        return str(row["figure"]).removesuffix("_bytes").removesuffix("_seconds").replace("_", " ")

    columns = [Column("figure", name, numeric=False), Column("value", _format_figure), text_column("formula")]
    print_table(console, columns, rows)
    console.print("\nFrom the WAL to the memory limit, each figure is for one replica of one shard.", style="dim")


def _format_figure(row: Any) -> str:
    figure, value = row["figure"], row["value"]
    if figure.endswith("_bytes"):
        return f"{value / 2**30:,.1f} GiB" if value >= 2**30 else f"{value / 2**20:,.1f} MiB"
    if figure.endswith("_seconds"):
        return f"{value / 86400:g} days" if value > 86400 else f"{value / 3600:g} hours"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _print_files(console: "Console", result: "RenderedStack") -> None:
    for name, outcome in result.files.items():
        console.print(f"{outcome:9}  {name}", style="dim" if outcome == "unchanged" else "", soft_wrap=True)
    console.print(f"\nTo apply it, follow {printable(str(Path(result.folder, 'APPLY.md')))}", soft_wrap=True)
