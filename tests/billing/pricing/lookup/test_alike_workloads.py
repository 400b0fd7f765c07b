"""Workloads that are summed as one give what each of them would give by itself."""

import random
from collections import Counter

import pytest

from tests.scenario import HOUR, Books, Recording, Sacct

RULES = """
[[rate]]
per_gpu_hour = 1
[[team]]
name = "space"
match = { "label:project" = ["apollo", "gemini"] }
[[team]]
name = "failing"
match = { state = ["FAILED"] }
"""
PROJECTS = "apollo", "gemini", "other", None


def team_of(project, default):
    return "space" if project in ("apollo", "gemini") else default


def make_pods(rng):
    """Each pod has a label or none in each of two hours. Only the namespace `inherits` has the label too."""
    pods, hours = Recording(), Counter()
    pods.series("kube_namespace_labels", {"namespace": "inherits", "label_project": "apollo"}, 1, 0, 2 * HOUR)
    for number in range(16):
        namespace, first = rng.choice(["inherits", "plain"]), rng.choice(PROJECTS)
        for start, project in ((0, first), (HOUR, rng.choice([first, rng.choice(PROJECTS)]))):
            labels = {"app": f"app-{number}"} | ({"project": project} if project else {})
            pods.pod(f"{namespace}/p{number}", 0, 2 * HOUR, seen=[(start, start + HOUR)], labels=labels)
            project = project or ("apollo" if namespace == "inherits" else None)
            hours[team_of(project, namespace), project] += 1
    return pods, hours


def make_runs(rng):
    """Each run is an array task, whose labels name it by either of its ids."""
    runs, cards, hours = Sacct(), Recording(), Counter()
    for number in range(16):
        name, raw, project, state = f"1_{number}", 100 + number, rng.choice(PROJECTS), rng.choice(["FAILED", None])
        runs.run(name, 0, HOUR, raw=raw, state=state, nodes="s1")
        labels = {"hpc_job": rng.choice([name, raw])} | ({"project": project} if project else {})
        cards.gpu(number, 0, HOUR, node="s1", step=120, **labels)
        hours[team_of(project, "failing" if state else "a"), project] += 1
    return runs, cards, hours


@pytest.mark.parametrize("seed", range(3))
def test_each_hour_goes_by_the_label_that_its_workload_had_then(tmp_path, seed):
    rng = random.Random(seed)
    (pods, of_pods), (runs, cards, of_runs) = make_pods(rng), make_runs(rng)
    books = Books(tmp_path, RULES).ingest(pods, cluster="cloud").ingest(runs, cards, cluster="hpc")
    expected, by_team = of_pods + of_runs, Counter()
    for (team, _), hours in expected.items():
        by_team[team] += hours

    assert books.held() == by_team
    # A filter on the workload keeps the workloads apart.
    for where in ([], ["workload!=nothing"]):
        rows = books.report(by="team,label:project", where=where).rows
        assert {(row["team"], row["label:project"]): row["held_gpu_hours"] for row in rows} == expected


@pytest.mark.parametrize("seed", range(3))
def test_each_hour_goes_by_the_owner_that_its_pod_had_then(tmp_path, seed):
    """A pod's owner is its Job, the CronJob of that Job, or the JobSet that a label names for some of the time."""
    rng, pods, expected = random.Random(seed), Recording(), Counter()
    for number in range(16):
        job, has_cron_job = rng.choice([None, f"j{number}", f"j{number}"]), rng.random() < 0.4
        if job and has_cron_job:
            owned = {"namespace": "a", "job_name": job, "owner_kind": "CronJob", "owner_name": "nightly"}
            pods.series("kube_job_owner", owned | {"owner_is_controller": "true"}, 1, 0, 2 * HOUR)
        for start in (0, HOUR):
            is_in_set = bool(job) and not has_cron_job and rng.random() < 0.5
            labels = {"app": f"app-{number}"} | ({"jobset_sigs_k8s_io_jobset_name": "set"} if is_in_set else {})
            made_by = {"created_by_kind": "Job", "created_by_name": job} if job else {}
            pods.pod(f"a/p{number}", 0, 2 * HOUR, seen=[(start, start + HOUR)], labels=labels, **made_by)
            owner = job and ("CronJob/nightly" if has_cron_job else "JobSet/set" if is_in_set else f"Job/{job}")
            expected[owner] += 1
    books = Books(tmp_path, '[[team]]\nname = "batch"\nmatch = { owner = ["CronJob/*", "Job/j1*"] }').ingest(pods)
    in_batch = sum(hours for owner, hours in expected.items() if owner and owner.startswith(("CronJob/", "Job/j1")))

    assert books.held() == {"batch": in_batch, "a": 32 - in_batch}
    assert books.held("owner") == books.held("owner", where="workload!=nothing") == expected


@pytest.mark.parametrize("seed", range(3))
def test_users_and_queues_are_the_same_as_when_each_pod_is_kept_apart(tmp_path, seed):
    """Several labels can give each. Some pods change them, and one namespace names a user too."""
    rng, pods = random.Random(seed), Recording()
    pods.series("kube_namespace_labels", {"namespace": "named", "label_who": "ann"}, 1, 0, 2 * HOUR)
    names = "who", "hub_jupyter_org_username", "kueue_x_k8s_io_queue_name", "runai_queue"
    for number in range(40):
        namespace, labels = rng.choice(["named", "plain"]), {}
        for start in (0, HOUR):
            if not start or rng.random() < 0.2:
                labels = {name: rng.choice(["ann", "bob"]) for name in names if rng.random() < 0.4} | {"app": "x"}
            pods.pod(f"{namespace}/p{number}", 0, 2 * HOUR, seen=[(start, start + HOUR)], labels=labels)
    rules = '[telemetry]\nuser_from = ["label:who"]\n[[team]]\nname = "b"\nmatch = { user = "b*", queue = "a*" }'
    books = Books(tmp_path, rules).ingest(pods)

    for key in ("user", "queue", "team"):
        assert books.held(key) == books.held(key, where="workload!=nothing")
        assert len(books.held(key)) > 1
