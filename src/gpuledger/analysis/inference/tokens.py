"""A count of tokens, and how such counts are added and divided."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from gpuledger.billing.rules.apportion import apportion


class Tokens(NamedTuple):
    """What some counters rose by. A count that the engine or the gateway does not keep is 0."""

    input: int = 0
    output: int = 0
    cached: int = 0
    requests: int = 0
    prefill_ms: int = 0
    decode_ms: int = 0

    @property
    def total(self) -> int:
        return self.input + self.output

    @property
    def engine_ms(self) -> int:
        return self.prefill_ms + self.decode_ms

    def weigh(self, output_weight: Fraction) -> Fraction:
        """Returns the tokens as a number of input tokens."""
        return self.input + self.output * output_weight


def add_tokens(counts: Iterable[Tokens]) -> Tokens:
    return Tokens(*map(sum, zip(*counts, strict=True)))


def divide_tokens(tokens: Tokens, weights: Sequence[int]) -> list[Tokens]:
    """Divides the tokens in proportion to the weights, or evenly if those are all 0. No token is lost."""
    if len(weights) == 1:
        return [tokens]
    weights = weights if any(weights) else [1] * len(weights)
    columns = (apportion([count * weight for weight in weights], count, sum(weights)) for count in tokens)
    return [Tokens(*row) for row in zip(*columns, strict=True)]


def subtract_tokens(whole: Tokens, part: Tokens) -> Tokens:
    """Returns what is left of each count, which is never less than 0."""
    return Tokens(*(max(count - taken, 0) for count, taken in zip(whole, part, strict=True)))
