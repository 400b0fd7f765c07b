r"""Series selectors in PromQL, and the ranges of label values that cut one into parts.

Text from users and from labels stays text inside a selector. This module holds the project's only selector parser. It
does not use promql-parser, which refuses selectors that Prometheus takes, such as {a=~`\d+`} and {a=~"[\\w-.]+"}.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

from gpuledger.core.errors import InputError

_STRING = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|`[^`]*`"""
_MATCHER = re.compile(
    rf"""\s*(?P<label>[a-zA-Z_]\w*|{_STRING})\s*(?P<operator>=~|!~|!=|=)\s*"""
    rf"""(?:(?P<string>{_STRING})|(?P<bare>[^\s,"'`{{}}]+))\s*(?:,|$)""",
    re.ASCII,
)
_STRING_ESCAPE = re.compile(r"""\\(?:[xuU][0-9a-fA-F]*|[0-3][0-7]{0,2}|[abfnrtv\\'"])""")
_ESCAPES = str.maketrans({character: "\\" + character for character in r"\.+*?()|[]{}^$"})
_NAME_CHARACTERS = "0123456789abcdefghijklmnopqrstuvwxyz"
# Four bits of each of a label's last three characters.
_SPLITS_A_LABEL = 12


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaped(text: str) -> str:
    """Returns the pattern that matches only this text."""
    return text.translate(_ESCAPES)


def one_of(label: str, values: Iterable[str], any_case: bool = False) -> str:
    pattern = "|".join(map(escaped, sorted(values)))
    return f"{label}=~{quoted(f'(?i:{pattern})' if any_case else pattern)}"


def parse_matchers(text: str | None) -> tuple[str, ...]:
    """Reads `a="b",c=~"d"`, with or without braces, and with quotes that a shell may have eaten."""
    body = (text or "").strip()
    if body.startswith("{") and body.endswith("}"):
        body = body[1:-1].strip()
    try:
        return _split_matchers(body, allow_bare_values=True)
    except ValueError:
        message = f"""--selector {text!r} is not a list of label matchers. Write it as 'cluster="prod"'."""
        raise InputError(message) from None


def parse_selector(text: str) -> tuple[str, ...]:
    """Returns the matchers of a selector such as `up{a="b"}`, with one for its name, or raises ValueError."""
    name, _, body = text.strip().partition("{")
    matchers = _split_matchers(body.removesuffix("}").strip(), allow_bare_values=False)
    return (f"__name__={quoted(name.strip())}", *matchers) if name else matchers


def read_matcher(matcher: str) -> tuple[str, str, str]:
    """Returns one matcher's label, operator and unquoted value. Raises ValueError if it cannot be read."""
    match = _MATCHER.fullmatch(matcher)
    if not match or not (string := match["string"]):
        raise ValueError("not a label matcher")
    return _unquote(match["label"]), match["operator"], _unquote(string)


def _unquote(string: str) -> str:
    """Returns the text of a string of PromQL. A label's name has quotes only if it has unusual characters."""
    if not string.startswith(("'", '"')):
        return string.strip("`")
    # Go's escapes are the same as Python's. `ast.literal_eval` would do, but fails when several threads call it.
    return _STRING_ESCAPE.sub(lambda escape: escape[0].encode().decode("unicode_escape"), string[1:-1])


def _split_matchers(body: str, allow_bare_values: bool) -> tuple[str, ...]:
    matchers, position = [], 0
    while position < len(body):
        match = _MATCHER.match(body, position)
        if not match or (match["bare"] and not allow_bare_values):
            raise ValueError("not a list of label matchers")
        matchers.append(f"{match['label']}{match['operator']}{match['string'] or quoted(match['bare'])}")
        position = match.end()
    return tuple(matchers)


@dataclass(frozen=True)
class Selector:
    names: tuple[str, ...]
    matchers: tuple[str, ...] = ()
    split_labels: tuple[str, ...] = ()
    """Labels by whose last characters the series can be halved, tried in turn."""
    listed_label: str = ""
    listed_values: tuple[str, ...] = ()
    """If there are any, `listed_label` must have one of them."""
    splits: int = 0
    any_case: bool = False
    """The metric names match in any letter case."""

    def __str__(self) -> str:
        return "{" + ",".join(self.all_matchers) + "}"

    @property
    def all_matchers(self) -> tuple[str, ...]:
        name = f"__name__={quoted(self.names[0])}" if len(self.names) == 1 else one_of("__name__", self.names)
        if self.any_case:
            name = one_of("__name__", self.names, any_case=True)
        listed = [one_of(self.listed_label, self.listed_values)] if self.listed_values else []
        return name, *listed, *self.matchers

    def narrowed(self, *matchers: str) -> "Selector":
        return replace(self, matchers=(*self.matchers, *matchers))

    def by_name(self, spellings: Mapping[str, str]) -> list["Selector"]:
        """Returns a selector for each metric, with no pattern for its name.

        `spellings` gives the server's own letter case for a name in lower case.
        """
        names = dict.fromkeys(spellings.get(name.lower(), name) for name in self.names)
        return [replace(self, names=(name,), any_case=False) for name in names]

    @property
    def has_name_pattern(self) -> bool:
        return self.any_case or len(self.names) > 1

    def with_label_names(self, label_names: Mapping[str, str]) -> "Selector":
        """Returns the selector for a server that has its own letter case for these labels, and maybe of the metrics."""

        def restore_case(text: str) -> str:
            return re.sub(r"^\w+", lambda name: label_names.get(name[0], name[0]), text)

        return replace(
            self,
            matchers=tuple(map(restore_case, self.matchers)),
            split_labels=tuple(map(restore_case, self.split_labels)),
            listed_label=restore_case(self.listed_label),
            any_case=True,
        )

    def halves(self) -> tuple["Selector", ...]:
        """Returns two selectors that together match the same series, or none if there is no way left to split."""
        if len(self.listed_values) > 1:
            return tuple(replace(self, listed_values=half) for half in _halves(self.listed_values))
        if len(self.names) > 1:
            return tuple(replace(self, names=half) for half in _halves(self.names))
        turn, step = divmod(self.splits, _SPLITS_A_LABEL)
        if turn >= len(self.split_labels):
            return ()
        position, bit = divmod(step, 4)
        characters = "".join(character for index, character in enumerate(_NAME_CHARACTERS) if index >> bit & 1)
        pattern = quoted(f".*[{characters}]{'.' * position}")
        deeper = replace(self, splits=self.splits + 1)
        return tuple(deeper.narrowed(f"{self.split_labels[turn]}{test}{pattern}") for test in ("=~", "!~"))


def _halves(items: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return items[: len(items) // 2], items[len(items) // 2 :]


# Control characters count as coming after all others, since VictoriaMetrics garbles a class that begins with one.
_FIRST_CHARACTER = " "
# This limit keeps a pattern from nesting deeper than a server parses.
_LONGEST_EDGE = 100


def range_matchers(label: str, values: Iterable[str], count: int) -> list[tuple[str, ...]]:
    """Returns the matchers of up to `count` parts, each with about as many of the values. One part needs none."""
    known = sorted({value for value in values if min(value, default=_FIRST_CHARACTER) >= _FIRST_CHARACTER})
    places = {len(known) * number // count for number in range(1, count)} - {0}
    if not (edges := sorted({_edge(known[at - 1], known[at]) for at in places})):
        return [()]
    patterns = (_between(low or "", high) for low, high in pairwise([None, *edges, None]))
    return [(f"{label}=~{quoted(f'(?s:{pattern})')}",) for pattern in patterns]


def _edge(before: str, after: str) -> str:
    """Returns the shortest start of `after` that sorts after `before`."""
    return next((after[:length] for length in range(_LONGEST_EDGE) if after[:length] > before), after[:_LONGEST_EDGE])


def _between(low: str, high: str | None) -> str:
    """Returns the pattern of all strings from `low` to before `high`, or to no end."""
    if not low and high is None:
        return ".*"
    if low and high and low[0] == high[0]:
        return f"{_literal(ord(low[0]))}(?:{_between(low[1:], high[1:])})"
    options = [f"{_literal(ord(low[0]))}(?:{_between(low[1:], None)})" if low else ""]
    first = ord(low[0]) + 1 if low else ord(_FIRST_CHARACTER)
    if not high:
        options.append(f"[^{_FIRST_CHARACTER}-{_literal(first - 1)}].*")
    elif first < ord(high[0]):
        options.append(f"[{_literal(first)}-{_literal(ord(high[0]) - 1)}].*")
    if high and high[1:]:
        options.append(f"{_literal(ord(high[0]))}(?:{_between('', high[1:])})")
    return "|".join(options)


def _literal(code: int) -> str:
    return chr(code) if chr(code).isascii() and chr(code).isalnum() else f"\\x{{{code:x}}}"
