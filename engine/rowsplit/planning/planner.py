"""From a choice to one Program per session, or to a refusal. It reads no weight."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

from rowsplit.errors import InputError
from rowsplit.lower.joined import with_whole_step
from rowsplit.lower.programs import Lowered, Lowering
from rowsplit.lower.rounds import has_ngram_rounds, with_rounds
from rowsplit.models.registry import Model
from rowsplit.options import Options
from rowsplit.planning.context import largest_context
from rowsplit.planning.cost import CostModel
from rowsplit.planning.draft import DraftPlacement
from rowsplit.planning.hardware import HardwareProfile
from rowsplit.planning.memory_fit import MemoryFit
from rowsplit.planning.pipelining import decode_batches, prompt_chunk
from rowsplit.planning.prompt_cache import plan_prompt_cache
from rowsplit.planning.search import Choice, Search
from rowsplit.planning.topology import Topology
from rowsplit.step import Limits
from rowsplit_partition.plan import Plan
from rowsplit_partition.verifier import verify


@dataclass(frozen=True)
class ExecutionPlan:
    """A verified plan that fits its devices, with the limits that it was sized for."""

    topology: Topology
    plan: Plan
    limits: Limits
    notes: tuple[str, ...] = ()
    draft: DraftPlacement | None = None

    @cached_property
    def lowered(self) -> Lowered:
        devices = [session.device for session in self.topology.sessions]
        lowered = Lowering(
            self.plan, devices, self.limits, self.topology.transport, self.topology.offloads
        ).lowered()
        programs, draft = list(lowered.programs), self.draft
        in_rounds = self.limits.head or has_ngram_rounds(devices, self.limits)
        if draft is not None:
            programs[draft.rank] = draft.beside(programs[draft.rank], self.limits)
            in_rounds = draft.shares_tokens and not draft.model.recurrent
        if in_rounds:
            programs = list(with_rounds(self.plan, programs, devices, self.limits, lowered.fences))
        if len(programs) == 1 and devices[0].kind == "gpu" and not programs[0].host_bytes:
            programs = [with_whole_step(programs[0])]
        return replace(lowered, programs=programs)


def plan_fixed(model: Model, options: Options, topology: Topology) -> ExecutionPlan:
    """For a topology that is settled."""
    return accepted(Choice(MemoryFit(model, options, topology, CostModel(model.graph), HardwareProfile())))


def accepted(choice: Choice, without: Collection[str] = (), search: Search | None = None) -> ExecutionPlan:
    """Raises InputError if it does not fit. `without` names the sessions that were left out.

    With the `search` that made the choice, a refusal can name a context that only another split holds.
    """
    fit = choice.fit
    if not fit.fits:
        raise InputError(fit.refusal(sorted(without), largest_context(search, choice) if search else None))
    verify(fit.plan)
    prompt_cache = plan_prompt_cache(fit)
    if prompt_cache.refusal is not None:
        raise InputError(prompt_cache.refusal)
    limits = replace(
        fit.limits,
        prompt_cache=prompt_cache.slots,
        decode_batches=decode_batches(fit),
        prompt_chunk=prompt_chunk(fit),
        fixed_drafts=fit.options.draft_tokens is not None,
    )
    return ExecutionPlan(
        replace(fit.topology, offloads=fit.offloads), fit.plan, limits, choice.notes, fit.draft
    )
