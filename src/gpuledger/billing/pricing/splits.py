"""Cuts usage that is split over cost centres into a piece for each of them."""

from collections.abc import Iterator
from copy import copy
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np

from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.model.measures import HOLDER_SUMS


def split_by_cost_centre(usage: PricedUsage) -> Iterator[PricedUsage]:
    """Yields a copy for each cost centre, with its part of the holder's sums. The parts add up exactly."""
    centres = usage.booking.centres
    edges = accumulate((ratio for _, ratio in centres), initial=Fraction())
    for (centre, _), (low, high) in zip(centres, pairwise(edges), strict=True):
        piece = copy(usage)
        piece.values = usage.values | {"cost_centre": centre}
        for name in HOLDER_SUMS:
            setattr(piece, name, _part_between(usage.column(name), low, high))
        if parts := usage.parts:
            sums = {name: [_part_between(one, low, high) for one in own.tolist()] for name, own in parts.sums.items()}
            piece.parts = parts._replace(sums={name: np.array(own, object) for name, own in sums.items()})
            for name, own in sums.items():
                setattr(piece, name, sum(own))
        yield piece


def _part_between(amount: int | Fraction, low: Fraction, high: Fraction) -> int | Fraction:
    if isinstance(amount, int):
        return amount * high.numerator // high.denominator - amount * low.numerator // low.denominator
    return amount * (high - low)
