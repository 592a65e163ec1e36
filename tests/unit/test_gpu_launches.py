"""Which kernels a Hopper GPU gets, where that decides a result's bits or a step's length."""

from dataclasses import replace

import numpy as np
import pytest

from family_models import PUBLISHED, write_family
from rowsplit.device import Device, Survey
from rowsplit.gguf.header import read_header
from rowsplit.models.registry import build_model
from rowsplit.options import Options
from rowsplit.planning.planner import plan_fixed
from rowsplit.planning.topology import build_topology
from rowsplit.quant.formats import FORMATS, decoder_defines

H100 = Device("gpu0", "gpu", "cuda", "H100", 132, 80 << 30, 80 << 30, 227 << 10, 1024, 90)


@pytest.fixture
def bodies(tmp_path):
    """For each session, the launches of two layers in each bucket."""

    def bodies(name, devices="gpu0", changes=(), **options):
        shape = replace(PUBLISHED[name], layers=2, vocab=1024, **dict(changes))
        path = write_family(tmp_path / "model.gguf", shape, "Q4_K_M", weights=False)
        chosen = Options(devices, **{"streams": 1, "step_tokens": 512, "context": 32768, **options})
        plan = plan_fixed(build_model(read_header(path)), chosen, build_topology(chosen, Survey((H100,))))
        return [program.sections["body"] for program in plan.lowered.programs]

    return bodies


def defines(launch):
    return dict(launch.kernel.defines)


def test_a_deterministic_matrix_has_halves_and_one_split_in_every_bucket_and_share(bodies):
    whole = bodies("Ministral-3-8B", deterministic=True)
    shares = bodies("Ministral-3-8B", "gpu0/2", deterministic=True, split="row", ratio="5,1")
    arithmetic = {
        (launch.label, defines(launch)["SPLIT_K"], any("dequant_f16" in file for file in launch.kernel.files))
        for buckets in (*whole, *shares)
        for run in buckets.values()
        for launch in run
        if "GATED" in defines(launch)
    }
    labels = [label for label, _, _ in arithmetic]
    assert len(labels) == len(set(labels)) >= 4 and all(halves for _, _, halves in arithmetic)


def test_a_small_share_still_has_the_warps_to_pack_a_deterministic_token(bodies):
    wide = {"embed": 16384, "ffn": 53248, "heads": 128}
    _, small = bodies("Ministral-3-8B", "gpu0/2", wide, deterministic=True, split="row", ratio="15,1")
    rings = [launch for launch in small[1] if launch.kernel.entry == "few_tokens_ring"]
    assert max(defines(launch)["COLUMNS"] for launch in rings) == 53248
    assert all(defines(launch)["COLUMNS"] <= 208 * launch.kernel.group_size for launch in rings)


def test_matmuls_of_one_input_pack_it_once(bodies):
    (buckets,) = bodies("Qwen3.5-9B")
    for rows in (8, 512):
        entries = [launch.kernel.entry for launch in buckets[rows] if "0." in launch.label]
        packs = [at for at, entry in enumerate(entries) if entry.startswith("pack")]
        # DeltaNet's three matmuls of its input come first, and then its output, the gate and up, and down.
        assert len(packs) == 4 and len(set(entries[packs[0] + 1 :][:3])) == 1


def test_a_few_tokens_mix_their_experts_in_the_down_projection(bodies):
    (buckets,) = bodies("Qwen3.5-35B-A3B")
    entries = {rows: {launch.kernel.entry for launch in run} for rows, run in buckets.items()}
    assert all("mixed_matvec" in entries[rows] and "mix_experts" not in entries[rows] for rows in (1, 8))
    assert "mix_experts" in entries[16]


def test_a_lone_token_is_routed_by_the_gemv_of_its_experts(bodies):
    (buckets,) = bodies("Qwen3.5-35B-A3B")
    for rows, run in buckets.items():
        routers = [launch.kernel.entry for launch in run if "SOFTMAX" in defines(launch)]
        assert routers == ["matvec" if rows == 1 else "route"]


@pytest.mark.parametrize(
    ("name", "widths"),
    [
        # The embedding, attention, the residual, the hidden units and the residual again.
        ("Ministral-3-8B", [32, 16, 20, 16, 20]),
        # A router multiplies the residual in float32, and its logits cross too.
        ("Qwen3-VL-30B-A3B", [32, 16, 32, 32, 32, 20]),
    ],
)
def test_a_row_split_sends_no_more_bits_than_its_readers_keep(bodies, name, widths):
    buckets, _ = bodies(name, "gpu0/2", split="row", transport="peer")
    sent = [defines(launch)["WIRE"] for launch in buckets[512] if "WIRE" in defines(launch)]
    assert sent[: len(widths)] == widths


def test_float_weights_get_their_whole_input(tmp_path):
    """Models with DeltaNet miss the conformance tolerance in F16 if their norms keep only 20 bits."""
    path = write_family(tmp_path / "m.gguf", replace(PUBLISHED["Qwen3.5-0.8B"], layers=2), weights=False)
    options = Options("gpu0/2", "row", transport="peer", context=512)
    plan = plan_fixed(build_model(read_header(path)), options, build_topology(options, Survey((H100,))))
    run = [
        defines(launch) | {"entry": launch.kernel.entry}
        for launch in plan.lowered.programs[0].sections["body"][512]
    ]
    assert {each["WIRE"] for each in run if "WIRE" in each} == {32}
    assert {each["QUANTIZED"] for each in run if each["entry"] == "pack_f16"} == {0}


def test_a_few_tokens_attend_in_one_wave_whatever_the_context(bodies):
    (buckets,) = bodies("Ministral-3-8B")
    groups = {np.prod(launch.groups) for launch in buckets[8] if launch.kernel.entry == "attend"}
    assert groups == {128}


@pytest.mark.parametrize("name", ["IQ2_XXS", "IQ2_XS", "IQ2_S"])
def test_both_forms_of_an_iq2_grid_hold_the_same_weights(name):
    found = decoder_defines([FORMATS[name]], 16)
    paired, ordered = (
        np.array([int(word.strip(" u"), 16) for word in found[f"{name}_{form}"].split(",")])
        for form in ("TABLE", "IN_ORDER")
    )
    for weight in range(8):
        assert np.array_equal(ordered >> 4 * weight & 3, paired >> 8 * (weight % 4) + 4 * (weight // 4) & 15)
    # A kernel finds the eighth sign by counting an entry's bits with the other seven signs set in it.
    assert not (ordered & 0xCCCCCCCC).any() if name == "IQ2_S" else not (np.bitwise_count(ordered) % 2).any()
