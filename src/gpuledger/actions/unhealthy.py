"""The policy that takes a node out of service on a fresh fault, and returns it once a test has shown it to be sound.

Only a passed certification returns a node. A reboot, a quiet agent or a recorded repair does not, since none of them
shows that the hardware works.
"""

from collections.abc import Sequence
from functools import cached_property

from gpuledger.actions.fleet_size import NodeSizes
from gpuledger.actions.matching import keys_of, policy_for
from gpuledger.actions.protocols import Due, Survey
from gpuledger.actions.recovery import critical_faults, name_faults, recovery_of
from gpuledger.actions.surveys import usual_lag_ms
from gpuledger.analysis.reliability.health import read_health
from gpuledger.billing.pricing.lookup.node_labels import NodeLabels
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.core.formatting import moment
from gpuledger.core.times import FOREVER_MS, Interval, parse_duration_ms, rfc3339, to_datetime, to_ms
from gpuledger.model.cases import NODE, Case, Subject
from gpuledger.model.keys import NODE_LABEL_PREFIX
from gpuledger.model.results.faults import Fault, NodeHealth
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.actions import Policy


class NodePolicies:
    lifts = True
    # A round that enforces such a policy begins by reading them.
    needs_newest_readings = False

    def usage_needed(
        self, settings: Settings, policies: Sequence[Policy], cases: Sequence[Case], now_ms: int
    ) -> Sequence[Interval]:
        return []

    def survey(self, biller: Biller, policies: Sequence[Policy], cases: Sequence[Case], is_last_check: bool) -> Survey:
        return _NodeSurvey(biller, policies).result(cases)


class _NodeSurvey:
    def __init__(self, biller: Biller, policies: Sequence[Policy]) -> None:
        self._snapshot, self._policies = biller.snapshot, policies
        self._settings, self._now_ms = settings, now_ms = biller.pricing.settings, biller.pricing.now_ms
        self._nodes = {(one.cluster, one.node): one for one in read_health(biller.snapshot, settings, now_ms).nodes}
        self._labels = NodeLabels(biller.snapshot, settings.zone, settings.telemetry.max_gap_ms)

    def result(self, cases: Sequence[Case]) -> Survey:
        unfit = (node for node in self._nodes.values() if _open_faults(node))
        due = {(one.cluster, one.node): self._describe(one, policy) for one in unfit if (policy := self._choose(one))}
        over, waiting = dict[str, str](), dict[str, str]()
        for case in cases:
            node = self._nodes.get(place := (case.subject.cluster, case.subject.name))
            if case.stage == "applied":
                recovery = recovery_of(case, node, self._settings)
                (over if recovery.passed_ms else waiting)[case.id] = recovery.detail
            elif place not in due:
                over[case.id] = "Its faults are over, or no policy is for it any more."
            elif node and case.undone_ms and any(to_ms(one.struck) > case.undone_ms for one in _open_faults(node)):
                # Whoever returned the node knew of the faults that it had then, and not that one would come back.
                over[case.id] = "It has a new fault, or its fault has come back."
        return Survey(list(due.values()), over, waiting=waiting)

    def _choose(self, node: NodeHealth) -> Policy | None:
        labels = (key for key in keys_of(self._policies) if key.startswith(NODE_LABEL_PREFIX))
        values = {key: self._labels.value(node.cluster, node.node, key, self._now_ms) for key in labels}
        return policy_for(self._policies, [values | {"cluster": node.cluster, "node": node.node}])

    def _describe(self, node: NodeHealth, policy: Policy) -> Due:
        faults = _open_faults(node)
        seen_ms = max(to_ms(fault.last_seen) for fault in faults)
        fresh_ms = parse_duration_ms(self._settings.actions.verdict_within)
        # For a policy that is not enforced, no round reads the newest minutes.
        good_until_ms = seen_ms + fresh_ms + (0 if policy.enforce else usual_lag_ms(self._settings))
        if any(fault.source == "certification" for fault in faults):
            good_until_ms = FOREVER_MS
        stale = f"That was last confirmed at {moment(to_datetime(seen_ms), self._settings.timezone)}, too long ago."
        evidence = [
            f"{one.cause} on {one.gpu or 'the node'}, since {rfc3339(to_ms(one.start))} ({one.source}, fault {one.id})"
            for one in faults
        ]
        gpus = self._sizes.size_of(node.cluster, node.node, node.gpus)
        return Due(
            policy=policy,
            subject=Subject(kind=NODE, cluster=node.cluster, name=node.node, gpus=gpus),
            reason=f"The node {node.node} is unfit for work: {name_faults(faults)}.",
            since_ms=min(to_ms(fault.start) for fault in faults),
            seen_ms=self._now_ms,
            good_until_ms=good_until_ms,
            evidence={"faults": evidence, "confirmed": rfc3339(seen_ms)},
            held_back=stale if self._now_ms > good_until_ms else None,
        )

    @cached_property
    def _sizes(self) -> NodeSizes:
        return NodeSizes(self._snapshot, self._settings, self._now_ms)


def _open_faults(node: NodeHealth) -> list[Fault]:
    return [fault for fault in critical_faults(node) if fault.end is None]
