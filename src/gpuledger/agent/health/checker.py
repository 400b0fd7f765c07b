"""Runs the checks of one node. A round ends within its time limit, whatever hangs."""

import time
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from gpuledger.agent.health.cards import Driver, DriverReader
from gpuledger.agent.health.checks import CHECKS, CheckKind
from gpuledger.agent.health.history import History
from gpuledger.agent.health.kernel_log import KernelLog, LoggedFaults
from gpuledger.agent.health.node import Node
from gpuledger.agent.health.settings import HealthSettings, Places
from gpuledger.agent.health.verdicts import CheckVerdict, Outcome, Verdict
from gpuledger.agent.workers import Worker
from gpuledger.model.health import Check

# A card that hangs uses up the time limit, and the checks then have this long to judge what the others gave.
GRACE_SECONDS = 2


class Checker:
    """Gives verdicts on this node. Each source and each check has a thread, so a hang costs only what depends on it."""

    def __init__(
        self, settings: HealthSettings, places: Places, only: Collection[Check] = (), watch_xids: bool = False
    ) -> None:
        self._settings, self._places = settings, places
        codes = only or [code for code in CHECKS if code not in settings.skip]
        self._checks = {
            code: (kind, Worker[Outcome](f"health-{code}")) for code, kind in CHECKS.items() if code in codes
        }
        self._readers = {code: kind.read_card for code, (kind, _) in self._checks.items() if kind.read_card}
        needs_driver = watch_xids or self._readers or Check.GPU_COUNT in codes
        self._driver = DriverReader(watch_xids) if needs_driver else None
        self._log = KernelLog(places.kernel_log) if {Check.XID, Check.SXID} & set(codes) else None
        self._log_worker = Worker[LoggedFaults]("health-log")
        self.history = History(places.state)

    def check(self, ending_job: int | None = None) -> Verdict:
        """Runs one round. `ending_job` is the Slurm job whose epilog this is, if any."""
        now_ms = time.time_ns() // 10**6
        boot_ms = now_ms - time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 10**6
        deadline = time.monotonic() + self._settings.timeout_seconds
        self.history.load(boot_ms)
        nothing_read = Driver([]), LoggedFaults({}, f"Reading {self._places.kernel_log} takes too long.")
        counters = self.history.counters
        node = Node(self._settings, self._places, now_ms, boot_ms, deadline, counters, ending_job, *nothing_read)
        self._start(node, stands_alone=True)
        node = self._read_sources(node)
        self._start(node, stands_alone=False)
        uuids = {card.address: card.uuid for card in node.driver.cards if card.address and card.uuid}
        verdicts = []
        for code, (_, worker) in self._checks.items():
            outcome = worker.result(deadline + GRACE_SECONDS) or Outcome(unread=["The check takes too long."])
            verdicts.append(CheckVerdict.of(code, self.history.join(code, outcome, now_ms, uuids)))
        self.history.save()
        return Verdict(now_ms, boot_ms, self.history.repair_ms, verdicts)

    def _start(self, node: Node, stands_alone: bool) -> None:
        for kind, worker in self._checks.values():
            if kind.stands_alone == stands_alone:
                worker.submit(partial(_run, kind, node))

    def _read_sources(self, node: Node) -> Node:
        if self._log:
            self._log_worker.submit(partial(self._log.read, node.boot_ms))
        if self._driver:
            node = replace(node, driver=self._driver.read(self._readers, node.deadline))
        if self._log and (log := self._log_worker.result(node.deadline)):
            node = replace(node, log=log)
        return node


def _run(kind: CheckKind, node: Node) -> Outcome:
    try:
        return kind.check(node)
    except OSError as error:
        return Outcome(unread=[f"Cannot read {error.filename or 'a file'}: {error.strerror}."])
