"""Finds the mail address of the person who ran a workload."""

import re

from gpuledger.model.settings.schema import ADDRESS_PATTERN, Settings


def address_of_user(settings: Settings, user: str | None) -> str | None:
    """Returns a user's address, or None if the settings give none or name no mail server.

    Anyone who can label a pod can name its user, so a name that is itself an address counts only in the site's domains.
    """
    mail = settings.schedule.mail
    if not (mail and user):
        return None
    if user in mail.user_addresses:
        return mail.user_addresses[user]
    if not mail.user_domains:
        return None
    address = user if "@" in user else f"{user}@{mail.user_domains[0]}"
    is_own = address.rpartition("@")[2].lower() in map(str.lower, mail.user_domains)
    # Some mail servers read % and ! as a route to another host.
    is_plain = address.isascii() and address.isprintable() and not re.search(r"[%!]|=\?", address)
    return address if is_own and is_plain and re.match(ADDRESS_PATTERN, address) else None
