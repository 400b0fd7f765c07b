"""Reads a table's column of clusters."""

from collections.abc import Iterable

from gpuledger.core.errors import SourceError
from gpuledger.model.evidence import MOST_CLUSTERS


def cluster_names(spellings: Iterable[str], where: str) -> dict[str, str]:
    """Returns the clusters that a column names, by their case-folded names.

    A table that people typed may spell one cluster in two letter cases, of which the lower is kept.
    """
    names = {name.casefold(): name for name in sorted(set(spellings)) if name}
    if len(names) > MOST_CLUSTERS:
        raise SourceError(f"{where} names over {MOST_CLUSTERS:,} clusters. Check its column of clusters.")
    return names
