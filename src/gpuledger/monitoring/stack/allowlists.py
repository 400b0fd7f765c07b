"""The labels and annotations that kube-state-metrics must be allowed to export."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuledger.model.object_metadata import metadata_names
from gpuledger.model.settings.schema import Settings

# kube-state-metrics does not start if a name has a comma, a bracket or two wildcards. A wildcard by itself would export
# the manifests that kubectl keeps in annotations.
_ALLOWABLE = re.compile(r"[A-Za-z0-9_./-]+\*?[A-Za-z0-9_./-]*|\*[A-Za-z0-9_./-]+")


class Allowlists(NamedTuple):
    """Each list has entries such as `pods=[team,app]`."""

    labels: list[str]
    annotations: list[str]

    def as_values(self) -> dict[str, list[str]]:
        """Returns the values of kube-state-metrics' chart, which spells the two keys differently."""
        return {"metricLabelsAllowlist": self.labels, "metricAnnotationsAllowList": self.annotations}

    def as_flags(self) -> list[str]:
        return [
            f"--metric-labels-allowlist={','.join(self.labels)}",
            f"--metric-annotations-allowlist={','.join(self.annotations)}",
        ]


def build_allowlists(
    settings: Settings, pod_labels: Sequence[str] = (), namespace_labels: Sequence[str] = ()
) -> Allowlists:
    """Returns the lists of the given labels, all that the ledger reads, and all that the settings name."""
    names = metadata_names(settings)
    return Allowlists(
        labels=[
            _format_entry("pods", [*pod_labels, *names.pod_labels]),
            _format_entry("namespaces", [*namespace_labels, *names.namespace_labels]),
            _format_entry("nodes", names.node_labels),
        ],
        annotations=[
            _format_entry("pods", names.pod_annotations),
            _format_entry("namespaces", names.namespace_annotations),
        ],
    )


def _format_entry(resource: str, names: Iterable[str]) -> str:
    return f"{resource}=[{','.join(dict.fromkeys(filter(_ALLOWABLE.fullmatch, names)))}]"
