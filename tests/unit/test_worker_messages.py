"""What crosses a worker's channel arrives unchanged, and a step that does not fit is refused."""

import math
import os
import socket
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from exchange_suite import LIMITS, Rig
from rowsplit import DeviceError
from rowsplit.device import Device
from rowsplit.ipc.channel import Channel
from rowsplit.ipc.messages import FileBytes, LoadPrograms, RemoteCall
from rowsplit.ipc.outbox import Outbox
from rowsplit.ops.common.builder import BODY
from rowsplit.ops.common.step_metadata import HEADER_WORDS, STEP
from rowsplit.program import Arena, Buffer, HostExchange, Kernel, Launch, Load, Program
from rowsplit_collectives.protocol import Fence, Get, Put, SendRecv
from rowsplit_partition.plan import PlanRequest


def test_a_program_crosses_unchanged():
    arguments = ("x", 1, 1.0, -math.inf, np.float64(0.5), None)
    launch = Launch(Kernel("k", ("a.cl",), (("N", 1), ("T", "1")), 32), (1, 2, 3), arguments, "k")
    actions = (Put(0, 0, 4, 8, (1,)), SendRecv(0, ((1, 0, 4),), (), 8), Fence(1, (1,)), Get(0, 4, 8, 8))
    loads = (Load("x", Path(os.fsdecode(b"/mod\xe8le.gguf"))), Load("y", literal=(1.0,)))
    sections = {BODY: {16: (launch, HostExchange("x", actions, "x"))}}
    program = Program(0, {"x": Buffer(8, "weight")}, loads, sections, Arena(slots=((0, 8),)), {"out": "x"})
    device = Device("cpu0", "cpu", "opencl", "", 1, 1, 1, 1, 1, features=("clang",), address=(0, 1))
    sent = RemoteCall(7, LoadPrograms([program], device, [], 0, 1, False, 2**32 - 1, {STEP: b"\0\xff"}))
    ours, theirs = map(Channel, socket.socketpair())
    with closing(ours), closing(theirs):
        ours.send(sent, b"payload")
        received, payload = theirs.receive()
    assert (received, payload) == (sent, b"payload")
    crossed = received.command.programs[0].sections[BODY][16][0].arguments
    assert [type(one) for one in crossed] == [str, int, float, float, float, type(None)]


@pytest.mark.parametrize(
    ("words", "rows", "reason"),
    [(HEADER_WORDS, LIMITS.step_tokens + 1, "the largest bucket"), (1 << 18, 1, "has 1048576 bytes")],
)
def test_too_many_rows_and_too_large_a_table_raise(tmp_path, words, rows, reason):
    with closing(Rig(tmp_path, devices="cpu0", driver="reference")) as rig:
        rig.load(PlanRequest(((0,),), (1,)))
        with pytest.raises(DeviceError, match=reason):
            rig.deployment.submit(STEP, np.zeros(words, np.int32), [(BODY, rows)]).result()


def test_an_outbox_never_waits_for_its_reader_and_keeps_the_order():
    (ours, theirs), outbox = map(Channel, socket.socketpair()), Outbox()
    sender = threading.Thread(target=outbox.drain, args=(ours,), daemon=True)
    sender.start()
    for sizes in ([1, 2], [3, 8 << 20, 5, 1 << 20, 0], [8 << 20, 7]):
        payloads = [os.urandom(size) for size in sizes]
        for number, payload in enumerate(payloads):
            (outbox.put if number % 3 == 2 else outbox.hurry)(FileBytes(number), payload)
        assert [theirs.receive() for _ in sizes] == [(FileBytes(n), each) for n, each in enumerate(payloads)]
    outbox.close()
    sender.join()
    ours.close()
    theirs.close()
