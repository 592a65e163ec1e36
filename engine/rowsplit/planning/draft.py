"""Places and sizes a draft model. It lies whole on one session: its steps are too short to share out."""

from dataclasses import dataclass, replace
from functools import cached_property

from rowsplit.device import Device
from rowsplit.lower.draft import with_draft
from rowsplit.lower.exchanges import Transport
from rowsplit.lower.programs import Lowering
from rowsplit.models.registry import Model
from rowsplit.planning.buffer_sizes import BufferSizes, Sizer
from rowsplit.planning.cost import CostModel
from rowsplit.planning.hardware import HardwareProfile
from rowsplit.planning.topology import Topology
from rowsplit.program import Program
from rowsplit.step import Limits
from rowsplit_partition.plan import Plan, PlanRequest
from rowsplit_partition.planner import make_plan

_STEP_TOKENS = 256
"""It reads a prompt a chunk at a time between the model's steps, so its own need not be large."""


@dataclass(frozen=True)
class DraftPlacement:
    """A draft model on the session `rank`. `first_limits` are the model's, for any context."""

    model: Model
    rank: int
    device: Device
    first_limits: Limits
    shares_tokens: bool
    """Whether that is the only session, where both models can then read each other's sampled tokens."""

    @classmethod
    def fastest(
        cls, model: Model, topology: Topology, profile: HardwareProfile, limits: Limits
    ) -> "DraftPlacement":
        sessions = topology.sessions
        rank = max(range(len(sessions)), key=lambda rank: profile.of(sessions[rank]).speed.bytes_per_second)
        return cls(model, rank, sessions[rank].device, limits, len(sessions) == 1)

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.model.graph, PlanRequest(((0,),), (1.0,)))

    @cached_property
    def sizer(self) -> Sizer:
        limits = self.limits(self.first_limits)
        return Sizer(self._lowering(limits), 0, limits, CostModel(self.model.graph).structure)

    def limits(self, target: Limits) -> Limits:
        """Its own, beside a model with these. It has a KV pool for as many tokens."""
        step_tokens = max(min(_STEP_TOKENS, target.step_tokens), target.step_outputs)
        sizes = target.context, target.pages, step_tokens, target.most_sequences
        return replace(self.model.limits(*sizes, target.draft_tokens), is_draft=True)

    def sizes(self, target: Limits) -> BufferSizes:
        return self.sizer.sizes(self.limits(target))

    def added_to(self, sizes: BufferSizes, target: Limits) -> BufferSizes:
        own = self.sizes(target)
        return replace(
            sizes,
            weight_bytes=sizes.weight_bytes + own.weight_bytes,
            kv_bytes=sizes.kv_bytes + own.kv_bytes,
            scratch_bytes=sizes.scratch_bytes + own.scratch_bytes,
            largest_bytes=max(sizes.largest_bytes, own.largest_bytes),
        )

    def beside(self, program: Program, target: Limits) -> Program:
        """The session's Program with the draft model in it."""
        shared = [value.name for value in self.model.graph.carried if self.shares_tokens]
        return with_draft(program, self._lowering(self.limits(target)).program(0), shared)

    def _lowering(self, limits: Limits) -> Lowering:
        return Lowering(self.plan, [self.device], limits, Transport("staged"))
