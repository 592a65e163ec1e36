"""Runs the front's calls on one session: one thread queues its work, and another waits for it and answers.

So a step can be queued while the one before it still runs.
"""

import os
import threading
import time
from collections.abc import Callable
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
        self._rank, self._channel, self._fence_table, self._shared = rank, channel, fence_table, shared
        self.session: Session | None = None
        self.calls: SimpleQueue[tuple[messages.RemoteCall, bytes]] = SimpleQueue()
        self._pending: SimpleQueue[tuple[messages.RemoteCall, float, _Pending]] = SimpleQueue()
        self._busy_seconds = 0.0
        for loop in (self._queue_work, self._answer):
            threading.Thread(target=loop, daemon=True).start()

    def report(self, error: Exception, stage: str) -> None:
        if isinstance(error, FenceError):
            return self._channel.send(messages.GaveUp(self._rank, error.rank, str(error)))
        reason = str(error) if isinstance(error, RowsplitError) else f"{type(error).__name__}: {error}"
        # A compiler whose disk fills up names neither the disk nor the folder.
        if stage == "loading" and (folder := os.environ.get("POCL_CACHE_DIR")):
            reason += (
                f" (the kernel folder {folder} {why})" if (why := unfit_for_kernels(Path(folder))) else ""
            )
        # It may name a path that is not UTF-8.
        reason = reason.encode(errors="backslashreplace").decode()
        self._channel.send(messages.Failed(self._rank, stage, reason, _kind_of(error)))
        return self._fence_table.fail(self._rank)

    def _queue_work(self) -> None:
        try:
            while True:
                call, payload = self.calls.get()
                self._pending.put((call, time.monotonic(), self._queue(call.command, payload)))
        except Exception as error:
            self.report(error, "step")

    def _answer(self) -> None:
        ended = 0.0
        try:
            while True:
                call, began, (result, wait) = self._pending.get()
                payload = wait()
                if isinstance(call.command, messages.RunStep):
                    if self._fence_table.aborted:
                        # Kernels have run on past their fences, so what the step gave is not to be trusted.
                        awaited = self._fence_table.awaited(self._rank)
                        raise FenceError("did not reach its fence in time", awaited)
                    now = time.monotonic()
                    self._busy_seconds, ended = self._busy_seconds + now - max(began, ended), now
                self._channel.send(messages.Return(call.id, self._rank, result), payload)
        except Exception as error:
            self.report(error, "step")

    def _queue(self, command: messages.Command, payload: bytes) -> _Pending:
        session = self.session
        if session is None:
            raise RowsplitError("no program is loaded")
        session.queue.attach()
        match command:
            case messages.RunStep():
                for step, table in command.before:
                    self._run(session, step, table)
                pending = self._run(session, command, payload), self._read(session, command.read)
                for step in command.after:
                    self._run(session, step, b"")
                if command.after:
                    # An OpenCL driver may hold work back until something is to wait for it.
                    session.queue.mark()
                return pending
            case messages.CopyKv():
                session.prompt_cache.copy(command.copies, session.buffers)
                return None, session.queue.mark()
            case messages.ReadValue():
                return None, self._read(session, command)
            case messages.WriteValue() if command.value in session.program.buffer_of:
                session.queue.write(session.buffers[session.program.buffer_of[command.value]], payload)
                session.queue.finish()
            case messages.GetStatus():
                link = self._shared.in_peer_memory, self._shared.refusal
                times = self._busy_seconds, session.waited_seconds()
                return messages.SessionStatus(
                    *times, session.broken_guards(), *link, *session.expert_counts()
                ), bytes
        return None, bytes

    def _run(self, session: Session, step: messages.RunStep, table: bytes) -> list[messages.TimedSpan]:
        # Only the session that holds a draft model has that model's tables, and a step may have none.
        if step.table in session.buffers:
            session.write_table(step.table, table)
        timing, spans = (step.fence_base, time.monotonic() + step.seconds), []
        for section, rows in step.runs:
            if step.profile:
                spans += session.profile(section, rows, *timing)
            else:
                session.run(section, rows, *timing)
        return spans

    def _read(self, session: Session, read: messages.ReadValue | None) -> Callable[[], Bytes]:
        """What is asked for, if it is asked of this rank; else only a mark of the queue's progress."""
        if read is None or read.rank != self._rank:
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
