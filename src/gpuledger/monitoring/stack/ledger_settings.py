"""Renders the settings with which the service reads this stack's Prometheus."""

from collections.abc import Sequence

from gpuledger.model.settings.schema import Settings
from gpuledger.monitoring.stack.context import RenderContext
from gpuledger.monitoring.stack.documents import NOTICE
from gpuledger.monitoring.stack.rendering import Rendering
from gpuledger.monitoring.stack.rules.promql import quoted

_WHOLE = "settings/gpuledger.toml"
_ADDITIONS = "settings/additions.toml"
_NO_PRICE = '# Put in your price for a GPU-hour, and remove the two #.\n# [[rate]]\n# per_gpu_hour = "3.50"\n'
# The default waits a quarter of an hour for samples that come by remote write.
_SETTLE = '# This Prometheus scrapes its targets itself, so no sample is late.\nsettle = "1m"\n'


def add_settings(context: RenderContext, out: Rendering, urls: Sequence[str], without_url: str = "") -> str:
    """Adds the settings, or what the site's own lack, and returns the path of the file as the commands name it.

    `urls` are the addresses of Prometheus's replicas. If there is none, `without_url` says which to add.
    """
    own, cluster = context.settings, quoted(context.fleet.cluster)
    has_price = bool(own.rate or own.pool or own.asset or own.cloud_node)
    has_server = any(source.url for source in own.source)
    tables = [] if has_server else [f'[[source]]\nurl = "{url}"\ncluster = {cluster}\nevery = "5m"\n' for url in urls]
    if not has_price:
        tables.append(_NO_PRICE if context.rate is None else f'[[rate]]\nper_gpu_hour = "{context.rate:f}"\n')
    if lacks_holders := _lacks_holders(context):
        tables.append(f"# On Slurm, remove the three #.\n# [[source]]\n# sacct = true\n# cluster = {cluster}\n")
    is_whole = own == Settings()
    file = _WHOLE if is_whole else _ADDITIONS
    trusted = context.fleet.kubernetes.trusted_namespaces
    trusting = f"trusted_namespaces = [{', '.join(map(quoted, trusted))}]"
    if is_whole and (keys := (_SETTLE if urls else "") + (f"{trusting}\n" if trusted else "")):
        tables.insert(0, f"[telemetry]\n{keys}")
    if is_whole or tables:
        out.files[file] = "\n".join([NOTICE, *tables])
    if not is_whole and set(trusted) - set(own.telemetry.trusted_namespaces):
        out.step(f"Put `{trusting}` under `[telemetry]` in your settings file, so that their earlier series count too.")
    if _NO_PRICE in tables:
        out.step(f"Put your price for a GPU-hour in `{file}`. Without one, the bill has hours and no money.")
    if lacks_holders:
        out.step(
            f"Say who holds the GPUs, or the bill will be empty. On Slurm, turn on the last source in `{file}`, "
            "and let the user `gpuledger` run `sacct` for all users on the server. On Kubernetes, name "
            "`scrape.kube_state_metrics` in the fleet's description, and render again."
        )
    if not (urls or has_server):
        out.step(f"Add a `[[source]]` with `cluster = {cluster}` to the service's settings. {without_url}")
    if tables and not is_whole:
        out.step(f"Copy `{file}` to the end of your settings file.")
    return _WHOLE if is_whole else '"$SETTINGS"'


def _lacks_holders(context: RenderContext) -> bool:
    """Tells whether the service would have only dcgm-exporter's readings, which by themselves name no job."""
    fleet = context.fleet
    has_agent = fleet.bare_metal.agent or not fleet.dcgm
    has_records = fleet.scrape.kube_state_metrics or any(one.sacct or one.kubernetes for one in context.settings.source)
    return context.target == "bare-metal" and not (has_agent or has_records)


def ask_for_first_bill(out: Rendering, run: str, url: str | None) -> None:
    """Adds the last steps. `run` is the command that runs gpuledger on the service's ledger."""
    if url:
        out.step("After a minute of scrapes, check that Prometheus can be billed from:", f"{run} doctor {url}")
    out.step(
        "The service reads Prometheus every five minutes. After that, this shows the bill so far, as does Grafana's "
        'dashboard "GPU cost and budget":',
        f"{run} report",
    )
