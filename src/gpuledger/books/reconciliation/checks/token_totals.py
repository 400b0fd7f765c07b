"""A model's cost is spread by tokens, and its counters are missing, or disagree with the gateway's."""

from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal

from gpuledger.analysis.inference.calls import Offerings
from gpuledger.analysis.inference.counters import months_with_counters
from gpuledger.analysis.inference.served import Served
from gpuledger.analysis.inference.uncounted import explain_missing_engines, measure_uncounted, time_not_idle_us
from gpuledger.billing.pricing.lookup.attributes import WorkloadId
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.books.reconciliation.doubts import Cause, Doubt
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core import times
from gpuledger.core.times import Interval
from gpuledger.model.usage import Workload

TOKENS_DISAGREE = Cause(
    "doubtful_source",
    "tokens_disagree",
    "a gateway and the engines counted different numbers of tokens",
    "Check that every gateway and every replica is scraped, and that the model's `aliases` have the gateway's names "
    "for it. If callers go round the gateway, or its cache answers many of them, raise inference.tolerance or "
    "inference.cached_replies, or accept this break.",
)
TOKENS_NOT_COUNTED = Cause(
    "doubtful_source",
    "tokens_not_counted",
    "pods whose cost is spread by tokens worked while their token counters were not read",
    "Check that every replica is scraped, and ingest that time again. If the counters are lost, accept this break.",
)
MODEL_NOT_KNOWN = Cause(
    "doubtful_source",
    "model_not_known",
    "pods whose cost is spread by tokens worked for no known model",
    "Ingest their token counters, or name them under `pods` in an [[inference.model]]. If they serve no model, leave "
    'them out of the rule that has spread = "tokens".',
)


def check(scope: Scope) -> Iterator[Doubt]:
    """Yields the doubts of a site that spreads some cost by tokens."""
    snapshot, settings = scope.snapshot, scope.settings
    # A month's last readings last until the next scrape was due, which is a moment into the next month.
    if not (data := snapshot.catalog.all_data()) or data[1] - scope.during[0] < times.MINUTE_MS:
        return
    # The cost is divided by the whole month's tokens, so those are compared, whatever period was asked for.
    month = times.month_interval(times.local_date(scope.during[0], settings.zone), settings.zone)
    # Only hours are needed here, and one flat rate spares the reading of the pools.
    biller = Biller(snapshot, Pricing(settings, "held", Decimal(), scope.now_ms))
    if not months_with_counters(snapshot, settings, month):
        yield from _doubt_other_pods(scope, biller, None, "the ledger has no token counters of the month")
        return
    served = Served(biller, month)
    offerings = Offerings(served)
    yield from _doubt_models(scope, biller, served, offerings)
    if reason := explain_missing_engines(served, offerings):
        yield from _doubt_other_pods(scope, biller, served, reason)


def _doubt_models(scope: Scope, biller: Biller, served: Served, offerings: Offerings) -> Iterator[Doubt]:
    in_doubt = {}
    for offering in (one for one in offerings if one.is_spread):
        uncounted, disputed = measure_uncounted(offering, served), offering.measure_disagreement(served)
        # Missing counters make the totals disagree too, and the same hours must not be at stake twice.
        if disputed > uncounted:
            happened = f"{offering.describe_disagreement()} in the month"
            in_doubt[offering.model] = replace(TOKENS_DISAGREE, happened=happened), disputed
        elif uncounted:
            happened = f"pods of {offering.model} worked while their token counters were not read"
            in_doubt[offering.model] = replace(TOKENS_NOT_COUNTED, happened=happened), uncounted
    for portion in Served(biller, scope.during).portions if in_doubt else ():
        usage, pod = portion.usage, portion.pod
        if portion.is_spread and portion.model in in_doubt and usage and pod and usage.in_books:
            cause, part = in_doubt[portion.model]
            if during := scope.clip(max(pod.life[0], usage.bucket_ms), pod.life[1]):
                time_us, holder = round(portion.held_us * part), Workload(*pod.id[1:])
                model = usage.gpu_model or ""
                yield Doubt(cause, usage.cluster, None, during, time_us, holder, model, True, portion.model)


def _doubt_other_pods(scope: Scope, biller: Biller, served: Served | None, reason: str) -> Iterator[Doubt]:
    """Yields the work of the pods that are spread by tokens, and that belong to no model."""
    cause = replace(MODEL_NOT_KNOWN, happened=f"{MODEL_NOT_KNOWN.happened}, and {reason}")
    places = {(one.cluster_id, one.namespace) for one in biller.lines(scope.during, ["namespace"]) if _is_spread(one)}
    for cluster_id in sorted({cluster_id for cluster_id, _ in places}):
        namespaces = {namespace for where, namespace in places if where == cluster_id}
        lives: dict[WorkloadId, Interval] = {}
        for row in scope.snapshot.index(cluster_id).workloads_in(namespaces, scope.during):
            pod, life = (cluster_id, row.namespace, row.workload, row.uid), (row.start_ms or 0, row.end_ms or 0)
            known = lives.get(pod, life)
            lives[pod] = min(known[0], life[0]), max(known[1], life[1])
        others = [pod for pod in lives if served is None or pod not in served.pods]
        for usage in biller.lines(scope.during, ["workload", "uid"], workloads=others) if others else ():
            pod = cluster_id, usage.namespace, usage.workload, usage.uid
            if _is_spread(usage) and (time_us := time_not_idle_us(usage)) and (during := scope.clip(*lives[pod])):
                yield Doubt(
                    cause, usage.cluster, None, during, time_us, Workload(*pod[1:]), usage.gpu_model or "", True
                )


def _is_spread(usage: PricedUsage) -> bool:
    return bool(usage.in_books and usage.team_rule and usage.team_rule.spread == "tokens")
