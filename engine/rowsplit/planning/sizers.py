"""Makes the sizers of each topology that a search tries, reusing all that earlier ones have worked out."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from rowsplit.lower.programs import Lowering
from rowsplit.planning.buffer_sizes import Sizer, without_context
from rowsplit.planning.cached_fuser import CachedFuser
from rowsplit.planning.topology import Topology
from rowsplit.planning.unit_buffers import UnitKinds
from rowsplit.step import Limits
from rowsplit_partition.graph import Node
from rowsplit_partition.plan import Plan, PlanRequest


class Sizers:
    """Of one graph. `plan_of` and `structure` are its CostModel's."""

    def __init__(self, plan_of: Callable[[PlanRequest], Plan], structure: Mapping[Node, int]) -> None:
        self._plan_of, self._kinds = plan_of, UnitKinds(structure)
        self._fusers: dict[PlanRequest, CachedFuser] = {}
        self._lowerings: dict[Hashable, Lowering] = {}
        self._sizers: dict[Hashable, list[Sizer]] = {}

    def fuser(self, request: PlanRequest) -> CachedFuser:
        if request not in self._fusers:
            self._fusers[request] = CachedFuser(self._plan_of(request))
        return self._fusers[request]

    def of(self, topology: Topology, limits: Limits) -> list[Sizer]:
        """One for each rank. They serve every context."""
        request, transport, offloads = topology.request, topology.transport, topology.offloads
        devices = tuple(session.device for session in topology.sessions)
        pinning = tuple((rank, offload.pinned) for rank, offload in offloads.items())
        frame = request, devices, transport, pinning, without_context(limits)
        key = frame, tuple(offloads.values())
        if key not in self._sizers:
            if frame in self._lowerings:
                lowering = self._lowerings[frame].with_offloads(offloads)
            else:
                lowering = self._lowerings[frame] = Lowering(
                    self._plan_of(request), devices, limits, transport, offloads, self.fuser(request)
                )
            self._sizers[key] = [
                Sizer(lowering, rank, limits, self._kinds, _manner_of_offload(topology, rank))
                for rank in range(len(devices))
            ]
        return self._sizers[key]


def _manner_of_offload(topology: Topology, rank: int) -> Hashable:
    """All that decides how a session uses its host-resident matrices, whichever those are."""
    if rank not in topology.offloads:
        return None
    names = [session.device.name for session in topology.sessions]
    return replace(topology.offloads[rank], nodes=frozenset()), names.count(names[rank])
