"""Turns `sacct --json` and slurmrestd's job replies, from Slurm 21.08 to 25.11, into sacct's columns."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Struct, field

from gpuledger.core.errors import SourceError
from gpuledger.sources.run_options import Notes
from gpuledger.sources.slurm.jobs import Records

MAX_JSON_BYTES = 2**29
_JOBS_AT_ONCE = 20_000
_COLUMNS = (
    *("JobID", "JobIDRaw", "Cluster", "User", "Account", "Partition", "QOS", "Reservation", "State", "NodeList"),
    *("Submit", "Eligible", "Start", "End", "ElapsedRaw", "Suspended", "TimelimitRaw", "AllocTRES", "ReqTRES"),
    *("JobName", "WCKey"),
)
# Slurm's 32-bit marks for "not set" and "infinite" start here.
_UNSET = 2**32 - 2
# Where the state is a list, these flags say more than the base state that comes first.
_OVERRIDING_FLAGS = ("REQUEUED", "RESIZING", "REVOKED")


class _Wrapped(Struct, gc=False):
    set: bool = True
    infinite: bool = False
    number: int = 0


_Number = int | _Wrapped | None


class _Time(Struct, gc=False):
    start: _Number
    submission: _Number = None
    eligible: _Number = None
    end: _Number = None
    elapsed: _Number = None
    suspended: _Number = None
    limit: _Number = None


class _Resource(Struct, gc=False):
    type: str
    count: _Number
    name: str | None = None


class _Tres(Struct, gc=False):
    allocated: list[_Resource] | None = None
    requested: list[_Resource] | None = None


class _Part(Struct, gc=False):
    """A job's membership of an array, or of a heterogeneous job."""

    job_id: _Number = None
    task_id: _Number = None
    task: str | None = None
    job_offset: _Number = None


class _State(Struct, gc=False):
    current: str | list[str] = ""


class _Names(Struct, gc=False):
    """An association or a reservation. In 21.08 the name of no reservation is 0."""

    name: str | int | None = None
    account: str | None = None
    cluster: str | None = None
    user: str | None = None


class _WCKey(Struct, gc=False):
    wckey: str | None = None


class _Job(Struct, gc=False):
    job_id: int
    time: _Time
    state: _State = field(default_factory=_State)
    tres: _Tres = field(default_factory=_Tres)
    array: _Part = field(default_factory=_Part)
    het: _Part = field(default_factory=_Part)
    association: _Names = field(default_factory=_Names)
    reservation: _Names = field(default_factory=_Names)
    cluster: str | None = None
    user: str | None = None
    account: str | None = None
    partition: str | None = None
    qos: str | int | None = None
    nodes: str | None = None
    # Tools that pass JSON on may turn a name such as "7" into a number.
    name: str | int | float | None = None
    wckey: _WCKey | str | None = None


class _Reply(Struct):
    jobs: list[msgspec.Raw] | None = None
    errors: list[Any] | None = None
    last_backfill: msgspec.Raw = msgspec.Raw()


def looks_like_json(beginning: str) -> bool:
    return beginning.lstrip().startswith("{")


def looks_like_reply(beginning: str) -> bool:
    return looks_like_json(beginning) and bool(re.search(r'"jobs"\s*:\s*\[|"[sS]lurm"\s*:\s*\{', beginning))


def read_reply(blocks: Iterable[bytes], known_bytes: int, notes: Notes) -> Iterator[Records]:
    jobs = _jobs(blocks, known_bytes, notes.where)
    # Tools that pass JSON on may turn 1 into 1.0 or "1".
    decoder = msgspec.json.Decoder(_Job, strict=False)
    for first in range(0, len(jobs), _JOBS_AT_ONCE):
        rows, numbers = [], []
        for number, raw in enumerate(jobs[first : first + _JOBS_AT_ONCE], first + 1):
            try:
                rows.append(_row(decoder.decode(raw)))
                numbers.append(number)
            except msgspec.DecodeError as error:
                notes.reject(f"job record {number}", str(error))
        if rows:
            columns = dict(zip(_COLUMNS, map(pa.array, zip(*rows, strict=True)), strict=True))
            yield Records(columns, "job record", np.array(numbers, np.int64))


def _jobs(blocks: Iterable[bytes], known_bytes: int, where: str) -> list[msgspec.Raw]:
    body = bytearray()
    for block in blocks:
        body += block
        if max(len(body), known_bytes) > MAX_JSON_BYTES:
            raise SourceError(f"{where} is over 512 MiB of JSON. Save shorter periods, or use sacct --parsable2.")
    try:
        reply = msgspec.json.decode(body, type=_Reply)
    except (msgspec.DecodeError, RecursionError) as error:
        raise SourceError(f"{where} is not one whole JSON reply of Slurm's ({error}). Save it again.") from None
    if reply.errors:
        first = reply.errors[0]
        description = (first.get("description") or first.get("error") or first) if isinstance(first, dict) else first
        raise SourceError(
            f"{where} is a reply in which Slurm reports an error: {str(description)[:200]}. Fetch it again."
        )
    if reply.jobs is None or reply.last_backfill or (reply.jobs and b'"job_state"' in bytes(reply.jobs[0])):
        raise SourceError(
            f"{where} holds no accounting records. Save `sacct --json`, or slurmrestd's /slurmdb/VERSION/jobs."
        )
    return reply.jobs


def _row(job: _Job) -> tuple[str, ...]:
    time, association = job.time, job.association
    states = [job.state.current] if isinstance(job.state.current, str) else job.state.current
    state = next((flag for flag in _OVERRIDING_FLAGS if flag in states), states[0] if states else "")
    suspended = int(_text(time.suspended) or 0)
    return (
        _job_id(job),
        str(job.job_id),
        job.cluster or association.cluster or "",
        job.user or association.user or "",
        job.account or association.account or "",
        job.partition or "",
        str(job.qos or ""),
        str(job.reservation.name or ""),
        state,
        job.nodes or "",
        *map(_text, (time.submission, time.eligible, time.start, time.end, time.elapsed)),
        f"{suspended // 3600}:{suspended // 60 % 60:02}:{suspended % 60:02}",
        _text(time.limit),
        _tres(job.tres.allocated),
        _tres(job.tres.requested),
        "" if job.name is None else str(job.name),
        (job.wckey.wckey if isinstance(job.wckey, _WCKey) else job.wckey) or "",
    )


def _job_id(job: _Job) -> str:
    array, whole = _text(job.array.job_id), _text(job.het.job_id)
    if array not in ("", "0") and job.array.task:
        return f"{array}_[{job.array.task.strip('[]')}]"
    if array not in ("", "0") and (task := _text(job.array.task_id)):
        return f"{array}_{task}"
    if whole not in ("", "0"):
        return f"{whole}+{_text(job.het.job_offset) or 0}"
    return str(job.job_id)


def _text(number: _Number) -> str:
    if isinstance(number, _Wrapped):
        number = number.number if number.set and not number.infinite else None
    return "" if number is None or _UNSET <= number < 2**32 else str(number)


def _tres(resources: list[_Resource] | None) -> str:
    """Returns the GPUs and the `billing` count as a list of sacct's. Nothing else in the list is read."""
    listed = [f"gres/{one.name}={_text(one.count) or 0}" for one in resources or () if one.type == "gres"]
    counts = {one.type: _text(one.count) for one in resources or ()}
    # As in sacct's text, a whole list leaves out a count of 0.
    billing = counts.get("billing", "0" if {"cpu", "node"} <= counts.keys() else "")
    return ",".join([*listed, f"billing={billing}"] if billing else listed)
