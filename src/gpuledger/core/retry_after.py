"""Reads HTTP's Retry-After header, for the clients that read servers and for the agent's sinks."""

import time
from email.utils import parsedate_to_datetime


def parse_retry_after_seconds(header: str) -> float:
    """Returns how long the header asks us to wait, or 0 if it cannot be read. It holds either seconds or a date."""
    try:
        return float(header) if header.strip().isdecimal() else parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0
