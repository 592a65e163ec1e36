"""Published head counts, head sizes and optional parts, with random weights, against `transformers`.

It needs torch, which nothing else does, so it runs only where that has been installed by hand.
"""

import math
import re

import gguf
import numpy as np
import pytest

from family_models import narrowed, tensors, write_family

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TOKENS = np.random.default_rng(0).integers(3, 262, 90).tolist()
WINDOW = 40


def _config(name, s, **more):
    sizes = {"num_hidden_layers": s.layers, "hidden_size": s.embed, "intermediate_size": s.ffn}
    heads = {"num_attention_heads": s.heads, "num_key_value_heads": s.kv_heads, "head_dim": s.head_dim}
    words = {"vocab_size": s.vocab, "tie_word_embeddings": s.tied, "pad_token_id": 0, "eos_token_id": 2}
    fixed = {"rms_norm_eps": 1e-6, "max_position_embeddings": 131072}
    return transformers.AutoConfig.for_model(name, **sizes | heads | words | fixed | more)


def _rope(base, **more):
    return {"rope_type": "default", "rope_theta": base, **more}


def gemma3(name, layers):
    s = narrowed(name, layers=layers, window=WINDOW)
    ropes = {"sliding_attention": _rope(1e4), "full_attention": _rope(1e6, rope_type="linear", factor=8.0)}
    scalar = s.embed // s.heads if layers == 62 else s.head_dim
    config = _config(
        "gemma3_text", s, sliding_window=WINDOW, query_pre_attn_scalar=scalar, rope_parameters=ropes
    )
    return s, config, {"rope.freq_base": 1e6, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}, {}


def phi3(name, head_dim, trained=0, window=0):
    s = narrowed(name, layers=2, head_dim=head_dim, window=window, heads=6, kv_heads=2, embed=6 * head_dim)
    rope, keys, given = _rope(1e4, partial_rotary_factor=(s.rotated or head_dim) / head_dim), {}, {}
    if trained:
        pairs = (s.rotated or head_dim) // 2
        given = {
            f"rope_factors_{n}.weight": np.linspace(1, top, pairs) for n, top in (("short", 2), ("long", 40))
        }
        short, long = (factors.tolist() for factors in given.values())
        rope |= {"rope_type": "longrope", "short_factor": short, "long_factor": long}
        magnitude = math.sqrt(1 + math.log(131072 / trained) / math.log(trained))
        keys = {"rope.scaling.original_context_length": trained, "rope.scaling.attn_factor": magnitude}
    more = {"sliding_window": window or None, "original_max_position_embeddings": trained or 131072}
    return (
        s,
        _config("phi3", s, rope_parameters=rope, **more),
        keys,
        given,
    )


def gemma4(name, **changes):
    s = narrowed(name, window=WINDOW, period=3, **changes)
    full = _rope(1e6, rope_type="proportional", partial_rotary_factor=0.25)
    config = _config(
        "gemma4_text",
        s,
        layer_types=["sliding_attention" if (n + 1) % 3 else "full_attention" for n in range(s.layers)],
        rope_parameters={"sliding_attention": _rope(1e4), "full_attention": full},
        sliding_window=WINDOW,
        global_head_dim=2 * s.head_dim,
        num_global_key_value_heads=s.global_kv_heads or None,
        attention_k_eq_v=bool(s.global_kv_heads),
        num_kv_shared_layers=s.shared_kv,
        hidden_size_per_layer_input=s.layer_input,
        vocab_size_per_layer_input=s.vocab,
        final_logit_softcapping=30.0,
        enable_moe_block=bool(s.experts[0]),
        **dict(zip(("num_experts", "top_k_experts", "moe_intermediate_size"), s.experts, strict=True)),
    )
    still = np.where(np.arange(s.head_dim) < s.head_dim // 4, 1, 1e30)
    return s, config, {"rope.freq_base": 1e6}, {"rope_freqs.weight": still}


def gpt_oss():
    s = narrowed("gpt-oss-20b", layers=2, window=WINDOW)
    config = _config("gpt_oss", s, sliding_window=WINDOW, num_local_experts=8, num_experts_per_tok=3)
    scaling = {"type": "yarn", "factor": 32.0, "original_context_length": 4096}
    return s, config, {"rope.freq_base": 1.5e5, **{f"rope.scaling.{k}": v for k, v in scaling.items()}}, {}


def qwen35(name):
    s = narrowed(name, layers=4)
    names = "linear_num_value_heads", "linear_num_key_heads", "linear_key_head_dim"
    more = dict(zip(names, s.delta, strict=True), linear_value_head_dim=s.delta[2])
    more["rope_parameters"] = _rope(1e7, partial_rotary_factor=0.25, mrope_section=[11, 11, 10])
    if s.experts[0]:
        more |= dict(
            zip(("num_experts", "num_experts_per_tok", "moe_intermediate_size"), s.experts, strict=True)
        )
        more["shared_expert_intermediate_size"] = s.ffn
    return (
        s,
        _config("qwen3_5_moe_text" if s.experts[0] else "qwen3_5_text", s, **more),
        {"rope.freq_base": 1e7},
        {},
    )


CASES = {
    "gemma-3-1b": lambda: gemma3("gemma-3-1b", 6),
    "gemma-3-27b": lambda: gemma3("gemma-3-27b", 62),
    "heads of 80, window": lambda: phi3("Phi-3.5-mini", 80, window=WINDOW),
    "Phi-3.5-mini, short factors": lambda: phi3("Phi-3.5-mini", 96, trained=128),
    "Phi-4-mini, long factors": lambda: phi3("Phi-4-mini", 128, trained=64),
    "gemma-4-E4B": lambda: gemma4("gemma-4-E4B", layers=6, shared_kv=3),
    "gemma-4-26B-A4B": lambda: gemma4("gemma-4-26B-A4B", layers=3),
    "gpt-oss-20b": gpt_oss,
    "Qwen3.5-27B": lambda: qwen35("Qwen3.5-27B"),
    "Qwen3.5-35B-A3B": lambda: qwen35("Qwen3.5-35B-A3B"),
}


def _randomize(model, from_one):
    torch.manual_seed(0)
    for name, values in model.state_dict().items():
        if name.endswith(("scale", "layer_scalar")) or "norm" in name:
            # Gemma 4 does not scale its scores, and has small weights in these norms instead.
            size = 0.25 if "q_norm" in name else 1
            values.uniform_(0.7 * size, 1.3 * size).sub_(float(from_one(name)))
        elif name.endswith("A_log"):
            values.uniform_(-4, 0)
        else:
            values.copy_(values.normal_(0, values.shape[-1] ** -0.5 if values.ndim > 1 else 0.5).half())


def _dealt(s, values, axis=0):
    """Value heads as GGUF has them: dealt to the key heads in turn, and not in runs."""
    moved = np.moveaxis(values, axis, 0)
    dealt = moved.reshape(s.delta[1], s.delta[0] // s.delta[1], -1).swapaxes(0, 1)
    return np.moveaxis(dealt.reshape(moved.shape), 0, axis)


def _converted(s, model, from_one):
    architecture = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[s.architecture]
    names = gguf.get_tensor_name_map(architecture, s.layers)
    for name, tensor in model.state_dict().items():
        values, layer = tensor.numpy() + from_one(name), re.search(r"layers\.(\d+)\.(.*)", name)
        block, part = (f"blk.{layer[1]}.", layer[2]) if layer else ("", name)
        if "experts." in part and s.architecture != "gemma4":
            ending, is_turned = "bias" if "bias" in part else "weight", s.architecture == "gpt-oss"
            values = values.swapaxes(1, -1) if is_turned else values
            if "down" in part:
                yield f"{block}ffn_down_exps.{ending}", values
            else:
                halves = (values[:, ::2], values[:, 1::2]) if is_turned else np.split(values, 2, axis=1)
                yield from zip((f"{block}ffn_{n}_exps.{ending}" for n in ("gate", "up")), halves, strict=True)
            continue
        if "in_proj_qkv" in part or "conv1d" in part:
            qk, v = np.split(values.squeeze(), [2 * s.delta[1] * s.delta[2]])
            values = np.concatenate([qk, _dealt(s, v)])
        elif "linear_attn" in part and "norm" not in part:
            values = _dealt(s, -np.exp(values) if "A_log" in part else values, int("out_proj" in part))
        known = _NAMES.get(part) or _GEMMA_NAMES.get(part if "gemma" in s.architecture else "")
        yield block + known if known else names.get_name(name, (".weight", ".bias")), values


_NAMES = {
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "self_attn.sinks": "attn_sinks.weight",
    "model.embed_tokens_per_layer.weight": "per_layer_token_embd.weight",
    "model.per_layer_model_projection.weight": "per_layer_model_proj.weight",
    "model.per_layer_projection_norm.weight": "per_layer_proj_norm.weight",
}
_GEMMA_NAMES = {
    "layer_scalar": "layer_output_scale.weight",
    "per_layer_input_gate.weight": "inp_gate.weight",
    "per_layer_projection.weight": "proj.weight",
    "post_per_layer_input_norm.weight": "post_norm.weight",
    "router.proj.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "pre_feedforward_layernorm_2.weight": "pre_ffw_norm_2.weight",
    "post_feedforward_layernorm_1.weight": "post_ffw_norm_1.weight",
    "post_feedforward_layernorm_2.weight": "post_ffw_norm_2.weight",
}


@pytest.mark.parametrize("name", CASES)
def test_logits_agree(target, tmp_path, name):
    shape, config, keys, given = CASES[name]()

    def from_one(name):
        """Whether a norm's weights are stored as their distance from one."""
        stores_so = shape.architecture in ("gemma3", "qwen35", "qwen35moe")
        return stores_so and name.endswith("norm.weight") and "linear_attn" not in name

    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    _randomize(model, from_one)
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()
    converted = dict(_converted(shape, model, from_one))
    given |= {name: converted[name] for name in tensors(shape) if name not in given}
    path = write_family(tmp_path / "model.gguf", shape, keys=keys, given=given)

    with target.engine(path, "@/2", split="row", ratio=[3, 2], context=128, step_tokens=64) as engine:
        for batch in (None, 1):
            logits = engine.logits(TOKENS, batch=batch)
            errors = ((logits - expected) ** 2).sum(axis=1) / (expected**2).sum(axis=1)
            print(name, np.percentile(errors, 90), errors.max())
            assert np.percentile(errors, 90) <= 1e-4
            # A router can meet a near tie.
            assert (errors > 5e-4).sum() <= (3 if shape.experts[0] else 0)
