"""Workers agree on where their inboxes are, whatever one of them meets. Host memory stands in for GPUs'."""

import ctypes
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from rowsplit.device import Device
from rowsplit.errors import DeviceError
from rowsplit.program import Arena, Program
from rowsplit.worker.shared_memory import SharedMemory
from rowsplit_collectives.host_memory import address_of, create_shared

SIZE, WORKERS = 8192, ((0, 1), (2,))
ARENA = Arena(4096, ranks=(0, 1, 2), inbox_bytes=SIZE)
QUEUE = SimpleNamespace(
    attach=lambda: None,
    finish=lambda: None,
    share=address_of,
    fill=ctypes.memset,
    write=lambda address, data, offset: ctypes.memmove(address + offset, data, len(data)),
    read=lambda address, size: lambda: ctypes.string_at(address, size),
)


CASES = {
    "granted": (None, {}, None),
    "refused": ("refused", {(0, 2), (1, 2), (2, 0), (2, 1)}, "NO_PEER"),
    "lost": ("lost", {(0, 2), (1, 2), (2, 0), (2, 1)}, "not arrive"),
    "refused one way": ("refused", {(2, 0), (2, 1)}, "NO_PEER"),
    "lost one way": ("lost", {(0, 2), (1, 2)}, "not arrive"),
}
"""What goes wrong, between which writers and readers, and the words that say so."""


@pytest.mark.parametrize("case", CASES)
def test_every_inbox_is_reached_by_all_and_freed_only_once_closed(monkeypatch, case):
    trouble, pairs, words = CASES[case]
    some_granted = len(pairs) < 4
    events, given, barrier = [], {}, threading.Barrier(len(WORKERS), timeout=10)

    class PeerMemory:
        def __init__(self, device):
            writers = WORKERS[int(device.name[-1])]
            self.trouble = trouble if any(writer in writers for writer, _ in pairs) else None

        def allocate(self, size_bytes):
            events.append(ctypes.create_string_buffer(size_bytes))
            return ctypes.addressof(events[-1])

        def open(self, exported):
            if self.trouble == "refused":
                raise DeviceError("NO_PEER")
            return self.allocate(SIZE) if self.trouble else int(exported)

        export = staticmethod(str)
        close_opened = staticmethod(lambda: events.append("close"))
        free = staticmethod(lambda: events.append("free"))

    def all_gather(ranks, values):
        given.update(values)
        barrier.wait()
        met = dict(given)
        barrier.wait()
        return met

    def work(number):
        shared, own = SharedMemory(descriptor, all_gather), WORKERS[number]
        device = Device(f"gpu{number}", "gpu", "cuda", "", 1, 1, 1, 1, 1)
        views = shared.map(device, [QUEUE], [Program(rank, {}, (), {}, ARENA, {}) for rank in own], 0)
        assert shared.in_peer_memory == some_granted and (not words or words in shared.refusal)
        barrier.wait()
        for rank, view in zip(own, views, strict=True):
            for address in view.routes.inboxes.values():
                QUEUE.write(address, bytes([rank + 1]), SIZE - 3 + rank)
        barrier.wait()
        seen = []
        for rank, view in zip(own, views, strict=True):
            routes = view.routes
            assert {(writer, rank) for writer in routes.detoured} == {
                pair for pair in pairs if pair[1] == rank and some_granted
            }
            assert routes.is_any_shared == bool(pairs)
            places = [
                view.on_device + routes.detour_bytes * (writer in routes.detoured) for writer in range(3)
            ]
            seen.append(bytes(QUEUE.read(at, SIZE)()[SIZE - 3 + writer] for writer, at in enumerate(places)))
        shared.release()
        return seen

    monkeypatch.setitem(sys.modules, "rowsplit.drivers.cuda", SimpleNamespace(PeerMemory=PeerMemory))
    descriptor = create_shared()
    with ThreadPoolExecutor(len(WORKERS)) as pool:
        assert list(pool.map(work, range(len(WORKERS)))) == [[b"\1\2\3"] * 2, [b"\1\2\3"]]
    os.close(descriptor)
    assert [event for event in events if isinstance(event, str)] == ["close", "close", "free", "free"]
