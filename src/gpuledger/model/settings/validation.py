"""What the settings add to the shared validator: exact money, limits on text, and hints for misplaced keys."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from decimal import Decimal, InvalidOperation
from functools import cache, lru_cache
from typing import Any

from msgspec import Struct
from msgspec.structs import FieldInfo

from gpuledger.core.documents.field_types import FieldType, field_types, is_struct
from gpuledger.core.documents.suggestions import SYNONYMS, closest, either
from gpuledger.core.documents.toml import KeyPath, format_path, format_value
from gpuledger.core.documents.validation import InvalidValue, Table, Validator, fields_by_key
from gpuledger.core.errors import InputError
from gpuledger.model.keys import PREFIXES
from gpuledger.model.settings.schema import BUDGET_MATCH_KEYS, Settings, TeamRule

HIGHEST_RATE = Decimal(10**9)
HIGHEST_AMOUNT = Decimal(10**15)
# The time to compile a glob can grow with the square of its length. Only a host list may be longer.
LONGEST_TEXT = 4096
_MOST_DECIMALS = 12
_FILE_KEY_ENDINGS = ("csv", "file", "files", "folder", "path", "url")
_SECRET_KEY = "warehouse_url"


class SettingsValidator(Validator):
    """The result of validating one settings document. A table with any error gets no struct."""

    unknown_key_problem = "is not a setting"

    def __init__(self, document: Mapping[str, Any]) -> None:
        super().__init__()
        self.top = self.read_table(document, Settings)

    def fields_of(self, struct: type[Struct]) -> Mapping[str, FieldInfo]:
        return writable_fields(struct)

    def convert(self, value: Any, annotation: Any, path: KeyPath) -> Any:
        if isinstance(value, str) and len(value) > LONGEST_TEXT and path[-1] != "nodes":
            return self.reject(path, f"has over {LONGEST_TEXT:,} characters", "Shorten it.")
        if field_types(annotation)[0].kind is Decimal:
            return self._convert_decimal(value, path)
        return super().convert(_compose_accents(value, path), annotation, path)

    def convert_scalar(self, value: Any, wanted: FieldType) -> Any:
        is_month = wanted.kind is date and isinstance(value, str) and re.fullmatch(r"\d{4}-\d\d", value)
        return super().convert_scalar(f"{value}-01" if is_month else value, wanted)

    def normalize_key(self, key: Any, path: KeyPath) -> Any:
        return _compose_accents(key, path)

    def build_struct(self, table: Table, struct: type[Struct], has_errors: bool) -> Struct | None:
        # A section checks its values against each other, and would complain of a default that nobody wrote.
        if has_errors:
            return None
        values = {writable_fields(struct)[key].name: value for key, value in table.values.items()}
        if struct is TeamRule:
            values["place"] = format_path(table.path)
        try:
            return struct(**values)
        except (ValueError, InputError) as error:
            self.errors.append(_locate_section_error(str(error), table))
            return None

    def describe_problem(self, value: object, path: KeyPath) -> str:
        if isinstance(value, dict | list):
            return "cannot be a table" if isinstance(value, dict) else "cannot be a list"
        if _SECRET_KEY in path or "://" in str(value):
            return "cannot be the value given"
        text = format_value(value) if isinstance(value, str | bool) else str(value)
        return f"cannot be {text}" if len(text) <= 60 else f"cannot be {text[:57]}..."

    def describe_remedy(self, value: object, types: Sequence[FieldType], path: KeyPath) -> str:
        remedy = super().describe_remedy(value, types, path)
        if isinstance(value, dict) and any(str(part).startswith(PREFIXES) for part in path):
            return f"A key with a dot needs quotes around all of it. {remedy}"
        return remedy

    def explain_unknown_key(self, key: str, struct: type[Struct]) -> tuple[str, str | None]:
        return _explain_unknown_key(key, struct)

    def _convert_decimal(self, value: object, path: KeyPath) -> Any:
        is_rate = path[-1] in ("per_gpu_hour", "per_service_unit", "per_hour", "per_kwh")
        number = exact_number(value, HIGHEST_RATE if is_rate else HIGHEST_AMOUNT)
        if number is not None:
            return number
        bounds = "10^9, such as 3.50" if is_rate else "10^15, such as 62.50"
        remedy = f"Write a number from 0 to {bounds}, with a decimal point, and no symbol or thousands separator."
        return self.reject(path, self.describe_problem(value, path), remedy)


def exact_number(value: object, highest: Decimal) -> Decimal | None:
    """Returns the number exactly as it was typed, or None unless it is a number from zero to `highest`."""
    try:
        number = Decimal(str(value).strip())
    except InvalidOperation:
        return None
    if not number.is_finite() or not 0 <= number <= highest or abs(number.adjusted()) > 40:
        return None
    return None if number and number.adjusted() < -_MOST_DECIMALS else number.copy_abs()


@cache
def writable_fields(struct: type[Struct]) -> dict[str, FieldInfo]:
    """Returns the fields that a settings file may set, by their keys in the file."""
    return {key: known for key, known in fields_by_key(struct).items() if (struct, key) != (TeamRule, "place")}


def _compose_accents(value: Any, path: KeyPath) -> Any:
    """Normalizes text, since an accent can be typed in two ways, which would make two teams of one.

    A file's name must stay as it is.
    """
    if not isinstance(value, str) or value.isascii() or any(str(key).endswith(_FILE_KEY_ENDINGS) for key in path):
        return value
    return unicodedata.normalize("NFC", value)


@lru_cache(maxsize=1024)
def _explain_unknown_key(key: str, struct: type[Struct]) -> tuple[str, str | None]:
    """Returns a remedy, which says where the key belongs if it is valid elsewhere, and the key probably meant."""
    fields = writable_fields(struct)
    meant = closest(key, tuple(fields))
    if key not in SYNONYMS.get(meant or "", ()):
        if "match" in fields and (key in BUDGET_MATCH_KEYS or key.startswith(PREFIXES)):
            return f"It belongs in `match`: match = {format_value({key: '...'})}.", None
        at_top = writable_fields(Settings).get(key)
        if at_top and field_types(at_top.type)[0].kind in (str, date):
            return "It belongs at the top of the file, above the first [section].", None
    headers = [header for header, section in _sections(Settings) if key in writable_fields(section)][:4]
    if meant and headers:
        return f"Did you mean {meant!r}? As it is, it belongs under {either(headers)}.", meant
    if meant:
        return f"Did you mean {meant!r}?", meant
    if headers:
        return f"It belongs under {either(headers)}.", None
    return f"The settings here are {', '.join(fields)}.", None


def _sections(struct: type[Struct], prefix: str = "") -> Iterator[tuple[str, type[Struct]]]:
    """Yields the header and the struct of every section inside `struct`, at any depth."""
    for key, known in writable_fields(struct).items():
        name = prefix + key
        for wanted in field_types(known.type):
            section = wanted.item_type or wanted.kind
            if is_struct(section):
                yield (f"[[{name}]]" if wanted.item_type else f"[{name}]"), section
                yield from _sections(section, f"{name}.")


def _locate_section_error(text: str, table: Table) -> InvalidValue:
    """Places what a section's `__post_init__` raised at the first key that the text names or quotes the value of."""
    if secret := table.values.get(_SECRET_KEY):
        text = text.replace(repr(secret), "its value").replace(secret, "its value")
    named = [word for word in re.findall(r"\w+", text) if word in table.values]
    quoted = [key for key, value in table.values.items() if isinstance(value, str) and repr(value) in text]
    problem, _, remedy = text.rstrip(".").partition(". ")
    place = format_path(table.path)
    message = problem if problem.startswith(place) else f"{place}: {problem}"
    return InvalidValue((*table.path, *(named or quoted)[:1]), message + ".", (remedy or "Change it") + ".")
