"""Delivers notifications by webhook, to Alertmanager and by mail. Names stay text, and no secret reaches an error."""

import base64
import hashlib
import re
import smtplib
import ssl
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from email.message import EmailMessage
from email.utils import formatdate, make_msgid
from typing import Any

import httpx
from msgspec import Struct

from gpuledger.core.connection import Connection
from gpuledger.core.errors import GpuLedgerError
from gpuledger.core.findings import Finding, counted
from gpuledger.core.times import HOUR_MS, rfc3339
from gpuledger.model.settings.sections.schedule import Mail
from gpuledger.sources.http import HttpClient

TIMEOUT_SECONDS = 10
_MAIL_PORTS = {"starttls": 587, "tls": 465, "none": 25}
_ACTION_HEADLINES = {"action_warning": "A policy warns about", "action_taken": "A policy has acted on"}
_MOST_CHARACTERS = 600
_ROUNDS_AN_ALERT_LASTS = 4


class DeliveryError(GpuLedgerError):
    """The receiver may not have got the message."""


class MailRefused(DeliveryError):
    """The server works, and refused this one mail or all of its recipients."""


class Notification(Struct, frozen=True, kw_only=True):
    """One finding that is sent to a team, or to the fleet's admins if `team` is None.

    Notifications that wait for delivery are stored, so fields may only be added, with defaults.
    """

    key: str
    """Identifies the notification from round to round, so that it is sent only once."""
    event: str
    team: str | None
    finding: Finding
    gpu_hours: float = 0.0
    user: str | None = None
    """Who ran the workload that the notification is about."""
    is_for_all_teams: bool = False
    """Whether it is about a part of the fleet that is no one team's, so that a receiver for every team gets it too."""


def key_of(*parts: object) -> str:
    """Returns a short hash of the parts. Such keys are stored, so their parts must not change."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class _Poster(HttpClient):
    """Posts with a source's credentials and TLS, but without its retries or its errors, which name the address."""

    def post(self, url: str, document: object) -> int:
        with self._client.stream("POST", httpx.URL(url).copy_with(userinfo=b""), json=document) as reply:
            return reply.status_code


def slack_message(notifications: Sequence[Notification], link: str | None) -> dict[str, Any]:
    text = f"{_headline(notifications)}\n{_body(notifications, link)}"
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # Mattermost and its like always read mentions and Markdown links, so a zero-width space breaks those up.
    text = text.replace("@", "@\u200b").replace("](", "]\u200b(")
    return {"text": text, "mrkdwn": False, "unfurl_links": False, "unfurl_media": False}


def alerts(notifications: Sequence[Notification], link: str | None, now_ms: int, round_ms: int) -> list[dict[str, Any]]:
    """Returns alerts for Alertmanager. Each outlasts a few missed rounds, and then ends unless it is posted again."""
    lasting_ms = max(HOUR_MS, _ROUNDS_AN_ALERT_LASTS * round_ms)
    return [
        {
            "labels": {
                "alertname": "Gpuledger" + notification.finding.code.title().replace("_", ""),
                "severity": "critical" if notification.finding.severity == "error" else notification.finding.severity,
                "event": notification.event,
                "subject": _line(notification.finding.subject),
                "notice": notification.key,
                **({"team": notification.team} if notification.team else {}),
            },
            "annotations": {
                "summary": _line(notification.finding.message),
                "description": _line(notification.finding.remedy),
            },
            "startsAt": rfc3339(now_ms - now_ms % 1000),
            "endsAt": rfc3339(now_ms - now_ms % 1000 + lasting_ms),
            **({"generatorURL": link} if link else {}),
        }
        for notification in notifications
    ]


def post(url: str, document: object, connection: Connection, receiver: str) -> None:
    """Posts a document as JSON.

    Errors name the `receiver`. They quote neither the URL, which may be a secret, nor the reply, which may repeat it.
    """
    try:
        with closing(_Poster(url, connection)) as client:
            status = client.post(url, document)
    except httpx.TimeoutException:
        raise DeliveryError(f"{receiver} did not answer in {TIMEOUT_SECONDS} s. Check that it is running.") from None
    except (httpx.RequestError, ssl.SSLError, UnicodeError) as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise DeliveryError(f"Cannot trust {receiver}. Give its CA's certificate as ca_file.") from None
        raise DeliveryError(f"Cannot reach {receiver} ({type(error).__name__}). Check its address.") from None
    if not httpx.codes.is_success(status):
        answered = f"{status} {httpx.codes.get_reason_phrase(status)}".strip()
        raise DeliveryError(f"{receiver} answered {answered}. Check its address and credentials.")


@dataclass(frozen=True)
class MailServer:
    """The SMTP server of the settings, with its password and the path of its CA's certificate."""

    mail: Mail
    password: str | None = field(repr=False)
    ca_file: str | None

    def compose(self, subject: str, text: str) -> EmailMessage:
        message = EmailMessage()
        message["From"], message["Date"] = self.mail.sender, formatdate(usegmt=True)
        # A name in the form of an encoded word would be decoded, into anything.
        message["Subject"] = _line(subject).replace("=?", "= ?")
        message["Auto-Submitted"] = "auto-generated"
        message.set_content(text, cte="quoted-printable")
        return message

    def send(self, message: EmailMessage, to: Sequence[str], key: str | None = None) -> list[str]:
        """Sends one mail, and returns the recipients that the server refused. If it refused all of them, this raises.

        Mails with the same `key` have the same Message-ID.
        """
        mail, own_name = self.mail, self.mail.sender.partition("@")[2]
        message["To"] = ", ".join(to)
        message["Message-ID"] = f"<{key}@{own_name}>" if key else make_msgid(domain=own_name)
        port, failure = mail.port or _MAIL_PORTS[mail.security], DeliveryError
        try:
            return self._submit(message, to, port, own_name)
        except smtplib.SMTPAuthenticationError as error:
            cause = f"it refused the login with {error.smtp_code}"
        except UnicodeError:
            cause = "its name, the user or the password has a character that SMTP cannot carry"
        except OSError as error:
            if isinstance(error, smtplib.SMTPRecipientsRefused | smtplib.SMTPDataError):
                failure = MailRefused
            cause = _line(str(error) or type(error).__name__).rstrip(".")
            if self.password:
                for secret in (self.password, base64.b64encode(self.password.encode()).decode()):
                    cause = cause.replace(secret, "***")
        raise failure(f"Cannot send mail through {mail.host}:{port}: {cause}. Check [schedule.mail].")

    def _submit(self, message: EmailMessage, to: Sequence[str], port: int, own_name: str) -> list[str]:
        mail = self.mail
        trust = None if mail.security == "none" else ssl.create_default_context(cafile=self.ca_file)
        if mail.security == "tls":
            server: smtplib.SMTP = smtplib.SMTP_SSL(mail.host, port, own_name, timeout=TIMEOUT_SECONDS, context=trust)
        else:
            server = smtplib.SMTP(mail.host, port, own_name, timeout=TIMEOUT_SECONDS)
        with closing(server):
            if mail.security == "starttls":
                server.starttls(context=trust)
            if mail.user and self.password:
                server.login(mail.user, self.password)
            refused = server.send_message(message, mail.sender, to)
            # The mail is delivered, whatever happens now.
            with suppress(OSError):
                server.quit()
        return sorted(refused)


def send_mail(
    notifications: Sequence[Notification], link: str | None, to: Sequence[str], server: MailServer
) -> list[str]:
    """Sends the notifications in one mail, and returns the recipients that the server refused."""
    return server.send(server.compose(_headline(notifications), _body(notifications, link)), to)


def _headline(notifications: Sequence[Notification]) -> str:
    # Someone whose work is about to be stopped must see that without opening the mail.
    if len(notifications) == 1 and (words := _ACTION_HEADLINES.get((only := notifications[0].finding).code)):
        return f"gpuledger: {words} {_line(only.subject)[:120]}"
    teams, events = (
        {notification.team or "the fleet" for notification in notifications},
        sorted({notification.event for notification in notifications}),
    )
    whose = _line(min(teams))[:80] if len(teams) == 1 else f"{len(teams)} teams"
    return f"gpuledger: {counted(len(notifications), 'notice')} for {whose} ({', '.join(events)})"


def _body(notifications: Sequence[Notification], link: str | None) -> str:
    several = len({notification.team for notification in notifications}) > 1
    lines = []
    for notification in notifications:
        finding = notification.finding
        message = f"{notification.team}: {finding.message}" if several and notification.team else finding.message
        lines.append(f"- {_line(message)} {_line(finding.remedy)}".rstrip())
    return "\n".join([*lines, *filter(None, [link])])


def _line(text: str) -> str:
    """Returns the text as one line of limited length, with no control characters."""
    text = re.sub(r"[\s\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]+", " ", text)
    return text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 3] + "..."
