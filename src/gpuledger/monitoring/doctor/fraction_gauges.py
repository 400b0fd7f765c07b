"""Says which gauges of the fractional schedulers a bill needs. Most only repeat what other series say."""

from collections.abc import Sequence
from math import isclose

from gpuledger.model.fractions import ALLOCATION_GAUGES, CARD_MEMORY_GAUGES, POD_METRICS, RUNAI_GAUGE
from gpuledger.model.hardware import memory_mib_of
from gpuledger.model.metrics import KUBE_POD_ANNOTATIONS, Signal
from gpuledger.monitoring.doctor.bill_filter import losses_of
from gpuledger.monitoring.doctor.relabelling import Relabelling
from gpuledger.monitoring.doctor.server import Server
from gpuledger.sources.samples import Labels

_ACTIVITY_GAUGES = [name for name, metric in POD_METRICS.items() if metric.signal == Signal.UTILIZATION]
GAUGES = frozenset((*ALLOCATION_GAUGES, *CARD_MEMORY_GAUGES, *_ACTIVITY_GAUGES))
# A scheduler keeps a little of a card's memory back.
_SAME_MEMORY = 0.05


def gauge_examples(server: Server) -> list[Labels]:
    """Returns one series of each gauge and job."""
    return [row.labels for row in server.query(f"topk by (__name__, job) (1, {server.current(sorted(GAUGES))})")]


def needed_gauges(server: Server, rules: Sequence[Relabelling], external: Labels) -> set[str]:
    """Returns those of the server's gauges without which a bill from behind a filter would differ."""
    needed = {labels["__name__"] for labels in gauge_examples(server)}
    for name in needed & ALLOCATION_GAUGES.keys():
        says = ("fraction", "memory", "memory_quantity") if name == RUNAI_GAUGE else ("allocation",)
        if _annotation_passes(server, says, rules, external):
            needed.remove(name)
    needed -= {name for name in needed & CARD_MEMORY_GAUGES.keys() if _repeats_the_cards(server, name)}
    return needed if server.billed_signal == Signal.UTILIZATION else needed - {*_ACTIVITY_GAUGES}


def _annotation_passes(server: Server, says: Sequence[str], rules: Sequence[Relabelling], external: Labels) -> bool:
    """Tells whether pods have an annotation with one of these meanings, and the filter lets it through."""
    for name in server.normaliser.fractions.vocabulary.annotations_that_say(says):
        annotated = server.current([KUBE_POD_ANNOTATIONS], f'{name}!=""')
        if losses_of(rules, [external | row.labels for row in server.query(f"topk(1, {annotated})")]).kept:
            return True
    return False


def _repeats_the_cards(server: Server, gauge: str) -> bool:
    """Tells whether the scheduler divides just the memory that the cards' models have."""
    usual = {memory_mib_of(origin.gpu_model) or 0 for origin in server.origins}
    divided = {row.value * CARD_MEMORY_GAUGES[gauge] for row in server.query(server.current([gauge]))}
    return all(any(isclose(mib, own, rel_tol=_SAME_MEMORY) for own in usual) for mib in divided)
