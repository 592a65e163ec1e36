"""Which weights `auto` and the flags leave in host memory, on described hardware."""

import json
import re
from dataclasses import replace
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

from described_hardware import GIB, names
from family_models import Shape, write_family
from rowsplit.cli.main import build_app
from rowsplit.cli.plan import dry_run, report_lines
from rowsplit.device import Survey
from rowsplit.errors import PinningError
from rowsplit.gguf.header import read_header
from rowsplit.lower.offload.pool import lay_out_pool
from rowsplit.lower.offload.spec import HostSpeeds, Offload
from rowsplit.models.registry import build_model
from rowsplit.options import Options
from rowsplit.planning.buffer_sizes import BufferSizes
from rowsplit.planning.candidates import Offer
from rowsplit.planning.cost import CostModel
from rowsplit.planning.explain import explained
from rowsplit.planning.host_traffic import HostTraffic
from rowsplit.planning.planner import accepted
from rowsplit.planning.rig import read_rig
from rowsplit.planning.search import Search
from rowsplit.runtime import model_runner
from rowsplit.runtime.calibrate import measured_plan
from rowsplit.runtime.calibrate.profiler import Profiler
from weight_files import refusal

LAYERS = 24


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """6.6 GiB, nearly all of it experts."""
    shape = Shape("gpt-oss", LAYERS, 2048, 704, 8, 2, 64, 8000, 128, False, experts=(128, 8, 704))
    return write_family(tmp_path_factory.mktemp("moe") / "m.gguf", shape, "MXFP4", weights=False)


@pytest.fixture(scope="module")
def mixture(path):
    return build_model(read_header(path))


def chosen(model, rig_name, **options):
    described = read_rig(rig_name)
    offer = Offer(Options(**{"context": 4096} | options), Survey(described.devices))
    return explained(Search(model, offer, described.profile, CostModel(model.graph)))


def layers_of(choice, op, rank=0):
    return sorted({node.layer for node in choice.fit.offloads[rank].nodes if node.op == op})


def test_a_mixture_that_is_too_large_keeps_its_experts_in_host_memory_and_fills_the_gpu(mixture):
    choice = chosen(mixture, "4090", memory="gpu0=3G")
    (offload,), (gpu, ram) = choice.fit.offloads.values(), choice.fit.uses(choice.fit.limits)
    assert choice.fit.topology.spec == "gpu0" and {node.op for node in offload.nodes} == {"experts", "embed"}
    assert layers_of(choice, "experts") == list(range(LAYERS)) and offload.pinned and offload.cpu.units == 14
    assert gpu.need_bytes == 3 * GIB and ram.need_bytes > 6 * GIB and choice.fit.limits.step_tokens == 4096
    assert not chosen(mixture, "4090").fit.offloads


def test_a_dense_model_sends_few_of_its_largest_matrices_and_never_the_head(model_8b):
    choice = chosen(model_8b, "4090", memory="gpu0=5G")
    layers, (sizes,) = layers_of(choice, "matmul"), choice.fit.sizes(choice.fit.limits)
    moved = {node.held[0].name.split(".")[2] for node in choice.fit.offloads[0].nodes if node.op == "matmul"}
    assert moved == {"ffn_gate", "ffn_up"} and len(layers) < 24
    assert sum(layer < 16 for layer in layers) - len(layers) / 2 in (0, 0.5)
    # With one more layer's matrices on the GPU, a step could not borrow its scratch.
    assert 0 <= sizes.pool_bytes - sizes.least_pool_bytes < 2 * 4096 * 14336 * 4.5 / 8


@pytest.mark.parametrize(
    ("rig_name", "options"),
    [
        ("4090", {"memory": "gpu0=3G"}),
        ("4090", {"memory": "gpu0=3G", "devices": "gpu0/2", "ratio": "2,1", "expert_cache": "1G"}),
        ("4090+3060", {"memory": "gpu0=3G,gpu1=2G", "split": "tensor"}),
        ("7900xtx", {"memory": "gpu0=4G", "split": "row"}),
        ("7900xtx", {"memory": "gpu0=4G", "devices": "gpu0"}),
    ],
)
def test_the_planned_bytes_are_those_of_the_programs(mixture, rig_name, options):
    choice = chosen(mixture, rig_name, step_tokens=128, streams=1, **options)
    planned, programs = choice.fit.sizes(choice.fit.limits), accepted(choice).lowered.programs
    assert [BufferSizes.of(p, s.least_pool_bytes) for p, s in zip(programs, planned, strict=True)] == planned
    assert all(sizes.host_bytes for sizes in planned)


def test_links_and_caches_add_up(mixture):
    one, two = (
        dry_run(mixture, Options(memory=memory, context=4096, split="row"), cards)
        for cards, memory in (("3090", "gpu0=3G"), ("2x3090", "gpu0=3G,gpu1=3G"))
    )
    for key in ("expert_cache_bytes", "link_bytes_per_second"):
        assert two["offload"][key] > 1.8 * one["offload"][key]
    assert two["offload"]["expert_bytes"] == one["offload"]["expert_bytes"]


def test_experts_that_ram_cannot_hold_stay_on_the_gpu_with_no_host_copy(mixture):
    choice = chosen(mixture, "4090,ram=5.72G", memory="gpu0=5G")
    assert choice.fit.fits and len(layers_of(choice, "experts")) == 16
    assert "RAM" in chosen(mixture, "4090,ram=2G", memory="gpu0=3G", devices="gpu0").fit.refusal()


def test_under_opencl_as_many_layers_as_fit_keep_their_experts(mixture):
    choice = chosen(mixture, "7900xtx", memory="gpu0=6G")
    offload = choice.fit.offloads[0]
    assert not offload.pinned and offload.cpu and 0 < len(layers_of(choice, "experts")) < LAYERS
    assert any("nothing is cached" in note for note in choice.notes)


def test_layers_go_to_the_cpu_only_when_the_kv_cache_does_not_fit(model_8b):
    choice = chosen(model_8b, "3060", context=131072)
    assert choice.fit.fits and not choice.fit.offloads and choice.fit.topology.spec == "cpu0,gpu0"


def test_unified_memory_is_not_offloaded_from(mixture):
    choice = chosen(mixture, "gb10", cpu_moe=True)
    assert not choice.fit.offloads and any("--cpu-moe changes nothing" in note for note in choice.notes)


@pytest.mark.parametrize(("devices", "same_bits"), [(None, False), ("gpu0+cpu0", False), ("gpu0", True)])
def test_the_plan_says_whether_the_bits_are_those_of_the_gpu(mixture, devices, same_bits):
    report = dry_run(mixture, Options(devices, memory="gpu0=3G", context=4096), "4090")
    assert names(report) == ["gpu0"] and report["offload"]["same_bits"] == same_bits
    assert any("the GPU does all the arithmetic" in note for note in report["notes"]) == same_bits
    text = re.sub(r"\x1b\[\d+m", "", "\n".join(report_lines({"model": "m", **report})))
    assert re.search(r"of which 6\.\d\d GiB pinned", text) and re.search(r"assumed hit rate of \d\d%", text)


def test_the_flags_override_the_choice(path):
    def report(*flags):
        arguments = ["plan", str(path), "--rig", "4090", "-c", "4096", "--json", *flags]
        return json.loads(CliRunner().invoke(build_app(("plan",)), arguments).stdout)

    whole, two = report("--cpu-moe")["offload"], report("--n-cpu-moe", "2")["offload"]
    assert whole["expert_cache_bytes"] == whole["expert_bytes"] == two["expert_bytes"] * LAYERS // 2
    for size, size_bytes in (("0", 0), ("2G", 2 * GIB)):
        assert report("--cpu-moe", "--expert-cache", size)["offload"]["expert_cache_bytes"] == size_bytes
    assert report("--n-cpu-moe", "0")["offload"] is None
    assert "lower --expert-cache" in report("--cpu-moe", "--expert-cache", "30G")["refusal"]
    assert "change --n-cpu-moe" in report("--n-cpu-moe", "1", "--memory", "gpu0=3G")["refusal"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n_cpu_moe": -1}, "--n-cpu-moe is -1"),
        ({"n_cpu_moe": True}, "--n-cpu-moe is True"),
        ({"cpu_moe": "no"}, "--cpu-moe is 'no'"),
        ({"cpu_moe": True, "n_cpu_moe": 2}, "give one of them"),
        ({"expert_cache": "lots"}, "--expert-cache is 'lots'"),
    ],
)
def test_a_bad_flag_is_named(options, cause):
    assert cause in refusal(lambda: Options(**options))


def test_a_miss_is_divided_between_the_link_and_the_cpu_in_whole_experts():
    traffic = HostTraffic(
        HostSpeeds(1.0, 3.0, 1.0), True, 0, expert_bytes=8, expert_layers=1, experts=8, used=4
    )
    assert traffic.decode_seconds(0.0) == pytest.approx(1.0, abs=1e-3)
    assert replace(traffic, used=2).decode_seconds(0.0) == pytest.approx(2 / 3, abs=1e-3)
    assert replace(traffic, pool_bytes=6).stream_seconds(4096, 2) == 4


def test_memory_that_cannot_be_pinned_gives_a_slower_plan_that_says_why(path, monkeypatch):
    def load(plan, *_):
        if any(offload.pinned for offload in plan.topology.offloads.values()):
            raise PinningError("6.4 GiB of host memory cannot be pinned.", "gpu0")
        return Mock(execution_plan=plan)

    monkeypatch.setattr(measured_plan, "find_devices", lambda options: Survey(read_rig("4090").devices))
    monkeypatch.setattr(Profiler, "_is_wanted", lambda *_: False)
    monkeypatch.setattr(model_runner, "_load", load)
    plan = model_runner.open_runner(read_header(path), Options(memory="gpu0=4G", context=4096)).execution_plan
    assert plan.topology.offloads and "slower: 6.4 GiB of host memory cannot be pinned" in plan.notes[0]


def test_copies_of_dense_matrices_take_nothing_from_a_cache_of_a_fixed_size():
    def layout(cache_bytes):
        offload = Offload(frozenset(), HostSpeeds(1, 1, 1), pool_bytes=8 << 10, cache_bytes=cache_bytes)
        pool = lay_out_pool(offload, {}, [{name: 2 << 10} for name in "abc"], [1 << 10], experts=16)
        return len(pool.copies), pool.slots

    assert [layout(None), layout(5 << 10), layout(0)] == [(3, 2), (1, 5), (3, 0)]
