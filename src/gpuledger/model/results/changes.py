"""Why a bill differs from the month before. `Change` is stored with a closed month: fields may only be added."""

from collections.abc import Iterable
from decimal import Decimal

from msgspec import Struct

from gpuledger.core.findings import Finding
from gpuledger.core.formatting import listed, money
from gpuledger.core.times import first_day, month_after
from gpuledger.model.results.base import Result

# The parts of the difference in the cost of held GPUs, and then those of the rest of a statement.
GPU_PARTS = ("volume", "mix", "rate", "moved")
OTHER_PARTS = ("unused", "shared", "idle", "adjustments", "credits")
# What a sentence calls each part, when it raises the bill and when it lowers it.
_CAUSES = {
    "volume": ("more GPU-hours", "fewer GPU-hours"),
    "mix": ("a shift to dearer GPU models", "a shift to cheaper GPU models"),
    "mix_of_service_units": ("more service units per GPU-hour", "fewer service units per GPU-hour"),
    "rate": ("higher mean rates", "lower mean rates"),
    "moved": ("usage that changed hands", "usage that changed hands or was refunded"),
    "unused": ("more unused reserved GPUs", "fewer unused reserved GPUs"),
    "shared": ("more shared cost", "less shared cost"),
    "idle": ("more idle cost", "less idle cost"),
    "adjustments": ("the change in adjustments", "the change in adjustments"),
    "credits": ("the change in credits", "the change in credits"),
    "joined_or_left": ("teams that joined or left", "teams that joined or left"),
    "left": ("teams that have nothing this month", "teams that have nothing this month"),
}
_MOST_CAUSES = 3


class Change(Struct, frozen=True, kw_only=True):
    """The difference between two months' statements, in parts that add up to it exactly."""

    before: Decimal
    after: Decimal
    """This and `before` are the cost of the GPUs that were held. The next four add up to their difference."""
    volume: Decimal
    mix: Decimal
    rate: Decimal
    moved: Decimal
    mix_of_service_units: Decimal = Decimal()
    """The part of `mix` that comes from more or fewer service units for each GPU-hour, and not from GPU models."""
    unused: Decimal
    """This and the next four are the differences in the statements' other lines."""
    shared: Decimal
    idle: Decimal
    adjustments: Decimal
    credits: Decimal
    total_before: Decimal
    total_after: Decimal


class ChangedWorkload(Struct, frozen=True, kw_only=True):
    """The workloads of one name, with what they contribute to one part of a change."""

    name: str
    """A job's name or a pod's owner, and otherwise the job's id or the pod's name."""
    amount: Decimal


class ChangeRow(Change, frozen=True, kw_only=True):
    team: str
    largest: str | None
    """The largest of `volume`, `mix`, `rate` and `moved`, or None if all are 0."""
    workloads: list[ChangedWorkload]
    """The workloads that contribute most to that part."""
    summary: str


class Changes(Result, frozen=True, kw_only=True):
    """Why each team's statement differs from that of the month before."""

    month: str
    previous_month: str
    provisional: bool
    """Whether the month has not ended yet."""
    currency: str
    rows: list[ChangeRow]
    totals: Change
    findings: list[Finding]


def add_changes(changes: Iterable[Change]) -> Change:
    changes = list(changes)
    return Change(
        **{name: sum((getattr(one, name) for one in changes), Decimal()) for name in Change.__struct_fields__}
    )


def explain_change(change: Change, month: str, currency: str, provisional: bool, **other_teams: Decimal) -> str:
    """Returns a sentence with the difference and its largest parts.

    `other_teams` has what the teams that are not in `change` add to the difference, as `left` or `joined_or_left`.
    """
    parts = {name: getattr(change, name) for name in (*GPU_PARTS, *OTHER_PARTS)} | other_teams
    parts |= {"mix": change.mix - change.mix_of_service_units, "mix_of_service_units": change.mix_of_service_units}
    ordered = sorted((item for item in parts.items() if item[1]), key=lambda item: -abs(item[1]))
    shown = ordered if len(ordered) <= _MOST_CAUSES + 1 else ordered[:_MOST_CAUSES]
    causes = [f"{signed(amount, currency)} from {_CAUSES[name][amount < 0]}" for name, amount in shown]
    if rest := sum(amount for _, amount in ordered[len(shown) :]):
        causes.append(f"{signed(rest, currency)} from other changes")
    difference = sum(parts.values())
    size = f"{money(abs(difference), currency)} {'more' if difference > 0 else 'less'} than" if difference else ""
    opening = "So far this is" if provisional else "This is"
    lead = f"{opening} {size or 'the same as'} in {first_day(month_after(month, -1)):%B}"
    return f"{lead}: {listed(causes)}." if causes else f"{lead}."


def signed(amount: Decimal, currency: str) -> str:
    return f"{'+' if amount > 0 else ''}{money(amount, currency)}"
