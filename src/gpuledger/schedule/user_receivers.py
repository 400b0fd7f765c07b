"""Mails each finding of waste to the person who ran the workload. A mail holds only its own user's findings."""

from collections.abc import Sequence

from gpuledger.core.errors import InputError
from gpuledger.core.findings import Finding
from gpuledger.schedule import delivery
from gpuledger.schedule.addresses import address_of_user
from gpuledger.schedule.context import open_mail_server
from gpuledger.schedule.delivery import MailRefused, Notification
from gpuledger.schedule.receivers import Receiver

_MOST_USERS_A_ROUND = 100
_MOST_IN_A_MAIL = 200


class UserReceiver(Receiver):
    """The task for a [[notify]] entry that has `to_users`."""

    def is_own(self, notification: Notification) -> bool:
        return notification.event == "waste" and bool(self._address(notification)) and super().is_own(notification)

    def shorten(self, notifications: list[Notification]) -> list[Notification]:
        """Keeps them all, since a count of a team's other findings would have no user to go to."""
        return notifications

    def split_into_messages(self, waiting: Sequence[Notification]) -> list[list[Notification]]:
        by_user: dict[str | None, list[Notification]] = {}
        for notification in waiting:
            by_user.setdefault(notification.user, []).append(notification)
        return [own[:_MOST_IN_A_MAIL] for own in by_user.values()][:_MOST_USERS_A_ROUND]

    def deliver(self, notifications: Sequence[Notification]) -> list[Finding]:
        """Sends one user's mail. An address that is refused is given up, or it would hold back everybody else's."""
        mail = self.context.settings.schedule.mail
        if not (mail and (mail.user_domains or mail.user_addresses)):
            raise InputError("No user has an address. Give user_domains or user_addresses in [schedule.mail].")
        # A test has no user, so it goes to the sender.
        address = mail.sender if notifications[0].event == "test" else self._address(notifications[0])
        if address is None:
            return []
        server = open_mail_server(mail, self.context.folder)
        try:
            delivery.send_mail(notifications, self.context.settings.schedule.link, [address], server)
        except MailRefused:
            remedy = "The mail is not sent again. Give the right address in schedule.mail.user_addresses."
            return [Finding("recipient_refused", "warning", address, f"The mail server refused {address}.", remedy)]
        return []

    def _address(self, notification: Notification) -> str | None:
        return address_of_user(self.context.settings, notification.user)
