"""Sorts a table and cuts it into pages, as the address asks.

Each table of a page has a name, and the parameters `NAME.sort` and `NAME.page`. `download=NAME.csv` or
`download=NAME.xlsx` asks for all of its rows as a file, in place of the page.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpuledger.core.errors import InputError
from gpuledger.web.tables.columns import Column

ROWS_ON_A_PAGE = 50


@dataclass(frozen=True)
class Arrangement:
    """The order and the page that an address asks of one table."""

    column: Column | None
    """With None, the rows keep the order in which they come."""
    descends: bool
    page: int
    size: int
    is_download: bool

    @classmethod
    def read(
        cls, query: Mapping[str, str], name: str, columns: Sequence[Column], size: int = ROWS_ON_A_PAGE
    ) -> "Arrangement":
        """An order by a column that the table lacks is ignored, since the columns can differ from month to month."""
        sort, page = query.get(f"{name}.sort", ""), query.get(f"{name}.page") or "1"
        if not re.fullmatch(r"[1-9][0-9]{0,8}", page):
            raise InputError(f"`{name}.page` cannot be {page!r}. Give a page's number, from 1.")
        column = next((one for one in columns if sort in (one.key, f"-{one.key}")), None)
        is_download = query.get("download", "").rpartition(".")[0] == name
        return cls(
            column, column is not None and sort != column.key, 1 if is_download else int(page), size, is_download
        )

    @property
    def offset(self) -> int:
        return (self.page - 1) * self.size

    def sort(self, rows: Sequence[Any]) -> Sequence[Any]:
        """Returns the rows in order. Those that lack a value come last, whichever way the column is sorted."""
        if self.column is None:
            return rows
        valued = [(self.column.value_of(row), row) for row in rows]
        known = [(value.casefold() if isinstance(value, str) else value, row) for value, row in valued]
        known = sorted((pair for pair in known if pair[0] is not None), key=lambda pair: pair[0], reverse=self.descends)
        return [*(row for _, row in known), *(row for value, row in valued if value is None)]


@dataclass(frozen=True)
class Table:
    """A table as it is shown: one page of its rows, or for a download all of them."""

    name: str
    title: str
    columns: Sequence[Column]
    arrangement: Arrangement
    rows: Sequence[Any]
    after: int
    """How many rows come after these."""

    def next_sort(self, column: Column) -> str:
        """Returns the order that a click on a heading asks for: figures descend at first, and a second click turns."""
        descends = not self.arrangement.descends if column is self.arrangement.column else column.is_figure
        return f"-{column.key}" if descends else column.key


class Tables:
    """The tables of one page. The template makes them, and a download is then taken from what it made."""

    def __init__(self, query: Mapping[str, str]) -> None:
        self._query = query
        self.download: Table | None = None

    def arrange(
        self, name: str, title: str, rows: Sequence[Any], columns: Sequence[Column], size: int, after: int | None
    ) -> Table:
        """Returns a table. `after` is given if a query has already sorted the rows and cut them to the page."""
        arrangement = Arrangement.read(self._query, name, columns, size)
        if after is None:
            rows, after = arrangement.sort(rows), 0
            if not arrangement.is_download:
                end = arrangement.offset + size
                rows, after = rows[arrangement.offset : end], max(len(rows) - end, 0)
        if not arrangement.is_download:
            return Table(name, title, columns, arrangement, rows, after)
        self.download = Table(name, title, columns, arrangement, rows, after)
        # The page itself is thrown away, so its rows need not be drawn.
        return Table(name, title, columns, arrangement, [], 0)
