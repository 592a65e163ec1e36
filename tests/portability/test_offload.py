"""Models with their weights in host memory. On a CPU, a newer PoCL stands in for the GPU."""

import os
import signal
from dataclasses import replace

import numpy as np
import pytest

from conformance_models import PATHS, check_logits
from family_models import TINY, write_family
from offloading import Machine, Placement
from rowsplit import Engine
from rowsplit.cli.plan import dry_run
from rowsplit.gguf.header import read_header
from rowsplit.models.registry import build_model
from rowsplit.options import Options
from rowsplit.planning.hardware import typical_profile
from rowsplit.program import Branch, CpuCall, Upload
from rowsplit.runtime.calibrate.profiler import Profiler

pytestmark = [pytest.mark.portability, pytest.mark.timeout(900)]

ON_GPU = os.environ.get("ROWSPLIT_TEST_DEVICE", "cpu0") != "cpu0"
# The stand-in takes half a minute to compile a model, so there all of them run only on request.
EVERY_MODEL = ON_GPU or "ROWSPLIT_TEST_ALL" in os.environ
NAMES = sorted(PATHS) if EVERY_MODEL else ["qwen3moe"]
SIZES = {"streams": 128, "step_tokens": 128, "context": 256}
"""A whole reference text then fits one large step."""
SMALL_STEPS = {"streams": 64, "step_tokens": 64}
"""The pool that a large step needs would hold copies of all of a tiny model's dense matrices."""

GPU_ALONE = {
    "no cache": Placement(slots=0),
    "one expert": Placement(slots=1),
    "many experts": Placement(slots=4),
    "not pinned": Placement(pinned=False),
}
WITH_CPU = {
    "no cache": Placement(slots=0, with_cpu=True),
    "two experts": Placement(slots=2, with_cpu=True),
    "not pinned": Placement(pinned=False, with_cpu=True),
}


@pytest.fixture
def machine(target, under, need):
    need(PATHS, "ROWSPLIT_CONFORMANCE")
    if not ON_GPU:
        under("pocl")
    return Machine(target)


def checked_logits(engine, name):
    """In a large step, token by token, in small steps, and in a large one again with the cache in use."""
    return check_logits(engine, name, (None, 1, 7, None))


def run(machine, name, placement, devices="gpu0", **options):
    with machine.engine(PATHS[name], placement, devices, **SIZES | options) as engine:
        for session, program in zip(engine.sessions, machine.programs, strict=False) if placement else ():
            assert session.host_bytes == program.host_bytes
            assert session.allocated_bytes == program.size_bytes("weight", "kv", "scratch", "counter")
        return checked_logits(engine, name), engine._core._recovery.model.expert_counts()


def steps_of(machine):
    runs = (run for p in machine.programs for buckets in p.sections.values() for run in buckets.values())
    return [step for run in runs for step in run]


@pytest.mark.parametrize("name", NAMES)
def test_a_gpu_alone_gives_the_bits_of_the_whole_model(machine, name):
    whole, _ = run(machine, name, None)
    hits = {}
    for label, placement in GPU_ALONE.items():
        logits, (hits[label], look_ups) = run(machine, name, placement)
        assert np.array_equal(logits, whole), label
        assert machine.programs[0].host_bytes and not any(isinstance(s, CpuCall) for s in steps_of(machine))
        if look_ups and label == "many experts":
            assert 0 == hits["no cache"] < hits["one expert"] < hits[label] < look_ups
    streamed, _ = run(machine, name, GPU_ALONE["no cache"], **SMALL_STEPS)
    assert np.array_equal(streamed[1:3], whole[1:3])


@pytest.mark.parametrize("name", [*NAMES, *["quant-Q4_K_M"] * (not EVERY_MODEL)])
def test_the_cpu_takes_a_share(machine, name):
    for placement in WITH_CPU.values() if name in NAMES else [WITH_CPU["no cache"]]:
        run(machine, name, placement, **SMALL_STEPS if placement.slots == 0 else {})
        if placement.slots:
            continue
        assert {CpuCall, Branch} <= set(map(type, steps_of(machine)))


def test_a_large_step_restores_the_copies_that_it_overwrote(machine):
    dense = Placement(("matmul",), spare_bytes=64 << 10)
    assert np.array_equal(run(machine, "qwen3moe", None)[0], run(machine, "qwen3moe", dense)[0])
    (program,) = machine.programs
    assert program.setup and program.sections["body"][128][-1] in program.setup
    assert not isinstance(program.sections["body"][1][-1], Upload)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("split", ["row", "tensor", "layer"])
def test_uneven_splits(machine, name, split):
    run(machine, name, Placement(slots=1, with_cpu=split != "row"), "gpu0/2", split=split, ratio="2,1")
    assert any(program.host_bytes for program in machine.programs)


@pytest.mark.parametrize("split", ["row", "tensor"])
def test_the_gpus_of_a_group_may_keep_different_weights_in_host_memory(machine, split):
    whole, scattered = (
        run(machine, "qwen3moe", placement, "gpu0/2", split=split)[0]
        for placement in (None, Placement(slots=1, scattered=True))
    )
    assert np.array_equal(scattered, whole) and all(program.host_bytes for program in machine.programs)


@pytest.mark.parametrize("name", NAMES)
def test_a_killed_worker_comes_back_with_its_host_weights(machine, name):
    with machine.engine(PATHS[name], WITH_CPU["two experts"], **SIZES) as engine:
        checked_logits(engine, name)
        (before,) = engine.sessions
        os.kill(before.pid, signal.SIGKILL)
        checked_logits(engine, name)
        (after,) = engine.sessions
    assert after.pid != before.pid and after.host_bytes == before.host_bytes > 0


def test_a_planned_placement_allocates_what_it_shows_and_keeps_the_bits(machine, monkeypatch):
    # Measuring the stand-in's kernels would take minutes.
    monkeypatch.setattr(Profiler, "measure_devices", lambda *_: False)
    path, options = PATHS["qwen3moe"], {"devices": "gpu0", "driver": machine.target.driver, **SIZES}
    with machine.present():
        report = dry_run(build_model(read_header(path)), Options(cpu_moe=True, **options))
        with Engine(path, cpu_moe=True, **options) as engine:
            (session,), logits = engine.sessions, checked_logits(engine, "qwen3moe")
    (planned,) = report["sessions"]
    assert session.allocated_bytes == sum(planned[f"{part}_bytes"] for part in ("weight", "kv", "scratch"))
    assert session.host_bytes == planned["pinned_bytes"] > 0 and report["offload"]["same_bits"]
    assert (
        report["offload"]["link_bytes_per_second"]
        != typical_profile(machine.devices[0]).host_link_bytes_per_second
    )
    assert np.array_equal(logits, run(machine, "qwen3moe", None)[0])


def test_a_head_with_its_experts_in_host_memory_makes_the_same_drafts(machine, tmp_path):
    path, found = write_family(tmp_path / "m.gguf", replace(TINY["qwen35moe"], mtp="too")), []
    for placement in (None, Placement(slots=2)):
        with machine.engine(path, placement, draft="mtp", draft_tokens=2, **SIZES | {"streams": 1}) as engine:
            reply = engine.reply(list(range(9, 99)), max_tokens=30, temperature=2, seed=1, ignore_eos=True)
            found.append((reply.text, reply.usage.drafted_tokens, reply.usage.accepted_tokens))
    assert found[0] == found[1] and found[0][2] > 0
