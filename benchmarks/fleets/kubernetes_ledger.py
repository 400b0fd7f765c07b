"""Ledgers of the Kubernetes fleet, with the settings of a company. They are built once, by ingests, and kept."""

import hashlib
from functools import partial
from pathlib import Path

from benchmarks.fleets import kubernetes_fleet
from benchmarks.fleets.copies import copy_name
from benchmarks.fleets.kubernetes_fleet import CLUSTER, MONTH_BEFORE, KubernetesFleet
from benchmarks.fleets.large_ledger import kept
from benchmarks.harness.checks import require_close
from benchmarks.harness.progress import say
from gpuledger import Ledger, Period
from gpuledger.core.process import tune_process
from gpuledger.core.times import to_datetime
from gpuledger.ledger.catalog.migrations import FORMAT_VERSION
from gpuledger.simulator.teams import TEAMS

SMALL = KubernetesFleet(days=3, copies=1, nodes_a_copy=5, engines=9)
LARGE = KubernetesFleet(days=31, copies=10, nodes_a_copy=24, engines=40)

_SETTINGS = """
rate = [
    { gpu_model = "*H100*", per_gpu_hour = "3.50" },
    { gpu_model = "*A100*", per_gpu_hour = "2.10" },
    { gpu_model = "*H100*", match = { "node_label:supply" = "on-demand" }, per_gpu_hour = "5.20" },
]
team = [
    { name = "serving", match = { namespace = "serving" }, spread = "tokens" },
    { name = "labelling", match = { "label:project" = "labelling-*" } },
    { name = "feed", match = { owner = "CronJob/refresh*" } },
    { name_from = "namespace_label:team" },
    { name_from = "namespace" },
]
department = [
    { name = "research", teams = ["llm-research-*", "vision*", "labelling"] },
    { name = "product", teams = ["recsys*", "search*", "speech*", "feed", "serving"] },
    { name = "analytics", teams = ["data-science*"] },
]
cost_centre = [{ team = "vision*", split = { CC-100 = 60, CC-200 = 40 } }, { team = "*", name = "CC-300" }]
inference = { caller = [{ name = "*", team = "search" }] }
telemetry = { user_from = ["label:user"] }
export = { issuer = "The platform" }
policy = [
    { name = "notebooks", when = "idle", match = { owner = "StatefulSet/*" }, warn_after = "1h", act_after = "2h" },
    { name = "budgets", when = "over_budget", match = { department = "research" } },
]
"""


def settings_of(fleet: KubernetesFleet) -> str:
    """Returns a file in which each team has a budget and a quota, and each node with whole cards an entry."""
    entries = [_SETTINGS]
    for copy in map(copy_name, range(fleet.copies)):
        for team in TEAMS:
            entries.append(f'[[budget]]\nteam = "{team.namespace}-{copy}"\namount = "60000.00"\n')
            entries.append(f'[[quota]]\nteam = "{team.namespace}-{copy}"\ngpus = 48\n')
        for node in (node for node in fleet.copied.world.nodes if node.whole_cards):
            hardware = f'gpu_model = "{node.cards[0].model.name}"\ngpus_per_node = {len(node.cards)}'
            entries.append(
                f'[[inventory]]\nnodes = "{node.name}-{copy}"\n{hardware}\nrack = "r{node.index // 4}-{copy}"\n'
            )
    return "\n".join(entries)


def kubernetes_ledger(fleet: KubernetesFleet) -> Path:
    """Returns the kept ledger's folder, in which the month before is closed. Measure on a copy of it."""
    key = hashlib.sha256(Path(kubernetes_fleet.__file__).read_bytes() + repr(fleet).encode()).hexdigest()[:10]
    folder = kept(f"kubernetes-{fleet.days}-days-{key}-format-{FORMAT_VERSION}", partial(_build, fleet))
    ledger = _open(fleet, folder)
    ledger.apply()
    # If the rules of metering or the rollups have changed, this makes them again, so that no timed query has to.
    ledger.compact()
    _require_true_hours(fleet, ledger)
    return folder


def _open(fleet: KubernetesFleet, folder: Path) -> Ledger:
    (config := folder.with_suffix(".toml")).write_text(settings_of(fleet))
    return Ledger(folder, config=config)


def _build(fleet: KubernetesFleet, folder: Path) -> None:
    tune_process()
    ledger, reply = _open(fleet, folder), folder.with_name("reply.json")
    for day in range(fleet.days):
        say(f"Building a Kubernetes ledger, once: day {day + 1} of {fleet.days}")
        fleet.write_day(day, reply)
        ledger.ingest(reply)
    for fault in fleet.faults:
        ledger.repair(fault.node, note="Reseated the card", cluster=CLUSTER, at=to_datetime(fault.repaired_ms))
    ledger.close(MONTH_BEFORE, force="Only its last day was ingested.")


def _require_true_hours(fleet: KubernetesFleet, ledger: Ledger) -> None:
    """Each namespace of the copies must have held what the simulator's schedule says."""
    end_second, true = fleet.days * 86400, dict[str, float]()
    for pod in fleet.copied.world.schedule.pods:
        seconds = max(0, min(pod.ended, end_second) - pod.scheduled)
        gpus = len(pod.slots) * pod.submission.pattern.pool.share
        true[pod.namespace] = true.get(pod.namespace, 0) + fleet.copies * gpus * seconds / 3600
    found = dict.fromkeys(true, 0.0)
    period = Period(start=to_datetime(fleet.day_ms(0)), end=to_datetime(fleet.day_ms(fleet.days)))
    for row in ledger.report(period, by="namespace", where="namespace=*-c0*").rows:
        found[row["namespace"].rpartition("-")[0]] += row["held_gpu_hours"]
    require_close("The Kubernetes ledger's held hours", found, true)
