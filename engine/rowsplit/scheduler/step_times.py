"""How long recent steps took, by their size; and from that, the size of a prompt's chunk while others wait.

Nothing is assumed of a device. A pass over weights in host memory costs the same for ten tokens as for a
thousand, a GPU's cost rises in steps, and a CPU's in proportion: all three show in the measurements.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from statistics import fmean, median_low

import numpy as np

Point = tuple[int, float]
"""Tokens, and the seconds of a step with so many."""

_SAMPLES = 5
LIFETIME_STEPS = 512
"""Older measurements are dropped, so that a size that once looked slow is tried again."""
FIRST_REST_STEPS = 32
_GROWTH = 0.25
"""Past the largest size measured, time is taken to grow as this power of it. Being low, it invites a try."""

LEAST_CHUNK = 16
_ORDINARY_STEPS = 4
"""A shared step may take as long as so many steps of decode."""
_UNNOTICED_SECONDS = 0.025
_LEAST_EFFICIENCY = 0.5
"""A chunk is never so small that prefill falls below this part of its best speed."""
_NEARLY_FREE = 1.25


def interpolate(points: Sequence[Point], sizes: Sequence[int]) -> list[float]:
    """The seconds for each size, from points in rising order."""
    known, seconds = zip(*points, strict=True)
    beyond = np.maximum(np.divide(sizes, known[-1]), 1) ** _GROWTH
    return list((np.interp(sizes, known, seconds) * beyond).tolist())


class CostCurve:
    """The typical time of the latest steps of each size. Sizes within a factor of 1.4 count as one."""

    def __init__(self, least_samples: int, typical: Callable[[Sequence[float]], float] = median_low) -> None:
        self._least_samples, self._typical = least_samples, typical
        self._samples: dict[int, deque[Point]] = {}
        self._points: dict[int, Point] = {}
        self._measured_at: dict[int, int] = {}

    def add(self, tokens: int, seconds: float, step: int) -> None:
        size = size_class(tokens)
        samples = self._samples.setdefault(size, deque(maxlen=_SAMPLES))
        samples.append((tokens, max(seconds, 1e-9)))
        self._measured_at[size] = step
        if len(samples) >= self._least_samples:
            sizes, times = zip(*samples, strict=True)
            self._points[size] = median_low(sizes), self._typical(times)

    def expire(self, before: int) -> None:
        for size in [size for size, then in self._measured_at.items() if then < before]:
            del self._samples[size], self._measured_at[size]
            self._points.pop(size, None)

    def near(self, tokens: int) -> float | None:
        """The seconds of a step of about this size, if one has been measured."""
        point = self._points.get(size_class(tokens))
        return None if point is None else point[1]

    @property
    def points(self) -> list[Point]:
        return sorted(self._points.values())


def _mean_without_stall(times: Sequence[float]) -> float:
    return fmean(sorted(times)[:-1])


def _lower_quartile(times: Sequence[float]) -> float:
    """A size that looks slow is never run again, so a stall must not count against it."""
    return sorted(times)[len(times) // 4]


def size_class(tokens: int) -> int:
    return round(2 * math.log2(tokens))


class StepTimes:
    """A curve for each kind of step."""

    def __init__(self) -> None:
        self.prompt = CostCurve(least_samples=1)
        """Steps that hold a chunk of a prompt, by the prompt's tokens."""
        # Steps that are queued ahead can be reported in bursts, and then most of their times are near zero.
        self.decode = CostCurve(least_samples=3, typical=_mean_without_stall)
        self.awaited = CostCurve(least_samples=3)
        """The same, where the queue was left to drain for drafts that then did not come."""
        self.verify = CostCurve(least_samples=2, typical=_lower_quartile)
        """Steps that check drafts, by all their tokens."""
        self.draft = CostCurve(least_samples=3, typical=_lower_quartile)
        """The time to draft one token for each of so many sequences."""
        self.steps = self._drafted_at = 0
        self._rest_steps = FIRST_REST_STEPS

    def add(self, curve: CostCurve, tokens: int, seconds: float) -> None:
        self.count_step()
        curve.add(tokens, seconds, self.steps)
        if curve is self.draft:
            self._drafted_at = self.steps
        elif self._drafted_at and self.steps - self._drafted_at > self._rest_steps:
            # A drafter on a device has stopped, perhaps on a few stalls. It is tried ever less often.
            self._drafted_at, self._rest_steps = 0, min(2 * self._rest_steps, LIFETIME_STEPS)
            self.verify.expire(self.steps)
            self.draft.expire(self.steps)

    def count_step(self) -> None:
        """Age the measurements."""
        self.steps += 1
        if self.steps % 32 == 0:
            for each in (self.prompt, self.decode, self.awaited, self.verify, self.draft):
                each.expire(self.steps - LIFETIME_STEPS)

    def chunk_tokens(self, streams: int, most: int) -> int:
        """How many tokens of prompts a step may hold beside so many streams."""
        points = self.prompt.points
        if most <= LEAST_CHUNK or not points or points[0][0] > 2 * LEAST_CHUNK:
            return min(LEAST_CHUNK, most)
        largest = points[-1][0]
        # The planner allows large steps where their fixed cost is large, which only a large one shows.
        if 1.5 * largest < most // 8:
            return max(LEAST_CHUNK, min(4 * largest, most // 8))
        ceiling = max(LEAST_CHUNK, min(2 * largest, most))
        ladder = (base << doublings for doublings in range(ceiling.bit_length()) for base in (16, 24))
        sizes = [*(size for size in ladder if size < ceiling), ceiling]
        times = dict(zip(sizes, interpolate(points, sizes), strict=True))
        best_rate = max(tokens / seconds for tokens, seconds in points)
        efficient = next((n for n in sizes if n / times[n] >= _LEAST_EFFICIENCY * best_rate), ceiling)
        # Until a step of decode has been measured, the fixed cost of the smallest chunk stands for one.
        least_tokens, least_seconds = points[0]
        ordinary = self.decode.near(max(streams, 1)) or least_seconds - least_tokens / best_rate
        budget = max(_UNNOTICED_SECONDS, _ORDINARY_STEPS * ordinary, _NEARLY_FREE * times[efficient])
        return max(size for size in sizes if times[size] <= budget)
