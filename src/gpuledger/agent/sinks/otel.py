"""The otel sink. It builds OTLP messages itself, since the SDK can neither timestamp a gauge nor keep a backlog."""

import json
import logging
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
    ExportMetricsServiceResponse,
)
from opentelemetry.proto.logs.v1.logs_pb2 import SEVERITY_NUMBER_INFO, SEVERITY_NUMBER_WARN
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_CUMULATIVE, NumberDataPoint

from gpuledger.agent.gcm.fields import OTEL_SERIES
from gpuledger.agent.observations import Record
from gpuledger.agent.sinks.otlp_http import Exporter, pairs_in
from gpuledger.agent.sinks.outbox import Outbox, Refused, Sink
from gpuledger.agent.sinks.points import ALL_SERIES, Labels, holders_now, points_of
from gpuledger.core.errors import InputError
from gpuledger.core.formatting import printable
from gpuledger.model.metrics import AGENT_INFO, HEALTH_RECORD_SCOPES

_log = logging.getLogger(__name__)
_LONGEST_REMARK = 200
_NS_PER_MS = 10**6
_SCOPE = "gpuledger.agent"


def open_otel(
    otel_endpoint: str | None = None,
    otel_timeout: float | None = None,
    metric_resource_attributes: Mapping[str, str] | None = None,
    log_resource_attributes: Mapping[str, str] | None = None,
) -> list[Sink]:
    """Returns one sink for metrics and one for logs.

    Each has its own buffer, since many servers take only one signal.
    """
    common = {"service.name": "gpuledger"} | pairs_in("OTEL_RESOURCE_ATTRIBUTES")
    if service := os.environ.get("OTEL_SERVICE_NAME"):
        common["service.name"] = service
    encoders = {
        "metrics": partial(encode_metrics, {**common, **(metric_resource_attributes or {})}, CounterStarts()),
        "logs": partial(encode_logs, {**common, **(log_resource_attributes or {})}),
    }
    if os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return [Sink()]
    sinks: list[Sink] = [
        Outbox(f"otel {signal}", _Delivery(signal, Exporter(signal, otel_endpoint, otel_timeout), encode).deliver)
        for signal, encode in encoders.items()
        if os.environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").strip().lower() != "none"
    ]
    if not sinks:
        raise InputError(
            "OTEL_METRICS_EXPORTER and OTEL_LOGS_EXPORTER are both none. Unset one, or drop the otel sink."
        )
    return sinks


class _Delivery:
    """Sends the windows of one signal, and reads what the server says that it did with them."""

    def __init__(self, signal: str, exporter: Exporter, encode: Callable[[list[Record]], bytes]) -> None:
        self._signal, self._exporter, self._encode = signal, exporter, encode
        self._last_remark = ""

    def deliver(self, records: list[Record]) -> None:
        reply = self._exporter.send(self._encode(records))
        try:
            if self._signal == "metrics":
                points = ExportMetricsServiceResponse.FromString(reply).partial_success
                rejected, remark = points.rejected_data_points, points.error_message
            else:
                logs = ExportLogsServiceResponse.FromString(reply).partial_success
                rejected, remark = logs.rejected_log_records, logs.error_message
        except DecodeError:
            # Some servers and proxies answer with a body of their own, and their status said that all is well.
            return
        remark = printable(remark[:_LONGEST_REMARK])
        if rejected > 0:
            raise Refused(f"The server rejected {rejected:,} of a window's {self._signal}. {remark}".strip())
        if remark and remark != self._last_remark:
            _log.warning("The server of the otel %s sink warns: %s", self._signal, remark)
        self._last_remark = remark


class CounterStarts:
    """The start time of each cumulative sum.

    NVML does not say when its counters began. For that case, OTLP has a series start at its first point, and start
    again at any point that is lower than the one before.
    """

    def __init__(self) -> None:
        self._series: dict[tuple[str, Labels], tuple[int, float]] = {}

    def start_ms(self, name: str, labels: Labels, at_ms: int, value: float) -> int:
        start_ms, before = self._series.get((name, labels), (at_ms, value))
        start_ms = at_ms if value < before else min(start_ms, at_ms)
        self._series[name, labels] = start_ms, value
        return start_ms


def encode_metrics(resource: Mapping[str, str], starts: CounterStarts, records: list[Record]) -> bytes:
    request = ExportMetricsServiceRequest()
    scoped = request.resource_metrics.add()
    _set_attributes(scoped.resource.attributes, resource)
    metrics = scoped.scope_metrics.add(scope={"name": _SCOPE}).metrics
    # Copying a message is far quicker than setting its attributes again.
    labelled: dict[Labels, Any] = {}

    def add(points: Any, labels: Labels, at_ms: int, value: float) -> Any:
        if labels not in labelled:
            labelled[labels] = NumberDataPoint()
            _set_attributes(labelled[labels].attributes, dict(labels))
        point = points.add()
        point.CopyFrom(labelled[labels])
        point.time_unix_nano, point.as_double = at_ms * _NS_PER_MS, value
        return point

    for series, points in points_of(records, (*ALL_SERIES, *OTEL_SERIES)).items():
        metric = metrics.add(name=series.name if series.help else series.field, description=series.help)
        if series.counter:
            metric.sum.is_monotonic, metric.sum.aggregation_temporality = True, AGGREGATION_TEMPORALITY_CUMULATIVE
        for (labels, at_ms), value in points.items():
            point = add((metric.sum if series.counter else metric.gauge).data_points, labels, at_ms, value)
            if series.counter:
                point.start_time_unix_nano = starts.start_ms(series.name, labels, at_ms, value) * _NS_PER_MS
    info = metrics.add(name=AGENT_INFO).gauge.data_points
    for labels in holders_now(records):
        add(info, labels, records[-1]["end_ms"], 1)
    return bytes(request.SerializeToString())


def encode_logs(resource: Mapping[str, str], records: list[Record]) -> bytes:
    """Encodes records as GCM's logs: the body is empty, and the fields are attributes, with `time` in seconds."""
    request = ExportLogsServiceRequest()
    scoped = request.resource_logs.add()
    _set_attributes(scoped.resource.attributes, resource)
    logs = scoped.scope_logs.add(scope={"name": _SCOPE}).log_records
    for record in records:
        has_trouble = record.keys() & {"faults", "host_faults", "xid_events"} or record.get("status", "ok") != "ok"
        if record["record"] in ("gpu", *HEALTH_RECORD_SCOPES) or has_trouble:
            severity = SEVERITY_NUMBER_WARN if has_trouble else SEVERITY_NUMBER_INFO
            log = logs.add(time_unix_nano=record["end_ms"] * _NS_PER_MS, severity_number=severity)
            _set_attributes(log.attributes, record | {"time": record["end_ms"] // 1000})
    return bytes(request.SerializeToString())


def _set_attributes(attributes: Any, fields: Mapping[str, object]) -> None:
    for key, value in fields.items():
        target = attributes.add(key=key).value
        if isinstance(value, bool):
            target.bool_value = value
        elif isinstance(value, int) and abs(value) < 2**63:
            target.int_value = value
        elif isinstance(value, int | float):
            target.double_value = value
        else:
            text = value if isinstance(value, str) else json.dumps(value)
            target.string_value = text.encode(errors="replace").decode()
