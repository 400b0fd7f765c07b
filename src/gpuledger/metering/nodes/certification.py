"""Applies certification to a node's hours: its tests and the time after a failure are unavailable (rule 4)."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.times import FOREVER_MS, Interval
from gpuledger.model.evidence import Span
from gpuledger.model.fault_areas import covers
from gpuledger.model.usage import Status


class Failure(NamedTuple):
    """The time from a failed verdict until a repair, or until passes had tested all that failed."""

    during: Interval
    last_ms: int
    """The time of the latest failed verdict."""
    areas: list[str]
    is_repaired: bool = False


def areas_in(verdict: Span) -> list[str]:
    """Returns the areas of the hardware that a pass tested, or those that a failure concerns."""
    return verdict.get("areas").split()


def find_failures(spans: Sequence[Span]) -> list[Failure]:
    """Returns the failures among a node's spans. The last one lasts for ever if nothing has ended it."""
    events = (one for one in spans if one.fact == "verdict" or (one.fact == "repair" and not one.get("gpu")))
    failures: list[Failure] = []
    untested: set[str] = set()
    for span in sorted(events, key=lambda span: (span.first_ms, span.get("passed") != "0")):
        at_ms, areas = span.first_ms, areas_in(span)
        standing = failures.pop() if failures and failures[-1].during[1] == FOREVER_MS else None
        if span.get("passed") == "0":
            standing = standing or Failure((at_ms, FOREVER_MS), at_ms, [])
            failures.append(standing._replace(last_ms=at_ms, areas=sorted({*standing.areas, *areas})))
            untested.update(areas)
        elif standing:
            is_repair = span.fact == "repair"
            if is_repair or covers(areas, untested):
                standing = standing._replace(during=(standing.during[0], at_ms), is_repaired=is_repair)
                untested.clear()
            untested.difference_update(areas)
            failures.append(standing)
    return failures


def time_failed(spans: Sequence[Span]) -> list[Interval]:
    return [failure.during for failure in find_failures(spans)]


def mark_tests_unavailable(rows: pa.Table, tests: Sequence[Span]) -> pa.Table:
    """Makes the time of certification's own jobs unavailable, so that it is on no bill."""
    if not tests:
        return rows
    # An indexed Job's pods have its name, an index and a random part.
    owner = pc.replace_substring_regex(rows["workload"], r"-\d+-[a-z0-9]{5}$", "")
    names = pa.array([f"{test.get('namespace')}/{test.get('name')}" for test in tests])
    is_test = pc.is_in(pc.binary_join_element_wise(rows["namespace"], owner, "/"), names)
    # Rows with no holder have no scheduler, and a null condition would give them a null status.
    is_test = pc.and_(is_test, pc.not_equal(rows["scheduler"], "table")).fill_null(False)
    status = pc.if_else(is_test, Status.UNAVAILABLE.value, rows["status"])
    return rows.set_column(rows.schema.get_field_index("status"), "status", status)
