"""Shares whole layers between groups, by weight bytes, as near to the ratio as whole layers can come.

A token passes each group once, in order, apart from a detour for each node that is pinned elsewhere.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from rowsplit_partition.graph import Graph, Node, weight_bytes_by_layer
from rowsplit_partition.plan import PlanRequest


def assign_groups(graph: Graph, request: PlanRequest) -> dict[Node, tuple[int, ...]]:
    """The group that runs each node."""
    layer_bytes = graph.layer_bytes
    if request.pinned:
        layer_bytes = weight_bytes_by_layer(node for node in graph.nodes if node not in request.pinned)
    groups = [group for group in request.groups if request.active(group)]
    shares = [sum(request.ratio[rank] for rank in group) / sum(request.ratio) for group in groups]
    layers, start = sorted(layer_bytes), 0
    of_layer: dict[int, tuple[int, ...]] = {}
    for group, stop in zip(groups, _stops([layer_bytes[layer] for layer in layers], shares), strict=True):
        of_layer |= dict.fromkeys(layers[start:stop], group)
        start = stop
    return {node: request.pinned.get(node) or of_layer[node.layer] for node in graph.nodes}


def _stops(sizes: Sequence[int], shares: Sequence[float]) -> list[int]:
    """Where each share's run of `sizes` ends, so that the worst miss, and then the sum of them, is least."""
    before = list(accumulate(sizes, initial=0))
    best: dict[int, tuple[float, float, list[int]]] = {0: (0.0, 0.0, [])}
    for number, (share, edge) in enumerate(zip(shares, accumulate(shares), strict=True)):
        near = bisect_left(before, edge * before[-1])
        stops = range(max(near - 2, 0), min(near + 2, len(before)))
        reached = {}
        for stop in stops if number < len(shares) - 1 else [len(sizes)]:
            ways = []
            for start, (worst, summed, path) in best.items():
                if start <= stop:
                    miss = abs(before[stop] - before[start] - share * before[-1])
                    ways.append((max(worst, miss), summed + miss, [*path, stop]))
            if ways:
                reached[stop] = min(ways)
        best = reached
    return best[len(sizes)][2]
