"""Writes the partial results of usage files, and finds those that are missing, outdated or wrong."""

from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.times import HOUR_MS, Interval
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.query import partials, rollups
from gpuledger.ledger.query.partials import Recipe
from gpuledger.ledger.store import Snapshot
from gpuledger.model.settings.schema import Settings

# A shorter file has nearly as many usage groups as rows, so its partial results would be as large as itself.
FEWEST_HOURS = 12
# A function that writes a file, given its kind, cluster id, interval, count of entries, content and fingerprint.
Put = Callable[[FileKind, int, Interval, int, memoryview, str], FileEntry]


def is_filled(usage: FileEntry, rows: pa.Table) -> bool:
    """Tells whether a file's rows reach its last hour. Until they do, each ingest will write the file again."""
    return bool(len(rows)) and pc.max(rows["hour_ms"]).as_py() + HOUR_MS >= usage.end_ms


def put_partials(put: Put, usage: FileEntry, content: bytes | memoryview, settings: Settings) -> list[FileEntry]:
    """Writes the partial results of a usage file that has this content. A small or short file gets none."""
    if not _needs_partials(usage):
        return []
    label, made = partials.make_file(usage, bytes(content), _recipes(settings))
    fingerprint = partials.fingerprint(usage, label)
    return [put(FileKind.PARTIALS, usage.cluster_id, usage.interval, len(label.terms), memoryview(made), fingerprint)]


def lacking_partials(snapshot: Snapshot, usage: Sequence[FileEntry], settings: Settings) -> list[FileEntry]:
    """Returns the usage files that should have partial results, and have none for these settings."""
    if not (needing := list(filter(_needs_partials, usage))):
        return []
    found = {path: one.label.terms for path, one in partials.stored_for(snapshot, needing).items()}
    terms = partials.terms_of(_recipes(settings))
    return [one for one in needing if found.get(one.path) != terms]


def has_wrong_partials(snapshot: Snapshot, usage: FileEntry, settings: Settings) -> bool:
    """Returns whether a usage file has partial results for these settings that its rows do not give.

    Both files must be undamaged.
    """
    if not (found := partials.stored_for(snapshot, [usage]).get(usage.path)):
        return False
    recipes = _recipes(settings)
    label, made = partials.make_file(usage, snapshot.content(usage), recipes)
    stored, in_use = snapshot.content(found.entry), dict(label.terms.items() & found.label.terms.items())
    hours = {(one.first_hour_ms, one.last_hour_ms) for one in (label, found.label)}
    return len(hours) > 1 or not all(partials.have_equal_tables(stored, made.to_pybytes(), name) for name in in_use)


def _needs_partials(usage: FileEntry) -> bool:
    return usage.entries >= rollups.FEWEST_ROWS and usage.end_ms - usage.start_ms >= FEWEST_HOURS * HOUR_MS


def _recipes(settings: Settings) -> list[Recipe]:
    # Most commands that can write usage never do, and need not load the analyses.
    from gpuledger.analysis.recipes import stored_recipes

    return stored_recipes(settings)
