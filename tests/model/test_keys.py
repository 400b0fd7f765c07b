"""The table of keys agrees with what is made from it, and each key in it works."""

import pytest

from gpuledger.ledger.query import rollups
from gpuledger.model import keys
from gpuledger.model.keys import KEYS, KeyValues, Origin
from gpuledger.model.runs import RUN_SCHEMA
from gpuledger.model.usage import KEY_COLUMNS, WorkloadRow
from tests.scenario import HOUR, Books, Recording, period


@pytest.fixture(scope="module")
def one_pod(tmp_path_factory):
    recording = Recording().gpu(0, 0, HOUR, "a/p").pod("a/p", 0, HOUR)
    return Books(tmp_path_factory.mktemp("keys")).ingest(recording)


@pytest.mark.parametrize("key", keys.REPORT_KEYS)
def test_a_report_by_any_key_has_all_the_held_time(one_pod, key):
    assert list(one_pod.held(key).values()) == [1]


@pytest.mark.parametrize("key", keys.QUEUE_KEYS)
def test_the_queue_by_any_key_has_the_pod(one_pod, key):
    (row,) = one_pod.ledger.queue(period(0, HOUR), by=key).rows
    assert (key in row, row["started"]) == (True, 1)


def test_the_type_of_a_row_lists_the_keys():
    assert list(KeyValues.__annotations__) == [key.name for key in KEYS]


def test_a_key_is_stored_where_the_table_says():
    for key in KEYS:
        assert set(key.columns) <= {"cluster_id", *KEY_COLUMNS}, key.name
        assert key.origin is not Origin.WORKLOAD_RECORD or key.name in (*WorkloadRow._fields, *RUN_SCHEMA.names), (
            key.name
        )


def test_the_queue_knows_every_key_that_decides_a_team():
    assert set(keys.keys_of_rule("team")) <= set(keys.QUEUE_KEYS)


def test_rollups_with_other_columns_have_another_version():
    """If a new key or sum fails this, raise `rollups.VERSION`: stored rollups lack its column."""
    always = "cluster_id status on_card shared gpu_model scheduler"
    holder = f"{always} has_billing slice_profile namespace account table_team partition qos"
    assert (rollups.VERSION, [(" ".join(grain.keys), len(grain.sums)) for grain in rollups.GRAINS]) == (
        6,
        [(holder, 32), (f"{always} node", 5), (f"{holder} node user workload uid", 24)],
    )
