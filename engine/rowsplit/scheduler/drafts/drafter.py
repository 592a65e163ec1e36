"""What a source of drafts must offer. A draft is only a guess, so no drafter can change a reply."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from rowsplit.scheduler.batcher import Batch
from rowsplit.scheduler.sequence import SequenceState
from rowsplit.step import Span

Drafts = dict[SequenceState, list[int]]


@dataclass(frozen=True)
class Proposal:
    """Drafts that may still be on their way."""

    tokens: Future[Drafts]
    passes: int = 0
    """How many passes of a device they take."""
    stand_ins: Drafts | None = None
    """Ids that name the drafts where they lie on the device, so that their check can be queued at once."""


class Drafter(Protocol):
    """Guesses the tokens that follow a sequence's `tokens`. It lives as long as its runner does."""

    def chances(self, sequence: SequenceState) -> Iterable[float]:
        """For each token that it could draft, the chance that it is right if those before it are."""
        ...

    def chance_to_last(self, sequence: SequenceState) -> float:
        """The chance that it can still draft as it promises, once the steps in flight have been read."""
        return 1.0

    def draft(self, counts: Mapping[SequenceState, int]) -> Proposal:
        """At most so many tokens for each sequence. It never blocks."""
        ...

    def follow(self, batch: Batch, *, drafts_next: bool) -> None:
        """Called for every step, once its last sampling is queued and before the next step is.

        With `drafts_next` it may overwrite the step's tokens on the device.
        """

    def observe(self, sequence: SequenceState, drafted: int, accepted: int) -> None:
        """Learn how a sequence's step went."""

    def round_spans(self, stops: Mapping[SequenceState, int]) -> Mapping[SequenceState, Span] | None:
        """Get ready for a round whose drafts may reach these positions. None if it cannot be yet.

        A drafter with KV of its own gives each sequence's `Lane.draft_span`.
        """
        return {}

    def caught_up(self, sequence: SequenceState) -> None:
        """Learn that a round has read all of a sequence's tokens with the drafter."""
        return
