"""The one suite that every transport must pass. A test module imports it and gives it a `rig` fixture.

The graph is a chain of residual blocks, so a stale or missing piece in any exchange shows in the output.
"""

import os
import signal
import time
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import psutil
import pytest

from rowsplit import DeviceError
from rowsplit.gguf.header import map_tensor
from rowsplit.ipc.messages import GetStatus, ReadValue, WriteValue
from rowsplit.lower import fused_exchanges
from rowsplit.lower.programs import Lowering
from rowsplit.ops.add import add
from rowsplit.ops.common.builder import BODY
from rowsplit.ops.common.case import F16_ROUNDING, CaseBuilder, tokens
from rowsplit.ops.common.launch_context import pitch
from rowsplit.ops.common.step_metadata import PAGE_TOKENS, STEP, step_table
from rowsplit.ops.matmul import matmul
from rowsplit.options import Options
from rowsplit.planning.sessions import choose_transport, session_specs
from rowsplit.runtime import deployment as deployments
from rowsplit.runtime.deployment import Deployment
from rowsplit.runtime.launch.host_survey import find_devices
from rowsplit.runtime.supervisor import Supervisor
from rowsplit.step import Limits
from rowsplit_partition.graph import Axis
from rowsplit_partition.plan import Mode, PlanRequest
from rowsplit_partition.planner import make_plan

WIDTH, LAYERS, MOST_ROWS = 256, 3, 16
LIMITS = Limits(vocab=1, context=1, page_tokens=PAGE_TOKENS, pages=1, step_tokens=MOST_ROWS, step_outputs=1)
ONE_GROUP, THREE_GROUPS = ((0, 1, 2),), ((0,), (1,), (2,))
SPLITS = {
    "row, unequal": PlanRequest(ONE_GROUP, (4, 3, 1)),
    "row, an empty share": PlanRequest(ONE_GROUP, (1, 0, 2)),
    "tensor, unequal": PlanRequest(ONE_GROUP, (4, 3, 1), Mode.TENSOR),
    "tensor, an empty share": PlanRequest(ONE_GROUP, (0, 1, 2), Mode.TENSOR),
    "layer": PlanRequest(THREE_GROUPS, (1, 1, 1)),
    "layer, an empty share": PlanRequest(THREE_GROUPS, (1, 0, 1)),
    "row and layer": PlanRequest(((0, 1), (2,)), (1, 1, 1)),
    "tensor and layer": PlanRequest(((0,), (1, 2)), (1, 1, 1), Mode.TENSOR),
}


class Rig:
    """Three sessions and their transport. `changes` replace fields of the transport that would be chosen."""

    def __init__(self, folder, changes=None, **options):
        self.options = Options(**options)
        self.sessions = session_specs(self.options.spec, find_devices(self.options))
        self.transport = replace(choose_transport(self.sessions, self.options.transport), **(changes or {}))
        self._supervisor = None

        builder, axis = CaseBuilder(folder / "weights", np.random.default_rng(0)), Axis("embed", WIDTH)
        self.input = x = builder.input(axis)
        self._matrices = []
        for layer in range(LAYERS):
            builder.layer, hidden = layer, Axis("ffn", WIDTH)
            up, down = builder.matrix("F32", (hidden,), (axis,)), builder.matrix("F32", (axis,), (hidden,))
            self._matrices.append((up, down))
            x = add(builder, x, matmul(builder, matmul(builder, x, up), down))
        self.output, self.graph = x, builder.graph(LAYERS, (x,))

    @property
    def supervisor(self):
        self._supervisor = self._supervisor or Supervisor(
            self.sessions, self.options.kernel_folder, options=self.options
        )
        return self._supervisor

    def close(self):
        if self._supervisor is not None:
            self._supervisor.close()
        self._supervisor = None

    def load(self, request, *, first_sequence=0, idle_rank=None, devices=None):
        """Every buffer and slot starts as NaN. An `idle_rank` is given nothing to run."""
        plan, devices = (
            make_plan(self.graph, request),
            devices or [session.device for session in self.sessions],
        )
        lowered = Lowering(plan, devices, LIMITS, self.transport).lowered()
        self.programs = programs = lowered.programs
        if idle_rank is not None:
            programs[idle_rank] = replace(programs[idle_rank], sections={})
        self._lead = plan.lead
        self.deployment = Deployment(self.supervisor, lowered, guarded=True, first_sequence=first_sequence)
        for rank, report in self.deployment.loaded.result().items():
            planned = programs[rank].size_bytes("weight", "kv", "scratch", "counter")
            assert report.allocated_bytes == planned, (rank, report, planned)

    def submit(self, x, **keywords):
        self.supervisor.request(WriteValue(self.input.name), x.tobytes())
        read = ReadValue(self._lead, self.output.name, 4 * len(x) * pitch(self.output))
        table = step_table(tokens(len(x))[0].spans)
        return self.deployment.submit(STEP, table, [(BODY, len(x))], read=read, **keywords)

    def run(self, inputs, meanwhile=lambda: None):
        """Queue all the steps at once, check each against NumPy, and give their bytes."""
        futures = [self.submit(x) for x in inputs]
        while not futures[-1].done():
            meanwhile()
            time.sleep(0.002)
        outputs = [future.result().payload for future in futures]
        for step, (x, data) in enumerate(zip(inputs, outputs, strict=True)):
            expected = self._expected(x)
            errors = (np.frombuffer(data, np.float32).reshape(x.shape) - expected) ** 2 / np.mean(expected**2)
            wrong = np.flatnonzero(~(errors.max(axis=0) < 1e-3))
            assert errors.mean() < F16_ROUNDING, f"step {step}: error {errors.mean():.1e}, in columns {wrong}"
        broken = [status.broken_guards for status in self.supervisor.statuses()]
        assert not any(broken), broken
        return outputs

    @contextmanager
    def stopped(self, rank):
        pid = self.supervisor.pid(rank)
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def _expected(self, x):
        x = x.astype(float)
        for pair in self._matrices:
            up, down = (map_tensor(m.source.tensor).view(np.float32).reshape(WIDTH, WIDTH) for m in pair)
            x = x + x @ up.T @ down.T
        return x


def inputs(steps, spread=1.0):
    random = np.random.default_rng(steps)
    rows = [MOST_ROWS, 1, *random.integers(1, MOST_ROWS, steps - 2)]
    return [random.normal(0, spread, (count, WIDTH)).astype(np.float32) for count in rows]


class TestEveryTransport:
    def test_every_split_is_right_and_all_but_tensor_give_the_bits_of_one_session(self, rig):
        rig.load(PlanRequest(ONE_GROUP, (1, 0, 0)))
        alone = rig.run(inputs(4))
        for name, request in SPLITS.items():
            print(name)
            rig.load(request)
            outputs = rig.run(inputs(4))
            assert request.mode is Mode.TENSOR or outputs == alone, name

    @pytest.mark.parametrize("split", ["row, unequal", "tensor and layer"])
    def test_random_delays_change_no_bit(self, rig, split):
        random = np.random.default_rng(1)

        def delay_one():
            with rig.stopped(random.integers(3)):
                time.sleep(random.exponential(0.002))

        rig.load(SPLITS[split])
        assert rig.run(inputs(16), delay_one) == rig.run(inputs(16)), "the bits differ"

    @pytest.mark.parametrize("edge", [2**31, 2**32])
    def test_sequence_numbers_wrap(self, rig, edge):
        rig.load(SPLITS["row, unequal"], first_sequence=edge - 11)
        rig.run(inputs(4))

    def test_activations_too_large_for_a_half_cross_whole(self, rig):
        for split in ("row and layer", "tensor, unequal"):
            rig.load(SPLITS[split])
            last = np.frombuffer(rig.run(inputs(2, spread=1e5))[-1], np.float32)
            assert np.abs(last).max() > 1e5

    def test_a_sum_in_halves_does_not_overflow(self, rig, monkeypatch):
        monkeypatch.setattr(fused_exchanges, "wire_bits", lambda *_: 16)
        rig.load(SPLITS["tensor, unequal"])
        first = np.frombuffer(rig.run(inputs(2, spread=1e5))[0], np.float32)
        assert np.abs(first).max() > 1e5

    def test_layer_groups_work_on_different_steps_at_once(self, rig):
        if rig.sessions[0].worker == rig.sessions[2].worker:
            pytest.skip("the groups are in one process, so the last cannot be held back alone")
        rig.load(SPLITS["layer"])
        with rig.stopped(2):
            first, second = (rig.submit(x, profile=True) for x in inputs(2))
            time.sleep(0.7)
            resumed = time.monotonic()
        first.result()
        # The last group had not begun the first step when the first group ended its share of the second.
        spans = second.result().results[0]
        exchanging = (
            "exchange",
            "fence",
            "copy_rows",
            "push_rows",
            "pull_rows",
            "exchange_packets",
            "exchange_rows",
        )
        assert max(end for kind, *_, end in spans if kind not in exchanging) < resumed, spans

    def test_a_peer_that_never_arrives_is_named_to_every_waiter(self, rig, monkeypatch):
        monkeypatch.setattr(deployments, "PATIENCE_SECONDS", 0.5)
        with closing(rig):
            rig.load(SPLITS["row, unequal"], idle_rank=1)
            pids = [rig.supervisor.pid(rank) for rank in range(3)]
            futures = [rig.submit(x) for x in inputs(3)]
            errors = [future.exception(timeout=8) for future in futures]
            errors.append(rig.supervisor.request(GetStatus()).exception(timeout=0))
        for error in errors:
            assert isinstance(error, DeviceError) and error.session == rig.sessions[1].name, error
        assert_gone(pids)


def assert_gone(pids):
    """In a container an orphan may stay a zombie, which holds nothing."""

    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while (left := list(filter(alive, pids))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert not left, f"processes {left} were still there"
