"""Chooses which axis of each node to cut, and then where: once per layer and axis."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import gcd, lcm

from rowsplit_partition.chunks import Range, cover, cut, imbalance, line_granule
from rowsplit_partition.graph import Axis, Graph, Node, Value, ValueKind
from rowsplit_partition.plan import Mode, PlanRequest, Task

COARSEST = 1.15
"""A summed axis is cut only if its blocks slow the slowest session by no more than this factor."""


@dataclass(eq=False)
class _Cut:
    """The cut of one root axis that the nodes of a layer share."""

    axis: Axis
    group: tuple[int, ...]
    granule: int = 1
    unbroken: int = 1
    """The run of units that one unit of a coarser axis serves; breaking it repeats that unit."""
    weight_bytes: int = 0
    ranges: dict[int, Range] = field(default_factory=dict)
    _parts: dict[int, dict[int, Range]] = field(default_factory=dict)

    def parts(self, axis: Axis) -> dict[int, Range]:
        """The units of `axis`, which has this root, for each rank that has any."""
        if axis.size not in self._parts:
            self._parts[axis.size] = {
                r: cover(part, self.axis, axis) for r, part in self.ranges.items() if part
            }
        return self._parts[axis.size]


def choose_tasks(
    graph: Graph, request: PlanRequest, groups: Mapping[Node, tuple[int, ...]], lead: int
) -> tuple[list[Task], list[str]]:
    """A task for each node, and a note for each fallback."""
    chooser = _AxisChooser(graph, request)
    choices = [chooser.choose(node, groups[node]) for node in graph.nodes]
    owed: dict[tuple[tuple[int, ...], str], dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for shared in (shared for shared in chooser.cuts.values() if not shared.ranges):
        # Rounding is carried per axis: making up for heads with FFN rows would unbalance both ops.
        _settle(shared, request, owed[shared.group, shared.axis.name])

    tasks = []
    for node, choice in zip(graph.nodes, choices, strict=True):
        if choice is None:
            ranks = (lead,) if node.signature.alone else request.active(groups[node])
            tasks.append(Task(node, None, dict.fromkeys(ranks, Range(0, node.output.axes[0].size))))
        else:
            axis, shared = choice
            tasks.append(Task(node, axis, shared.parts(axis)))
    return tasks, list(dict.fromkeys(chooser.notes))


class _AxisChooser:
    """Visits the nodes in order, and picks for each the axis to cut and the cut that it joins."""

    def __init__(self, graph: Graph, request: PlanRequest) -> None:
        self.graph, self.request = graph, request
        self.cuts: dict[tuple[tuple[int, ...], int | None, tuple[str, int]], _Cut] = {}
        self.split_by: dict[Value, _Cut] = {}
        self.notes: list[str] = []

    def choose(self, node: Node, group: tuple[int, ...]) -> tuple[Axis, _Cut] | None:
        signature = node.signature
        if len(self.request.active(group)) == 1:
            return None
        if signature.alone:
            self.notes.append(f"{node.op} runs on one session: {signature.alone}")
            return None
        if signature.summed is not None:
            shared = self._summed_cut(node, signature.summed, group)
            if shared is not None:
                return self._join(node, signature.summed, signature.summed_granule, shared)
        if signature.free is None:
            return None
        if signature.shares:
            shared = self._cut_for(node, signature.free, group)
            pairs = zip(self.request.active(group), signature.shares, strict=True)
            shared.ranges = {rank: Range(n, n + 1) for n, rank in enumerate(r for r, share in pairs if share)}
            return self._join(node, signature.free, 1, shared)
        shared = self._followed(node, signature.free, group)
        if shared is None and self._is_worth_cutting(node, signature.free):
            shared = self._cut_for(node, signature.free, group)
        return None if shared is None else self._join(node, signature.free, signature.free_granule, shared)

    def _is_worth_cutting(self, node: Node, axis: Axis) -> bool:
        """Matrices and state are shared out; an op with only a vector of weights goes where its input is."""
        bulky = [value for value in node.held if len(value.axes) > 1]
        return self.graph.layers == 0 or any(value.axis_under(axis) for value in bulky)

    def _summed_cut(self, node: Node, axis: Axis, group: tuple[int, ...]) -> _Cut | None:
        if node.signature.free is None:
            return self._cut_for(node, axis, group)
        shared = self._followed(node, axis, group) if self.request.mode is Mode.TENSOR else None
        if shared is None:
            return None
        ratio = [self.request.ratio[rank] for rank in group]
        fine = _granule(shared, len(self.request.active(group)))
        coarse = lcm(fine, node.signature.summed_granule * axis.fan_out)
        size = shared.axis.size
        if coarse != fine and imbalance(size, coarse, ratio) > COARSEST * imbalance(size, fine, ratio):
            self.notes.append(
                f"{node.output.name.rpartition('.')[2]} is cut by rows: its weight blocks span {coarse} of "
                f"the {shared.axis.size} units of {shared.axis.name}, too coarse for this ratio"
            )
            return None
        return shared

    def _followed(self, node: Node, axis: Axis, group: tuple[int, ...]) -> _Cut | None:
        """The cut that the newest input already has along `axis`, which costs no transfer to keep."""
        for value in reversed(node.inputs):
            shared = self.split_by.get(value)
            if shared is not None and shared.group == group and value.axis_under(axis):
                return shared
        return None

    def _cut_for(self, node: Node, axis: Axis, group: tuple[int, ...]) -> _Cut:
        # Both ends of the model share a key, so that tied embeddings are cut alike and held once.
        layer = node.layer if 0 <= node.layer < self.graph.layers else None
        key = group, layer, axis.root_key
        return self.cuts.get(key) or self.cuts.setdefault(key, _Cut(axis.root, group))

    def _join(self, node: Node, axis: Axis, granule: int, shared: _Cut) -> tuple[Axis, _Cut]:
        output = node.output
        if output.axis_under(axis):
            self.split_by[output] = shared
            granule = lcm(granule, line_granule(output.size_bytes // axis.size, self.request.line_bytes))
        # A granule of one on a coarse axis constrains nothing, since a unit that is not summed can repeat.
        is_binding = granule > 1 or axis == node.signature.summed
        shared.granule = lcm(shared.granule, granule * axis.fan_out if is_binding else 1)
        shared.unbroken = lcm(shared.unbroken, axis.fan_out)
        weights = [value for value in node.held if value.kind is ValueKind.WEIGHT and value.axis_under(axis)]
        shared.weight_bytes += sum(value.size_bytes for value in weights)
        for value in node.inputs:
            # An input that had another cut is gathered for this node, and is whole from here on.
            if self.split_by.get(value, shared) is not shared or not value.axis_under(axis):
                self.split_by.pop(value, None)
        return axis, shared


def _granule(shared: _Cut, sessions: int) -> int:
    whole = lcm(shared.granule, shared.unbroken)
    if -(-shared.axis.size // whole) >= sessions:
        return whole
    # There are fewer coarse units (KV heads) than sessions, so cut inside them, as evenly as possible.
    even = gcd(shared.unbroken, shared.axis.size // sessions) if shared.axis.size % sessions == 0 else 1
    return lcm(shared.granule, even)


def _settle(shared: _Cut, request: PlanRequest, owed_bytes: dict[int, float]) -> None:
    ratio = [request.ratio[rank] for rank in shared.group]
    size = shared.axis.size
    unit_bytes = max(shared.weight_bytes, size) / size
    owed = [owed_bytes[rank] / unit_bytes for rank in shared.group]
    parts = cut(size, _granule(shared, len(request.active(shared.group))), ratio, owed)
    for rank, share, part in zip(shared.group, ratio, parts, strict=True):
        shared.ranges[rank] = part
        owed_bytes[rank] += (size * share / sum(ratio) - len(part)) * unit_bytes
