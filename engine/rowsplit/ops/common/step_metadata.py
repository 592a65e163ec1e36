"""The int32 tables that hold all that changes between steps, so that a recorded batch can be replayed.

Both begin with the token count, the output count, the base of the fence numbers and the span count.
`step` goes on with an id and a position per token, each token's offset to its span's pages, the token of
each output, each span's offset to its pages, and for each span the slots of its snapshots (the last one
first), SPAN_WORDS, its pages and its window's pages.
`sampling` goes on with SAMPLING_WORDS per row, and then their edits and masks. step_metadata.cl and
sample.cl read them.
"""

import math
import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowsplit.step import NO_STATE, Edits, Limits, SampleParams, Span, StateSlots

STEP, SAMPLING = "step", "sampling"
HALF_STEPS = ("first_half", "second_half")
"""Tables like `step`, and as large, which the device makes of it where a step runs in two halves."""
PAGE_TOKENS = 32
HEADER_WORDS = 4
TOKEN_COUNT, OUTPUT_COUNT, FENCE_BASE, SPAN_COUNT = range(4)
SPAN_WORDS = 7
"""The first token, the token count, the source, the target, the count of snapshots, the tokens in the first
of them, and the offset from the pages to the window's pages."""
SAMPLING_WORDS = 12
_SAMPLE_PARAMS = struct.Struct("<fiffQiiii8x")
_KEEPS_ITS_TOKEN = _SAMPLE_PARAMS.pack(0, 0, 0, 0, 0, 0, 0, 0, -1)

Table = NDArray[np.int32]


def table_bytes(limits: Limits) -> dict[str, int]:
    """The most that each table can hold."""
    # A span has one snapshot at most, or else one for each of its rows of logits.
    per_span = 2 + SPAN_WORDS + (2 if limits.window else 1) * -(-limits.context // PAGE_TOKENS)
    # The rows of a sequence's drafts share its edits and its mask.
    edit_words = limits.most_sequences * (3 * limits.vocab + -(-limits.vocab // 32))
    return {
        STEP: 4 * (HEADER_WORDS + 3 * limits.step_tokens + limits.step_outputs * (1 + per_span)),
        SAMPLING: 4 * (HEADER_WORDS + limits.step_outputs * SAMPLING_WORDS + edit_words),
    }


def step_table(spans: Sequence[Span]) -> Table:
    count, outputs = sum(len(span.tokens) for span in spans), sum(span.outputs for span in spans)
    first = HEADER_WORDS + 3 * count + outputs + len(spans)
    ids: list[int] = []
    positions: list[int] = []
    offsets: list[int] = []
    output_tokens: list[int] = []
    span_offsets: list[int] = []
    rest = array("i")
    for span in spans:
        length, slots, windows, done = len(span.tokens), span.state_slots, span.window_pages, len(offsets)
        pages = -(-(span.position + length) // PAGE_TOKENS)
        snapshots = (*slots.later[::-1], slots.snapshot) if slots.snapshot_tokens else ()
        kept = slots.source, slots.target, len(snapshots), slots.snapshot_tokens
        rest.extend((*snapshots, done, length, *kept, 0 if windows is None else pages))
        span_offsets.append(first + len(rest))
        _append(rest, span.pages[:pages])
        if windows is not None:
            _append(rest, windows[:pages])
        ids += span.tokens
        positions += range(span.position, span.position + length)
        offsets += span_offsets[-1:] * length
        output_tokens += range(done + length - span.outputs, done + length)
    rows = [0] * (2 * count)
    rows[::2], rows[1::2] = ids, positions
    words = array("i", [count, outputs, 0, len(spans), *rows, *offsets, *output_tokens, *span_offsets])
    return np.frombuffer(words + rest, np.int32)


def _append(words: "array[int]", more: Sequence[int]) -> None:
    if isinstance(more, memoryview):
        words.frombytes(more.tobytes())
    else:
        words.extend(more)


def sampling_table(sample_params: Sequence[SampleParams | None]) -> Table:
    fixed, extra = [struct.pack("<4i", 0, len(sample_params), 0, 0)], bytearray()
    offsets: dict[int, int] = {}

    def stored(owner: object, *arrays: NDArray[Any]) -> int:
        """The word at which these arrays lie. Rows that have the same `owner` share them."""
        if id(owner) not in offsets:
            offsets[id(owner)] = HEADER_WORDS + SAMPLING_WORDS * len(sample_params) + len(extra) // 4
            extra.extend(b"".join(array.tobytes() for array in arrays))
        return offsets[id(owner)]

    for row, params in enumerate(sample_params):
        if params is None:
            fixed.append(_KEEPS_ITS_TOKEN)
            continue
        logits_row = row if params.logits_row is None else params.logits_row
        edits, edits_at, edit_count = params.edits, 0, 0
        if edits is not None:
            edits_at, edit_count = stored(edits, edits.tokens, edits.penalty, edits.bias), len(edits.tokens)
        mask_at = 0 if params.allowed is None else stored(params.allowed, params.allowed)
        min_p_nats = -math.log(params.min_p) if params.min_p > 0 else math.inf
        numbers = (min(params.temperature, 1e30), min(params.top_k, 2**31 - 1), params.top_p, min_p_nats)
        fixed.append(_SAMPLE_PARAMS.pack(*numbers, params.noise, edits_at, edit_count, mask_at, logits_row))
    return np.frombuffer(bytearray(b"".join([*fixed, extra])), np.int32)


@dataclass(frozen=True)
class StepMetadata:
    """The tables as the NumPy references read them."""

    step: Table
    sample_params: Table

    @property
    def ids(self) -> Table:
        return self.step[HEADER_WORDS : HEADER_WORDS + 2 * self.step[TOKEN_COUNT] : 2]

    @property
    def positions(self) -> Table:
        return self.step[HEADER_WORDS + 1 : HEADER_WORDS + 2 * self.step[TOKEN_COUNT] : 2]

    @property
    def output_tokens(self) -> Table:
        return self.step[HEADER_WORDS + 3 * self.step[TOKEN_COUNT] :][: self.step[OUTPUT_COUNT]]

    @property
    def spans(self) -> list[tuple[range, StateSlots]]:
        """The tokens of each span, and its slots."""
        offsets = self.step[HEADER_WORDS + 3 * self.step[TOKEN_COUNT] + self.step[OUTPUT_COUNT] :]
        found = []
        for at in offsets[: self.step[SPAN_COUNT]] - SPAN_WORDS:
            first, count, source, target, snapshots, tokens, _ = self.step[at : at + SPAN_WORDS].tolist()
            snapshot, *later = self.step[at - snapshots : at][::-1].tolist() or [NO_STATE]
            found.append(
                (range(first, first + count), StateSlots(source, target, snapshot, tokens, (*later,)))
            )
        return found

    def slots(self, token: int, window: int = 0, held: range = range(PAGE_TOKENS)) -> NDArray[np.intp]:
        """The KV slot of every position that a token sees, up to its own. Pages hold their `held` tokens."""
        at, stop = self.step[HEADER_WORDS + 2 * self.step[TOKEN_COUNT] + token], self.positions[token] + 1
        pages = self.step[at + (self.step[at - 1] if window else 0) :]
        positions = np.arange(max(0, stop - window) if window else 0, stop)
        positions = positions[np.isin(positions % PAGE_TOKENS, held)]
        in_page = (positions % PAGE_TOKENS - held.start) // held.step
        return np.asarray(pages[positions // PAGE_TOKENS] * len(held) + in_page, np.intp)

    def draw(self, row: int, vocab: int) -> SampleParams | None:
        fields = _SAMPLE_PARAMS.unpack_from(
            self.sample_params.data, 4 * (HEADER_WORDS + SAMPLING_WORDS * row)
        )
        temperature, top_k, top_p, min_p_nats, noise, edits_at, edit_count, mask_at, logits_row = fields
        if logits_row < 0:
            return None
        tokens, penalty, bias = self.sample_params[edits_at : edits_at + 3 * edit_count].reshape(
            3, edit_count
        )
        edits = Edits(tokens, penalty.view(np.float32), bias.view(np.float32))
        allowed = self.sample_params[mask_at : mask_at + -(-vocab // 32)].view(np.uint32) if mask_at else None
        return SampleParams(
            temperature, top_k, top_p, math.exp(-min_p_nats), noise, edits, allowed, logits_row
        )
