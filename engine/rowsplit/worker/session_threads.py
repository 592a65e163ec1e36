"""Runs the front's calls on sessions: one thread queues their work, and another waits for it and answers.

So a step can be queued while the one before it still runs. Sessions that never block their caller may share
the two threads. The slices of a GPU go only as fast as the last of them is served, and with threads of their
own they would pass the interpreter's lock around at every call to the driver, each time waiting for a core.
"""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from rowsplit.drivers.environment import unfit_for_kernels
from rowsplit.drivers.protocol import Bytes
from rowsplit.errors import InputError, OutOfMemoryError, PinningError, RowsplitError
from rowsplit.ipc import messages
from rowsplit.ipc.channel import Channel
from rowsplit.worker.session import Session
from rowsplit.worker.shared_memory import SharedMemory
from rowsplit_collectives.fence import FenceError, FenceTable

_Pending = tuple[messages.Result, Callable[[], Bytes]]
"""A result, and the function that waits for its payload."""


class SessionThreads:
    """Each of the two threads ends at its first error, which it reports."""

    def __init__(self, rank: int, channel: Channel, fence_table: FenceTable, shared: SharedMemory) -> None:
        """`rank` is that of the first of `sessions`."""
        self._rank, self._channel, self._fence_table, self._shared = rank, channel, fence_table, shared
        self.sessions: Sequence[Session] = ()
        self.calls: SimpleQueue[tuple[messages.RemoteCall, bytes]] = SimpleQueue()
        self._pending: SimpleQueue[tuple[messages.RemoteCall, float, dict[int, _Pending]]] = SimpleQueue()
        self._busy_seconds: dict[int, float] = defaultdict(float)
        self._attached = rank
        """The rank whose work is being queued."""
        for loop in (self._queue_work, self._answer):
            threading.Thread(target=loop, daemon=True).start()

    def report(self, error: Exception, stage: str, rank: int) -> None:
        if isinstance(error, FenceError):
            return self._channel.send(messages.GaveUp(rank, error.rank, str(error)))
        reason = str(error) if isinstance(error, RowsplitError) else f"{type(error).__name__}: {error}"
        # A compiler whose disk fills up names neither the disk nor the folder.
        if stage == "loading" and (folder := os.environ.get("POCL_CACHE_DIR")):
            reason += (
                f" (the kernel folder {folder} {why})" if (why := unfit_for_kernels(Path(folder))) else ""
            )
        # It may name a path that is not UTF-8.
        reason = reason.encode(errors="backslashreplace").decode()
        self._channel.send(messages.Failed(rank, stage, reason, _kind_of(error)))
        return self._fence_table.fail(rank)

    def _queue_work(self) -> None:
        try:
            while True:
                call, payload = self.calls.get()
                self._pending.put((call, time.monotonic(), self._queue(call.command, payload)))
        except Exception as error:
            self.report(error, "step", self._attached)

    def _answer(self) -> None:
        ended: dict[int, float] = defaultdict(float)
        rank = self._rank
        try:
            while True:
                call, began, pending = self._pending.get()
                for rank, (result, wait) in pending.items():
                    payload = wait()
                    if isinstance(call.command, messages.RunStep):
                        if self._fence_table.aborted:
                            # Kernels have run on past their fences, so the step's results cannot be trusted.
                            awaited = self._fence_table.awaited(rank)
                            self.report(FenceError("did not reach its fence in time", awaited), "step", rank)
                            continue
                        now = time.monotonic()
                        self._busy_seconds[rank] += now - max(began, ended[rank])
                        ended[rank] = now
                    self._channel.send(messages.Return(call.id, rank, result), payload)
        except Exception as error:
            self.report(error, "step", rank)

    def _attaching(self) -> Iterator[Session]:
        """Each session in turn, ready for calls from this thread."""
        for session in self.sessions:
            self._attached = session.program.rank
            session.queue.attach()
            yield session

    def _queue(self, command: messages.Command, payload: bytes) -> dict[int, _Pending]:
        if not self.sessions:
            raise RowsplitError("no program is loaded")
        if not isinstance(command, messages.RunStep):
            return {each.program.rank: self._queue_one(each, command, payload) for each in self._attaching()}
        for step, table in command.before:
            self._run(step, table)
        spans = self._run(command, payload)
        pending: dict[int, _Pending] = {
            session.program.rank: (own, _read(session, command.read))
            for session, own in zip(self._attaching(), spans, strict=True)
        }
        for step in command.after:
            self._run(step, b"")
        for session in self._attaching() if command.after else ():
            # An OpenCL driver may hold work back until something is to wait for it.
            session.queue.mark()
        return pending

    def _queue_one(self, session: Session, command: messages.Command, payload: bytes) -> _Pending:
        match command:
            case messages.CopyKv():
                session.prompt_cache.copy(command.copies, session.buffers)
                return None, session.queue.mark()
            case messages.ReadValue():
                return None, _read(session, command)
            case messages.WriteValue() if command.value in session.program.buffer_of:
                session.queue.write(session.buffers[session.program.buffer_of[command.value]], payload)
                session.queue.finish()
            case messages.GetStatus():
                link = self._shared.in_peer_memory, self._shared.refusal
                times = self._busy_seconds[session.program.rank], session.waited_seconds()
                return messages.SessionStatus(
                    *times, session.broken_guards(), *link, *session.expert_counts()
                ), bytes
        return None, bytes

    def _run(self, step: messages.RunStep, table: bytes) -> list[list[messages.TimedSpan]]:
        """Each session's profile, which is empty unless the step asks for one."""
        for session in self._attaching():
            # Only the session that holds a draft model has that model's tables, and a step may have none.
            if step.table in session.buffers:
                session.write_table(step.table, table)
        deadline = time.monotonic() + step.seconds
        if step.profile:
            # A profile waits for its kernels, and they for those of the other sessions.
            profile = partial(
                _profile, step, deadline, threading.Barrier(len(self.sessions), timeout=step.seconds)
            )
            with ThreadPoolExecutor(len(self.sessions)) as pool:
                others = pool.map(profile, self.sessions[1:])
                return [profile(self.sessions[0]), *others]
        # Section by section, so that a full queue never waits for a peer's work that is yet to be queued.
        for section, rows in step.runs:
            for session in self._attaching():
                session.run(section, rows, step.fence_base, deadline)
        return [[] for _ in self.sessions]


def _profile(
    step: messages.RunStep, deadline: float, barrier: threading.Barrier, session: Session
) -> list[messages.TimedSpan]:
    """No session starts before all are ready, since a driver may not allocate while a peer's kernel spins."""

    def ready() -> None:
        # The barrier breaks if another session fails, and that one's error is the one to report.
        with suppress(threading.BrokenBarrierError):
            barrier.wait()

    try:
        session.queue.attach()
        return [span for run in step.runs for span in session.profile(*run, step.fence_base, deadline, ready)]
    except Exception:
        barrier.abort()
        raise


def _read(session: Session, read: messages.ReadValue | None) -> Callable[[], Bytes]:
    """What is asked for, if it is asked of this session; else only a mark of its queue's progress."""
    if read is None or read.rank != session.program.rank:
        return session.queue.mark()
    return session.queue.read(session.buffers[session.program.buffer_of[read.value]], read.size_bytes)


def _kind_of(error: Exception) -> messages.FailureKind:
    if isinstance(error, InputError):
        return "input"
    if isinstance(error, PinningError):
        return "pinning"
    # OpenCL allocates lazily, so any of pyopencl's calls may raise an error that has this method.
    lazily = getattr(error, "is_out_of_memory", bool)()
    if lazily or isinstance(error, MemoryError | OutOfMemoryError):
        return "memory"
    return "system" if isinstance(error, OSError) else "device"
