"""One trial: draw a site, ingest its files into a new ledger, and judge the bill and the breaks by the truth."""

import random
from collections import Counter
from dataclasses import dataclass
from enum import Enum

from gpuledger import GpuLedgerError, Ledger, Period
from tests.hostile.files import SACCT, to_datetime
from tests.hostile.mutations import MUTATIONS, SCHEDULER_MUTATIONS, draw_mutated_scheduler_site, mutate
from tests.hostile.oddities import HEALTHY, HEALTHY_WITH_SCHEDULERS
from tests.hostile.sites import draw_site
from tests.hostile.witness import work_out_excuse

_RIGHT_WITHIN = 0.001
# The default tolerance, as the accounting rules state it.
_FLEET_TOLERANCE = 0.005
_TEAM_TOLERANCE = 0.05
_TEAM_TOLERANCE_GPU_HOURS = 10
_UNMAPPED = "(unmapped)"


class Outcome(Enum):
    RIGHT = "every team is within 0.1%"
    TOLERATED = "the error is within the tolerance"
    BREAK = "reconcile fails, and breaks cover the error"
    REFUSED = "an ingest refuses a file"
    UNMAPPED = "the hours are shown as (unmapped)"
    PARTLY_EXCUSED = "excused in part: reconcile fails, and breaks cover what has a witness"
    NO_WITNESS = "excused: the error has no witness"
    SILENT = "FAILED: a silent wrong bill"
    HEALTHY = "healthy: right, and no break"
    FALSE_ALARM = "FAILED: healthy, but a break or a refusal"
    WRONG = "FAILED: healthy, but billed wrongly"

    @property
    def failed(self):
        return self.value.startswith("FAILED")


@dataclass(frozen=True)
class Answer:
    """What gpuledger made of a site."""

    held: dict[tuple[str, str | None], float]
    """GPU-hours, by team and node."""
    reconciles: bool
    breaks: tuple


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    detail: str = ""


def mutated_site(seed):
    """The seeds take the mutations in turn, so that even a short run has them all."""
    dice = random.Random(f"mutated {seed}")
    mutation = MUTATIONS[seed % len(MUTATIONS)]
    return mutate(dice, draw_site(dice), mutation)


def healthy_site(seed):
    kind = list(HEALTHY)[seed % len(HEALTHY)]
    return HEALTHY[kind](random.Random(f"healthy {seed}"))


def mutated_scheduler_site(seed):
    mutation = SCHEDULER_MUTATIONS[seed % len(SCHEDULER_MUTATIONS)]
    return draw_mutated_scheduler_site(random.Random(f"mutated scheduler {seed}"), mutation)


def healthy_scheduler_site(seed):
    kind = list(HEALTHY_WITH_SCHEDULERS)[seed % len(HEALTHY_WITH_SCHEDULERS)]
    return HEALTHY_WITH_SCHEDULERS[kind](random.Random(f"healthy scheduler {seed}"))


def ask_gpuledger(site, folder):
    """Does what a user would, with default settings but for the inventory. A refusal raises GpuLedgerError."""
    settings = folder / "gpuledger.toml"
    settings.write_text(site.inventory)
    ledger = Ledger(folder / "ledger", config=settings)
    for number, file in enumerate(site.files, start=1):
        path = folder / f"{number}.{'sacct' if file.source == SACCT else 'prom'}"
        file.write(path)
        ledger.ingest(path, _period(*file.period_ms) if file.source == SACCT and file.period_ms else None)
    period = _period(site.billed_from_ms, site.end_ms)
    rows = ledger.report(period, by=["team", "node"]).rows
    reconciliation = ledger.reconcile(period)
    held = {(row["team"], row["node"]): row["held_gpu_hours"] for row in rows}
    return Answer(held, reconciliation.within_tolerance, tuple(reconciliation.breaks))


def _period(start_ms, end_ms):
    return Period(start=to_datetime(start_ms), end=to_datetime(end_ms))


def try_mutated(site, folder):
    try:
        return judge_mutated(site, ask_gpuledger(site, folder))
    except GpuLedgerError as error:
        return Verdict(Outcome.REFUSED, str(error))


def try_healthy(site, folder):
    try:
        answer = ask_gpuledger(site, folder)
    except GpuLedgerError as error:
        return Verdict(Outcome.FALSE_ALARM, str(error))
    truth, errors = _by_team(site, answer)
    if answer.breaks:
        return Verdict(Outcome.FALSE_ALARM, _explain(truth, errors, answer.breaks))
    return Verdict(Outcome.HEALTHY if _is_right(truth, errors) else Outcome.WRONG, _explain(truth, errors, ()))


def judge_mutated(site, answer):
    truth, errors = _by_team(site, answer)
    detail = _explain(truth, errors, answer.breaks)
    if _is_right(truth, errors):
        return Verdict(Outcome.RIGHT, detail)
    if _is_tolerated(truth, errors):
        return Verdict(Outcome.TOLERATED, detail)
    at_stake = 0.0 if answer.reconciles else sum(found.gpu_hours for found in _breaks_in_place(site, answer))
    if _is_covered(truth, errors, at_stake):
        return Verdict(Outcome.BREAK, detail)
    # Hours that the report shows as nobody's are not silent, and close refuses them. They are missing from some team.
    unmapped = errors.pop(_UNMAPPED, 0.0)
    if _is_covered(truth, errors, at_stake, unmapped):
        return Verdict(Outcome.UNMAPPED, detail)
    excuse = work_out_excuse(site)
    witnessed = {
        team: max(0, error - excuse.over[team]) if error > 0 else min(0, error + excuse.under[team])
        for team, error in errors.items()
    }
    if _is_covered(truth, witnessed, at_stake, unmapped):
        return Verdict(Outcome.PARTLY_EXCUSED if at_stake else Outcome.NO_WITNESS, detail)
    to_cover = f"Breaks must cover {_size(witnessed, unmapped):.2f} GPU-hours, and cover {at_stake:.2f}."
    return Verdict(Outcome.SILENT, f"{detail}\n  {to_cover}")


def _by_team(site, answer):
    """Returns each team's true hours, and by how much its bill is over them."""
    truth, billed = Counter(), Counter()
    for held in site.holdings:
        truth[held.team] += held.gpu_hours
    for (team, _), hours in answer.held.items():
        billed[team] += hours
    return truth, {team: billed[team] - truth[team] for team in sorted({*truth, *billed})}


def _is_right(truth, errors):
    return all(abs(error) <= _RIGHT_WITHIN * truth[team] for team, error in errors.items())


def _size(errors, unmapped=0.0):
    """Returns the GPU-hours that are billed wrongly. An hour that went from one team to another counts once."""
    over = sum(error for error in errors.values() if error > 0)
    under = -sum(error for error in errors.values() if error < 0)
    return max(over, under - unmapped)


def _is_tolerated(truth, errors):
    return _size(errors) <= _FLEET_TOLERANCE * truth.total() and all(
        abs(error) <= max(_TEAM_TOLERANCE * truth[team], _TEAM_TOLERANCE_GPU_HOURS) for team, error in errors.items()
    )


def _is_covered(truth, errors, at_stake, unmapped=0.0):
    """What the breaks leave of the error must be within the tolerance."""
    return _size(errors, unmapped) - at_stake <= _FLEET_TOLERANCE * truth.total()


def _breaks_in_place(site, answer):
    """Returns the breaks, less those on a node that is billed right."""
    errors = Counter(answer.held)
    for held in site.holdings:
        errors[held.team, held.node] -= held.gpu_hours
    wrong_nodes = {node for (_, node), error in errors.items() if abs(error) > 0.01}
    # Hours under a name that no node has, or on no node, are a copy or a part of some node's.
    if wrong_nodes - set(site.nodes):
        return answer.breaks
    return [found for found in answer.breaks if found.node in wrong_nodes or found.node not in site.nodes]


def _explain(truth, errors, breaks):
    wrong = ", ".join(f"{team} {error:+.2f}" for team, error in errors.items() if abs(error) >= 0.005)
    lines = [f"Of {truth.total():.2f} GPU-hours: {wrong or 'no error'}."]
    lines += [f"{found.code}, {found.gpu_hours:.2f} GPU-hours: {found.message}" for found in breaks]
    return "\n  ".join(lines)
