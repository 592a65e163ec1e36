"""A model loaded on its sessions, as the Runner that the scheduler drives."""

import contextlib
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowsplit.errors import DeviceError
from rowsplit.models.table import build_model
from rowsplit.ops.common.builder import BODY, HEAD, SAMPLE
from rowsplit.ops.common.site import pitch
from rowsplit.ops.common.tables import DRAWS, OUTPUT_COUNT, STEP, TOKEN_COUNT, draws_table, step_table
from rowsplit.options import Options
from rowsplit.session.bandwidth import measure_bandwidth
from rowsplit.session.blueprint import Blueprint, arrange, draft, find_devices
from rowsplit.session.cluster import Answers, Cluster
from rowsplit.session.deployment import Deployment
from rowsplit.step import Draw, Limits, Span
from rowsplit.weights.header import Header
from rowsplit_partition.graph import Kind, Value


@dataclass(frozen=True)
class SessionInfo:
    name: str
    pid: int
    transport: str
    driver: str
    device: str
    share: float
    """Its part of the weights."""
    weight_bytes: int
    allocated_bytes: int


@dataclass(frozen=True)
class Times:
    compute_seconds: float
    wait_seconds: float


class LoadedModel:
    def __init__(self, blueprint: Blueprint, deployment: Deployment, options: Options) -> None:
        self.blueprint, self.deployment, self._options = blueprint, deployment, options
        self._logits, self._drawn = blueprint.plan.graph.outputs
        arrangement, reports = blueprint.arrangement, deployment.loaded.result()
        all_weights = sum(report["weight_bytes"] for report in reports.values())
        self.sessions = tuple(
            SessionInfo(
                seat.name,
                deployment.cluster.pid(rank),
                arrangement.transport.name,
                seat.device.driver,
                seat.device.label,
                reports[rank]["weight_bytes"] / all_weights,
                **reports[rank],
            )
            for rank, seat in enumerate(arrangement.seats)
        )
        nodes = blueprint.plan.graph.nodes
        read = [
            value for node in nodes if node.op != "embed" for value in node.held if value.kind is Kind.WEIGHT
        ]
        self.bytes_per_token = sum(value.size_bytes for value in read)
        """The weight bytes that a decode step reads."""
        self._flops_per_token = 2 * sum(value.width for value in read)
        self._flops_per_key = 4 * sum(node.output.width for node in nodes if node.op == "attention")

    @property
    def limits(self) -> Limits:
        return self.blueprint.limits

    def describe(self) -> str:
        """The split, in one line."""
        first = self.sessions[0]
        if len(self.sessions) == 1:
            return (
                f"{first.name}: {first.device}, {first.driver} driver, {_size(first.weight_bytes)} of weights"
            )
        shares = ", ".join(f"{s.name} {s.share:.0%} ({_size(s.weight_bytes)})" for s in self.sessions)
        return f"{self.blueprint.arrangement.mode} split over {first.transport}: {shares}"

    def forward(self, spans: Sequence[Span], *, read_logits: bool = False) -> Future[NDArray[np.float32]]:
        table = step_table(spans)
        tokens, outputs = int(table[TOKEN_COUNT]), int(table[OUTPUT_COUNT])
        keys = sum(len(span.tokens) * (span.position + len(span.tokens)) for span in spans)
        rows = outputs if read_logits else 0
        return self.deployment.submit(
            STEP,
            table,
            [(BODY, tokens), (HEAD, outputs)] if outputs else [(BODY, tokens)],
            read=self._read(self._logits, rows),
            flops=tokens * self._flops_per_token + keys * self._flops_per_key,
            convert=lambda answers: _rows(answers, self._logits),
        )

    def sample(self, draws: Sequence[Draw]) -> Future[NDArray[np.int32]]:
        return self.deployment.submit(
            DRAWS,
            draws_table(draws),
            [(SAMPLE, len(draws))],
            read=self._read(self._drawn, len(draws)),
            convert=lambda answers: _rows(answers, self._drawn)[:, 0].astype(np.int32),
        )

    def times(self) -> tuple[Times, ...]:
        """Each session's time so far. It waits for the steps that are queued."""
        results = self.deployment.cluster.request({"do": "times"}).result().results
        return tuple(Times(max(busy - wait, 0.0), wait) for _, (busy, wait) in sorted(results.items()))

    def measure_bandwidth(self) -> float:
        """The bytes per second that these sessions can read from memory, all at once."""
        return measure_bandwidth(self.blueprint.arrangement.seats, self._options.kernel_folder)

    def close(self) -> None:
        self.deployment.cluster.close()

    def _read(self, value: Value, rows: int) -> tuple[int, str, int] | None:
        return (self.blueprint.plan.lead, value.name, 4 * rows * pitch(value)) if rows else None


def open_runner(
    header: Header,
    options: Options,
    progress: Callable[[str], None] | None = None,
    *,
    without: Collection[str] = (),
    on_fault: Callable[[DeviceError], None] | None = None,
) -> LoadedModel:
    """Plan, start the workers and load the model. `progress` is called in this thread, and may raise."""
    model = build_model(header)
    arrangement = arrange(options, find_devices(options), without)
    notes: SimpleQueue[tuple[str, float] | None] = SimpleQueue()
    # The workers start while the front plans.
    cluster = Cluster(arrangement.seats, options.kernel_folder, lambda *note: notes.put(note))
    try:
        blueprint = draft(model, options, arrangement)
        deployment = Deployment(cluster, blueprint.lowered)
        deployment.loaded.add_done_callback(lambda _: notes.put(None))
        _relay(notes, progress)
        loaded = LoadedModel(blueprint, deployment, options)
    except BaseException:
        cluster.close()
        raise
    cluster.on_fault = on_fault
    return loaded


def _relay(notes: SimpleQueue[tuple[str, float] | None], progress: Callable[[str], None] | None) -> None:
    """Pass on each stage of the load as it begins, and how far it is whenever it takes a while."""
    told: dict[str, float] = {}
    while True:
        with contextlib.suppress(Empty):
            if (note := notes.get(timeout=0.5)) is None:
                return
            doing, share = note
            if progress is not None and time.monotonic() - told.get(doing, 0.0) > 3:
                progress(f"{doing}: {share:.0%}" if doing in told else doing)
                told[doing] = time.monotonic()


def _rows(answers: Answers, value: Value) -> NDArray[Any]:
    return np.frombuffer(answers.payload, np.float32).reshape(-1, pitch(value))[:, : value.width]


def _size(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.2f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.1f} MiB"
