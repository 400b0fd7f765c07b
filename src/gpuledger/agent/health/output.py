"""Prints a verdict. The other commands' printer takes longer to import than all the checks take to run."""

import csv
import io
import sys
from typing import Any

import msgspec

from gpuledger.agent.health.verdicts import CheckVerdict, Verdict
from gpuledger.core.formatting import printable, spreadsheet_text
from gpuledger.core.times import rfc3339

_COLUMNS = ("code", "status", "message", "action")
_FAULT_KEYS = ("cause", "status", "action", "part", "gpu_uuid", "evidence")


def show(verdict: Verdict, output: str) -> None:
    sys.stdout.buffer.write(FORMATS[output](verdict).encode())
    sys.stdout.flush()


def _as_table(verdict: Verdict) -> str:
    lines = [f"{verdict.status.upper()}: {verdict.headline}", ""]
    for check in verdict.checks:
        lines.append(f"{check.code:<15}{check.status.replace('_', ' '):<16}{check.message}")
        lines += [f"{'':<31}Since {rfc3339(fault.first_ms)}: {fault.evidence}" for fault in check.faults]
    return "".join(f"{printable(line)}\n" for line in lines)


def _as_json(verdict: Verdict) -> str:
    document = {
        "status": verdict.status,
        "at": rfc3339(verdict.at_ms),
        "repaired": rfc3339(verdict.repair_ms) if verdict.repair_ms else None,
        "checks": [_check_document(check) for check in verdict.checks],
    }
    return msgspec.json.format(msgspec.json.encode(document)).decode() + "\n"


def _check_document(check: CheckVerdict) -> dict[str, Any]:
    faults = [
        {key: getattr(fault, key) for key in _FAULT_KEYS}
        | {"first_seen": rfc3339(fault.first_ms), "last_seen": rfc3339(fault.last_ms)}
        for fault in check.faults
    ]
    return {column: getattr(check, column) for column in _COLUMNS} | {"faults": faults}


def _as_csv(verdict: Verdict) -> str:
    rows = [[spreadsheet_text(printable(getattr(check, one) or "")) for one in _COLUMNS] for check in verdict.checks]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([_COLUMNS, *rows])
    return text.getvalue()


FORMATS = {"table": _as_table, "json": _as_json, "csv": _as_csv}
