"""Finds cards in service that nobody has held for days."""

from collections.abc import Iterator

import numpy as np

from gpuledger.analysis.waste.context import CheckContext, Detection
from gpuledger.analysis.waste.messages import describe_gpus, hardware_evidence
from gpuledger.analysis.waste.minute_runs import count, in_batches, merge_masks, number_hours
from gpuledger.analysis.waste.usage_groups import MINUTE_US
from gpuledger.core.findings import Finding
from gpuledger.model.readings import Ints, Mask
from gpuledger.model.settings.sections.waste import minutes_in

# A silence this short, such as an exporter's restart, does not end a run of vacant minutes. The silent minutes
# themselves are not counted.
_SILENT_MINUTES_AN_HOUR = 15


def _on_long_unheld_cards(context: CheckContext, card: Ints) -> Mask:
    """Selects the unheld rows of those cards that can have a long enough run. In a busy fleet, few cards can."""
    groups, rows = context.groups, context.rows
    unheld: Mask = ((groups.free | groups.unknown) & groups.on_card)[rows.group]
    # Such a run fills one of the blocks, but for the hour that began before the block did, which can last 90 minutes.
    block_minutes = minutes_in(context.waste.unheld_for) // 2
    if (least_minutes := block_minutes - 90) < 60 or not unheld.any():
        return unheld
    block = (rows.hour - rows.hour.min()).astype(np.int64) // block_minutes
    cards = int(card.max()) + 1
    minutes = np.bincount(block * cards + card, np.bitwise_count(rows.minutes) * unheld)
    can_last = np.bincount(np.flatnonzero(minutes >= least_minutes) % cards, minlength=cards) > 0
    return unheld & can_last[card]


def _vacant(context: CheckContext) -> Ints:
    """Returns each row's mask of the minutes in which nobody held or used any part of its card."""
    groups, rows = context.groups, context.rows
    bits, card = np.zeros(len(rows.group), np.int64), groups.card[rows.group]
    is_judged = _on_long_unheld_cards(context, card)
    in_use = context.keep_long_runs(rows.working * is_judged, context.waste.unowned_for) | rows.frozen
    for own in in_batches(np.flatnonzero(is_judged), card):
        minutes, (card_hour, card_hours) = rows.minutes[own], number_hours(card[own], rows.hour[own])
        unheld = merge_masks(minutes, card_hour, card_hours)
        unknown = merge_masks(minutes * groups.unknown[rows.group[own]], card_hour, card_hours)
        # Less time than its minutes would have means that somebody held a part of the card.
        whole = np.bincount(card_hour, rows.time_us[own], card_hours) >= (count(unheld) - 1) * MINUTE_US
        vacant = np.where(count(unknown) <= _SILENT_MINUTES_AN_HOUR, unheld, unheld & ~unknown) * whole
        bits[own] = minutes & (vacant & ~merge_masks(in_use[own], card_hour, card_hours))[card_hour]
    return bits


def check(context: CheckContext) -> Iterator[Detection]:
    groups, rows = context.groups, context.rows
    bits = context.keep_long_runs(_vacant(context), context.waste.unheld_for, groups.card)
    for occurrence in context.claim(bits * groups.free[rows.group], groups.node):
        node, days = groups.host(occurrence.group), context.waste.unheld_for
        finding = Finding(
            "unheld_card",
            "warning",
            node,
            f"Nobody held {describe_gpus(context, occurrence)} on {node} for {days} or more.",
            "Check that the scheduler offers them (taints, labels, partitions, the device plugin). Else lend them, or "
            "power them down.",
        )
        yield Detection(finding, occurrence, hardware_evidence(context, occurrence), about="hardware")
