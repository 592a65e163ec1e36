"""Cases for compress. What it writes to the cache is checked by attention's cases, which read it back."""

from typing import Any

from rowsplit.ops.common.case import ROUNDING, Case, CaseBuilder, CaseStep
from rowsplit.ops.compress import compress
from rowsplit.ops.rope import RopeConfig
from rowsplit.ops.rope.cache import kv_cache
from rowsplit.ops.rope.cases import usual_frequencies
from rowsplit.step import NO_STATE, Span, StateSlots
from rowsplit_partition.graph import Axis, Value

_PAGES = [7, 2, 5, 0, 9, 1, 3, 8, 10]
_FORK = [*_PAGES[:2], 4, 6, 11]


def _span(position: int, count: int, pages: list[int], *slots: Any) -> Span:
    return Span([0] * count, position, pages, 0, pages, StateSlots(*slots))


FORKED = (
    CaseStep([_span(0, 1, _PAGES, NO_STATE, 2)]),
    CaseStep([_span(1, 69, _PAGES, 2, 2, 0, 63)]),
    CaseStep([_span(70, 3, _PAGES, 2, 2), _span(64, 2, _FORK, 0, 1)]),
    CaseStep([_span(66, 65, _FORK, 1, 1), _span(73, 182, _PAGES, 2, 2)]),
    CaseStep([_span(255, 1, _PAGES, 2, 2)]),
    CaseStep([_span(256, 1, _PAGES, 2, 2), _span(131, 1, _FORK, 1, 1)]),
    CaseStep([_span(257, 5, _PAGES, 2, 2, 0, 1, (3, 4, 5))]),
    CaseStep([_span(260, 9, _PAGES, 4, 4)]),
)
"""A sequence, and another that goes on from a snapshot of its first two pages.

At last the first takes back two of five tokens.
"""


def compressed(
    builder: CaseBuilder,
    kv_head: Axis,
    size: int,
    stride: int,
    *,
    overlap: bool = False,
    gated: bool = True,
    kv_type: str = "f16",
    window: int = 0,
) -> tuple[Value, Value]:
    """The keys, and their cache."""
    key_dim, wide = Axis("key_dim", size), Axis("wide", size * (1 + overlap))
    cache = kv_cache(builder, kv_head, key_dim, kv_type, window, latent=True, stride=stride)
    config = RopeConfig(usual_frequencies(builder, Axis("pair", 8)), not gated, at_end=gated)
    gates = (
        (builder.input(wide), builder.vector(Axis("bias", stride * wide.size)))
        if gated and stride > 1
        else None
    )
    return compress(builder, builder.input(wide), cache, config, builder.vector(key_dim), 1e-6, gates), cache


def _keys(builder: CaseBuilder) -> tuple[Value, ...]:
    one = Axis("kv_head", 1)
    kinds = (
        compressed(builder, one, 64, 4, overlap=True),
        compressed(builder, one, 64, 128),
        compressed(builder, one, 32, 4, gated=False),
    )
    return tuple(keys for keys, _ in kinds)


CASES = (Case("compress", "overlapping runs, long runs and means", _keys, FORKED, ROUNDING),)
