"""The words of the messages about a case, and the protocol of what delivers them."""

from typing import Protocol

from gpuledger.core.findings import Finding
from gpuledger.core.formatting import moment
from gpuledger.core.times import to_datetime
from gpuledger.model.cases import Breaker, Case, Change, Notice
from gpuledger.model.settings.schema import Settings

SNOOZE_PATH = "/snooze"


class Messenger(Protocol):
    def can_reach(self, team: str | None, user: str | None) -> bool:
        """Tells, without sending anything, whether the settings give a way to reach the user, or else the team."""

    def deliver(self, notice: Notice) -> str:
        """Sends a notice, and returns who got it. If nobody did, it raises a GpuLedgerError."""


def write_warning(case: Case, change: Change | None, deadline_ms: int, link: str | None, settings: Settings) -> Notice:
    """Returns the warning. `link` is None if the action cannot be snoozed, and "" if no link can do that."""
    if change is None:
        remedy = f"The policy {case.policy!r} asks you to see to it, since gpuledger cannot do so safely."
        return _for_owner(
            case, "warning", Finding("action_warning", "warning", case.subject.title, case.reason, remedy)
        )
    when = f"{moment(to_datetime(deadline_ms), settings.timezone)} {settings.timezone}"
    message = f"{case.reason} If that still holds at {when}, the policy {case.policy!r} will {change.action}."
    if change.undo is None:
        message += " That cannot be undone."
    remedy = ""
    if link is not None:
        remedy = f"To put it off, open {link}" if link else f"To put it off, run `gpuledger act snooze {case.id}`."
    return _for_owner(case, "warning", Finding("action_warning", "warning", case.subject.title, message, remedy))


def snooze_link(settings: Settings, key: str) -> str:
    url = settings.actions.service_url or settings.schedule.link
    return f"{url.rstrip('/')}{SNOOZE_PATH}?key={key}" if url else ""


def write_action_notice(case: Case, change: Change) -> Notice:
    message = f"{case.reason} So the policy {case.policy!r} had gpuledger {change.action}."
    remedy = f"An admin can {change.undo} with `gpuledger act undo {case.id}`." if change.undo else ""
    return _for_owner(case, "action", Finding("action_taken", "warning", case.subject.title, message, remedy))


def write_undo_notice(case: Case, detail: str) -> Notice:
    message = f"What the policy {case.policy!r} did to {case.subject.title} is over. {detail}"
    return _for_owner(case, "undo", Finding("action_undone", "info", case.subject.title, message, ""))


def describe_failure(case: Case, error: str) -> Finding:
    message = f"The policy {case.policy!r} failed on {case.subject.title}: {error}"
    return Finding("lever_failed", "error", case.id, message, f"`gpuledger act log {case.id}` has the record.")


def describe_trip(breaker: Breaker) -> Finding:
    remedy = "`gpuledger act` lists what is due. If all of that is right, run `gpuledger act reset --reason TEXT`."
    message = f"The breaker has stopped all warnings and actions. {breaker.reason}"
    return Finding("breaker_tripped", "error", "breaker", message, remedy)


def _for_owner(case: Case, event: str, finding: Finding) -> Notice:
    return Notice(key=f"{case.id}-{event}", finding=finding, team=case.subject.team, user=case.subject.user)
