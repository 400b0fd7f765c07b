"""What a job record means."""

import pytest

from gpuledger.core.errors import SourceError
from gpuledger.model.runs import gres_in
from gpuledger.sources.slurm import saved
from tests.sources.slurm.sacct import RUNNING, WAITING, at, output, read


def test_every_column():
    more = {"JobID": "7_3", "JobIDRaw": "9", "Cluster": "lab", "Partition": "gpu", "QOS": "high", "Reservation": "big"}
    found = read(output({**more, "Eligible": "2026-03-02T09:30:00", "Timelimit": "1-00:00:00"}))
    assert [batch.cluster for batch in found.batches] == ["lab"]
    assert found.runs == [
        {
            "table": "",
            "job": "7_3",
            "raw_id": "9",
            "user": "ada",
            "account": "nlp",
            "team": "",
            "submitted_ms": at("2026-03-02T09:00"),
            "eligible_ms": at("2026-03-02T09:30"),
            "start_ms": at("2026-03-02T10:00"),
            "end_ms": at("2026-03-02T12:00"),
            "time_limit_ms": 86_400_000,
            "finished": True,
            "state": "COMPLETED",
            "partition": "gpu",
            "qos": "high",
            "reservation": "big",
            "nodes": "gpu[1-2,5]",
            "gres": '[["gpu","a100",6.0]]',
            "tasks": 1,
            "utilization": None,
            "suspended_ms": None,
            "doubts": None,
            "listed_from_ms": None,
            "listed_until_ms": None,
            "job_name": "train",
            "wckey": None,
            "billing": 8,
        }
    ]


@pytest.mark.parametrize(
    ("tres", "billing"),
    [
        ("billing=21,cpu=1,gres/gpu=2,node=1", 21),
        ("cpu=1,gres/gpu=2,node=1", 0),
        ("gres/gpu=2", None),
        ("billing=1.50K,cpu=1,gres/gpu=2,node=1", None),
        ("billing=18446744073709551614,cpu=1,gres/gpu=2,node=1", None),
    ],
)
def test_the_billing_count(tres, billing):
    assert read(output({"AllocTRES": tres})).column("billing") == [billing]


@pytest.mark.parametrize(
    ("tres", "expected"),
    [
        ("gres/gpu=4", [("gpu", "", 4)]),
        ("gres/gpu:a100=4", [("gpu", "a100", 4)]),
        ("gres/gpu=4,gres/gpu:a100=3", [("gpu", "", 1), ("gpu", "a100", 3)]),
        ("gres/gpu:a100=1,gres/gpu:l40=2,gres/gpu=3", [("gpu", "a100", 1), ("gpu", "l40", 2)]),
        ("gres/gpu:1g.10gb=2,gres/gpu=2", [("gpu", "1g.10gb", 2)]),
        ("gres/gpumem=80G,gres/gpuutil=97,gres/gpu=1", [("gpu", "", 1)]),
        ("gres/shard:a100=2,gres/shard=2", [("shard", "a100", 2)]),
        ("gres/mps=1K,license/gpu=1", [("mps", "", 1024)]),
        ("cpu=1,gres/fpga=2", []),
    ],
)
def test_each_device_counts_once(tres, expected):
    assert list(gres_in(read(output({"AllocTRES": tres})).runs[0]["gres"])) == expected


@pytest.mark.parametrize("gres", ["gpu:2", "gpu:v100:2", "7696487:2", "gpu:1,gpu:k80:1,nic:3"])
def test_old_alloc_gres(gres):
    assert read(output({"AllocTRES": "cpu=1", "AllocGRES": gres})).gpu_seconds == 2 * 7200


def test_a_job_holds_what_it_was_given_and_waits_for_what_it_asked():
    asked = {"ReqTRES": "gres/gpu=1"}
    found = read(output(asked, {**asked, "AllocTRES": "cpu=1"}, {**WAITING, **asked, "AllocTRES": "gres/gpu=8"}))
    assert [gres_in(text) for text in found.column("gres")] == [(("gpu", "a100", 6),), (), (("gpu", "", 1),)]
    requests_alone = read(output(asked, without=["AllocTRES"]))
    assert (requests_alone.gpu_seconds, requests_alone.codes) == (7200, ["requested_gpus_only"])


def test_steps_are_never_runs():
    ids = ["1", "1.batch", "1.0", "2_1.extern", "2_1", "3+1", "3+1.0", "3+1.0+1", "4.0"]
    found = read(output(*({"JobID": job} for job in ids)))
    assert found.column("job") == ["1", "2_1", "3+1"]
    assert found.codes == ["steps_without_job"]
    assert "1 job (4)" in found.notes.findings[0].message


@pytest.mark.parametrize("rows", [[], [{"JobID": "1.batch"}]])
def test_no_jobs_make_one_empty_batch(rows):
    (batch,) = read(output(*rows)).batches
    assert (batch.cluster, len(batch.runs), batch.covered) == ("default", 0, None)


@pytest.mark.parametrize(
    ("job", "tasks"), [("9_[4-9]", 6), ("9_[0-9%2]", 10), ("9_[1,3,10-20:5]", 5), ("9_[1,3,5...]", 2), ("9_4", 1)]
)
def test_array_ranges(job, tasks):
    assert read(output({**WAITING, "JobID": job})).column("tasks") == [tasks]


@pytest.mark.parametrize("without", [[], ["NodeList"], ["ElapsedRaw"], ["NodeList", "AllocTRES"]])
@pytest.mark.parametrize("start", ["None", "2026-03-02T12:00:00"])
def test_cancelled_before_it_started(start, without):
    cancelled = {**WAITING, "State": "CANCELLED by 1", "Start": start, "End": "2026-03-02T12:00:00"}
    (run,) = read(output(cancelled, without=without)).runs
    assert (run["state"], run["start_ms"], run["finished"]) == ("CANCELLED", None, True)
    assert run["end_ms"] == at("2026-03-02T12:00")


def test_a_forecast_is_no_start_and_a_held_job_is_not_eligible():
    (run,) = read(output({**WAITING, "Start": "2026-03-03T00:00:00", "Eligible": "Unknown"})).runs
    assert [run[name] for name in ("start_ms", "end_ms", "eligible_ms", "finished", "nodes")] == [
        *[None] * 3,
        False,
        "",
    ]


def test_how_long_a_run_held():
    assert read(output({"ElapsedRaw": "60"})).gpu_seconds == 360
    assert read(output({"Elapsed": "1-00:00:01"}, without=["ElapsedRaw"])).gpu_seconds == 6 * 86401
    assert read(output({}, without=["ElapsedRaw"])).gpu_seconds == 6 * 7200
    assert read(output({}, without=["End"])).column("finished") == [True]
    found = read(output(RUNNING, {"End": "2026-03-02T15:00:00"}, without=["ElapsedRaw"]))
    assert {(run["job"], run["end_ms"], run["finished"]) for run in found.runs} == {
        ("1", at("2026-03-02T15:00"), False),
        ("2", at("2026-03-02T15:00"), True),
    }


def test_a_runaway_is_left_whole_with_its_limit():
    limits = ["60", "UNLIMITED", "Partition_Limit"]
    found = read(output(*({**RUNNING, "ElapsedRaw": "9000000", "TimelimitRaw": limit} for limit in limits)))
    assert (found.gpu_seconds, found.column("time_limit_ms")) == (3 * 6 * 9_000_000, [3_600_000, None, None])


@pytest.mark.parametrize(
    "start",
    ["2026-03-02T11:00:00", "2026-03-02 11:00:00", "2026-03-02T11:00", "1772445600", "2026-03-02T05:00:00-0500"],
)
def test_times(start):
    found = read(output({"Start": start}, {"Start": "2026-03-02T11:00:00"}), zone="Europe/Berlin")
    assert found.column("start_ms") == [at("2026-03-02T10:00")] * 2


@pytest.mark.parametrize(
    ("submit", "end", "elapsed", "start_utc"),
    [
        ("01:00", "04:00", "9000", "00:30"),
        ("01:00", "04:00", "5400", "01:30"),
        ("01:00", "02:10", "2400", "00:30"),
        ("02:45", "02:40", "600", "01:30"),
    ],
)
def test_the_hour_that_clocks_repeat(submit, end, elapsed, start_utc):
    times = {name: f"2026-10-25T{time}:00" for name, time in {"Submit": submit, "Start": "02:30", "End": end}.items()}
    found = read(output({**times, "ElapsedRaw": elapsed}), zone="Europe/Berlin")
    assert found.column("start_ms") == [at(f"2026-10-25T{start_utc}")]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"JobID": "x"}, "JobID 'x' is not a job id"),
        ({"Start": "03/02/2026"}, "Start '03/02/2026' is not a time"),
        ({"Start": "2026-02-30T00:00:00"}, "Start '2026-02-30T00:00:00' is not a time"),
        ({"Start": "Unknown"}, "Start 'Unknown' is no time, though the job ran"),
        ({"End": "2026-03-01T00:00:00"}, "End .* is before Start"),
        ({"ElapsedRaw": "-5"}, "ElapsedRaw '-5' is not a whole number"),
        ({"ElapsedRaw": "999999999"}, "Start .* is after 2050"),
        ({"NodeList": "gpu[5-1]"}, "NodeList .* is not a list"),
        ({"AllocTRES": "gres/gpu=-1"}, "AllocTRES .* has '-1' for a number of GPUs"),
        ({"AllocTRES": "billing=8+"}, "AllocTRES .* is cut short"),
        ({"State": "12"}, "State '12' is not a job state"),
    ],
)
def test_a_bad_row_is_named(change, cause):
    text = output({}, change, {})
    with pytest.raises(SourceError, match=f"line 3: {cause}"):
        read(text)
    found = read(text, skip_bad_rows=True)
    assert (found.column("job"), found.codes) == (["1", "3"], ["bad_row"])


def test_untracked_gpus_are_unknown():
    for text, remedy in (
        (output({"AllocTRES": "cpu=1"}), "AccountingStorageTRES"),
        (output({}, without=["AllocTRES"]), "--format"),
    ):
        found = read(text)
        assert (found.codes, found.batches[0].covered, len(found.runs)) == (["gpus_not_tracked"], None, 1)
        assert remedy in found.notes.findings[0].remedy


@pytest.mark.parametrize(
    ("change", "first", "last"),
    [
        ({}, "03-02T00:00", "03-03T00:00"),
        ({"Start": "2026-03-01T23:00:00"}, "03-01T00:00", "03-03T00:00"),
        ({"Start": "2026-02-25T12:00:00", "ElapsedRaw": "432000"}, "03-02T00:00", "03-03T00:00"),
        ({"End": "2026-03-03T00:00:00", "ElapsedRaw": "50400"}, "03-02T00:00", "03-03T00:00"),
        (RUNNING, "03-02T00:00", "03-02T12:00"),
    ],
)
def test_the_time_that_a_file_covers(change, first, last):
    assert read(output(change)).batches[-1].covered == (at(f"2026-{first}"), at(f"2026-{last}"))


@pytest.mark.parametrize("state", [{"End": "2026-03-30T10:00:00"}, RUNNING])
def test_a_file_does_not_cover_the_weeks_that_its_last_job_runs_into(state):
    text = output({}, {"ElapsedRaw": str(28 * 86400), **state})
    assert read(text).batches[-1].covered == (at("2026-03-02T00:00"), at("2026-03-03T00:00"))


def test_a_file_covers_the_period_given_for_it_up_to_when_it_was_saved():
    march = at("2026-03-01T00:00"), at("2026-04-01T00:00")
    assert read(output({}), period=march).batches[-1].covered == march
    assert read(output(RUNNING), period=march).batches[-1].covered == (march[0], at("2026-03-02T12:00"))
    unended = read(output({}), period=march, now_ms=at("2026-03-20T00:00"))
    assert unended.batches[-1].covered == (march[0], at("2026-03-03T00:00"))


def test_batches_are_of_one_cluster_and_bounded(monkeypatch):
    monkeypatch.setattr(saved, "_BATCH_RUNS", 2)
    text = output(*({"Cluster": name} for name in "abaaa"))
    sizes = [(batch.cluster, len(batch.runs), bool(batch.covered)) for batch in read(text).batches]
    assert sizes == [("a", 2, False), ("a", 2, True), ("b", 1, True)]
    assert {batch.cluster for batch in read(text, cluster="c").batches} == {"c"}
