"""Cases for experts. The routing is given, so that no near tie can blur the comparison."""

from dataclasses import replace
from functools import partial

import numpy as np

from rowsplit.ops.add import add
from rowsplit.ops.common.builder import size_of
from rowsplit.ops.common.case import BYTES, HALVES, Bench, Case, tokens
from rowsplit.ops.experts import experts_in, experts_out, hidden_axes
from rowsplit.ops.rms_norm import rms_norm
from rowsplit_partition.graph import Axis, Value


def _mixture(
    bench: Bench, type_name: str, shape: tuple[int, int, int, int], *, biased: bool = False
) -> tuple[Value, ...]:
    experts, used, width, hidden_width = shape
    expert, embed, ffn = Axis("expert", experts), Axis("embed", width), hidden_axes(hidden_width)
    x, routing = bench.input(embed), bench.input(Axis("number_or_weight", 2), Axis("slot", used))

    def choose(random: np.random.Generator, rows: int) -> np.typing.NDArray[np.float64]:
        # Low numbers are favoured, so that some experts overflow a tile and some get nothing.
        numbers = np.argsort(random.random((rows, experts)) + np.arange(experts) / experts, axis=1)[:, :used]
        return np.concatenate([numbers, random.dirichlet(np.ones(used), rows)], axis=1)

    def stack(rows: tuple[Axis, ...], columns: tuple[Axis, ...]) -> Value:
        flat = bench.matrix(type_name, (expert, *rows), columns)
        return replace(flat, source=replace(flat.source, stack_rows=size_of(rows)))

    def bias(rows: int) -> Value:
        return bench.vector(Axis("expert_row", experts * rows))

    bench.inputs[routing] = choose
    normed = rms_norm(bench, x, bench.vector(embed), 1e-5)
    biases = [bias(hidden_width), bias(hidden_width)] if biased else []
    hidden = experts_in(bench, normed, routing, (stack(ffn, (embed,)), stack(ffn, (embed,))), biases)
    return (
        add(
            bench,
            x,
            experts_out(bench, hidden, routing, stack((embed,), ffn), bias(width) if biased else None),
        ),
    )


_STEPS = tokens(1, 3, 130)
_BIASED = partial(_mixture, type_name="F16", shape=(5, 2, 200, 160), biased=True)
_30B = partial(_mixture, type_name="Q4_K", shape=(128, 8, 2048, 768))

CASES = (
    Case("experts", "2 of 5, with biases", _BIASED, _STEPS, HALVES, "F16"),
    Case("experts", "the same, summed over sessions", _BIASED, _STEPS, HALVES, "F16", summed=True),
    Case(
        "experts",
        "3 of 20",
        partial(_mixture, type_name="Q4_K", shape=(20, 3, 256, 256)),
        _STEPS,
        BYTES,
        "Q4_K",
    ),
    Case("experts", "8 of 128, as in a 30B model", _30B, tokens(1, 32, 512), BYTES, "Q4_K", large=True),
)
