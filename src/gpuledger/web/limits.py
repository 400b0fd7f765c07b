"""The service's limits. docs/reference/limits.md states them."""

PERIOD_DAYS = 1100
PAGE_ROWS = 10_000
SEARCH_CHARACTERS = 300
URL_CHARACTERS = 4096
HEADER_BYTES = 64 * 1024
BODY_BYTES = 16 * 1024
CONNECTIONS = 1000
# The wait for a connection's first request, and after that for a client that neither sends nor reads.
FIRST_REQUEST_SECONDS, STALLED_SECONDS = 10, 300
FAILED_SIGN_INS, FAILED_SIGN_IN_SECONDS = 10, 300
SESSION_SECONDS = 12 * 3600
SESSIONS_A_TOKEN = 200

CACHE_BYTES, ROLLUP_BYTES = 96 * 2**20, 48 * 2**20
# This many queries run at once, each in a slot.
SLOTS = 3
# One caller may have this many queries running or waiting.
WAITING = 64
ANSWER_SECONDS = 120
# Requests wait this long for new settings to come into force. After that they are answered, and marked as stale.
SETTINGS_WAIT_SECONDS = 10
# A page of a large ledger goes out without the sections that are not ready by then, and loads them after.
PAGE_SECONDS = 0.3
# Background work asks for slots under this name.
BACKGROUND = "(background)"
# In a ledger of this many usage rows, an answer from before the newest ingest is shown while the next is worked out.
LARGE_LEDGER_ROWS = 250_000
STALE_SECONDS = 3600
# While the schedule reads a source, such an answer is worked out again only this often.
RENEW_SECONDS = 60


def slots_of(asker: str) -> int:
    """Returns how many slots one asker may fill. Nobody gets them all."""
    return 1 if asker == BACKGROUND else SLOTS - 1
