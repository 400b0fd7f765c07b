"""Tells, in about a millisecond, whether an answer that was worked out earlier still holds."""

import hashlib
from typing import NamedTuple

from gpuledger.ledger.store import Snapshot

# This kind of state holds the names that people gave to clusters. A rename counts as a decision, and a cluster that an
# ingest brings as new data.
RENAMED = "renamed-cluster"


class Revision(NamedTuple):
    """A summary of the ledger's state, which changes whenever its settings, decisions or usage do."""

    settings_id: int | None
    decisions: str
    """This follows what people do: closes, credits, reassignments, acceptances, repairs, retractions and renames."""
    data: str
    """This changes with each window that is ingested, and whenever usage is metered again."""
    usage_rows: int


def revision_of(snapshot: Snapshot) -> Revision:
    settings_id, *decisions, windows, finished_ms, paths, rows = snapshot._connection.execute(
        """
        SELECT (SELECT max(id) FROM settings), (SELECT max(id) FROM closings), (SELECT max(id) FROM credits),
               (SELECT max(id) FROM log WHERE action IN ('accept', 'withdraw', 'reassign', 'repair')),
               (SELECT max(retracted_ms) FROM ingests), (SELECT group_concat(value) FROM state WHERE kind = ?),
               (SELECT count(*) FROM windows), (SELECT max(finished_ms) FROM ingests),
               group_concat(path), coalesce(sum(entries), 0)
        FROM files WHERE kind = 'usage'
        """,
        [RENAMED],
    ).fetchone()
    data = hashlib.sha256(f"{windows} {finished_ms} {paths}".encode()).hexdigest()
    return Revision(settings_id, repr(decisions), data, int(rows))
