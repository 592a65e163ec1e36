"""The OpenCL driver. An op batch is a list of kernels whose arguments are bound once."""

import ctypes
import struct
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from rowsplit.device import Device
from rowsplit.drivers.binary_cache import BinaryCache
from rowsplit.drivers.command_buffer import CommandBuffers
from rowsplit.drivers.compile_targets import intel_target_names
from rowsplit.drivers.embedded_pocl import name_unknown_cpu
from rowsplit.drivers.kernel_source import build_all, module_of, opencl_options, source_of
from rowsplit.drivers.opencl_uploads import Uploader
from rowsplit.drivers.protocol import Bytes, Memory, StagedWrite, staged_for_write
from rowsplit.errors import DeviceError
from rowsplit.program import DeviceStep, Kernel, Launch

_Sizes = ctypes.c_size_t * 3
_MOST_PENDING_BYTES = 64 << 20
_DEVICE_ID_INTEL = 0x4251


def device_at(platform: int, number: int) -> cl.Device:
    """The device at an address, ready to compile for."""
    device = cl.get_platforms()[platform].get_devices()[number]
    name_unknown_cpu(device)
    return device


class Driver:
    """One OpenCL context, with its built programs and a queue for each slice."""

    def __init__(self, device: Device, slices: int, cache: Path) -> None:
        warnings.simplefilter("ignore", cl.CompilerWarning)
        self.device = device_at(*device.address)
        self.context = cl.Context([self.device])
        self.programs: dict[Kernel, Any] = {}
        self._built: dict[tuple[str, str], Any] = {}
        self._cache = BinaryCache(cache)
        self._targets = _target_names(self.device)
        self.has_command_buffers = "command_buffers" in device.features
        self.queues = [Queue(self) for _ in range(slices)]

    def compile(
        self, kernels: Iterable[Kernel], device: Device, progress: Callable[[int, int], None]
    ) -> None:
        def build(module: Kernel) -> Any:
            source = source_of(module, device)
            # PoCL's own cache can fail a build that another process is making too.
            with self._cache.build_lock(source) if "clang" in device.features else nullcontext():
                return self.build(source, module, device)

        # Oclgrind crashes if it builds two programs at once.
        threads = 1 if device.runtime.startswith("Oclgrind") else None
        self.programs = build_all(kernels, build, progress, threads)

    def build(self, source: str, module: Kernel, device: Device) -> Any:
        options = opencl_options(module, device)
        if (source, options) in self._built:
            return self._built[source, options]
        key = (source, options, device.label, device.runtime)
        keys = [key, *((source, options, target) for target in self._targets)]
        kept = (self._from_binary(self._cache.read(*one), options) for one in keys)
        program: Any = next((one for one in kept if one is not None), None)
        if program is None:
            # pyopencl's own Program would add a second cache, and generate Python code for every kernel.
            program = cl._cl._Program(self.context, source)
            try:
                program._build(options=options.encode(), devices=None)
            except cl.Error as error:
                log = str(program.get_build_info(self.device, cl.program_build_info.LOG))
                raise DeviceError(f"could not compile {module.files[-1]}: {log.strip() or error}") from None
            # PoCL keeps its own cache, and would compile each kernel a second time to make a binary.
            if "clang" not in device.features:
                binaries: Any = program.get_info(cl.program_info.BINARIES)
                self._cache.write(bytes(binaries[0]), *key)
        self._built[source, options] = program
        return program

    def _from_binary(self, binary: bytes | None, options: str) -> Any:
        if binary is None:
            return None
        try:
            program = cl._cl._Program(self.context, [self.device], [binary])
            program._build(options=options.encode(), devices=None)
        except cl.Error:
            return None
        return program


class Queue:
    """An in-order command queue. Its buffers are pyopencl's."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._context = driver, driver.context
        self._queue = cl.CommandQueue(driver.context)
        # pyopencl waits for a copy when its event is dropped, so events are kept until they are done.
        self._pending: deque[tuple[cl.Event, int]] = deque()
        self._pending_bytes = 0
        self._uploader: Uploader | None = None
        # Called directly, a launch makes no event and lets go of the interpreter, which a kernel that
        # runs in the caller's thread would otherwise hold for as long as it spins.
        self._library = ctypes.CDLL(cl._cl.__file__)
        self._command_buffers = CommandBuffers(self._queue) if driver.has_command_buffers else None

    def attach(self) -> None:
        """Any thread may use an OpenCL queue."""

    def allocate(self, sizes: Mapping[str, int]) -> dict[str, Memory]:
        return {name: cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size) for name, size in sizes.items()}

    def share(self, host: memoryview) -> Memory:
        return cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=host)

    def window(self, memory: Memory, offset_bytes: int, size_bytes: int) -> Memory:
        return memory.get_sub_region(offset_bytes, size_bytes)

    def release(self) -> None:
        self.finish()
        self._uploader = None
        if self._command_buffers is not None:
            self._command_buffers.release()

    def fill(self, memory: Memory, byte: int, size_bytes: int) -> None:
        pattern = np.full(64 if size_bytes % 64 == 0 else 1, byte, np.uint8)
        cl.enqueue_fill_buffer(self._queue, memory, pattern, 0, size_bytes)

    def write(self, memory: Memory, data: Bytes, offset_bytes: int = 0) -> None:
        event = cl._cl._enqueue_write_buffer(self._queue, memory, data, offset_bytes, None, False)
        self._keep(event, len(data))

    def stage(self, memory: Memory, offset_bytes: int, size_bytes: int) -> StagedWrite:
        return staged_for_write(self, memory, offset_bytes, size_bytes)

    def read(self, memory: Memory, size_bytes: int) -> Callable[[], Bytes]:
        data = bytearray(size_bytes)
        event = cl._cl._enqueue_read_buffer(self._queue, memory, data, 0, None, False)
        self._flush()

        def result() -> Bytes:
            event.wait()
            return data

        return result

    def mark(self) -> Callable[[], Bytes]:
        event = cl.enqueue_marker(self._queue)
        self._flush()

        def result() -> Bytes:
            event.wait()
            return b""

        return result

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
        self._copy_rows(host, buffer, start, stop, pitch_bytes, rows, packed)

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
    ) -> None:
        self._copy_rows(buffer, host, start, stop, pitch_bytes, rows, packed)

    def finish(self) -> None:
        self._queue.finish()
        self._pending.clear()
        self._pending_bytes = 0

    def record(self, launches: Sequence[Launch], buffers: Mapping[str, Memory]) -> Callable[[], None]:
        kernels = [self._bound(launch, buffers) for launch in launches]
        queue, enqueue = ctypes.c_void_p(self._queue.int_ptr), self._library.clEnqueueNDRangeKernel
        calls = [
            (
                queue,
                ctypes.c_void_p(kernel.int_ptr),
                3,
                None,
                *(_Sizes(*s) for s in _sizes(launch)),
                0,
                None,
                None,
            )
            for kernel, launch in zip(kernels, launches, strict=True)
        ]

        def replay() -> None:
            for call in calls:
                if status := enqueue(*call):
                    at = calls.index(call)
                    raise DeviceError(
                        f"{kernels[at].function_name} for {launches[at].label} gave OpenCL error {status}"
                    )

        if self._command_buffers is None or len(launches) == 1:
            return replay
        commands = [(kernel, *_sizes(launch)) for kernel, launch in zip(kernels, launches, strict=True)]
        return self._command_buffers.record(commands, replay)

    def record_streamed(
        self, steps: Sequence[DeviceStep], buffers: Mapping[str, Memory], host: Mapping[str, memoryview]
    ) -> Callable[[], None]:
        self._uploader = self._uploader or Uploader(self._queue)
        return self._uploader.record(steps, buffers, host, lambda launches: self.record(launches, buffers))

    def profile(
        self, launches: Sequence[Launch], buffers: Mapping[str, Memory], ready: Callable[[], None]
    ) -> list[tuple[float, float]]:
        ready()
        self.finish()
        queue = cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        kernels = [self._bound(launch, buffers) for launch in launches]
        events = [
            cl.enqueue_nd_range_kernel(queue, kernel, *_sizes(launch))
            for kernel, launch in zip(kernels, launches, strict=True)
        ]
        queue.finish()
        origin = events[0].profile.start
        return [
            ((event.profile.start - origin) / 1e9, (event.profile.end - origin) / 1e9) for event in events
        ]

    def _flush(self) -> None:
        # A runtime may do the work here, and pyopencl's own flush would hold the interpreter meanwhile.
        if status := self._library.clFlush(ctypes.c_void_p(self._queue.int_ptr)):
            raise DeviceError(f"clFlush gave OpenCL error {status}")

    def _bound(self, launch: Launch, buffers: Mapping[str, Memory]) -> Any:
        kernel = cl._cl.Kernel(self._driver.programs[module_of(launch.kernel)], launch.kernel.entry)
        for index, argument in enumerate(launch.arguments):
            if isinstance(argument, int | float):
                kernel.set_arg(index, struct.pack("<i" if isinstance(argument, int) else "<f", argument))
            else:
                kernel.set_arg(index, None if argument is None else buffers[argument])
        return kernel

    def _copy_rows(
        self, to: Any, source: Any, start: int, stop: int, pitch_bytes: int, rows: int, packed: bool
    ) -> None:
        event = cl.enqueue_copy(  # type: ignore[call-overload]
            self._queue,
            to,
            source,
            buffer_origin=(start, 0),
            host_origin=(0 if packed else start, 0),
            region=(stop - start, rows),
            buffer_pitches=(pitch_bytes,),
            host_pitches=(stop - start if packed else pitch_bytes,),
            is_blocking=False,
        )
        self._keep(event, 0)

    def _keep(self, event: cl.Event, size_bytes: int) -> None:
        self._pending.append((event, size_bytes))
        self._pending_bytes += size_bytes
        while len(self._pending) > 32 or self._pending_bytes > _MOST_PENDING_BYTES:
            oldest, size = self._pending.popleft()
            oldest.wait()
            self._pending_bytes -= size


def _target_names(device: cl.Device) -> list[str]:
    """The targets of `rowsplit compile` whose binaries this device may accept."""
    if "cl_intel_device_attribute_query" not in device.extensions or not device.type & cl.device_type.GPU:
        return []
    return intel_target_names(int.from_bytes(raw_device_info(device, _DEVICE_ID_INTEL, 4), sys.byteorder))


def raw_device_info(device: cl.Device, query: int, size_bytes: int) -> bytes:
    """An answer that pyopencl has no name for; empty if the driver refuses."""
    answer, handle = ctypes.create_string_buffer(size_bytes), ctypes.c_void_p(device.int_ptr)
    get_info = ctypes.CDLL(cl._cl.__file__).clGetDeviceInfo
    return b"" if get_info(handle, query, ctypes.c_size_t(size_bytes), answer, None) else answer.raw


def _sizes(launch: Launch) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    x, y, z = launch.groups
    return (x * launch.kernel.group_size, y, z), (launch.kernel.group_size, 1, 1)
