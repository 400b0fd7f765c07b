"""Finds which team has reserved which nodes, and when (rule 16).

A reservation in the settings names nodes, an owner in the inventory, or one of Slurm's reservations.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import pairwise

from gpuledger.billing.pricing.capacity.declared_capacity import DeclaredCapacity
from gpuledger.billing.pricing.lookup.attributes import Attributes
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.billing.rules.rules import UNMAPPED
from gpuledger.core import times
from gpuledger.core.times import Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.model.evidence import Kind, Span
from gpuledger.model.settings.inventory import Inventory
from gpuledger.model.settings.schema import Reservation


@dataclass(frozen=True)
class Claim:
    """One team's claim on some nodes during an interval."""

    team: str
    cluster: str
    nodes: str
    during: Interval
    gpu_model: str | None = None
    gpus: int | None = None
    """How many GPUs are reserved, if the reservation says. Otherwise it is for whole nodes."""
    place: str = ""
    """The reservation's place in the settings, such as `reservation[2]`."""


def claims_during(snapshot: Snapshot, pricing: Pricing, during: Interval) -> Iterator[Claim]:
    """Yields the claims that lie in the interval and in the books, in the order of the settings."""
    settings = pricing.settings
    for number, rule in enumerate(settings.reservation, 1):
        dated = times.dates_interval(rule.start, rule.until, settings.zone)
        bounds = times.within(
            times.within([during], [dated]), [times.dates_interval(settings.books_start, None, settings.zone)]
        )
        find_claims = _claims_on_nodes if rule.nodes else _claims_of_owner if rule.owner else _claims_in_slurm
        for claim in find_claims(rule, snapshot, pricing, during):
            if fnmatchcase(claim.cluster, rule.cluster or "*"):
                for own in times.within([claim.during], bounds):
                    yield replace(claim, during=own, place=f"reservation[{number}]")


def _claims_on_nodes(rule: Reservation, snapshot: Snapshot, pricing: Pricing, during: Interval) -> Iterator[Claim]:
    for cluster in sorted(snapshot.catalog.clusters().values()):
        yield Claim(rule.team or UNMAPPED, cluster, rule.nodes or "", during)


def _claims_of_owner(rule: Reservation, snapshot: Snapshot, pricing: Pricing, during: Interval) -> Iterator[Claim]:
    settings = pricing.settings
    for cluster, entry in DeclaredCapacity(snapshot, settings).entries():
        if entry.owner and fnmatchcase(entry.owner, rule.owner or ""):
            model = Inventory(settings, cluster, times.local_date(during[0], settings.zone)).alias_of(entry.gpu_model)
            dates = times.dates_interval(entry.start, entry.until, settings.zone)
            yield Claim(rule.team or entry.owner, cluster, entry.nodes, dates, model)


def _claims_in_slurm(rule: Reservation, snapshot: Snapshot, pricing: Pricing, during: Interval) -> Iterator[Claim]:
    zone, attributes = pricing.settings.zone, Attributes(snapshot, during, pricing.settings.telemetry.max_gap_ms)
    changes = {times.midnight_ms(day, zone) for day in pricing.rules.dates} | attributes.account_changes_ms()

    def team_at(span: Span, cluster_id: int, cluster: str, at_ms: int) -> str:
        """Returns the team of a reservation's accounts, or else of its users, if they are all in one team."""
        key, teams = "account" if span.get("accounts") else "user", set()
        for name in filter(None, span.get(f"{key}s").split(",")):
            parent = attributes.parent_account(cluster_id, name, at_ms) if key == "account" else None
            known = {key: name, "cluster": cluster, "parent_account": parent}
            team, by_rule = pricing.rules.team(times.local_date(at_ms, zone), known.get)
            teams.add(team if by_rule or not pricing.settings.team else UNMAPPED)
        return teams.pop() if len(teams) == 1 else UNMAPPED

    for cluster_id, cluster in sorted(snapshot.catalog.clusters().items()):
        for subject, spans in sorted(snapshot.index(cluster_id).facts_of_kind(Kind.RESERVATION).items()):
            if not fnmatchcase(subject.name, rule.name or ""):
                continue
            for span in spans:
                first_ms, last_ms = max(span.first_ms, during[0]), min(span.last_ms, during[1])
                if first_ms < last_ms and span.get("nodes") and "MAINT" not in span.get("flags"):
                    counted = re.search(r"gres/gpu=(\d+)", span.get("tres"))
                    for piece in pairwise(
                        sorted({first_ms, last_ms, *(at for at in changes if first_ms < at < last_ms)})
                    ):
                        team = rule.team or team_at(span, cluster_id, cluster, piece[0])
                        yield Claim(team, cluster, span.get("nodes"), piece, gpus=int(counted[1]) if counted else None)
