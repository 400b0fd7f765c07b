"""Rules 1 to 6: what time a reading speaks for."""

import pytest

import gpuledger
from tests.scenario import DAY, HOUR, MINUTE, Books, Recording, exactly, period


def test_eight_gpus_for_ten_hours_at_65_percent(books):
    recording = Recording()
    for card in range(8):
        recording.gpu(card, 0, 10 * HOUR, "vision/train", util=90, occupancy=0.65, power=500)
        recording.gpu(8 + card, 0, 10 * HOUR, node="n2", util=0, occupancy=0, power=75)
    report = books.ingest(recording).report(rate="3.50").to_dict()
    row = {
        "held_gpu_hours": 80.0,
        "active_gpu_hours": 80.0,
        "busy_gpu_hours": 72.0,
        "effective_gpu_hours": 52.0,
        "energy_kwh": 40.0,
        "coverage": 1.0,
        "billed_gpu_hours": 80.0,
        "estimated_gpu_hours": 0.0,
        "service_units": None,
        "cost": "280.00",
    }
    fleet = {"capacity_gpu_hours": 160.0, "free_gpu_hours": 80.0, "unavailable_gpu_hours": 0.0}
    assert report["rows"] == [{"team": "vision"} | row]
    assert report["totals"] == row | fleet | {"unknown_gpu_hours": 0.0, "fleet_energy_kwh": 46.0} | dict.fromkeys(
        ("unused_cost", "idle_cost")
    )


def test_rule_1_a_reading_speaks_until_the_next(books):
    recording = Recording().gpu(0, 0, 1, "a/p", util=100).gpu(0, 5 * MINUTE, 5 * MINUTE + 1, "a/p", util=0)
    books.ingest(recording)
    assert books.total("busy") == exactly(5 / 60)
    assert books.total("held") == exactly(10 / 60)


def test_rule_1_before_a_long_gap_it_speaks_for_its_own_interval(books):
    books.ingest(Recording().gpu(0, 0, HOUR, "a/p", step=120).gpu(0, 2 * HOUR, 2 * HOUR + 1, "a/p"))
    assert books.total("held") == exactly(1 + 30 / HOUR)
    assert books.total("unknown") == exactly(1)


def test_rule_1_the_gap_is_a_setting_and_a_change_meters_again(books):
    recording = Recording()
    for minute in (0, 6, 16, 23, 33):
        recording.gpu(0, minute * MINUTE, minute * MINUTE + 1, "a/p")
    books.ingest(recording)
    assert books.total("held") == exactly(5 * 30 / HOUR)
    assert [finding.code for finding in books.last.findings] == ["sparse_samples"]
    assert books.configure('telemetry.max_gap = "10m"').total("held") == exactly(43 / 60)


def test_rule_1_activity_is_weighted_by_time_and_not_by_sample(books):
    books.ingest(Recording().gpu(0, 0, HOUR, "a/p", step=10, util=100).gpu(0, HOUR, 2 * HOUR, "a/p", step=120, util=0))
    assert (books.total("busy"), books.total("active"), books.total("held")) == (1, 1, 2)


def test_five_percent_is_not_active(books):
    books.ingest(Recording().gpu(0, 0, HOUR, "a/p", util=5).gpu(1, 0, HOUR, "b/p", util=6))
    assert books.column("active") == {"a": 0, "b": 1}


def test_rule_2_replicas_count_once(books):
    recording = Recording().gpu(0, 0, HOUR, "a/p", util=40, power=300, prometheus_replica="0")
    books.ingest(recording.gpu(0, 13, HOUR - 30, "a/p", util=40, power=300, prometheus_replica="1"))
    assert (books.total("held"), books.total("busy"), books.total("capacity")) == (1, 0.4, 1)
    assert books.column("energy_kwh") == {"a": 0.3}


def test_rule_2_an_upgrade_that_renames_metrics_and_labels(books):
    after = {"UUID": "GPU-0", "hostname": "n1", "namespace": "a", "pod": "p"}
    recording = Recording().gpu(0, 0, HOUR, "a/p", util=80, memory=1024)
    recording.series("DCGM_FI_DEV_GPU_UTIL_RATIO", after, 0.4, HOUR + 60, 2 * HOUR)
    recording.series("DCGM_FI_DEV_FB_USED_BYTES", after, 2**31, HOUR + 60, 2 * HOUR)
    books.ingest(recording)
    assert books.held("node") == {"n1": 2}
    assert books.total("busy") == exactly(0.8 * 61 / 60 + 0.4 * 59 / 60)
    assert books.ledger.job("p").totals["memory_peak_mib"] == 2048


def test_rule_2_a_second_exporter_that_names_nobody_takes_no_time(books):
    books.ingest(Recording().gpu(0, 0, HOUR, "a/p", instance="n1:9400").gpu(0, 15, HOUR - 30, instance="n1:9500"))
    assert books.held() == {"a": 1}


def test_a_short_time_free_between_two_holdings_is_free(books):
    books.ingest(Recording().gpu(0, 0, 600, "a/p").gpu(0, 600, 720).gpu(0, 720, HOUR, "a/p"))
    assert books.total("free") == exactly(120 / HOUR)


@pytest.mark.parametrize("value", ["NaN", "+Inf", -1, 101, 2147483634, 4294967295, 9223372036854775794, "<<<NULL>>>"])
def test_rule_3_impossible_values_are_dropped_and_counted(books, value):
    books.ingest(Recording().gpu(0, 0, HOUR, "a/p", util=lambda at: value if 600 <= at < 780 else 50))
    assert books.last.ingest.dropped_samples == 6
    assert "impossible_samples" in {finding.code for finding in books.last.findings}
    assert (books.total("held"), books.total("busy"), books.column("coverage")) == (1, 0.475, {"a": 0.95})


def test_what_was_never_measured_is_null(books):
    (row,) = books.ingest(Recording().gpu(0, 0, HOUR, "a/p", temperature=40)).report().rows
    assert (row["held_gpu_hours"], row["coverage"]) == (1, 0)
    assert {row[name] for name in ("active_gpu_hours", "busy_gpu_hours", "effective_gpu_hours", "energy_kwh")} == {None}


def test_engine_activity_stands_in_only_where_utilization_is_absent(books):
    books.ingest(Recording().gpu(0, 0, HOUR, "a/p", util=90).gpu(0, 0, 2 * HOUR, "a/p", engine=0.2))
    assert books.total("busy") == exactly(1.1)


def test_rule_4_silence_is_unknown_only_while_the_card_is_in_the_fleet(books):
    books.ingest(Recording().gpu(0, HOUR, 2 * HOUR), Recording().gpu(0, 2 * DAY, 2 * DAY + HOUR))
    assert (books.total("capacity"), books.total("free"), books.total("unknown")) == (48, 2, 46)
    assert "unknown_time" in books.codes()


def test_rule_4_unavailable_beats_unknown_and_held_beats_both(books):
    recording = Recording().gpu(0, 0, 4 * HOUR, "a/p").gpu(1, 0, HOUR).gpu(1, 3 * HOUR, 4 * HOUR)
    books.ingest(recording.node("spec_unschedulable", lambda at: int(at >= 2 * HOUR), 0, 4 * HOUR))
    assert [books.total(status) for status in ("held", "free", "unknown", "unavailable")] == [4, 1, 1, 2]


def test_rule_4_a_node_that_is_not_ready_is_unavailable(books):
    recording = Recording().gpu(0, 0, 2 * HOUR)
    books.ingest(
        recording.node("status_condition", lambda at: int(at < HOUR), 0, 2 * HOUR, condition="Ready", status="true")
    )
    assert (books.total("free"), books.total("unavailable")) == (1, 1)


def test_rule_4_held_time_on_no_known_card_adds_to_capacity(books):
    books.ingest(Recording().gpu(0, 0, HOUR).pod("a/p", 0, HOUR, gpus=2, node="n2"))
    assert (books.total("capacity"), books.held("gpu")) == (3, {None: 2})
    assert "held_without_card" in books.codes()


def test_rule_4_records_alone_do_not_give_a_capacity(books):
    books.ingest(Recording().pod("a/p", 0, HOUR, gpus=2))
    assert [books.total(status) for status in ("held", "capacity", "free", "unknown")] == [2, None, None, None]


def test_a_card_that_moves_is_still_one_card(books):
    books.ingest(Recording().gpu(0, 0, HOUR, "a/p").gpu(0, 2 * HOUR, 3 * HOUR, "a/p", node="n2"))
    assert (books.held("node"), books.total("capacity")) == ({"n1": 1, "n2": 1}, 3)


def test_rule_5_days_are_those_of_a_zone_that_is_off_by_half_an_hour(books):
    books.ingest(Recording().gpu(0, 0, 2 * DAY, "a/p", step=300)).configure('timezone = "Asia/Kolkata"')
    month = gpuledger.Period(month="2026-11")
    assert books.held("day", during=month) == {"2026-11-02": 18.5, "2026-11-03": 24, "2026-11-04": 5.5}
    hours = books.held("hour", during=month)
    assert (hours["2026-11-02T05:00:00+05:30"], hours["2026-11-03T05:00:00+05:30"]) == (0.5, 1)
    with pytest.raises(gpuledger.InputError, match="not a whole hour in Asia/Kolkata"):
        books.report(period(0, HOUR))


def test_rule_5_the_day_that_clocks_go_back_has_25_hours(books):
    books.configure('timezone = "America/New_York"').ingest(Recording().gpu(0, -2 * DAY, DAY, "a/p", step=300))
    day = gpuledger.Period(start="2026-11-01", end="2026-11-02")
    assert books.held("day", during=day) == {"2026-11-01": 25}
    assert list(books.held("hour", during=day))[1:3] == ["2026-11-01T01:00:00-04:00", "2026-11-01T01:00:00-05:00"]
    assert books.held("month", during=period(-2 * DAY, DAY)) == {"2026-10": 28, "2026-11": 44}


def test_rule_6_records_and_telemetry_in_either_order(tmp_path):
    telemetry = Recording().gpu(0, 0, 3 * HOUR, "a/p", util=50)
    records = Recording().pod("a/p", HOUR, 2 * HOUR)
    one, other = (
        Books(tmp_path / "1").ingest(telemetry, records),
        Books(tmp_path / "2").ingest(records, telemetry, records),
    )
    assert one.report() == other.report()
    assert one.held() == {"a": 1}


@pytest.mark.parametrize("unnamed", [Recording().gpu(0, 0, HOUR, "a/p"), Recording().pod("a/p", 0, HOUR)])
def test_rule_6_a_source_with_no_cluster_is_not_billed_beside_a_named_one(books, unnamed):
    books.ingest(Recording().gpu(0, 0, HOUR, "a/p", cluster="prod"))
    with pytest.raises(gpuledger.InputError, match="pass --cluster prod"):
        books.ingest(unnamed)
    assert books.ingest(unnamed, cluster="prod").held("cluster") == {"prod": 1}


def test_rule_6_nor_a_named_one_beside_one_with_no_cluster(books):
    named = Recording().gpu(0, 0, HOUR, "a/p", cluster="prod", node=None)
    with pytest.raises(gpuledger.InputError, match="rename-cluster default prod"):
        books.ingest(Recording().pod("a/p", 0, HOUR), named)
    books.ledger.rename_cluster("default", "prod")
    assert books.ingest(named).held("cluster") == {"prod": 1}


def test_two_clusters_may_use_one_node_name(books):
    books.ingest(Recording().gpu(0, 0, HOUR, "a/p"), Recording().gpu(1, 0, HOUR, "a/p", cluster="prod"))
    assert books.held("cluster") == {"default": 1, "prod": 1}


def test_one_card_in_two_named_clusters_gets_a_warning(books):
    recording = Recording().gpu(0, 0, HOUR, "a/p")
    books.ingest(recording, cluster="one").ingest(recording, cluster="two")
    assert [finding.code for finding in books.last.findings] == ["card_in_two_clusters"]
