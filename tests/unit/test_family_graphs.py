"""What can be told of the model families without weights: their plans, their memory and their refusals."""

from dataclasses import replace

import numpy as np
import pytest

from family_models import PUBLISHED, TINY, write_family
from family_references import write_case
from rowsplit.device import Device, Survey
from rowsplit.errors import InputError
from rowsplit.gguf.header import read_header
from rowsplit.models.registry import build_model
from rowsplit.options import Options
from rowsplit.planning.buffer_sizes import BufferSizes
from rowsplit.planning.cost import CostModel
from rowsplit.planning.hardware import HardwareProfile
from rowsplit.planning.memory_fit import MemoryFit
from rowsplit.planning.planner import plan_fixed
from rowsplit.planning.topology import build_topology

H100 = Device("gpu0", "gpu", "cuda", "H100", 132, 80 << 30, 80 << 30, 227 << 10, 1024, 90)


@pytest.fixture
def programs(tmp_path):
    def programs(shape, mix="F16", keys=(), devices="gpu0", **options):
        path = write_family(tmp_path / "model.gguf", shape, mix, weights=False, keys=keys)
        chosen = Options(devices, **{"streams": 1, "step_tokens": 64, **options})
        model = build_model(read_header(path), chosen.kv_type, chosen.context)
        return plan_fixed(model, chosen, build_topology(chosen, Survey((H100,)))).lowered.programs

    return programs


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_shapes_split_and_attend_on_tensor_cores(programs, name):
    shape = PUBLISHED[name]
    shape = replace(shape, layers=6 if shape.window else 4, vocab=1024, shared_kv=0)
    for program in programs(shape, "Q4_K_M", devices="gpu0/2", split="tensor", ratio="3,2"):
        attending = {kernel.files[-1] for kernel in program.kernels if kernel.entry == "attend"}
        kinds = ["prefill"] if shape.architecture.startswith("deepseek") else ["decode", "prefill"]
        kinds = ["decode"] if shape.architecture == "qwen4exp" else kinds
        assert attending == {f"rowsplit/ops/attention/mma_{kind}.cl" for kind in kinds}


@pytest.mark.parametrize("name", TINY)
def test_the_fit_is_judged_by_the_bytes_that_are_allocated(tmp_path, name):
    model = build_model(read_header(write_family(tmp_path / "model.gguf", TINY[name], weights=False)))
    options = Options("gpu0/2,gpu0", split="row", ratio="3,2,2", context=8192, streams=1, step_tokens=16)
    topology = build_topology(options, Survey((H100,)))
    fitting = MemoryFit(model, options, topology, CostModel(model.graph), HardwareProfile())
    allocated = [BufferSizes.of(program) for program in plan_fixed(model, options, topology).lowered.programs]
    assert fitting.sizes(fitting.limits) == allocated


def test_only_global_layers_grow_with_the_context(programs):
    short, long = (programs(TINY["gemma3"], context=size)[0].size_bytes("kv") for size in (1024, 65536))
    token_bytes = 2 * 2 * 64 * 2
    assert long - short == (65536 - 1024) * token_bytes
    assert short - 1024 * token_bytes == 5 * (3 * 32 + 64) * token_bytes


def test_a_pool_for_one_sequence_does_not_keep_a_window_for_every_stream(programs):
    shape, token_bytes = replace(TINY["gemma3"], window=1024), 2 * 2 * 64 * 2
    for kv_tokens, window_tokens in ((32768, 8192 + 64), (65536, 32 * (1024 + 64) + 64)):
        (program,) = programs(shape, context=32768, kv_tokens=kv_tokens, streams=32)
        assert program.size_bytes("kv") == (kv_tokens + 5 * window_tokens) * token_bytes


def test_q8_0_takes_34_bytes_for_32_values(programs):
    halves, codes = (programs(TINY["phi3"], kv_type=name)[0].size_bytes("kv") for name in ("f16", "q8_0"))
    assert codes * 64 == halves * 34


def test_latent_attention_keeps_only_the_latent_and_the_rotated_key(programs):
    (program,) = programs(replace(PUBLISHED["DeepSeek-V3"], layers=2, vocab=1024), context=1024)
    assert program.size_bytes("kv") == 2 * 1024 * (512 + 64) * 2


def test_keys_are_honoured_or_change_nothing(tmp_path):
    keys = {"attention.scale": 0.25, "logit_scale": 1.0, "attention.rope_pattern": [True, True]}
    model = build_model(
        read_header(write_family(tmp_path / "m.gguf", TINY["phi3"], weights=False, keys=keys))
    )
    assert {node.attributes["scale"] for node in model.graph.nodes if node.op == "attention"} == {0.25}


def test_suppressed_tokens_reach_the_sampler(tiny_llama):
    header = read_header(tiny_llama)
    ids = {"tokenizer.ggml.suppress_tokens": np.array([9, -1, 7, 9, 10**6], np.int32)}
    sampler = build_model(replace(header, metadata={**header.metadata, **ids})).graph.nodes[-1]
    assert (sampler.op, sampler.inputs[1].source.literal) == ("sample", (7, 9))


def test_layers_that_share_kv_take_no_memory(programs):
    shared, cut_off = TINY["gemma4"], replace(TINY["gemma4"], layers=2, shared_kv=0)
    assert programs(shared)[0].size_bytes("kv") == programs(cut_off)[0].size_bytes("kv")


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("name", ["gemma-3-1b", "GLM-4.7-Flash", "falcon-7b"])
def test_one_kv_head_is_shared_out_along_the_context(programs, name, kv_type):
    shape = replace(PUBLISHED[name], layers=6, vocab=1024)
    whole = programs(shape, kv_type=kv_type)[0].size_bytes("kv")

    def eighths(split, ratio):
        parts = programs(shape, kv_type=kv_type, devices="gpu0/4", split=split, ratio=ratio)
        return [8 * program.size_bytes("kv") / whole for program in parts]

    assert eighths("tensor", "1,1,1,1") == [2, 2, 2, 2]
    assert eighths("tensor", "4,3,0,1") == [4, 3, 0, 1]
    assert eighths("row", "1,1,1,1") == [8, 8, 8, 8]


def test_the_table_of_ngrams_takes_no_memory(programs):
    (program,) = programs(replace(PUBLISHED["Qwen3.8-Flash-Next"], layers=2, vocab=1024), "Q8_0")
    (path,) = program.table_paths
    table_bytes = read_header(path).tensors["per_layer_token_embd.weight"].size_bytes
    assert table_bytes > 50 << 30
    assert program.size_bytes("weight") + program.host_bytes < 1.01 * (path.stat().st_size - table_bytes)


def test_recurrent_state_is_cut_by_head(programs):
    shape = replace(PUBLISHED["Qwen3.5-9B"], layers=3, vocab=1024)
    whole = programs(shape)[0].size_bytes("kv")
    parts = programs(shape, devices="gpu0/2", split="row", ratio="3,1")
    assert [program.size_bytes("kv") for program in parts] == [whole * 3 // 4, whole // 4]


@pytest.mark.parametrize(("context", "factors"), [(None, "long"), (129, "long"), (128, "short")])
def test_phis_factors_follow_the_asked_context_and_not_the_planned_one(tmp_path, context, factors):
    write_case("Phi-3.5-mini, short factors", path := tmp_path / "model.gguf")
    model, cramped = build_model(read_header(path), context=context), Options("gpu0", context=64)
    (program,) = plan_fixed(model, cramped, build_topology(cramped, Survey((H100,)))).lowered.programs
    assert [name for name in program.buffers if "rope_factors" in name] == [f"rope_factors_{factors}.weight"]


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("gemma3", {"attention.key_length": 1024, "attention.value_length": 1024}, "512 at most"),
        ("gemma4", {"attention.shared_kv_layers": 4}, "could share"),
        ("gemma4", {"attention.sliding_window_pattern": [True]}, "for each layer"),
        ("phi3", {"rope.scaling.type": "longrope"}, "RoPE scaling"),
        ("phi3", {"rope.scaling.yarn_ext_factor": 0.5}, "would ignore"),
        ("phi3", {"logit_scale": 0.5}, "sets logit_scale"),
        ("phi3", {"attention.rope_pattern": [True, False]}, "sets attention.rope_pattern"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "sets attn_logit_softcapping"),
        ("deepseek2", {"attention.sliding_window": 64}, "sets attention.sliding_window"),
        ("deepseek2", {"expert_gating_func": 5}, "expert_gating_func 5"),
        ("deepseek2", {"expert_group_count": 3}, "in 3 groups"),
        ("deepseek2", {"rope.dimension_count": 16}, "multiples of 32"),
        ("qwen4exp", {"ple.head_offsets": (0, 53, 112, 200)}, "beyond the 240 rows"),
        ("qwen4exp", {"ple.layer_multipliers": (3, 5)}, "a list of 3 whole numbers"),
        ("qwen4exp", {"ple.layers": [9]}, "would ignore"),
        ("qwen4exp", {"attention.compress_ratios": [0, 0, 0, 6]}, "a power of two"),
        ("qwen4exp", {"attention.compress_ratios": [0, 0, 0, 0]}, "has the tensor blk.3.indexer"),
        ("deepseek4", {"hyper_connection.count": 64}, "64 residual streams"),
        ("deepseek4", {"attention.output_group_count": 3}, "uneven groups"),
        ("deepseek4", {"attention.indexer.key_length": 24}, "indexer heads of 24"),
        ("phi3", {"attention.causal": False}, "embedding models"),
        ("phi3", {"nextn_predict_layers": 99}, "main GGUF file"),
        ("phi3", {"feed_forward_length": 96}, "ffn_up.weight with the shape"),
        ("qwen35moe", {"ssm.state_size": 24, "ssm.inner_size": 144}, "DeltaNet heads that rowsplit cannot"),
        ("qwen35moe", {"ssm.group_count": 4}, "6 DeltaNet heads on 4"),
    ],
)
def test_refusals(programs, name, keys, message):
    with pytest.raises(InputError, match=message):
        programs(TINY[name], keys=keys)


@pytest.mark.parametrize(
    ("family", "mtp", "keys"),
    [
        ("deepseek4", "", {"nextn_predict_layers": 1}),
        ("qwen35moe", "", {"block_count": 5, "nextn_predict_layers": 1}),
        ("qwen35moe", "too", {}),
    ],
)
def test_every_layer_runs_but_those_that_predict_further_tokens(tmp_path, family, mtp, keys):
    path = write_family(tmp_path / "m.gguf", replace(TINY[family], mtp=mtp), weights=False, keys=keys)
    assert build_model(read_header(path)).graph.layers == TINY[family].layers == 4
