"""Packs pods onto parts of cards, as KAI, HAMi and Volcano do."""

import random

from gpuledger.simulator import noise
from gpuledger.simulator.schedulers.story import (
    NAMESPACES,
    Ask,
    Card,
    Reservation,
    SchedulerSpec,
    Story,
    Tenant,
    build_cards,
)
from gpuledger.simulator.spec import MINUTE

_PODS_PER_NODE_HOUR = 9
_BY_MEMORY = (
    Ask(memory_percent=25),
    Ask(memory_percent=50),
    Ask(memory_percent=10),
    Ask(memory_mib=20480),
    Ask(memory_mib=30000),
    Ask(),
    Ask(cards=2),
    Ask(cards=2, memory_percent=50),
)
# KAI divides only memory.
_WITH_CORES = (Ask(memory_percent=20, cores_percent=60), Ask(memory_mib=40960, cores_percent=10))


def share_cards(spec: SchedulerSpec) -> Story:
    cards, clock = build_cards(spec), spec.clock
    dice = random.Random(f"{spec.scheduler} {spec.seed}")
    tenants = _draw_tenants(spec, dice)
    for second in range(0, clock.seconds - spec.shortest_run_seconds + 1, clock.round_seconds):
        running = [pod for pod in tenants if pod.scheduled <= second < pod.ended]
        for pod in tenants:
            if pod.created <= second and not pod.cards and (found := _find_room(cards, running, pod.ask)):
                pod.cards, pod.scheduled = found, second
                pod.ended = min(clock.seconds, clock.next_round(second + dice.randint(15, 130) * MINUTE))
                running.append(pod)
    reservations = _reserve(spec, cards, tenants) if spec.scheduler == "kai" else []
    return Story(spec, cards, tenants, reservations, quotas=dict.fromkeys(NAMESPACES, 2 * spec.nodes))


def _draw_tenants(spec: SchedulerSpec, dice: random.Random) -> list[Tenant]:
    asks, end = _BY_MEMORY if spec.scheduler == "kai" else _BY_MEMORY + _WITH_CORES, spec.clock.seconds
    tenants = []
    for number in range(_PODS_PER_NODE_HOUR * spec.nodes * spec.hours):
        created = spec.clock.next_round(dice.uniform(0, end - 20 * MINUTE))
        job, activity = f"work-{number}", dice.choice([0.0, 0.5, 0.7, 0.9])
        name = f"{job}-{noise.suffix(5, spec.seed, number)}"
        tenants.append(Tenant(dice.choice(NAMESPACES), name, job, dice.choice(asks), activity, created, end, end))
    return sorted(tenants, key=lambda pod: pod.created)


def _find_room(cards: dict[str, list[Card]], running: list[Tenant], ask: Ask) -> tuple[Card, ...]:
    """Returns the fullest cards that have room, on the first node that has enough of them."""
    for own in cards.values():
        taken = {card: sum(pod.ask.share for pod in running if card in pod.cards) for card in own}
        fitting = sorted((card for card in own if taken[card] + ask.share <= 1), key=lambda card: -taken[card])
        if len(fitting) >= ask.cards:
            return tuple(fitting[: ask.cards])
    return ()


def _reserve(spec: SchedulerSpec, cards: dict[str, list[Card]], tenants: list[Tenant]) -> list[Reservation]:
    reservations = []
    for card in (card for own in cards.values() for card in own):
        lives: list[tuple[int, int]] = []
        sharing = [pod for pod in tenants if card in pod.cards and not pod.ask.is_whole]
        for start, end in sorted((pod.scheduled, pod.ended) for pod in sharing):
            if lives and start < lives[-1][1]:
                lives[-1] = lives[-1][0], max(end, lives[-1][1])
            else:
                lives.append((start, end))
        for start, end in lives:
            name = f"gpu-reservation-{card.node}-{noise.suffix(5, card.uuid, start)}"
            reservations.append(Reservation(name, noise.uid(spec.seed, name), card, start, end))
    return reservations
