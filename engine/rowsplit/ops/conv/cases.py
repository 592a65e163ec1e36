"""Cases for conv, over steps that carry state on, take snapshots of it and start from those."""

from functools import partial

from rowsplit.ops.common.case import ROUNDING, Case, CaseBuilder, CaseStep
from rowsplit.ops.conv import conv
from rowsplit.step import NO_STATE, Span, StateSlots
from rowsplit_partition.graph import Axis, Value


def _step(*spans: tuple[int, StateSlots]) -> CaseStep:
    return CaseStep(
        [Span([0] * count, 0, [0] * 16, 0, state_slots=state_slots) for count, state_slots in spans]
    )


CARRIED = (
    _step((1, StateSlots(NO_STATE, 2))),
    _step((2, StateSlots(2, 2, 0, 1)), (45, StateSlots(NO_STATE, 1, 3, 32))),
    _step(
        (1, StateSlots(1, 1)),
        (5, StateSlots(3, 4)),
        (19, StateSlots(3, 5, 6, 19)),
        (3, StateSlots(0, 7)),
        (1, StateSlots(2, 2)),
    ),
    _step((1, StateSlots(6, 6))),
    _step((1, StateSlots(4, 4)), (1, StateSlots(5, 5)), (4, StateSlots(NO_STATE, 1))),
    _step((5, StateSlots(1, 1, 7, 1, (0, 6, 3))), (2, StateSlots(4, 2, 5, 1))),
    _step(*((1, StateSlots(slot, slot)) for slot in range(8))),
)
PREFILL_AND_DECODE = _step((512, StateSlots(NO_STATE, 0))), _step((1, StateSlots(0, 0)))


def _conv(builder: CaseBuilder, heads: int, size: int, taps: int = 4, dilation: int = 1) -> tuple[Value, ...]:
    axes = Axis("head", heads), Axis("head_dim", size)
    x, weights = builder.input(*axes), builder.vector(*axes, Axis("tap", taps))
    return conv(builder, x, weights, dilation=dilation), conv(builder, x, weights, unit_heads=True)


CASES = (
    Case("conv", "5 heads of 32", partial(_conv, heads=5, size=32), CARRIED, ROUNDING),
    Case(
        "conv", "2 taps, heads of 48", partial(_conv, heads=6, size=48, taps=2, dilation=3), CARRIED, ROUNDING
    ),
    Case("conv", "2 heads of 600", partial(_conv, heads=2, size=600), CARRIED, ROUNDING),
    Case(
        "conv",
        "32 heads of 128",
        partial(_conv, heads=32, size=128),
        PREFILL_AND_DECODE,
        ROUNDING,
        large=True,
    ),
)
