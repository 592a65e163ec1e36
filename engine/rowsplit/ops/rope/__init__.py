"""Rotary position embedding of queries and keys, with their optional norms and the write to the KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from rowsplit.device import Device
from rowsplit.ops.common.builder import Builder
from rowsplit.ops.common.op import Call, Floats, Op
from rowsplit.ops.common.site import SCALAR, Site, kernel, pitch
from rowsplit.ops.common.tables import STEP
from rowsplit.ops.rms_norm import normed
from rowsplit.program import Launch
from rowsplit_partition.graph import Axis, Kind, Signature, Value
from rowsplit_partition.plan import Task

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Rotation:
    turns: Value
    """Turns per position, for each pair of dimensions that is rotated; the rest of a head passes."""
    halved: bool
    """Whether a dimension pairs with the one half the rotated width on, and not with its neighbour."""
    divisors: Value | None = None
    magnitude: float = 1.0


def kv_cache(builder: Builder, kv_head: Axis, head_dim: Axis) -> Value:
    axes = (kv_head, Axis("key_or_value", 2), head_dim)
    return Value(builder.name("cache"), axes, 2 * kv_head.size * 2 * head_dim.size, Kind.STATE)


def cache_defines(device: Device, cache: Value) -> dict[str, int]:
    """The cache's layout, for tables.cl."""
    return {"HEAD_DIM": cache.axes[-1].size, "KEYS_BY_DIM": int(device.kind == "cpu")}


def rope(
    builder: Builder,
    qkv: tuple[Value, Value, Value],
    cache: Value,
    rotation: Rotation,
    norms: tuple[Value, Value] | None = None,
    epsilon: float = 0.0,
) -> Value:
    """The rotated queries. `norms` are the weights of a norm over each query head and each key head."""
    optional = {"divisors": rotation.divisors}
    optional |= dict(zip(("q_norm", "k_norm"), norms or (), strict=False))
    given = {name: value for name, value in optional.items() if value is not None}
    return builder.node(
        "rope",
        (*qkv, cache, rotation.turns, *given.values()),
        qkv[0].axes,
        Signature(free=qkv[0].axes[0]),
        optional=list(given),
        halved=rotation.halved,
        magnitude=rotation.magnitude,
        epsilon=epsilon,
    )


def _optional(inputs: Sequence[_Item], names: Sequence[str]) -> dict[str, _Item]:
    return dict(zip(names, inputs[5:], strict=True))


def _reference(call: Call) -> Floats:
    q, k, v, cache, turns = call.inputs[:5]
    given = _optional(call.inputs, call.attributes["optional"])
    # The rate is a float32 in fixed point by definition: long contexts would magnify any other rounding.
    rates = np.floor((turns / given.get("divisors", 1.0)).astype(np.float32).astype(float) * 2**32) / 2**32
    rotor = np.exp(2j * np.pi * call.tables.positions[:, None, None] * rates) * call.attributes["magnitude"]
    pairs = np.arange(len(turns))
    low, high = (pairs, pairs + len(pairs)) if call.attributes["halved"] else (2 * pairs, 2 * pairs + 1)

    def rotated(x: Floats, norm: str) -> Floats:
        x = normed(x, given[norm], call.attributes["epsilon"]) if norm in given else x.copy()
        turned = (x[..., low] + 1j * x[..., high]) * rotor
        x[..., low], x[..., high] = turned.real, turned.imag
        return x

    slots = [call.tables.slots(token)[-1] for token in range(len(q))]
    cache[:, slots] = np.stack([rotated(k, "k_norm"), v], axis=2).swapaxes(0, 1)
    return rotated(q, "q_norm")


def _launches(site: Site, tasks: Sequence[Task]) -> list[Launch]:
    (task,) = tasks
    node, device = task.node, site.device
    q, k, v, cache, turns = node.inputs[:5]
    given = _optional(node.inputs, node.attributes["optional"])
    heads, kv_heads = task.part(q, site.rank), task.part(k, site.rank)
    group_size = device.group_size(256)
    head_items = min(group_size, 1 << (q.axes[-1].size // 2 - 1).bit_length())
    group_heads = 32 if device.kind == "cpu" else group_size // head_items * (1 if site.rows <= 32 else 4)
    chosen = kernel(
        "rope",
        *(*SCALAR, "common/tables.cl", "rope/rope.cl"),
        group_size=group_size,
        **cache_defines(device, cache),
        HEAD_ITEMS=head_items,
        GROUP_HEADS=group_heads,
    )
    return [
        site.launch(
            chosen,
            (-(-(len(heads) + 2 * len(kv_heads)) // group_heads), site.rows),
            node.output.name,
            *(site.buffer(task, value) for value in (node.output, q, k, v, cache)),
            *(site.optional(task, given.get(name)) for name in ("q_norm", "k_norm")),
            *(float(node.attributes["epsilon"]), site.buffer(task, turns)),
            *(site.optional(task, given.get("divisors")), turns.width),
            *(float(node.attributes["magnitude"]), int(node.attributes["halved"])),
            *(
                heads.start,
                len(heads),
                kv_heads.start,
                len(kv_heads),
                pitch(q),
                pitch(k),
                site.limits.pages,
                STEP,
            ),
        )
    ]


OP = Op(_reference, _launches)
