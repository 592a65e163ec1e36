"""Drafts what followed the last time that a sequence's latest tokens occurred, in its prompt or its reply.

Every token shows whether the look-up would have been right, so its chances are known even while it is unused.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from itertools import count, islice
from math import prod
from weakref import WeakKeyDictionary

from rowsplit.scheduler.batcher import Batch
from rowsplit.scheduler.drafts.drafter import Drafter, Drafts, Proposal
from rowsplit.scheduler.sequence import SequenceState

_LONGEST_SEARCH = 32
_FIRST_CHANCES = (0.0, 0.12, 0.25, 0.45, 0.65, 0.8, 0.9)
"""By the bit length of a match's length: what a new sequence starts from."""
_LEARNING_RATE = 0.1


def _as_text(tokens: Sequence[int]) -> str:
    """A character for each token, so that `str.rfind` does the searching and no index is needed."""
    return "".join([chr(token % (sys.maxunicode + 1)) for token in tokens])


def _level(length: int) -> int:
    return min(length.bit_length(), len(_FIRST_CHANCES) - 1)


class _Match:
    """The longest earlier occurrence of the end of one sequence, and how often such matches went on."""

    def __init__(self) -> None:
        self._text = ""
        self.length = 0
        self.source = 0
        """The position of the token that followed it."""
        self.chances = list(_FIRST_CHANCES)

    def follow(self, tokens: Sequence[int]) -> None:
        """Catch up with the tokens that are new."""
        fresh = _as_text(tokens[len(self._text) :])
        if not self._text or len(fresh) > _LONGEST_SEARCH:
            self._text += fresh
            self._search()
            return
        for character in fresh:
            right = self.length > 0 and self._text[self.source] == character
            self.chances[_level(self.length)] += _LEARNING_RATE * (right - self.chances[_level(self.length)])
            self._text += character
            if right:
                self.length, self.source = self.length + 1, self.source + 1
            else:
                self._search()

    def _search(self) -> None:
        # A longer match ends no later than a shorter one, so all the searches make one pass backwards.
        text, end, self.length = self._text, len(self._text) - 1, 0
        while self.length < _LONGEST_SEARCH and (at := text.rfind(text[-1 - self.length :], 0, end)) >= 0:
            self.length += 1
            self.source = end = at + self.length


class NgramDrafter(Drafter):
    """A drafter that needs no file and no device."""

    def __init__(self) -> None:
        self._matches: WeakKeyDictionary[SequenceState, _Match] = WeakKeyDictionary()

    def chances(self, sequence: SequenceState) -> Iterable[float]:
        match = self._match(sequence)
        return (match.chances[_level(length)] for length in count(match.length)) if match.length else ()

    def chance_to_last(self, sequence: SequenceState) -> float:
        return prod(islice(self.chances(sequence), sequence.unread))

    def draft(self, counts: Mapping[SequenceState, int]) -> Proposal:
        drafts = {}
        for sequence, length in counts.items():
            match = self._match(sequence)
            following = sequence.tokens[match.source : match.source + length] if match.length else []
            # A match that reaches the end of the sequence is a loop, and goes round again.
            drafts[sequence] = (following * length)[:length]
        future: Future[Drafts] = Future()
        future.set_result(drafts)
        return Proposal(future)

    def follow(self, batch: Batch, *, drafts_next: bool) -> None:
        """N-grams come from the tokens alone, so there is no state on a device to update."""

    def observe(self, sequence: SequenceState, drafted: int, accepted: int) -> None:
        """Nothing is recorded, since the sequence's tokens show which drafts were accepted."""

    def _match(self, sequence: SequenceState) -> _Match:
        if (match := self._matches.get(sequence)) is None:
            match = self._matches[sequence] = _Match()
        match.follow(sequence.tokens)
        return match
