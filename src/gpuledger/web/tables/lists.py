"""Answers with one of the API's lists: as the JSON document, or with `format=csv` as the list's rows alone."""

from collections.abc import Iterator, Mapping
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal, get_type_hints

import msgspec
from fastapi import Depends, Query, Request
from starlette.responses import Response

from gpuledger.core.times import to_ms
from gpuledger.web import limits
from gpuledger.web.responses import as_json
from gpuledger.web.tables.columns import field_of
from gpuledger.web.tables.files import CSV, as_attachment, name_file, to_csv
from gpuledger.web.views.base import ALL_ROWS

_Format = Annotated[Literal["json", "csv"], Query(description="With csv, the answer is the list's rows, as a file.")]
_Limit = Annotated[
    int | None,
    Query(ge=1, le=limits.PAGE_ROWS, description=f"The most rows: by default {limits.PAGE_ROWS:,}, or in CSV all."),
]
_Offset = Annotated[int, Query(ge=0, description="Rows to skip. A `Link` header gives the next page, if any.")]


class WholeList:
    """How a list that has no pages is asked for."""

    def __init__(self, request: Request, format: _Format = "json") -> None:
        self._request, self.is_csv = request, format == "csv"

    def respond(self, document: msgspec.Struct, field: str) -> Response:
        """Returns the document, or as CSV the list that it has in `field`, which may be `outer.inner`."""
        if not self.is_csv:
            return as_json(document)
        plain = msgspec.to_builtins(field_of(document, field), builtin_types=(Decimal, datetime, date))
        records = [dict(_flatten(row)) if isinstance(row, Mapping) else {field: row} for row in plain]
        header = list(dict.fromkeys(name for record in records for name in record)) or _columns_of(document, field)
        rows = ([record.get(name) for name in header] for record in records)
        return as_attachment(name_file(self._describe(document), "csv"), CSV, to_csv(header, rows))

    def _describe(self, document: msgspec.Struct) -> list[str | None]:
        """Returns the parts of the file's name: the route, the teams and the period."""
        views, asked = self._request.state.views, self._request.query_params
        period = getattr(document, "month", None)
        if start := getattr(document, "start", None):
            period = views.name_period((to_ms(start), to_ms(getattr(document, "end", start))))
        return [self._request.scope["route"].name.replace("_", "-"), views.name_teams(asked.get("team")), period]


class PagedList(WholeList):
    """How a list that comes a page at a time is asked for. A CSV file is whole, unless a limit is given."""

    def __init__(self, request: Request, limit: _Limit = None, offset: _Offset = 0, format: _Format = "json") -> None:
        super().__init__(request, format)
        self.limit, self.offset = limit or (ALL_ROWS if self.is_csv else limits.PAGE_ROWS), offset

    def respond_with_page(self, document: msgspec.Struct, field: str, omitted: int) -> Response:
        """Answers with a document that is already cut to the page, and with a `Link` header if rows were left out."""
        response, request = self.respond(document, field), self._request
        if omitted:
            query = request.url.include_query_params(offset=self.offset + self.limit).query
            response.headers["Link"] = f'<{request.state.prefix}{request.state.path}?{query}>; rel="next"'
        return response

    def respond_with_cut(self, document: msgspec.Struct, field: str) -> Response:
        """Cuts the list in `field` to the page, and answers with that."""
        rows, end = getattr(document, field), self.offset + self.limit
        page = msgspec.structs.replace(document, **{field: rows[self.offset : end]})
        return self.respond_with_page(page, field, max(len(rows) - end, 0))


Listed = Annotated[WholeList, Depends()]
Paged = Annotated[PagedList, Depends()]


def _flatten(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields a record's cells.

    A record inside it gives columns such as `blend_cost`. A list of names is one cell, and any other is left out.
    """
    for name, value in record.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}_")
        elif not isinstance(value, list | tuple):
            yield prefix + name, value
        elif all(isinstance(item, str) for item in value):
            yield prefix + name, ", ".join(value)


def _columns_of(document: msgspec.Struct, field: str) -> list[str]:
    """Returns the header of an empty list, from the type of its rows."""
    described: Any = msgspec.inspect.type_info(type(document))
    for name in field.split("."):
        described = next(one.type for one in described.fields if one.name == name)
    row = described.item_type
    names = {one.name: one.encode_name for one in getattr(row, "fields", ()) if one.required}
    fields = [names[name] for name in get_type_hints(row.cls) if name in names] if names else []
    return [*getattr(document, "by", ()), *fields] or [field]
