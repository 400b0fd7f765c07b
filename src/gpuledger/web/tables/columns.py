"""A column says where its value is in a row, and what kind of value that is. Its look, order and cells follow."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import datetime
from typing import Any, Literal

from gpuledger.books.exports.views import ColumnType

Kind = Literal["text", "name", "time", "day", "number", "count", "percent", "duration", "money", "rate"]
_IN_A_FILE: Mapping[Kind, ColumnType] = {
    "text": "text",
    "name": "text",
    "time": "time",
    "day": "date",
    "number": "hours",
    "count": "count",
    "percent": "ratio",
    "duration": "count",
    "money": "money",
    "rate": "rate",
}


@dataclass(frozen=True)
class Column:
    key: str
    """The row's key or attribute, and the column's name in addresses and files. A dot reaches into an attribute."""
    title: str = ""
    """The heading on the page. A column without one is only in the files."""
    kind: Kind = "text"
    """A `name` is a link, and its key must be one of the keys of usage. A `duration` is in seconds."""
    _: KW_ONLY
    value: Callable[[Any], Any] | None = None
    """Works the value out from the row, where `key` does not lead to it."""
    missing: str | None = None
    """What the page shows for None. By default that is "unknown" for a figure, and nothing for a text."""
    spare: bool = False
    """Whether a phone leaves the column out."""
    strong: bool = False
    bar: str = ""
    """The colour of a bar beside a percentage, such as `busy`."""

    @property
    def is_figure(self) -> bool:
        return self.kind not in ("text", "name", "time", "day")

    @property
    def file_type(self) -> ColumnType:
        return _IN_A_FILE[self.kind]

    def value_of(self, row: Any) -> Any:
        """Returns the column's value in a row, or None if the row has none."""
        value = self.value(row) if self.value else field_of(row, self.key)
        if isinstance(value, list | tuple):
            return ", ".join(map(str, value)) or None
        return datetime.fromisoformat(value) if self.kind == "time" and isinstance(value, str) else value


def field_of(row: Any, key: str) -> Any:
    """Returns a value of a row, which may be a mapping or an object, or None if it has no such value."""
    # The key of a label can have dots of its own.
    if isinstance(row, Mapping) and key in row:
        return row[key]
    for name in key.split("."):
        row = row.get(name) if isinstance(row, Mapping) else getattr(row, name, None)
    return row
