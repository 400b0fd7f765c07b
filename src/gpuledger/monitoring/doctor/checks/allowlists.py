"""Checks that kube-state-metrics exports the labels and annotations that the settings and the schedulers need."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from gpuledger.core.findings import Finding, Severity, some_of
from gpuledger.model.fractions import ALLOCATION_GAUGES, CARD_OF_POD_GAUGE, Vocabulary, resources_of
from gpuledger.model.hardware import label_key
from gpuledger.model.keys import ANNOTATION_PREFIX, LABEL_PREFIX, NAMESPACE_LABEL_PREFIX, NODE_LABEL_PREFIX
from gpuledger.model.metrics import (
    KUBE_NAMESPACE_ANNOTATIONS,
    KUBE_NAMESPACE_LABELS,
    KUBE_POD_ANNOTATIONS,
    KUBE_REQUESTS,
)
from gpuledger.model.object_metadata import CAPACITY_TYPE_LABELS, keys_named_in
from gpuledger.model.reservation_pods import is_reservation_name
from gpuledger.model.settings.schema import Settings
from gpuledger.monitoring.doctor.check import Check, Unchecked
from gpuledger.monitoring.doctor.current_nodes import break_note
from gpuledger.monitoring.doctor.manifests import Manifests, is_patch
from gpuledger.monitoring.doctor.remedies import with_yaml
from gpuledger.monitoring.doctor.server import Server
from gpuledger.monitoring.stack.allowlists import build_allowlists
from gpuledger.sources.exporters.kube_state import own

_POD_LABELS = "kube_pod_labels"
# For each kind of key, the resources in an allowlist that can give it, with the metric of each.
_EXPORTED_BY = {
    LABEL_PREFIX: {"pods": _POD_LABELS, "namespaces": KUBE_NAMESPACE_LABELS},
    ANNOTATION_PREFIX: {"pods": KUBE_POD_ANNOTATIONS, "namespaces": KUBE_NAMESPACE_ANNOTATIONS},
    NAMESPACE_LABEL_PREFIX: {"namespaces": KUBE_NAMESPACE_LABELS},
    NODE_LABEL_PREFIX: {"nodes": "kube_node_labels"},
}
_GROUP = "label_runai_gpu_group"
_KUEUE_QUEUES = ("cluster-queue-name", "local-queue-name", "queue-name")


def check_settings(server: Server) -> Iterator[Finding]:
    if not server.on_kubernetes or _reads_api_server(server.settings):
        return
    on_gpus = {name for origin in server.origins for name, _ in origin.own_labels}
    lacking: dict[Severity, list[str]] = {}
    for key in _deciding_keys(server.settings):
        prefix, name = _split(key)
        metrics = list(_EXPORTED_BY[prefix].values())
        has_it = f'{"annotation" if prefix == ANNOTATION_PREFIX else "label"}_{label_key(name)}!=""'
        if (prefix == LABEL_PREFIX and label_key(name) in on_gpus) or _had_today(server, metrics, has_it):
            continue
        # If an allowlist names that kind of object, it may be that none has this name, as when there is no spot node.
        is_certain = prefix == LABEL_PREFIX or not _had_today(server, metrics)
        if_unsure: Severity = "info" if name in CAPACITY_TYPE_LABELS else "warning"
        lacking.setdefault("error" if is_certain else if_unsure, []).append(key)
    for severity, keys in lacking.items():
        message = f"The settings go by {', '.join(keys)}, which nothing on this server has had in the last day. "
        message += "So the next rule applies." if severity == "error" else "If something has, the next rule applies."
        yield Finding("no_kube_labels", severity, server.source.name, message, _remedy(server.settings))
    if not lacking and server.kube_examples and not _has_pod_labels(server):
        message = "kube-state-metrics exports no label of any pod, so usage cannot be grouped or billed by one."
        yield Finding("no_kube_labels", "warning", server.source.name, message, _remedy(server.settings))


def check_reservations(server: Server) -> Iterator[Finding]:
    """Finds the cards that KAI or Run:ai shares among pods whose fractions the server does not show."""
    if not server.kube_examples or _reads_api_server(server.settings):
        return
    vocabulary = Vocabulary(server.settings.telemetry)

    def reserves(namespace: str) -> bool:
        return is_reservation_name(namespace) or namespace in vocabulary.reservation_namespaces

    requests = server.current(KUBE_REQUESTS[:1], server.gpu_resources)
    namespaces = server.query(f"count by (namespace, exported_namespace) ({requests})")
    if not any(reserves(own(row.labels, "namespace")) for row in namespaces):
        return
    if _had_today(server, ["runai_allocated_gpu_count_per_pod"]):
        return
    asking = [name for name in _list_label_names(server, KUBE_POD_ANNOTATIONS) if vocabulary.asks_for_fraction(name)]
    asking += [name for name in vocabulary.asking_names if name.startswith("label_") and "*" not in name]
    if not asking:
        # The check `unowned-work` reports the reservation pods, whose tenants are then all hidden.
        return
    sized = set()
    for name in asking:
        sized |= _pods_with(server, [KUBE_POD_ANNOTATIONS, _POD_LABELS], name)
    grouped = _pods_with(server, [_POD_LABELS], _GROUP)
    hidden = {"/".join(pod) for pod in grouped - sized if not reserves(pod[0])}
    if hidden:
        message = (
            f"Reservation pods hold cards, and the server shows no fraction for {some_of(hidden)}. The "
            f"annotations gpu-fraction and gpu-memory must both be exported. {break_note('unknown_share')}"
        )
        yield Finding("fractions_hidden", "error", "KAI or Run:ai", message, _remedy(server.settings))
    elif not grouped:
        message = "The label runai-gpu-group is not exported, so each tenant's card and activity are estimates."
        yield Finding("no_scheduler_metadata", "info", "KAI or Run:ai", message, _remedy(server.settings))


def check_schedulers(server: Server) -> Iterator[Finding]:
    """Finds what HAMi, Volcano and Kueue write on pods and the server lacks. No held hour depends on it."""
    if not server.kube_examples or _reads_api_server(server.settings):
        return
    amounts = "|".join(resources_of(server.settings.telemetry, devices=False))
    bound = server.current(KUBE_REQUESTS[:1], f'resource=~"{amounts}"', 'node!=""')
    if server.query(f"count({bound})") and not _had_today(server, [*ALLOCATION_GAUGES, CARD_OF_POD_GAUGE]):
        meanings = map(
            Vocabulary(server.settings.telemetry).meaning_of, _list_label_names(server, KUBE_POD_ANNOTATIONS)
        )
        if not any(meaning and meaning.says == "allocation" for meaning in meanings):
            message = (
                "Pods have parts of cards, and neither a gauge nor the annotation hami.io/vgpu-devices-allocated or "
                "volcano.sh/vgpu-ids-new says of which. Their cards and activity are estimates."
            )
            yield Finding("no_scheduler_metadata", "info", "HAMi or Volcano", message, _remedy(server.settings))
    if server.query(f"count({server.current(['kueue_cluster_queue_resource_usage'], 'resource=~`.*gpu.*`')} > 0)"):
        names = [f"kueue.x-k8s.io/{name}" for name in _KUEUE_QUEUES]
        if not any(_had_today(server, [_POD_LABELS], f'label_{label_key(name)}!=""') for name in names):
            message = f"Kueue has admitted work, and no pod has the label {names[0]}. So no usage has a `queue`."
            yield Finding("no_scheduler_metadata", "info", "Kueue", message, _remedy(server.settings))


def check_files(files: Manifests) -> Iterator[Finding]:
    if _reads_api_server(files.settings):
        return
    lacking = [key for key in _deciding_keys(files.settings) if not _is_allowed(files, key)]
    if lacking:
        message = f"kube-state-metrics is not allowed to export {', '.join(lacking)}, which the settings go by."
    elif not _list_allowed(files, LABEL_PREFIX):
        message = "kube-state-metrics has no allowlist of pod labels, so it exports none."
    else:
        return
    for values in files.chart_values:
        is_about_it = values.has("kube-state-metrics") or not is_patch(values)
        if is_about_it and values["kubeStateMetrics.enabled"].flag(True):
            yield Finding(
                "no_kube_labels", "warning", f"Helm values ({values.where})", message, _remedy(files.settings)
            )


def _list_allowed(files: Manifests, prefix: str) -> list[str]:
    """Returns the names that the Helm values allow for one kind of key."""
    setting = "metricAnnotationsAllowList" if prefix == ANNOTATION_PREFIX else "metricLabelsAllowlist"
    text = " ".join(str(values[f"kube-state-metrics.{setting}"].value or "") for values in files.chart_values)
    resources = "|".join(_EXPORTED_BY[prefix])
    listed = re.findall(rf"(?:\b(?:{resources})|\*)=\[(.*?)\]", text)
    return [name.strip() for names in listed for name in names.split(",")]


def _is_allowed(files: Manifests, key: str) -> bool:
    prefix, name = _split(key)
    globs = ("*".join(map(label_key, allowed.split("*"))) for allowed in _list_allowed(files, prefix))
    return any(fnmatchcase(label_key(name), glob) for glob in globs)


def _reads_api_server(settings: Settings) -> bool:
    """Tells whether the ledger watches the API server, which gives every label and needs no allowlist."""
    return any(source.kubernetes for source in settings.source)


def _deciding_keys(settings: Settings) -> list[str]:
    """Returns the labels and annotations by which the settings decide a team or a price."""
    return sorted({key for key in keys_named_in((*settings.team, *settings.rate)) if key.startswith((*_EXPORTED_BY,))})


def _split(key: str) -> tuple[str, str]:
    kind, _, name = key.partition(":")
    return f"{kind}:", name


def _had_today(server: Server, metrics: list[str], *matchers: str) -> bool:
    """Tells whether there was such a series in the last day, since the objects that have a label come and go."""
    return any(server.query(f"count(last_over_time({server.select([name], *matchers)}[1d]))") for name in metrics)


def _pods_with(server: Server, metrics: list[str], label: str) -> set[tuple[str, str]]:
    selector = server.current(metrics, f'{label}!=""')
    rows = server.query(f"count by (namespace, exported_namespace, pod, exported_pod) ({selector})")
    return {(own(row.labels, "namespace"), own(row.labels, "pod")) for row in rows}


def _list_label_names(server: Server, metric: str) -> list[str]:
    """Returns the names of the labels that a metric has had in the last hour."""
    if metric not in server.kube_names():
        return []
    now_seconds = server.now_ms // 1000
    form = {"match[]": server.select([metric]), "start": str(now_seconds - 3600), "end": str(now_seconds + 1)}
    if (names := server.status("labels", list[str], form)) is None:
        raise Unchecked(f"The server does not list the labels of {metric}.")
    return names


def _has_pod_labels(server: Server) -> bool:
    """Returns whether any pod label is exported. Before version 2.10, the series exists even with no `label_` on it."""
    examples = [one for one in server.kube_examples if one.get("__name__") == _POD_LABELS]
    if any(name.startswith("label_") for one in examples for name in one):
        return True
    return any(name.startswith("label_") for name in _list_label_names(server, _POD_LABELS))


def _remedy(settings: Settings) -> str:
    return with_yaml(
        "Add these to any that kube-prometheus-stack's values have (the flags are --metric-labels-allowlist and "
        "--metric-annotations-allowlist):",
        build_allowlists(settings, ["team"], ["team"]).as_values(),
        "kube-state-metrics",
    )


CHECK = Check(
    "allowlists", (check_settings, check_reservations, check_schedulers), (check_files,), decides_billing=True
)
