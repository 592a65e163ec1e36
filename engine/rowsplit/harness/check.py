"""Runs trials and judges them: against the reference, for stray writes, and for bits that must not change."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rowsplit.device import Device, Survey
from rowsplit.errors import DeviceError
from rowsplit.harness.trial import Trial, TrialStep
from rowsplit.ipc.messages import ReadValue, WriteValue
from rowsplit.lower.programs import Lowered, buckets
from rowsplit.ops.common.builder import SAMPLE
from rowsplit.ops.common.case import Case
from rowsplit.ops.common.launch_context import pitch
from rowsplit.ops.common.op import Floats
from rowsplit.ops.common.step_metadata import SAMPLING, STEP
from rowsplit.planning.sessions import session_specs
from rowsplit.program import Program
from rowsplit.runtime.deployment import Deployment
from rowsplit.runtime.supervisor import Supervisor
from rowsplit.worker.session import POISON

_NEAR_THE_WRAP = 2**32 - 5
_FLOPS_ALLOWED = 1e11


@dataclass(frozen=True)
class Verdict:
    """The outcome of one case on one variant and split."""

    op: str
    case: str
    type: str
    device: str
    variant: str
    ratio: tuple[float, ...]
    error: float | None
    """The largest normalized mean squared error of any output row."""
    tolerance: float
    failure: str | None


class DeviceSlices:
    """Slices of one device, kept for many trials, and started again if a trial brings them down."""

    def __init__(self, device: Device, sessions: int, cache: Path) -> None:
        self.sessions = session_specs(((device.name,) * sessions,), Survey((device,)))
        self._cache = cache
        self._supervisor: Supervisor | None = None

    @property
    def supervisor(self) -> Supervisor:
        self._supervisor = self._supervisor or Supervisor(self.sessions, self._cache)
        return self._supervisor

    def close(self) -> None:
        if self._supervisor is not None:
            self._supervisor.close()
        self._supervisor = None


def check_cases(
    device: Device,
    variants: dict[str, Device],
    cases: Sequence[Case],
    seed: int,
    cache: Path,
    session_counts: Callable[[int], Sequence[int]] = lambda _: (2, 3, 4, 5),
) -> Iterator[Verdict]:
    """Each case on each variant: whole, and over the session counts given for its index."""
    by_count = {count: DeviceSlices(device, count, cache) for count in range(1, 6)}
    try:
        with tempfile.TemporaryDirectory(prefix="rowsplit-ops-") as folder:
            for index, case in enumerate(cases):
                trial = Trial(case, seed, Path(folder) / f"weights{index % 2}")
                for name, variant in variants.items():
                    whole_bits: list[bytes] = []
                    for count in (1, *session_counts(index)):
                        yield _judge(trial, by_count[count], name, variant, whole_bits)
    finally:
        for slices in by_count.values():
            slices.close()


def check_buckets(
    device: Device, variants: dict[str, Device], cases: Sequence[Case], seed: int, cache: Path
) -> Iterator[Verdict]:
    """Each case on each variant as `--deterministic` runs it, its steps in every bucket that holds them."""
    with closing(DeviceSlices(device, 1, cache)) as whole, tempfile.TemporaryDirectory() as folder:
        for index, case in enumerate(cases):
            trial = Trial(case, seed, Path(folder) / f"weights{index % 2}", deterministic=True)
            for name, variant in variants.items():
                first_bits: list[bytes] = []
                for rows in buckets(variant, trial.limits.step_tokens):
                    if (verdict := _judge(trial, whole, name, variant, first_bits, rows)).failure:
                        break
                yield verdict


def _judge(
    trial: Trial,
    slices: DeviceSlices,
    name: str,
    variant: Device,
    whole_bits: list[bytes],
    least_rows: int = 1,
) -> Verdict:
    """`whole_bits` has the first run's bits, or gets them. No step has a bucket under `least_rows`."""
    case, count = trial.case, len(slices.sessions)
    ratio = [float(share) for share in trial.random.integers(1, 6, count)] if count > 1 else [1.0]
    if count > 3:
        ratio[trial.random.integers(count)] = 0.0
    worst, failure, bits = None, None, hashlib.sha256()
    try:
        worst, failure = _run(trial, slices, variant, ratio, bits.update, least_rows)
    except DeviceError as error:
        slices.close()
        failure = str(error)
    if failure is None and count == least_rows == 1:
        whole_bits.append(bits.digest())
    elif failure is None and count == 1 and whole_bits != [bits.digest()]:
        failure = f"its bits change in a bucket of {least_rows} rows"
    elif failure is None and not case.summed and whole_bits not in ([], [bits.digest()]):
        failure = "its bits differ from those of one session"
    device = slices.sessions[0].device.name
    return Verdict(
        case.op, case.name, case.type_name, device, name, tuple(ratio), worst, case.tolerance, failure
    )


def _run(
    trial: Trial,
    slices: DeviceSlices,
    variant: Device,
    ratio: Sequence[float],
    keep: Callable[[bytes], None],
    least_rows: int,
) -> tuple[float | None, str | None]:
    # Odd counts go through the host, and even ones through the arena where the device has one.
    # The GPUs that a CPU stands in for have none, and a GPU's fence crashes the compiler of PoCL 5.
    has_arena = variant.can_fence and variant.kind == slices.sessions[0].device.kind
    plan, lowered = trial.lower(
        slices.sessions, variant, ratio, "arena" if has_arena and len(ratio) % 2 == 0 else "staged"
    )
    supervisor = slices.supervisor
    deployment = Deployment(
        supervisor, _without_small_buckets(lowered, least_rows), guarded=True, first_sequence=_NEAR_THE_WRAP
    )
    deployment.loaded.result()
    lead, worst = lowered.programs[plan.lead], 0.0
    sizes = {value: lead.buffers[lead.buffer_of[value.name]].size_bytes for value in trial.graph.outputs}
    for step, expected in zip(trial.steps, trial.expected, strict=True):
        for value, size in sizes.items():
            supervisor.request(WriteValue(value.name), bytes([POISON]) * size)
        write_inputs(supervisor, step).result()
        submit(deployment, trial, step).result()
        for value, size in sizes.items():
            data = supervisor.request(ReadValue(plan.lead, value.name, size)).result().payload
            words = np.frombuffer(data, np.uint32).reshape(-1, pitch(value)).copy()
            rows = len(expected[value])
            actual = words[:rows, : value.width].copy().view(np.float32)
            keep(actual.tobytes())
            if not np.isfinite(actual).all():
                row, column = np.argwhere(~np.isfinite(actual))[0]
                return None, f"with {rows} rows, row {row} column {column} is not finite or was never written"
            words[:rows, : value.width] = 0xFFFF_FFFF
            if (words != 0xFFFF_FFFF).any():
                return None, f"with {rows} rows, it wrote outside them"
            worst = max(worst, _error(actual, expected[value]))
            if worst > trial.case.tolerance:
                return worst, f"with {rows} rows, the error {worst:.1e} is over {trial.case.tolerance:.0e}"
    broken = [name for status in supervisor.statuses() for name in status.broken_guards]
    return worst, f"it wrote past an end of {broken[0]}" if broken else None


def _without_small_buckets(lowered: Lowered, least_rows: int) -> Lowered:
    """Each section keeps its largest bucket, and the others of `least_rows` or more."""

    def kept(program: Program) -> Program:
        sections = {
            name: {rows: steps for rows, steps in runs.items() if rows >= min(least_rows, max(runs))}
            for name, runs in program.sections.items()
        }
        return replace(program, sections=sections)

    return replace(lowered, programs=[kept(program) for program in lowered.programs])


def write_inputs(supervisor: Supervisor, step: TrialStep) -> Future[object]:
    for value, floats in step.inputs.items():
        padded = np.full((len(floats), pitch(value)), np.nan, np.float32)
        padded[:, : value.width] = floats
        written = supervisor.request(WriteValue(value.name), padded.tobytes())
    return written


def submit(deployment: Deployment, trial: Trial, step: TrialStep, times: int = 1) -> Future[object]:
    runs = [(section, step.rows[section]) for section in dict.fromkeys(trial.sections.values())]
    name, table = (SAMPLING, step.tables.sample_params) if runs[0][0] == SAMPLE else (STEP, step.tables.step)
    return deployment.submit(
        name, table, runs * times, flops=_FLOPS_ALLOWED * (times if trial.case.large else 0.05)
    )


def _error(actual: Floats, expected: Floats) -> float:
    return float(
        (((actual - expected) ** 2).sum(axis=1) / np.maximum((expected**2).sum(axis=1), 1e-300)).max()
    )
