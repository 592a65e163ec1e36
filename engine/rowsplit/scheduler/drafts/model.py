"""Drafts with a small model, which has a KV pool and a prefix cache of its own.

It reads a sequence only once drafts are wanted for it, so it costs nothing while they are not. It samples
with the noise that the large model will use, so the two agree at any temperature about as often as their
distributions allow.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from rowsplit.scheduler.batcher import Batch
from rowsplit.scheduler.drafts.chain import AcceptanceRate, Branches, Chain, sample_branches
from rowsplit.scheduler.drafts.drafter import Drafter, Proposal
from rowsplit.scheduler.kv_cache import PagePool, PageTable
from rowsplit.scheduler.sequence import SequenceState
from rowsplit.step import NO_STATE, DraftModel, Span, StateSlots, sampled


@dataclass
class _Progress:
    """How far the draft model is in one sequence."""

    table: PageTable
    position: int
    """The sequence's tokens before this have their KV and state."""
    guesses: int = 0
    """So many drafts after those have KV too, which is kept as far as they are accepted."""
    follows: bool = False
    """Whether it has read on through the tokens of a step that the host has yet to read."""


class ModelDrafter(Drafter):
    """A drafter that runs a second model."""

    def __init__(self, runner: DraftModel, target_vocab: int, is_quick: Callable[[int], bool]) -> None:
        """`is_quick` says whether a pass for so many sequences is so short that the host's pause counts."""
        self._runner, self._limits, self._target_vocab = runner, runner.limits, target_vocab
        self._pool, self._rate, self._is_quick = PagePool(runner.limits), AcceptanceRate(), is_quick
        self._progress: dict[SequenceState, _Progress] = {}
        self._branches: dict[SequenceState, Branches] = {}

    def chances(self, sequence: SequenceState) -> Iterable[float]:
        return self._rate.chances()

    def observe(self, sequence: SequenceState, drafted: int, accepted: int) -> None:
        self._rate.observe(drafted, accepted)
        if (progress := self._progress.get(sequence)) is not None:
            progress.position += 1 + accepted if progress.follows else min(accepted, progress.guesses)
            progress.guesses, progress.follows = 0, False

    def follow(self, batch: Batch, *, drafts_next: bool) -> None:
        """Read the step's tokens on the device. They are the true text up to the first rejected draft."""
        self._branches = {}
        can_follow = self._runner.shares_tokens and not self._limits.states
        if not (drafts_next and can_follow and batch.sample_rows and self._is_quick(len(batch.spans))):
            return
        spans = {}
        for sequence, row in batch.sample_rows.items():
            progress, positions = self._progress.get(sequence), batch.sampled_positions(sequence)
            if progress is None or not progress.position == len(sequence.tokens) == positions.start:
                continue
            if positions.stop < sequence.end and self._make_room(sequence, positions.stop):
                ids = [sampled(row + ahead) for ahead in range(len(positions))]
                spans[sequence] = self._pool.span(progress.table, ids, positions.start, len(ids))
                progress.follows = True
        if spans:
            self._runner.forward(list(spans.values()))
            self._branches = sample_branches(self._runner.sample, batch, spans)

    def draft(self, counts: Mapping[SequenceState, int]) -> Proposal:
        """A sequence that is over a step behind gets no draft, and the model reads a chunk of it."""
        self._begin_step()
        first, spans, room = {}, {}, self._limits.step_tokens
        for sequence in sorted(counts, key=self._unread_tokens):
            if sequence in self._branches and not self._unread_tokens(sequence):
                first[sequence] = self._branches[sequence].taken(sequence)
            elif room > 0 and (span := self._catch_up(sequence, room)) is not None:
                spans[sequence] = span
                room -= len(span.tokens)
        chain = Chain(self._runner.sample, first)
        reading = self._runner.forward(list(spans.values())) if spans else None
        if level := [sequence for sequence, span in spans.items() if span.outputs]:
            chain.extend(level)
        self._lengthen(chain, counts)
        return chain.proposal(
            self._target_vocab, in_place=self._runner.shares_tokens, after=[reading] if reading else []
        )

    def round_spans(self, stops: Mapping[SequenceState, int]) -> Mapping[SequenceState, Span] | None:
        """A round reads the latest token itself. Of those before it, the model reads a chunk now."""
        self._begin_step()
        self._branches, behind, room = {}, [], self._limits.step_tokens
        for sequence in sorted(stops, key=self._unread_tokens):
            if room > 0 and self._unread_tokens(sequence) > 1 and (span := self._catch_up(sequence, room)):
                behind.append(replace(span, outputs=0))
                room -= len(span.tokens)
        if behind:
            self._runner.forward(behind)
        if any(self._unread_tokens(each) > 1 or not self._make_room(each, stops[each]) for each in stops):
            return None
        return {
            each: self._pool.span(self._progress[each].table, [0, 0], stops[each] - 2, 1) for each in stops
        }

    def caught_up(self, sequence: SequenceState) -> None:
        self._progress[sequence].position = len(sequence.tokens)

    def _begin_step(self) -> None:
        self._pool.begin_step()
        for sequence in [sequence for sequence in self._progress if sequence.table is None]:
            self._pool.release(self._progress.pop(sequence).table)

    def _unread_tokens(self, sequence: SequenceState) -> int:
        return len(sequence.tokens) - (self._progress[sequence].position if sequence in self._progress else 0)

    def _make_room(self, sequence: SequenceState, stop: int) -> bool:
        """Cache what is settled, and take pages up to `stop`. The latest token may have to be read again."""
        progress = self._progress[sequence]
        settled = min(progress.position, len(sequence.tokens) - 1)
        if sequence.request.reuse_prefix:
            self._pool.publish(progress.table, sequence.tokens, settled)
        self._pool.slide(progress.table, settled)
        return self._pool.reach(progress.table, stop)

    def _catch_up(self, sequence: SequenceState, room: int) -> Span | None:
        """The span of the tokens that the model has yet to read. None if its pool is full."""
        pool, tokens, reuse = self._pool, sequence.tokens, sequence.request.reuse_prefix
        if sequence not in self._progress:
            if (opened := pool.open(tokens, sequence.end, reuse=reuse, spare=0)) is None:
                return None
            self._progress[sequence] = _Progress(opened, opened.published * pool.page_tokens)
        progress = self._progress[sequence]
        # Logits come only from reading a token, and recurrent state cannot take one in twice.
        start = progress.position if self._limits.states else min(progress.position, len(tokens) - 1)
        if self._limits.attention_limit:
            room = min(room, max(1, self._limits.attention_limit // len(tokens)))
        stop = min(len(tokens), start + room)
        if stop == start or not self._make_room(sequence, stop):
            return None
        progress.position = stop
        # Vocabularies may differ in their padding, whose tokens only a prompt of raw ids can hold.
        ids = [token if token < self._limits.vocab else 0 for token in tokens[start:stop]]
        state_slots = pool.state_slots(progress.table, start, stop, sequence.prompt_tokens, reuse=reuse)
        return pool.span(progress.table, ids, start, int(stop == len(tokens)), state_slots)

    def _lengthen(self, chain: Chain, counts: Mapping[SequenceState, int]) -> None:
        """Queue a pass for each further token."""
        pool, recurrent = self._pool, bool(self._limits.states)
        # Drafts go on in a scratch slot, so that the sequence's own recurrent state never holds one.
        scratch = {sequence: pool.scratch_state() for sequence in chain.drafts}
        going_on = [sequence for sequence, slot in scratch.items() if slot != NO_STATE or not recurrent]
        for ahead in range(max(counts.values()) - 1):
            spans = {}
            for sequence in going_on:
                progress, position = self._progress[sequence], len(sequence.tokens) + ahead
                if counts[sequence] > ahead + 1 and pool.reach(progress.table, position + 1):
                    slot = scratch[sequence]
                    slots = StateSlots(slot if ahead else progress.table.state, max(slot, 0))
                    spans[sequence] = pool.span(progress.table, [chain.latest(sequence)], position, 1, slots)
                    progress.guesses = 0 if recurrent else ahead + 1
            if not (going_on := list(spans)):
                return
            self._runner.forward(list(spans.values()))
            chain.extend(going_on)
