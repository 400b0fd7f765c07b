"""Finds out whether a server can be read by remote read with the same result as by its query API, and turns that on."""

import re
from contextlib import suppress
from dataclasses import replace

import msgspec
import yaml

from gpuledger.core.errors import SourceError
from gpuledger.core.times import MINUTE_MS, Interval
from gpuledger.sources.prometheus.client import Prometheus
from gpuledger.sources.prometheus.remote_read.reader import RemoteReader
from gpuledger.sources.prometheus.selectors import Selector

# A configuration can have thousands of scrape jobs, so only its first section is parsed.
_GLOBAL_SECTION = re.compile(r"^global:.*\n(?:(?: .*)?\n)*", re.MULTILINE)
_READS_OTHER_STORES = re.compile(r"^remote_read:", re.MULTILINE)
_UNREADABLE = SourceError, ValueError, KeyError, TypeError, AttributeError, RecursionError, yaml.YAMLError
# Each one doubles the number of queries in a request.
_MOST_STORED_EXTERNAL_LABELS = 3
# An instant query looks back 5 minutes, unless the site has raised that.
_LOOKBACK_MS = 15 * MINUTE_MS


class Negotiation:
    """The choice of protocol for one ingest from one server."""

    def __init__(self, server: Prometheus, end_marks: Selector) -> None:
        """`end_marks` selects series of which any one will do to mark the end of a stream."""
        self._server, self._end_marks = server, end_marks
        self._external_labels = self._find_external_labels(retry=False) if server.allows_remote_read else None
        self._is_decided = self._external_labels is None
        self._was_turned_on = False

    def prepare(self, interval: Interval, targets: tuple[str, ...] = ()) -> bool:
        """Tries to turn remote read on before an interval is read, and tells whether it is on.

        That takes a series with data, so the choice is left open until an interval has one. The search is held to
        the `targets` if any are given, since it takes seconds among all series of a large fleet.
        """
        start_ms, end_ms = interval
        end_marks = replace(self._end_marks, listed_label="instance", listed_values=targets)
        query = f"topk(1, {self._server.scoped(end_marks)})"
        try:
            for instant_ms in (end_ms, start_ms, (start_ms + end_ms) // 2):
                if not self._is_decided and (found := self._server.instant(query, instant_ms).labels):
                    self._turn_on(found[0], (instant_ms - _LOOKBACK_MS, instant_ms + 1))
        except SourceError:
            self._is_decided = True
        return self._was_turned_on

    def _turn_on(self, end_mark: dict[str, str], interval: Interval) -> None:
        self._is_decided, external = True, self._external_labels or frozenset()
        # If the server will not list its labels, any of them may be stored.
        stored = external and external.intersection(self._server.all_label_names() or external)
        if len(stored) <= _MOST_STORED_EXTERNAL_LABELS:
            self._was_turned_on = self._server.use_remote_read(RemoteReader(external, stored, end_mark, interval))

    def confirm(self) -> None:
        """Raises if what has been read so far may still have a label that the server added. Call it before a commit."""
        if self._was_turned_on and self._find_external_labels(retry=True) != self._external_labels:
            raise SourceError(
                f"{self._server.name} changed its external labels while it was being read, or stopped showing its "
                "configuration. Run the ingest again."
            )

    def _find_external_labels(self, retry: bool) -> frozenset[str] | None:
        """Returns the names of the server's external labels, or None if remote read cannot be trusted there."""
        with suppress(*_UNREADABLE):
            configuration = msgspec.json.decode(self._server.page("/api/v1/status/config", retry=retry))["data"]["yaml"]
            # When another store fails, only the query API warns that the answer is partial.
            if _READS_OTHER_STORES.search(configuration):
                return None
            if section := _GLOBAL_SECTION.search(configuration):
                return frozenset(yaml.load(section[0], yaml.BaseLoader)["global"].get("external_labels", ()))
        with suppress(*_UNREADABLE):
            build = msgspec.json.decode(self._server.page("/api/v1/status/buildinfo", retry=retry))["data"]
            # Mimir has no external labels.
            if "Mimir" in build["application"]:
                return frozenset()
        return None
