"""Cuts one axis into contiguous chunks: full coverage, no overlap, every inner edge on a granule."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import gcd

from rowsplit_partition.graph import Axis

LINE_BYTES = 128


@dataclass(frozen=True, order=True)
class Range:
    """The units of an axis from `start` up to `stop`."""

    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __str__(self) -> str:
        return f"{self.start}:{self.stop}"

    def contains(self, other: "Range") -> bool:
        return not other or (self.start <= other.start and other.stop <= self.stop)

    def scaled(self, factor: int) -> "Range":
        return Range(self.start * factor, self.stop * factor)


EMPTY = Range(0, 0)


def line_granule(unit_bytes: int, line_bytes: int = LINE_BYTES) -> int:
    """The fewest units of `unit_bytes` that fill whole cachelines."""
    return line_bytes // gcd(line_bytes, unit_bytes)


def pitch_bytes(row_bytes: int, line_bytes: int = LINE_BYTES) -> int:
    """A row padded to whole cachelines, so that every row starts a line."""
    return -(-row_bytes // line_bytes) * line_bytes


def cover(part: Range, of: Axis, on: Axis) -> Range:
    """The units of `on` that serve `part` of `of`. The two axes have one root."""
    if part.start == part.stop:
        return EMPTY
    if of.fan_out == on.fan_out:
        return part
    fine = part.scaled(of.fan_out)
    return Range(fine.start // on.fan_out, -(-fine.stop // on.fan_out))


def cut(size: int, granule: int, ratio: Sequence[float], owed: Sequence[float] = ()) -> tuple[Range, ...]:
    """One range per entry of `ratio`, in order. A ratio of zero gets nothing.

    `owed` is what earlier rounding left each session short of, in units, and is made good here.
    """
    return _cut(size, granule, tuple(ratio), tuple(owed))


@lru_cache(maxsize=1024)
def _cut(size: int, granule: int, ratio: tuple[float, ...], owed: tuple[float, ...]) -> tuple[Range, ...]:
    """Every layer of a model asks for the same few cuts."""
    total = sum(ratio)
    debts = owed or [0.0] * len(ratio)
    wanted = [size * share / total + debt for share, debt in zip(ratio, debts, strict=True)]
    active = [index for index, share in enumerate(ratio) if share > 0]
    granules = -(-size // granule)
    counts = [max(0, int(wanted[index] // granule)) if index in active else 0 for index in range(len(ratio))]

    def shortfall(index: int) -> float:
        return wanted[index] - counts[index] * granule

    while sum(counts) > granules:
        counts[min((index for index in active if counts[index]), key=shortfall)] -= 1
    while sum(counts) < granules:
        counts[max(active, key=shortfall)] += 1

    ranges, start = [], 0
    for count in counts:
        stop = min(size, start + count * granule)
        ranges.append(Range(start, stop) if count else EMPTY)
        start = stop
    return tuple(ranges)


def imbalance(size: int, granule: int, ratio: Sequence[float]) -> float:
    """How much longer the slowest session takes than it would under an exact cut; 1 is perfect."""
    total = sum(ratio)
    parts = cut(size, granule, ratio)
    return max(len(part) / (size * share / total) for part, share in zip(parts, ratio, strict=True) if share)
