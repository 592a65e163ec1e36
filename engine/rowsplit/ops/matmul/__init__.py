"""Multiplies each token by a matrix that stays in its file type."""

from collections.abc import Callable, Sequence
from math import gcd

import numpy as np

from rowsplit.device import Device
from rowsplit.ops.common.builder import Builder, size_of
from rowsplit.ops.common.launch_context import LaunchContext
from rowsplit.ops.common.op import Call, Floats, Op
from rowsplit.ops.matmul import cpu, gemm_int8, gemm_portable, gemm_ring, gemv
from rowsplit.ops.matmul.common.problem import MatmulProblem
from rowsplit.ops.matmul.gemm_mma import sm80, sm90
from rowsplit.program import Launch
from rowsplit.quant.formats import TILE_ROWS
from rowsplit.step import Limits
from rowsplit_partition.graph import Node, Signature, Value
from rowsplit_partition.plan import Task

_Variant = Callable[[LaunchContext, MatmulProblem], list[Launch]]

_FLOAT_GEMMS = (sm90.launches, sm80.launches, gemm_portable.launches)
_SMALL_MATRIX_ROWS, _FEW_TOKENS = 512, 8


def matmul(builder: Builder, x: Value, weight: Value, name: str | None = None) -> Value:
    rows = weight.axes[: weight.source.row_axes]
    block = weight.source.format.block_weights
    signature = Signature(
        free=rows[0],
        free_granule=TILE_ROWS // gcd(TILE_ROWS, size_of(rows[1:])),
        summed=x.axes[0],
        summed_granule=block // gcd(block, size_of(x.axes[1:])),
    )
    return builder.node("matmul", (x, weight), rows, signature, name)


def _reference(call: Call) -> Floats:
    x, weight = call.inputs
    return np.tensordot(x, weight, (range(1, x.ndim), range(weight.ndim - x.ndim + 1, weight.ndim)))


def _is_sparse(problem: MatmulProblem) -> bool:
    """Whether a step's few tokens seldom share an expert, so that each may as well be a GEMV."""
    rows, routing = problem.ctx.rows, problem.routing
    if routing is None or routing.head_pitches:
        return False
    return rows <= _FEW_TOKENS and 2 * rows * routing.used <= routing.experts


def _variants(ctx: LaunchContext, problem: MatmulProblem) -> tuple[_Variant, ...]:
    """Best first. Each gives no launches where it does not apply; the last applies everywhere.

    To be deterministic, a matrix keeps to one arithmetic in every bucket: that of the GEMV, which the 8-bit
    GEMMs share, or that of a float GEMM, which Hopper's ring shares.
    """
    deterministic = ctx.limits.deterministic
    if ctx.device.kind == "cpu":
        return (cpu.launches,)
    if not gemv.fits(ctx.device, problem.formats[0], len(problem.columns), gated=problem.gated):
        return _FLOAT_GEMMS
    if problem.formats[0].quantized:
        takes_ring = problem.routing is None and gemm_ring.serves(ctx.device, len(problem.columns))
        if deterministic and takes_ring:
            return gemm_ring.launches, *_FLOAT_GEMMS
        if ctx.rows == 1 or _is_sparse(problem):
            return (gemv.launches,)
        if ctx.rows <= _FEW_TOKENS and takes_ring:
            return gemm_ring.launches, gemm_int8.launches, *_FLOAT_GEMMS
        if deterministic:
            return gemm_int8.launches, gemv.launches
        return (
            (gemm_int8.launches, *_FLOAT_GEMMS) if gemm_int8.is_best(ctx.device, ctx.rows) else _FLOAT_GEMMS
        )
    # Such as a router, which takes less time than packing its activations would.
    is_small = problem.routing is None and sum(p.all_rows for p in problem.parts) <= _SMALL_MATRIX_ROWS
    if deterministic:
        return (gemv.launches,) if is_small else _FLOAT_GEMMS
    return (gemv.launches,) if ctx.rows <= (_FEW_TOKENS if is_small else 1) else _FLOAT_GEMMS


def activation_bits(device: Device, limits: Limits, rows: int, node: Node) -> int:
    """To how many bits a node's kernels are sure to round its first input: 8 or 16 on NVIDIA, else 32."""
    if node.op not in ("matmul", "experts") or device.sm < 75 or not node.held[0].source.format.quantized:
        return 32
    if not gemv.fits(device, node.held[0].source.format, node.inputs[0].width, gated=True):
        return 32
    if limits.deterministic and node.op == "matmul" and gemm_ring.serves(device, node.inputs[0].width):
        return 16
    if limits.deterministic or gemm_int8.is_best(device, rows):
        return 8
    # The hidden units of a token's experts share a row, and are scaled apart.
    return 16 if node.op == "matmul" else 32


def is_gemv(problem: MatmulProblem) -> bool:
    return _variants(problem.ctx, problem)[0] is gemv.launches


def multiply(problem: MatmulProblem) -> list[Launch]:
    ctx, variants = problem.ctx, _variants(problem.ctx, problem)
    if ctx.device.kind == "gpu" and ctx.only_guesses and problem.parts[0].all_rows == ctx.limits.vocab:
        variants = (gemv.screened_launches, *variants)
    return next(found for variant in variants if (found := variant(ctx, problem)))


def _launches(ctx: LaunchContext, tasks: Sequence[Task]) -> list[Launch]:
    return [launch for problem in MatmulProblem.all_of(ctx, tasks) for launch in multiply(problem)]


OP = Op(_reference, _launches)
