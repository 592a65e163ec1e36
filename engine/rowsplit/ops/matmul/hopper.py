"""Launches of hopper.cl."""

from dataclasses import dataclass

from rowsplit.ops.common.site import Site, kernel
from rowsplit.ops.matmul import halves
from rowsplit.ops.matmul.projection import Projection
from rowsplit.program import Launch
from rowsplit.weights.formats import TILE_ROWS

_BAND_ROWS, _MOST_TILE_TOKENS = 64, 128
_UNITS = 132
"""Shares are chosen for a whole H100, whatever the device or its part, since they decide a row's bits."""
_GATES_BYTES = 256


@dataclass(frozen=True)
class Tuning:
    tokens: int
    warpgroups: int
    shares: int
    """Of the columns."""
    step: int = 64
    x_stages: int = 4
    in_flight: int = 8
    """Stages of weights on their way at once. More would hold up the kernel before this one."""


def tuning_for(site: Site, projection: Projection) -> Tuning:
    columns, bands = len(projection.columns), sum(_bands(projection, p.all_rows) for p in projection.served)

    def shares(tokens: int, warpgroups: int) -> int:
        if projection.routing is not None:
            return 1
        jobs = -(-site.rows // tokens) * -(-bands // warpgroups)
        return halves.share_count(projection, _UNITS // jobs)

    tokens = halves.expert_tokens(projection) or max(16, site.rows)
    # The more formats a kernel has, the fewer registers are left to keep its multiplies in flight.
    formats = len(set(projection.formats))
    if tokens >= 256 and formats < 3:
        # Adding up shares takes as long as a thousand columns do, so short rows have their tokens cut first.
        return Tuning(256, 2, shares(256 if columns > 8192 else 128, 2))
    if tokens >= 128:
        return Tuning(128, 2, shares(128, 2), x_stages=6)
    plenty = projection.routing is not None or bands > 2 * _UNITS
    crew = 4 if plenty and formats == 1 else 2
    return Tuning(tokens, crew, shares(tokens, crew), 256, x_stages=2 if tokens == 64 else 3, in_flight=2)


def _bands(projection: Projection, rows: int) -> int:
    return -(-rows // (_BAND_ROWS >> projection.gated))


def launches(site: Site, projection: Projection) -> list[Launch]:
    device, chunk = site.device, 256 if projection.formats[0].quantized else 128
    if not device.is_hopper or len(projection.columns) % chunk:
        return []
    tuning = tuning_for(site, projection)
    step, tile_pitch = (
        min(tuning.step, chunk),
        TILE_ROWS * max(f.file_bytes(chunk) for f in projection.formats),
    )
    x_bytes, stage_bytes = tuning.x_stages * step * tuning.tokens * 2, 4 * tuning.warpgroups * tile_pitch
    weight_stages = min(6, (device.local_bytes - 2048 - _GATES_BYTES - x_bytes) // stage_bytes)
    if weight_stages < 2:
        return []

    chosen = kernel(
        "matmul",
        *(*halves.files(projection), "common/bulk.cl", "matmul/hopper.cl"),
        group_size=128 * tuning.warpgroups + (128 if tuning.tokens == 256 else 64),
        local_bytes=x_bytes + weight_stages * stage_bytes + _GATES_BYTES,
        **halves.defines(projection, tuning.tokens, tuning.shares),
        CREW=tuning.warpgroups,
        STEP=step,
        CHUNK=chunk,
        TILE_PITCH=tile_pitch,
        X_STAGES=tuning.x_stages,
        WEIGHT_STAGES=weight_stages,
        IN_FLIGHT=tuning.in_flight,
    )
    tile_tokens = min(tuning.tokens, _MOST_TILE_TOKENS)
    tiles, bands = projection.tiles(tile_tokens), [_bands(projection, p.rows) for p in projection.served]
    packing, packed = halves.pack(projection, tiles, tile_tokens)
    sums = halves.shared_sums(site, tiles.count * sum(bands) * 4, tile_tokens, tuning.shares)
    jobs = tiles.count * tuning.shares * -(-sum(bands) // tuning.warpgroups)
    arguments = (*projection.arguments(bands), *packed, *sums, *tiles.arguments)
    return [
        *tiles.launches,
        packing,
        site.launch(chosen, (min(jobs, device.units),), projection.label, *arguments),
    ]
