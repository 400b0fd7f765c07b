"""Token counters: their samples as evidence, and the sums that follow from them (rule 20)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import NDArray

UNKNOWN = "(unknown)"
PREFILL, DECODE = "prefill", "decode"
# This is the role of a gateway's counter whose calls went to an outside provider.
OUTSIDE = "outside"
# The layers that a request passes, from the GPUs outwards.
ENGINE, FRONTEND, ROUTER, GATEWAY = LAYERS = "engine", "frontend", "router", "gateway"
# These servers put no label of a client's on a counter, other than the caller.
DIALECTS_WITH_FIXED_LABELS = (
    *("vllm", "tgi", "nim", "trtllm", "triton", "dynamo"),
    *("llm-d", "llm-d-objective", "llm-d-model"),
)


class Figure(StrEnum):
    """What a series gives. The first six are summed, and are stored under these names."""

    INPUT = "input_tokens"
    CACHED = "cached_tokens"
    OUTPUT = "output_tokens"
    REQUESTS = "requests"
    PREFILL = "prefill_us"
    DECODE = "decode_us"
    PRESENT = "present"
    """The server was scraped. The value is always 0."""
    CREATED = "created"
    """The instant, in milliseconds, at which the counter with the same key began."""
    STARTED = "started"
    """The instant, in milliseconds, at which the target's process began."""


SUMMED = tuple(Figure)[:6]


class Server(Struct, frozen=True, order=True, array_like=True, cache_hash=True):
    """Whose tokens a counter counts. What its labels do not say is empty. This shape is stored."""

    namespace: str = ""
    pod: str = ""
    model: str = ""
    role: str = ""
    layer: str = ""
    caller: str = ""
    dialect: str = ""


class CounterSeries(Struct, frozen=True, order=True, array_like=True, cache_hash=True):
    """One series, without its labels. This shape is stored."""

    key: str
    """A digest that is the same for one counter, whoever scraped it."""
    figure: Figure
    target: str
    """An id of the process that has the counter."""
    stream: str
    """A digest of the scrape job and the Prometheus replica."""
    server: Server
    variant: str = ""
    """A digest of the labels that the server is known not to write itself, if it has any."""


@dataclass(frozen=True)
class Counters:
    """Samples of counters, in any order. Each array has one element for each sample."""

    series: list[CounterSeries]
    row: NDArray[np.int32]
    """The position of the sample's series in `series`."""
    times_ms: NDArray[np.int64]
    values: NDArray[np.int64]

    @classmethod
    def concatenate(cls, parts: Sequence["Counters"]) -> "Counters":
        """Joins samples. The result lists each series once, in sorted order."""
        series = sorted({one for part in parts for one in part.series})
        position = {one: number for number, one in enumerate(series)}
        rows = [np.array([position[one] for one in part.series], np.int32)[part.row] for part in parts]
        return cls(
            series,
            np.concatenate([np.empty(0, np.int32), *rows]),
            np.concatenate([np.empty(0, np.int64), *(part.times_ms for part in parts)]),
            np.concatenate([np.empty(0, np.int64), *(part.values for part in parts)]),
        )

    def __len__(self) -> int:
        return len(self.row)

    @property
    def interval(self) -> tuple[int, int]:
        return int(self.times_ms.min()), int(self.times_ms.max()) + 1

    def only(self, keep: NDArray[np.bool_]) -> "Counters":
        if keep.all():
            return self
        return replace(self, row=self.row[keep], times_ms=self.times_ms[keep], values=self.values[keep])

    def between(self, start_ms: int, end_ms: int) -> "Counters":
        return self.only((self.times_ms >= start_ms) & (self.times_ms < end_ms))


# The stored sums have a row for each server and slot. A slot is an hour, or less in a zone that is off UTC's hours.
SLOT_SCHEMA = pa.schema(
    [
        ("slot_ms", pa.int64()),
        ("server", pa.string()),
        *((figure.value, pa.int64()) for figure in SUMMED),
        ("seen_ms", pa.int64()),
    ]
)

TOKEN_KEYS = ("cluster", "hour_ms", "namespace", "pod", "model", "role", "layer", "caller")
TOKEN_COUNTS = ("input_tokens", "cached_tokens", "output_tokens", "requests")
TOKEN_SCHEMA = pa.schema(
    [
        *((name, pa.int64() if name == "hour_ms" else pa.string()) for name in TOKEN_KEYS),
        *((name, pa.int64()) for name in TOKEN_COUNTS),
        *((name, pa.float64()) for name in ("prefill_seconds", "decode_seconds", "seen_seconds")),
    ]
)


class TokenHours(NamedTuple):
    """Hourly sums with the columns of `TOKEN_SCHEMA`, none of which is ever null.

    A namespace, pod or model that is not known is `UNKNOWN`, and a role or caller that is not known is empty. An hour
    in which a server was not scraped has no row. `seen_seconds` is the time that the hour's scrapes of the row's
    counters account for, so a pod's is the greatest among its rows. With slow scrapes it can be over an hour.
    """

    served: pa.Table
    """What the models served. Each token counts once."""
    called: pa.Table
    """What callers used, by the one layer that names them best. The pod is that of the gateway, router or engine."""
