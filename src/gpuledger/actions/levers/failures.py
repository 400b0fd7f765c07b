"""Turns the errors of a scheduler's client into the failure of a lever."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpuledger.actions.protocols import LeverError
from gpuledger.core.errors import InputError, SourceError


@contextmanager
def as_lever_error() -> Iterator[None]:
    try:
        yield
    except (InputError, SourceError) as error:
        raise LeverError(str(error)) from None
