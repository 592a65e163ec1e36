"""Makes one key of each run of a cache's `stride` tokens, and writes it to the cache, normed and rotated.

A key is the mean of the run's inputs or, with gates, their sum under a softmax for each dimension. Inputs
that are twice as wide as a key overlap: it takes their second halves from its own run, and their first
halves from the run before. It is rotated as for its run's first token. A sequence keeps its latest inputs.
"""

from collections.abc import Sequence

import numpy as np

from rowsplit.ops.common.builder import Builder, State, state
from rowsplit.ops.common.launch_context import LaunchContext
from rowsplit.ops.common.named_inputs import by_name, named_launch, named_node
from rowsplit.ops.common.op import Call, Floats, Op, OpCost
from rowsplit.ops.common.step_metadata import STEP
from rowsplit.ops.rope import RopeConfig
from rowsplit.ops.rope.cache import cache_defines, store
from rowsplit.ops.rotate import HEAD_FILES, head_defines, head_settings, normed_and_rotated
from rowsplit.program import Launch
from rowsplit.step import NO_STATE
from rowsplit_partition.graph import Axis, Node, Value
from rowsplit_partition.plan import Task


def compress(
    builder: Builder,
    x: Value,
    cache: Value,
    config: RopeConfig,
    norm: Value,
    epsilon: float,
    gates: tuple[Value, Value] | None = None,
) -> Value:
    """`gates` are a logit for each input, and a bias for each place in a run. The result is the key of each
    token that ends a run, and zeros for the others."""
    stride, key_dim, ring = cache.source.stride, cache.axes[-1], None
    if stride > 1:
        axes = (
            Axis("ring_row", stride * x.width // key_dim.size),
            Axis("input_or_gate", 2 if gates else 1),
            *x.axes,
        )
        source = State("float32", tuple(axis.size for axis in axes), recurrent=True)
        ring = state(builder.name("ring"), (Axis("one", 1), *axes), source)
    settings, attributes = head_settings(config, norm, epsilon)
    logits, bias = gates or (None, None)
    inputs = {"x": x, "logits": logits, "bias": bias, "ring": ring, "cache": cache, **settings}
    return named_node(
        builder, "compress", inputs, (key_dim,), stride=stride, window=cache.source.window, **attributes
    )


def _reference(call: Call) -> Floats:
    given, stride, positions = (
        by_name(call.inputs, call.attributes),
        call.attributes["stride"],
        call.tables.positions,
    )
    pooled = _pooled(call, given) if stride > 1 else given["x"]
    keys = normed_and_rotated(call, pooled[:, None], positions + 1 - stride)
    store(call, given["cache"], keys[:, None])
    return np.where(((positions + 1) % stride == 0)[:, None], keys[:, 0], 0.0)


def _pooled(call: Call, given: dict[str, Floats]) -> Floats:
    stride, size, (rings,) = call.attributes["stride"], len(given["norm"]), given["ring"]
    inputs = np.stack([given[name] for name in ("x", "logits") if name in given], axis=1)
    pooled, length = np.zeros((len(inputs), size)), rings.shape[1]
    for tokens, slots in call.tables.spans:
        ring = np.zeros(rings.shape[1:]) if slots.source == NO_STATE else rings[slots.source].astype(float)
        for done, token in enumerate(tokens, 1):
            end = call.tables.positions[token] + 1
            ring[(end - 1) % length] = inputs[token]
            if done in slots.snapshots:
                rings[slots.snapshots[done]] = ring
            if end % stride:
                continue
            seen = np.arange(max(end - length, 0), end)
            values, logits = ring[seen % length, 0], np.zeros((len(seen), ring.shape[2]))
            if "logits" in given:
                logits = ring[seen % length, 1] + given["bias"].reshape(stride, -1)[seen % stride]
            is_own = (seen >= end - stride)[:, None]
            values, logits = (np.where(is_own, both[:, -size:], both[:, :size]) for both in (values, logits))
            pooled[token] = (values * np.exp(logits - np.logaddexp.reduce(logits))).sum(axis=0)
        rings[slots.target] = ring
    return pooled


def _launches(ctx: LaunchContext, tasks: Sequence[Task]) -> list[Launch]:
    (task,) = tasks
    node, given = task.node, by_name(task.node.inputs, task.node.attributes)
    files = "rope/cache.cl", "rope/quantize.cl", *HEAD_FILES, "compress/compress.cl"
    defines = cache_defines(ctx, task, given["cache"]) | head_defines(node)
    defines |= {"WIDTH": given["x"].width, "WINDOW": node.attributes["window"]}
    launches = [
        named_launch(
            ctx, task, "compress", files, 512, (ctx.rows,), float(node.attributes["epsilon"]), STEP, **defines
        )
    ]
    if "ring" in given:
        groups = given["ring"].axes[1].size, min(ctx.rows, ctx.limits.step_outputs)
        launches.append(named_launch(ctx, task, "keep_inputs", files, 512, groups, STEP, **defines))
    return launches


def _cost(node: Node, rows: int, depth: int) -> OpCost:
    return OpCost(0, 4 * rows * node.inputs[0].size_bytes, 0)


OP = Op(_reference, _launches, _cost)
