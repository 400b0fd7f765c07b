"""Sends each notification to each receiver once. A notification waits in the ledger until the receiver has taken it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from msgspec import Struct, json
from msgspec.structs import replace

from gpuledger.core.errors import InputError, LedgerError
from gpuledger.core.findings import Finding, counted
from gpuledger.core.times import DAY_MS, parse_duration_ms
from gpuledger.model.settings.sections.schedule import Mail, Notify
from gpuledger.schedule import delivery
from gpuledger.schedule.context import TaskContext, open_mail_server
from gpuledger.schedule.delivery import Notification, key_of
from gpuledger.schedule.notifications import NotificationFinder
from gpuledger.schedule.tasks import Task
from gpuledger.sources.http import is_url

# This kind of state holds each receiver's state. "told" is its stored name.
_RECEIVER_STATES = "told"
_LOST_LEAD = "Another process has taken over the schedule, and sends these notices."
# A finding must have been gone for this many days before it is sent again.
_REMEMBERED_DAYS = {"waste": 7, "budget": 400, "break": 70}
_MOST_LISTED_A_TEAM = 10
# For the events that can come in hundreds, these are the words of the finding that counts the rest.
_THE_REST = {
    "waste": ("more_waste", "smaller finding", " of waste", "The waste page lists them all."),
    "break": ("more_breaks", "smaller break", "", "`gpuledger reconcile` lists them all."),
}
_MOST_IN_A_MESSAGE = {"slack": 25, "mail": 200, "alertmanager": 500}
# While this many notifications wait for a receiver, none about waste is added.
_MOST_WAITING = 500


class _ReceiverState(Struct, frozen=True, kw_only=True):
    """What one receiver has been sent, and what waits for it.

    This state is stored, so fields may only be added, with defaults.
    """

    months: list[str]
    """The months that were closed when the receiver last ran."""
    kept_until: dict[str, int] = {}
    """For each notification's key, the last UTC day on which it is not sent again."""
    waiting: list[Notification] = []
    raised: list[str] = []
    """The keys of the notifications that Alertmanager gets again in each round in which their cause stands."""


class Receiver(Task):
    """The task for one [[notify]] entry of the settings."""

    kind = "notify"

    def __init__(self, context: TaskContext, name: str, notify: Notify, finder: NotificationFinder) -> None:
        super().__init__(context, name, parse_duration_ms(context.settings.schedule.every))
        self._notify, self._finder = notify, finder
        destination = sorted(notify.to), notify.url, notify.url_file, notify.url_env, notify.tenant
        self.identity = key_of(notify.kind, notify.team, *destination)
        self.is_repeat = False

    def run(self) -> list[Finding]:
        if self.is_repeat:
            raise InputError("An earlier [[notify]] has the same kind, team and destination. Make them one.")
        with self.context.store.read() as snapshot:
            stored, closed = (
                snapshot.state.all(_RECEIVER_STATES, _ReceiverState).get(self.identity),
                list(snapshot.records.closed()),
            )
        # A new receiver is not told of the months that were closed before it existed.
        state = stored or _ReceiverState(months=closed)
        standing: list[Notification] = []
        try:
            state = replace(self._enqueue(state, self._statements(state, closed)), months=closed)
            for event, find in (
                ("budget", self._finder.budgets),
                ("break", self._finder.breaks),
                ("waste", self._waste),
            ):
                if event in self._notify.events and (event != "waste" or len(state.waiting) < _MOST_WAITING):
                    found = find()
                    state = self._enqueue(state, found)
                    standing += found
        finally:
            # A failure to work out one kind of notification does not hold back those that are known.
            if state != stored:
                self._save_state(state, stored)
            findings = self._send_waiting(state)
            self._keep_firing(state, standing)
        return findings

    def _waste(self) -> list[Notification]:
        return [one for one in self._finder.waste() if one.gpu_hours >= self._notify.min_waste_gpu_hours]

    def _keep_firing(self, state: _ReceiverState, standing: list[Notification]) -> None:
        """Posts the earlier alerts whose cause stands again, or Alertmanager would report them as resolved."""
        keys = set(state.raised) - {one.key for one in state.waiting}
        firing, most = [one for one in standing if one.key in keys], _MOST_IN_A_MESSAGE["alertmanager"]
        for first in range(0, len(firing), most):
            self.context.stop_signal.check()
            self.deliver(firing[first : first + most])

    def test_notification(self) -> Notification:
        whose = f"the team {self._notify.team}" if self._notify.team else "the fleet"
        finding = Finding("test_notice", "info", "test", f"This is a test. Notices for {whose} will come here.", "")
        return Notification(
            key=key_of(self.identity, self.context.clock()), event="test", team=self._notify.team, finding=finding
        )

    def deliver(self, notifications: Sequence[Notification]) -> list[Finding]:
        context, notify, link = self.context, self._notify, self.context.settings.schedule.link
        if notify.kind == "mail":
            server = open_mail_server(self._mail(), context.folder)
            remedy = "The other recipients got the mail, so it is not sent again. Correct `to`."
            return [
                Finding("recipient_refused", "warning", address, f"The mail server refused {address}.", remedy)
                for address in delivery.send_mail(notifications, link, notify.to, server)
            ]
        url = (notify.url or context.secret(notify.url_file, notify.url_env) or "").strip()
        if not is_url(url):
            raise InputError(f"The address of {self.name} does not start with https:// or http://. Correct it.")
        connection = context.connection(notify, delivery.TIMEOUT_SECONDS)
        if notify.kind == "slack":
            delivery.post(url, delivery.slack_message(notifications, link), connection, "The webhook")
        else:
            base, mark, query = url.partition("?")
            url = f"{base.rstrip('/').removesuffix('/api/v2/alerts')}/api/v2/alerts{mark}{query}"
            round_ms = parse_duration_ms(context.settings.schedule.every)
            alerts = delivery.alerts(notifications, link, context.clock(), round_ms)
            delivery.post(url, alerts, connection, "Alertmanager")
        return []

    def _save_state(self, state: _ReceiverState, before: _ReceiverState | None) -> None:
        """Stores the state, or raises if another process has changed it since it was `before`."""
        with self.context.store.write() as transaction:
            stored = transaction.state.get(_RECEIVER_STATES, self.identity, _ReceiverState)
            # The two are compared as JSON, since that is how the state was stored.
            if json.encode(stored) != json.encode(before):
                raise LedgerError(_LOST_LEAD)
            transaction.state.put(_RECEIVER_STATES, self.identity, state)

    def _mail(self) -> Mail:
        if not (mail := self.context.settings.schedule.mail):
            raise InputError("No mail server is named. Add [schedule.mail], with host and from.")
        return mail

    def _send_waiting(self, state: _ReceiverState) -> list[Finding]:
        notify = self._notify
        if not state.waiting:
            # A run that sends nothing does not show that sending works, but what is missing can be seen now.
            self.context.secret(notify.url_file, notify.url_env)
            if notify.kind == "mail":
                self._mail()
            return []
        findings: list[Finding] = []
        for batch in self.split_into_messages(state.waiting):
            self.context.stop_signal.check()
            if not self.context.lease.hold():
                raise LedgerError(_LOST_LEAD)
            findings += self.deliver(batch)
            before, state = state, replace(state, waiting=[one for one in state.waiting if one not in batch])
            self._save_state(state, before)
        return findings

    def split_into_messages(self, waiting: Sequence[Notification]) -> list[list[Notification]]:
        """Returns the messages of one round. What is in none of them goes on waiting."""
        return [list(waiting[: _MOST_IN_A_MESSAGE[self._notify.kind]])]

    def shorten(self, notifications: list[Notification]) -> list[Notification]:
        """Returns what is to be sent of some new notifications."""
        return list(_shorten(notifications))

    def _statements(self, state: _ReceiverState, closed: list[str]) -> list[Notification]:
        months = [month for month in closed if month not in state.months and "statement" in self._notify.events]
        return [notification for month in months for notification in self._finder.statement(month)]

    def _enqueue(self, state: _ReceiverState, found: list[Notification]) -> _ReceiverState:
        """Returns the state with the receiver's new notifications added to those that wait."""
        today = self.context.clock() // DAY_MS
        kept_until, new = {key: day for key, day in state.kept_until.items() if day >= today}, []
        for notification in filter(self.is_own, found):
            if notification.key not in kept_until:
                new.append(notification)
            if days := _REMEMBERED_DAYS.get(notification.event):
                kept_until[notification.key] = today + days
        listed = self.shorten(new)
        keys = [*state.raised, *(one.key for one in listed)] if self._notify.kind == "alertmanager" else []
        raised = [key for key in keys if key in kept_until]
        return replace(state, kept_until=kept_until, waiting=[*state.waiting, *listed], raised=raised)

    def is_own(self, notification: Notification) -> bool:
        wanted = self._notify.team
        if wanted is None or notification.team is None:
            return wanted == notification.team or (wanted == "*" and notification.is_for_all_teams)
        return notification.team == wanted or fnmatchcase(notification.team, wanted)


def _shorten(notifications: list[Notification]) -> Iterator[Notification]:
    """Yields each team's first findings of waste and first breaks, and a count of the rest. Other events all pass."""
    counts, last = Counter[tuple[str, str | None]](), dict[tuple[str, str | None], str]()
    for notification in notifications:
        group = notification.event, notification.team
        if notification.event in _THE_REST:
            counts[group] += 1
            last[group] = notification.key
        if counts[group] <= _MOST_LISTED_A_TEAM:
            yield notification
    for (event, team), count in counts.items():
        if count > _MOST_LISTED_A_TEAM:
            code, noun, ending, remedy = _THE_REST[event]
            message = f"And {counted(count - _MOST_LISTED_A_TEAM, noun)}{ending}."
            finding = Finding(code, "info", team or "fleet", message, remedy)
            yield Notification(key=key_of("more", last[event, team]), event=event, team=team, finding=finding)
