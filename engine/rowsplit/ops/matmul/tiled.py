"""Launches of tiled.cl, which runs on any GPU."""

from rowsplit.ops.common.site import SCALAR, Site, kernel
from rowsplit.ops.matmul.projection import Projection
from rowsplit.ops.rms_norm import norm_launch
from rowsplit.program import Launch


def launches(site: Site, projection: Projection) -> list[Launch]:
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
