"""Keys that come from a run's record, or from its slice: to group by, and to price by."""

import itertools

import pytest

import gpuledger
from tests.scenario import HOUR, Books, Recording
from tests.sources.slurm.sacct import RUNNING, output

MARCH = gpuledger.Period(month="2026-03")
TWO_GPUS = {"AllocTRES": "gres/gpu=2", "NodeList": "n1"}


def saved(*changes, **options):
    return Recording(output(*({**TWO_GPUS, **one} for one in changes), **options).splitlines())


def rates(*matches):
    """Usage that matches costs 1 an hour, and all else 10."""
    general = "[[rate]]\nper_gpu_hour = 10\n"
    return general + "".join(f"[[rate]]\nper_gpu_hour = 1\nmatch = {{ {m} }}\n" for m in matches)


@pytest.mark.parametrize(
    ("key", "column", "value"),
    [("job_name", "JobName", "eval"), ("reservation", "Reservation", "class"), ("wckey", "WCKey", "nsf")],
)
def test_a_column_of_the_record_groups_filters_and_prices(books, key, column, value):
    books.configure(rates(f'{key} = "{value}"')).ingest(saved({column: value}, {column: ""}))
    assert books.column("cost", key, during=MARCH) == {value: "4.00", None: "40.00"}
    assert books.total("held", during=MARCH, where=f"{key}={value}") == 4


def test_a_rate_for_one_size_of_slice(books):
    slices = {"AllocTRES": "gres/gpu:a100_1g.10gb=7"}
    books.configure(rates('slice_profile = "1g.*"')).ingest(saved(slices, {}))
    assert books.column("cost", "slice_profile", during=MARCH) == {"1g.10gb": "2.00", None: "40.00"}


def test_a_rate_for_the_slice_that_a_pod_holds(books):
    recording = Recording().gpu(0, 0, HOUR, "a/p", engine=0.5, GPU_I_ID=1, GPU_I_PROFILE="7g.80gb")
    books.configure(rates('slice_profile = "7g.*"')).ingest(recording.gpu(1, 0, HOUR, "b/p"))
    assert books.column("cost") == {"a": "1.00", "b": "10.00"}


def test_a_file_that_lacks_a_column_does_not_erase_it(tmp_path):
    full = {"WCKey": "nsf", "Reservation": "class", "AllocTRES": "billing=5,gres/gpu=2"}
    files = [saved(full | RUNNING | {"ElapsedRaw": "60"}), saved({"Account": "moved"}, without=["JobName"])]
    for number, order in enumerate(itertools.permutations(files)):
        books = Books(tmp_path / str(number)).ingest(*order)
        (row,) = books.report(MARCH, by="account,job_name,wckey,reservation").rows
        assert [row[key] for key in ("account", "job_name", "wckey", "reservation")] == [
            "moved",
            "train",
            "nsf",
            "class",
        ]
        assert books.ledger.verify(deep=True).findings == []


def test_a_later_record_corrects_a_name(books):
    books.ingest(saved({"WCKey": "nsf"}), saved({"WCKey": ""}))
    assert books.held("wckey", during=MARCH) == {None: 4}
