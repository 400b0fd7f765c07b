"""Says which of some usage was reassigned or refunded, and why. A note names no team but the one that pays."""

from collections.abc import Iterable, Iterator

from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.core.findings import Finding
from gpuledger.model.results.reassignments import Reassignment


def describe_reassignments(usages: Iterable[PricedUsage]) -> list[str]:
    """Returns a sentence for each reassignment that decides who pays for some of the usage."""
    deciding = {usage.reassigned.by[-1].id: usage.reassigned.by[-1] for usage in usages if usage.reassigned}
    return [_describe(one, one.change) for _, one in sorted(deciding.items())]


def describe_by_team(usages: Iterable[PricedUsage]) -> dict[str | None, list[str]]:
    """Returns each team's sentences. A team that lost a workload is not told who pays for it now."""
    notes: dict[str | None, dict[str, None]] = {}
    for usage in usages:
        if reassigned := usage.reassigned:
            notes.setdefault(usage.team, {}).update(dict.fromkeys(describe_reassignments([usage])))
            if usage.team != reassigned.former.team:
                move = next(one for one in reassigned.by if one.team)
                notes.setdefault(reassigned.former.team, {})[_describe(move, "moved to another team")] = None
    return {team: sorted(own) for team, own in notes.items()}


def reassignment_findings(usages: Iterable[PricedUsage]) -> Iterator[Finding]:
    for sentence in describe_reassignments(usages):
        yield Finding("reassigned", "info", "reassignment", sentence, "")


def _describe(reassignment: Reassignment, change: str) -> str:
    reason = reassignment.made.reason.rstrip(".")
    return f"{reassignment.full_name} was {change} (reassignment {reassignment.id}): {reason}."
