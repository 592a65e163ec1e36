"""A short causal convolution over each channel's latest tokens, then silu. It keeps the earlier inputs."""

from collections.abc import Sequence

import numpy as np

from rowsplit.ops.common.builder import Builder, State, state
from rowsplit.ops.common.launch_context import LANES, SCALAR, LaunchContext, kernel, pitch
from rowsplit.ops.common.op import Call, Floats, Op
from rowsplit.ops.common.step_metadata import STEP
from rowsplit.ops.glu import sigmoid
from rowsplit.program import Launch
from rowsplit.step import NO_STATE
from rowsplit_partition.graph import Axis, Signature, Value
from rowsplit_partition.plan import Task

_LENGTH_EPSILON = 1e-6
_MOST_LANES = 16


def conv(builder: Builder, x: Value, weights: Value, *, unit_heads: bool = False, dilation: int = 1) -> Value:
    """`x` has heads, and `weights` a last axis of taps, oldest first. `unit_heads` gives each length one.

    Taps are `dilation` tokens apart.
    """
    head, head_dim = x.axes
    earlier = Axis("earlier", (weights.axes[-1].size - 1) * dilation)
    source = State("float32", (earlier.size, head_dim.size), recurrent=True)
    recurrent = state(builder.name("conv_state"), (head, earlier, head_dim), source)
    return builder.node(
        "conv",
        (x, weights, recurrent),
        x.axes,
        Signature(free=head),
        unit_heads=unit_heads,
        dilation=dilation,
    )


def _reference(call: Call) -> Floats:
    x, weights, recurrent = call.inputs
    earlier, sums = recurrent.shape[2], np.empty_like(x)
    for tokens, state_slots in call.tables.spans:
        before = (
            np.zeros_like(recurrent[:, 0])
            if state_slots.source == NO_STATE
            else recurrent[:, state_slots.source]
        )
        inputs = np.concatenate([before.swapaxes(0, 1), x[tokens]])
        starts = enumerate(range(0, earlier + 1, call.attributes["dilation"]))
        sums[tokens] = sum(inputs[start : start + len(tokens)] * weights[..., tap] for tap, start in starts)
        recurrent[:, state_slots.target] = inputs[len(tokens) :].swapaxes(0, 1)
        for done, slot in state_slots.snapshots.items():
            recurrent[:, slot] = inputs[done:][:earlier].swapaxes(0, 1)
    y: Floats = sums * sigmoid(sums)
    if call.attributes["unit_heads"]:
        y /= np.sqrt((y * y).sum(axis=-1, keepdims=True) + _LENGTH_EPSILON)
    return y


def _launches(ctx: LaunchContext, tasks: Sequence[Task]) -> list[Launch]:
    (task,) = tasks
    node = task.node
    x, weights, _ = node.inputs
    heads, size = task.part(x, ctx.rank), x.axes[1].size
    shared = "common/step_metadata.cl", "glu/gated.cl"
    files: tuple[str, ...]
    if ctx.device.kind == "cpu" and size % _MOST_LANES == 0:
        # A group has a span here, and a token below.
        files, rows = (shared[0], *LANES, shared[1], "conv/cpu.cl"), min(ctx.rows, ctx.limits.step_outputs)
    else:
        files, rows = (*SCALAR, "common/reduce.cl", *shared, "conv/conv.cl"), ctx.rows
    chosen = kernel(
        "conv",
        *files,
        group_size=ctx.device.group_size(min(max(1 << (size - 1).bit_length(), 32), 512)),
        DILATION=node.attributes["dilation"],
        HEAD_DIM=size,
        TAPS=weights.axes[-1].size,
    )
    return [
        ctx.launch(
            chosen,
            (len(heads), rows),
            node.output.name,
            *(ctx.buffer(task, value) for value in (node.output, *node.inputs)),
            *(int(node.attributes["unit_heads"]), _LENGTH_EPSILON),
            *(heads.start, ctx.limits.states, pitch(x), STEP),
        )
    ]


OP = Op(_reference, _launches)
