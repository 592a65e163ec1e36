"""The matmul of one token (GEMV) on any GPU, which is bound by how fast the weights stream in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rowsplit.device import Device
from rowsplit.ops.common.launch_context import SCALAR, LaunchContext, kernel
from rowsplit.ops.matmul.common import spans
from rowsplit.ops.matmul.common.prefetch import NO_NEXT, PIECE_BYTES
from rowsplit.ops.matmul.common.problem import MatmulProblem, staged_row_bytes
from rowsplit.program import Kernel, Launch
from rowsplit.quant.formats import TILE_ROWS, Format, alternating_sides, local_grids

_RING = ("common/bulk_copy.cl", "matmul/common/prefetch.cl", "matmul/gemv/load_ring.cl")
_TILES = ("matmul/common/copy_piece.cl", "matmul/gemv/expert_tiles.cl")
_BULK_TILES = ("common/bulk_copy.cl", "matmul/gemv/expert_tiles_bulk.cl")
_MBARRIERS_BYTES = _STATIC_BYTES = 1024
_COPY_SPANS = 8
_SCREENED_ROWS, _WHOLE_TILES = 65536, 512
"""The least vocabulary whose logits are screened, and the fewest of its tiles that are multiplied in full."""


@dataclass(frozen=True)
class GemvTuning:
    """The launch parameters of matvec.cl. scripts/tune.py times other values."""

    resident: int = 1
    groups_per_unit: int = 1
    fetch_early: int = 1
    """Whether the first weights are requested before waiting for the kernel that makes the activations."""
    stage_quads: int = 4
    """How many fours of activations a work-item loads at once."""
    rounds: int = 4
    ring_from_kib: int = 1024
    """A ring takes a while to start, so matrices that are smaller than this have none."""
    in_flight_kib: int = 48
    ring_kib: int = 256
    """At most."""


def tuning_for(ctx: LaunchContext, problem: MatmulProblem) -> GemvTuning:
    if not ctx.device.sm:
        return GemvTuning(1, 2, fetch_early=0)
    if problem.inward and ctx.device.is_hopper:
        # The next work-group starts beside this one, so that its weights come while this one multiplies.
        has_registers = ctx.rows == 1 or spans.span_bytes(problem.formats[0]) <= TILE_ROWS * 144
        return GemvTuning(1 + has_registers, ring_kib=90)
    return GemvTuning()


def _ring_bytes(problem: MatmulProblem, tuning: GemvTuning, other_bytes: int) -> int:
    """The size of the ring of weights, or 0 to load into registers. Either loader gives the same bits."""
    ctx, columns, formats = problem.ctx, len(problem.columns), problem.formats
    weight_bytes = sum(part.format.tiled_bytes(part.all_rows, columns) for part in problem.parts)
    # Several tokens have work-groups enough to keep memory busy, and an expert's down rows are too short.
    is_long = problem.routing is None or problem.inward
    gains = ctx.rows == 1 and is_long and problem.slots * weight_bytes >= tuning.ring_from_kib << 10
    # A warp waits for one copy, so its two slots must be of one tile.
    if not (ctx.device.is_hopper and gains and spans.slot_count(problem) > 1):
        return 0
    free_bytes = ctx.device.local_bytes - _STATIC_BYTES - _MBARRIERS_BYTES - _grids(problem)[1] - other_bytes
    ring_bytes = min(free_bytes // 1024, tuning.ring_kib) * 1024
    return ring_bytes if ring_bytes >= 3 * _COPY_SPANS * max(map(spans.span_bytes, formats)) else 0


def _grids(problem: MatmulProblem) -> tuple[dict[str, Any], int]:
    """The formats' grids go in local memory under CUDA, if they leave the activations ample room."""
    device = problem.ctx.device
    room_bytes = device.local_bytes // 2 - problem.staged_row_bytes if device.driver == "cuda" else 0
    # IQ3 looks up twice as often as the others, but only Hopper takes static arrays of over 48 KiB.
    most_kib = 64 if device.is_hopper and problem.formats[0].name.startswith("IQ3") else 32
    # An expert's work-groups end too soon for a large copy to pay.
    return local_grids(problem.formats, min(room_bytes, (16 if problem.routing else most_kib) << 10))


def _sums_bytes(device: Device, rounds: int, matrices: int) -> int:
    return 4 * (rounds * matrices + 1) * spans.staging_items(device)


def fits(device: Device, entry: Format, columns: int, *, gated: bool) -> bool:
    """Whether a token's activations fit in local memory."""
    sums_bytes = _sums_bytes(device, GemvTuning.rounds, 1 + gated)
    return staged_row_bytes(entry, columns) + sums_bytes <= device.local_bytes


def _kernel(
    problem: MatmulProblem, entry: str, files: Sequence[str], items: int, local_bytes: int, **more: int
) -> Kernel:
    """`files` are those of its loader."""
    ctx, tuning = problem.ctx, tuning_for(problem.ctx, problem)
    staging = ("load_activations", "dot4", "rounding", "quantize_activations", "spans")
    defines = {
        **problem.defines(),
        **_grids(problem)[0],
        **(alternating_sides(problem.formats) if ctx.device.sm else {}),
        "COLUMNS": len(problem.columns),
        "NORMED": int(problem.norm is not None),
        "SEVERAL": int(ctx.rows > 1),
        "SLOTS": spans.slot_count(problem),
        "STAGE_QUADS": tuning.stage_quads * (1 if problem.norm else 2),
    }
    return kernel(
        entry,
        *(*SCALAR, "common/reduce.cl", *problem.files("matmul/gemv/block_in_registers.cl")),
        *(f"matmul/common/{name}.cl" for name in ("epilogue", *staging)),
        *("matmul/gemv/tiling.cl", *files, f"matmul/gemv/{entry}.cl"),
        group_size=items,
        resident=tuning.resident,
        local_bytes=local_bytes,
        **defines | more,
    )


def launches(ctx: LaunchContext, problem: MatmulProblem) -> list[Launch]:
    """In a bucket of several tokens, each reads the weights for itself."""
    device, tuning, items = ctx.device, tuning_for(ctx, problem), spans.staging_items(ctx.device)
    local_bytes = problem.staged_row_bytes + _sums_bytes(device, tuning.rounds, 1 + problem.gated)
    groups = problem.groups_per_part(device.units * tuning.groups_per_unit // problem.slots)
    shape = {"ROUNDS": tuning.rounds, "FETCH_EARLY": tuning.fetch_early}
    source = (problem.x, problem.columns.start, *problem.norm_arguments)
    arguments = (*problem.arguments(groups), *source, *problem.one_token_experts)
    if ctx.rows > 1:
        arguments += (problem.x_pitch, problem.routing.pitch if problem.routing else 0, *ctx.counts)
    if ring_bytes := _ring_bytes(problem, tuning, local_bytes):
        shape |= {"RING_BYTES": ring_bytes, "IN_FLIGHT_BYTES": tuning.in_flight_kib << 10}
        shape |= {"MOST_COPY_SPANS": _COPY_SPANS, "PIECE_BYTES": PIECE_BYTES, "LOCAL_WEIGHTS": 1}
        chosen = _kernel(
            problem, "matvec", _RING, items, local_bytes + ring_bytes + _MBARRIERS_BYTES, **shape
        )
        chosen, arguments = replace(chosen, helpers=32), (*arguments, *NO_NEXT)
    else:
        chosen = _kernel(problem, "matvec", ["matmul/gemv/load_registers.cl"], items, local_bytes, **shape)
    return [ctx.launch(chosen, (ctx.rows * problem.slots, sum(groups)), problem.label, *arguments)]


def screened_launches(ctx: LaunchContext, problem: MatmulProblem) -> list[Launch]:
    """One token's logits for a draft, which need to be right only where they are large."""
    part, items = problem.parts[0], spans.staging_items(ctx.device)
    is_plain = len(problem.parts) == 1 and part.bias is problem.residual is None
    if not (is_plain and ctx.rows == 1 and part.format.name == "Q6_K" and part.all_rows >= _SCREENED_ROWS):
        return []
    local_bytes = problem.staged_row_bytes + 8 * items
    chosen = _kernel(problem, "screened_matvec", (), items, local_bytes)
    groups = max(-(-part.tiles * TILE_ROWS // items), _WHOLE_TILES * part.rows // part.all_rows)
    arguments = (*problem.arguments([groups]), problem.x, problem.columns.start, *problem.norm_arguments)
    return [ctx.launch(replace(chosen, resident_groups=2), (groups,), problem.label, *arguments)]


def mixed_launches(problem: MatmulProblem, out: tuple[str, int, int], residual: str | None) -> list[Launch]:
    """The experts' down projection and their weighted sum in one launch, if a tile of each fits."""
    ctx, routing, (part,) = problem.ctx, problem.routing, problem.parts
    assert routing is not None
    device, (_, first, pitch) = ctx.device, problem.destination(part)
    busy_slots = min(spans.slot_count(problem), spans.span_count(problem, part.format))
    units = routing.used * busy_slots
    items = min(spans.staging_items(device), -(-units // 2) * 2 * TILE_ROWS)
    tile_bytes = part.format.tiled_bytes(TILE_ROWS, len(problem.columns))
    local_bytes = routing.used * (tile_bytes + problem.staged_row_bytes + 4) + 4 * units * TILE_ROWS
    # A work-group copies, and then multiplies. So a second must fit, to copy while the first multiplies.
    if 2 * (local_bytes + _grids(problem)[1] + _STATIC_BYTES) > device.local_bytes or routing.used > 32:
        return []
    files = _BULK_TILES if device.is_hopper else (*["common/tensor_core.cl"] * (device.sm >= 80), *_TILES)
    shape = {"INTERLEAVED": routing.used, "X_SPREAD": 1, "BUSY_SLOTS": busy_slots, "LOCAL_WEIGHTS": 1}
    chosen = _kernel(problem, "mixed_matvec", files, items, local_bytes, **shape)
    arguments = (
        *(*out, part.weights, part.bias, first, part.rows, residual, pitch),
        *(problem.x, problem.columns.start, problem.x_pitch),
        *(routing.buffer, routing.pitch, routing.expert_bytes, part.all_rows, *ctx.counts),
    )
    return [ctx.launch(chosen, (ctx.rows, part.tiles), problem.label, *arguments)]
