"""Matmuls of several tokens in 8-bit integers, on GPUs with an integer dot product.

A few tokens each get the bits of the GEMV, and many do when the run is deterministic.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from rowsplit.device import Device
from rowsplit.ops.common.launch_context import SCALAR, LaunchContext, kernel
from rowsplit.ops.matmul.common import spans
from rowsplit.ops.matmul.common.problem import MatmulProblem, Tiles
from rowsplit.program import Argument, Launch
from rowsplit.quant.formats import TILE_ROWS, Format

_FAST_HALVES = (80, 90, 100, 103)
"""Data-centre cards, whose tensor cores sum halves into float32 at full rate. GeForce cards do not."""
_FEW_TOKENS = 64
_PAIR_BYTES = 80
"""Of one token's two groups (see layout.cl)."""
_SLICE_COLUMNS = 2048
_STATIC_LOCAL_BYTES = 1024
_STAGING = ("matmul/common/load_activations.cl", "matmul/common/dot4.cl", "matmul/common/rounding.cl")


@dataclass(frozen=True)
class Int8Tuning:
    """The launch parameters of the two kernels. They change no bit. scripts/tune.py times other values."""

    few: bool
    """Whether it is for few_tokens.cl, or for many_tokens.cl."""
    octets: int
    tiles: int
    warps: int
    stages: int
    resident: int = 1
    groups_per_unit: int = 0
    """If not 0, there are no more work-groups than this, and each does several jobs."""

    def local_bytes(self, problem: MatmulProblem, entry: Format) -> int:
        weights = self.stages * self.warps * self.tiles * spans.span_bytes(entry)
        x_bytes = spans.span_blocks(entry) * entry.block_groups // 2 * _PAIR_BYTES * 8 * self.octets
        if not self.few:
            return weights + self.stages * x_bytes
        slots = spans.slot_count(problem)
        turns = slots // self.warps * -(-spans.span_count(problem, entry) // slots)
        return weights + self.warps * (min(self.stages, turns) * x_bytes + 512 * self.tiles * self.octets)


def is_best(device: Device, rows: int) -> bool:
    """Whether these kernels beat the float ones, by the class of the card."""
    if device.sm in _FAST_HALVES:
        return rows <= 8
    # In between, too few work-groups have 8-bit work, where the kernels for halves cut the columns.
    return device.sm < 80 or rows <= 16 or rows >= 256


def tuning_for(ctx: LaunchContext, problem: MatmulProblem) -> Int8Tuning:
    routing, sm = problem.routing, ctx.device.sm
    # Twice an expert's mean load, so that few need two tiles.
    tokens = min(ctx.rows, 2 * ctx.rows * routing.used // routing.experts) if routing else ctx.rows
    octets = min(1 << (max(tokens - 1, 1) // 8).bit_length(), 8 if sm >= 75 else 4)
    stages = 2 if sm >= 80 else 1
    if tokens > (16 if routing or sm < 75 else _FEW_TOKENS):
        # With two formats' code in one kernel, a warp has registers for one tile.
        if sm >= 80 and len(set(problem.formats)) > 1:
            return Int8Tuning(False, octets, 1, 8, stages)
        return Int8Tuning(False, octets, 2, 4, stages, resident=2)
    if routing:
        return Int8Tuning(True, octets, 2, 4, stages, resident=4)
    if octets == 1:
        return Int8Tuning(True, 1, 1, 16, stages, groups_per_unit=1)
    return Int8Tuning(True, min(octets, 4), 2, 8, stages, groups_per_unit=1)


def _smaller(tuning: Int8Tuning) -> Iterator[Int8Tuning]:
    """The tuning, and then ones that need less local memory."""
    for halvings in range(tuning.warps.bit_length()):
        for stages in range(tuning.stages, 0, -1):
            yield replace(tuning, stages=stages, warps=tuning.warps >> halvings)


def launches(ctx: LaunchContext, problem: MatmulProblem) -> list[Launch]:
    device, slots, tuning = ctx.device, spans.slot_count(problem), tuning_for(ctx, problem)
    if not device.has_integer_dot:
        return []
    warps = min(tuning.warps, device.max_group_size // 32, slots if tuning.few else tuning.warps)
    for smaller in _smaller(replace(tuning, warps=warps, tiles=max(tuning.tiles, 1 + problem.gated))):
        local_bytes = max(smaller.local_bytes(problem, entry) for entry in problem.formats)
        if local_bytes + _STATIC_LOCAL_BYTES <= device.local_bytes:
            return _launches(problem, smaller, local_bytes)
    return []


def _launches(problem: MatmulProblem, tuning: Int8Tuning, local_bytes: int) -> list[Launch]:
    ctx, routing, tokens = problem.ctx, problem.routing, 8 * tuning.octets
    unsorted = routing is not None and ctx.rows <= tokens
    if routing and unsorted:
        tiles = Tiles(ctx.rows * routing.used, [], (*ctx.counts, *problem.one_token_experts, routing.pitch))
    else:
        tiles = problem.tiles(tokens)
    job_rows = (TILE_ROWS * tuning.tiles >> problem.gated) * (1 if tuning.few else tuning.warps)
    groups = [-(-part.rows // job_rows) for part in problem.served]
    if tuning.few and tuning.groups_per_unit:
        jobs_each = -(-sum(groups) * tiles.count // (ctx.device.units * tuning.groups_per_unit))
        groups = [-(-jobs // jobs_each) for jobs in groups]
    ordered = tuning.few or ctx.limits.deterministic
    entry = "few_tokens" if tuning.few else "many_tokens"
    chosen = kernel(
        entry,
        *(*SCALAR, "common/reduce.cl", *["common/tensor_core.cl"] * (ctx.device.sm >= 80)),
        *(*problem.files("rowsplit/quant/blocks/one_row.cl"), "matmul/common/epilogue.cl"),
        *("matmul/common/dot4.cl", "matmul/common/spans.cl", "matmul/common/copy_piece.cl"),
        *(f"matmul/gemm_int8/{name}.cl" for name in ("layout", "warp_tile", "items", "copy_spans", entry)),
        group_size=32 * tuning.warps,
        resident=tuning.resident,
        local_bytes=local_bytes,
        **problem.defines(),
        BLOCK_SPACE="__local",
        COLUMNS=len(problem.columns),
        ORDERED=int(ordered),
        SLOTS=spans.slot_count(problem) if ordered else 1,
        TILES=tuning.tiles,
        OCTETS=tuning.octets,
        STAGES=tuning.stages,
        RESIDUAL=int(problem.residual is not None),
        UNSORTED=int(unsorted),
    )
    packing, packed = pack(problem)
    arguments = (*problem.arguments(groups), *packed, *tiles.arguments)
    return [
        *tiles.launches,
        packing,
        ctx.launch(chosen, (tiles.count, sum(groups)), problem.label, *arguments),
    ]


def pack(problem: MatmulProblem, *, by_chunk: bool = False) -> tuple[Launch, tuple[Argument, ...]]:
    """The launch that quantizes the activations, and the arguments that say where they are."""
    ctx, columns = problem.ctx, len(problem.columns)
    capacity = ctx.rows * problem.x_spread
    packed = ctx.scratch("staged", -(-columns // 256) * 4 * _PAIR_BYTES * capacity)
    where = (packed, ctx.scratch("factors", 4 * capacity), capacity)
    # A few rows are too few work-groups, so long ones are cut where no norm needs them whole.
    is_cut = ctx.rows <= _FEW_TOKENS and problem.norm is None and columns % _SLICE_COLUMNS == 0
    slices = columns // _SLICE_COLUMNS if is_cut else 1
    chosen = kernel(
        "pack_int8",
        *(*SCALAR, "common/reduce.cl", "matmul/common/activation_layout.cl", *_STAGING),
        "matmul/common/quantize_activations.cl",
        *("matmul/gemm_int8/layout.cl", "matmul/gemm_int8/pack_int8.cl"),
        group_size=spans.staging_items(ctx.device),
        local_bytes=problem.staged_row_bytes // slices,
        **problem.layout_defines(),
        **{"GROUP": 32, "QUANTIZED": 1, "STAGED_WORDS": 12, "STAGE_QUADS": 8},
        COLUMNS=columns // slices,
        NORMED=int(problem.norm is not None),
        USED=int(problem.routing is not None),
        BY_CHUNK=int(by_chunk),
    )
    source = (problem.x, problem.columns.start, problem.x_pitch, *problem.norm_arguments)
    return ctx.launch(
        chosen, (capacity, slices), f"pack {problem.label}", *where, *source, *ctx.counts
    ), where
