"""The scheduled task that runs the policies, and sends their messages to users and receivers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from gpuledger.actions import registry
from gpuledger.actions.engine import Round
from gpuledger.actions.surroundings import Surroundings
from gpuledger.core.errors import GpuLedgerError, InputError, LedgerError
from gpuledger.core.findings import Finding
from gpuledger.core.formatting import listed
from gpuledger.core.times import parse_duration_ms
from gpuledger.ledger import cases
from gpuledger.model.cases import Notice
from gpuledger.model.results.actions import ActionRound
from gpuledger.model.settings.sections.schedule import Notify
from gpuledger.pipeline.derive.metered_reading import MeteredReader
from gpuledger.schedule import delivery
from gpuledger.schedule.addresses import address_of_user
from gpuledger.schedule.context import TaskContext, open_mail_server
from gpuledger.schedule.delivery import DeliveryError, MailRefused, Notification
from gpuledger.schedule.polling import SourceTask
from gpuledger.schedule.receivers import Receiver
from gpuledger.schedule.tasks import Task

_Send = Callable[[Sequence[Notification]], object]


class ActionTask(Task):
    kind = "actions"

    def __init__(self, context: TaskContext, sources: Sequence[SourceTask], receivers: Sequence[Receiver]) -> None:
        super().__init__(context, "actions", parse_duration_ms(context.settings.schedule.every))
        self._sources = sources
        self._receivers = list(zip(receivers, context.settings.notify, strict=True))

    def run(self) -> list[Finding]:
        with self.context.store.read() as snapshot:
            if not (any(policy.enforce for policy in self.context.settings.policy) or cases.open_cases(snapshot)):
                return []
        findings = self.run_round().findings
        # A tripped breaker or a failing lever needs an admin, so it must show as a failing task.
        if errors := [finding for finding in findings if finding.severity == "error"]:
            raise GpuLedgerError(f"{errors[0].message} {errors[0].remedy}".strip())
        return findings

    def run_round(self) -> ActionRound:
        context = self.context
        store, settings = context.store, context.settings
        telemetry = [source for source in self._sources if source.kind != "sacct"]
        with registry.open_levers(store, settings, context.folder) as levers:
            around = Surroundings(
                store=store,
                settings=settings,
                clock=context.clock,
                kinds=registry.KINDS,
                levers=levers,
                messenger=_Messenger(context, self._receivers),
                open_metered=lambda intervals: MeteredReader().read(store, settings, intervals, context.progress),
                read_newest=lambda: list(self._read_newest(self._sources)),
                read_newest_telemetry=lambda: list(self._read_newest(telemetry)),
                require_lead=self._require_lead,
                doubt_settings=self._doubt_settings,
                folder=context.folder,
            )
            return Round(around).run()

    @staticmethod
    def _read_newest(sources: Sequence[SourceTask]) -> Iterator[Finding]:
        # Records go last, so that they cover all of the readings.
        for source in sorted(sources, key=lambda source: source.kind == "sacct"):
            try:
                source.read_newest()
            except GpuLedgerError as error:
                remedy = "Nothing is warned or stopped on older readings."
                yield Finding("newest_unread", "warning", source.name, str(error), remedy)

    def _doubt_settings(self) -> str | None:
        """A service keeps its last good settings, and its own file, whatever an admin has since tried to change."""
        context = self.context
        try:
            in_file = context.reread_settings()
        except InputError as error:
            return f"The settings file cannot be used. {error}"
        context.save_settings()
        with context.store.read() as snapshot:
            stored = snapshot.records.current_settings()
        for where, other in (("The settings file", in_file), ("The ledger", stored)):
            if (other.policy, other.actions) != (context.settings.policy, context.settings.actions):
                return f"{where} now has other policies than this process runs."
        return None

    def _require_lead(self) -> None:
        self.context.stop_signal.check()
        if not self.context.lease.hold():
            raise LedgerError("Another process has taken over the schedule, and runs the policies.")


def _as_notification(notice: Notice) -> Notification:
    """A notice for no team also goes to the receivers of all teams, since a site may have no others."""
    return Notification(key=notice.key, event="action", team=notice.team, finding=notice.finding, is_for_all_teams=True)


class _Messenger:
    """Delivers one round's notices at once, since the engine must know whether a warning arrived."""

    def __init__(self, context: TaskContext, receivers: Sequence[tuple[Receiver, Notify]]) -> None:
        self._context = context
        self._receivers = [one for one, own in receivers if "action" in own.events and not one.is_repeat]
        self._down: dict[str, GpuLedgerError] = {}

    def can_reach(self, team: str | None, user: str | None) -> bool:
        return bool(address_of_user(self._context.settings, user) or self._receivers_of(team))

    def deliver(self, notice: Notice) -> str:
        message = _as_notification(notice)
        errors: list[GpuLedgerError] = []
        address = address_of_user(self._context.settings, notice.user)
        if address and self._send("users", partial(self._mail, address), message, errors):
            return address
        receivers = self._receivers_of(notice.team)
        if told := [one.name for one in receivers if self._send(one.identity, one.deliver, message, errors)]:
            return listed(told)
        if not errors:
            raise DeliveryError("The settings name nobody to tell.")
        # Every user has the same name here, so that a mail server that is down is one finding.
        tried = [*(["a user by mail"] if address else []), *(one.name for one in receivers)]
        raise DeliveryError(f"A message did not reach {listed(tried)}. {errors[0]}")

    def _receivers_of(self, team: str | None) -> list[Receiver]:
        message = _as_notification(Notice(key="", team=team, finding=Finding("", "info", "", "", "")))
        return [receiver for receiver in self._receivers if receiver.is_own(message)]

    def _mail(self, address: str, messages: Sequence[Notification]) -> None:
        schedule = self._context.settings.schedule
        assert schedule.mail
        delivery.send_mail(messages, schedule.link, [address], open_mail_server(schedule.mail, self._context.folder))

    def _send(self, channel: str, send: _Send, message: Notification, errors: list[GpuLedgerError]) -> bool:
        """Tries one channel. One that is down is not tried again in this round, since each try can take long."""
        if channel in self._down:
            errors.append(self._down[channel])
            return False
        try:
            send([message])
        except GpuLedgerError as error:
            errors.append(error)
            if not isinstance(error, MailRefused):
                self._down[channel] = error
            return False
        return True
