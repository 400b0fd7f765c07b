"""Reads `dcgmi diag`, as JSON and as a table, from DCGM 1 to 4."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from gpuledger.certification.logs.errors import quoted
from gpuledger.certification.logs.text import Line, TooMuchError
from gpuledger.model.results.measurements import Diagnostics, DiagTest, LogError, Outcome

# Only lines that match one of these patterns, or lie inside a table, are passed to the reader.
LINE_FILTER = [r"\| Diagnostic +\|", "Unable to complete diagnostic", "Diagnostic c(?:ould not|an only) be"]
MOST_TESTS = 50_000
_MOST_MESSAGES, _MOST_DEVICES = 4, 72

Status = Literal["pass", "skip", "warn", "not_run", "fail"]
# These go from least to most serious, and a test has the most serious status of any of its devices.
_STATUSES: dict[str, Status] = {"skip": "skip", "pass": "pass", "warn": "warn", "not run": "not_run", "fail": "fail"}
_ORDER = list(_STATUSES.values())
_RESULT = re.compile(r"(?:(\w+): )?(Pass|Skip|Warn|Not Run|Fail)(?: - (?:All|GPUs?: ?([\d, ]+)))?", re.IGNORECASE)
_HEADER = re.compile(r"\| Diagnostic +\| Result")
_DID_NOT_RUN = re.compile(r"Unable to complete diagnostic|Diagnostic c(?:ould not|an only) be")
_SETTINGS = re.compile(
    r"persistence.mode|environment(?:al)?.variables|graphics.processes|permissions|(?:black|deny)list"
    r"|nvml.library|cuda.(?:main|toolkit|runtime).librar",
    re.IGNORECASE,
)
_CONFIGURATION_SEVERITY = 5


@dataclass
class _Test:
    """One of DCGM's tests, while its results are being collected."""

    name: str
    category: str | None
    host: str | None
    status: Status | None = None
    devices: dict[str, None] = field(default_factory=dict)
    messages: list[str] = field(default_factory=list)
    has_other_than_settings: bool = False
    ran_on: dict[str, bool] = field(default_factory=dict)
    """For each GPU that the test's results name, whether the test ran on it."""

    def add_result(self, word: str, devices: list[str]) -> None:
        status = _STATUSES.get(word.lower().replace("_", " "), "not_run")
        self.status = max(self.status or status, status, key=_ORDER.index)
        for gpu in (device for device in devices[:_MOST_DEVICES] if device.startswith("GPU")):
            if len(self.ran_on) < _MOST_DEVICES:
                self.ran_on[gpu] = self.ran_on.get(gpu, False) or status != "skip"
        if status in ("warn", "fail") and len(self.devices) < _MOST_DEVICES:
            self.devices |= dict.fromkeys(map(quoted, devices[:_MOST_DEVICES]))

    def add_message(self, text: str, is_setting: bool = False) -> None:
        self.has_other_than_settings |= not (is_setting or _SETTINGS.match(text))
        if text not in self.messages and len(self.messages) < _MOST_MESSAGES:
            self.messages.append(text[:1000])

    def result(self) -> DiagTest:
        # DCGM 4 has one test for all of the deployment, and only its messages say what is wrong.
        only_settings = self.name == "software" and bool(self.messages) and not self.has_other_than_settings
        return DiagTest(
            name=self.name,
            status=self.status or "not_run",
            category=self.category,
            host=self.host,
            devices=list(self.devices),
            messages=[quoted(message) for message in self.messages],
            is_setting=self.status in ("warn", "fail") and (only_settings or bool(_SETTINGS.match(self.name))),
        )


@dataclass
class _Table:
    """The reader's position in one process's table."""

    category: str | None = None
    test: _Test | None = None
    is_in_warning: bool = False


class DiagReader:
    def __init__(self) -> None:
        self._tests: list[_Test] = []
        self._tables: dict[str, _Table] = {}
        self._is_seen = self._is_damaged = False
        self._error: LogError | None = None

    @property
    def is_inside(self) -> bool:
        return bool(self._tables)

    def diagnostics(self, is_cut_short: bool) -> Diagnostics | None:
        """Returns what has been read so far, or None if the log shows no diagnostic."""
        is_cut_short = is_cut_short or self._is_damaged or self.is_inside
        if not (self._is_seen or is_cut_short):
            return None
        tests = [test.result() for test in self._tests]
        outcome: Outcome = "truncated" if is_cut_short else "complete"
        return Diagnostics(
            outcome="error" if self._error else outcome,
            failed_tests=list(dict.fromkeys(test.name for test in tests if test.status == "fail")),
            tests=tests,
            untested_gpus=_find_untested_gpus(self._tests),
            error=self._error,
        )

    def read(self, line: Line) -> bool:
        """Reads one line, and returns whether the line shows that a diagnostic ran."""
        if _HEADER.search(line.text):
            if len(self._tables) >= MOST_TESTS:
                raise TooMuchError(f"more than {MOST_TESTS:,} tables at once")
            self._is_damaged |= line.stream in self._tables
            self._tables[line.stream], self._is_seen = _Table(), True
            return True
        if table := self._tables.get(line.stream):
            self._read_row(line.stream, table, line.body[:1000].strip())
        elif _DID_NOT_RUN.search(line.text) and '"' not in line.text:
            self._is_seen, self._error = True, LogError(quoted(line.text), False)
        return False

    def read_document(self, stream: str, document: dict[str, Any] | None) -> None:
        """Reads DCGM's JSON report. `document` is None if the JSON was damaged."""
        self._is_seen = True
        self._is_damaged |= document is None
        try:
            for report in _reports(document or {}):
                if error := report.get("runtime_error"):
                    self._error = LogError(quoted(error), False)
                for category in report.get("test_categories") or ():
                    for test in category.get("tests") or ():
                        _add_json_results(self._new_test(test["name"], category.get("category"), stream), test)
        except (AttributeError, KeyError, TypeError):
            self._is_damaged = True

    def _read_row(self, stream: str, table: _Table, row: str) -> None:
        if row.startswith(("+-", "|-")):
            if title := row.strip("+|- "):
                table.category, table.test = quoted(title), None
            else:
                del self._tables[stream]
            return
        if not row.startswith("|") or row.count("|") < 3 or table.category == "Metadata":
            return
        name, _, value = (cell.strip() for cell in row[1:-1].partition("|"))
        if result := _RESULT.fullmatch(value):
            if name:
                table.test = self._new_test(name, table.category, stream)
            devices = [result[1]] if result[1] else [f"GPU{number}" for number in re.findall(r"\d+", result[3] or "")]
            if table.test:
                table.test.add_result(result[2], devices)
            table.is_in_warning = False
        elif name:
            table.is_in_warning = name.startswith(("Warning", "Error"))
            if table.test and table.is_in_warning:
                known = len(table.test.messages)
                table.test.add_message(row[1:-1].partition("|")[2][1:-1])
                table.is_in_warning = len(table.test.messages) > known
        elif table.test and table.is_in_warning:
            # The table breaks a message anywhere, in the middle of a word too.
            table.test.messages[-1] = (table.test.messages[-1] + row[1:-1].partition("|")[2][1:-1])[:1000]

    def _new_test(self, name: str, category: str | None, stream: str) -> _Test:
        if len(self._tests) >= MOST_TESTS:
            raise TooMuchError(f"more than {MOST_TESTS:,} results of DCGM's tests")
        self._tests.append(_Test(quoted(name), quoted(category) if category else None, quoted(stream) or None))
        return self._tests[-1]


def _find_untested_gpus(tests: list[_Test]) -> list[str]:
    """Returns the GPUs on which no test of the hardware ran. DCGM calls a test passed if it ran on any GPU."""
    of_hardware = [test for test in tests if test.category != "Deployment"] or tests
    # A result that names no GPU is for all of them.
    wholly_tested = {test.host for test in of_hardware if not test.ran_on and test.status != "skip"}
    tested = {(test.host, gpu) for test in of_hardware for gpu, has_run in test.ran_on.items() if has_run}
    listed = dict.fromkeys((test.host, gpu) for test in tests for gpu in test.ran_on if test.host not in wholly_tested)
    untested = [quoted(f"{gpu} of {host}" if host else gpu) for host, gpu in listed if (host, gpu) not in tested]
    return untested[:_MOST_DEVICES]


def _reports(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for iteration in document.get("iterations") or [document]:
        if iteration:
            yield iteration.get("DCGM Diagnostic") or iteration["DCGM GPU Diagnostic"]


def _add_json_results(test: _Test, given: dict[str, Any]) -> None:
    for result in [*(given.get("results") or ()), *filter(None, [given.get("test_summary")])]:
        if "entity_id" in result:
            devices = [f"{result.get('entity_group', 'GPU')}{result['entity_id']}"]
        else:
            numbers = re.findall(r"\d+", str(result.get("gpu_id", result.get("gpu_ids", ""))))
            devices = [f"GPU{number}" for number in numbers]
        test.add_result(result["status"], devices)
        warnings = result.get("warnings") or []
        for warning in warnings if isinstance(warnings, list) else [warnings]:
            if isinstance(warning, str):
                test.add_message(warning)
            else:
                test.add_message(str(warning["warning"]), warning.get("error_severity") == _CONFIGURATION_SEVERITY)
