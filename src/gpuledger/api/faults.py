"""The calls of `Ledger` about hardware faults, their repairs, and the credits that they call for."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from gpuledger.api.arguments import Conditions, Where, parse_where
from gpuledger.api.base import LedgerBase
from gpuledger.billing.pricing.keys import split_list
from gpuledger.core import hostlist, times
from gpuledger.core.actor import user_name
from gpuledger.core.errors import InputError, did_you_mean
from gpuledger.core.findings import some_of
from gpuledger.core.period import Period, instant_ms
from gpuledger.model.results.faults import FAULT_KEYS, HealthReport, NodeEvent, ProposedCredits, Repair
from gpuledger.model.results.reliability import RELIABILITY_KEYS, ReliabilityReport
from gpuledger.model.results.statements import Credit

if TYPE_CHECKING:
    from gpuledger.analysis.reliability.evidence import NodeEvidence

_LONGEST_NOTE = 1000


class Faults(LedgerBase):
    def faults(self, period: Period | None = None, *, where: Where = (), open_only: bool = False) -> HealthReport:
        """Returns each node's health and faults, as known at the end of the period, or with no period now."""
        from gpuledger.api.queries.faults import FaultsQuery

        return self._ask(FaultsQuery(period, parse_node_conditions(where, FAULT_KEYS), open_only))

    def reliability(self, period: Period | None = None, *, where: Where = ()) -> ReliabilityReport:
        """Returns availability, MTBF and MTTR, the causes of failures, the lemon nodes, and what failures cost."""
        from gpuledger.api.queries.faults import ReliabilityQuery

        return self._ask(ReliabilityQuery(period, parse_node_conditions(where, RELIABILITY_KEYS)))

    def node_history(self, node: str | None = None, *, cluster: str | None = None) -> list[NodeEvent]:
        """Returns the verdicts, repairs and XID errors of one node or of all, newest first."""
        from gpuledger.analysis.reliability.health import node_history

        settings = self._settings
        with self._metered() as snapshot:
            return node_history(snapshot, node, cluster, settings)

    def repair(
        self,
        nodes: str | Iterable[str],
        *,
        note: str,
        gpu: str | None = None,
        cluster: str | None = None,
        at: str | datetime | None = None,
    ) -> list[Repair]:
        """Records that some nodes, or one card, were repaired now or `at` some time. That ends their earlier faults."""
        from gpuledger.analysis.reliability.evidence import read_evidence
        from gpuledger.pipeline.ingest.repairs import RepairedNode, store_repair

        if not 0 < len(note := note.strip().encode(errors="replace").decode()) <= _LONGEST_NOTE:
            raise InputError(f"Say what was done with --note, in up to {_LONGEST_NOTE:,} characters.")
        self._require_ledger()
        settings, now_ms = self._apply_settings(), self._clock.now_ms()
        at_ms = now_ms if at is None else instant_ms(at, settings.zone, "--at")
        if not times.EARLIEST_MS <= at_ms <= now_ms:
            raise InputError(f"--at {at} is not between 2015 and now. Record a repair once it is done.")
        with self._metered() as snapshot:
            known = read_evidence(snapshot, settings, times.FOREVER_MS)
        found = _find_nodes([one for one in known if cluster in (None, one.cluster)], nodes)
        card = _find_card(found, gpu) if gpu else ""
        repaired = [RepairedNode(one.cluster, one.name, bool(one.scheduler)) for one in found]
        store_repair(self._store, settings, repaired, card, note, at_ms, self._clock.now_ms)
        moment = times.to_datetime(at_ms)
        return [
            Repair(at=moment, cluster=one.cluster, node=one.name, gpu=card or None, by=user_name(), note=note)
            for one in found
        ]

    def proposed_credits(self, period: Period | None = None) -> ProposedCredits:
        """Returns what tenants were charged for work that a fault destroyed, and for hardware while it was bad."""
        from gpuledger.api.queries.faults import ProposedCreditsQuery

        return self._ask(ProposedCreditsQuery(self._period_or_all(period)))

    def accept_credits(self, ids: str | Iterable[str], period: Period | None = None) -> list[Credit]:
        """Credits what is due of the proposals with these ids, or of "all" in the period. A repeat adds nothing."""
        from gpuledger.books.corrections.fault_credits import accept_credits

        pricing, interval = self._pricing(), self._interval(period)
        with self._writing(interval) as transaction:
            return accept_credits(transaction, pricing, interval, split_list(ids))


def parse_node_conditions(where: Where, keys: Sequence[str]) -> Conditions:
    """Reads conditions on nodes, which have none of the labels that conditions on usage may name."""
    conditions = parse_where(where, keys)
    if others := [key for key in conditions.to_filter().keys if key not in keys]:
        raise InputError(f"--where has no key {others[0]!r} here. Use {', '.join(keys)}.")
    return conditions


def _find_nodes(known: list["NodeEvidence"], hostlists: str | Iterable[str]) -> list["NodeEvidence"]:
    """Returns the nodes that some host lists name, or raises InputError if a name fits none or several."""
    try:
        names = [
            name
            for text in ([hostlists] if isinstance(hostlists, str) else hostlists)
            for name in hostlist.expand(text)
        ]
    except ValueError as error:
        raise InputError(f"The list of nodes {error}.") from None
    if not names:
        raise InputError("Name the node that was repaired.")
    by_short_name: dict[str, list[NodeEvidence]] = {}
    for node in known:
        by_short_name.setdefault(hostlist.short_name(node.name), []).append(node)
    found = {}
    for name in names:
        alike = by_short_name.get(hostlist.short_name(name), [])
        fitting = [one for one in alike if one.name == name] or alike
        if not fitting:
            hint = did_you_mean(name, [one.name for one in known])
            raise InputError(f"The ledger has no node {name!r}.{hint} `gpuledger faults` lists those with faults.")
        if len(fitting) > 1:
            rivals = some_of(f"{one.name} in {one.cluster}" for one in fitting)
            raise InputError(f"{name!r} could be {rivals}. Give its whole name, and choose with --cluster.")
        found[fitting[0].cluster, fitting[0].name] = fitting[0]
    return list(found.values())


def _find_card(nodes: list["NodeEvidence"], gpu: str) -> str:
    if len(nodes) > 1:
        raise InputError("--gpu names a card of one node. Give only that node.")
    cards = {*nodes[0].cards, *(span.get("gpu") for span in nodes[0].health)} - {""}
    if card := next((one for one in sorted(cards) if one.lower() == gpu.strip().lower()), None):
        return card
    raise InputError(f"{nodes[0].name} has no card {gpu!r}. It has {some_of(cards, 8) or 'none that is known'}.")
