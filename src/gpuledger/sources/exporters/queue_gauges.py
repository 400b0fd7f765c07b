"""Reads the gauges that schedulers export about their queues, and keeps each run of one value as a span."""

import math
import re
from collections import defaultdict

import numpy as np

from gpuledger.core.times import DAY_MS
from gpuledger.model.evidence import Facts, Kind, Span, Subject, join_spans, pairs
from gpuledger.model.hardware import GPU_RESOURCE_PATTERN, resource_share
from gpuledger.model.queue_gauges import QUEUE_GAUGES
from gpuledger.model.readings import unbroken_runs
from gpuledger.model.settings.schema import Telemetry
from gpuledger.sources.exporters.gpu_labels import short_hash
from gpuledger.sources.samples import Labels, Samples, stream_of

_MOST_GPUS = 10_000_000


def gauge_resource_pattern(telemetry: Telemetry) -> str:
    """Returns a pattern for the resources that count cards or slices, in any spelling, and for no resource at all."""
    of_site = (re.sub(r"\W", "_", name, flags=re.A) for name in telemetry.gpu_resources)
    return "|".join(["", GPU_RESOURCE_PATTERN, *of_site]).replace("_", "[^a-z0-9]")


def facts_of(samples: Samples, telemetry: Telemetry) -> Facts:
    """Returns what the gauges say of GPUs.

    A gauge changes all day long, so each queue has a subject for each day. An ingest then merges only that day's spans.
    """
    is_about_gpus = re.compile(gauge_resource_pattern(telemetry), re.IGNORECASE).fullmatch
    samples = samples.only_series(
        [bool(is_about_gpus(labels.get("resource", ""))) and not _is_follower(labels) for labels in samples.labels]
    )
    facts: dict[Subject, list[Span]] = defaultdict(list)
    days = samples.times_ms // DAY_MS
    for day in np.unique(days).tolist():
        part = samples.only(days == day)
        for series, index, first_ms, last_ms, step_ms in unbroken_runs(part.offsets, part.times_ms, part.values):
            labels, value = part.labels[series], part.values.item(index)
            gauge = QUEUE_GAUGES[labels["__name__"]]
            if math.isnan(value) or not (queue := labels.get(gauge.queue_label)):
                continue
            resource = re.sub(r"\W", "_", labels.get("resource", "")).lower()
            value *= gauge.scale * resource_share(resource)
            detail = pairs(
                # For no limit, KAI gives -1, Kueue infinity, and Volcano the largest number that it has.
                value=repr(round(value, 9) if 0 <= value <= _MOST_GPUS else math.inf),
                resource=resource,
                flavor=labels.get("flavor", ""),
                cohort=labels.get("cohort", ""),
                status=labels.get("status", "").lower(),
            )
            span = Span(gauge.figure.value, detail, short_hash(stream_of(labels)), first_ms, last_ms, step_ms)
            facts[Subject(Kind.QUEUE, f"{gauge.scheduler}/{queue}/{day}")].append(span)
    return {subject: join_spans(spans) for subject, spans in facts.items()}


def _is_follower(labels: Labels) -> bool:
    """Tells whether a series is from a standby replica of Kueue, which admits nothing."""
    return labels.get("replica_role", "").lower() == "follower"
