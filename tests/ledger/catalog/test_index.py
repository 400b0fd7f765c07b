"""What a snapshot's index remembers, and when it forgets."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gpuledger.core.times import BEGINNING_MS, FOREVER_MS
from gpuledger.ledger.catalog.packed_facts import pack
from gpuledger.ledger.store import Store
from gpuledger.model.evidence import Kind, Span, Subject
from gpuledger.model.usage import WorkloadRow

ALWAYS = BEGINNING_MS, FOREVER_MS


def pod(name, start_ms, end_ms):
    return WorkloadRow(
        "a", name, "", *ALWAYS, "n1", start_ms, end_ms, None, "scheduler", None, None, None, 1, None, "{}"
    )


def entry(kind, name, *facts):
    return Subject(kind, name), pack([Span(fact, (), "", 0, 1, 0) for fact in facts]), (0, 1)


def index_of(transaction):
    return transaction.index(transaction.catalog.cluster_id("c"))


def test_what_was_read_is_forgotten_at_each_write(tmp_path):
    with Store(tmp_path).write() as transaction:

        def read():
            index = index_of(transaction)
            nodes = [subject.name for subject in index.facts_of_kind(Kind.NODE)]
            assert nodes == list(index.packed_by_name(Kind.NODE))
            return nodes, [row.workload for row in index.workloads_during(ALWAYS)]

        assert read() == ([], [])
        index_of(transaction).save([entry(Kind.NODE, "n1", "labels")])
        assert read() == (["n1"], [])
        index_of(transaction).save_workloads([], [pod("p", 1, 2)])
        assert read() == (["n1"], ["p"])
        index_of(transaction).remove([Subject(Kind.NODE, "n1")])
        assert read() == ([], ["p"])
        index_of(transaction).clear()
        assert read() == ([], [])


def test_a_part_of_a_period_that_was_read_has_the_workloads_that_the_database_gives(tmp_path):
    store, edges = Store(tmp_path), [None, *range(5)]
    with store.write() as transaction:
        index = index_of(transaction)
        index.save_workloads([], [pod(f"{start}-{end}", start, end) for start in edges for end in edges])

    @settings(max_examples=30, deadline=None)
    @given(st.lists(st.tuples(st.integers(-1, 5), st.integers(-1, 5)), min_size=2, max_size=4))
    def check(intervals):
        with store.read() as remembering:
            for interval in intervals:
                with store.read() as fresh:
                    stored = fresh.index(index.cluster_id).workloads_during(interval)
                assert remembering.index(index.cluster_id).workloads_during(interval) == stored

    check()


def test_only_subjects_that_mention_a_fact_are_unpacked(tmp_path):
    entries = [entry(Kind.POD, "a/p", "info", "gpu_group"), entry(Kind.POD, "a/q", "info", "gpu_groups")]
    with Store(tmp_path).write() as transaction:
        index_of(transaction).save(entries)
        found = index_of(transaction).facts_mentioning([one[0] for one in entries], ["gpu_group", "allocated"])
    assert {subject.name: len(spans) for subject, spans in found.items()} == {"a/p": 2}
