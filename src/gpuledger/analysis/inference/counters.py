"""Reads the hourly token sums around one month, and adds them up by pod and by caller."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.analysis.inference.tokens import Tokens
from gpuledger.billing.pricing.token_hours import token_hours
from gpuledger.core import times
from gpuledger.core.times import DAY_MS, HOUR_MS, Interval
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.store import Snapshot
from gpuledger.model.counters import LAYERS, OUTSIDE, PREFILL, UNKNOWN
from gpuledger.model.readings import Ints
from gpuledger.model.settings.schema import Settings

# The cluster's id, and the pod's namespace and name.
PodName = tuple[int, str, str]
_POD = ["cluster", "namespace", "pod"]
_SUMS = ["input_tokens", "output_tokens", "cached_tokens", "requests", "prefill_seconds", "decode_seconds"]


class CallerSum(NamedTuple):
    start_ms: int
    model: str
    caller: str | None
    tokens: Tokens


def months_with_counters(snapshot: Snapshot, settings: Settings, during: Interval) -> list[Interval]:
    """Returns the period's part of each month that has token counters. It reads only the catalog."""
    days = times.union(entry.interval for entry in snapshot.catalog.files(FileKind.TOKENS))
    months = {month for interval in days for month in times.months_over(*interval, settings.zone)}
    return [(max(one[0], during[0]), min(one[1], during[1])) for one in sorted(months) if times.overlap_ms(one, during)]


def list_namespaces(snapshot: Snapshot, settings: Settings, during: Interval) -> list[str]:
    """Returns the namespaces in which some pod has counters."""
    names: list[str] = pc.unique(token_hours(snapshot, settings, during).served["namespace"]).to_pylist()
    return names


class Counters:
    """The sums of the month that a period lies in.

    They reach a day into the months on either side, because a pod that is starting or ending has no counters of its
    own time to say which model it is for.
    """

    def __init__(self, snapshot: Snapshot, settings: Settings, period: Interval) -> None:
        month = times.month_interval(times.local_date(period[0], settings.zone), settings.zone)
        self.during = month[0] - DAY_MS, month[1] + DAY_MS
        self._cluster_ids = {name: cluster_id for cluster_id, name in snapshot.catalog.clusters().items()}
        served, self._called = token_hours(snapshot, settings, self.during)
        self._served = _name_unknown_models(served, settings)

    @cached_property
    def pods(self) -> dict[PodName, dict[str, Interval]]:
        """For each pod and each of its models, the first and the last hour in which it was read."""
        pods: dict[PodName, dict[str, Interval]] = defaultdict(dict)
        edges = [("hour_ms", "min"), ("hour_ms", "max")]
        for pod, model, first_ms, last_ms in self._sum_pods(self._served, ["model"], edges):
            pods[pod][model] = first_ms, last_ms
        return dict(pods)

    def sum_by_pod(
        self, edges_ms: Sequence[int], stand_ins: Mapping[PodName, PodName] | None = None
    ) -> dict[tuple[PodName, str, int], Tokens]:
        """Returns the tokens of each pod and model, in each of the steps that the edges mark off.

        A pod that has a stand-in, which must be of the same namespace, counts under that name.
        """
        table = _in_steps(self._served, edges_ms)
        if stand_ins:
            pods, number = self._number_pods(table)
            names = pa.array([stand_ins.get(pod, pod)[2] for pod in pods], pa.string())
            table = table.drop_columns("pod").append_column("pod", names.take(number))
        rows = self._sum_pods(table, ["model", "step_ms"], [(name, "sum") for name in _SUMS])
        return {(pod, model, step_ms): _tokens_of(*sums) for pod, model, step_ms, *sums in rows}

    def sum_time_read(self, edges_ms: Sequence[int]) -> dict[PodName, Ints]:
        """Returns the milliseconds for which each pod's counters were read in each step."""
        hours = self._served.group_by([*_POD, "hour_ms"], use_threads=False).aggregate([("seen_seconds", "max")])
        hours = _in_steps(hours, edges_ms)
        pods, number = self._number_pods(hours)
        seconds = np.zeros((len(pods), len(edges_ms) - 1))
        step = np.searchsorted(edges_ms, hours["step_ms"].to_numpy())
        np.add.at(seconds, (number, step), hours["seen_seconds_max"].to_numpy())
        return dict(zip(pods, np.rint(seconds * 1000).astype(np.int64), strict=True))

    def list_hours(self, pods: Collection[PodName]) -> dict[PodName, list[tuple[int, str, Tokens]]]:
        """Returns each hour of each model of these pods."""
        own = self._served.filter(pc.is_in(self._served["pod"], pa.array([pod[2] for pod in pods], pa.string())))
        hours = defaultdict(list)
        for pod, hour_ms, model, *sums in self._sum_pods(own, ["hour_ms", "model"], [(name, "sum") for name in _SUMS]):
            hours[pod].append((hour_ms, model, _tokens_of(*sums)))
        return hours

    def read_quiet_hours(self) -> dict[tuple[int, str, str, int], dict[PodName, int]]:
        """Returns the hours in which no counter of a model rose in a namespace, with how long each pod was read.

        A key is the cluster's id, the namespace, the model and the hour.
        """
        rose = sum(self._served[name].to_numpy() for name in _SUMS) > 0
        keys = ["cluster", "namespace", "model", "hour_ms"]
        hours = self._served.append_column("rose", pa.array(rose)).group_by(keys, use_threads=False)
        listed = hours.aggregate([("rose", "any"), ("pod", "list"), ("seen_seconds", "list")])
        quiet: dict[tuple[int, str, str, int], dict[PodName, int]] = {}
        for row in listed.filter(pc.invert(listed["rose_any"])).to_pylist():
            place = self._cluster_ids[row["cluster"]], row["namespace"]
            # In this order, a pod that has several rows keeps the longest.
            read = sorted(zip(row["seen_seconds_list"], row["pod_list"], strict=True))
            quiet[*place, row["model"], row["hour_ms"]] = {
                (*place, pod): min(round(seconds * 1000), HOUR_MS) for seconds, pod in read
            }
        return quiet

    def list_own_models_called(self, during: Interval) -> set[str]:
        """Returns a gateway's names of the models that were called, without those of outside providers."""
        calls = _in_steps(self._called, during)
        return {model for model, role in _aggregate(calls, ["model", "role"], []) if role != OUTSIDE}

    def list_models_without_decode(self, during: Interval) -> set[str]:
        """Returns the models that have counters of prefill pods alone. Decode pods alone would be nothing unusual."""
        roles: dict[str, set[str]] = defaultdict(set)
        for model, role in _aggregate(_in_steps(self._served, during), ["model", "role"], []):
            roles[model].add(role)
        return {model for model, own in roles.items() if own == {PREFILL}}

    def sum_by_caller(self, edges_ms: Sequence[int], model_of: Callable[[str], str]) -> list[CallerSum]:
        """Returns the calls in each step, by the model that `model_of` gives for each name."""
        calls = _in_steps(self._called, edges_ms)
        names = pc.unique(calls["model"])
        models = pa.array([model_of(name) for name in names.to_pylist()], pa.string())
        calls = calls.drop_columns("model").append_column("model", models.take(pc.index_in(calls["model"], names)))
        rows = _aggregate(_keep_one_layer(calls), ["step_ms", "model", "caller"], [(name, "sum") for name in _SUMS])
        found = (CallerSum(at_ms, model, caller or None, _tokens_of(*sums)) for at_ms, model, caller, *sums in rows)
        return sorted(found, key=lambda one: (one.start_ms, one.model, one.caller or ""))

    def _number_pods(self, table: pa.Table) -> tuple[list[PodName], Ints]:
        """Returns the table's pods, and each row's position among them."""
        joined = pc.binary_join_element_wise(*(table[name] for name in _POD), "\0")
        distinct = pc.unique(joined)
        names = (one.split("\0", 2) for one in distinct.to_pylist())
        pods = [(self._cluster_ids[cluster], namespace, pod) for cluster, namespace, pod in names]
        return pods, pc.index_in(joined, distinct).to_numpy()

    def _sum_pods(self, table: pa.Table, keys: list[str], sums: list[tuple[str, str]]) -> Iterator[tuple[Any, ...]]:
        for cluster, namespace, pod, *rest in _aggregate(table, [*_POD, *keys], sums):
            yield (self._cluster_ids[cluster], namespace, pod), *rest


def _aggregate(table: pa.Table, keys: list[str], sums: list[tuple[str, str]]) -> Iterator[tuple[Any, ...]]:
    summed = table.group_by(keys, use_threads=False).aggregate(sums)
    return zip(*(summed[name].to_pylist() for name in (*keys, *map("_".join, sums))), strict=True)


def _in_steps(table: pa.Table, edges_ms: Sequence[int]) -> pa.Table:
    """Returns the rows between the first edge and the last, with the start of each one's step as `step_ms`."""
    hours_ms = table["hour_ms"].to_numpy()
    starts_ms = np.array(edges_ms)[np.searchsorted(edges_ms, hours_ms, "right") - 1]
    is_inside = (edges_ms[0] <= hours_ms) & (hours_ms < edges_ms[-1])
    table = table.append_column("step_ms", pa.array(starts_ms))
    return table if is_inside.all() else table.filter(is_inside)


def _tokens_of(input_: int, output: int, cached: int, requests: int, prefill: float, decode: float) -> Tokens:
    return Tokens(input_, output, cached, requests, round(prefill * 1000), round(decode * 1000))


def _name_unknown_models(served: pa.Table, settings: Settings) -> pa.Table:
    """Gives counters that name no model that of the first entry in the settings whose `pods` fit."""
    globs = [(glob, entry.name) for entry in settings.inference.model for glob in entry.pods]
    if not globs:
        return served
    pods = pc.binary_join_element_wise(served["namespace"], served["pod"], "/")
    distinct = pc.unique(pods)
    named = [next((name for glob, name in globs if fnmatchcase(pod, glob)), UNKNOWN) for pod in distinct.to_pylist()]
    by_settings = pa.array(named, pa.string()).take(pc.index_in(pods, distinct))
    models = pc.if_else(pc.equal(served["model"], UNKNOWN), by_settings, served["model"])
    return served.drop_columns("model").append_column("model", models)


def _keep_one_layer(calls: pa.Table) -> pa.Table:
    """Keeps, for each model and hour, the outermost layer that names callers, or else the outermost one.

    A gateway and a router count the same request. Where they have different names for the model, that shows only
    once the names are resolved.
    """
    if len(pc.unique(calls["layer"])) < 2:
        return calls
    model = pc.index_in(calls["model"], pc.unique(calls["model"])).to_numpy().astype(np.int64)
    hours, hour = np.unique(calls["hour_ms"].to_numpy(), return_inverse=True)
    group, layer = model * len(hours) + hour, pc.index_in(calls["layer"], pa.array(LAYERS)).to_numpy()
    has_tokens = calls["input_tokens"].to_numpy() + calls["output_tokens"].to_numpy() > 0
    names_caller = has_tokens & pc.not_equal(calls["caller"], "").to_numpy()
    best = np.zeros(group.max() + 1, np.int64)
    np.maximum.at(best, group, np.where(names_caller, layer + len(LAYERS), layer))
    return calls.filter(best[group] % len(LAYERS) == layer)
