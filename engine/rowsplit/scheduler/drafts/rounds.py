"""Queues rounds, in which the device checks drafts, accepts them and makes the next ones by itself.

A run of rounds begins when no step is in flight, and no step is queued until its last round has been read.
Meanwhile the host knows only how far a sequence can have come, and takes pages as far as that. Close to a
reply's end that is too vague, so each round there waits for the answer to the one before it.
"""

from collections import deque
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rowsplit.scheduler.batcher import Batcher
from rowsplit.scheduler.drafts.round_lengths import FIRST_LENGTH
from rowsplit.scheduler.drafts.speculator import Speculator
from rowsplit.scheduler.sequence import SequenceState
from rowsplit.scheduler.step_times import StepTimes
from rowsplit.step import Guesses, Lane, Outcome, Round, Runner, Span, Start

_KEPT_STATES = 2
"""Slots for recurrent state that rounds leave to the prefix cache."""


@dataclass
class QueuedRound:
    """A round in flight. Its logits have a row for each sequence's latest token and checked drafts."""

    sequences: Sequence[SequenceState]
    checked: int
    drafts: int
    follows: bool
    """Whether it goes on from the round before as planned, and so took the time between their answers."""
    logits: Future[NDArray[np.float32]]
    outcomes: Future[list[Outcome]]


class Rounds:
    """The run of rounds that is under way on one runner, if any is."""

    def __init__(self, runner: Runner, batcher: Batcher, speculator: Speculator, times: StepTimes) -> None:
        self._runner, self._limits, self._times = runner, runner.limits, times
        self._batcher, self._pool, self._speculator = batcher, batcher.pool, speculator
        self.queued: deque[QueuedRound] = deque()
        self._cursors: dict[SequenceState, int] = {}
        """The sequences of the run."""
        self._drafts = 0
        """How many the latest round makes for each."""
        self._read_at = 0.0

    def suit(self, sequences: Collection[SequenceState]) -> bool:
        """Whether these are to be drafted for in rounds, if at all. Others need the host after every step."""
        return (
            self._limits.rounds
            and not self._batcher.is_pipelined
            and self._most_drafts(len(sequences)) > 0
            and all(each.samples_blind and not each.retries for each in sequences)
        )

    def length(self, sequences: Sequence[SequenceState]) -> int:
        """How many drafts would pay for each."""
        return self._speculator.round_length(sequences, self._most_drafts(len(sequences)), self._drafts)

    def queue_next(self) -> QueuedRound | None:
        """Call it only with no step in flight. If it gives None and `queued` is empty, the run is over."""
        self._batcher.begin_step()
        active = self._batcher.active
        if self._may_go_on() and active and all(each in self._cursors for each in active):
            queued = self._queue(active)
            if queued is not None:
                return queued
        if self.queued:
            return None
        self._end_run()
        if self._may_begin(active) and all(each.backlog == 1 and each.generated_tokens for each in active):
            queued = self._queue(active)
            if queued is not None:
                return queued
            self._end_run()
        return None

    def settle(self, round_: QueuedRound, now: float) -> float | None:
        """Once a round's tokens have been given out. Gives its seconds, if they are known."""
        for sequence, outcome in zip(round_.sequences, round_.outcomes.result(), strict=True):
            sequence.unread -= 1
            if sequence.table is not None:
                self._pool.move_on(sequence.table, sequence.queued, outcome.state)
                self._speculator.drafter.observe(sequence, round_.checked, len(outcome.tokens) - 1)
                if round_.drafts:
                    self._speculator.drafter.caught_up(sequence)
        seconds, self._read_at = now - self._read_at, now
        self._times.count_step()
        if not round_.follows:
            return None
        self._record(round_, seconds)
        return seconds

    def _may_begin(self, sequences: Sequence[SequenceState]) -> bool:
        return self.suit(sequences)

    def _may_go_on(self) -> bool:
        return self._drafts > 0

    def _counts(self, sequences: Sequence[SequenceState], unread: int) -> tuple[int, int]:
        """How many drafts the next round should check, and how many it should make."""
        return self._drafts, self.length(sequences)

    def _guesses(self, sequence: SequenceState, count: int) -> Sequence[int]:
        return ()

    def _record(self, round_: QueuedRound, seconds: float) -> None:
        self._speculator.round_lengths.add(len(round_.sequences), round_.checked, seconds)

    def _most_drafts(self, streams: int) -> int:
        limits = self._limits
        if not streams:
            return 0
        most = min(limits.draft_tokens, min(limits.step_outputs, limits.step_tokens) // streams - 1)
        if not limits.states:
            return most
        # The state after every token takes a slot. With few, it is better to read accepted tokens again.
        slots = (limits.states - _KEPT_STATES) // streams - 1
        return min(most, slots) if slots >= min(most, FIRST_LENGTH) else 0

    def _queue(self, sequences: list[SequenceState]) -> QueuedRound | None:
        unread = sum(each.checked + 1 for each in self.queued)
        wanted = self._counts(sequences, unread)
        checked, drafts = self._clipped(sequences, unread, *wanted)
        if (unread and (checked, drafts) != wanted) or not (checked or drafts):
            return None
        if not self._reserve(sequences, unread, checked, drafts):
            # With memory short, the drafts that are made already may still be worth checking.
            drafts = 0
            if unread or not checked or not self._reserve(sequences, 0, checked, 0):
                return None
        stops = {each: each.queued + unread + checked + 1 + drafts for each in sequences}
        if (draft_spans := self._speculator.drafter.round_spans(stops if drafts else {})) is None:
            return None
        lanes = [self._lane(each, stops[each], unread, checked, draft_spans.get(each)) for each in sequences]
        if copies := self._pool.copies:
            self._runner.copy_kv(list(copies))
            copies.clear()
        self._batcher.wait_for_tokens()
        follows = checked == wanted[0] and lanes[0].start is None
        read_logits = any(each.reads_logits for each in sequences)
        futures = self._runner.run_round(Round(lanes, checked, drafts), read_logits=read_logits)
        self.queued.append(QueuedRound(sequences, checked, drafts, follows, *futures))
        self._drafts = drafts
        return self.queued[-1]

    def _clipped(
        self, sequences: Sequence[SequenceState], unread: int, checked: int, drafts: int
    ) -> tuple[int, int]:
        """Counts that fit even if the rounds in flight add all of their `unread` tokens."""
        limits = self._limits
        # The last token of a reply is never fed.
        left = min(each.end - 2 - each.queued for each in sequences) - unread
        if limits.attention_limit:
            keys = max(each.queued for each in sequences) + unread + checked + 1
            left = min(left, limits.attention_limit // keys - 1)
        checked = max(min(checked, left), 0)
        tables = ((each.table, each.queued) for each in sequences if each.table is not None)
        room = min(min(table.most_pages * limits.page_tokens, limits.context) - at for table, at in tables)
        return checked, max(min(drafts, left - 1, room - unread - checked - 1), 0)

    def _reserve(self, sequences: Sequence[SequenceState], unread: int, checked: int, drafts: int) -> bool:
        """Take pages and slots, as far as that preempts nobody."""
        return all(
            each.table is not None
            and self._pool.reach(each.table, each.queued + unread + checked + 1 + drafts)
            and self._pool.trail(each.table, max(checked, drafts))
            for each in sequences
        )

    def _lane(
        self, sequence: SequenceState, stop: int, unread: int, checked: int, draft_span: Span | None
    ) -> Lane:
        table, pool, start, count = sequence.table, self._pool, None, checked + 1
        assert table is not None
        if sequence not in self._cursors:
            self._cursors[sequence] = len(self._cursors)
            start = Start(sequence.queued, sequence.tokens[-1], table.source)
        if sequence.request.reuse_prefix:
            pool.plan_snapshot(table, sequence.queued + unread, sequence.queued + unread + count)
        sequence.unread += 1
        return Lane(
            self._cursors[sequence],
            start,
            pool.span(table, [0] * count, stop - count, count, pool.trail_slots(table, checked)),
            draft_span,
            sequence.round_params(),
            table.planned,
            self._speculator.synthetic_accepts(checked),
            Guesses(sequence.queued + 1, self._guesses(sequence, unread + checked)),
        )

    def _end_run(self) -> None:
        self._batcher.end_rounds()
        self._cursors, self._drafts = {}, 0
