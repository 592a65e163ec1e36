"""A model whose large steps run as two halves gives the bits of one session, wherever the cut falls."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from family_models import TINY, write_family
from rowsplit.gguf.header import read_header
from rowsplit.models.registry import build_model
from rowsplit.options import Options
from rowsplit.planning.buffer_sizes import BufferSizes
from rowsplit.planning.cost import CostModel
from rowsplit.planning.hardware import HardwareProfile
from rowsplit.planning.memory_fit import MemoryFit
from rowsplit.planning.planner import plan_fixed
from rowsplit.planning.topology import build_topology
from rowsplit.program import Branch, Join
from rowsplit.runtime.deployment import Deployment
from rowsplit.runtime.launch.host_survey import find_devices
from rowsplit.runtime.model_runner import ModelRunner
from rowsplit.runtime.supervisor import Supervisor
from rowsplit.step import NO_STATE, Span, StateSlots

SHAPES = {
    "gemma3": TINY["gemma3"],
    "qwen35": replace(TINY["qwen35moe"], architecture="qwen35", experts=(0, 0, 0)),
}
STEPS = [(48, 0, 0), (5, 30, 9), (3, 29, 14), (12, 0, 8), (1, 40, 1)]
"""The tokens of three sequences in each step. The first half has 32."""


def planned(path, target, devices, **options):
    sizes = {"context": 128, "kv_tokens": 384, "step_tokens": 48, "streams": 16, "prompt_cache": 0}
    options = Options(target.spec(devices), driver=target.driver, draft="none", **sizes, **options)
    topology = build_topology(options, find_devices(options))
    topology = replace(topology, transport=replace(topology.transport, halves_above=16))
    model = build_model(read_header(path))
    plan = plan_fixed(model, options, topology)
    fit = MemoryFit(model, options, topology, CostModel(model.graph), HardwareProfile())
    assert fit.sizes(plan.limits) == [BufferSizes.of(program) for program in plan.lowered.programs]
    return plan, options


def logits(plan, options):
    random, done, found = np.random.default_rng(0), [0, 0, 0], []
    with closing(Supervisor(plan.topology.sessions, options.kernel_folder)) as supervisor:
        runner = ModelRunner(plan, Deployment(supervisor, plan.lowered, guarded=True), options)
        for counts in STEPS:
            spans = []
            for n in (n for n, count in enumerate(counts) if count):
                tokens, pages = random.integers(262, size=counts[n]).tolist(), range(n, 12, 3)
                slots = StateSlots(n if done[n] else NO_STATE, n)
                spans.append(Span(tokens, done[n], pages, min(counts[n], 4), pages[::-1], slots))
                done[n] += counts[n]
            found.append(runner.forward(spans, read_logits=True).result())
        assert not any(status.broken_guards for status in supervisor.statuses())
    assert np.isfinite(np.concatenate(found)).all()
    return np.concatenate(found).view(np.uint32)


# The first has sliding windows, and the second recurrent layers, for which the halves must join.
@pytest.mark.parametrize("name", ["gemma3", pytest.param("qwen35", marks=pytest.mark.portability)])
def test_halves_change_no_bit(target, tmp_path, name):
    if target.device.startswith("gpu") and target.driver == "opencl":
        pytest.skip("a GPU under OpenCL has no arena")
    path = write_family(tmp_path / "model.gguf", SHAPES[name])
    plan, options = planned(path, target, "@/2", split="row", ratio=[3, 2], transport="host")

    run = max(plan.lowered.programs[0].sections["body"].items())[1]
    starts, ends = (
        {s.number: at for at, s in enumerate(run) if isinstance(s, kind)} for kind in (Branch, Join)
    )
    assert starts.keys() == ends.keys()
    covered = [
        n for n in starts if any("ffn_down" in getattr(s, "label", "") for s in run[starts[n] : ends[n]])
    ]
    assert covered, "no exchange runs beside a matmul"
    np.testing.assert_array_equal(logits(plan, options), logits(*planned(path, target, "@")))
