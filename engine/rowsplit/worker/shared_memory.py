"""Maps the memory that a worker's sessions share with others: the arena, and the inboxes of several GPUs.

A rank writes to a peer's inbox on its GPU only if it could open that, and the peer saw a write arrive. Else
it writes to an inbox in host memory, which all share. The same kernels serve both.
"""

import ctypes
import json
import mmap
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rowsplit.device import Device
from rowsplit.drivers.protocol import Memory, Queue
from rowsplit.errors import DeviceError
from rowsplit.ipc.messages import Offers
from rowsplit.program import Arena, Program
from rowsplit_collectives.host_memory import address_of
from rowsplit_collectives.inboxes import Routes

if TYPE_CHECKING:
    from rowsplit.drivers.cuda import PeerMemory

_NOTHING = memoryview(b"")
_Refusals = dict[tuple[int, int], str]
"""Why one rank cannot write to the inbox on another's GPU, for each such pair."""


@dataclass(frozen=True)
class SharedViews:
    """The shared memory as one session sees it."""

    host: memoryview = _NOTHING
    """Holds the slots that the host copies through."""
    placed: memoryview = _NOTHING
    """Holds the buffers that have an `arena_at`, unless `on_device` does."""
    on_device: Memory = None
    routes: Routes | None = None
    """To and from the other ranks' inboxes, if there are any."""
    detour: memoryview = _NOTHING
    """The inbox in host memory, where only some of the ranks write there."""


class SharedMemory:
    """What one worker has mapped for the programs that it holds now."""

    def __init__(self, descriptor: int, all_gather: Callable[[tuple[int, ...], Offers], Offers]) -> None:
        """`all_gather` gives the offers of this worker's ranks, and waits for those of all that it names."""
        self._descriptor, self._all_gather = descriptor, all_gather
        self._peers: tuple[PeerMemory, tuple[int, ...], Sequence[int]] | None = None
        self.refusal: str | None = None
        """Why some or all of the GPUs exchange through host memory, if they do."""

    @property
    def in_peer_memory(self) -> bool:
        return self._peers is not None

    def barrier(self, ranks: tuple[int, ...], own: Sequence[int]) -> None:
        self._all_gather(ranks, dict.fromkeys(own, ("", "")))

    def release(self) -> None:
        if self._peers is not None:
            (memory, ranks, own), self._peers = self._peers, None
            memory.close_opened()
            # Memory may be freed only once no other process has it open.
            self.barrier(ranks, own)
            memory.free()

    def map(
        self, device: Device, queues: Sequence[Queue], programs: Sequence[Program], byte: int
    ) -> list[SharedViews]:
        """A view for each program. The memory is touched now, and starts full of `byte`."""
        own, queue = [program.rank for program in programs], queues[0]
        queue.attach()
        self.refusal = None
        whole = {
            arena: self._map(arena, device, queue, byte if arena.owner in own else None)
            for arena in dict.fromkeys(program.arena for program in programs)
        }
        views = [whole[program.arena] for program in programs]
        arena = programs[0].arena
        if not arena.inbox_bytes:
            return views
        inboxes: dict[int, int] = {}
        refused: _Refusals = {}
        if device.has_device_addresses:
            inboxes, refused = self._open_peer_memory(device, queue, arena, own, byte)
        if inboxes and not refused:
            return [replace(views[0], on_device=inboxes[rank], routes=Routes(inboxes)) for rank in own]
        host = self._host_inbox(arena, own, byte)
        on_device = queue.share(host) if device.has_device_addresses else None
        shared = on_device or address_of(host)
        if not inboxes:
            routes = Routes(dict.fromkeys(arena.ranks, shared), is_any_shared=True)
            return [SharedViews(views[0].host, host, on_device, routes)] * len(own)
        return [
            replace(
                views[0],
                on_device=inboxes[rank],
                routes=mixed_routes(rank, inboxes, shared, refused),
                detour=host,
            )
            for rank in own
        ]

    def _map(self, arena: Arena, device: Device, queue: Queue, byte: int | None) -> SharedViews:
        if not arena.size_bytes:
            return SharedViews()
        if arena.on_device:
            memory = queue.allocate({"arena": arena.size_bytes})["arena"]
            queue.fill(memory, byte or 0, arena.size_bytes)
            queue.finish()
            return SharedViews(on_device=memory)
        alone = len(arena.ranks) == 1
        host = memoryview(mmap.mmap(-1, arena.size_bytes)) if alone else self._shared(arena.size_bytes)
        if byte is not None:
            ctypes.memset(address_of(host), byte, len(host))
        return SharedViews(host, host, queue.share(host) if device.has_device_addresses else None)

    def _shared(self, size_bytes: int) -> memoryview:
        # Every worker that may be here now asks for the same size, so none can shrink it under another.
        if os.fstat(self._descriptor).st_size < size_bytes:
            os.ftruncate(self._descriptor, size_bytes)
        return memoryview(mmap.mmap(self._descriptor, size_bytes))

    def _host_inbox(self, arena: Arena, own: Sequence[int], byte: int) -> memoryview:
        self.barrier(arena.ranks, own)
        host = self._shared(arena.size_bytes + arena.inbox_bytes)[arena.size_bytes :]
        if arena.owner in own:
            ctypes.memset(address_of(host), byte, len(host))
        return host

    def _open_peer_memory(
        self, device: Device, queue: Queue, arena: Arena, own: Sequence[int], byte: int
    ) -> tuple[dict[int, int], _Refusals]:
        """The inboxes that this worker has, or has opened; none if no worker can write to another's."""
        from rowsplit.drivers.cuda import PeerMemory

        memory, ranks = PeerMemory(device), arena.ranks
        self._peers = memory, ranks, own
        inboxes = {rank: memory.allocate(arena.inbox_bytes) for rank in own}
        queue.attach()
        for address in inboxes.values():
            queue.fill(address, byte, arena.inbox_bytes)
        queue.finish()
        if len(own) == len(ranks):
            return inboxes, {}

        def attempt(action: Callable[[int], str], rank: int) -> tuple[str, str]:
            """Its result, or else why there is none."""
            try:
                return action(rank), ""
            except DeviceError as error:
                return "", f"{device.name}: {error}"

        def write_markers(peer: int) -> str:
            inboxes[peer] = memory.open(handles[peer][0])
            queue.attach()
            for rank in own:
                queue.write(inboxes[peer], _marker(rank), 4 * ranks.index(rank))
            queue.finish()
            return ""

        def shared_by_all(found: _Refusals) -> _Refusals:
            offers = dict.fromkeys(own, (json.dumps(list(found.items())), ""))
            gathered = (json.loads(text) for text, _ in self._all_gather(ranks, offers).values())
            return {(writer, reader): why for each in gathered for (writer, reader), why in each}

        handles = self._all_gather(
            ranks, {rank: attempt(lambda r: memory.export(inboxes[r]), rank) for rank in own}
        )
        others = [rank for rank in ranks if rank not in own]
        reasons = {peer: handles[peer][1] or attempt(write_markers, peer)[1] for peer in others}
        # Gathering these also tells each rank that all markers are written.
        refused = shared_by_all({(rank, peer): why for rank in own for peer, why in reasons.items() if why})
        queue.attach()
        # Some chipsets and virtual machines grant peer access and then drop what is written.
        lost, granted = {}, 0
        for rank in own:
            markers = queue.read(inboxes[rank], 4 * len(ranks))()
            for peer in (peer for peer in others if (peer, rank) not in refused):
                if markers[4 * ranks.index(peer) :][:4] == _marker(peer):
                    granted += 1
                else:
                    lost[peer, rank] = f"{device.name}: what a peer wrote did not arrive"
        refused |= shared_by_all(lost)
        self.refusal = next(iter(refused.values()), None)
        counts = self._all_gather(ranks, dict.fromkeys(own, (str(granted), "")))
        if any(int(count) for count, _ in counts.values()):
            return inboxes, refused
        self.release()
        queue.attach()
        return {}, refused


def mixed_routes(
    rank: int, inboxes: Mapping[int, int], shared: int, refused: Collection[tuple[int, int]]
) -> Routes:
    """`shared` is the address of the inbox in host memory. Each of `refused` is a writer and a reader."""
    addresses = {**inboxes, **{reader: shared for writer, reader in refused if writer == rank}}
    detoured = tuple(writer for writer, reader in refused if reader == rank)
    return Routes(addresses, True, detoured, shared - inboxes[rank])


def _marker(rank: int) -> bytes:
    return b"hi" + rank.to_bytes(2, "little")
