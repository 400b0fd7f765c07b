"""The settings for served models and their callers."""

from decimal import Decimal
from typing import Annotated

from msgspec import Meta, Struct

from gpuledger.model.settings.types import Dated, Name, Ratio

PodGlob = Annotated[str, Meta(pattern=r"^[^/]+/[^/]+$", description="NAMESPACE/POD, such as serving/llama-*")]


class ServedModel(Struct, frozen=True, kw_only=True):
    """What the counters cannot say about one served model."""

    name: Name
    """The model's name in its engine's counters."""
    aliases: tuple[Name, ...] = ()
    """Globs of the names that a gateway has for the model, in any letter case."""
    pods: tuple[PodGlob, ...] = ()
    """Globs of further pods that work for the model, as `NAMESPACE/POD`. Counters that name no model get this name."""
    api_input_price: Decimal | None = None
    """What an outside API would charge for a million input tokens, in the settings' currency."""
    api_output_price: Decimal | None = None
    """What it would charge for a million output tokens."""
    api_cached_price: Decimal | None = None
    """What it would charge for a million cached input tokens. Without it, they cost what other input does."""

    def __post_init__(self) -> None:
        prices = self.api_input_price, self.api_output_price
        if None in prices and any(price is not None for price in (*prices, self.api_cached_price)):
            raise ValueError("an API's price needs both api_input_price and api_output_price")


class CallerRule(Dated, frozen=True, kw_only=True):
    """The team of some callers. The first entry that fits wins, and without one a caller is the team of its name."""

    name: Name
    """A glob of callers, as the gateway names them."""
    team: Name
    """The team that pays for their tokens."""


class Inference(Struct, frozen=True, kw_only=True):
    """How tokens divide the cost of served models."""

    output_weight: Annotated[float, Meta(ge=0.01, le=1000)] = 2.5
    """How many input tokens one output token is taken to cost, where prefill and decode time were not measured."""
    tolerance: Ratio = 0.1
    """The fraction by which a gateway's tokens and the engines' may differ in a month, before that is a break."""
    cached_replies: Ratio = 0.15
    """The further fraction of a gateway's tokens that its own cache may have answered, with no engine's help."""
    model: tuple[ServedModel, ...] = ()
    """Other names, further pods and API prices of models."""
    caller: tuple[CallerRule, ...] = ()
    """The teams of the callers."""

    def __post_init__(self) -> None:
        names = [model.name for model in self.model]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the model {repeated[0]!r} has several entries. Join them into one")
