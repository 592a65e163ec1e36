"""The tensor-core matmul for Hopper: persistent work-groups whose warps either copy or multiply."""

from dataclasses import dataclass

from rowsplit.ops.common.launch_context import LaunchContext, kernel
from rowsplit.ops.matmul.common.problem import MatmulProblem
from rowsplit.ops.matmul.gemm_mma import operands
from rowsplit.program import Launch
from rowsplit.quant.formats import TILE_ROWS

_M_TILE_ROWS, _MOST_TILE_TOKENS = 64, 128
UNITS = 132
"""Split-K is chosen for a whole H100, whatever the device or its part, since it decides a row's bits."""
_MBARRIERS_BYTES = 256


@dataclass(frozen=True)
class Sm90Tuning:
    """The launch parameters of sm90.cl. scripts/tune.py times other values."""

    tokens: int
    warpgroups: int
    splits: int
    """Into how many parts split-K cuts the columns."""
    step: int = 64
    x_stages: int = 4
    in_flight: int = 8
    """Stages of weights on their way at once. More would hold up the kernel before this one."""


def tuning_for(ctx: LaunchContext, problem: MatmulProblem) -> Sm90Tuning:
    columns, m_tiles = len(problem.columns), sum(_m_tiles(problem, p.all_rows) for p in problem.served)

    def splits(tokens: int, warpgroups: int) -> int:
        if problem.routing is not None:
            return 1
        jobs = -(-ctx.rows // tokens) * -(-m_tiles // warpgroups)
        return operands.split_k_count(problem, UNITS // jobs)

    tokens = operands.expert_tokens(problem) or max(16, ctx.rows)
    # The more formats a kernel has, the fewer registers are left to keep its multiplies in flight.
    formats = len(set(problem.formats))
    if tokens >= 256 and formats < 3:
        # Reducing split-K costs as much as a thousand columns, so short rows have their tokens cut first.
        return Sm90Tuning(256, 2, splits(256 if columns > 8192 else 128, 2))
    if tokens >= 128:
        return Sm90Tuning(128, 2, splits(128, 2), x_stages=6)
    plenty = problem.routing is not None or m_tiles > 2 * UNITS
    consumers = 4 if plenty and formats == 1 else 2
    return Sm90Tuning(
        tokens, consumers, splits(tokens, consumers), 256, x_stages=2 if tokens == 64 else 3, in_flight=2
    )


def _m_tiles(problem: MatmulProblem, rows: int) -> int:
    return -(-rows // (_M_TILE_ROWS >> problem.gated))


def launches(ctx: LaunchContext, problem: MatmulProblem) -> list[Launch]:
    device, chunk = ctx.device, 256 if problem.formats[0].quantized else 128
    if not device.is_hopper or len(problem.columns) % chunk:
        return []
    tuning = tuning_for(ctx, problem)
    step, tile_pitch = (
        min(tuning.step, chunk),
        TILE_ROWS * max(f.loaded_bytes(chunk) for f in problem.formats),
    )
    x_bytes, stage_bytes = tuning.x_stages * step * tuning.tokens * 2, 4 * tuning.warpgroups * tile_pitch
    weight_stages = min(6, (device.local_bytes - 2048 - _MBARRIERS_BYTES - x_bytes) // stage_bytes)
    if weight_stages < 2:
        return []

    chosen = kernel(
        "matmul",
        *(*operands.files(problem), "common/bulk_copy.cl", "matmul/gemm_mma/sm90.cl"),
        group_size=128 * tuning.warpgroups + (128 if tuning.tokens == 256 else 64),
        local_bytes=x_bytes + weight_stages * stage_bytes + _MBARRIERS_BYTES,
        **operands.defines(problem, tuning.tokens, tuning.splits),
        CONSUMERS=tuning.warpgroups,
        STEP=step,
        CHUNK=chunk,
        TILE_PITCH=tile_pitch,
        X_STAGES=tuning.x_stages,
        WEIGHT_STAGES=weight_stages,
        IN_FLIGHT=tuning.in_flight,
    )
    tile_tokens = min(tuning.tokens, _MOST_TILE_TOKENS)
    tiles, m_tiles = problem.tiles(tile_tokens), [_m_tiles(problem, p.rows) for p in problem.served]
    packing, packed = operands.pack(problem, tiles, tile_tokens)
    sums = operands.split_k_buffers(ctx, tiles.count * sum(m_tiles) * 4, tile_tokens, tuning.splits)
    jobs = tiles.count * tuning.splits * -(-sum(m_tiles) // tuning.warpgroups)
    arguments = (*problem.arguments(m_tiles), *packed, *sums, *tiles.arguments)
    return [
        *tiles.launches,
        packing,
        ctx.launch(chosen, (min(jobs, device.units),), problem.label, *arguments),
    ]
