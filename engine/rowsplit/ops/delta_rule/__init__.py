"""The gated delta rule, the recurrence of Gated DeltaNet.

Each value head keeps a matrix S from keys to values. For each token S decays, moves its answer for the key
towards the value, and is asked the query. Tokens go one by one in every kernel, so the result does not
depend on how a sequence is cut into spans.
"""

from collections.abc import Sequence
from math import gcd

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

HEAD_GRANULE, LARGEST_HEAD = 16, 256


def delta_rule(
    builder: Builder,
    qk: Value,
    v: Value,
    gates: tuple[Value, Value],
    decay: tuple[Value, Value],
    *,
    grouped: bool = False,
) -> Value:
    """`qk` has the query heads and then the key heads, and value head h uses number h modulo their count.
    If `grouped`, each of them serves a run of value heads instead.

    With `gates` (alpha, beta) and `decay` (rate, bias), S decays by exp(rate * softplus(alpha + bias)) and
    moves by sigmoid(beta). These have an entry for each value head, on an axis that is not cut.
    """
    head, head_dim = v.axes
    source = State("float32", (head_dim.size, head_dim.size), recurrent=True)
    recurrent = state(builder.name("delta_state"), (head, Axis("key_dim", head_dim.size), head_dim), source)
    inputs, run = (qk, *gates, *decay, v, recurrent), 2 * head.size // qk.axes[0].size if grouped else 1
    return builder.node("delta_rule", inputs, v.axes, Signature(free=head), run=run)


def _reference(call: Call) -> Floats:
    qk, alpha, beta, rate, bias, v, recurrent = call.inputs
    alpha, beta = (gate.reshape(len(v), len(rate)) for gate in (alpha, beta))
    heads = call.first + np.arange(v.shape[1])
    q, k = (half[:, heads // call.attributes["run"] % half.shape[1]] for half in np.split(qk, 2, axis=1))
    decays, moves = np.exp(rate * np.logaddexp(0, alpha + bias))[:, heads], sigmoid(beta)[:, heads]
    result = np.empty_like(v)
    for tokens, state_slots in call.tables.spans:
        matrix = (
            np.zeros_like(recurrent[:, 0])
            if state_slots.source == NO_STATE
            else recurrent[:, state_slots.source]
        )
        for done, token in enumerate(tokens, 1):
            matrix = matrix * decays[token, :, None, None]
            change = (v[token] - np.einsum("hk,hkv->hv", k[token], matrix)) * moves[token, :, None]
            matrix = (matrix + k[token, :, :, None] * change[:, None]).astype(np.float32)
            result[token] = np.einsum("hk,hkv->hv", q[token], matrix) * v.shape[2] ** -0.5
            if done in state_slots.snapshots:
                recurrent[:, state_slots.snapshots[done]] = matrix
        recurrent[:, state_slots.target] = matrix
    return result


def _launches(ctx: LaunchContext, tasks: Sequence[Task]) -> list[Launch]:
    (task,) = tasks
    node, device = task.node, ctx.device
    qk, alpha, *_, v, _ = node.inputs
    heads, size = task.part(v, ctx.rank), v.axes[1].size
    shared = ("common/step_metadata.cl", "delta_rule/args.cl")
    if device.kind == "cpu":
        chosen = kernel("delta_rule", *shared, *LANES, "delta_rule/cpu.cl", group_size=1, HEAD_DIM=size)
        groups = (len(heads), 1)
    else:
        # Only NVIDIA's work-items can add up a column between them without a barrier.
        parts = gcd(size // 4, 8) if device.sm else 1
        columns = 16 if device.sm else device.group_size(gcd(size, 64))
        files = (*SCALAR, "common/reduce.cl", *shared, "delta_rule/gpu.cl")
        chosen = kernel("delta_rule", *files, group_size=parts * columns, HEAD_DIM=size, PARTS=parts)
        groups = (len(heads), size // columns)
    return [
        ctx.launch(
            chosen,
            (*groups, min(ctx.rows, ctx.limits.step_outputs)),
            node.output.name,
            *(ctx.buffer(task, value) for value in (node.output, *node.inputs)),
            *(size**-0.5, heads.start, qk.axes[0].size // 2, node.attributes["run"], ctx.limits.states),
            *(pitch(qk), pitch(alpha), pitch(v), STEP),
        )
    ]


OP = Op(_reference, _launches)
