"""The calls that draft, check and apply the settings."""

import os
from dataclasses import replace

from gpuledger.api.base import LedgerBase, PathLike, given_settings, settings_file
from gpuledger.api.snapshots import Snapshots
from gpuledger.core.clock import DEFAULT_CLOCK
from gpuledger.core.progress import Progress, quietly
from gpuledger.model.results.settings import SettingsChange, SettingsCheck
from gpuledger.setup.apply import readable_own_file


class Setup(LedgerBase):
    def draft_settings(self) -> str:
        """Returns a commented settings file, with the settings in use and examples from what the ledger holds."""
        from gpuledger.setup.draft import draft

        return draft(self._store, self._settings, self._clock.now_ms(), self._progress)

    def apply(self, file: PathLike | None = None, *, dry_run: bool = False) -> SettingsChange:
        """Makes a file's settings the ledger's own, and tells what that changes in settings and in money.

        The default is this object's `config`, or else the ledger's own file. This object goes on with what it applied.
        """
        from gpuledger.setup import preview

        given = given_settings(file) if file else self._given
        if not given:
            with self._store.read() as snapshot:
                own = readable_own_file(snapshot)
            given = given_settings(own) if own else None
        if given:
            given = replace(given, is_named=True)
        else:
            self._require_ledger()
        change = preview.apply(self._store, given, dry_run, self._clock.now_ms(), self._progress)
        if self._given and not dry_run:
            self._given, self._snapshots = given, Snapshots(self._store, given)
        return change


def check_settings(
    config: PathLike | None = None, *, ledger: PathLike | None = None, progress: Progress | None = None
) -> SettingsCheck:
    """Returns every error in the settings, and what each rule matches in the ledger. Nothing is stored."""
    from gpuledger.setup.check import check

    # The ledger is opened without the file, since an error in the file would be raised and not listed.
    store = LedgerBase(ledger, config=os.devnull)._store
    return check(store, settings_file(config), DEFAULT_CLOCK.now_ms(), progress or quietly)
