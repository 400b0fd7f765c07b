"""The service's sessions. They are no part of the books, so signing in never waits for an ingest."""

import secrets

from gpuledger.ledger.store import Store

# The CSRF key is stored as a row under this name. No session's hash is this short, and the row never expires.
_CSRF = "csrf"


def csrf_key(store: Store) -> bytes:
    with store.beside_writers() as sql:
        sql.execute("INSERT INTO sessions VALUES (?, ?, NULL) ON CONFLICT DO NOTHING", [_CSRF, secrets.token_hex(32)])
        return bytes.fromhex(sql.execute("SELECT value FROM sessions WHERE hashed_session = ?", [_CSRF]).fetchone()[0])


def add(store: Store, hashed_session: str, holder: str, until_us: int) -> None:
    with store.beside_writers() as sql:
        sql.execute("INSERT INTO sessions VALUES (?, ?, ?)", [hashed_session, holder, until_us])


def prune(store: Store, holder: str, most: int, now_us: int) -> None:
    """Removes all sessions that have expired, and all but the newest `most` of this holder's."""
    with store.beside_writers() as sql:
        sql.execute(
            "DELETE FROM sessions WHERE until_us <= ? OR (value = ? AND hashed_session NOT IN "
            "(SELECT hashed_session FROM sessions WHERE value = ? ORDER BY until_us DESC LIMIT ?))",
            [now_us, holder, holder, most],
        )


def holder(store: Store, hashed_session: str, now_us: int) -> str | None:
    with store.beside_writers() as sql:
        statement = "SELECT value FROM sessions WHERE hashed_session = ? AND until_us > ?"
        row = sql.execute(statement, [hashed_session, now_us]).fetchone()
        return str(row[0]) if row else None


def remove(store: Store, hashed_session: str) -> None:
    with store.beside_writers() as sql:
        sql.execute("DELETE FROM sessions WHERE hashed_session = ?", [hashed_session])
