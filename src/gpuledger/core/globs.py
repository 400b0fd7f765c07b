"""Globs as the settings use them: `*`, `?` and `[abc]`."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

_WILDCARD = re.compile(r"[*?\[]")


def globs_in(value: str | Sequence[str]) -> Sequence[str]:
    return [value] if isinstance(value, str) else value


def is_literal(glob: str) -> bool:
    return not _WILDCARD.search(glob)


def includes(wide: str, narrow: str) -> bool:
    """Returns True only if `wide` matches every name that `narrow` does. In rare, hard cases it gives up with False."""
    if wide in (narrow, "*"):
        return True
    comparable = is_literal(narrow) or not ("[" in narrow or "[" in wide or "?" in wide)
    return comparable and fnmatchcase(narrow, wide)


def fixed_ends(glob: str) -> tuple[str, str]:
    """Returns the text that every match of the glob starts with, and the text that every match ends with."""
    parts = re.split(r"[*?\[\]]", glob)
    return parts[0], parts[-1]
