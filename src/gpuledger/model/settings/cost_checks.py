"""Finds the assets and the prices of cloud nodes that the settings alone show to be for the same nodes."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from gpuledger.core.globs import globs_in, includes
from gpuledger.core.hostlist import expand, short_name
from gpuledger.core.times import overlap_ms
from gpuledger.model.settings.overlaps import days_of, find_shadowed
from gpuledger.model.settings.rate_order import cloud_order
from gpuledger.model.settings.sections.costs import Asset, CloudNode
from gpuledger.model.settings.types import Match

# Each pair of assets on one node is compared. Past this many, an overlap is left to show in the usage.
_MOST_COMPARED = 200


def find_overlapping_assets(assets: Sequence[Asset]) -> Iterator[tuple[int, int, str | None]]:
    """Yields the positions of each two assets that surely cover the same GPUs at once, with a node that they share.

    Assets that overlap only through the labels that some node happens to have are found when a month is priced.
    """
    on_node: dict[str, list[int]] = {}
    for position, asset in enumerate(assets):
        for node in dict.fromkeys(map(short_name, expand(asset.nodes))) if asset.nodes else ():
            on_node.setdefault(node, []).append(position)
    unlisted = [position for position, asset in enumerate(assets) if not asset.nodes][:_MOST_COMPARED]
    shared: dict[tuple[int, int], str | None] = {}
    for positions, node in {tuple(own): node for node, own in reversed(on_node.items())}.items():
        shared |= dict.fromkeys(combinations(positions[:_MOST_COMPARED], 2), node)
    for one in unlisted:
        shared |= {(min(one, other), max(one, other)): None for other in range(len(assets)) if other != one}
    for (first, second), shared_node in sorted(shared.items()):
        pair = assets[first], assets[second]
        if overlap_ms(*map(days_of, pair)) and (_includes(*pair) or _includes(*reversed(pair))):
            yield first, second, shared_node


def find_beaten_cloud_prices(entries: Sequence[CloudNode]) -> Iterator[tuple[int, list[int]]]:
    """Yields the position of each entry that never applies, with those of the entries that always win over it."""
    order = cloud_order(entries)
    tried = [entries[position] for position in order]
    conditions = [(one, _conditions(one) | ({"nodes": [*expand(one.nodes)]} if one.nodes else {})) for one in tried]
    for beaten, winners in find_shadowed(conditions):
        yield order[beaten], sorted(order[winner] for winner in winners)


def _includes(wide: Asset, narrow: Asset) -> bool:
    """Tells whether `wide` takes all that `narrow` does, on any node that both of their host lists allow."""
    if wide.nodes and not narrow.nodes and _conditions(narrow):
        return False
    own = _conditions(narrow)
    return all(
        key in own and all(any(includes(glob, other) for glob in globs_in(globs)) for other in globs_in(own[key]))
        for key, globs in _conditions(wide).items()
    )


def _conditions(entry: Asset | CloudNode) -> Match:
    model = entry.gpu_model if isinstance(entry, Asset) else None
    beside = {"cluster": entry.cluster, "gpu_model": model and model.lower()}
    return entry.match | {key: glob for key, glob in beside.items() if glob}
