"""python -m tests.hostile --seeds 1000"""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.hostile import trials
from tests.hostile.mutations import MUTATIONS, SCHEDULER_MUTATIONS
from tests.hostile.oddities import HEALTHY, HEALTHY_WITH_SCHEDULERS
from tests.hostile.trials import Outcome

# The option that asks for each kind of trial, and how its site is tried.
TRIALS = {"seeds": trials.try_mutated, "healthy": trials.try_healthy}
# By that option and by --schedulers: how a site is drawn, and the kinds that the seeds take in turn.
SITES = {
    ("seeds", False): (trials.mutated_site, MUTATIONS),
    ("seeds", True): (trials.mutated_scheduler_site, SCHEDULER_MUTATIONS),
    ("healthy", False): (trials.healthy_site, list(HEALTHY)),
    ("healthy", True): (trials.healthy_scheduler_site, list(HEALTHY_WITH_SCHEDULERS)),
}


def run_trial(option, seed, options):
    """Returns the trial's outcome, or None if it is not of a kind that was asked for."""
    attempt, (draw, kinds) = TRIALS[option], SITES[option, options.schedulers]
    if options.only and kinds[seed % len(kinds)] not in options.only:
        return None
    site = draw(seed)
    again = f"Again: {'--schedulers ' if options.schedulers else ''}--{option} 1 --first {seed} --keep FOLDER"
    with TemporaryDirectory(prefix="gpuledger-hostile-") as scratch:
        folder = options.keep / f"{option}-{seed}" if options.keep else Path(scratch)
        folder.mkdir(parents=True, exist_ok=not options.keep)
        try:
            verdict = attempt(site, folder)
        except Exception as error:
            error.add_note(f"{site.description}\n{again}")
            raise
    if verdict.outcome.failed or options.verbose:
        print(f"{seed}: {verdict.outcome.value}\n  {site.description}\n  {verdict.detail}\n  {again}", flush=True)
    return verdict.outcome


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.hostile", description="Looks for silent wrong bills.")
    parser.add_argument("--seeds", type=int, default=0, metavar="N", help="Try this many mutated sites.")
    parser.add_argument("--healthy", type=int, default=0, metavar="N", help="Try this many healthy sites.")
    parser.add_argument("--first", type=int, default=1, metavar="SEED", help="Begin with this seed.")
    parser.add_argument("--schedulers", action="store_true", help="Draw sites with KAI, HAMi, Volcano or Kueue.")
    kinds = [*SCHEDULER_MUTATIONS, *HEALTHY]
    parser.add_argument("--only", action="append", choices=kinds, help="Skip other kinds. Repeatable.")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="Keep each seed's files and ledger here.")
    parser.add_argument("--verbose", action="store_true", help="Also describe the seeds that pass.")
    options = parser.parse_args()
    if not options.seeds and not options.healthy:
        parser.error("Say how many sites, such as --seeds 1000 --healthy 300.")
    tally, started = Counter(), time.monotonic()
    for option in TRIALS:
        for seed in range(options.first, options.first + getattr(options, option)):
            if outcome := run_trial(option, seed, options):
                tally[outcome] += 1
                if tally.total() % 100 == 0:
                    print(f"{tally.total()} seeds so far", file=sys.stderr)
    print(f"{tally.total()} seeds in {time.monotonic() - started:.0f} s")
    for outcome in Outcome:
        print(f"{tally[outcome]:>6}  {outcome.value}")
    return 1 if any(outcome.failed for outcome in tally) else 0


if __name__ == "__main__":
    sys.exit(main())
