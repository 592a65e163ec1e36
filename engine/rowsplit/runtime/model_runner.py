"""A model loaded on its sessions, as the Runner that the scheduler drives."""

import contextlib
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowsplit.device_spec import host_of
from rowsplit.errors import DeviceError, InputError
from rowsplit.file_stamp import FileStamp
from rowsplit.gguf.header import Header
from rowsplit.ipc.messages import ReadValue
from rowsplit.lower.joined import WHOLE_STEP, WHOLE_STEP_ROWS
from rowsplit.lower.programs import SAMPLE_ALONE
from rowsplit.models.draft import build_with_draft
from rowsplit.ops.common.builder import BODY, HEAD, MTP_BODY, MTP_HEAD, MTP_SECTIONS, SAMPLE
from rowsplit.ops.common.launch_context import pitch
from rowsplit.ops.common.round_table import ROUND
from rowsplit.ops.common.step_metadata import (
    OUTPUT_COUNT,
    SAMPLING,
    STEP,
    TOKEN_COUNT,
    sampling_table,
    step_table,
)
from rowsplit.options import Options
from rowsplit.planning.cost import cost_of
from rowsplit.planning.memory_budget import size_text
from rowsplit.planning.planner import ExecutionPlan
from rowsplit.runtime.calibrate.bandwidth import measure_bandwidth
from rowsplit.runtime.calibrate.measured_plan import plan_model, survey_for_load
from rowsplit.runtime.calibrate.setbacks import Setbacks
from rowsplit.runtime.deployment import Deployment
from rowsplit.runtime.draft_runner import DraftRunner
from rowsplit.runtime.inventory import Inventory
from rowsplit.runtime.model_files import ModelFiles
from rowsplit.runtime.round_runner import RoundRunner
from rowsplit.runtime.supervisor import Answers, Supervisor
from rowsplit.runtime.trace import Trace
from rowsplit.step import KvCopy, Limits, Outcome, Round, SampleParams, Span
from rowsplit_partition.graph import Value

_LAUNCH_FLOPS, _TENSOR_CORE_LAUNCH_FLOPS = 64 * 10**9, 4 * 10**12
"""The most attention in one launch. It may not depend on a GPU's size, or a split would change the bits."""


@dataclass(frozen=True)
class SessionInfo:
    """A running session, as users see it."""

    name: str
    pid: int
    transport: str
    driver: str
    device: str
    share: float
    """Its part of the weights."""
    weight_bytes: int
    allocated_bytes: int
    device_bytes: int
    """The memory of its whole device."""
    host_bytes: int = 0
    """What it keeps in host memory besides, nearly all of it weights."""


@dataclass(frozen=True)
class Times:
    """How long a session has computed, and waited for its peers, and how its expert cache has done."""

    compute_seconds: float
    wait_seconds: float
    expert_hits: int = 0
    expert_look_ups: int = 0


class ModelRunner:
    """Turns forward passes and samples into steps of a `Deployment`."""

    def __init__(
        self,
        execution_plan: ExecutionPlan,
        deployment: Deployment,
        options: Options,
        trace: Trace | None = None,
    ) -> None:
        self.execution_plan, self.deployment = execution_plan, deployment
        self._options, self._trace = options, trace
        self._logits, self._sampled, *self._hidden = execution_plan.plan.graph.outputs
        self._no_logits: Future[NDArray[np.float32]] = Future()
        self._no_logits.set_result(np.empty((0, self._logits.width), np.float32))
        topology, reports = execution_plan.topology, deployment.loaded.result()
        all_weights = sum(report.weight_bytes + report.host_bytes for report in reports.values())
        self.sessions = tuple(
            SessionInfo(
                session.name,
                deployment.supervisor.pid(rank),
                topology.transport.name,
                session.device.driver,
                session.device.label,
                (reports[rank].weight_bytes + reports[rank].host_bytes) / all_weights,
                reports[rank].weight_bytes,
                reports[rank].allocated_bytes,
                session.device.memory_bytes,
                reports[rank].host_bytes,
            )
            for rank, session in enumerate(topology.sessions)
        )
        nodes = [node for node in execution_plan.plan.graph.nodes if node.section not in MTP_SECTIONS]
        self.bytes_per_token = round(sum(cost_of(node).weight_bytes for node in nodes))
        """The weight bytes that a decode step reads."""
        self._flops_per_token = sum(cost_of(node).flops for node in nodes)
        per_key = [cost_of(node, depth=1).flops - cost_of(node).flops for node in nodes]
        self._flops_per_key, self._most_flops_per_key = sum(per_key), int(max(*per_key, 1))

    @cached_property
    def limits(self) -> Limits:
        request = self.execution_plan.plan.request
        gpus = [
            session.device
            for session in self.execution_plan.topology.sessions
            if session.device.kind == "gpu"
        ]
        flops = min((_TENSOR_CORE_LAUNCH_FLOPS if gpu.sm >= 80 else _LAUNCH_FLOPS for gpu in gpus), default=0)
        return replace(
            self.execution_plan.limits,
            stages=sum(bool(request.active(group)) for group in request.groups),
            attention_limit=flops // self._most_flops_per_key,
            # A trace is made one section at a time.
            rounds=ROUND in self.execution_plan.lowered.programs[0].buffer_of and self._trace is None,
        )

    @cached_property
    def draft(self) -> DraftRunner | None:
        if (placement := self.execution_plan.draft) is None:
            return None
        limits = replace(placement.limits(self.limits), attention_limit=self.limits.attention_limit)
        return DraftRunner(placement, limits, self.deployment)

    def describe(self) -> str:
        """The split, in one line."""
        first, topology = self.sessions[0], self.execution_plan.topology
        if len(self.sessions) == 1:
            weights = size_text(first.weight_bytes)
            split = f"{first.name}: {first.device}, {first.driver} driver, {weights} of weights"
        else:
            shares = ", ".join(f"{s.name} {s.share:.0%} ({size_text(s.weight_bytes)})" for s in self.sessions)
            split = f"{topology.mode} split over {first.transport}: {shares}"
        return "; ".join((split, *self.execution_plan.notes))

    def forward(
        self, spans: Sequence[Span], *, read_logits: bool = False, sampled_next: bool = False
    ) -> Future[NDArray[np.float32]]:
        table = self._table = step_table(spans)
        tokens, outputs = int(table[TOKEN_COUNT]), int(table[OUTPUT_COUNT])
        rows = outputs if read_logits else 0
        runs = [(BODY, tokens), (HEAD, outputs)] if outputs else [(BODY, tokens)]
        if sampled_next and not rows and not self._is_tracing:
            self.deployment.hold(STEP, table, runs, self._flops(spans))
            return self._no_logits
        submit = partial(
            self.deployment.submit,
            STEP,
            table,
            flops=self._flops(spans),
            profile=self._is_tracing,
            convert=lambda answers: self._rows(answers, self._logits),
        )
        if outputs and self._is_tracing:
            # The tracks of a trace are lined up one section at a time.
            submit([runs.pop(0)])
        return submit(runs, read=self._read(self._logits, rows))

    def forward_head(self, spans: Sequence[Span]) -> None:
        table = step_table(spans)
        runs = (MTP_BODY, int(table[TOKEN_COUNT])), (MTP_HEAD, int(table[OUTPUT_COUNT]))
        self.deployment.hold(STEP, table, [run for run in runs if run[1]], self._flops(spans))

    def run_round(
        self, round_: Round, *, read_logits: bool = False
    ) -> tuple[Future[NDArray[np.float32]], Future[list[Outcome]]]:
        logits, outcomes = self._rounds.submit(
            round_,
            self._flops([lane.span for lane in round_.lanes]),
            self._read(self._logits, read_logits * len(round_.lanes) * (round_.checked + 1)),
            lambda answers: self._rows(answers, self._logits),
        )
        return logits or self._no_logits, outcomes

    def hidden_states(self, rows: int) -> Future[NDArray[np.float32]]:
        (hidden,) = self._hidden
        read = self._read(hidden, rows)
        return self.deployment.submit(
            STEP, self._table, [], read=read, convert=lambda got: self._rows(got, hidden)
        )

    def copy_kv(self, copies: Sequence[KvCopy]) -> Future[None]:
        return self.deployment.copy_kv(copies)

    def sample(
        self, sample_params: Sequence[SampleParams | None], *, feed_back: bool = True
    ) -> Future[NDArray[np.int32]]:
        rows, section = len(sample_params), SAMPLE if feed_back or self.limits.stages == 1 else SAMPLE_ALONE
        can_join = rows <= WHOLE_STEP_ROWS and WHOLE_STEP in self.execution_plan.lowered.programs[0].sections
        if can_join and self.deployment.withdraw_runs([(BODY, rows), (HEAD, rows)]):
            section = WHOLE_STEP
        return self.deployment.submit(
            SAMPLING,
            sampling_table(sample_params),
            [(section, rows)],
            read=self._read(self._sampled, rows),
            profile=self._is_tracing,
            convert=lambda answers: self._rows(answers, self._sampled)[:, 0].astype(np.int32),
        )

    def times(self) -> tuple[Times, ...]:
        """Each session's time so far. It waits for the steps that are queued."""
        statuses = self.deployment.supervisor.statuses()
        return tuple(
            Times(
                max(s.busy_seconds - s.waited_seconds, 0.0),
                s.waited_seconds,
                s.expert_hits,
                s.expert_look_ups,
            )
            for s in statuses
        )

    def expert_counts(self) -> tuple[int, int]:
        """The hits and the look-ups of all expert caches so far."""
        times = self.times()
        return sum(each.expert_hits for each in times), sum(each.expert_look_ups for each in times)

    def measure_bandwidth(self) -> float:
        """The bytes per second that these sessions can read from memory, all at once."""
        return measure_bandwidth(self.execution_plan.topology, self._options)

    def close(self) -> None:
        self.deployment.supervisor.close()
        if self._trace is not None:
            self._trace.close()

    @cached_property
    def _rounds(self) -> RoundRunner:
        lead = self.execution_plan.lowered.programs[self.execution_plan.plan.lead]
        return RoundRunner(self.deployment, lead, has_head=self.limits.head is not None)

    @property
    def _is_tracing(self) -> bool:
        return self._trace is not None and not self._trace.is_full

    def _flops(self, spans: Sequence[Span]) -> float:
        keys = sum(len(span.tokens) * (span.position + len(span.tokens)) for span in spans)
        return sum(len(span.tokens) for span in spans) * self._flops_per_token + keys * self._flops_per_key

    def _rows(self, answers: Answers, value: Value) -> NDArray[Any]:
        if self._trace is not None:
            self._trace.add(answers.results)
        return np.frombuffer(answers.payload, np.float32).reshape(-1, pitch(value))[:, : value.width]

    def _read(self, value: Value, rows: int) -> ReadValue | None:
        return ReadValue(self.execution_plan.plan.lead, value.name, 4 * rows * pitch(value)) if rows else None


def open_runner(
    header: Header,
    options: Options,
    progress: Callable[[str], None] | None = None,
    *,
    draft: Header | None = None,
    without: Collection[str] = (),
    on_fault: Callable[[DeviceError], None] | None = None,
    files: ModelFiles | None = None,
    inventory: Inventory | None = None,
) -> ModelRunner:
    """Plan, start the workers and load the model. `progress` is called in this thread, and may raise.

    Loads that share `files` and `inventory` have the same weights, hosts and names of devices.
    """
    tell, inventory = progress or (lambda _: None), inventory or Inventory(options)
    options, stamps = inventory.options, {**header.stamps, **(draft.stamps if draft else {})}
    if files is not None:
        files.hold(stamps)
    model, setbacks = build_with_draft(header, draft, options), Setbacks()
    found, without = survey_for_load(options, inventory, without, tell)
    execution_plan = plan_model(model, options, progress, without, setbacks, found)
    while True:
        inventory.planned(execution_plan.topology.sessions)
        try:
            runner = _load(execution_plan, stamps, options, files, _Stages(tell))
        except DeviceError as error:
            if (learnt := setbacks.after(error, execution_plan)) is None:
                raise
            setbacks = learnt
            try:
                execution_plan = plan_model(model, options, progress, without, setbacks, found)
            except InputError as refusal:
                raise DeviceError(f"{error} No smaller plan fits. {refusal}", error.session) from None
        else:
            runner.deployment.supervisor.on_fault = on_fault
            return runner


def _load(
    execution_plan: ExecutionPlan,
    stamps: Mapping[Path, FileStamp],
    options: Options,
    files: ModelFiles | None,
    stages: "_Stages",
) -> ModelRunner:
    sessions = execution_plan.topology.sessions
    notes: SimpleQueue[tuple[str, float] | None] = SimpleQueue()
    with contextlib.ExitStack() as on_failure:
        trace = None
        if options.trace is not None:
            trace = on_failure.enter_context(contextlib.closing(Trace(options.trace, sessions)))
        # The workers start while the front lowers the plan.
        supervisor = Supervisor(
            sessions, options.kernel_folder, lambda *note: notes.put(note), options, files
        )
        on_failure.callback(supervisor.close)
        supervisor.files.hold(stamps)
        for path in stamps if any(host_of(session.name) for session in sessions) else ():
            supervisor.files[path].digest(partial(stages.tell, "hashing the model for other hosts, once"))
        deployment = Deployment(supervisor, execution_plan.lowered)
        deployment.loaded.add_done_callback(lambda _: notes.put(None))
        for note in iter(notes.get, None):
            stages.tell(*note)
        loaded = ModelRunner(execution_plan, deployment, options, trace)
        on_failure.pop_all()
    return loaded


class _Stages:
    """Passes on each stage of a load as it begins, and how far it is whenever it takes a while."""

    def __init__(self, progress: Callable[[str], None]) -> None:
        self._progress = progress
        self._told: dict[str, float] = {}

    def tell(self, stage: str, fraction: float) -> None:
        if stage not in self._told or time.monotonic() - self._told[stage] > 3:
            self._progress(f"{stage}: {fraction:.0%}" if stage in self._told else stage)
            self._told[stage] = time.monotonic()
