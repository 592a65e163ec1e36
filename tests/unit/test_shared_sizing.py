"""The placements of one search share what they have sized, and each still gets the bytes it allocates."""

from dataclasses import replace
from unittest.mock import patch

import pytest

from family_models import TINY, write_family
from rowsplit.device import Survey
from rowsplit.gguf.header import read_header
from rowsplit.lower.offload.spec import HostSpeeds, Offload
from rowsplit.lower.programs import Lowering
from rowsplit.models.registry import build_model
from rowsplit.options import Options
from rowsplit.planning.buffer_sizes import BufferSizes
from rowsplit.planning.cost import CostModel
from rowsplit.planning.hardware import HardwareProfile
from rowsplit.planning.memory_fit import MemoryFit
from rowsplit.planning.planner import accepted
from rowsplit.planning.rig import read_rig
from rowsplit.planning.search import Choice
from rowsplit.planning.topology import build_topology

DEVICES = read_rig("4x3090").devices


def fit_of(model, costs, devices, split, host_layers=0, step_tokens=128, context=512, cpu=None):
    options = Options(devices, split, context=context, streams=1, step_tokens=step_tokens)
    topology = build_topology(options, Survey(DEVICES))
    nodes = frozenset(n for n in model.graph.nodes if n.op == "experts" and n.layer < host_layers)
    offload = Offload(nodes, HostSpeeds(2e10, 4e10, 1e12), cpu=cpu)
    offloads = dict.fromkeys(range(len(topology.sessions)), offload) if nodes else {}
    return MemoryFit(model, options, replace(topology, offloads=offloads), costs, HardwareProfile())


@pytest.mark.parametrize("name", ["gemma3", "gpt-oss"])  # A tied embedding; and experts with biases.
def test_a_placement_is_sized_rightly_after_others(tmp_path, name):
    model = build_model(read_header(write_family(tmp_path / "m.gguf", TINY[name], weights=False)))
    costs = CostModel(model.graph)
    for split, changes in (
        ("row", {}),
        ("tensor", {"host_layers": 1}),
        ("tensor", {"host_layers": 2, "step_tokens": 12, "cpu": DEVICES[-1]}),
        ("tensor", {"host_layers": 2, "context": 2048}),
    ):
        fit = fit_of(model, costs, "gpu[0-1]", split, **changes)
        planned, programs = fit.sizes(fit.limits), accepted(Choice(fit)).lowered.programs
        assert planned == [
            BufferSizes.of(program, sizes.least_pool_bytes)
            for program, sizes in zip(programs, planned, strict=True)
        ]


def test_like_ranks_and_shorter_steps_lower_no_matmul_again(model_8b):
    costs = CostModel(model_8b.graph)
    with patch.object(Lowering, "launches", autospec=True, side_effect=Lowering.launches) as launches:

        def lowering_ranks(**changes):
            launches.reset_mock()
            fit_of(model_8b, costs, "gpu[0-3]", "row", **changes)
            return {call.args[1].rank for call in launches.mock_calls if call.args[2].op == "matmul"}

        assert lowering_ranks() == {0}
        assert lowering_ranks(step_tokens=32) == lowering_ranks(context=4096) == set()
