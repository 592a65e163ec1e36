"""The OpenCL queue for an x86 CPU under PoCL, where a whole op batch is one launch.

PoCL wakes its threads for every launch, which costs more than many of a step's kernels take. So each
kernel is compiled as a plain function, and pocl_x86_batch.cl calls a batch's kernels in turn, its threads
spinning in between. Buffers are this process's own memory, on huge pages where the system grants them.
"""

import ctypes
import hashlib
import json
import os
import re
import struct
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from rowsplit.device import Device
from rowsplit.drivers import opencl
from rowsplit.drivers.host_resources import huge_pages
from rowsplit.drivers.kernel_source import source_of
from rowsplit.drivers.protocol import Memory, StagedWrite
from rowsplit.program import Kernel, Launch
from rowsplit_collectives.host_memory import address_of

_CALL = struct.Struct("<Q6i")
_ALIGNMENT_BYTES = 128
_INTERPRETER = Kernel("interpret", ("rowsplit/drivers/pocl_x86_batch.cl",), (), 1)
_GROUPS_PER_THREAD = 32
"""PoCL hands a thread several groups at a time, so it takes this many for every thread to get one."""


class Driver(opencl.Driver):
    """Compiles each kernel as a function, and finds its address."""

    def __init__(self, device: Device, slices: int, cache: Path) -> None:
        super().__init__(device, slices, cache)
        self.target = device
        self.queues = [Queue(self) for _ in range(slices)]
        self._functions: dict[tuple[Kernel, Device], int] = {}
        self._uncompiled: set[Kernel] = set()
        self._report: Callable[[], None] = lambda: None

    def compile(
        self, kernels: Iterable[Kernel], device: Device, progress: Callable[[int, int], None]
    ) -> None:
        """A function is compiled when first recorded, since only a launch tells its arguments' types."""
        self.target, self._uncompiled = device, set(kernels)
        total = len(self._uncompiled)
        self._report = lambda: progress(total - len(self._uncompiled), total)
        super().compile([_INTERPRETER] if device.kind == "cpu" else self._uncompiled, device, progress)

    def function(self, launch: Launch) -> int:
        key = launch.kernel, replace(self.target, units=0)
        if key not in self._functions:
            source = _as_function(launch, self.target)
            # PoCL takes 50 ms to find a program in its own cache, so where it keeps each is remembered.
            entry = "function", source, self.device.name, self.target.runtime
            with self._cache.build_lock(source):
                address = _reopened(self._cache.read(*entry))
                if address is None:
                    address = self._address(self.build(source, launch.kernel, self.target))
                    self._cache.write(_kept_open(address), *entry)
            self._functions[key] = address
            self._uncompiled.discard(launch.kernel)
            self._report()
        return self._functions[key]

    def _address(self, program: Any) -> int:
        queue, address = cl.CommandQueue(self.context), np.zeros(1, np.uint64)
        kernel, result = (
            cl._cl.Kernel(program, "give_address"),
            cl.Buffer(self.context, cl.mem_flags.READ_WRITE, 8),
        )
        kernel.set_arg(0, result)
        cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,))
        cl.enqueue_copy(queue, address, result)
        return int(address[0])


def _kept_open(address: int) -> bytes:
    """Opens a function's library again, as PoCL unloads what it has not launched lately; says where it is."""
    found = (ctypes.c_size_t * 4)()
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), found)
    path = os.fsdecode(ctypes.string_at(found[0]))
    offset = address - _anchor(path)
    try:
        return json.dumps([path, _digest(path), offset]).encode()
    except OSError:  # With its cache turned off, PoCL removes the file.
        return b""


def _reopened(location: bytes | None) -> int | None:
    if not location:
        return None
    path, digest, offset = json.loads(location)
    try:
        return _anchor(path) + int(offset) if _digest(path) == digest else None
    except OSError:
        return None


def _anchor(path: str) -> int:
    """Loads a kernel's library for good, and gives the address of a function that it exports."""
    return ctypes.cast(ctypes.CDLL(path)["_pocl_kernel_give_address_workgroup"], ctypes.c_void_p).value or 0


def _digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def _as_function(launch: Launch, device: Device) -> str:
    kinds = (
        "FLOAT" if isinstance(a, float) else "INTEGER" if isinstance(a, int) else "POINTER"
        for a in launch.arguments
    )
    call = f"{launch.kernel.entry}(place, {', '.join(f'{kind}({n})' for n, kind in enumerate(kinds))})"
    files, defines = (
        (*launch.kernel.files, "rowsplit/drivers/pocl_x86_function.cl"),
        (*launch.kernel.defines, ("CALL", call)),
    )
    source = source_of(replace(launch.kernel, files=files, defines=defines), device)
    return re.sub(r"^KERNEL (\w+)\(", r"static inline void \1(const int *place, ", source, flags=re.MULTILINE)


class Queue(opencl.Queue):
    """Records a batch as a table of function calls."""

    _driver: Driver

    def allocate(self, sizes: Mapping[str, int]) -> dict[str, Memory]:
        padded = [-(-size // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for size in sizes.values()]
        view, starts = huge_pages(sum(padded)), accumulate(padded, initial=0)
        return {
            name: self.share(view[at : at + size])
            for (name, size), at in zip(sizes.items(), starts, strict=False)
        }

    def window(self, memory: Memory, offset_bytes: int, size_bytes: int) -> Memory:
        return self.share(memory.hostbuf[offset_bytes : offset_bytes + size_bytes])

    def stage(self, memory: Memory, offset_bytes: int, size_bytes: int) -> StagedWrite:
        return memory.hostbuf[offset_bytes : offset_bytes + size_bytes], lambda: None

    def record(self, launches: Sequence[Launch], buffers: Mapping[str, Memory]) -> Callable[[], None]:
        if self._driver.target.kind != "cpu":
            return super().record(launches, buffers)
        calls: list[bytes] = []
        words: list[bytes] = []
        first = 0
        for launch in launches:
            end = first + prod(launch.groups)
            arguments_at = _CALL.size * len(launches) + 8 * len(words)
            calls.append(_CALL.pack(self._driver.function(launch), first, end, *launch.groups, arguments_at))
            words += [_word(argument, buffers) for argument in launch.arguments]
            first = end
        copied = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        own = {
            name: cl.Buffer(self._context, copied, hostbuf=data)
            for name, data in (("calls", b"".join(calls + words)), ("counters", bytes(3 * _ALIGNMENT_BYTES)))
        }
        threads = self._driver.target.units
        groups = 1 if threads == 1 or first == len(launches) else threads * _GROUPS_PER_THREAD
        replay = super().record(
            [Launch(_INTERPRETER, (groups, 1, 1), ("calls", len(calls), "counters"), "a batch")], own
        )

        def keeping_buffers(own: object = own) -> None:
            replay()

        return keeping_buffers

    def profile(
        self, launches: Sequence[Launch], buffers: Mapping[str, Memory], ready: Callable[[], None]
    ) -> list[tuple[float, float]]:
        if self._driver.target.kind != "cpu":
            return super().profile(launches, buffers, ready)
        replays = [self.record([launch], buffers) for launch in launches]
        self.finish()
        ready()
        origin, times = time.perf_counter(), []
        for replay in replays:
            start = time.perf_counter() - origin
            replay()
            self.finish()
            times.append((start, time.perf_counter() - origin))
        return times


def _word(argument: str | int | float | None, buffers: Mapping[str, Memory]) -> bytes:
    if isinstance(argument, float):
        return struct.pack("<f4x", argument)
    return struct.pack(
        "<q", address_of(buffers[argument].hostbuf) if isinstance(argument, str) else argument or 0
    )
