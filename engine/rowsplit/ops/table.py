"""Every op, by the name that its nodes carry."""

from collections.abc import Mapping

from rowsplit.ops import add, attention, embed, experts, glu, matmul, pick, rms_norm, rope, route, sample
from rowsplit.ops.common.op import Op

OPS: Mapping[str, Op] = {
    "add": add.OP,
    "attention": attention.OP,
    "embed": embed.OP,
    "experts": experts.OP,
    "glu": glu.OP,
    "matmul": matmul.OP,
    "pick": pick.OP,
    "rms_norm": rms_norm.OP,
    "rope": rope.OP,
    "route": route.OP,
    "sample": sample.OP,
}
