"""The gate of a feed-forward block: silu(gate) * up."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rowsplit.ops.common.builder import Builder
from rowsplit.ops.common.op import Call, Floats, Op
from rowsplit.ops.common.site import SCALAR, Site, kernel, pitch
from rowsplit.program import Argument, Launch
from rowsplit_partition.graph import Signature, Value
from rowsplit_partition.plan import Task


def glu(builder: Builder, gate: Value, up: Value) -> Value:
    return builder.node("glu", (gate, up), gate.axes, Signature(free=gate.axes[0]))


def gated(gate: Floats, up: Floats, attributes: Mapping[str, Any]) -> Floats:
    """The reference for a node with these attributes, also where another op fuses the gate."""
    result: Floats = gate * np.exp(-np.logaddexp(0, -gate)) * up
    return result


def gate_defines(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """What gated.cl needs to know of a node with these attributes; no attributes mean silu."""
    return {}


def _reference(call: Call) -> Floats:
    return gated(call.inputs[0], call.inputs[1], call.attributes)


def _launches(site: Site, tasks: Sequence[Task]) -> list[Launch]:
    (task,) = tasks
    output = task.node.output
    part = site.columns(task, output)
    chosen = kernel("glu", *SCALAR, "glu/gated.cl", "glu/glu.cl", group_size=site.device.group_size(256))
    buffers = (site.homes[value] for value in (output, *task.node.inputs))
    arguments: tuple[Argument, ...] = (*buffers, part.start, part.stop, pitch(output), *site.counts)
    return [site.launch(chosen, site.row_groups(chosen, len(part)), output.name, *arguments)]


OP = Op(_reference, _launches)
