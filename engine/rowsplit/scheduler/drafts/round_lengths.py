"""Chooses how many tokens a round drafts, from the measured times of whole rounds of each length.

Rounds run back to back, so the time from one answer to the next is all that a length costs. A length that
has not been measured gets a hopeful estimate from its neighbours, and is tried if that promises a gain.
"""

from collections import deque
from dataclasses import dataclass, field
from statistics import fmean

from rowsplit.scheduler.step_times import FIRST_REST_STEPS, LIFETIME_STEPS, size_class

FIRST_LENGTH = 3
LEAST_GAIN = 1.05
"""Drafting must promise this much, since the estimates are noisy and the best of them is chosen."""
_CHANGE_GAIN = 1.02
"""Another length must promise this much over the present one, so that noise does not move the choice."""
_LEAST_SAMPLES, _SAMPLES = 4, 16
_STALL = 2
"""A round that takes so many times the usual has stalled."""
_FIRST_DRAFT_COST = 0.1
"""Until a round has been measured, each draft is taken to add this part of a plain step."""
_HOPE = 0.75
"""Past the longest round measured, each draft is taken to add this part of what the last one did."""


@dataclass
class _Length:
    samples: deque[float] = field(default_factory=lambda: deque(maxlen=_SAMPLES))
    seconds: float | None = None
    measured_at: int = 0


class RoundLengths:
    """The times of rounds, by their streams and their drafts. Its clock is the count of choices made."""

    def __init__(self) -> None:
        self._lengths: dict[int, dict[int, _Length]] = {}
        self._choices = 0
        self._rest = FIRST_REST_STEPS

    def add(self, streams: int, drafts: int, seconds: float) -> None:
        length = self._lengths.setdefault(size_class(streams), {}).setdefault(drafts, _Length())
        length.samples.append(seconds)
        length.measured_at = self._choices
        if (count := len(length.samples)) >= _LEAST_SAMPLES:
            # An answer that comes late makes one time long and the next short, which cancels in the mean.
            # A stall does not, and then only the middle half counts.
            ordered = sorted(length.samples)
            middle = fmean(ordered[count // 4 : -(count // 4)])
            length.seconds = max(middle if ordered[-1] > _STALL * middle else fmean(ordered), 1e-9)

    def best(self, streams: int, chance: float, most: int, plain_seconds: float, present: int) -> int:
        """The drafts, up to `most`, that give the most tokens a second. `present` is the latest choice."""
        self._choices += 1
        times = _estimates(self._measured(streams, resting=not present), plain_seconds)[:most]
        best, best_rate, tokens = 0, (1 if present else LEAST_GAIN) / plain_seconds, 1.0
        for drafts, seconds in enumerate(times, 1):
            tokens += chance**drafts
            rate = tokens / seconds * (_CHANGE_GAIN if drafts == present else 1)
            if rate > best_rate:
                best, best_rate = drafts, rate
        return best

    def _measured(self, streams: int, *, resting: bool) -> list[tuple[int, float]]:
        """In rising order. Old times are dropped, so that a length that once looked slow is tried again."""
        lengths = self._lengths.get(size_class(streams), {})
        if resting and lengths and self._choices - max(n.measured_at for n in lengths.values()) > self._rest:
            # Drafting has stopped, perhaps on a few stalls. It is tried ever less often.
            lengths.clear()
            self._rest = min(4 * self._rest, LIFETIME_STEPS)
        for drafts in [n for n, each in lengths.items() if self._choices - each.measured_at > LIFETIME_STEPS]:
            del lengths[drafts]
        return sorted((drafts, each.seconds) for drafts, each in lengths.items() if each.seconds is not None)


def _estimates(measured: list[tuple[int, float]], plain_seconds: float) -> list[float]:
    """The seconds of rounds of 1 draft, 2 drafts and so on, as far as twice the longest that was measured."""
    if not measured:
        return [plain_seconds * (1 + _FIRST_DRAFT_COST * drafts) for drafts in range(1, FIRST_LENGTH + 1)]
    times, slope = [plain_seconds], 0.0
    for at, (drafts, _) in enumerate(measured):
        # More drafts never take less time, so a length measured as slower than a longer one gets its time.
        start, count = times[-1], drafts + 1 - len(times)
        slope = (min(seconds for _, seconds in measured[at:]) - start) / count
        times += [start + slope * more for more in range(1, count + 1)]
    longest = times[-1]
    return times[1:] + [longest + _HOPE * max(slope, 0) * more for more in range(1, len(times))]
