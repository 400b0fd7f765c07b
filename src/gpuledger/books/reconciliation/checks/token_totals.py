"""A model's cost is spread by tokens, and its engines counted other totals than the gateway did."""

from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal

from gpuledger.analysis.inference.calls import Offerings
from gpuledger.analysis.inference.counters import months_with_counters
from gpuledger.analysis.inference.served import Served
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.books.reconciliation.doubts import Cause, Doubt
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core import times
from gpuledger.model.usage import Workload

TOKENS_DISAGREE = Cause(
    "doubtful_source",
    "tokens_disagree",
    "a gateway and the engines counted different numbers of tokens",
    "Check that every gateway and every replica is scraped, and that the model's `aliases` have the gateway's names "
    "for it. If callers go round the gateway, or its cache answers many of them, raise inference.tolerance or "
    "inference.cached_replies, or accept this break.",
)


def check(scope: Scope) -> Iterator[Doubt]:
    snapshot, settings = scope.snapshot, scope.settings
    if not any(rule.spread == "tokens" for rule in settings.team):
        return
    # The cost is divided by the whole month's tokens, so those are compared, whatever period was asked for.
    month = times.month_interval(times.local_date(scope.during[0], settings.zone), settings.zone)
    if not months_with_counters(snapshot, settings, month):
        return
    # Only hours are needed here, and one flat rate spares the reading of the pools.
    biller = Biller(snapshot, Pricing(settings, "held", Decimal(), scope.now_ms))
    served = Served(biller, month)
    in_doubt = {}
    for offering in Offerings(served):
        if offering.is_spread and (part := offering.measure_disagreement(served)):
            happened = f"{offering.describe_disagreement()} in the month"
            in_doubt[offering.model] = replace(TOKENS_DISAGREE, happened=happened), part
    for portion in Served(biller, scope.during).portions if in_doubt else ():
        usage, pod = portion.usage, portion.pod
        if portion.is_spread and portion.model in in_doubt and usage and pod and usage.in_books:
            cause, part = in_doubt[portion.model]
            if during := scope.clip(max(pod.life[0], usage.bucket_ms), pod.life[1]):
                time_us, holder = round(portion.held_us * part), Workload(*pod.id[1:])
                model = usage.gpu_model or ""
                yield Doubt(cause, usage.cluster, None, during, time_us, holder, model, True, portion.model)
