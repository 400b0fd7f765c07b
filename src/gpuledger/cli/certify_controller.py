"""The command that runs a cluster's Certification objects."""

import logging
import os
import re
import signal
import threading
from typing import Annotated

from typer import Option

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.options import File, Text
from gpuledger.core.errors import InputError


def controller(
    namespace: Annotated[
        list[str], Option(metavar="NAME", help="Run this namespace's Certifications. Repeatable.", show_default=False)
    ],
    cluster: Annotated[str, Option(metavar="NAME", help="The cluster's name in the ledger.")] = "default",
    context: Annotated[Text, Option(metavar="NAME", help="Use this context of the kubeconfig.")] = None,
    folder: Annotated[
        File, Option(metavar="DIR", help="Keep the runs' state and logs in this folder. [default: in the ledger]")
    ] = None,
    lease_namespace: Annotated[
        Text, Option(metavar="NAME", help="Elect the leader in this namespace. [default: the first --namespace]")
    ] = None,
    lease_seconds: Annotated[
        int, Option(metavar="SECONDS", min=1, max=600, help="Replace a leader that has been silent for this long.")
    ] = 15,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
) -> None:
    """Run the Certification objects of a Kubernetes cluster, until SIGTERM or Ctrl-C."""
    lease_namespace = lease_namespace or namespace[0]
    for name in (*namespace, lease_namespace):
        if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,62}", name):
            raise InputError(f"{name!r} is not the name of a namespace. Give --namespace once for each.")
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("gpuledger").setLevel(logging.INFO)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    books = gpuledger.Ledger(ledger, config=config)
    books._run_controller(namespace, cluster, context, folder, lease_namespace, lease_seconds, stop)
    # A run's thread may be waiting for kubectl, and Python cannot end cleanly around it. A run is safe against a kill.
    logging.shutdown()
    os._exit(0)
