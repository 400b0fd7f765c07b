"""The series are repeatable, and show everything that the simulator promises."""

import itertools
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest

from gpuledger.simulator import FleetSpec, simulate
from gpuledger.simulator.scrape import STALE_NAN_BITS
from tests.simulator.truth import truth_of

DAY = FleetSpec(datetime(2025, 3, 3, tzinfo=UTC), hours=24, scrape_seconds=60)
SMALL = replace(DAY, hours=3, nodes=3, replicas=1)


def samples(series):
    joined = defaultdict(lambda: (b"", b""))
    for one in series:
        times, values = joined[key := frozenset(one.labels.items())]
        joined[key] = (times + one.times_ms.tobytes(), values + one.values.tobytes())
    return dict(joined)


def label_values(series, *names):
    return {tuple(one.labels.get(name) for name in names) for one in series}


@pytest.fixture(scope="module")
def fleet():
    return simulate(DAY)


@pytest.fixture(scope="module")
def metric(fleet):
    by_name = defaultdict(list)
    for one in fleet.series():
        by_name[one.labels["__name__"]].append(one)
    return dict(by_name)


def test_a_seed_decides_the_fleet():
    assert samples(simulate(SMALL).series()) == samples(simulate(SMALL).series())
    assert truth_of(simulate(SMALL)) == truth_of(simulate(SMALL))
    assert truth_of(simulate(SMALL)) != truth_of(simulate(replace(SMALL, seed=2)))


@pytest.mark.parametrize("stale_markers", [False, True])
def test_samples_do_not_depend_on_how_the_period_is_cut(stale_markers):
    fleet = simulate(replace(SMALL, replicas=2))
    on_a_sample = int(next(fleet.series(fleet.start_ms + 5_000_000)).times_ms[0])
    upgrade = fleet.start_ms + fleet.world.incidents.upgrades[0] * 1000
    cuts = [0, fleet.start_ms + 60_100, on_a_sample, on_a_sample + 1, upgrade, upgrade, upgrade + 100, 2**42]
    windows = (fleet.series(start, end, stale_markers=stale_markers) for start, end in itertools.pairwise(cuts))
    assert samples(itertools.chain(*windows)) == samples(fleet.series(stale_markers=stale_markers))


def test_a_stale_marker_follows_each_series_that_ends():
    fleet = simulate(SMALL)
    plain = {frozenset(one.labels.items()): one for one in fleet.series()}
    for one in fleet.series(stale_markers=True):
        stale = one.values.view(np.int64) == STALE_NAN_BITS
        assert np.array_equal(one.times_ms[~stale], plain[frozenset(one.labels.items())].times_ms)
        until_next_ms = np.diff(one.times_ms, append=fleet.end_ms)
        assert (until_next_ms[~stale] < 61_000).all()


def test_metrics_picks_by_exact_name():
    fleet = simulate(SMALL)
    names = {"DCGM_FI_DEV_GPU_UTIL", "kube_pod_info"}
    expected = (one for one in fleet.series() if one.labels["__name__"] in names)
    assert samples(fleet.series(metrics=names)) == samples(expected)


def test_cpu_pods_only_add_their_own_series():
    plain, crowded = simulate(SMALL), simulate(replace(SMALL, cpu_pods_per_gpu_pod=3))
    assert samples(plain.series()).items() < samples(crowded.series()).items()
    assert len(list(crowded.series(metrics=["kube_pod_created"]))) == 4 * len(plain.world.schedule.pods)
    assert truth_of(plain) == truth_of(crowded)


def test_options_take_things_away():
    spec = replace(SMALL, kube_state=False, occupancy=False, incidents=False, cluster="east")
    series = list(simulate(spec).series())
    assert {one.labels["__name__"].removeprefix("DCGM_FI_") for one in series} == {
        *("DEV_GPU_UTIL", "DEV_FB_USED", "DEV_POWER_USAGE", "DEV_GPU_TEMP"),
        *("PROF_GR_ENGINE_ACTIVE", "PROF_DRAM_ACTIVE"),
    }
    assert label_values(series, "cluster", "prometheus_replica") == {("east", None)}
    assert max(one.values.max() for one in series) < 81920


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": DAY.start + timedelta(minutes=5)}, "whole hour in UTC"),
        ({"start": DAY.start.replace(tzinfo=None)}, "whole hour in UTC"),
        ({"start": DAY.start.replace(tzinfo=timezone(timedelta(hours=1)))}, "whole hour in UTC"),
        ({"hours": 0, "nodes": 0}, "hours must be at least 1.*nodes must be at least 1"),
        ({"scrape_seconds": 7}, "must divide 240"),
    ],
)
def test_an_impossible_spec_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        replace(DAY, **change)


def test_each_label_set_comes_once_in_time_order(metric):
    series = list(itertools.chain(*metric.values()))
    assert len({frozenset(one.labels.items()) for one in series}) == len(series)
    assert all((np.diff(one.times_ms) > 0).all() and all(one.labels.values()) for one in series)


def test_replicas_scrape_the_same_values_at_their_own_times(metric):
    first, second = metric["kube_node_spec_unschedulable"][:2]
    assert first.labels["prometheus_replica"] != second.labels["prometheus_replica"]
    assert np.array_equal(first.values, second.values)
    assert (first.times_ms < second.times_ms).all()
    assert 0 < np.abs(np.diff(first.times_ms) - 60_000).max() < 10


def test_plain_pod_is_the_exporter_on_held_and_free_cards(metric):
    rows = label_values(metric["DCGM_FI_DEV_GPU_TEMP"], "pod", "exported_namespace", "modelName")
    assert all(pod.startswith("nvidia-dcgm-exporter-") for pod, _, _ in rows)
    assert len({team for _, team, _ in rows} - {None}) == 6
    assert {model for _, team, model in rows if team is None} == {"NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB"}


def test_mig_instances_repeat_the_cards_power_and_have_no_utilization(metric):
    assert label_values(metric["DCGM_FI_DEV_GPU_UTIL"], "GPU_I_ID") == {(None,)}
    instances = [one for one in metric["DCGM_FI_DEV_POWER_USAGE"] if "GPU_I_ID" in one.labels]
    profiles = label_values(instances, "UUID", "GPU_I_ID", "GPU_I_PROFILE")
    slices = Counter(card for card, _, profile in profiles for _ in range(int(profile[0])))
    assert set(slices.values()) == {5, 6, 7}
    readings = {(one.labels["UUID"], *pair) for one in instances for pair in zip(one.times_ms, one.values, strict=True)}
    assert len(readings) == len({reading[:2] for reading in readings})
    assert ("nvidia_com_mig_3g_40gb",) in label_values(metric["kube_pod_container_resource_requests"], "resource")


def test_a_time_sliced_card_is_copied_for_each_held_replica(metric):
    nodes = dict(label_values(metric["kube_node_labels"], "node", "label_nvidia_com_gpu_replicas"))
    copies = [one for one in metric["DCGM_FI_DEV_GPU_UTIL"] if "vgpu" in one.labels]
    assert {nodes[one.labels["Hostname"]] for one in copies} == {"4"}
    readings = [(one.labels["UUID"], *pair) for one in copies for pair in zip(one.times_ms, one.values, strict=True)]
    assert len(readings) > len(set(readings)) == len({reading[:2] for reading in readings})


def test_the_upgrade_changes_names_units_and_the_host_label(metric):
    def highest(name):
        return max(one.values[one.values < 2e9].max(initial=0) for one in metric[name])

    assert (highest("DCGM_FI_DEV_GPU_UTIL"), highest("DCGM_FI_DEV_GPU_UTIL_RATIO")) == (100, 1)
    assert max(one.values.max() for one in metric["DCGM_FI_DEV_FB_USED_BYTES"]) > 2**35
    assert all("Hostname" in one.labels for one in metric["DCGM_FI_DEV_FB_USED"])
    assert all("hostname" in one.labels for one in metric["DCGM_FI_DEV_FB_USED_BYTES"])


def test_blanks_leak_before_and_after_the_upgrade(metric):
    blank = {
        name for name in metric if name.startswith("DCGM") and any(one.values.max() > 1e14 for one in metric[name])
    }
    assert {"DCGM_FI_DEV_POWER_USAGE", "DCGM_FI_DEV_GPU_UTIL_RATIO"} <= blank
    assert any((one.values == 2147483632).any() for one in metric["DCGM_FI_DEV_GPU_UTIL"])


def test_an_outage_silences_a_held_node_until_a_new_exporter_starts(fleet):
    outage = fleet.world.incidents.outage
    node = fleet.world.nodes[outage.node].name
    start, end = (fleet.start_ms + second * 1000 for second in (outage.start, outage.end))

    def rows(first, last):
        return [one for one in fleet.series(first, last) if one.labels.get("Hostname") == node]

    before, after = rows(start - 60_000, start), rows(end, end + 60_000)
    assert rows(start, end) == []
    assert any("exported_pod" in one.labels for one in before)
    assert label_values(before, "UUID") == label_values(after, "UUID")
    assert label_values(before, "pod", "instance").isdisjoint(label_values(after, "pod", "instance"))


def test_pods_queue_finish_fail_and_vanish(fleet, metric):
    phases = defaultdict(dict)
    for one in metric["kube_pod_status_phase"]:
        phases[one.labels["uid"], one.labels["prometheus_replica"]][one.labels["phase"]] = one
    endings = set()
    for five in phases.values():
        assert len(five) == 5 and (sum(one.values for one in five.values()) == 1).all()
        last = next(phase for phase, one in five.items() if one.values[-1])
        endings.add((last, "stays" if five[last].times_ms[-1] > fleet.end_ms - 60_000 else "goes"))
    assert {("Pending", "stays"), ("Running", "goes"), ("Succeeded", "goes"), ("Failed", "goes")} <= endings

    created = {one.labels["uid"]: one.values[0] for one in metric["kube_pod_created"]}
    waits = [one.values[0] - created[one.labels["uid"]] for one in metric["kube_pod_status_scheduled_time"]]
    assert min(waits) >= 0 and max(waits) > 1800
    assert (None,) in label_values(metric["kube_pod_info"], "node")


def test_owners_and_names(metric):
    assert label_values(metric["kube_pod_owner"], "owner_kind") == {("Job",), ("ReplicaSet",), ("StatefulSet",)}
    assert label_values(metric["kube_job_owner"], "owner_kind") == {("CronJob",), (None,)}
    assert label_values(metric["kube_replicaset_owner"], "owner_kind") == {("Deployment",)}
    pods = label_values(metric["kube_pod_info"], "namespace", "pod", "uid")
    names = {pod[:2] for pod in pods}
    assert len(pods) > len(names) > len({name for _, name in names})
    placed = label_values(metric["kube_pod_info"], "created_by_kind", "created_by_name", "node")
    assert max(Counter(name for kind, name, node in placed if kind == "Job" and node).values()) == 2


def test_inference_follows_the_day(fleet):
    def usual_utilization(hour):
        start = fleet.start_ms + hour * 3_600_000
        series = fleet.series(start, start + 3_600_000, ["DCGM_FI_DEV_GPU_UTIL"])
        serving = [one.values for one in series if one.labels.get("exported_container") == "server"]
        return np.median(np.concatenate(serving))

    assert usual_utilization(14) > 2 * usual_utilization(2)
