"""Fractions of cards under KAI, Run:ai, HAMi and Volcano (rule 11). Every scenario lasts two hours."""

import itertools

import pytest

from gpuledger.metering.holdings import build_history
from gpuledger.model.evidence import Kind, Span, Subject, pairs
from gpuledger.model.settings.schema import Telemetry
from gpuledger.sources.exporters.fractions import reader_for
from tests.books.reconciliation.helpers import at_stake
from tests.scenario import A100, HOUR, Books, Recording, exactly

END, MIB = 2 * HOUR, 2**20
CARD_MIB = 80 * 1024
RESERVATIONS = "kai-resource-reservation"


def node(units, *busy, resource="nvidia_com_gpu", model=A100, named=()):
    recording = Recording().node("status_capacity", units, 0, END, resource=resource)
    for card, (util, holder) in enumerate(itertools.zip_longest(busy, named)):
        recording.gpu(card, 0, END, holder, model=model, util=util)
    return recording


def ask(recording, name, devices=1, start=0, end=END, prefix="nvidia_com_", container="main", **amounts):
    """Adds a pod that requests devices and, by the rest of each resource's name, amounts of each."""
    namespace, pod = name.split("/")
    own = {"namespace": namespace, "pod": pod, "uid": f"uid-{pod}", "node": "n1", "container": container}
    counts = {"gpu" if prefix == "nvidia_com_" else "vgpu_number": devices} | amounts
    for resource, count in counts.items():
        recording.series(
            "kube_pod_container_resource_requests", own | {"resource": prefix + resource}, count, start, end
        )
    return recording.pod(name, start, end, 0)


def tenant(recording, name, start=0, end=END, group=None, **annotations):
    return recording.pod(name, start, end, 0, annotations=annotations, labels=group and {"runai_gpu_group": group})


def kai(*busy, groups=()):
    names = [f"{RESERVATIONS}/gpu-reservation-{card}" for card in range(len(busy))]
    recording = node(len(busy), *busy, named=names)
    for name, group in itertools.zip_longest(names, groups):
        recording.pod(name, 0, END, labels=group and {"runai_gpu_group": group})
    return recording


def gauge(recording, metric, name, card, value, start=0, end=END):
    namespace, pod = name.split("/")
    labels = {"namespace": "hami", "pod": "hami-x", "exported_namespace": namespace, "exported_pod": pod}
    return recording.series(metric, labels | {"device_uuid": f"GPU-{card}", "instance": "10.0.0.9"}, value, start, end)


def hours(**by_team):
    return {team: exactly(value) for team, value in by_team.items()}


def test_a_pod_holds_the_larger_of_its_shares_and_a_plain_request_is_a_whole_card(books):
    recording = node(20, 80, 80)
    ask(recording, "a/p", gpumem=CARD_MIB // 2, gpucores=10)
    ask(recording, "b/q", gpumem_percentage=10, gpucores=25)
    ask(recording, "c/whole")
    assert books.ingest(recording).held() == hours(a=1, b=0.5, c=2)
    assert (books.total("capacity"), at_stake(books)) == (exactly(4), {})


def test_a_whole_card_costs_the_same_after_the_last_fraction_has_gone(books):
    recording = ask(ask(node(20, 80, 0), "a/p", end=600, gpumem_percentage=60), "c/whole", start=HOUR)
    assert books.ingest(recording).held() == hours(a=0.1, c=1)


def test_the_time_before_a_node_was_divided_stays_time_sliced(books):
    recording = Recording().gpu(0, 0, END, model=A100).node("labels", 1, 0, END, label_nvidia_com_gpu_count=1)
    recording.node("status_capacity", lambda at: 4 if at < HOUR else 10, 0, END, resource="nvidia_com_gpu")
    ask(ask(recording, "a/replica", end=HOUR), "b/half", start=HOUR, gpumem_percentage=50)
    assert books.ingest(recording).held() == hours(a=0.25, b=0.5)


def test_amounts_are_for_each_device_of_each_container(books):
    recording = ask(node(30, 50, 50, 50), "a/p", devices=2, gpumem_percentage=25)
    ask(recording, "a/p", container="other", gpucores=30)
    # With no amount of memory, the second container has all of one card's.
    assert books.ingest(recording).held() == hours(a=2 * (0.5 + 1))


def test_shares_are_scaled_to_the_card_with_no_break_if_each_resource_fits(books):
    recording = ask(node(10, 90), "a/p", gpumem_percentage=90, gpucores=10)
    ask(recording, "b/q", gpumem_percentage=10, gpucores=60)
    assert books.ingest(recording).held() == hours(a=1.2, b=0.8)
    assert at_stake(books) == {}


def test_more_memory_than_the_card_has_is_scaled_and_is_a_break(books):
    recording = ask(ask(node(10, 90), "a/p", gpumem=61440), "b/q", gpumem=61440)
    assert books.ingest(recording).held() == hours(a=1, b=1)
    assert at_stake(books) == {("fractions_overbooked", "n1"): pytest.approx(1, abs=0.01)}
    limit = {"node": "n1", "device_uuid": "GPU-0"}
    books.ingest(Recording().series("hami_gpu_memory_limit_bytes", limit, 2 * CARD_MIB * MIB, 0, END))
    assert (books.held(), at_stake(books)) == (hours(a=0.75, b=0.75), {})


def test_a_successor_is_not_scaled_down_at_a_handover(books):
    recording = ask(node(10, 90), "a/p", end=HOUR, gpumem_percentage=80)
    ask(recording, "b/q", start=HOUR - 20, end=END - 20, gpumem_percentage=80)
    assert books.ingest(recording).held() == hours(a=0.8 * 3580 / HOUR, b=0.8)
    assert at_stake(books) == {}


def test_an_unhealthy_card_of_a_divided_node_is_one_card(books):
    recording = ask(node(20, 50, 0), "a/p", gpumem_percentage=100)
    recording.node("status_allocatable", 10, 0, END, resource="nvidia_com_gpu")
    assert books.ingest(recording).total("unavailable") == exactly(2)


def test_volcano_counts_devices_in_a_resource_of_its_own(books):
    recording = node(20, 50, 50, resource="volcano_sh_vgpu_number")
    ask(ask(recording, "a/p", prefix="volcano_sh_", vgpu_memory=CARD_MIB // 4), "b/whole", prefix="volcano_sh_")
    assert (books.ingest(recording).held(), at_stake(books)) == (hours(a=0.5, b=2), {})


def test_volcanos_gauge_gives_the_card_by_the_pods_name_alone(books):
    recording = node(20, 0, 80, resource="volcano_sh_vgpu_number")
    books.ingest(ask(recording, "a/p", prefix="volcano_sh_", vgpu_memory_percentage=50))
    labels = {"devID": "GPU-0", "NodeName": "n1", "podName": "p", "namespace": "volcano-system"}
    books.ingest(Recording().series("volcano_vgpu_device_memory_allocation_for_a_certain_pod", labels, 9, 0, END))
    assert books.held("gpu") == {"GPU-0": exactly(1)}


def test_memory_is_measured_or_else_labelled_or_else_a_break(books):
    books.ingest(ask(node(10, 0, model="Unheard of"), "a/p", gpumem=5000, gpucores=10))
    assert (books.held(), at_stake(books)) == (hours(a=0.2), {("card_memory_unknown", "n1"): 1.8})
    books.ingest(Recording().node("labels", 1, HOUR, END, label_nvidia_com_gpu_memory=20000))
    assert (books.held(), at_stake(books)) == (hours(a=0.5), {})
    books.ingest(Recording().series("DCGM_FI_DEV_FB_TOTAL", {"UUID": "GPU-0"}, 10000, HOUR, END))
    assert books.held() == hours(a=1)
    assert not books.ledger.verify(deep=True).findings


def with_gauges():
    recording = ask(ask(node(20, 90, 10), "a/p", gpumem=20480), "b/q", gpumem=20480)
    ask(recording, "c/r", gpumem=40960)
    gauges = Recording()
    for name, card, mib, util in (("a/p", 0, 20480, 60), ("b/q", 0, 20480, 30), ("c/r", 1, 40960, 10)):
        # The scheduler is not scraped in the second hour.
        gauge(gauges, "hami_vgpu_memory_allocated_bytes", name, card, mib * MIB, end=HOUR)
        gauge(gauges, "hami_container_device_utilization_ratio", name, card, util)
    return recording, gauges


@pytest.mark.parametrize("order", [1, -1])
def test_gauges_give_each_pod_its_card_and_its_own_activity(books, order):
    books.ingest(*with_gauges()[::order])
    assert books.held() == hours(a=0.5, b=0.5, c=1)
    assert books.column("busy") == hours(a=1.2, b=0.6, c=0.2)
    assert books.held("gpu") == {"GPU-0": exactly(1), "GPU-1": exactly(1)}
    assert (books.total("capacity"), at_stake(books)) == (exactly(4), {})
    assert not books.ledger.verify(deep=True).findings


def test_an_annotation_names_the_card_and_cannot_lessen_a_request(books):
    recording = ask(node(20, 90, 10), "a/p", gpumem=40960)
    recording.pod("a/p", 0, END, 0, annotations={"hami_io_vgpu_devices_allocated": "GPU-1,NVIDIA,1,0:;"})
    assert books.ingest(recording).held("gpu") == {"GPU-1": exactly(1)}


@pytest.mark.parametrize(
    "annotations", [{"gpu_fraction": "0.01"}, {"hami_io_vgpu_devices_allocated": "GPU-0,NVIDIA,1,0:;"}]
)
@pytest.mark.parametrize("replicas", [1, 4])
def test_an_annotation_changes_nothing_on_an_ordinary_node(books, annotations, replicas):
    recording = node(replicas, 50).node("labels", 1, 0, END, label_nvidia_com_gpu_replicas=replicas)
    books.ingest(recording.pod("a/p", 0, END, annotations=annotations))
    assert (books.held(), at_stake(books)) == (hours(a=2 / replicas), {})


def test_an_annotation_holds_nothing_on_a_node_without_gpus(books):
    recording = node(1, 0).pod("a/p", 0, END, 0, node="cpu", annotations={"gpu_fraction": "0.5"})
    assert (books.ingest(recording).held(), at_stake(books)) == ({}, {})


def test_tenants_are_on_the_card_of_their_group_and_the_reservation_holds_nothing(books):
    recording = tenant(kai(80, 20, groups="xy"), "a/p", group="x", gpu_fraction="0.5")
    tenant(recording, "b/q", group="y", gpu_memory="20480")
    assert books.ingest(recording).held() == hours(a=1, b=0.5)
    assert books.column("busy") == hours(a=0.8, b=0.1)
    assert at_stake(books) == {}
    assert "reservation_pod" not in books.codes()


def test_tenants_with_no_group_are_spread_over_the_reserved_cards(books):
    recording = tenant(kai(80, 40), "a/p", gpu_fraction="0.25", gpu_fraction_num_devices="2")
    assert books.ingest(recording).held("gpu") == {"GPU-0": exactly(0.5), "GPU-1": exactly(0.5)}
    assert at_stake(books) == {}


def test_a_whole_pod_with_no_label_does_not_take_a_reserved_card(books):
    recording = tenant(kai(90), "a/p", gpu_fraction="0.5").gpu(1, 0, END, model=A100, util=10).pod("b/q", 0, END)
    assert books.ingest(recording).column("busy") == hours(a=0.9, b=0.2)


def test_a_reservation_whose_tenants_are_hidden_is_a_break_that_names_the_allowlist(books):
    books.ingest(tenant(kai(80, 80, groups="xy"), "a/p", group="x", gpu_fraction="0.5"))
    assert books.held() == hours(a=1) | {RESERVATIONS: exactly(2)}
    assert at_stake(books) == {("reservation_pod", "n1"): 2}
    assert any("--metric-annotations-allowlist" in one.remedy for one in books.report().findings)


def test_a_reservation_that_comes_a_little_before_its_tenant_holds_nothing_in_any_order(tmp_path):
    tenants = tenant(Recording(), "a/p", start=HOUR + 30, end=END - 60, gpu_fraction="0.5")
    reservation = node(1, 0).pod(f"{RESERVATIONS}/gpu-reservation-0", HOUR - 60, END)
    for order in (1, -1):
        books = Books(tmp_path / str(order)).ingest(*[reservation, tenants][::order])
        assert (books.held(), at_stake(books)) == (hours(a=0.5 * 3510 / HOUR), {})


def test_runai_gives_the_fraction_in_a_gauge(books):
    labels = {"pod_namespace": "a", "pod_name": "p", "pod_uuid": "uid-p", "node": "n1"}
    recording = kai(50).pod("a/p", 0, END, 0).series("runai_allocated_gpu_count_per_pod", labels, 0.3, 0, END)
    assert books.ingest(recording).held() == hours(a=0.6)


@pytest.mark.parametrize(
    "annotations",
    [
        *({"gpu_fraction": text} for text in ("half", "0,5", "1.5", "0", "-0.5", "NaN", "500m")),
        {"gpu_memory": "4GB"},
        {"gpu_fraction": "0.5", "gpu_fraction_num_devices": "1e9"},
    ],
    ids=str,
)
def test_a_malformed_annotation_is_a_break_and_no_card(books, annotations):
    books.ingest(tenant(kai(0), "a/p", **annotations))
    assert (books.held(), at_stake(books)) == ({}, {("fraction_malformed", "n1"): 2})


@pytest.mark.parametrize("amounts", [{"gpumem": 4 * 2**30}, {"gpucores": 250}], ids=str)
def test_a_malformed_request_is_a_break_and_no_card(books, amounts):
    books.ingest(ask(node(10, 0), "a/p", **amounts))
    assert (books.held(), at_stake(books)) == ({}, {("fraction_malformed", "n1"): 2})


def test_settings_add_a_dialect(books):
    books.configure(
        """
        [[telemetry.dialect]]
        name = "ours"
        resources = { "example.org/gib" = "memory" }
        annotations = { "example.org/part" = "fraction" }
        memory_unit_mib = 1024
        reservation_namespaces = ["holders"]
        """
    )
    recording = node(2, 50, 50).pod("a/p", 0, END, 20, resource="example_org_gib").pod("holders/h", 0, END)
    assert books.ingest(tenant(recording, "b/q", example_org_part="0.1")).held() == hours(a=0.5, b=0.2)


def test_a_waiting_pod_asks_for_its_fraction():

    pod = Subject(Kind.POD, "a/p")
    asked = {"annotation_gpu-fraction": "0.25", "annotation_gpu-fraction-num-devices": "3"}
    facts = [
        (fact, detail) for one, fact, detail in reader_for(Telemetry()).read_metadata(pod, "u", asked) if one == pod
    ]
    spans = [Span(fact, detail, "s", 1000, 61000, 30000) for fact, detail in [*facts, ("info", pairs(uid="u"))]]
    assert [(row.state, row.gpus) for row in build_history(pod, spans, 300_000).rows] == [("Pending", 0.75)]


def test_each_container_is_paired_with_its_own_allocation(books):
    recording = ask(node(20, 50, 50), "a/p", gpumem_percentage=25)
    ask(recording, "a/p", container="other", gpumem=8192, gpucores=30)
    allocated = "GPU-0,NVIDIA,20480,0:;;GPU-1,NVIDIA,8192,30:;"
    recording.pod("a/p", 0, END, 0, annotations={"hami_io_vgpu_devices_allocated": allocated})
    assert books.ingest(recording).held("gpu") == {"GPU-0": exactly(0.5), "GPU-1": exactly(0.6)}


def test_a_total_in_a_gauge_may_be_spread_over_several_reserved_cards(books):
    labels = {"pod_namespace": "a", "pod_name": "p", "pod_uuid": "uid-p", "node": "n1"}
    recording = kai(50, 50).pod("a/p", 0, END, 0).series("runai_allocated_gpu_count_per_pod", labels, 0.6, 0, END)
    assert (books.ingest(recording).held(), at_stake(books)) == (hours(a=1.2), {})


def test_the_time_before_fractions_were_exported_is_a_break(books):
    recording = kai(50).pod("a/p", 0, END, 0).pod("b/hidden", 0, HOUR // 2, 0)
    labels = {"namespace": "a", "pod": "p", "uid": "uid-p", "annotation_gpu_fraction": "0.25"}
    books.ingest(recording.series("kube_pod_annotations", labels, 1, HOUR, END))
    assert (books.held(), at_stake(books)) == (hours(a=0.5), {("fractions_not_exported", "n1"): 0.75})


@pytest.mark.parametrize("quantity", ["20Gi", "20gi", "20480mi"])
def test_a_quantity_is_read_in_lower_case_too(books, quantity):
    recording = tenant(kai(50), "a/p", nvidia_com_container_main_gpu_memory_request=quantity)
    assert books.ingest(recording).held() == hours(a=0.5)


def test_use_that_is_billed_on_a_neighbours_readings_is_an_estimate(books):
    recording = tenant(kai(80, 80, groups="xy"), "alone/r", group="y", gpu_fraction="0.5")
    for name in ("a/p", "b/q"):
        tenant(recording, name, group="x", gpu_fraction="0.25")
    rows = books.ingest(recording).report(model="active").rows
    assert {row["team"]: row["estimated_gpu_hours"] for row in rows} == hours(a=0.5, b=0.5, alone=0)


def test_use_that_is_billed_on_a_pods_own_gauge_is_no_estimate(books):
    assert books.ingest(*with_gauges()).report(model="active").totals["estimated_gpu_hours"] == 0


@pytest.mark.parametrize(("units", "pods", "is_break"), [(10, 1, True), (4, 1, False), (10, 2, False)])
def test_a_node_that_may_be_hamis_is_not_silently_billed_as_time_sliced(books, units, pods, is_break):
    recording = node(units, 50).node("labels", 1, 0, END, label_nvidia_com_gpu_count=1)
    for number in range(pods):
        ask(recording, f"a/p{number}")
    assert books.ingest(recording).held() == hours(a=2 * pods / units)
    assert at_stake(books) == ({("units_ambiguous", "n1"): pytest.approx(1.8)} if is_break else {})


def test_more_whole_cards_than_a_divided_node_has_are_a_break(books):
    recording = ask(node(10, 50), "b/half", start=HOUR, gpumem_percentage=50)
    for name in ("a/p", "a/q", "a/r"):
        ask(recording, name, end=HOUR)
    assert list(at_stake(books.ingest(recording)).values()) == [pytest.approx(2)]
