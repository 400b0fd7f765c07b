"""Builds the heatmap of the fleet by GPU and time.

The grid has a bounded size: a row is a card, a node or several nodes, and a column is one hour or several.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from gpuledger.analysis.capacity.groups import GpuGroups
from gpuledger.analysis.capacity.scan import PlanningQueries
from gpuledger.analysis.capacity.step_functions import GpuIntervals, split
from gpuledger.core import times
from gpuledger.core.times import HOUR_US
from gpuledger.metering.nodes.fleet import DECLARED
from gpuledger.model.readings import Floats, Ints
from gpuledger.model.results.capacity import Heatmap

MOST_ROWS, MOST_COLUMNS = 128, 186
_HOURS_A_COLUMN = (1, 2, 3, 4, 6, 12, 24, 48, 168)
# A cell with less GPU time than this is the edge of its neighbour, and stays blank.
_LEAST_CELL_US = 60 * 10**6
_SUMS = ("load_us", "read_us", "held_us")
_READ_ROW, _HELD_ROW = _SUMS.index("read_us"), _SUMS.index("held_us")


@dataclass
class _Node:
    gpus: int
    sums: Floats
    """One row for each of `_SUMS`, with a value for each column of the heatmap."""


class NodeLoads:
    """Collects each node's activity and held time, in the columns of the heatmap."""

    def __init__(self, groups: GpuGroups) -> None:
        self._groups = groups
        self._width = next(width for width in _HOURS_A_COLUMN if len(groups.hours) <= width * MOST_COLUMNS)
        self._column = np.arange(len(groups.hours)) // self._width
        self._columns = int(self._column[-1]) + 1
        self._nodes: dict[tuple[str, str, str], _Node] = {}

    def add(
        self, cluster: str, node: str, model: str | None, gpus: int, hours: slice, sums: Mapping[str, Ints]
    ) -> None:
        own = self._nodes.setdefault((cluster, model or "", node), _Node(0, np.zeros((len(_SUMS), self._columns))))
        own.gpus = max(own.gpus, gpus)
        for row, name in enumerate(_SUMS):
            if name in sums:
                own.sums[row] += np.bincount(self._column[hours], sums[name], self._columns)

    def heatmap(self) -> Heatmap | None:
        """Returns a heatmap of activity if any was read, and otherwise of what was held on nodes of known size."""
        keys = sorted((key for key, node in self._nodes.items() if node.gpus), key=_in_natural_order)
        if not keys:
            return None
        read = [key for key in keys if self._nodes[key].sums[_READ_ROW].any()]
        measure: Literal["busy", "held"] = "busy" if read else "held"
        if read and sum(self._nodes[key].gpus for key in read) <= MOST_ROWS:
            rows = self._cards(read)
        elif read:
            rows = [(key, key[2], self._nodes[key].sums[:2]) for key in read]
        else:
            seen_us = {name: self._observed_us(name) for name in {key[0] for key in keys}}
            nodes = ((key, self._nodes[key]) for key in keys)
            rows = [(key, key[2], np.array([node.sums[_HELD_ROW], node.gpus * seen_us[key[0]]])) for key, node in nodes]
        several = len({key[0] for key in keys}) > 1
        names = [f"{key[0]}/{name}" if several else name for key, name, _ in rows]
        step = -(-len(rows) // MOST_ROWS)
        firsts = range(0, len(rows), step)
        sums = np.add.reduceat(np.array([own for _, _, own in rows]), firsts)
        ratios = np.round(np.minimum(sums[:, 0] / np.maximum(sums[:, 1], 1), 1), 2)
        return Heatmap(
            measure=measure,
            rows=[" to ".join(dict.fromkeys((names[first], names[first : first + step][-1]))) for first in firsts],
            places=[(rows[first][0][0], _only_node(rows[first : first + step])) for first in firsts],
            end=times.to_datetime(self._groups.hours.interval[1]),
            starts=[times.to_datetime(edge) for edge in self._groups.hours.edges_ms[: -1 : self._width].tolist()],
            ratios=np.where(
                sums[:, 1] >= max(min(_LEAST_CELL_US, sums[:, 1].max()), 1), ratios, np.array(None)
            ).tolist(),
        )

    def _observed_us(self, cluster: str) -> Floats:
        observed = self._groups.hours.means(GpuIntervals.covering(self._groups.clusters[cluster].observed))
        return np.bincount(self._column, observed, self._columns).astype(np.float64) * HOUR_US

    def _cards(self, keys: list[tuple[str, str, str]]) -> list[tuple[tuple[str, str, str], str, Floats]]:
        groups = self._groups
        ids = {name: number for number, name in groups.cluster_names.items()}
        nodes = pa.table({"cluster_id": [ids[key[0]] for key in keys], "node": [key[2] for key in keys]})
        table = PlanningQueries(groups.snapshot, groups.hours.interval).card_hours(nodes)
        column = self._column[groups.hours.index(table["hour_ms"])]
        values = [table[name] for name in _SUMS[:2]]
        cards = []
        for (cluster_id, model, node, gpu), rows in split(table, ("cluster_id", "gpu_model", "node", "gpu")):
            key = groups.cluster_names[cluster_id], model or "", node
            if key in keys and not gpu.startswith(DECLARED):
                sums = np.array([np.bincount(column[rows], one[rows], self._columns) for one in values], np.float64)
                cards.append((key, f"{node} {gpu[:12]}", sums))
        return sorted(cards, key=lambda card: (_in_natural_order(card[0]), card[1]))


def _only_node(rows: Sequence[tuple[tuple[str, str, str], str, Floats]]) -> str | None:
    return rows[0][0][2] if len({key for key, _, _ in rows}) == 1 else None


def _in_natural_order(key: tuple[str, str, str]) -> tuple[str, ...]:
    """Returns a sort key by which gpu9 comes before gpu10."""
    return tuple(re.sub(r"\d+", lambda digits: digits[0].zfill(12), part) for part in key)
