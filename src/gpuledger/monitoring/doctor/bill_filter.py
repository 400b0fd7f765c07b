"""Works out which of the bill's inputs a filter drops, for the checks of remote write and federation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gpuledger.model.metrics import (
    AGENT_METRICS,
    DCGM_METRICS,
    KUBE_DISRUPTION,
    KUBE_JOB_TIMES,
    KUBE_METRICS,
    KUBE_NAMESPACE_ANNOTATIONS,
    KUBE_POD_ANNOTATIONS,
    PER_HOLDER_METRICS,
    Signal,
)
from gpuledger.model.object_metadata import BUILT_IN
from gpuledger.model.settings.schema import Telemetry
from gpuledger.monitoring.doctor.relabelling import Relabelling
from gpuledger.sources.exporters.normalise import Normaliser
from gpuledger.sources.samples import Labels

# Billed hours, their weights and their energy are made from these signals.
BILLED_SIGNALS = (Signal.UTILIZATION, Signal.ENGINE_ACTIVITY, Signal.SM_ACTIVITY, Signal.OCCUPANCY, Signal.POWER)
_IDENTITY = ("UUID", "uuid", "gpu_uuid", "serial_number", "GPU_I_ID", "GPU_I_PROFILE", "hpc_job", "job_id", "resource")
_HOLDER = ("pod", "namespace", "exported_pod", "exported_namespace")
# Manifests have no series to try a filter on, so these typical labels stand in.
_USUAL_LABELS = {"UUID": "GPU-0", "pod": "a", "namespace": "a"}


@dataclass
class Losses:
    """What a list of relabelling rules does to some series. `kept` has the metric names that pass all rules."""

    names: dict[int, set[str]] = field(default_factory=dict)
    """The dropped metric names, by the index of the rule that drops them."""
    labels: dict[int, set[str]] = field(default_factory=dict)
    """The removed labels that a bill needs, by the index of the rule that removes them."""
    kept: set[str] = field(default_factory=set)


def losses_of(rules: Sequence[Relabelling], series: Iterable[Labels]) -> Losses:
    """Applies the rules to each series, and returns which names and needed labels are lost."""
    losses = Losses()
    read = sorted({"__name__", *(name for rule in rules for name in (*rule.sources, rule.target))})
    distinct = {(*(one.get(name) for name in read), *one): one for one in series}
    for original in distinct.values():
        labels, name = original, original["__name__"]
        # Beside an `exported_` label, the plain one is the exporter's own.
        needed = [label for label in (*_IDENTITY, *_HOLDER) if label in labels and f"exported_{label}" not in labels]
        removed_by: dict[str, int] = {}
        for index, rule in enumerate(rules):
            if (after := rule.apply(labels)) is None or "__name__" not in after:
                losses.names.setdefault(index, set()).add(name)
                break
            removed_by |= {label: index for label in needed if label in labels and label not in after}
            labels = after
        else:
            losses.kept.add(name)
            for label, index in removed_by.items():
                if not any(labels.get(same) == original[label] for same in _same_role(label)):
                    losses.labels.setdefault(index, set()).add(label)
    return losses


def _same_role(label: str) -> tuple[str, ...]:
    plain = label.removeprefix("exported_")
    return ("UUID", "uuid") if plain.lower() == "uuid" else (plain, f"exported_{plain}")


def usual_series(telemetry: Telemetry) -> list[Labels]:
    """Returns one made-up series for each metric that an ingest reads."""
    return [_USUAL_LABELS | {"__name__": name} for name in (*Normaliser(telemetry).metrics, *sorted(KUBE_METRICS))]


def exporter_of(name: str, telemetry: Telemetry) -> str:
    if any(name == metric.name for metric in telemetry.metric):
        return "site"
    return "dcgm" if name in DCGM_METRICS else "agent" if name in AGENT_METRICS else "amd"


def billed_names(telemetry: Telemetry) -> dict[str, tuple[str, Signal]]:
    """Returns the names of the metrics that a bill uses, each with its exporter and its signal."""
    return {
        name: (exporter_of(name, telemetry), metric.signal)
        for name, metric in Normaliser(telemetry).metrics.items()
        if metric.signal in BILLED_SIGNALS and name not in PER_HOLDER_METRICS
    }


def needed_among(dropped: set[str], kept: set[str], telemetry: Telemetry) -> set[str]:
    """Returns the dropped metric names that a bill would miss, when it is not known which exporter is run.

    An exporter is taken to be in use if the filter keeps any of its metrics. For each signal, one of the exporter's old
    or new names is enough.
    """
    billed = billed_names(telemetry)
    exporters = {exporter_of(name, telemetry) for name in kept & Normaliser(telemetry).metrics.keys()} or {"dcgm"}
    covered = {billed[name] for name in kept & billed.keys()}
    gpu = {name for name in dropped & billed.keys() if billed[name][0] in exporters and billed[name] not in covered}
    return gpu | (dropped & KUBE_METRICS) - unbilled_records(telemetry)


def unbilled_records(telemetry: Telemetry) -> set[str]:
    """Returns the metrics of kube-state-metrics that are read, and that no bill is known to need.

    No hour depends on why a pod was stopped or on how long its Job waited. Annotations matter if the settings name any.
    """
    names_annotations = set(telemetry.annotations) - set(BUILT_IN.pod_annotations)
    annotations = () if names_annotations else (KUBE_POD_ANNOTATIONS, KUBE_NAMESPACE_ANNOTATIONS)
    return {KUBE_DISRUPTION, *KUBE_JOB_TIMES, *annotations}
