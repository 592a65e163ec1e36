"""The buffers that each kind of fused unit asks for, found by lowering one such unit and then remembered.

A search sizes many placements of one graph, and they are mostly made of the same units. A unit is lowered
again only if something that its op can see is new: its kind, the device, the bucket or the limits.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from rowsplit.lower.fuse import Unit
from rowsplit.ops.common.builder import Matrix
from rowsplit.ops.common.launch_context import Allocations, LaunchContext
from rowsplit.planning.structure import structure_of
from rowsplit.program import Buffer
from rowsplit.step import Limits
from rowsplit_partition.graph import Node, Value, ValueKind

Lower = Callable[[LaunchContext, Unit], object]
"""Makes a unit's launches, which adds its buffers to the context's allocations."""


@dataclass(frozen=True)
class UnitBuffers:
    """What one unit asks for in one bucket."""

    held: Mapping[tuple[int, str], Buffer]
    """By the value's place in `held_by(unit)`, and the part of it."""
    scratch: Mapping[str, Buffer]
    borrowed: Mapping[str, int]
    """The bytes of each buffer that it takes from the pool."""


@dataclass(frozen=True)
class KnownBucket:
    """One bucket of one session, with the kinds of unit that have been lowered for any bucket like it."""

    ctx: LaunchContext
    known: dict[int, UnitBuffers]

    def buffers(self, kind: int, unit: Unit, lower: Lower) -> UnitBuffers:
        if kind not in self.known:
            asked, values = Allocations(), held_by(unit)
            lower(replace(self.ctx, allocations=asked), unit)
            self.known[kind] = UnitBuffers(
                {(values.index(v), part): asked.buffers[name] for name, (v, part) in asked.held.items()},
                {name: buffer for name, buffer in asked.buffers.items() if name not in asked.held},
                asked.borrowed.get(self.ctx.bucket, {}),
            )
        return self.known[kind]


class UnitKinds:
    """Of one graph, whose nodes `structure` numbers as CostModel does."""

    def __init__(self, structure: Mapping[Node, int]) -> None:
        self._structure = structure
        self._holders = Counter(value.name for node in structure for value in node.held)
        self._numbers: dict[Hashable, int] = {}
        self._forms: dict[Unit, tuple[int, bool]] = {}
        self._kinds: dict[tuple[Unit, int], int] = {}
        self._buckets: dict[Hashable, dict[int, UnitBuffers]] = {}

    def of(self, unit: Unit, rank: int) -> int:
        """A number that is equal for units whose buffers differ only in which weights they hold."""
        if (kind := self._kinds.get((unit, rank))) is None:
            form, by_length = self._forms.get(unit) or self._forms.setdefault(unit, self._form(unit))
            parts = [task.ranges[rank] for task in unit.tasks]
            cuts = [part.stop - part.start if by_length else (part.start, part.stop) for part in parts]
            kind = self._kinds[unit, rank] = self._number((form, *cuts))
        return kind

    def buckets(self, contexts: Sequence[LaunchContext], limits: Limits, host: Hashable) -> list[KnownBucket]:
        """`host` stands for all that decides how host-resident matrices are used; None for resident ones."""
        found = []
        for ctx in contexts:
            # A bucket's launches are the same whatever larger buckets there are.
            own = replace(limits, step_tokens=min(limits.step_tokens, ctx.rows))
            model = replace(ctx.device, name="", address=(), identity="")
            known = self._buckets.setdefault((model, ctx.bucket, ctx.borrows, own, host), {})
            found.append(KnownBucket(replace(ctx, limits=own), known))
        return found

    def _form(self, unit: Unit) -> tuple[int, bool]:
        """What is the same on every rank, and whether only the lengths of a rank's parts matter."""
        numbers = self._structure
        # Fusion makes nodes of its own, which have no number.
        nodes = [numbers[t.node] if t.node in numbers else structure_of(t.node) for t in unit.tasks]
        cuts = [(task.axis and task.axis.name, len(task.ranges)) for task in unit.tasks]
        # Where a part lies matters to heads, to a bias, and to the name of a matrix that two units share.
        by_length = unit.op in ("matmul", "experts") and all(
            isinstance(value.source, Matrix) and self._holders[value.name] == 1
            for task in unit.tasks
            for value in task.node.held
            if task.node.op != "rms_norm"
        )
        return self._number((*nodes, *cuts)), by_length

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def held_by(unit: Unit) -> list[Value]:
    return [value for task in unit.tasks for value in task.node.held]


def holds_state(unit: Unit) -> bool:
    return any(value.kind is ValueKind.STATE for value in held_by(unit))
