"""Decides who held which device of one node, over an interval in which nothing changes.

Records give the quantity and labels the devices (rule 7). Labels with no record give both (rule 9). What no label
places takes the busiest cards (rule 10). A scheduler's count of whole GPUs is never scaled down (rule 4), but shares of
a device are (rule 11).

Every amount is a part of one whole card. What is placed on a device never exceeds the device.
"""

from collections.abc import Callable
from functools import cached_property, lru_cache

from gpuledger.metering.holdings import Holding
from gpuledger.metering.placement.device_allocations import (
    ACTIVE_ABOVE,
    NEGLIGIBLE_SHARE,
    DeviceAllocation,
    NodeSnapshot,
    Placement,
    UnplacedHolding,
    empty_allocations,
    share_out,
    take_in_order,
)
from gpuledger.metering.placement.nested_jobs import hand_to_jobs, jobs_by_pod
from gpuledger.metering.placement.part_placement import Amounts, PartPlacer, scale_to_node, to_wants
from gpuledger.metering.pods.requests import Requests
from gpuledger.metering.readings.timelines import Device
from gpuledger.model.hardware import profile_in, slice_share
from gpuledger.model.usage import Workload


def place(snapshot: NodeSnapshot, busy: Callable[[Device], float]) -> Placement:
    """Places the holders of a snapshot on its devices (rule 10).

    `busy` gives a device's mean activity, and is asked only where there is a choice of devices.
    """
    placer = _Placer(snapshot, busy)
    placement = placer.place()
    if not (placement.without_card and placement.allocations) or placer.fits_on_unseen_cards():
        return placement
    # A pod that was last seen before another took its place has made room, whatever the scrape interval says.
    newest_ms = max(holding.since_ms for holding in snapshot.holdings)
    fading = [holding for holding in snapshot.holdings if holding.fading and holding.since_ms < newest_ms]
    gone = [holding for holding in fading if holding.workload in placer.at_handover] or fading
    staying = [holding for holding in snapshot.holdings if holding not in gone]
    return place(snapshot._replace(holdings=staying), busy) if gone else placement


class _Placer:
    """Builds the placement of one snapshot, from the surest evidence to the least sure."""

    def __init__(self, snapshot: NodeSnapshot, busy: Callable[[Device], float]) -> None:
        self._snapshot, self._busy = snapshot, busy
        self._allocations = empty_allocations(snapshot)
        self._cards = [card for card in snapshot.cards if card.describes_node or card.uuid in snapshot.seen]
        models = [allocation.card.gpu_model for allocation in self._allocations.values() if allocation.card.gpu_model]
        models = models or [card.gpu_model for card in self._cards if card.gpu_model]
        self._placement = Placement(list(self._allocations.values()), min(models, default=snapshot.state.gpu_model))
        self._replicas_of: dict[tuple[str, str], float] = {}
        self._replicas_on: dict[Workload, dict[DeviceAllocation, set[str]]] = {}
        """By workload, the devices on which labels name it, each with the replicas that they name."""
        self._plain_profile = self._find_plain_profile()
        self._counted_allocations: set[DeviceAllocation] = set()
        """The devices whose claims are a scheduler's count, which no label may scale down."""
        self.at_handover: set[Workload] = set()
        """The workloads that overlap on a device which passes from one to another."""
        self._in_parts = 0.0
        """The cards' worth that fractions and DRA claims hold."""
        self._divided: set[DeviceAllocation] = set()
        """The devices that are known to have such holders."""

    def place(self) -> Placement:
        by_label, nested = self._read_labels(), jobs_by_pod(self._snapshot)
        inside = [job for jobs in nested.values() for job in jobs]
        # Of two workloads that are named on one device, the later one has it.
        holdings = sorted((one for one in self._snapshot.holdings if one not in inside), key=lambda one: -one.since_ms)
        amounts: Amounts = []
        if self._snapshot.tenants or any(holding.parts for holding in holdings):
            parts = PartPlacer(self._snapshot, self._placement, self._cards, self._replicas_on, self._busy)
            amounts, self._in_parts, self._divided = parts.place(), parts.total, parts.divided
            self._counted_allocations |= parts.divided
            holdings = [holding for holding in holdings if holding.workload not in parts.settled]
            by_label = [workload for workload in by_label if workload not in parts.settled]
        unplaced = [(holding, *rest) for holding in holdings for rest in self._place_by_label(holding)]
        wants: dict[tuple[str, str], list[UnplacedHolding]] = {}
        for holding, resource, units in unplaced:
            if (units := self._place_as_expected(holding, resource, units)) > NEGLIGIBLE_SHARE:
                want = UnplacedHolding(
                    holding.workload, units * self._unit(resource), holding.workload in self._replicas_on
                )
                wants.setdefault((profile_in(resource) or self._plain_profile, resource), []).append(want)
        if by_label and not self._records_fill_node(holdings):
            self._place_without_record(by_label)
        else:
            for allocation in (
                allocation for one in by_label if one.namespace for allocation in self._replicas_on[one]
            ):
                allocation.overruled = True
        for allocation in self._allocations.values():
            allocation.scale_to_fit()
        self._add_unplaced_parts(amounts, wants)
        for (profile, resource), alike in sorted(wants.items(), reverse=True):
            self._place_by_node(profile, resource, sorted(alike))
        for pod, jobs in nested.items():
            needs: dict[Workload, float] = {}
            for job in jobs:
                needs[job.workload] = needs.get(job.workload, 0.0) + self._size_of(job)
            hand_to_jobs(self._placement, pod, needs, self._snapshot, self._busy)
        self._mark_unmeasured_at_handover()
        self._mark_unhealthy()
        return self._placement

    def _add_unplaced_parts(self, amounts: Amounts, wants: dict[tuple[str, str], list[UnplacedHolding]]) -> None:
        """Adds the parts that have no known card to the other holdings that have none, scaled to fit (rule 11)."""
        by_profile: dict[str, Amounts] = {}
        for portion, amount in amounts:
            by_profile.setdefault(portion.profile or self._plain_profile, []).append((portion, amount))
        for profile, own in by_profile.items():
            keys = sorted(key for key in wants if key[0] == profile)
            room = sum(one.room for one in self._allocations.values() if self._suits(one, profile))
            room += max(0.0, self._whole_gpus - self._known_cards) - sum(self._placement.without_card.values())
            room -= sum(want.amount for key in keys for want in wants[key])
            # A DRA device has been scaled by itself, and is there whether or not an exporter shows it.
            fractions = [(portion, amount) for portion, amount in own if not portion.part.device]
            scale = scale_to_node(fractions, room, self._snapshot.holdings) if fractions else 1.0
            devices = [(portion, amount) for portion, amount in own if portion.part.device]
            alike = wants.setdefault(keys[0] if keys else (profile, ""), [])
            alike += [*to_wants(fractions, scale), *to_wants(devices, 1.0)]

    def fits_on_unseen_cards(self) -> bool:
        """Returns whether all that is on no card would fit on the cards that are listed but that no exporter shows."""
        unseen = self._whole_gpus - self._known_cards
        return not self.at_handover and sum(self._placement.without_card.values()) <= unseen + NEGLIGIBLE_SHARE

    def _read_labels(self) -> list[Workload]:
        """Notes who is named where, and returns the workloads whose labels also give their quantity."""
        # Some of a pod's series carry its uid and others do not.
        named = self._snapshot.named
        needed = not all(one.by_request for one in named)
        with_uid = {(n.device, n.workload[:2]): n.workload for n in named if n.workload.uid} if needed else {}
        by_label = {}
        for device, workload, replica, by_request in named:
            if allocation := self._allocations.get(device):
                workload = workload if workload.uid or by_request else with_uid.get((device, workload[:2]), workload)
                replicas = self._replicas_on.setdefault(workload, {}).setdefault(allocation, set())
                replicas.add(replica)
                if len(replicas) > 1:
                    replicas.discard("")
                if not by_request:
                    by_label[workload] = True
        requesting = {holding.workload for holding in self._snapshot.holdings}
        return [workload for workload in by_label if workload not in requesting]

    def _place_by_label(self, holding: Holding) -> list[tuple[str, float]]:
        """Places a holding on the devices that labels name.

        Returns the units of each resource that are left (rule 7).
        """
        named = self._replicas_on.get(holding.workload, {})
        unused, unplaced = list(named), []
        for resource, left in _slices_first(holding.requests):
            fitting = [allocation for allocation in unused if self._has_size_of(allocation, resource)]
            if len(fitting) > left:
                fitting.sort(key=lambda allocation: (self._holders_named(allocation), -self._busy(allocation.device)))
            is_counted = holding.counted and not self._may_be_shared(resource)
            # With no count of the node's units, two pods on one device are the only sign of time-slicing.
            is_exclusive = is_counted and bool(self._snapshot.state.units or holding.workload.scheduler)
            for again in (False, True):
                for allocation in fitting if left > 0 else ():
                    unit = self._unit_on(allocation, resource)
                    # An exporter names a pod once on a device, however many of its replicas the pod has.
                    count = min(
                        left, int(allocation.room / unit + NEGLIGIBLE_SHARE) if again else len(named[allocation])
                    )
                    if is_exclusive and count * unit > allocation.room + NEGLIGIBLE_SHARE:
                        count = allocation.room / unit
                    if count > NEGLIGIBLE_SHARE:
                        self._claim(allocation, holding.workload, count * unit, is_counted)
                        left -= count
            unused = [allocation for allocation in unused if holding.workload not in allocation.claims]
            if left > NEGLIGIBLE_SHARE:
                unplaced.append((resource, left))
        return unplaced

    def _place_as_expected(self, holding: Holding, resource: str, left: float) -> float:
        """Keeps a workload on its own devices just before and after labels name it. Returns the units still left."""
        workload, is_shared = holding.workload, self._may_be_shared(resource)
        devices = (one.device for one in self._snapshot.expected if one.workload == workload)
        allocations = [self._allocations[device] for device in dict.fromkeys(devices) if device in self._allocations]
        # A pod that is leaving may still be named on a device that its successor has taken.
        allocations += [
            allocation
            for allocation in self._replicas_on.get(workload, ())
            if holding.fading and allocation not in allocations
        ]
        allocations = [
            allocation
            for allocation in allocations
            if workload not in allocation.claims and self._has_size_of(allocation, resource)
        ]
        for allocation in sorted(allocations, key=lambda allocation: bool(allocation.claims)):
            unit, count = self._unit_on(allocation, resource), min(left, 1.0)
            if count <= NEGLIGIBLE_SHARE:
                break
            if count * unit <= allocation.room + NEGLIGIBLE_SHARE:
                self._claim(allocation, workload, count * unit, holding.counted and not is_shared)
                allocation.unlabelled |= {workload}
            elif is_shared:
                continue
            else:
                # Any other card would be one that it never had.
                self.at_handover.update([workload, *allocation.claims])
                self._placement.add_without_card(workload, count * unit)
            left -= count
        return left

    def _claim(self, allocation: DeviceAllocation, workload: Workload, amount: float, is_counted: bool) -> None:
        allocation.claim(workload, amount)
        if is_counted:
            self._counted_allocations.add(allocation)

    def _records_fill_node(self, holdings: list[Holding]) -> bool:
        """Returns whether the records leave no room for a workload that only labels name."""
        if self._snapshot.state.time_sliced and self._replicas("", "gpu_shared") == 1:
            # A replica's size is not known.
            return False
        held = self._in_parts + sum(self._size_of(holding) for holding in holdings if holding.counted)
        return held >= max(self._known_cards, self._whole_gpus) - NEGLIGIBLE_SHARE

    def _place_without_record(self, workloads: list[Workload]) -> None:
        """Gives each workload that only labels name the devices or replicas on which they name it (rule 9)."""
        claims: dict[DeviceAllocation, dict[Workload, float]] = {}
        for workload in workloads:
            for allocation, replicas in self._replicas_on[workload].items():
                count = self._replicas(allocation.device.profile, "_shared" if any(replicas) else "")
                claims.setdefault(allocation, {})[workload] = allocation.share * min(1.0, len(replicas) / count)
        for allocation, amounts in claims.items():
            scale = (
                min(1.0, allocation.room / sum(amounts.values())) if allocation in self._counted_allocations else 1.0
            )
            for workload, amount in amounts.items() if scale > NEGLIGIBLE_SHARE else ():
                allocation.claim(workload, amount * scale)

    def _place_by_node(self, profile: str, resource: str, wants: list[UnplacedHolding]) -> None:
        """Places what no label has placed on the node's unclaimed devices, the busiest first (rule 10)."""
        total = sum(want.amount for want in wants)
        suitable = [allocation for allocation in self._allocations.values() if self._suits(allocation, profile)]
        with_room = [allocation for allocation in suitable if allocation.room > NEGLIGIBLE_SHARE]
        if len(with_room) > 1 and sum(allocation.room for allocation in with_room) > total + NEGLIGIBLE_SHARE:
            labels_work = all(want.has_label for want in wants)
            with_room.sort(key=lambda allocation: self._preference(allocation, profile, labels_work))
            # A whole card cannot be one of which others have fractions.
            if resource:
                with_room.sort(key=lambda allocation: allocation in self._divided and not allocation.sliced)
        taken = take_in_order([(allocation, allocation.room) for allocation in with_room], total)
        left = total - sum(amount for _, amount in taken)
        # Replicas that exceed their devices are scaled down, unless the node has cards that no exporter shows.
        if left > NEGLIGIBLE_SHARE and suitable and self._is_shared(resource) and self._whole_gpus <= self._known_cards:
            taken += [(allocation, left / len(suitable)) for allocation in suitable]
            left = 0.0
        share_out(taken, wants)
        for allocation, _ in taken:
            allocation.scale_to_fit()
        for want in wants:
            self._placement.add_without_card(want.workload, left * want.amount / total)

    def _mark_unmeasured_at_handover(self) -> None:
        """Marks a new holder as unmeasured while its device's reading still names the previous holder."""
        snapshot = self._snapshot
        if not (snapshot.expected or snapshot.vacated):
            return
        expected = {(one.device, one.workload) for one in snapshot.expected}
        displaced = {
            allocation
            for name, allocations in self._replicas_on.items()
            for allocation in allocations
            if name not in allocation.claims
        }
        for device, allocation in self._allocations.items():
            if device in snapshot.vacated:
                allocation.unmeasured = allocation.unlabelled
            elif device in snapshot.mislabelled or allocation in displaced:
                allocation.unmeasured = frozenset(one for one in allocation.unlabelled if (device, one) in expected)

    def _mark_unhealthy(self) -> None:
        """Marks room as unhealthy, on silent devices first.

        The device plugin says how many are unhealthy, and not which.
        """
        state = self._snapshot.state
        for resource, total, unhealthy in state.units:
            if not unhealthy:
                continue
            # A card that has fallen off the bus may never have been seen.
            unit = max(self._whole_gpus, self._known_cards) / total if state.is_divided else self._unit(resource)
            amount = unhealthy * unit - max(0.0, self._whole_gpus - self._known_cards)
            profile = profile_in(resource) or self._plain_profile
            allocations = [allocation for allocation in self._allocations.values() if self._suits(allocation, profile)]
            allocations.sort(key=lambda allocation: (allocation.seen, bool(allocation.claims)))
            for allocation, part in take_in_order(
                [(allocation, allocation.room - allocation.unhealthy) for allocation in allocations], amount
            ):
                allocation.unhealthy += part

    @cached_property
    def _known_cards(self) -> int:
        """The number of cards that have a device to place holders on."""
        return len({device.card for device in self._allocations})

    @cached_property
    def _whole_gpus(self) -> float:
        """The cards' worth that the scheduler says the node has, or 0 if it does not say."""
        return self._snapshot.state.whole_gpus(self._cards, self._snapshot.slice_counts) or 0.0

    def _share(self, profile: str, gpu_model: str = "") -> float:
        model = gpu_model or self._placement.gpu_model
        return slice_share(profile, model, self._snapshot.slice_counts) if profile else 1.0

    def _unit(self, resource: str) -> float:
        """Returns the part of a card that one unit of a resource is."""
        profile = profile_in(resource)
        return self._share(profile or self._plain_profile) / self._replicas(profile, resource)

    def _unit_on(self, allocation: DeviceAllocation, resource: str) -> float:
        """Returns the part of a card that one unit of a resource is, on a particular device."""
        profile = profile_in(resource)
        return min(self._share(profile), allocation.share) / self._replicas(profile, resource)

    def _size_of(self, holding: Holding) -> float:
        return sum(count * self._unit(resource) for resource, count in holding.requests)

    def _has_size_of(self, allocation: DeviceAllocation, resource: str) -> bool:
        profile = profile_in(resource)
        return (
            not (profile and allocation.device.slice_id)
            or abs(allocation.share - self._share(profile)) < NEGLIGIBLE_SHARE
        )

    def _suits(self, allocation: DeviceAllocation, profile: str) -> bool:
        """Returns whether a device can take a request for this slice profile, or with no profile for whole cards."""
        if not profile:
            return not allocation.sliced
        if allocation.device.slice_id:
            return abs(allocation.share - self._share(profile, allocation.card.gpu_model)) < NEGLIGIBLE_SHARE
        return allocation.sliced or not any(other.sliced for other in self._allocations.values())

    def _preference(
        self, allocation: DeviceAllocation, profile: str, labels_work: bool
    ) -> tuple[bool, bool, int, float]:
        """Returns a sort key that puts busy devices before silent ones, and silent ones before idle ones.

        Where labels work, a device that was seen and is not named is probably free, so silent ones come first. A device
        that has just been vacated only looks busy, so it comes last.
        """
        busy = self._busy(allocation.device) if allocation.seen else 0.0
        rank_if_silent = 0 if labels_work else 2
        rank_if_seen = 1 if busy > ACTIVE_ABOVE else 3
        rank = rank_if_seen if allocation.seen else rank_if_silent
        return bool(profile) != allocation.sliced, allocation.device in self._snapshot.vacated, rank, -busy

    def _holders_named(self, allocation: DeviceAllocation) -> int:
        return sum(allocation in allocations for allocations in self._replicas_on.values())

    def _is_shared(self, resource: str) -> bool:
        state = self._snapshot.state
        return resource.endswith("_shared") or (state.time_sliced and not state.renames_shared)

    def _may_be_shared(self, resource: str) -> bool:
        return self._is_shared(resource) or self._replicas(profile_in(resource), resource) > 1

    def _replicas(self, profile: str, resource: str) -> float:
        """Returns the replicas per device of this resource: 1 if it is not time-sliced, or if that is unknown."""
        if (profile, resource) not in self._replicas_of:
            self._replicas_of[profile, resource] = self._count_replicas(profile, resource)
        return self._replicas_of[profile, resource]

    def _count_replicas(self, profile: str, resource: str) -> float:
        """Takes the replicas per device from a node label, or else from the units advertised per device (rule 11)."""
        state = self._snapshot.state
        labelled = dict(state.replicas)
        if profile and (profile != self._plain_profile or profile_in(resource)):
            return labelled.get(profile, 1)
        if state.renames_shared and not resource.endswith("_shared"):
            return 1
        if "" in labelled:
            return labelled[""]
        devices = state.devices
        if not devices and (self._is_shared(resource) or self._several_named_on_a_device()):
            devices = self._plain_devices()
        return max(1.0, state.advertised / devices) if devices else 1

    def _plain_devices(self) -> int:
        """Returns how many devices the node's plain resource stands for."""
        if not self._plain_profile:
            if not self._allocations:
                return len(self._cards)
            return sum(not allocation.sliced for allocation in self._allocations.values())
        if self._allocations and all(allocation.seen for allocation in self._allocations.values()):
            return len(self._allocations)
        # A silent card hides how many slices it has.
        return len(self._cards) * int(1 / self._share(self._plain_profile) + NEGLIGIBLE_SHARE)

    def _several_named_on_a_device(self) -> bool:
        allocations = [allocation for allocations in self._replicas_on.values() for allocation in allocations]
        return len(allocations) > len(set(allocations))

    def _find_plain_profile(self) -> str:
        """Returns the slice profile of a unit of `nvidia.com/gpu` if every card is partitioned, and otherwise ""."""
        if profile := self._snapshot.state.profile:
            return profile
        cards = [allocation.card for allocation in self._allocations.values()] or self._cards
        return min([card.profile for card in cards], default="")


@lru_cache(maxsize=1024)
def _slices_first(requests: Requests) -> Requests:
    """Puts the requests for a particular slice first, as a plain request can stand for any device."""
    return tuple(sorted(requests, key=lambda request: not profile_in(request[0])))
