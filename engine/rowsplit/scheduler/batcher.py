"""Chooses what goes into each step: continuous batching, chunked prefill, admission and preemption.

Streams that decode come first in a step, and prompts share the rest of it. The newest sequence is preempted
first and the oldest never, so every sequence ends. Only running sequences hold pages. Nothing here waits or
touches a device.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

from rowsplit.scheduler.kv_cache import PAGES_PER_SNAPSHOT, PagePool
from rowsplit.scheduler.sequence import SequenceState
from rowsplit.scheduler.step_times import StepTimes
from rowsplit.step import NO_STATE, Limits, Span, sampled

ALONE_AT_RETRIES = 2
"""After this many device failures a sequence runs alone, so that the next one has a single suspect."""

_WORTH_WAITING_TOKENS = 64
"""A sequence waits a step or two for a running sequence's prompt to be cached, if that saves it this much."""

_MOST_OVERTAKES = 16
"""So many later sequences may pass one that waits for pages. After that, pages are saved up for it."""
_LOOK_AHEAD = 128
_OLDEST_PROMPT_SHARE = 4
"""The shortest prompts go first, but the oldest always gets one part in so many."""


@dataclass
class Batch:
    """One step's spans, each with the sequence that it belongs to."""

    spans: dict[SequenceState, Span] = field(default_factory=dict)
    tokens: int = 0
    rows: int = 0
    prompt_tokens: int = 0
    """Those of `tokens` that are not a stream's latest."""
    sample_rows: dict[SequenceState, int] = field(default_factory=dict)
    """The row of each sequence that samples a token. The rows of its drafts follow it."""
    drafts: dict[SequenceState, list[int]] = field(default_factory=dict)
    feeds_back: bool = True
    """Whether its tokens go back to the first layer group, where the next step may stand on them."""

    def sampled_positions(self, sequence: SequenceState) -> range:
        """Where the tokens would go that a sequence's rows sample."""
        end = self.spans[sequence].position + len(self.spans[sequence].tokens) + 1
        return range(end - (sequence in self.sample_rows) - len(self.drafts.get(sequence, ())), end)


class Batcher:
    """The waiting and the running sequences, and the KV pool that they share."""

    def __init__(self, limits: Limits, times: StepTimes) -> None:
        self.limits, self._times = limits, times
        self.pool = PagePool(limits)
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []
        self.preemptions = 0
        self._latest_sample_rows: dict[SequenceState, int] = {}
        self._too_large: set[SequenceState] = set()
        self._awaiting_prefix: set[SequenceState] = set()
        """Both are tried again only once the pool has changed, since matching a prompt is slow."""
        self._free_states = 0
        """The slots for recurrent state that were free when sequences were last admitted."""

    @property
    def active(self) -> list[SequenceState]:
        """The running sequences that are not held."""
        return [each for each in self.running if not (each.held and (each.unread or each.generated_tokens))]

    @property
    def is_pipelined(self) -> bool:
        """Whether sequences take turns in separate steps, so that each layer group has one to work on."""
        return self.limits.decode_batches > 1 and len(self.active) > 1

    def is_decoding(self, sequence: SequenceState) -> bool:
        # Recurrent layers read accepted drafts again after a rejected one.
        return sequence.backlog <= (1 + self.limits.draft_tokens if sequence.generated_tokens else 0)

    def remove(self, sequence: SequenceState) -> None:
        """Forget a sequence, in whatever state, and free its pages."""
        if sequence.table is not None:
            self.pool.release(sequence.table)
            sequence.table = None
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self._too_large.clear()
        self._awaiting_prefix.clear()

    def publish(self, sequence: SequenceState) -> None:
        """Offer to later sequences the KV of a sequence's tokens, which has just given finite logits."""
        table, known = sequence.table, len(sequence.tokens)
        if table is not None and sequence.request.reuse_prefix:
            if known >= (table.published + 1) * self.pool.page_tokens:
                self.pool.publish(table, sequence.tokens, min(known, sequence.queued))
            if known == sequence.prompt_tokens:
                self._too_large.clear()
                self._awaiting_prefix.clear()

    def begin_step(self) -> None:
        """Free what the steps so far have left behind, and admit the sequences that then fit."""
        tables = self.running if self.limits.window else ()
        slid = [self.pool.slide(each.table, each.queued) for each in tables if each.table is not None]
        if self.pool.begin_step() or any(slid) or self.pool.states.available > self._free_states:
            self._too_large.clear()
        self._admit()
        self._free_states = self.pool.states.available

    def next_batch(self) -> Batch | None:
        """The next step, counted as queued; None if nothing can run until a step ends or a request comes."""
        self.begin_step()
        batch = Batch(feeds_back=not self.is_pipelined)
        counts = self._share_step()
        left = len(counts)
        # In the order of admission, so that a sequence is never preempted once it is in the batch.
        for sequence in [sequence for sequence in self.running if sequence in counts]:
            left -= 1
            self._add(sequence, counts[sequence], self.limits.step_outputs - batch.rows - left, batch)
        if batch.sample_rows:
            self._latest_sample_rows = batch.sample_rows if batch.feeds_back else {}
        return batch if batch.spans else None

    def reserve_drafts(self, batch: Batch, lengths: Mapping[SequenceState, int]) -> dict[SequenceState, int]:
        """Make room for drafts after these sequences' spans, as far as that preempts nobody."""
        reserved, pool = {}, self.pool
        for sequence, count in lengths.items():
            table, span, stop = sequence.table, batch.spans[sequence], sequence.queued
            state_slots = span.state_slots
            if self.limits.attention_limit:
                count = min(count, self.limits.attention_limit // (stop + count) - len(span.tokens))
            if pool.states.size and sequence.request.reuse_prefix:
                # A step with drafts leaves no snapshot, so they stop short of where one is due.
                count = min(count, -(stop + 1) % (PAGES_PER_SNAPSHOT * pool.page_tokens))
            if pool.states.size and (state_slots.snapshot_tokens or not pool.states.available):
                continue
            if table is None or count <= 0 or not pool.reach(table, stop + count):
                continue
            if pool.states.size:
                table.rollback = pool.states.take()
                state_slots = replace(state_slots, snapshot=table.rollback, snapshot_tokens=len(span.tokens))
            batch.spans[sequence] = pool.span(table, span.tokens, span.position, 1, state_slots)
            batch.drafts[sequence], reserved[sequence] = [], count
        if reserved:
            self.wait_for_tokens()
        return reserved

    def wait_for_tokens(self) -> None:
        """Keep each stream out of the next step until the token that it last sampled has been read."""
        self._latest_sample_rows = {}

    def add_drafts(self, batch: Batch, drafts: Mapping[SequenceState, list[int]]) -> None:
        """Fill in drafts that room was reserved for. Each gets a row of logits."""
        batch.drafts |= drafts
        batch.rows = 0
        for sequence, span in batch.spans.items():
            tokens = drafts.get(sequence, [])
            batch.spans[sequence] = replace(span, tokens=[*span.tokens, *tokens], outputs=1 + len(tokens))
            batch.sample_rows[sequence] = batch.rows
            batch.tokens += len(tokens)
            batch.rows += 1 + len(tokens)

    def accept_draft(self, sequence: SequenceState) -> None:
        """Keep one more draft's KV. That of a rejected one is never read, and will be overwritten."""
        if sequence.table is not None and sequence.table.rollback == NO_STATE:
            sequence.queued += 1

    def settle_drafts(self, sequence: SequenceState, drafted: int, accepted: int) -> None:
        """Recurrent state holds all of a step's drafts or none, so the accepted ones may be read again."""
        if sequence.table is not None and sequence.table.rollback != NO_STATE:
            self.pool.settle(sequence.table, roll_back=accepted < drafted)
            sequence.queued += drafted if accepted == drafted else 0
            self._too_large.clear()

    def end_rounds(self) -> None:
        for sequence in self.running:
            if (table := sequence.table) is not None and (table.trail or table.planned.tokens):
                self.pool.end_rounds(table, sequence.queued)
                self._too_large.clear()

    def _admit(self) -> None:
        passed: list[SequenceState] = []
        for sequence in list(islice(self.waiting, _LOOK_AHEAD)):
            if len(self.running) >= self.limits.most_sequences:
                return
            if self.running and max(sequence.retries, self.running[0].retries) >= ALONE_AT_RETRIES:
                return
            # A preempted sequence may have a token on its way, without which it cannot be recomputed.
            if sequence.unread:
                return
            if sequence in self._awaiting_prefix:
                continue
            if sequence not in self._too_large and self._open(sequence):
                self.waiting.remove(sequence)
                self.running.append(sequence)
                for earlier in passed:
                    earlier.overtaken += 1
            elif sequence in self._too_large:
                passed.append(sequence)
            # One that was preempted shows that the pool is short already.
            if any(each.generated_tokens or each.overtaken >= _MOST_OVERTAKES for each in passed):
                return

    def _open(self, sequence: SequenceState) -> bool:
        """Give a sequence its pages, or note what it waits for."""
        reuse = sequence.request.reuse_prefix
        if reuse and any(self._will_supply(other, sequence) for other in self.running):
            self._awaiting_prefix.add(sequence)
            return False
        tables = [other.table for other in self.running if other.table is not None]
        sequence.table = self.pool.open(
            sequence.tokens,
            max(sequence.end - 1, len(sequence.tokens)),
            reuse=reuse,
            # Keep a page for each sequence that may grow, or the newcomer would be preempted at once.
            spare=sum(table.may_grow for table in tables),
            windows_owed=sum(map(self.pool.windows_owed, tables)),
        )
        if sequence.table is None:
            self._too_large.add(sequence)
            return False
        sequence.queued = sequence.table.published * self.limits.page_tokens
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.queued
        return True

    def _will_supply(self, other: SequenceState, sequence: SequenceState) -> bool:
        if other.table is None or other.generated_tokens or not other.request.reuse_prefix:
            return False
        shared = (other.table.published + self.pool.pages_for(_WORTH_WAITING_TOKENS)) * self.pool.page_tokens
        return len(sequence.tokens) > shared and sequence.tokens[:shared] == other.tokens[:shared]

    def _share_step(self) -> dict[SequenceState, int]:
        """How many tokens each sequence gets in the next step."""
        limits, active, pipelined = self.limits, self.active, self.is_pipelined
        streams, prompts, ready, counts, room = 0, [], [], {}, limits.step_tokens
        for sequence in active:
            backlog = len(sequence.tokens) - sequence.queued
            if backlog > 0 and not self.is_decoding(sequence):
                prompts.append(sequence)
                continue
            streams += 1
            if backlog > 0:
                ready.append((sequence, backlog))
            elif (
                not pipelined and sequence.queued + 1 < sequence.end and sequence in self._latest_sample_rows
            ):
                ready.append((sequence, 1))
        for sequence, count in ready[: -(-streams // limits.decode_batches)]:
            if room:
                counts[sequence] = count = min(count, room)
                room -= count
        if not prompts:
            return counts
        room = min(room, whole := min(limits.prompt_chunk or limits.step_tokens, limits.step_tokens))
        # Prompts that are all long have nothing to gain from short steps.
        if len(active) > 1 and min(each.backlog for each in active) < limits.step_tokens:
            room = min(room, self._times.chunk_tokens(len(counts), whole))
        for oldest in prompts[:1]:
            counts[oldest] = min(self._most_tokens(oldest), room // _OLDEST_PROMPT_SHARE)
            room -= counts[oldest]
        for sequence in sorted(prompts, key=lambda each: each.backlog):
            room += counts.get(sequence, 0)
            counts[sequence] = min(self._most_tokens(sequence), room)
            room -= counts[sequence]
        return {sequence: count for sequence, count in counts.items() if count}

    def _most_tokens(self, sequence: SequenceState) -> int:
        start, count = sequence.queued, min(sequence.backlog, self.limits.step_tokens)
        if self.limits.attention_limit:
            count = min(count, max(1, self.limits.attention_limit // (start + count)))
        if sequence.table is not None and start < sequence.table.fork:
            count = min(count, sequence.table.fork - start)
        return min(count, sequence.batch or count)

    def _add(self, sequence: SequenceState, count: int, most_rows: int, batch: Batch) -> None:
        start, known = sequence.queued, len(sequence.tokens)
        decoding = start >= known or self.is_decoding(sequence)
        if sequence.wanted_rows:
            count = min(count, max(sequence.wanted_rows.start - start, 0) + most_rows)
        stop, table = start + count, sequence.table
        if table is None or not (self.pool.reach(table, stop) or self._grow(sequence, stop)):
            return
        tokens = sequence.tokens[start:stop] or [sampled(self._latest_sample_rows[sequence])]
        outputs = samples = int(stop >= known and sequence.request.max_tokens != 0)
        if sequence.wanted_rows:
            outputs = max(stop - max(start, sequence.wanted_rows.start), 0)
        if outputs:
            sequence.unread += 1
        if samples:
            batch.sample_rows[sequence] = batch.rows + outputs - 1
        sequence.queued = stop
        state_slots = self.pool.state_slots(
            table, start, stop, sequence.prompt_tokens, reuse=sequence.request.reuse_prefix
        )
        batch.spans[sequence] = self.pool.span(table, tokens, start, outputs, state_slots)
        batch.tokens += count
        batch.prompt_tokens += 0 if decoding and samples else count
        batch.rows += outputs

    def _grow(self, sequence: SequenceState, stop: int) -> bool:
        """Give a sequence pages up to `stop`, preempting the newest ones. False if it was one of them."""
        while sequence.table is not None:
            if self.pool.reach(sequence.table, stop):
                return True
            newest = self.running[-1]
            self.remove(newest)
            self.waiting.appendleft(newest)
            self.preemptions += 1
        return False
