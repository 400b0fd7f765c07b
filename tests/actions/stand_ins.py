"""A lever, a messenger and a kind of policy that live in memory, and a site that runs rounds with them."""

from contextlib import contextmanager

from gpuledger.actions.engine import Round
from gpuledger.actions.idle import IdlePolicies
from gpuledger.actions.protocols import Actionable, Due, LeverError, Spared, Survey
from gpuledger.actions.surroundings import Surroundings
from gpuledger.core.clock import DEFAULT_CLOCK
from gpuledger.core.errors import GpuLedgerError
from gpuledger.model.cases import Change, Subject
from tests.scenario import stop_clock, unix

POLICY = """
[[policy]]
name = "idle"
when = "idle"
match = { namespace = "lab" }
warn_after = "20m"
act_after = "40m"
max_snooze = "1h"
enforce = true
"""


def watts(at):
    """An idle card's power, which is never the same twice."""
    return 70 + at // 30 % 7 / 10


def idle(recording, card, start, end, holder, util=0, **more):
    return recording.gpu(card, start, end, holder, **{"util": util, "power": watts, **more})


class Switches:
    """A lever for every subject. `off` has the id of the case that stopped each, by the subject's name."""

    name = "switch"

    def __init__(self):
        self.off, self.uids, self.spared, self.snoozed = {}, {}, {}, {}
        self.applied, self.undone, self.looked, self.failing = [], [], [], set()
        self.at_step = lambda: None

    def handles(self, subject):
        return True

    def _call(self, name):
        self.at_step()
        if name in self.failing:
            raise LeverError(f"To {name} is forbidden.")

    def look(self, subject):
        self._call("look")
        self.looked.append(subject)
        if subject.name in self.spared or subject.name in self.off:
            return self.spared.get(subject.name) or Spared("It is off already.")
        change = Change(lever=self.name, action="stop it", undo="start it", target=self.uids.get(subject.name, "1"))
        return Actionable(change, self.snoozed.get(subject.name))

    def apply(self, case):
        self._call("apply")
        self.off[case.subject.name] = case.id
        self.applied.append(case.subject.name)
        self._call("answer")
        return case.change

    def has_applied(self, case):
        self._call("check")
        return self.off.get(case.subject.name) == case.id

    def undo(self, case):
        self._call("undo")
        if self.off.get(case.subject.name) == case.id:
            del self.off[case.subject.name]
            self.undone.append(case.subject.name)
        self.at_step()
        return "Started it."


class Inbox:
    def __init__(self):
        self.notices, self.is_down, self.has_address = [], False, True
        self.at_step = lambda: None

    def can_reach(self, team, user):
        return self.has_address

    def deliver(self, notice):
        self.at_step()
        if self.is_down:
            raise GpuLedgerError("The mail server is down.")
        self.notices.append(notice)
        self.at_step()
        return "the inbox"

    @property
    def codes(self):
        return [notice.finding.code for notice in self.notices]


class Listed:
    """A kind of policy whose condition holds for the names in `due`."""

    needs_newest_readings = False

    def __init__(self, *due, lifts=False, gpus=0):
        self.due, self.lifts, self.gpus = set(due), lifts, gpus

    def usage_needed(self, settings, policies, cases, now_ms):
        return []

    def survey(self, biller, policies, cases, is_last_check):
        subjects = [Subject(kind="Job", cluster="default", name=name, team="lab", gpus=self.gpus) for name in self.due]
        due = [
            Due(policy=policy, subject=one, reason=f"{one.name} is due.", seen_ms=biller.pricing.now_ms)
            for policy in policies[:1]
            for one in sorted(subjects, key=lambda one: one.name)
        ]
        return Survey(due, {case.id: "It is over." for case in cases if case.subject.name not in self.due})


class Site:
    def __init__(self, books, kind=None):
        self.books, self.kind, self.lever, self.inbox = books, kind or IdlePolicies(), Switches(), Inbox()
        self.read_newest = self.at_step = lambda: None

    def round(self, seconds):
        """Runs one round at a time, as a new process would, and returns the step of each subject."""
        stop_clock(unix(seconds))
        ledger = self.books.ledger
        write = ledger._store.write

        @contextmanager
        def watched_write():
            self.at_step()
            with write() as transaction:
                yield transaction
            self.at_step()

        ledger._store.write = watched_write
        around = Surroundings(
            store=ledger._store,
            settings=ledger._settings,
            clock=DEFAULT_CLOCK.now_ms,
            kinds={ledger._settings.policy[0].when: self.kind},
            levers=[self.lever],
            messenger=self.inbox,
            open_metered=lambda intervals: ledger._metered(*intervals),
            read_newest=lambda: (self.read_newest(), [])[1],
            require_lead=lambda: None,
        )
        self.result = Round(around).run()
        return {action.subject: action.step for action in self.result.actions}

    @property
    def cases(self):
        return self.books.ledger.action_log().actions

    @property
    def findings(self):
        return [finding.code for finding in self.result.findings]
