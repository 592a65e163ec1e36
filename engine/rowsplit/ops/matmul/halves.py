"""What the two tensor-core matmuls share: source files, packed activations, and sums over columns."""

from typing import Any

from rowsplit.ops.common.site import TENSOR_CORE, Site, kernel
from rowsplit.ops.matmul.projection import Projection, Tiles
from rowsplit.program import Argument, Launch

_LEAST_SHARE_COLUMNS = 512
_MOST_SHARES = 16
"""Their sums are read in one unrolled run."""


def share_count(projection: Projection, wanted: int) -> int:
    """How many shares the columns are cut into: as near to `wanted` as they allow."""
    return max(1, min(wanted, len(projection.columns) // _LEAST_SHARE_COLUMNS, _MOST_SHARES))


def expert_tokens(projection: Projection) -> int:
    """A tile for twice an expert's usual load, so that few need a second one; 0 with no experts."""
    if projection.routing is None:
        return 0
    usual = projection.site.rows * projection.routing.used / projection.routing.experts
    return next((size for size in (16, 32, 64) if size >= 2 * usual), 128)


def files(projection: Projection) -> tuple[str, ...]:
    decoders = projection.files("rowsplit/weights/blocks/one_row.cl")
    return (*TENSOR_CORE, "common/warpgroup.cl", *decoders, "matmul/to_halves.cl", "matmul/finish_warp.cl")


def defines(projection: Projection, tokens: int, shares: int) -> dict[str, Any]:
    return {
        **projection.defines(),
        "BLOCK_SPACE": "__local",
        "WIDTH": tokens,
        "SHARES": shares,
        "PITCH": projection.destination(projection.parts[0])[2] if len(projection.served) == 1 else 0,
        "WARPGROUPS": int(projection.site.device.is_hopper),
        "RESIDUAL": int(projection.residual is not None),
    }


def pack(projection: Projection, tiles: Tiles, tokens: int) -> tuple[Launch, tuple[Argument, ...]]:
    """The launch that packs activations in tiles of `tokens`, and the arguments that say where they are."""
    site, columns, capacity = projection.site, len(projection.columns), tiles.count * tokens
    packed = site.scratch("staged", -(-columns // 256) * 256 * capacity * 2)
    factors = site.scratch("factors", 4 * capacity)
    chosen = kernel(
        "pack_halves",
        *(*TENSOR_CORE, "matmul/spread.cl", "matmul/columns.cl", "matmul/pack_halves.cl"),
        group_size=512 if columns > 4096 else 256 if columns > 1024 else 128,
        COLUMNS=columns,
        NORMED=int(projection.norm is not None),
        X_SPREAD=projection.x_spread,
        COPIES=projection.slots // projection.x_spread if projection.routing else 0,
    )
    source = (projection.x, projection.columns.start, projection.x_pitch, *projection.norm_arguments)
    arguments = (packed, factors, *source, capacity, tiles.places, *site.counts)
    launch = site.launch(chosen, (site.rows * projection.x_spread,), f"pack {projection.label}", *arguments)
    return launch, (packed, factors, capacity, columns)


def shared_sums(site: Site, warps: int, tokens: int, shares: int) -> tuple[str, str]:
    """Where the warps that share out the columns meet. `warps` counts those of one share."""
    places = warps if shares > 1 else 1
    return (
        site.scratch("shares", places * shares * 16 * tokens * 4),
        site.scratch("counters", 4 * places, "counter"),
    )
