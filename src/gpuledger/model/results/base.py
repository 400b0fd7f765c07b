"""What all results have in common."""

from typing import Any

import msgspec
from msgspec import Struct


def describe_basis(model: str, by_hours: bool, by_service_units: bool) -> str:
    """Returns what something was billed by, such as `held hours`."""
    if not by_service_units:
        return f"{model} hours"
    return f"{model} hours and service units" if by_hours else "service units"


class Result(Struct, frozen=True, kw_only=True):
    """The base of everything that the public API returns."""

    def to_dict(self) -> dict[str, Any]:
        """Returns the result as plain JSON values, in which times and money are strings."""
        plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return plain
