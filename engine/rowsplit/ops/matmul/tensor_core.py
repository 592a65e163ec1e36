"""Launches of mma.cl, which needs sm_80, and uses warpgroups on sm_90 under CUDA."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from rowsplit.ops.common.site import Site, kernel
from rowsplit.ops.matmul import halves
from rowsplit.ops.matmul.projection import Projection
from rowsplit.program import Launch
from rowsplit.weights.formats import TILE_ROWS, Format

_RESIDENT_LOCAL_BYTES = 113 << 10


@dataclass(frozen=True)
class Tuning:
    tokens: int
    step: int
    """Columns between barriers."""
    ahead: int
    group_size: int = 256
    groups_wanted: int = 128
    """The columns are shared out until the whole matrix has about this many work-groups."""

    def chunk(self, entry: Format) -> int:
        return max(self.step, 128, entry.block_weights)

    def local_bytes(self, entry: Format, warpgroups: bool) -> int:
        chunk = self.chunk(entry)
        weight_stages = -(-self.ahead // (chunk // self.step)) + 1
        weights = weight_stages * self.group_size // 32 * TILE_ROWS * entry.file_bytes(chunk)
        return (self.ahead + 1 + warpgroups) * self.step * self.tokens * 2 + weights


def tuning_for(site: Site, projection: Projection) -> Tuning:
    if tokens := halves.expert_tokens(projection):
        return Tuning(tokens, 128 if tokens < 128 else 64, 2, groups_wanted=1)
    if site.rows <= 64:
        return Tuning(max(16, site.rows), 128, 2, groups_wanted=256)
    return Tuning(128, 64, 2)


def _smaller(tuning: Tuning) -> Iterator[Tuning]:
    """The tuning, and then ones that need less local memory."""
    yield tuning
    tuning = replace(tuning, step=64, ahead=2)
    yield tuning
    yield replace(tuning, group_size=128)


def launches(site: Site, projection: Projection) -> list[Launch]:
    device = site.device
    if device.sm < 80:
        return []
    for tuning in _smaller(tuning_for(site, projection)):
        local_bytes = max(tuning.local_bytes(entry, device.is_hopper) for entry in projection.formats)
        if local_bytes <= device.local_bytes:
            break
    else:
        return []

    tiles, group_rows = projection.tiles(tuning.tokens), tuning.group_size // 2 >> projection.gated
    groups = [-(-part.rows // group_rows) for part in projection.served]
    all_groups = tiles.count * sum(-(-part.all_rows // group_rows) for part in projection.served)
    shares = halves.share_count(projection, tuning.groups_wanted // all_groups)
    twice = local_bytes <= _RESIDENT_LOCAL_BYTES
    chosen = kernel(
        "matmul",
        *(*halves.files(projection), "matmul/mma.cl"),
        group_size=tuning.group_size,
        resident=1 + twice,
        local_bytes=local_bytes,
        **halves.defines(projection, tuning.tokens, shares),
        STEP=tuning.step,
        AHEAD=tuning.ahead,
    )
    packing, packed = halves.pack(projection, tiles, tuning.tokens)
    warps = tiles.count * sum(groups) * tuning.group_size // 32
    sums = halves.shared_sums(site, warps, tuning.tokens, shares)
    arguments = (*projection.arguments(groups), *packed, *sums, *tiles.arguments)
    grid = (tiles.count, sum(groups), shares)
    return [*tiles.launches, packing, site.launch(chosen, grid, projection.label, *arguments)]
