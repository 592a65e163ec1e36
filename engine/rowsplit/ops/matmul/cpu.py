"""Launches of cpu.cl."""

from rowsplit.ops.common.site import LANES, Site, kernel
from rowsplit.ops.matmul.projection import Projection
from rowsplit.program import Kernel, Launch

GROUPS_PER_CORE = 4
"""More groups than cores, so that a core that is interrupted holds nobody up."""
TILE_BYTES = 256 << 10
"""Staged activations that stay in a core's second-level cache while the weights stream past."""
BATCH = 8


def launches(site: Site, projection: Projection) -> list[Launch]:
    device = site.device
    if device.kind != "cpu":
        return []
    files = (*LANES, *projection.files("matmul/in_lanes.cl"), "matmul/cpu.cl")
    defines = projection.defines()

    def entry(name: str) -> Kernel:
        return kernel(name, *files, group_size=1, **defines)

    most_groups = 1 if device.units == 1 else device.units * GROUPS_PER_CORE
    x, first, columns = projection.x, projection.columns.start, len(projection.columns)
    row_bytes, label = projection.staged_row_bytes, projection.label
    if site.rows == 1:
        groups = projection.share_out(most_groups // projection.slots)
        staged = site.scratch("staged", sum(groups) * projection.slots * row_bytes)
        rest = (
            x,
            first,
            *projection.norm_arguments,
            columns,
            staged,
            *site.counts,
            *projection.one_token_experts,
        )
        grid = (sum(groups), projection.slots)
        return [site.launch(entry("matvec"), grid, label, *projection.arguments(groups), *rest)]

    groups = projection.share_out(most_groups)
    staged = site.scratch("staged", site.rows * projection.x_spread * row_bytes)
    source = (x, first, projection.x_pitch, *projection.norm_arguments, columns, *site.counts)
    tile_size = 64 if projection.routing else max(4, TILE_BYTES // row_bytes // BATCH) * BATCH
    tiles = projection.tiles(tile_size)
    arguments = (*projection.arguments(groups), staged, columns, tile_size, *tiles.arguments)
    return [
        *tiles.launches,
        site.launch(entry("stage_tokens"), (most_groups,), f"stage {label}", staged, *source),
        site.launch(entry("matmul"), (sum(groups),), label, *arguments),
    ]
