"""Starts the workers, sends them requests, and watches them. The front opens no device, so it outlives one.

The first fault, be it an error, a death, a freeze or a missed deadline, aborts every fence, fails every
open request and every later one, and kills the workers.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from rowsplit.device_spec import host_of
from rowsplit.drivers.protocol import Bytes
from rowsplit.errors import DeviceError, InputError, OutOfMemoryError, PinningError, RowsplitError
from rowsplit.ipc import messages
from rowsplit.ipc.channel import Channel
from rowsplit.ipc.outbox import Outbox
from rowsplit.options import Options
from rowsplit.planning.sessions import SessionSpec
from rowsplit.runtime.launch.local_launcher import LocalLauncher
from rowsplit.runtime.launch.mpi_job import JobError
from rowsplit.runtime.launch.mpi_launcher import MpiLauncher
from rowsplit.runtime.launch.remote_shell import RemoteShells
from rowsplit.runtime.model_files import ModelFiles

_ERRORS = {"device": DeviceError, "memory": OutOfMemoryError, "pinning": PinningError}
TICK_SECONDS = 0.25
_BLAME_TICKS = 6
FROZEN_SECONDS = 10.0
"""A worker beats twice a second whatever its device is doing, so only a stopped one is silent this long."""
OPENING_SECONDS = 60.0
COMPILING_SECONDS = 300.0
"""The longer silences allowed while a driver opens a busy GPU or compiles, which holds up its process."""


@dataclass
class Answers:
    """Each rank's result, and the payload of the one that sent any."""

    results: dict[int, Any] = field(default_factory=dict)
    payload: bytes = b""


@dataclass
class _OpenCall:
    future: Future[Any]
    convert: Callable[[Answers], Any]
    seconds_left: float
    answers: Answers = field(default_factory=Answers)


class _Worker:
    def __init__(
        self, number: int, sessions: Sequence[SessionSpec], cache: Path, remote_cache: Path | None
    ) -> None:
        self.number = number
        self.ranks = [rank for rank, session in enumerate(sessions) if session.worker == number]
        self.outbox = Outbox()
        first = sessions[self.ranks[0]]
        own_cache = remote_cache if host_of(first.name) else cache
        self.outbox.put(
            messages.OpenDevice(first.device, self.ranks, own_cache, first.cores, first.host_cores)
        )
        self.silent_seconds = 0.0
        self.excused_seconds = OPENING_SECONDS


class Supervisor:
    """The workers of one set of sessions, from their start to the first fault or to `close`."""

    def __init__(
        self,
        sessions: Sequence[SessionSpec],
        cache: Path,
        on_progress: Callable[[str, float], None] | None = None,
        options: Options | None = None,
        files: ModelFiles | None = None,
    ) -> None:
        """Callbacks run on the supervisor's own threads. Only MPI needs `options`.

        Weights are read from `files`, which the caller closes; by default each load opens its files anew.
        """
        self.options = options = options or Options()
        self.files, self.owns_files = files or ModelFiles(), files is None
        self._readers = ThreadPoolExecutor(4, "rowsplit-reader")
        self.sessions, self._on_progress = sessions, on_progress
        self.on_fault: Callable[[DeviceError], None] | None = None
        self._open: dict[int, _OpenCall] = {}
        self._gathering: dict[tuple[int, ...], messages.Offers] = {}
        self._gave_up: dict[int, tuple[int | None, str]] = {}
        """For each rank that left a step unfinished: whom it waited for, and what that one did."""
        self._ids, self._lock, self._stopped = count(), threading.Lock(), threading.Event()
        self._failure: RowsplitError | None = None
        self._lost: _Worker | None = None
        self._closed = False
        self._workers = [
            _Worker(n, sessions, cache, cache if options.kernel_cache else None)
            for n in dict.fromkeys(session.worker for session in sessions)
        ]
        self._threads: list[threading.Thread] = []
        isolated = options.transport == "mpi"
        self._launcher = (
            MpiLauncher(sessions, RemoteShells(options), isolated=isolated)
            if isolated or any(host_of(session.name) for session in sessions)
            else LocalLauncher(worker.number for worker in self._workers)
        )
        try:
            for worker in self._workers:
                self._start(self._connect_and_receive, worker)
            self._start(self._watch)
        except BaseException:
            self.close()
            raise

    @property
    def worker_ranks(self) -> list[list[int]]:
        return [worker.ranks for worker in self._workers]

    def forget_output(self) -> None:
        """After a load, so that the warnings of its compilers are not given as the cause of a later death."""
        self._launcher.forget_output()

    def pid(self, rank: int) -> int:
        """On its own host. Under MPI it is known once a request has been answered."""
        return self._launcher.pid(self.sessions[rank].worker)

    def request(
        self,
        command: messages.Command | Callable[[list[int]], messages.Command],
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
            self._open[number] = _OpenCall(future, convert, seconds)
            for worker in self._workers:
                own = command(worker.ranks) if callable(command) else command
                send = worker.outbox.hurry if isinstance(own, messages.RunStep) else worker.outbox.put
                send(messages.RemoteCall(number, own), payload)
        return future

    def statuses(self) -> list[messages.SessionStatus]:
        """Of each rank. It waits for the steps that are queued."""
        return [status for _, status in sorted(self.request(messages.GetStatus()).result().results.items())]

    def close(self) -> None:
        self._stop(DeviceError("The model has been closed."))
        with self._lock:
            closed, self._closed = self._closed, True
        if closed:
            return
        # The list grows while it is walked, if a worker has only just connected.
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(5)
        self._launcher.close()
        self._readers.shutdown(cancel_futures=True)
        if self.owns_files:
            self.files.close()

    def _start(self, loop: Callable[..., None], *arguments: Any) -> None:
        thread = threading.Thread(target=loop, args=arguments, daemon=True, name="rowsplit-supervisor")
        thread.start()
        self._threads.append(thread)

    def _connect_and_receive(self, worker: _Worker) -> None:
        try:
            channel = self._launcher.connect(worker.number)
            self._start(self._send, worker, channel)
            self._receive(worker, channel)
        except JobError as error:
            # Not this worker's fault more than another's.
            self._fail(DeviceError(f"The MPI job did not start ({error})."))
        except EOFError:
            # One death ends a whole MPI job, so only the first is reported.
            with self._lock:
                self._lost = self._lost or worker
            if self._lost is worker and not self._stopped.is_set():
                self._abort()
                self._fault(worker.ranks[0], f"lost its worker ({self._launcher.exit_reason(worker.number)})")
        except Exception as error:
            self._fault(worker.ranks[0], f"gave an answer that could not be used ({error!r})")

    def _send(self, worker: _Worker, channel: Channel) -> None:
        try:
            worker.outbox.drain(channel)
        except OSError:
            pass  # The receiving thread reports a worker that is gone.
        except Exception as error:
            # A load has no deadline, so it would wait for ever for the answer.
            self._fail(DeviceError(f"A request could not be sent to a worker ({error!r})."))

    def _receive(self, worker: _Worker, channel: Channel) -> None:
        while True:
            message, payload = channel.receive()
            worker.silent_seconds = 0
            match message:
                case messages.Return():
                    self._answered(message, payload)
                case messages.AllGather():
                    self._gather(message)
                case messages.GaveUp():
                    with self._lock:
                        self._gave_up.setdefault(message.rank, (message.awaited, message.reason))
                case messages.ReadFile():
                    self._readers.submit(self._send_file, worker, message)
                case messages.Failed(kind="input"):
                    self._stop(InputError(message.reason))
                case messages.Failed(kind="system"):
                    name = self.sessions[message.rank].name
                    self._fail(
                        DeviceError(f"The system refused session {name} something ({message.reason}).")
                    )
                case messages.Failed():
                    what = f"failed in {message.stage}: {message.reason}"
                    self._fault(message.rank, what, _ERRORS[message.kind])
                case messages.Progress():
                    compiling = message.stage == messages.COMPILING and message.fraction < 1
                    worker.excused_seconds = COMPILING_SECONDS if compiling else 0.0
                    if self._on_progress is not None:
                        host = host_of(self.sessions[worker.ranks[0]].name)
                        self._on_progress(f"host {host}: " * bool(host) + message.stage, message.fraction)

    def _send_file(self, worker: _Worker, asked: messages.ReadFile) -> None:
        try:
            worker.outbox.put(
                messages.FileBytes(asked.id), self.files[asked.path].read(asked.region).tobytes()
            )
        except InputError as error:
            self._stop(error)
        except Exception as error:
            self._fail(DeviceError(f"{asked.path} could not be read for a worker ({error!r})."))

    def _answered(self, message: messages.Return, payload: bytes) -> None:
        with self._lock:
            request = self._open.get(message.id)
            if request is None:
                return
            request.answers.results[message.rank] = message.result
            request.answers.payload = payload or request.answers.payload
            if len(request.answers.results) < len(self.sessions):
                return
            del self._open[message.id]
        try:
            result = request.convert(request.answers)
        except Exception as error:
            request.future.set_exception(error)
        else:
            request.future.set_result(result)

    def _gather(self, part: messages.AllGather) -> None:
        with self._lock:
            self._gathering.setdefault(part.ranks, {}).update(part.offers)
            if len(self._gathering[part.ranks]) < len(part.ranks):
                return
            whole = messages.AllGather(part.ranks, dict(sorted(self._gathering.pop(part.ranks).items())))
        for worker in self._workers:
            if worker.ranks[0] in part.ranks:
                worker.outbox.put(whole)

    def _watch(self) -> None:
        # Time is counted in ticks, so that suspending the front, or the machine, is nobody's fault.
        while not self._stopped.wait(TICK_SECONDS):
            for worker in self._workers:
                worker.silent_seconds += TICK_SECONDS
                if worker.silent_seconds > (patience := worker.excused_seconds or FROZEN_SECONDS):
                    self._fault(worker.ranks[0], f"is frozen: its worker was silent for {patience:.0f} s")
            with self._lock:
                oldest = next(iter(self._open.values()), None)
            if oldest is not None:
                oldest.seconds_left -= TICK_SECONDS
                if (oldest.seconds_left < 0 or self._gave_up) and self._lost is None:
                    self._blame(oldest)

    def _blame(self, request: _OpenCall) -> None:
        # Those that only wait leave at the abort, and say for whom they waited.
        self._abort()
        for _ in range(_BLAME_TICKS):
            self._stopped.wait(TICK_SECONDS)
            with self._lock:
                waits = {rank: wait for rank, wait in self._gave_up.items() if wait[0] is not None}
                silent = {*range(len(self.sessions))} - {*self._gave_up, *request.answers.results}
            awaited = dict(waits.values())
            if len(self._workers) == 1 or (len(silent) <= 1 and silent <= awaited.keys()):
                break
        rank = max(range(len(self.sessions)), key=lambda r: (r in silent, r not in waits, r in awaited))
        late = "did not finish its step by the deadline"
        if self._lost is None:
            self._fault(rank, late if request.seconds_left < 0 else awaited.get(rank, late))

    def _abort(self) -> None:
        for worker in self._workers:
            worker.outbox.put(messages.Abort())

    def _fault(self, rank: int, what: str, kind: type[DeviceError] = DeviceError) -> None:
        session = self.sessions[rank]
        self._fail(kind(f"Session {session.name} ({session.device.label}) {what}.", session.name))

    def _fail(self, error: DeviceError) -> None:
        if self._stop(error) and self.on_fault is not None:
            self.on_fault(error)

    def _stop(self, error: RowsplitError) -> bool:
        with self._lock:
            if self._failure is not None:
                return False
            self._failure, failed = error, list(self._open.values())
            self._open.clear()
        self._stopped.set()
        self._launcher.kill()
        for worker in self._workers:
            worker.outbox.close()
        for request in failed:
            request.future.set_exception(error)
        return True
