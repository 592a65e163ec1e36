"""Chooses among the candidates, and finds a ratio with which the model fits.

Candidates are ranked by the predicted time of one request, prompt and reply together. The first whose
real buffers fit is taken, unless they make it slower than its rank assumed: by shorter steps, a smaller
cache, or more layers on a CPU.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from heapq import heapify, heappop, heappush
from itertools import islice
from math import ceil, inf

from rowsplit.errors import InputError
from rowsplit.models.registry import Model
from rowsplit.planning.buffer_sizes import BufferSizes
from rowsplit.planning.candidates import Candidate, Offer, names
from rowsplit.planning.cost import FREE_LINK, PROMPT_TOKENS, CostModel, Pace
from rowsplit.planning.cpu_fallback import with_cpu_fallback
from rowsplit.planning.hardware import HardwareProfile
from rowsplit.planning.memory_budget import fill, fill_in_order, memory_budgets
from rowsplit.planning.memory_fit import LEAST_CONTEXT, MemoryFit, needed_context
from rowsplit.planning.offload import Offloader, can_offload, ram_bytes
from rowsplit.planning.pipelining import evened
from rowsplit.planning.prediction import Predictor
from rowsplit.planning.sessions import SessionSpec, choose_transport
from rowsplit.planning.topology import Topology
from rowsplit_partition.cost import Link
from rowsplit_partition.plan import PlanRequest

_MOST_CANDIDATES_SIZED = 12
_MOST_CORRECTIONS = 6
_RATIO_STEPS = 256
_AS_ESTIMATED = 1.03
_TIGHT = 1.1
"""GPUs that seem to hold less than this much of the model may prove too small, so offloading stands by."""

_Links = Callable[[Sequence[SessionSpec]], Link]
Capacities = dict[str, float]
"""The largest share of the model that each session can hold."""


@dataclass(frozen=True)
class Choice:
    """The best topology that fits or, if none does, the one that comes nearest."""

    fit: MemoryFit
    notes: tuple[str, ...] = ()
    """What was chosen for the user, and why."""
    candidate: Candidate | None = None
    """None where the options left nothing to choose."""


class Search:
    """One model on one offer, with one profile, for one context."""

    def __init__(self, model: Model, offer: Offer, profile: HardwareProfile, costs: CostModel) -> None:
        self.model, self.offer, self.profile, self._costs = model, offer, profile, costs
        self._options, self._context = offer.options, needed_context(model, offer.options)
        self.offloader = Offloader(offer, profile, costs)
        self.sized_paces: dict[Candidate, Pace] = {}
        """Of the candidates that were found to fit. These are truer than `pace`."""
        self._too_long: dict[Candidate, int] = {}
        """The shortest context that each candidate has been found not to hold."""

    def at(self, context: int, *, fixed: bool = False) -> "Search":
        """The same search for another context. If it is `fixed`, as by the user, no other one will do."""
        other = Search(self.model, self.offer, self.profile, self._costs)
        other._context, other.offloader = context, self.offloader
        if fixed:
            other._options = replace(self._options, context=context, kv_tokens=None)
        if not self._options.kv_tokens:
            other._alone, other._too_long = self._alone, self._too_long
        return other

    def links_to_measure(self) -> list[tuple[SessionSpec, ...]]:
        """The groups of the candidate that would be best if links were free. No other link can matter."""
        if not self.offer.is_auto:
            return []
        best = islice(self.ranked(self.feasible, lambda _: FREE_LINK), 1)
        return [group for candidate in best for group in candidate.groups if len(group) > 1]

    def choose(self, *, first_fit: bool = False) -> Choice:
        """`first_fit` is quicker, for a caller that asks only whether anything fits."""
        offer, options = self.offer, self._options
        if offer.is_settled and not self.offloader.is_forced:
            choice = Choice(*self._fit(self._evened(offer.given), self._context))
            if choice.fit.holds(self._context) or not self._offloaded:
                return choice
        if (best := self._best_that_fits(first_fit)) is not None:
            return best

        # Whole layers need the least scratch, so they leave the most memory for a shorter context.
        candidate = max(self._candidates, key=lambda c: (len(c.sessions), len(c.groups), c.offloaded))
        choice = self._settle(candidate, self._context)
        if not choice.fit.fits and not options.context and not options.kv_tokens:
            return self._settle(candidate, min(self._context, LEAST_CONTEXT))
        return choice

    def _best_that_fits(self, first_fit: bool) -> Choice | None:
        is_auto, link = self.offer.is_auto, self.profile.link
        hopeful = [each for each in self.feasible if self._context < self._too_long.get(each, inf)]
        ordered = self.ranked(hopeful, link) if is_auto else hopeful
        best, best_seconds = None, inf
        for candidate in islice(ordered, _MOST_CANDIDATES_SIZED):
            if best and candidate.handicap * self.pace(candidate, link).request_seconds >= best_seconds:
                break
            choice = self._settle(candidate, self._context, nearest=False)
            if not choice.fit.holds(self._context):
                self._too_long[candidate] = self._context
                continue
            # A named mode takes the first that fits, unless each token would fetch all that left the GPU.
            is_unaided = any(own.is_unaided for own in choice.fit.topology.offloads.values())
            if first_fit or not (is_auto or is_unaided or best):
                return choice
            estimate = self.pace(candidate, link).request_seconds
            pace = self.sized_paces[candidate] = Predictor(choice.fit).pace()
            if (seconds := candidate.handicap * pace.request_seconds) < best_seconds:
                best, best_seconds = choice, seconds
            if is_auto and pace.request_seconds <= _AS_ESTIMATED * estimate:
                break
        return best

    def best_pace(self) -> Pace | None:
        """An estimate for what `choose` would give; None if nothing seems to fit."""
        best = next(self.ranked(self.feasible, self.profile.link), None)
        return None if best is None else self.pace(best, self.profile.link)

    @cached_property
    def capacities(self) -> Capacities:
        return self._capacities(self._context)

    @cached_property
    def feasible(self) -> list[Candidate]:
        """The candidates that seem to hold the model, and that have work for each of their sessions."""
        keeps_all = not self.offer.is_auto or self._options.shares
        return [
            candidate
            for candidate in self._candidates
            if self._seems_to_fit(candidate)
            and (keeps_all or all(self._ratio(candidate, self.capacities).values()))
        ]

    @cached_property
    def _resident(self) -> list[Candidate]:
        found = self.offer.candidates(self.profile)
        return [each for each in found if self._can_exchange(each)] or found

    def _can_exchange(self, candidate: Candidate) -> bool:
        """A transport that the user named rules out the devices that it cannot join."""
        try:
            choose_transport(candidate.sessions, self._options.transport)
        except InputError:
            return False
        return True

    @cached_property
    def _offloaded(self) -> list[Candidate]:
        """A CPU that must be a session takes what the GPUs cannot hold, unless the options offload."""
        found = [candidate for candidate in self._resident if all(map(can_offload, candidate.sessions))]
        if not found and self.offloader.is_forced:
            found = [candidate for candidate in self._resident if any(map(can_offload, candidate.sessions))]
        return [replace(candidate, offloaded=True) for candidate in found]

    @cached_property
    def _candidates(self) -> list[Candidate]:
        """In the order in which a named mode tries them: the GPUs, then host memory, then layers on a CPU."""
        if self.offloader.is_forced and self._offloaded:
            return self._offloaded
        found = [*self._resident[:1], *self._offloaded, *self._resident[1:]]
        if self.offloader.has_fixed_cache and self._offloaded:
            # A cache that does not fit is refused, and not got round by running layers on a CPU.
            return [each for each in found if all(s.device.kind == "gpu" for s in each.sessions)]
        return found

    def _lacking_bytes(self, candidate: Candidate) -> float:
        """Negative if its sessions seem to have memory to spare."""
        whole, capacity = self._whole(self._context), sum(self.capacities[s.name] for s in candidate.sessions)
        return (1 - capacity) * (whole.weight_bytes + whole.kv_bytes)

    def _seems_to_fit(self, candidate: Candidate) -> bool:
        capacity = sum(self.capacities[session.name] for session in candidate.sessions)
        if not candidate.offloaded:
            return capacity >= 1
        most_bytes = min(self.offloader.most_bytes, ram_bytes(candidate.groups))
        wanted = capacity < _TIGHT or self.offloader.is_forced
        return wanted and self._lacking_bytes(candidate) <= most_bytes

    def ranked(self, candidates: Sequence[Candidate], link: _Links) -> Iterator[Candidate]:
        """Best first. A candidate is planned only once its lower bound is the best that is left."""
        heap = [(each.handicap * self._bound(each), at, False) for at, each in enumerate(candidates)]
        heapify(heap)
        while heap:
            _, at, is_exact = heappop(heap)
            if is_exact:
                yield candidates[at]
            else:
                heappush(
                    heap,
                    (candidates[at].handicap * self.pace(candidates[at], link).request_seconds, at, True),
                )

    def pace(self, candidate: Candidate, link: _Links) -> Pace:
        topology, speeds = self._topology(candidate, self.capacities), self.profile.speeds(candidate.groups)
        sessions = topology.sessions
        pace = self._costs.pace(
            topology.request,
            [speeds[s.name] for s in sessions],
            lambda ranks: self._costs.as_used(
                link([sessions[r] for r in ranks]), topology.transport, offloaded=candidate.offloaded
            ),
        )
        return self._with_host_traffic(candidate, pace)

    def _bound(self, candidate: Candidate) -> float:
        speeds = self.profile.speeds(candidate.groups)
        pace = self._costs.best_pace([[speeds[s.name] for s in group] for group in candidate.groups])
        return self._with_host_traffic(candidate, pace).request_seconds

    def _with_host_traffic(self, candidate: Candidate, pace: Pace) -> Pace:
        if not candidate.offloaded:
            return pace
        traffic = self.offloader.estimate(candidate.groups, self._lacking_bytes(candidate))
        prefill = max(pace.prefill, traffic.stream_seconds(PROMPT_TOKENS, 0) / PROMPT_TOKENS)
        return Pace(pace.decode + traffic.decode_seconds(traffic.hit_rate), prefill)

    @cached_property
    def _alone(self) -> MemoryFit:
        session = self.offer.sessions[0]
        alone = Topology((session,), PlanRequest(((0,),), (1.0,)), choose_transport([session], "auto"))
        return MemoryFit(self.model, self._options, alone, self._costs, self.profile)

    def _whole(self, context: int) -> BufferSizes:
        """The whole model on one session, from which the memory that a share takes is estimated."""
        return self._alone.sizes(self._alone.limits_at(context))[0]

    def _capacities(self, context: int) -> Capacities:
        whole, sessions = self._whole(context), {session.name: session for session in self.offer.sessions}
        found = dict.fromkeys(sessions, inf)
        for budget in memory_budgets({n: s.device for n, s in sessions.items()}, self.offer.given.caps):
            own = [sessions[name] for name in budget.sessions]
            reserves = {session.worker: self.profile.of(session).reserve_bytes for session in own}
            free = max(budget.size_bytes - sum(reserves.values()) - len(own) * whole.scratch_bytes, 0)
            left, units = free / (whole.weight_bytes + whole.kv_bytes), sum(s.device.units for s in own)
            for session in own:
                # Slices divide their device's memory. Of unified memory, the GPU takes what it can first.
                part = left if budget.is_ram else left * session.device.units / units
                found[session.name] = min(found[session.name], part)
                left -= found[session.name] * budget.is_ram
        return found

    def _ratio(self, candidate: Candidate, capacities: Capacities) -> dict[str, float]:
        offer = self.offer
        if self._options.shares:
            return dict(zip(names(offer.given.sessions), offer.given.request.ratio, strict=True))
        rates = {session.name: self.profile.of(session).speed.bytes_per_second for session in offer.sessions}
        if offer.by_units:
            rates = {s.name: s.device.units for s in offer.sessions} | dict.fromkeys(
                names(offer.spares), 1e-3
            )
        groups = [names(group) for group in candidate.groups]
        divide = fill_in_order if candidate.fastest_first else fill
        shares = divide(
            *([sum(of[name] for name in group) for group in groups] for of in (rates, capacities))
        )
        ratio: dict[str, float] = {}
        for group, share in zip(groups, shares, strict=True):
            parts = fill([rates[name] for name in group], [capacities[name] / (share or 1) for name in group])
            ratio |= {name: share * part for name, part in zip(group, parts, strict=True)}
        return ratio

    def _topology(self, candidate: Candidate, capacities: Capacities) -> Topology:
        if self.offer.is_settled:
            return self.offer.given
        ratio = self._ratio(candidate, capacities)
        if candidate.offloaded and not self._options.shares:
            # Host memory makes up for a rough ratio, and then one plan serves the search for every context.
            ratio = {name: ceil(share * _RATIO_STEPS) / _RATIO_STEPS for name, share in ratio.items()}
        sessions = tuple(session for session in self.offer.sessions if session.name in ratio)
        ranks = {session.name: rank for rank, session in enumerate(sessions)}
        groups = tuple(tuple(ranks[session.name] for session in group) for group in candidate.groups)
        request = PlanRequest(groups, tuple(ratio[session.name] for session in sessions), candidate.mode)
        transport = choose_transport(sessions, self._options.transport)
        topology = Topology(sessions, request, transport, self.offer.given.caps)
        return (
            topology if candidate.offloaded or candidate.fastest_first else self._evened(topology, capacities)
        )

    def _evened(self, topology: Topology, capacities: Capacities | None = None) -> Topology:
        """It matters only where several streams take turns in layer groups."""
        if self._options.shares or self._options.streams == 1 or len(topology.groups) == 1:
            return topology
        return evened(topology, self.model.graph, capacities or self.capacities)

    def _settle(self, candidate: Candidate, context: int, *, nearest: bool = True) -> Choice:
        """Size it, and shrink the share of each session that is overfull, until it fits or cannot."""
        if candidate.offloaded:
            notes: tuple[str, ...] = ()

            def fit_of(topology: Topology) -> MemoryFit:
                nonlocal notes
                fit, notes = self._fit(topology, context)
                return fit

            topology = self._topology(candidate, self._capacities(context))
            fit = self.offloader.place(topology, context, fit_of, _request_seconds, nearest=nearest)
            return Choice(fit, notes, candidate)
        capacities, whole, tried = self._capacities(context), self._whole(context), []
        # A smaller correction would seldom move a cut.
        least = 0.4 / (self.model.graph.layers + 2) if len(candidate.groups) > 1 else 0.004
        for _ in range(1 if self._options.shares or len(candidate.sessions) == 1 else _MOST_CORRECTIONS):
            topology = self._topology(candidate, capacities)
            fit, notes = self._fit(topology, context)
            uses = fit.uses(fit.limits_at(context))
            tried.append((max(use.short_bytes for use in uses), Choice(fit, notes, candidate)))
            over = [use for use in uses if use.short_bytes > 0]
            if not over or sum(u.short_bytes for u in uses if len(u.budget.sessions) == 1 or u in over) > 0:
                break
            ratio = dict(zip(names(topology.sessions), topology.request.ratio, strict=True))
            for use in over:
                less = max(use.short_bytes / (whole.weight_bytes + whole.kv_bytes), least)
                for name in ratio.keys() & use.budget.sessions:
                    share = min(capacities[name], ratio[name])
                    capacities[name] = max(share - less / len(use.budget.sessions), 0.0)
        return min(tried, key=lambda entry: entry[0])[1]

    def _fit(self, topology: Topology, context: int) -> tuple[MemoryFit, tuple[str, ...]]:
        def fit(topology: Topology) -> MemoryFit:
            return MemoryFit(self.model, self._options, topology, self._costs, self.profile, context)

        return with_cpu_fallback(fit, topology, self.offer)


def _request_seconds(fit: MemoryFit) -> float:
    return Predictor(fit).pace().request_seconds
