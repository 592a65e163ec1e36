"""The matmul for CPUs."""

from rowsplit.device import Device
from rowsplit.ops.common.launch_context import LANES, LaunchContext, kernel
from rowsplit.ops.matmul.common.problem import MatmulProblem
from rowsplit.program import Kernel, Launch
from rowsplit.quant.formats import grids_in_planes

GROUPS_PER_CORE = 4
"""More groups than cores, so that a core that is interrupted holds nobody up."""
HELPER_GROUPS_PER_CORE = 3
"""For a GPU's helper. Its one token through experts is too short to repay more than one group a core."""
TILE_BYTES = 256 << 10
"""Staged activations that stay in a core's second-level cache while the weights stream past."""
BATCH = 24
"""A multiple of the tokens that any kernel multiplies at once."""


def _most_permuted_entries(device: Device) -> int:
    """The largest grid in which byte permutations beat gathers, which are slow on AMD's cores."""
    if "avx512vbmi" not in device.features:
        return 0
    return 2048 if "amd" in device.features else 512


def launches(ctx: LaunchContext, problem: MatmulProblem) -> list[Launch]:
    device = ctx.device
    own = ("matmul/cpu/dot_products.cl", "matmul/cpu/matmul.cl")
    files = (*LANES, *problem.files("matmul/cpu/block_in_lanes.cl"), *own)
    defines = problem.defines() | grids_in_planes(problem.formats, _most_permuted_entries(device))

    def entry(name: str) -> Kernel:
        return kernel(name, *files, group_size=1, **defines)

    per_core = HELPER_GROUPS_PER_CORE if ctx.is_helper else GROUPS_PER_CORE
    most_groups = 1 if device.units == 1 else device.units * per_core
    x, first, columns = problem.x, problem.columns.start, len(problem.columns)
    row_bytes, label = problem.staged_row_bytes, problem.label
    if ctx.rows == 1:
        name, slots = "matvec", problem.slots
        groups = problem.groups_per_part(most_groups // slots)
        if ctx.is_helper and problem.routing:
            name, slots, groups = "matvec_some_slots", 1, [device.units]
        staged = ctx.scratch("staged", sum(groups) * slots * row_bytes)
        rest = (
            x,
            first,
            *problem.norm_arguments,
            columns,
            staged,
            *ctx.counts,
            *problem.one_token_experts,
        )
        return [ctx.launch(entry(name), (sum(groups), slots), label, *problem.arguments(groups), *rest)]

    groups = problem.groups_per_part(most_groups)
    staged = ctx.scratch("staged", ctx.rows * problem.x_spread * row_bytes)
    source = (x, first, problem.x_pitch, *problem.norm_arguments, columns, *ctx.counts)
    tile_size = 96 if problem.routing else max(2, TILE_BYTES // row_bytes // BATCH) * BATCH
    tiles = problem.tiles(tile_size)
    arguments = (*problem.arguments(groups), staged, columns, tile_size, *tiles.arguments)
    return [
        *tiles.launches,
        ctx.launch(entry("stage_tokens"), (most_groups,), f"stage {label}", staged, *source),
        ctx.launch(entry("matmul"), (sum(groups),), label, *arguments),
    ]
