"""One pair of threads serves several sessions, whose kernels wait for each other."""

import threading
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from rowsplit.ipc import messages
from rowsplit.worker.session_threads import SessionThreads

RANKS = (2, 3, 4)


class StandIn:
    """Notes what it is asked to queue. A profile, like a real one, ends only once every session is in it."""

    def __init__(self, rank, log, barrier):
        self.program = SimpleNamespace(rank=rank, buffer_of={"logits": "logits"})
        self.buffers = {"step": None, "logits": None}
        self.queue = SimpleNamespace(attach=lambda: None, mark=lambda: bytes, read=lambda *_: lambda: b"row")
        self._log, self._barrier = log, barrier

    def write_table(self, name, table):
        self._log.append((table, self.program.rank))

    def run(self, section, rows, base, deadline):
        if section == f"fails on {self.program.rank}":
            raise RuntimeError("out of luck")
        self._log.append((section, self.program.rank))

    def profile(self, section, rows, base, deadline, ready):
        self._log.append("prepared")
        ready()
        self._log.append("started")
        self._barrier.wait()
        return [(section, str(self.program.rank), 0.0, 1.0)]


@pytest.fixture
def worker():
    sent, log, barrier = SimpleQueue(), [], threading.Barrier(len(RANKS), timeout=10)
    channel = SimpleNamespace(send=lambda message, payload=b"": sent.put((message, payload)))
    table = SimpleNamespace(aborted=False, awaited=lambda rank: None if rank == 3 else 3, fail=lambda _: None)
    threads = SessionThreads(RANKS[0], channel, table, None)
    threads.sessions = [StandIn(rank, log, barrier) for rank in RANKS]

    def call(command, answers=3):
        threads.calls.put((messages.RemoteCall(7, command), b"table"))
        return [sent.get(timeout=10) for _ in range(answers)]

    return SimpleNamespace(call=call, log=log, table=table)


def step(*sections, read=None, profile=False):
    return messages.RunStep("step", [(section, 1) for section in sections], 0, 10.0, read, profile)


def test_every_session_has_a_section_before_any_has_the_next(worker):
    command = step("sample", read=messages.ReadValue(3, "logits", 3))
    command.before.append((step("body", "head"), b"held"))
    answers = worker.call(command)
    assert worker.log == [(what, r) for what in (b"held", "body", "head", b"table", "sample") for r in RANKS]
    assert [(message.rank, payload) for message, payload in answers] == [(2, b""), (3, b"row"), (4, b"")]


def test_sessions_are_profiled_at_once(worker):
    answers = worker.call(step("body", profile=True))
    assert [message.result for message, _ in answers] == [[("body", str(r), 0.0, 1.0)] for r in RANKS]
    assert worker.log[3:] == ["prepared"] * 3 + ["started"] * 3


def test_an_error_names_its_own_session(worker):
    ((message, _),) = worker.call(step("fails on 3"), answers=1)
    assert isinstance(message, messages.Failed) and message.rank == 3 and "out of luck" in message.reason


def test_after_an_abort_each_session_says_whom_it_waited_for(worker):
    worker.table.aborted = True
    assert [(m.rank, m.awaited) for m, _ in worker.call(step("body"))] == [(2, 3), (3, None), (4, 3)]
