"""The simulated schedulers keep their own rules, and the ledger finds the waits and preemptions of Kueue's cluster."""

from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from gpuledger import Ledger, Period
from gpuledger.simulator import SchedulerSpec, simulate_scheduler, write_api_reply
from tests.simulator.holdings import holdings_of

START, END = datetime(2025, 3, 3, tzinfo=UTC), datetime(2025, 3, 3, 6, tzinfo=UTC)


@pytest.mark.parametrize("scheduler", ["kai", "hami", "volcano", "kueue"])
def test_no_card_is_given_out_more_than_once(scheduler):
    holdings = list(holdings_of(simulate_scheduler(SchedulerSpec(START, 6, scheduler))))
    fullest = Counter()
    for held in holdings:
        beside = [one for one in holdings if one.card == held.card and one.start_ms <= held.start_ms < one.end_ms]
        assert sum(one.share for one in beside) <= 1 + 1e-9
        fullest[held.card] = max(fullest[held.card], len(beside))
    assert (max(fullest.values()) > 1) == (scheduler != "kueue")


def test_the_ledger_finds_kueues_preemptions_and_borrowing_and_leaves_out_followers(tmp_path):
    cluster = simulate_scheduler(SchedulerSpec(START, 6, "kueue"))
    series = list(cluster.series())
    series += [
        replace(one, labels=one.labels | {"replica_role": "follower"}, values=one.values + 5)
        for one in series
        if "replica_role" in one.labels
    ]
    write_api_reply(series, tmp_path / "kueue.json")
    ledger, period, story = Ledger(tmp_path / "ledger"), Period(start=START, end=END), cluster.story
    ledger.ingest(tmp_path / "kueue.json")

    # Without the API server, only a Job's readmission shows that it was preempted.
    lost = [pod for job in story.jobs for run in job.runs[:-1] for pod in run]
    totals = ledger.queue(period).totals
    assert (totals["started"], totals["preempted"]) == (len(story.tenants), len(lost))
    assert lost
    lost_hours = sum(len(pod.cards) * (pod.ended - pod.scheduled) for pod in lost) / 3600
    assert totals["preempted_gpu_hours"] == pytest.approx(lost_hours, rel=0.001)
    longest = max(end - start for job in story.jobs for start, end in job.waits[: len(job.runs)])
    assert totals["wait_max_seconds"] == pytest.approx(longest, abs=1)

    borrowed = Counter()
    for queue, quota in story.quotas.items():
        own = [pod for pod in story.tenants if pod.namespace == queue]
        for second in range(0, 6 * 3600, 60):
            borrowed[queue] += max(0, sum(len(p.cards) for p in own if p.scheduled <= second < p.ended) - quota) / 60
    found = {row["queue"]: row["borrowed_gpu_hours"] for row in ledger.capacity(period).to_dict()["queues"]}
    assert found == pytest.approx(borrowed, abs=0.15)
    assert borrowed.total() > 1
