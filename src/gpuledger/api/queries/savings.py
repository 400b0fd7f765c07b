"""The query about what policies saved."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal

from gpuledger.actions import registry
from gpuledger.actions.savings import applied, replay
from gpuledger.actions.savings.outcome import Outcome
from gpuledger.actions.savings.report import build_savings
from gpuledger.api.arguments import Conditions
from gpuledger.api.queries.context import Query, QueryContext
from gpuledger.core.period import Period
from gpuledger.core.times import Interval
from gpuledger.ledger.cases import all_cases
from gpuledger.ledger.store import Snapshot
from gpuledger.model.results.actions import ACTION_KEYS
from gpuledger.model.results.savings import Savings

DEFAULT_PERIOD = Period(last="30d")


@dataclass(frozen=True)
class SavingsQuery(Query[Savings]):
    """What the policies saved in a period, and what those that are not enforced would have."""

    honours_teams = True
    period: Period
    where: Conditions
    rate: Decimal | None = None
    steps: int = 0
    """How many steps the cases have. It only keeps a cached answer from outliving an action or an undo."""

    def usage_needed(self, context: QueryContext) -> Sequence[Interval]:
        settings, during = context.settings, context.interval(self.period)
        intervals = [applied.hours_to_read(settings, during), replay.hours_to_replay(settings, during)]
        for when, kind in registry.KINDS.items():
            if kind.lifts and (policies := replay.on_trial(settings, when)):
                for at_ms in replay.month_ends_ms(settings, during, context.now_ms):
                    intervals += kind.usage_needed(settings, policies, [], at_ms)
        return intervals

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Savings:
        during, admits = context.interval(self.period), context.scoped_filter(self.where).admits
        as_held = context.fleet_biller(snapshot, context.pricing("held", self.rate))

        def keep(outcomes: Iterable[Outcome]) -> list[Outcome]:
            return [one for one in outcomes if admits({key: getattr(one.subject, key) or None for key in ACTION_KEYS})]

        replayed = keep(replay.IdleReplay(as_held, during).outcomes(context.progress))
        replayed += keep(replay.replay_holds(context.fleet_biller(snapshot, context.pricing()), registry.KINDS, during))
        done = keep(applied.find_outcomes(as_held, all_cases(snapshot), during))
        return build_savings(context.settings, during, done, replayed)
