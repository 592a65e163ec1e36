"""Short measurements of a device and of a link: real kernels, lowered as usual, on zeroed weights."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from rowsplit.device_spec import host_of
from rowsplit.drivers.discovery import free_bytes
from rowsplit.gguf.header import TensorInfo
from rowsplit.lower.programs import Lowered, Lowering
from rowsplit.ops.add import add
from rowsplit.ops.common.builder import BODY, Builder, Vector, activation, matrix, vector
from rowsplit.ops.common.step_metadata import PAGE_TOKENS, STEP, step_table, table_bytes
from rowsplit.ops.glu import glu
from rowsplit.ops.matmul import matmul
from rowsplit.ops.rms_norm import rms_norm
from rowsplit.options import Options
from rowsplit.planning.hardware import DeviceProfile, typical_profile
from rowsplit.planning.memory_budget import memory_budgets
from rowsplit.planning.sessions import SessionSpec, choose_transport, with_cores_for_drivers
from rowsplit.program import Arena, Buffer, Program, Upload
from rowsplit.quant.formats import FORMATS
from rowsplit.runtime.deployment import Deployment
from rowsplit.runtime.supervisor import Supervisor
from rowsplit.step import Limits, Span
from rowsplit_partition.cost import DeviceSpeed, Link
from rowsplit_partition.graph import Axis, Graph, Value
from rowsplit_partition.plan import PlanRequest
from rowsplit_partition.planner import make_plan

_STREAM, _SMALL = "stream", "small"
_WIDTH = {"cpu": 4096, "gpu": 8192}
_STREAM_BYTES = {"cpu": 512 << 20, "gpu": 1 << 30}
"""For a whole device: more than its caches hold."""
_TOKENS = {"cpu": 128, "gpu": 512}
_ACTIVATION_BYTES = 24
"""About what a probe's activations take, for each token and each column of its square matrices."""
_REAL_PART = {"cpu": 1.0, "gpu": 0.9}
"""What a real layer reaches of the FLOP/s of a probe, whose operands are all zeros. Seen on an H200."""
_CHAIN = 96
_PIECES, _PIECE_BYTES = 8, 32 << 20
_SLOW_BYTES_PER_SECOND = 3e8
_MARGIN_BYTES = {"cpu": 128 << 20, "gpu": 64 << 20}
"""What a whole model adds to a probe's worker: more kernels and recordings, and pieces of weights in hand."""


def spare_bytes(slices: Sequence[SessionSpec], caps: Mapping[str, int]) -> int:
    """What a probe may allocate on one device, over all of its slices, within `--memory`."""
    reserve, found = typical_profile(slices[0].device).reserve_bytes, []
    for budget in memory_budgets({session.name: session.device for session in slices}, caps):
        workers = {session.worker for session in slices if session.name in budget.sessions}
        found.append((budget.size_bytes - reserve * len(workers)) * len(slices) // len(budget.sessions))
    return min(found)


def can_measure(slices: Sequence[SessionSpec], caps: Mapping[str, int]) -> bool:
    """With less memory than this, a probe would time the device's cache."""
    return spare_bytes(slices, caps) >= _STREAM_BYTES[slices[0].device.kind] // 2


def measure_devices(
    devices: Sequence[Sequence[SessionSpec]], type_name: str, options: Options, caps: Mapping[str, int]
) -> list[DeviceProfile]:
    """Each entry is the slices of one device, which run at once. All load together, and are timed in turn."""
    with ExitStack() as stack:
        probes = [
            stack.enter_context(
                closing(_DeviceProbe(sessions, type_name, options, spare_bytes(sessions, caps)))
            )
            for sessions in devices
        ]
        for probe in probes:
            probe.deployment.loaded.result()
        return [probe.profile() for probe in probes]


class _DeviceProbe:
    def __init__(self, sessions: Sequence[SessionSpec], type_name: str, options: Options, spare: int) -> None:
        self._sessions, self._device, self._type_name = sessions, sessions[0].device, type_name
        kind = self._device.kind
        stream_bytes = min(_STREAM_BYTES[kind], self._device.memory_bytes // 8, spare // 2) // len(sessions)
        self._width = _WIDTH[kind]
        while FORMATS[type_name].file_bytes(self._width**2) > max(stream_bytes // 4, 1 << 20):
            self._width //= 2
        while self._width > 1024 and _ACTIVATION_BYTES * _TOKENS[kind] * self._width > spare / 5 / len(
            sessions
        ):
            self._width //= 2
        self._matrix_bytes = FORMATS[type_name].file_bytes(self._width**2)
        self._small_bytes = FORMATS[type_name].file_bytes(256**2)
        # A GPU's layer is a little larger than a CPU's two matrices, and its stream makes room for that.
        streamed = max(stream_bytes // self._matrix_bytes - (kind == "gpu"), 1)
        self._counts = {BODY: 2, _STREAM: streamed, _SMALL: _CHAIN}
        graph = self._graph()
        multiplied = (node for node in graph.nodes if node.section == BODY and node.op == "matmul")
        self._body_weights = sum(node.held[0].width for node in multiplied)
        plan = make_plan(graph, PlanRequest(((0,),), (1.0,)))
        transport, limits = choose_transport(sessions[:1], "auto"), _limits(_TOKENS[kind])
        programs = [
            replace(_unloaded(Lowering(plan, [session.device], limits, transport).program(0)), rank=rank)
            for rank, session in enumerate(sessions)
        ]
        with ExitStack() as stack:
            self._free_before = None if host_of(self._device.name) else free_bytes(self._device)
            supervisor = stack.enter_context(
                closing(Supervisor(sessions, options.kernel_folder, options=options))
            )
            self.deployment = Deployment(
                supervisor, Lowered(programs, [session.device for session in sessions], 0)
            )
            self.close = stack.pop_all().close

    def profile(self) -> DeviceProfile:
        speed, reserve_bytes, solo = self._speed(), self._reserve_bytes(), 0.0
        is_sliced_cpu = len(self._sessions) > 1 and self._device.kind == "cpu"
        if is_sliced_cpu and speed.bytes_per_second > _SLOW_BYTES_PER_SECOND:
            seconds = self._seconds_in_turns()
            solo = self._matrix_bytes / max(seconds - speed.kernel_seconds, seconds / 2)
        return DeviceProfile(speed, reserve_bytes, self._device.units, "measured", solo)

    def _seconds_in_turns(self) -> float:
        """Of one matrix, when the slices are layer groups. It replaces what the probe had loaded.

        A slice that waits for its turn is not idle: it spins, on a core that may be a thread of the working
        one's. And only all the slices' matrices together are more than the caches hold.
        """
        builder, ranks = Builder(), range(len(self._sessions))
        x = activation(builder.name("input"), (Axis("embed", self._width),))
        for builder.layer in ranks:
            x = self._chain(builder, x, self._counts[_STREAM])
        # The first slice takes the result back, as it does a token, so that steps cannot overlap.
        graph = builder.graph(len(ranks), (_normed(builder, x),))
        groups = tuple((rank,) for rank in ranks)
        plan = make_plan(graph, PlanRequest(groups, (1.0,) * len(ranks), pinned={graph.nodes[-1]: groups[0]}))
        devices = [session.device for session in self._sessions]
        lowered = Lowering(plan, devices, _limits(1), choose_transport(self._sessions, "auto")).lowered()
        programs = [_unloaded(program) for program in lowered.programs]
        deployment = Deployment(self.deployment.supervisor, replace(lowered, programs=programs))
        deployment.loaded.result()
        return _seconds(deployment, BODY, 1, has_fences=True) / len(ranks) / self._counts[_STREAM]

    def _speed(self) -> DeviceSpeed:
        counts, tokens = self._counts, _TOKENS[self._device.kind]
        small = _seconds(self.deployment, _SMALL, 1) / _CHAIN
        if small > 4e-4 + self._small_bytes / _SLOW_BYTES_PER_SECOND:
            # The larger trials would take minutes, and no choice would favour so slow a device anyway.
            return DeviceSpeed(self._small_bytes / small, 2 * 256**2 / small, small)
        large = _seconds(self.deployment, _STREAM, 1) / counts[_STREAM]
        rate = (self._matrix_bytes - self._small_bytes) / max(large - small, large / 2)
        wide = _seconds(self.deployment, BODY, tokens)
        overhead = max(small - self._small_bytes / rate, small / 4)
        flops = _REAL_PART[self._device.kind] * 2 * self._body_weights * tokens / wide
        return DeviceSpeed(rate, flops, overhead)

    def _reserve_bytes(self) -> int:
        device, reports = self._device, self.deployment.loaded.result()
        ranks = [
            rank for rank, session in enumerate(self._sessions) if session.worker == self._sessions[0].worker
        ]
        taken = None
        if device.kind == "cpu" and not host_of(device.name):
            taken = _peak_resident_bytes(self.deployment.supervisor.pid(0))
        elif self._free_before is not None and (free := free_bytes(device)) is not None:
            taken = self._free_before - free
        beyond = (taken or 0) - sum(reports[rank].allocated_bytes for rank in ranks)
        typical = typical_profile(device).reserve_bytes
        # A value outside this range means that another program took or freed memory meanwhile.
        return beyond + _MARGIN_BYTES[device.kind] if 0 < beyond < 4 * typical else typical

    def _graph(self) -> Graph:
        builder, outputs = Builder(), []
        for builder.section, count in self._counts.items():
            if builder.section == BODY and self._device.kind == "gpu":
                outputs.append(self._layer(builder))
                continue
            axis = Axis("embed", 256 if builder.section == _SMALL else self._width)
            outputs.append(self._chain(builder, activation(builder.name("input"), (axis,)), count))
        return builder.graph(0, tuple(outputs))

    def _chain(self, builder: Builder, x: Value, count: int) -> Value:
        """So many norms and square matrices, each of which takes the result of the one before."""
        for _ in range(count):
            x = self._product(builder, _normed(builder, x), x.width)
        return x

    def _layer(self, builder: Builder) -> Value:
        """The matmuls of a Llama layer, on which a GPU is slower than on large square matrices."""
        width = self._width // 2
        x = activation(builder.name("input"), (Axis("embed", width),))
        # Attention's projections are nearly square, and the feed-forward block is 3.5 times as wide.
        x = add(builder, x, self._product(builder, self._chain(builder, x, 1), width), "attended")
        normed = _normed(builder, x)
        gate, up = (self._product(builder, normed, 7 * width // 2) for _ in range(2))
        return add(builder, x, self._product(builder, glu(builder, gate, up), width), "residual")

    def _product(self, builder: Builder, x: Value, rows: int) -> Value:
        size = FORMATS[self._type_name].file_bytes(rows * x.width)
        tensor = TensorInfo(builder.name("matrix"), self._type_name, (rows, x.width), Path(), 0, size)
        return matmul(builder, x, matrix(tensor, (Axis("embed", rows),), x.axes))


def measure_link(sessions: Sequence[SessionSpec], options: Options, kernel_seconds: float) -> Link:
    """From a chain of all-gathers, of one row and of many."""
    sessions = with_cores_for_drivers(sessions)
    # It takes a whole prefill chunk to fill a link between GPUs.
    on_gpus = all(session.device.kind == "gpu" and session.device.can_fence for session in sessions)
    builder, axis, rows = Builder(), Axis("embed", 4096), 512 if on_gpus else 32
    x = activation(builder.name("input"), (axis,))
    for _ in range(_CHAIN // 2):
        # The add is cut, and the norm needs all of it.
        x = _normed(builder, add(builder, x, x, "doubled"))
    ranks = tuple(range(len(sessions)))
    plan = make_plan(builder.graph(0, (x,)), PlanRequest((ranks,), (1.0,) * len(sessions)))
    devices = [session.device for session in sessions]
    # The cost model works out for itself what a step in halves hides of the link's time.
    transport = replace(choose_transport(sessions, options.transport), halves_above=0)
    lowered = Lowering(plan, devices, _limits(rows), transport).lowered()
    programs = [_unloaded(program, every_bucket=True) for program in lowered.programs]
    with closing(Supervisor(sessions, options.kernel_folder, options=options)) as supervisor:
        deployment = Deployment(supervisor, replace(lowered, programs=programs))
        deployment.loaded.result()
        one, many = (
            _seconds(deployment, BODY, count, has_fences=True) / len(plan.transfers) for count in (1, rows)
        )
    row_bytes = x.size_bytes * (len(sessions) - 1) / len(sessions)
    rate = (rows - 1) * row_bytes / max(many - one, many / 10)
    return Link(max(one - 2 * kernel_seconds - row_bytes / rate, one / 4), rate)


def measure_host_link(session: SessionSpec, options: Options) -> float:
    """The bytes per second of copies from pinned host memory."""
    uploads = tuple(Upload("piece", "host", n * _PIECE_BYTES, _PIECE_BYTES) for n in range(_PIECES))
    buffers = {
        "piece": Buffer(_PIECE_BYTES, "scratch"),
        "host": Buffer(_PIECES * _PIECE_BYTES, "scratch", on_host=True),
        **{name: Buffer(size, "counter") for name, size in table_bytes(_limits(1)).items()},
    }
    program = Program(0, buffers, (), {_STREAM: {1: uploads}}, Arena(), {}, pinned=True)
    with closing(Supervisor([session], options.kernel_folder, options=options)) as supervisor:
        deployment = Deployment(supervisor, Lowered([program], [session.device], 0))
        deployment.loaded.result()
        return _PIECES * _PIECE_BYTES / _seconds(deployment, _STREAM, 1)


def _normed(builder: Builder, x: Value) -> Value:
    return rms_norm(builder, x, vector("ones", x.axes, Vector()), 1e-5, "norm")


def _limits(tokens: int) -> Limits:
    return Limits(1, tokens, PAGE_TOKENS, -(-tokens // PAGE_TOKENS), tokens, 1)


def _unloaded(program: Program, *, every_bucket: bool = False) -> Program:
    """Weights become zeroed scratch, so no file is needed. Dropping the small buckets saves their builds."""
    buffers = {n: replace(b, role="scratch") if b.role == "weight" else b for n, b in program.buffers.items()}
    largest = {section: dict([max(runs.items())]) for section, runs in program.sections.items()}
    return replace(program, buffers=buffers, loads=(), sections=program.sections if every_bucket else largest)


def _seconds(deployment: Deployment, section: str, rows: int, *, has_fences: bool = False) -> float:
    """Of one run among several in flight. The best of a few tries, since noise only ever adds."""
    table = step_table([Span([0] * rows, 0, [0] * -(-rows // PAGE_TOKENS))])

    def timed(steps: int, runs: int) -> float:
        began = time.perf_counter()
        for done in [
            deployment.submit(STEP, table, [(section, rows)] * runs, flops=1e11) for _ in range(steps)
        ]:
            done.result()
        return (time.perf_counter() - began) / steps / runs

    once = min(timed(1, 1), timed(1, 1))
    if once > 0.3:
        return once
    # A batch with fences runs once a submission; one without is repeated, to hide the host's part.
    times = max(1, min(int(0.03 / once), 64))
    return min(timed(times, 1) if has_fences else timed(1, times) for _ in range(5))


def _peak_resident_bytes(pid: int) -> int | None:
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) << 10
    return None
