"""Workers of which only ranks 0 and 1 can write to each other's inboxes, and rank 2 to that of rank 0.

Python loads this by its name. A CPU has no peer memory, so there each rank is given a part of the host's.
"""

import sys
from dataclasses import replace

REFUSED = dict.fromkeys([(0, 2), (1, 2), (2, 1)], "the test says so")


def refuse_some_pairs():
    from rowsplit.worker.shared_memory import SharedMemory, SharedViews, mixed_routes
    from rowsplit_collectives.host_memory import address_of

    usual_map, usual_open = SharedMemory.map, SharedMemory._open_peer_memory

    def map_on_a_cpu(self, device, queues, programs, byte):
        arena, rank = programs[0].arena, programs[0].rank
        if device.kind != "cpu" or not arena.inbox_bytes:
            return usual_map(self, device, queues, programs, byte)
        self.refusal = REFUSED[0, 2]
        size = arena.inbox_bytes
        whole = self._host_inbox(replace(arena, inbox_bytes=4 * size), [rank], byte)
        *own, shared = (whole[at : at + size] for at in range(0, 4 * size, size))
        inboxes = {peer: address_of(inbox) for peer, inbox in enumerate(own)}
        routes = mixed_routes(rank, inboxes, address_of(shared), REFUSED)
        return [SharedViews(placed=own[rank], routes=routes, detour=shared)]

    def open_on_a_gpu(self, *arguments):
        self.refusal = REFUSED[0, 2]
        return usual_open(self, *arguments)[0], REFUSED

    SharedMemory.map, SharedMemory._open_peer_memory = map_on_a_cpu, open_on_a_gpu


if "rowsplit.worker.main" in sys.orig_argv:
    refuse_some_pairs()
