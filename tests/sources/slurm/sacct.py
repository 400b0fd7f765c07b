"""Small sacct outputs, and what the reader makes of them."""

import io
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

from gpuledger.core.times import to_ms
from gpuledger.model.readings import Batch
from gpuledger.model.runs import RUN_SCHEMA, gres_in
from gpuledger.sources.run_options import Notes, RecordOptions
from gpuledger.sources.slurm import saved
from tests.scenario import Recording, spelled

JOB = {
    "JobID": "1",
    "JobName": "train",
    "User": "ada",
    "Account": "nlp",
    "State": "COMPLETED",
    "Submit": "2026-03-02T09:00:00",
    "Start": "2026-03-02T10:00:00",
    "End": "2026-03-02T12:00:00",
    "ElapsedRaw": "7200",
    "NodeList": "gpu[1-2,5]",
    "AllocTRES": "billing=8,cpu=8,gres/gpu:a100=6,gres/gpu=6,node=3",
}
RUNNING = {"State": "RUNNING", "End": "Unknown"}
WAITING = {
    "State": "PENDING",
    "Start": "Unknown",
    "End": "Unknown",
    "ElapsedRaw": "0",
    "NodeList": "None assigned",
    "AllocTRES": "",
}


def at(time: str) -> int:
    return to_ms(datetime.fromisoformat(f"{time}Z"))


def output(*changes: dict, columns=None, without=(), delimiter="|") -> str:
    """A row for each change to JOB, numbered from 1."""
    names = [name for name in columns or {**JOB, **{k: "" for one in changes for k in one}} if name not in without]
    rows = [{**JOB, "JobID": str(number), **change} for number, change in enumerate(changes, 1)]
    return "".join(delimiter.join(line) + "\n" for line in [names, *([row.get(n, "") for n in names] for row in rows)])


def job(number, start, end, billing, gpus=1, *, nodes="n1", qos="normal", account="a", **more):
    """A change to JOB, with times in seconds from a scenario's start."""
    tres = more.pop("tres", f"gres/gpu={gpus}")
    return {
        "JobID": str(number),
        "Account": account,
        "QOS": qos,
        **dict.fromkeys(("Submit", "Start"), spelled(start)),
        "End": spelled(end),
        "ElapsedRaw": str(end - start),
        "NodeList": nodes,
        "AllocTRES": tres if billing is None else f"billing={billing},cpu=1,{tres},node=1",
    } | more


def records(*jobs):
    return Recording(output(*jobs).splitlines())


@dataclass
class Read:
    batches: list[Batch]
    notes: Notes

    @property
    def runs(self) -> list[dict]:
        return [run for batch in self.batches for run in batch.runs.to_pylist()]

    @property
    def codes(self) -> list[str]:
        return [finding.code for finding in self.notes.findings]

    @property
    def gpu_seconds(self) -> float:
        runs = {(run["raw_id"], run["start_ms"]): run for run in self.runs if run["start_ms"]}
        return sum(
            (run["end_ms"] - run["start_ms"]) / 1000 * count
            for run in runs.values()
            for kind, _, count in gres_in(run["gres"])
            if kind == "gpu"
        )

    def column(self, name: str) -> list:
        return [run[name] for run in self.runs]


def read(content: str | bytes, zone: str = "UTC", **options) -> Read:
    data = content.encode() if isinstance(content, str) else content
    assert saved.recognises(data[:65536])
    notes, chosen = Notes("jobs.psv"), RecordOptions(zone=ZoneInfo(zone), **options)
    batches = list(saved.read(io.BytesIO(data), chosen, notes))
    notes.settle(chosen)
    assert all(batch.runs.schema == RUN_SCHEMA for batch in batches)
    return Read(batches, notes)
