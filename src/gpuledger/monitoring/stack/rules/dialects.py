"""Writes PromQL that brings the labels of every exporter and scrape configuration to one set, as an ingest does."""

import re
from collections.abc import Sequence
from typing import NamedTuple, get_args

from gpuledger.model.metrics import NODE_LABELS, TENANT_NAMESPACES, TENANT_PODS
from gpuledger.model.settings.schema import LabelRole, Telemetry
from gpuledger.monitoring.stack.rules.promql import by, join_labels, with_label

CARD = ("cluster", "UUID")
CARD_DETAILS = ("node", "gpu", "gpu_model")
DEVICE = (*CARD, "GPU_I_ID")
DEVICE_DETAILS = (*CARD_DETAILS, "GPU_I_PROFILE")
NODE = ("cluster", "node")
TENANT = ("cluster", "namespace")
# The rules add this label to AMD's series, which may have neither a serial number nor a UUID.
AMD_POSITION = "__position"


def _first_but(placeholders: str = "") -> str:
    """Returns a pattern that captures the first of several values, joined by `;`, that is neither empty nor a
    placeholder.
    """
    return f"(?:(?:{placeholders})?(?:;|$))*([^;]*).*" if placeholders else ";*([^;]*).*"


class Role(NamedTuple):
    """How one label is derived: its `sources` are joined by `;`, and `value` is taken from the match of `pattern`."""

    label: str
    sources: tuple[str, ...]
    pattern: str = _first_but()
    value: str = "$1"
    default: str | None = None


class Dialects:
    """Aggregates series by our label names, whatever names their exporter and the settings use."""

    def __init__(self, telemetry: Telemetry, cluster_name: str | None = None) -> None:
        """`cluster_name` is given to the series that name no cluster."""
        configured = {
            role: tuple(re.sub(r"^\d|\W", "_", name, flags=re.ASCII) for name in telemetry.labels_for(role))
            for role in get_args(LabelRole)
        }
        self.cluster_labels = (*configured["cluster"], "cluster")
        cluster = Role("cluster", self.cluster_labels, default=cluster_name)
        cards = (*configured["card"], "UUID", "uuid", "serial_number", "gpu_uuid", AMD_POSITION)
        gpu_roles = (
            cluster,
            Role("UUID", cards, _first_but("N/?A|[0-]{36}")),
            # An AMD card that is not partitioned has a partition id too.
            Role(
                "GPU_I_ID",
                ("GPU_I_ID", "dra_mig_device_uuid", "gpu_compute_partition_type", "gpu_partition_id"),
                "([^;]+);.*|;([^;]+);.*|;;(?i:[dtqc]px);(.*)|.*",
                "$1$2$3",
            ),
            Role(
                "GPU_I_PROFILE",
                ("GPU_I_PROFILE", "dra_mig_profile", "gpu_compute_partition_type"),
                _first_but("(?i:spx|none|N/?A)"),
            ),
            Role(
                "node",
                (*configured["node"], *NODE_LABELS, "instance"),
                r"(?:(?:localhost(?:\.localdomain)?|127\.0\.0\.1)?;)*([^;]*?)(?::\d+)?(?:;.*)?",
            ),
            Role("gpu", ("gpu", "gpu_id")),
            Role("gpu_model", (*configured["gpu_model"], "modelName", "card_series", "card_model"), _first_but("N/?A")),
            Role("namespace", (*configured["namespace"], *TENANT_NAMESPACES, "dra_claim_namespace")),
            Role("pod", (*configured["pod"], *TENANT_PODS, "pod")),
            Role("hpc_job", (*configured["job"], "hpc_job", "job_id"), _first_but("0|N/A")),
            Role("vgpu", ("vgpu", "exported_vgpu")),
        )
        self._gpu = {role.label: role for role in gpu_roles}
        own = (Role(name, (f"exported_{name}", name)) for name in ("namespace", "pod", "container", "node", "job"))
        self._objects = {role.label: role for role in (cluster, *own)}

    def of_gpus(self, operation: str, labels: Sequence[str], expr: str) -> str:
        """Aggregates series about GPUs or hosts by these labels."""
        return _aggregate(operation, labels, expr, self._gpu)

    def of_objects(self, operation: str, labels: Sequence[str], expr: str) -> str:
        """Aggregates series about Kubernetes objects by these labels, whether or not they were scraped with
        honorLabels.
        """
        return _aggregate(operation, labels, expr, self._objects)


def _aggregate(operation: str, labels: Sequence[str], expr: str, roles: dict[str, Role]) -> str:
    for label in labels:
        role = roles.get(label)
        if role and (role.sources != (label,) or role.default):
            # The joined label keeps the old value, so two series never become equal, which would fail the rule.
            sources = role.sources if label in role.sources else (*role.sources, label)
            expr = join_labels(expr, f"__{label}", ";", sources)
            expr = with_label(expr, label, role.value, f"__{label}", role.pattern)
            if role.default:
                expr = with_label(expr, label, role.default, label, "")
    return by(operation, labels, expr)
