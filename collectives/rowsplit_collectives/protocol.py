"""The one protocol that every transport follows: put your piece in a slot, pass a fence, get the rest.

All-gather, send and allreduce are all an `Exchange`. An allreduce gathers the addends side by side,
and each receiver then sums them in rank order. A slot is written only after a fence has shown that
its last readers are done with it.

Where kernels carry an exchange in which every member sends and receives, it may be fused: one kernel does all
of it, and the data carries the fence (see fused.cl).

A domain is the ranks that can map one slot. Where an exchange spans domains, each has its own slot and
its own fence, and a piece crosses to each domain once, between the put and the fence.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

MOST_FUSED_RANKS = 8
PACKET_ROWS = 8
"""A fused exchange of up to so many rows goes in packets, and a larger one by rows with flags."""


@dataclass(frozen=True)
class Exchange:
    """Afterwards each receiver's buffer holds every piece. A piece is the same bytes of every row."""

    pieces: Mapping[int, tuple[int, int]]
    """The first and the end byte within a row that each sender gives."""
    receivers: tuple[int, ...]
    members: tuple[int, ...]
    pitch_bytes: int
    max_rows: int
    batch: str
    """Exchanges of one batch always run together; nothing is known of what ran before the first."""
    in_place: bool = False
    """The members all work in one copy of the buffer, so only the fence is needed."""
    shards: Mapping[int, tuple[int, int]] = field(default_factory=dict)
    """If given, each receiver gets only these bytes of each piece."""
    by_sender: bool = False
    """A receiver gets each sender's piece by itself, since they may have come by different ways."""
    fused: bool = False
    in_parcel: bool = False
    """Of a fused one: it is in three kernels, and may run beside others (see parcels.cl)."""

    def wanted(self, sender: int, receiver: int) -> tuple[int, int]:
        start, stop = self.pieces[sender]
        first, end = self.shards.get(receiver, (0, stop - start))
        return start + first, start + end


class Fence(msgspec.Struct, frozen=True, tag=True):
    """Publish `index`, counted from the submission's base, and wait until each of `peers` has too."""

    index: int
    peers: tuple[int, ...]


class Put(msgspec.Struct, frozen=True, tag=True):
    """Copy bytes `start:stop` of each row from the buffer to the slot."""

    slot: int
    start: int
    stop: int
    pitch_bytes: int
    readers: tuple[int, ...] = ()


class SendRecv(msgspec.Struct, frozen=True, tag=True):
    """Send and receive bytes of each row of the slot, as (a rank on another domain, start, stop)."""

    slot: int
    sends: tuple[tuple[int, int, int], ...]
    receives: tuple[tuple[int, int, int], ...]
    pitch_bytes: int


class Get(msgspec.Struct, frozen=True, tag=True):
    """Copy bytes `start:stop` of each row from the slot to the buffer."""

    slot: int
    start: int
    stop: int
    pitch_bytes: int
    sender: int | None = None
    """Whose bytes they are, in an exchange `by_sender`."""


Action = Fence | Put | SendRecv | Get


@dataclass(frozen=True)
class Fused:
    """What the kernel of a fused exchange needs. `index` counts as a fence's does."""

    slot: int
    flags: int | None
    """The slot of the rows' flags, or None for packets."""
    index: int


@dataclass(frozen=True)
class Schedule:
    """The actions of a sequence of exchanges, and the slots that they need."""

    actions: Sequence[Mapping[int, Sequence[Action]]]
    """For each exchange, what each member does; of a fused one, what comes before its kernel."""
    fused: Mapping[int, Fused]
    """By the exchange's number."""
    openings: Mapping[str, Mapping[int, Fence]]
    """For each batch that works in place, the fence that each member passes before anything else."""
    slot_bytes: Sequence[int]
    slot_members: Sequence[tuple[int, ...]]
    fences: int
    """The base of the sequence numbers must rise by this much from one submission to the next."""


def schedule(exchanges: Sequence[Exchange], domains: Sequence[Sequence[int]] = ()) -> Schedule:
    """With no `domains`, all ranks are on one."""
    domain_of = defaultdict(int, {rank: number for number, ranks in enumerate(domains) for rank in ranks})
    slots: dict[tuple[tuple[int, ...], int, str], int] = {}
    fused: dict[int, Fused] = {}
    slot_bytes: list[int] = []
    turns: dict[tuple[tuple[int, ...], str], int] = {}
    openings: dict[str, dict[int, Fence]] = {}
    planned: list[Mapping[int, Sequence[Action]]] = []
    fences = 0

    def barrier(members: tuple[int, ...]) -> dict[int, Fence]:
        nonlocal fences
        fences += 1
        peers = {r: tuple(p for p in members if p != r and domain_of[p] == domain_of[r]) for r in members}
        return {rank: Fence(fences, near) for rank, near in peers.items() if near}

    def reserve(members: tuple[int, ...], turn: int, contents: str, size_bytes: int) -> int:
        """Packets and flags have slots of their own, so that old data is never taken for one."""
        slot = slots.setdefault((members, turn % 2, contents), len(slots))
        slot_bytes.extend([0] * (slot + 1 - len(slot_bytes)))
        slot_bytes[slot] = max(slot_bytes[slot], size_bytes)
        return slot

    in_place = {exchange.batch: exchange.members for exchange in exchanges if exchange.in_place}
    for exchange in exchanges:
        members = exchange.members
        if exchange.batch in in_place:
            openings[exchange.batch] = barrier(in_place.pop(exchange.batch))
        if exchange.in_place:
            passed = barrier(members)
            planned.append({rank: [passed[rank]] if rank in passed else [] for rank in members})
            continue

        # Two slots take turns: whoever has passed the fence of one exchange has left the slot of the
        # one before. The first exchange of a batch has no such fence before it, so it adds one.
        turn = turns.get((members, exchange.batch), 0)
        turns[members, exchange.batch] = turn + 1
        rows = exchange.max_rows
        if in_packets := exchange.fused and not exchange.in_parcel and rows <= PACKET_ROWS:
            # Each member's packets begin on a cacheline, which holds eight.
            lines = -(-(exchange.pitch_bytes // 12) // 8) + len(members)
            slot = reserve(members, turn, "packets", 128 * lines * rows)
        else:
            slot = reserve(members, turn, "rows", exchange.pitch_bytes * rows)

        actions: dict[int, list[Action]] = {rank: [] for rank in members}
        if turn == 0:
            for rank, fence in barrier(members).items():
                actions[rank].append(fence)
        if exchange.fused:
            fences += 1
            flags = None if in_packets else reserve(members, turn, "flags", 16 * len(members) * rows)
            fused[len(planned)] = Fused(slot, flags, fences)
            planned.append(actions)
            continue
        for rank, (start, stop) in exchange.pieces.items():
            if readers := tuple(receiver for receiver in exchange.receivers if receiver != rank):
                actions[rank].append(Put(slot, start, stop, exchange.pitch_bytes, readers))
        for rank, send_recv in _send_recvs(exchange, slot, domain_of).items() if domains else ():
            actions[rank].append(send_recv)
        for rank, fence in barrier(members).items():
            actions[rank].append(fence)
        for rank in exchange.receivers:
            actions[rank] += _gets(exchange, slot, rank)
        planned.append(actions)
    return Schedule(planned, fused, openings, slot_bytes, [members for members, *_ in slots], fences)


def _gets(exchange: Exchange, slot: int, rank: int) -> list[Get]:
    missing = {sender: exchange.wanted(sender, rank) for sender in exchange.pieces if sender != rank}
    if exchange.by_sender:
        return [Get(slot, *piece, exchange.pitch_bytes, sender) for sender, piece in missing.items()]
    return [Get(slot, *piece, exchange.pitch_bytes) for piece in _merged(list(missing.values()))]


def _send_recvs(exchange: Exchange, slot: int, domain_of: Mapping[int, int]) -> dict[int, SendRecv]:
    receivers: dict[int, list[int]] = defaultdict(list)
    for rank in exchange.receivers:
        receivers[domain_of[rank]].append(rank)
    sends: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    receives: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for turn, sender in enumerate(exchange.pieces):
        for domain, ranks in receivers.items():
            if domain == domain_of[sender]:
                continue
            # Where they want the same bytes, a domain's receivers take turns to receive for it.
            for receiver in ranks if exchange.shards else [ranks[turn % len(ranks)]]:
                piece = exchange.wanted(sender, receiver)
                sends[sender].append((receiver, *piece))
                receives[receiver].append((sender, *piece))
    return {
        rank: SendRecv(slot, tuple(sends[rank]), tuple(receives[rank]), exchange.pitch_bytes)
        for rank in {*sends, *receives}
    }


def _merged(pieces: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(pieces):
        if merged and merged[-1][1] == start:
            start = merged.pop()[0]
        merged.append((start, stop))
    return merged
