"""Finds frozen readings before any check runs, since no check may believe them."""

from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from gpuledger.analysis.waste.minute_runs import MINUTES_PER_KEY, keep_long_runs, merge_masks
from gpuledger.core.times import MINUTE_MS, Interval
from gpuledger.ledger.query import partials
from gpuledger.ledger.query.frames import Frame, matches
from gpuledger.ledger.query.partials import Recipe, Tables
from gpuledger.ledger.store import Snapshot
from gpuledger.model.readings import Ints

_MINUTES_TO_TELL = 20
_CARD_HOUR = ("cluster_id", "gpu", "hour_ms")
_NODE_HOUR = ("cluster_id", "node", "nodeless_gpu", "hour_ms")
_KIND = ("cluster_id", "gpu_model")
_STILL_KEYS = (*_CARD_HOUR, "node", "gpu_model")
_STILL_MASKS = dict.fromkeys(("still_minutes", "working_minutes"), np.bitwise_or)


class FrozenMinutes:
    """Looks up the frozen minutes of cards. It is made from a row for each card and hour that has some in `frozen`."""

    def __init__(self, hours: Frame | None = None) -> None:
        self.hours_ms: list[int] = [] if hours is None else sorted(set(hours.to_list("hour_ms")))
        """The hours in which any card was frozen."""
        if hours is not None:
            self._gpus = hours.text("gpu").values
            keys = self._keys(hours, hours.text("gpu").codes)
            order = np.argsort(keys)
            self._sorted_keys, self._frozen = keys[order], hours["frozen"][order]

    def of(self, rows: Frame) -> Ints:
        """Returns the mask of the frozen minutes of each usage row."""
        if not self.hours_ms:
            return np.zeros(len(rows), np.int64)
        gpus = rows.text("gpu")
        keys = self._keys(rows, gpus.spread(pc.index_in(gpus.values, self._gpus).fill_null(len(self._gpus))))
        at = np.minimum(np.searchsorted(self._sorted_keys, keys), len(self._frozen) - 1)
        frozen: Ints = (self._frozen[at] & rows["minutes"]) * (self._sorted_keys[at] == keys)
        return frozen

    def _keys(self, rows: Frame, card: np.ndarray) -> Ints:
        card = rows["cluster_id"] * (len(self._gpus) + 1) + card
        keys: Ints = card * MINUTES_PER_KEY + rows["hour_ms"] // MINUTE_MS
        return keys


class Freezes(NamedTuple):
    minutes: FrozenMinutes
    steady_clusters: set[int]
    """The clusters whose readings hardly ever change, even under load, so that no freeze can be told there."""


def find_freezes(snapshot: Snapshot, during: Interval, minutes: int) -> Freezes:
    """Finds the runs of at least `minutes` in which a card's readings did not change, and should have."""
    still, _ = partials.joined(partials.read(snapshot, during, STILL_HOURS))["card_hours"].aggregate(
        _STILL_KEYS, _STILL_MASKS
    )
    hour, card = still["hour_ms"] // MINUTE_MS, still.number_groups(("cluster_id", "gpu"))[0]
    frozen = keep_long_runs(still["still_minutes"], hour, card, minutes)
    if not frozen.any():
        return Freezes(FrozenMinutes(), set())
    moving = partials.joined(partials.read(snapshot, during, MOVING_HOURS))
    kinds, cluster, working = moving["kinds"], still["cluster_id"], still["working_minutes"]
    lively = np.isin(cluster, kinds["cluster_id"][kinds["lively"]])
    steady = set(cluster[~lively & (frozen & working != 0)].tolist())
    # Some cards draw the same power for hours when idle. Such a card is believed while other cards of its node
    # move, unless idle cards of its model are seen to move in this cluster.
    restless = np.zeros(len(still), bool)
    restless[matches(still, kinds.take(kinds["lively_when_idle"]).aggregate(_KIND, {})[0], _KIND)[0]] = True
    own, of_node = matches(_with_hosts(still), moving["node_hours"], _NODE_HOUR)
    node_moves = merge_masks(moving["node_hours"]["moving"][of_node], own, len(still))
    frozen = np.where(restless, frozen, frozen & (working | ~node_moves)) * lively
    still["frozen"] = keep_long_runs(frozen, hour, card, minutes)
    hours, _ = still.take(still["frozen"] != 0).aggregate(_CARD_HOUR, {"frozen": np.bitwise_or})
    return Freezes(FrozenMinutes(hours), steady)


def _still_hours(rows: Frame) -> Tables:
    """Returns the hours of each card in which its readings did not change for at least one minute."""
    still = rows.take(rows["still_minutes"] > 0, (*_STILL_KEYS, *_STILL_MASKS))
    return {"card_hours": still.aggregate(_STILL_KEYS, _STILL_MASKS)[0]}


def _moving_hours(rows: Frame) -> Tables:
    """Returns, for each node and hour, a mask of the minutes in which any card's readings changed (`moving`).

    For each kind of card, `lively` says whether some card's readings changed in `_MINUTES_TO_TELL` minutes of an hour,
    and `lively_when_idle` counts only idle minutes towards that. Only rows whose power was measured are looked at.
    """
    is_measured, changing = rows["power_measured_us"] * 100 > rows["time_us"] * 99, ~rows["still_minutes"]
    moving, moving_idle = (rows[name] & changing * is_measured for name in ("minutes", "idle_minutes"))
    flags = {"lively": moving, "lively_when_idle": moving_idle}
    kinds = rows.only(_KIND, **{name: np.bitwise_count(bits) >= _MINUTES_TO_TELL for name, bits in flags.items()})
    nodes = _with_hosts(rows).only(_NODE_HOUR, moving=moving)
    return {
        "kinds": kinds.aggregate(_KIND, dict.fromkeys(flags, np.logical_or))[0],
        "node_hours": nodes.aggregate(_NODE_HOUR, {"moving": np.bitwise_or})[0],
    }


def _with_hosts(rows: Frame) -> Frame:
    """Returns the columns of `_NODE_HOUR`, by which a card with no named node counts as a node of its own."""
    on_a_node = ~rows.text("node").is_in(None)
    return rows.only(("cluster_id", "node", "hour_ms"), nodeless_gpu=rows.text("gpu").with_blanks(on_a_node))


STILL_HOURS = Recipe("still", (*_STILL_KEYS, *_STILL_MASKS), _still_hours)
MOVING_HOURS = Recipe(
    "moving", (*_STILL_KEYS, "power_measured_us", "minutes", "idle_minutes", "still_minutes"), _moving_hours
)
