"""A Program: all that one session allocates, loads and runs, as plain data that is sent to it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from rowsplit.device import Device
from rowsplit.step import KvKind
from rowsplit_collectives.protocol import Action

Argument = str | int | float | None
"""A buffer's name, an int32, a float32, or a null pointer."""

FENCE_TABLE = "fence_table"
"""The fence table in host memory, which kernels may take like any buffer."""
FENCES = "fences"
WAITED = "waited"
"""The nanoseconds that fused exchanges have waited, as a 64-bit count."""
INBOXES = "inboxes"
"""Where kernels find the ranks' inboxes (see the collectives' inboxes.py)."""
EXPERT_TABLES = "expert_tables"
"""The state of the expert cache. It begins with its hits and its look-ups, as 64-bit counts."""
TABLE_HEADER_BYTES = 128
"""All that a session holds of a table whose section it only passes the fences of."""


def slot_name(slot: int) -> str:
    """The buffer of one of the collectives' slots."""
    return f"slot{slot}"


@dataclass(frozen=True)
class Kernel:
    """An entry point, with all that its source is made from."""

    entry: str
    files: tuple[str, ...]
    """Joined in order after the prelude; each is `package/path`."""
    defines: tuple[tuple[str, int | str], ...]
    group_size: int
    resident_groups: int = 1
    """Registers are capped so that this many groups fit one compute unit."""
    large_local_bytes: int = 0
    helpers: int = 0
    """Work-items beyond `group_size`, which take no part in its barriers. Only CUDA has them."""


@dataclass(frozen=True)
class Launch:
    """One run of a kernel over a grid of work-groups."""

    kernel: Kernel
    groups: tuple[int, int, int]
    arguments: tuple[Argument, ...]
    label: str


class HostExchange(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """Where the host must move data, which ends one op batch and begins the next."""

    buffer: str
    actions: tuple[Action, ...]
    label: str


class Upload(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """Copies part of a buffer in host memory to the start of one on the device."""

    buffer: str
    source: str
    offset_bytes: int
    size_bytes: int


class Branch(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """Steps that start after all that is before them, earlier branches too, and run beside what follows."""

    number: int
    steps: tuple[Launch | Upload, ...]


class Join(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """Waits for a branch."""

    number: int


class CpuCall(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """Kernels for the CPU that helps this session, over buffers in host memory."""

    launches: tuple[Launch, ...]
    inputs: tuple[tuple[str, str, int], ...]
    """What the host first copies, which ends an op batch: to a host buffer, from a device's, so many bytes.
    With none, the kernels of both sides signal each other, and the host stays out."""
    label: str


@dataclass(frozen=True)
class NgramTable:
    """Embeddings of hashed n-grams, in a file. Each head has a run of the rows (see quant/ngram_table.py)."""

    path: str
    offset_bytes: int
    type_name: str
    row_bytes: int
    multipliers: tuple[int, ...]
    head_starts: tuple[int, ...]
    head_rows: tuple[int, ...]
    scale: tuple[str, int] | None = None
    """The file and offset of a float32 by which all rows are multiplied."""


class FileLookup(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """Where the host reads each row's n-gram and writes its embeddings, which ends an op batch."""

    table: NgramTable
    ngrams: str
    buffer: str
    pitch: int
    """The floats from one row of `buffer` to the next."""
    label: str


DeviceStep = Launch | Upload | Branch | Join
ProgramStep = DeviceStep | HostExchange | CpuCall | FileLookup


def in_sequence(steps: Iterable[ProgramStep]) -> list[ProgramStep]:
    """The steps in an order that needs no branches."""
    unjoined = (step for step in steps if not isinstance(step, Join))
    return [one for step in unjoined for one in (step.steps if isinstance(step, Branch) else [step])]


def kernels_of(steps: Iterable[ProgramStep]) -> list[Kernel]:
    return list(dict.fromkeys(step.kernel for step in in_sequence(steps) if isinstance(step, Launch)))


@dataclass(frozen=True)
class Buffer:
    """A block of memory: by default the session's own, on its device."""

    size_bytes: int
    role: Literal["weight", "kv", "scratch", "counter"]
    """A counter is scratch that kernels expect to be zero and leave at zero."""
    arena_at: int | None = None
    """Its offset in the session's inbox, or else in the arena, if it lies there."""
    within: tuple[str, int] | None = None
    """The buffer that it is a part of, and its offset there."""
    on_host: bool = False

    @property
    def is_allocated(self) -> bool:
        """Whether the session allocates it on its device."""
        return self.arena_at is None and self.within is None and not self.on_host


@dataclass(frozen=True)
class KvBuffer:
    """A buffer of KV or of recurrent state. Each head has a row, in which the slots lie side by side."""

    name: str
    kind: KvKind
    heads: int
    slot_bytes: int
    pitch_bytes: int
    host_slots: int
    """How many slots of it the prompt cache holds."""

    @property
    def host_bytes(self) -> int:
        return self.heads * self.slot_bytes * self.host_slots


LOAD_PIECE_BYTES = 4 << 20
"""A matrix loads in pieces of at most this, unless one tile of its rows is larger."""


@dataclass(frozen=True)
class Load:
    """Fills a weight buffer from a rectangle of a tensor, or with literal floats."""

    buffer: str
    path: Path | None = None
    offset_bytes: int = 0
    type_name: str = "F32"
    tensor_columns: int = 0
    rows: tuple[int, int] = (0, 1)
    columns: tuple[int, int] = (0, 0)
    unit_bytes: int | None = None
    """How a matrix is interleaved (see quant/repack.py); None for a vector, which becomes float32."""
    literal: tuple[float, ...] = ()
    stacked: tuple[int, int] = (1, 0)
    """For a stack of matrices, each cut alike: how many there are, and the rows from one to the next."""
    scales: tuple[Path, int] | None = None
    """The file and offset of a float32 for each matrix of the stack, by which its weights are multiplied."""


@dataclass(frozen=True)
class FileRegion:
    """The same bytes of each of some consecutive rows in a file."""

    offset_bytes: int
    row_bytes: int
    rows: int
    start_bytes: int
    stop_bytes: int

    @property
    def size_bytes(self) -> int:
        return self.rows * (self.stop_bytes - self.start_bytes)


@dataclass(frozen=True)
class Arena:
    """Memory that the sessions share: on the host, or on the one device of which they are all slices."""

    size_bytes: int = 0
    on_device: bool = False
    owner: int = 0
    """The rank whose memory budget counts it."""
    slots: tuple[tuple[int, int], ...] = ()
    """The offset and size of each slot of the exchange protocol."""
    ranks: tuple[int, ...] = ()
    """Those that share it."""
    inbox_bytes: int = 0
    """Between GPUs each session has this much besides, on its own device, which its peers write to."""


@dataclass(frozen=True)
class Program:
    """The work of one rank."""

    rank: int
    buffers: Mapping[str, Buffer]
    loads: tuple[Load, ...]
    sections: Mapping[str, Mapping[int, tuple[ProgramStep, ...]]]
    """For each section, what to run for up to so many rows."""
    arena: Arena
    buffer_of: Mapping[str, str]
    """The buffer of each of the graph's inputs and outputs."""
    setup: tuple[Upload, ...] = ()
    """Run once, after the loads."""
    pinned: bool = False
    """Whether the device's kernels read the host buffers in place."""
    cpu: Device | None = None
    """What runs the CPU calls."""
    prompt_cache: tuple[KvBuffer, ...] = ()

    def size_bytes(self, *roles: str) -> int:
        own = sum(b.size_bytes for b in self.buffers.values() if b.role in roles and b.is_allocated)
        return own + (self.shared_bytes if "scratch" in roles else 0)

    @property
    def shared_bytes(self) -> int:
        """What counts as this session's memory, though others map it too."""
        return self.arena.inbox_bytes + (self.arena.size_bytes if self.arena.owner == self.rank else 0)

    @property
    def kernels(self) -> list[Kernel]:
        return kernels_of(self._steps())

    @property
    def paths(self) -> set[Path]:
        """The files that it reads."""
        scales = {load.scales[0] for load in self.loads if load.scales}
        return scales | self.table_paths | {load.path for load in self.loads if load.path}

    @property
    def table_paths(self) -> set[Path]:
        """The files that it goes on reading while it runs."""
        tables = [step.table for step in self._steps() if isinstance(step, FileLookup)]
        return {Path(table.path) for table in tables} | {Path(t.scale[0]) for t in tables if t.scale}

    @property
    def cpu_kernels(self) -> list[Kernel]:
        calls = (step for step in self._steps() if isinstance(step, CpuCall))
        return kernels_of(launch for call in calls for launch in call.launches)

    @property
    def needs_the_host(self) -> bool:
        """Whether the host has a part within a step, so that queuing one may wait for its peers."""
        return not all(isinstance(step, DeviceStep) for step in self._steps())

    @property
    def host_bytes(self) -> int:
        return sum(buffer.size_bytes for buffer in self.buffers.values() if buffer.on_host)

    def _steps(self) -> Iterator[ProgramStep]:
        return (step for buckets in self.sections.values() for run in buckets.values() for step in run)
