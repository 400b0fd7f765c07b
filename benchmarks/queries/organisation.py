"""A month's statement with assets, a tree of departments and rates by node label, against a plain one."""

import json
from decimal import Decimal
from pathlib import Path

import numpy as np

from benchmarks.fleets.large_fleet import (
    CARDS_A_NODE,
    CLUSTER,
    MODELS,
    NODES,
    START,
    TEAMS,
    jobs_of,
    model_of,
    team_name,
)
from benchmarks.fleets.large_ledger import (
    MONTH,
    MONTH_DAYS,
    POOL,
    RATES,
    SETTINGS,
    copy_of,
    kept,
    large_copy,
    large_ledger,
)
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import require_close
from benchmarks.harness.commands import run_on
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.table import Row, at_most, ratio, seconds
from gpuledger import Ledger, Period

_LIFE_MONTHS = 48
_TEAMS_A_GROUP, _GROUPS_A_DEPARTMENT = 5, 8
# The label cuts across the GPU models, and no job of several nodes has two values of it.
_NODES_A_TIER, _TIERS = 16, {"standard": 1, "premium": 2}


def compare_statements(bench: Bench) -> list[Row]:
    source = large_ledger()
    labelled = kept(f"{source.name}-labelled", lambda folder: add_node_labels(copy_of(source, folder)))
    with large_copy(source) as (plain, plain_config), large_copy(labelled) as (folder, config):
        config.write_text(organisation_settings())
        Ledger(folder, config=config).compact()
        require_true_statement(folder, config)
        before, after = bench.interleaved(
            {
                "plain statement": lambda: run_on(plain, plain_config, "statement", MONTH).seconds,
                "statement of an organisation": lambda: run_on(folder, config, "statement", MONTH).seconds,
            }
        )
    return [
        Row("`gpuledger statement` of the open month", seconds(before)),
        Row("With assets, energy, three levels of departments and rates by node label", seconds(after)),
        at_most("Organisation / plain", ratio(after, before), 1.5),
    ]


def add_node_labels(folder: Path) -> None:
    """Ingests one scrape of the nodes' labels, from after the month. A node's first labels hold for all time before.

    A scrape within the month would look like a source that then fell silent, which is a break.
    """
    at_ms = (START + np.timedelta64(MONTH_DAYS + 1, "D")).astype("datetime64[ms]").astype(int)
    lines = (
        f'kube_node_labels{{cluster="{CLUSTER}",node="gpu{node:03}",label_tier="{_tier_of(node)}"}} 1 {at_ms}\n'
        for node in range(NODES)
    )
    (scrape := folder.with_name("labels.prom")).write_text("".join(lines))
    (config := folder.with_name("plain.toml")).write_text(SETTINGS)
    Ledger(folder, config=config).ingest(scrape)


def organisation_settings() -> str:
    """Returns the plain settings, with an asset for each model's nodes in the place of the pool."""
    entries = [SETTINGS.replace(f'[[pool]]\namount = "{POOL}"\n', ""), '[energy]\nper_kwh = "0.12"\npue = 1.3\n']
    first_node = 0
    for model in MODELS:
        nodes = f"gpu[{first_node:03}-{first_node + model.nodes - 1:03}]"
        price = Decimal(POOL) / len(MODELS) * _LIFE_MONTHS
        entries.append(
            f'[[asset]]\nnodes = "{nodes}"\nprice = {price}\nfrom = 2026-01-01\nlife_months = {_LIFE_MONTHS}\n'
        )
        entries += (
            f'[[rate]]\nname = "{tier}"\nmatch = {{ "node_label:tier" = "{tier}" }}\n'
            f'gpu_model = "*{model.partition}*"\n'
            f"per_gpu_hour = {Decimal(RATES[model.partition]) * factor}\n"
            for tier, factor in _TIERS.items()
        )
        first_node += model.nodes
    groups = TEAMS // _TEAMS_A_GROUP
    for group in range(groups):
        teams = json.dumps([team_name(group * _TEAMS_A_GROUP + team) for team in range(_TEAMS_A_GROUP)])
        parent = f"department-{group // _GROUPS_A_DEPARTMENT}"
        entries.append(f'[[department]]\nname = "group-{group}"\nteams = {teams}\nparent = "{parent}"\n')
    for number in range(groups // _GROUPS_A_DEPARTMENT):
        entries.append(f'[[department]]\nname = "department-{number}"\nparent = "division-{number % 2}"\n')
    entries += (f'[[department]]\nname = "division-{number}"\n' for number in range(2))
    return "\n".join(entries)


def require_true_statement(folder: Path, config: Path) -> None:
    """Each asset's month is spent exactly, in proportion to held hours times the factor of their node's tier."""
    ledger = Ledger(folder, config=config)
    statement, costs = ledger.statement(MONTH), ledger.rates(Period(month=MONTH))
    if statement.total != costs.totals["cost"] or costs.totals["write_down_cost"] != Decimal(POOL):
        raise BenchmarkError(f"The statement adds up to {statement.total}, and the assets cost {costs.totals['cost']}.")
    jobs = jobs_of(MONTH_DAYS)
    weights = jobs.held_gpu_hours * [_TIERS[_tier_of(card // CARDS_A_NODE)] for card in jobs.first_card]
    gpu_models, expected = np.array([model_of(card).name for card in jobs.first_card]), np.zeros(TEAMS)
    for row in costs.rows:
        own = np.bincount(jobs.team, weights * (gpu_models == row["gpu_model"]), TEAMS)
        expected += float(row["cost"] or 0) * own / own.sum()
    bills = {summary.team: float(summary.total) for summary in statement.teams}
    require_close("The organisation's statement", bills, {team_name(n): bill for n, bill in enumerate(expected)})


def _tier_of(node: int) -> str:
    return list(_TIERS)[node // _NODES_A_TIER % len(_TIERS)]
