"""What the planner decides about one session's host-resident weights."""

from dataclasses import dataclass

from rowsplit.device import Device
from rowsplit_partition.graph import Node

SMALL_STEP_ROWS = 64
"""Up to this many rows, a step fetches experts on demand and the CPU may help. Larger steps stream ahead."""


@dataclass(frozen=True)
class HostSpeeds:
    """The rates by which host-resident work is divided, with the link and the CPU both busy."""

    link_bytes_per_second: float
    cpu_bytes_per_second: float
    cpu_flops: float

    def cpu_seconds(self, size_bytes: float, flops: float) -> float:
        return max(size_bytes / self.cpu_bytes_per_second, flops / self.cpu_flops)


@dataclass(frozen=True)
class Offload:
    """One session's host-resident weights. It changes no cut and no exchange of the plan."""

    nodes: frozenset[Node]
    """Nodes of `experts`, `matmul` or, if `pinned`, `embed`. Nodes that are fused with one follow it."""
    speeds: HostSpeeds
    pool_bytes: int = 0
    """The GPU memory that caches host-resident weights, and that large steps borrow for their scratch."""
    cache_bytes: int | None = None
    """The most of the pool that may hold experts."""
    pinned: bool = True
    """Whether kernels can read host memory. If not there is no pool, and the host makes every copy."""
    cpu: Device | None = None
    """The CPU that takes part of the arithmetic, with its threads as `units`."""

    @property
    def is_unaided(self) -> bool:
        """Whether it has neither a cache nor a CPU's help, so that every token fetches all of its weights."""
        return not self.pinned and self.cpu is None
