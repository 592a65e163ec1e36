"""Where a value is, and the collective that reshards it for an op that needs it elsewhere."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from rowsplit_partition.chunks import EMPTY, Range
from rowsplit_partition.graph import Axis


@dataclass(frozen=True)
class Replicated:
    """Whole on each of `ranks`."""

    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Split:
    """Each rank has a range of `axis`. Ranges overlap only where a coarse axis is repeated."""

    axis: Axis
    ranges: Mapping[int, Range]


@dataclass(frozen=True)
class Partial:
    """Each of `ranks` has an addend."""

    ranks: tuple[int, ...]


Placement = Replicated | Split | Partial


class Collective(Enum):
    """How a transfer makes a value whole on its receivers."""

    SEND = "send"
    ALL_GATHER = "all-gather"
    ALLREDUCE = "allreduce"


RESHARDED_BY: Mapping[type[Placement], Collective] = {
    Replicated: Collective.SEND,
    Split: Collective.ALL_GATHER,
    Partial: Collective.ALLREDUCE,
}


def held(placement: Placement, rank: int, axis: Axis) -> Range:
    """The finished part that `rank` has of a value whose first axis is `axis`."""
    if isinstance(placement, Split):
        return placement.ranges.get(rank, EMPTY)
    if isinstance(placement, Replicated) and rank in placement.ranks:
        return Range(0, axis.size)
    return EMPTY


def is_in_place(placement: Placement, needs: Mapping[int, Range]) -> bool:
    """A quick test for the usual case, in which a value is read just where it was made."""
    if isinstance(placement, Split):
        return placement.ranges == needs
    return isinstance(placement, Replicated) and placement.ranks == tuple(needs)


def pieces(placement: Placement, axis: Axis) -> dict[int, Range]:
    """What each rank contributes to a transfer. Apart from addends, no unit is contributed twice."""
    if isinstance(placement, Partial):
        return dict.fromkeys(placement.ranks, Range(0, axis.size))
    if isinstance(placement, Replicated):
        return {placement.ranks[0]: Range(0, axis.size)}
    found, covered = {}, 0
    for rank, part in sorted(placement.ranges.items(), key=lambda item: item[1]):
        if part.stop > covered:
            found[rank] = Range(max(covered, part.start), part.stop)
            covered = part.stop
    return found
