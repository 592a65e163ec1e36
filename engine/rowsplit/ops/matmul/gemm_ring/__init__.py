"""The matmul of up to 8 tokens on Hopper, which is bound by how fast the weights stream in.

It multiplies bytes, which takes fewer instructions. A deterministic run takes halves, as gemm_mma does.
"""

from dataclasses import dataclass, replace

from rowsplit.device import Device
from rowsplit.ops.common.launch_context import TENSOR_CORE, LaunchContext, kernel
from rowsplit.ops.matmul import gemm_int8
from rowsplit.ops.matmul.common.prefetch import NO_NEXT, PIECE_BYTES
from rowsplit.ops.matmul.common.problem import MatmulProblem
from rowsplit.ops.matmul.gemm_mma import operands, sm90
from rowsplit.program import Argument, Launch
from rowsplit.quant.formats import TILE_ROWS

MOST_TOKENS, _CHUNK_COLUMNS, _MOST_WARPS, _MOST_STAGES = 8, 256, 16, 16
_LEAST_LOCAL_BYTES = 114 << 10
"""Over half of a compute unit's, or two work-groups may start on one and leave another idle. That
matters for halves, which are bound by arithmetic."""
_PACKED_COLUMNS = 4096
"""What one warp has registers for, or half as many with a norm's weights."""
_MBARRIERS_BYTES, _WARP_SUMS_BYTES, _STATIC_BYTES = 512, 640, 2048
_HALVES = (*operands.PACK_ROW, "matmul/gemm_mma/dequant_f16.cl", "matmul/gemm_ring/chunk_f16.cl")
_BYTES = (
    *("matmul/common/spans.cl", "matmul/gemm_int8/layout.cl", "matmul/gemm_int8/warp_tile.cl"),
    "matmul/gemm_ring/chunk_int8.cl",
)


@dataclass(frozen=True)
class RingTuning:
    """The launch parameters of few_tokens_ring.cl. scripts/tune.py times other values."""

    splits: int
    """Into how many parts split-K cuts the columns."""
    in_flight_kib: int = 48
    x_kib: int = 40
    """The ring of several tokens' activations."""


def serves(device: Device, columns: int) -> bool:
    """Whether it takes a quantized matrix that is not an expert's."""
    return device.is_hopper and columns % _CHUNK_COLUMNS == 0


def tuning_for(ctx: LaunchContext, problem: MatmulProblem) -> RingTuning:
    if ctx.limits.deterministic:
        return RingTuning(operands.split_k_count(problem, 0))
    tiles = sum(-(-part.all_rows // TILE_ROWS) for part in problem.served)
    unsplit_warps = -(-tiles // sm90.UNITS) * (1 + problem.gated)
    splits = 1 << max(_MOST_WARPS // unsplit_warps, 1).bit_length() - 1
    return RingTuning(min(splits, 8, len(problem.columns) // _CHUNK_COLUMNS))


def _activations(problem: MatmulProblem) -> tuple[list[Launch], tuple[Argument, ...]]:
    """The launch that packs them, unless they are one token's, and X_ARGUMENTS."""
    ctx = problem.ctx
    if ctx.rows == 1:
        return [], (problem.x, problem.columns.start, *problem.norm_arguments)
    if ctx.limits.deterministic:
        packing, packed = operands.pack(problem, problem.tiles(ctx.rows), ctx.rows)
    else:
        packing, packed = gemm_int8.pack(problem, by_chunk=True)
    return [packing], packed[:2]


def launches(ctx: LaunchContext, problem: MatmulProblem) -> list[Launch]:
    halves, columns = ctx.limits.deterministic, len(problem.columns)
    # The bytes come with a sum for each group, and Q2_K would need one for each side.
    needs_sides = any(entry.has_minimum and entry.scales_per_group > 1 for entry in problem.formats)
    if ctx.rows > MOST_TOKENS or (needs_sides and not halves):
        return []
    tuning, groups = tuning_for(ctx, problem), problem.groups_per_part(ctx.device.units)
    steps, x_chunk_bytes = -(-columns // _CHUNK_COLUMNS // tuning.splits), ctx.rows * (512 if halves else 320)
    x_stages = min(steps, _MOST_STAGES, max(2, (tuning.x_kib << 10) // (tuning.splits * x_chunk_bytes)))
    x_stages = steps if ctx.rows == 1 else x_stages
    fixed_bytes = x_stages * tuning.splits * x_chunk_bytes + _MBARRIERS_BYTES
    free_bytes = ctx.device.local_bytes - _STATIC_BYTES - fixed_bytes

    # As few rounds as there are warps and two stages for, and then as few warps as those rounds need.
    chunk_bytes = TILE_ROWS * max(entry.loaded_bytes(_CHUNK_COLUMNS) for entry in problem.formats)
    team_warps = (1 + problem.gated) * tuning.splits
    most_teams = min(_MOST_WARPS, free_bytes // (2 * chunk_bytes + _WARP_SUMS_BYTES)) // team_warps
    # The warps hold a lone token in their registers while they pack it, so a small share has idle ones.
    packing_warps = -(-columns // (_PACKED_COLUMNS >> (problem.norm is not None))) if ctx.rows == 1 else 1
    least_teams = -(-min(packing_warps, _MOST_WARPS // 2) // team_warps)
    if most_teams < least_teams:
        return []
    tiles = max(-(-part.tiles // max(count, 1)) for part, count in zip(problem.served, groups, strict=True))
    rounds = -(-tiles // most_teams)
    busy_teams = -(-tiles // rounds)
    warps = max(busy_teams, least_teams) * team_warps
    in_flight_bytes = (tuning.in_flight_kib << 10) * warps // (busy_teams * team_warps)
    stages = min(_MOST_STAGES, rounds * steps, (free_bytes // warps - _WARP_SUMS_BYTES) // chunk_bytes)
    ring_bytes = stages * warps * chunk_bytes

    chosen = kernel(
        "few_tokens_ring",
        *(*TENSOR_CORE, "common/bulk_copy.cl", *problem.files("rowsplit/quant/blocks/one_row.cl")),
        *("matmul/common/epilogue.cl", "matmul/common/prefetch.cl", *(_HALVES if halves else _BYTES)),
        "matmul/gemm_ring/few_tokens_ring.cl",
        group_size=32 * warps,
        local_bytes=max(fixed_bytes + ring_bytes + warps * _WARP_SUMS_BYTES, _LEAST_LOCAL_BYTES * halves),
        **problem.defines(),
        **({"HALF_TILES": 0} if halves else {"ORDERED": 0, "TILES": 1, "OCTETS": 1}),
        **{"COLUMNS": columns, "ROWS": ctx.rows, "SPLIT_K": tuning.splits, "BY_CHUNK": int(not halves)},
        **{"X_CHUNK_BYTES": x_chunk_bytes, "X_STAGES": x_stages, "RING_BYTES": ring_bytes},
        **{"IN_FLIGHT_BYTES": in_flight_bytes, "PIECE_BYTES": PIECE_BYTES},
        NORMED=int(ctx.rows == 1 and problem.norm is not None),
        BLOCK_SPACE="__local",
    )
    packing, activations = _activations(problem)
    chosen = replace(chosen, helpers=32 * (1 + len(packing)))
    arguments = (*problem.arguments(groups), *activations, *ctx.counts, *NO_NEXT)
    return [*packing, ctx.launch(chosen, (1, sum(groups)), problem.label, *arguments)]
