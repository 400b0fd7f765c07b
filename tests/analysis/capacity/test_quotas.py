import pytest

from gpuledger import InputError
from tests.analysis.capacity.fleets import codes, plan
from tests.scenario import A100, DAY, HOUR, MINUTE, Recording, Sacct


def test_use_against_a_quota_is_concurrent(books):
    records = Sacct().run(1, 0, 2 * HOUR, 4, account="x").run(2, HOUR, HOUR + 15 * MINUTE, 2, account="y")
    books.configure('team = [{ name = "t", match = { account = ["x", "y"] } }]\nquota = [{ team = "t", gpus = 4 }]')
    report = plan(books.ingest(records.run(3, 0, HOUR, 8, account="z")))
    (use,) = report.quotas
    assert (use.peak_held_gpus, use.mean_held_gpus, use.use_ratio) == (6, 8.5 / 4, 8.5 / 16)
    assert (use.hours_at_quota, use.hours_over_quota, use.over_quota_gpu_hours) == (2, 0.25, 0.5)
    assert "over_quota" in codes(report)


def test_quotas_and_teams_are_dated(books):
    books.ingest(Sacct().run(1, 0, 3 * DAY, 4, account="x").run(2, 0, HOUR)).configure(
        'team = [{ name = "t", match = { account = "x" }, until = 2026-11-04 }]\n'
        'quota = [{ team = "t", gpus = 2, from = 2026-11-03 }, { team = "t", gpus = 8 }]'
    )
    (use,) = plan(books, 72).quotas
    assert (use.quota_gpus, use.hours_over_quota, use.use_ratio) == (2, 24, pytest.approx(8 / 12))


def test_a_quota_of_one_model_for_a_team_named_by_a_label(books):
    recording = Recording().gpu(0, 0, HOUR).gpu(1, 0, HOUR, node="n2", model=A100)
    recording.pod("a/p", 0, HOUR, labels={"team": "t"}).pod("a/q", 0, 1800, node="n2", labels={"team": "t"})
    books.ingest(recording).configure(
        'team = [{ name_from = "label:team" }]\n'
        'quota = [{ team = "t", gpus = 1, gpu_model = "*a100*" }, { team = "idle", gpus = 1 }]'
    )
    uses = plan(books, 1).quotas
    assert [(use.team, use.peak_held_gpus, use.use_ratio) for use in uses] == [("t", 1, 0.5), ("idle", 0, 0)]


def test_a_negative_quota_is_refused(books):
    with pytest.raises(InputError, match="gpus"):
        plan(books.configure('quota = [{ team = "t", gpus = -1 }]'))


def test_pods_that_no_rule_tells_apart_all_count_for_their_team(books):
    recording = Recording()
    for card, project in enumerate(("cv-1", "cv-2", "nlp", None)):
        recording.gpu(card, 0, HOUR).pod(f"a/p{card}", 0, HOUR, labels=project and {"project": project})
    books.ingest(recording).configure(
        'team = [{ name = "t", match = { "label:project" = "cv-*" } }]\n'
        'quota = [{ team = "t", gpus = 2 }, { team = "a", gpus = 4 }]'
    )
    assert [(use.team, use.peak_held_gpus) for use in plan(books, 1).quotas] == [("t", 2), ("a", 2)]
