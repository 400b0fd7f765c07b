"""Idle time: found to the minute, by GPU, and never on data that cannot be believed."""

from decimal import Decimal

import pytest

from tests.analysis.waste.cases import IDLE, busy, codes, found, pausing, restless
from tests.scenario import A100, HOUR, MINUTE, Recording, Sacct, job_table, period


def test_a_run_across_an_hours_edge_is_found_and_short_pauses_are_not(books):
    pauses = [(start, start + 29) for start in (1, 31, 61, 91)]
    recording = Recording().gpu(0, 0, 3 * HOUR, "a/long", util=pausing((40, 80)))
    books.ingest(recording.gpu(1, 0, 3 * HOUR, "a/short", util=pausing(*pauses)))
    assert found(books).keys() == {("held_idle", "a/long")}
    finding = books.ledger.waste(rate="3").findings[0]
    assert (finding.subject, finding.team, finding.cost) == ("a/long", "a", Decimal("2.00"))
    assert (finding.start, finding.end) == (period(40 * MINUTE, HOUR).start, period(0, 80 * MINUTE).end)
    assert (finding.evidence["gpus"], finding.evidence["longest_seconds"]) == (["GPU-0"], 40 * MINUTE)


def test_periods_add_up_though_they_cut_a_run(books):
    books.ingest(Recording().gpu(0, 0, 2 * HOUR, "a/p", util=pausing((45, 85))))
    halves = [found(books, period(start, start + HOUR))["held_idle", "a/p"] for start in (0, HOUR)]
    assert halves == pytest.approx([15 / 60, 25 / 60])


def test_thresholds_are_settings_and_change_the_past(books):
    books.ingest(Recording().gpu(0, 0, 2 * HOUR, "a/p", util=pausing((10, 30), low=8)))
    assert found(books) == {}
    assert found(books.configure('[waste]\nidle_below = 0.1\nidle_for = "20m"')) == {
        ("held_idle", "a/p"): pytest.approx(1 / 3)
    }
    assert found(books.configure('[waste]\nidle_below = 0.1\nidle_for = "21m"')) == {}


@pytest.mark.parametrize(("working", "code"), [(1, "one_gpu_of_many"), (2, "held_idle")])
def test_each_gpu_is_judged_by_itself(books, working, code):
    recording = Recording()
    for card in range(8):
        recording.gpu(card, 0, HOUR, "a/p", util=95 if card < working else 0)
    assert found(books.ingest(recording)) == {(code, "a/p"): 8 - working}


def test_a_start_a_pause_and_a_tail_are_each_counted_once(books):
    recording = Recording().gpu(0, 0, 9 * HOUR, "b/other", util=90)
    recording.gpu(1, HOUR, 8 * HOUR, "a/p", util=pausing((60, 120), (240, 270), (390, 480)))
    assert found(books.ingest(recording)) == {
        ("idle_start", "a/p"): 1,
        ("held_idle", "a/p"): 0.5,
        ("idle_tail", "a/p"): 1.5,
    }


def test_a_workload_that_is_still_running_has_no_tail(books):
    books.ingest(Recording().gpu(0, 0, 3 * HOUR, "a/p", util=pausing((120, 180))))
    assert found(books) == {("held_idle", "a/p"): 1}


@pytest.mark.parametrize(("state", "code"), [("RUNNING", "held_idle"), ("COMPLETED", "idle_tail")])
def test_a_job_has_not_ended_just_because_its_record_is_older_than_the_readings(books, state, code):
    jobs = Sacct()
    jobs.run("7", 0, 3 * HOUR, raw=7, state=state)
    recording = Recording().gpu(0, 0, 3 * HOUR, util=pausing((120, 180)), hpc_job=7)
    assert found(books.ingest(jobs, recording.gpu(1, 0, 4 * HOUR, "b/other", util=90, node="n2"))) == {(code, "7"): 1}


def test_unmeasured_time_is_not_idle_and_breaks_a_run(books):
    recording = Recording().pod("a/p", 0, 2 * HOUR).gpu(0, 0, 20 * MINUTE, "a/p", util=0)
    recording.gpu(0, 60 * MINUTE, 2 * HOUR, "a/p", util=lambda at: 0 if at < 80 * MINUTE else 2147483632)
    assert found(books.ingest(recording)) == {}
    assert "not_measured" in codes(books)


@pytest.mark.parametrize(
    ("readings", "is_idle"),
    [
        ({"util": 0}, True),
        ({"util": 0, "power": restless(130)}, True),
        ({"engine": 0, "power": restless(80)}, True),
        ({"util": 0, "power": restless(500)}, False),
        ({"util": 0, "engine": 0.8}, False),
        ({"util": 0, "dram": 0.4}, False),
        ({"util": 90, "engine": 0, "occupancy": 0}, False),
        ({"engine": 0, "occupancy": 0, "power": restless(200)}, False),
        ({"engine": 0, "occupancy": 0}, False),
        ({"engine": 0, "power": restless(80), "model": "Some New Card"}, False),
    ],
)
def test_the_signals_must_agree(books, readings, is_idle):
    books.ingest(Recording().gpu(0, 0, HOUR, "a/p", **readings))
    assert found(books) == ({("held_idle", "a/p"): 1} if is_idle else {})
    assert ("idle_not_confirmed" in codes(books)) == (not is_idle and readings.get("util") != 90)


def test_idle_watts_can_be_set_for_a_model(books):
    books.ingest(Recording().gpu(0, 0, HOUR, "a/p", model="Some New Card", engine=0, power=restless(80)))
    assert found(books.configure('[waste.idle_watts]\n"*new*" = 90')) == {("held_idle", "a/p"): 1}


@pytest.mark.parametrize(("neighbour", "hours"), [(0.9, {("held_idle", "a/idle"): pytest.approx(3 / 7)}), (0, {})])
def test_a_slice_is_idle_on_a_loaded_card_only_if_a_neighbour_explains_the_load(books, neighbour, hours):
    recording, card = Recording(), {"model": A100, "power": restless(300), "GPU_I_PROFILE": "3g.40gb"}
    recording.gpu(0, 0, HOUR, "a/idle", engine=0, GPU_I_ID=1, **card)
    assert found(books.ingest(recording.gpu(0, 0, HOUR, "b/other", engine=neighbour, GPU_I_ID=2, **card))) == hours


def test_two_slices_of_one_holder_are_not_idle_if_one_works(books):
    recording = Recording()
    for number, engine in enumerate((0, 0.9)):
        recording.gpu(0, 0, HOUR, "a/p", model=A100, engine=engine, GPU_I_ID=number, GPU_I_PROFILE="3g.40gb")
    assert found(books.ingest(recording)) == {}


def test_holders_of_a_shared_idle_card_each_waste_their_share(books):
    recording = Recording().gpu(0, 0, HOUR, "a/p", util=0, vgpu=0).gpu(0, 0, HOUR, "b/q", util=0, vgpu=1)
    assert found(books.ingest(recording)) == {("held_idle", "a/p"): 0.5, ("held_idle", "b/q"): 0.5}


@pytest.mark.parametrize(
    ("other", "expected"),
    [(90, {("idle_holder_unknown", "n1"): 1}), (0, {("held_idle", "1"): 1, ("held_idle", "2"): 1})],
)
def test_without_labels_nobody_is_blamed_for_what_may_be_a_neighbours_card(books, other, expected):
    telemetry = Recording().gpu(0, 0, HOUR, util=0).gpu(1, 0, HOUR, util=other)
    books.ingest(Sacct().run(1, 0, HOUR, account="a").run(2, 0, HOUR, account="b"), telemetry)
    assert found(books) == expected
    assert {one.team for one in books.ledger.waste(checks="idle_holder_unknown").findings} == {None}


@pytest.mark.parametrize("frozen", [IDLE, {"util": 80, "power": 500, "temperature": 90}])
def test_frozen_readings_are_reported_and_accuse_nobody(books, frozen):
    recording = Recording().gpu(0, 0, HOUR, "a/p", **busy()).gpu(0, 3 * HOUR, 4 * HOUR, "a/p", **busy())
    books.ingest(recording.gpu(0, HOUR, 3 * HOUR, "a/p", **frozen))
    assert found(books) == {("frozen_telemetry", "n1"): 0}
    report = books.ledger.waste()
    assert report.findings[0].evidence["affected_gpu_hours"] == pytest.approx(2, abs=0.02)
    assert report.totals["judged_gpu_hours"] == pytest.approx(2, abs=0.02)


def test_an_idle_card_with_steady_power_is_believed_while_its_neighbour_moves(books):
    books.ingest(Recording().gpu(0, 0, HOUR, "a/p", **IDLE).gpu(1, 0, HOUR, "b/q", **busy()))
    assert found(books) == {("held_idle", "a/p"): 1}


def test_readings_that_never_move_are_called_into_question(books):
    books.ingest(Recording().gpu(0, 0, HOUR, "a/p", util=80, power=500))
    assert found(books) == {("frozen_telemetry", "default"): 0}


def test_a_job_tables_utilization_counts(books):
    books.ingest(job_table("1,a,4,0,3,2%", "2,b,4,0,3,90%", "3,c,1,0,3,", more="utilization"))
    assert found(books) == {("held_idle", "1"): 12, ("low_team_efficiency", "a"): 0}


def test_a_zone_whose_hours_cross_the_utc_day(books):
    books.configure('timezone = "Asia/Kolkata"')
    books.ingest(Recording().gpu(0, -2 * HOUR, 2 * HOUR, "a/p", util=pausing((-20, 50))))
    assert found(books) == {("held_idle", "a/p"): pytest.approx(70 / 60)}


def test_a_holder_is_not_said_to_have_more_than_it_held(books):
    recording = Recording().pod("a/unlabelled", 0, HOUR).pod("a/other", 0, HOUR)
    recording.gpu(0, 0, HOUR, util=0).gpu(1, 0, HOUR, util=0)
    recording.gpu(2, 0, HOUR, "a/slice", node="n2", engine=0, power=70, GPU_I_PROFILE="1g.10gb", GPU_I_ID=1)
    recording.gpu(3, 0, HOUR, "a/one", node="n3", util=0).gpu(3, 0, HOUR, "a/two", node="n3", util=0)
    findings = books.ingest(recording).ledger.waste().findings
    assert {one.message.split(" at under")[0] for one in findings if one.code == "held_idle"} == {
        *(f"a/{pod} held 1 of 2 GPUs" for pod in ("unlabelled", "other")),
        *(f"a/{pod} held part of 1 GPU" for pod in ("slice", "one", "two")),
    }
