"""What a pod requests, when it ends, and what outages of its node or its source do to it (rules 7 and 8)."""

import pytest

from tests.scenario import HOUR, MINUTE, Recording, exactly, period, unix

POD = {"namespace": "a", "pod": "p", "uid": "uid-p"}
REQUEST = POD | {"node": "n1", "resource": "nvidia_com_gpu"}


def with_phases(recording, finished, end, phase="Failed", start=0, spell=str):
    recording.series(
        "kube_pod_status_phase", POD | {"phase": spell("Running")}, lambda at: +(at < finished), start, end
    )
    return recording.series(
        "kube_pod_status_phase", POD | {"phase": spell(phase)}, lambda at: +(at >= finished), start, end
    )


@pytest.mark.parametrize(("policy", "held"), [("Always", 3), ("", 2)])
def test_a_sidecar_adds_to_the_request(books, policy, held):
    recording, container = Recording().pod("a/p", 0, HOUR, 2), {"container": "proxy"}
    recording.series("kube_pod_init_container_resource_requests", REQUEST | container, 1, 0, HOUR)
    recording.series("kube_pod_init_container_info", POD | container | {"restart_policy": policy}, 1, 0, HOUR)
    assert books.ingest(recording).held() == {"a": held}


@pytest.mark.parametrize("renamed", [None, "other"])
def test_a_container_that_changes_its_name_is_counted_once(books, renamed):
    recording = Recording().pod("a/p", 0, HOUR, 2)
    recording.series("kube_pod_container_resource_requests", REQUEST | {"container": renamed}, 2, HOUR, 2 * HOUR)
    assert books.ingest(recording).held() == {"a": 4}


def test_a_pod_that_loses_its_uid_stays_one_pod(books):
    books.ingest(Recording().pod("a/p", 0, HOUR).pod("a/p", 0, 0, uid=None, seen=[(HOUR, 2 * HOUR)]))
    assert books.held() == {"a": 2}


@pytest.mark.parametrize("spell", [str, str.lower, str.upper])
def test_with_no_completion_time_a_pod_ends_midway_between_two_scrapes(books, spell):
    books.ingest(with_phases(Recording().pod("a/p", 0, 2 * HOUR), HOUR, 2 * HOUR, spell=spell))
    assert books.held() == {"a": exactly(1 - 15 / HOUR)}


@pytest.mark.parametrize(("completed", "end"), [(10 * MINUTE, HOUR - 15), (HOUR - 40, HOUR - 40)])
def test_a_completion_time_does_not_count_if_the_pod_ran_on(books, completed, end):
    recording = with_phases(Recording().pod("a/p", 0, 2 * HOUR), HOUR, 2 * HOUR)
    books.ingest(recording.series("kube_pod_completion_time", POD, unix(completed), completed + 10, 2 * HOUR))
    assert books.held() == {"a": exactly(end / HOUR)}


@pytest.mark.parametrize(
    ("named_until", "listed_until", "end"), [(50, 120, 50 * MINUTE), (60, 120, HOUR - 15), (50, 55, HOUR - 15)]
)
def test_a_phase_that_lags_behind_the_completion_time_and_the_labels_holds_nothing(
    books, named_until, listed_until, end
):
    recording = with_phases(Recording().pod("a/p", 0, 2 * HOUR), HOUR, 2 * HOUR).gpu(0, 0, named_until * MINUTE, "a/p")
    recording.series("kube_pod_completion_time", POD, unix(50 * MINUTE), 50 * MINUTE, listed_until * MINUTE)
    assert books.ingest(recording).held() == {"a": exactly(end / HOUR)}


@pytest.mark.parametrize(("listed_until", "named_until", "held"), [(3, 1, 1), (2, 1, 3), (3, 3, 3)])
def test_with_no_phases_a_completion_time_counts_unless_the_pod_went_on(books, listed_until, named_until, held):
    recording = Recording().pod("a/p", 0, 3 * HOUR).gpu(0, 0, named_until * HOUR, "a/p")
    books.ingest(recording.series("kube_pod_completion_time", POD, unix(HOUR), HOUR, listed_until * HOUR))
    assert books.held() == {"a": held}


def test_the_scrape_targets_node_does_not_bind_a_waiting_pod(books):
    recording = Recording().series("kube_pod_container_resource_requests", REQUEST, 8, 0, HOUR)
    books.ingest(recording.series("kube_pod_status_phase", POD | {"phase": "Failed", "node": "n1"}, 0, 0, HOUR))
    assert books.ingest(Recording().gpu(0, 0, HOUR, node="n2")).total("held") == 0


@pytest.mark.parametrize(
    ("listed_until", "restarted", "cards_answer", "held"),
    [(3, False, False, 1), (4, False, False, 4), (4, True, False, 2), (3, False, True, 3)],
)
def test_a_pod_holds_a_dead_node_only_if_it_survives(books, listed_until, restarted, cards_answer, held):
    """The node is not Ready from hour 1 to hour 3. What follows is ingested later, and so changes the past."""
    recording = Recording().pod("a/p", 0, listed_until * HOUR)
    recording.node(
        "status_condition", lambda at: +(not HOUR <= at < 3 * HOUR), 0, 4 * HOUR, condition="Ready", status="true"
    )
    recording.gpu(0, 0, 3 * HOUR if cards_answer else HOUR).gpu(0, 3 * HOUR, 4 * HOUR)
    if restarted:
        recording.series("kube_pod_container_status_restarts_total", POD, 1, 3 * HOUR + 60, 4 * HOUR)
    is_early = [int(line.rpartition(" ")[2]) <= unix(3 * HOUR) * 1000 for line in recording.lines]
    for wanted in (True, False):
        books.ingest(Recording(line for line, early in zip(recording.lines, is_early, strict=True) if early == wanted))
    assert books.held() == {"a": held}
    assert books.total("unavailable") == (2 if held < 3 else 0)


def scheduler_read(*intervals):
    recording = Recording()
    for start, end in intervals:
        recording.node("spec_unschedulable", 0, start * HOUR, end * HOUR)
    return recording


def test_labels_carry_a_holding_through_an_outage_until_the_records_arrive(books):
    labels = Recording().gpu(0, 0, 4 * HOUR, "a/p").gpu(0, 4 * HOUR, 6 * HOUR)
    books.ingest(scheduler_read((0, 1), (5, 6)).pod("a/p", 0, HOUR, 2, labels={"team": "x"}), labels)
    assert books.held() == {"a": 8}
    assert books.held(by="label:team", during=period(2 * HOUR, 3 * HOUR)) == {"x": 2}
    # The source was being read after all, and the pod was gone. A later outage does not bring it back.
    assert books.ingest(scheduler_read((1, 2))).held() == {"a": 2}


def test_labels_bill_a_pod_that_was_waiting_when_the_outage_began(books):
    recording = scheduler_read((0, 1), (5, 6)).pod("a/p", 0, HOUR, node=None)
    assert books.ingest(recording.gpu(0, 2 * HOUR, 4 * HOUR, "a/p", pod_uid="uid-p")).held() == {"a": 2}


def test_labels_say_when_a_pod_finished_during_an_outage(books):
    recording = Recording().pod("a/p", 0, 0, seen=[(0, HOUR), (9 * HOUR, 10 * HOUR)]).gpu(0, 0, 2 * HOUR, "a/p")
    books.ingest(with_phases(with_phases(recording, HOUR, HOUR), HOUR, 10 * HOUR, start=9 * HOUR))
    assert books.held() == {"a": 2}


def test_labels_of_two_emitters_add_up_and_each_can_change(books):
    recording = Recording().pod("a/p", 0, 3 * HOUR)
    recording.series("kube_pod_labels", POD | {"label_team": "x", "label_trial": "yes"}, 1, 0, HOUR)
    recording.series("kube_pod_labels", POD | {"label_team": "y"}, 1, HOUR, 2 * HOUR)
    books.ingest(recording.series("kube_pod_labels", POD | {"label_app": "z", "job": "second"}, 1, 15, 3 * HOUR - 30))
    assert books.held(by="label:team") == {"x": 1, "y": 2}
    assert books.held(by="label:trial") == {"yes": 1, None: 2}
    assert books.held(by="label:app") == {"z": 3}


@pytest.mark.parametrize(("second", "value"), [("x", "x"), ("y", None)])
def test_keys_that_are_spelled_alike_count_if_they_agree(books, second, value):
    books.ingest(Recording().pod("a/p", 0, HOUR, labels={"cost_conflict1": "x", "cost_conflict2": second}))
    assert books.held(by="label:cost") == {value: 1}


def test_a_scheduled_pod_whose_series_name_no_node_is_where_its_labels_are(books):
    own = {"namespace": "a", "pod": "notebook", "uid": "u1"}
    fleet = Recording().gpu(0, 0, HOUR, "a/notebook", util=0)
    fleet.series("kube_pod_container_resource_requests", own | {"resource": "nvidia_com_gpu"}, 1, 0, HOUR)
    fleet.series("kube_pod_status_scheduled_time", own, unix(0), 0, HOUR)
    assert books.ingest(fleet).held(by="node") == {"n1": 1}
