"""Turns plain values into the text of files. Equal values give equal bytes."""

import json
import re
from collections.abc import Mapping
from typing import Any

import yaml

from gpuledger.monitoring.stack.sizing import DAY_SECONDS, GIB, HOUR_SECONDS

Document = dict[str, Any]
NOTICE = "# Written by `gpuledger stack render`. Change the fleet's description, and render again.\n"


class _Dumper(yaml.SafeDumper):
    style_of_lines = "|"

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Go reads y, n, 1e3 and 0o7 as booleans and numbers, and PyYAML would leave them bare.
        style = "'" if re.fullmatch(r"[yYnN]|[-+.]?\d[\d_]*(\.\d*)?[eE][-+]?\d+|[-+]?0\w+", text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, self.style_of_lines if "\n" in text else style)


_Dumper.add_representer(str, _Dumper.represent_text)


class _EscapingDumper(_Dumper):
    style_of_lines = '"'


def bare_yaml(*documents: object) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**9)


def escaped_yaml(document: object) -> str:
    """Returns YAML for a terminal, with each value on one line, in ASCII."""
    return yaml.dump(document, Dumper=_EscapingDumper, sort_keys=False, width=10**9)


def yaml_text(*documents: object) -> str:
    return NOTICE + bare_yaml(*documents)


def json_text(document: object) -> str:
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"


def given(**values: Any) -> Document:
    """Returns the keyword arguments that are neither None nor an empty list or dictionary."""
    return {key: value for key, value in values.items() if value not in (None, [], {})}


def merge(document: Mapping[str, Any], changes: Mapping[str, Any]) -> Document:
    """Returns the document with the changes laid over it, table by table. A change of None changes nothing."""
    merged = dict(document)
    for key, value in changes.items():
        if isinstance(value, Mapping):
            table = document.get(key, {})
            if isinstance(table, Mapping):
                merged[key] = merge(table, value)
        elif value is not None:
            merged[key] = value
    return merged


def to_camel_case(value: Any) -> Any:
    """Converts the keys of Prometheus's own configuration to the camel case of the operator's resources."""
    if isinstance(value, Mapping):
        return {re.sub(r"_(.)", lambda m: m[1].upper(), key): to_camel_case(own) for key, own in value.items()}
    return [to_camel_case(item) for item in value] if isinstance(value, list) else value


def duration(seconds: int) -> str:
    for unit, length in (("d", DAY_SECONDS), ("h", HOUR_SECONDS), ("m", 60)):
        if seconds and not seconds % length:
            return f"{seconds // length}{unit}"
    return f"{seconds}s"


def quantity(size_bytes: int) -> str:
    """Formats a size as Kubernetes writes it. Prometheus needs a B after it."""
    return f"{size_bytes >> 20}Mi" if size_bytes % GIB else f"{size_bytes // GIB}Gi"
