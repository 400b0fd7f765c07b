"""A fractional scheduler shows a pod on a card, and nothing bills it. Every scenario lasts two hours."""

import pytest

from tests.books.reconciliation.helpers import at_stake
from tests.metering.test_fractions import CARD_MIB, END, MIB, ask, gauge, hours, kai, tenant
from tests.scenario import HOUR, Recording


def test_a_tenant_whose_annotation_is_not_exported_is_a_break_beside_one_whose_is(books):
    recording = tenant(tenant(kai(80, groups="x"), "a/p", group="x", gpu_fraction="0.5"), "b/q", end=HOUR, group="x")
    assert books.ingest(recording).held() == hours(a=1)
    assert at_stake(books) == {("tenant_not_sized", "n1"): 1}


def test_a_tenant_with_the_labels_of_two_cards_has_two_without_its_count_of_devices(books):
    groups = {"runai_gpu_group_x": "x", "runai_gpu_group_y": "y"}
    recording = kai(80, 80, groups="xy").pod("a/p", 0, END, 0, annotations={"gpu_fraction": "0.25"}, labels=groups)
    assert (books.ingest(recording).held(), at_stake(books)) == (hours(a=1), {})


def test_a_tenant_that_is_bound_again_to_another_card_still_has_one(books):
    recording = tenant(
        tenant(kai(0, groups="y"), "a/p", end=60, group="x", gpu_fraction="0.25"), "a/p", gpu_fraction="0.25"
    )
    recording.series(
        "kube_pod_labels", {"namespace": "a", "pod": "p", "uid": "uid-p", "label_runai_gpu_group": "y"}, 1, 60, END
    )
    assert books.ingest(recording).held() == hours(a=0.5)


def hami_node(listed_from):
    recording = Recording().node("status_capacity", 10, listed_from, END, resource="nvidia_com_gpu")
    recording.series("hami_gpu_memory_limit_bytes", {"node": "n1", "device_uuid": "GPU-0"}, CARD_MIB * MIB, 0, END)
    return gauge(recording, "hami_vgpu_memory_allocated_bytes", "a/p", 0, CARD_MIB * MIB / 2, 0, HOUR // 2)


@pytest.mark.parametrize("has_record", [False, True])
def test_a_gauge_from_before_the_records_begin_is_a_break_unless_the_pod_has_one(books, has_record):
    recording = hami_node(listed_from=HOUR)
    books.ingest(ask(recording, "a/p", end=HOUR // 2, gpumem_percentage=50) if has_record else recording)
    assert at_stake(books).get(("gauge_without_record", None)) == (None if has_record else 0.5)


def test_a_stale_gauge_is_no_break_while_the_node_is_listed_and_idle(books):
    assert at_stake(books.ingest(hami_node(listed_from=0).gpu(0, 0, END, util=0))) == {}


@pytest.mark.parametrize(("gauged_until", "expected"), [(END, 1), (HOUR + 120, None)])
def test_a_node_that_only_its_monitor_still_shows_is_a_break(books, gauged_until, expected):
    recording = Recording().node("status_capacity", 10, 0, HOUR, resource="nvidia_com_gpu")
    recording.series("hami_gpu_memory_limit_bytes", {"node": "n1", "device_uuid": "GPU-0"}, CARD_MIB * MIB, 0, HOUR)
    ask(recording, "a/p", end=HOUR, gpumem_percentage=50).pod("b/elsewhere", 0, END, node="n2")
    books.ingest(gauge(recording, "hami_container_device_utilization_ratio", "a/p", 0, 50, 0, gauged_until))
    assert at_stake(books).get(("gauge_without_record", None)) == expected
