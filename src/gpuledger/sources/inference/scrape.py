"""Shows what the token counters of one scrape stand at, with a few figures that the ledger does not keep."""

import math
from typing import Any

from gpuledger.model.counters import UNKNOWN, Figure, Server
from gpuledger.model.results.usage import ServedModel
from gpuledger.model.settings.schema import Telemetry
from gpuledger.sources.inference.dialects import DIALECTS, plain_name
from gpuledger.sources.inference.labels import LabelReader
from gpuledger.sources.samples import Labels, Samples

_AS_VLLM = {
    "time_to_first_token_seconds_sum": "first_token_seconds",
    "e2e_request_latency_seconds_sum": "request_seconds",
    "request_queue_time_seconds_sum": "queue_seconds",
    "num_requests_running": "running",
    "num_requests_waiting": "waiting",
}
# For each dialect, the field that each further metric is shown as.
_FURTHER = {
    "vllm": {f"vllm_{name}": field for name, field in _AS_VLLM.items()},
    "trtllm": {f"trtllm_{name}": field for name, field in _AS_VLLM.items()},
    "nim": _AS_VLLM | {"request_failure": "failed_requests"},
    "sglang": {
        "sglang_time_to_first_token_seconds_sum": "first_token_seconds",
        "sglang_e2e_request_latency_seconds_sum": "request_seconds",
        "sglang_queue_time_seconds_sum": "queue_seconds",
        "sglang_num_running_reqs": "running",
        "sglang_num_queue_reqs": "waiting",
    },
    "tgi": {
        "tgi_request_duration_sum": "request_seconds",
        "tgi_request_queue_duration_sum": "queue_seconds",
        "tgi_request_failure": "failed_requests",
        "tgi_request_count": "received_requests",
        "tgi_batch_current_size": "running",
        "tgi_queue_size": "waiting",
    },
    "triton": {"nv_inference_request_failure": "failed_requests"},
}
# For each further metric, its field and a token counter of its dialect, whose labels are read in the same way.
_FIELD_AND_COUNTER = {
    name: (field, dialect.output[0]) for dialect in DIALECTS for name, field in _FURTHER.get(dialect.name, {}).items()
}
_FIELDS = {Figure.PREFILL: "prefill_seconds", Figure.DECODE: "decode_seconds"}


class TokenScrape:
    """Gathers the last sample of each series of an inference server."""

    def __init__(self, telemetry: Telemetry) -> None:
        self._labels = LabelReader(telemetry)
        self._last: dict[tuple[str, Server, str, str], tuple[int, float]] = {}
        self._engines: dict[tuple[str, Server], set[tuple[str, str]]] = {}
        self._starts: dict[tuple[str, str], float] = {}

    @staticmethod
    def shows(metric: str) -> bool:
        """Tells whether a metric is one that is shown here, and that an ingest does not read."""
        return plain_name(metric) in _FIELD_AND_COUNTER

    def add(self, cluster: str, samples: Samples) -> None:
        for labels, times_ms, values in samples:
            if math.isfinite(values[-1]) and values[-1] >= 0:
                self._add_sample(cluster, labels, (int(times_ms[-1]), float(values[-1])))

    def models(self) -> list[ServedModel]:
        """Returns a row for each pod, model and caller that has a token counter."""
        sums: dict[tuple[str, Server], dict[str, float]] = {whose: {} for whose in self._engines}
        for (cluster, server, field, _), (_, value) in self._last.items():
            if (own := sums.get((cluster, server))) is not None:
                own[field] = own.get(field, 0) + value
        return [self._model(cluster, server, own) for (cluster, server), own in sorted(sums.items())]

    def _add_sample(self, cluster: str, labels: Labels, sample: tuple[int, float]) -> None:
        field, counter = _FIELD_AND_COUNTER.get(plain_name(labels["__name__"]), ("", labels["__name__"]))
        if (series := self._labels.series(labels | {"__name__": counter})) is None or series.figure == Figure.CREATED:
            return
        if series.figure == Figure.STARTED:
            self._starts[cluster, series.target] = sample[1]
            return
        if not field and series.figure in (Figure.INPUT, Figure.OUTPUT):
            self._engines.setdefault((cluster, series.server), set()).add((series.target, labels.get("engine", "")))
        key = cluster, series.server, field or _FIELDS.get(series.figure, series.figure.value), series.key
        self._last[key] = max(sample, self._last.get(key, sample))

    def _model(self, cluster: str, server: Server, sums: dict[str, float]) -> ServedModel:
        engines = self._engines[cluster, server]
        figures: dict[str, Any] = {
            field: round(value, 6 if field.endswith("_seconds") else None)
            for field, value in sums.items()
            if field != Figure.PRESENT
        }
        starts = (self._starts.get((cluster, target)) for target, _ in engines)
        return ServedModel(
            cluster=cluster,
            namespace=server.namespace or UNKNOWN,
            pod=server.pod or UNKNOWN,
            model=server.model or UNKNOWN,
            dialect=server.dialect,
            layer=server.layer,
            role=server.role or None,
            caller=server.caller or None,
            engines=len(engines),
            process_start_time_seconds=max(filter(None, starts), default=None),
            **figures,
        )
