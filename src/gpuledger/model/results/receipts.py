"""What a decision in the browser does, and its receipt. Receipts are stored: fields may only be added."""

import hashlib
from datetime import datetime
from decimal import Decimal

import msgspec
from msgspec import Struct

from gpuledger.core.findings import Finding
from gpuledger.model.results.statements import LogEntry


class Movement(Struct, frozen=True):
    """An amount of money before and after a decision. None stands for an amount that is not known."""

    name: str
    before: Decimal | None
    after: Decimal | None


class Effect(Struct, frozen=True, kw_only=True):
    """What a decision does, in words that hold both before and after it is confirmed."""

    headline: str
    terms: str
    """The fingerprint of all that the decision posts. It is posted only if this is still what was confirmed.

    It leaves out what is only shown for comparison, such as the total of a running month, which every ingest changes.
    """
    sentences: list[str] = []
    titles: tuple[str, str, str] = ("Statement", "Before", "After")
    movements: list[Movement] = []
    findings: list[Finding] = []
    secret: str | None = None
    """A new token's secret, which is never stored."""


class Receipt(Struct, frozen=True, kw_only=True):
    """The proof that one confirmation has been posted."""

    form: str
    at: datetime
    user: str
    currency: str
    effect: Effect
    logged: list[LogEntry]


def fingerprint(*terms: object) -> str:
    return hashlib.sha256(msgspec.json.encode(terms, order="deterministic")).hexdigest()
