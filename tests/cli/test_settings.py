import pytest

import gpuledger
from tests.scenario import HOUR, Recording


def test_all_mistakes_are_listed_at_once(books):
    books.configure("""
        curency = "USD"
        billing = { floor = 2, model = "busy" }
        rate = [{ per_gpu_hour = "-1" }, { gpu_model = "*" }]
    """)
    with pytest.raises(gpuledger.InputError) as error:
        books.report()
    lines = str(error.value).splitlines()[1:]
    places = [
        "2: curency",
        "3: billing.floor",
        "3: billing.model",
        "4: rate[1].per_gpu_hour",
        "4: rate[2] has no `per_gpu_hour` or `per_service_unit`.",
    ]
    assert len(lines) == len(places)
    assert all(line.startswith(f"  {books.config}, line {place} ") for line, place in zip(lines, places, strict=True))
    assert "Did you mean 'currency'" in lines[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('timezone = "Europe/Berln"', "Did you mean 'Europe/Berlin'"),
        ('telemetry.max_gap = "2h"', "out of range"),
        ('team = [{ name = "a", match = { nmespace = "a" } }]', "cannot match on 'nmespace'"),
        ("rate = [{ per_gpu_hour = 1, from = 2026-02-01, until = 2026-02-01 }]", "never in force"),
        ("billing.change = [{ from = 2026-02-15 }]", "Use 2026-02-01"),
        ("currency = USD", "line 1.*not valid TOML"),
    ],
)
def test_a_mistake_names_its_place(books, settings, message):
    with pytest.raises(gpuledger.InputError, match=message):
        books.configure(settings).report()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_in_the_current_folder_is_used_and_numbers_are_as_typed(books, monkeypatch, encoding):
    books.ingest(Recording().gpu(0, 0, HOUR, "a/p"))
    monkeypatch.chdir(books.folder)
    # As a binary fraction 2.675 is just under, and would round down.
    (books.folder / "gpuledger.toml").write_text("[[rate]]\r\nper_gpu_hour = 2.675\r\n", encoding)
    assert str(gpuledger.Ledger(books.path).report().totals["cost"]) == "2.68"


def test_settings_in_another_encoding_are_refused(books, monkeypatch):
    books.ingest(Recording().gpu(0, 0, HOUR, "a/p"))
    monkeypatch.chdir(books.folder)
    (books.folder / "gpuledger.toml").write_text("# Zürich\n[[rate]]\nper_gpu_hour = 2\n", "cp1252")
    with pytest.raises(gpuledger.InputError, match="Save it as UTF-8"):
        gpuledger.Ledger(books.path).report()
