"""Bounds logits smoothly: `cap * tanh(x / cap)`."""

from collections.abc import Sequence

import numpy as np

from rowsplit.ops.common.builder import Builder
from rowsplit.ops.common.op import Call, Floats, Op
from rowsplit.ops.common.site import SCALAR, Site, kernel, pitch
from rowsplit.program import Argument, Launch
from rowsplit_partition.graph import Signature, Value
from rowsplit_partition.plan import Task


def softcap(builder: Builder, x: Value, cap: float) -> Value:
    return builder.node("softcap", (x,), x.axes, Signature(free=x.axes[0]), cap=cap)


def _reference(call: Call) -> Floats:
    result: Floats = call.attributes["cap"] * np.tanh(call.inputs[0] / call.attributes["cap"])
    return result


def _launches(site: Site, tasks: Sequence[Task]) -> list[Launch]:
    (task,) = tasks
    output, (x,) = task.node.output, task.node.inputs
    part, cap = site.columns(task, output), float(task.node.attributes["cap"])
    chosen = kernel("softcap", *SCALAR, "softcap/softcap.cl", group_size=site.device.group_size(256))
    arguments: tuple[Argument, ...] = (
        site.homes[output],
        site.homes[x],
        cap,
        part.start,
        part.stop,
        pitch(x),
    )
    return [site.launch(chosen, site.row_groups(chosen, len(part)), output.name, *arguments, *site.counts)]


OP = Op(_reference, _launches)
