"""Finds the best step whose scratch fits beside the weights that RAM cannot take from the GPUs.

Sizing a placement is slow, so each sizing is used to estimate what must leave, and the next one checks it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import inf
from operator import itemgetter

from rowsplit.planning.host_shares import Claim, Share, divide_ram
from rowsplit.planning.memory_fit import MemoryFit

DENSE_STEP_TOKENS = 2048
"""A step that hides the link for dense matrices. A longer one is not worth any of them leaving the GPU."""
_MOST_CORRECTIONS = 6

Needs = dict[int, float]
"""The bytes of each rank's bundles that must be in host memory."""
Shares = dict[int, Share]


class StepSearch:
    """For one topology and context. Claims and hosts go by rank, and `size` takes a step's tokens."""

    def __init__(
        self,
        claims: Mapping[int, Claim],
        hosts: Mapping[int, str],
        context: int,
        size: Callable[[Shares, int], MemoryFit],
    ) -> None:
        self._claims, self._hosts, self._context, self._size = claims, hosts, context, size
        self._ram_bytes = dict.fromkeys(hosts.values(), inf)
        """How much of the bundles each host holds, once a sizing has shown it."""

    def best_fit(
        self, longest: int, shortest: int, seconds: Callable[[MemoryFit], float], *, nearest: bool
    ) -> MemoryFit:
        """Steps halve from the one to the other. Only with `nearest` is a failure worth reporting.

        The first that fits is best, unless dense matrices stand in for experts that RAM cannot hold. Every
        token reads those, so then a shorter step may take fewer `seconds`.
        """
        known: list[tuple[int, Needs]] = []
        fits: list[tuple[float, MemoryFit]] = []
        for step in (longest >> times for times in range((longest // shortest).bit_length())):
            if step > shortest and len(known) > 1 and not self._is_met(_extrapolated(known, step), step):
                continue
            fit, shares, needs = self._settle(step, nearest=nearest and step == shortest and not fits)
            known.append((step, needs))
            if not self._fits(fit):
                continue
            is_in_order = all(share == list(range(len(share))) for share in shares.values())
            if is_in_order and not fits:
                return fit
            fits.append((seconds(fit), fit))
            if is_in_order or fits[-1][0] > fits[0][0]:
                break
        return min(fits, key=itemgetter(0))[1] if fits else fit

    def _settle(self, step: int, *, nearest: bool) -> tuple[MemoryFit, Shares, Needs]:
        """Corrects the shares until they fit, or cannot. The needs are those of the first sizing."""
        shares = self._shares(dict.fromkeys(self._claims, 0.0))
        fit = self._size(shares, step)
        # RAM also holds buffers that shrink with the step.
        self._ram_bytes = dict.fromkeys(self._ram_bytes, inf)
        first = needs = self._needs(fit, shares)
        for _ in range(_MOST_CORRECTIONS):
            if self._fits(fit) or not (nearest or self._is_met(needs, step)):
                break
            before, shares = shares, self._shares(needs)
            if shares == before:
                break
            fit = self._size(shares, step)
            # Needs only grow, so that the corrections end.
            needs = {rank: max(need, needs[rank]) for rank, need in self._needs(fit, shares).items()}
        return fit, shares, first

    def _fits(self, fit: MemoryFit) -> bool:
        """Whether memory suffices. No step or share can mend a fit's obstacles."""
        limits = fit.limits_at(self._context)
        pairs = zip(fit.topology.sessions, fit.sizes(limits), strict=True)
        if any(sizes.least_pool_bytes > session.device.max_allocation_bytes for session, sizes in pairs):
            return False
        return all(
            use.short_bytes <= 0
            for use in fit.least_uses(limits)
            if use.budget.hosted
            or any(fit.topology.sessions[rank].name in use.budget.sessions for rank in self._claims)
        )

    def _is_met(self, needs: Needs, step: int) -> bool:
        return all(
            self._claims[rank].bytes_of(share) >= needs[rank]
            and (step <= DENSE_STEP_TOKENS or max(share, default=-1) < self._claims[rank].wanted)
            for rank, share in self._shares(needs).items()
        )

    def _shares(self, needs: Needs) -> Shares:
        shares: Shares = {}
        for host, ram_bytes in self._ram_bytes.items():
            ranks = [rank for rank in self._claims if self._hosts[rank] == host]
            claims = [replace(self._claims[rank], need_bytes=needs[rank]) for rank in ranks]
            shares |= zip(ranks, divide_ram(claims, ram_bytes), strict=True)
        return shares

    def _needs(self, fit: MemoryFit, shares: Shares) -> Needs:
        """Each rank takes its part of what its budgets lack or have to spare. It also learns the RAM."""
        limits = fit.limits_at(self._context)
        sizes, ranks = fit.sizes(limits), {s.name: rank for rank, s in enumerate(fit.topology.sessions)}
        held = {rank: self._claims[rank].bytes_of(share) for rank, share in shares.items()}
        needs = dict.fromkeys(shares, -inf)
        for use in fit.least_uses(limits):
            if hosted := [ranks[name] for name in use.budget.hosted]:
                host, most = self._hosts[hosted[0]], sum(held[rank] for rank in hosted) - use.short_bytes
                self._ram_bytes[host] = min(self._ram_bytes[host], most)
                continue
            drawing = [ranks[name] for name in use.budget.sessions]
            weights = {rank: sizes[rank].weight_bytes + sizes[rank].host_bytes + 1 for rank in drawing}
            for rank in needs.keys() & drawing:
                part = weights[rank] / sum(weights.values())
                needs[rank] = max(needs[rank], held[rank] + use.short_bytes * part)
        return needs


def _extrapolated(known: Sequence[tuple[int, Needs]], step: int) -> Needs:
    """Scratch is the largest of several sizes that each grow with the step, so this is not too high."""
    longer, shorter = known[-2:]
    part = (step - shorter[0]) / (longer[0] - shorter[0])
    return {rank: need + part * (longer[1][rank] - need) for rank, need in shorter[1].items()}
