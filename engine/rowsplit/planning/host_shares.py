"""Divides a host's RAM among the sessions that keep weights in it. Each gets its need before any gets more.

Weights move in bundles, such as a layer's experts, which can be a large part of the memory that is left.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

Share = list[int]
"""The bundles of one session that are in host memory, by their places in `Claim.sizes`."""


@dataclass(frozen=True)
class Claim:
    """What one session would keep in host memory."""

    sizes: Sequence[int]
    """The bytes of its bundles, in the order in which they leave the GPU."""
    forced: int = 0
    """So many of the first must leave."""
    wanted: int = 0
    """So many of the first leave if there is room for them."""
    need_bytes: float = 0.0
    """What must leave for the rest to fit on the GPU."""

    def bytes_of(self, share: Share) -> int:
        return sum(self.sizes[at] for at in share)


def divide_ram(claims: Sequence[Claim], ram_bytes: float) -> list[Share]:
    """Where the needs cannot all be met, the shares fill the RAM. Only forced ones overrun it."""
    shares = [_in_order(claim) for claim in claims]
    held = [claim.bytes_of(share) for claim, share in zip(claims, shares, strict=True)]
    sessions = range(len(claims))

    def surplus(session: int) -> float:
        return held[session] - claims[session].need_bytes

    def take(session: int, bundle: int) -> None:
        if sum(held) + claims[session].sizes[bundle] <= ram_bytes:
            shares[session].append(bundle)
            held[session] += claims[session].sizes[bundle]

    for session in sorted(sessions, key=surplus, reverse=True):
        if sum(held) > ram_bytes:
            shares[session] = _closely(claims[session], shares[session])
            held[session] = claims[session].bytes_of(shares[session])
    while sum(held) > ram_bytes and (able := [s for s in sessions if len(shares[s]) > claims[s].forced]):
        session = max(able, key=surplus)
        held[session] -= claims[session].sizes[shares[session].pop()]
    for session in sorted(sessions, key=surplus):
        for bundle in sorted({*range(len(claims[session].sizes))} - {*shares[session]}):
            if surplus(session) < 0:
                take(session, bundle)
    # What is left goes to all alike, so that a group's sessions keep about the same layers.
    wishes = [((at + 1) / claims[s].wanted, s, at) for s in sessions for at in range(claims[s].wanted)]
    for _, session, bundle in sorted(wishes):
        if len(shares[session]) == bundle and max(shares[session], default=-1) < bundle:
            take(session, bundle)
    return shares


def _in_order(claim: Claim) -> Share:
    """The fewest first bundles that meet the need."""
    count = sum(edge < claim.need_bytes for edge in accumulate(claim.sizes[:-1], initial=0))
    return list(range(min(max(count, claim.forced), len(claim.sizes))))


def _closely(claim: Claim, share: Share) -> Share:
    """With smaller bundles from further on in place of the last, if they meet the need in fewer bytes."""
    if len(share) <= claim.forced:
        return share
    closer, left = share[:-1], claim.need_bytes - claim.bytes_of(share[:-1])
    later = list(range(len(closer), len(claim.sizes)))
    for at in list(later):
        if claim.sizes[at] < left:
            closer.append(at)
            later.remove(at)
            left -= claim.sizes[at]
    if later:
        closer.append(min(later, key=claim.sizes.__getitem__))
    return min(share, closer, key=claim.bytes_of)
