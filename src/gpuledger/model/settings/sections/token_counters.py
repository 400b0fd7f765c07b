"""The settings that say which metrics count tokens, and what their labels mean."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpuledger.model.settings.types import Name

Layer = Literal["engine", "frontend", "router", "gateway"]
CounterName = Annotated[
    str,
    Meta(
        pattern=r'^[a-zA-Z_:][a-zA-Z0-9_:]*(\{[a-zA-Z_][a-zA-Z0-9_]*="[^"]*"\})?$',
        description='a metric such as tokens_total, or tokens_total{kind="input|prompt"}',
    ),
]


class TokenDialect(Struct, frozen=True, kw_only=True):
    """The metrics by which one kind of server counts tokens. Each is a counter, or the `_sum` of a histogram."""

    name: Name
    """What the server is called. With a built-in name, such as `sglang`, the entry adds to that dialect."""
    layer: Layer | None = None
    """Where the server stands on a request's way. A new dialect is an `engine` unless it says otherwise."""
    input: tuple[CounterName, ...] = ()
    """The metrics of input tokens, cached ones included."""
    cached: tuple[CounterName, ...] = ()
    """The metrics of the input tokens that came from a cache."""
    output: tuple[CounterName, ...] = ()
    """The metrics of output tokens."""
    requests: tuple[CounterName, ...] = ()
    """The metrics of finished requests."""
    prefill_seconds: tuple[CounterName, ...] = ()
    """The metrics of the time spent on input."""
    decode_seconds: tuple[CounterName, ...] = ()
    """The metrics of the time spent on output."""
    running: tuple[CounterName, ...] = ()
    """The gauges of running requests. They show that a server is up before its first request."""
    model_labels: tuple[Name, ...] = ()
    """The labels that name the model, in the order in which they are tried."""
    caller_labels: tuple[Name, ...] = ()
    """The labels that name the caller, in the order in which they are tried."""
