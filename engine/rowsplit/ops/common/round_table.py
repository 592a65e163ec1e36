"""The int32 table of a round, from which the device writes the tables of the round's passes.

It begins with the drafts to check, the drafts to make, the base of the fence numbers and the lane count. Each
lane then has LANE_WORDS, and a word for each token that its check samples. The lanes' guesses come last. The
device fills in the outcomes, and the host reads the table back. round_table.cl has a lane as a struct.
"""

import struct
from array import array

import numpy as np

from rowsplit.ops.common.step_metadata import HEADER_WORDS, Table
from rowsplit.step import NO_STATE, Limits, Outcome, Round

ROUND, CURSORS = "round", "cursors"
LANE_WORDS = 12
_ACCEPTED, _STATE = 10, 11
_LANE = struct.Struct("<7iQi8x")
_GOES_ON = -1, 0, NO_STATE
CURSOR_WORDS = 10
"""Of a cursor, before its drafts."""


def round_bytes(limits: Limits) -> dict[str, int]:
    """The most that the table and the cursors take. A lane has two rows of logits at least."""
    lanes = limits.step_outputs // 2
    return {
        ROUND: 4 * (HEADER_WORDS + lanes * LANE_WORDS + 3 * limits.step_outputs),
        CURSORS: 4 * lanes * (CURSOR_WORDS + limits.draft_tokens),
    }


def round_table(round_: Round) -> Table:
    words = bytearray(struct.pack("<4i", round_.checked, round_.drafts, 0, len(round_.lanes)))
    guesses, first_guess = array("i"), HEADER_WORDS + len(round_.lanes) * (LANE_WORDS + round_.checked + 1)
    for lane in round_.lanes:
        start, accepts = lane.start or _GOES_ON, -1 if lane.accepts is None else lane.accepts
        guesses_at = first_guess + len(guesses) - lane.guesses.position
        words += _LANE.pack(lane.cursor, *start, accepts, *lane.snapshot, lane.params.noise, guesses_at)
        words += bytes(4 * (round_.checked + 1))
        guesses.extend(lane.guesses.tokens)
    return np.frombuffer(words + guesses.tobytes(), np.int32)


def outcomes(table: bytes) -> list[Outcome]:
    """From a table that the device has filled in."""
    words = memoryview(table).cast("i").tolist()
    pitch = LANE_WORDS + words[0] + 1
    return [
        Outcome(words[at + LANE_WORDS : at + LANE_WORDS + words[at + _ACCEPTED] + 1], words[at + _STATE])
        for at in range(HEADER_WORDS, HEADER_WORDS + words[3] * pitch, pitch)
    ]
