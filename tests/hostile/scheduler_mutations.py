"""What goes wrong at sites with KAI, HAMi, Volcano or Kueue in particular.

Each mutation takes the dice and a site, and returns what it did and the site's new files.
"""

from dataclasses import replace

from tests.hostile.files import KUBE_STATE, SCHEDULER, change_labels
from tests.hostile.scope import Scope, draw_middle, draw_scope, edit_samples

_OLD_GAUGES = {
    "hami_vgpu_memory_allocated_bytes": "vGPUMemoryAllocated",
    "hami_vgpu_core_allocated_ratio": "vGPUCoreAllocated",
    "hami_gpu_memory_limit_bytes": "GPUDeviceMemoryLimit",
    "hami_container_device_utilization_ratio": "Device_utilization_desc_of_container",
}
_OLD_LABELS = {
    "namespace": "podnamespace",
    "pod": "podname",
    "container": "ctrname",
    "container_index": "containeridx",
    "device_uuid": "deviceuuid",
    "device_index": "deviceidx",
    "device_type": "devicetype",
    "vdevice_index": "vdeviceid",
}
_ALLOWLISTS = (
    ("kube_pod_annotations",),
    ("kube_pod_labels", "kube_node_labels"),
    ("kube_pod_annotations", "kube_pod_labels", "kube_node_labels"),
)


def _edit(site, source, change, scope=None):
    scope = scope or Scope(site.start_ms, site.end_ms)
    return [edit_samples(file, scope, change) if file.source == source else file for file in site.files]


def _kube_labels(site):
    return [one.labels for file in site.files if file.source == KUBE_STATE for one in file.series]


def _without_allowlist(dice, site, scope):
    metrics = dice.choice(_ALLOWLISTS)
    files = _edit(site, KUBE_STATE, lambda one: [] if one.labels["__name__"] in metrics else [one], scope)
    return f"no {', '.join(metrics)} {scope}", files


def allowlist_missing(dice, site):
    return _without_allowlist(dice, site, Scope(site.start_ms, site.end_ms))


def allowlist_late(dice, site):
    return _without_allowlist(dice, site, Scope(site.start_ms, dice.choice(draw_middle(dice, site))))


def allowlist_short(dice, site):
    """The allowlist lacks one name, which is drawn from some series that has such names."""
    listed = ([name for name in labels if name.startswith(("label_", "annotation_"))] for labels in _kube_labels(site))
    name = dice.choice(dice.choice([names for names in listed if names]))
    return f"without {name}", _edit(site, KUBE_STATE, lambda one: [change_labels(one, {name: None})])


def gauges_absent(dice, site):
    scope = draw_scope(dice, site)
    return str(scope), _edit(site, SCHEDULER, lambda one: [], scope)


def gauges_under_old_names(dice, site):
    """HAMi is from before release 2.9 for some of the time, or gives both names."""
    scope, both = draw_scope(dice, site), dice.random() < 0.3

    def rename(one):
        name = _OLD_GAUGES[one.labels["__name__"]]
        old = _OLD_LABELS | {"node": "nodeid" if name == "GPUDeviceMemoryLimit" else "nodename"}
        labels = {old.get(label, label): value for label, value in one.labels.items()} | {"__name__": name}
        return [replace(one, labels=labels), *([one] if both else [])]

    return f"{scope}{', beside the new' if both else ''}", _edit(site, SCHEDULER, rename, scope)


def gauges_relabelled(dice, site):
    """The scheduler is scraped without honorLabels, so `namespace` and `pod` are its own."""

    def relabel(one):
        kept = {f"exported_{name}": one.labels.get(name) for name in ("namespace", "pod")}
        return [change_labels(one, kept | {"namespace": "kube-system", "pod": "scheduler-0"})]

    return "without honorLabels", _edit(site, SCHEDULER, relabel)


def follower_replicas(dice, site):
    """A second replica of the scheduler is scraped. Kueue's says that it follows, and its figures are stale."""

    def follow(one):
        copy = change_labels(one, {"instance": "10.127.0.10:8080"})
        if "replica_role" in one.labels:
            copy = replace(change_labels(copy, {"replica_role": "follower"}), values=one.values[::-1])
        return [one, copy]

    return "of the scheduler", _edit(site, SCHEDULER, follow)


def malformed_fraction(dice, site):
    text = dice.choice(["0,5", "50%", "half", "1.5", "-0.5", "0", "1/2", "NaN"])
    uids = sorted({labels["uid"] for labels in _kube_labels(site) if "annotation_gpu_fraction" in labels})
    spoiled = dice.sample(uids, min(3, len(uids)))

    def spoil(one):
        is_spoiled = "annotation_gpu_fraction" in one.labels and one.labels["uid"] in spoiled
        return [change_labels(one, {"annotation_gpu_fraction": text}) if is_spoiled else one]

    return f"{len(spoiled)} pods ask for {text}", _edit(site, KUBE_STATE, spoil)


def reservation_without_group(dice, site):
    lost = dict.fromkeys(["label_runai_gpu_group", "annotation_run_ai_reserve_for_gpu_index"][: dice.choice([1, 2])])

    def strip(one):
        return [change_labels(one, lost) if one.labels.get("pod", "").startswith("gpu-reservation") else one]

    return f"no {', '.join(lost)}", _edit(site, KUBE_STATE, strip)


_FRACTIONAL = ("kai", "hami", "volcano")
# Each mutation is listed with the schedulers that it can happen to.
SCHEDULERS_OF = {
    allowlist_missing: _FRACTIONAL,
    allowlist_late: _FRACTIONAL,
    allowlist_short: _FRACTIONAL,
    gauges_absent: (*_FRACTIONAL, "kueue"),
    gauges_under_old_names: ("hami",),
    gauges_relabelled: ("hami", "volcano", "kueue"),
    follower_replicas: ("hami", "volcano", "kueue"),
    malformed_fraction: ("kai",),
    reservation_without_group: ("kai",),
}
