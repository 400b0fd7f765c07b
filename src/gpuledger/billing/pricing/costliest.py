"""Narrows the search for each team's costliest workloads, so that few of them need to be read in full."""

from collections.abc import Iterable

from gpuledger.billing.pricing.priced_usage import PricedUsage

# Costs are compared as floats here, so those that are this near to the last of the leaders are kept too.
_NEARLY = 1 - 1e-9


def pick_costliest(groups: Iterable[PricedUsage], count: int, reassigned: frozenset[str]) -> set[str]:
    """Returns the names of each team's `count` costliest workloads, and of those whose cost one group cannot show.

    Each group has the `leaders` that `UsageFiles.leading_workloads` gives. Where nothing has a cost, held time decides.
    """
    names = set(reassigned)
    by_team: dict[str | None, list[tuple[float, int, str]]] = {}
    for group in groups:
        price = float(group.price or 0) if group.has_signal else 0
        for name, billed_us, held_us, is_split in group.column("leaders") if group.in_books else ():
            if is_split or name in reassigned:
                names.add(name)
            else:
                by_team.setdefault(group.team, []).append((price * billed_us, held_us, name))
    for workloads in by_team.values():
        last_cost, last_held_us, _ = sorted(workloads, reverse=True)[:count][-1]
        if last_cost:
            names.update(name for cost, _, name in workloads if cost >= last_cost * _NEARLY)
        else:
            names.update(name for cost, held_us, name in workloads if cost or held_us >= last_held_us)
    return names
