"""Runs a large step as two halves of its tokens, so that one half crosses the link while the other computes.

A half runs the very launches of the whole bucket, on a table that lists only its own tokens and on its own
rows of each activation. So no bit changes. The halves take turns on one queue, and so share all scratch.
The first is always ahead, so the second finds its keys in the cache.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from rowsplit.lower.fuse import Unit
from rowsplit.lower.parcels import Parcel
from rowsplit.ops.common.launch_context import LaunchContext, kernel
from rowsplit.ops.common.step_metadata import HALF_STEPS, STEP
from rowsplit.program import Branch, Buffer, Join, Launch, ProgramStep

_HALVED_OPS = frozenset(
    ("add", "attention", "embed", "fused_norm", "glu", "layer_norm", "matmul", "rms_norm", "rope")
)
"""Ops in which a token needs only its own row, and the keys of earlier tokens. Others see the whole step."""


def first_half_rows(rows: int) -> int:
    """The largest power of two under `rows`, so that the first half is whole tiles of tokens."""
    return 1 << (rows - 1).bit_length() - 1


def can_halve(unit: Unit) -> bool:
    return unit.op in _HALVED_OPS


class HalvedRun:
    """Puts one bucket's steps, which it is given in the order of a whole step, in the order that overlaps."""

    def __init__(self, ctx: LaunchContext, pitches: Mapping[str, int]) -> None:
        """`pitches` has the floats in a row of each buffer that has a row for every token."""
        cut, buffers = first_half_rows(ctx.rows), ctx.allocations.buffers
        self._names = {STEP: HALF_STEPS[0]}, {STEP: HALF_STEPS[1]}
        for name, floats in pitches.items():
            self._names[1][name] = rest = f"{name}[{cut}:]"
            skipped = 4 * floats * cut
            buffers[rest] = Buffer(buffers[name].size_bytes - skipped, "scratch", within=(name, skipped))
        files = "common/step_metadata.cl", "rowsplit/lower/halve_step.cl"
        chosen = kernel("halve_step", *files, group_size=ctx.device.group_size(256))
        # Kernels read their table before the kernel ahead of them has ended, but not before a join.
        halving = ctx.launch(chosen, (2,), "halve the step", *HALF_STEPS, STEP, cut)
        self._run: list[ProgramStep] = [Branch(0, (halving,)), Join(0)]
        self._waiting: list[list[ProgramStep]] = [[], []]
        """What each half does next, up to its next exchange."""
        self._branches = 0

    def halved(self, steps: Sequence[ProgramStep]) -> None:
        for half, waiting in enumerate(self._waiting):
            waiting += self._for_half(half, steps)

    def exchange(self, parcels: Sequence[Parcel]) -> None:
        """There is a parcel for each half."""
        for half, parcel in enumerate(parcels):
            self._branches += 1
            self._run += [*self._waiting[half], *self._for_half(half, parcel.pack)]
            self._run.append(Branch(self._branches, (self._renamed(half, parcel.carry),)))
            self._waiting[half] = [Join(self._branches), self._renamed(half, parcel.unpack)]

    def whole(self, steps: Sequence[ProgramStep]) -> None:
        """Steps for which both halves must have caught up."""
        self._run += [*self._waiting[0], *self._waiting[1], *steps]
        self._waiting = [[], []]

    def finished(self) -> list[ProgramStep]:
        self.whole([])
        return self._run

    def _for_half(self, half: int, steps: Iterable[ProgramStep]) -> list[ProgramStep]:
        return [self._renamed(half, step) if isinstance(step, Launch) else step for step in steps]

    def _renamed(self, half: int, launch: Launch) -> Launch:
        names = self._names[half]
        arguments = (names.get(each, each) if isinstance(each, str) else each for each in launch.arguments)
        return replace(launch, arguments=tuple(arguments))
