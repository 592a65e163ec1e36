"""Rotary position embedding of queries and keys, with their optional norms and the write to the KV cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np

from rowsplit.ops.common.builder import Builder
from rowsplit.ops.common.launch_context import SCALAR, LaunchContext, kernel, pitch
from rowsplit.ops.common.op import Call, Floats, Op
from rowsplit.ops.common.step_metadata import STEP
from rowsplit.ops.rms_norm import normed
from rowsplit.ops.rope.cache import cache_defines, is_quantized, store
from rowsplit.program import Argument, Launch
from rowsplit.step import NO_STATE
from rowsplit_partition.chunks import Range
from rowsplit_partition.graph import Signature, Value
from rowsplit_partition.plan import Task

_Item = TypeVar("_Item")

ROPE_FILES = ("rope/angles.cl", "rope/quantize.cl")
"""What a kernel that rotates needs after cache.cl."""


@dataclass(frozen=True)
class RopeConfig:
    """How a layer rotates its queries and keys."""

    frequencies: Value
    """In whole turns per position, for each pair of dimensions that is rotated; the rest of a head passes."""
    neox: bool
    """NeoX style: dimension i pairs with i + half the rotated width, and not with its neighbour."""
    divisors: Value | None = None
    """Each frequency is divided by its own."""
    magnitude: float = 1.0
    temperature: tuple[float, int] = (0.0, 0)
    """With (t, n), queries are multiplied by 1 + t log(1 + position // n), which sharpens far attention."""
    at_end: bool = False
    """For `rotate` and `compress`: a head's last dimensions are rotated, and not its first."""


def rope(
    builder: Builder,
    qkv: tuple[Value, Value, Value],
    cache: Value,
    config: RopeConfig,
    norms: tuple[Value, Value] | None = None,
    epsilon: float = 0.0,
    *,
    norm_values: bool = False,
    drafts: bool = False,
) -> Value:
    """The rotated queries. `norms` are the weights of a norm over each query head and each key head.

    With those, `norm_values` adds a norm without weights over each value head. With `drafts`, the queries
    are those of the next position, and a span that has a state `source` writes no keys and values.
    """
    q, k, v = qkv
    optional = {"divisors": config.divisors}
    optional |= dict(zip(("q_norm", "k_norm"), norms or (), strict=False))
    given = {name: value for name, value in optional.items() if value is not None}
    return builder.node(
        "rope",
        # A node follows the cut of its last input, and keys may come from another layer.
        (k, v, q, cache, config.frequencies, *given.values()),
        q.axes,
        Signature(free=q.axes[0]),
        optional=list(given),
        neox=config.neox,
        magnitude=config.magnitude,
        temperature=config.temperature,
        epsilon=epsilon,
        norm_values=norm_values,
        drafts=drafts,
        fan_out=cache.axes[0].fan_out,
        window=cache.source.window,
    )


def _optional(inputs: Sequence[_Item], attributes: Mapping[str, Any]) -> dict[str, _Item]:
    return dict(zip(attributes["optional"], inputs[5:], strict=True))


def turns(positions: Floats, frequencies: Floats) -> Floats:
    """The complex factor of each pair, as `[token, 1, pair]`."""
    # A frequency is a float32 in fixed point by definition: long contexts would magnify any other rounding.
    rates = np.floor(frequencies.astype(np.float32).astype(float) * 2**32) / 2**32
    result: Floats = np.exp(2j * np.pi * positions[:, None, None] * rates)
    return result


def query_factors(call: Call) -> Floats:
    """As `[token, 1, 1]`."""
    temperature, tokens = call.attributes["temperature"]
    result: Floats = 1 + temperature * np.log1p(call.tables.positions[:, None, None] // max(tokens, 1))
    return result


def temperature_defines(task: Task) -> dict[str, Any]:
    """For angles.cl."""
    temperature, tokens = task.node.attributes["temperature"]
    return {"TEMPERATURE": f"{float(temperature)!r}f", "TEMPERATURE_TOKENS": tokens}


def _reference(call: Call) -> Floats:
    k, v, q, cache, frequencies = call.inputs[:5]
    given = _optional(call.inputs, call.attributes)
    rates, drafts = frequencies / given.get("divisors", 1.0), call.attributes["drafts"]
    if k.shape[1] != len(cache):
        # They are of a layer with other query heads, so they come whole.
        k, v = (x[:, call.first // call.attributes["fan_out"] :][:, : len(cache)] for x in (k, v))
    pairs = np.arange(len(frequencies))
    low, high = (pairs, pairs + len(pairs)) if call.attributes["neox"] else (2 * pairs, 2 * pairs + 1)

    def rotated(x: Floats, norm: str, ahead: int = 0) -> Floats:
        x = normed(x, given[norm], call.attributes["epsilon"]) if norm in given else x.copy()
        rotors = turns(call.tables.positions + ahead, rates) * call.attributes["magnitude"]
        turned = (x[..., low] + 1j * x[..., high]) * rotors
        x[..., low], x[..., high] = turned.real, turned.imag
        return x

    if call.attributes["norm_values"]:
        v = normed(v, np.ones(1), call.attributes["epsilon"])
    skipped = [
        token for tokens, own in call.tables.spans if drafts and own.source != NO_STATE for token in tokens
    ]
    store(call, cache, np.stack([rotated(k, "k_norm"), v], axis=2), skipped)
    queries: Floats = rotated(q, "q_norm", int(drafts)) * query_factors(call)
    return queries


def head_items(head_dim: int, group_size: int) -> int:
    """The work-items that share a head in rotate.cl."""
    return min(group_size, 1 << (head_dim // 2 - 1).bit_length())


def rotation_arguments(ctx: LaunchContext, task: Task) -> tuple[Argument, ...]:
    """ROTATION_ARGUMENTS in rotate.cl."""
    attributes, (k, v, q, _, frequencies) = task.node.attributes, task.node.inputs[:5]
    given = _optional(task.node.inputs, attributes)
    return (
        *(ctx.buffer(task, value) for value in (q, k, v)),
        *(ctx.optional(task, given.get(name)) for name in ("q_norm", "k_norm")),
        *(int(attributes["norm_values"]), float(attributes["epsilon"])),
        *(ctx.buffer(task, frequencies), ctx.optional(task, given.get("divisors")), frequencies.width),
        *(float(attributes["magnitude"]), int(attributes["neox"])),
    )


def rope_launch(
    ctx: LaunchContext, task: Task, out: str, only: Literal["queries", "kv"] | None = None
) -> Launch:
    """`only` is for the two halves of a rope that `drafts`."""
    device, (k, _, q, cache) = ctx.device, task.node.inputs[:4]
    heads, kv_heads = task.part(q, ctx.rank), task.part(cache, ctx.rank)
    heads, kv_heads = Range(0, 0) if only == "kv" else heads, Range(0, 0) if only == "queries" else kv_heads
    group_size = device.group_size(256)
    items = head_items(q.axes[-1].size, group_size)
    # Heads that are to be quantized wait in local memory, so a group has fewer of them.
    passes = 1 if ctx.rows <= 32 else 4 if is_quantized(cache) or ctx.rows <= 128 else 12
    group_heads = (8 if is_quantized(cache) else 32) if device.kind == "cpu" else group_size // items * passes
    chosen = kernel(
        "rope",
        *(*SCALAR, "common/reduce.cl", "common/step_metadata.cl", "rope/cache.cl", *ROPE_FILES),
        *("rope/rotate.cl", "rope/rope.cl"),
        group_size=group_size,
        resident=4 if device.sm else 1,
        **cache_defines(ctx, task, cache),
        **temperature_defines(task),
        HEAD_ITEMS=items,
        AHEAD=int(only == "queries"),
        FIRST_PASS_ONLY=int(only == "kv"),
        GROUP_HEADS=group_heads,
    )
    return ctx.launch(
        chosen,
        (-(-(len(heads) + 2 * len(kv_heads)) // group_heads), ctx.rows),
        task.node.output.name,
        *(out, ctx.buffer(task, cache), *rotation_arguments(ctx, task)),
        *(heads.start, len(heads), kv_heads.start, len(kv_heads), pitch(q), pitch(k)),
        *(cache.source.pages(ctx.limits), cache.source.window, STEP),
    )


def _launches(ctx: LaunchContext, tasks: Sequence[Task]) -> list[Launch]:
    (task,) = tasks
    launch = partial(rope_launch, ctx, task, ctx.buffer_of[task.node.output])
    return [launch("kv"), launch("queries")] if task.node.attributes["drafts"] else [launch()]


OP = Op(_reference, _launches)
