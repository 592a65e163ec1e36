"""The reference driver: buffers are NumPy arrays, and a launch calls the op's reference on its slice."""

import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from rowsplit.device import Device
from rowsplit.drivers.protocol import Bytes, Memory, StagedWrite
from rowsplit.ops.common.op import Call, Floats
from rowsplit.ops.common.step_metadata import StepMetadata
from rowsplit.ops.registry import OPS
from rowsplit.program import Kernel, Launch
from rowsplit.quant.formats import FORMATS
from rowsplit.quant.repack import loaded_floats


class Driver:
    """It has no device to open."""

    def __init__(self, device: Device, slices: int, cache: Path) -> None:
        self.queues = [Queue() for _ in range(slices)]

    def compile(
        self, kernels: Iterable[Kernel], device: Device, progress: Callable[[int, int], None]
    ) -> None:
        """References need no compiling."""


class Queue:
    """All work is done by the time that a call returns."""

    def attach(self) -> None:
        """Any thread may use it."""

    def allocate(self, sizes: Mapping[str, int]) -> dict[str, Memory]:
        return {name: np.empty(size, np.uint8) for name, size in sizes.items()}

    def share(self, host: memoryview) -> Memory:
        return np.frombuffer(host, np.uint8)

    def window(self, memory: Memory, offset_bytes: int, size_bytes: int) -> Memory:
        return memory[offset_bytes : offset_bytes + size_bytes]

    def release(self) -> None:
        """Arrays go with their last reference."""

    def fill(self, memory: Memory, byte: int, size_bytes: int) -> None:
        memory[:size_bytes] = byte

    def write(self, memory: Memory, data: Bytes, offset_bytes: int = 0) -> None:
        memory[offset_bytes : offset_bytes + len(data)] = np.frombuffer(data, np.uint8)

    def stage(self, memory: Memory, offset_bytes: int, size_bytes: int) -> StagedWrite:
        return memory[offset_bytes : offset_bytes + size_bytes].data, lambda: None

    def read(self, memory: Memory, size_bytes: int) -> Callable[[], Bytes]:
        data: bytes = memory[:size_bytes].tobytes()
        return lambda: data

    def mark(self) -> Callable[[], Bytes]:
        return bytes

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
        first, pitch = (0, stop - start) if packed else (start, pitch_bytes)
        on_host = _rows(self.share(host), pitch, rows)[:, first : first + stop - start]
        on_host[:] = _rows(buffer, pitch_bytes, rows)[:, start:stop]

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
        first, pitch = (0, stop - start) if packed else (start, pitch_bytes)
        on_host = _rows(self.share(host), pitch, rows)[:, first : first + stop - start]
        _rows(buffer, pitch_bytes, rows)[:, start:stop] = on_host

    def finish(self) -> None:
        """Nothing is ever pending."""

    def record(self, launches: Sequence[Launch], buffers: Mapping[str, Memory]) -> Callable[[], None]:
        def replay() -> None:
            for launch in launches:
                _run(launch, buffers)

        return replay

    def profile(
        self, launches: Sequence[Launch], buffers: Mapping[str, Memory], ready: Callable[[], None]
    ) -> list[tuple[float, float]]:
        ready()
        origin, times = time.perf_counter(), []
        for launch in launches:
            start = time.perf_counter() - origin
            _run(launch, buffers)
            times.append((start, time.perf_counter() - origin))
        return times


def _rows(array: Floats, pitch: int, rows: int) -> Floats:
    return array[: rows * pitch].reshape(rows, pitch)


def _run(launch: Launch, buffers: Mapping[str, Memory]) -> None:
    call = json.loads(str(launch.kernel.defines[0][1]))
    counts_name, count_at, *names = launch.arguments
    counts, step, sample_params, out, *inputs = (buffers[str(name)] for name in (counts_name, *names))
    counts = counts.view(np.int32)
    if not counts[count_at]:
        return
    operands = [_operand(spec, data, counts) for spec, data in zip(call["inputs"], inputs, strict=True)]
    tables = StepMetadata(step.view(np.int32), sample_params.view(np.int32))
    given = Call(operands, call["attributes"], tables, call["first"], range(*call["stripe"]))
    op = OPS[launch.kernel.entry]
    result = op.lookup.keys(given) if op.lookup and call["keys_only"] else op.reference(given)
    result = result.reshape(len(result), -1)
    first = call["output"]["first"]
    rows = _rows(out.view(np.float32), call["output"]["pitch"], len(result))
    np.copyto(rows[:, first : first + result.shape[1]], result, where=~np.ma.getmaskarray(result))


def _operand(spec: Mapping[str, Any], data: Floats, counts: Floats) -> Floats:
    shape = spec["shape"]
    if spec["kind"] == "state":
        state: Floats = data.view(spec["type"])
        return state.reshape(shape[0], -1, *shape[1:])
    if spec["kind"] == "matrix":
        rows, columns = prod(shape[: spec["row_axes"]]), prod(shape[spec["row_axes"] :])
        stored = _rows(data, FORMATS[spec["type"]].loaded_bytes(columns), rows)
        return loaded_floats(stored, spec["type"]).astype(float).reshape(shape)
    floats, part = data.view(np.float32), slice(spec["first"], spec["first"] + prod(shape))
    if spec["kind"] == "vector":
        return floats[part].astype(float).reshape(shape)
    rows = len(floats) // spec["pitch"] if spec["count_at"] is None else counts[spec["count_at"]]
    return _rows(floats, spec["pitch"], rows)[:, part].astype(float).reshape(rows, *shape)
