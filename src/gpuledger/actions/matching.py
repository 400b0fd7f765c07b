"""Finds the policy that decides about a subject."""

from collections.abc import Iterable, Mapping, Sequence

from gpuledger.billing.pricing.keys import Filter
from gpuledger.model.keys import ANNOTATION_PREFIX
from gpuledger.model.settings.sections.actions import EXEMPT_ANNOTATION, Policy

KeyValues = Mapping[str, str | None]
EXEMPT_KEY = ANNOTATION_PREFIX + EXEMPT_ANNOTATION


def says_true(value: str | None) -> bool:
    return (value or "").strip().lower() == "true"


def keys_of(policies: Iterable[Policy]) -> list[str]:
    """Returns the keys whose values `policy_for` needs."""
    return sorted(
        {key for policy in policies for one in (policy.match, *policy.exempt) for key in Filter.of_match(one).keys}
    )


def policy_for(policies: Iterable[Policy], parts: Sequence[KeyValues]) -> Policy | None:
    """Returns the policy for a subject, given the keys' values for each of its parts, such as its pods.

    The first policy that matches any part decides. It leaves the subject alone unless it matches all parts and exempts
    none, since an action stops them all.
    """
    for policy in policies:
        if any(fits := list(map(Filter.of_match(policy.match).admits, parts))):
            is_exempt = any(Filter.of_match(one).admits(part) for one in policy.exempt for part in parts)
            return policy if all(fits) and not is_exempt else None
    return None
