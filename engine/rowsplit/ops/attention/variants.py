"""Which attention kernel a device gets, and its work-groups."""

from collections.abc import Callable
from math import e, log2

from rowsplit.ops.common.site import LANES, SCALAR, TENSOR_CORE, Site, kernel, pitch
from rowsplit.ops.common.tables import PAGE_TOKENS, STEP
from rowsplit.ops.rope import head_items, rope_launch, rotation_arguments
from rowsplit.ops.rope.cache import cache_defines, is_quantized
from rowsplit.program import Argument, Launch
from rowsplit_partition.plan import Task

ONE_TOKEN_GROUPS, CONTEXT_GROUPS = 128, 1024
"""Decode cuts the context until it has about so many work-groups, whatever the device or the share. Several
tokens get more than run at once, since their contexts differ in length."""
LEAST_CONTEXT_SHARE = 256
FEW_ROWS = 32
SLICE_DIMS = 128
"""On tensor cores, a warp sums so many dimensions of a large head."""
RUN_KEYS = 64

_SHARED = ("common/tables.cl", "rope/cache.cl", "attention/heads.cl")
_TENSOR_CORE = (*TENSOR_CORE, *_SHARED, "attention/pieces.cl")


def launches(site: Site, task: Task, rope: Task | None) -> list[Launch]:
    """`rope` is the task that makes the queries, if it was fused."""
    variant, queries = _variant_for(site, task), task.node.inputs[0]
    if rope is None:
        return [variant(site, task, site.homes[queries])]
    rotated = site.scratch("queries", 4 * site.rows * pitch(queries))
    if variant is _few_tokens and site.rows == 1:
        return [_few_tokens(site, task, rotated, rope)]
    return [rope_launch(site, rope, rotated), variant(site, task, rotated)]


def _variant_for(site: Site, task: Task) -> Callable[[Site, Task, str], Launch]:
    head_dim = task.node.output.axes[-1].size
    if site.device.kind == "cpu" and head_dim % 16 == 0:
        return _cpu
    if site.device.sm >= 80 and head_dim % 16 == 0 and head_dim <= (256 if head_dim % SLICE_DIMS else 512):
        if site.rows <= max(FEW_ROWS, site.limits.step_outputs):
            return _few_tokens
        if _run_bytes(head_dim) <= site.device.local_bytes:
            return _many_tokens
    return _portable


def _defines(site: Site, task: Task) -> dict[str, int]:
    _, cache, *sinks = task.node.inputs
    return {**cache_defines(site.device, cache), "WINDOW": cache.source.window, "SINKS": len(sinks)}


def _arguments(site: Site, task: Task, queries: str) -> tuple[Argument, ...]:
    node = task.node
    q, cache, *sinks = node.inputs
    heads = task.part(q, site.rank)
    return (
        *(site.homes[node.output], queries, site.buffer(task, cache)),
        *(node.attributes["scale"] * log2(e), heads.start, len(heads), node.attributes["fan_out"]),
        *(pitch(q), cache.source.slots(site.limits) // PAGE_TOKENS),
        *(site.optional(task, next(iter(sinks), None)), STEP),
    )


def _portable(site: Site, task: Task, queries: str) -> Launch:
    q = task.node.inputs[0]
    files = (*SCALAR, "common/group.cl", *_SHARED, "attention/portable.cl")
    chosen = kernel("attend", *files, group_size=site.device.group_size(128), **_defines(site, task))
    groups = (len(task.part(q, site.rank)), site.rows)
    return site.launch(chosen, groups, task.node.output.name, *_arguments(site, task, queries))


def _cpu(site: Site, task: Task, queries: str) -> Launch:
    cache, fan_out = task.node.inputs[1], task.node.attributes["fan_out"]
    batches = -(-fan_out // 4)
    defines = {**_defines(site, task), "HEADS": -(-fan_out // batches)}
    chosen = kernel("attend", *_SHARED, *LANES, "attention/cpu.cl", group_size=1, **defines)
    kv_heads = len(task.part(cache, site.rank))
    groups = min(kv_heads * batches * site.rows, 8 * site.device.units)
    return site.launch(chosen, (groups,), task.node.output.name, *_arguments(site, task, queries), kv_heads)


def _run_bytes(head_dim: int) -> int:
    """STAGE_BYTES in many_tokens.cl."""
    padded = -(-head_dim // 64) * 64
    return 2 * RUN_KEYS * (padded + min(padded, SLICE_DIMS))


def _many_tokens(site: Site, task: Task, queries: str) -> Launch:
    cache, head_dim = task.node.inputs[1], task.node.output.axes[-1].size
    value_dim, run_bytes = 64 if head_dim <= 64 else SLICE_DIMS, _run_bytes(head_dim)
    chosen = kernel(
        "attend",
        *(*_TENSOR_CORE, "common/warpgroup.cl", "attention/many_tokens.cl"),
        group_size=128,
        local_bytes=min(2, site.device.local_bytes // run_bytes) * run_bytes,
        **_defines(site, task),
        VALUE_DIM=value_dim,
        WIDTH=RUN_KEYS,
        WARPGROUPS=int(site.device.is_hopper),
    )
    tiles = -(-site.rows * task.node.attributes["fan_out"] // (chosen.group_size // 2))
    groups = (
        len(task.part(cache, site.rank)),
        tiles + site.limits.step_outputs - 1,
        -(-head_dim // value_dim),
    )
    return site.launch(chosen, groups, task.node.output.name, *_arguments(site, task, queries), tiles)


def _few_tokens(site: Site, task: Task, queries: str, rope: Task | None = None) -> Launch:
    cache, fan_out = task.node.inputs[1], task.node.attributes["fan_out"]
    head_dim, group_size = task.node.output.axes[-1].size, 256 if site.rows == 1 else 128
    value_dim = -(-head_dim // 32) * 32 if head_dim % SLICE_DIMS else SLICE_DIMS
    # Local memory holds each warp's sums, and for one token the heads that rope is to quantize.
    crowded = value_dim > SLICE_DIMS or (head_dim > 256 and site.rows == 1 and is_quantized(cache))
    heads = min(fan_out, 4 if crowded else 8)
    batches = -(-fan_out // heads) * -(-head_dim // value_dim)
    most = -(-(cache.source.window or site.limits.context) // LEAST_CONTEXT_SHARE)
    wanted = ONE_TOKEN_GROUPS if site.rows == 1 else CONTEXT_GROUPS
    shares = max(1, min(32, most, wanted // (cache.axes[0].size * batches * site.rows)))
    groups = (len(task.part(cache, site.rank)) * batches, site.rows, shares)
    chosen = kernel(
        "attend",
        *(*_TENSOR_CORE, *["rope/rotate.cl"] * (rope is not None), "attention/few_tokens.cl"),
        group_size=group_size,
        resident=4 if site.rows > 1 and head_dim <= SLICE_DIMS else 1,
        **_defines(site, task),
        **{"VALUE_DIM": value_dim, "HEADS": heads, "LEAST_SHARE": LEAST_CONTEXT_SHARE},
        **{"HEAD_ITEMS": head_items(head_dim, group_size), "GROUP_HEADS": heads + 2},
        ROTATES=int(rope is not None),
    )
    partial_bytes = groups[0] * shares * site.rows * heads * (value_dim + 4) * 4
    arguments: list[Argument] = [*_arguments(site, task, queries), site.scratch("shares", partial_bytes)]
    arguments.append(site.scratch("counters", 4 * groups[0] * site.rows, "counter"))
    if rope is not None:
        arguments += [*rotation_arguments(site, rope), rope.part(rope.node.inputs[0], site.rank).start]
    return site.launch(chosen, groups, task.node.output.name, *arguments)
