"""Root-mean-square norm over the last axis, or over as many as its weights have."""

from collections.abc import Sequence

import numpy as np

from rowsplit.ops.common.builder import Builder
from rowsplit.ops.common.launch_context import LaunchContext, kernel, pitch
from rowsplit.ops.common.op import Call, Floats, Op
from rowsplit.program import Launch
from rowsplit_partition.graph import Signature, Value
from rowsplit_partition.plan import Task


def rms_norm(builder: Builder, x: Value, weights: Value, epsilon: float, name: str | None = None) -> Value:
    signature = Signature(free=x.axes[0] if len(x.axes) > len(weights.axes) else None)
    return builder.node("rms_norm", (x, weights), x.axes, signature, name, epsilon=epsilon)


def normed(x: Floats, weights: Floats, epsilon: float) -> Floats:
    result: Floats = (
        x / np.sqrt(np.mean(x * x, axis=tuple(range(-weights.ndim, 0)), keepdims=True) + epsilon) * weights
    )
    return result


def _reference(call: Call) -> Floats:
    return normed(call.inputs[0], call.inputs[1], call.attributes["epsilon"])


def norm_launch(ctx: LaunchContext, task: Task, out: str) -> Launch:
    x, weights = task.node.inputs
    part, width = ctx.columns(task, x), weights.width
    files = ("common/reduce.cl", "rms_norm/rms_norm.cl")
    size = ctx.device.group_size(256)
    return ctx.launch(
        kernel("rms_norm", *files, group_size=size, HELD=min(-(-width // size), 32) if size > 1 else 1),
        (len(part) // width, ctx.rows),
        task.node.output.name,
        *(out, ctx.buffer_of[x], ctx.buffer(task, weights), float(task.node.attributes["epsilon"])),
        *(part.start // width, width, pitch(x), *ctx.counts),
    )


def _launches(ctx: LaunchContext, tasks: Sequence[Task]) -> list[Launch]:
    return [norm_launch(ctx, task, ctx.buffer_of[task.node.output]) for task in tasks]


OP = Op(_reference, _launches)
