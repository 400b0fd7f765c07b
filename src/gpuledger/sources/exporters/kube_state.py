"""Reads the series of kube-state-metrics. They hardly change, so they are kept as spans and not as samples."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

from gpuledger.core.times import EARLIEST_MS, LATEST_MS
from gpuledger.model.evidence import RECORDS, UNSIZED, Facts, Kind, Pairs, Span, Subject, join_spans, pairs
from gpuledger.model.fractions import resources_of
from gpuledger.model.hardware import GPU_LIKE_PATTERN, GPU_RESOURCE_PATTERN, NOT_A_GPU, label_key
from gpuledger.model.metrics import (
    KUBE_CLAIMS,
    KUBE_DISRUPTION,
    KUBE_INIT_CONTAINERS,
    KUBE_JOB_TIMES,
    KUBE_NAMESPACE_ANNOTATIONS,
    KUBE_NAMESPACE_LABELS,
    KUBE_NODE_UNITS,
    KUBE_OWNERS,
    KUBE_PHASE,
    KUBE_POD_ANNOTATIONS,
    KUBE_POD_TIMES,
    KUBE_REQUESTS,
    KUBE_RESTARTS,
)
from gpuledger.model.object_metadata import BUILT_IN, annotation_detail
from gpuledger.model.pod_attributes import usual_kind
from gpuledger.model.readings import unbroken_runs
from gpuledger.model.settings.schema import Telemetry
from gpuledger.sources.exporters.gpu_labels import short_hash
from gpuledger.sources.samples import Labels, Samples, stream_of

FINISHED_PHASES = ("Succeeded", "Failed")
# Some servers give label values in lower case.
_USUAL_CASE = {word.lower(): word for word in (*FINISHED_PHASES, "Running")}
_MOST_UNITS = 1_000_000
_BY_RESOURCE = (*KUBE_REQUESTS, *KUBE_NODE_UNITS)
_ON_A_NODE = ("kube_pod_info", *KUBE_REQUESTS)
_target_hash = lru_cache(maxsize=256)(short_hash)
Fact = tuple[Subject, str, Pairs]


def resource_pattern(telemetry: Telemetry) -> str:
    of_site = (re.sub(r"\W", "_", name, flags=re.A) for name in telemetry.gpu_resources)
    return "|".join([GPU_RESOURCE_PATTERN, *resources_of(telemetry, devices=True), *of_site])


def request_pattern(telemetry: Telemetry) -> str:
    """Returns a pattern for every resource whose requests are read. It is short, as servers limit a query's length."""
    names = [*resources_of(telemetry, devices=True), *resources_of(telemetry, devices=False)]
    names += [re.sub(r"\W", "_", name, flags=re.A) for name in telemetry.gpu_resources]
    unlike = [name for name in names if not re.fullmatch(GPU_LIKE_PATTERN, name, re.IGNORECASE)]
    return f"(?i:{'|'.join([GPU_RESOURCE_PATTERN, GPU_LIKE_PATTERN, *unlike])})"


def own(labels: Labels, name: str) -> str:
    """Returns a label of the object that a series describes. Without honorLabels, that is the `exported_` label."""
    value = labels.get("exported_" + name) or labels.get(name, "")
    return "" if value == "<none>" else value


def facts_of(samples: Samples, telemetry: Telemetry) -> tuple[Facts, int]:
    """Returns the facts that the samples state, and how many runs of impossible values were dropped (rule 3)."""
    is_gpu = re.compile(resource_pattern(telemetry), re.IGNORECASE).fullmatch
    facts: dict[Subject, set[Span]] = defaultdict(set)
    dropped, amounts = 0, resources_of(telemetry, devices=False)
    for series, index, first_ms, last_ms, step_ms in unbroken_runs(samples.offsets, samples.times_ms, samples.values):
        labels, value = samples.labels[series], samples.values.item(index)
        # `fractions` reads the resources that count a card's memory or cores.
        if labels.get("resource", "").lower() in amounts:
            continue
        is_understood = labels["__name__"] not in _BY_RESOURCE or is_gpu(labels.get("resource", ""))
        if not (is_understood or (labels["__name__"] in KUBE_REQUESTS and looks_like_gpu(labels.get("resource", "")))):
            continue
        if not _is_possible(labels["__name__"], value):
            dropped += 1
            continue
        own_stream = ""
        for subject, fact, detail in (
            _facts_of_series(labels, value, telemetry) if is_understood else _unknown_request(labels, value)
        ):
            if detail and fact != "phases":
                stream = own_stream = own_stream or short_hash(" ".join(sorted(labels.values())))
            else:
                # Many series state these facts, which are kept once for them all.
                stream = _target_hash(stream_of(labels))
            facts[subject].add(Span(fact, detail, stream, first_ms, last_ms, step_ms))
    return {subject: join_spans(spans) for subject, spans in facts.items()}, dropped


@lru_cache(maxsize=1024)
def looks_like_gpu(resource: str) -> bool:
    return bool(re.fullmatch(GPU_LIKE_PATTERN, resource, re.IGNORECASE)) and not NOT_A_GPU.search(resource)


def _unknown_request(labels: Labels, value: float) -> Iterator[Fact]:
    """Yields a request for an unknown kind of GPU. It bills nothing, but tells reconciliation what may be missing."""
    if value and (pod := own(labels, "pod")):
        detail = pairs(resource=labels["resource"], count=repr(value), node=own(labels, "node"), uid=own(labels, "uid"))
        yield Subject(Kind.POD, f"{own(labels, 'namespace')}/{pod}"), "unknown_request", detail
        yield UNSIZED, "unknown_request", ()


def _in_usual_case(value: str) -> str:
    return _USUAL_CASE.get(value.lower(), value)


def _is_possible(name: str, value: float) -> bool:
    if name in KUBE_POD_TIMES or name in KUBE_JOB_TIMES:
        return EARLIEST_MS <= value * 1000 < LATEST_MS
    return math.isfinite(value) and 0 <= value <= _MOST_UNITS


def _facts_of_series(labels: Labels, value: float, telemetry: Telemetry) -> Iterator[Fact]:
    name, namespace = labels["__name__"], own(labels, "namespace")
    if name in KUBE_OWNERS:
        kind, label = KUBE_OWNERS[name]
        if owner := _controller(labels):
            yield Subject(Kind.OWNER, f"{namespace}/{kind}/{own(labels, label)}"), "owner", pairs(owner=owner)
    elif name in KUBE_JOB_TIMES:
        job = Subject(Kind.OWNER, f"{namespace}/Job/{own(labels, 'job_name')}")
        yield job, KUBE_JOB_TIMES[name], pairs(at_ms=str(round(value * 1000)))
    elif name == KUBE_NAMESPACE_LABELS:
        yield Subject(Kind.NAMESPACE, namespace), "labels", _object_labels(labels)
    elif name == KUBE_NAMESPACE_ANNOTATIONS:
        wanted = *telemetry.annotations, *BUILT_IN.namespace_annotations
        yield Subject(Kind.NAMESPACE, namespace), "annotations", annotation_detail(_annotations(labels), wanted)
    elif name.startswith("kube_node_"):
        if node := own(labels, "node"):
            yield RECORDS, "complete", ()
            yield from ((Subject(Kind.NODE, node), fact, detail) for fact, detail in _node_facts(labels, value))
    elif pod := own(labels, "pod"):
        for fact, detail in _pod_facts(labels, value, telemetry):
            yield Subject(Kind.POD, f"{namespace}/{pod}"), fact, detail + pairs(uid=own(labels, "uid"))
            if fact == "claim":
                yield UNSIZED, "claim", ()
        if name in _ON_A_NODE and (node := own(labels, "node")):
            yield Subject(Kind.NODE, node), "pods", ()
            yield RECORDS, "complete", ()


def _pod_facts(labels: Labels, value: float, telemetry: Telemetry) -> Iterator[tuple[str, Pairs]]:
    name, node = labels["__name__"], own(labels, "node")
    if name in KUBE_REQUESTS:
        fact = "request" if name == KUBE_REQUESTS[0] else "init_request"
        yield fact, pairs(container=own(labels, "container"), resource=labels["resource"], count=repr(value), node=node)
    elif name in KUBE_POD_TIMES:
        # These series have no node of their own, so any is that of kube-state-metrics itself.
        detail = pairs(at_ms=str(round(value * 1000)), scraper_node=node)
        # Evidence of format 1 has no unfinished phases, so it cannot show that a source gave none.
        yield KUBE_POD_TIMES[name], detail + pairs(with_phases="1" if KUBE_POD_TIMES[name] == "completed" else "")
    elif name == KUBE_PHASE:
        phase = _in_usual_case(labels.get("phase", ""))
        if phase in FINISHED_PHASES:
            yield ("finished", pairs(phase=phase)) if value == 1 else ("phases", pairs(scraper_node=node))
        elif phase == "Running" and value == 1:
            yield "running", ()
    elif name == KUBE_RESTARTS:
        if value:
            yield "restarts", pairs(container=own(labels, "container"), count=repr(value))
    elif name == KUBE_DISRUPTION:
        if value:
            yield "disrupted", pairs(reason=labels.get("reason", ""))
    elif name == KUBE_INIT_CONTAINERS:
        if labels.get("restart_policy", "").lower() == "always":
            yield "sidecar", pairs(container=own(labels, "container"))
    elif name == KUBE_CLAIMS:
        if not NOT_A_GPU.search(f"{labels.get('claim_name')} {labels.get('resourceclaim_template_name')}"):
            yield "claim", ()
    elif name == "kube_pod_info":
        yield "info", pairs(node=node, priority_class=own(labels, "priority_class"))
        if creator := own(labels, "created_by_name"):
            yield "owner", pairs(owner=f"{usual_kind(own(labels, 'created_by_kind'))}/{creator}")
    elif name == "kube_pod_owner":
        if owner := _controller(labels):
            yield "owner", pairs(owner=owner)
    elif name == "kube_pod_labels":
        yield "labels", _object_labels(labels)
    elif name == KUBE_POD_ANNOTATIONS:
        yield "annotations", annotation_detail(_annotations(labels), telemetry.annotations)


def _node_facts(labels: Labels, value: float) -> Iterator[tuple[str, Pairs]]:
    name = labels["__name__"]
    if name in KUBE_NODE_UNITS:
        yield f"{name.rpartition('_')[2]} {labels['resource']}", pairs(count=str(round(value)))
    elif name == "kube_node_labels":
        yield "labels", _object_labels(labels)
    elif name == "kube_node_spec_unschedulable":
        yield "cordoned", pairs(value=str(round(value)))
    elif (labels.get("condition", "").lower(), labels.get("status", "").lower()) == ("ready", "true"):
        yield "down", pairs(value=str(int(value == 0)))


def _controller(labels: Labels) -> str:
    name = own(labels, "owner_name")
    is_controller = labels.get("owner_is_controller", "").lower() != "false"
    return f"{usual_kind(own(labels, 'owner_kind'))}/{name}" if name and is_controller else ""


def _annotations(labels: Labels) -> dict[str, str]:
    return {key.removeprefix("annotation_"): text for key, text in labels.items() if key.startswith("annotation_")}


def _object_labels(labels: Labels) -> Pairs:
    return tuple(sorted([(label_key(name), value) for name, value in labels.items() if name.startswith("label_")]))
