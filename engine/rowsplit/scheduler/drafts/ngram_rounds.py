"""Queues checks of n-grams ahead, while a reply copies a long passage.

The host sends the passage from the last token that it has read, and the device takes its drafts from wherever
the sequence has come to. If the reply has left the passage by then, that check was in vain. So short matches
are left to steps for which the host decides.
"""

from collections.abc import Collection, Sequence
from itertools import islice
from math import prod

from rowsplit.scheduler.drafts.rounds import QueuedRound, Rounds
from rowsplit.scheduler.sequence import SequenceState

_HOST_TURN_SECONDS = 0.0007
"""About how long a GPU idles between two steps, if the host must read one before it queues the other."""
_LEAST_CHANCE = 0.5


class NgramRounds(Rounds):
    """Rounds that make no drafts, and check those that the host has looked up."""

    def suit(self, sequences: Collection[SequenceState]) -> bool:
        """No sequence depends on these rounds for its drafts."""
        return False

    def _may_begin(self, sequences: Sequence[SequenceState]) -> bool:
        return super().suit(sequences) and not self._speculator.is_synthetic

    def _may_go_on(self) -> bool:
        return len(self.queued) == 1

    def _counts(self, sequences: Sequence[SequenceState], unread: int) -> tuple[int, int]:
        streams, speculator, times = len(sequences), self._speculator, self._times
        lengths = speculator.lengths(sequences, streams)
        if not (checked := min(self._most_drafts(streams), *(lengths.get(each, 0) for each in sequences))):
            return 0, 0
        # The first round is worth it only if a second can be queued behind it.
        ahead = unread or checked + 1
        lasts = prod(
            chance for each in sequences for chance in islice(speculator.drafter.chances(each), ahead)
        )
        plain = times.decode.near(streams) or 0.0
        wasted = (
            0 if self._limits.fixed_drafts else (times.verify.near(streams * (checked + 1)) or plain) - plain
        )
        pays = lasts >= _LEAST_CHANCE and (1 - lasts) * wasted < lasts * _HOST_TURN_SECONDS
        return checked * pays, 0

    def _guesses(self, sequence: SequenceState, count: int) -> Sequence[int]:
        return self._speculator.drafter.draft({sequence: count}).tokens.result()[sequence]

    def _record(self, round_: QueuedRound, seconds: float) -> None:
        self._times.verify.add(len(round_.sequences) * (round_.checked + 1), seconds, self._times.steps)
