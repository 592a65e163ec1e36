"""A task as a call of its NumPy reference, which is what the `reference` driver launches."""

import json
from typing import Any

from rowsplit.ops.common.builder import BODY, Matrix
from rowsplit.ops.common.site import Site, pitch
from rowsplit.ops.common.tables import DRAWS, OUTPUT_COUNT, STEP, TOKEN_COUNT
from rowsplit.program import Kernel, Launch
from rowsplit_partition.graph import Kind, Value
from rowsplit_partition.plan import Task


def reference_launch(site: Site, task: Task, sections: dict[Value, str]) -> Launch:
    node = task.node

    def operand(value: Value) -> dict[str, Any]:
        parts = [task.part(value, site.rank, axis) for axis in value.axes]
        found: dict[str, Any] = {"shape": [len(part) for part in parts]}
        if value.kind is Kind.STATE:
            return {
                "kind": "state",
                "shape": [len(parts[0]), *value.source.shape],
                "type": value.source.dtype,
            }
        if isinstance(value.source, Matrix):
            return found | {
                "kind": "matrix",
                "type": value.source.format.name,
                "row_axes": value.source.row_axes,
            }
        found["first"] = site.columns(task, value).start
        if value.kind is Kind.WEIGHT:
            return found | {"kind": "vector"}
        # What the last step left has no count in this one.
        count_at = TOKEN_COUNT if sections[value] == BODY else OUTPUT_COUNT if node.section != BODY else None
        return found | {"kind": "rows", "pitch": pitch(value), "count_at": count_at}

    out, first, out_pitch = site.destination(task)
    call = {
        "inputs": [operand(value) for value in node.inputs],
        "attributes": dict(node.attributes),
        "first": task.shares[site.rank].start,
        "context": site.limits.context,
        "output": {"first": first, "pitch": out_pitch},
    }
    chosen = Kernel(node.op, (), (("call", json.dumps(call)),), 1)
    buffers = (site.buffer(task, value) for value in node.inputs)
    return site.launch(chosen, (1,), node.output.name, *site.counts, STEP, DRAWS, out, *buffers)
