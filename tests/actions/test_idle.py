"""The idle policy on real usage. It warns after 20 idle minutes, and acts 20 minutes later."""

import pytest

from gpuledger.actions.idle_rule import Minutes, Stretch, current_stretch, idle_stretches
from tests.actions.stand_ins import POLICY, Site, idle, watts
from tests.scenario import HOUR, MINUTE, Recording, Sacct, stop_clock, unix

WARNED, DUE = 30 * MINUTE, 50 * MINUTE


def minutes(text):
    """`.` is an idle minute, `W` one of work, `?` one with no reading, and a space one that was not held."""
    return Minutes(*(sum(1 << n for n, one in enumerate(text) if one in signs) for signs in (".W?", ".", "W")))


@pytest.mark.parametrize(
    ("members", "stretches", "current"),
    [
        (["..W...?...."], [(0, 2), (3, 6), (7, 11)], (7, 11)),
        (["....???"], [(0, 4)], (0, 4)),
        (["....??W"], [(0, 4)], None),
        (["......", "..W..."], [(0, 2), (3, 6)], (3, 6)),
        (["......", "??????"], [], None),
        (["....", "    ...."], [(0, 4), (4, 8)], (4, 8)),
        (["........", "..."], [(0, 3), (3, 8)], (3, 8)),
        (["........", "......."], [(0, 7)], (0, 7)),
        (["....????", "     ???"], [(0, 4)], None),
    ],
)
def test_the_rule(members, stretches, current):
    members = list(map(minutes, members))
    assert list(idle_stretches(members)) == stretches
    assert current_stretch(members) == (current and Stretch(*current))


def pod(recording, name, card, start, end, owner=None, **more):
    kind, owner_name = owner.split("/") if owner else (None, None)
    details = {key: more.pop(key) for key in ("uid", "labels", "annotations", "gpus") if key in more}
    recording.pod(name, start, end, created_by_kind=kind, created_by_name=owner_name, **details)
    return idle(recording, card, start, end, name, **more)


def until(recording, end):
    return Recording(line for line in recording.lines if int(line.rpartition(" ")[2]) < unix(end) * 1000)


def play(books, recording, *ends, settings=POLICY):
    """Runs a round at each time. The source lags by 10 minutes, but for the last check."""
    site, steps = Site(books.configure(settings)), []
    for end in ends:
        stop_clock(unix(end))
        books.ingest(until(recording, end - 10 * MINUTE))
        site.read_newest = lambda end=end: books.ingest(until(recording, end))
        steps.append(site.round(end))
    return site, steps


def test_an_idle_pod_is_warned_and_stopped_with_its_evidence(books):
    recording = pod(Recording(), "lab/nb", 0, 0, HOUR, labels={"hub_jupyter_org_username": "ann"})
    site, steps = play(books, recording, 25 * MINUTE, WARNED, DUE - MINUTE, DUE)
    assert steps == [{}, {"lab/nb": "warn"}, {"lab/nb": "wait"}, {"lab/nb": "act"}]
    (case,) = site.cases
    assert (case.user, case.team, case.gpus, case.members[0].uid) == ("ann", "lab", 1, "uid-nb")
    assert case.reason == "lab/nb has left its GPU idle for 50m."
    assert (case.evidence["idle_until"], case.evidence["gpus"]) == ("2026-11-02T00:50:00Z", ["GPU-0"])


def works(start, end):
    return lambda at: 90 if start <= at < end else 0


TWINS = {
    "a short burst of work": lambda r: pod(r, "lab/nb", 0, 0, HOUR, util=works(35 * MINUTE, 35 * MINUTE + 30)),
    "work that the ledger has not read": lambda r: pod(r, "lab/nb", 0, 0, HOUR, util=works(45 * MINUTE, HOUR)),
    "work in the last sample": lambda r: pod(r, "lab/nb", 0, 0, HOUR, util=works(DUE - 30, HOUR)),
    "an exporter that has failed": lambda r: idle(r.pod("lab/nb", 0, HOUR), 0, 0, 45 * MINUTE, "lab/nb"),
    "an outage that is over": lambda r: idle(
        idle(r.pod("lab/nb", 0, HOUR), 0, 0, 32 * MINUTE, "lab/nb"), 0, 42 * MINUTE, HOUR, "lab/nb"
    ),
    "an exporter that has just frozen": lambda r: pod(
        r, "lab/nb", 0, 0, HOUR, power=lambda at: watts(min(at, 43 * MINUTE))
    ),
    "a counter stuck at 0": lambda r: pod(r, "lab/nb", 0, 0, HOUR, power=lambda at: watts(at) + 400 * (at > 2700)),
    "work on a free card": lambda r: idle(pod(r, "lab/nb", 0, 0, HOUR), 1, 0, HOUR, None, works(45 * MINUTE, HOUR)),
    "a reused name": lambda r: pod(pod(r, "lab/nb", 0, 0, 44 * MINUTE), "lab/nb", 0, 44 * MINUTE, HOUR, uid="new"),
    "a new exemption": lambda r: pod(r, "lab/nb", 0, 0, HOUR).pod(
        "lab/nb", 0, HOUR, seen=[(42 * MINUTE, HOUR)], annotations={"gpuledger_io_exempt": "true"}
    ),
}


@pytest.mark.parametrize("twin", TWINS)
def test_an_innocent_twin_is_not_stopped(books, twin):
    site, steps = play(books, TWINS[twin](Recording()), WARNED, DUE)
    assert steps[0] == {"lab/nb": "warn"} and site.lever.applied == []


def test_with_no_fresh_reading_there_is_no_action_and_the_countdown_waits(books):
    recording = pod(Recording(), "lab/nb", 0, 0, HOUR)
    site, _ = play(books, recording, WARNED)
    assert site.round(DUE) == {"lab/nb": "held_back"}
    site.read_newest = lambda: books.ingest(recording)
    assert site.round(HOUR) == {"lab/nb": "act"}


@pytest.mark.parametrize(("now", "step"), [(DUE, "act"), (DUE + 90, "held_back")])
def test_a_fresh_minute_needs_a_fresh_sample(books, now, step):
    recording = idle(Recording().pod("lab/nb", 0, HOUR), 0, 0, HOUR, "lab/nb", step=4 * MINUTE)
    assert play(books, recording, WARNED, now)[1] == [{"lab/nb": "warn"}, {"lab/nb": step}]


def test_after_an_outage_that_is_bridged_the_action_waits_for_as_long_again(books):
    recording = idle(Recording().pod("lab/nb", 0, HOUR), 0, 0, 45 * MINUTE, "lab/nb")
    _, steps = play(books, idle(recording, 0, 49 * MINUTE, HOUR, "lab/nb"), WARNED, DUE, 55 * MINUTE)
    assert [one["lab/nb"] for one in steps] == ["warn", "held_back", "act"]


@pytest.mark.parametrize(("read_until", "step"), [(WARNED, "held_back"), (HOUR, "act")])
def test_a_short_grace_needs_readings_from_after_the_warning(books, read_until, step):
    recording = idle(Recording().pod("lab/nb", 0, HOUR), 0, 0, read_until, "lab/nb")
    _, steps = play(books, recording, WARNED, WARNED + 2 * MINUTE, settings=POLICY.replace("40m", "22m"))
    assert [one["lab/nb"] for one in steps] == ["warn", step]


def test_an_idle_slice_is_stopped_beside_a_busy_one(books):
    recording = Recording()
    for number, (name, engine) in enumerate({"lab/nb": 0, "lab/train": 0.9}.items(), 1):
        recording.gpu(0, 0, HOUR, name, engine=engine, power=watts, GPU_I_ID=number, GPU_I_PROFILE="3g.40gb")
    assert play(books, recording, WARNED, DUE)[1] == [{"lab/nb": "warn"}, {"lab/nb": "act"}]


def preview(books, *recordings, settings=POLICY, now=HOUR):
    stop_clock(unix(now))
    result = books.configure(settings.replace("true", "false")).ingest(*recordings).ledger.act()
    return {one.subject: (one.step, one.gpus) for one in result.actions}


def test_the_subject_is_the_whole_job_and_all_of_its_gpus_must_be_idle(books):
    recording = Recording()
    for card, (name, util) in enumerate({"a-0": 0, "a-1": 0, "b-0": 0, "b-1": 90}.items()):
        pod(recording, f"lab/{name}", card, 0, HOUR, f"Job/{name[0]}", util=util)
    idle(pod(recording, "lab/two", 4, 0, HOUR, gpus=2), 5, 0, HOUR, "lab/two", util=90)
    pod(recording, "lab/c-0", 6, 0, HOUR, "Job/c").pod(
        "lab/c-1", 0, HOUR, node="no-exporter", created_by_kind="Job", created_by_name="c"
    )
    pod(recording, "lab/young", 7, 30 * MINUTE, HOUR)
    pod(recording, "other/nb", 8, 0, HOUR)
    idle(pod(recording, "lab/ended", 9, 0, 45 * MINUTE), 9, 45 * MINUTE, HOUR, None)
    assert preview(books, recording) == {"lab/Job/a": ("act", 2), "lab/young": ("warn", 1)}


def test_the_first_policy_that_matches_decides_and_its_exemptions_hold(books):
    first = POLICY.replace('"idle"\nwhen', '"first"\nwhen').replace("namespace =", '"label:kind" =')
    first = first.replace("40m", "9h") + 'exempt = [{ "label:keep" = "yes" }]\n'
    recording = pod(Recording(), "lab/a", 0, 0, HOUR, labels={"kind": "lab"})
    pod(pod(recording, "lab/b", 1, 0, HOUR, labels={"kind": "lab", "keep": "yes"}), "lab/c", 2, 0, HOUR)
    assert preview(books, recording, settings=first + POLICY) == {"lab/a": ("warn", 1), "lab/c": ("act", 1)}


def test_an_annotation_that_was_not_stored_may_be_an_exemption(books):
    books.ingest(pod(Recording(), "lab/nb", 0, 0, HOUR, annotations={"keep": "yes"}))
    assert preview(books, settings=POLICY + 'exempt = [{ "annotation:keep" = "yes" }]') == {"lab/nb": ("held_back", 1)}


def test_partial_minutes_do_not_change_the_number_of_gpus(books):
    recording = idle(Recording().pod("lab/nb", 30 * MINUTE + 31, HOUR), 0, 0, HOUR, "lab/nb")
    assert preview(books, recording) == {"lab/nb": ("warn", 1)}


def test_frozen_readings_are_not_idle(books):
    recording = idle(Recording(), 0, 0, HOUR, "lab/frozen", power=70, node="n2")
    assert preview(books, idle(recording, 1, 0, HOUR, "lab/nb")) == {"lab/nb": ("act", 1)}


def test_under_mps_work_on_any_card_of_the_node_counts(books):
    recording = Recording()
    for node, strategy in (("n1", "mps"), ("n2", "time-slicing")):
        labels = {"label_nvidia_com_gpu_sharing_strategy": strategy, "label_nvidia_com_gpu_replicas": "2"}
        recording.node("labels", 1, 0, HOUR, node, **labels)
        for name, util in (("nb", 0), ("train", 90)):
            recording.pod(f"lab/{name}-{node}", 0, HOUR, node=node)
            idle(recording, name + node, 0, HOUR, f"lab/{name}-{node}", util, node=node)
    assert preview(books, recording) == {"lab/nb-n2": ("act", 0.5)}


def test_a_replica_that_no_label_places_may_be_at_work(books):
    recording = Recording()
    for node, replicas in (("n1", 2), ("n2", 1)):
        recording.node("labels", 1, 0, HOUR, node, label_nvidia_com_gpu_replicas="4")
        for name, util, gpus in (("nb", 0, replicas), ("train", 90, 1)):
            recording.pod(f"lab/{name}-{node}", 0, HOUR, node=node, gpus=gpus)
            idle(recording, name + node, 0, HOUR, f"lab/{name}-{node}", util, node=node)
    assert preview(books, recording) == {"lab/nb-n2": ("act", 0.25)}
    found = {one.subject: one.code for one in books.ledger.waste().findings if "/nb" in one.subject}
    assert found == {"lab/nb-n1": "maybe_wrong_card", "lab/nb-n2": "held_idle"}


def test_a_pod_cannot_undo_the_exemption_of_its_namespace(books):
    recording = pod(Recording(), "lab/nb", 0, 0, HOUR, annotations={"gpuledger_io_exempt": "false"})
    assert preview(books, recording) == {"lab/nb": ("act", 1)}
    labels = {"namespace": "lab", "annotation_gpuledger_io_exempt": "true"}
    assert preview(books, Recording().series("kube_namespace_annotations", labels, 1, 0, HOUR)) == {}


def test_a_policy_on_trial_holds_back_what_has_just_frozen_or_gone_silent(books):
    recording = pod(Recording(), "lab/nb", 0, 0, HOUR)
    idle(recording, 1, 0, HOUR, "lab/frozen", node="n2", power=lambda at: watts(min(at, 50 * MINUTE)))
    idle(recording, 2, 0, 50 * MINUTE, "lab/silent", node="n3")
    held_back = dict.fromkeys(["lab/frozen", "lab/silent"], ("held_back", 1))
    assert preview(books, recording) == {"lab/nb": ("act", 1), **held_back}


def test_an_open_break_holds_back_what_it_touches_until_it_is_accepted(books):
    recording = pod(Recording(), "lab/nb", 0, 0, HOUR).pod("lab/extra", 0, HOUR, gpus=2)
    recording.node("status_capacity", 1, 0, HOUR, resource="nvidia_com_gpu")
    idle(recording, 1, 0, HOUR, "lab/apart", node="n2")
    assert preview(books, recording) == {"lab/nb": ("held_back", 1), "lab/apart": ("act", 1)}
    books.ledger.accept_breaks([one.id for one in books.ledger.reconcile().breaks], reason="Known")
    assert preview(books)["lab/nb"] == ("act", 1)


def test_a_stale_ledger_has_nothing_idle_and_says_so(books):
    assert preview(books, pod(Recording(), "lab/nb", 0, 0, HOUR), now=2 * HOUR) == {}
    assert [one.code for one in books.ledger.act().findings] == ["no_recent_readings"]


def test_slurm_jobs_are_subjects_while_they_run(books):
    jobs, readings = Sacct(), Recording()
    for card, (job, util) in enumerate({"7": 0, "8+0": 0, "8+1": 90, "9": 0}.items()):
        end = 55 * MINUTE if job == "9" else HOUR
        jobs.run(job, 0, end, raw=card + 20, state="COMPLETED" if job == "9" else "RUNNING")
        idle(readings, card, 0, end, None, util, hpc_job=card + 20)
    settings = POLICY.replace('namespace = "lab"', 'partition = "gpu"')
    assert preview(books, jobs, readings, settings=settings) == {"job 7": ("act", 1)}
