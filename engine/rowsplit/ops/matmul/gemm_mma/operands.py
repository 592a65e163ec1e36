"""What the two tensor-core matmuls share: source files, packed activations, and split-K."""

from typing import Any

from rowsplit.ops.common.launch_context import TENSOR_CORE, LaunchContext, kernel
from rowsplit.ops.matmul.common.problem import MatmulProblem, Tiles
from rowsplit.program import Argument, Launch

PACK_ROW = ("matmul/common/load_activations.cl", "matmul/common/rounding.cl", "matmul/gemm_mma/pack_row.cl")
_LEAST_SPLIT_COLUMNS = 512
_DETERMINISTIC_ROWS = 16384
_MOST_SPLITS = 16
"""The epilogue adds the partial sums of all splits in one unrolled loop."""


def split_k_count(problem: MatmulProblem, wanted: int) -> int:
    """Into how many parts split-K cuts the columns: as near to `wanted` as they allow."""
    if problem.ctx.limits.deterministic:
        # As many as a step of a few tokens needs, in every bucket.
        rows = sum(part.all_rows for part in problem.parts)
        wanted = 1 if problem.routing else min(8, _DETERMINISTIC_ROWS // rows)
    return max(1, min(wanted, len(problem.columns) // _LEAST_SPLIT_COLUMNS, _MOST_SPLITS))


def expert_tokens(problem: MatmulProblem) -> int:
    """Tokens in a tile: twice an expert's mean load, so that few need two tiles; 0 with no experts."""
    if problem.routing is None:
        return 0
    usual = problem.ctx.rows * problem.routing.used / problem.routing.experts
    return next((size for size in (16, 32, 64) if size >= 2 * usual), 128)


def files(problem: MatmulProblem) -> tuple[str, ...]:
    decoders = problem.files("rowsplit/quant/blocks/one_row.cl")
    return (
        *TENSOR_CORE,
        "common/warpgroup.cl",
        *decoders,
        "matmul/gemm_mma/dequant_f16.cl",
        "matmul/gemm_mma/epilogue.cl",
    )


def defines(problem: MatmulProblem, tokens: int, splits: int) -> dict[str, Any]:
    return {
        **problem.defines(),
        "BLOCK_SPACE": "__local",
        "WIDTH": tokens,
        "HALF_TILES": int(problem.gated),
        "SPLIT_K": splits,
        "PITCH": problem.destination(problem.parts[0])[2] if len(problem.served) == 1 else 0,
        "WARPGROUPS": int(problem.ctx.device.is_hopper),
        "RESIDUAL": int(problem.residual is not None),
    }


def pack(problem: MatmulProblem, tiles: Tiles, tokens: int) -> tuple[Launch, tuple[Argument, ...]]:
    """The launch that packs activations in tiles of `tokens`, and the arguments that say where they are."""
    ctx, columns, capacity = problem.ctx, len(problem.columns), tiles.count * tokens
    packed = ctx.scratch("staged", -(-columns // 256) * 256 * capacity * 2)
    factors = ctx.scratch("factors", 4 * capacity)
    chosen = kernel(
        "pack_f16",
        *(
            *TENSOR_CORE,
            "matmul/common/activation_layout.cl",
            *PACK_ROW,
            "matmul/gemm_mma/pack_f16.cl",
        ),
        group_size=512 if columns > 4096 else 256 if columns > 1024 else 128,
        COLUMNS=columns,
        NORMED=int(problem.norm is not None),
        QUANTIZED=int(problem.formats[0].quantized),
        **problem.layout_defines(),
        COPIES=problem.slots // problem.x_spread if problem.routing else 0,
    )
    source = (problem.x, problem.columns.start, problem.x_pitch, *problem.norm_arguments)
    arguments = (packed, factors, *source, capacity, tiles.places, *ctx.counts)
    launch = ctx.launch(chosen, (ctx.rows * problem.x_spread,), f"pack {problem.label}", *arguments)
    return launch, (packed, factors, capacity, columns)


def split_k_buffers(ctx: LaunchContext, warps: int, tokens: int, splits: int) -> tuple[str, str]:
    """The buffers of split-K's partial sums and arrival counters. `warps` counts those of one split."""
    places = warps if splits > 1 else 1
    return (
        ctx.scratch("partials", places * splits * 16 * tokens * 4),
        ctx.scratch("counters", 4 * places, "counter"),
    )
