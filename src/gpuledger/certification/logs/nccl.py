"""Reads nccl-tests: every layout of its table, and its JSON. Nothing of the JSON's environment is kept."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpuledger.certification.logs.errors import is_setup_error, quoted
from gpuledger.certification.logs.text import Line, TooMuchError
from gpuledger.model.results.measurements import Bandwidth, LogError, Outcome, SizeBandwidth

_TYPES = r"(?:u?int(?:8|32|64)|half|float|double|bfloat16|f8e\dm\d|fp8_e\dm\d)"
# Only lines that match one of these patterns are passed to the reader.
LINE_FILTER = [
    r"#[ \t]+(?:nccl-tests|rccl-tests|Collective|nThread|Rank|size|Out of|Avg bus|Reducing)",
    rf"\d[ \t]+{_TYPES}",
    r"\d\.\d+[ \t]+[\d.]+[ \t]+(?:N/A|\d)",
    r"Test (?:\w+ failure|failure|timeout)",
    "Using network ",
    "via NET/Socket",
    "via P2P/MNNVL",
    "MNNVL 1 cliqueId",
]
MOST_RUNS = 5000
_MOST_GROUPS = 1024
_MOST_SIZES, _MOST_SIZES_IN_ALL, _MOST_HOSTS_IN_ALL = 512, 200_000, 100_000

_ROW = re.compile(rf"(?<![\w.])(\d{{1,19}})\s+\d{{1,19}}\s+{_TYPES}(?:\s+(?:sum|prod|max|min|avg|mulsum|none))?")
_FIGURE = re.compile(r"N/A|-?(?:\d{1,19}(?:\.\d{0,19})?(?:e[+-]?\d{1,2})?|nan|inf)")
_INTERLEAVED_MESSAGE = re.compile(r":\d{1,9}:\d{1,9} \[\d{1,4}\] |NCCL version|: Test ")
_SWEEP = re.compile(r"maxBytes (\d{1,19}) step: (\d{1,19})\((factor|bytes)\)")
_RANK = re.compile(r"Rank +(\d{1,9}) (?:Group +(\d{1,9}) )?Pid +\d+ on +(\S+) device +\d+ \[[^\]]*\] (.*)")
_NETWORK = re.compile("Using network |via NET/Socket|via P2P/MNNVL|MNNVL 1 cliqueId")
_CLIQUE = re.compile(r"MNNVL 1 cliqueId \w+ cliqueSize (\d{1,9})")
_BOUNDS = re.compile(r"Out of bounds values *: *(\d{1,19}) *(OK|FAILED)")
_AVERAGE = re.compile(r"Avg bus bandwidth *: *(\S+) *(FAILED)?")
_FAILURE = re.compile(r"Test (?:(?:NCCL|CUDA|HIP) failure|failure|timeout)")


class _Half(NamedTuple):
    """Half of a row: the figures of the operation either out of place or in place."""

    algbw_gbs: float
    busbw_gbs: float
    check: float | None


@dataclass
class _Run:
    """One run of nccl-tests, while its lines are being read."""

    test: str | None = None
    ranks: int = 0
    listed_ranks: int = 0
    hosts: dict[str, None] = field(default_factory=dict)
    first_host_of_group: dict[int, str] = field(default_factory=dict)
    crosses_hosts: bool = False
    """Whether any one group has ranks on several hosts."""
    gpu_model: str | None = None
    largest_due_bytes: int | None = None
    step: tuple[int, int] = (1, 0)
    """How the message size grows from row to row: a factor, and then the bytes added."""
    columns: list[str] | None = None
    half_row: tuple[int, list[str]] | None = None
    sums: dict[int, tuple[int, float, float]] = field(default_factory=dict)
    rows: int = 0
    garbled_rows: int = 0
    wrong_rows: int = 0
    is_validated: bool = False
    peak: tuple[float, int] | None = None
    peak_in_place_gbs: float | None = None
    busbw_sum_gbs: float = 0.0
    halves: int = 0
    out_of_bounds: int | None = None
    printed_mean_gbs: float | None = None
    networks: set[str] = field(default_factory=set)
    sent_by_socket: bool = False
    sent_by_mnnvl: bool = False
    clique_ranks: int | None = None
    """How many ranks share one NVLink domain that spans nodes."""
    error: LogError | None = None

    def add_device(self, rank: int, group: int, host: str, gpu_model: str) -> None:
        self.listed_ranks += 1
        self.ranks = max(self.ranks, self.listed_ranks, rank + 1)
        self.hosts[host] = None
        self.gpu_model = self.gpu_model or gpu_model or None
        if len(self.first_host_of_group) < _MOST_GROUPS:
            self.first_host_of_group.setdefault(group, host)
        self.crosses_hosts |= self.first_host_of_group.get(group) != host

    def add_row(self, size_bytes: int, out_of_place: _Half | None, in_place: _Half | None) -> None:
        halves = [half for half in (out_of_place, in_place) if half]
        if not all(0 <= figure < math.inf for half in halves for figure in (half.algbw_gbs, half.busbw_gbs)):
            self.garbled_rows += 1
            return
        self.rows += 1
        self.halves += len(halves)
        self.busbw_sum_gbs += sum(half.busbw_gbs for half in halves)
        checks = [half.check for half in halves if half.check is not None]
        self.is_validated |= bool(checks)
        # The `error` column of old builds holds rounding errors, which the footer judges.
        is_count = "error" not in self.columns if self.columns else all(check.is_integer() for check in checks)
        self.wrong_rows += is_count and any(checks)
        if in_place:
            self.peak_in_place_gbs = max(self.peak_in_place_gbs or 0, in_place.busbw_gbs)
        if not out_of_place:
            return
        if self.peak is None or (out_of_place.busbw_gbs, size_bytes) > self.peak:
            self.peak = out_of_place.busbw_gbs, size_bytes
        if size_bytes not in self.sums and len(self.sums) >= _MOST_SIZES:
            # For a sweep in small steps, the curve keeps every other size.
            self.sums = dict(sorted(self.sums.items(), reverse=True)[::2])
        count, algbw, busbw = self.sums.get(size_bytes, (0, 0.0, 0.0))
        self.sums[size_bytes] = count + 1, algbw + out_of_place.algbw_gbs, busbw + out_of_place.busbw_gbs

    def add_figures(self, size_bytes: int, figures: list[str]) -> None:
        """Adds the figures that follow a row's type and operation.

        If there are too few, they are kept for the next line, since NCCL's own messages can break a row in two.
        """
        if self.columns:
            first, second = (index for index, name in enumerate(self.columns) if name == "algbw")
            start, width = int("root" in self.columns), second - first
        else:
            start, width = int(len(figures) % 4 == 1 or figures[:1] == ["-1"]), 4
        self.half_row = (size_bytes, figures) if len(figures) < start + width + 4 else None
        if not self.half_row:
            self.add_row(size_bytes, *(_half(figures[at + 1 : at + 4]) for at in (start, start + width)))

    def bandwidth(self) -> Bandwidth:
        factor, added = self.step
        next_bytes = max(self.sums, default=0) * factor + added
        # Sizes are rounded down to a multiple of the ranks, so a sweep in bytes may end a little short.
        stops_short = (
            self.largest_due_bytes is not None and next_bytes * (1.01 if added else 1) <= self.largest_due_bytes
        )
        # NCCL always names a network, even where NVLink reaches every rank and nothing is sent over that network.
        stays_on_nvlink = self.clique_ranks >= self.ranks if self.clique_ranks else self.sent_by_mnnvl
        crossed_by_socket = "Socket" in self.networks and self.crosses_hosts and not stays_on_nvlink
        return Bandwidth(
            outcome=self._outcome(),
            sizes=[
                SizeBandwidth(size, round(algbw / count, 6), round(busbw / count, 6))
                for size, (count, algbw, busbw) in sorted(self.sums.items())
            ],
            test=self.test,
            ranks=self.ranks or None,
            hosts=list(self.hosts),
            lacks_devices=self.listed_ranks < self.ranks,
            groups=len(self.first_host_of_group) or 1,
            gpu_model=self.gpu_model,
            rows=self.rows,
            peak_busbw_gbs=self.peak[0] if self.peak else None,
            peak_at_bytes=self.peak[1] if self.peak else None,
            peak_in_place_busbw_gbs=self.peak_in_place_gbs,
            mean_busbw_gbs=round(self.busbw_sum_gbs / self.halves, 6) if self.halves else None,
            printed_mean_busbw_gbs=self.printed_mean_gbs,
            is_validated=self.is_validated if self.rows else None,
            wrong_rows=self.wrong_rows,
            out_of_bounds=self.out_of_bounds,
            lacks_rows=bool(self.garbled_rows or self.half_row or stops_short),
            networks=sorted(self.networks),
            used_tcp=self.sent_by_socket or (crossed_by_socket if self.networks else None),
            error=self.error,
        )

    def _outcome(self) -> Outcome:
        if self.wrong_rows or self.out_of_bounds:
            return "wrong_values"
        if self.error:
            return "error"
        return "truncated" if self.out_of_bounds is None else "complete"


class NcclReader:
    """Reads the runs of nccl-tests in a log. The prefixes of their lines distinguish runs that share the log."""

    def __init__(self) -> None:
        self._runs: list[_Run] = []
        self._current: dict[str, _Run] = {}
        self._before_any = _Run()
        self._sizes = self._hosts = 0

    def runs(self, cut_short: int) -> list[Bandwidth]:
        """Returns every run, with a truncated one for each of the `cut_short` JSON documents that have no end."""
        return [run.bandwidth() for run in self._runs] + [Bandwidth(outcome="truncated")] * cut_short

    def read(self, line: Line) -> bool:
        """Reads one line, and returns whether the line shows that a test is under way."""
        text = line.text
        if _NETWORK.search(text):
            self._note_network(line)
        if (row := _ROW.search(text)) and (figures := self._figures_of_row(line, text[row.end() :])) is not None:
            run = self._open_run(line.stream)
            run.garbled_rows += run.half_row is not None
            known = len(run.sums)
            run.add_figures(int(row[1]), figures)
            self._count(sizes=len(run.sums) - known)
            if "Test " not in text:
                return True
        if _FAILURE.search(text):
            run = self._nearest_run(line.stream) or self._new_run(line.stream)
            # Lines with dots only trace an error back. When one rank is set up wrongly, the others say they lost it.
            if not run.error or is_setup_error(text) or (".. " in run.error.message and ".. " not in text):
                run.error = LogError(quoted(text), not is_setup_error(text))
            return True
        if (at := text.find("#")) >= 0:
            return self._read_comment(line.stream, text[at + 1 :].strip())
        if (own := self._current.get(line.stream)) and own.half_row and (figures := _figures(line.body[:4096])):
            own.add_figures(own.half_row[0], own.half_row[1] + figures)
        return False

    def read_document(self, stream: str, document: dict[str, Any] | None) -> None:
        run = self._new_run(stream)
        try:
            _add_json_results(run, document or {})
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            run.out_of_bounds = None
        self._count(len(run.sums), len(run.hosts))

    def _figures_of_row(self, line: Line, rest: str) -> list[str] | None:
        """Returns a row's figures, or None.

        Outside a table only a whole row counts, as other programs print numbers too.
        """
        figures, run = _figures(rest), self._current.get(line.stream)
        return figures if len(figures) >= 8 or (run and run.columns and run.out_of_bounds is None) else None

    def _read_comment(self, stream: str, text: str) -> bool:
        """Reads a header or footer line, which starts with #, and returns whether it was one of nccl-tests' own."""
        run = self._current.get(stream)
        if text.startswith(("nccl-tests version", "rccl-tests version")):
            self._new_run(stream)
        elif text.startswith("Collective test starting:"):
            run = run if run and not (run.test or run.columns or run.error) else self._new_run(stream)
            run.test = quoted(text.partition(":")[2].rpartition("/")[2])
        elif text.startswith("nThread"):
            run = run if run and not (run.largest_due_bytes or run.columns or run.error) else self._new_run(stream)
            if sweep := _SWEEP.search(text):
                run.largest_due_bytes = int(sweep[1])
                run.step = (int(sweep[2]), 0) if sweep[3] == "factor" else (1, int(sweep[2]))
        elif rank := _RANK.match(text):
            run = self._open_run(stream)
            known = len(run.hosts)
            run.add_device(int(rank[1]), int(rank[2] or 0), quoted(rank[3]), quoted(rank[4]))
            self._count(hosts=len(run.hosts) - known)
        elif text.startswith("size") and text.split().count("algbw") == 2:
            run = self._new_run(stream) if run and run.columns else self._open_run(stream)
            run.columns = text.split()[:40]
        elif bounds := _BOUNDS.match(text):
            self._open_run(stream).out_of_bounds = max(int(bounds[1]), int(bounds[2] == "FAILED"))
        elif run and (average := _AVERAGE.match(text)):
            mean = _number(average[1]) if _FIGURE.fullmatch(average[1]) else None
            run.printed_mean_gbs = mean if mean is not None and math.isfinite(mean) else None
            if average[2]:
                run.error = run.error or LogError(quoted(text), True)
        elif run and (reduced := re.match(r"Reducing maxBytes to (\d{1,19})", text)):
            run.largest_due_bytes = int(reduced[1])
        else:
            return False
        return True

    def _note_network(self, line: Line) -> None:
        run = self._nearest_run(line.stream)
        if run is None or run.out_of_bounds is not None:
            run = self._before_any
        run.sent_by_socket |= "via NET/Socket" in line.text
        run.sent_by_mnnvl |= "via P2P/MNNVL" in line.text
        if clique := _CLIQUE.search(line.text):
            run.clique_ranks = int(clique[1])
        name = line.text.partition("Using network ")[2].strip()
        if name and len(run.networks) < 8:
            run.networks.add(quoted(name))

    def _nearest_run(self, stream: str) -> _Run | None:
        """Returns the stream's run, or else the latest.

        Only rank 0 prints the table, but any rank may report an error.
        """
        return self._current.get(stream) or (self._runs[-1] if self._runs else None)

    def _open_run(self, stream: str) -> _Run:
        run = self._current.get(stream)
        return run if run and run.out_of_bounds is None else self._new_run(stream)

    def _new_run(self, stream: str) -> _Run:
        if len(self._runs) >= MOST_RUNS:
            raise TooMuchError(f"more than {MOST_RUNS:,} runs of nccl-tests")
        run, self._before_any = self._before_any, _Run()
        self._runs.append(run)
        self._current[stream] = run
        return run

    def _count(self, sizes: int = 0, hosts: int = 0) -> None:
        self._sizes, self._hosts = self._sizes + sizes, self._hosts + hosts
        if self._sizes > _MOST_SIZES_IN_ALL or self._hosts > _MOST_HOSTS_IN_ALL:
            raise TooMuchError(f"more than {_MOST_SIZES_IN_ALL:,} message sizes or {_MOST_HOSTS_IN_ALL:,} hosts")


def _figures(text: str) -> list[str]:
    """Returns the numbers that the text starts with. A host's name may be stuck to the last of them."""
    interleaved = _INTERLEAVED_MESSAGE.search(text)
    words = text[: interleaved.start() if interleaved else None].split()
    figures = []
    for word in words:
        if not _FIGURE.fullmatch(word):
            if (
                interleaved
                and word is words[-1]
                and (stuck := re.match(r"N/A|-?\d{1,19}(?:\.\d+)?(?:e[+-]\d\d)?", word))
            ):
                figures.append(stuck[0])
            break
        figures.append(word)
    return figures


def _number(figure: str) -> float | None:
    return None if figure == "N/A" else float(figure)


def _half(figures: Sequence[str]) -> _Half:
    algbw, busbw, check = map(_number, figures)
    return _Half(math.nan if algbw is None else algbw, math.nan if busbw is None else busbw, check)


def _half_from_json(half: dict[str, Any] | None) -> _Half | None:
    if not half:
        return None
    wrong = half.get("nwrong")
    return _Half(float(half["alg_bw"]), float(half["bus_bw"]), None if wrong is None else float(wrong))


def _add_json_results(run: _Run, document: dict[str, Any]) -> None:
    run.columns = ["#wrong"]
    if (arguments := document.get("args")) and (test := re.search(r"\w{1,40}_perf\w{0,10}$", arguments[0][-200:])):
        run.test = test[0]
    for device in (document.get("config") or {}).get("devices") or document.get("devices") or ():
        host, gpu_model = quoted(device["hostname"]), quoted(device.get("device_info", ""))
        run.add_device(run.listed_ranks, int(device.get("group", 0)), host, gpu_model)
    for row in document.get("results") or ():
        out_of_place, in_place = _half_from_json(row.get("out_of_place")), _half_from_json(row.get("in_place"))
        if out_of_place or in_place:
            run.add_row(min(int(row["size"]), 1 << 62), out_of_place, in_place)
    if average := document.get("average_bus_bandwidth"):
        mean = float(average["bandwidth"])
        run.printed_mean_gbs = mean if math.isfinite(mean) else None
        if average.get("okay") in (False, "false"):
            run.error = LogError("The mean bus bandwidth is below the one that nccl-tests was told to expect.", True)
    if bounds := document.get("out_of_bounds"):
        run.out_of_bounds = max(min(int(bounds["count"]), 1 << 62), int(bounds.get("okay") in (False, "false")))
    # A finished run also lists NCCL's last warning here, so that alone is no failure.
    elif errors := [error for error in document.get("errors") or () if error]:
        run.error = LogError(quoted(errors[0]), not is_setup_error(errors[0]))
