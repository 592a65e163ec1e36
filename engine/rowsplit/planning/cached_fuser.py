"""Fuses a plan once, however many placements and step sizes are sized on it."""

from rowsplit.lower.fuse import Fuser, SessionStep, Unit
from rowsplit_partition.plan import Plan, Task


class CachedFuser(Fuser):
    """Sessions that fuse the same tasks get the same Unit, so what is worked out of it serves them all."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._known_steps: dict[tuple[int, bool], list[SessionStep]] = {}
        self._known_units: dict[tuple[Task, ...], Unit] = {}

    def steps(self, rank: int, *, fused: bool) -> list[SessionStep]:
        if (rank, fused) not in self._known_steps:
            self._known_steps[rank, fused] = [
                self._known_units.setdefault(step.tasks, step) if isinstance(step, Unit) else step
                for step in super().steps(rank, fused=fused)
            ]
        return list(self._known_steps[rank, fused])
