"""Reads one settings file, and collects all of its errors, each with its line."""

import re
import tomllib
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from gpuledger.core.documents import toml
from gpuledger.core.documents.toml import KeyLines, KeyPath
from gpuledger.core.documents.validation import InvalidValue
from gpuledger.core.errors import InputError
from gpuledger.core.findings import Finding
from gpuledger.model.settings.consistency import find_inconsistencies, zone_remedy
from gpuledger.model.settings.validation import HIGHEST_RATE, SettingsValidator, exact_number

MAX_BYTES = 4 * 2**20
_POSITION = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)$")


class SettingsFile:
    """A parsed and validated settings file. It raises InputError only if the file cannot be read as text."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = _text_of(path)
        self.errors: list[Finding] = []
        self.validator = SettingsValidator(self._parse())
        for error in (*self.validator.errors, *find_inconsistencies(self.validator)):
            self.add(error)

    def add(self, error: InvalidValue) -> None:
        self.errors.append(error_in(self.where(error.path), error.message, error.remedy))

    def where(self, path: KeyPath) -> str:
        """Returns the file's path and the line of a key, as a message shows them."""
        return at_line(self.path, self._lines.line_of(path))

    @cached_property
    def _lines(self) -> KeyLines:
        return KeyLines(self._text)

    def _parse(self) -> dict[str, Any]:
        line = None
        try:
            return toml.parse(self._text, Decimal)
        except tomllib.TOMLDecodeError as error:
            lines, position = self._text.split("\n"), _POSITION.search(str(error))
            line = int(position[1]) if position and position[1] else len(lines)
            cause = _POSITION.sub("", str(error))
            remedy = _syntax_remedy(cause, lines[line - 1])
        except ValueError as error:
            cause, remedy = str(error), "Correct that."
        self.errors.append(error_in(at_line(self.path, line), f"This is not valid TOML: {cause}.", remedy))
        return {}


def at_line(path: Path, line: int | None) -> str:
    return f"{path}, line {line}" if line else str(path)


def error_in(where: str, message: str, remedy: str) -> Finding:
    # Scripts match on this code, so it keeps its word for a validation error.
    return Finding("settings_mistake", "error", where, f"{where}: {message}", remedy)


def limited_content(path: Path) -> bytes:
    """Returns a file's bytes. It raises ValueError, with the cause, if the file is unreadable or too large."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(error.strerror) from None
    if len(content) > MAX_BYTES:
        raise ValueError(f"It is over the limit of {MAX_BYTES // 2**20} MiB")
    return content


def parse_rate(value: object) -> Decimal:
    if (rate := exact_number(value, HIGHEST_RATE)) is None:
        raise InputError(f"{str(value)!r} is not a price for one GPU-hour. Write a number, zero or more, such as 3.50.")
    return rate


def parse_zone(name: str, place: str) -> ZoneInfo:
    if remedy := zone_remedy(name):
        raise InputError(f"{place} {name!r} is not a time zone. {remedy}")
    return ZoneInfo(name)


def _text_of(path: Path) -> str:
    try:
        return toml.decode(limited_content(path))
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        remedy = "Check the path in --config or $GPULEDGER_CONFIG."
        raise InputError(f"Cannot read the settings file {path}: {error}. {remedy}") from None


def _syntax_remedy(cause: str, line: str) -> str:
    """Returns advice for a line that is not valid TOML. The line is never quoted, since it may hold a password."""
    if "\0" in line:
        return "Save the file as UTF-8."
    if re.search("[\u201c\u201d\u201e\u2018\u2019]", line):
        return 'Replace the curly quotes with straight ones (").'
    if re.search("[\u00a0\u200b\ufeff]", line):
        return "The line has a no-break or invisible space. Type it again."
    if "twice" in cause or "overwrite" in cause or "Duplicate" in cause:
        return "Give each key once. Each of several entries starts with its own header, such as [[rate]]."
    if re.search(r"([{,]\s*|^\s*(match\.)?)((node_|namespace_)?label|annotation):", line):
        return 'Put quotes around the key: "label:team".'
    if "\\" in line:
        return "Put text with a backslash in single quotes."
    return 'Write key = value, with text in quotes ("USD"), numbers as 3.50 and dates as 2026-01-01.'
