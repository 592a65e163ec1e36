"""One case made concrete from a seed: its graph, weights and inputs, and what the references make of them."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from rowsplit.device import Device
from rowsplit.gguf.header import map_tensor
from rowsplit.lower.programs import Lowered, Lowering
from rowsplit.lower.stripes import striped
from rowsplit.ops.common.builder import BODY, HEAD, SAMPLE, Matrix
from rowsplit.ops.common.case import Case, CaseBuilder, CaseStep
from rowsplit.ops.common.op import Call, Floats
from rowsplit.ops.common.step_metadata import PAGE_TOKENS, StepMetadata, sampling_table, step_table
from rowsplit.ops.registry import OPS
from rowsplit.planning.sessions import SessionSpec, choose_transport
from rowsplit.quant.formats import dequantize
from rowsplit.step import Limits
from rowsplit.worker.session import POISON
from rowsplit_partition.graph import Value, ValueKind
from rowsplit_partition.plan import Mode, Plan, PlanRequest
from rowsplit_partition.planner import make_plan

_MOST_OUTPUTS = 32


@dataclass(frozen=True)
class TrialStep:
    """One step, with its inputs."""

    tables: StepMetadata
    rows: dict[str, int]
    """Of each section."""
    inputs: dict[Value, Floats]


class Trial:
    """A case with its random weights and inputs, ready to be lowered for any split."""

    def __init__(
        self, case: Case, seed: int, path: Path, copies: int = 1, *, deterministic: bool = False
    ) -> None:
        """The weights go in the file at `path`. `copies` repeats the graph, with weights of its own."""
        self.case = case
        self.random = np.random.default_rng(
            [seed, zlib.crc32(f"{case.op}{case.name}{case.type_name}".encode())]
        )
        builder = CaseBuilder(path, self.random)
        outputs = tuple(value for _ in range(copies) for value in case.build(builder))
        self.graph = builder.graph(0, outputs)
        self.sections = {node.output: node.section for node in self.graph.nodes}
        readers = {value: node.section for node in self.graph.nodes for value in node.inputs}
        self.steps = [self._step(step, builder, readers) for step in case.steps]
        spans = [span for step in case.steps for span in step.spans]
        states = [value for node in self.graph.nodes for value in node.held if value.kind is ValueKind.STATE]
        self.limits = Limits(
            vocab=max(value.width for value in builder.inputs),
            context=max((span.position + len(span.tokens) for span in spans), default=1),
            page_tokens=PAGE_TOKENS,
            pages=1 + max((page for span in spans for page in span.pages), default=0),
            step_tokens=max(1, *(step.rows[BODY] for step in self.steps)),
            step_outputs=_MOST_OUTPUTS,
            deterministic=deterministic,
            window=max((state.source.window for state in states), default=0),
            window_pages=1 + max((page for span in spans for page in span.window_pages or ()), default=0),
            states=1
            + max((max([s.state_slots.target, *s.state_slots.snapshots.values()]) for s in spans), default=0),
        )

    def lower(
        self, sessions: Sequence[SessionSpec], variant: Device, ratio: Sequence[float], transport: str
    ) -> tuple[Plan, Lowered]:
        request = PlanRequest(
            (tuple(range(len(sessions))),), tuple(ratio), Mode.TENSOR if self.case.summed else Mode.ROW
        )
        plan = make_plan(striped(self.graph, request), request)
        largest = self.case.max_allocation_bytes or variant.max_allocation_bytes
        devices = [
            replace(variant, units=session.device.units, max_allocation_bytes=largest) for session in sessions
        ]
        lowering = Lowering(plan, devices, self.limits, choose_transport(sessions, transport))
        return plan, lowering.lowered()

    @cached_property
    def expected(self) -> list[dict[Value, Floats]]:
        """For each step, each output from the whole, unfused graph, as `[rows, width]`."""
        held = {value: self._held(value) for node in self.graph.nodes for value in node.held}
        results = []
        for step in self.steps:
            values = held | {v: x.astype(float).reshape(-1, *_shape(v)) for v, x in step.inputs.items()}
            for node in self.graph.nodes:
                call = Call([values[value] for value in node.inputs], node.attributes, step.tables)
                values[node.output] = OPS[node.op].reference(call)
            results.append({value: values[value].reshape(-1, value.width) for value in self.graph.outputs})
        return results

    def _step(self, step: CaseStep, builder: CaseBuilder, readers: dict[Value, str]) -> TrialStep:
        tables = StepMetadata(step_table(step.spans), sampling_table(step.sample_params))
        rows = {BODY: len(tables.ids), HEAD: len(tables.output_tokens), SAMPLE: len(step.sample_params)}
        inputs = {
            v: make(self.random, rows[readers[v]]).astype(np.float32) for v, make in builder.inputs.items()
        }
        return TrialStep(tables, rows, inputs)

    def _held(self, value: Value) -> Floats:
        if value.kind is ValueKind.STATE:
            slots = value.source.pages(self.limits) * len(value.source.page_part())
            poison = np.full(value.size_bytes * slots, POISON, np.uint8)
            state: Floats = poison.view(value.source.dtype)
            return state.reshape(value.axes[0].size, -1, *value.source.shape)
        if isinstance(value.source, Matrix):
            tensor = value.source.tensor
            floats = dequantize(map_tensor(tensor).reshape(tensor.shape[0], -1), tensor.type_name)
        else:
            floats = np.array(value.source.literal, np.float32)
        return floats.astype(float).reshape(_shape(value))


def _shape(value: Value) -> list[int]:
    return [axis.size for axis in value.axes]
