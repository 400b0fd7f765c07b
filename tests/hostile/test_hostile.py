"""A few seeds of `python -m tests.hostile`, and proof that its judgement can go against gpuledger."""

import ast
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.hostile import trials
from tests.hostile.files import EXPORTER, HOUR_MS, SACCT, change_labels
from tests.hostile.mutations import MUTATIONS, SCHEDULER_MUTATIONS
from tests.hostile.oddities import HEALTHY, HEALTHY_WITH_SCHEDULERS
from tests.hostile.scope import Scope, edit_samples
from tests.hostile.sites import HOLDER_LABELS, draw_site
from tests.hostile.trials import Answer, Outcome, judge_mutated
from tests.hostile.witness import work_out_excuse


@pytest.mark.parametrize("seed", range(1, 2 * len(MUTATIONS) + 1))
def test_no_wrong_bill_is_silent(seed, tmp_path):
    site = trials.mutated_site(seed)
    verdict = trials.try_mutated(site, tmp_path)
    assert not verdict.outcome.failed, f"{site.description}\n{verdict.detail}"


@pytest.mark.parametrize("seed", range(1, 2 * len(HEALTHY) + 1))
def test_a_healthy_site_is_billed_right_and_has_no_break(seed, tmp_path):
    site = trials.healthy_site(seed)
    verdict = trials.try_healthy(site, tmp_path)
    assert verdict.outcome == Outcome.HEALTHY, f"{site.description}\n{verdict.detail}"


# Seed 33 has gauges from before the records begin, and seed 146 an allowlist without `gpu-memory`.
@pytest.mark.parametrize("seed", [*range(len(SCHEDULER_MUTATIONS) - len(MUTATIONS)), 33, 146, 206, 5039])
def test_no_wrong_bill_is_silent_under_a_scheduler(seed, tmp_path):
    site = trials.mutated_scheduler_site(seed)
    verdict = trials.try_mutated(site, tmp_path)
    assert not verdict.outcome.failed, f"{site.description}\n{verdict.detail}"


@pytest.mark.parametrize("seed", range(len(HEALTHY_WITH_SCHEDULERS)))
def test_a_healthy_site_with_a_scheduler_is_billed_right_and_has_no_break(seed, tmp_path):
    site = trials.healthy_scheduler_site(seed)
    verdict = trials.try_healthy(site, tmp_path)
    assert verdict.outcome == Outcome.HEALTHY, f"{site.description}\n{verdict.detail}"
    excuse = work_out_excuse(site)
    assert (excuse.under.total(), excuse.over.total()) == (0, 0)


def site_like(ending, *words):
    """Returns the first healthy site whose description has that ending and those words."""
    sites = (draw_site(random.Random(seed)) for seed in range(1000))
    return next(one for one in sites if one.description.endswith(ending) and all(w in one.description for w in words))


def edit_exporter(site, scope, change):
    files = (edit_samples(file, scope, change) if file.source == EXPORTER else file for file in site.files)
    return replace(site, files=tuple(files))


def without_holder(series):
    return [change_labels(series, dict.fromkeys(HOLDER_LABELS))]


@pytest.fixture(scope="module")
def labels_only():
    return site_like(") with pod labels", "h100", "a100")


def true_answer(site):
    held = Counter()
    for one in site.holdings:
        held[one.team, one.node] += one.gpu_hours
    return held


def test_with_its_breaks_ignored_gpuledger_is_found_silently_wrong(labels_only, tmp_path):
    site = edit_exporter(labels_only, Scope(labels_only.start_ms + HOUR_MS, labels_only.end_ms), without_holder)
    answer = trials.ask_gpuledger(site, tmp_path)
    assert judge_mutated(site, answer).outcome in (Outcome.BREAK, Outcome.PARTLY_EXCUSED)
    assert judge_mutated(site, replace(answer, reconciles=True, breaks=())).outcome == Outcome.SILENT


@pytest.mark.parametrize(
    ("at_stake", "where", "reconciles", "outcome"),
    [
        (5, "on the node", False, Outcome.BREAK),
        (5, "on the source", False, Outcome.BREAK),
        (4, "on the node", False, Outcome.SILENT),
        (5, "on another node", False, Outcome.SILENT),
        (5, "on the node", True, Outcome.SILENT),
    ],
)
def test_a_break_counts_only_if_it_is_large_enough_in_the_right_place_and_fails_reconcile(
    labels_only, at_stake, where, reconciles, outcome
):
    held = true_answer(labels_only)
    team, node = next(iter(held))
    held[team, node] += 5
    other = next(name for name in labels_only.nodes if name != node)
    place = {"on the node": node, "on the source": None, "on another node": other}[where]
    found = SimpleNamespace(code="overbooked", node=place, gpu_hours=at_stake, message="")
    assert judge_mutated(labels_only, Answer(held, reconciles, (found,))).outcome == outcome


def test_nothing_is_excused_on_a_healthy_site():
    for seed in range(1, len(HEALTHY) + 1):
        excuse = work_out_excuse(trials.healthy_site(seed))
        assert (excuse.under.total(), excuse.over.total()) == (0, 0), seed


def test_an_outage_has_a_witness_but_a_node_that_was_never_seen_has_none(labels_only):
    site, node = labels_only, labels_only.nodes[0]
    outage = edit_exporter(site, Scope(site.start_ms + HOUR_MS, site.end_ms - HOUR_MS, node), lambda one: [])
    assert work_out_excuse(outage).under.total() == 0
    never_seen = edit_exporter(site, Scope(site.start_ms, site.end_ms, node), lambda one: [])
    on_the_node = sum(held.gpu_hours for held in site.holdings if held.node == node)
    assert work_out_excuse(never_seen).under.total() == pytest.approx(on_the_node)
    assert work_out_excuse(replace(never_seen, inventory="every node")).under.total() == 0


def test_without_sacct_or_labels_only_the_idle_time_is_excused():
    site = site_like("with telemetry")
    site = replace(site, files=tuple(file for file in site.files if file.source != SACCT))
    utilization = [one for one in site.files[0].series if one.labels["__name__"] == "DCGM_FI_DEV_GPU_UTIL"]
    working = sum((one.values > 5).sum() for one in utilization) * site.scrape_ms / HOUR_MS
    idle = sum(held.gpu_hours for held in site.holdings) - working
    assert work_out_excuse(site).under.total() == pytest.approx(idle)


def test_only_the_trials_import_more_of_gpuledger_than_the_simulator():
    for path in Path(__file__).parent.glob("*.py"):
        imported = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                imported.add(node.module)
            elif isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
        ours = {name for name in imported if name.startswith("gpuledger")}
        assert ours <= ({"gpuledger"} if path.name == "trials.py" else {"gpuledger.simulator"}), path.name
