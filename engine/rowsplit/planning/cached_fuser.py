"""Fuses a plan once, however many placements and step sizes are sized on it."""

from collections.abc import Hashable
from dataclasses import replace

from rowsplit.lower.fuse import Fuser, SessionStep, Unit
from rowsplit_partition.plan import Plan, Task


class CachedFuser(Fuser):
    """Sessions that fuse the same tasks get the same Unit, so what is worked out of it serves them all."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._by_rank: dict[tuple[int, bool], list[SessionStep]] = {}
        self._by_work: dict[Hashable, list[SessionStep]] = {}
        self._units: dict[tuple[Task, ...], Unit] = {}

    def steps(self, rank: int, *, fused: bool) -> list[SessionStep]:
        if (rank, fused) not in self._by_rank:
            # Fusion never looks at a share, so ranks that need and receive the same fuse alike.
            receives = tuple(rank in transfer.receivers for transfer in self._plan.transfers)
            work = tuple(self._needed(rank)), receives, fused
            if work not in self._by_work:
                self._by_work[work] = [
                    self._units.setdefault(step.tasks, step) if isinstance(step, Unit) else step
                    for step in super().steps(rank, fused=fused)
                ]
            self._by_rank[rank, fused] = [_for_rank(step, rank) for step in self._by_work[work]]
        return list(self._by_rank[rank, fused])


def _for_rank(step: SessionStep, rank: int) -> SessionStep:
    """Only the sum after an allreduce is a task of one rank, since fusion makes it."""
    if not isinstance(step, Unit) or rank in step.tasks[0].ranges:
        return step
    (task,) = step.tasks
    (whole,) = task.ranges.values()
    return replace(step, tasks=(replace(task, ranges={rank: whole}),))
