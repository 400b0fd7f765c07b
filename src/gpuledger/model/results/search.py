"""What a search for names returns."""

from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from gpuledger.model.results.base import Result

MatchKind = Literal["team", "user", "node", "workload"]


class Match(Struct, frozen=True, kw_only=True):
    kind: MatchKind
    name: str
    cluster: str | None = None
    namespace: str | None = None
    team: str | None = None
    user: str | None = None
    job_name: str | None = None
    held_gpu_hours: float | None = None
    """The hours in the period. It is None for a workload that was found by its whole name, at any time."""


class SearchResult(Result, frozen=True, kw_only=True):
    text: str
    start: datetime = field(name="from")
    end: datetime = field(name="to")
    matches: list[Match]
    is_cut: bool
    """Whether more names of one kind matched than a search lists."""
