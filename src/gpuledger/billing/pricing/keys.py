"""Checks the keys that a user names, and filters usage by the conditions of `--where`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from gpuledger.core.errors import InputError, did_you_mean
from gpuledger.core.hostlist import node_fits
from gpuledger.model.departments import Reach, levels_of
from gpuledger.model.keys import REPORT_KEYS, Subject, is_prefixed, key_named, list_for_help, suggest_prefixed


def check_key(key: str, flag: str, keys: Sequence[str] = REPORT_KEYS) -> str:
    """Returns the key without surrounding spaces, or raises InputError if it is neither one of `keys` nor a label."""
    key = key.strip()
    if key not in keys and not is_prefixed(key):
        hint = f" Did you mean {meant!r}?" if (meant := suggest_prefixed(key)) else did_you_mean(key, keys)
        raise InputError(f"{flag} has no key {key!r}.{hint} Use {list_for_help(keys)}.")
    return key


def split_list(values: str | Iterable[str]) -> list[str]:
    """Returns the distinct items of `a,b`, of a list, or of a list of such texts."""
    parts = (part.strip() for value in ([values] if isinstance(values, str) else values) for part in value.split(","))
    return list(dict.fromkeys(part for part in parts if part))


@dataclass(frozen=True)
class Filter:
    """The conditions of `--where`.

    Each key must match one of its wanted globs and none of its unwanted globs. The glob "" matches an absent value.
    """

    wanted: dict[str, list[str]]
    unwanted: dict[str, list[str]]
    reach: Reach | None = field(default=None, kw_only=True)
    """If given, the usage must also be within it. No condition can let other usage through."""

    @classmethod
    def parse(
        cls, where: str | Iterable[str] | Mapping[str, str | Sequence[str]], keys: Sequence[str] = REPORT_KEYS
    ) -> "Filter":
        result = cls({}, {})
        if isinstance(where, Mapping):
            for key, globs in where.items():
                result.wanted[check_key(key, "--where", keys)] = [globs] if isinstance(globs, str) else list(globs)
            return result
        for text in [where] if isinstance(where, str) else where:
            for condition in re.split(r",(?=[^,=]+=)", text):
                match = re.fullmatch(r"(.+?)(!?=)=?(.*)", condition, re.DOTALL)
                if not match:
                    raise InputError(f"--where {text!r} is not a condition. Write KEY=VALUE, such as team=nlp.")
                side = result.wanted if match[2] == "=" else result.unwanted
                globs = [match[3], *split_list(match[3])]
                side.setdefault(check_key(match[1], "--where", keys), []).extend(globs)
        return result

    @classmethod
    def of_match(cls, match: Mapping[str, str | list[str]]) -> "Filter":
        """Returns the filter for a `match` of the settings, whose keys have been checked already."""
        return cls({key: [globs] if isinstance(globs, str) else list(globs) for key, globs in match.items()}, {})

    @property
    def keys(self) -> list[str]:
        keys = {*self.wanted, *self.unwanted}
        if "department" in keys:
            keys.add("department_path")
        if self.reach:
            keys |= {"team", "department_path", *self.reach.user_keys}
        return sorted(keys)

    @property
    def picks_holders(self) -> bool:
        """Whether a condition is about holders, so that free and unknown time has no place in the result."""
        return any(key_named(key).subject is Subject.HOLDER for key in self.keys)

    def admits(self, values: Mapping[str, str | None]) -> bool:
        """Tells whether usage with these values of the keys passes the filter."""

        def matches_any(key: str, globs: list[str]) -> bool:
            if key == "department":
                return any(value_matches(key, level, globs) for level in levels_of(values["department_path"]) or [""])
            return value_matches(key, values[key] or "", globs)

        def value_matches(key: str, value: str, globs: list[str]) -> bool:
            if key_named(key).ignores_case:
                value, globs = value.lower(), [glob.lower() for glob in globs]
            fits = node_fits if key == "node" else fnmatchcase
            return any(value == glob or (bool(value) and fits(value, glob)) for glob in globs)

        if self.reach and not self.reach.includes(values["team"], values["department_path"], values.get("user")):
            return False
        return all(matches_any(*item) for item in self.wanted.items()) and not any(
            matches_any(*item) for item in self.unwanted.items()
        )
