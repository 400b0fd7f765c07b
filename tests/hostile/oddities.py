"""Healthy sites that look odd. Each must be billed right, with no break at all."""

from dataclasses import replace
from functools import partial

from tests.hostile.files import EXPORTER, SACCT, change_labels, keep_samples
from tests.hostile.mutations import draw_mutated_scheduler_site
from tests.hostile.scope import Scope, draw_middle, edit_samples
from tests.hostile.sites import MONTH_START, draw_kubernetes_site, draw_scheduler_site, draw_site


def _describe(site, what, **changes):
    return replace(site, description=f"{site.description}; {what}", **changes)


def _edit_exporter(site, scope, change):
    return tuple(edit_samples(file, scope, change) if file.source == EXPORTER else file for file in site.files)


def unmutated(dice):
    return draw_site(dice)


def first_partial_month(dice):
    return _describe(draw_site(dice), "the whole month is billed", billed_from_ms=int(MONTH_START.timestamp() * 1000))


def scale_to_zero(dice):
    """One GPU node or all of them leave with their pods, and may come back. kube-state-metrics keeps answering."""
    site = draw_kubernetes_site(dice, kube_state=True)
    left_ms, back_ms = draw_middle(dice, site)
    # A pod that is sampled only once has no interval of its own, so no reader could tell how long it stayed.
    while any(left_ms - 2 * site.scrape_ms < held.start_ms < left_ms for held in site.holdings):
        left_ms, back_ms = draw_middle(dice, site)
    back_ms = dice.choice([back_ms, site.end_ms])
    nodes = dice.choice([site.nodes, site.nodes[:1]])
    # A pod that was there before its node came back never returns.
    ended = {held.scheduler_id for held in site.holdings if held.node in nodes and held.start_ms <= back_ms}
    holdings = [
        replace(held, end_ms=min(held.end_ms, left_ms)) if held.scheduler_id in ended else held
        for held in site.holdings
    ]
    lives = [held for held in site.holdings if held.scheduler_id in ended]
    files = site.files
    for node in nodes:
        files = [edit_samples(file, Scope(left_ms, back_ms, node), lambda one: []) for file in files]
    after = Scope(left_ms, site.end_ms)
    files = [
        _idle_devices(file, after, lives)
        if file.source == EXPORTER
        else edit_samples(file, after, lambda one: [] if one.labels.get("uid") in ended else [one])
        for file in files
    ]
    return _describe(
        site,
        f"{', '.join(nodes)} scaled away {Scope(left_ms, back_ms)}",
        files=tuple(file for file in files if file.series),
        holdings=tuple(held for held in holdings if held.start_ms < held.end_ms),
    )


def _idle_devices(file, scope, holdings):
    """Makes the exporter show these holdings' devices idle and unnamed, where the holdings are in the scope."""
    for held in holdings:
        if held.end_ms > scope.start_ms:
            during = Scope(max(held.start_ms, scope.start_ms), held.end_ms)
            file = replace(file, series=tuple(part for one in file.series for part in _idle(one, during, held)))
    return replace(file, series=tuple(one for one in file.series if len(one.times_ms)))


def _idle(series, during, held):
    labels = series.labels
    on_device = labels["UUID"] == held.card and labels.get("GPU_I_ID") == _text(held.instance_id)
    if not on_device or labels.get("exported_pod", held.name) != held.name:
        return [series]
    inside = during.covers(series.times_ms)
    idle = keep_samples(series, inside)
    # Idle power still moves a little, or the card would look frozen.
    values = 65 + idle.values % 3 if "POWER" in labels["__name__"] else idle.values * 0
    holder = dict.fromkeys(("exported_namespace", "exported_pod", "exported_container", "vgpu"))
    return [keep_samples(series, ~inside), change_labels(replace(idle, values=values), holder)]


def _text(number):
    return None if number is None else str(number)


def node_without_exporter(dice, site=None):
    site = site or draw_site(dice, kube_state=True)
    scope = Scope(site.start_ms, site.end_ms, dice.choice(site.nodes))
    files = tuple(file for file in _edit_exporter(site, scope, lambda one: []) if file.source == SACCT or file.series)
    return _describe(site, f"{scope.node} has no exporter", files=files)


def replica_restart(dice, site=None):
    site = site or draw_kubernetes_site(dice, replicas=2)
    scope = Scope(*draw_middle(dice, site))

    def silence_one_replica(one):
        return [] if one.labels["prometheus_replica"].endswith("0") else [one]

    files = tuple(edit_samples(file, scope, silence_one_replica) for file in site.files)
    return _describe(site, f"one replica of Prometheus is down {scope}", files=files)


def replaced_card(dice):
    """A free card is taken out, and ten minutes later another is in its place."""
    while True:
        site = draw_site(dice)
        out_ms, _ = draw_middle(dice, site)
        in_ms = out_ms + 600_000
        cards = {one.labels["UUID"] for file in site.files if file.source == EXPORTER for one in file.series}
        held = {held.card for held in site.holdings if held.start_ms <= in_ms and out_ms <= held.end_ms}
        if cards - held:
            break
    card = dice.choice(sorted(cards - held))

    def swap(one):
        if one.labels["UUID"] != card:
            return [one]
        return [change_labels(keep_samples(one, one.times_ms >= in_ms), {"UUID": f"{card[:-4]}beef"})]

    files = _edit_exporter(site, Scope(out_ms, site.end_ms), swap)
    return _describe(site, f"{card} is replaced {Scope(out_ms, in_ms)}", files=files)


HEALTHY = {
    make.__name__: make
    for make in (unmutated, first_partial_month, scale_to_zero, node_without_exporter, replica_restart, replaced_card)
}
# A scheduler's gauges only add to the pods' records, and a reservation pod's group only says which card it has.
_HARMLESS = (
    "gauges_absent",
    "gauges_under_old_names",
    "gauges_relabelled",
    "follower_replicas",
    "reservation_without_group",
)
HEALTHY_WITH_SCHEDULERS = {
    "unmutated": draw_scheduler_site,
    "node_without_exporter": lambda dice: node_without_exporter(dice, draw_scheduler_site(dice)),
    "replica_restart": lambda dice: replica_restart(dice, draw_scheduler_site(dice, replicas=2)),
    **{name: partial(draw_mutated_scheduler_site, mutation=name) for name in _HARMLESS},
}
