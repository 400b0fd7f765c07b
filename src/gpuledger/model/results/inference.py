"""The tokens that models served, and what they cost."""

from datetime import datetime
from decimal import Decimal
from typing import Literal, NotRequired, TypedDict

from msgspec import field

from gpuledger.core.findings import Finding
from gpuledger.model.results.base import Result

# A gateway does not say which pod answered a call, so these two kinds of key cannot be combined.
POD_KEYS = ("cluster", "namespace", "owner", "gpu_model")
CALLER_KEYS = ("caller", "caller_team")
INFERENCE_KEYS = ("model", "team", *POD_KEYS, *CALLER_KEYS, "hour", "day", "month")
# A tenant sees all other callers of its models under this one name.
OTHER_TEAMS = "(other teams)"


class InferenceFigures(TypedDict):
    """The tokens and the cost of some serving.

    The counts are None if no counter was read. A figure for a million tokens is None if nothing was served.
    """

    input_tokens: int | None
    cached_tokens: int | None
    """The part of the input that came from a cache. An engine that does not count it adds nothing."""
    output_tokens: int | None
    requests: int | None
    held_gpu_hours: float
    cost: Decimal | None
    """The bill's cost of the pods, with their workers and their idle time."""
    cost_per_million_tokens: Decimal | None
    cost_per_million_input_tokens: Decimal | None
    cost_per_million_output_tokens: Decimal | None
    split: Literal["measured", "estimated"] | None
    """Whether the cost was split between input and output by prefill and decode time, or by the stated weight."""
    energy_kwh: float | None
    kwh_per_million_tokens: float | None
    """This is None unless power was measured for `billing.min_coverage` of the held time."""
    counter_coverage: float | None
    """The fraction of the held time in which the token counters were read."""
    api_cost: Decimal | None
    """What the same tokens would have cost at the API's price. It is None unless each model has such a price."""
    break_even_load: float | None
    """How many times these tokens the same GPUs would have to serve, to cost no more than the API."""
    break_even_tokens: int | None
    """That load as a number of tokens, with the same mix of input and output."""


class InferenceRow(InferenceFigures):
    """A row has the keys that were asked for."""

    model: NotRequired[str]
    team: NotRequired[str | None]
    """The team that runs the pods, as in a report."""
    cluster: NotRequired[str | None]
    namespace: NotRequired[str | None]
    owner: NotRequired[str | None]
    gpu_model: NotRequired[str | None]
    caller: NotRequired[str | None]
    caller_team: NotRequired[str | None]
    """This and `caller` are None for the tokens that have no known caller."""
    hour: NotRequired[str]
    day: NotRequired[str]
    month: NotRequired[str]


class InferenceReport(Result, frozen=True, kw_only=True):
    """The tokens that were served in a period, and what they cost."""

    start: datetime = field(name="from")
    end: datetime = field(name="to")
    currency: str
    output_weight: float
    """How many input tokens an output token counts for, in the rows whose split is estimated."""
    by: list[str]
    rows: list[InferenceRow]
    totals: InferenceFigures
    findings: list[Finding]
