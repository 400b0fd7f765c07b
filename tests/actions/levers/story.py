"""Runs real rounds on a clock that is ahead of the servers', and kills the service after each of its steps.

After a kill between an intent and its record, the engine waits two minutes before it tries again.

A step is a commit that changes a case, a delivered message, or a write to a scheduler. The kill is an exception that
nothing catches, and each round that follows starts from nothing but the ledger.
"""

import time
from collections import Counter
from contextlib import contextmanager

from gpuledger.actions.levers.local_slurm import LocalSlurm
from gpuledger.actions.levers.objects import LiveObjects
from gpuledger.ledger import cases
from gpuledger.ledger.store import Store
from gpuledger.schedule import delivery
from gpuledger.schedule.polling import SlurmTask
from gpuledger.schedule.runner import Runner
from tests.scenario import MINUTE, START, stop_clock, unix

SETTINGS = """
actions = {{ max_fleet_ratio = 1 }}

[[notify]]
kind = "slack"
team = "*"
url_env = "HOOK"
events = ["action"]

[[budget]]
team = "{spender}"
gpu_hours = {gpu_hours}
per = "period"
from = {first}
until = {until}

[[policy]]
name = "idle"
when = "idle"
match = {{ team = "{idler}" }}
warn_after = "2m"
act_after = "4m"
enforce = true

[[policy]]
name = "budgets"
when = "over_budget"
match = {{ team = ["{idler}", "{spender}"] }}
hold = ["quota", "kueue", "slurm"]
enforce = true
"""


def settings_of(idler, spender, gpu_hours):
    first, until = (time.strftime("%Y-%m-%d", time.gmtime(time.time() + days * 86400)) for days in (-1, 2))
    return SETTINGS.format(idler=idler, spender=spender, gpu_hours=gpu_hours, first=first, until=until)


class Killed(BaseException):
    pass


class Story:
    def __init__(self, books, monkeypatch, record):
        """`record` gives the recordings up to an instant, in seconds from START."""
        self.books, self._record, self._patch = books, record, monkeypatch
        self.zero = int(time.time() - START.timestamp()) + 1
        self.writes = Counter()
        """How often each write reached a scheduler."""
        self.killed_after = set()
        self._kill_after_commits()
        self._kill_after(delivery, "post", lambda url, document, *_: document["text"])
        self._kill_after(LiveObjects, "_send", self._count_request)
        self._kill_after(LocalSlurm, "run", self._count_command)

    def at(self, minutes, reads_sources=True):
        """Runs the service until a round comes to its end, and returns the stages of each subject's cases."""
        now = self.zero + minutes * MINUTE
        stop_clock(unix(now))
        self.books.ingest(*self._record(now))
        with self._patch.context() as patch:
            while True:
                if not reads_sources:
                    patch.setattr(Runner, "_read_once", lambda *_: None)
                    patch.setattr(SlurmTask, "read_newest", lambda *_: None)
                try:
                    self.last = self.books.ledger.act(apply=True)
                    break
                except Killed:
                    # The clock stands still, so reading the sources again would only take time.
                    reads_sources = False
        assert not [finding for finding in self.last.findings if finding.severity == "error"]
        stages = {}
        for case in sorted(self.books.ledger.action_log().actions, key=lambda case: case.steps[0].at):
            stages.setdefault(case.subject.rpartition("/")[2], []).append(case.stage)
        return stages

    def _count_request(self, _objects, method, path, body=None):
        return method != "GET" and self._count(method, path, str(body.get("spec")))

    def _count_command(self, _slurm, program, *arguments):
        return program not in ("squeue", "sacct") and self._count(program, *arguments)

    def _count(self, *write):
        self.writes[write] += 1
        return write

    def _kill_once(self, step):
        if step and step not in self.killed_after:
            self.killed_after.add(step)
            raise Killed

    def _kill_after(self, owner, name, step_of):
        real = getattr(owner, name)

        def call(*arguments):
            result = real(*arguments)
            self._kill_once(step_of(*arguments))
            return result

        self._patch.setattr(owner, name, call)

    def _kill_after_commits(self):
        save_case, write, saved = cases.save_case, Store.write, {}

        def note_and_save(transaction, case):
            saved[id(transaction)] = case.id, case.stage, len(case.untold)
            save_case(transaction, case)

        @contextmanager
        def write_and_die(store, *arguments, **options):
            with write(store, *arguments, **options) as transaction:
                yield transaction
            self._kill_once(saved.pop(id(transaction), None))

        self._patch.setattr(cases, "save_case", note_and_save)
        self._patch.setattr(Store, "write", write_and_die)
