"""Decides how many tokens to draft for each sequence, from measured chances and measured step times.

A drafted token is accepted only if it is the token that the model samples there. The noise depends on the
seed and the position alone, so a reply is what it would have been with no drafts.
"""

import random
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import accumulate, islice, repeat, takewhile
from operator import itemgetter, mul

from rowsplit.scheduler.drafts.drafter import Drafter, Proposal
from rowsplit.scheduler.drafts.head import HeadDrafter
from rowsplit.scheduler.drafts.model import ModelDrafter
from rowsplit.scheduler.drafts.ngram import NgramDrafter
from rowsplit.scheduler.drafts.round_lengths import FIRST_LENGTH, LEAST_GAIN, RoundLengths
from rowsplit.scheduler.sequence import SequenceState
from rowsplit.scheduler.step_times import StepTimes, interpolate
from rowsplit.step import Runner

_LEAST_CHANCE = 0.05
_QUICK_PASS_SECONDS = 0.003
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Speculator:
    """One runner's drafter, and the policy for using it."""

    def __init__(self, runner: Runner, times: StepTimes, synthetic_acceptance: float | None = None) -> None:
        """With `synthetic_acceptance`, for benchmarks, each drafted token is accepted by that chance."""
        self._limits, self._times, self._synthetic = runner.limits, times, synthetic_acceptance
        self.is_synthetic = synthetic_acceptance is not None
        self._random, self._draw = random.Random(0), 0.0
        self.round_lengths = RoundLengths()
        self.drafter: Drafter = HeadDrafter(runner) if runner.limits.head else NgramDrafter()
        if runner.draft is not None:
            self.drafter = ModelDrafter(runner.draft, runner.limits.vocab, self._is_quick)

    def lengths(self, sequences: Collection[SequenceState], tokens: int) -> dict[SequenceState, int]:
        """The drafts that give the most tokens a second, in a step of these sequences and so many tokens."""
        return self._best(sequences, tokens)[0]

    def is_worth_a_wait(self, sequences: Collection[SequenceState]) -> bool:
        """Whether to let the queue drain, so that the next step can have drafts for these sequences."""
        lengths, saved_seconds = self._best(sequences, len(sequences))
        if not lengths or self._limits.fixed_drafts or self._synthetic is not None:
            return bool(lengths)
        # A match may end among the tokens that are not read yet, and then the device has idled for nothing.
        lasts = max(self.drafter.chance_to_last(each) for each in lengths)
        awaited, plain = (
            curve.near(len(sequences)) or 0 for curve in (self._times.awaited, self._times.decode)
        )
        return lasts * saved_seconds >= (1 - lasts) * (awaited - plain)

    def _best(
        self, sequences: Collection[SequenceState], tokens: int
    ) -> tuple[dict[SequenceState, int], float]:
        """The lengths, and the seconds that they are expected to save."""
        limits, streams = self._limits, len(sequences)
        room = min(limits.step_tokens - tokens, limits.step_outputs - streams)
        if not limits.draft_tokens or room <= 0 or not streams:
            return {}, 0.0
        plain_seconds = self._times.decode.near(streams)
        if plain_seconds is None and not limits.fixed_drafts:
            return {}, 0.0
        # Passes whose cost is not known yet are tried a few at a time.
        is_known = (
            limits.fixed_drafts or isinstance(self.drafter, NgramDrafter) or self._times.draft.near(streams)
        )
        most = room if is_known else min(room, FIRST_LENGTH)
        offers = [(chance, each) for each in sequences for chance in self._chances(each, most)]
        # The sort is stable, so each sequence's tokens stay in their order.
        offers = sorted(offers, key=itemgetter(0), reverse=True)[:room]
        if plain_seconds is None or limits.fixed_drafts or not offers:
            return Counter(sequence for _, sequence in offers), 0.0

        measured = [point for point in self._times.verify.points if point[0] > streams]
        # More tokens never take less time, so a size measured as slower than a larger one gets its time.
        points = [(size, min(later for _, later in measured[at:])) for at, (size, _) in enumerate(measured)]
        points.insert(0, (streams, plain_seconds))
        undrafted, *verify_seconds = interpolate(points, range(tokens, tokens + len(offers) + 1))
        best_rate, best_count, saved_seconds = LEAST_GAIN * streams / undrafted, 0, 0.0
        pass_seconds = self._times.draft.near(streams) or 0.0
        expected, passes, lengths = float(streams), 0, Counter[SequenceState]()
        for count, ((chance, sequence), seconds) in enumerate(zip(offers, verify_seconds, strict=True), 1):
            lengths[sequence] += 1
            expected, passes = expected + chance, max(passes, lengths[sequence])
            if (rate := expected / (seconds + passes * pass_seconds)) > best_rate:
                best_rate, best_count = rate, count
                saved_seconds = expected * (undrafted / streams - 1 / rate)
        return Counter(sequence for _, sequence in offers[:best_count]), saved_seconds

    def round_length(self, sequences: Sequence[SequenceState], most: int, present: int) -> int:
        """The drafts, up to `most`, that a round should make for each. `present` is the latest round's."""
        if self._limits.fixed_drafts:
            return most
        if (plain_seconds := self._times.decode.near(len(sequences))) is None:
            return 0
        chance = (
            next(iter(self.drafter.chances(sequences[0]))) if self._synthetic is None else self._synthetic
        )
        return self.round_lengths.best(len(sequences), chance, most, plain_seconds, present)

    def draft(self, lengths: dict[SequenceState, int]) -> Proposal:
        proposal = self.drafter.draft(lengths)
        if self._synthetic is not None and isinstance(self.drafter, NgramDrafter):
            # Random tokens match nothing, and the model must still do the work of checking.
            for sequence, tokens in proposal.tokens.result().items():
                tokens[:] = self._random.choices(range(self._limits.vocab), k=lengths[sequence])
        return proposal

    def accepts(self, drafted: int, token: int) -> bool:
        return drafted == token if self._synthetic is None else self._random.random() < self._synthetic

    def synthetic_accepts(self, drafts: int) -> int | None:
        """How many of so many drafts a round is to accept; None leaves that to the model."""
        if self._synthetic is None:
            return None
        # Draws that are spread evenly, so that the speed of a short run is not a matter of luck.
        self._draw = (self._draw + _GOLDEN_RATIO) % 1 if drafts else self._draw
        return sum(self._draw < self._synthetic**count for count in range(1, drafts + 1))

    def _is_quick(self, streams: int) -> bool:
        return (self._times.draft.near(streams) or 0.0) < _QUICK_PASS_SECONDS

    def _chances(self, sequence: SequenceState, room: int) -> list[float]:
        """For each token that could be drafted, the chance that it and all before it are accepted."""
        # The last token of a reply is never fed, and one that has met a device failure takes no risks.
        count = min(self._limits.draft_tokens, room, sequence.end - 1 - len(sequence.tokens))
        if count <= 0 or sequence.retries:
            return []
        each = self.drafter.chances(sequence) if self._synthetic is None else repeat(self._synthetic)
        least = 0.0 if self._limits.fixed_drafts else _LEAST_CHANCE
        return list(takewhile(lambda chance: chance >= least, accumulate(islice(each, count), mul)))
