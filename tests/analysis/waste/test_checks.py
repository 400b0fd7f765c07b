"""The checks on sizes, teams, cards and clusters. START is a Monday."""

import pytest

from tests.analysis.waste.cases import codes, found, pausing
from tests.scenario import A100, DAY, H100, HOUR, MINUTE, Recording, period

COARSE = {"step": 5 * MINUTE}


@pytest.mark.parametrize(
    ("model", "util", "memory", "fits", "freed"),
    [
        (H100, 10, 7_000, "1g.10gb", 6 / 7),
        (H100, 10, 8_000, "2g.20gb", 5 / 7),
        (H100, 30, 1_000, "3g.40gb", 4 / 7),
        ("NVIDIA H200", 10, 12_000, "1g.18gb", 6 / 7),
        ("NVIDIA A30", 30, 1_000, "2g.12gb", 1 / 2),
        (H100, 50, 1_000, None, 0),
        (H100, pausing(*((at, at + 15) for at in range(0, 180, 20))), 1_000, None, 0),
        (H100, 10, lambda at: 50_000 if at == HOUR else 1_000, None, 0),
        (H100, 10, "NaN", None, 0),
        ("NVIDIA L40S", 10, 1_000, None, 0),
    ],
)
def test_a_smaller_slice(books, model, util, memory, fits, freed):
    books.ingest(Recording().gpu(0, 0, 3 * HOUR, "a/p", model=model, util=util, memory=memory, **COARSE))
    findings = [one for one in books.ledger.waste().findings if one.code == "fits_smaller_slice"]
    assert [(one.evidence["fits"], one.gpu_hours) for one in findings] == [(fits, pytest.approx(3 * freed))] * bool(
        fits
    )


def test_a_smaller_slice_counts_only_the_hours_that_were_not_idle(books):
    util = pausing((60, 120), high=10)
    books.ingest(Recording().gpu(0, 0, 8 * HOUR, "a/p", util=util, memory=2_000, **COARSE))
    assert found(books) == {("held_idle", "a/p"): 1, ("fits_smaller_slice", "a/p"): pytest.approx(6)}


@pytest.mark.parametrize(("util", "rate", "saving"), [(40, "0.50", "4.50"), (70, "0.50", None), (40, "2.50", None)])
def test_a_cheaper_card_saves_the_difference_in_price(books, util, rate, saving):
    books.configure(f'[[rate]]\nper_gpu_hour = 2\n[[rate]]\ngpu_model = "*L4"\nper_gpu_hour = {rate}')
    recording = Recording().gpu(0, 0, 3 * HOUR, "a/p", model="NVIDIA L40S", util=util, memory=9_000, **COARSE)
    books.ingest(recording.gpu(1, 0, 3 * HOUR, node="n2", model="NVIDIA L4", util=0, **COARSE))
    costs = [str(one.cost) for one in books.ledger.waste().findings if one.code == "fits_cheaper_card"]
    assert costs == [saving] * bool(saving)


def test_a_teams_low_efficiency_is_a_lead_that_counts_no_hours(books):
    """Of 10 hours with 1.2 effective, only the 2 idle ones could be given back."""
    occupancy = pausing((0, 120), high=0.15)
    books.ingest(Recording().gpu(0, 0, 10 * HOUR, "a/p", util=pausing((0, 120)), occupancy=occupancy, **COARSE))
    assert found(books, where="team=a") == {("held_idle", "a/p"): 2, ("low_team_efficiency", "a"): 0}
    assert books.ledger.waste(where="team=a").totals["gpu_hours"] == 2
    assert found(books.configure("[billing]\ncalibration = 0.25"), where="team=a") == {("held_idle", "a/p"): 2}


@pytest.mark.parametrize(("readings", "hours"), [({"occupancy": 0}, 10), ({}, 10), ({"occupancy": 0.1}, 7)])
def test_a_team_is_not_judged_on_a_stuck_or_missing_counter_or_on_little_time(books, readings, hours):
    books.ingest(Recording().gpu(0, 0, hours * HOUR, "a/p", util=90, **readings, **COARSE))
    assert found(books) == {}
    assert ("no_occupancy" in codes(books)) == (hours == 10)


@pytest.mark.parametrize(("occupancy", "side"), [(0.2, "under 30%"), (0.5, None), (0.9, "over 80%")])
def test_fleet_occupancy(books, occupancy, side):
    books.ingest(Recording().gpu(0, 0, 9 * HOUR, "a/p", util=95, occupancy=occupancy, **COARSE))
    findings = [one for one in books.ledger.waste().findings if one.code == "fleet_occupancy"]
    assert [(side in one.message, one.gpu_hours, one.team) for one in findings] == [(True, 0, None)] * bool(side)


def test_a_card_is_unheld_across_a_short_outage_and_from_before_the_period(books):
    recording = Recording().gpu(0, 0, DAY, util=0, **COARSE).gpu(0, DAY + 10 * MINUTE, 3 * DAY, util=0, **COARSE)
    recording.gpu(1, 0, DAY, node="n2", util=0, **COARSE).gpu(1, 2 * DAY, 3 * DAY, node="n2", util=0, **COARSE)
    books.ingest(recording)
    assert found(books, checks="unheld_card") == {("unheld_card", "n1"): pytest.approx(72 - 1 / 6)}
    assert found(books, period(71 * HOUR, 72 * HOUR)) == {("unheld_card", "n1"): 1}


def test_a_card_with_one_held_slice_is_not_unheld(books):
    recording, card = Recording(), {"model": A100, "GPU_I_PROFILE": "1g.10gb", **COARSE}
    recording.gpu(0, 0, 3 * HOUR, "a/p", engine=0.9, GPU_I_ID=1, **card).gpu(
        0, 0, 3 * HOUR, engine=0, GPU_I_ID=2, **card
    )
    assert found(books.configure('[waste]\nunheld_for = "2h"').ingest(recording)) == {}


def test_the_free_rest_of_a_shared_card_is_not_busy_without_a_holder(books):
    recording = Recording().node("labels", 1, 0, HOUR, label_nvidia_com_gpu_replicas=4).pod("a/p", 0, HOUR)
    books.ingest(recording.gpu(0, 0, HOUR, "a/p", util=99).gpu(1, 0, HOUR, util=pausing((15, 60))))
    assert found(books) == {("busy_without_holder", "n1"): 0}
    assert books.ledger.waste().findings[0].evidence["affected_gpu_hours"] == 0.25


@pytest.mark.parametrize(
    ("settings", "hours"),
    [
        ("", 3),
        ('timezone = "Asia/Tokyo"', 8),
        ("[waste]\nbusiness_hours = [11, 17]", None),
        ('[waste]\nbusiness_days = ["tue"]', None),
    ],
)
def test_business_hours_are_those_of_the_settings(books, settings, hours):
    books.configure(settings).ingest(Recording().gpu(0, 0, 12 * HOUR, util=0, **COARSE))
    assert found(books) == ({("quiet_business_hours", "default"): 0} if hours else {})
    assert not hours or books.ledger.waste().findings[0].evidence["affected_gpu_hours"] == hours


def test_an_outage_is_not_a_quiet_fleet(books):
    recording = Recording().gpu(0, 8 * HOUR, 14 * HOUR, util=0, **COARSE)
    for start in (8, 13):
        recording.gpu(1, start * HOUR, (start + 1) * HOUR, "a/p", util=90, **COARSE)
    assert found(books.ingest(recording)) == {}


@pytest.mark.parametrize(("minutes", "is_found"), [(5, True), (4, False)])
def test_a_saturated_shared_card_and_a_hot_one(books, minutes, is_found):
    recording = Recording()
    for replica, holder in enumerate(("a/p", "b/q")):
        readings = {
            "util": pausing((58, 58 + minutes), low=99),
            "temperature": pausing((55, 55 + 2 * minutes), low=88, high=60),
        }
        recording.gpu(0, 0, 2 * HOUR, holder, vgpu=replica, **readings)
    expected = {("shared_gpu_saturated", "a/p"): 0, ("shared_gpu_saturated", "b/q"): 0, ("hot_card", "GPU-0"): 0}
    assert found(books.ingest(recording)) == (expected if is_found else {})


@pytest.mark.parametrize("readings", [{}, {"occupancy": 0}])
def test_without_a_sound_signal_a_teams_activity_is_the_ceiling_of_its_effective_hours(books, readings):
    """10 hours at 12% are at most 1.2 effective."""
    books.ingest(Recording().gpu(0, 0, 10 * HOUR, "a/p", util=12, **readings, **COARSE))
    finding = books.ledger.waste(checks="low_team_efficiency").findings[0]
    assert (finding.subject, finding.gpu_hours) == ("a", 0)
    assert finding.evidence == {"effective_ratio_at_most": 0.12, "measured_gpu_hours": 10, "affected_gpu_hours": 10}
    assert "at most 12.0%" in finding.message
