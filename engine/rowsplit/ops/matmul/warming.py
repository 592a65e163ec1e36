"""Has each matvec fetch the first weights of the next ones into a GPU's second-level cache.

Between one matvec's last load and the next one's first, memory would otherwise stand idle for a launch,
and for any small kernels in between. It changes no result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from rowsplit.program import Argument, Buffer, Launch

_RANGES = 3
_PART_ARGUMENTS = 7
NOTHING_LATER: tuple[Argument, ...] = (None, 0, 0) * _RANGES
"""The last arguments of matvec.cl."""

Step = TypeVar("Step")


@dataclass(frozen=True)
class Warming:
    gap_kib: int = 24
    """What memory could deliver to each SM between two matvecs."""
    kernel_kib: int = 48
    """And during each other kernel between them."""
    most_kib: int = 160


def warm_ahead(run: Sequence[Step], buffers: Mapping[str, Buffer], units: int, tuning: Warming) -> list[Step]:
    matvecs = [(at, step) for at, step in enumerate(run) if isinstance(step, Launch) and _warms(step)]
    warmed: dict[int, float] = {}
    result = list(run)
    for number, (at, launch) in enumerate(matvecs[:-1]):
        between = matvecs[number + 1][0] - at - 1
        budget = float(min(tuning.gap_kib + between * tuning.kernel_kib, tuning.most_kib) * units << 10)
        ranges: list[Argument] = []
        for later_at, later in matvecs[number + 1 : number + 3]:
            names = [str(n) for n in later.arguments[: _RANGES * _PART_ARGUMENTS : _PART_ARGUMENTS] if n]
            # Which experts will be needed is not known yet.
            if dict(later.kernel.defines)["USED"] or len(ranges) + 3 * len(names) > len(NOTHING_LATER):
                break
            total, before = sum(buffers[name].size_bytes for name in names), warmed.get(later_at, 0.0)
            warmed[later_at] = after = min(1.0, before + budget / total)
            budget -= (after - before) * total
            for name in names if after > before else ():
                ranges += [
                    name,
                    *(int(share * buffers[name].size_bytes) // 16 * 16 for share in (before, after)),
                ]
        kept = launch.arguments[: -len(NOTHING_LATER)]
        result[at] = replace(launch, arguments=(*kept, *ranges, *NOTHING_LATER[len(ranges) :]))  # type: ignore[call-overload]
    return result


def _warms(launch: Launch) -> bool:
    return launch.kernel.files[-1:] == ("rowsplit/ops/matmul/matvec.cl",)
