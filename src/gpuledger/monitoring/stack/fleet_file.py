"""Reads a fleet's description, from a TOML file or a mapping, and reports all of its errors together."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpuledger.core.documents import toml
from gpuledger.core.documents.toml import KeyLines, KeyPath
from gpuledger.core.documents.validation import InvalidValue, Validator
from gpuledger.core.errors import InputError
from gpuledger.model.settings.file import limited_content
from gpuledger.monitoring.stack.documents import merge
from gpuledger.monitoring.stack.fleet import Fleet

_MOST_LISTED = 50


class _FleetValidator(Validator):
    unknown_key_problem = "is not a key of a fleet's description"


class Description:
    """A fleet's description with `changes` laid over it. In `fleet`, a default stands in for each invalid value."""

    def __init__(self, source: Path | Mapping[str, Any], changes: Mapping[str, Any]) -> None:
        self._path = source if isinstance(source, Path) else None
        self._text = _text_of(self._path) if self._path else ""
        self._changes = changes
        document = self._parse() if isinstance(source, Path) else source
        validator = _FleetValidator()
        self.fleet: Fleet = validator.read_table(merge(document, changes), Fleet).struct
        self._errors = validator.errors

    def require_valid(self, further_errors: list[InvalidValue]) -> None:
        """Raises one InputError for the description's own errors and `further_errors`, if there are any.

        A further error about a default that only stands in for an invalid value is left out.
        """
        invalid_paths = {error.path for error in self._errors}
        errors = [*self._errors, *(error for error in further_errors if error.path not in invalid_paths)]
        if not errors:
            return
        lines = KeyLines(self._text)
        messages = []
        for error in errors[:_MOST_LISTED]:
            line = None if _is_changed(self._changes, error.path) else lines.line_of(error.path)
            place = f"{self._path}, line {line}: " if line else ""
            messages.append(f"{place}{error.message} {error.remedy}")
        if len(errors) == 1:
            raise InputError(messages[0])
        raise InputError("\n  ".join([f"The fleet's description has {len(errors)} mistakes:", *messages]))

    def _parse(self) -> dict[str, Any]:
        try:
            return toml.parse(self._text)
        except ValueError as error:
            raise InputError(f"{self._path} is not valid TOML: {error}. Write key = value, text in quotes.") from None


def _is_changed(changes: Any, path: KeyPath) -> bool:
    for key in path:
        changes = changes.get(key) if isinstance(changes, Mapping) else None
    return changes is not None


def _text_of(path: Path) -> str:
    try:
        return toml.decode(limited_content(path))
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise InputError(f"Cannot read the fleet's description {path}: {error}. Check the path in --fleet.") from None
