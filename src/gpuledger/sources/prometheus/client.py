"""Raw samples from a Prometheus-compatible server. Whatever its limits, a read gives all of a range or fails."""

import contextlib
import hashlib
import re
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec

from gpuledger.core.connection import Connection
from gpuledger.core.errors import InputError, SourceError
from gpuledger.core.times import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS, cut_at_multiples, parse_duration_ms
from gpuledger.sources.http import (
    BeyondRetention,
    Denied,
    HttpClient,
    NeedsExactName,
    Refused,
    Reply,
    TooLarge,
    TooManySeries,
    TooSlow,
)
from gpuledger.sources.prometheus.remote_read.messages import REQUEST_HEADERS, STREAM_CONTENT_TYPE, Matcher
from gpuledger.sources.prometheus.remote_read.reader import RemoteReader
from gpuledger.sources.prometheus.replies import parse_reply, parse_series
from gpuledger.sources.prometheus.selectors import Selector, parse_matchers, read_matcher
from gpuledger.sources.samples import Labels, Samples

_SHORTEST_RANGE_MS = 10 * MINUTE_MS
_API_PATH = re.compile(r"/(api/v1(/query(_range)?)?|graph|query|vmui)$")
# Each halving after a server's own timeout costs another, and will not help a server that is unwell.
_MOST_TIMEOUTS = 6
# Servers ignore the parameters that they do not know.
_WHOLE_AND_RAW = {
    # Thanos: fail if a store is down, and never answer from downsampled data. Its deduplication stays on, since only
    # it knows which labels tell the site's replicas apart.
    "partial_response": "false",
    "max_source_resolution": "0s",
    # VictoriaMetrics: fail if a storage node is down, and do not hide the newest samples.
    "deny_partial_response": "1",
    "nocache": "1",
}
_VICTORIA_METRICS_MONTH_MS = 31 * DAY_MS
# Azure lists the series of at most this long.
_LONGEST_SERIES_LIST_MS = 12 * HOUR_MS

T = TypeVar("T")


class Retention(NamedTuple):
    """How long a server keeps samples. `description` is that limit as text for messages, such as "15d"."""

    description: str
    length_ms: int | None
    by_size: bool = False
    """Whether there is also a limit on size, which can drop data sooner."""


class _Values(msgspec.Struct):
    data: list[str] | None


class Prometheus:
    """A client for one server. It uses the query API, and for raw samples remote read once that is turned on."""

    def __init__(
        self,
        url: str,
        connection: Connection,
        spellings: Mapping[str, str] | None = None,
        remote_reader: RemoteReader | None = None,
    ) -> None:
        self._remote_reader = remote_reader
        """Set while raw samples are read by remote read."""
        self._spellings = spellings
        """None until the server has refused a pattern of names. From then on, its metrics' names by lower case."""
        self._failed_lists: set[str] = set()
        self._opened_with = url, connection
        self._matchers = parse_matchers(connection.selector)
        self._http = HttpClient(url, connection)
        # A proxy may narrow the query API by the address's parameters, and not remote read.
        self.allows_remote_read = connection.remote_read and not self._http.parameters
        self._base = _API_PATH.sub("", self._http.address)
        self._where = f"The reply of {self._base}"
        self._longest_range_ms: dict[str, int] = {}
        scope = [f"tenant {connection.tenant}"] if connection.tenant else []
        scope += ["{" + ",".join(self._matchers) + "}"] if self._matchers else []
        if self._http.parameters:
            # They tell one view of a server from another, and may hold a token.
            scope.append("query " + hashlib.sha256(str(self._http.parameters).encode()).hexdigest()[:6])
        self.name = " ".join([self._base, *scope])

    def __reduce__(self) -> tuple[object, ...]:
        """Another process gets a client of its own, with the credentials."""
        return _for_one_task, (*self._opened_with, self._spellings, self._remote_reader)

    def close(self) -> None:
        self._http.close()

    @property
    def refuses_name_patterns(self) -> bool:
        """Whether the server has so far refused a pattern of metric names."""
        return self._spellings is not None

    def use_remote_read(self, reader: RemoteReader) -> bool:
        """Has later reads use remote read if a trial works, and tells whether it did."""
        self._remote_reader = reader
        return self._read_remotely(Selector(("gpuledger_remote_read_probe",)), *reader.end_mark_interval) is not None

    def read(self, selector: Selector, start_ms: int, end_ms: int) -> Samples:
        """Returns every raw sample in [start, end), in as many requests as the server needs."""

        def read_each(selectors: list[Selector]) -> Samples:
            parts = [self._read_in_parts(one, start_ms, end_ms, 0) for one in selectors]
            return parts[0] if len(parts) == 1 else Samples.concatenate(parts)

        if (samples := self._read_remotely(selector, start_ms, end_ms)) is not None:
            return samples
        return self.with_accepted_names(selector, read_each)

    def _read_remotely(self, selector: Selector, start_ms: int, end_ms: int) -> Samples | None:
        """Returns None after any failure. The query API then takes over, with its retries, splits and clear errors."""
        if reader := self._remote_reader:
            try:
                matchers = [Matcher(*read_matcher(one)) for one in selector.narrowed(*self._matchers).all_matchers]
                request = reader.encode_request(matchers, start_ms, end_ms)
                reply = self._http.post_bytes(self._base + "/api/v1/read", request, REQUEST_HEADERS)
                if reply.headers.get("content-type", "").startswith(STREAM_CONTENT_TYPE):
                    return reader.parse_reply(reply.body).between(start_ms, end_ms)
            except (SourceError, ValueError):
                pass
            self._remote_reader = None
        return None

    def with_accepted_names(self, selector: Selector, ask: Callable[[list[Selector]], T]) -> T:
        """Calls `ask` with the selector, or with one for each metric if the server refuses a pattern of names."""
        if self._spellings is None:
            try:
                return ask([selector])
            except NeedsExactName:
                if not selector.has_name_pattern:
                    raise
            # The list gives only the letter case. It may be incomplete, so a name that it lacks is asked for too.
            self._spellings = _only_spellings(self._list_strings("/api/v1/label/__name__/values", {}))
        return ask(selector.by_name(self._spellings))

    def _read_in_parts(self, selector: Selector, start_ms: int, end_ms: int, timeouts: int) -> Samples:
        length_ms, kind = end_ms - start_ms, selector.names[0]
        if length_ms <= self._longest_range_ms.get(kind, length_ms):
            try:
                return self._read_once(selector, start_ms, end_ms)
            except BeyondRetention:
                if length_ms <= MINUTE_MS or not self._retains(end_ms - MINUTE_MS):
                    return Samples.concatenate([])
            except TooLarge as error:
                timeouts += isinstance(error, TooSlow)
                if timeouts >= _MOST_TIMEOUTS:
                    raise SourceError(
                        f"{error} Smaller queries failed too. Check its load and its stores, or raise its time limit."
                    ) from None
                if (isinstance(error, TooManySeries) or length_ms <= _SHORTEST_RANGE_MS) and selector.halves():
                    parts = [self._read_in_parts(half, start_ms, end_ms, timeouts) for half in selector.halves()]
                    return Samples.concatenate(parts)
                if length_ms <= MINUTE_MS:
                    raise SourceError(
                        f"{error} That was for one minute of {kind}, which cannot be split further. "
                        "Raise the server's query limits, or narrow the read with --selector."
                    ) from None
                if length_ms > _SHORTEST_RANGE_MS:
                    self._longest_range_ms[kind] = min(length_ms - 1, self._longest_range_ms.get(kind, length_ms))
        middle_ms = start_ms + length_ms // 2
        halves = (start_ms, middle_ms), (middle_ms, end_ms)
        return Samples.concatenate([self._read_in_parts(selector, *half, timeouts) for half in halves])

    def most_series(self, selector: Selector, start_ms: int, end_ms: int) -> int | None:
        """Returns about how many series are live at once, or None if the server will not say."""
        # Counted back from the end, so that a range under an hour is not judged by its start alone.
        first_ms = end_ms - (end_ms - start_ms) // HOUR_MS * HOUR_MS
        form = {"start": _seconds(first_ms), "end": _seconds(end_ms), "step": str(HOUR_MS // SECOND_MS)}

        def count(selectors: list[Selector]) -> Samples:
            query = " + ".join(f"(count({self.scoped(one)}) or vector(0))" for one in selectors)
            return self._http.ask(
                self._base + "/api/v1/query_range", {"query": query, **form, **_WHOLE_AND_RAW}, self._samples
            )

        try:
            counts = self.with_accepted_names(selector, count)
        except BeyondRetention:
            return None if self._retains(end_ms - MINUTE_MS) else 0
        except (TooLarge, Refused):
            return None
        return int(counts.values.max(initial=0))

    def series(self, selector: Selector, start_ms: int, end_ms: int) -> list[Labels]:
        """Returns the series in the server's index, perhaps with some from around the range, or none if it refuses."""
        with contextlib.suppress(TooLarge, Refused, Denied, BeyondRetention):
            return self.with_accepted_names(selector, partial(self._list_series, start_ms=start_ms, end_ms=end_ms))
        return []

    def _list_series(self, selectors: list[Selector], start_ms: int, end_ms: int) -> list[Labels]:
        ranges = [(start_ms, end_ms)]
        if self._spellings is not None:
            ranges = list(cut_at_multiples(start_ms, end_ms, _LONGEST_SERIES_LIST_MS))
        url, found = self._base + "/api/v1/series", []
        for form in (self._match(selector, *during) for selector in selectors for during in ranges):
            found += self._http.ask(url, form, lambda reply: parse_series(reply.body, self._where))
        return found

    def label_values(self, label: str, selector: Selector, start_ms: int, end_ms: int) -> list[str]:
        """Returns a label's values.

        A server may give too many, too few or none, so use them only to balance a split.
        """
        return self._list_strings(f"/api/v1/label/{label}/values", self._match(selector, start_ms, end_ms))

    def metric_names(self, start_ms: int, end_ms: int) -> list[str]:
        """Returns the names of all metrics, whatever `--selector` says, or none if the server will not list them."""
        path = "/api/v1/label/__name__/values"
        if names := self._list_strings(path, {"start": _seconds(start_ms), "end": _seconds(end_ms)} | _WHOLE_AND_RAW):
            return names
        # Some services list the names of a short range only, or take no range.
        self._failed_lists.discard(path)
        return self._list_strings(path, {})

    def label_names(self, selector: Selector, start_ms: int, end_ms: int) -> list[str]:
        """Returns the series' label names. A server may add those of other series, or give none."""
        return self._list_strings("/api/v1/labels", self._match(selector, start_ms, end_ms))

    def all_label_names(self) -> list[str]:
        """Returns the label names of all series at any time, or none if the server will not list them."""
        return self._list_strings("/api/v1/labels", {})

    def _match(self, selector: Selector, start_ms: int, end_ms: int) -> dict[str, str]:
        form = {"match[]": self.scoped(selector), "start": _seconds(start_ms), "end": _seconds(end_ms)}
        return form | _WHOLE_AND_RAW

    def _list_strings(self, path: str, form: Mapping[str, str]) -> list[str]:
        """Returns a list that a read can do without. Some proxies and roles allow only queries."""
        if path not in self._failed_lists:
            try:
                body = self._http.ask(self._base + path, form, lambda reply: reply.body, "GET")
                return msgspec.json.decode(body, type=_Values).data or []
            except (TooLarge, BeyondRetention):
                pass
            except (SourceError, msgspec.DecodeError, UnicodeError):
                self._failed_lists.add(path)
        return []

    def retention(self) -> Retention | None:
        """Returns the retention of Prometheus or a single VictoriaMetrics. Thanos and Mimir do not tell theirs."""
        with contextlib.suppress(SourceError, msgspec.DecodeError, UnicodeError, KeyError, TypeError):
            body = self._http.get(self._base + "/api/v1/status/runtimeinfo", retry=False)
            if description := str(msgspec.json.decode(body)["data"]["storageRetention"]):
                # "15d", "512MiB", "15d or 512MiB" or "15d or 80%".
                return Retention(
                    description, _length_ms(description.partition(" ")[0]), description.endswith(("B", "%"))
                )
        with contextlib.suppress(SourceError):
            flags = self._http.get(self._base + "/flags", retry=False).decode(errors="replace")
            given = re.search(r'-retentionPeriod="?(\d+(?:\.\d+)?)([a-zA-Z]?)', flags)
            # Only flags that were set are listed.
            if given or "-storageDataPath=" in flags:
                number, unit = given.groups() if given else ("1", "")
                if unit not in ("", "M"):
                    return Retention(number + unit, _length_ms(number + unit))
                description = "1 month" if number == "1" else f"{number} months"
                return Retention(description, int(float(number) * _VICTORIA_METRICS_MONTH_MS))
        return None

    def instant(self, expression: str, instant_ms: int) -> Samples:
        """Runs an instant query. The caller must bound the expression, and put its selectors through `scoped`."""
        form = {"query": expression, "time": _seconds(instant_ms), **_WHOLE_AND_RAW}
        return self._http.ask(self._base + "/api/v1/query", form, self._samples)

    def clock_ms(self) -> int | None:
        """Returns the time by the server's own clock, or None if it will not say."""
        with contextlib.suppress(TooLarge, Refused, BeyondRetention):
            form = {"query": "vector(time())", **_WHOLE_AND_RAW}
            answer = self._http.ask(self._base + "/api/v1/query", form, self._samples)
            return int(answer.times_ms[0]) if len(answer) else None
        return None

    def page(self, path: str, form: Mapping[str, str] | None = None, *, retry: bool = False) -> bytes:
        """Returns the unparsed reply of any other endpoint, which not every server may have."""
        if form:
            return self._http.ask(self._base + path, form, lambda reply: reply.body)
        return self._http.get(self._base + path, retry=retry)

    def scoped(self, selector: Selector) -> str:
        """Returns a selector as PromQL, with the matchers of `--selector` added."""
        return str(selector.narrowed(*self._matchers))

    def _retains(self, instant_ms: int) -> bool:
        try:
            self._read_once(Selector(("gpuledger_retention_probe",)), instant_ms, instant_ms + 1)
        except BeyondRetention:
            return False
        return True

    def _read_once(self, selector: Selector, start_ms: int, end_ms: int) -> Samples:
        # Servers differ on whether a range includes its left end, so ask for a little more and clip.
        seconds = (end_ms - start_ms) // SECOND_MS + 2
        form = {"query": f"{self.scoped(selector)}[{seconds}s]", "time": _seconds(end_ms), **_WHOLE_AND_RAW}
        samples = self._http.ask(self._base + "/api/v1/query", form, self._samples)
        return samples.only_series(["__name__" in labels for labels in samples.labels]).between(start_ms, end_ms)

    def _samples(self, reply: Reply) -> Samples:
        # Nothing in the body of its raw ranges tells VictoriaMetrics, and a proxy may drop either header.
        victoria = "x-server-hostname" in reply.headers or "stream+json" in reply.headers.get("content-type", "")
        return parse_reply(reply.body, self._where, nan_is_stale=victoria)


def _for_one_task(
    url: str, connection: Connection, spellings: Mapping[str, str] | None, remote_reader: RemoteReader | None
) -> Prometheus:
    server = Prometheus(url, connection, spellings, remote_reader)
    weakref.finalize(server, server._http.close)
    return server


def _only_spellings(names: list[str]) -> dict[str, str]:
    """Returns each name by its lower case. Names that differ only in case are left out, and keep our spelling."""
    counts = Counter(name.lower() for name in names)
    return {name.lower(): name for name in names if counts[name.lower()] == 1}


def _length_ms(description: str) -> int | None:
    with contextlib.suppress(InputError):
        return parse_duration_ms(description)
    return None


def _seconds(instant_ms: int) -> str:
    return f"{instant_ms // SECOND_MS}.{instant_ms % SECOND_MS:03}"
