"""Follows one resource: lists it, watches it, resumes after a break, and lists it again when it cannot resume.

A connection can die in silence, so time counts as watched only once the server has ended a watch as it was asked to.
That is why each watch is short.
"""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import Struct

from gpuledger.core.errors import GpuLedgerError, SourceError
from gpuledger.core.times import HOUR_MS, MINUTE_MS, SECOND_MS
from gpuledger.model.evidence import Facts
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.kubernetes.client import ApiServer, Event, Expired, Forbidden, NotServed
from gpuledger.sources.kubernetes.objects import Object, Resource, to_ms
from gpuledger.sources.kubernetes.tracker import Tracker

# Servers keep their changes for minutes, so it is no use asking for older ones.
_LONGEST_HISTORY_MS = HOUR_MS


class Position(Struct, frozen=True):
    """Where a later process can take up a watch with nothing missed. It is stored, so fields may only be added."""

    resource_version: str
    version_ms: int
    """When that version was seen."""
    unbroken_since_ms: int
    watched_until_ms: int


class Watched(NamedTuple):
    """A time in which every change was seen. It is a part of an unbroken watch."""

    unbroken_since_ms: int
    start_ms: int
    end_ms: int


class Progress(NamedTuple):
    """What a feed has seen since it was last asked."""

    facts: Facts
    watched: list[Watched]
    position: Position | None


class Feed:
    """One thread calls `advance` again and again, and another calls `take`."""

    def __init__(
        self,
        server: ApiServer,
        resource: Resource[Any],
        settings: Settings,
        clock: Callable[[], int],
        stored: Position | None = None,
    ) -> None:
        self.resource = resource
        self.trouble: GpuLedgerError | None = None
        """Why the last step failed."""
        self.is_behind = False
        """Changes may have happened that a watch has yet to bring."""
        self._server, self._settings, self._clock, self._stored = server, settings, clock, stored
        self._lock, self._tracker = threading.Lock(), Tracker()
        self._path = ""
        self._version = ""
        """The resource version of the last change that was seen, or "" if the resource has to be listed."""
        self._resume_version, self._resume_version_ms = "", 0
        self._watched: list[Watched] = []

    def advance(self, watch_seconds: int) -> None:
        """Lists the resource if it has to, and otherwise watches it once. A failure is left in `trouble`."""
        try:
            if self._version:
                self._watch(watch_seconds)
            else:
                self._path = self._server.find_path(self.resource)
                self._resume_or_list()
            self.trouble = None
        except (Expired, NotServed) as error:
            self._version, self.is_behind = "", True
            self.trouble = None if isinstance(error, Expired) else error
        except GpuLedgerError as error:
            self.trouble, self.is_behind = error, True

    def take(self) -> Progress:
        with self._lock:
            if not self._watched:
                return Progress({}, [], None)
            watched, last = self._watched, self._watched[-1]
            self._watched = [last._replace(start_ms=last.end_ms - 1)]
            position = Position(self._resume_version, self._resume_version_ms, last.unbroken_since_ms, last.end_ms)
            return Progress(self._tracker.take(last.end_ms), watched, position)

    def _resume_or_list(self) -> None:
        stored = self._stored
        if stored and 0 <= self._clock() - stored.watched_until_ms + 1 < _LONGEST_HISTORY_MS:
            try:
                self._list(stored)
            except Forbidden:
                raise
            except SourceError:
                # The version is too old, or else the cluster was rebuilt and has not reached it.
                self._list(None)
        else:
            self._list(None)
        self._stored = None

    def _list(self, earlier: Position | None) -> None:
        """Replaces all that is known by the objects as they are now, or as they were at an earlier position."""
        found, at_ms, version = {}, 0, ""
        if earlier:
            at_ms, version = max(earlier.version_ms, earlier.watched_until_ms - 1), earlier.resource_version
        for page in self._server.list_pages(self._path, self.resource.shape, version):
            # All pages show the objects as they were when the first was made.
            at_ms, version = at_ms or self._clock(), page.metadata.resource_version
            for one in page.items or ():
                if facts := self.resource.facts_of(one, self._settings):
                    found[one.metadata.uid] = facts
        with self._lock:
            if self._watched:
                self._tracker.forget_all(self._watched[-1].end_ms)
            now_ms = self._clock()
            for uid, facts in found.items():
                self._tracker.see(uid, facts, at_ms, now_ms)
            since_ms, until_ms = (
                (earlier.unbroken_since_ms, earlier.watched_until_ms) if earlier else (at_ms, at_ms + 1)
            )
            self._watched.append(Watched(since_ms, until_ms - 1, until_ms))
            self._version = self._resume_version = version
            self._resume_version_ms, self.is_behind = earlier.version_ms if earlier else at_ms, bool(earlier)

    def _watch(self, seconds: int) -> None:
        # Old versions are forgotten even if nothing changes, so a quiet resource needs a newer one to resume from.
        newer = ""
        if self._clock() - self._resume_version_ms > MINUTE_MS:
            newer = self._server.newest_version(self._path)
        started, started_ms, is_quiet = time.monotonic(), self._clock(), True
        for event in self._server.watch(self._path, self.resource.shape, self._version, seconds):
            if event.type != "BOOKMARK":
                self._apply(event)
                is_quiet = False
            self._version = event.object.metadata.resource_version
        # A server that is stopping ends a watch early, and so does one that finds its reader too slow.
        if time.monotonic() - started < 0.9 * seconds:
            raise SourceError(f"The API server {self._server.address} ended a watch early.")
        with self._lock:
            # A process that was suspended meanwhile has seen no more than the watch lasted.
            until_ms = min(self._clock(), started_ms + (seconds + 1) * SECOND_MS) + 1
            self._watched[-1] = self._watched[-1]._replace(end_ms=max(until_ms, self._watched[-1].end_ms))
            self.is_behind = False
            if newer and is_quiet:
                self._resume_version, self._resume_version_ms = newer, started_ms

    def _apply(self, event: Event) -> None:
        found, now_ms = event.object, self._clock()
        facts, uid = self.resource.facts_of(found, self._settings), found.metadata.uid
        with self._lock:
            if event.type == "DELETED":
                at_ms = self._time_of_deletion(found, now_ms)
                last_words = self.resource.facts_when_deleted(found, at_ms) if facts else ()
                self._tracker.see(uid, [*facts, *last_words], at_ms, now_ms)
                self._tracker.see(uid, (), at_ms, now_ms)
            else:
                self._tracker.see(uid, facts, self._time_of_change(found, now_ms), now_ms)
            self._resume_version, self._resume_version_ms = found.metadata.resource_version, now_ms

    def _time_of_change(self, found: Object, now_ms: int) -> int:
        """Returns when a change was made. One that arrives late was made at the object's last write, if that fits."""
        if not self.is_behind:
            return now_ms
        written_ms = max((to_ms(write.time) or 0 for write in found.metadata.managed_fields), default=0)
        return written_ms if self._earliest_ms() <= written_ms <= now_ms else now_ms

    def _time_of_deletion(self, found: Object, now_ms: int) -> int:
        """Returns when an object went, in whole seconds like the server's own times.

        A pod that is deleted by force has that instant as its `deletionTimestamp`. One that lingered has an older one.
        """
        stated_ms = to_ms(found.metadata.deletion_timestamp) or now_ms
        at_ms = stated_ms if self._earliest_ms() <= stated_ms <= now_ms else now_ms
        return at_ms - at_ms % SECOND_MS

    def _earliest_ms(self) -> int:
        """Returns the earliest time that the server can state for a change that has not been seen yet."""
        watched_until_ms = self._watched[-1].end_ms - SECOND_MS
        return watched_until_ms - watched_until_ms % SECOND_MS
