"""What a session needs of a driver."""

import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np

from rowsplit.device import Device
from rowsplit.program import DeviceStep, Kernel, Launch

Memory = Any
"""A driver's own handle to a buffer."""

Bytes = bytes | bytearray | memoryview

StagedWrite = tuple[memoryview, Callable[[], None]]
"""Host memory for any thread to fill, and the call that then queues it."""


class Queue(Protocol):
    """One ordered queue on a device or a slice of it. Calls return once the work is queued."""

    def attach(self) -> None:
        """Make it usable from the calling thread."""
        ...

    def allocate(self, sizes: Mapping[str, int]) -> dict[str, Memory]: ...

    def share(self, host: memoryview) -> Memory:
        """Page-aligned host memory as a buffer that kernels use in place."""
        ...

    def window(self, memory: Memory, offset_bytes: int, size_bytes: int) -> Memory: ...

    def release(self) -> None:
        """Free every buffer and recording."""
        ...

    def fill(self, memory: Memory, byte: int, size_bytes: int) -> None: ...

    def write(self, memory: Memory, data: Bytes, offset_bytes: int = 0) -> None:
        """The caller must not change `data` afterwards."""
        ...

    def stage(self, memory: Memory, offset_bytes: int, size_bytes: int) -> StagedWrite:
        """A `write` of bytes that are yet to be made, which spares a copy. They may land before the call.

        Only for a load: a driver may allocate for it, and frees that at the next `finish`.
        """
        ...

    def read(self, memory: Memory, size_bytes: int) -> Callable[[], Bytes]:
        """Queue a read. Calling the result, from any thread, waits for it and for all before it."""
        ...

    def mark(self) -> Callable[[], Bytes]:
        """As `read`, of nothing."""
        ...

    def read_rows(
        self,
        buffer: Memory,
        host: memoryview,
        start: int,
        stop: int,
        pitch_bytes: int,
        rows: int,
        *,
        packed: bool = False,
    ) -> None:
        """Copy bytes `start:stop` of each row. In `host` they lie as in the buffer, or `packed` together."""
        ...

    def write_rows(
        self,
        buffer: Memory,
        host: memoryview,
        start: int,
        stop: int,
        pitch_bytes: int,
        rows: int,
        *,
        packed: bool = False,
    ) -> None: ...

    def finish(self) -> None: ...

    def record(self, launches: Sequence[Launch], buffers: Mapping[str, Memory]) -> Callable[[], None]:
        """Bind the launches once. Each call of the result queues them all."""
        ...

    def profile(
        self, launches: Sequence[Launch], buffers: Mapping[str, Memory], ready: Callable[[], None]
    ) -> list[tuple[float, float]]:
        """Run the launches, and give the seconds from the first one's start to each one's start and end.

        `ready` is called once all is prepared, and before any of them starts.
        """
        ...


class StreamingQueue(Queue, Protocol):
    """A queue whose device may keep weights in host memory."""

    def record_streamed(
        self, steps: Sequence[DeviceStep], buffers: Mapping[str, Memory], host: Mapping[str, memoryview]
    ) -> Callable[[], None]:
        """As `record`, with uploads from `host`, and branches. A later batch may join this one's."""
        ...


class Driver(Protocol):
    """One open device."""

    @property
    def queues(self) -> Sequence[Queue]: ...

    def compile(
        self, kernels: Iterable[Kernel], device: Device, progress: Callable[[int, int], None]
    ) -> None:
        """Build for `device`, which is the open one or the same with fewer abilities."""
        ...


def staged_for_write(queue: Queue, memory: Memory, offset_bytes: int, size_bytes: int) -> StagedWrite:
    """`stage` in ordinary host memory, which `write` then copies."""
    data = np.empty(size_bytes, np.uint8).data
    return data, lambda: queue.write(memory, data, offset_bytes)


def open_driver(device: Device, slices: int, cache: Path) -> Driver:
    """A driver with a queue for each slice. Its library is imported only now."""
    name = "pocl_x86" if device.kind == "cpu" and "x86_linux" in device.features else device.driver
    return cast(Driver, importlib.import_module(f"rowsplit.drivers.{name}").Driver(device, slices, cache))
