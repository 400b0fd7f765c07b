"""Delivers windows in order, from a thread of its own, so that a sink which is slow or down never delays a sample."""

import json
import logging
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable

from gpuledger.agent.observations import Record
from gpuledger.core.findings import counted

_log = logging.getLogger(__name__)
BUFFER_BYTES = 2 * 2**20
_LONGEST_PAUSE_SECONDS = 60
_LONGEST_ASKED_PAUSE_SECONDS = 3600


class Unavailable(Exception):
    """The destination did not take a window, and another try may work. It may have asked us to wait for some time."""

    def __init__(self, message: str, wait_seconds: float = 0) -> None:
        super().__init__(message)
        self.wait_seconds = wait_seconds


class Refused(Exception):
    """The destination will never take this window."""


class Closed(Exception):
    """The destination will never take a window again."""


class Sink:
    """The base of all sinks, which by itself discards every window. `dropped` counts the windows that were lost."""

    down = False
    closed = False
    dropped = 0

    def put(self, records: list[Record]) -> None:
        """Takes one window's records, without blocking."""

    def finish(self, deadline: float) -> str | None:
        """Delivers what it can by `deadline`, on the monotonic clock. Returns a message if any window was lost."""
        return None


class Outbox(Sink):
    """A sink that queues compressed windows for a delivery function. Past `most_bytes`, the oldest are dropped."""

    def __init__(
        self,
        name: str,
        deliver: Callable[[list[Record]], None],
        most_bytes: int = BUFFER_BYTES,
        pause_seconds: float = 1,
    ) -> None:
        self._name, self._deliver, self._most_bytes, self._pause_seconds = name, deliver, most_bytes, pause_seconds
        self._waiting: deque[bytes] = deque()
        self._bytes = 0
        self._sending = self._finishing = self._ended = False
        self._cause = "It does not answer."
        self._changed = threading.Condition()
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def put(self, records: list[Record]) -> None:
        packed = zlib.compress(json.dumps(records).encode(), 1)
        with self._changed:
            self._waiting.append(packed)
            self._bytes += len(packed)
            while self._bytes > self._most_bytes and len(self._waiting) > 1:
                self._bytes -= len(self._waiting.popleft())
                self.dropped += 1
                self._note_down("It does not keep up.")
            self._changed.notify_all()

    def finish(self, deadline: float) -> str | None:
        with self._changed:
            self._finishing = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._ended, deadline - time.monotonic())
            lost = 0 if self.closed else self.dropped + len(self._waiting) + int(self._sending)
        return f"The {self._name} sink lost {counted(lost, 'window')}. {self._cause}" if lost else None

    def _work(self) -> None:
        try:
            while packed := self._next():
                if not self._keep_trying(json.loads(zlib.decompress(packed))):
                    break
        except Closed:
            self.closed = True
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _next(self) -> bytes | None:
        with self._changed:
            self._sending = False
            self._changed.wait_for(lambda: self._waiting or self._finishing)
            if not self._waiting:
                return None
            self._sending = True
            self._bytes -= len(self._waiting[0])
            return self._waiting.popleft()

    def _keep_trying(self, records: list[Record]) -> bool:
        """Delivers one window, with growing pauses between tries. Returns False if the agent stops first."""
        pause_seconds = self._pause_seconds
        while True:
            last_try = self._finishing
            try:
                self._deliver(records)
            except Refused as error:
                with self._changed:
                    self.dropped += 1
                    self._note_down(str(error))
                return True
            except Unavailable as error:
                with self._changed:
                    self._note_down(str(error))
                    if last_try:
                        return False
                    asked_seconds = min(error.wait_seconds, _LONGEST_ASKED_PAUSE_SECONDS)
                    self._changed.wait_for(lambda: self._finishing, max(pause_seconds, asked_seconds))
                pause_seconds = min(2 * pause_seconds, _LONGEST_PAUSE_SECONDS)
            else:
                if self.down:
                    _log.info("The %s sink takes windows again.", self._name)
                self.down = False
                return True

    def _note_down(self, cause: str) -> None:
        if not self.down:
            self.down, self._cause = True, cause
            _log.warning("sink_down: The %s sink is down. %s", self._name, cause)
