"""Cases for experts. The routing is given, so that no near tie can blur the comparison."""

from dataclasses import replace
from functools import partial

import numpy as np

from rowsplit.ops.add import add
from rowsplit.ops.common.builder import size_of
from rowsplit.ops.common.case import F16_ROUNDING, INT8_ROUNDING, Case, CaseBuilder, tokens
from rowsplit.ops.experts import experts_in, experts_out, hidden_axes
from rowsplit.ops.rms_norm import rms_norm
from rowsplit_partition.graph import Axis, Value


def _mixture(
    builder: CaseBuilder,
    type_name: str,
    shape: tuple[int, int, int, int],
    *,
    biased: bool = False,
    up_type: str = "",
) -> tuple[Value, ...]:
    experts, used, width, hidden_width = shape
    expert, embed, ffn = Axis("expert", experts), Axis("embed", width), hidden_axes(hidden_width)
    x, routing = builder.input(embed), builder.input(Axis("number_or_weight", 2), Axis("slot", used))

    def choose(random: np.random.Generator, rows: int) -> np.typing.NDArray[np.float64]:
        # Low numbers are favoured, so that some experts overflow a tile and some get nothing.
        numbers = np.argsort(random.random((rows, experts)) + np.arange(experts) / experts, axis=1)[:, :used]
        return np.concatenate([numbers, random.dirichlet(np.ones(used), rows)], axis=1)

    def stack(rows: tuple[Axis, ...], columns: tuple[Axis, ...], other_type: str = "") -> Value:
        flat = builder.matrix(other_type or type_name, (expert, *rows), columns)
        return replace(flat, source=replace(flat.source, stack_rows=size_of(rows)))

    def bias(rows: int) -> Value:
        return builder.vector(Axis("expert_row", experts * rows))

    builder.inputs[routing] = choose
    normed = rms_norm(builder, x, builder.vector(embed), 1e-5)
    biases = [bias(hidden_width), bias(hidden_width)] if biased else []
    hidden = experts_in(
        builder, normed, routing, (stack(ffn, (embed,)), stack(ffn, (embed,), up_type)), biases
    )
    return (
        add(
            builder,
            x,
            experts_out(builder, hidden, routing, stack((embed,), ffn), bias(width) if biased else None),
        ),
    )


_STEPS = tokens(1, 3, 130)
_BIASED = partial(_mixture, type_name="F16", shape=(5, 2, 200, 160), biased=True)
_30B = partial(_mixture, type_name="Q4_K", shape=(128, 8, 2048, 768))

CASES = (
    Case(
        "experts",
        "gate and up of two types",
        partial(_BIASED, type_name="Q8_0", up_type="Q4_0", shape=(5, 2, 96, 160)),
        _STEPS,
        INT8_ROUNDING,
        "Q8_0",
    ),
    Case("experts", "2 of 5, with biases", _BIASED, _STEPS, F16_ROUNDING, "F16"),
    Case("experts", "the same, summed over sessions", _BIASED, _STEPS, F16_ROUNDING, "F16", summed=True),
    Case(
        "experts",
        "2 of 5, of bytes",
        partial(_mixture, type_name="Q8_0", shape=(5, 2, 32, 32)),
        _STEPS,
        INT8_ROUNDING,
        "Q8_0",
    ),
    Case(
        "experts",
        "3 of 20",
        partial(_mixture, type_name="Q4_K", shape=(20, 3, 256, 256)),
        _STEPS,
        INT8_ROUNDING,
        "Q4_K",
    ),
    Case(
        "experts",
        "3 of 48, which a few tokens seldom share",
        partial(_mixture, type_name="Q5_0", shape=(48, 3, 96, 160), biased=True),
        tokens(1, 3),
        INT8_ROUNDING,
        "Q5_0",
    ),
    Case(
        "experts", "8 of 128, as in a 30B model", _30B, tokens(1, 32, 512), INT8_ROUNDING, "Q4_K", large=True
    ),
)
