import json

import pytest

from gpuledger.core.errors import SourceError
from tests.sources.slurm.sacct import at, output, read

START = at("2026-03-02T10:00") // 1000


def wrapped(number):
    return {"set": number is not None, "infinite": False, "number": number or 0}


def job(number=wrapped, state=("COMPLETED",), **changes):
    gpus = [{"type": "gres", "name": name, "count": 6} for name in ("gpu", "gpu:a100")]
    billing = {"type": "billing", "name": None, "count": 8}
    times = {"submission": START - 3600, "eligible": START - 3600, "start": START, "end": START + 7200}
    return {
        "job_id": 1,
        "user": "ada",
        "name": "train",
        "wckey": {"wckey": "grant", "flags": []},
        "account": "nlp",
        "nodes": "gpu[1-2,5]",
        "state": {"current": state},
        "time": {**times, "elapsed": 7200, "suspended": 0, "limit": number(600)},
        "array": {"job_id": 0, "task_id": number(None), "task": None},
        "het": {"job_id": 0, "job_offset": number(None)},
        "reservation": {"id": 0, "name": 0},
        "tres": {"allocated": [{"type": "energy", "name": None, "count": -2}, billing, *gpus], "requested": gpus[:1]},
        "steps": [{"tres": {"allocated": gpus}}],
        **changes,
    }


def reply(*jobs, **more):
    return json.dumps({"meta": {"Slurm": {}}, "errors": [], "jobs": jobs, **more})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("record", [job(), job(state="COMPLETED"), job(lambda number: number, "COMPLETED", job_id=1.0)])
def test_every_version_gives_the_runs_of_parsable_output(record, encoding):
    parsable = output({"TimelimitRaw": "600", "WCKey": "grant", "Reservation": ""})
    assert read(reply(record).encode(encoding)).runs == read(parsable).runs


def test_ids():
    found = read(
        reply(
            job(job_id=8, array={"job_id": 7, "task_id": wrapped(0)}),
            job(job_id=7, array={"job_id": 7, "task_id": wrapped(None), "task": "1-9%2"}),
            job(job_id=9, array={"job_id": 9, "task_id": None, "task": "0x0E"}),
            job(job_id=21, het={"job_id": 20, "job_offset": wrapped(1)}),
        )
    )
    ids = [(run["job"], run["raw_id"], run["tasks"]) for run in found.runs]
    assert ids == [("7_0", "8", 1), ("7_[1-9%2]", "7", 9), ("9_[0x0E]", "9", 3), ("20+1", "21", 1)]


def test_open_and_unset_values():
    endless = {"set": False, "infinite": True, "number": 0}
    running, waiting, requeued = read(
        reply(
            job(state=["RUNNING"], time={"start": START, "end": 0, "elapsed": 60, "limit": endless}),
            job(state=["PENDING"], time={"start": 0, "end": 0, "eligible": 2**32 - 2}, nodes="None assigned"),
            job(state=["PENDING", "REQUEUED"]),
        )
    ).runs
    assert (running["finished"], running["end_ms"], running["time_limit_ms"]) == (False, (START + 60) * 1000, None)
    assert (waiting["start_ms"], waiting["eligible_ms"], waiting["gres"]) == (None, None, '[["gpu","",6.0]]')
    assert (requeued["state"], requeued["start_ms"]) == ("REQUEUED", START * 1000)


def test_invalid_utf8_loses_no_job():
    assert read(reply(job(name="@")).encode().replace(b"@", b"\xff")).column("job") == ["1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (reply(job(), errors=[{"description": "Connection refused"}]), "reports an error: Connection refused"),
        (reply(job())[:-20], "not one whole JSON reply"),
        (reply({"job_id": 1, "job_state": ["RUNNING"]}), "no accounting records"),
        (reply(job(), job(time="soon")), "job record 2: Expected"),
        (reply(job(time={"start": 10**30})), "job record 1: Start"),
    ],
    ids=["errors", "truncated", "squeue", "shape", "value"],
)
def test_refusals(text, message):
    with pytest.raises(SourceError, match=message):
        read(text)
