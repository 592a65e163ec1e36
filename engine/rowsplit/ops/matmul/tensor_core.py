"""Launches of mma.cl, which needs sm_80, and uses warpgroups on sm_90 under CUDA."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from rowsplit.ops.common.site import SCALAR, Site, kernel
from rowsplit.ops.matmul.projection import Projection
from rowsplit.program import Launch
from rowsplit.weights.formats import TILE_ROWS, Format

_COMMON = (*SCALAR, "common/group.cl", "common/tensor_core.cl")
_RESIDENT_LOCAL_BYTES = 113 << 10


@dataclass(frozen=True)
class Tiling:
    tokens: int
    step: int
    """Columns between barriers."""
    ahead: int
    group_size: int = 256
    groups_wanted: int = 128
    """The columns are shared out until the whole matrix has about this many work-groups."""
    most_tokens_twice: int = 128
    """Up to so many tokens, registers are capped so that two work-groups fit an SM."""

    def chunk(self, entry: Format) -> int:
        return max(self.step, 128, entry.block_weights)

    def local_bytes(self, entry: Format, warpgroups: bool) -> int:
        chunk = self.chunk(entry)
        weight_stages = -(-self.ahead // (chunk // self.step)) + 1
        weights = weight_stages * self.group_size // 32 * TILE_ROWS * entry.file_bytes(chunk)
        return (self.ahead + 1 + warpgroups) * self.step * self.tokens * 2 + weights


def tiling_for(site: Site, projection: Projection) -> Tiling:
    if projection.routing is not None:
        # Twice an expert's usual load, so that few need a second tile.
        usual = site.rows * projection.routing.used / projection.routing.experts
        tokens = next((size for size in (16, 32, 64) if size >= 2 * usual), 128)
        return Tiling(tokens, 128 if tokens < 128 else 64, 2, groups_wanted=1)
    if site.rows <= 64:
        return Tiling(max(16, site.rows), 128, 2, groups_wanted=256)
    all_rows = sum(part.all_rows for part in projection.parts)
    if site.rows >= 512 and all_rows >= 4096 and site.device.driver == "cuda":
        return Tiling(256, 64, 2)
    return Tiling(128, 64, 2)


def _smaller(tiling: Tiling) -> Iterator[Tiling]:
    """The tiling, and then ones that need less local memory."""
    yield tiling
    tiling = replace(tiling, tokens=min(tiling.tokens, 128), step=64, ahead=2)
    yield tiling
    yield replace(tiling, group_size=128)


def launches(site: Site, projection: Projection) -> list[Launch]:
    device = site.device
    if device.sm < 80:
        return []
    warpgroups = device.sm == 90 and device.driver == "cuda"
    for tiling in _smaller(tiling_for(site, projection)):
        local_bytes = max(tiling.local_bytes(entry, warpgroups) for entry in projection.formats)
        if local_bytes <= device.local_bytes:
            break
    else:
        return []

    columns, tiles = len(projection.columns), projection.tiles(tiling.tokens)
    capacity = -(-site.rows * projection.x_spread // tiling.tokens) * tiling.tokens
    packed = site.scratch("staged", -(-columns // 256) * 256 * capacity * 2)
    factors = site.scratch("factors", 4 * capacity)

    group_rows = tiling.group_size // 2 >> projection.gated
    groups = [-(-part.rows // group_rows) for part in projection.served]
    all_groups = tiles.count * sum(-(-part.all_rows // group_rows) for part in projection.served)
    shares = max(1, min(tiling.groups_wanted // all_groups, columns // 512))
    shared_tiles = tiles.count * sum(groups) if shares > 1 else 1
    chosen = kernel(
        "matmul",
        *(*_COMMON, *projection.files("rowsplit/weights/blocks/one_row.cl")),
        *("matmul/warpgroup.cl", "matmul/mma.cl"),
        group_size=tiling.group_size,
        resident=2
        if local_bytes <= _RESIDENT_LOCAL_BYTES and tiling.tokens <= tiling.most_tokens_twice
        else 1,
        local_bytes=local_bytes,
        **projection.defines(),
        BLOCK_SPACE="__local",
        TOKENS=tiling.tokens,
        STEP=tiling.step,
        AHEAD=tiling.ahead,
        WARPGROUPS=int(warpgroups),
        RESIDUAL=int(projection.residual is not None),
    )
    return [
        *tiles.launches,
        _pack(site, projection, packed, factors, capacity),
        site.launch(
            chosen,
            (tiles.count, sum(groups), shares),
            projection.label,
            *(*projection.arguments(groups), packed, factors, capacity, columns),
            site.scratch("shares", shared_tiles * shares * tiling.group_size * tiling.tokens * 2),
            *(site.scratch("counters", 4 * shared_tiles, "counter"), *tiles.arguments),
        ),
    ]


def _pack(site: Site, projection: Projection, packed: str, factors: str, capacity: int) -> Launch:
    columns = len(projection.columns)
    chosen = kernel(
        "pack_halves",
        *(*_COMMON, "matmul/spread.cl", "matmul/columns.cl", "matmul/pack_halves.cl"),
        group_size=512 if columns > 4096 else 256 if columns > 1024 else 128,
        COLUMNS=columns,
        NORMED=int(projection.norm is not None),
        X_SPREAD=projection.x_spread,
    )
    source = (projection.x, projection.columns.start, projection.x_pitch, *projection.norm_arguments)
    arguments = (packed, factors, *source, capacity, *site.counts)
    return site.launch(chosen, (site.rows * projection.x_spread,), f"pack {projection.label}", *arguments)
