"""Checks the arguments of a query, and turns them into values that can be part of a cache key.

The command line, the Python API and the service all come through here. A message names an argument by its flag, which
the service rewrites as the name of its own parameter.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import TypeVar

from gpuledger.analysis.usage.usage import sort_order
from gpuledger.billing.pricing.keys import Filter, check_key, split_list
from gpuledger.core.errors import InputError, did_you_mean
from gpuledger.model.departments import Reach
from gpuledger.model.keys import CAPACITY_KEYS, REPORT_KEYS
from gpuledger.model.settings import file as settings_file
from gpuledger.model.settings.schema import BILLING_MODELS, BillingModel
from gpuledger.model.settings.sections.capacity import MOST_HEADROOM

Choice = TypeVar("Choice", bound=str)
Price = str | Decimal | int | float
# Several names, as a list or as one text with commas.
Names = str | Iterable[str]
Where = str | Iterable[str] | Mapping[str, str | Sequence[str]]


@dataclass(frozen=True)
class Conditions:
    """The hashable form of a `Filter`. Each side holds keys, each with its globs."""

    wanted: tuple[tuple[str, tuple[str, ...]], ...] = ()
    unwanted: tuple[tuple[str, tuple[str, ...]], ...] = ()
    reach: Reach | None = None

    def to_filter(self) -> Filter:
        return Filter(
            {key: list(globs) for key, globs in self.wanted},
            {key: list(globs) for key, globs in self.unwanted},
            reach=self.reach,
        )


def parse_where(where: Where, keys: Sequence[str] = REPORT_KEYS) -> Conditions:
    parsed = Filter.parse(where, keys)
    return Conditions(
        tuple((key, tuple(globs)) for key, globs in parsed.wanted.items()),
        tuple((key, tuple(globs)) for key, globs in parsed.unwanted.items()),
    )


def parse_by(by: Names, keys: Sequence[str] = REPORT_KEYS) -> tuple[str, ...]:
    """Returns the keys to group by, which by default are only `team`."""
    return tuple(check_key(key, "--by", keys) for key in split_list(by)) or ("team",)


def parse_sort(sort: Names, by: Sequence[str]) -> tuple[str, ...]:
    columns = tuple(split_list(sort))
    try:
        sort_order(by, columns)
    except InputError as error:
        raise InputError(f"--sort {error}") from None
    return columns


def parse_model(model: str | None) -> BillingModel | None:
    return one_of(BILLING_MODELS, model, "--model")


def parse_rate(rate: Price | None) -> Decimal | None:
    try:
        return None if rate is None else settings_file.parse_rate(rate)
    except InputError as error:
        raise InputError(f"--rate {error}") from None


def parse_checks(checks: Names) -> tuple[str, ...]:
    """Returns the codes of the waste checks that are named, or of all if none is."""
    from gpuledger.analysis.waste.checks import CHECKS

    codes = tuple(split_list(checks) or CHECKS)
    for code in codes:
        one_of(list(CHECKS), code, "--check")
    return codes


def parse_planning_keys(by: Names, where: Conditions) -> tuple[str, ...]:
    """Returns the keys to group capacity by, and checks that the filter has no key that capacity lacks."""
    keys = tuple(split_list(by) or CAPACITY_KEYS)
    for key in keys:
        one_of(CAPACITY_KEYS, key, "--by")
    for key in where.to_filter().keys:
        one_of(CAPACITY_KEYS, key, "--where")
    return keys


def check_headroom(headroom: float | None) -> float | None:
    if headroom is not None and not 0 <= headroom <= MOST_HEADROOM:
        raise InputError(f"--headroom {headroom:g} is out of range. Give 0 to {MOST_HEADROOM}, such as 0.2 for 20%.")
    return headroom


def check_limit(limit: int | None) -> int | None:
    if limit is not None and limit < 1:
        raise InputError(f"--limit {limit} would show nothing. Give 1 or more.")
    return limit


def one_of(choices: Sequence[Choice], given: str | None, flag: str) -> Choice | None:
    """Returns the choice that was given, or None if none was. Any other value is refused."""
    chosen = next((choice for choice in choices if choice == given), None)
    if given is not None and chosen is None:
        raise InputError(f"{flag} cannot be {given!r}.{did_you_mean(given, choices)} Use {', '.join(choices)}.")
    return chosen


def parse_team_filter(where: Where) -> Filter:
    """Returns the filter of a question that is answered for whole teams."""
    teams = parse_where(where).to_filter()
    if other := sorted({*teams.keys} - {"team"}):
        raise InputError(f"A statement is compared team by team, so the filter cannot have {other[0]}. Use team.")
    return teams
