"""Runs a model's graph through the NumPy references in this process, one node and one slab at a time.

Only a slab of one weight is ever in memory, so a model that needs many devices can be checked on one host.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rowsplit.device import Device
from rowsplit.drivers.reference import Queue
from rowsplit.ipc.weight_file import WeightFile
from rowsplit.lower.programs import sections_of
from rowsplit.lower.reference_calls import reference_launch
from rowsplit.ops.common.builder import BODY, Matrix
from rowsplit.ops.common.launch_context import Allocations, LaunchContext, pitch
from rowsplit.ops.common.step_metadata import SAMPLING, STEP, StepMetadata
from rowsplit.program import FileRegion
from rowsplit.quant.formats import GROUP
from rowsplit.quant.repack import fetch, fetched_bytes, pieces
from rowsplit.step import Limits
from rowsplit_partition.chunks import Range
from rowsplit_partition.graph import Graph, Node, Value, ValueKind
from rowsplit_partition.plan import Task

Rows = NDArray[np.float32]

_SLAB_WEIGHTS = 1 << 24
_HOST = Device("cpu0", "cpu", "reference", "", 1, 0, 0, 0, 1)


class ReferenceModel:
    """One step of a whole model in NumPy, run node by node."""

    def __init__(self, graph: Graph, limits: Limits, tables: StepMetadata) -> None:
        """It takes one step, which `tables` describe."""
        self._limits, self._queue = limits, Queue()
        self._sections = sections_of(graph)
        self._buffer_of = {value: f"rows {value.name}" for value in self._sections}
        self._buffers = {STEP: tables.step.view(np.uint8), SAMPLING: tables.sample_params.view(np.uint8)}

    def run(self, node: Node) -> Rows:
        """Its output rows. Later nodes read these very rows, so what the caller writes there counts."""
        for value in (value for value in node.inputs if value.kind is ValueKind.ACTIVATION):
            self._rows(value)
        out, total = self._rows(node.output), None
        for task in _slabs(node):
            self._launch(task)
            if task.axis is not None and task.axis == node.signature.summed:
                total = out.copy() if total is None else total + out
        if total is not None:
            out[:] = total
        return out[:, : node.output.width]

    def run_rounded(self, node: Node, rounded: Mapping[Value, Rows]) -> Rows | None:
        """As `run`, with the rounding that kernels are allowed: 8-bit activations for quantized weights.

        `rounded` has the inputs that such rounding has reached already. None if it changes nothing here.
        """
        inputs = [value for value in node.inputs if value.kind is ValueKind.ACTIVATION]
        changed = {value: rounded[value] for value in inputs if value in rounded}
        quantized = any(isinstance(v.source, Matrix) and v.source.format.quantized for v in node.held)
        if quantized and node.inputs[0].kind is ValueKind.ACTIVATION:
            x = node.inputs[0]
            changed[x] = _to_bytes(changed.get(x, self._rows(x)[:, : x.width]))
        if not changed or any(value.kind is ValueKind.STATE for value in node.held):
            return None
        exact = {value: self._rows(value).copy() for value in changed}
        for value, rows in changed.items():
            self._rows(value)[:, : value.width] = rows
        result = self.run(node).copy()
        for value, rows in exact.items():
            self._rows(value)[:] = rows
        return result

    def _rows(self, value: Value) -> Rows:
        count = self._limits.step_tokens if self._sections[value] == BODY else self._limits.step_outputs
        data = self._buffers.setdefault(self._buffer_of[value], np.zeros(4 * count * pitch(value), np.uint8))
        return data.view(np.float32).reshape(count, -1)

    def _launch(self, task: Task) -> None:
        held = Allocations()
        ctx = LaunchContext(
            _HOST, 0, self._limits, task.node.section, self._limits.step_tokens, self._buffer_of, {}, held
        )
        launch = reference_launch(ctx, task, self._sections)
        weights = {}
        for name, buffer in held.buffers.items():
            if name in held.loads:
                weights[name] = np.zeros(buffer.size_bytes, np.uint8)
                for offset_bytes, piece in pieces(held.loads[name]):
                    fetch(piece, _read, weights[name][offset_bytes:][: fetched_bytes(piece)].data)
            else:
                self._buffers.setdefault(name, np.zeros(buffer.size_bytes, np.uint8))
        self._queue.record([launch], self._buffers | weights)()


def _to_bytes(rows: Rows) -> Rows:
    groups = rows.reshape(len(rows), -1, GROUP)
    step = np.maximum(np.abs(groups).max(axis=2, keepdims=True), np.float32(1e-30)) / 127
    rounded: Rows = np.round(groups / step) * step
    return rounded.reshape(rows.shape)


def _slabs(node: Node) -> Iterator[Task]:
    signature = node.signature
    axis = signature.free or signature.summed
    granule = signature.free_granule if signature.free else signature.summed_granule
    weights = sum(
        value.width for value in node.held if value.kind is ValueKind.WEIGHT and value.axis_under(axis)
    )
    if axis is None or weights <= _SLAB_WEIGHTS or any(value.kind is ValueKind.STATE for value in node.held):
        yield Task(node, None, {0: Range(0, node.output.axes[0].size)})
        return
    units = max(axis.size * _SLAB_WEIGHTS // weights // granule, 1) * granule
    for start in range(0, axis.size, units):
        yield Task(node, axis, {0: Range(start, min(start + units, axis.size))})


def _read(path: Path, region: FileRegion) -> NDArray[np.uint8]:
    with closing(WeightFile(path)) as file:
        return file.read(region)
