"""The calls of `Ledger` that write statements to files and to the warehouse, for finance."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from msgspec.structs import replace

from gpuledger.api.arguments import one_of
from gpuledger.api.base import LedgerBase, PathLike
from gpuledger.books.exports.selection import MonthChoice
from gpuledger.core.errors import InputError, did_you_mean, needing_extra
from gpuledger.ledger.settings_history import changes_between
from gpuledger.model.departments import Reach
from gpuledger.model.results.exports import ExportResult
from gpuledger.model.results.statements import Statement
from gpuledger.model.results.workload_costs import WorkloadCosts

if TYPE_CHECKING:
    from gpuledger.books.exports.warehouse import Warehouse

_KINDS = ("journal", "csv", "xlsx", "parquet", "focus", "warehouse")


class Exports(LedgerBase):
    if TYPE_CHECKING:
        # `Ledger` gets these methods from `Books`.
        def statement(self, month: str, *, team: str | None = None, department: str | None = None) -> Statement: ...
        def months(self) -> list[str]: ...
        def workload_costs(self, month: str, *, team: str | None = None) -> WorkloadCosts: ...

    def write_statement(
        self,
        month: str,
        path: PathLike,
        *,
        team: str | None = None,
        department: str | None = None,
        each_team: bool = False,
    ) -> list[Path]:
        """Writes the statement as one HTML file, and returns the paths written.

        With `each_team`, `path` is a folder that gets the month's file and one for each team.
        """
        from gpuledger.books.exports.html.statement_page import write_page, write_pages
        from gpuledger.books.workload_costs import add_spenders

        if each_team and team is not None:
            raise InputError("Give --team or --each-team, not both.")
        target = self._check_outside_ledger(path)
        statement = self.statement(month, team=team, department=department)
        if statement.status == "open" and statement.team is None:
            statement = add_spenders(statement, self.workload_costs(month))
        return write_pages(statement, target, self._progress) if each_team else [write_page(statement, target)]

    def export(
        self,
        kind: str,
        out: PathLike | BinaryIO | None = None,
        *,
        months: str | Iterable[str] = (),
        team: str | None = None,
        department: str | None = None,
        view: str | None = None,
    ) -> ExportResult:
        """Writes statements to `out`, a path or a binary stream. The `warehouse` kind has no `out`.

        Each of `months` is "2026-11" or "2026-01..2026-11"; with none, every month is exported.
        `view` picks the table of `csv` and `parquet`: lines (the default), days, teams, months or workloads.
        """
        from gpuledger.books.exports.files import whole_file
        from gpuledger.books.exports.journal import journal_findings
        from gpuledger.books.exports.selection import (
            findings_about,
            findings_about_view,
            findings_about_workloads,
            select_team,
        )
        from gpuledger.books.workload_costs import workloads_on

        choice = MonthChoice([months] if isinstance(months, str) else list(months))
        _check_arguments(kind, out is not None, choice, team, view)
        if kind == "warehouse" and department is not None:
            raise InputError("The warehouse gets whole months. Leave out --department.")
        warehouse = self._open_warehouse() if kind == "warehouse" else None
        target = self._check_outside_ledger(out) if isinstance(out, str | os.PathLike) else out
        statements = list(self._read_statements(choice))
        if not statements:
            raise InputError(f"{self.path} has no data for these months. Check --ledger and --month, or ingest first.")
        if department is not None:
            statements = self._select_department(statements, department)
        if team is not None:
            statements = select_team(statements, team)
        has_workloads = kind == "xlsx" or view == "workloads"
        workloads = [
            workloads_on(one, self.workload_costs(one.month, team=team)) for one in statements if has_workloads
        ]

        destination, rows = None, 0
        if warehouse:
            destination = warehouse.name
            rows = warehouse.load(statements, every_month=choice.is_everything, progress=self._progress)
        elif isinstance(target, Path):
            with whole_file(target) as file:
                destination, rows = str(target), self._write(kind, file, statements, view, workloads)
        elif target is not None:
            rows = self._write(kind, target, statements, view, workloads)
        of_journal = journal_findings(statements, self._settings.export.journal) if kind == "journal" else ()
        return ExportResult(
            kind=kind,
            destination=destination,
            months=[statement.month for statement in statements],
            open_months=[statement.month for statement in statements if statement.status == "open"],
            rows=rows,
            findings=[
                *findings_about(statements),
                *findings_about_view(view),
                *findings_about_workloads(workloads),
                *of_journal,
            ],
        )

    def _read_statements(self, choice: MonthChoice) -> Iterator[Statement]:
        known = self.months()
        candidates = choice.among(known)
        for done, month in enumerate(candidates):
            self._progress(f"Reading the statement for {month}", done / len(candidates))
            statement = self.statement(month)
            if month in known or month in choice.named or statement.lines:
                yield statement

    def _select_department(self, statements: Sequence[Statement], department: str) -> list[Statement]:
        from gpuledger.api.queries.departments import MembersQuery, month_and_the_one_before
        from gpuledger.books.departments.statement import departments_on, part_within

        reach, parts = Reach(frozenset([department])), []
        for statement in statements:
            members = self._ask(MembersQuery(reach, month_and_the_one_before(statement.month, self._settings)))
            if part := part_within(statement, reach, members.always):
                parts.append(part)
        if not parts:
            hint = did_you_mean(department, departments_on(statements))
            raise InputError(f"The department {department!r} has no statement in these months.{hint}")
        return parts

    def _write(
        self,
        kind: str,
        file: BinaryIO,
        statements: Sequence[Statement],
        view: str | None,
        workloads: Sequence[WorkloadCosts],
    ) -> int:
        """Writes one kind of export. `workloads` has those of each statement, if the export shows them."""
        from gpuledger.books.exports.focus import write_focus
        from gpuledger.books.exports.journal import write_journal
        from gpuledger.books.exports.views import VIEWS, workloads_view, write_view_csv

        if kind == "journal":
            return write_journal(file, statements, self._settings.export.journal)
        if kind == "focus":
            return write_focus(file, statements)
        if kind == "xlsx":
            from gpuledger.books.exports.workbook import write_workbook

            return write_workbook(file, statements, workloads, self._progress)
        table = workloads_view(workloads) if view == "workloads" else VIEWS[view or "lines"]
        if kind == "parquet":
            from gpuledger.books.exports.parquet import write_parquet

            return write_parquet(file, statements, table)
        return write_view_csv(file, statements, table)

    def _open_warehouse(self) -> "Warehouse":
        settings = self._settings.export
        if not (url := os.environ.get("GPULEDGER_WAREHOUSE_URL") or settings.warehouse_url):
            raise InputError(
                "No warehouse is named. Set $GPULEDGER_WAREHOUSE_URL, or export.warehouse_url in the settings, "
                "to postgresql://user:password@host/database."
            )
        # Where the export goes has no bearing on its figures.
        if self._given and changes_between(own := self._own_settings(), replace(self._settings, export=own.export)):
            raise InputError(
                f"Others read the warehouse, so it gets no what-if, and {self._given.file} differs from the ledger's "
                "settings. Store them first, with `gpuledger apply`."
            )
        with needing_extra("postgres", "The warehouse"):
            from gpuledger.books.exports.warehouse import Warehouse
        return Warehouse(url, settings.warehouse_schema)

    def _check_outside_ledger(self, path: PathLike) -> Path:
        target = Path(path).expanduser()
        if target.is_file() and target.resolve().is_relative_to(Path(self._store.files.location).resolve()):
            raise InputError(f"{target} is in the ledger's folder, where no file is replaced. Name another path.")
        return target


def _check_arguments(kind: str, has_out: bool, choice: MonthChoice, team: str | None, view: str | None) -> None:
    from gpuledger.books.exports.views import VIEW_NAMES

    one_of(_KINDS, kind, "The kind of export")
    if one_of(VIEW_NAMES, view, "--view") and kind not in ("csv", "parquet"):
        raise InputError(f"--view is for csv and parquet. Leave it out for {kind}.")
    if kind == "warehouse" and (has_out or team is not None):
        raise InputError("The warehouse gets whole months, at $GPULEDGER_WAREHOUSE_URL. Leave out --out and --team.")
    if kind != "warehouse" and not has_out:
        raise InputError(f"Name the file for the {kind} export with --out.")
    if kind == "journal" and choice.is_everything:
        raise InputError("A journal needs --month, so that no month is posted twice. Add one, such as --month 2026-11.")
