"""Drafts with the model's own multi-token prediction (MTP) head.

The head reads each token's hidden state together with the token after it. Its KV lies in the model's own
pages, so it follows every step, and is cached, evicted and computed again with the model's. That pass also
makes the first draft, while the host is still reading the step.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from weakref import WeakKeyDictionary

from rowsplit.scheduler.batcher import Batch
from rowsplit.scheduler.drafts.chain import AcceptanceRate, Branches, Chain, sample_branches
from rowsplit.scheduler.drafts.drafter import Drafter, Proposal
from rowsplit.scheduler.sequence import SequenceState
from rowsplit.step import Runner, Span, StateSlots, sampled


class HeadDrafter(Drafter):
    """A drafter that is a part of the model."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._rate = runner, AcceptanceRate()
        self._branches: WeakKeyDictionary[SequenceState, Branches] = WeakKeyDictionary()
        self._on_device: set[SequenceState] = set()
        """Those whose first drafts, with the hidden states behind them, no later pass has overwritten."""
        self._is_pipelined = False

    def chances(self, sequence: SequenceState) -> Iterable[float]:
        return islice(self._rate.chances(), 1 if self._is_pipelined else None)

    def observe(self, sequence: SequenceState, drafted: int, accepted: int) -> None:
        self._rate.observe(drafted, accepted)

    def follow(self, batch: Batch, *, drafts_next: bool) -> None:
        spans = []
        for sequence, span in batch.spans.items():
            self._branches.pop(sequence, None)
            row, rows = batch.sample_rows.get(sequence, 0), len(batch.sampled_positions(sequence))
            known = len(span.tokens) - rows
            # No token comes after the last of a prompt that is only scored.
            ids = [*sequence.tokens[span.position + 1 : span.position + 1 + known], 0][:known]
            ids += map(sampled, range(row, row + rows))
            spans.append(replace(span, tokens=ids, outputs=rows * drafts_next, state_slots=StateSlots()))
        self._runner.forward_head(spans)
        self._on_device, self._is_pipelined = set(), not batch.feeds_back
        if drafts_next and batch.sample_rows:
            sample = partial(self._runner.sample, feed_back=batch.feeds_back)
            self._branches.update(sample_branches(sample, batch, batch.sample_rows))
            self._on_device = set(batch.sample_rows if batch.feeds_back else ())

    def draft(self, counts: Mapping[SequenceState, int]) -> Proposal:
        """Where another batch has run in between, the first drafts are all that is left."""
        first = {each: self._branches[each].taken(each) for each in counts if each in self._branches}
        chain, in_place = Chain(self._runner.sample, first), self._on_device.issuperset(first)
        hidden_rows = {sequence: draft.row for sequence, draft in first.items()}
        for length in range(1, max(counts.values()) if in_place else 0):
            if not (going_on := [each for each in hidden_rows if counts[each] > length]):
                break
            self._runner.forward_head([self._span(chain, each, hidden_rows[each]) for each in going_on])
            chain.extend(going_on)
            hidden_rows = {sequence: row for row, sequence in enumerate(going_on)}
        return chain.proposal(self._runner.limits.vocab, in_place=in_place)

    def round_spans(self, stops: Mapping[SequenceState, int]) -> Mapping[SequenceState, Span]:
        self._branches.clear()
        return {}

    def _span(self, chain: Chain, sequence: SequenceState, hidden_row: int) -> Span:
        """The head's position is that of the hidden state, one before the token's."""
        limits, table = self._runner.limits, sequence.table
        assert table is not None
        position = len(sequence.tokens) - 2 + (len(chain.drafts[sequence]) if limits.head == "layer" else 0)
        windows = table.window_pages if limits.window else None
        return Span([chain.latest(sequence)], position, table.pages, 1, windows, StateSlots(hidden_row))
