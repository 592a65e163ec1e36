"""Causal attention over the paged KV cache, with grouped queries."""

from collections.abc import Sequence

import numpy as np

from rowsplit.ops.attention.variants import variant_for
from rowsplit.ops.common.builder import Builder
from rowsplit.ops.common.op import Call, Floats, Op
from rowsplit.ops.common.site import Site
from rowsplit.program import Launch
from rowsplit_partition.graph import Signature, Value
from rowsplit_partition.plan import Task


def attention(builder: Builder, q: Value, cache: Value, scale: float | None = None) -> Value:
    """`scale` multiplies the scores; by default it is one over the root of the head size."""
    return builder.node(
        "attention",
        (q, cache),
        q.axes,
        Signature(free=q.axes[0]),
        scale=scale or q.axes[-1].size ** -0.5,
        fan_out=cache.axes[0].fan_out,
    )


def _reference(call: Call) -> Floats:
    q, cache = call.inputs
    fan_out = call.attributes["fan_out"]
    served_by = (call.first + np.arange(q.shape[1])) // fan_out - call.first // fan_out
    result = np.empty_like(q)
    for token, queries in enumerate(q):
        for kv_head, context in enumerate(cache[:, call.tables.slots(token)].astype(float)):
            heads = served_by == kv_head
            scores = queries[heads] @ context[:, 0].T * call.attributes["scale"]
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            result[token, heads] = weights @ context[:, 1] / weights.sum(axis=1, keepdims=True)
    return result


def _launches(site: Site, tasks: Sequence[Task]) -> list[Launch]:
    (task,) = tasks
    return [variant_for(site, task)(site, task)]


OP = Op(_reference, _launches)
