"""Reads the annotations by which people exempt or snooze an object, and makes those by which a lever marks one."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from zoneinfo import ZoneInfo

from gpuledger.actions.levers.objects import Manifest
from gpuledger.core.times import FOREVER_MS, to_ms
from gpuledger.model.cases import Case
from gpuledger.model.settings.sections.actions import EXEMPT_ANNOTATION, SNOOZE_ANNOTATION

CASE_ANNOTATION, REASON_ANNOTATION = "gpuledger.io/case", "gpuledger.io/reason"
Annotations = Mapping[str, str]


def annotations_of(manifest: Manifest | None) -> Annotations:
    return manifest["metadata"].get("annotations", {}) if manifest else {}


def mark_of(case: Case) -> dict[str, str]:
    return {CASE_ANNOTATION: case.id, REASON_ANNOTATION: f"{case.reason} The policy is {case.policy}."}


def is_marked(manifest: Manifest | None, case: Case) -> bool:
    return annotations_of(manifest).get(CASE_ANNOTATION) == case.id


def is_exempt(annotations: Annotations) -> bool:
    return annotations.get(EXEMPT_ANNOTATION, "").strip().lower() == "true"


def find_snooze(objects: Iterable[Annotations], zone: ZoneInfo) -> int | None:
    """Returns the latest time to which any of the objects is snoozed."""
    return max((_parse_time(one[SNOOZE_ANNOTATION], zone) for one in objects if SNOOZE_ANNOTATION in one), default=None)


def _parse_time(text: str, zone: ZoneInfo) -> int:
    try:
        time = datetime.fromisoformat(text.strip())
        return to_ms(time if time.tzinfo else time.replace(tzinfo=zone))
    except (ValueError, OverflowError):
        # The owner clearly asks for time, and must not lose work to a typing error. The policy's limit still holds.
        return FOREVER_MS
