"""Reads a column of cells by reading each distinct cell once."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from gpuledger.model.readings import Ints
from gpuledger.sources.tables.cells import BadCell, Cell

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)


class ReadColumn(NamedTuple, Generic[T]):
    values: list[T]
    """The value of each distinct cell."""
    codes: Ints
    """For each row, the position of its value."""
    causes: dict[int, str]
    """Why a row's cell cannot be read, by the row's index, in the words of `BadCell`."""


def encode(items: Sequence[Key]) -> tuple[list[Key], Ints]:
    """Returns the distinct items in the order in which they first come, and each item's position among them."""
    positions = {item: position for position, item in enumerate(dict.fromkeys(items))}
    return list(positions), np.fromiter(map(positions.__getitem__, items), np.int64, len(items))


def read_column(cells: Sequence[Cell], read: Callable[[Cell], T], blank: T) -> ReadColumn[T]:
    """Reads every cell. One that cannot be read has the value `blank`."""
    distinct, codes = encode(cells)
    values, causes = [], {}
    for code, cell in enumerate(distinct):
        try:
            values.append(read(cell))
        except BadCell as error:
            values.append(blank)
            causes[code] = str(error)
    bad_rows = np.flatnonzero(np.isin(codes, list(causes))).tolist()
    return ReadColumn(values, codes, {index: causes[codes[index]] for index in bad_rows})
