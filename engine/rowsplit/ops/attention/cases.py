"""Cases for attention, which reads what rope wrote over several steps into scattered pages."""

from collections.abc import Iterator, Mapping
from functools import partial

from rowsplit.ops.attention import attention
from rowsplit.ops.common.case import HALVES, Bench, Case, Step
from rowsplit.ops.common.tables import PAGE_TOKENS
from rowsplit.ops.rope.cases import rotated
from rowsplit.step import Span
from rowsplit_partition.graph import Value


def _attend(bench: Bench, shape: tuple[int, int, int], extras: bool = False) -> tuple[Value, ...]:
    return (attention(bench, *rotated(bench, *shape, halved=extras, extras=extras)),)


def _history(*steps: Mapping[int, int]) -> Iterator[Step]:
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
        yield Step(spans)


_MIXED = list(_history({0: 1}, {0: 70}, {1: 5, 0: 1}, {2: 1, 0: 30, 1: 9}, {0: 1}, {0: 1, 1: 1, 2: 1}))
_LONG = list(_history({0: 250}, {0: 250}, {0: 250}, {0: 1}, {0: 2, 1: 1}))
_SHAPES = (6, 2, 64), (14, 1, 32), (4, 2, 128), (3, 3, 80), (2, 1, 96), (2, 1, 256), (3, 1, 20)
_8B = partial(_attend, shape=(32, 8, 128))

CASES = (
    *(
        Case(
            "attention", "{} heads on {}, of {}".format(*shape), partial(_attend, shape=shape), _MIXED, HALVES
        )
        for shape in _SHAPES
    ),
    Case(
        "attention", "normed heads, 750 keys", partial(_attend, shape=(6, 2, 64), extras=True), _LONG, HALVES
    ),
    Case(
        "attention", "32 heads on 8, of 128", _8B, list(_history(*[{0: 512}] * 4, {0: 1})), HALVES, large=True
    ),
)
