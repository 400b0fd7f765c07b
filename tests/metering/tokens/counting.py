"""Reads a scenario's tokens."""

from collections import Counter

from gpuledger.api.base import settings_in
from gpuledger.billing.pricing.token_hours import token_hours
from gpuledger.core.times import FOREVER_MS
from tests.scenario import unix


def hours_of(books):
    with books.ledger._store.read() as snapshot:
        return token_hours(snapshot, settings_in(books.config), (0, FOREVER_MS - 86_400_000))


def all_rows(books):
    return [sorted(tuple(row.values()) for row in table.to_pylist()) for table in hours_of(books)]


def tokens(books, figure="output_tokens", by="model", of="served"):
    """`by="hour"` gives hours from START."""
    sums = Counter()
    for row in getattr(hours_of(books), of).to_pylist():
        sums[(row["hour_ms"] / 1000 - unix(0)) / 3600 if by == "hour" else row[by]] += row[figure]
    return dict(sums)
