"""A team rule or a rate goes by a label or an annotation, and no source gave any of the object that would have it.

kube-state-metrics has a series for every object of a kind that its allowlist names, even for one that has none of the
listed names. So an object without that series may have any label, and a rule cannot be known not to match it.
"""

from collections.abc import Iterator, Sequence
from datetime import date
from functools import cache, partial

from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.reader import Pricing, UsageReader
from gpuledger.billing.rules.rules import matches, model_matches
from gpuledger.books.reconciliation.doubts import Cause, Doubt
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core.times import DAY_MS, midnight_ms
from gpuledger.model.evidence import Kind, Subject
from gpuledger.model.keys import ANNOTATION_PREFIX, NODE_LABEL_PREFIX
from gpuledger.model.object_metadata import allowlisted_keys
from gpuledger.model.settings.rate_order import overtakes, rate_order
from gpuledger.model.settings.schema import Rate, TeamRule
from gpuledger.model.usage import Status, Workload

NOT_EXPORTED = Cause(
    "doubtful_source",
    "metadata_not_exported",
    "pods were billed by a later rule, because no source gave the labels or annotations that an earlier one goes by",
    "Read the API server, or give kube-state-metrics the allowlists that `gpuledger doctor` prints. That also settles "
    "the past of nodes and namespaces that are still there. For the rest, add a rule that goes by something else.",
)
# For each key, a cluster's name and that of a node, a namespace or `namespace/pod` of which nothing was given.
Undescribed = dict[str, set[tuple[str, str]]]


def check(scope: Scope) -> Iterator[Doubt]:
    settings = scope.settings
    undescribed = {key: own for key in allowlisted_keys(settings) if (own := _find_undescribed(scope, key))}
    if not undescribed:
        return
    pricing = Pricing(settings, "held", None, scope.now_ms)
    keys = {"cluster", "node", "namespace", "workload", "day", "gpu_model", "team", *pricing.rules.keys}
    rate_positions = {id(rate): position for position, rate in enumerate(settings.rate)}
    rivals_of = cache(partial(list_rivals, settings.rate, rate_order(settings.rate)))
    for usage in UsageReader(scope.snapshot, pricing, scope.during, sorted(keys)).read():
        values = usage.values
        if usage.status != Status.HELD or not values["namespace"] or usage.reassigned:
            continue
        unknown = {key for key, own in undescribed.items() if (values["cluster"], _object_of(key, usage)) in own}
        key = _find_skipped(settings.team, usage.team_rule, usage, unknown)
        key = key or _find_skipped(rivals_of(rate_positions.get(id(usage.rate_rule))), None, usage, unknown)
        start_ms = midnight_ms(date.fromisoformat(values["day"] or ""), settings.zone)
        if key and (during := scope.clip(start_ms, start_ms + DAY_MS)):
            holder = Workload(values["namespace"], values["workload"] or "", usage.column("uid"))
            place = values["cluster"] or "", None, during
            yield Doubt(NOT_EXPORTED, *place, usage.time_us, holder, usage.gpu_model or "", True, key)


def list_rivals(rates: Sequence[Rate], order: list[int], winner: int | None) -> list[Rate]:
    """Returns the rates that would have beaten the one at the position `winner`, if they had applied."""
    if winner is None:
        return [rates[position] for position in order]
    turn = order.index(winner)
    exceptions = (position for position in order[turn + 1 :] if overtakes(rates, position, winner))
    return [rates[position] for position in (*order[:turn], *exceptions)]


def _object_of(key: str, usage: PricedUsage) -> str | None:
    if key.startswith(ANNOTATION_PREFIX):
        return f"{usage.values['namespace']}/{usage.values['workload']}"
    return usage.values["node" if key.startswith(NODE_LABEL_PREFIX) else "namespace"]


def _find_undescribed(scope: Scope, key: str) -> set[tuple[str, str]]:
    """Returns the objects with held time that would have the key, and of which no source gave that kind of metadata."""
    found = set()
    of_nodes = key.startswith(NODE_LABEL_PREFIX)
    kind, column = (Kind.NODE, "node") if of_nodes else (Kind.NAMESPACE, "namespace")
    fact = "annotations" if key.startswith(ANNOTATION_PREFIX) else "labels"
    held = [row for row in (scope.node_sums if of_nodes else scope.holder_sums) if row["status"] == Status.HELD]
    for cluster_id, cluster in scope.clusters.items():
        names = {row[column] for row in held if row["cluster_id"] == cluster_id and not row.get("scheduler")}
        lacking = _lacking(scope, cluster_id, kind, {name for name in names if name}, fact)
        if lacking and fact == "annotations":
            # A pod whose row has some annotation is known without reading its facts.
            rows = scope.snapshot.index(cluster_id).workloads_during(scope.during)
            bare = (row for row in rows if row.namespace in lacking and f'"{ANNOTATION_PREFIX}' not in row.labels)
            lacking = _lacking(scope, cluster_id, Kind.POD, {f"{row.namespace}/{row.workload}" for row in bare}, fact)
        found |= {(cluster, name) for name in lacking}
    return found


def _lacking(scope: Scope, cluster_id: int, kind: Kind, names: set[str], fact: str) -> set[str]:
    facts = scope.snapshot.index(cluster_id).facts_about(Subject(kind, name) for name in names)
    return names - {subject.name for subject, spans in facts.items() if any(span.fact == fact for span in spans)}


def _find_skipped(
    rules: Sequence[TeamRule | Rate], winner: TeamRule | Rate | None, usage: PricedUsage, unknown: set[str]
) -> str | None:
    """Returns an unknown key that alone kept one of the rules before the winner from applying."""
    for rule in rules if unknown else ():
        if rule is winner:
            break
        name_from = rule.name_from if isinstance(rule, TeamRule) else None
        needed = unknown & {*rule.match, name_from}
        others = {key: globs for key, globs in rule.match.items() if key not in unknown}
        fits_model = isinstance(rule, TeamRule) or model_matches(rule.gpu_model, usage.gpu_model)
        if needed and fits_model and rule.in_force(usage.day) and matches(others, usage.values.get):
            return min(needed)
    return None
