"""Cases for delta_rule, over the same steps as conv's."""

from functools import partial

from rowsplit.ops.common.builder import Vector, vector
from rowsplit.ops.common.case import ROUNDING, Bench, Case
from rowsplit.ops.conv.cases import CARRIED, PREFILL_AND_DECODE
from rowsplit.ops.delta_rule import delta_rule
from rowsplit_partition.graph import Axis, Value


def _recur(bench: Bench, shape: tuple[int, int, int]) -> tuple[Value, ...]:
    heads, key_heads, size = shape
    head_dim, gate = Axis("head_dim", size), Axis("gate", heads)
    qk = bench.input(Axis("key_head", 2 * key_heads), head_dim)
    # A first token's answer is a multiple of query . key, so those lean one way and keep it away from zero.
    bench.inputs[qk] = lambda random, rows: random.normal(0.7, 0.6, (rows, qk.width)) * size**-0.5
    gates = bench.input(gate, spread=10), bench.input(gate, spread=2)
    rates = vector(bench.name("rates"), (gate,), Vector(literal=tuple(-(0.3**n) for n in range(heads))))
    v = bench.input(Axis("head", heads), head_dim)
    return (delta_rule(bench, qk, v, gates, (rates, bench.vector(gate))),)


def _name(shape: tuple[int, int, int]) -> str:
    return "{} heads on {}, of {}".format(*shape)


_9B = 32, 16, 128

CASES = (
    *(
        Case("delta_rule", _name(shape), partial(_recur, shape=shape), CARRIED, ROUNDING)
        for shape in ((6, 2, 32), (4, 4, 48), (3, 1, 128))
    ),
    Case("delta_rule", _name(_9B), partial(_recur, shape=_9B), PREFILL_AND_DECODE, ROUNDING, large=True),
)
