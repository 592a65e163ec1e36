"""Cases for attention, which reads what rope wrote over several steps into scattered pages."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from rowsplit.ops.attention import attention
from rowsplit.ops.common.builder import activation
from rowsplit.ops.common.case import F16_ROUNDING, INT8_ROUNDING, Case, CaseBuilder, CaseStep
from rowsplit.ops.common.step_metadata import PAGE_TOKENS
from rowsplit.ops.compress.cases import FORKED, compressed
from rowsplit.ops.latent_rope.cases import latent_queries
from rowsplit.ops.merge_attention import merge_attention
from rowsplit.ops.rope.cases import rotated
from rowsplit.ops.select_keys.cases import selected
from rowsplit.step import Span
from rowsplit_partition.graph import Axis, Value


def _attend(
    builder: CaseBuilder,
    shape: tuple[int, int, int],
    extras: bool = False,
    kv_type: str = "f16",
    window: int = 0,
) -> tuple[Value, ...]:
    """`extras` adds head norms and sinks."""
    q, cache = rotated(builder, *shape, neox=extras, extras=extras, kv_type=kv_type, window=window)
    return (attention(builder, q, cache, sinks=builder.vector(q.axes[0]) if extras else None),)


def _attend_latent(builder: CaseBuilder, shape: tuple[int, int, int], kv_type: str) -> tuple[Value, ...]:
    q, cache, latent = latent_queries(builder, *shape, kv_type)
    return (attention(builder, q, cache, latent=latent),)


def _attend_selected(builder: CaseBuilder, kv_type: str) -> tuple[Value, ...]:
    q, cache = rotated(builder, 10, 2, 64, kv_type=kv_type, sparse=True)
    return (attention(builder, q, cache, selected=selected(builder, 5, as_tokens=True)),)


def _attend_compressed(
    builder: CaseBuilder, size: int, stride: int, kv_type: str = "f16"
) -> tuple[Value, ...]:
    """To a window and to compressed keys, as DeepSeek V4 does. Of short runs, only the best count."""
    head = Axis("head", 6)
    kv_head, q = Axis("kv_head", 1, follows=head), builder.input(head, Axis("key_dim", size))
    _, recent = compressed(builder, kv_head, size, 1, kv_type=kv_type, window=40)
    _, older = compressed(builder, kv_head, size, stride, kv_type=kv_type)
    best = selected(builder, 40, as_tokens=False) if stride == 4 else None
    parts = (
        attention(builder, q, recent, partial=True),
        attention(builder, q, older, selected=best, partial=True),
    )
    return (
        merge_attention(builder, parts, activation(builder.name("merged"), q.axes), builder.vector(head)),
    )


def _latent(
    shape: tuple[int, int, int], steps: Sequence[CaseStep], kv_type: str, *, large: bool = False
) -> Case:
    name, build = (
        "{} heads, latent {} + {}".format(*shape),
        partial(_attend_latent, shape=shape, kv_type=kv_type),
    )
    tolerance, type_name = (INT8_ROUNDING, "Q8_0") if kv_type == "q8_0" else (F16_ROUNDING, "")
    return Case("attention", name, build, steps, tolerance, type_name, large)


def _history(*steps: Mapping[int, int]) -> Iterator[CaseStep]:
    """Each step gives the new tokens of each sequence in it. Pages are handed out downwards."""
    totals = {number: sum(step.get(number, 0) for step in steps) for step in steps for number in step}
    free = list(range(sum(-(-total // PAGE_TOKENS) for total in totals.values())))
    lengths, pages = dict.fromkeys(totals, 0), {number: list[int]() for number in totals}
    for step in steps:
        spans = []
        for number, count in step.items():
            while len(pages[number]) * PAGE_TOKENS < lengths[number] + count:
                pages[number].append(free.pop())
            spans.append(Span([0] * count, lengths[number], list(pages[number]), 0))
            lengths[number] += count
        yield CaseStep(spans)


def _sliding(steps: Sequence[CaseStep], window: int) -> list[CaseStep]:
    """Gives the window pages of its own. Those behind it become page 0, which is never written."""

    def slid(span: Span) -> Span:
        behind = max(0, span.position + 1 - window) // PAGE_TOKENS
        return replace(span, window_pages=[0] * behind + [page + 1 for page in span.pages[behind:]])

    return [CaseStep([slid(span) for span in step.spans]) for step in steps]


def _variant(
    shape: tuple[int, int, int],
    steps: Sequence[CaseStep],
    kv_type: str,
    window: int = 0,
    *,
    extras: bool = False,
) -> Case:
    name = "{} heads on {}, of {}".format(*shape) + f", window {window}" * bool(window) + ", sinks" * extras
    build = partial(_attend, shape=shape, extras=extras, kv_type=kv_type, window=window)
    tolerance, type_name = (INT8_ROUNDING, "Q8_0") if kv_type == "q8_0" else (F16_ROUNDING, "")
    return Case("attention", name, build, _sliding(steps, window) if window else steps, tolerance, type_name)


def _striped(case: Case) -> Case:
    """In `tensor` mode, where more sessions than KV heads share out the tokens of every page."""
    return replace(case, name=f"{case.name}, striped", summed=True)


_MIXED = list(_history({0: 1}, {0: 70}, {1: 5, 0: 1}, {2: 1, 0: 30, 1: 9}, {0: 1}, {0: 1, 1: 1, 2: 1}))
_LONG = list(_history({0: 250}, {0: 250}, {0: 250}, {0: 1}, {0: 2, 1: 1}))
_ALONE = list(_history({0: 250}, {0: 260}, *[{0: 1}] * 3))
"""Lone tokens at the end of a page and at the start of the next."""
_SHAPES = (6, 2, 64), (14, 1, 32), (4, 2, 128), (3, 3, 80), (2, 1, 96), (2, 1, 256), (10, 1, 512), (3, 1, 20)
_8B = partial(_attend, shape=(32, 8, 128))

CASES = (
    *(_variant(shape, _MIXED, "f16") for shape in _SHAPES),
    _variant((6, 2, 64), _MIXED, "f16", 19, extras=True),
    _variant((2, 1, 256), _LONG, "f16", 600),
    _variant((18, 2, 128), _ALONE, "f16", 450),
    # So many heads leave a GPU no work-groups to share one's keys, so each warp has several runs of them.
    replace(_variant((72, 72, 64), _ALONE, "f16"), large=True),
    _variant((4, 2, 128), _LONG, "q8_0"),
    _variant((3, 3, 80), _MIXED, "q8_0", 32, extras=True),
    _variant((3, 1, 20), _MIXED, "q8_0"),
    _latent((10, 512, 64), _MIXED, "f16"),
    _latent((5, 64, 32), _LONG, "q8_0"),
    _latent((20, 512, 64), list(_history(*[{0: 512}] * 2, {0: 1})), "f16", large=True),
    Case("attention", "selected tokens", partial(_attend_selected, kv_type="f16"), FORKED, F16_ROUNDING),
    Case(
        "attention",
        "a window and selected runs",
        partial(_attend_compressed, size=256, stride=4),
        FORKED,
        F16_ROUNDING,
    ),
    Case(
        "attention",
        "a window and long runs",
        partial(_attend_compressed, size=64, stride=128, kv_type="q8_0"),
        FORKED,
        INT8_ROUNDING,
        "Q8_0",
    ),
    _striped(_variant((4, 1, 64), _MIXED, "f16", 19, extras=True)),
    _striped(_variant((3, 1, 80), _LONG, "q8_0")),
    _striped(_latent((10, 512, 64), _MIXED, "f16")),
    Case(
        "attention",
        "normed heads, sinks, 750 keys",
        partial(_attend, shape=(6, 2, 64), extras=True),
        _LONG,
        F16_ROUNDING,
    ),
    Case(
        "attention",
        "32 heads on 8, of 128",
        _8B,
        list(_history(*[{0: 512}] * 4, {0: 1})),
        F16_ROUNDING,
        large=True,
    ),
)
