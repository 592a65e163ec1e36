"""The indexed matmuls of a mixture of experts: into each chosen expert's hidden units, and out again.

Every expert is cut alike, by rows, so the work is even whichever are chosen. Hidden units go in groups
of 32, with a token's slots side by side within a group; so the axis that is cut is the outermost.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rowsplit.ops.common.builder import Builder
from rowsplit.ops.common.launch_context import LaunchContext, kernel, pitch, rectangle
from rowsplit.ops.common.op import Call, Floats, Op, OpCost, sparse_cost
from rowsplit.ops.glu import gated, glu
from rowsplit.ops.matmul import gemv, is_gemv, multiply
from rowsplit.ops.matmul.common.problem import MatmulProblem, Part, Routing
from rowsplit.program import Launch
from rowsplit.quant.formats import GROUP, TILE_ROWS
from rowsplit_partition.chunks import Range
from rowsplit_partition.graph import Axis, Node, Signature, Value
from rowsplit_partition.plan import Task


def hidden_axes(width: int) -> tuple[Axis, Axis]:
    """The axes of one expert's hidden units, of which there are a multiple of 32."""
    return Axis("expert_ffn", width // GROUP), Axis("in_group", GROUP)


def experts_in(
    builder: Builder,
    x: Value,
    routing: Value,
    gate_up: tuple[Value, Value],
    biases: Sequence[Value] = (),
    **gate: Any,
) -> Value:
    """`biases`, if any, are two flat vectors; `gate` is a glu's attributes."""
    ffn, in_group = gate_up[0].axes[1:3]
    slot = routing.axes[1]

    def node(held: Sequence[Value], fused: dict[str, Any] | None) -> Value:
        axes, signature = (ffn, slot, in_group), Signature(free=ffn)
        return builder.node("experts", (x, routing, *held), axes, signature, used=slot.size, gate=fused)

    if gate_up[0].source.format == gate_up[1].source.format:
        return node((*gate_up, *biases), gate)
    # A kernel decodes gate and up together, so two types take a node each.
    first, second = (node((gate_up[n], *biases[n : n + 1]), None) for n in range(2))
    return glu(builder, first, second, **gate)


def experts_out(
    builder: Builder, hidden: Value, routing: Value, down: Value, bias: Value | None = None
) -> Value:
    """The weighted sum of the chosen experts' results. `bias` is a flat vector."""
    embed, ffn = down.axes[1], hidden.axes[0]
    signature = Signature(embed, TILE_ROWS, ffn, down.source.format.block_groups)
    inputs = (hidden, routing, down) if bias is None else (hidden, routing, down, bias)
    return builder.node("experts", inputs, (embed,), signature, used=routing.axes[1].size, groups=ffn.size)


def _reference(call: Call) -> Floats:
    x, routing, *held = call.inputs
    numbers, weights, experts = routing[:, 0].astype(int), routing[:, 1], len(held[0])

    def products(matrices: Floats, rows: Floats, bias: Floats | None, first: int) -> Floats:
        """`rows` is [token, slot, column]."""
        matrices = matrices.reshape(experts, -1, rows.shape[-1])
        found = np.zeros((*numbers.shape, matrices.shape[1]))
        for expert in np.unique(numbers):
            found[numbers == expert] = rows[numbers == expert] @ matrices[expert].T
        return (
            found
            if bias is None
            else found + bias.reshape(experts, -1)[numbers, first : first + found.shape[2]]
        )

    if "gate" in call.attributes:
        rows = np.broadcast_to(x[:, None], (*numbers.shape, x.shape[1]))
        count = 1 if call.attributes["gate"] is None else 2
        biases: Sequence[Floats | None] = held[count:] or [None] * count
        hidden, *up = (products(m, rows, b, GROUP * call.first) for m, b in zip(held, biases, strict=False))
        hidden = gated(hidden, up[0], call.attributes["gate"]) if up else hidden
        return hidden.reshape(*numbers.shape, -1, GROUP).swapaxes(1, 2)
    is_addend = x.shape[1] < call.attributes["groups"]
    bias = held[1] if len(held) > 1 and not (is_addend and call.first) else None
    results = products(
        held[0], x.swapaxes(1, 2).reshape(*numbers.shape, -1), bias, 0 if is_addend else call.first
    )
    mixed: Floats = (results * weights[..., None]).sum(axis=1)
    return mixed


def task_of(tasks: Sequence[Task]) -> Task:
    """This op's task, among those that are fused with it."""
    return next(task for task in tasks if task.node.op == "experts")


def matrices_of(node: Node) -> tuple[Value, ...]:
    """Gate and up, or one of them, or down. What else the node holds are their biases."""
    return node.held[: 1 if node.attributes.get("gate") is None else 2]


def problem_of(ctx: LaunchContext, tasks: Sequence[Task]) -> MatmulProblem:
    task = task_of(tasks)
    norm = None if task is tasks[0] else tasks[0]
    node, x = task.node, tasks[0].node.inputs[0]
    routed, held = node.inputs[1], node.held
    inward, used = "gate" in node.attributes, node.attributes["used"]
    matrices = matrices_of(node)
    biases = held[len(matrices) :] or (None, None)
    rows, columns = rectangle(task, matrices[0], ctx.rank)
    experts, entry = matrices[0].axes[0].size, matrices[0].source.format
    all_rows = node.output.width // (used if inward else 1)

    out, out_pitch = ctx.buffer_of.get(node.output, ""), pitch(node.output)
    if not inward:
        out = ctx.scratch("results", 4 * ctx.rows * used * out_pitch)
    # When sessions each make a partial sum, only the first adds the bias.
    parts = tuple(
        Part(ctx.buffer(task, matrix), entry, len(rows), all_rows, (out, rows.start, out_pitch), bias_name)
        for matrix, bias in zip(matrices, biases, strict=False)
        for bias_name in [None if columns.start else ctx.optional(task, bias)]
    )
    routing = Routing(
        ctx.buffer_of[routed],
        pitch(routed),
        used,
        experts,
        entry.tiled_bytes(len(rows), len(columns)),
        inward=inward,
    )
    first = ctx.columns(task, x).start
    source = ctx.buffer_of[x], pitch(x), Range(first, first + len(columns))
    return MatmulProblem(
        ctx, *source, norm, parts, node.attributes.get("gate"), None, node.output.name, routing
    )


def _residual(ctx: LaunchContext, tasks: Sequence[Task]) -> str | None:
    return None if tasks[-1].node.op == "experts" else ctx.buffer_of[tasks[-1].node.inputs[0]]


def mixing(problem: MatmulProblem, tasks: Sequence[Task]) -> list[Launch]:
    """What follows the matmul: after the down projection, the weighted sum of the results."""
    if problem.inward:
        return []
    ctx, task, last, part = problem.ctx, task_of(tasks), tasks[-1], problem.parts[0]
    results, first, _ = problem.destination(part)
    routed, output = task.node.inputs[1], task.node.output
    chosen = kernel(
        "mix_experts", "experts/mix.cl", group_size=ctx.device.group_size(256), USED=problem.slots
    )
    source = (results, first, part.rows, pitch(output), ctx.buffer_of[routed], pitch(routed))
    residual = _residual(ctx, tasks)
    groups = ctx.row_groups(chosen, part.rows)
    return [ctx.launch(chosen, groups, output.name, *ctx.destination(last), *source, residual, *ctx.counts)]


def _launches(ctx: LaunchContext, tasks: Sequence[Task]) -> list[Launch]:
    problem = problem_of(ctx, tasks)
    fused = []
    if not problem.inward and is_gemv(problem):
        fused = gemv.mixed_launches(problem, ctx.destination(tasks[-1]), _residual(ctx, tasks))
    return fused or [*multiply(problem), *mixing(problem, tasks)]


def _cost(node: Node, rows: int, depth: int) -> OpCost:
    return sparse_cost(node, rows, node.attributes["used"] / node.held[0].axes[0].size)


OP = Op(_reference, _launches, _cost)
