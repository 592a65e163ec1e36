"""Cases for fused_norm."""

from rowsplit.ops.common.case import ROUNDING, Bench, Case, tokens
from rowsplit.ops.fused_norm import fused_norm
from rowsplit_partition.graph import Axis, Value


def _added(bench: Bench, width: int) -> tuple[Value, ...]:
    embed = Axis("embed", width)
    x, residual, gain = bench.input(embed, spread=1e5), bench.input(embed), bench.vector(Axis("one", 1))
    return (fused_norm(bench, x, bench.vector(embed), 1e-6, residual=residual, gain=gain),)


def _gated(bench: Bench) -> tuple[Value, ...]:
    axes = Axis("head", 7), Axis("head_dim", 80)
    x, gate = bench.input(*axes, spread=1e-3), bench.input(*axes)
    return (fused_norm(bench, x, bench.vector(axes[1]), 1e-6, gate=gate),)


CASES = (
    Case("fused_norm", "residual and gain", lambda bench: _added(bench, 2333), tokens(1, 40), ROUNDING),
    Case("fused_norm", "gated heads of 80", _gated, tokens(1, 9), ROUNDING),
    Case("fused_norm", "5376 wide", lambda bench: _added(bench, 5376), tokens(1, 512), ROUNDING, large=True),
)
