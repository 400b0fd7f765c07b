"""Small healthy sites, drawn by seed: the files that each one emits, and what was really held."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import numpy as np

from gpuledger.simulator import (
    FleetSpec,
    SchedulerSpec,
    Series,
    SlurmSpec,
    simulate,
    simulate_scheduler,
    simulate_slurm,
)
from tests.hostile.files import EXPORTER, KUBE_STATE, SCHEDULER, SacctFile, SampleFile, change_labels
from tests.simulator.holdings import Holding, holdings_of

HOLDER_LABELS = ("exported_namespace", "exported_pod", "exported_container", "vgpu", "hpc_job")
SCHEDULERS = ("kai", "hami", "volcano", "kueue")
# Every site's data ends with this month, so that it can also be billed as a first, partial month.
MONTH_START = datetime(2025, 3, 1, tzinfo=UTC)
MONTH_END = datetime(2025, 4, 1, tzinfo=UTC)
# No held hour depends on these, and they would double the time that a seed takes.
_UNUSED_METRICS = ("TEMP", "FB_USED", "DRAM")


@dataclass(frozen=True)
class Site:
    description: str
    start_ms: int
    end_ms: int
    scrape_ms: int
    nodes: tuple[str, ...]
    holdings: tuple[Holding, ...]
    files: tuple[SampleFile | SacctFile, ...]
    """They are ingested in this order."""
    inventory: str
    """The text of the settings file, which is empty or declares every node."""
    billed_from_ms: int


def draw_site(dice, *, kube_state=None):
    return draw_slurm_site(dice) if dice.random() < 0.4 else draw_kubernetes_site(dice, kube_state=kube_state)


def draw_kubernetes_site(dice, *, kube_state=None, replicas=1):
    """With `kube_state` left out, the dice decide whether the site has kube-state-metrics."""
    if kube_state is None:
        kube_state = dice.random() < 0.75
    pod_labels = not kube_state or dice.random() < 0.7
    # Labels alone cannot size a replica or see through an outage, so such a site would not be healthy with either.
    possible_kinds = ["h100", "a100", "mig", "shared"] if kube_state else ["h100", "a100", "mig"]
    kinds = tuple(dice.choices(possible_kinds, k=dice.choice([1, 2, 2, 3]) if replicas == 1 else 1))
    incidents = kube_state and kinds[0] == "h100" and dice.random() < 0.5
    hours = dice.choice([3, 4])
    spec = FleetSpec(
        start=MONTH_END - timedelta(hours=hours),
        hours=hours,
        seed=dice.randrange(2**31),
        nodes=len(kinds),
        node_kinds=kinds,
        scrape_seconds=60 if len(kinds) == 1 and replicas == 1 else 120,
        replicas=replicas,
        cluster=dice.choice([None, "prod"]),
        kube_state=kube_state,
        occupancy=False,
        incidents=incidents,
    )
    fleet = simulate(spec)
    series = list(fleet.series())
    files = [_exporter_file([one for one in series if one.labels["__name__"].startswith("DCGM")], pod_labels)]
    if kube_state:
        files.append(_kube_state_file([one for one in series if one.labels["__name__"].startswith("kube_")]))
    models = {node.name: node.cards[0].model.name for node in fleet.world.nodes}
    features = {"kube-state-metrics": kube_state, "pod labels": pod_labels, "incidents": incidents}
    return _site(dice, f"Kubernetes ({', '.join(kinds)})", features, fleet, models, files)


def draw_scheduler_site(dice, schedulers=SCHEDULERS, *, replicas=1):
    """Returns a site that one of these schedulers runs."""
    hours, pod_labels = dice.choice([3, 4]), dice.random() < 0.7
    spec = SchedulerSpec(
        start=MONTH_END - timedelta(hours=hours),
        hours=hours,
        scheduler=dice.choice(schedulers),
        seed=dice.randrange(2**31),
        nodes=dice.choice([1, 1, 2]),
        scrape_seconds=120,
        replicas=replicas,
        cluster=dice.choice([None, "prod"]),
    )
    cluster = simulate_scheduler(spec)
    by_job = {}
    for one in cluster.series():
        by_job.setdefault(one.labels["job"], []).append(one)
    files = [
        _exporter_file(by_job["nvidia-dcgm-exporter"], pod_labels),
        _kube_state_file(by_job["kube-state-metrics"]),
        SampleFile(SCHEDULER, tuple(by_job[spec.scheduler])),
    ]
    models = dict.fromkeys(cluster.story.cards, files[0].series[0].labels["modelName"])
    features = {"kube-state-metrics": True, "pod labels": pod_labels}
    return _site(dice, f"{spec.scheduler} ({spec.nodes} nodes)", features, cluster, models, files)


def draw_slurm_site(dice):
    telemetry = dice.random() < 0.7
    job_labels = telemetry and dice.random() < 0.7
    hours = dice.choice([4, 6])
    spec = SlurmSpec(
        start=MONTH_END - timedelta(hours=hours),
        hours=hours,
        seed=dice.randrange(2**31),
        nodes=dice.choice([2, 3, 4]),
        scrape_seconds=120,
        telemetry=telemetry,
    )
    cluster = simulate_slurm(spec)
    columns, *lines = (tuple(line.split("|")) for line in cluster.sacct().splitlines())
    rows = tuple(dict(zip(columns, line, strict=True)) for line in lines)
    period_ms = dice.choice([None, (cluster.start_ms, cluster.end_ms)])
    files = [SacctFile(columns, rows, period_ms)]
    if telemetry:
        files.append(_exporter_file(cluster.series(), job_labels))
    models = {node.name: node.model.name for node in cluster.nodes}
    features = {"telemetry": telemetry, "job labels": job_labels, "a period at ingest": period_ms is not None}
    return _site(dice, f"Slurm ({spec.nodes} nodes)", features, cluster, models, files)


def _site(dice, kind, features, simulated, models, files):
    declared = dice.random() < 0.3
    dice.shuffle(files)
    present = [feature for feature, has_it in (features | {"an inventory": declared}).items() if has_it]
    entries = (
        f'[[inventory]]\nnodes = "{node}"\ngpu_model = "{model}"\ngpus_per_node = 8\n' for node, model in models.items()
    )
    return Site(
        description=f"{kind} with {', '.join(present) or 'only sacct'}",
        start_ms=simulated.start_ms,
        end_ms=simulated.end_ms,
        scrape_ms=simulated.spec.scrape_seconds * 1000,
        nodes=tuple(models),
        holdings=tuple(holdings_of(simulated)),
        files=tuple(files),
        inventory="".join(entries) if declared else "",
        billed_from_ms=simulated.start_ms,
    )


def _exporter_file(series, names_holders):
    series = [one for one in series if not any(part in one.labels["__name__"] for part in _UNUSED_METRICS)]
    if not names_holders:
        series = _merge_equal([change_labels(one, dict.fromkeys(HOLDER_LABELS)) for one in series])
    return SampleFile(EXPORTER, tuple(series))


def _merge_equal(series):
    """Joins the series that have the same labels, with one sample for each instant."""
    by_labels = {}
    for one in series:
        by_labels.setdefault(frozenset(one.labels.items()), []).append(one)
    merged = []
    for parts in by_labels.values():
        times_ms, first = np.unique(np.concatenate([part.times_ms for part in parts]), return_index=True)
        merged.append(Series(parts[0].labels, times_ms, np.concatenate([part.values for part in parts])[first]))
    return merged


def _kube_state_file(series):
    """Adds what every real cluster has and the simulator leaves out: Ready conditions, and a node without GPUs."""
    series = [one for one in series if one.labels.get("resource") != "memory"]
    first_node = next(one.labels["node"] for one in series if "node" in one.labels)
    series += [
        change_labels(one, {"node": "control-plane"})
        for one in series
        if one.labels["__name__"].startswith("kube_node_status")
        and (one.labels["node"], one.labels["resource"]) == (first_node, "cpu")
    ]
    for one in list(series):
        if one.labels["__name__"] == "kube_node_status_capacity" and one.labels["resource"] == "cpu":
            for status in ("true", "false", "unknown"):
                labels = {"__name__": "kube_node_status_condition", "condition": "Ready", "status": status}
                condition = change_labels(one, labels | {"resource": None, "unit": None})
                series.append(replace(condition, values=np.full(len(one.values), float(status == "true"))))
    return SampleFile(KUBE_STATE, tuple(series))
