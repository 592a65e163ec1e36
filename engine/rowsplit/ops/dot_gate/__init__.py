"""Scales each token's row by one gate of its own, `sigmoid(weights . x)`: how much a shared expert counts."""

from collections.abc import Sequence

from rowsplit.ops.common.builder import Builder
from rowsplit.ops.common.op import Call, Floats, Op
from rowsplit.ops.common.site import SCALAR, Site, kernel, pitch
from rowsplit.ops.glu import sigmoid
from rowsplit.program import Launch
from rowsplit_partition.graph import Signature, Value
from rowsplit_partition.plan import Task


def dot_gate(builder: Builder, x: Value, weights: Value, y: Value) -> Value:
    return builder.node("dot_gate", (x, weights, y), y.axes, Signature(free=y.axes[0]))


def _reference(call: Call) -> Floats:
    x, weights, y = call.inputs
    result: Floats = y * sigmoid(x @ weights)[:, None]
    return result


def _launches(site: Site, tasks: Sequence[Task]) -> list[Launch]:
    (task,) = tasks
    output, (x, _, y) = task.node.output, task.node.inputs
    part = site.columns(task, y)
    files = (*SCALAR, "common/group.cl", "glu/gated.cl", "dot_gate/dot_gate.cl")
    return [
        site.launch(
            kernel("dot_gate", *files, group_size=site.device.group_size(512)),
            (1, site.rows),
            output.name,
            *(site.buffer(task, value) for value in (output, *task.node.inputs)),
            *(x.width, pitch(x), part.start, part.stop, pitch(y), *site.counts),
        )
    ]


OP = Op(_reference, _launches)
