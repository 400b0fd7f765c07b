"""Groups usage for the waste checks.

An *assignment* is one holder, or one status such as free, on one device. A *pricing period* is a time in which teams
and prices do not change. A *usage group* is the usage of one assignment in one pricing period.
"""

from collections.abc import Collection, Mapping
from functools import cache

import numpy as np

from gpuledger.analysis.waste.minute_runs import reduce_by_group, sum_by_group
from gpuledger.analysis.waste.payers import Payer, Payers
from gpuledger.analysis.waste.scan import ASSIGNMENT_COLUMNS, NEVER, OUTSIDE, is_notable
from gpuledger.billing.pricing.lookup.attributes import WorkloadId
from gpuledger.core.times import MINUTE_MS
from gpuledger.ledger.query.frames import Frame, examples_of
from gpuledger.model.readings import Floats, Ints, Mask
from gpuledger.model.usage import Status

MINUTE_US = MINUTE_MS * 1000


def _numbers(groups: Frame, *keys: str) -> np.ndarray:
    return groups.number_groups(keys)[0].astype(np.int32)


class UsageGroups:
    """All usage groups, as arrays with one element for each group.

    A figure whose name starts with `holder_` is taken over all groups of the same workload.
    """

    def __init__(self, groups: Frame, payers: Payers, clusters: Mapping[int, str]) -> None:
        self._groups, self._clusters = groups, clusters
        self._texts = cache(lambda name: (groups.text(name).values.to_pylist(), groups.text(name).codes))
        self.payers, self.payer = payers.assign_to(groups)
        node, gpu, status = map(groups.text, ("node", "gpu", "status"))
        self.assignment = _numbers(groups, *ASSIGNMENT_COLUMNS, *payers.keys)
        self.card = _numbers(groups, "cluster_id", "gpu")
        hosts = groups.only(["cluster_id"], host=np.where(node.is_in(None), -1 - gpu.codes, node.codes))
        self.node = _numbers(hosts, "cluster_id", "host")
        self.holder = _numbers(groups, "cluster_id", "namespace", "workload", "uid")
        self.held, self.free, self.unknown = (status.is_in(one) for one in (Status.HELD, Status.FREE, Status.UNKNOWN))
        self.on_card: Mask = ~gpu.is_in(None)
        self.on_slice: Mask = ~groups.text("slice_profile").is_in(None, "")
        self.in_period: Mask = self["pricing_period"] != OUTSIDE
        self.wanted: Mask = np.array([payer.wanted for payer in self.payers])[self.payer]
        self.priced: Mask = np.array([payer.price is not None for payer in self.payers])[self.payer]
        self.shared = is_notable(groups["shared_us"], groups)
        self.busiest: Floats = groups["busiest"]
        self.holder_first_minute, self.holder_first_work_minute = (
            reduce_by_group(np.minimum, self[name], self.holder, NEVER)
            for name in ("first_minute", "first_work_minute")
        )
        self.holder_stop_minute, self.holder_stop_work_minute = (
            reduce_by_group(np.maximum, self[name], self.holder) for name in ("stop_minute", "stop_work_minute")
        )
        first_of_cluster = reduce_by_group(np.minimum, self["first_minute"], self["cluster_id"], NEVER)
        self.start_is_seen: Mask = self.holder_first_minute > first_of_cluster
        last_of_cluster = reduce_by_group(np.maximum, self["stop_minute"], self["cluster_id"])
        # Sources are read at different instants, so the data of what still runs ends a minute or two apart.
        self.end_is_seen: Mask = self.holder_stop_minute < last_of_cluster - 2
        self.holder_us = self.of_holder(self["time_us"])
        self.holder_gpus: Floats = (
            self.holder_us / np.maximum(self.holder_stop_minute - self.holder_first_minute, 1) / MINUTE_US
        )
        self.assignment_us = sum_by_group(self["time_us"], self.assignment)
        longest_us = reduce_by_group(np.maximum, self.assignment_us, self.holder)
        self.fleeting: Mask = self.assignment_us < np.minimum(longest_us // 20, 5 * MINUTE_US)
        """Whether the assignment is too short to judge.

        Until its label appears, a holder is placed on any free card.
        """
        self.hardware_number, count = groups.number_groups(("cluster_id", "gpu_model"))
        examples = examples_of(self.hardware_number, count)
        self.hardware = [(self.cluster(group), self.text("gpu_model", group) or "") for group in examples]
        """The distinct pairs of a cluster and a GPU model, which `hardware_number` indexes."""
        self.counted_us: Ints = np.zeros(len(groups), np.int64)
        """The time of each group that findings have counted so far."""
        self.resized: Mask = np.zeros(len(groups), bool)
        """Whether a finding has already proposed another device for the group."""

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, column: str) -> Ints:
        return self._groups[column]

    def teams(self) -> tuple[list[str], Ints]:
        """Returns the teams' names, and each group's index among them, which is valid for held groups in the period."""
        teams = sorted({payer.team for payer in self.payers if payer.team})
        number = {team: position for position, team in enumerate(teams)}
        return teams, np.array([number.get(payer.team or "", 0) for payer in self.payers])[self.payer]

    def payers_of(self, groups: Ints) -> list[Payer]:
        return [self.payers[number] for number in np.flatnonzero(np.bincount(self.payer[groups])).tolist()]

    def of_holder(self, values: np.ndarray) -> Ints:
        """Returns, for each group, the sum of the values over all groups of its workload."""
        return sum_by_group(values, self.holder)

    def is_named(self, workloads: Collection[str]) -> Mask:
        return self._groups.text("workload").is_in(*workloads)

    def text(self, column: str, group: int) -> str | None:
        values, codes = self._texts(column)
        return values[codes.item(group)] or None

    def texts(self, column: str, groups: Ints) -> list[str]:
        """Returns the distinct values that the groups have in a text column, in order."""
        values, codes = self._texts(column)
        own = codes[groups] if len(groups) <= len(values) else np.flatnonzero(np.bincount(codes[groups]))
        return sorted(filter(None, map(values.__getitem__, set(own.tolist()))))

    def cluster(self, group: int) -> str:
        return self._clusters[self["cluster_id"].item(group)]

    def workload(self, group: int) -> str:
        """Returns the name of the group's workload, in the form that `gpuledger job` takes."""
        return "/".join(filter(None, (self.text("namespace", group), self.text("workload", group))))

    def workload_id(self, group: int) -> WorkloadId:
        namespace, name, uid = (self.text(column, group) or "" for column in ("namespace", "workload", "uid"))
        return int(self["cluster_id"][group]), namespace, name, uid

    def host(self, group: int) -> str:
        return self.text("node", group) or self.text("gpu", group) or "an unnamed node"
