"""Token counters go through all that other evidence goes through."""

import pytest

import gpuledger
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.metering.tokens import rises
from tests.ledger.evidence import listed
from tests.metering.tokens.counting import all_rows, tokens
from tests.scenario import DAY, HOUR, Books, Recording, stop_clock, unix


def served(start, end, pod="ml/a"):
    return Recording().vllm(pod, "m", start, end, 600, since=-DAY, output=1)


def damage(books, kind):
    (books.path / listed(books, kind)[0].path).write_bytes(b"damaged")


@pytest.mark.parametrize("compacts", [False, True])
def test_a_retraction_is_as_if_the_ingest_had_never_run(books, tmp_path, compacts):
    kept = served(20 * HOUR, 23 * HOUR), served(25 * HOUR, 27 * HOUR)
    books.ingest(kept[0], Recording([*served(22 * HOUR, 26 * HOUR).lines, *served(0, HOUR, "ml/b").lines]), kept[1])
    if compacts:
        before = all_rows(books)
        books.ledger.compact()
        assert all_rows(books) == before
        assert [entry.entries for entry in listed(books, FileKind.COUNTERS)] == [2 * 6 * 5, 2 * 6 * 3]
    books.ledger.retract(2)
    assert all_rows(books) == all_rows(Books(tmp_path / "other").ingest(*kept))
    assert books.ledger.verify(deep=True).ok
    books.ledger.retract(1)
    books.ledger.retract(3)
    assert not listed(books)


@pytest.mark.embedded
def test_a_backup_and_a_new_name_keep_the_tokens(books, tmp_path):
    books.ingest(served(0, HOUR)).ledger.backup(tmp_path / "backup")
    restored = Books(tmp_path / "restored")
    restored.ledger.restore(tmp_path / "backup")
    restored.ledger.rename_cluster("default", "prod")
    assert tokens(restored, by="cluster") == {"prod": 3000}


def test_a_shared_ledger_keeps_tokens(tmp_path, new_shared_ledger):
    books = Books(tmp_path / "shared", place=new_shared_ledger()).ingest(served(0, HOUR), served(HOUR, 2 * HOUR))
    books.ledger.compact()
    books.ledger.retract(1)
    assert tokens(books, by="hour") == {1: 3000}


@pytest.mark.embedded
def test_damaged_sums_are_made_again(books):
    damage(books.ingest(served(0, HOUR)), FileKind.TOKENS)
    assert not books.ledger.verify().ok
    assert books.ledger.verify(repair=True).ok
    assert tokens(books) == {"m": 3000}


def test_a_deep_check_finds_wrong_sums(books, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(rises, "_highest_before", lambda samples, goes_on: 0)
        books.ingest(served(0, HOUR))
    assert [one.code for one in books.ledger.verify(deep=True).findings] == ["usage_differs"]


@pytest.mark.embedded
def test_damaged_counters_hold_their_day_back_until_they_are_ingested_again(books):
    path = books.save(served(0, HOUR))
    books.ledger.ingest(path)
    damage(books, FileKind.COUNTERS)
    assert not books.ledger.verify().ok
    assert "awaiting_repair" in {one.code for one in books.ingest(served(HOUR, 2 * HOUR)).last.findings}
    # The repeat has more samples, and so is another file.
    path.write_text(served(0, HOUR + 1).text())
    assert "file_repaired" in {one.code for one in books.ledger.ingest(path).findings}
    assert tokens(books) == {"m": 6600}
    assert books.ledger.verify(deep=True).ok


def test_sums_outlive_their_samples(books):
    stop_clock(unix(200 * DAY))
    books.configure('[[rate]]\nper_gpu_hour = "2"\n[retention]\nsamples = "30d"\n')
    # December begins on day 29, and is not closed.
    books.ingest(served(26 * DAY, 30 * DAY).gpu(0, 26 * DAY, 30 * DAY, "ml/a", step=300))
    books.ledger.close("2026-11", force="a test")
    before = all_rows(books)
    books.ledger.compact()
    assert sum(entry.entries for entry in listed(books, FileKind.COUNTERS)) == 2 * 6 * 48
    assert books.ledger.verify(deep=True, repair=True).ok
    assert "usage_kept" in {one.code for one in books.ingest(served(26 * DAY, 27 * DAY, "ml/b")).last.findings}
    with pytest.raises(gpuledger.InputError, match="cannot be retracted"):
        books.ledger.retract(1)
    assert all_rows(books) == before
