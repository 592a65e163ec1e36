"""What makes two nodes alike, so that the planner can cost and size one of them and count the others."""

from collections.abc import Hashable

from rowsplit.ops.common.builder import Matrix
from rowsplit_partition.graph import Node, Value, ValueKind


def structure_of(node: Node) -> Hashable:
    """All of a node but the names of its values and the places of its weights in the file."""

    def form(value: Value) -> Hashable:
        source = value.source
        stored = source.format.name if isinstance(source, Matrix) else type(source).__name__
        kept = repr(source) if value.kind is ValueKind.STATE else stored
        return value.axes, value.size_bytes, value.kind, kept

    return node.op, node.section, repr(node.attributes), tuple(map(form, (*node.inputs, node.output)))
