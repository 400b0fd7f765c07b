"""Turns evidence into hourly usage, by calling the other modules of this package in turn.

The rows of an hour and a node depend on the evidence and the settings alone (rule 6). `setting_changes` must know of
each way in which they depend on the settings.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa

from gpuledger.core.times import Interval, hour_starts, within, without
from gpuledger.metering.exporter_pods import ExporterPods
from gpuledger.metering.holdings import History
from gpuledger.metering.labels import Records, holder_named, job_histories, job_named, jobs_in_pods, observations
from gpuledger.metering.listed_gpus import ListedGpus
from gpuledger.metering.nodes.fleet import DECLARED, Fleet
from gpuledger.metering.nodes.node_state import Card, times_not_ready
from gpuledger.metering.placement.nested_jobs import find_pods_that_are_nodes, move_into_pods
from gpuledger.metering.pods.ends import survived
from gpuledger.metering.readings.false_readings import TrustedReadings, correct_scale
from gpuledger.metering.readings.measures import sum_hourly_rows
from gpuledger.metering.readings.minute_masks import MinuteMasks
from gpuledger.metering.readings.slow_scrapes import (
    Silences,
    extend_records_to_repeats,
    repeat_readings,
    silences_during,
    with_earlier_scrapes,
)
from gpuledger.metering.readings.timelines import Device, Timelines
from gpuledger.metering.runs.allocations import RunAllocations
from gpuledger.metering.runs.array_tasks import TasksWithoutRawIds
from gpuledger.metering.runs.billing_tres import BillingOnCards
from gpuledger.metering.segments import NodeEvents
from gpuledger.metering.spans import Timeline, extend
from gpuledger.model.evidence import Origin, Subject
from gpuledger.model.metrics import RATIO, Signal
from gpuledger.model.readings import Readings
from gpuledger.model.settings.inventory import Inventory
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.waste import minutes_in
from gpuledger.model.usage import Workload


@dataclass(frozen=True)
class Evidence:
    """All that metering needs to know about one cluster in one interval."""

    readings: Iterable[Readings]
    """The GPU readings, which must cover `readings_needed`."""
    fleet: Fleet
    histories: Mapping[Subject, History]
    """The histories of pods."""
    runs: pa.Table
    """The Slurm runs and table rows that hold at some time in the interval."""
    named_jobs: Mapping[str, bool]
    """The job ids in labels, each with whether Slurm has a record of any run of it."""
    inventory: Inventory


def readings_needed(interval: Interval, max_gap_ms: int, silences: Silences) -> Interval:
    """Returns the time whose readings can affect the usage of an interval."""
    return with_earlier_scrapes((interval[0] - 2 * max_gap_ms, interval[1] + max_gap_ms + 1), silences)


def meter(evidence: Evidence, interval: Interval, nodes: set[str] | None, settings: Settings) -> Iterator[pa.Table]:
    """Yields the usage of some nodes, or of all, in the whole hours of the settings' time zone (rule 5).

    The interval must lie within one UTC day and one state of the inventory.
    """
    fleet, max_gap_ms = evidence.fleet, settings.telemetry.max_gap_ms
    hours_ms = hour_starts(*interval, settings.zone)
    edges_ms = [interval[0], *hours_ms[1:], interval[1]]
    holdings = [piece for history in evidence.histories.values() for piece in history.holdings if piece[2].requests]
    in_use = {holding.node for _, _, holding in holdings}
    events: dict[str, NodeEvents] = {}
    watched: dict[str, list[Interval]] = {}
    for node in fleet.states if nodes is None else nodes & fleet.states.keys():
        present, declared = time_with_cards(fleet, node, evidence.inventory, interval, max_gap_ms)
        listed = listed_gpus(fleet, node, evidence.inventory, interval)
        if present or listed or node in in_use:
            events[node] = _node_events(evidence, node, interval, declared)
            for start, end, gpus in listed:
                events[node].add("listed", start, end, gpus)
            watched[node] = _hours_with(present, edges_ms)
    billing = BillingOnCards(edges_ms, hours_ms)
    if len(evidence.runs):
        allocations = RunAllocations(evidence.runs, evidence.inventory)
        pods = find_pods_that_are_nodes(allocations.nodes, holdings)
        for node, own in pods.items():
            watched[node] = _hours_with([*watched.get(node, ()), *(piece[:2] for piece in own)], edges_ms)
            if node not in events and (nodes is None or node in nodes):
                events[node] = _node_events(evidence, node, interval, [])
        # Runs go straight to rows, except on the nodes that are not asked for and in the hours that have cards.
        is_left_out = np.zeros((len(allocations.nodes), len(hours_ms)), bool)
        for number, node in enumerate(allocations.nodes):
            if nodes is not None and node not in nodes:
                is_left_out[number] = True
            elif hours_watched := watched.get(node):
                is_left_out[number] = [hour in hours_watched for hour in pairwise(edges_ms)]
        edges, hours = np.array(edges_ms), np.array(hours_ms)
        if rows := allocations.rows(is_left_out, edges, hours, lambda node, at_ms: _hardware_seen(fleet, node, at_ms)):
            yield rows
        is_watched = np.array([bool(watched.get(node)) for node in allocations.nodes], bool)
        for start, end, holding, parts in allocations.holdings(is_watched):
            for piece in within([(start, end)], watched[holding.node]):
                for from_ms, until_ms, placed in move_into_pods(*piece, holding, pods.get(holding.node, [])):
                    holdings.append((from_ms, until_ms, placed))
                    billing.add(placed.workload.uid, placed.node, from_ms, until_ms, parts)
    for start, end, holding in holdings:
        if holding.node in events:
            events[holding.node].add("holdings", start, end, holding)
    _add_signs_of_fractions(evidence, events)
    _add_lost_pods(evidence, events)
    if events:
        yield from map(billing.add_to, _meter_on_cards(evidence, events, edges_ms, hours_ms, settings))


def _hours_with(intervals: list[Interval], edges_ms: list[int]) -> list[Interval]:
    return [hour for hour in pairwise(edges_ms) if any(start < hour[1] and hour[0] < end for start, end in intervals)]


def _add_signs_of_fractions(evidence: Evidence, events: dict[str, NodeEvents]) -> None:
    """Adds the events that help to place fractions, besides their holdings (rule 11)."""
    for history in evidence.histories.values():
        for start, end, holding in history.tenancies:
            if holding.node in events:
                events[holding.node].add("tenants", start, end, (holding.workload, holding.parts))
        for start, end, card in history.cards_of_name:
            if card.node in events:
                events[card.node].add("cards_of_names", start, end, card)


def _add_lost_pods(evidence: Evidence, events: dict[str, NodeEvents]) -> None:
    """Adds an event for each pod that did not live through a time in which its node was not Ready (rule 8)."""
    outages = {node: own for node in events if (own := times_not_ready(evidence.fleet.states.get(node, [])))}
    for history in evidence.histories.values() if outages else ():
        for (workload, node), unbroken in history.unbroken.items():
            for start, end, ready_again_ms in outages.get(node, ()):
                if not survived(unbroken, start, ready_again_ms):
                    events[node].add("lost", start, end, workload)


def time_with_cards(
    fleet: Fleet, node: str, inventory: Inventory, interval: Interval, max_gap_ms: int
) -> tuple[list[Interval], list[tuple[int, int, Card]]]:
    """Returns when the node has cards to place holdings on, and the declared cards that stand in while it is down."""
    timelines = fleet.cards.get(node, {}).values()
    real = [(start, end + max_gap_ms) for timeline in timelines for start, end, card in timeline if card.in_fleet]
    down = [(start, end) for start, end, state in fleet.states[node] if state.unavailable]
    stand_ins = [
        (start, end, Card(f"{DECLARED}{number}/{index}", entry.gpu_model, "", True))
        for start, end in (within(without(down, real), [interval]) if down else ())
        for number, entry in enumerate(inventory.on(node))
        for index in range(entry.gpus_per_node)
    ]
    return within([*real, *(piece[:2] for piece in stand_ins)], [interval]) if real or stand_ins else [], stand_ins


def listed_gpus(fleet: Fleet, node: str, inventory: Inventory, interval: Interval) -> Timeline[ListedGpus]:
    """Returns the GPUs that Kubernetes lists for a node with no cards, unless the inventory decides its size."""
    if node not in fleet.listings.by_node or inventory.on(node):
        return []
    return fleet.listings.gpus_of(node, fleet.states[node], interval, inventory.slice_counts)


def _node_events(evidence: Evidence, node: str, interval: Interval, declared: Timeline[Card]) -> NodeEvents:
    fleet, inventory = evidence.fleet, evidence.inventory
    events = NodeEvents(node, *interval, inventory.slice_counts)
    for start, end, state in fleet.states.get(node, []):
        events.add("state", start, end, state.given(inventory.gpus_on(node, "")))
    for timeline in (*fleet.cards.get(node, {}).values(), declared):
        for start, end, card in timeline:
            events.add("cards", start, end, card)
    return events


def model_seen(fleet: Fleet, node: str, at_ms: int) -> str:
    return min((card.gpu_model for card in fleet.cards_at(node, at_ms) if card.gpu_model), default="")


def _hardware_seen(fleet: Fleet, node: str, at_ms: int) -> tuple[str, str]:
    """Returns a node's model, and the profile of its slices if all of its cards have the same one."""
    if node not in fleet.cards:
        return "", ""
    profiles = {card.profile for card in fleet.cards_at(node, at_ms)}
    return model_seen(fleet, node, at_ms), profiles.pop() if len(profiles) == 1 else ""


def _select_readings(
    evidence: Evidence, interval: Interval, max_gap_ms: int
) -> tuple[list[Readings], Mapping[Subject, History]]:
    """Returns the readings that bear on an interval, slow scrapes' repeats included, and the pods' histories."""
    near = readings_needed(interval, max_gap_ms, {})
    silences = silences_during(evidence.fleet.silences, near)
    window = [part.between(*readings_needed(interval, max_gap_ms, silences)) for part in evidence.readings]
    if not silences:
        return window, evidence.histories
    repeats = repeat_readings(window, silences, max_gap_ms)
    return [part.between(*near) for part in (*window, repeats)], extend_records_to_repeats(
        evidence.histories, repeats, silences
    )


def _jobs_beside_pods(window: list[Readings], exporters: ExporterPods) -> dict[Origin, Workload]:
    with_both = {one.origin for part in window for one in part.series if one.origin.pod and one.origin.job}
    return {origin: job for origin in with_both if not exporters.named_in(origin) and (job := job_named(origin))}


def _meter_on_cards(
    evidence: Evidence, events: dict[str, NodeEvents], edges_ms: list[int], hours_ms: list[int], settings: Settings
) -> Iterator[pa.Table]:
    """Yields the usage of the nodes with events, by placing their holders on devices and integrating the readings."""
    interval, max_gap_ms = (edges_ms[0], edges_ms[-1]), settings.telemetry.max_gap_ms
    homes: dict[str, Timeline[NodeEvents]] = {}
    for node, node_events in events.items():
        for uuid, timeline in evidence.fleet.cards.get(node, {}).items():
            stays = homes.setdefault(uuid, [])
            for start, end, _ in timeline:
                extend(stays, start, end, node_events)
    exporters = ExporterPods(settings.telemetry, evidence.fleet.exporter_families)
    window, pods = _select_readings(evidence, interval, max_gap_ms)
    window = exporters.find_tenants(window, pods)
    timelines = Timelines(window, interval[0], max_gap_ms, homes.__contains__, lambda o: holder_named(o, exporters))
    histories = {**pods, **job_histories(evidence.runs, evidence.named_jobs)}
    tasks = TasksWithoutRawIds(evidence.runs, evidence.named_jobs)
    records = Records(histories, [*evidence.fleet.outages, *evidence.fleet.shard_outages], max_gap_ms)
    all_observations = observations(timelines, records)
    if len(evidence.runs) and (in_pods := _jobs_beside_pods(window, exporters)):
        nested = Timelines(window, interval[0], max_gap_ms, homes.__contains__, in_pods.get)
        all_observations = chain(all_observations, jobs_in_pods(nested, records))
    for uuid, part, start, end, value in all_observations:
        for home_start, home_end, node_events in homes[uuid]:
            if home_start < end and start < home_end:
                for piece in tasks.resolve(node_events.node, max(start, home_start), min(end, home_end), value):
                    node_events.add(part, *piece)
    utilization, engine = correct_scale(timelines, edges_ms), timelines.signal(Signal.ENGINE_ACTIVITY)
    activity = utilization.or_else(engine)

    def busy(devices: list[Device], start_ms: int, end_ms: int) -> list[float]:
        numbers = np.array([timelines.number(device) for device in devices], np.int64)
        totals = activity.integrals(*timelines.on_axis(numbers, np.array([[start_ms], [end_ms]])))[1]
        return [total / (end_ms - start_ms) / RATIO.steps for total in totals.tolist()]

    segments = [segment for node in sorted(events) for segment in events[node].segments(edges_ms, busy)]
    if segments:
        masks = MinuteMasks(timelines, edges_ms, hours_ms, segments, settings.waste)
        masks.note_activity(activity, utilization)
        masks.note_counter(engine)
        masks.note_power(timelines.signal(Signal.POWER))
        masks.note_temperature(timelines.signal(Signal.TEMPERATURE))
        frozen_minutes = minutes_in(settings.waste.frozen_for)
        trusted = TrustedReadings(timelines, masks, utilization, evidence.fleet.silences, frozen_minutes)
        yield sum_hourly_rows(segments, timelines, trusted, masks, edges_ms, hours_ms, evidence.inventory)
