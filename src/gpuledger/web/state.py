"""The state that lives as long as the service does."""

import logging
import os
import threading
import time
from collections.abc import Hashable, Sequence

from gpuledger.api import Ledger
from gpuledger.api.schedule import PeriodicRun
from gpuledger.api.served_ledger import RequestState, ServedLedger
from gpuledger.api.sessions import Sessions
from gpuledger.core.errors import InputError
from gpuledger.ledger.tokens import digest
from gpuledger.web import limits
from gpuledger.web.auth.access import FailedSignIns
from gpuledger.web.cache import Cache

ADMIN_TOKEN_VARIABLE = "GPULEDGER_ADMIN_TOKEN"
METRICS_TOKEN_VARIABLE = "GPULEDGER_METRICS_TOKEN"
_SHORTEST_TOKEN = 32
_log = logging.getLogger("gpuledger.service")


class AppState:
    """The ledger under its newest good settings, the cache, the sessions and the periodic run."""

    def __init__(self, ledger: Ledger, *, is_loopback: bool = True) -> None:
        self.cache, self.failed_sign_ins = Cache(), FailedSignIns()
        self.sessions = Sessions(ledger, limits.SESSION_SECONDS, limits.SESSIONS_A_TOKEN)
        self.settings_error: str | None = None
        self.hashed_admin_token = _hash_token_in(ADMIN_TOKEN_VARIABLE)
        self.hashed_metrics_token = _hash_token_in(METRICS_TOKEN_VARIABLE)
        self._is_loopback = is_loopback
        self._reading_ended = threading.Condition()
        self._reading_deadline: float | None = None
        """While a thread reads the settings, the time until which others wait for it."""
        self._stamp_read: Hashable = None
        self.served = ServedLedger(ledger, self.cache.results, settings_version=1)
        self.served.apply_settings()
        self._was_protected = self.served.read_request_state().has_tokens
        self.run, self._run_version = PeriodicRun(self.served.ledger, limits.LARGE_LEDGER_ROWS), 1

    @property
    def can_sign_in(self) -> bool:
        service = self.served.settings.service
        return bool(self._was_protected or self.hashed_admin_token or service.proxy.signs_in or service.oidc)

    @property
    def requires_sign_in(self) -> bool:
        return self.can_sign_in or not self._is_loopback or bool(self.served.settings.service.proxy.addresses)

    def begin_request(self, token_hashes: Sequence[str] = ()) -> RequestState:
        """Returns the ledger's state now, after taking up any settings that have changed."""
        state = self.served.read_request_state(token_hashes)._replace(is_ingesting=self.run.is_ingesting)
        # A ledger whose folder goes missing reads as an empty one, and that must not open the service.
        self._was_protected |= state.has_tokens
        stamp = self._settings_stamp(state)
        if stamp != self._stamp_read and not self.reread_settings(stamp):
            return state._replace(has_stale_settings=True)
        return state

    def reread_settings(self, stamp: Hashable = None) -> bool:
        """Takes up the settings, unless those with this stamp have been read. Returns false if it gave up waiting.

        If another thread is reading them, this one waits, so that no request is answered at the old prices. The wait
        is bounded, because storing new settings can itself wait for a long ingest.
        """
        with self._reading_ended:
            seconds = 0 if self._reading_deadline is None else self._reading_deadline - time.monotonic()
            is_free = self._reading_ended.wait_for(lambda: self._reading_deadline is None, seconds)
            if stamp is not None and stamp == self._stamp_read:
                return True
            if not is_free:
                return False
            self._reading_deadline = time.monotonic() + limits.SETTINGS_WAIT_SECONDS
        try:
            self._take_up_settings()
        finally:
            with self._reading_ended:
                self._stamp_read, self._reading_deadline = stamp or self._stamp_read, None
                self._reading_ended.notify_all()
        return True

    def renew_run(self) -> None:
        """Restarts the periodic run if the settings have changed, since a run keeps those that it was made with."""
        served = self.served
        if served.settings_version != self._run_version:
            self.run.stop()
            self.run = PeriodicRun(served.ledger, limits.LARGE_LEDGER_ROWS)
            self._run_version = served.settings_version
            self.run.start()

    def _take_up_settings(self) -> None:
        """Settings that are not valid leave the last good ones in force."""
        try:
            served = ServedLedger(self.served.ledger, self.cache.results, self.served.settings_version + 1)
            if served.settings != self.served.settings:
                served.apply_settings()
                # A file that is read while it is half written must not open the service.
                self._was_protected |= self.requires_sign_in
                self.served = served
                _log.info("The settings changed, and are now in force.")
            else:
                # The ledger may not have existed when the service started.
                self.served.apply_settings()
            self.settings_error = None
        except InputError as error:
            if self.settings_error != str(error):
                _log.warning("The settings were not taken up, and the last good ones stay in force. %s", error)
            self.settings_error = str(error)

    def _settings_stamp(self, state: RequestState) -> Hashable:
        """Returns a value that is quick to get, and changes when the settings do."""
        if self.served.settings_file is None:
            return "stored", state.revision.settings_id
        try:
            status = self.served.settings_file.stat()
        except OSError:
            return "missing"
        return status.st_ino, status.st_mtime_ns, status.st_size


def _hash_token_in(variable: str) -> str | None:
    secret = os.environ.get(variable, "").strip()
    if secret and len(secret) < _SHORTEST_TOKEN:
        raise InputError(f"${variable} has under {_SHORTEST_TOKEN} characters. Make one with: openssl rand -hex 32")
    return digest(secret) if secret else None
