"""The words of the messages about a case, and the protocol of what delivers them."""

from typing import Protocol

from gpuledger.core.findings import Finding
from gpuledger.core.formatting import moment
from gpuledger.core.times import to_datetime
from gpuledger.model.cases import NODE, Breaker, Case, Change, Notice, Subject
from gpuledger.model.settings.schema import Settings

SNOOZE_PATH = "/snooze"


class Messenger(Protocol):
    def can_reach(self, team: str | None, user: str | None) -> bool:
        """Tells, without sending anything, whether the settings give a way to reach the user, or else the team."""

    def deliver(self, notice: Notice) -> str:
        """Sends a notice, and returns who got it. If nobody did, it raises a GpuLedgerError."""


def write_plea(case: Case, why_no_lever: str) -> Notice:
    """Returns the warning for a subject that gpuledger will not act on."""
    remedy = f"{why_no_lever} So the policy {case.policy!r} asks you to see to it."
    return _for_owner(case, "warning", Finding("action_warning", "warning", case.subject.title, case.reason, remedy))


def write_warning(case: Case, change: Change, deadline_ms: int | None, link: str | None, settings: Settings) -> Notice:
    """Returns the warning. A policy with no grace has no deadline.

    `link` is None if the action cannot be snoozed, and "" if no link can do that.
    """
    if deadline_ms is None:
        message = f"{case.reason} The policy {case.policy!r} is about to {change.action}."
    else:
        when = f"{moment(to_datetime(deadline_ms), settings.timezone)} {settings.timezone}"
        message = f"{case.reason} If that still holds at {when}, the policy {case.policy!r} will {change.action}."
    message += " What is running goes on." if _is_hold(case) else " Whatever it has not saved will be lost."
    if change.undo is None:
        message += " That cannot be undone."
    remedy = ""
    if link is not None and deadline_ms is not None:
        remedy = f"To put it off, open {link}" if link else f"To put it off, run `gpuledger act snooze {case.id}`."
    return _for_owner(case, "warning", Finding("action_warning", "warning", case.subject.title, message, remedy))


def snooze_link(settings: Settings, key: str) -> str:
    url = settings.actions.service_url or settings.schedule.link
    return f"{url.rstrip('/')}{SNOOZE_PATH}?key={key}" if url else ""


def write_action_notice(case: Case, change: Change) -> Notice:
    message = f"{case.reason} So the policy {case.policy!r} had gpuledger {change.action}."
    command = f"`gpuledger act undo {case.id}`"
    if case.subject.kind == NODE:
        remedy = (
            f"What is running goes on. Once it is mended, run `gpuledger repair {case.subject.name} --note TEXT`. "
            f"It returns when it passes a certification, or at once with {command}."
        )
    elif _is_hold(case):
        remedy = f"The hold ends when the budget renews or is raised. An admin can end it sooner with {command}."
    else:
        remedy = f"If you still need it, {change.undo}, or ask an admin to run {command}." if change.undo else ""
    return _for_owner(case, "action", Finding("action_taken", "warning", case.subject.title, message, remedy))


def write_undo_notice(case: Case, detail: str) -> Notice:
    message = f"What the policy {case.policy!r} did to {case.subject.title} is over. {detail}"
    return _for_owner(case, "undo", Finding("action_undone", "info", case.subject.title, message, ""))


def write_test_notice(case: Case, run_id: str, detail: str) -> Notice:
    """Returns the notice that a node stays out of service after the policy's certification of it."""
    message = f"The policy {case.policy!r} keeps {case.subject.title} out of service. {detail}"
    remedy = f"`gpuledger certify report {run_id}` has the result."
    return _for_owner(case, run_id, Finding("node_not_returned", "warning", case.subject.title, message, remedy))


def say_failure(policy: str, subject: Subject, error: str) -> str:
    return f"The policy {policy!r} failed on {subject.title}: {error.rstrip('.')}."


def describe_failure(case: Case, error: str) -> Finding:
    remedy = f"`gpuledger act log {case.id}` has the record."
    if case.stage == "undoing":
        remedy += f" The action is still in force, and `gpuledger act undo {case.id}` tries again at once."
    return Finding("lever_failed", "error", case.id, say_failure(case.policy, case.subject, error), remedy)


def describe_trip(breaker: Breaker) -> Finding:
    remedy = "`gpuledger act` lists what is due. If all of that is right, run `gpuledger act reset --reason TEXT`."
    message = f"The breaker has stopped all warnings and actions. {breaker.reason}"
    return Finding("breaker_tripped", "error", "breaker", message, remedy)


def describe_doubted_settings(doubt: str) -> Finding:
    remedy = "Holds are still lifted. Correct the settings file, and run `gpuledger apply` with it."
    message = f"Nothing is warned or stopped while the settings are in doubt. {doubt}"
    return Finding("settings_in_doubt", "error", "settings", message, remedy)


def _is_hold(case: Case) -> bool:
    return case.when == "over_budget"


def _for_owner(case: Case, event: str, finding: Finding) -> Notice:
    return Notice(key=f"{case.id}-{event}", finding=finding, team=case.subject.team, user=case.subject.user)
