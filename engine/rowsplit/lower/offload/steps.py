"""Turns the fused units whose matrices are in host memory into a bucket's steps.

A dense matrix is cut by rows: the first go to the CPU, and the rest are uploaded piece by piece through
a few staging buffers, ahead of their use. Experts go through the cache. Where kernels cannot read host
memory there is no cache, so a stack of experts either stays with the CPU or is uploaded whole.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rowsplit.lower.fuse import Unit
from rowsplit.lower.offload.cpu_share import CpuRouting, CpuShare
from rowsplit.lower.offload.expert_cache import ExpertCache, ExpertLayer
from rowsplit.lower.offload.pool import POOL, PoolLayout
from rowsplit.lower.offload.spec import SMALL_STEP_ROWS, Offload
from rowsplit.ops import experts
from rowsplit.ops.common.launch_context import LaunchContext
from rowsplit.ops.matmul import multiply
from rowsplit.ops.matmul.common.problem import MatmulProblem, Part
from rowsplit.ops.registry import OPS
from rowsplit.program import Branch, Buffer, Join, Launch, ProgramStep, Upload
from rowsplit.quant.formats import TILE_ROWS

_DENSE_STAGES, _STACK_STAGES = 3, 2
_PIECE_BYTES = 16 << 20
"""The most that a small step uploads at once. A large one takes whole matrices, which multiply faster."""


class OffloadedRun:
    """Lowers the host-resident units of one bucket, which must be given in order."""

    def __init__(
        self,
        ctx: LaunchContext,
        offload: Offload,
        layers: Sequence[ExpertLayer],
        pool: PoolLayout,
        *,
        signalled: bool,
    ) -> None:
        """If `signalled`, the GPU's kernels and the CPU's wait for each other without the host."""
        self._signalled = signalled
        self._ctx, self._offload, self._pool = replace(ctx, host_matrices=True), offload, pool
        self._is_large = ctx.rows > SMALL_STEP_ROWS
        self._layer_of = {task.node: layer for layer in layers for task in layer.tasks}
        self._cache = ExpertCache(ctx, layers, pool, streams=self._is_large) if layers else None
        self._branches: list[tuple[ProgramStep | None, Branch]] = []
        """Each with the step after which it may start, or None for the start of the run."""
        self._last_reader: dict[int, ProgramStep] = {}
        """Of each staging buffer."""
        self._uploads = 0
        self._fetches: list[Launch | None] = [None]
        """The first fetch of each layer so far."""

    def steps(self, unit: Unit) -> Sequence[ProgramStep]:
        if unit.op == "matmul":
            return self._dense(unit)
        if unit.op != "experts":
            return OPS[unit.op].launches(self._ctx, unit.tasks)
        problem = experts.problem_of(self._ctx, unit.tasks)
        product = self._cached(unit, problem) if self._offload.pinned else self._uncached(unit, problem)
        return [*product, *experts.mixing(problem, unit.tasks)]

    def finished(self, run: Sequence[ProgramStep]) -> list[ProgramStep]:
        """The whole run, with each branch at the earliest place where it may start."""
        after: dict[int, list[Branch]] = {}
        for step, branch in self._branches:
            after.setdefault(id(step), []).append(branch)
        found: list[ProgramStep] = [
            *(self._cache.drop_borrowed() if self._cache else ()),
            *after.get(id(None), ()),
        ]
        for step in run:
            found += [step, *after.get(id(step), ())]
        overwritten = [
            name for name in self._pool.copies if self._pool.is_overwritten(name, self._ctx.bucket)
        ]
        return [*found, *(upload_copy(self._ctx, self._pool, name) for name in overwritten)]

    def _dense(self, unit: Unit) -> list[ProgramStep]:
        problem = MatmulProblem.whole(self._ctx, unit.tasks)
        pool, ctx, parts = self._pool, self._ctx, problem.parts
        if all(
            part.weights in pool.copies and not pool.is_overwritten(part.weights, ctx.bucket)
            for part in parts
        ):
            copies = tuple(
                replace(part, weights=upload_copy(ctx, pool, part.weights).buffer) for part in parts
            )
            return [*multiply(replace(problem, parts=copies))]
        if self._offload.pinned and not pool.size_bytes:
            multiply(problem)  # It may yet get a copy in the pool, so the scratch for that is reserved too.
        cpu_tiles = self._cpu_tiles(problem)
        on_gpu = [step for piece in self._pieces(problem, cpu_tiles) for step in self._uploaded(piece)]
        if not any(cpu_tiles):
            return on_gpu
        return self._with_cpu(unit, problem, on_gpu, [TILE_ROWS * tiles for tiles in cpu_tiles], None)

    def _cpu_tiles(self, problem: MatmulProblem) -> list[int]:
        """How many tiles of each part go to the CPU, so that it and the link finish together."""
        parts, speeds = problem.parts, self._offload.speeds
        if self._offload.cpu is None or self._is_large:
            return [0] * len(parts)
        size_bytes, weights = _size(problem)
        # A bucket is half full on average.
        cpu_seconds = speeds.cpu_seconds(size_bytes, weights * self._ctx.rows)
        link_seconds = size_bytes / speeds.link_bytes_per_second
        tiles = [round(part.tiles * link_seconds / (link_seconds + cpu_seconds)) for part in parts]
        if not all(tiles):
            return [0] * len(parts)
        return (
            [p.tiles for p in parts]
            if any(n == p.tiles for n, p in zip(tiles, parts, strict=True))
            else tiles
        )

    def _pieces(self, problem: MatmulProblem, cpu_tiles: Sequence[int]) -> Iterator[MatmulProblem]:
        """The rows that are left to the GPU, in pieces that each have some rows of every part."""
        left = [part.tiles - tiles for part, tiles in zip(problem.parts, cpu_tiles, strict=True)]
        size_bytes = _size(problem)[0] * sum(left) // sum(part.tiles for part in problem.parts)
        most_bytes = self._ctx.device.max_allocation_bytes if self._is_large else _PIECE_BYTES
        count = min(-(-size_bytes // most_bytes), *left)
        for number in range(count):
            parts = []
            for part, first, tiles in zip(problem.parts, cpu_tiles, left, strict=True):
                start, stop = (TILE_ROWS * (first + tiles * edge // count) for edge in (number, number + 1))
                parts.append(replace(part, skipped=start, rows=min(stop, part.rows) - start))
            yield replace(problem, parts=tuple(parts))

    def _uploaded(self, problem: MatmulProblem) -> list[ProgramStep]:
        """The matmul from staging buffers, which a branch fills as soon as their last reader is done."""
        ctx, columns = self._ctx, len(problem.columns)
        stages = _STACK_STAGES if problem.routing else _DENSE_STAGES
        stage, self._uploads = self._uploads % stages, self._uploads + 1
        reserve = ctx.borrow if self._offload.pinned else ctx.scratch
        uploads: list[Launch | Upload] = []
        parts: list[Part] = []
        for number, part in enumerate(problem.parts):
            size_bytes = part.format.tiled_bytes(part.rows, columns) * (
                problem.routing.experts if problem.routing else 1
            )
            staging = [reserve(f"staging{n}.{number}", size_bytes) for n in range(stages)][stage]
            uploads.append(
                Upload(staging, part.weights, part.format.tiled_bytes(part.skipped, columns), size_bytes)
            )
            parts.append(replace(part, weights=staging))
        launches = multiply(replace(problem, parts=tuple(parts)))
        join = self._branch(self._last_reader.get(stage), uploads)
        self._last_reader[stage] = launches[-1]
        return [join, *launches]

    def _cached(self, unit: Unit, problem: MatmulProblem) -> list[ProgramStep]:
        cache, task = self._cache, experts.task_of(unit.tasks)
        assert cache is not None
        layer, with_cpu = self._layer_of[task.node], self._offload.cpu is not None and not self._is_large
        fetch, is_first = cache.fetch(layer, task, problem), task is layer.tasks[0]
        before: list[ProgramStep] = []
        if is_first:
            self._fetches.append(fetch)
            before = [cache.look_up(layer, problem, self._offload.speeds if with_cpu else None)]
        if self._is_large:
            ahead = [cache.look_up(layer, problem, None, predicts=True)] if is_first else []
            # What the layer before is waiting for crosses the link first.
            previous = self._fetches[max(len(self._fetches) - 2, 0)]
            before.insert(0, self._branch(previous, [*ahead, cache.fetch(layer, task, problem, ahead=True)]))
        on_gpu: list[ProgramStep] = [fetch, *multiply(cache.in_pool(layer, task, problem))]
        if with_cpu:
            on_gpu = self._with_cpu(
                unit, problem, on_gpu, [p.rows for p in problem.parts], cache.cpu_routing()
            )
        return [*before, *on_gpu]

    def _uncached(self, unit: Unit, problem: MatmulProblem) -> list[ProgramStep]:
        assert problem.routing is not None
        if self._offload.cpu is None:
            return self._uploaded(problem)
        speeds, (size_bytes, weights), count = self._offload.speeds, _size(problem), problem.routing.experts
        items = self._ctx.rows * problem.slots
        cpu_seconds = speeds.cpu_seconds(size_bytes * min(items, count), 2 * weights * items)
        if cpu_seconds > size_bytes * count / speeds.link_bytes_per_second:
            return self._uploaded(problem)
        return self._with_cpu(unit, problem, [], [part.rows for part in problem.parts], None)

    def _with_cpu(
        self,
        unit: Unit,
        problem: MatmulProblem,
        on_gpu: Sequence[ProgramStep],
        rows: Sequence[int],
        chosen: CpuRouting | None,
    ) -> list[ProgramStep]:
        """`rows` says how many of each part's first rows the CPU has."""
        cpu = self._offload.cpu
        assert cpu is not None
        helper = replace(self._ctx, device=cpu, is_helper=True)
        # Made again in the helper's context, the parts name the CPU's own copies of the biases.
        own = (experts.problem_of if problem.routing else MatmulProblem.whole)(helper, unit.tasks).parts
        parts = [
            replace(part, rows=min(count, part.rows), bias=theirs.bias)
            for part, theirs, count in zip(problem.parts, own, rows, strict=True)
        ]
        return CpuShare(problem, helper, parts, chosen).around(on_gpu, signalled=self._signalled)

    def _branch(self, after: ProgramStep | None, steps: Sequence[Launch | Upload]) -> Join:
        self._branches.append((after, Branch(len(self._branches), tuple(steps))))
        return Join(len(self._branches) - 1)


def upload_copy(ctx: LaunchContext, pool: PoolLayout, host_buffer: str) -> Upload:
    """Fills the pool's copy of a dense matrix."""
    name, (start, stop) = f"copy of {host_buffer}", pool.copies[host_buffer]
    ctx.allocations.buffers[name] = Buffer(stop - start, "weight", within=(POOL, start))
    return Upload(name, host_buffer, 0, stop - start)


def _size(problem: MatmulProblem) -> tuple[int, int]:
    """The bytes and the weights of its matrices; of a stack, of one expert's."""
    columns = len(problem.columns)
    return (
        sum(part.format.tiled_bytes(part.rows, columns) for part in problem.parts),
        sum(part.rows * columns for part in problem.parts),
    )
