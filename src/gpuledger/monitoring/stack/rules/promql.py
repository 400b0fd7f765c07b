"""Writes PromQL. Text from the settings stays text inside it."""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from gpuledger.model.metrics import TENANT_MONITOR_LABEL

# A selector that ends with this matcher asks for tenants' series on purpose.
FROM_TENANTS = f'{TENANT_MONITOR_LABEL}!=""'
_SPECIAL = re.compile(r"[\\.+*?()|\[\]{}^$]")
_GLOB_PARTS = re.compile(r"\[(!?)([\w.-]+)\]|(.)", re.DOTALL)
_STRING = r'"(?:\\.|[^"\\])*"'
_MATCHERS = rf'\{{(?:{_STRING}|[^"}}])*\}}'
# The last alternative is a selector. Those before it are what might be taken for one.
_TOKENS = re.compile(
    rf"""{_STRING} | \[[^\]]*\] | \d[\w.]* | \$\w+
    | (?:by|without|on|ignoring|group_left|group_right) \s* \([^)]*\)
    | (?:and|or|unless|offset|bool)\b(?!:) | \w+ (?= \s*\( | \s+(?:by|without)\b )
    | (?=[a-zA-Z_:{{]) (?P<name>[\w:]*) (?P<matchers>{_MATCHERS})?""",
    re.VERBOSE,
)


class Record(NamedTuple):
    name: str
    expr: str


class Alert(NamedTuple):
    name: str
    severity: str
    expr: str
    lasting: str
    """The alert's `for` duration. If it is empty, the alert fires at once."""
    summary: str
    """The summary and the description are templates, so no text from the settings may go in either."""
    description: str


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def number(value: float) -> str:
    return f"{value:.15g}"


def select(name: str, *matchers: str) -> str:
    if "." in name:
        name, matchers = "", (f"__name__={quoted(name)}", *matchers)
    return f"{name}{{{', '.join(matchers)}}}" if matchers else name


def literal(text: str) -> str:
    """Returns the regular expression that matches this text alone."""
    return _SPECIAL.sub(r"\\\g<0>", text)


def any_name(names: Iterable[str]) -> str:
    return f"__name__=~{quoted('|'.join(map(literal, names)))}"


def glob_pattern(glob: str) -> str:
    def translated(part: re.Match[str]) -> str:
        negation, characters, single = part.groups()
        if characters:
            return f"[^{characters}]" if negation else f"[{characters}]"
        return {"*": ".*", "?": "."}.get(single) or literal(single)

    return _GLOB_PARTS.sub(translated, glob)


def first_of(*choices: str) -> str:
    """Joins expressions with `or`, so that of series with equal labels the earliest choice wins."""
    return "(" + "\nor ".join(choices) + ")"


def by(operation: str, labels: Iterable[str], expr: str) -> str:
    return f"{operation} by ({', '.join(labels)}) ({expr})"


def on(labels: Iterable[str], taking: Iterable[str] | None = None) -> str:
    """Returns an `on` clause.

    With `taking`, many series on the left match one on the right, and take those labels from it.
    """
    return f"on ({', '.join(labels)})" + ("" if taking is None else f" group_left ({', '.join(taking)})")


def one_for_each(labels: Iterable[str], expr: str) -> str:
    """Makes the right side of a join unique. Otherwise two scrapes that disagree on a label fail the whole rule."""
    return by("topk", labels, f"1, {expr}")


def with_label(expr: str, label: str, value: str, source: str = "", pattern: str = "") -> str:
    return f"label_replace({expr}, {', '.join(map(quoted, (label, value, source, pattern)))})"


def copy_label(expr: str, source: str, label: str) -> str:
    return with_label(expr, label, "$1", source, "(.*)")


def join_labels(expr: str, label: str, separator: str, sources: Iterable[str]) -> str:
    return f"label_join({expr}, {', '.join(map(quoted, (label, separator, *sources)))})"


def without_tenants_series(expr: str) -> str:
    """Makes every selector of an expression leave out the series that tenants' monitors and rules have made."""

    def narrow(token: re.Match[str]) -> str:
        if token["name"] is None or (token["matchers"] or "").endswith(f"{FROM_TENANTS}}}"):
            return token[0]
        matchers = filter(None, [(token["matchers"] or "{}")[1:-1], f'{TENANT_MONITOR_LABEL}=""'])
        return f"{token['name']}{{{', '.join(matchers)}}}"

    return _TOKENS.sub(narrow, expr)


def gpu_hours(selector: str, period: str, step_seconds: int) -> str:
    """Returns the integral of a number of GPUs, whatever the interval at which it was recorded.

    The offset makes the period half-open on Prometheus 2, which includes both ends of a range, and on 3.
    """
    return f"sum_over_time({selector}[{period}:{step_seconds}s] offset 1ms) / {number(3600 / step_seconds)}"
