"""Which attention kernel a device gets, and its work-groups."""

from collections.abc import Callable
from math import e, log2, prod

from rowsplit.ops.common.launch_context import LANES, SCALAR, TENSOR_CORE, LaunchContext, kernel, pitch
from rowsplit.ops.common.named_inputs import by_name
from rowsplit.ops.common.step_metadata import PAGE_TOKENS, STEP
from rowsplit.ops.merge_attention import merge_launch, partial_axis
from rowsplit.ops.rope import ROPE_FILES, head_items, rope_launch, rotation_arguments, temperature_defines
from rowsplit.ops.rope.cache import cache_defines, is_latent, is_quantized
from rowsplit.program import Argument, Launch
from rowsplit_partition.graph import Value
from rowsplit_partition.plan import Task

ONE_TOKEN_GROUPS, BATCH_GROUPS = 128, 1024
"""Split-KV cuts the context until a step has about so many work-groups, whatever the device or its heads.
A batch gets more groups than can run at once, since its contexts differ in length."""
BATCH_RESIDENT = 3
"""A batch's work-groups on a compute unit at once. With four, a warp has too few registers."""
LEAST_SPLIT_TOKENS = 256
FEW_ROWS = 32
ONE_WAVE_ROWS = 8
"""Up to so many tokens share about ONE_TOKEN_GROUPS work-groups, by the lengths of their contexts."""
SLICE_DIMS = 128
"""On tensor cores, a warp sums so many dimensions of a large head."""
RUN_KEYS = 64
LATENT_ROWS, LATENT_RUN_KEYS, MOST_LATENT_SPLITS = 32, 32, 64
"""A group's rows and run of keys over a latent cache. A few tokens' contexts are cut into whole runs."""
AHEAD_RUNS = 2
"""How far ahead a few tokens' warps bring keys to the L2 cache. Many tokens have enough loads in flight."""
SEGMENT_KEYS, SPLIT_SEGMENT_ROWS, MOST_SEGMENT_SPLITS = 256, 16, 32
"""For --deterministic (see segments.cl). Steps of up to so many rows share the segments among work-groups."""
WIDENING_ROWS = 256
"""From so many rows, a q8_0 cache is widened once and not by each work-group."""

_SHARED = ("common/step_metadata.cl", "rope/cache.cl", "merge_attention/partial.cl", "attention/args.cl")
_TENSOR_CORE = (*TENSOR_CORE, *_SHARED, "attention/load_kv.cl")
_MMA_PREFILL = (*_TENSOR_CORE, "common/warpgroup.cl", "attention/segments.cl", "attention/mma_prefill.cl")


def launches(ctx: LaunchContext, task: Task, rope: Task | None) -> list[Launch]:
    """`rope` is the task that makes the queries, if it was fused."""
    variant, queries = _variant_for(ctx, task), task.node.inputs[0]
    if rope is None:
        return variant(ctx, task, ctx.buffer_of[queries])
    rotated = ctx.scratch("queries", 4 * ctx.rows * pitch(queries))
    if (
        variant is _mma_decode
        and ctx.rows == 1
        and not (task.node.inputs[1].source.stripes or _given(task, "selected"))
    ):
        return _mma_decode(ctx, task, rotated, rope)
    return [rope_launch(ctx, rope, rotated), *variant(ctx, task, rotated)]


def _variant_for(ctx: LaunchContext, task: Task) -> Callable[[LaunchContext, Task, str], list[Launch]]:
    head_dim, out_dim = _sizes(task)
    if ctx.device.kind == "cpu" and head_dim % 16 == out_dim % 16 == 0:
        return _cpu
    if is_latent(task.node.inputs[1]):
        suits_mma = out_dim in (64, 128, 256, 512) and head_dim % (16 * -(-out_dim // SLICE_DIMS)) == 0
        return _mma_latent if ctx.device.sm >= 80 and suits_mma and head_dim <= out_dim + 64 else _portable
    if ctx.device.sm >= 80 and head_dim % 16 == 0 and head_dim <= (256 if head_dim % SLICE_DIMS else 512):
        if _is_by_token(ctx, task) and not ctx.limits.deterministic:
            return _mma_decode
        if _run_bytes(head_dim, out_dim) <= ctx.device.local_bytes:
            return _mma_prefill
    return _portable


def _is_by_token(ctx: LaunchContext, task: Task) -> bool:
    """Whether each token of the step may have keys of its own."""
    most = SPLIT_SEGMENT_ROWS if ctx.limits.deterministic else max(FEW_ROWS, ctx.limits.step_outputs)
    return ctx.rows <= most or bool(_given(task, "selected"))


def _given(task: Task, name: str) -> Value | None:
    return by_name(task.node.inputs, task.node.attributes).get(name)


def _most_keys(ctx: LaunchContext, task: Task) -> int:
    selected, source = _given(task, "selected"), task.node.inputs[1].source
    return selected.width if selected else source.window or -(-ctx.limits.context // source.stride)


def _sizes(task: Task) -> tuple[int, int]:
    """The dimensions of a head's query, and of its result."""
    return task.node.inputs[0].axes[-1].size, task.node.attributes["value_dim"]


def _defines(ctx: LaunchContext, task: Task) -> dict[str, int]:
    (q, cache), output, selected = task.node.inputs[:2], task.node.output, _given(task, "selected")
    return {
        **cache_defines(ctx, task, cache),
        "OUT_DIM": _sizes(task)[1],
        "OUT_HEAD": output.axes[-1].size,
        "OUT_PITCH": 0 if output.axes == q.axes else pitch(output),
        "OUT_FIRST": ctx.columns(task, output).start if cache.source.stripes else 0,
        "WINDOW": cache.source.window,
        "SINKS": int(bool(_given(task, "sinks"))),
        "SELECTED": pitch(selected) if selected else 0,
    }


def _arguments(ctx: LaunchContext, task: Task, queries: str, out: str | None = None) -> tuple[Argument, ...]:
    node = task.node
    q, cache = node.inputs[:2]
    heads = task.part(q, ctx.rank)
    return (
        *(out or ctx.buffer_of[node.output], queries, ctx.buffer(task, cache)),
        *(node.attributes["scale"] * log2(e), heads.start, len(heads), node.attributes["fan_out"]),
        *(pitch(q), cache.source.pages(ctx.limits)),
        *(ctx.optional(task, _given(task, name)) for name in ("sinks", "selected")),
        STEP,
    )


def _portable(ctx: LaunchContext, task: Task, queries: str) -> list[Launch]:
    cache, fan_out = task.node.inputs[1], task.node.attributes["fan_out"]
    # Heads share the keys that a group reads, once a step has enough groups to fill the device.
    heads = min(fan_out, 4) if ctx.rows > FEW_ROWS and ctx.device.kind == "gpu" else 1
    files = (*SCALAR, "common/reduce.cl", *_SHARED, "attention/portable.cl")
    chosen = kernel(
        "attend", *files, group_size=ctx.device.group_size(128), **_defines(ctx, task), HEADS=heads
    )
    groups = (len(task.part(cache, ctx.rank)) * -(-fan_out // heads), ctx.rows)
    return [ctx.launch(chosen, groups, task.node.output.name, *_arguments(ctx, task, queries))]


def _cpu(ctx: LaunchContext, task: Task, queries: str) -> list[Launch]:
    cache, fan_out = task.node.inputs[1], task.node.attributes["fan_out"]
    batches = -(-fan_out // 4)
    defines = {**_defines(ctx, task), "HEADS": -(-fan_out // batches)}
    chosen = kernel("attend", *_SHARED, *LANES, "attention/cpu.cl", group_size=1, **defines)
    kv_heads = len(task.part(cache, ctx.rank))
    groups = min(kv_heads * batches * ctx.rows, 8 * ctx.device.units)
    return [ctx.launch(chosen, (groups,), task.node.output.name, *_arguments(ctx, task, queries), kv_heads)]


def _run_bytes(head_dim: int, out_dim: int) -> int:
    """STAGE_BYTES in mma_prefill.cl."""
    return 2 * RUN_KEYS * (-(-head_dim // 64) * 64 + (64 if out_dim <= 64 else SLICE_DIMS))


def _segments(
    ctx: LaunchContext, task: Task, value_dim: int, tiles: int
) -> tuple[dict[str, int], int, tuple[Argument, ...]]:
    """For segments.cl: the defines, the work-groups that share a token's segments, and their arguments."""
    splits = ctx.limits.deterministic and ctx.rows <= SPLIT_SEGMENT_ROWS
    defines = {"SEGMENT_KEYS": SEGMENT_KEYS * ctx.limits.deterministic, "SPLITS_SEGMENTS": int(splits)}
    if not splits:
        return defines, 1, ()
    most, slices = _most_keys(ctx, task) // SEGMENT_KEYS + 2, -(-_sizes(task)[1] // value_dim)
    heads, kv_heads = (len(task.part(value, ctx.rank)) for value in task.node.inputs[:2])
    partials = ctx.scratch("partials", 4 * ctx.rows * heads * slices * most * (value_dim + 4))
    counters = ctx.scratch("counters", 4 * kv_heads * tiles * ctx.rows * slices, "counter")
    return defines, min(most, MOST_SEGMENT_SPLITS), (partials, counters, most)


def _widened(ctx: LaunchContext, task: Task) -> tuple[Launch, str]:
    """The launch that makes an f16 copy of what the step sees of a q8_0 cache, and that copy."""
    cache = task.node.inputs[1]
    kv_heads, pages = len(task.part(cache, ctx.rank)), cache.source.pages(ctx.limits)
    wide = ctx.scratch("wide_cache", kv_heads * pages * PAGE_TOKENS * 4 * cache.axes[-1].size)
    files = (*_TENSOR_CORE, "attention/widen_cache.cl")
    chosen = kernel("widen_cache", *files, group_size=256, **_defines(ctx, task))
    arguments = (wide, ctx.buffer(task, cache), pages, STEP)
    return ctx.launch(chosen, (min(pages, 128), kv_heads), f"widen {cache.name}", *arguments), wide


def _mma_prefill(ctx: LaunchContext, task: Task, queries: str) -> list[Launch]:
    cache, (head_dim, out_dim) = task.node.inputs[1], _sizes(task)
    value_dim, run_bytes = 64 if out_dim <= 64 else SLICE_DIMS, _run_bytes(head_dim, out_dim)
    by_token, defines, arguments = (
        _is_by_token(ctx, task),
        _defines(ctx, task),
        _arguments(ctx, task, queries),
    )
    before = []
    if (
        is_quantized(cache)
        and ctx.rows >= WIDENING_ROWS
        and defines["PAGE_KEYS"] == PAGE_TOKENS
        and not by_token
    ):
        widening, wide = _widened(ctx, task)
        before, arguments, defines["QUANTIZED"] = [widening], (*arguments[:2], wide, *arguments[3:]), 0
    tiles = -(-(1 if by_token else ctx.rows) * task.node.attributes["fan_out"] // 64)
    in_segments, splits, stored = _segments(ctx, task, value_dim, tiles)
    chosen = kernel(
        "attend",
        *_MMA_PREFILL,
        group_size=128,
        local_bytes=min(2, ctx.device.local_bytes // run_bytes) * run_bytes,
        **defines | in_segments,
        VALUE_DIM=value_dim,
        **{"WIDTH": RUN_KEYS, "TEAM_WARPS": 1, "BY_TOKEN": int(by_token)},
        WARPGROUPS=int(ctx.device.is_hopper),
    )
    groups = (
        len(task.part(cache, ctx.rank)),
        tiles * ctx.rows if by_token else tiles + ctx.limits.step_outputs - 1,
        -(-out_dim // value_dim) * splits,
    )
    return [*before, ctx.launch(chosen, groups, task.node.output.name, *arguments, tiles, *stored)]


def _mma_latent(ctx: LaunchContext, task: Task, queries: str) -> list[Launch]:
    q, (head_dim, out_dim), name = task.node.inputs[0], _sizes(task), task.node.output.name
    head, team, by_token = q.axes[0], -(-out_dim // SLICE_DIMS), _is_by_token(ctx, task)
    group_size, run_bytes = 2 * LATENT_ROWS * team, 128 * LATENT_RUN_KEYS * -(-head_dim // 64)
    score_bytes = 2 * group_size * LATENT_RUN_KEYS if team > 1 else 0
    defines, parts = _defines(ctx, task), None
    if by_token:
        tiles = -(-head.size // LATENT_ROWS)
        wanted = (ONE_TOKEN_GROUPS if ctx.rows == 1 else BATCH_GROUPS // 2) // (tiles * ctx.rows)
        splits = max(1, min(MOST_LATENT_SPLITS, wanted, -(-_most_keys(ctx, task) // LATENT_RUN_KEYS)))
        groups = 1, tiles * ctx.rows, splits
    else:
        tiles, splits = -(-ctx.rows * len(task.part(q, ctx.rank)) // LATENT_ROWS), 1
        groups = 1, tiles + ctx.limits.step_outputs - 1, 1
    in_segments, segment_splits, stored = _segments(ctx, task, out_dim // team, tiles)
    if ctx.limits.deterministic:
        groups = *groups[:2], segment_splits
    elif splits > 1:
        out_head = partial_axis(out_dim).size
        defines |= {
            "OUT_HEAD": out_head,
            "OUT_PITCH": splits * head.size * out_head,
            "OUT_FIRST": 0,
            "SINKS": 0,
        }
        parts = ctx.scratch("partials", 4 * ctx.rows * defines["OUT_PITCH"])
    chosen = kernel(
        "attend",
        *_MMA_PREFILL,
        group_size=group_size,
        local_bytes=min(2, (ctx.device.local_bytes - score_bytes) // run_bytes) * run_bytes + score_bytes,
        **defines | in_segments,
        **{"VALUE_DIM": out_dim // team, "WIDTH": LATENT_RUN_KEYS, "TEAM_WARPS": team, "WARPGROUPS": 0},
        BY_TOKEN=int(by_token),
    )
    attend = ctx.launch(chosen, groups, name, *_arguments(ctx, task, queries, parts), tiles, *stored)
    return (
        [attend, merge_launch(ctx, task, parts, splits, head, _given(task, "sinks"))] if parts else [attend]
    )


def _mma_decode(ctx: LaunchContext, task: Task, queries: str, rope: Task | None = None) -> list[Launch]:
    cache, fan_out = task.node.inputs[1], task.node.attributes["fan_out"]
    head_dim, out_dim = _sizes(task)
    group_size = 256 if ctx.rows <= ONE_WAVE_ROWS else 128
    value_dim = -(-out_dim // 32) * 32 if out_dim % SLICE_DIMS else SLICE_DIMS
    # Local memory holds each warp's sums, and for one token the heads that rope is to quantize.
    crowded = value_dim > SLICE_DIMS or (head_dim > 256 and ctx.rows == 1 and is_quantized(cache))
    heads = min(fan_out, 4 if crowded else 8)
    batches = -(-fan_out // heads) * -(-out_dim // value_dim)
    most = -(-_most_keys(ctx, task) // LEAST_SPLIT_TOKENS)
    head_groups, shares = cache.axes[0].size * batches, 1 < ctx.rows <= ONE_WAVE_ROWS
    wanted = ONE_TOKEN_GROUPS if ctx.rows <= ONE_WAVE_ROWS else BATCH_GROUPS
    splits = max(1, min(32, most, wanted // (head_groups * ctx.rows)))
    own_groups = len(task.part(cache, ctx.rank)) * batches
    groups = (own_groups, ctx.rows, splits)
    if shares:
        groups = own_groups, 1, max(ctx.rows, min(64, most * ctx.rows, wanted // head_groups))
    is_plain = head_dim == out_dim in (64, SLICE_DIMS) and not is_quantized(cache)
    copies = rope is not None and ctx.device.is_hopper and is_plain
    chosen = kernel(
        "attend",
        *(*_TENSOR_CORE, *[*ROPE_FILES, "rope/rotate.cl"] * (rope is not None)),
        *(*["common/bulk_copy.cl", "attention/copy_runs.cl"] * copies, "attention/mma_decode.cl"),
        group_size=group_size,
        resident=BATCH_RESIDENT if ctx.rows > ONE_WAVE_ROWS and head_dim <= SLICE_DIMS else 1,
        local_bytes=group_size // 32 * (64 * head_dim + 8) * copies,
        **_defines(ctx, task),
        **{"VALUE_DIM": value_dim, "HEADS": heads, "LEAST_SPLIT": LEAST_SPLIT_TOKENS},
        AHEAD_RUNS=AHEAD_RUNS if ctx.rows <= ONE_WAVE_ROWS else 0,
        SHARING_TOKENS=ctx.rows * shares,
        **{"HEAD_ITEMS": head_items(head_dim, group_size), "GROUP_HEADS": heads + 2},
        **(temperature_defines(rope) if rope else {}),
        ROTATES=int(rope is not None),
        COPIES=int(copies),
    )
    partial_bytes = prod(groups) * heads * (value_dim + 4) * 4 if groups[2] > 1 else 4
    arguments: list[Argument] = [*_arguments(ctx, task, queries), ctx.scratch("partials", partial_bytes)]
    arguments.append(ctx.scratch("counters", 4 * groups[0] * ctx.rows, "counter"))
    if rope is not None:
        arguments += [*rotation_arguments(ctx, rope), rope.part(rope.node.inputs[0], ctx.rank).start]
    return [ctx.launch(chosen, groups, task.node.output.name, *arguments)]
