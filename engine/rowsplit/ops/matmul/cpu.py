"""Launches of cpu.cl."""

from rowsplit.ops.common.site import LANES, Site, kernel
from rowsplit.ops.matmul.projection import Projection
from rowsplit.program import Kernel, Launch

GROUPS_PER_CORE = 8
"""More groups than cores, so that a core that is interrupted holds nobody up."""
SPELL_BYTES = 256 << 10
"""Staged activations that stay in a core's second-level cache while the weights stream past."""
BATCH = 8


def launches(site: Site, projection: Projection) -> list[Launch]:
    device = site.device
    if device.kind != "cpu":
        return []
    files = (*LANES, *projection.files("matmul/in_lanes.cl"), "matmul/cpu.cl")
    defines = projection.defines()

    def entry(name: str) -> Kernel:
        return kernel(name, *files, group_size=1, resident=1, local_bytes=0, **defines)

    most_groups = 1 if device.units == 1 else device.units * GROUPS_PER_CORE
    groups = projection.share_out(most_groups)
    parts, label = projection.arguments(groups), projection.label
    x, first, columns = projection.x, projection.columns.start, len(projection.columns)
    token_bytes = -(-columns // 256) * 8 * projection.staged_group_bytes
    if site.rows == 1:
        staged = site.scratch("staged", sum(groups) * token_bytes)
        rest = (x, first, *projection.norm_arguments, columns, staged, *site.counts)
        return [site.launch(entry("matvec"), (sum(groups),), label, *parts, *rest)]

    staged = site.scratch("staged", -(-site.rows // BATCH) * BATCH * token_bytes)
    source = (x, first, projection.x_pitch, *projection.norm_arguments, columns, *site.counts)
    spell = max(4, SPELL_BYTES // token_bytes // BATCH) * BATCH
    return [
        site.launch(entry("stage_tokens"), (most_groups,), f"stage {label}", staged, *source),
        site.launch(entry("matmul"), (sum(groups),), label, *parts, staged, columns, spell, *site.counts),
    ]
