"""Every message between the front and a worker. They cross as MessagePack, checked against these types."""

from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Literal

import msgspec

from rowsplit.device import Device, Survey
from rowsplit.file_stamp import FileStamp
from rowsplit.program import FileRegion, Program
from rowsplit.step import KvCopy

FailureKind = Literal["device", "input", "memory", "pinning", "system"]
"""The system is at fault for a lack of descriptors, or for a disk's error."""

COMPILING = "compiling kernels"
"""The stage of a load in which a worker may fall silent."""

TimedSpan = tuple[str, str, float, float]
"""A kernel or an exchange that was profiled: its kind, label, start and end."""
Offers = dict[int, tuple[str, str]]
"""What each rank gives to an all-gather: a value, and the reason if it could not make one."""


def release() -> str:
    """The front and its workers must be of one release, since messages have no version of their own."""
    try:
        return version("rowsplit")
    except PackageNotFoundError:
        return "unknown"


class _Tagged(msgspec.Struct, tag=True):
    pass


class Hello(_Tagged):
    """The first message of a process that `mpiexec` started."""

    release: str
    machine: str
    pid: int
    descriptors: tuple[int, int]
    """Of its fence table and its arena, for the other workers of its host to open."""


class FindDevices(_Tagged):
    """Asks a process of an MPI job to survey its host."""

    driver: str
    cpus: bool
    gpus: bool


class FoundDevices(_Tagged):
    """The answer to `FindDevices`."""

    survey: Survey


class Ping(_Tagged):
    """A process that surveys sends it back without its payload, so that the front can time the link."""


class BecomeWorker(_Tagged):
    """Makes a process of an MPI job a worker."""

    processes: list[int]
    """The MPI process of each rank."""
    shares_with: Hello | None
    """The process whose fence table and arena it maps in place of its own."""


class OpenDevice(_Tagged):
    """The first message to a worker. The last two fields are those of its sessions' `SessionSpec`."""

    device: Device
    ranks: list[int]
    cache: Path | None
    """For compiled kernels; by default its own host's."""
    cores: tuple[int, ...]
    host_cores: int


class WeightSource(_Tagged):
    """A file that the front holds open. A copy must have its `digest`, or on the front's host its `stamp`."""

    path: Path
    """As Programs name it."""
    places: list[Path]
    """Where the worker may find a copy."""
    stamp: FileStamp
    digest: str


class ReadFile(_Tagged):
    """A worker with no copy of a file asks the front for part of it."""

    id: int
    path: Path
    region: FileRegion


class FileBytes(_Tagged):
    """The answer to `ReadFile`, in the payload."""

    id: int


class LoadPrograms(_Tagged):
    """Replaces what the worker's sessions hold. Each answers with `Allocated`."""

    programs: list[Program]
    device: Device
    """What kernels are built for: the open device, or the same with fewer abilities."""
    files: list[WeightSource]
    slice_cache_bytes: int
    rank_count: int
    guarded: bool
    first_sequence: int
    empty_tables: dict[str, bytes]


class ReadValue(_Tagged):
    """One rank answers with the start of one of the graph's inputs or outputs as its payload."""

    rank: int
    value: str
    size_bytes: int


class WriteValue(_Tagged):
    """Sessions that hold this input or output of the graph fill it from the payload."""

    value: str


class RunStep(_Tagged):
    """Uploads the payload to the buffer `table`, and runs each section for so many rows."""

    table: str
    runs: list[tuple[str, int]]
    fence_base: int
    seconds: float
    read: ReadValue | None
    profile: bool
    """Whether each session answers with its spans."""
    before: "list[tuple[RunStep, bytes]]" = []
    """Steps that run first, each with its table. They read nothing, and get no answer of their own."""
    after: "list[RunStep]" = []
    """Steps that run after the read, on the tables that are there. The answer does not wait for them."""


class CopyKv(_Tagged):
    """Each session copies its part of these slots, to or from its prompt cache."""

    copies: list[KvCopy]


class GetStatus(_Tagged):
    """Each session answers with its `SessionStatus`, once its queued steps are done."""


Command = LoadPrograms | ReadValue | WriteValue | RunStep | CopyKv | GetStatus


class RemoteCall(_Tagged):
    """A command that each of the worker's sessions answers once."""

    id: int
    command: Command


class Allocated(_Tagged):
    """The memory of a session that has loaded."""

    weight_bytes: int
    allocated_bytes: int
    host_bytes: int


class SessionStatus(_Tagged):
    """A session's time so far, and what tests ask of it."""

    busy_seconds: float
    waited_seconds: float
    broken_guards: list[str]
    in_peer_memory: bool
    peer_refusal: str | None
    expert_hits: int
    expert_look_ups: int


Result = Allocated | SessionStatus | list[TimedSpan] | None


class Return(_Tagged):
    """One session's answer to a `RemoteCall`."""

    id: int
    rank: int
    result: Result


class AllGather(_Tagged):
    """Loading workers exchange values through the front, which sends this back once all `ranks` are in."""

    ranks: tuple[int, ...]
    offers: Offers


class Abort(_Tagged):
    """Ends every wait at a fence."""


class Heartbeat(_Tagged):
    """Shows that a worker's process still runs."""


class Progress(_Tagged):
    """How far a stage of the load is, from 0 to 1."""

    stage: str
    fraction: float


class GaveUp(_Tagged):
    """A rank left a step unfinished, through no fault of its own."""

    rank: int
    awaited: int | None
    reason: str


class Failed(_Tagged):
    """A rank raised an error."""

    rank: int
    stage: str
    reason: str
    kind: FailureKind


ToWorker = FindDevices | BecomeWorker | OpenDevice | RemoteCall | FileBytes | AllGather | Abort | Ping
ToFront = Hello | FoundDevices | Return | ReadFile | AllGather | Heartbeat | Progress | GaveUp | Failed
Message = ToWorker | ToFront
