"""A catalog of an older format is migrated whole or not at all, in SQLite and in PostgreSQL."""

import shutil
import sqlite3
from contextlib import closing

import pyarrow as pa
import pytest

import gpuledger
from gpuledger.core.progress import quietly
from gpuledger.ledger.catalog import migrations, postgres
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.catalog.migrations import FORMAT_VERSION, columns_by_table, copy_table, tables_of
from gpuledger.ledger.catalog.sqlite import BACKUP_FILE
from gpuledger.ledger.store import Store
from gpuledger.metering.runs.current_records import replay
from gpuledger.metering.runs.run_records import ORDER
from gpuledger.model.runs import RUN_SCHEMA, RunDoubt, gres_text, with_all_columns
from gpuledger.pipeline.derive import freshness, remeter
from gpuledger.pipeline.maintenance.copy import catalog_checksum
from tests.books.months import errors
from tests.ledger.test_format import FORMAT_1, HELD, held

JANUARY_CHECKSUM = "22e50a208a785e4a370813e301f95edbe7ac87683bfc646fbfe770579acb96fd"


def format_of(place):
    with Store(place).read() as snapshot:
        return snapshot.as_stored.format_version()


def in_postgres(folder, shared_storage, monkeypatch):
    """Returns the URL of a shared ledger in format 1, with the rows and the files of the one in the folder."""
    url, files = shared_storage.place()[0], folder.with_name("files")
    with monkeypatch.context() as patch, Store(folder).read() as source:
        patch.setattr(postgres, "FORMAT_VERSION", 1)
        patch.setattr(postgres, "tables_of", lambda: tables_of(1))
        with Store(url, files=str(files)).receive() as arrival:
            for table, columns in columns_by_table(1).items():
                copy_table(source.as_stored, arrival.as_stored, table, columns)
            for entry in source.catalog.files():
                arrival.files.write(entry.path, memoryview(source.content(entry)))
    return url


@pytest.fixture
def old_folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "ledger")


@pytest.fixture(params=["sqlite", "postgres"])
def old_place(request, old_folder, monkeypatch):
    if request.param == "sqlite":
        yield old_folder
    else:
        shared_storage = request.getfixturevalue("shared_storage")
        with shared_storage.for_one_test():
            yield in_postgres(old_folder, shared_storage, monkeypatch)


def assert_whole(ledger):
    assert held(ledger) == HELD
    assert ledger.statement("2025-01").checksum == JANUARY_CHECKSUM
    assert [token.name for token in ledger.tokens()] == ["dashboard"]
    assert [line.team for line in ledger.statement("2025-02").lines if line.kind == "credit"] == ["physics"]
    assert ledger.verify(deep=True).ok


def test_the_formats_are_numbered_without_a_gap():
    assert list(migrations.MIGRATIONS) == list(range(2, FORMAT_VERSION + 1))


def test_the_first_writer_migrates(old_place):
    assert format_of(old_place) == 1
    with Store(old_place).write() as transaction:
        for table, columns in columns_by_table().items():
            names = ", ".join(f'"{column}"' for column in columns)
            transaction.as_stored.execute(f"SELECT {names} FROM {table} LIMIT 1").fetchall()
    assert format_of(old_place) == FORMAT_VERSION
    assert_whole(gpuledger.Ledger(old_place))


def test_a_migration_that_fails_leaves_the_old_format(old_place, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(migrations.MIGRATIONS, 2, [*migrations.MIGRATIONS[2], "DROP TABLE no_such_table"])
        with pytest.raises(gpuledger.LedgerError, match="no_such_table"), Store(old_place).write():
            pass
    assert format_of(old_place) == 1
    # Had the first steps stayed, they would now fail.
    with Store(old_place).write():
        pass
    assert format_of(old_place) == FORMAT_VERSION


def test_an_old_ledger_is_backed_up_without_being_changed(old_place, tmp_path):
    gpuledger.Ledger(old_place).backup(tmp_path / "backup")
    assert format_of(old_place) == 1
    (restored := gpuledger.Ledger(tmp_path / "restored")).restore(tmp_path / "backup")
    assert_whole(restored)


def test_a_backup_in_the_old_format_is_restored_and_continued(old_folder, tmp_path):
    with Store(old_folder).read() as snapshot:
        checksum = catalog_checksum(snapshot)
    with closing(sqlite3.connect(old_folder / "catalog.sqlite", isolation_level=None)) as catalog:
        catalog.executescript("PRAGMA journal_mode = DELETE; CREATE TABLE seal (taken_ms, checksum)")
        catalog.execute("INSERT INTO seal VALUES (0, ?)", [checksum])
    (old_folder / BACKUP_FILE).touch()
    (restored := gpuledger.Ledger(tmp_path / "restored")).restore(old_folder)
    assert format_of(restored.path) == FORMAT_VERSION
    assert_whole(restored)
    assert restored.backup(old_folder).files


def test_an_old_ledger_moves_to_postgres(old_folder, shared_storage, tmp_path):
    with shared_storage.for_one_test():
        url = shared_storage.place()[0]
        gpuledger.Ledger(old_folder).move(url, files=str(tmp_path / "files"))
        assert format_of(url) == FORMAT_VERSION
        assert_whole(gpuledger.Ledger(url))


def test_new_rules_rebuild_the_index_and_leave_expired_usage(old_folder):
    with closing(sqlite3.connect(old_folder / "catalog.sqlite", isolation_level=None)) as catalog:
        catalog.execute("UPDATE workloads SET labels = '{}'")
    store = Store(old_folder)
    with store.read() as snapshot:
        settings, before = snapshot.records.settings(1), snapshot.catalog.files(FileKind.USAGE)
    remeter.refresh(store, (0, 1), settings, quietly)
    with store.read() as snapshot:
        kept = set(before) & set(snapshot.catalog.files(FileKind.USAGE))
        assert not freshness.is_index_stale(snapshot, settings)
    assert [entry.path[:19] for entry in kept] == ["usage/2025-01/31-c1"]
    # The team red is known by its pod's label, which only a rebuilt index has.
    assert held(gpuledger.Ledger(old_folder)) == HELD


def test_reading_an_old_ledger_leaves_it_to_the_old_release(old_place, caplog):
    with Store(old_place).read() as snapshot:
        before = catalog_checksum(snapshot), set(snapshot.files.paths())
    assert_whole(gpuledger.Ledger(old_place))
    assert not gpuledger.Ledger(old_place).apply(dry_run=True).applied
    with Store(old_place).read() as snapshot:
        assert (catalog_checksum(snapshot), set(snapshot.files.paths())) == before
    assert format_of(old_place) == 1
    assert "`gpuledger apply` upgrades it" in caplog.text


def test_apply_upgrades_and_meters_again(old_place):
    change = gpuledger.Ledger(old_place).apply()
    # January has a late job, which the next close takes only with --accept-repricing.
    assert [one.code for one in change.findings] == ["repricing", "ledger_upgraded"]
    assert (change.changes, change.rows) == ([], [])
    assert format_of(old_place) == FORMAT_VERSION
    assert {one.code for one in gpuledger.Ledger(old_place).verify(deep=True).findings} == {"samples_expired"}
    assert_whole(gpuledger.Ledger(old_place))


def test_a_corrected_rule_adjusts_a_closed_month_once_it_is_accepted(tmp_path):
    ledger = gpuledger.Ledger(shutil.copytree(FORMAT_1.with_name("format_1_resized"), tmp_path / "ledger"))
    january = ledger.statement("2025-01")
    assert {line.team: line.held_gpu_hours for line in january.lines} == {"physics": 4 * 15, "biology": 3}

    def adjustments(statement):
        return [(one.team, one.cause, one.held_gpu_hours, one.amount) for one in statement.lines if one.corrects]

    # The job held 8 x 10 + 4 x 5 = 100 hours, and 60 were billed.
    owed = [("physics", "rules", 40, 80)]
    assert adjustments(ledger.statement("2025-02")) == owed
    refused = ledger.close("2025-02")
    assert (refused.outcome, errors(refused)) == ("refused", ["repricing"])
    assert adjustments(ledger.close("2025-02", accept_repricing=True).statement) == owed
    assert "repricing accepted" in ledger.log()[-1].detail
    assert ledger.statement("2025-01") == january
    assert "corrected accounting rules" in str(ledger.explain(ledger.statement("2025-02").lines[-1].id).to_dict())

    (tmp_path / "late.csv").write_text("job,team,gpus,start,end\n9,late,1,2025-01-03 00:00,2025-01-03 02:00\n")
    ledger.ingest(tmp_path / "late.csv", cluster="cloud")
    assert adjustments(ledger.statement("2025-03")) == [("late", "data", 2, 4)]


@pytest.mark.parametrize("dry_run", [True, False])
def test_an_upgrade_says_what_its_rules_do_to_closed_months(tmp_path, dry_run):
    folder = shutil.copytree(FORMAT_1.with_name("format_1_resized"), tmp_path / "ledger")
    repricing, upgraded = gpuledger.Ledger(folder).apply(dry_run=dry_run).findings
    assert (repricing.code, repricing.subject, upgraded.code) == ("repricing", "2025-01", "ledger_upgraded")
    assert "corrected rules" in repricing.message and "net $80.00" in repricing.message
    assert format_of(folder) == (1 if dry_run else FORMAT_VERSION)


def test_a_run_that_was_stored_without_its_gpus_is_corrected_by_a_new_ingest():
    def record(ingest_id, **values):
        run = {"table": "", "job": "1", "raw_id": "1", "start_ms": 1000, "end_ms": 2000, "finished": True}
        runs = pa.Table.from_pylist([run | {"state": "COMPLETED"} | values], RUN_SCHEMA)
        return runs.append_column(ORDER, pa.array([ingest_id]))

    def as_format_1(runs):
        return with_all_columns(runs.drop_columns(["suspended_ms", "doubts", "listed_from_ms", "listed_until_ms"]))

    def gres_of(*records):
        return replay(pa.concat_tables(records))["gres"].to_pylist()

    two_gpus = gres_text({("gpu", ""): 2})
    requested = record(2, gres=two_gpus, doubts=RunDoubt.REQUESTED_ONLY.value)
    assert gres_of(as_format_1(record(1, gres="")), requested) == [two_gpus]
    # A correction that the last release took still stands, and a record that lists no resources is no correction.
    old = as_format_1(record(1, gres=two_gpus))
    assert gres_of(old, as_format_1(record(2, gres=""))) == [""]
    assert gres_of(old, record(2, gres="", doubts=RunDoubt.NO_RESOURCES.value)) == [two_gpus]


@pytest.mark.parametrize("remedy", ["restore", "discard"])
def test_an_old_ledger_with_a_lost_file_can_still_be_repaired(old_folder, tmp_path, remedy):
    ledger = gpuledger.Ledger(old_folder)
    ledger.backup(tmp_path / "backup")
    next(old_folder.glob("runs/2025-02/*")).unlink()
    with pytest.raises(gpuledger.LedgerError, match=r"runs/2025-02.*is missing. Run `gpuledger verify`"):
        ledger.apply()
    assert not ledger.verify().ok
    if remedy == "restore":
        ledger.restore(tmp_path / "backup", damaged_only=True)
        assert_whole(ledger)
    else:
        assert ledger.verify(discard_damaged=True).ok
        assert held(ledger)["physics"] == HELD["physics"] - 1
