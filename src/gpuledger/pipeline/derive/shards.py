"""Splits a large fleet's nodes into shards that are metered separately, so that each task reads few files.

The cards of a file are learned from the file itself, since the way a fetch was split says nothing about where a card
is.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from gpuledger.core.times import Interval
from gpuledger.ledger.catalog.files import FileEntry
from gpuledger.metering.nodes.fleet import Fleet
from gpuledger.model.readings import Readings, gather_groups

# A card's hour takes as long to meter as this many samples, even if it has none.
SAMPLES_A_CARD_HOUR = 100


class Contents(NamedTuple):
    """The cards, pods and jobs that the series in a file of readings name."""

    cards: list[str]
    pods: list[str]
    jobs: list[str]


@dataclass
class Shard:
    """Some nodes that are metered together, and the files of readings that they need."""

    nodes: set[str] = field(default_factory=set)
    files: set[FileEntry] = field(default_factory=set)
    load: float = 0.0
    """An estimate of the work, counted in samples."""


def contents_of(readings: Readings) -> Contents:
    origins = {series.origin for series in readings.series}
    return Contents(
        sorted({origin.card for origin in origins}),
        sorted({f"{origin.namespace}/{origin.pod}" for origin in origins if origin.pod}),
        sorted({origin.job for origin in origins if origin.job}),
    )


def select_cards(readings: Readings, cards: set[str]) -> Readings:
    kept = [index for index, series in enumerate(readings.series) if series.origin.card in cards]
    if len(kept) == len(readings.series):
        return readings
    offsets, samples = gather_groups(np.array(kept, np.int64), readings.offsets)
    return Readings([readings.series[n] for n in kept], offsets, readings.times_ms[samples], readings.values[samples])


def samples_during(entry: FileEntry, interval: Interval) -> float:
    """Estimates how many of a file's samples lie in the interval, taking them to be evenly spread."""
    overlap_ms = min(entry.end_ms, interval[1]) - max(entry.start_ms, interval[0])
    return entry.entries * max(0, overlap_ms) / (entry.end_ms - entry.start_ms)


def split_into_shards(
    nodes: set[str], fleet: Fleet, contents: Mapping[FileEntry, Contents], interval: Interval, most_load: float
) -> Iterator[Shard]:
    """Yields shards. Each node is in exactly one, along with every file that has a card that was ever on the node."""
    files = sorted(contents, key=lambda entry: -samples_during(entry, interval))
    loads = [samples_during(entry, interval) / len(contents[entry].cards) for entry in files]
    files_of: dict[str, list[int]] = {}
    for number, entry in enumerate(files):
        for card in contents[entry].cards:
            files_of.setdefault(card, []).append(number)
    needs = []
    for node in nodes:
        cards = fleet.cards.get(node, {})
        own = [number for card in cards for number in files_of.get(card, ())]
        load = sum(loads[number] for number in own) + SAMPLES_A_CARD_HOUR * max(1, len(cards))
        needs.append((sorted(set(own)), node, load))
    shard = Shard()
    # Nodes whose largest file is the same stay together if they can.
    for _, alike in groupby(sorted(needs), lambda need: need[0][:1]):
        group = list(alike)
        ahead = sum(load for _, _, load in group)
        for own, node, load in group:
            if shard.nodes and shard.load + max(ahead, load) > most_load:
                yield shard
                shard = Shard()
            shard.nodes.add(node)
            shard.files.update(files[number] for number in own)
            shard.load, ahead = shard.load + load, 0.0
    if shard.nodes:
        yield shard
