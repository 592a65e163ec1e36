"""The bytes of each session's Program, for any context, without making every launch.

Of the units that differ only in which weights they hold, one is asked for its buffers and the rest are
counted. The result equals the real Program's, to the byte.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from rowsplit.lower.fuse import Unit
from rowsplit.lower.offload.pool import POOL, borrowed_bytes
from rowsplit.lower.programs import Lowering
from rowsplit.ops.common.builder import Matrix
from rowsplit.ops.common.launch_context import Allocations, Bucket, held_name
from rowsplit.ops.common.step_metadata import HALF_STEPS, STEP, table_bytes
from rowsplit.ops.registry import OPS
from rowsplit.planning.unit_buffers import KnownBucket, UnitKinds, held_by, holds_state
from rowsplit.program import Buffer, Program
from rowsplit.step import Limits
from rowsplit_partition.graph import Node


@dataclass(frozen=True)
class BufferSizes:
    """The bytes of one session's buffers, by what they hold."""

    weight_bytes: int
    kv_bytes: int
    scratch_bytes: int
    largest_bytes: int
    """Of any one buffer."""
    host_bytes: int = 0
    """In host memory, and so not in the total."""
    pool_bytes: int = 0
    least_pool_bytes: int = 0
    """What the largest step borrows from the pool."""
    decode_pool_bytes: int = field(default=0, compare=False)
    """What a step of one token borrows."""

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.kv_bytes + self.scratch_bytes + self.pool_bytes

    @classmethod
    def of(cls, program: Program, least_pool_bytes: int = 0) -> "BufferSizes":
        by_role, largest = dict.fromkeys(("weight", "kv", "scratch", "counter"), 0), 0
        for buffer in program.buffers.values():
            if buffer.is_allocated:
                by_role[buffer.role] += buffer.size_bytes
                largest = buffer.size_bytes if buffer.size_bytes > largest else largest
        pool = program.buffers[POOL].size_bytes if POOL in program.buffers else 0
        scratch = by_role["scratch"] + by_role["counter"] + program.shared_bytes - pool
        return cls(
            by_role["weight"], by_role["kv"], scratch, largest, program.host_bytes, pool, least_pool_bytes
        )


@dataclass(frozen=True)
class Obstacle:
    """Why a session cannot take its part of some layers."""

    rank: int
    layers: frozenset[int]
    reason: str
    of_size: bool
    """Whether a buffer is too large, as opposed to a kernel being absent."""


class Sizer:
    """Sizes one session's Program."""

    def __init__(
        self,
        lowering: Lowering,
        rank: int,
        limits: Limits,
        kinds: UnitKinds | Mapping[Node, int],
        offload: Hashable = None,
    ) -> None:
        """`kinds` may serve many sizers of a graph, or be just its nodes as CostModel numbers them.

        Sizers that share it must give an equal `offload` only if they use host-resident matrices alike.
        """
        self._rank, self._lowering = rank, lowering
        self._kinds = kinds if isinstance(kinds, UnitKinds) else UnitKinds(kinds)
        self.obstacles: list[Obstacle] = []
        frame = lowering.frame(rank)
        asked = Allocations()
        self._contexts = {name: lowering.contexts(rank, name, asked) for name in frame.sections}
        self._borrowed = asked.borrowed
        alike: dict[tuple[int, bool], list[Unit]] = {}
        for unit in lowering.units(rank):
            alike.setdefault((self._kinds.of(unit, rank), lowering.is_offloaded(rank, unit)), []).append(unit)
        # The tables and the staging of the cache of experts are sized for all of its layers together.
        cached = [
            (kind, len(us)) for (kind, on_host), us in alike.items() if on_host and us[0].op == "experts"
        ]
        self._host = offload, tuple(cached)
        # Only the units that hold state change with the context, so the others are sized once.
        self._stateful = [units for units in alike.values() if holds_state(units[0])]
        stateless = [units for units in alike.values() if not holds_state(units[0])]
        self._fixed = self._with(frame, stateless, without_context(limits), self._borrowed)

    def sizes(self, limits: Limits) -> BufferSizes:
        """`limits` may differ from the first ones in their context and their pages."""
        table = replace(self._fixed.buffers[STEP], size_bytes=table_bytes(limits)[STEP])
        tables = {name: table for name in (STEP, *HALF_STEPS) if name in self._fixed.buffers}
        frame = replace(self._fixed, buffers={**self._fixed.buffers, **tables})
        borrowed = {bucket: dict(sizes) for bucket, sizes in self._borrowed.items()}
        program = self._with(frame, self._stateful, limits, borrowed)
        return replace(
            BufferSizes.of(program, borrowed_bytes(borrowed)), decode_pool_bytes=borrowed_bytes(borrowed, 1)
        )

    def _with(
        self,
        program: Program,
        kinds: Sequence[list[Unit]],
        limits: Limits,
        borrowed: dict[Bucket, dict[str, int]],
    ) -> Program:
        """The program with the buffers of these kinds of unit too. What they borrow goes in `borrowed`."""
        buffers = dict(program.buffers)

        @cache
        def buckets(section: str, on_host: bool) -> list[KnownBucket]:
            return self._kinds.buckets(self._contexts[section], limits, self._host if on_host else None)

        for units in kinds:
            first = units[0]
            device, kind = self._contexts[first.section][0].device, self._kinds.of(first, self._rank)
            if not all(OPS[task.node.op].supports(device, task.node) for task in first.tasks):
                self._note(units, f"has no kernel for {_described(first)}", of_size=False)
                continue
            held: dict[tuple[int, str], Buffer] = {}
            for bucket in buckets(first.section, self._lowering.is_offloaded(self._rank, first)):
                asked = bucket.buffers(kind, first, self._lowering.launches)
                held |= asked.held
                for name, buffer in asked.scratch.items():
                    if name not in buffers or buffers[name].size_bytes < buffer.size_bytes:
                        buffers[name] = buffer
                for name, size_bytes in asked.borrowed.items():
                    sizes = borrowed.setdefault(bucket.ctx.bucket, {})
                    sizes[name] = max(sizes.get(name, 0), size_bytes)
            values = [held_by(unit) for unit in units] if held else []
            for (at, part), buffer in held.items():
                buffers.update((held_name(own[at], part), buffer) for own in values)
                too_large = buffer.is_allocated and buffer.size_bytes > device.max_allocation_bytes
                if too_large and buffer.role == "weight":
                    self._note(units, f"cannot hold {values[0][at].name} in one allocation", of_size=True)
        return replace(program, buffers=buffers)

    def _note(self, units: Sequence[Unit], reason: str, *, of_size: bool) -> None:
        obstacle = Obstacle(self._rank, frozenset(u.tasks[0].node.layer for u in units), reason, of_size)
        if obstacle not in self.obstacles:
            self.obstacles.append(obstacle)


def without_context(limits: Limits) -> Limits:
    """Only those that matter to a unit that holds no state."""
    return replace(limits, context=0, pages=0, window_pages=0, states=0)


def _described(unit: Unit) -> str:
    types = sorted({value.source.format.name for value in held_by(unit) if isinstance(value.source, Matrix)})
    return f"{unit.op} on {' and '.join(types)}" if types else unit.op
