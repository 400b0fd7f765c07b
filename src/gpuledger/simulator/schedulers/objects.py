"""What kube-state-metrics says of such a cluster, with every label and annotation of the scheduler allowed."""

from collections.abc import Iterator

from gpuledger.simulator import noise
from gpuledger.simulator.demand import Owner
from gpuledger.simulator.hardware import CARDS_PER_NODE, Node
from gpuledger.simulator.kube_state import Fact, PodObject, pod_facts
from gpuledger.simulator.schedulers.story import MODEL, Ask, Reservation, Story, Tenant
from gpuledger.simulator.spec import MINUTE

RESERVATION_NAMESPACE = "kai-resource-reservation"
_UNITS_PER_CARD = 10
_LINGERS_SECONDS = 20 * MINUTE
# These count devices, MiB, percent of the memory and percent of the cores.
_HAMI = ("nvidia_com_gpu", "nvidia_com_gpumem", "nvidia_com_gpumem_percentage", "nvidia_com_gpucores")
_VOLCANO = tuple(f"volcano_sh_vgpu_{name}" for name in ("number", "memory", "memory_percentage", "cores"))


def list_facts(story: Story) -> Iterator[Fact]:
    for node in story.cards:
        yield from _node_facts(story, node)
    for pod in story.tenants:
        yield from _tenant_facts(story, pod)
    for reservation in story.reservations:
        yield from _reservation_facts(story, reservation)
    origin, end = story.spec.clock.start_seconds, story.spec.clock.seconds
    for job in story.jobs:
        identity = {"namespace": job.namespace, "job_name": job.name}
        yield Fact("kube_job_created", identity, job.created, end, origin + job.created)
        for first, *_ in job.runs:
            # Kueue clears the start time when it suspends a Job.
            until = first.ended if first.is_preempted else end
            yield Fact("kube_job_status_start_time", identity, first.scheduled, until, origin + first.scheduled)


def _node_facts(story: Story, node: str) -> Iterator[Fact]:
    end, units = story.spec.clock.seconds, CARDS_PER_NODE * _UNITS_PER_CARD
    labels = {
        "label_nvidia_com_gpu_product": MODEL.name.replace(" ", "-"),
        "label_nvidia_com_gpu_count": str(CARDS_PER_NODE),
        "label_nvidia_com_gpu_memory": str(MODEL.memory_mib),
    }
    yield Fact("kube_node_labels", {"node": node} | labels, 0, end)
    yield Fact("kube_node_spec_unschedulable", {"node": node}, 0, end, 0)
    advertised = {
        "hami": {"nvidia_com_gpu": units},
        "volcano": {
            "volcano_sh_vgpu_number": units,
            "volcano_sh_vgpu_memory": CARDS_PER_NODE * MODEL.memory_mib,
            "volcano_sh_vgpu_cores": CARDS_PER_NODE * 100,
        },
    }.get(story.spec.scheduler, {"nvidia_com_gpu": CARDS_PER_NODE})
    for resource, amount in ({"cpu": 192} | advertised).items():
        described = {"node": node, "resource": resource, "unit": "core" if resource == "cpu" else "integer"}
        yield Fact("kube_node_status_capacity", described, 0, end, amount)
        yield Fact("kube_node_status_allocatable", described, 0, end, amount)


def _requests(story: Story, ask: Ask) -> dict[str, int]:
    if story.spec.scheduler in ("kai", "kueue"):
        return {"nvidia_com_gpu": ask.cards} if ask.is_whole else {}
    names = _HAMI if story.spec.scheduler == "hami" else _VOLCANO
    amounts = ask.cards, ask.memory_mib, ask.memory_percent, ask.cores_percent
    return {name: amount for name, amount in zip(names, amounts, strict=True) if amount}


def _submitted_metadata(story: Story, pod: Tenant) -> dict[str, str]:
    """Returns the labels and annotations that a pod has from its creation."""
    metadata = {"label_team": pod.namespace}
    if story.spec.scheduler == "kueue":
        metadata["label_kueue_x_k8s_io_cluster_queue_name"] = pod.namespace
        metadata["label_kueue_x_k8s_io_local_queue_name"] = "default"
    elif story.spec.scheduler == "volcano":
        metadata["annotation_scheduling_volcano_sh_queue_name"] = pod.namespace
    elif story.spec.scheduler == "kai":
        metadata["label_kai_scheduler_queue"] = pod.namespace
        if pod.ask.memory_percent:
            metadata["annotation_gpu_fraction"] = str(pod.ask.memory_percent / 100)
        if pod.ask.memory_mib:
            metadata["annotation_gpu_memory"] = str(pod.ask.memory_mib)
        if pod.ask.cards > 1 and not pod.ask.is_whole:
            metadata["annotation_gpu_fraction_num_devices"] = str(pod.ask.cards)
    return metadata


def _bound_metadata(story: Story, pod: Tenant) -> dict[str, str]:
    """Returns the labels and annotations that the scheduler adds when it binds a pod."""
    devices = "".join(f"{card.uuid},NVIDIA,{pod.ask.given_mib},{pod.ask.cores_percent}:" for card in pod.cards)
    if story.spec.scheduler == "hami":
        return {"annotation_hami_io_vgpu_devices_allocated": f"{devices};"}
    if story.spec.scheduler == "volcano":
        return {"annotation_volcano_sh_vgpu_ids_new": devices}
    groups = [one.group for one in story.reservations if one.card in pod.cards and one.start <= pod.scheduled < one.end]
    if len(groups) == 1:
        return {"label_runai_gpu_group": groups[0]}
    return {f"label_runai_gpu_group_{group.replace('-', '_')}": group for group in groups}


def _tenant_facts(story: Story, pod: Tenant) -> Iterator[Fact]:
    requests = [(name, "integer", float(amount)) for name, amount in _requests(story, pod.ask).items()]
    described = PodObject(
        identity={"namespace": pod.namespace, "pod": pod.name, "uid": pod.uid},
        labels={},
        owner=Owner("Job", pod.job),
        priority_class="batch",
        container="main",
        requests=(*requests, ("cpu", "core", 4)),
        node=_node_named(story, pod.cards[0].node) if pod.cards else None,
        created=pod.created,
        scheduled=pod.scheduled,
        ended=pod.ended,
        removed=pod.ended if pod.is_preempted else pod.ended + _LINGERS_SECONDS,
        outcome="Deleted" if pod.is_preempted else "Succeeded",
    )
    yield from _facts_with_metadata(story, described, _submitted_metadata(story, pod), _bound_metadata(story, pod))


def _reservation_facts(story: Story, reservation: Reservation) -> Iterator[Fact]:
    described = PodObject(
        identity={"namespace": RESERVATION_NAMESPACE, "pod": reservation.name, "uid": noise.uid(reservation.name)},
        labels={},
        owner=Owner("", ""),
        priority_class="",
        container="resource-reservation",
        requests=(("nvidia_com_gpu", "integer", 1),),
        node=_node_named(story, reservation.card.node),
        created=reservation.start,
        scheduled=reservation.start,
        ended=reservation.end,
        removed=reservation.end,
        outcome="Deleted",
    )
    bound = {
        "label_runai_gpu_group": reservation.group,
        "annotation_run_ai_reserve_for_gpu_index": reservation.card.uuid,
    }
    yield from _facts_with_metadata(story, described, {}, bound)


def _node_named(story: Story, name: str) -> Node:
    return Node(list(story.cards).index(name), name, ())


def _facts_with_metadata(
    story: Story, pod: PodObject, submitted: dict[str, str], bound: dict[str, str]
) -> Iterator[Fact]:
    yield from (fact for fact in pod_facts(pod, story.spec.clock.start_seconds) if fact.metric != "kube_pod_labels")
    stages = (submitted, pod.created, pod.scheduled), (submitted | bound, pod.scheduled, pod.removed)
    for metric, prefix in (("kube_pod_labels", "label_"), ("kube_pod_annotations", "annotation_")):
        for metadata, start, end in stages:
            own = {name: value for name, value in metadata.items() if name.startswith(prefix)}
            yield Fact(metric, pod.identity | own, start, end)
