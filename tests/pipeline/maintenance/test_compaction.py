"""Compaction leaves fewer files and changes nothing else: no figure, and nothing that a retraction would do."""

import json
import os
import random

import duckdb
import pyarrow as pa
import pytest

from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.storage import parquet
from gpuledger.ledger.storage.folder import Files
from gpuledger.model.usage import KEY_COLUMNS, USAGE_COLUMNS
from gpuledger.pipeline.maintenance import merge
from tests.ledger.evidence import derived, listed, overlapping_reads
from tests.metering.test_properties import records, telemetry
from tests.scenario import DAY, HOUR, MINUTE, Books, Recording, Sacct, exactly, job_table, period, stop_clock, unix
from tests.schedule.helpers import one_round

SEEDS = range(int(os.environ.get("PROPERTY_SEEDS", "3")))


def minutes(start, end, holder="a/p", **more):
    return Recording().gpu(0, start * MINUTE, end * MINUTE, holder, **more)


@pytest.fixture(autouse=True)
def long_after():
    stop_clock(unix(1000 * HOUR))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_retraction_after_any_compaction_is_as_if_that_ingest_had_never_run(tmp_path, monkeypatch, seed):
    choose, reads = random.Random(seed), overlapping_reads(seed)
    monkeypatch.setattr(merge, "SAMPLES_A_FILE", choose.choice([100, 10**6]))
    books, wrong = Books(tmp_path / "all"), choose.randrange(len(reads))
    for read in reads:
        books.ingest(read)
        if read is reads[-1] or choose.random() < 0.4:
            before = derived(books), books.ledger.ingests()
            books.ledger.compact()
            assert (derived(books), books.ledger.ingests()) == before
    files = listed(books)
    assert (books.ledger.compact().findings, listed(books)) == ([], files)
    assert books.ledger.verify(deep=True).ok
    books.ledger.retract(wrong + 1)
    assert derived(books) == derived(Books(tmp_path / "others").ingest(*reads[:wrong], *reads[wrong + 1 :]))


def test_a_sample_that_several_ingests_brought_is_stored_once(books):
    books.ingest(minutes(0, 20), minutes(5, 25), minutes(10, 30)).ledger.compact()
    books.ingest(minutes(0, 20))
    assert books.held() == {"a": 0.5}
    result = books.ledger.compact()
    assert (result.files_before, result.files_after) == (3, 2)
    assert [entry.entries for entry in listed(books, FileKind.READINGS)] == [60]
    for ingest_id, left in ((1, 30), (3, 25), (4, 20)):
        books.ledger.retract(ingest_id)
        assert books.held() == {"a": exactly(left / 60)}


def test_the_summary_of_old_ingests_follows_later_changes(books):
    def ingested():
        return [(end_ms - start_ms) // 60_000 for start_ms, end_ms in derived(books)["ingested"]]

    stop_clock(2**42 / 1000)
    books.ingest(minutes(0, 11), minutes(60, 81)).ledger.compact()
    books.ingest(minutes(120, 151))
    assert ingested() == [10, 20, 30]
    books.ledger.retract(2)
    books.ledger.compact()
    with books.ledger._store.write() as transaction:
        for start_ms in (0, 60_000):
            transaction.catalog.add_window(1, (start_ms, start_ms + 60_000), None, 1, 0, 0)
    before = books.ledger.ingests()
    assert ingested() == [2, 10, 30]
    books.ledger.compact()
    with books.ledger._store.read() as snapshot:
        assert snapshot._connection.execute("SELECT count(*) FROM windows WHERE ingest_id = 1").fetchone()[0] == 2
    assert (ingested(), books.ledger.ingests()) == ([2, 10, 30], before)


def test_a_retraction_reads_and_meters_only_the_days_around_it(books, monkeypatch):
    books.ingest(Recording().gpu(0, 0, 9 * DAY, "a/p", step=300), minutes(108 * 60, 109 * 60, "b/q", node="n2"))
    read, content = [], Files.content
    monkeypatch.setattr(Files, "content", lambda self, entry: read.append(entry) or content(self, entry))
    books.ledger.retract(2)
    assert {(entry.start_ms // 1000 - unix(0)) // DAY for entry in read} <= {3, 4, 5}
    assert books.held(during=period(0, 9 * DAY)) == {"a": 9 * 24}


def test_the_labels_of_what_was_retracted_leave_the_file(books):
    books.ingest(minutes(0, 20), minutes(20, 40, "secret/p")).ledger.compact()
    books.ledger.retract(2)
    (path,) = books.path.glob("readings/*/*")
    origins = parquet.table_from_bytes(path.read_bytes(), ["origin"])["origin"].chunk(0).dictionary
    assert [json.loads(text)["namespace"] for text in origins.to_pylist()] == ["a"]


@pytest.mark.parametrize(
    ("read", "options"),
    [
        (lambda team: Sacct().run(1, 0, HOUR, account=team), {}),
        (lambda team: job_table(f"1,{team},1,0,1"), {"replace": True}),
    ],
)
def test_corrections_keep_their_order(books, read, options):
    books.ingest(read("a"), read("b"), read("a"), read("c"), **options).ledger.compact()
    assert [entry.entries for entry in listed(books, FileKind.RUNS)] == [3]
    for ingest_id, team in ((4, "a"), (3, "b"), (2, "a")):
        books.ledger.retract(ingest_id)
        assert books.held() == {team: 1}


def test_runs_that_only_a_retracted_ingest_tied_together_come_apart(books):
    books.ingest(job_table("1,a,1,0,1"), job_table("2,a,1,0,5"), job_table("3,a,1,4,5")).ledger.compact()
    assert len(listed(books, FileKind.RUNS)) == 1
    books.ledger.retract(2)
    assert [(one.end_ms - one.start_ms) // 1000 for one in listed(books, FileKind.RUNS)] == [HOUR, HOUR]


def test_the_running_day_is_merged_by_hour_and_the_running_hour_is_left(books):
    books.ingest(*(minutes(start, start + 30) for start in range(0, 180, 30)))
    stop_clock(unix(3 * HOUR - 1))
    books.ledger.compact()
    assert [entry.entries for entry in listed(books, FileKind.READINGS)] == [120, 120, 60, 60]


def test_a_large_fleet_is_cut_by_hours_and_then_by_hosts(books, monkeypatch):
    fleet = Recording()
    for card in range(4):
        fleet.gpu(card, 0, 2 * HOUR, node=f"n{card}")
    monkeypatch.setattr(merge, "SAMPLES_A_FILE", 240)
    books.ingest(fleet).ledger.compact()
    files = [parquet.readings_from_bytes(path.read_bytes()) for path in books.path.glob("readings/*/*")]
    contents = sorted((len(one), *(series.origin.host for series in one.series)) for one in files)
    assert contents == [(240, "n0", "n1")] * 2 + [(240, "n2", "n3")] * 2


def test_a_file_with_hosts_of_every_part_is_not_read_again_for_each_part(books, monkeypatch):
    for start in range(0, 60, 15):
        fleet = Recording()
        for card in range(12):
            fleet.gpu(card, start * MINUTE, (start + 15) * MINUTE, "a/p", node=f"n{card:02}")
        books.ingest(fleet)
    samples_read, read = [], merge.SampleProvenance.of
    monkeypatch.setattr(merge, "SAMPLES_A_FILE", 120)
    monkeypatch.setattr(merge.SampleProvenance, "of", lambda file: samples_read.append(len(one := read(file))) or one)
    books.ledger.compact()
    assert [entry.entries for entry in listed(books, FileKind.READINGS)] == [120] * 12
    # Each sample is read to count it, to deal it out and to merge it.
    assert sum(samples_read) == 3 * 12 * 120
    assert books.held() == {"a": 12}


def test_an_ingest_or_a_retraction_during_a_merge_is_not_undone(books, monkeypatch):
    books.ingest(minutes(0, 30), minutes(30, 60), minutes(60, 90))
    meanwhile, written = [lambda: books.ledger.retract(2), lambda: books.ingest(minutes(0, 30))], merge.write_merged

    def interrupted(*given):
        new = written(*given)
        if meanwhile:
            meanwhile.pop()()
        return new

    monkeypatch.setattr(merge, "write_merged", interrupted)
    books.ledger.compact()
    assert [entry.entries for entry in listed(books, FileKind.READINGS)] == [120]
    books.ledger.retract(1)
    assert books.held() == {"a": 1}


def test_a_damaged_file_is_left_and_named(books):
    books.ingest(minutes(0, 30), minutes(30, 60), minutes(60, 90))
    lost = listed(books, FileKind.READINGS)[0]
    (books.path / lost.path).unlink()
    assert [(one.code, one.subject) for one in books.ledger.compact().findings] == [("not_compacted", lost.path)]
    assert [entry.entries for entry in listed(books, FileKind.READINGS)] == [60, 120]


def test_compacted_usage_gives_the_same_rows_whatever_their_size(tmp_path):
    def rows(time_us):
        numbers = {"time_us": time_us, "activity_measured_us": time_us, "memory_peak_mib": None}
        return pa.table({name: ["x" if name in KEY_COLUMNS else numbers.get(name, 7)] for name in USAGE_COLUMNS})

    tables = [rows(time_us).cast(parquet.no_usage().schema) for time_us in (2**32 - 1, 2**32, 2**60)]
    contents = [parquet.compacted_usage_to_bytes(table, 1) for table in tables] + [parquet.usage_to_bytes(tables[2], 1)]
    for number, content in enumerate(contents):
        (tmp_path / f"{number}.parquet").write_bytes(content)
    assert list(map(parquet.usage_from_bytes, contents)) == [*tables, tables[2]]
    paths = ", ".join(f"'{tmp_path}/{number}.parquet'" for number in range(4))
    read = pa.table(duckdb.sql(f"SELECT * EXCLUDE cluster_id FROM {parquet.usage_sql(paths)} ORDER BY time_us"))
    assert read.to_pylist() == pa.concat_tables([*tables, tables[2]]).to_pylist()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_retraction_from_an_unruly_fleet_leaves_what_a_rebuild_makes(books, seed):
    choose = random.Random(3000 + seed)
    # One file an hour, so that a retraction reads only some of them.
    stop_clock(unix(DAY + 20 * HOUR))
    inventory = '[[inventory]]\nnodes = "n[1-3]"\ngpu_model = "H"\ngpus_per_node = 4'
    books.configure(choose.choice(["", inventory, 'timezone = "Asia/Kolkata"', 'telemetry.max_gap = "20m"']))
    lines = telemetry(choose).lines + records(choose).lines + minutes(23 * 60, 26 * 60, None, job=7, step=60).lines
    by_time = {}
    for line in lines:
        by_time.setdefault(int(line.rpartition(" ")[2]) // (40 * MINUTE * 1000), []).append(line)
    jobs = [Sacct().run(7 + n, DAY - n * 9 * HOUR, DAY + HOUR, nodes=choose.choice(["n1", "n3"])) for n in range(2)]
    reads = [Recording(own) for own in by_time.values() if any("status_phase" not in line for line in own)] + jobs
    books.ingest(*reads)
    if seed % 2:
        books.ledger.compact()
    for ingest_id in choose.sample(range(1, len(reads) + 1), 3):
        retracted = books.ledger.retract(ingest_id) and derived(books)
        assert books.ledger.verify(repair=True).ok
        assert retracted == derived(books)


def test_the_schedule_compacts_once_an_hour(books):
    books.configure('[retention]\nsamples = "1y"').ingest(minutes(0, 30), minutes(30, 60))
    assert one_round(books)["compaction"].state == "ok"
    one_round(books.ingest(minutes(60, 90)))
    assert [entry.entries for entry in listed(books, FileKind.READINGS)] == [120, 60]
