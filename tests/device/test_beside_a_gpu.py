"""What needs an NVIDIA GPU: peer memory between worker processes, and a GPU in one group with the CPU.

Slices of one GPU are put in separate workers, where they take the path of separate GPUs, slowly.
"""

import re
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from exchange_suite import SPLITS, Rig, TestEveryTransport, inputs  # noqa: F401
from rowsplit import Engine
from rowsplit.planning import sessions
from rowsplit.runtime.supervisor import Supervisor

pytestmark = pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="there is no NVIDIA GPU")

TOKENS = list(range(3, 43))


def separate_slices(patch):
    pytest.importorskip("cuda.bindings")
    patch.setattr(sessions, "KINDS_SLICED_IN_ONE_WORKER", ())


def spoil_handles(patch, ranks):
    """The driver itself then refuses to open them, as it does between GPUs with no peer access."""
    gather = Supervisor._gather

    def spoiled(supervisor, part):
        for rank, (value, why) in part.offers.items():
            if rank in ranks and re.fullmatch("[0-9a-f]{128}", value):
                part.offers[rank] = "00" * 64, why
        gather(supervisor, part)

    patch.setattr(Supervisor, "_gather", spoiled)


@pytest.fixture(scope="module")
def three_workers(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        separate_slices(patch)
        rig = Rig(tmp_path_factory.mktemp("rig"), devices="gpu0/3", driver="cuda")
    with closing(rig):
        yield rig


@pytest.fixture(params=[(), (0,), (0, 1, 2)], ids=["peer memory", "one refuses", "refused"])
def rig(request, three_workers, monkeypatch):
    three_workers.refusing = request.param
    spoil_handles(monkeypatch, request.param)
    failures = request.session.testsfailed
    yield three_workers
    # A supervisor that has failed would fail every later test in the same words.
    if request.session.testsfailed > failures:
        three_workers.close()


def links(supervisor):
    found = supervisor.statuses()
    print("links:", found)
    return found


def test_inboxes_are_in_peer_memory_unless_that_is_refused(rig):
    print(rig.transport, *rig.sessions, sep="\n")
    rig.load(SPLITS["row, unequal"])
    assert len({rig.supervisor.pid(rank) for rank in range(3)}) == 3
    for link in links(rig.supervisor):
        assert link.in_peer_memory == (len(rig.refusing) < 3), link
        assert bool(link.peer_refusal) == bool(rig.refusing), link
    rig.run(inputs(2))


def logits_of(engine, expected):
    """In one prefill and then token by token, with the errors of each position printed."""
    print(*engine.sessions, sep="\n")
    found = [engine.logits(TOKENS), engine.logits(TOKENS, batch=1)]
    errors = [((logits - expected) ** 2).sum(axis=1) / (expected**2).sum(axis=1) for logits in found]
    print("prefill:", errors[0], "decode:", errors[1], sep="\n")
    assert np.max(errors) < 1e-4
    # Drawn tokens go back to the first group without the host.
    assert list(engine.generate(TOKENS, max_tokens=8, temperature=0, ignore_eos=True))
    return np.array(found)


@pytest.fixture(scope="module")
def expected(tiny_llama):
    with Engine(tiny_llama, devices="cpu0", driver="reference") as engine:
        return engine.logits(TOKENS)


@pytest.mark.parametrize("split", ["row", "tensor", "layer"])
def test_a_model_over_peer_memory(tiny_llama, expected, monkeypatch, split):
    with Engine(tiny_llama, devices="gpu0", driver="cuda") as engine:
        alone = logits_of(engine, expected)
    separate_slices(monkeypatch)
    with Engine(tiny_llama, devices="gpu0/2", driver="cuda", split=split, ratio="1,1") as engine:
        assert all(link.in_peer_memory for link in links(engine._core._recovery.model.deployment.supervisor))
        assert len({session.pid for session in engine.sessions}) == 2
        shared = logits_of(engine, expected)
    assert split == "tensor" or np.array_equal(shared, alone)


@pytest.mark.parametrize("split", ["row", "tensor", "layer"])
@pytest.mark.parametrize(("driver", "transport"), [("cuda", "arena"), ("opencl", "staged")])
def test_a_gpu_beside_the_cpu(tiny_llama, expected, driver, transport, split):
    if driver == "cuda":
        pytest.importorskip("cuda.bindings")
    with Engine(tiny_llama, devices="gpu0+cpu0", driver=driver, split=split, ratio="1,1") as engine:
        assert [(s.driver, s.transport) for s in engine.sessions] == [
            (driver, transport),
            ("opencl", transport),
        ]
        assert all(session.weight_bytes for session in engine.sessions)
        logits_of(engine, expected)
