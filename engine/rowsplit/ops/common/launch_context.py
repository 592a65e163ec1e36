"""What an op sees when it chooses kernels: one session's device and share, for one bucket of rows.

A choice that changes a row's arithmetic may look at the device's kind, the bucket and the global
shape. It may not look at the share or at `device.units`, or the same bits would be lost.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from typing import Literal

from rowsplit.device import Device
from rowsplit.ops.common.builder import BODIES, MTP_HEAD, SAMPLE, Matrix, size_of
from rowsplit.ops.common.step_metadata import OUTPUT_COUNT, SAMPLING, STEP, TOKEN_COUNT
from rowsplit.program import Argument, Buffer, Kernel, Launch, Load
from rowsplit.quant.formats import TILE_ROWS
from rowsplit.step import Limits
from rowsplit_partition.chunks import Range, pitch_bytes
from rowsplit_partition.graph import Value, ValueKind
from rowsplit_partition.plan import Task

VECTOR_SLACK_BYTES = 128
"""A CPU reads vectors of weights a whole register at a time, past their end."""
CPU_ROWS = "rows"
"""The scratch in which a helping CPU finds its row count."""
_ON_HOST = " on the host"

Bucket = tuple[str, int]
"""A section, and the most rows that one of its recorded batches serves."""


def pitch(value: Value) -> int:
    """Floats from one token's row to the next. Every session holds rows at full width."""
    return pitch_bytes(value.size_bytes) // 4


def columns(task: Task, value: Value, rank: int) -> Range:
    """The floats of each row of an activation that `rank` reads or writes."""
    return task.part(value, rank).scaled(value.width // value.axes[0].size)


def rectangle(task: Task, weight: Value, rank: int) -> tuple[Range, Range]:
    """The rows and columns of a matrix that `rank` holds; of a stack, those of each matrix in it."""
    split = weight.source.row_axes
    rows, across = weight.axes[bool(weight.source.stack_rows) : split], weight.axes[split:]
    return (
        task.part(weight, rank, rows[0]).scaled(size_of(rows[1:])),
        task.part(weight, rank, across[0]).scaled(size_of(across[1:])),
    )


def kernel(
    entry: str, *files: str, group_size: int, resident: int = 1, local_bytes: int = 0, **defines: int | str
) -> Kernel:
    """Files are named from the ops folder, unless they begin with their package."""
    return Kernel(entry, _paths(files), tuple(sorted(defines.items())), group_size, resident, local_bytes)


@cache
def _paths(files: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name if name.startswith("rowsplit") else f"rowsplit/ops/{name}" for name in files)


SCALAR = ("common/scalar.cl", "common/exp2.cl")
TENSOR_CORE = (*SCALAR, "common/reduce.cl", "common/tensor_core.cl")
LANES = ("common/simd.cl", "common/exp2.cl")


@dataclass
class Allocations:
    """The buffers that a session has been asked for so far."""

    buffers: dict[str, Buffer] = field(default_factory=dict)
    loads: dict[str, Load] = field(default_factory=dict)
    held: dict[str, tuple[Value, str]] = field(default_factory=dict)
    """For each buffer that belongs to one weight or state: that value, and which part of it this is."""
    borrowed: dict[Bucket, dict[str, int]] = field(default_factory=dict)
    """The sizes of the buffers that each bucket takes from the session's pool while it runs."""

    def hold(self, value: Value, part: str, buffer: Buffer) -> str:
        """Reserve the buffer for a part of a weight or a state, and give its name."""
        name = held_name(value, part)
        self.buffers[name], self.held[name] = buffer, (value, part)
        return name


def held_name(value: Value, part: str) -> str:
    """Values that always have the same contents get the same name, so a session holds them once."""
    return ((value.kind is ValueKind.STATE and value.source.copy_of) or value.name) + part


def state_buffer(task: Task, value: Value, rank: int) -> str:
    return held_name(value, _state_part(task, value, rank))


def _state_part(task: Task, value: Value, rank: int) -> str:
    tokens = page_part(task, value, rank)
    return f"[{task.part(value, rank)}{f',{tokens.start}:{tokens.stop}' if value.source.stripes else ''}]"


def page_part(task: Task, state: Value, rank: int) -> range:
    """The tokens of every page for which `rank` holds a slot of a state."""
    tokens: range = state.source.page_part(task.ranges[rank] if task.axis else None)
    return tokens


@dataclass(frozen=True)
class LaunchContext:
    """What an op needs to write its launches for one session and bucket: the device, limits and buffers."""

    device: Device
    rank: int
    limits: Limits
    section: str
    rows: int
    """The bucket: the launches must serve any row count up to this."""
    buffer_of: Mapping[Value, str]
    stacks: Mapping[Value, Value]
    """For each value that is a sum over sessions, the value in which its addends lie side by side."""
    allocations: Allocations
    host_matrices: bool = False
    """Whether the op's matrices are in host memory."""
    borrows: bool = False
    """Whether its scratch is borrowed from the pool."""
    is_helper: bool = False
    """Whether `device` is the CPU that helps a GPU's session. All of its buffers are in host memory."""

    @property
    def bucket(self) -> Bucket:
        return self.section, self.rows

    @property
    def most_rows(self) -> int:
        """That this section can have, which the last bucket may exceed."""
        return self.limits.step_tokens if self.section in BODIES else self.limits.step_outputs

    @property
    def only_guesses(self) -> bool:
        """Whether this section's logits only choose drafts, so that an error cannot change the text."""
        return self.section == MTP_HEAD or self.limits.is_draft

    @property
    def tile_unit_bytes(self) -> int:
        """A helper reads the matrices in the GPU's layout."""
        return (
            replace(self.device, kind="gpu").tile_unit_bytes
            if self.is_helper
            else self.device.tile_unit_bytes
        )

    @property
    def counts(self) -> tuple[str, int]:
        """The table, and the word in it, that hold this section's row count."""
        return (
            CPU_ROWS + _ON_HOST if self.is_helper else SAMPLING if self.section == SAMPLE else STEP,
            TOKEN_COUNT if self.section in BODIES else OUTPUT_COUNT,
        )

    def columns(self, task: Task, value: Value) -> Range:
        return columns(task, value, self.rank)

    def destination(self, task: Task) -> tuple[str, int, int]:
        """The buffer, first column and pitch of what the task writes."""
        output = task.node.output
        if not task.partial:
            return self.buffer_of[output], self.columns(task, output).start, pitch(output)
        stack = self.stacks[output]
        return self.buffer_of[stack], list(task.ranges).index(self.rank) * pitch(output), pitch(stack)

    def buffer(self, task: Task, value: Value) -> str:
        """The buffer of any of the task's values. A weight or a state is reserved when first named."""
        if value.kind is ValueKind.ACTIVATION:
            return self.buffer_of[value]
        if value.kind is ValueKind.STATE:
            slots = value.source.pages(self.limits) * len(page_part(task, value, self.rank))
            size = task.held_bytes(value, self.rank) * slots
            return self.allocations.hold(value, _state_part(task, value, self.rank), Buffer(size, "kv"))
        if isinstance(value.source, Matrix):
            return self._matrix(value, *rectangle(task, value, self.rank))
        return self._vector(value)

    def row_chunks(self, task: Task, matrix: Value) -> dict[str, Range]:
        """A matrix in as few buffers as the device's largest allocation allows, and the rows in each."""
        rows, across = rectangle(task, matrix, self.rank)
        tile_bytes = matrix.source.format.tiled_bytes(TILE_ROWS, len(across))
        tiles = -(-len(rows) // TILE_ROWS)
        count = -(-tiles // max(1, self.device.max_allocation_bytes // tile_bytes))
        edges = [min(rows.start + tiles * n // count * TILE_ROWS, rows.stop) for n in range(count + 1)]
        found = [Range(*pair) for pair in pairwise(edges)]
        return {self._matrix(matrix, chunk, across): chunk for chunk in found}

    def optional(self, task: Task, value: Value | None) -> str | None:
        return None if value is None else self.buffer(task, value)

    def scratch(self, name: str, size_bytes: int, role: Literal["scratch", "counter"] = "scratch") -> str:
        """A buffer that all launches share, as large as the most that any asks for."""
        if self.is_helper:
            name += _ON_HOST
        elif self.borrows and role == "scratch":
            return self.borrow(name, size_bytes)
        known = self.allocations.buffers.get(name)
        if known is None or known.size_bytes < size_bytes:
            self.allocations.buffers[name] = Buffer(pitch_bytes(size_bytes), role, on_host=self.is_helper)
        return name

    def borrow(self, name: str, size_bytes: int) -> str:
        """Scratch that lies in the pool, for this bucket alone."""
        sizes, name = (
            self.allocations.borrowed.setdefault(self.bucket, {}),
            f"{name}@{self.section}{self.rows}",
        )
        sizes[name] = max(sizes.get(name, 0), pitch_bytes(size_bytes))
        return name

    def launch(self, chosen: Kernel, groups: tuple[int, ...], label: str, *arguments: Argument) -> Launch:
        x, y, z = (*groups, 1, 1)[:3]
        return Launch(chosen, (x, y, z), arguments, label)

    def row_groups(self, chosen: Kernel, items: int) -> tuple[int, int]:
        """Work-groups for a kernel that strides over `items` of each row."""
        if chosen.group_size == 1:
            return 1, self.rows
        return -(-items // (chosen.group_size * (1 if self.rows <= 32 else 4))), self.rows

    def _matrix(self, value: Value, rows: Range, across: Range) -> str:
        source: Matrix = value.source
        rows = Range(source.first_row + rows.start, source.first_row + rows.stop)
        part = f"[{rows},{across}]" + _ON_HOST * self.host_matrices
        if (name := held_name(value, part)) not in self.allocations.loads:
            tensor, entry = source.tensor, source.format
            unit_bytes = entry.unit_bytes(self.tile_unit_bytes)
            count = value.axes[0].size if source.stack_rows else 1
            size = count * entry.tiled_bytes(len(rows), len(across))
            self.allocations.hold(value, part, Buffer(size, "weight", on_host=self.host_matrices))
            self.allocations.loads[name] = Load(
                name,
                tensor.path,
                tensor.offset_bytes,
                tensor.type_name,
                tensor.shape[-1],
                (rows.start, rows.stop),
                (across.start, across.stop),
                unit_bytes,
                stacked=(count, source.stack_rows),
                scales=(source.scales.path, source.scales.offset_bytes) if source.scales else None,
            )
        return name

    def _vector(self, value: Value) -> str:
        part, tensor = _ON_HOST * self.is_helper, value.source.tensor
        if (name := held_name(value, part)) not in self.allocations.loads:
            size = value.size_bytes + VECTOR_SLACK_BYTES
            self.allocations.hold(value, part, Buffer(size, "weight", on_host=self.is_helper))
            self.allocations.loads[name] = (
                Load(name, literal=value.source.literal)
                if tensor is None
                else Load(
                    name,
                    tensor.path,
                    tensor.offset_bytes,
                    tensor.type_name,
                    value.width,
                    columns=(0, value.width),
                )
            )
        return name
