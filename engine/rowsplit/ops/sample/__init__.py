"""Draws a token from each row of logits, on the device. The token is stored as a float, which is exact."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rowsplit.ops.common.builder import SAMPLE, Builder, Vector, activation, vector
from rowsplit.ops.common.launch_context import SCALAR, LaunchContext, kernel, pitch
from rowsplit.ops.common.op import Call, Floats, Op
from rowsplit.ops.common.step_metadata import SAMPLING
from rowsplit.program import Argument, Launch
from rowsplit.step import NON_FINITE, SampleParams
from rowsplit_partition.graph import Axis, Signature, Value
from rowsplit_partition.plan import Task

_LEAST_BLOCK_TOKENS, _MOST_BLOCKS, _PART_TOKENS = 128, 2048, 8192


def sampled_tokens() -> Value:
    """The value that `sample` writes and the next step's `embed` reads."""
    return activation("sampled", (Axis("choice", 1),))


def sample(builder: Builder, logits: Value, sampled: Value, suppressed: Sequence[int] = ()) -> Value:
    """Begins the sample section. The `suppressed` tokens are never drawn."""
    builder.section = SAMPLE
    signature = Signature(alone="every session must go on from the same token")
    ids = vector("suppressed", (Axis("id", len(suppressed)),), Vector(literal=tuple(map(float, suppressed))))
    return builder.node("sample", (logits, ids) if suppressed else (logits,), sampled, signature)


def _mixed(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    bits = (bits ^ bits >> np.uint32(16)) * np.uint32(0x7FEB352D)
    bits = (bits ^ bits >> np.uint32(15)) * np.uint32(0x846CA68B)
    return bits ^ bits >> np.uint32(16)


def _draw(logits: Floats, draw: SampleParams) -> int:
    logits, tokens = logits.copy(), np.arange(len(logits), dtype=np.uint32)
    with np.errstate(invalid="ignore"):
        if draw.edits is not None:
            before, penalty = logits[draw.edits.tokens], draw.edits.penalty
            logits[draw.edits.tokens] = (
                np.where(before > 0, before / penalty, before * penalty) + draw.edits.bias
            )
        if draw.allowed is not None:
            logits[draw.allowed[tokens // 32] >> tokens % 32 & 1 == 0] -= np.inf
    if not np.isfinite(logits.max()):
        return NON_FINITE
    if draw.temperature == 0:
        return int(logits.argmax())

    chances = np.exp((logits - logits.max()) / draw.temperature)
    ranked = np.sort(chances)[::-1][: draw.top_k or None]
    enough = min(int(np.searchsorted(np.cumsum(ranked), draw.top_p * ranked.sum())), len(ranked) - 1)
    chances[chances < max(ranked[enough], draw.min_p)] = 0
    bits = _mixed(_mixed(tokens ^ np.uint32(draw.noise & 0xFFFF_FFFF)) + np.uint32(draw.noise >> 32))
    return int(np.argmax(chances / -np.log1p(-((bits >> 9) + 0.5) / 2**23)))


def _reference(call: Call) -> Floats:
    logits, *suppressed = call.inputs
    if suppressed:
        logits = logits + np.where(np.isin(np.arange(logits.shape[1]), suppressed[0]), -np.inf, 0)
    draws = [call.tables.draw(row, logits.shape[1]) for row in range(len(logits))]
    tokens = np.array([[np.nan if d is None else _draw(logits[d.logits_row], d)] for d in draws], float)
    return np.ma.masked_invalid(tokens) if None in draws else tokens


def _launches(ctx: LaunchContext, tasks: Sequence[Task]) -> list[Launch]:
    (task,) = tasks
    (logits, *suppressed), sampled = task.node.inputs, task.node.output
    files = (*SCALAR, "common/reduce.cl", "common/step_metadata.cl", "sample/sample.cl")
    # Blocks grow with a vocabulary beyond today's, so that a row's peaks always fit in local memory.
    block = _LEAST_BLOCK_TOKENS << ((logits.width - 1) // (_LEAST_BLOCK_TOKENS * _MOST_BLOCKS)).bit_length()
    part = max(block, _PART_TOKENS)
    parts, size = -(-logits.width // part), ctx.device.group_size(1024 if ctx.device.sm else 256)
    editing, choosing = (
        kernel(entry, *files, group_size=size, BLOCK=block, PART=part, MOST_BLOCKS=_MOST_BLOCKS)
        for entry in ("edit_logits", "sample")
    )
    arguments: tuple[Argument, ...] = (
        ctx.buffer_of[sampled],
        pitch(sampled),
        ctx.buffer_of[logits],
        pitch(logits),
        logits.width,
        *((ctx.buffer(task, suppressed[0]), suppressed[0].width) if suppressed else (None, 0)),
        ctx.scratch("logit peaks", 4 * ctx.rows * parts * part // block),
        SAMPLING,
    )
    return [
        ctx.launch(editing, (parts, ctx.rows), f"edit {logits.name}", *arguments),
        ctx.launch(choosing, (ctx.rows,), sampled.name, *arguments),
    ]


OP = Op(_reference, _launches)
