"""Keeps one runner's queue full, and turns the steps that it finishes into events.

A forward pass is queued before the one ahead of it is read, with `sampled` in place of the unread tokens, so
the device never waits for the host. Penalties and masks need those tokens themselves; for them only the
sampling is put off, and it is prepared while its forward pass runs. Nothing blocks.

The step after one that checks drafts depends on how many are accepted. In rounds the device works that out,
so they are queued ahead too. Otherwise that step waits, and the drafter's first pass is queued instead.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import perf_counter
from typing import Protocol, get_args

import numpy as np
from numpy.typing import NDArray

from rowsplit.errors import RowsplitError
from rowsplit.scheduler.batcher import Batch, Batcher
from rowsplit.scheduler.drafts.drafter import Proposal
from rowsplit.scheduler.drafts.ngram_rounds import NgramRounds
from rowsplit.scheduler.drafts.rounds import QueuedRound, Rounds
from rowsplit.scheduler.drafts.speculator import Speculator
from rowsplit.scheduler.request import Logits, Logprobs, PromptScores, Reason, Token
from rowsplit.scheduler.sequence import SequenceState
from rowsplit.scheduler.step_times import StepTimes
from rowsplit.step import NON_FINITE, Runner, SampleParams

_HOST_PAUSE_SECONDS = 0.006
"""The pause that the queue should outlast: another Python thread may keep the interpreter for 5 ms."""

_LONG_STEP_SECONDS = 0.1
"""Beside a chunk this long the host's pause is nothing, and a second one queued would delay a newcomer."""

_PROBATION = 8
"""Progress, in tokens, that clears a sequence of the device failures that it was part of."""

_NON_FINITE_REMEDY = "check the model file, and the driver with `rowsplit test-ops`"


class Finish(Protocol):
    """Ends a sequence."""

    def __call__(self, sequence: SequenceState, reason: Reason, error: Exception | None = None) -> None: ...


@dataclass
class Statistics:
    """Counters that outlive a runner, then gauges. Read with no lock, they may be a step apart."""

    steps: int = 0
    computed_tokens: int = 0
    """Tokens that went through the model, recomputed ones included."""
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    prompt_tokens: int = 0
    """Of finished requests, as is `cached_tokens`."""
    cached_tokens: int = 0
    finished: dict[Reason, int] = field(default_factory=lambda: dict.fromkeys(get_args(Reason), 0))
    preemptions: int = 0
    recoveries: int = 0
    waiting: int = 0
    running: int = 0
    pages: int = 0
    pages_held: int = 0
    pages_cached: int = 0
    """Held by no request, and kept for their prefix until the room is needed."""
    pages_on_host: int = 0


@dataclass
class _Drafting:
    """A batch's drafts, and the time that they took."""

    proposal: Proposal
    began: float
    ended: float | None = None


@dataclass
class _QueuedStep:
    batch: Batch
    drafting: _Drafting | None
    logits: Future[NDArray[np.float32]]
    accepted: dict[SequenceState, int]
    """The sequences that still await a token, and how many of their drafts have been accepted so far."""
    tokens: Future[NDArray[np.int32]] | None = None
    hidden: Future[NDArray[np.float32]] | None = None
    drafts_next: bool | None = None
    """Whether the step after it is meant to have drafts. None until the drafter has been told."""

    @property
    def awaits_sampling(self) -> bool:
        return self.tokens is None and bool(self.accepted)

    @property
    def samples_again(self) -> bool:
        """The mask and the penalties after a draft are known only once that draft has been accepted."""
        return any(sequence.needs_history and sequence in self.accepted for sequence in self.batch.drafts)

    @property
    def done(self) -> bool:
        if self.drafting is not None and self.drafting.ended is None:
            return False
        return all(part is None or part.done() for part in (self.logits, self.tokens, self.hidden))


class StepQueue:
    """The steps that are in flight on one runner."""

    def __init__(
        self,
        runner: Runner,
        totals: Statistics,
        finish: Finish,
        wake: Callable[[object], None],
        most_ahead: int,
        synthetic_acceptance: float | None = None,
    ) -> None:
        self.runner = runner
        self._times = StepTimes()
        self.batcher = Batcher(runner.limits, self._times)
        self._speculator = Speculator(runner, self._times, synthetic_acceptance)
        kind = Rounds if runner.limits.head or runner.draft else NgramRounds
        self._rounds = kind(runner, self.batcher, self._speculator, self._times)
        self._totals = totals
        self._finish = finish
        self._wake = wake
        self._most_ahead = most_ahead
        self._steps: deque[_QueuedStep] = deque()
        self._next: Batch | None = None
        """Made, and not yet queued."""
        self._drafting: _Drafting | None = None
        """What that batch waits for."""
        self._step_seconds = _HOST_PAUSE_SECONDS
        self._busy_since = 0.0
        self._awaited = False
        """Whether the queue was left to drain behind the step that ended last."""

    def sequences_in_flight(self) -> set[SequenceState]:
        batches = [step.batch for step in self._steps] + ([self._next] if self._next else [])
        in_rounds = {sequence for round_ in self._rounds.queued for sequence in round_.sequences}
        return in_rounds | {sequence for batch in batches for sequence in batch.spans}

    def advance(self) -> None:
        """Do all that can be done now. `wake` is called when there is more. Raises DeviceError."""
        steps, rounds = self._steps, self._rounds.queued
        if not steps:
            self._busy_since = perf_counter()
        while rounds and rounds[0].outcomes.done():
            self._read_round(rounds[0])
            rounds.popleft()
        while steps and steps[0].done and not steps[0].awaits_sampling:
            self._read(steps[0])
            if not steps[0].accepted:
                self._follow(steps[0])
                self._retire(steps.popleft())
        if self.runner.limits.rounds and not steps and self._next is None:
            while len(rounds) <= self._ahead and (queued := self._rounds.queue_next()):
                queued.outcomes.add_done_callback(self._wake)
            if rounds:
                return
        while True:
            if steps and steps[-1].awaits_sampling:
                if any(sequence.needs_history and sequence.unread > 1 for sequence in steps[-1].accepted):
                    return
                self._sample(steps[-1])
            if steps and not steps[-1].samples_again:
                self._follow(steps[-1])
            if self._next is None and self._has_room():
                self._next = self.batcher.next_batch()
                self._drafting = None if self._next is None else self._begin_drafts(self._next)
            if self._next is None:
                return
            if self._drafting is not None:
                proposal = self._drafting.proposal
                if proposal.stand_ins is None and not proposal.tokens.done():
                    return
                self.batcher.add_drafts(self._next, proposal.stand_ins or proposal.tokens.result())
            self._forward(self._next, self._drafting)
            self._next = None

    def _has_room(self) -> bool:
        """Whether another step should be queued behind those that are."""
        steps, batcher = self._steps, self.batcher
        if not steps:
            return True
        last, stages = steps[-1].batch, batcher.limits.stages
        if steps[-1].samples_again:
            return False
        if last.prompt_tokens and (self._times.prompt.near(last.prompt_tokens) or 0) > _LONG_STEP_SECONDS:
            return len(steps) < stages
        if batcher.is_pipelined:
            return len(steps) < batcher.limits.decode_batches + (not last.rows)
        # Chunks that sample nothing are never wasted, and it takes one to keep each layer group busy.
        if len(steps) <= stages and not last.rows:
            return True
        return len(steps) <= self._ahead and not last.drafts and not steps[-1].drafts_next

    @property
    def _ahead(self) -> int:
        """Steps queued beyond a stop token are wasted, so the queue is deep only while they are short."""
        return min(self._most_ahead, 1 + int(_HOST_PAUSE_SECONDS / max(self._step_seconds, 1e-6)))

    def _follow(self, step: _QueuedStep) -> None:
        """A draft starts from the latest token, so the queue is left to drain when one would pay."""
        if step.drafts_next is None:
            batcher = self.batcher
            may_draft = batcher.limits.draft_tokens and len(step.batch.spans) < batcher.limits.step_outputs
            active = batcher.active if may_draft and step.batch.sample_rows else []
            in_rounds = self._rounds.suit(active)
            step.drafts_next = all(map(batcher.is_decoding, active)) and bool(
                self._rounds.length(active) if in_rounds else self._speculator.is_worth_a_wait(active)
            )
            if step.drafts_next:
                batcher.wait_for_tokens()
            self._speculator.drafter.follow(step.batch, drafts_next=step.drafts_next and not in_rounds)

    def _begin_drafts(self, batch: Batch) -> _Drafting | None:
        if (
            not self.runner.limits.draft_tokens
            or batch.prompt_tokens
            or any(sequence.backlog for sequence in batch.spans)
            or self._rounds.suit(batch.spans)
        ):
            return None
        lengths = self.batcher.reserve_drafts(batch, self._speculator.lengths(batch.spans, batch.tokens))
        if not lengths:
            return None
        began = perf_counter() if self._steps else self._busy_since
        drafting = _Drafting(proposal := self._speculator.draft(lengths), began)

        def end(_: object) -> None:
            drafting.ended = perf_counter()
            self._wake(None)

        if proposal.tokens.done() and not proposal.passes:
            # The host's own time then counts as a part of the step.
            drafting.ended = began
        else:
            proposal.tokens.add_done_callback(end)
        return drafting

    def _forward(self, batch: Batch, drafting: _Drafting | None) -> None:
        if copies := self.batcher.pool.copies:
            # If it fails, so does the step after it.
            self.runner.copy_kv(list(copies))
            copies.clear()
        readers = [sequence for sequence, span in batch.spans.items() if span.outputs]
        spans = list(batch.spans.values())
        # A mask is worked out while its forward pass runs.
        at_once = bool(batch.sample_rows) and not any(each.needs_history for each in readers)
        read_logits = any(each.reads_logits for each in readers)
        logits = self.runner.forward(spans, read_logits=read_logits, sampled_next=at_once)
        step = _QueuedStep(batch, drafting, logits, dict.fromkeys(batch.sample_rows, 0))
        if any(each.reads_hidden for each in readers):
            step.hidden = self.runner.hidden_states(batch.rows)
            step.hidden.add_done_callback(self._wake)
        self._steps.append(step)
        if not batch.sample_rows:
            step.logits.add_done_callback(self._wake)

    def _sample(self, step: _QueuedStep) -> None:
        batch = step.batch
        sample_params: list[SampleParams | None] = [None] * batch.rows
        for sequence, accepted in step.accepted.items():
            if sequence.done:
                continue
            row, span = batch.sample_rows[sequence], batch.spans[sequence]
            try:
                if sequence not in batch.drafts:
                    sample_params[row] = sequence.sample_params(span.position + len(span.tokens))
                    continue
                positions = batch.sampled_positions(sequence)
                for ahead in [accepted] if sequence.needs_history else range(len(positions)):
                    sample_params[row + ahead] = sequence.sample_params(positions[ahead])
            except Exception as error:
                self._finish(sequence, "error", error)
        step.tokens = self.runner.sample(sample_params, feed_back=batch.feeds_back)
        # One wake-up for the pair, in whichever order the runner settles them.
        step.tokens.add_done_callback(lambda _: step.logits.add_done_callback(self._wake))

    def _read(self, step: _QueuedStep) -> None:
        """Give out all that the step has found. What remains in `accepted` must be sampled again."""
        if step.drafting is not None:
            step.batch.drafts |= step.drafting.proposal.tokens.result()
        logits = step.logits.result()
        hidden = logits[:0] if step.hidden is None else step.hidden.result()
        tokens = [] if step.tokens is None else step.tokens.result().tolist()
        step.tokens, now, row = None, perf_counter(), 0
        for sequence, span in step.batch.spans.items():
            first, row = row, row + span.outputs
            try:
                if span.outputs and sequence.wanted_rows and not sequence.done:
                    rows = hidden if sequence.reads_hidden else logits
                    self._take_prompt_rows(sequence, span.position + len(span.tokens), rows[first:row])
                if sequence in step.accepted and self._take_tokens(step, sequence, tokens, logits, now):
                    continue
            except Exception as error:
                self._finish(sequence, "error", error)
            step.accepted.pop(sequence, None)

    def _take_tokens(
        self,
        step: _QueuedStep,
        sequence: SequenceState,
        tokens: list[int],
        logits: NDArray[np.float32],
        now: float,
    ) -> bool:
        """Take tokens for as long as the drafts agree with them. True if its next row is not sampled yet."""
        drafts, accepted = step.batch.drafts.get(sequence), step.accepted[sequence]
        if drafts is None and not sequence.done:
            row = step.batch.sample_rows[sequence]
            self._take_token(sequence, tokens[row], logits[row] if sequence.reads_logits else None, now)
            if step.drafts_next:
                self._speculator.drafter.observe(sequence, 0, 0)
            return False
        if drafts and not accepted and not sequence.done:
            sequence.drafted_tokens += len(drafts)
            self._totals.drafted_tokens += len(drafts)
        while not sequence.done:
            row = step.batch.sample_rows[sequence] + accepted
            token, own_logits = tokens[row], logits[row] if sequence.reads_logits else None
            if not drafts or accepted == len(drafts) or not self._speculator.accepts(drafts[accepted], token):
                self._take_token(sequence, token, own_logits, now)
                break
            sequence.accepted_tokens += 1
            self._totals.accepted_tokens += 1
            self._take_token(sequence, drafts[accepted], own_logits, now)
            self.batcher.accept_draft(sequence)
            step.accepted[sequence] = accepted = accepted + 1
            if sequence.needs_history and not sequence.done:
                return True
        if not sequence.done:
            self._speculator.drafter.observe(sequence, len(drafts or ()), accepted)
            self.batcher.settle_drafts(sequence, len(drafts or ()), accepted)
        return False

    def _read_round(self, round_: QueuedRound) -> None:
        outcomes, logits, now = round_.outcomes.result(), round_.logits.result(), perf_counter()
        totals, count = self._totals, round_.checked + 1
        for lane, (sequence, (tokens, _)) in enumerate(zip(round_.sequences, outcomes, strict=True)):
            drafted = 0 if sequence.done else round_.checked
            sequence.drafted_tokens += drafted
            totals.drafted_tokens += drafted
            try:
                for at, token in enumerate(tokens):
                    if sequence.done:
                        break
                    was_drafted = at < len(tokens) - 1
                    sequence.accepted_tokens += was_drafted
                    totals.accepted_tokens += was_drafted
                    sequence.queued += 1
                    own_logits = logits[lane * count + at] if sequence.reads_logits else None
                    self._take_token(sequence, token, own_logits, now)
            except Exception as error:
                self._finish(sequence, "error", error)
        if (seconds := self._rounds.settle(round_, now)) is not None:
            self._step_seconds += (seconds - self._step_seconds) / 4
        totals.steps += 1
        totals.computed_tokens += count * len(outcomes)

    def _retire(self, step: _QueuedStep) -> None:
        batch, times, now = step.batch, self._times, perf_counter()
        if (drafting := step.drafting) is not None and drafting.ended is not None:
            if passes := drafting.proposal.passes:
                times.add(times.draft, len(batch.spans), (drafting.ended - drafting.began) / passes)
            self._busy_since = max(self._busy_since, drafting.ended)
        seconds, self._busy_since = now - self._busy_since, now
        self._step_seconds += (seconds - self._step_seconds) / 4
        if batch.prompt_tokens:
            times.add(times.prompt, batch.prompt_tokens, seconds)
        else:
            plain = times.awaited if self._awaited else times.decode
            times.add(times.verify if batch.tokens > len(batch.spans) else plain, batch.tokens, seconds)
        self._awaited = bool(step.drafts_next) and not batch.drafts
        self._totals.steps += 1
        self._totals.computed_tokens += batch.tokens
        for sequence, span in batch.spans.items():
            sequence.unread -= bool(span.outputs)
            if sequence.retries and sequence.progress >= sequence.retried_at + _PROBATION:
                sequence.retries = 0

    def _take_prompt_rows(self, sequence: SequenceState, stop: int, rows: NDArray[np.float32]) -> None:
        """`rows` are those of the positions just before `stop`."""
        start, wanted = stop - len(rows), sequence.wanted_rows
        rows = rows[wanted.start - start : wanted.stop - start]
        sequence.wanted_rows = range(wanted.start + len(rows), wanted.stop)
        if sequence.logits_only:
            sequence.listener(Logits(wanted.start, rows))
        elif np.isfinite(rows).all():
            count = sequence.request.logprobs or 0
            pairs = zip(sequence.tokens[wanted.start + 1 : stop + 1], rows, strict=False)
            sequence.listener(
                PromptScores([Token(token, Logprobs.of(row, token, count)) for token, row in pairs])
            )
        else:
            raise RowsplitError(f"The logits before position {stop} are not finite; {_NON_FINITE_REMEDY}.")
        if not sequence.wanted_rows and sequence.request.max_tokens == 0:
            self._finish(sequence, "length")

    def _take_token(
        self, sequence: SequenceState, token: int, logits: NDArray[np.float32] | None, now: float
    ) -> None:
        if token == NON_FINITE:
            restricted = sequence.request.constraint is not None or sequence.request.sampling.logit_bias
            raise RowsplitError(
                f"The logits at position {len(sequence.tokens) - 1} are not finite"
                f"{', or no token is allowed there' if restricted else ''}; {_NON_FINITE_REMEDY}."
            )
        # Finite logits show that the KV before them holds no NaN, so it may now enter the prefix cache.
        self.batcher.publish(sequence)
        reason = sequence.append(token, now)
        self._totals.generated_tokens += 1
        if reason != "stop":
            count = sequence.request.logprobs or 0
            sequence.listener(Token(token, None if logits is None else Logprobs.of(logits, token, count)))
        if reason is not None:
            self._finish(sequence, reason)
