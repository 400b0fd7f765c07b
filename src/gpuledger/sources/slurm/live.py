"""Reads the local cluster through the real sacct, a window at a time."""

import io
import os
import pwd
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow.compute as pc

from gpuledger.core.errors import SourceError
from gpuledger.core.findings import Finding
from gpuledger.core.times import DAY_MS, HOUR_MS, SECOND_MS, Interval, cut_at_multiples
from gpuledger.model.evidence import DEFAULT_CLUSTER, Facts
from gpuledger.model.readings import Batch
from gpuledger.model.runs import RUN_SCHEMA
from gpuledger.sources.run_options import Notes, RecordOptions
from gpuledger.sources.slurm import saved, usage_factors
from gpuledger.sources.slurm.commands import TooMuch, configuration, lines_of, listing, output_of, slurm_time
from gpuledger.sources.slurm.facts import Accounting

# The text that users type must be in neither the first column nor the last, for `_with_plain_rows`.
_FORMAT = (
    "JobID,JobIDRaw,Cluster,User,Account,Partition,QOS,Reservation,State,Submit,Eligible,Start,End,"
    "ElapsedRaw,Suspended,Timelimit,NodeList,JobName,WCKey,ReqTRES,AllocTRES"
)
_FLAGS = ("--allusers", "--allocations", "--duplicates", "--local", "--parsable2", "--noconvert")
_DELIMITER = b"\x1f"
_SHORTEST_WINDOW_MS = HOUR_MS
_IDS_AT_ONCE = 1000


class Slurm:
    def __init__(self, options: RecordOptions, notes: Notes) -> None:
        self._options = replace(options, zone=ZoneInfo("UTC"), cluster=None)
        self._renamed = options.cluster
        self._notes = notes
        self._window_ms = DAY_MS
        self._saw_gpus = False
        self._named_by_sacct: str | None = None
        self._failed: set[str] = set()

    @cached_property
    def name(self) -> str:
        return f"sacct {self._renamed or self._named_by_slurm or ''}".strip()

    @property
    def cluster(self) -> str:
        """The name under which the runs are stored."""
        return self._renamed or self._named_by_sacct or self._named_by_slurm or DEFAULT_CLUSTER

    def windows(self, start_ms: int, end_ms: int) -> Iterator[Interval]:
        """Yields windows of a day, or shorter ones once slurmdbd has found a day too much."""
        while start_ms < end_ms:
            window = next(cut_at_multiples(start_ms, end_ms, self._window_ms))
            yield window
            start_ms = window[1]

    def read(self, window: Interval) -> list[Batch]:
        """Returns the current record of every run that was waiting or running in the window, and the window's facts."""
        now_ms = int(time.time()) * SECOND_MS
        batches = self._read_jobs(window)
        if window[1] > now_ms - HOUR_MS:
            batches += self._read_held_jobs(window)
        cluster = self.cluster
        batches = [Batch(cluster, runs=batch.runs) for batch in batches if batch.runs]
        last = batches.pop() if batches else Batch(cluster, runs=RUN_SCHEMA.empty_table())
        tracked, sees_all = self._tracks_gpus(cluster, bool(last.runs)), self._sees_all_jobs
        if window[0] < now_ms:
            past = window[0], min(window[1], now_ms)
            last.facts = self._read_facts(past)
            last.covered = past if tracked and sees_all else None
        return [*batches, last]

    def _read_jobs(self, window: Interval) -> list[Batch]:
        start_ms, end_ms = window
        try:
            # A window lists only jobs that had become eligible. A job that is cancelled while held never becomes so.
            return self._run_sacct(window) + _not_eligible(
                self._run_sacct(window, "--state=CANCELLED,DEADLINE"), window
            )
        except TooMuch:
            if end_ms - start_ms <= _SHORTEST_WINDOW_MS:
                raise
        while self._window_ms >= end_ms - start_ms:
            self._window_ms //= 2
        return [batch for part in self.windows(start_ms, end_ms) for batch in self._read_jobs(part)]

    def _read_held_jobs(self, window: Interval) -> list[Batch]:
        """Reads the jobs that are held, or wait for another or for their time. sacct shows those only by their ids."""
        try:
            lines = lines_of("squeue", "--all", "--local", "--noheader", "--states=PENDING", "--format=%F %r")
        except SourceError as error:
            self._note_missing_details("held jobs", error)
            return []
        waiting = (line.strip().partition(" ") for line in lines)
        ids = sorted({job for job, _, reason in waiting if job.isdigit() and reason not in ("Priority", "Resources")})
        asked = (",".join(ids[first : first + _IDS_AT_ONCE]) for first in range(0, len(ids), _IDS_AT_ONCE))
        return _not_eligible([batch for some in asked for batch in self._run_sacct(window, f"--jobs={some}")], window)

    def _run_sacct(self, window: Interval, *filters: str) -> list[Batch]:
        period = f"--starttime={slurm_time(window[0])}", f"--endtime={slurm_time(_whole_second(window[1]))}"
        # What a file's reader would conclude from one window alone does not hold for the cluster.
        before = len(self._notes.findings)
        # sacct escapes nothing. With a delimiter that users could guess, a job's name could pass for rows of its own.
        secret = f"~{secrets.token_urlsafe(6)}~"
        with output_of("sacct", *_FLAGS, f"--delimiter={secret}", f"--format={_FORMAT}", *period, *filters) as output:
            rows = io.BytesIO(_with_plain_rows(output.read(), secret.encode()))
        batches = [batch for batch in saved.read(rows, self._options, self._notes, "utf-8") if batch.runs]
        untracked = any(finding.code == "gpus_not_tracked" for finding in self._notes.findings[before:])
        del self._notes.findings[before:]
        if batches:
            self._saw_gpus |= not untracked
            self._named_by_sacct = batches[0].cluster
        return batches

    def _tracks_gpus(self, cluster: str, has_jobs: bool) -> bool:
        tracked = self._controller.get("AccountingStorageTRES")
        self._notes.findings[:] = [one for one in self._notes.findings if not self._disproved(one, cluster)]
        if self._saw_gpus or re.search(r"gres/gpu(?![a-z])", tracked or ""):
            return True
        if tracked or has_jobs:
            self._add_finding(
                saved.gpus_not_tracked(cluster, f"Cluster {cluster} does not record GPUs", saved.TRACK_GPUS)
            )
        return False

    def _disproved(self, finding: Finding, cluster: str) -> bool:
        return self._saw_gpus and (finding.code, finding.subject) == ("gpus_not_tracked", cluster)

    def _read_facts(self, window: Interval) -> Facts:
        facts: Facts = {}
        if not (self._named_by_sacct or self._named_by_slurm):
            return facts
        for what, read in (
            ("node events", self._accounting.node_events),
            ("reservations", self._accounting.reservations),
            ("parent accounts", self._accounting.parents),
            ("usage factors", lambda during: usage_factors.as_facts(self._usage_factors, during)),
        ):
            try:
                for subject, span in [] if what in self._failed else sorted(read(window)):
                    facts.setdefault(subject, []).append(span)
            except SourceError as error:
                self._note_missing_details(what, error)
        return facts

    def _note_missing_details(self, what: str, error: SourceError) -> None:
        self._failed.add(what)
        message = f"The jobs were read, but not Slurm's {what}. {error}"
        self._add_finding(
            Finding("slurm_details_missing", "warning", what, message, "Correct that, and ingest the period again.")
        )

    def _add_finding(self, finding: Finding) -> None:
        if finding not in self._notes.findings:
            self._notes.findings.append(finding)

    @cached_property
    def _accounting(self) -> Accounting:
        return Accounting(self._named_by_sacct or self._named_by_slurm or DEFAULT_CLUSTER)

    @cached_property
    def _usage_factors(self) -> dict[str, list[usage_factors.Setting]]:
        return usage_factors.read_history(self._database, int(time.time()) * SECOND_MS)

    @cached_property
    def _database(self) -> dict[str, str]:
        return configuration("sacctmgr")

    @cached_property
    def _controller(self) -> dict[str, str]:
        return configuration("scontrol")

    @cached_property
    def _named_by_slurm(self) -> str | None:
        if name := self._controller.get("ClusterName"):
            return name
        # The books can be read while the controller is down.
        with suppress(SourceError):
            if len(clusters := listing("cluster", "Cluster")) == 1:
                return clusters[0][0]
        return None

    @cached_property
    def _sees_all_jobs(self) -> bool:
        private = (self._database or self._controller).get("PrivateData", "")
        if "jobs" not in private.lower() or _is_operator(self._database):
            return True
        self._add_finding(
            Finding(
                "jobs_hidden",
                "error",
                self.name,
                f"Slurm has PrivateData={private}, so sacct shows this user only its own jobs and those of the "
                "accounts that it coordinates. The others are missing from the ledger.",
                "Run `sacctmgr modify user NAME set AdminLevel=Operator` for this user, and ingest the period again.",
            )
        )
        return False


def _with_plain_rows(output: bytes, secret: bytes) -> bytes:
    """Returns sacct's output with a one-byte delimiter, and with spaces for that byte and for line breaks in names."""
    delimiters_a_row = output[: output.find(b"\n")].count(secret)
    if not delimiters_a_row:
        return output
    text = np.frombuffer(bytearray(output.replace(_DELIMITER, b" ").replace(secret, _DELIMITER)), np.uint8)
    breaks = np.flatnonzero((text == ord("\n")) | (text == ord("\r")))
    delimiters_before = np.searchsorted(np.flatnonzero(text == ord(_DELIMITER)), breaks)
    text[breaks[delimiters_before % delimiters_a_row != 0]] = ord(" ")
    return text.tobytes()


def _is_operator(database: dict[str, str]) -> bool:
    uid = os.getuid()
    if uid == 0 or database.get("SlurmUser", database.get("SlurmUserId", "")).endswith(f"({uid})"):
        return True
    try:
        levels = listing("user", "AdminLevel", f"Names={pwd.getpwuid(uid).pw_name}")
    except (KeyError, SourceError):
        return False
    return any(level.lower().startswith(("operator", "admin")) for (level,) in levels)


def _whole_second(instant_ms: int) -> int:
    return -(-instant_ms // SECOND_MS) * SECOND_MS


def _not_eligible(batches: list[Batch], window: Interval) -> list[Batch]:
    """Returns the runs that were not eligible by the window's end, which its own listing leaves out."""
    end_ms = _whole_second(window[1])
    return [
        Batch(batch.cluster, runs=runs.filter(pc.greater_equal(runs["eligible_ms"].fill_null(end_ms), end_ms)))
        for batch in batches
        if (runs := batch.runs)
    ]
