"""Compares one topology's buffers and reserves with the memory that there is, for any context.

A run and a dry run both go by this, so what is planned is what is allocated.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from rowsplit.lower.offload.spec import Offload
from rowsplit.models.registry import Model
from rowsplit.ops.common.step_metadata import PAGE_TOKENS
from rowsplit.options import Options
from rowsplit.planning.buffer_sizes import BufferSizes, Obstacle
from rowsplit.planning.cost import CostModel, matrix_bytes
from rowsplit.planning.draft import DraftPlacement
from rowsplit.planning.hardware import HardwareProfile
from rowsplit.planning.memory_budget import MemoryBudget, memory_budgets, size_text
from rowsplit.planning.sessions import with_cores_for_drivers
from rowsplit.planning.topology import Topology
from rowsplit.step import Limits

LEAST_CONTEXT = 256
"""No default is shorter: a model that fits only with less is refused."""
USEFUL_CONTEXT = 4096
"""Weights spill, and more devices join, rather than let the default fall below this."""
DEFAULT_CONTEXTS = (32768, 16384, 8192)
"""The first that costs little is taken. Coding agents open with prompts of up to 25,000 tokens."""
_RECORDING_BYTES = 1 << 20
"""What CUDA's graphs take for a layer of host-resident experts, which has many launches in many buckets."""


@dataclass(frozen=True)
class BudgetUse:
    """What a plan needs of one budget."""

    budget: MemoryBudget
    need_bytes: int

    @property
    def short_bytes(self) -> int:
        """Negative where there is memory to spare."""
        return self.need_bytes - self.budget.size_bytes


def needed_context(model: Model, options: Options) -> int:
    """The context that a topology must be able to hold."""
    return options.context or min(model.trained_context, options.kv_tokens or USEFUL_CONTEXT)


class MemoryFit:
    """A topology's plan, what it needs of each budget, and the limits that follow."""

    def __init__(
        self,
        model: Model,
        options: Options,
        topology: Topology,
        costs: CostModel,
        profile: HardwareProfile,
        context: int | None = None,
    ) -> None:
        """`context` is the one to aim for, if it is not `needed_context`."""
        self.context = context or needed_context(model, options)
        topology = replace(topology, sessions=with_cores_for_drivers(topology.sessions))
        self.model, self.options, self.topology, self.costs = model, options, topology, costs
        self.profile, sessions = profile, topology.sessions
        first = {session.worker: rank for rank, session in reversed(list(enumerate(sessions)))}
        self.reserves = [
            profile.of(session).reserve_bytes if first[session.worker] == rank else 0
            for rank, session in enumerate(sessions)
        ]
        """A worker's reserve is on the account of its first session."""
        for rank, offload in topology.offloads.items():
            self.reserves[rank] += _RECORDING_BYTES * len(
                {n.layer for n in offload.nodes if n.op == "experts"}
            )
        self.plan = costs.plan(topology.request)
        offloading = [sessions[rank].name for rank in topology.offloads]
        self._budgets = memory_budgets(
            {session.name: session.device for session in sessions}, topology.caps, offloading
        )
        limits = self.limits_at(self.context)
        self._sizers = costs.sizers.of(topology, limits)
        self.draft = DraftPlacement.fastest(model.draft, topology, profile, limits) if model.draft else None
        self._known: dict[Limits, list[BufferSizes]] = {}
        self._dense_bytes: dict[int, int] = {}
        self._least_sizes(limits)

    @property
    def obstacles(self) -> Sequence[Obstacle]:
        return [obstacle for sizer in self._sizers for obstacle in sizer.obstacles]

    def limits_at(self, context: int, kv_tokens: int | None = None) -> Limits:
        options = self.options
        pages = -(-(kv_tokens or options.kv_tokens or context) // PAGE_TOKENS)
        step_tokens = options.step_tokens or self.topology.step_tokens
        streams = min(options.streams, step_tokens)
        limits = self.model.limits(context, pages, step_tokens, streams, options.most_draft_tokens)
        return replace(limits, deterministic=options.deterministic)

    def sizes(self, limits: Limits) -> list[BufferSizes]:
        """Of each session. A pool takes what is left of its GPU, as far as it has use for it."""
        sizes, offloads, sessions = (
            list(self._least_sizes(limits)),
            self.topology.offloads,
            self.topology.sessions,
        )
        pooled = {sessions[rank].name: rank for rank, offload in offloads.items() if offload.pinned}
        uses = self.least_uses(limits) if pooled else []
        for name, rank in pooled.items():
            # Slices of one GPU divide what is left by their host-resident bytes, so their caches are alike.
            own, left = sizes[rank], []
            for use in (use for use in uses if name in use.budget.sessions):
                sharing = sum(
                    sizes[pooled[other]].host_bytes for other in use.budget.sessions if other in pooled
                )
                left.append(-use.short_bytes * own.host_bytes // max(sharing, 1))
            useful = own.host_bytes if offloads[rank].cache_bytes is None else self.host_dense_bytes(rank)
            # Each matrix in the pool is aligned.
            useful += useful // 64 + (1 << 20) * bool(useful)
            more = min(*left, useful, sessions[rank].device.max_allocation_bytes - own.pool_bytes)
            pool_bytes = own.pool_bytes + max(more, 0)
            sizes[rank] = replace(
                own, pool_bytes=pool_bytes, largest_bytes=max(own.largest_bytes, pool_bytes)
            )
        return sizes

    def uses(self, limits: Limits) -> list[BudgetUse]:
        return self._uses(self.sizes(limits))

    def least_uses(self, limits: Limits) -> list[BudgetUse]:
        """With each pool as small as it may be."""
        return self._uses(self._least_sizes(limits))

    @cached_property
    def offloads(self) -> dict[int, Offload]:
        """The topology's, with their pools for `limits`."""
        sizes = self.sizes(self.limits)
        return {
            r: replace(offload, pool_bytes=sizes[r].pool_bytes)
            for r, offload in self.topology.offloads.items()
        }

    def host_dense_bytes(self, rank: int) -> int:
        if rank not in self._dense_bytes:
            nodes = {node for node in self.topology.offloads[rank].nodes if node.op == "matmul"}
            self._dense_bytes[rank] = sum(matrix_bytes(t, rank) for t in self.plan.tasks if t.node in nodes)
        return self._dense_bytes[rank]

    def _least_sizes(self, limits: Limits) -> list[BufferSizes]:
        if limits not in self._known:
            sizes = self._known[limits] = [sizer.sizes(limits) for sizer in self._sizers]
            if (draft := self.draft) is not None:
                self._known[limits][draft.rank] = draft.added_to(self._known[limits][draft.rank], limits)
            for rank, offload in self.topology.offloads.items():
                own, cache_bytes = sizes[rank], offload.pinned and offload.cache_bytes
                # A cache of a size that the user has fixed must fit beside the staging of a step of decode.
                pool_bytes = max(
                    own.least_pool_bytes, cache_bytes + own.decode_pool_bytes if cache_bytes else 0
                )
                sizes[rank] = replace(
                    own, pool_bytes=pool_bytes, largest_bytes=max(own.largest_bytes, pool_bytes)
                )
        return self._known[limits]

    def _uses(self, sizes: Sequence[BufferSizes]) -> list[BudgetUse]:
        ranks = {session.name: rank for rank, session in enumerate(self.topology.sessions)}

        def need_bytes(budget: MemoryBudget) -> int:
            own = sum(sizes[ranks[name]].total_bytes + self.reserves[ranks[name]] for name in budget.sessions)
            return own + sum(sizes[ranks[name]].host_bytes for name in budget.hosted)

        return [BudgetUse(budget, need_bytes(budget)) for budget in self._budgets]

    def fits_with(self, limits: Limits) -> bool:
        return not self.obstacles and max(self._excesses(limits)) <= 0

    def holds(self, context: int) -> bool:
        return self.fits_with(self.limits_at(context))

    @property
    def fits(self) -> bool:
        return self.fits_with(self.limits)

    @cached_property
    def limits(self) -> Limits:
        """Those asked for, or else those of the longest default context that this topology holds."""
        model, options = self.model, self.options
        if options.context or options.kv_tokens:
            return self.limits_at(self.context)
        # Beside host-resident weights, a longer context is never free: it takes from their cache.
        contexts = [self.context] if self.topology.offloads else DEFAULT_CONTEXTS
        *longer, usual = (self.limits_at(min(model.trained_context, most)) for most in contexts)
        if not self.fits_with(usual):
            largest = self.largest_context // LEAST_CONTEXT * LEAST_CONTEXT
            return self.limits_at(max(largest, min(usual.context, LEAST_CONTEXT)))
        # Other programs need RAM too, so a longer default takes at most half of what is left of it.
        cpus = {session.name for session in self.topology.sessions if session.device.kind == "cpu"}
        for limits in filter(self.fits_with, longer):
            pairs = zip(self.uses(limits), self.uses(usual), strict=True)
            in_ram = [pair for pair in pairs if pair[0].budget.is_ram or cpus & {*pair[0].budget.sessions}]
            if all(after.short_bytes <= before.short_bytes / 2 for after, before in in_ram):
                return limits
        return usual

    @cached_property
    def largest_context(self) -> int:
        """With a KV pool of the same size, and up to what the model was trained for; 0 if none fits."""
        most = max(self.model.trained_context, self.options.context or 0)

        def excesses(pages: int) -> list[int]:
            tokens = min(pages * PAGE_TOKENS, most)
            return self._excesses(self.limits_at(tokens, tokens))

        low, high = 1, -(-most // PAGE_TOKENS)
        if self.obstacles or max(excesses(high)) <= 0:
            return 0 if self.obstacles else most
        if max(excesses(low)) > 0:
            return 0
        tries = 0
        while high - low > 1:
            # Needs are nearly linear in the context, so interpolate first, and bisect if that fails.
            parts = [a / (a - b) for a, b in zip(excesses(low), excesses(high), strict=True) if b > 0]
            guess = low + int((high - low) * (min(parts) if tries < 4 else 0.5))
            guess, tries = min(max(guess, low + 1), high - 1), tries + 1
            low, high = (guess, high) if max(excesses(guess)) <= 0 else (low, guess)
        return low * PAGE_TOKENS

    def refusal(self, without: Sequence[str] = (), largest_context: int | None = None) -> str:
        """One sentence with the device, the shortfall and what would fit, perhaps with another split."""
        sessions, limits = self.topology.sessions, self.limits
        lead = f"Without {', '.join(without)}, the model" if without else "The model"
        worst = max(self.uses(limits), key=lambda use: use.short_bytes)
        if worst.short_bytes > 0:
            allowed = "--memory allows" if worst.budget.capped else "it can spare"
            cause = (
                f"{lead} needs {size_text(worst.need_bytes)} on {worst.budget.name} at a context of "
                f"{limits.context}, which is {size_text(worst.short_bytes)} more than the "
                f"{size_text(worst.budget.size_bytes)} that {allowed}"
            )
            for ram in (use for use in self.uses(limits) if use.budget.hosted and use != worst):
                spare = size_text(ram.budget.size_bytes)
                cause += (
                    f", besides {size_text(ram.need_bytes)} of the {spare} that {ram.budget.name} can spare"
                )
        elif self.obstacles:
            obstacle = self.obstacles[0]
            cause = f"{lead} cannot run, as {sessions[obstacle.rank].name} {obstacle.reason}"
            ways = "cut it into slices, as in gpu0/2, or add" if obstacle.of_size else "add"
            return f"{cause}; {ways} a device that can run it to --devices."
        else:
            session, sizes = max(
                zip(sessions, self.sizes(limits), strict=True),
                key=lambda pair: pair[1].largest_bytes - pair[0].device.max_allocation_bytes,
            )
            cause = (
                f"{lead} needs a buffer of {size_text(sizes.largest_bytes)} on {session.name}, whose largest "
                f"allocation is {size_text(session.device.max_allocation_bytes)}"
            )
        return f"{cause}; {self._remedy(largest_context or self.largest_context)}."

    def _remedy(self, largest_context: int) -> str:
        if largest_context:
            flags = "--kv-tokens and --context" if self.options.kv_tokens else "--context"
            has_state = self.limits.states and self.limits.most_sequences > 1
            return f"{flags} {largest_context} would fit" + ", or more with lower --streams" * bool(has_state)
        limits = self.limits
        sizes = dict(
            zip((session.name for session in self.topology.sessions), self.sizes(limits), strict=True)
        )
        parts = []
        for use in self.uses(limits):
            held = sum(sizes[name].weight_bytes for name in use.budget.sessions)
            held += sum(sizes[name].host_bytes for name in use.budget.hosted)
            parts.append(1 - use.short_bytes / max(held, 1))
        part = min(parts)
        ways = ["change --ratio"] if self.options.shares and len(sizes) > 1 else []
        ways += ["lower --expert-cache"] if self.options.expert_cache_bytes and self.topology.offloads else []
        ways += ["change --n-cpu-moe"] if self.options.n_cpu_moe is not None else []
        ways += ["leave out --cpu-moe"] if self.options.cpu_moe and self.topology.offloads else []
        ways += ["raise --memory"] if any(budget.capped for budget in self._budgets) else []
        ways += ["lower --streams"] if (limits.states or limits.window) and limits.most_sequences > 1 else []
        more = " or ".join([*ways, "add a device"])
        if part <= 0:
            return f"not even its scratch and its worker fit, so {more}"
        fitting_bytes = part * sum(own.weight_bytes + own.host_bytes for own in sizes.values())
        return f"{size_text(fitting_bytes)} of weights would fit, so use a smaller quant, or {more}"

    def _excesses(self, limits: Limits) -> list[int]:
        """The bytes by which each budget, and each device's largest allocation, is overrun."""
        pairs = zip(self.topology.sessions, self._least_sizes(limits), strict=True)
        largest = [sizes.largest_bytes - session.device.max_allocation_bytes for session, sizes in pairs]
        return [use.short_bytes for use in self.least_uses(limits)] + largest
