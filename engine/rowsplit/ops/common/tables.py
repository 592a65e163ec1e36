"""The int32 tables that hold all that changes between steps, so that a recorded batch can be replayed.

Both begin with the token count, the output count, the base of the fence numbers and a spare word.
`step` goes on with an id and a position per token, each token's offset to its pages, the token of
each output, and the pages. `draws` goes on with DRAW_WORDS per row, and then their edits and masks.
tables.cl and sample.cl read them.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rowsplit.step import Draw, Edits, Limits, Span

STEP, DRAWS = "step", "draws"
PAGE_TOKENS = 32
HEADER_WORDS = 4
TOKEN_COUNT, OUTPUT_COUNT, FENCE_BASE = range(3)
DRAW_WORDS = 12
_DRAW = struct.Struct("<fiffQiii12x")

Table = NDArray[np.int32]


def table_bytes(limits: Limits) -> dict[str, int]:
    """The most that each table can hold."""
    pages = limits.step_outputs * -(-limits.context // PAGE_TOKENS)
    per_draw = DRAW_WORDS + 3 * limits.vocab + -(-limits.vocab // 32)
    return {
        STEP: 4 * (HEADER_WORDS + 3 * limits.step_tokens + limits.step_outputs + pages),
        DRAWS: 4 * (HEADER_WORDS + limits.step_outputs * per_draw),
    }


def step_table(spans: Sequence[Span]) -> Table:
    count, outputs = sum(len(span.tokens) for span in spans), sum(span.outputs for span in spans)
    page_counts = [-(-(span.position + len(span.tokens)) // PAGE_TOKENS) for span in spans]
    pages_at = HEADER_WORDS + 3 * count + outputs
    table = np.empty(pages_at + sum(page_counts), np.int32)
    ids: list[int] = []
    positions: list[int] = []
    offsets: list[int] = []
    output_tokens: list[int] = []
    for span, page_count in zip(spans, page_counts, strict=True):
        ids += span.tokens
        positions += range(span.position, span.position + len(span.tokens))
        offsets += [pages_at] * len(span.tokens)
        output_tokens += range(len(ids) - span.outputs, len(ids))
        table[pages_at : pages_at + page_count] = span.pages[:page_count]
        pages_at += page_count
    table[:HEADER_WORDS] = count, outputs, 0, 0
    body = table[HEADER_WORDS:]
    body[: 2 * count : 2], body[1 : 2 * count : 2] = ids, positions
    body[2 * count : 3 * count + outputs] = offsets + output_tokens
    return table


def draws_table(draws: Sequence[Draw]) -> Table:
    fixed, extra = [struct.pack("<4i", 0, len(draws), 0, 0)], []
    at = HEADER_WORDS + DRAW_WORDS * len(draws)
    for draw in draws:
        edits_at, edit_count, mask_at = at, 0, 0
        if draw.edits is not None:
            edit_count = len(draw.edits.tokens)
            extra += [draw.edits.tokens.tobytes(), draw.edits.penalty.tobytes(), draw.edits.bias.tobytes()]
            at += 3 * edit_count
        if draw.allowed is not None:
            mask_at = at
            extra.append(draw.allowed.tobytes())
            at += len(draw.allowed)
        min_p_nats = -math.log(draw.min_p) if draw.min_p > 0 else math.inf
        numbers = (min(draw.temperature, 1e30), min(draw.top_k, 2**31 - 1), draw.top_p, min_p_nats)
        fixed.append(_DRAW.pack(*numbers, draw.noise, edits_at, edit_count, mask_at))
    return np.frombuffer(bytearray(b"".join(fixed + extra)), np.int32)


@dataclass(frozen=True)
class Tables:
    """The tables as the NumPy references read them."""

    step: Table
    draws: Table

    @property
    def ids(self) -> Table:
        return self.step[HEADER_WORDS : HEADER_WORDS + 2 * self.step[TOKEN_COUNT] : 2]

    @property
    def positions(self) -> Table:
        return self.step[HEADER_WORDS + 1 : HEADER_WORDS + 2 * self.step[TOKEN_COUNT] : 2]

    @property
    def output_tokens(self) -> Table:
        return self.step[HEADER_WORDS + 3 * self.step[TOKEN_COUNT] :][: self.step[OUTPUT_COUNT]]

    def slots(self, token: int) -> NDArray[np.intp]:
        """The KV slot of every position of a token's sequence, up to its own."""
        pages = self.step[self.step[HEADER_WORDS + 2 * self.step[TOKEN_COUNT] + token] :]
        positions = np.arange(self.positions[token] + 1)
        return np.add(pages[positions // PAGE_TOKENS] * PAGE_TOKENS, positions % PAGE_TOKENS, dtype=np.intp)

    def draw(self, row: int, vocab: int) -> Draw:
        fields = _DRAW.unpack_from(self.draws.data, 4 * (HEADER_WORDS + DRAW_WORDS * row))
        temperature, top_k, top_p, min_p_nats, noise, edits_at, edit_count, mask_at = fields
        tokens, penalty, bias = self.draws[edits_at : edits_at + 3 * edit_count].reshape(3, edit_count)
        edits = Edits(tokens, penalty.view(np.float32), bias.view(np.float32))
        allowed = self.draws[mask_at : mask_at + -(-vocab // 32)].view(np.uint32) if mask_at else None
        return Draw(temperature, top_k, top_p, math.exp(-min_p_nats), noise, edits, allowed)
