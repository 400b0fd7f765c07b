"""Finds the places in which new work can be held, and whose they are.

A *place* is a namespace, a LocalQueue of Kueue or a Slurm account. It is a budget's own only if the rules give its new
work to that budget, no rule sets a part of it aside for anyone else, and nobody else has lately worked in it.
"""

from collections.abc import Collection, Iterator, Mapping
from functools import cache, cached_property
from typing import NamedTuple

from gpuledger.billing.pricing.lookup.key_lookup import KeyLookup
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.rules.rules import ValueOf, matches
from gpuledger.core import times
from gpuledger.core.times import DAY_MS, HOUR_MS, Interval
from gpuledger.ledger.query.usage import BUCKET
from gpuledger.metering.spans import latest
from gpuledger.model.cases import Member, Subject
from gpuledger.model.evidence import Kind, Span
from gpuledger.model.keys import BOOKING_KEYS, NAMESPACE_LABEL_PREFIX
from gpuledger.model.settings.schema import Settings, TeamRule
from gpuledger.model.usage import Status

NAMESPACE, LOCAL_QUEUE, ACCOUNT = "Namespace", "LocalQueue", "SlurmAccount"
LOOK_BACK_DAYS = 30
_NAMING_KEYS = ("namespace", "account", "parent_account")


class Place(NamedTuple):
    kind: str
    cluster: str
    name: str
    namespace: str = ""
    cluster_queue: str = ""

    @property
    def noun(self) -> str:
        return {NAMESPACE: "namespace", LOCAL_QUEUE: "queue", ACCOUNT: "account"}[self.kind]


def recent_hours(settings: Settings, now_ms: int) -> Interval:
    """Returns the time in which other teams' usage makes a place a shared one."""
    start_ms = times.midnight_ms(times.local_date(now_ms - LOOK_BACK_DAYS * DAY_MS, settings.zone), settings.zone)
    return start_ms, times.hour_end_ms(now_ms, settings.zone)


def accounts_under(account: str, parents: Mapping[str, str]) -> list[str]:
    """Returns the accounts below one, at any depth."""
    found: list[str] = []
    level = {account}
    while level := {child for child, parent in parents.items() if parent in level} - {account, *found}:
        found += sorted(level)
    return found


class Places:
    """The places of all clusters, as the ledger last saw them."""

    def __init__(self, biller: Biller, usage_keys: Collection[str]) -> None:
        """`usage_keys` are further keys whose values `usage` must have."""
        self._snapshot, pricing = biller.snapshot, biller.pricing
        self._settings, self._rules, self._now_ms = pricing.settings, pricing.rules, pricing.now_ms
        self._today = times.local_date(self._now_ms, self._settings.zone)
        self._cluster_ids = self._snapshot.catalog.cluster_ids()
        self._payers = pricing.payers(self._snapshot)
        self._lookup = KeyLookup(self._snapshot, self._settings, (self._now_ms - HOUR_MS, self._now_ms))
        self._current = cache(self._read_current)
        self._parents = cache(self._read_parents)
        self.value_of = cache(self._make_value_of)
        """Gives the values of the keys for new work in a place that has nothing else to say whose it is."""
        keys = dict.fromkeys(("cluster", "namespace", "account", "queue", "team", "department", *usage_keys))
        lines = biller.lines(recent_hours(self._settings, self._now_ms), list(keys))
        # A reassignment moves one job's cost, and says nothing about who else works in its place.
        self.usage = [usage for usage in lines if usage.team and not usage.reassigned]
        self.all = sorted({place for cluster in self._cluster_ids for place in self._find_places(cluster)})

    def subject_of(self, place: Place) -> Subject:
        """Returns what a lever acts on. Its members are what else the judgement of the place rests on."""
        below = [part.name for part in self.parts_of(place)[1:]] if place.kind == ACCOUNT else []
        return Subject(
            kind=place.kind,
            cluster=place.cluster,
            namespace=place.namespace if place.kind == LOCAL_QUEUE else "",
            name=place.name,
            members=tuple(Member(name, "") for name in (*below, place.cluster_queue) if name),
            team=self.value_of(place)("team"),
        )

    def parts_of(self, place: Place) -> list[Place]:
        """Returns a place, and then the others that a hold on it would also stop."""
        if place.kind == ACCOUNT:
            below = accounts_under(place.name, self._parents(place.cluster))
            return [place, *(place._replace(name=name) for name in below)]
        return [place, *self._queues.get((place.cluster, place.name), ())] if place.kind == NAMESPACE else [place]

    def places_of(self, usage: PricedUsage) -> list[Place]:
        """Returns the places that some usage ran in. A pod's label may name either of its two queues."""
        cluster, namespace, account = (usage.values[key] or "" for key in ("cluster", "namespace", "account"))
        if not namespace:
            return [Place(ACCOUNT, cluster, account)] if account and usage.scheduler == "slurm" else []
        queues = self._queues.get((cluster, namespace), ())
        own = (queue for queue in queues if usage.values["queue"] in (queue.name, queue.cluster_queue))
        return [Place(NAMESPACE, cluster, namespace, namespace), *own]

    def other_payers(self, place: Place) -> Iterator[ValueOf]:
        """Yields the keys' values for any work in a place that may not go the way that `value_of` says."""
        own = self.value_of(place)
        for rule in self._rules_for_parts(place):
            yield self._with_team(own, rule.name or "")
        for usage in self._usage_by_place.get(place, ()):
            # What ran before the rules gave the place to another team does not make it a shared one.
            if usage.team != self._rules.team(usage.day, self._plain_value_of(place))[0]:
                yield self._with_team(own, usage.team or "")
            elif (centre := usage.booking.key_values()["cost_centre"]) != own("cost_centre"):
                yield self._with_team(own, own("team") or "", {"cost_centre": centre})

    def _find_places(self, cluster: str) -> Iterator[Place]:
        namespaces = self._current(cluster, Kind.NAMESPACE)
        yield from (Place(NAMESPACE, cluster, name, name) for name in namespaces)
        yield from (queue for (own, _), queues in self._queues.items() if own == cluster for queue in queues)
        yield from (Place(ACCOUNT, cluster, name) for name in self._parents(cluster))
        # Some sources list no namespaces or accounts, and only their usage names them.
        listed = {NAMESPACE: namespaces, ACCOUNT: self._parents(cluster)}
        for place in self._usage_by_place:
            if place.cluster == cluster and place.kind in listed and not listed[place.kind]:
                yield place

    def _read_current(self, cluster: str, kind: Kind) -> dict[str, Span]:
        """Returns the newest fact about each subject of a kind, but for those that have stopped being listed."""
        facts = self._snapshot.index(self._cluster_ids[cluster]).facts_of_kind(kind)
        newest = {subject.name: span for subject, spans in facts.items() if (span := latest(spans))}
        listed_ms = max((span.last_ms for span in newest.values()), default=0)
        return {name: span for name, span in newest.items() if span.last_ms > listed_ms - HOUR_MS}

    def _read_parents(self, cluster: str) -> dict[str, str]:
        return {name: span.get("name") for name, span in self._current(cluster, Kind.ACCOUNT).items()}

    @cached_property
    def _queues(self) -> dict[tuple[str, str], list[Place]]:
        found: dict[tuple[str, str], list[Place]] = {}
        for cluster in self._cluster_ids:
            for subject, span in self._current(cluster, Kind.LOCAL_QUEUE).items():
                namespace, _, name = subject.partition("/")
                queue = Place(LOCAL_QUEUE, cluster, name, namespace, span.get("name"))
                found.setdefault((cluster, namespace), []).append(queue)
        return found

    @cached_property
    def _usage_by_place(self) -> dict[Place, list[PricedUsage]]:
        found: dict[Place, list[PricedUsage]] = {}
        for usage in self.usage:
            for place in self.places_of(usage):
                found.setdefault(place, []).append(usage)
        return found

    def _rules_for_parts(self, place: Place) -> Iterator[TeamRule]:
        """Yields the team rules that name a place, and take only some of its work: by the user, a label or the like."""
        value_of = self._plain_value_of(place)
        winner = self._rules.team(self._today, value_of)[1]
        for rule in self._settings.team:
            if rule is winner:
                return
            named = {key: globs for key, globs in rule.match.items() if _names_place(key, place)}
            is_settled = rule.name and all(key in named or key == "cluster" for key in rule.match)
            if named and not is_settled and rule.in_force(self._today):
                in_cluster = {"cluster": rule.match["cluster"]} if "cluster" in rule.match else {}
                if matches(named | in_cluster, value_of):
                    yield rule

    def _make_value_of(self, place: Place) -> ValueOf:
        plain = self._plain_value_of(place)
        return self._with_team(plain, self._rules.team(self._today, plain)[0])

    def _with_team(self, value_of: ValueOf, team: str, more: Mapping[str, str | None] | None = None) -> ValueOf:
        known = self._payers.booking(team, self._today, value_of).key_values() | {"team": team, **(more or {})}
        return lambda key: known[key] if key in known else value_of(key)

    def _plain_value_of(self, place: Place) -> ValueOf:
        """Returns the values that the team rules see, in which `team` is a job table's and so is absent."""
        group = {
            "status": Status.HELD.value,
            "cluster_id": self._cluster_ids[place.cluster],
            "cluster": place.cluster,
            "namespace": place.namespace,
            "account": place.name if place.kind == ACCOUNT else "",
            BUCKET: self._now_ms,
        } | dict.fromkeys(("workload", "uid", "scheduler", "node"), "")

        def value_of(key: str) -> str | None:
            if key == "queue":
                return place.cluster_queue or None
            return None if key in BOOKING_KEYS else self._lookup.getter(key)(group)

        return value_of


def _names_place(key: str, place: Place) -> bool:
    return key in _NAMING_KEYS or key.startswith(NAMESPACE_LABEL_PREFIX) or (key, place.kind) == ("queue", LOCAL_QUEUE)
