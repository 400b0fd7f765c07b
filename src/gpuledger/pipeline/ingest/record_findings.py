"""The warnings that an ingest gives at once about the job records that it brings. Reports repeat them as breaks."""

from collections.abc import Iterator

import pyarrow as pa

from gpuledger.core import times
from gpuledger.core.findings import Finding, counted, some_of
from gpuledger.core.hostlist import expand
from gpuledger.metering.runs.run_records import held_intervals, is_runaway, with_gres
from gpuledger.model.runs import gres_in
from gpuledger.model.settings.inventory import Inventory
from gpuledger.model.settings.schema import Settings


def record_findings(runs: pa.Table, cluster: str, settings: Settings) -> Iterator[Finding]:
    """Yields warnings about runaway jobs, and about jobs whose share of a GPU is not known."""
    if jobs := runs["job"].filter(is_runaway(runs)).to_pylist():
        yield Finding(
            "runaway_job",
            "warning",
            some_of(jobs),
            f"Slurm still has {counted(len(jobs), 'job')} ({some_of(jobs)}) open over a day past the time limit. "
            "Each is billed up to its limit.",
            "Close them with `sacctmgr show runawayjobs`, and ingest again.",
        )
    runs = with_gres(runs, lambda kind, _: kind != "gpu")
    inventories: dict[object, Inventory] = {}
    unbilled = []
    for run, start_ms in zip(
        runs.select(["job", "nodes", "gres"]).to_pylist(), held_intervals(runs)[0].tolist(), strict=True
    ):
        day = times.local_date(start_ms, settings.zone)
        inventory = inventories.get(day) or inventories.setdefault(day, Inventory(settings, cluster, day))
        kinds = {kind for kind, _, _ in gres_in(run["gres"])} - {"gpu"}
        if start_ms and not all(inventory.units_a_gpu(n, kind) for n in expand(run["nodes"]) or [""] for kind in kinds):
            unbilled.append(run["job"])
    if unbilled:
        yield Finding(
            "gpu_share_unknown",
            "warning",
            some_of(unbilled),
            f"{counted(len(unbilled), 'job')} ({some_of(unbilled)}) held gres/shard or gres/mps on nodes where the "
            "part of a GPU that this means is not known. They are not billed.",
            "Declare those nodes under [[inventory]], with shards_per_gpu or mps_per_gpu: see `gpuledger inventory`.",
        )
