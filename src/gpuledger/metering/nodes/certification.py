"""Applies certification to a node's hours: its tests and the time after a failure are unavailable (rule 4)."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.times import FOREVER_MS, Interval
from gpuledger.model.evidence import Span
from gpuledger.model.usage import Status


def time_failed(spans: Sequence[Span]) -> list[Interval]:
    """Returns the time from each failed verdict among a node's spans to the next verdict that passes."""
    failed: list[Interval] = []
    for at_ms, passed in sorted((span.first_ms, span.get("passed") == "1") for span in spans if span.fact == "verdict"):
        is_failed = bool(failed) and failed[-1][1] == FOREVER_MS
        if passed and is_failed:
            failed[-1] = failed[-1][0], at_ms
        elif not passed and not is_failed:
            failed.append((at_ms, FOREVER_MS))
    return failed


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
