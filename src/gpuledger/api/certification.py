"""The calls that certify nodes."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gpuledger.api.base import LedgerBase, PathLike
from gpuledger.core.errors import InputError
from gpuledger.model.results.certification import Certification, DryRun, PairDiagnosis
from gpuledger.model.settings.schema import Settings

if TYPE_CHECKING:
    from gpuledger.certification.runs import Certifier


class Certifying(LedgerBase):
    def certify(self, plan: PathLike, *, folder: PathLike | None = None) -> Certification:
        """Runs a plan to its end, or resumes its unfinished run. Its logs go in a new folder inside `folder`."""
        from gpuledger.certification.plan_file import read_plan

        certifier, checked_plan = self._certifier(self._settings), read_plan(Path(plan))
        with self._applying_settings():
            return certifier.run(checked_plan, self._runs_folder(folder))

    def preview_certification(self, plan: PathLike, *, folder: PathLike | None = None) -> DryRun:
        """Checks a plan, and returns its groups and commands. Nothing is launched or written."""
        from gpuledger.certification.plan_file import read_plan

        return self._certifier(self._settings).dry_run(read_plan(Path(plan)), self._runs_folder(folder))

    def cancel_certification(self, run: str | None = None) -> Certification:
        """Cancels an unfinished run, and returns once its jobs have stopped.

        If there are several, `run` gives the run's id or its plan's name.
        """
        return self._certifier(self._own_settings()).cancel(run)

    def certifications(self) -> list[Certification]:
        """Returns the records of all runs, oldest first."""
        from gpuledger.certification.runs import records

        return records(self._store)

    def _run_controller(
        self,
        namespaces: Sequence[str],
        cluster: str,
        context: str | None,
        folder: PathLike | None,
        lease_namespace: str,
        lease_seconds: int,
        stop: threading.Event,
    ) -> None:
        from gpuledger.certification.controller.loop import run_controller
        from gpuledger.certification.controller.reconciler import Site

        def make_certifier() -> "Certifier":
            # The controller runs for months, and the settings change meanwhile.
            return self._certifier(self._reopen()._settings)

        site = Site(cluster, tuple(namespaces), self._runs_folder(folder), make_certifier)
        with self._applying_settings():
            run_controller(site, context, lease_namespace, lease_seconds, stop)

    def _readiness_metrics(self, is_leader: bool = True) -> bytes:
        from gpuledger.certification.runs import metrics_page

        return metrics_page(self._store, self._clock.now_ms(), is_leader)

    def _certifier(self, settings: Settings) -> "Certifier":
        from gpuledger.certification.runs import Certifier

        return Certifier(self._store, settings, self._clock.now_ms, self._progress)

    def _runs_folder(self, folder: PathLike | None) -> Path:
        from gpuledger.certification.runs import runs_folder

        return runs_folder(self._store, Path(folder) if folder else None)


def isolate_pairs(results: PathLike, *, outlier_ratio: float = 0.8) -> PairDiagnosis:
    """Finds bad nodes and links in a table of tests on pairs. A pair is bad below `outlier_ratio` of the median."""
    from gpuledger.certification.pairs import diagnose_pairs

    if not 0 < outlier_ratio <= 1:
        raise InputError(
            f"--outlier-ratio {outlier_ratio} is out of range. Give more than 0 and at most 1, such as 0.8."
        )
    return diagnose_pairs(Path(results), outlier_ratio)
