"""A rule would have applied, but for the letter case of a label's or an annotation's value.

Some servers give all values in lower case, and nothing in their answers says so. Kubernetes heeds case, so the rule
cannot simply be applied either.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from fnmatch import fnmatchcase
from functools import cache, partial
from itertools import takewhile

from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.reader import Pricing, UsageReader
from gpuledger.billing.rules.rules import as_list, matches, model_matches
from gpuledger.billing.rules.supplies import monthly_entries
from gpuledger.books.reconciliation.checks.unexported_metadata import list_rivals
from gpuledger.books.reconciliation.doubts import Cause, Doubt
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.books.reconciliation.spellings import Spellings
from gpuledger.core.times import DAY_MS, midnight_ms, month_name
from gpuledger.model.keys import ANNOTATION_PREFIX, is_prefixed
from gpuledger.model.pod_attributes import PROFILE_OWNER, USER_SOURCES
from gpuledger.model.settings.rate_order import rate_order
from gpuledger.model.settings.schema import CostCentre, Rate, Settings
from gpuledger.model.settings.sections.costs import NodeCost
from gpuledger.model.settings.types import Match
from gpuledger.model.usage import Status, Workload

LETTER_CASE = Cause(
    "doubtful_source",
    "letter_case_differs",
    "pods were billed by a later rule, because an earlier one has the value of a label or an annotation in another "
    "letter case",
    'If both spellings mean the same, list both in the rule, as in ["CC-1", "cc-1"]. Some servers, such as Azure\'s, '
    "give every value in lower case. If they differ on purpose, give the other spelling a rule of its own.",
)
# Each is a cluster's name, a key of a rule, and a value that some rule misses only by its letter case.
NearMisses = set[tuple[str, str, str]]


def check(scope: Scope) -> Iterator[Doubt]:
    if not (near_misses := set(_find_near_misses(scope))):
        return
    settings = scope.settings
    pricing = Pricing(settings, "held", None, scope.now_ms)
    keys = {"cluster", "namespace", "workload", "day", "team", *pricing.rules.keys, *pricing.cost_centres.keys}
    skipped = _SkippedRules(pricing, near_misses)
    for usage in UsageReader(scope.snapshot, pricing, scope.during, sorted(keys | {*_node_keys(settings)})).read():
        values = usage.values
        if usage.status != Status.HELD or not values["namespace"] or usage.reassigned:
            continue
        start_ms = midnight_ms(date.fromisoformat(values["day"] or ""), settings.zone)
        if (key := skipped.find_key(usage)) and (during := scope.clip(start_ms, start_ms + DAY_MS)):
            holder = Workload(values["namespace"], values["workload"] or "", usage.column("uid"))
            place = values["cluster"] or "", None, during
            yield Doubt(LETTER_CASE, *place, usage.time_us, holder, usage.gpu_model or "", True, key)


def _node_keys(settings: Settings) -> list[str]:
    return [key for entry in _node_costs(settings) for key in _match_of_nodes(entry)]


def _node_costs(settings: Settings) -> list[NodeCost]:
    return [*settings.cloud_node, *settings.pool, *settings.asset]


def _match_of_nodes(entry: NodeCost) -> Match:
    return {"cluster": entry.cluster or "*", **({"node": entry.nodes} if entry.nodes else {}), **entry.match}


def _find_near_misses(scope: Scope) -> Iterator[tuple[str, str, str]]:
    """Yields the near misses, from the catalog alone. Nothing is read unless a rule goes by a label's value."""
    settings = scope.settings
    sections = (
        [rule.match for rule in settings.team],
        [rate.match for rate in settings.rate],
        [_match_of(entry) for entry in settings.cost_centre],
        [entry.match for entry in _node_costs(settings)],
    )
    spellings = {name: Spellings(scope, cluster_id) for cluster_id, name in scope.clusters.items()}
    for section in sections:
        for key, globs in _globs_by_key(section).items():
            for cluster, own in spellings.items():
                for source in _sources_of(key, settings):
                    # A spelling that has a rule of its own is meant to differ.
                    for value in own.values_of(source) - globs:
                        missed = [one for one in globs if _fits_in_any_case(value, one) and not fnmatchcase(value, one)]
                        if missed and not own.differs_on_purpose(source, value):
                            yield cluster, key, value


def _globs_by_key(section: Iterable[Match]) -> dict[str, set[str]]:
    found: dict[str, set[str]] = defaultdict(set)
    for match in section:
        for key, globs in match.items():
            found[key].update(glob for glob in as_list(globs) if glob.lower() != glob.upper())
    return {key: globs for key, globs in found.items() if globs}


def _sources_of(key: str, settings: Settings) -> list[str]:
    """Returns the labels and annotations that a key's value may be taken from."""
    if key == "user":
        return [*settings.telemetry.user_from, *USER_SOURCES, ANNOTATION_PREFIX + PROFILE_OWNER]
    keys = {rule.name_from or "" for rule in settings.team} if key == "team" else {key}
    return sorted(filter(is_prefixed, keys))


def _match_of(entry: CostCentre) -> Match:
    return {"team": entry.team, **entry.match}


def _fits_in_any_case(value: str, glob: str) -> bool:
    return fnmatchcase(value.lower(), glob.lower())


class _SkippedRules:
    """Finds the rules that would have beaten those that applied, and would have made another bill."""

    def __init__(self, pricing: Pricing, near_misses: NearMisses) -> None:
        self._settings, self._cost_centres, self._near_misses = pricing.settings, pricing.cost_centres, near_misses
        self._keys = sorted({key for _, key, _ in near_misses})
        rates = self._settings.rate
        self._rate_positions = {id(rate): position for position, rate in enumerate(rates)}
        self._rivals_of = cache(partial(list_rivals, rates, rate_order(rates)))

    def find_key(self, usage: PricedUsage) -> str | None:
        """Returns a key whose letter case kept such a rule from applying."""
        values = usage.values
        keys = [key for key in self._keys if (values["cluster"], key, values[key]) in self._near_misses]
        if not (usage.team_rule and is_prefixed(usage.team_rule.name_from or "")):
            keys = [key for key in keys if key != "team"]
        sections = self._team_rules, self._rates, self._centres, self._cloud_nodes, self._pools
        for section in sections if keys else ():
            for match, changes_bill in section(usage):
                if key := _find_missed_key(match, usage, keys):
                    if changes_bill:
                        return key
                    break
        return None

    def _team_rules(self, usage: PricedUsage) -> Iterator[tuple[Match, bool]]:
        for rule in takewhile(lambda rule: rule is not usage.team_rule, self._settings.team):
            name = usage.values[rule.name_from] if rule.name_from else rule.name
            # In a team rule, `team` is a job table's, which no pod has.
            if name and rule.in_force(usage.day) and "team" not in rule.match:
                yield rule.match, name != usage.team

    def _rates(self, usage: PricedUsage) -> Iterator[tuple[Match, bool]]:
        rivals: Sequence[Rate] = self._rivals_of(self._rate_positions.get(id(usage.rate_rule)))
        for rate in rivals:
            is_for_pods = rate.per_service_unit is None
            if is_for_pods and rate.in_force(usage.day) and model_matches(rate.gpu_model, usage.gpu_model):
                yield rate.match, rate.price != usage.rate

    def _centres(self, usage: PricedUsage) -> Iterator[tuple[Match, bool]]:
        entries = self._settings.cost_centre
        position = self._cost_centres.position_of(usage.team or "", usage.day, usage.values.get)
        booked = None if position is None else (entries[position].name, entries[position].split)
        for entry in entries[:position]:
            if entry.in_force(usage.day):
                yield _match_of(entry), (entry.name, entry.split) != booked

    def _cloud_nodes(self, usage: PricedUsage) -> Iterator[tuple[Match, bool]]:
        for entry in self._settings.cloud_node:
            if entry.in_force(usage.day):
                if matches(_match_of_nodes(entry), usage.values.get):
                    return
                yield _match_of_nodes(entry), True

    def _pools(self, usage: PricedUsage) -> Iterator[tuple[Match, bool]]:
        for _, entry in monthly_entries(self._settings, month_name(usage.day)):
            if model_matches(entry.gpu_model, usage.gpu_model):
                yield _match_of_nodes(entry), True


def _find_missed_key(match: Match, usage: PricedUsage, keys: list[str]) -> str | None:
    """Returns one of the keys, if their letter case is all that keeps the usage from matching."""
    missed = [key for key in keys if key in match and not matches({key: match[key]}, usage.values.get)]
    others = {key: globs for key, globs in match.items() if key not in missed}
    fitting = (any(_fits_in_any_case(usage.values[key] or "", glob) for glob in as_list(match[key])) for key in missed)
    return missed[0] if missed and all(fitting) and matches(others, usage.values.get) else None
