"""Cases for glu. Its fused forms are among matmul's."""

from typing import get_args

from rowsplit.ops.common.case import ROUNDING, Bench, Case, tokens
from rowsplit.ops.glu import Function, glu
from rowsplit_partition.graph import Axis, Value


def _gate(bench: Bench, width: int, spread: float) -> tuple[Value, ...]:
    ffn = Axis("ffn", width)
    return (glu(bench, bench.input(ffn, spread=spread), bench.input(ffn)),)


def _other_gates(bench: Bench) -> tuple[Value, ...]:
    ffn = Axis("ffn", 331)
    gate, up = bench.input(ffn, spread=5), bench.input(ffn, spread=5)
    return tuple(glu(bench, gate, up, function) for function in get_args(Function)[1:])


CASES = (
    Case("glu", "gelu, sigmoid and clamped", _other_gates, tokens(1, 5), ROUNDING),
    Case("glu", "331 wide", lambda bench: _gate(bench, 331, 3), tokens(1, 5, 40), ROUNDING),
    Case("glu", "gates that overflow exp", lambda bench: _gate(bench, 200, 500), tokens(2), ROUNDING),
    Case("glu", "14336 wide", lambda bench: _gate(bench, 14336, 3), tokens(1, 512), ROUNDING, large=True),
)
