"""Finds workloads whose memory and activity would fit a cheaper card that the fleet has."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from gpuledger.analysis.waste.context import CheckContext, Detection
from gpuledger.analysis.waste.messages import holder_name
from gpuledger.analysis.waste.sizing import Offer, claim_saving, find_needs
from gpuledger.core.findings import Finding
from gpuledger.core.times import MINUTE_MS
from gpuledger.model.hardware import CardKind, kind_of


def check(context: CheckContext) -> Iterator[Detection]:
    groups = context.groups
    offers = _find_offers(context)
    price = cache(lambda cluster, model: context.biller.hardware_price(_last_ms(context), cluster, model))

    @cache
    def cheaper(cluster: str, model: str) -> list[tuple[float, str, str, CardKind]]:
        """Returns the cheaper cards of the same vendor, cheapest first, each with its price relative to this card's."""
        own = price(cluster, model)
        alike = ((where, name) for where, name in offers if _is_amd(name) == _is_amd(model))
        priced = ((price(where, name), where, name, kind_of(name)) for where, name in alike)
        return sorted(
            (float(other / own), where, name, kind)
            for other, where, name, kind in priced
            if own and other and kind and other < own and name != model
        )

    def best_offer(cluster: str, model: str) -> Offer:
        own, kinds = kind_of(model), [kind for _, _, _, kind in cheaper(cluster, model)]
        if not own or not kinds:
            return Offer(0, 0)
        return Offer(max(kind.memory_gb for kind in kinds), max(kind.speed for kind in kinds) / own.speed)

    for need in find_needs(context, best_offer):
        for part, cluster, model, kind in cheaper(groups.cluster(int(need.groups[0])), need.gpu_model):
            if part < need.share and need.fits(kind.memory_gb) and need.compute * need.kind.speed <= kind.speed:
                occurrence, evidence = claim_saving(context, need, 1 - part / need.share)
                name = holder_name(context, occurrence)
                finding = Finding(
                    "fits_cheaper_card",
                    "info",
                    context.groups.workload(occurrence.group),
                    f"{name} {need}, and would fit {model} in {cluster}, at {part / need.share:.0%} of the price.",
                    "Try it on that card, and check its latency.",
                )
                yield Detection(finding, occurrence, evidence | {"fits": model})
                break


def _find_offers(context: CheckContext) -> list[tuple[str, str]]:
    """Returns the pairs of a cluster and a GPU model that the fleet has in the period."""
    groups = context.groups
    if context.focus:
        lines = context.biller.lines(context.during, ["cluster", "gpu_model"])
        return sorted({(line.cluster, line.gpu_model or "") for line in lines if line.on_card})
    counts = np.bincount(groups.hardware_number[groups.in_period & groups.on_card])
    return [groups.hardware[number] for number in np.flatnonzero(counts)]


def _last_ms(context: CheckContext) -> int:
    """Returns the last instant of the period that has data. The advice uses the prices of that instant."""
    return min(context.during[1], max(int(context.groups["stop_minute"].max()) * MINUTE_MS, context.during[0] + 1)) - 1


def _is_amd(gpu_model: str) -> bool:
    kind = kind_of(gpu_model)
    return kind is not None and kind.pattern.startswith("MI")
