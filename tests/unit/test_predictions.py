"""The cost model against what docs/offload.md and docs/performance.md record of real hardware."""

from dataclasses import replace

import pytest

from described_hardware import CPU, card
from family_models import PUBLISHED, write_family
from rowsplit.cli.plan import dry_run, report_lines
from rowsplit.device import Survey
from rowsplit.gguf.header import read_header
from rowsplit.models.registry import build_model
from rowsplit.options import Options
from rowsplit.planning.cost import CostModel
from rowsplit.planning.hardware import DeviceProfile, HardwareProfile
from rowsplit.planning.memory_fit import MemoryFit
from rowsplit.planning.prediction import Predictor
from rowsplit.planning.rig import read_rig
from rowsplit.planning.routing import Routing
from rowsplit.planning.topology import build_topology
from rowsplit_partition.cost import DeviceSpeed, Link, _share_that_crosses

H100 = {"memory": "79G", "bandwidth_gb_s": 3400, "tflop_s": 585, "kernel_us": 2.05, "units": 132, "sm": 90}
SLOW, MIDDLING, FAST = (39.7, 56.5, 1.94), (50.8, 68.9, 2.86), (54.2, 145, 4.39)
"""Three hosts of an H100 on which `bench` ran: GB/s of the link and of memory, and TFLOP/s."""


@pytest.mark.parametrize(("cached", "hits"), [(0.25, 0.503), (0.375, 0.667), (0.5, 0.797), (0.75, 0.952)])
def test_the_usual_routing_gives_the_hits_that_were_recorded_of_granite(cached, hits):
    assert Routing.usual(32, 8).hit_rate(cached) == pytest.approx(hits, abs=0.02)


def test_one_token_needs_just_the_experts_that_it_misses_and_more_tokens_need_more():
    usual, even = Routing.usual(128, 8), Routing(128, 8)
    assert usual.needed(0.25, 1) * 96 == pytest.approx(8 * (1 - usual.hit_rate(0.25)), rel=0.01)
    assert even.needed(0.25, 10) == pytest.approx(1 - (15 / 16) ** 10)
    assert usual.needed(0.25, 64) < usual.needed(0.25, 2048) < even.needed(0.25, 2048)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    path = tmp_path_factory.mktemp("30b") / "m.gguf"
    return build_model(
        read_header(write_family(path, PUBLISHED["Qwen3-VL-30B-A3B"], "Q4_K_M", weights=False))
    )


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    shape = replace(PUBLISHED["Ministral-3-8B"], layers=32, vocab=128256)
    path = write_family(tmp_path_factory.mktemp("8b") / "m.gguf", shape, "Q4_K_M", weights=False)
    return build_model(read_header(path))


@pytest.fixture
def beside(rig):
    """The plan on an H100 whose host has these GB/s of link and of memory, and these TFLOP/s."""

    def report(model, host, **options):
        link, memory, tflop_s = host
        cpu = {**CPU, "bandwidth_gb_s": memory, "tflop_s": tflop_s, "units": 16}
        return dry_run(
            model, Options(**{"context": 4096, **options}), rig(card(**H100, host_link_gb_s=link), cpu)
        )

    return report


@pytest.mark.parametrize(
    ("host", "measured"),
    [(SLOW, (255, 10774, 25304, 73.8, 7299)), (MIDDLING, (283, 12875, 27451, 90.3, 8059))],
)
def test_a_mixture_in_host_memory_is_predicted_within_a_quarter(mixture, beside, host, measured):
    report, longer = (beside(mixture, host, memory="gpu0=8G", context=context) for context in (4096, 8192))
    offload = report["offload"]
    skewed = report["predicted"]["decode"], offload["prefill_by_tokens"]["2048"]
    even = offload["even_decode"], offload["even_prefill_by_tokens"]["2048"]
    assert (*skewed, longer["offload"]["prefill_by_tokens"]["8192"], *even) == pytest.approx(
        measured, rel=0.25
    )
    fetched = offload["streamed_experts_by_tokens"]["2048"]
    assert f"{fetched:.0%} of the experts; with even" in "".join(report_lines({"model": "m", **report}))


def test_steps_that_fetch_on_demand_are_predicted_within_a_quarter(mixture, beside):
    report = beside(mixture, (39.1, 61.6, 2.4), memory="gpu0=8G", step_tokens=64)
    assert report["predicted"]["prefill"] == pytest.approx(1023, rel=0.25)


@pytest.mark.parametrize(
    ("host", "decode", "prefill"), [(SLOW, 26.5, 23031), (MIDDLING, 34.3, 28563), (FAST, 55.0, None)]
)
def test_dense_rows_in_host_memory_are_predicted_within_a_quarter(llama_8b, beside, host, decode, prefill):
    report = beside(llama_8b, host, memory="gpu0=3G")
    assert report["predicted"]["decode"] == pytest.approx(decode, rel=0.25)
    assert prefill is None or report["offload"]["prefill_by_tokens"]["2048"] == pytest.approx(
        prefill, rel=0.25
    )


@pytest.mark.parametrize(("in_turns", "expected"), [(8e9, 8e9), (15e9, 15e9), (30e9, 20e9)])
def test_layers_on_slices_of_a_cpu_read_as_slices_were_measured_to_in_turns(in_turns, expected):
    devices = Survey(read_rig("4090").devices)
    measured = DeviceProfile(DeviceSpeed(10e9, 1e11, 1e-6), 0, 8, "measured", in_turns)
    profile = HardwareProfile(dict.fromkeys(("cpu0.0", "cpu0.1"), measured))
    for split, rate in (("row", 10e9), ("layer", expected)):
        speeds = profile.speeds(build_topology(Options("cpu0/2", split), devices).groups)
        assert [speed.bytes_per_second for speed in speeds.values()] == [rate, rate]


H100_SLICES = {
    2: DeviceProfile(DeviceSpeed(1538e9, 306e12, 2.14e-6), 0, 66),
    4: DeviceProfile(DeviceSpeed(757e9, 158e12, 2.05e-6), 0, 32),
}


@pytest.mark.parametrize(
    ("slices", "transport", "split", "link", "decode", "prefill"),
    [
        (2, "peer", "row", Link(1.19e-6, 188e9), 519, 29787),
        (4, "peer", "tensor", Link(3.07e-6, 121e9), 512, 27365),
        (2, "host", "row", Link(2.18e-6, 12.8e9), 471, 13596),
        (2, "host", "tensor", Link(2.18e-6, 12.8e9), 516, 21611),
        (4, "host", "tensor", Link(4.65e-6, 9.06e9), 392, 9569),
    ],
)
def test_exchanges_are_predicted_within_a_fifth(llama_8b, slices, transport, split, link, decode, prefill):
    """The speeds and links are the planner's own measurements of an H100, and the rest is `bench`'s."""
    options = Options(f"gpu0/{slices}", split, transport=transport, context=2048)
    topology = build_topology(options, Survey(read_rig("h100-nvlink").devices))
    profile = HardwareProfile(
        {s.name: H100_SLICES[slices] for s in topology.sessions}, ((frozenset({"gpu0"}), link),)
    )
    predictor = Predictor(MemoryFit(llama_8b, options, topology, CostModel(llama_8b.graph), profile))
    assert predictor.decode() == pytest.approx(decode, rel=0.2)
    assert predictor.prefill(2048) == pytest.approx(prefill, rel=0.2)


@pytest.mark.parametrize(
    ("name", "split", "bits"),
    [
        ("Ministral-3-8B", "row", {"attention": 16, "residual": 20}),
        ("Ministral-3-8B", "layer", {"residual": 32}),
        # LayerNorm is a kernel of its own.
        ("phi-2", "row", {"attention": 16, "residual": 32}),
    ],
)
def test_a_prefill_is_costed_with_the_bits_that_cross(tmp_path, name, split, bits):
    path = write_family(tmp_path / "m.gguf", replace(PUBLISHED[name], layers=4), "Q4_K_M", weights=False)
    model, options, rig = build_model(read_header(path)), Options("gpu0+gpu1", split), read_rig("h100-pcie")
    costs = CostModel(model.graph)
    plan = MemoryFit(model, options, build_topology(options, Survey(rig.devices)), costs, rig.profile).plan
    link, work = Link(1e-5, 2e10, sends_halves=True), costs.work(512, 0)
    for value, expected in bits.items():
        transfer = next(each for each in plan.transfers if value in each.value.name)
        assert 32 * _share_that_crosses(plan, transfer, link, work) == expected
