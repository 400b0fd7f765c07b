"""Reads from the usage files what the waste checks need. Names that end in `_minute` count minutes since 1970."""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuledger.analysis.waste.freezes import FrozenMinutes
from gpuledger.billing.pricing.lookup.attributes import WorkloadId
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.rules.models import signals_of
from gpuledger.core.times import MINUTE_MS, Interval
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.query import partials
from gpuledger.ledger.query.frames import Frame, aggregate_all, scan
from gpuledger.ledger.query.partials import Recipe, Tables
from gpuledger.ledger.query.usage import UsageFiles
from gpuledger.ledger.store import Snapshot
from gpuledger.model.hardware import idle_watts_of
from gpuledger.model.readings import Ints, Mask
from gpuledger.model.settings.schema import Settings
from gpuledger.model.usage import MINUTE_COLUMNS, PEAK_COLUMNS, Status

NEVER = 2**30
"""The first minute of something that never happened. It is later than any real minute."""
OUTSIDE = -1
"""The pricing period of the hours around the report's period. Those hours are judged, but never counted."""
ASSIGNMENT_COLUMNS = (
    "cluster_id",
    "node",
    "gpu",
    "gpu_model",
    "slice_profile",
    "status",
    "namespace",
    "workload",
    "uid",
)
_ACTIVE_US_TO_TELL = 5 * 60_000_000
# Signals are not read at the same instant, and so disagree for a minute or two whenever work starts or stops.
_DOUBTED_MINUTES = 10
_GROUPS_AT_ONCE = 1_500_000
# The kernel of a collective that waits occupies only a few of the card's SMs.
_MOST_OCCUPANCY_WHEN_HUNG = 0.1
_READ = (
    *("time_us", "active_us", "pooled_us", "shared_us", "memory_measured_us", "power_measured_us"),
    "energy_joules",
    *PEAK_COLUMNS,
    *(name for name in MINUTE_COLUMNS if name != "still_minutes"),
)
_CLUSTER_HOURS = dict.fromkeys(("time_us", "sound_us", "activity_us"), np.add) | {"minutes": np.bitwise_or}


class Focus(NamedTuple):
    """Narrows the checks to some workloads. All the usage of their nodes is judged, and only theirs is priced."""

    workloads: Sequence[WorkloadId]
    nodes: Collection[str | None]
    is_own: Callable[[PricedUsage], bool]
    """Tells which of their usage the caller may see."""


class MaskedRows:
    """The usage rows that have something to judge. `minutes`, `idle`, `working` and the like are minute masks."""

    def __init__(self, rows: Frame) -> None:
        self.group, self.hour = rows["group"], rows["hour_minute"]
        self.time_us, self.active_us = rows["time_us"], rows["active_us"]
        self.minutes, self.idle, self.working = rows["minutes"], rows["idle"], rows["working"]
        self.hot, self.contended, self.frozen = rows["hot"], rows["contended"], rows["frozen"]
        self.pooled, self.shared = rows["pooled"], rows["shared"]
        self.spinning = rows["spinning"]
        """Whether the row is of a held card that read as fully busy, and drew no more than its idle power."""


class Judged(NamedTuple):
    groups: Frame
    """The usage groups. For a signal X, `sound_X_us` is the time in which X is believed, and `X_us` is its sum then."""
    masked_rows: Frame
    """The usage rows with their minute masks, except for the rows of held devices that were simply at work."""
    cluster_hours: Frame
    """For each cluster and hour, the time of its cards in service, and their activity where it is believed."""
    taken_nodes: Frame
    """For each node and hour, the `minutes` in which some card was held or unaccounted for, and a `group` on the node.

    It has no rows unless the settings have cloud nodes.
    """


class JudgedUsage:
    """Reads usage into usage groups (see `usage_groups`), and takes frozen readings as no readings.

    `period_starts_ms` are the starts of the pricing periods, and the end of the last. `keys` are further columns to
    group by. The workloads that are named in `kept` keep their rows even while they are at work.
    """

    def __init__(
        self,
        settings: Settings,
        keys: Iterable[str],
        period_starts_ms: Sequence[int] = (),
        frozen: FrozenMinutes | None = None,
        kept: Collection[str] = (),
        focus: Focus | None = None,
    ) -> None:
        self._waste, self._has_cloud = settings.waste, bool(settings.cloud_node)
        self._period_starts_ms, self._focus = period_starts_ms, focus
        self._frozen, self._kept = frozen or FrozenMinutes(), kept
        self._keys = list(dict.fromkeys((*ASSIGNMENT_COLUMNS, "user", *keys)))
        self._signals = sorted({"activity", "occupancy", *signals_of(settings.billing)})
        sums = ["time_us", "measured_us", "doubted_us", "frozen_us", "working_us", "active_us", "sound_memory_us"]
        sums += ["shared_us", *(f"{sound}{signal}_us" for signal in self._signals for sound in ("", "sound_"))]
        self._reducers: dict[str, np.ufunc] = {
            **dict.fromkeys(sums, np.add),
            **dict.fromkeys((*PEAK_COLUMNS, "busiest", "stop_minute", "stop_work_minute"), np.maximum),
            **dict.fromkeys(("first_minute", "first_work_minute"), np.minimum),
        }

    @property
    def recipe(self) -> Recipe:
        waste = self._waste
        signals = (f"{signal}{measured}_us" for signal in self._signals for measured in ("", "_measured"))
        terms = waste.idle_below, waste.saturated_above, waste.min_coverage, waste.idle_watts, self._has_cloud
        return Recipe("waste", (*self._keys, *_READ, *signals), self._judge_batch, repr((*terms, self._signals)))

    def read(self, snapshot: Snapshot, during: Interval) -> Judged:
        recipe = self.recipe
        if self._focus:
            batches = scan(snapshot, during, recipe.columns, recipe.make)
        else:
            batches = partials.read(snapshot, during, recipe, self._period_starts_ms, self._frozen.hours_ms)
        joined, waiting, waiting_groups = list[Judged](), list[Judged](), 0
        for batch in chain(batches, [self._read_kept(snapshot, during)] if self._kept else []):
            # Most groups go on from one batch into the next, so that joining early saves memory.
            if waiting_groups > _GROUPS_AT_ONCE:
                joined, waiting, waiting_groups = [*joined, self._join(waiting)], [], 0
            waiting.append(part := Judged(**batch))
            waiting_groups += len(part.groups)
            part.groups["pricing_period"] = self._pricing_period_of(part.groups["hour_minute"])
        return self._join([*joined, *waiting])

    def _read_kept(self, snapshot: Snapshot, during: Interval) -> Tables:
        """Returns one more batch, whose masked rows are those in which the `kept` workloads were simply at work."""
        files = UsageFiles(snapshot, snapshot.catalog.files(FileKind.USAGE, during), during, {"workload": self._kept})
        columns = ", ".join(dict.fromkeys(("hour_ms", *self.recipe.columns)))
        batch = self._judge_batch(Frame.of(files.table(f"SELECT {columns} FROM usage")), at_work=True)
        # The other batches have counted this time.
        for table, reducers in (batch["groups"], self._reducers), (batch["cluster_hours"], _CLUSTER_HOURS):
            for name in (name for name, reduce in reducers.items() if reduce is np.add):
                table[name] = np.zeros_like(table[name])
        return batch

    def _pricing_period_of(self, hour_minute: Ints) -> np.ndarray:
        return pricing_period_of(self._period_starts_ms, hour_minute * np.int64(MINUTE_MS))

    def _join(self, parts: Sequence[Judged]) -> Judged:
        groups, numbers = aggregate_all(
            [part.groups for part in parts], ["pricing_period", *self._keys], self._reducers
        )
        for number, part in zip(numbers, parts, strict=True):
            for rows in (part.masked_rows, part.taken_nodes):
                rows["group"] = number.astype(np.int32)[rows["group"]]
        hours, _ = aggregate_all([part.cluster_hours for part in parts], ["cluster_id", "hour_ms"], _CLUSTER_HOURS)
        masked_rows = Frame.concat([part.masked_rows for part in parts])
        return Judged(groups, masked_rows, hours, Frame.concat([part.taken_nodes for part in parts]))

    def _judge_batch(self, rows: Frame, *, at_work: bool = False) -> Tables:
        """Returns the tables of `Judged`. A group has one of its hours in place of its pricing period."""
        if self._focus:
            rows = rows.take(rows.text("node").is_in(*self._focus.nodes))
        rows = rows if rows["time_us"].all() else rows.take(rows["time_us"] > 0)
        rows["frozen"], rows["on_card"] = self._frozen.of(rows), ~rows.text("gpu").is_in(None)
        rows["believed"] = (rows["frozen"] == 0) & (np.bitwise_count(rows["doubted_minutes"]) < _DOUBTED_MINUTES)
        rows["pooled"] = is_notable(rows["pooled_us"], rows)
        rows["hour_minute"] = (rows["hour_ms"] // MINUTE_MS).astype(np.int32)
        rows["working"] = rows["working_minutes"] & ~rows["frozen"]
        reducers = self._reducers | {"hour_minute": np.minimum}
        groups, number = self._group_columns(rows).aggregate(["pricing_period", *self._keys], reducers)
        rows["group"], groups = number.astype(np.int32), groups.only((*self._keys, *reducers))
        masked_rows = self._rows_to_judge(rows, at_work=at_work)
        return Judged(groups, masked_rows, _cluster_hours(rows), self._taken_nodes(rows))._asdict()

    def _taken_nodes(self, rows: Frame) -> Frame:
        columns = ("hour_minute", "group", "minutes")
        if not self._has_cloud:
            return rows.take(np.empty(0, np.int64), columns)
        taken = rows.take(rows.text("status").is_in(Status.HELD, Status.UNKNOWN), ("cluster_id", "node", *columns))
        reducers = {"group": np.maximum, "minutes": np.bitwise_or}
        return taken.aggregate(["cluster_id", "node", "hour_minute"], reducers)[0].only(columns)

    def _is_spinning(self, rows: Frame) -> Mask:
        """Selects the rows of whole held cards that read as fully busy, and drew no more than their idle power."""
        models = rows.text("gpu_model")
        idle_watts = [idle_watts_of(model or "", self._waste.idle_watts) or 0.0 for model in models.values.to_pylist()]
        most_joules = models.spread(pa.array(idle_watts, pa.float64())) * rows["power_measured_us"] / 1e6
        spinning: Mask = rows["activity_us"] > rows["time_us"] * self._waste.saturated_above
        spinning &= (rows["energy_joules"] > 0) & (rows["energy_joules"] <= most_joules)
        if spinning.any():
            spinning &= rows["power_measured_us"] >= rows["time_us"] * self._waste.min_coverage
            spinning &= rows["occupancy_us"] <= rows["occupancy_measured_us"] * _MOST_OCCUPANCY_WHEN_HUNG
            spinning &= rows["believed"] & ~rows["pooled"] & ~is_notable(rows["shared_us"], rows)
            spinning &= rows.text("status").is_in(Status.HELD) & rows.text("slice_profile").is_in(None)
        return spinning

    def _group_columns(self, rows: Frame) -> Frame:
        sound, activity_us, active_us = rows["believed"] & ~rows["pooled"], rows["activity_us"], rows["active_us"]
        working, hour_minute = rows["working"], rows["hour_minute"]
        # Work must last three minutes on end, since a reading of the previous or next holder can touch two.
        at_work = working & (working >> 1) & (working >> 2)
        can_tell = active_us >= rows["time_us"] / 3.6e9 * _ACTIVE_US_TO_TELL
        doubted_us = masked_time(rows["doubted_minutes"] & ~rows["frozen"], rows)
        frozen_us = masked_time(rows["frozen"], rows)
        columns = {
            "pricing_period": self._pricing_period_of(hour_minute),
            "hour_minute": hour_minute,
            **{name: rows[name].astype(np.int32) for name in PEAK_COLUMNS},
            # Doubted and frozen minutes were read, also where metering has taken them out of the measured time.
            "measured_us": np.minimum(rows["activity_measured_us"] + doubted_us + frozen_us, rows["time_us"]),
            "doubted_us": doubted_us,
            "frozen_us": frozen_us,
            "working_us": masked_time(working, rows),
            "active_us": active_us * sound,
            "sound_memory_us": rows["memory_measured_us"] * sound,
            "busiest": activity_us / np.maximum(active_us, 1) * can_tell,
            "first_minute": _first_minute(rows["minutes"], hour_minute),
            "stop_minute": _stop_minute(rows["minutes"], hour_minute),
            "first_work_minute": _first_minute(at_work, hour_minute),
            "stop_work_minute": _stop_minute(at_work, hour_minute + 2),
        }
        for signal in self._signals:
            # A counter that stays at 0 on a busy device is stuck.
            moves = sound & ~((rows[f"{signal}_us"] * 1000 < activity_us) & (active_us > 0))
            columns[f"sound_{signal}_us"] = rows[f"{signal}_measured_us"] * moves
            columns[f"{signal}_us"] = rows[f"{signal}_us"] * moves
        return rows.only((*self._keys, "time_us", "shared_us"), **columns)

    def _rows_to_judge(self, rows: Frame, *, at_work: bool) -> Frame:
        """Returns the masks of the rows that have something to judge, or with `at_work` those of the other rows."""
        idle, measured_us = rows["idle_minutes"], rows["activity_measured_us"]
        if not rows["on_card"].all():
            # A job table gives one figure for the whole job.
            is_low = (measured_us > 0) & (rows["activity_us"] / np.maximum(measured_us, 1) < self._waste.idle_below)
            idle = np.where(~rows["on_card"] & is_low, rows["minutes"], idle)
        masks = {"idle": idle, "hot": rows["hot_minutes"], "contended": rows["contended_minutes"]}
        rows["spinning"] = self._is_spinning(rows)
        has_minutes = rows["spinning"] | ((idle | masks["hot"] | masks["contended"] | rows["frozen"]) != 0)
        unheld = rows.text("status").is_in(Status.FREE, Status.UNKNOWN)
        chosen = np.flatnonzero((rows["minutes"] != 0) & ((unheld | rows["pooled"] | has_minutes) != at_work))
        names = ("group", "hour_minute", "time_us", "active_us", "minutes", "frozen", "working", "pooled", "spinning")
        masked = rows.take(chosen, names)
        masked["shared"] = is_notable(rows["shared_us"][chosen], masked)
        # Only the work of free devices is ever measured by row.
        masked["active_us"] = masked["active_us"] * unheld[chosen]
        for name, bits in masks.items():
            masked[name] = bits[chosen] & ~masked["frozen"]
        return masked


def pricing_period_of(starts_ms: Sequence[int], hour_ms: Ints) -> np.ndarray:
    """Returns each hour's pricing period, given the periods' starts and the end of the last."""
    period = np.searchsorted(np.array(starts_ms, np.int64), hour_ms, "right").astype(np.int32) - 1
    return np.where(period == len(starts_ms) - 1, OUTSIDE, period)


def _cluster_hours(rows: Frame) -> Frame:
    time_us, measured_us, status = rows["time_us"], rows["activity_measured_us"], rows.text("status")
    sound, in_service = rows["on_card"] & rows["believed"], ~status.is_in(Status.UNAVAILABLE)
    # A card's free rest, outside its slices, has no reading and can do no work.
    rest = status.is_in(Status.FREE) & rows.text("slice_profile").is_in(None) & (measured_us == 0)
    rest &= (rows["power_measured_us"] > 0) & (time_us < np.bitwise_count(rows["minutes"]) * np.int64(55_000_000))
    hours = rows.only(
        ("cluster_id", "hour_ms", "time_us", "minutes"),
        sound_us=np.where(rest, time_us, measured_us) * sound,
        activity_us=rows["activity_us"] * sound,
    )
    return (hours if in_service.all() else hours.take(in_service)).aggregate(["cluster_id", "hour_ms"], _CLUSTER_HOURS)[
        0
    ]


def is_notable(part_us: Ints, rows: Frame) -> Mask:
    """Says whether a part is over a tenth of each row's time.

    Labels lag, so most rows have a pooled or shared moment.
    """
    notable: Mask = part_us * 10 > rows["time_us"]
    return notable


def masked_time(bits: Ints, rows: Frame) -> Ints:
    """Returns the part of each row's time that falls in the minutes of its mask."""
    # Dividing is slow, and most rows have all of their minutes in the mask, or none.
    time_us: Ints = rows["time_us"] * (bits != 0)
    some = np.flatnonzero((bits != 0) & (bits != rows["minutes"]))
    time_us[some] = time_us[some] * np.bitwise_count(bits[some]) // np.bitwise_count(rows["minutes"][some])
    return time_us


def _first_minute(bits: Ints, hour_minute: Ints) -> Ints:
    return np.where(bits != 0, hour_minute + np.bitwise_count((bits & -bits) - 1), NEVER)


def _stop_minute(bits: Ints, hour_minute: Ints) -> Ints:
    # Without the bit below the highest, a float cannot round up to the next power of two.
    stop: Ints = (hour_minute + np.frexp(bits & ~(bits >> 1))[1]) * (bits != 0)
    return stop
