"""Lets the commands that read ask a service in place of a ledger.

Such a command takes `options.Service`, and gets its ledger from `open_ledger`. Each call that it makes has a row in
`routes.py`. Everything else about the command, from its options to its tables, is the same either way.
"""

import os
from pathlib import Path
from typing import cast

import gpuledger
from gpuledger.cli.options import SERVICE_VARIABLE
from gpuledger.core.errors import InputError
from gpuledger.core.progress import Progress


def open_ledger(
    ledger: str | None, config: Path | None, service: str | None, progress: Progress | None = None
) -> "gpuledger.Ledger":
    """Returns the ledger, or the service's stand-in for it. An option counts before a variable."""
    if service is None and (ledger or not os.environ.get(SERVICE_VARIABLE)):
        return gpuledger.Ledger(ledger, config=config, progress=progress)
    if ledger or config:
        raise InputError(
            f"A service has its own ledger and settings, so {'--ledger' if ledger else '--config'} cannot go with "
            f"{f'${SERVICE_VARIABLE}' if service is None else '--service'}."
        )
    from gpuledger.cli.service.client import ServiceLedger

    return cast("gpuledger.Ledger", ServiceLedger(os.environ[SERVICE_VARIABLE] if service is None else service))
