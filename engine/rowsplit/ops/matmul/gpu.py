"""Launches of the two kernels that run on any GPU: matvec.cl and tiled.cl."""

from dataclasses import dataclass

from rowsplit.ops.common.site import SCALAR, Site, kernel
from rowsplit.ops.matmul.projection import Projection
from rowsplit.ops.rms_norm import norm_launch
from rowsplit.program import Launch
from rowsplit.weights.formats import TILE_ROWS, Format


@dataclass(frozen=True)
class MatvecTuning:
    group_size: int = 512
    resident: int = 1
    groups_per_unit: int = 1
    fetch_early: int = 1
    """Whether the first span goes to registers before the activations are awaited."""
    stage_batch: int = 2
    rounds: int = 4


def matvec_tuning(site: Site, projection: Projection) -> MatvecTuning:
    if not site.device.sm:
        return MatvecTuning(256, 1, 2, fetch_early=0, stage_batch=1)
    return MatvecTuning()


def _span_blocks(entry: Format) -> int:
    """SPAN_BLOCKS in matvec.cl."""
    return next(blocks for blocks, above in ((1, 68), (2, 34), (4, 18), (8, 0)) if entry.block_bytes > above)


def matvec(site: Site, projection: Projection) -> list[Launch]:
    device, columns = site.device, len(projection.columns)
    if site.rows > 1:
        return []
    tuning = matvec_tuning(site, projection)
    group_size = device.group_size(tuning.group_size)
    partial_floats = (tuning.rounds * (1 + projection.gated) + 1) * group_size
    local_bytes = projection.staged_row_bytes + 4 * partial_floats
    if local_bytes > device.local_bytes:
        return []

    first = projection.parts[0].format
    spans = -(-first.blocks(columns) // _span_blocks(first))
    few_rows = sum(part.all_rows for part in projection.served) * projection.slots <= 2048
    slots = min(1 << (spans - 1).bit_length(), 32 if few_rows else 16, group_size // TILE_ROWS)
    chosen = kernel(
        "matvec",
        *(*SCALAR, "common/group.cl", *projection.files("matmul/in_registers.cl")),
        *("matmul/finish.cl", "matmul/columns.cl", "matmul/matvec.cl"),
        group_size=group_size,
        resident=tuning.resident,
        local_bytes=local_bytes,
        **projection.defines(),
        COLUMNS=columns,
        NORMED=int(projection.norm is not None),
        SLOTS=slots,
        ROUNDS=tuning.rounds,
        STAGE_BATCH=tuning.stage_batch * (1 if projection.norm or not device.sm else 2),
        FETCH_EARLY=tuning.fetch_early,
    )
    groups = projection.share_out(device.units * tuning.groups_per_unit // projection.slots)
    source = (
        projection.x,
        projection.columns.start,
        *projection.norm_arguments,
        *projection.one_token_experts,
    )
    grid = (sum(groups), projection.slots)
    return [site.launch(chosen, grid, projection.label, *projection.arguments(groups), *source)]


def tiled(site: Site, projection: Projection) -> list[Launch]:
    found, x = [], projection.x
    if projection.norm is not None:
        x = site.scratch("staged", site.rows * projection.x_pitch * 4)
        found.append(norm_launch(site, projection.norm, x))
    chosen = kernel(
        "tiled",
        *(
            *SCALAR,
            *projection.files("rowsplit/weights/blocks/one_row.cl"),
            "matmul/finish.cl",
            "matmul/columns.cl",
            "matmul/tiled.cl",
        ),
        group_size=site.device.group_size(256),
        resident=2,
        **projection.defines(),
        BLOCK_SPACE="__global",
    )
    groups = [-(-part.rows // (64 if projection.gated else 128)) for part in projection.served]
    tiles = projection.tiles(chosen.group_size // 4)
    source = (x, projection.columns.start, projection.x_pitch, len(projection.columns), *tiles.arguments)
    launch = site.launch(
        chosen, (tiles.count, sum(groups)), projection.label, *projection.arguments(groups), *source
    )
    return [*found, *tiles.launches, launch]
