"""Cases for add."""

from rowsplit.ops.add import add
from rowsplit.ops.common.case import ROUNDING, Bench, Case, tokens
from rowsplit_partition.graph import Axis, Value


def _adds(bench: Bench, width: int) -> tuple[Value, ...]:
    embed = Axis("embed", width)
    x = bench.input(embed, spread=1e5)
    return add(bench, bench.input(embed), x), add(bench, bench.vector(embed), x)


CASES = (
    Case("add", "residual and bias, 203 wide", lambda bench: _adds(bench, 203), tokens(1, 5, 40), ROUNDING),
    Case("add", "narrower than a cacheline", lambda bench: _adds(bench, 7), tokens(1, 3), ROUNDING),
    Case("add", "4096 wide", lambda bench: _adds(bench, 4096), tokens(1, 512), ROUNDING, large=True),
)
