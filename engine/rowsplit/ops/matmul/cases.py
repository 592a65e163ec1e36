"""Cases for matmul and for all that fuses into it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from rowsplit.ops.add import add
from rowsplit.ops.common.case import F16_ROUNDING, INT8_ROUNDING, Case, CaseBuilder, tokens
from rowsplit.ops.glu import glu
from rowsplit.ops.matmul import matmul
from rowsplit.ops.rms_norm import rms_norm
from rowsplit.quant.formats import FORMATS
from rowsplit_partition.graph import Axis, Value


def _product(builder: CaseBuilder, x: Value, type_name: str, *rows: Axis, bias: bool = False) -> Value:
    y = matmul(builder, x, builder.matrix(type_name, rows, x.axes))
    return add(builder, builder.vector(*rows), y) if bias else y


def _normed(builder: CaseBuilder, x: Value) -> Value:
    return rms_norm(builder, x, builder.vector(*x.axes), 1e-5)


def _plain(
    builder: CaseBuilder, type_name: str, rows: int, columns: int, spread: float = 1
) -> tuple[Value, ...]:
    return (
        _product(builder, builder.input(Axis("in", columns), spread=spread), type_name, Axis("out", rows)),
    )


def _head(builder: CaseBuilder) -> tuple[Value, ...]:
    return (
        _product(
            builder, _normed(builder, builder.input(Axis("embed", 4096))), "Q6_K", Axis("vocab", 128256)
        ),
    )


def _qkv(
    builder: CaseBuilder,
    columns: int,
    heads: int,
    kv_heads: int,
    size: int,
    bias: bool,
    key_type: str = "Q4_K",
) -> tuple[Value, ...]:
    x = _normed(builder, builder.input(Axis("embed", columns), spread=1e5))
    head, head_dim = Axis("head", heads), Axis("head_dim", size)
    kv_head = Axis("kv_head", kv_heads, follows=head)
    parts = ("Q4_K", head), (key_type, kv_head), ("Q6_K", kv_head)
    products = [_product(builder, x, name, axis, head_dim, bias=bias) for name, axis in parts]
    # Copies, since a gather of each product as it is made would keep the three from fusing.
    return tuple(add(builder, builder.input(*y.axes), y) for y in products[::-1])


def _gated(builder: CaseBuilder, x: Value, type_name: str, rows: int, bias: bool = False) -> Value:
    x, ffn = _normed(builder, x), Axis("ffn", rows)
    return glu(
        builder,
        _product(builder, x, type_name, ffn, bias=bias),
        _product(builder, x, type_name, ffn, bias=bias),
    )


def _gate(
    builder: CaseBuilder, type_name: str, rows: int, columns: int, bias: bool = False
) -> tuple[Value, ...]:
    return (_gated(builder, builder.input(Axis("embed", columns)), type_name, rows, bias),)


def _residual(
    builder: CaseBuilder, type_name: str, rows: int, columns: int, bias: bool = False
) -> tuple[Value, ...]:
    embed = Axis("embed", rows)
    before = builder.input(embed)
    return (
        add(
            builder,
            before,
            _product(builder, builder.input(Axis("in", columns)), type_name, embed, bias=bias),
        ),
    )


def _block(builder: CaseBuilder, type_name: str, width: int, hidden: int) -> tuple[Value, ...]:
    x = builder.input(Axis("embed", width))
    return (add(builder, x, _product(builder, _gated(builder, x, type_name, hidden), type_name, *x.axes)),)


def _case(name: str, build: "partial[tuple[Value, ...]]", type_name: str, *, large: bool = False) -> Case:
    steps = tokens(1, 32, 512) if large else tokens(1, 3, 31, 33, 130)
    tolerance = INT8_ROUNDING if FORMATS[type_name].quantized else F16_ROUNDING
    return Case("matmul", name, build, steps, tolerance, type_name, large, summed=build.func is _block)


def _typed(
    name: str, build: Callable[..., tuple[Value, ...]], type_name: str, *, large: bool = False, **shape: int
) -> Case:
    return _case(name, partial(build, type_name=type_name, **shape), type_name, large=large)


def _awkward_columns(type_name: str) -> int:
    entry = FORMATS[type_name]
    return {8: 1280, 2: 1088, 1: 1120}[entry.block_groups] if entry.quantized else 1126


CASES = (
    *(_typed("203 rows", _plain, name, rows=203, columns=_awkward_columns(name)) for name in FORMATS),
    _typed("17 rows of one block, near 1e5", _plain, "Q8_0", rows=17, columns=32, spread=100_000),
    _typed("20003 rows", _plain, "Q8_0", rows=20003, columns=32),
    replace(
        _typed("several rounds of a few tokens", _gate, "Q4_0", rows=17003, columns=256), steps=tokens(1, 5)
    ),
    replace(
        _typed("9001 rows of whole chunks", _plain, "Q8_0", rows=9001, columns=256), steps=tokens(100, 300)
    ),
    _typed("whole chunks and residual", _residual, "F16", rows=200, columns=1152),
    _case(
        "norm, three types, biases",
        partial(_qkv, columns=512, heads=6, kv_heads=2, size=48, bias=True),
        "Q4_K",
    ),
    _case(
        "keys and values of one type",
        partial(_qkv, columns=256, heads=4, kv_heads=2, size=32, bias=False, key_type="Q6_K"),
        "Q6_K",
    ),
    _typed("norm and gate", _gate, "Q4_K", rows=331, columns=512),
    _typed("norm, biases and gate", _gate, "F16", rows=200, columns=70, bias=True),
    _typed("bias and residual", _residual, "Q6_K", rows=200, columns=4608, bias=True),
    replace(
        _typed("over the largest allocation", _residual, "F16", rows=4003, columns=1126, bias=True),
        max_allocation_bytes=4 << 20,
    ),
    _typed("a whole block, summed over sessions", _block, "F16", width=96, hidden=1280),
    replace(
        _typed("a block large enough for rings", _block, "Q4_0", width=1120, hidden=10240), steps=tokens(1)
    ),
    _case(
        "8B QKV", partial(_qkv, columns=4096, heads=32, kv_heads=8, size=128, bias=False), "Q4_K", large=True
    ),
    _typed("8B attention output", _residual, "Q4_K", rows=4096, columns=4096, large=True),
    _typed("8B gate and up", _gate, "Q4_K", rows=14336, columns=4096, large=True),
    *(_typed("8B down", _residual, name, rows=4096, columns=14336, large=True) for name in FORMATS),
    Case("matmul", "8B logits", _head, tokens(1, 32), INT8_ROUNDING, "Q6_K", large=True),
)
