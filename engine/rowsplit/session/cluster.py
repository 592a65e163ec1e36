"""Starts the workers, sends them requests, and watches them. The front opens no device, so it outlives one.

The first fault, be it an error, a death, a freeze or a missed deadline, aborts every fence, fails every
open request and every later one, and kills the workers.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from rowsplit.drivers.discovery import child_environment
from rowsplit.drivers.protocol import Bytes
from rowsplit.errors import DeviceError, InputError, RowsplitError
from rowsplit.options import Options
from rowsplit.session.channel import Channel, Message
from rowsplit.session.seats import Seat
from rowsplit_collectives.fence import Board
from rowsplit_collectives.shared import create_shared

TICK_SECONDS = 0.25
FROZEN_SECONDS = 10.0
"""A worker beats twice a second whatever its device is doing, so only a stopped one is silent this long."""


@dataclass
class Answers:
    """Each rank's result, and the payload of the one that sent any."""

    results: dict[int, Any] = field(default_factory=dict)
    payload: bytes = b""


@dataclass
class _Open:
    future: Future[Any]
    convert: Callable[[Answers], Any]
    seconds_left: float
    answers: Answers = field(default_factory=Answers)


class _Worker:
    def __init__(self, seats: dict[int, Seat], descriptors: tuple[int, int], cache: Path) -> None:
        self.ranks = list(seats)
        seat = seats[self.ranks[0]]
        ours, theirs = socket.socketpair()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            inherited = (theirs.fileno(), *descriptors)
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rowsplit.session.worker", *map(str, inherited)],
                pass_fds=inherited,
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                env=child_environment() | seat.environment(cache),
                # Out of the terminal's reach: Ctrl-C is for the front to act on.
                start_new_session=True,
            )
        if seat.cores and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(self.process.pid, seat.cores)
        self.channel = Channel(ours)
        self.outbox: SimpleQueue[tuple[Message, Bytes] | None] = SimpleQueue()
        self.outbox.put(({"device": seat.device.to_json(), "ranks": self.ranks, "cache": str(cache)}, b""))
        self.silent_seconds = -FROZEN_SECONDS * 5  # Starting Python on a cold disk is no freeze.

    def last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        status = self.process.returncode or 0
        cause = f"killed by {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
        self.log.seek(0)
        lines = self.log.read()[-2000:].decode(errors="replace").strip().splitlines()
        return f"{cause}: {lines[-1]}" if lines else cause


class Cluster:
    def __init__(
        self,
        seats: Sequence[Seat],
        cache: Path,
        on_progress: Callable[[str, float], None] | None = None,
        on_fault: Callable[[DeviceError], None] | None = None,
        options: Options | None = None,
    ) -> None:
        """Both callbacks run on the cluster's own threads."""
        self.seats, self._on_progress, self.on_fault = seats, on_progress, on_fault
        self._board_descriptor, self.arena_descriptor = create_shared(), create_shared()
        self.board = Board(self._board_descriptor)
        self._open: dict[int, _Open] = {}
        self._ids, self._lock, self._stopped = count(), threading.Lock(), threading.Event()
        self._failure: RowsplitError | None = None
        self._closed = False
        self._workers: list[_Worker] = []
        self._threads: list[threading.Thread] = []
        try:
            for number in dict.fromkeys(seat.worker for seat in seats):
                own = {rank: seat for rank, seat in enumerate(seats) if seat.worker == number}
                self._workers.append(_Worker(own, (self._board_descriptor, self.arena_descriptor), cache))
                self._start(self._send, self._workers[-1])
                self._start(self._receive, self._workers[-1])
            self._start(self._watch)
        except BaseException:
            self.close()
            raise

    def pid(self, rank: int) -> int:
        return next(worker.process.pid for worker in self._workers if rank in worker.ranks)

    def request(
        self,
        message: Message | Callable[[list[int]], Message],
        payload: Bytes = b"",
        *,
        seconds: float = float("inf"),
        convert: Callable[[Answers], Any] = lambda answers: answers,
    ) -> Future[Any]:
        """Ask every session, without blocking. `seconds` counts from when all earlier requests are done."""
        future: Future[Any] = Future()
        with self._lock:
            if self._failure is not None:
                future.set_exception(self._failure)
                return future
            number = next(self._ids)
            self._open[number] = _Open(future, convert, seconds)
            for worker in self._workers:
                own = message(worker.ranks) if callable(message) else message
                worker.outbox.put(({**own, "id": number}, payload))
        return future

    def close(self) -> None:
        self._stop(DeviceError("The model has been closed."))
        with self._lock:
            closed, self._closed = self._closed, True
        if closed:
            return
        for worker in self._workers:
            worker.process.wait()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(5)
        for worker in self._workers:
            worker.channel.close()
            worker.log.close()
        os.close(self._board_descriptor)
        os.close(self.arena_descriptor)

    def _start(self, job: Callable[..., None], *arguments: Any) -> None:
        self._threads.append(
            threading.Thread(target=job, args=arguments, daemon=True, name="rowsplit-cluster")
        )
        self._threads[-1].start()

    def _send(self, worker: _Worker) -> None:
        with contextlib.suppress(OSError):
            while (item := worker.outbox.get()) is not None:
                worker.channel.send(*item)

    def _receive(self, worker: _Worker) -> None:
        try:
            while True:
                message, payload = worker.channel.receive()
                worker.silent_seconds = 0
                if "id" in message:
                    self._answered(message, payload)
                elif "error" in message and message["input"]:
                    self._stop(InputError(message["error"]))
                elif "error" in message:
                    self._fault(message["rank"], f"failed in {message['doing']}: {message['error']}")
                elif "progress" in message and self._on_progress is not None:
                    self._on_progress(message["progress"], message["share"])
        except EOFError:
            if not self._stopped.is_set():
                self.board.abort()
                self._fault(worker.ranks[0], f"lost its worker ({worker.last_words()})")

    def _answered(self, message: Message, payload: bytes) -> None:
        with self._lock:
            request = self._open.get(message["id"])
            if request is None:
                return
            request.answers.results[message["rank"]] = message["result"]
            request.answers.payload = payload or request.answers.payload
            # After an abort kernels run on past their fences, so what a step gives is not to be trusted.
            distrusted = request.seconds_left != float("inf") and self.board.failure() is not None
            if len(request.answers.results) < len(self.seats) or distrusted:
                return
            del self._open[message["id"]]
        request.future.set_result(request.convert(request.answers))

    def _watch(self) -> None:
        # Time is counted in ticks, so that suspending the front, or the machine, is nobody's fault.
        while not self._stopped.wait(TICK_SECONDS):
            for worker in self._workers:
                worker.silent_seconds += TICK_SECONDS
                if worker.silent_seconds > FROZEN_SECONDS:
                    self._fault(
                        worker.ranks[0], f"is frozen: its worker was silent for {FROZEN_SECONDS:.0f} s"
                    )
            with self._lock:
                oldest = next(iter(self._open.values()), None)
            if oldest is not None:
                oldest.seconds_left -= TICK_SECONDS
                if oldest.seconds_left < 0:
                    self._missed_deadline(oldest)

    def _missed_deadline(self, request: _Open) -> None:
        # Those that only wait leave at the abort, and say for whom they waited.
        self.board.abort()
        self._stopped.wait(TICK_SECONDS)
        failure = self.board.failure()
        silent = [rank for rank in range(len(self.seats)) if rank not in request.answers.results]
        rank = failure.rank if failure is not None and failure.rank is not None else next(iter(silent), 0)
        self._fault(rank, "did not finish its step by the deadline")

    def _fault(self, rank: int, what: str) -> None:
        seat = self.seats[rank]
        error = DeviceError(f"Session {seat.name} ({seat.device.label}) {what}.", seat.name)
        if self._stop(error) and self.on_fault is not None:
            self.on_fault(error)

    def _stop(self, error: RowsplitError) -> bool:
        with self._lock:
            if self._failure is not None:
                return False
            self._failure, failed = error, list(self._open.values())
            self._open.clear()
        self._stopped.set()
        self.board.abort()
        for worker in self._workers:
            worker.outbox.put(None)
            worker.process.kill()
        for request in failed:
            request.future.set_exception(error)
        return True
