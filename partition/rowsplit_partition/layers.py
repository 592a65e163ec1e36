"""Shares whole layers between groups, by weight bytes. A token passes each group at most once."""

from itertools import accumulate

from rowsplit_partition.graph import Graph, Kind
from rowsplit_partition.plan import Request


def assign_layers(graph: Graph, request: Request) -> dict[int, tuple[int, ...]]:
    """The group of each layer, from -1 (what comes before the first) to `graph.layers` (after the last)."""
    groups = [group for group in request.groups if request.active(group)]
    layer_bytes = dict.fromkeys(range(-1, graph.layers + 1), 0)
    for node in graph.nodes:
        layer_bytes[node.layer] += sum(value.size_bytes for value in node.held if value.kind is Kind.WEIGHT)

    total_ratio, total_bytes = sum(request.ratio), sum(layer_bytes.values())
    shares = (sum(request.ratio[rank] for rank in group) / total_ratio for group in groups)
    edges = [total_bytes * share for share in accumulate(shares)]
    found, before = {}, 0
    for layer, size in layer_bytes.items():
        middle = before + size / 2
        found[layer] = next((g for g, edge in zip(groups, edges, strict=True) if middle <= edge), groups[-1])
        before += size
    return found
