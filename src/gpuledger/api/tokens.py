"""The calls of `Ledger` that make and revoke the service's tokens."""

from collections.abc import Iterable, Sequence

from gpuledger.api.base import LedgerBase
from gpuledger.billing.pricing.reader import UsageReader
from gpuledger.core import period, times
from gpuledger.core.errors import InputError, LedgerError, did_you_mean
from gpuledger.core.period import Period
from gpuledger.model.results.service import Role, Token

_LONGEST_NAME = 200
_RECENT_DAYS = 31
_LONGEST_LIFE_MS = 36500 * times.DAY_MS


class Tokens(LedgerBase):
    def create_token(
        self,
        *,
        team: str | Iterable[str] = (),
        department: str | Iterable[str] = (),
        user: str | None = None,
        admin: bool = False,
        finance: bool = False,
        name: str | None = None,
        expires: str | None = None,
    ) -> tuple[Token, str]:
        """Makes a token, and returns its record and its secret.

        The secret cannot be had again. `expires` is a length such as "90d", or a time.
        """
        from gpuledger.ledger import tokens

        teams = [team] if isinstance(team, str) else list(team)
        departments = [department] if isinstance(department, str) else list(department)
        if [bool(teams or departments), user is not None, bool(admin), bool(finance)].count(True) != 1:
            raise InputError(
                "Say whose token it is, with one of --team TEAM, --user NAME, --admin and --finance, "
                "or with --department NAME."
            )
        texts = [*(("--team", one) for one in teams), *(("--department", one) for one in departments)]
        texts += [(flag, text) for flag, text in (("--user", user), ("--name", name)) if text is not None]
        for flag, text in texts:
            if not text.strip() or len(text) > _LONGEST_NAME or not text.isprintable():
                raise InputError(f"{flag} needs 1 to {_LONGEST_NAME} printable characters.")
        role: Role = "team" if teams or departments else "user" if user else "admin" if admin else "finance"
        expires_ms = None if expires is None else self._parse_expiry_ms(expires)
        self._require_departments(departments)
        return tokens.create(self._store, role, teams, name, expires_ms, self._clock.now_ms(), departments, user)

    def tokens(self) -> list[Token]:
        """Returns all tokens, oldest first, with those that were revoked or have expired."""
        from gpuledger.ledger import tokens

        with self._store.read() as snapshot:
            return tokens.listed(snapshot, self._clock.now_ms())

    def revoke_token(self, token: str) -> Token:
        """Revokes a token, given by its id, its name or its secret.

        A running service refuses it from its next request on.
        """
        from gpuledger.ledger import tokens

        return tokens.revoke(self._store, token.strip(), self._clock.now_ms())

    def _require_departments(self, departments: Sequence[str]) -> None:
        if not departments:
            return
        today = times.local_date(self._clock.now_ms(), self._settings.zone)
        with self._store.read() as snapshot:
            known = self._pricing().payers(snapshot).departments.names_on(today)
        for name in departments:
            if name not in known:
                advice = did_you_mean(name, known) or " Add it to the settings as a [[department]]."
                raise InputError(f"There is no department {name!r}.{advice}")

    def _doubts_about_teams(self, teams: Sequence[str]) -> list[str]:
        """Returns a warning for each team that the ledger does not know.

        A mistyped name would give its tenant empty pages, but it is no error, as the team may be new.
        """
        known = {rule.name for rule in self._settings.team if rule.name}
        if {*teams} - known:
            try:
                known |= self._find_recent_teams()
            except LedgerError as error:
                # Damaged usage is no reason to keep anyone from making a token.
                return [f"The team's name could not be checked. {error}"]
        return [
            f"No rule names a team {team!r}, and none held a GPU in the ledger's last {_RECENT_DAYS} days."
            f"{did_you_mean(team, known)}"
            for team in teams
            if known and team not in known
        ]

    def _find_recent_teams(self) -> set[str]:
        end_ms = self._all_data()[1]
        recent = times.hour_start_ms(end_ms - _RECENT_DAYS * times.DAY_MS, self._settings.zone), end_ms
        with self._store.read() as snapshot:
            lines = UsageReader(snapshot, self._pricing("held"), recent, ["team"]).read()
            return {line.team for line in lines if line.team}

    def _parse_expiry_ms(self, expires: str) -> int:
        now, zone = self._clock.now_ms(), self._settings.zone
        try:
            is_date = expires[4:5] == "-"
            if is_date:
                # The end of a period is read in the same way, whatever its start is.
                at_ms = period.resolve(Period(start="1970-01-02", end=expires), zone, now)[1]
            else:
                at_ms = now + times.parse_duration_ms(expires)
        except InputError:
            raise InputError(f"--expires {expires!r} cannot be read. Write 90d, 12h or 2027-01-31.") from None
        if not now < at_ms < now + _LONGEST_LIFE_MS:
            raise InputError(f"--expires {expires} is not within the next 100 years. For no expiry, leave it out.")
        return at_ms
