"""Applies one mutation to a site. What was really held stays the same."""

from dataclasses import replace

from tests.hostile import sacct_mutations, sample_mutations, scheduler_mutations
from tests.hostile.files import SACCT, SCHEDULER
from tests.hostile.scope import draw_scope, edit_rows, edit_samples
from tests.hostile.sites import draw_scheduler_site

# Both modules have a function for each of these.
_OF_ONE_FILE = (
    *(f"{verb}_{noun}" for verb in ("drop", "delay", "duplicate", "rename") for noun in ("source", "series", "label")),
    "cut_file",
    "shift_clock",
)
MUTATIONS = (*_OF_ONE_FILE, "lose_node")
_OF_SCHEDULERS = {function.__name__: function for function in scheduler_mutations.SCHEDULERS_OF}
SCHEDULER_MUTATIONS = (*_OF_SCHEDULERS, *MUTATIONS)


def mutate(dice, site, mutation):
    """Returns the mutated site, with what was done added to its description."""
    if mutation == "lose_node":
        return _lose_node(dice, site)
    position = dice.randrange(len(site.files))
    file, scope = site.files[position], draw_scope(dice, site)
    module = sacct_mutations if file.source == SACCT else sample_mutations
    what, replacements = getattr(module, mutation)(dice, file, scope)
    files = (*site.files[:position], *replacements, *site.files[position + 1 :])
    return _with_files(site, files, f"{mutation} of {file.source} {scope}: {what}")


def draw_mutated_scheduler_site(dice, mutation):
    """Returns a site with a scheduler that the mutation can happen to, after it has happened."""
    if function := _OF_SCHEDULERS.get(mutation):
        site = draw_scheduler_site(dice, scheduler_mutations.SCHEDULERS_OF[function])
        what, files = function(dice, site)
        return _with_files(site, files, f"{mutation}: {what}")
    site = draw_scheduler_site(dice)
    if dice.random() < 0.4:
        site = _with_files(site, [file for file in site.files if file.source != SCHEDULER], "no gauges")
    return mutate(dice, site, mutation)


def _lose_node(dice, site):
    """No source says anything of one node for a while."""
    scope = draw_scope(dice, site, node=dice.choice(site.nodes))
    files = [
        edit_rows(file, scope, lambda row: []) if file.source == SACCT else edit_samples(file, scope, lambda one: [])
        for file in site.files
    ]
    return _with_files(site, files, f"lose_node {scope}")


def _with_files(site, files, what):
    # Nobody would ingest an empty file, and its refusal would say nothing about the bill.
    files = tuple(file for file in files if (file.rows if file.source == SACCT else file.series))
    return replace(site, files=files, description=f"{site.description}; {what}")
