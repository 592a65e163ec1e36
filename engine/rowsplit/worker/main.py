"""The worker process. It owns one device, and runs each of that device's sessions on threads of its own.

Every call is answered once by each session, in order. The worker ends as soon as the front's end of
the channel closes, whatever it is doing. Run as `python -m rowsplit.worker.main CHANNEL FENCE_TABLE ARENA`,
with three inherited descriptors, or through mpi_main.py.
"""

import os
import socket
import sys
import threading
import time
from collections.abc import Sequence
from functools import partial
from queue import Queue as JoinableQueue
from queue import SimpleQueue

from rowsplit.cache import cache_dir
from rowsplit.device import Device
from rowsplit.drivers.environment import driver_environment, helper_environment
from rowsplit.drivers.host_resources import bind_to_cores
from rowsplit.drivers.protocol import Driver, Queue, open_driver
from rowsplit.errors import RowsplitError
from rowsplit.ipc import messages
from rowsplit.ipc.channel import Channel
from rowsplit.program import Program
from rowsplit.worker.session import POISON, Session
from rowsplit.worker.session_threads import SessionThreads
from rowsplit.worker.shared_memory import SharedMemory
from rowsplit.worker.weight_reader import WeightReader
from rowsplit_collectives.fence import FenceTable
from rowsplit_collectives.staged import Network

HEARTBEAT_SECONDS = 0.5


class Worker:
    """Receives the front's messages, loads programs, and hands every other call to its sessions."""

    def __init__(
        self, channel: Channel, fence_table: FenceTable, arena_descriptor: int, network: Network | None = None
    ) -> None:
        self._channel, self._fence_table, self._network = channel, fence_table, network
        self._shared = SharedMemory(arena_descriptor, self._all_gather)
        self._reader = WeightReader(channel)
        self._gathered: SimpleQueue[messages.Offers] = SimpleQueue()
        self._calls: JoinableQueue[tuple[messages.RemoteCall, bytes]] = JoinableQueue()
        """Loads, and the calls that must wait for one."""
        self._opening = opening = channel.expect(messages.OpenDevice)
        self._cache = opening.cache or cache_dir() / "kernels"
        # Before any thread starts, since threads inherit their cores.
        bind_to_cores(opening.cores, opening.host_cores)
        os.environ.update(driver_environment(opening.device, self._cache, sliced=len(opening.ranks) > 1))
        self._threads = [SessionThreads(rank, channel, fence_table, self._shared) for rank in opening.ranks]

    def serve(self) -> None:
        for loop in (self._beat, self._dispatch):
            threading.Thread(target=loop, daemon=True).start()
        try:
            while True:
                message, payload = self._channel.receive()
                match message:
                    case messages.RemoteCall():
                        if self._calls.unfinished_tasks or isinstance(message.command, messages.LoadPrograms):
                            self._calls.put((message, payload))
                        else:
                            self._hand_on(message, payload)
                    case messages.AllGather():
                        self._gathered.put(message.offers)
                    case messages.FileBytes():
                        self._reader.deliver(message.id, payload)
                    case messages.Abort():
                        self._fence_table.abort()
        finally:
            self._fence_table.abort()

    def _beat(self) -> None:
        while True:
            self._channel.send(messages.Heartbeat())
            time.sleep(HEARTBEAT_SECONDS)

    def _dispatch(self) -> None:
        try:
            driver = open_driver(self._opening.device, len(self._threads), self._cache)
            while True:
                call, payload = self._calls.get()
                if isinstance(call.command, messages.LoadPrograms):
                    self._load(driver, call.id, call.command)
                else:
                    self._hand_on(call, payload)
                # Only now may the reader hand calls on by itself, or one could overtake this.
                self._calls.task_done()
        except Exception as error:
            self._threads[0].report(error, "loading", self._opening.ranks[0])

    def _hand_on(self, call: messages.RemoteCall, payload: bytes) -> None:
        for threads in [each for each in self._threads if each.sessions] or self._threads:
            threads.calls.put((call, payload))

    def _all_gather(self, ranks: tuple[int, ...], offers: messages.Offers) -> messages.Offers:
        self._channel.send(messages.AllGather(ranks, offers))
        return self._gathered.get()

    def _load(self, driver: Driver, call_id: int, command: messages.LoadPrograms) -> None:
        """On one thread, while the sessions idle: a driver may not allocate while a peer's kernel spins."""
        device, programs = command.device, command.programs
        self._fence_table.abort()
        for threads, queue in zip(self._threads, driver.queues, strict=True):
            queue.attach()
            queue.release()
            for session in threads.sessions:
                session.host.finish()
            threads.sessions = ()
        self._shared.release()
        for program in programs:
            _check_limits(program, device)
        kernels = [kernel for program in programs for kernel in program.kernels]
        self._progress(messages.COMPILING, 0)
        driver.compile(kernels, device, lambda done, total: self._progress(messages.COMPILING, done / total))

        cpu_queues = self._cpu_queues(programs)
        views = self._shared.map(device, driver.queues, programs, POISON if command.guarded else 0)
        if (refusal := self._shared.refusal) is not None:
            partly = "partly " * self._shared.in_peer_memory
            self._progress(f"exchanging {partly}through host memory, for want of peer access ({refusal})", 0)

        total, loaded = sum(program.size_bytes("weight") + program.host_bytes for program in programs), 0

        def count(size_bytes: int) -> None:
            nonlocal loaded
            if (loaded + size_bytes) * 20 // total != loaded * 20 // total:
                stage = (
                    "receiving weights from the front" if self._reader.received_bytes else "loading weights"
                )
                self._progress(stage, (loaded + size_bytes) / total)
            loaded += size_bytes

        loads = [load for program in programs for load in program.loads]
        checking = partial(self._progress, "checking this host's copy of the model, once")
        self._reader.open(command.files, loads, command.slice_cache_bytes, checking)
        sessions = []
        for queue, cpu_queue, program, view in zip(driver.queues, cpu_queues, programs, views, strict=True):
            queue.attach()
            session = Session(
                queue, cpu_queue, program, self._fence_table, view, self._network, guarded=command.guarded
            )
            session.load_weights(self._reader, count)
            if device.has_device_addresses:
                session.prompt_cache.pin()
            session.record()
            sessions.append(session)
        self._reader.close()
        for threads, session in zip(self._threads, sessions, strict=True):
            self._progress("warming up", 0)
            session.warm_up(command.empty_tables, command.first_sequence)
            threads.sessions = [session]
        if device.has_graphs and not any(program.needs_the_host for program in programs):
            for threads in self._threads:
                threads.sessions = sessions if threads is self._threads[0] else ()
        # Fences may hold again once nobody is warming up. No step comes until every worker has answered.
        self._shared.barrier(tuple(range(command.rank_count)), self._opening.ranks)
        self._fence_table.reset(command.first_sequence)
        for session in sessions:
            allocated = messages.Allocated(
                session.weight_bytes, session.allocated_bytes, session.host.size_bytes
            )
            self._channel.send(messages.Return(call_id, session.program.rank, allocated))

    def _cpu_queues(self, programs: Sequence[Program]) -> Sequence[Queue | None]:
        """A queue for each session that the CPU helps. They share one pool of threads."""
        cpu = next((program.cpu for program in programs if program.cpu), None)
        if cpu is None:
            return [None] * len(programs)
        os.environ.update(helper_environment(cpu, self._cache))
        driver = open_driver(cpu, len(programs), self._cache)
        kernels = [kernel for program in programs for kernel in program.cpu_kernels]
        driver.compile(
            kernels, cpu, lambda done, total: self._progress(messages.COMPILING, done / max(total, 1))
        )
        return driver.queues

    def _progress(self, stage: str, fraction: float) -> None:
        self._channel.send(messages.Progress(stage, fraction))


def _check_limits(program: Program, device: Device) -> None:
    """Some drivers take more than they state, and fail later; and the harness states less than they do."""
    for name, buffer in program.buffers.items():
        if buffer.size_bytes > device.max_allocation_bytes and buffer.is_allocated:
            raise RowsplitError(f"{name} is over the largest allocation")
    for kernel in program.kernels:
        if kernel.group_size > device.max_group_size or kernel.large_local_bytes > device.local_bytes:
            raise RowsplitError(f"{kernel.entry} is over the largest work-group or the local memory")


def main() -> None:
    connection, fence_table, arena = map(int, sys.argv[1:])
    try:
        Worker(Channel(socket.socket(fileno=connection)), FenceTable(fence_table), arena).serve()
    except EOFError:
        # No clean-up: a driver's own would wait for kernels that may never end.
        os._exit(0)


if __name__ == "__main__":
    threading.excepthook = lambda _: os._exit(1)
    main()
