"""Which attention kernel a device gets, and its work-groups."""

from collections.abc import Callable
from math import e, log2

from rowsplit.ops.common.site import LANES, SCALAR, Site, kernel, pitch
from rowsplit.ops.common.tables import PAGE_TOKENS, STEP
from rowsplit.ops.rope.cache import cache_defines
from rowsplit.program import Argument, Launch
from rowsplit_partition.plan import Task

CONTEXT_GROUPS = 256
"""Decode cuts the context until it has about this many work-groups, whatever the device or the share."""
LEAST_CONTEXT_SHARE = 256
FEW_ROWS = 32
SLICE_DIMS = 128
"""On tensor cores, a warp sums so many dimensions of a head that is a multiple of this."""

_SHARED = ("common/tables.cl", "rope/cache.cl", "attention/heads.cl")
_TENSOR_CORE = (*SCALAR, "common/group.cl", "common/tensor_core.cl", *_SHARED, "attention/mma.cl")


def variant_for(site: Site, task: Task) -> Callable[[Site, Task], Launch]:
    head_dim = task.node.output.axes[-1].size
    if site.device.kind == "cpu" and head_dim % 16 == 0:
        return _cpu
    if site.device.sm >= 80 and head_dim % 16 == 0 and head_dim <= (256 if head_dim % SLICE_DIMS else 512):
        few = site.rows <= max(FEW_ROWS, site.limits.step_outputs)
        return _tensor_core_decode if few else _tensor_core_prefill
    return _portable


def _defines(site: Site, task: Task) -> dict[str, int]:
    _, cache, *sinks = task.node.inputs
    return {**cache_defines(site.device, cache), "WINDOW": cache.source.window, "SINKS": len(sinks)}


def _slices(task: Task) -> tuple[int, int]:
    """How many slices the tensor-core kernels cut a head into, and the dimensions of one."""
    head_dim = task.node.output.axes[-1].size
    return (1, -(-head_dim // 32) * 32) if head_dim % SLICE_DIMS else (head_dim // SLICE_DIMS, SLICE_DIMS)


def _arguments(site: Site, task: Task) -> tuple[Argument, ...]:
    node = task.node
    q, cache, *sinks = node.inputs
    heads = task.part(q, site.rank)
    return (
        *(site.buffer(task, value) for value in (node.output, q, cache)),
        *(node.attributes["scale"] * log2(e), heads.start, len(heads), node.attributes["fan_out"]),
        *(pitch(q), cache.source.slots(site.limits) // PAGE_TOKENS),
        *(site.optional(task, next(iter(sinks), None)), STEP),
    )


def _portable(site: Site, task: Task) -> Launch:
    q = task.node.inputs[0]
    files = (*SCALAR, "common/group.cl", *_SHARED, "attention/portable.cl")
    chosen = kernel("attend", *files, group_size=site.device.group_size(128), **_defines(site, task))
    groups = (len(task.part(q, site.rank)), site.rows)
    return site.launch(chosen, groups, task.node.output.name, *_arguments(site, task))


def _cpu(site: Site, task: Task) -> Launch:
    cache, fan_out = task.node.inputs[1], task.node.attributes["fan_out"]
    batches = -(-fan_out // 4)
    defines = {**_defines(site, task), "HEADS": -(-fan_out // batches)}
    chosen = kernel("attend", *_SHARED, *LANES, "attention/cpu.cl", group_size=1, **defines)
    kv_heads = len(task.part(cache, site.rank))
    groups = min(kv_heads * batches * site.rows, 8 * site.device.units)
    return site.launch(chosen, (groups,), task.node.output.name, *_arguments(site, task), kv_heads)


def _tensor_core_prefill(site: Site, task: Task) -> Launch:
    cache, (slices, value_dim) = task.node.inputs[1], _slices(task)
    chosen = kernel(
        "attend", *_TENSOR_CORE, group_size=128, **_defines(site, task), VALUE_DIM=value_dim, SHARES_CONTEXT=0
    )
    groups = (len(task.part(cache, site.rank)), -(-site.rows * task.node.attributes["fan_out"] // 64), slices)
    return site.launch(chosen, groups, task.node.output.name, *_arguments(site, task))


def _tensor_core_decode(site: Site, task: Task) -> Launch:
    cache, fan_out = task.node.inputs[1], task.node.attributes["fan_out"]
    slices, value_dim = _slices(task)
    heads = min(fan_out, 8 if value_dim <= 128 else 4)
    batches = -(-fan_out // heads) * slices
    most = -(-(cache.source.window or site.limits.context) // LEAST_CONTEXT_SHARE)
    shares = max(1, min(32, CONTEXT_GROUPS // (2 * cache.axes[0].size * batches * site.rows)))
    groups = (min(shares, most), len(task.part(cache, site.rank)) * batches, site.rows)
    chosen = kernel(
        "attend",
        *_TENSOR_CORE,
        group_size=256 if site.rows == 1 else 128,
        **_defines(site, task),
        VALUE_DIM=value_dim,
        SHARES_CONTEXT=1,
        HEADS=heads,
        LEAST_SHARE=LEAST_CONTEXT_SHARE,
    )
    partial_bytes = groups[0] * groups[1] * groups[2] * heads * (value_dim + 4) * 4
    scratch = (
        site.scratch("shares", partial_bytes),
        site.scratch("counters", 4 * groups[1] * groups[2], "counter"),
    )
    return site.launch(chosen, groups, task.node.output.name, *_arguments(site, task), *scratch)
