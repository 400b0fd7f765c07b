"""The book of record for a GPU fleet. The names in `__all__` are the public API; every module is internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpuledger.api import Ledger, demo, draft_inventory, inspect, write_slurm_hooks
    from gpuledger.api.certification import isolate_pairs
    from gpuledger.api.certification_logs import read_log, write_certification_report
    from gpuledger.api.doctor import diagnose
    from gpuledger.api.setup import check_settings
    from gpuledger.api.stack import render_stack, size_stack
    from gpuledger.core.connection import Connection
    from gpuledger.core.errors import GpuLedgerError, InputError, LedgerError, SourceError
    from gpuledger.core.findings import Finding
    from gpuledger.core.period import Period
    from gpuledger.model.results.actions import ActionLog, ActionRound, CaseRecord
    from gpuledger.model.results.capacity import CapacityReport
    from gpuledger.model.results.certification import Certification, DryRun, PairDiagnosis
    from gpuledger.model.results.changes import Changes
    from gpuledger.model.results.costs import BreakEvenRates
    from gpuledger.model.results.departments import DepartmentTree
    from gpuledger.model.results.exports import ExportResult
    from gpuledger.model.results.faults import HealthReport, NodeEvent, ProposedCredits, Repair
    from gpuledger.model.results.inference import InferenceReport
    from gpuledger.model.results.log_reading import LogReading
    from gpuledger.model.results.mailing import Mailing
    from gpuledger.model.results.monitoring import Diagnosis, RenderedStack, StackSize
    from gpuledger.model.results.reassignments import ReassignResult
    from gpuledger.model.results.reconciliation import Acceptance, Break, ReconciledPart, Reconciliation
    from gpuledger.model.results.reliability import ReliabilityReport
    from gpuledger.model.results.savings import Savings
    from gpuledger.model.results.service import Token
    from gpuledger.model.results.settings import SettingsChange, SettingsCheck
    from gpuledger.model.results.statements import Closing, Credit, LogEntry, Statement
    from gpuledger.model.results.usage import (
        Backup,
        BudgetReport,
        Compaction,
        Comparison,
        Explanation,
        Ingest,
        IngestResult,
        Inspection,
        Job,
        QueueReport,
        Report,
        SharedLedger,
        Verification,
    )
    from gpuledger.model.results.waste import WasteAcceptance, WasteReport
    from gpuledger.model.results.workload_costs import WorkloadCosts

__version__ = "0.1.0"
__all__ = [
    "Acceptance",
    "ActionLog",
    "ActionRound",
    "Backup",
    "Break",
    "BreakEvenRates",
    "BudgetReport",
    "CapacityReport",
    "CaseRecord",
    "Certification",
    "Changes",
    "Closing",
    "Compaction",
    "Comparison",
    "Connection",
    "Credit",
    "DepartmentTree",
    "Diagnosis",
    "DryRun",
    "Explanation",
    "ExportResult",
    "Finding",
    "GpuLedgerError",
    "HealthReport",
    "InferenceReport",
    "Ingest",
    "IngestResult",
    "InputError",
    "Inspection",
    "Job",
    "Ledger",
    "LedgerError",
    "LogEntry",
    "LogReading",
    "Mailing",
    "NodeEvent",
    "PairDiagnosis",
    "Period",
    "ProposedCredits",
    "QueueReport",
    "ReassignResult",
    "ReconciledPart",
    "Reconciliation",
    "ReliabilityReport",
    "RenderedStack",
    "Repair",
    "Report",
    "Savings",
    "SettingsChange",
    "SettingsCheck",
    "SharedLedger",
    "SourceError",
    "StackSize",
    "Statement",
    "Token",
    "Verification",
    "WasteAcceptance",
    "WasteReport",
    "WorkloadCosts",
    "check_settings",
    "demo",
    "diagnose",
    "draft_inventory",
    "inspect",
    "isolate_pairs",
    "read_log",
    "render_stack",
    "size_stack",
    "write_certification_report",
    "write_slurm_hooks",
]

# Lightest first: asking for an error class must not load the analytics libraries.
_HOMES = (
    "core.errors",
    "core.period",
    "core.connection",
    "model.results.usage",
    "model.results.statements",
    "model.results.reconciliation",
    "model.results.reassignments",
    "model.results.changes",
    "model.results.mailing",
    "model.results.workload_costs",
    "model.results.departments",
    "model.results.faults",
    "model.results.reliability",
    "model.results.costs",
    "model.results.inference",
    "model.results.actions",
    "model.results.capacity",
    "model.results.savings",
    "model.results.waste",
    "model.results.exports",
    "model.results.settings",
    "model.results.monitoring",
    "model.results.service",
    "model.results.certification",
    "model.results.log_reading",
    "api",
    "api.stack",
    "api.doctor",
    "api.setup",
    "api.certification",
    "api.certification_logs",
)


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := import_module(f"gpuledger.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'gpuledger' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
