"""Where a cost goes in the organisation's accounts."""

from fractions import Fraction
from typing import NamedTuple

from gpuledger.model.departments import department_of

# Each cost centre with its part of the cost, in order of name. The parts add up to 1.
Centres = tuple[tuple[str | None, Fraction], ...]
NO_CENTRE: Centres = ((None, Fraction(1)),)


class Booking(NamedTuple):
    """The department and the cost centres that some usage of a team is booked to."""

    department_path: str | None = None
    centres: Centres = NO_CENTRE

    def key_values(self) -> dict[str, str | None]:
        """Returns the values of the booking's keys. A cost that is split has no one cost centre."""
        return {
            "department": department_of(self.department_path),
            "department_path": self.department_path,
            "cost_centre": self.centres[0][0] if len(self.centres) == 1 else None,
        }
