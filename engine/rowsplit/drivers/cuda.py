"""The CUDA driver. An op batch is a graph, and each slice of a GPU is a green context with its own SMs."""

import ctypes
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any

from cuda.bindings import driver as cu

from rowsplit.device import Device
from rowsplit.drivers import nvrtc
from rowsplit.drivers.binary_cache import BinaryCache
from rowsplit.drivers.cuda_api import call, new_event
from rowsplit.drivers.cuda_staging import StagingRing, WeightSlots
from rowsplit.drivers.kernel_source import build_all, module_of, source_of
from rowsplit.drivers.protocol import Bytes, Memory, StagedWrite, staged_for_write
from rowsplit.errors import DeviceError
from rowsplit.program import Branch, DeviceStep, Join, Kernel, Launch, Upload, kernels_of
from rowsplit_collectives.host_memory import address_of

_ALIGNMENT_BYTES = 256
_BLOCK_BYTES = 2 << 20
_HANDLE_BYTES = 64
_MOST_RESIDENT_KERNELS = 128
"""That a GPU runs at once, over all of its slices."""
_STACK_BYTES = 128
"""The driver sets this much aside for every thread that the GPU can hold, until a kernel needs more.
Its default of 1 KiB takes 264 MiB of an H100."""
_STAMP = Kernel("stamp", ("rowsplit/drivers/cuda_stamp.cl",), (), 1)
_STAMPS, _MOST_STAMPS = "stamps", 1 << 16


class Driver:
    """One GPU, with its compiled binaries and a queue for each slice."""

    def __init__(self, device: Device, slices: int, cache: Path) -> None:
        call(cu.cuInit, 0)
        handle = call(cu.cuDeviceGet, device.address[0])
        primary = call(cu.cuDevicePrimaryCtxRetain, handle)
        self._primary, self._stack_bytes = primary, 0
        self.reserve_stack(_STACK_BYTES)
        # The card's own, since `device` may have been given fewer abilities in order to try other kernels.
        major, minor = (
            call(cu.cuDeviceGetAttribute, which, handle)
            for which in (
                cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self._device, self._sm, self._cache = device, 10 * major + minor, BinaryCache(cache)
        self.binaries: dict[Kernel, bytes] = {}
        self.overlaps = False
        """Whether the kernels let the next one start before they end."""
        self.most_waiting = max(_MOST_RESIDENT_KERNELS // slices // 2, 1)
        """Of one queue's kernels. More could keep out those of the very slice that they wait for."""
        self.registered: dict[int, Any] = {}
        contexts = [primary] if slices == 1 else _green_contexts(handle, slices, device.units)
        self.queues = [Queue(self, context) for context in contexts]

    def compile(
        self, kernels: Iterable[Kernel], device: Device, progress: Callable[[int, int], None]
    ) -> None:
        self.binaries = build_all(kernels, partial(self._build, device=device), progress)
        self.overlaps = device.sm >= 90

    def reserve_stack(self, size_bytes: int) -> None:
        """Attach a queue again after it.

        Left to itself the driver grows the stack at a kernel's first launch, and waits for the GPU to be
        idle, which it never is while another slice waits for that kernel.
        """
        if size_bytes > self._stack_bytes:
            call(cu.cuCtxSetCurrent, self._primary)
            call(cu.cuCtxSetLimit, cu.CUlimit.CU_LIMIT_STACK_SIZE, size_bytes)
            self._stack_bytes = size_bytes

    def add_stamp(self) -> None:
        """Compiles the kernel that only a profile needs. Attach a queue again after it."""
        if module_of(_STAMP) not in self.binaries:
            self.binaries[module_of(_STAMP)] = self._build(module_of(_STAMP), self._device)

    def _build(self, module: Kernel, device: Device) -> bytes:
        source, options, version = source_of(module, device), nvrtc.options_for(self._sm), nvrtc.version()
        binary = self._cache.read(source, *options, version)
        if binary is None or not self._loads(binary):
            binary, _ = nvrtc.compile_source(source, options, module.files[-1])
            self._cache.write(binary, source, *options, version)
        return binary

    def _loads(self, binary: bytes) -> bool:
        """Whether the driver takes a binary, which another compiler may have made. It is kept if so."""
        call(cu.cuCtxSetCurrent, self.queues[0].context)
        try:
            self.queues[0].module(binary)
        except DeviceError:
            return False
        return True


def _green_contexts(handle: Any, slices: int, units_each: int) -> list[Any]:
    everything = call(cu.cuDeviceGetDevResource, handle, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    # No kernel uses clusters, so slices need not follow the chip's own grouping, which would strand SMs.
    finely = 1
    parts, count, _ = call(cu.cuDevSmResourceSplitByCount, slices, everything, finely, units_each)
    contexts = []
    for number in range(slices):
        description = call(cu.cuDevResourceGenerateDesc, [parts[number % count]], 1)
        flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        contexts.append(call(cu.cuCtxFromGreenCtx, call(cu.cuGreenCtxCreate, description, handle, flags)))
    return contexts


class PeerMemory:
    """Memory that other processes' GPUs write to, through CUDA IPC. Attach a queue again after any call."""

    def __init__(self, device: Device) -> None:
        # Slices see the primary context's memory, and a handle may be open in only one context.
        self._context = call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, device.address[0]))
        self._allocated: list[int] = []
        self._opened: list[int] = []

    def allocate(self, size_bytes: int) -> int:
        # In whole blocks, since a handle gives away all of the block that it points into.
        self._allocated.append(int(self._call(cu.cuMemAlloc, -(-size_bytes // _BLOCK_BYTES) * _BLOCK_BYTES)))
        return self._allocated[-1]

    def export(self, address: int) -> str:
        handle = self._call(cu.cuIpcGetMemHandle, address)
        return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES).hex()

    def open(self, exported: str) -> int:
        handle = cu.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), bytes.fromhex(exported).ljust(_HANDLE_BYTES), _HANDLE_BYTES)
        flags = cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        self._opened.append(int(self._call(cu.cuIpcOpenMemHandle, handle, int(flags))))
        return self._opened[-1]

    def close_opened(self) -> None:
        while self._opened:
            self._call(cu.cuIpcCloseMemHandle, self._opened.pop())

    def free(self) -> None:
        while self._allocated:
            self._call(cu.cuMemFree, self._allocated.pop())

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        call(cu.cuCtxSetCurrent, self._context)
        return call(function, *arguments)


class Queue:
    """A stream in one context. Its buffers are device addresses."""

    def __init__(self, driver: Driver, context: Any) -> None:
        self._driver, self.context = driver, context
        self.attach()
        self._stream = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._ring, self._slots = StagingRing(self._stream), WeightSlots(self._stream)
        self._modules: dict[bytes, Any] = {}
        self._functions: dict[tuple[bytes, str], Any] = {}
        self._undo: list[tuple[Callable[..., Any], Any]] = []

    def attach(self) -> None:
        call(cu.cuCtxSetCurrent, self.context)

    def module(self, binary: bytes) -> Any:
        if binary not in self._modules:
            self._modules[binary] = call(cu.cuModuleLoadData, binary)
        return self._modules[binary]

    def allocate(self, sizes: Mapping[str, int]) -> dict[str, Memory]:
        # One allocation, since each would be rounded up to 2 MiB.
        padded = [-(-size // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for size in sizes.values()]
        slab = call(cu.cuMemAlloc, max(sum(padded), 1))
        self._undo.append((cu.cuMemFree, slab))
        return dict(zip(sizes, accumulate(padded, initial=int(slab)), strict=False))

    def share(self, host: memoryview) -> Memory:
        address, registered = address_of(host), self._driver.registered
        if address not in registered:
            flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
            call(cu.cuMemHostRegister, address, len(host), flags)
            registered[address] = self
        return int(call(cu.cuMemHostGetDevicePointer, address, 0))

    def window(self, memory: Memory, offset_bytes: int, size_bytes: int) -> Memory:
        return memory + offset_bytes

    def release(self) -> None:
        self.finish()
        while self._undo:
            call(*self._undo.pop())
        for address in [address for address, queue in self._driver.registered.items() if queue is self]:
            call(cu.cuMemHostUnregister, address)
            del self._driver.registered[address]

    def fill(self, memory: Memory, byte: int, size_bytes: int) -> None:
        call(cu.cuMemsetD8Async, memory, byte, size_bytes, self._stream)

    def write(self, memory: Memory, data: Bytes, offset_bytes: int = 0) -> None:
        self._ring.write(memory + offset_bytes, data)

    def stage(self, memory: Memory, offset_bytes: int, size_bytes: int) -> StagedWrite:
        if size_bytes in WeightSlots.SIZES:
            return self._slots.stage(memory + offset_bytes, size_bytes)
        return staged_for_write(self, memory, offset_bytes, size_bytes)

    def read(self, memory: Memory, size_bytes: int) -> Callable[[], Bytes]:
        return self._ring.read(memory, size_bytes)

    def mark(self) -> Callable[[], Bytes]:
        return self._ring.read(0, 0)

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
        on_host = (address_of(host), stop - start) if packed else (address_of(host) + start, pitch_bytes)
        self._copy_rows(on_host, (buffer + start, pitch_bytes), stop - start, rows)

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
        on_host = (address_of(host), stop - start) if packed else (address_of(host) + start, pitch_bytes)
        self._copy_rows((buffer + start, pitch_bytes), on_host, stop - start, rows)

    def finish(self) -> None:
        call(cu.cuStreamSynchronize, self._stream)
        self._slots.free()

    def record(self, launches: Sequence[Launch], buffers: Mapping[str, Memory]) -> Callable[[], None]:
        return self.record_streamed(launches, buffers, {})

    def record_streamed(
        self, steps: Sequence[DeviceStep], buffers: Mapping[str, Memory], host: Mapping[str, memoryview]
    ) -> Callable[[], None]:
        # Modules may not be loaded during a capture.
        functions = {kernel: self._function(kernel) for kernel in kernels_of(steps)}
        ends: dict[int, Any] = {}

        def capture(steps: Sequence[DeviceStep], stream: Any) -> None:
            follows_kernel, waiting = False, 0
            for step in steps:
                if isinstance(step, Launch):
                    # Small kernels start long before their turn; a matmul lets none start before its own.
                    # Attention counts as one but does, so a queue may have twice `most_waiting`.
                    waiting = 0 if step.kernel.large_local_bytes else waiting + 1
                    has_room = waiting == 0 or waiting % self._driver.most_waiting > 0
                    overlap = follows_kernel and has_room and self._driver.overlaps and stream is self._stream
                    self._launch(step, functions[step.kernel], buffers, stream, overlap=overlap)
                elif isinstance(step, Upload):
                    source = address_of(host[step.source]) + step.offset_bytes
                    call(cu.cuMemcpyHtoDAsync, buffers[step.buffer], source, step.size_bytes, stream)
                elif isinstance(step, Branch):
                    call(cu.cuStreamWaitEvent, self._side_stream, self._event(stream), 0)
                    capture(step.steps, self._side_stream)
                    ends[step.number] = self._event(self._side_stream)
                    continue
                elif step.number in ends:
                    call(cu.cuStreamWaitEvent, stream, ends.pop(step.number), 0)
                follows_kernel = isinstance(step, Launch)

        call(cu.cuStreamBeginCapture, self._stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        capture(steps, self._stream)
        # A graph ends only with all of its branches.
        capture([Join(number) for number in ends], self._stream)
        graph = call(cu.cuStreamEndCapture, self._stream)
        branches = any(isinstance(step, Branch) for step in steps)
        flags = cu.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY if branches else 0
        executable = call(cu.cuGraphInstantiate, graph, int(flags))
        call(cu.cuGraphDestroy, graph)
        self._undo.append((cu.cuGraphExecDestroy, executable))
        return lambda: call(cu.cuGraphLaunch, executable, self._stream)

    @cached_property
    def _side_stream(self) -> Any:
        """For branches. Their few work-groups go ahead of the many that the main stream has waiting."""
        _, highest = call(cu.cuCtxGetStreamPriorityRange)
        return call(cu.cuStreamCreateWithPriority, cu.CUstream_flags.CU_STREAM_NON_BLOCKING, highest)

    def _event(self, stream: Any) -> Any:
        event = new_event()
        self._undo.append((cu.cuEventDestroy, event))
        call(cu.cuEventRecord, event, stream)
        return event

    def profile(
        self, launches: Sequence[Launch], buffers: Mapping[str, Memory], ready: Callable[[], None]
    ) -> list[tuple[float, float]]:
        # In a graph, or the gaps between kernels would be the host's. The clock is read by kernels, since a
        # graph that records timed events can stall while another slice's kernel waits for it.
        if len(launches) >= _MOST_STAMPS:
            raise DeviceError(f"a batch of {len(launches)} kernels is too long to profile")
        self._driver.add_stamp()
        self.attach()
        stamps = [Launch(_STAMP, (1, 1, 1), (_STAMPS, n), "") for n in range(len(launches) + 1)]
        steps = [stamps[0], *chain.from_iterable(zip(launches, stamps[1:], strict=True))]
        functions = {kernel: self._function(kernel) for kernel in kernels_of(steps)}
        buffers = {**buffers, _STAMPS: self._stamps}
        call(cu.cuStreamBeginCapture, self._stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        for step in steps:
            self._launch(step, functions[step.kernel], buffers, self._stream, overlap=False)
        graph = call(cu.cuStreamEndCapture, self._stream)
        executable = call(cu.cuGraphInstantiate, graph, 0)
        call(cu.cuGraphUpload, executable, self._stream)
        self.finish()
        ready()
        call(cu.cuGraphLaunch, executable, self._stream)
        self.finish()
        call(cu.cuGraphExecDestroy, executable)
        call(cu.cuGraphDestroy, graph)
        times = (ctypes.c_uint64 * len(stamps)).from_address(self._stamps)
        return list(pairwise((time - times[0]) / 1e9 for time in times))

    @cached_property
    def _stamps(self) -> int:
        """The address of host memory that kernels can write."""
        return int(call(cu.cuMemHostAlloc, 8 * _MOST_STAMPS, cu.CU_MEMHOSTALLOC_DEVICEMAP))

    def _function(self, kernel: Kernel) -> Any:
        key = self._driver.binaries[module_of(kernel)], kernel.entry
        if key not in self._functions:
            function = call(cu.cuModuleGetFunction, self.module(key[0]), kernel.entry.encode())
            self._functions[key] = function
            stack = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
            self._driver.reserve_stack(call(cu.cuFuncGetAttribute, stack, function))
            self.attach()
            # The driver would keep the rest as a cache, and the next kernel could not start beside this one.
            if self._driver.overlaps and kernel.large_local_bytes > 100 << 10:
                carve_out = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
                call(cu.cuFuncSetAttribute, function, carve_out, 100)
        attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if kernel.large_local_bytes > 8 << 10:
            call(cu.cuFuncSetAttribute, self._functions[key], attribute, kernel.large_local_bytes)
        return self._functions[key]

    def _launch(
        self, launch: Launch, function: Any, buffers: Mapping[str, Memory], stream: Any, *, overlap: bool
    ) -> None:
        layout = "".join("f4x" if isinstance(argument, float) else "q" for argument in launch.arguments)
        values = [buffers[a] if isinstance(a, str) else 0 if a is None else a for a in launch.arguments]
        packed = ctypes.create_string_buffer(struct.pack("<" + layout, *values))
        first = ctypes.addressof(packed)
        pointers = (ctypes.c_void_p * len(values))(*range(first, first + 8 * len(values), 8))

        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.groups
        config.blockDimX = launch.kernel.group_size + launch.kernel.helpers
        config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes, config.hStream = launch.kernel.large_local_bytes, stream
        if overlap:
            attribute = cu.CUlaunchAttribute()
            attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        call(cu.cuLaunchKernelEx, config, function, ctypes.addressof(pointers), 0)

    def _copy_rows(self, to: tuple[int, int], source: tuple[int, int], width_bytes: int, rows: int) -> None:
        """Each side is an address and a pitch."""
        copy = cu.CUDA_MEMCPY2D()
        copy.srcMemoryType = copy.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED
        copy.srcDevice, copy.srcPitch = source
        copy.dstDevice, copy.dstPitch = to
        copy.WidthInBytes, copy.Height = width_bytes, rows
        call(cu.cuMemcpy2DAsync, copy, self._stream)
