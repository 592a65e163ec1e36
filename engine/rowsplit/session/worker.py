"""The worker process. It owns one device, and runs each of that device's sessions on a thread of its own.

Every request is answered once by each session, in order. The worker ends as soon as the front's end of
the channel closes, whatever it is doing. Run as `python -m rowsplit.session.worker CHANNEL BOARD ARENA`,
with three inherited descriptors.
"""

import mmap
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from rowsplit.device import Device
from rowsplit.drivers.protocol import Bytes, Driver, Memory, open_driver
from rowsplit.errors import InputError, RowsplitError
from rowsplit.program import FENCES, Program
from rowsplit.session.channel import Channel, Message
from rowsplit.session.session import Session
from rowsplit_collectives.fence import Board, FenceError, blank_board

HEARTBEAT_SECONDS = 0.5

Answer = tuple[Any, Callable[[], Bytes] | None]
"""A JSON result, and what to wait on for the payload."""


class Worker:
    def __init__(self, channel: Channel, board: Board, arena_descriptor: int) -> None:
        self.channel, self.board, self._arena_descriptor = channel, board, arena_descriptor
        self._lanes: list[Lane] = []
        self._requests: SimpleQueue[tuple[Message, bytes]] = SimpleQueue()

    def serve(self) -> None:
        for job in (self._beat, self._dispatch):
            threading.Thread(target=job, daemon=True).start()
        while True:
            self._requests.put(self.channel.receive())

    def _beat(self) -> None:
        while True:
            self.channel.send({})
            time.sleep(HEARTBEAT_SECONDS)

    def _dispatch(self) -> None:
        opening, _ = self._requests.get()
        ranks: list[int] = opening["ranks"]
        try:
            driver = open_driver(Device.from_json(opening["device"]), len(ranks), Path(opening["cache"]))
            self._lanes = [Lane(self, rank) for rank in ranks]
            while True:
                request, payload = self._requests.get()
                if request["do"] == "load":
                    self._load(driver, request)
                    continue
                for lane in self._lanes:
                    lane.requests.put((request, payload))
        except Exception as error:
            self.report(ranks[0], error, "loading")

    def report(self, rank: int, error: Exception, doing: str) -> None:
        if not isinstance(error, FenceError):
            self.board.fail(rank)
        reason = (
            str(error)
            if isinstance(error, RowsplitError | FenceError)
            else f"{type(error).__name__}: {error}"
        )
        culprit = error.rank if isinstance(error, FenceError) and error.rank is not None else rank
        self.channel.send(
            {"error": reason, "rank": culprit, "doing": doing, "input": isinstance(error, InputError)}
        )

    def _load(self, driver: Driver, request: Message) -> None:
        """On one thread, while the lanes are idle: a driver may not allocate while a peer's kernel spins."""
        for lane, queue in zip(self._lanes, driver.queues, strict=True):
            queue.attach()
            queue.release()
            lane.session = None
        programs = [Program.from_json(data) for data in request["programs"]]
        kernels = [kernel for program in programs for kernel in program.kernels]
        device = Device.from_json(request["device"])
        driver.compile(kernels, device, lambda done, total: self._progress("compiling kernels", done / total))

        arena, first_queue = programs[0].arena, driver.queues[0]
        first_queue.attach()
        host_arena, device_arena = memoryview(b""), None
        if arena.on_device:
            device_arena = first_queue.allocate({"arena": arena.size_bytes})["arena"]
            first_queue.fill(device_arena, 0, arena.size_bytes)
            first_queue.finish()
        elif arena.size_bytes:
            host_arena = memoryview(mmap.mmap(self._arena_descriptor, arena.size_bytes))
            if device.driver == "cuda":
                device_arena = first_queue.share(host_arena)

        total, loaded = sum(program.size_bytes("weight") for program in programs), 0

        def count(size_bytes: int) -> None:
            nonlocal loaded
            if (loaded + size_bytes) * 20 // total != loaded * 20 // total:
                self._progress("loading weights", (loaded + size_bytes) / total)
            loaded += size_bytes

        sessions = []
        for queue, program in zip(driver.queues, programs, strict=True):
            queue.attach()
            sessions.append(
                Session(queue, program, self.board, host_arena, device_arena, guarded=request["guarded"])
            )
            sessions[-1].load_weights(count)
            sessions[-1].record()
        for lane, session in zip(self._lanes, sessions, strict=True):
            self._progress("warming up", 0)
            self._warm_up(session, request)
            lane.session = session
        for session in sessions:
            arena_bytes = arena.size_bytes if arena.owner == session.program.rank else 0
            result = {
                "weight_bytes": session.weight_bytes,
                "allocated_bytes": session.allocated_bytes + arena_bytes,
            }
            self.channel.send({"id": request["id"], "rank": session.program.rank, "result": result})

    def _warm_up(self, session: Session, request: Message) -> None:
        session.queue.attach()
        session.warm_up({name: bytes(table) for name, table in request["empty_tables"].items()})
        fences: Memory = session.buffers.get(FENCES)
        if fences is not None:
            session.queue.write(fences, blank_board(request["first_sequence"]))
            session.queue.finish()

    def _progress(self, doing: str, share: float) -> None:
        self.channel.send({"progress": doing, "share": share})


class Lane:
    """A session's two threads: one queues its work, and one waits for that work and answers."""

    def __init__(self, worker: Worker, rank: int) -> None:
        self._worker, self._rank = worker, rank
        self.session: Session | None = None
        self.requests: SimpleQueue[tuple[Message, bytes]] = SimpleQueue()
        self._answers: SimpleQueue[tuple[Message, float, Answer]] = SimpleQueue()
        self._busy_seconds = 0.0
        for job in (self._queue_work, self._answer):
            threading.Thread(target=job, daemon=True).start()

    def _queue_work(self) -> None:
        while True:
            request, payload = self.requests.get()
            try:
                began = time.monotonic()
                self._answers.put((request, began, self._do(request, payload)))
            except Exception as error:
                return self._worker.report(self._rank, error, request["do"])

    def _answer(self) -> None:
        ended = 0.0
        while True:
            request, began, (result, wait) = self._answers.get()
            try:
                payload = wait() if wait else b""
            except Exception as error:
                return self._worker.report(self._rank, error, request["do"])
            if request["do"] == "step":
                now = time.monotonic()
                self._busy_seconds, ended = self._busy_seconds + now - max(began, ended), now
            self._worker.channel.send({"id": request["id"], "rank": self._rank, "result": result}, payload)

    def _do(self, request: Message, payload: bytes) -> Answer:
        session = self.session
        if session is None:
            raise RowsplitError("no program is loaded")
        queue, buffers = session.queue, session.buffers
        queue.attach()
        match request["do"]:
            case "step":
                return self._step(session, request, payload)
            case "write":
                if request["value"] in session.program.homes:
                    queue.write(buffers[session.program.homes[request["value"]]], payload)
                    queue.finish()
                return None, None
            case "read":
                return None, self._read(session, request)
            case "guards":
                return session.broken_guards(), None
            case "times":
                return [self._busy_seconds, session.waited_seconds()], None
        raise RowsplitError(f"unknown request {request['do']!r}")

    def _step(self, session: Session, request: Message, table: bytes) -> Answer:
        buffer = request["table"]
        session.queue.write(session.buffers[buffer], table[: session.program.buffers[buffer].size_bytes])
        timing = request["base"], time.monotonic() + request["seconds"]
        spans = []
        for section, rows in request["runs"]:
            if request["profile"]:
                spans += session.profile(section, rows, *timing)
            else:
                session.run(section, rows, *timing)
        return spans, self._read(session, request)

    def _read(self, session: Session, request: Message) -> Callable[[], Bytes]:
        """What is asked for, if it is asked of this rank; else only a mark of the queue's progress."""
        rank, value, size_bytes = request["read"] or (None, "", 0)
        if rank == self._rank:
            return session.queue.read(session.buffers[session.program.homes[value]], size_bytes)
        return session.queue.mark()


def main() -> None:
    connection, board, arena = map(int, sys.argv[1:])
    try:
        Worker(Channel(socket.socket(fileno=connection)), Board(board), arena).serve()
    except EOFError:
        # No clean-up: a driver's own would wait for kernels that may never end.
        os._exit(0)


if __name__ == "__main__":
    threading.excepthook = lambda _: os._exit(1)
    main()
