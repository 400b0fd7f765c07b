"""The cases of the days last month in which the demo's idle policy was enforced, on trial.

They are over, and name no lever, so nothing that is done with the demo's ledger can reach a real scheduler.
"""

from collections.abc import Iterator
from itertools import islice

from gpuledger.actions.protocols import Due
from gpuledger.actions.records import new_case, with_step
from gpuledger.core.formatting import duration
from gpuledger.core.times import SECOND_MS, rfc3339
from gpuledger.demo_site.site import KUBERNETES_CLUSTER, DemoSite
from gpuledger.model.cases import Case, Change, Member, Subject
from gpuledger.model.settings.sections.actions import Policy
from gpuledger.simulator.teams import Notebooks

_MOST_CASES = 3


def stopped_notebooks(site: DemoSite, policy: Policy) -> list[Case]:
    """Returns cases for last month's first notebooks that ended after they had been idle for the policy's time."""
    return list(islice(_find_cases(site, policy), _MOST_CASES))


def _find_cases(site: DemoSite, policy: Policy) -> Iterator[Case]:
    start_ms, last_ms = site.day_ms(site.last_month, 1), site.day_ms(site.last_month, 28)
    for pod in site.training.world.schedule.pods:
        end_ms = site.at_ms(pod.ended)
        idle_ms, warned_ms = end_ms - policy.act_after_ms, end_ms - policy.grace_ms
        if not start_ms <= idle_ms < last_ms or not isinstance(pod.submission.pattern, Notebooks):
            continue
        readings = site.training.series(idle_ms, end_ms, ["DCGM_FI_DEV_GPU_UTIL"])
        if any(one.values.any() for one in readings if pod.name in one.labels.values()):
            continue
        owner, team = pod.submission.owners[-1], pod.namespace
        subject = Subject(
            kind=owner.kind,
            cluster=KUBERNETES_CLUSTER,
            namespace=pod.namespace,
            name=owner.name,
            members=(Member(pod.name, pod.uid),),
            team=team,
            gpus=1,
        )
        reason = f"{subject.title} has left its GPU idle for at least {duration(policy.warn_after_ms / SECOND_MS)}."
        evidence = {"idle_from": rfc3339(idle_ms), "idle_until": rfc3339(end_ms)}
        due = Due(policy=policy, subject=subject, reason=reason, since_ms=idle_ms, seen_ms=warned_ms, evidence=evidence)
        warned = with_step(new_case(due, warned_ms), warned_ms, "warn", f"Warned {team}.", warned_ms=warned_ms)
        change = Change(lever="simulated", action="stop it", undo=None)
        yield with_step(
            warned, end_ms, "act", "Stopped it.", stage="applied", change=change, applied_ms=end_ms, is_over=True
        )
