"""The dry run, on headers of real models' shapes and on described hardware."""

import json
import os
import re
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from described_hardware import CPU, EIGHT_B, GIB, card, names
from rowsplit.cli.main import build_app
from rowsplit.cli.plan import dry_run, report_lines
from rowsplit.device import Survey
from rowsplit.errors import DeviceError
from rowsplit.gguf.header import read_header
from rowsplit.models.registry import build_model
from rowsplit.ops.registry import OPS
from rowsplit.options import Options
from rowsplit.planning import planner
from rowsplit.planning.buffer_sizes import BufferSizes
from rowsplit.planning.candidates import Offer
from rowsplit.planning.cost import CostModel
from rowsplit.planning.prediction import predict
from rowsplit.planning.rig import read_rig
from rowsplit.planning.search import Choice, Search
from rowsplit.runtime.calibrate import measured_plan
from rowsplit.runtime.calibrate.profiler import Profiler
from tiny_model import write_model
from weight_files import refusal


@pytest.fixture
def model(model_8b):
    return model_8b


def fit(model, rig_name, **options):
    described = read_rig(rig_name)
    offer = Offer(Options(**options), Survey(described.devices))
    return Search(model, offer, described.profile, CostModel(model.graph)).choose().fit


@pytest.fixture
def desktop(monkeypatch):
    """The example rig's devices are found on this machine, which has no RAM to spare."""
    found = Survey(tuple(replace(device, host_bytes=0) for device in read_rig("desktop").devices))
    monkeypatch.setattr(measured_plan, "find_devices", lambda options: found)


@pytest.mark.parametrize(
    "options",
    [
        {"devices": "gpu0"},
        {"devices": "gpu0/2", "split": "tensor"},
        {"devices": "gpu0+gpu1+cpu0", "split": "row", "ratio": "7,3,1"},
        {"devices": "gpu0+gpu1,cpu0/2", "split": "tensor", "ratio": "3,2,1,0"},
        {"devices": "gpu[0-1]+cpu0", "split": "layer", "ratio": "1,1,1", "transport": "staged"},
    ],
)
@pytest.mark.parametrize("shape", [{"tied": True}, {"architecture": "qwen2"}])
def test_sizes_equal_the_real_programs_at_any_context(tmp_path, shape, options):
    shape = {**EIGHT_B, **shape, "layers": 5, "type_name": "Q4_K", "vocab": 2000}
    model = build_model(read_header(write_model(tmp_path / "m.gguf", weights=False, **shape)))
    fitting = fit(model, "desktop", step_tokens=64, **options)
    for limits in (fitting.limits_at(100), fitting.limits_at(9000, 20000)):
        programs = planner.ExecutionPlan(fitting.topology, fitting.plan, limits).lowered.programs
        assert fitting.sizes(limits) == [BufferSizes.of(program) for program in programs]


@pytest.mark.skipif("ROWSPLIT_CONFORMANCE" not in os.environ, reason="needs the conformance models")
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gpt-oss", "phi3", "qwen35moe", "qwen3moe"])
def test_sizes_equal_the_real_programs_with_experts_windows_and_recurrent_state(name):
    model = build_model(read_header(f"{os.environ['ROWSPLIT_CONFORMANCE']}/models/{name}.gguf"))
    for devices, split in (("gpu0+gpu1+cpu0", "tensor"), ("gpu0,cpu0/2", "row")):
        fitting = fit(model, "desktop", devices=devices, split=split, ratio="3,2,1", step_tokens=64)
        limits = fitting.limits_at(300, 9000)
        programs = planner.ExecutionPlan(fitting.topology, fitting.plan, limits).lowered.programs
        assert fitting.sizes(limits) == [BufferSizes.of(program) for program in programs]


@pytest.mark.parametrize("ratio", [(49, 51), (1, 0, 1), (1000, 1)])
@pytest.mark.parametrize("split", ["row", "tensor", "layer"])
def test_a_ratio_gives_the_bytes_asked_for(path_8b, model, split, ratio):
    report = dry_run(model, Options(f"gpu[0-{len(ratio) - 1}]", split, ratio), "h100-nvlink")
    whole = sum(tensor.size_bytes for tensor in read_header(path_8b).tensors.values())
    misses = [
        abs(s["weight_bytes"] / whole - r / sum(ratio))
        for s, r in zip(report["sessions"], ratio, strict=True)
    ]
    assert max(misses) <= (0.5 / EIGHT_B["layers"] if split == "layer" else 0.01)
    assert any("no nearer" in note for note in report["notes"]) == (max(misses) > 0.01)


def test_auto_leaves_out_a_slow_device_and_says_so(model, rig):
    for devices in (None, "gpu0+cpu0", "gpu0,cpu0"):
        report = dry_run(model, Options(devices), rig(card(), CPU))
        assert names(report) == ["gpu0"]
        assert report["notes"][0].startswith("cpu0 is left out")
    for kept in (Options("gpu0+cpu0", "row"), Options("gpu0+cpu0", ratio="9,1")):
        assert names(dry_run(model, kept, rig(card(), CPU))) == ["gpu0", "cpu0"]


@pytest.mark.parametrize(
    ("latency_us", "memory", "sessions", "split"),
    [(0.5, "24G", 2, "row"), (8, "24G", 2, "tensor"), (200, "24G", 1, "row"), (200, "4G", 2, "layer")],
)
def test_auto_goes_by_the_link_and_matches_the_best_named_mode(
    model, rig, latency_us, memory, sessions, split
):
    link = {"between": "gpu[0-1]", "latency_us": latency_us, "bandwidth_gb_s": 100}
    name = rig(card("gpu[0-1]", memory=memory), link=link)
    report = dry_run(model, Options(), name)
    assert (len(report["sessions"]), report["split"], report["fits"]) == (sessions, split, True)
    named = [dry_run(model, Options(split=mode), name)["predicted"] for mode in ("row", "tensor", "layer")]
    assert report["predicted"]["decode"] > 0.9 * max(each["decode"] for each in named)


def test_the_note_on_a_device_left_out_is_about_adding_it_and_explains_a_gain(model, rig):
    def note(latency_us):
        link = {"between": "gpu[0-1]", "latency_us": latency_us, "bandwidth_gb_s": 18}
        (text,) = dry_run(model, Options(), rig(card("gpu[0-1]"), link=link))["notes"]
        alone, together = map(float, re.findall(r"\d+\.\d", text))
        return together / alone, "too small a gain for tensor mode" in text

    gain, explained = note(27.5)
    assert gain > 1 and explained
    gain, explained = note(200)
    assert gain < 0.95 and not explained


def test_unlike_cards_share_by_speed_until_one_is_full(model, rig):
    shares = [
        dry_run(model, Options(split="row"), rig(card(memory=memory), card("gpu1", bandwidth_gb_s=250)))
        for memory in ("24G", "3G")
    ]
    assert shares[0]["sessions"][0]["share"] == pytest.approx(0.8, abs=0.01)
    assert shares[1]["fits"] and 0.95 < shares[1]["memory"][0]["need_bytes"] / (3 * GIB - 3 * GIB // 16) <= 1


@pytest.mark.parametrize(
    "options", [{"devices": "gpu0+cpu0", "split": split} for split in ("layer", "tensor")]
)
def test_weights_spill_to_a_cpu_that_is_named_with_a_mode(model, rig, options):
    report = dry_run(model, Options(memory="gpu0=3G", **options), rig(card(), CPU))
    gpu = report["sessions"][0]
    assert report["fits"] and names(report) == ["gpu0", "cpu0"] and report["context"] >= 4096
    assert 2.85 * GIB < sum(size for key, size in gpu.items() if key.endswith("_bytes")) <= 3 * GIB
    assert any("spill to cpu0" in note for note in report["notes"])


def test_a_refusal_names_the_device_the_shortfall_and_what_would_fit(model, rig):
    name = rig(card())
    report = dry_run(model, Options("gpu0", memory="3G"), name)
    short = (report["memory"][0]["need_bytes"] - 3 * GIB) / GIB
    assert not report["fits"] and report["largest_context"] == 0
    assert re.search(rf"on gpu0 .* {short:.2f} GiB more .* GiB of weights would fit", report["refusal"])

    report = dry_run(model, Options("gpu0", memory="6G", context=100_000), name)
    largest = report["largest_context"]
    assert f"--context {largest} would fit" in report["refusal"]
    fits = [
        dry_run(model, Options("gpu0", memory="6G", context=c), name)["fits"] for c in (largest, largest + 1)
    ]
    assert fits == [True, False]


def test_the_default_context_is_the_largest_sensible_one_that_fits(model, rig):
    def context(**options):
        return dry_run(model, Options(**options), rig(card() if "gpu" in options["devices"] else CPU))[
            "context"
        ]

    assert context(devices="gpu0") == context(devices="cpu0") == context(devices="gpu0", memory="9G") == 32768
    # The KV would take over half of the RAM that is left.
    assert context(devices="cpu0", memory="9G") == 16384
    assert 256 <= context(devices="gpu0", memory="4900M") < 4096


def test_slices_of_a_cpu_share_its_memory_once(model, rig):
    report = dry_run(model, Options("cpu0/2"), rig({**CPU, "memory": "4G"}))
    assert all(session["weight_bytes"] < 2 * GIB for session in report["sessions"])
    assert not report["fits"] and "on cpu0 " in report["refusal"]


def test_a_cap_per_session_moves_the_ratio(model, rig):
    report = dry_run(model, Options("cpu0/2", memory="1500M,8G"), rig(CPU))
    assert report["fits"] and report["sessions"][0]["share"] < 0.25


def test_the_largest_allocation_bounds_the_context_and_cuts_the_tables(model, rig):
    report = dry_run(model, Options("gpu0"), rig(card(max_allocation="64M"), CPU))
    assert report["fits"] and report["largest_context"] == 16384
    whole = dry_run(model, Options("gpu0"), rig(card(), CPU))
    assert report["sessions"][0]["weight_bytes"] == whole["sessions"][0]["weight_bytes"]


def test_matrices_that_are_fused_and_over_the_largest_allocation_go_to_the_cpu(model, rig):
    name = rig(card(max_allocation="24M"), CPU)
    report = dry_run(model, Options(), name)
    assert report["fits"] and any("ffn_gate.weight in one allocation" in note for note in report["notes"])
    assert "in one allocation" in dry_run(model, Options("gpu0"), name)["refusal"]


def test_an_op_without_a_kernel_goes_to_the_cpu_even_if_unnamed(model, rig, monkeypatch):
    monkeypatch.setitem(OPS, "embed", replace(OPS["embed"], supports=lambda device, _: device.kind == "cpu"))
    report = dry_run(model, Options("gpu0"), rig(card(), CPU))
    assert report["fits"] and [s["layers"][0] for s in report["sessions"]] == [0, -1]
    assert "gpu0 has no kernel for embed on Q4_K, so cpu0 runs the embedding" in report["notes"]
    assert not dry_run(model, Options(), rig(card()))["fits"]


def test_the_refusal_says_which_sessions_were_left_out(model, desktop):
    options = Options("gpu0/2", memory="4G")
    assert len(measured_plan.plan_model(model, options).topology.sessions) == 2
    message = refusal(measured_plan.plan_model, model, options, None, ["gpu0.1"])
    assert message.startswith("Without gpu0.1, the model needs")


def test_a_device_that_fails_its_measurement_is_left_out_unless_named(model, desktop, monkeypatch):
    def measure_devices(self, sessions):
        if any(session.name == "gpu1" for session in sessions):
            raise DeviceError("Session gpu1 lost its worker.", "gpu1")

    monkeypatch.setattr(Profiler, "measure_devices", measure_devices)
    monkeypatch.setattr(Profiler, "measure_links", lambda self, groups: False)
    planned = measured_plan.plan_model(model, Options())
    assert planned.topology.spec == "gpu0" and planned.notes[0].startswith("gpu1 is left out")
    with pytest.raises(DeviceError):
        measured_plan.plan_model(model, Options("gpu0+gpu1"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"memory": "gpu7=1G"}, "names 'gpu7'"),
        ({"memory": "1G,2G", "devices": "gpu0/3"}, "2 sizes for 3 sessions"),
        ({"ratio": "1,1,1,1"}, "4 numbers for 2 sessions"),
    ],
)
def test_options_that_do_not_match_the_sessions_are_refused(model, options, cause):
    assert cause in refusal(dry_run, model, Options(**options), "desktop")


def test_the_report_has_bars_exchanges_and_each_tensors_rows(model):
    report = dry_run(model, Options("gpu[0-1]", "tensor"), "desktop", tensors=True)
    text = re.sub(r"\x1b\[\d+m", "", "\n".join(report_lines({"model": "m", **report}, "#=+:%.")))
    assert len(re.findall(r" [#=+:.]{40}  \S+ GiB of", text)) == 2
    assert "65 allreduce" in text and "predicted  decode" in text
    assert re.search(r"blk.0.ffn_up.weight +Q4_K +rows +gpu0 0:(\d+)  gpu1 \1:14336", text)
    assert re.search(r"blk.0.ffn_down.weight +Q4_K +columns +gpu0 0:(\d+)  gpu1 \1:14336", text)


@pytest.mark.parametrize(("memory", "status"), [("20G", 0), ("1G", 1)])
def test_the_command_prints_its_report_whether_or_not_the_model_fits(path_8b, memory, status):
    arguments = ["plan", str(path_8b), "--rig", "desktop", "--memory", memory, "--json"]
    result = CliRunner().invoke(build_app(("plan",)), arguments)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["version"], report["fits"]) == (status, 1, not status)
    assert {"name", "weight_bytes", "kv_bytes", "scratch_bytes", "runtime_bytes"} <= set(
        report["sessions"][0]
    )


def test_like_layer_groups_get_even_work_and_a_batch_each_however_large_the_embedding(tmp_path):
    shape = {**EIGHT_B, "layers": 16, "type_name": "Q4_K", "vocab": 256000, "tied": True}
    model = build_model(read_header(write_model(tmp_path / "m.gguf", weights=False, **shape)))
    fitting = fit(model, "desktop", devices="cpu0,cpu0")
    step, limits = predict(fitting).step, planner.accepted(Choice(fitting)).limits
    assert step.seconds / step.busiest_seconds > 1.85
    assert (limits.decode_batches, limits.prompt_chunk) == (2, 128)
    uneven = planner.accepted(Choice(fit(model, "desktop", devices="gpu0,cpu0", ratio="1,1"))).limits
    assert (uneven.decode_batches, uneven.prompt_chunk) == (1, 0)
