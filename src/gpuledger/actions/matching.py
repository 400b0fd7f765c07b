"""Finds the policy that decides about a subject."""

from collections.abc import Iterable, Mapping, Sequence

from gpuledger.billing.pricing.keys import Filter
from gpuledger.core.globs import globs_in
from gpuledger.model.settings.sections.actions import Policy
from gpuledger.model.settings.types import Match

KeyValues = Mapping[str, str | None]


def keys_of(policies: Iterable[Policy]) -> list[str]:
    """Returns the keys whose values `policy_for` needs."""
    return sorted({key for policy in policies for one in (policy.match, *policy.exempt) for key in _filter(one).keys})


def policy_for(policies: Iterable[Policy], parts: Sequence[KeyValues]) -> Policy | None:
    """Returns the policy for a subject, given the keys' values for each of its parts, such as its pods.

    The first policy that matches any part decides. It leaves the subject alone unless it matches all parts and exempts
    none, since an action stops them all.
    """
    for policy in policies:
        if any(fits := list(map(_filter(policy.match).admits, parts))):
            is_exempt = any(_filter(one).admits(part) for one in policy.exempt for part in parts)
            return policy if all(fits) and not is_exempt else None
    return None


def _filter(match: Match) -> Filter:
    return Filter({key: list(globs_in(globs)) for key, globs in match.items()}, {})
