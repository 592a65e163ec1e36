"""The transports within one host, on three slices of the device under test."""

import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from exchange_suite import SPLITS, Rig, TestEveryTransport, inputs  # noqa: F401
from rowsplit.harness.cases import variants
from rowsplit.lower import fused_exchanges
from rowsplit.ops.common.builder import BODY

# What `peer` chooses. A CPU has no peer memory, so there this is the fallback to host memory.
INBOXES = {"near": False, "on_device": False, "inboxes": True}
MIXED = "peer for some pairs, in halves"
TRANSPORTS = {
    "arena, in place": ("arena", {}),
    "host": ("host", {}),
    "peer": ("arena", INBOXES),
    "staged": ("staged", {}),
    MIXED: ("arena", {**INBOXES, "halves_above": 8}),
}


@pytest.fixture(scope="module", params=TRANSPORTS)
def rig(request, target, tmp_path_factory):
    transport, changes = TRANSPORTS[request.param]
    if transport != "staged" and target.device.startswith("gpu") and target.driver == "opencl":
        pytest.skip("a GPU under OpenCL has no arena")
    options = {"devices": target.spec("@/3"), "driver": target.driver, "transport": transport}
    with (
        pytest.MonkeyPatch.context() as patch,
        closing(Rig(tmp_path_factory.mktemp("rig"), changes, **options)) as rig,
    ):
        if request.param == MIXED:
            # Workers inherit all of the path but its first entry.
            patch.setattr(
                sys, "path", [sys.path[0], str(Path(__file__).with_name("one_pair")), *sys.path[1:]]
            )
        yield rig


@pytest.mark.parametrize(
    ("split", "bits"), [("row, unequal", 8), ("row, unequal", 20), ("tensor, unequal", 32)]
)
def test_a_step_in_halves_gives_the_bits_of_a_whole_one(rig, monkeypatch, split, bits):
    if not rig.transport.halves_above:
        pytest.skip("this transport runs whole steps")
    monkeypatch.setattr(fused_exchanges, "wire_bits", lambda *_: bits)
    outputs = []
    for above in (0, 8):
        monkeypatch.setattr(rig, "transport", replace(rig.transport, halves_above=above))
        rig.load(SPLITS[split])
        outputs.append([rig.submit(x).result().payload for x in inputs(4)])
    assert outputs[0] == outputs[1] and np.isfinite(np.frombuffer(b"".join(outputs[0]), np.float32)).all()
    assert all(status.peer_refusal and not status.broken_guards for status in rig.supervisor.statuses())


@pytest.mark.parametrize("rig", ["host"], indirect=True)
def test_ranks_with_unlike_work_groups_agree_on_whose_turn_a_sum_is(rig, monkeypatch):
    first, *others = (session.device for session in rig.sessions)
    if first.kind != "cpu":
        pytest.skip("slices of a GPU share their kernels")
    # Short runs, so that each rank has a turn.
    monkeypatch.setattr(fused_exchanges, "_PACKET_ITEMS", 32)
    rig.load(SPLITS["tensor, unequal"], devices=[variants(first)["portable"], *others])
    rig.run([x[:8] for x in inputs(2)])


@pytest.mark.parametrize("rig", ["host"], indirect=True)
@pytest.mark.parametrize(("cores", "groups"), [((12, 1, 7), 3), ((12, 7, 8), 6), ((16, 16, 16), 11)])
def test_cpus_share_packets_out_alike_whatever_their_cores(rig, monkeypatch, cores, groups):
    if rig.sessions[0].device.kind != "cpu":
        pytest.skip("a GPU has a work-group for each run of packets")
    # Eleven runs. Each worker still has only its few threads, so a wrong order of groups would never end.
    monkeypatch.setattr(fused_exchanges, "_PACKET_ITEMS", 8)
    devices = [replace(s.device, units=units) for s, units in zip(rig.sessions, cores, strict=True)]
    rig.load(SPLITS["tensor, unequal"], devices=devices)
    rig.run([x[:8] for x in inputs(2)])
    for program in rig.programs:
        launches = [step for steps in program.sections[BODY].values() for step in steps]
        assert max(s.groups[0] for s in launches if s.kernel.entry == "exchange_packets") == groups


@pytest.mark.parametrize("rig", ["host"], indirect=True)
def test_twenty_bits_err_as_little_as_they_should(rig, monkeypatch):
    rig.load(SPLITS["row, unequal"])
    exact = np.frombuffer(rig.run(inputs(2, spread=1e5))[0], np.float32)
    monkeypatch.setattr(fused_exchanges, "wire_bits", lambda *_: 20)
    rig.load(SPLITS["row, unequal"])
    narrow = np.frombuffer(rig.run(inputs(2, spread=1e5))[0], np.float32)
    assert 0 < np.mean((narrow - exact) ** 2) / np.mean(exact**2) < 1e-6
