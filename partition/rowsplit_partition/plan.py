"""A plan: every node with each session's part of it, and the transfers between, in one global order."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from rowsplit_partition.chunks import LINE_BYTES, Range, cover
from rowsplit_partition.graph import Axis, Graph, Node, Value
from rowsplit_partition.placement import Collective, Partial, Placement, Replicated, Split


class Mode(Enum):
    """How a group shares a layer. Layers are shared between groups."""

    ROW = "row"
    TENSOR = "tensor"


@dataclass(frozen=True)
class PlanRequest:
    """Who takes part, and how much of the model each is to have."""

    groups: tuple[tuple[int, ...], ...]
    """The ranks of each group, in the order in which a token passes them."""
    ratio: tuple[float, ...]
    """One number per rank."""
    mode: Mode = Mode.ROW
    line_bytes: int = LINE_BYTES
    pinned: Mapping[Node, tuple[int, ...]] = field(default_factory=dict, hash=False)
    """Nodes that go to a given one of `groups`, whichever group has their layer."""

    def active(self, group: tuple[int, ...]) -> tuple[int, ...]:
        return group if all(self.ratio) else tuple(rank for rank in group if self.ratio[rank] > 0)


@dataclass(frozen=True, eq=False)
class Task:
    """A node, and the part of it that each rank runs."""

    node: Node
    axis: Axis | None
    """The axis that is cut, or None where each of the ranks runs all of the node."""
    ranges: Mapping[int, Range]
    """A range of `axis` for each rank that has work."""

    @cached_property
    def partial(self) -> bool:
        """Whether its ranks make addends that must yet be summed."""
        return self.axis is not None and self.axis == self.node.signature.summed and len(self.ranges) > 1

    def part(self, value: Value, rank: int, axis: Axis | None = None) -> Range:
        """The units of one of the value's axes, by default its first, that `rank` reads or writes."""
        axis = axis or value.axes[0]
        if self.axis is not None and self._cuts(value, axis):
            return cover(self.ranges[rank], self.axis, axis)
        return Range(0, axis.size)

    def _cuts(self, value: Value, axis: Axis) -> bool:
        under = value.axis_under(self.axis)
        return under is axis or (under is not None and under == axis)

    def share(self, rank: int) -> float:
        """The part of the node's work that `rank` does."""
        if self.axis is None:
            return 1.0
        fixed = [share for share in self.node.signature.shares if share]
        return fixed[self.ranges[rank].start] if fixed else len(self.ranges[rank]) / self.axis.size

    @cached_property
    def shares(self) -> tuple[tuple[int, float], ...]:
        """Each rank that has work, with its `share`."""
        if self.axis is None or self.node.signature.shares:
            return tuple((rank, self.share(rank)) for rank in self.ranges)
        size = self.axis.size
        return tuple([(rank, (part.stop - part.start) / size) for rank, part in self.ranges.items()])

    def parts(self, value: Value) -> Mapping[int, Range]:
        """`part` of the value's first axis, for each rank that has work."""
        axis = value.axes[0]
        if self.axis is None or not self._cuts(value, axis):
            return dict.fromkeys(self.ranges, Range(0, axis.size))
        if self.axis.fan_out == axis.fan_out:
            return self.ranges
        return {rank: cover(part, self.axis, axis) for rank, part in self.ranges.items()}

    def held_bytes(self, value: Value, rank: int) -> int:
        """The part of a weight, or of a token's state, that `rank` holds."""
        axis = value.axis_under(self.axis) or value.axes[0]
        return value.size_bytes * len(self.part(value, rank, axis)) // axis.size

    @property
    def placement(self) -> Placement:
        output = self.node.output
        if self.partial:
            return Partial(tuple(self.ranges))
        if output.axis_under(self.axis) is None:
            return Replicated(tuple(self.ranges))
        return Split(output.axes[0], self.parts(output))


@dataclass(frozen=True, eq=False)
class Transfer:
    """Afterwards `value` is whole on every receiver."""

    collective: Collective
    value: Value
    pieces: Mapping[int, Range]
    """What each sender gives, in units of the value's first axis."""
    receivers: tuple[int, ...]
    members: tuple[int, ...]
    """Every rank of the groups that take part, those with an empty share too."""
    section: str

    @cached_property
    def received_bytes(self) -> list[int]:
        """For each receiver, of one row."""
        unit_bytes = self.value.size_bytes // self.value.axes[0].size
        sizes = {rank: len(part) * unit_bytes for rank, part in self.pieces.items()}
        total = sum(sizes.values())
        return [total - sizes.get(rank, 0) for rank in self.receivers]


@dataclass(frozen=True)
class Plan:
    """A graph cut as a request asks."""

    graph: Graph
    request: PlanRequest
    steps: tuple[Task | Transfer, ...]
    lead: int
    """The rank that runs what cannot be cut and holds the outputs."""
    notes: tuple[str, ...]
    """Every fallback, with its reason."""

    @cached_property
    def tasks(self) -> list[Task]:
        return [step for step in self.steps if isinstance(step, Task)]

    @cached_property
    def transfers(self) -> list[Transfer]:
        return [step for step in self.steps if isinstance(step, Transfer)]

    def __str__(self) -> str:
        lines = [_describe(step) for step in self.steps]
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])


def _describe(step: Task | Transfer) -> str:
    def ranges(parts: Mapping[int, Range]) -> str:
        return " ".join(f"{rank}=[{part}]" for rank, part in parts.items())

    if isinstance(step, Transfer):
        receivers = ",".join(map(str, step.receivers))
        return f"  >> {step.collective.value} {step.value.name} {ranges(step.pieces)} to {receivers}"
    where = f"on {','.join(map(str, step.ranges))}"
    if step.axis is not None:
        where = f"{'sum over' if step.partial else 'by'} {step.axis.name} {ranges(step.ranges)}"
    return f"{step.node.output.name} = {step.node.op} {where}"
