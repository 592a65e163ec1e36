"""Published head counts, head sizes and optional parts in narrow models, and their logits in `transformers`.

python tests/family_references.py [CASE ...]      stores the logits again; it needs torch

The weights are random, and are made again from the names and shapes that are stored with the logits.
"""

import itertools
import json
import math
import re
import sys
from pathlib import Path

import numpy as np

import stream_families
from family_models import NARROW_V4, PUBLISHED, indexer_keys, narrowed, ngram_keys, tensors, write_family
from family_weights import as_gguf, random_weights

LONG_TOKENS = np.random.RandomState(0).randint(3, 262, 270).tolist()
"""For DeepSeek V4, to make two of its long runs."""
TOKENS = LONG_TOKENS[:90]
WINDOW = 40
COLUMNS = 40
"""The logits that are stored, of each position."""
FOLDER = Path(__file__).parent / "model" / "family_logits"


def _config(name, s, **more):
    sizes = {"num_hidden_layers": s.layers, "hidden_size": s.embed, "intermediate_size": s.ffn}
    heads = {"num_attention_heads": s.heads, "num_key_value_heads": s.kv_heads, "head_dim": s.head_dim}
    words = {"vocab_size": s.vocab, "tie_word_embeddings": s.tied, "pad_token_id": 0, "eos_token_id": 2}
    fixed = {"rms_norm_eps": 1e-6, "max_position_embeddings": 131072}
    return {"model_type": name} | sizes | heads | words | fixed | more


def _rope(base, **more):
    return {"rope_type": "default", "rope_theta": base, **more}


def gemma3(name, layers, **changes):
    s = narrowed(name, layers=layers, window=WINDOW, **changes)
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


_QWEN_TYPES = {
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "qwen3next": "qwen3_next",
    "qwen4exp": "qwen4_exp_text",
}


def qwen35(name, **changes):
    s = narrowed(name, layers=4, **changes)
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
        _config(_QWEN_TYPES[s.architecture], s, **more),
        {"rope.freq_base": 1e7},
        {},
    )


def qwen4exp(**changes):
    """More indexer heads than are published, so that scores of zero do not tie."""
    keys = PUBLISHED["Qwen3.8-Flash-Next"].keys | indexer_keys(16, 128, 48) | ngram_keys(40, 53, 59, 61, 67)
    s, config, more, _ = qwen35(
        "Qwen3.8-Flash-Next", keys=keys | {"attention.compress_ratios": [0, 0, 0, 4]}, **changes
    )
    config |= {"ple_layer_ids": [2], "ngram_vocab_size_base": 50, "output_gate_type": "sigmoid"}
    return (
        s,
        config | {"indexer_kv_heads": 1, "indexer_compress_ratio": 4} | stream_families.settings(s),
        more,
        {},
    )


def deepseek4():
    """Only the last layer chooses by scores, so a near tie changes no other token's logits."""
    keys = (
        PUBLISHED["DeepSeek-V4-Flash"].keys | NARROW_V4 | indexer_keys(64, 128, 52) | {"hash_layer_count": 2}
    )
    s = narrowed(
        "DeepSeek-V4-Flash",
        layers=3,
        heads=8,
        window=WINDOW,
        keys=keys | {"attention.compress_ratios": [0, 128, 4]},
    )
    more = _experts(
        s, "n_routed_experts num_experts_per_tok moe_intermediate_size"
    ) | stream_families.settings(s)
    yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536}
    config = _config("deepseek_v4", s, sliding_window=WINDOW, rope_parameters=yarn, **more)
    return s, {key: value for key, value in config.items() if key != "intermediate_size"}, {}, {}


def _experts(s, names):
    return dict(zip(names.split(), s.experts, strict=True))


def routed(name, model_type, **changes):
    """DeepSeek and GLM. Their experts are so narrow here that there can be as many as are published."""
    experts = (*PUBLISHED[name].experts[:2], 32)
    s = narrowed(name, **{"layers": 2, "dense": 1, "embed": 64, "experts": experts} | changes)
    names = {
        "routed_scaling_factor": "weights_scale",
        "n_group": "group_count",
        "topk_group": "group_used_count",
        "norm_topk_prob": "weights_norm",
    }
    more = {name: s.keys[f"expert_{key}"] for name, key in names.items()}
    more |= _experts(s, "n_routed_experts num_experts_per_tok moe_intermediate_size")
    more |= {"first_k_dense_replace": 1, "n_shared_experts": s.shared, "rope_parameters": _scaled(s, 10)}
    if s.latent[1]:
        more |= {"q_lora_rank": s.latent[0] or None, "kv_lora_rank": s.latent[1], "v_head_dim": s.latent[2]}
        more |= {"qk_rope_head_dim": s.rotated, "qk_nope_head_dim": s.head_dim - s.rotated}
        more |= {"num_key_value_heads": s.heads, "head_dim": s.rotated}
    else:
        more |= {"attention_bias": True, "use_qk_norm": "head_norms" in s.parts}
        more["rope_parameters"] = _rope(1e4, partial_rotary_factor=0.5)
    if model_type == "deepseek_v2":
        more["topk_method"] = "group_limited_greedy" if more["n_group"] > 1 else "greedy"
    return s, _config(model_type, s, **more), {}, {}


def _scaled(s, unit, **more):
    if "rope.scaling.type" not in s.keys:
        return _rope(1e4)
    factor, original, weight = (
        s.keys[f"rope.scaling.{key}"] for key in ("factor", "original_context_length", "yarn_log_multiplier")
    )
    scales = dict.fromkeys(("mscale", "mscale_all_dim"), weight * unit)
    more["beta_fast"] = s.keys.get("rope.scaling.yarn_beta_fast", 32.0)
    return _rope(
        1e4, rope_type="yarn", factor=factor, original_max_position_embeddings=original, **scales, **more
    )


def ministral():
    keys = PUBLISHED["Ministral-3-8B"].keys | {"rope.scaling.original_context_length": 32}
    s = narrowed("Ministral-3-8B", layers=2, keys=keys)
    return s, _config("ministral3", s, rope_parameters=_scaled(s, 1, llama_4_scaling_beta=0.1)), {}, {}


def minimax():
    s = narrowed("MiniMax-M2", layers=2)
    more = _experts(s, "num_local_experts num_experts_per_tok intermediate_size")
    return s, _config("minimax_m2", s, rope_parameters=_rope(1e4, partial_rotary_factor=0.5), **more), {}, {}


def qwen3_vl(name, model_type):
    s = narrowed(name, layers=2, tied=True)
    more = _experts(s, "num_experts num_experts_per_tok moe_intermediate_size") if s.experts[0] else {}
    rope = _rope(1e4, mrope_section=[24, 20, 20], mrope_interleaved=True)
    return s, _config(model_type, s, rope_parameters=rope, **more), {}, {}


def parallel(name, heads, kv_heads):
    """Falcon and Phi-2, whose heads make up the width."""
    s = narrowed(name, layers=2, heads=heads, kv_heads=kv_heads, embed=heads * PUBLISHED[name].head_dim)
    if s.architecture == "phi2":
        return s, _config("phi", s, rope_parameters=_rope(1e4, partial_rotary_factor=0.4)), {}, {}
    config = _config("falcon", s, ffn_hidden_size=s.ffn, num_kv_heads=kv_heads, new_decoder_architecture=True)
    return s, {key: value for key, value in config.items() if key != "head_dim"}, {}, {}


_GROUPED = {"expert_group_count": 8, "expert_group_used_count": 3, "expert_weights_scale": 16.0}

CASES = {
    "DeepSeek-V3": lambda: routed("DeepSeek-V3", "deepseek_v3", heads=4, latent=(96, 512, 128)),
    "DeepSeek-V2-Lite, joined": lambda: routed("DeepSeek-V2-Lite", "deepseek_v2", heads=4),
    "DeepSeek-V2, groups": lambda: routed(
        "DeepSeek-V2-Lite",
        "deepseek_v2",
        heads=2,
        parts="",
        keys=PUBLISHED["DeepSeek-V2-Lite"].keys | _GROUPED,
    ),
    "Kimi-K2": lambda: routed("Kimi-K2", "deepseek_v3", heads=2, latent=(96, 512, 128)),
    "GLM-4.7-Flash": lambda: routed("GLM-4.7-Flash", "glm4_moe_lite", heads=5, latent=(96, 512, 256)),
    "DeepSeek-V4-Flash": deepseek4,
    "Qwen3.8-Flash-Next": qwen4exp,
    "Qwen3.8-Flash-Next, matrices apart": lambda: qwen4exp(parts="", heads=4, delta=(4, 2, 32)),
    "GLM-4.6": lambda: routed("GLM-4.6", "glm4_moe", heads=24, kv_heads=2),
    "MiniMax-M2": minimax,
    "Ministral-3-8B": ministral,
    "Qwen3-Next-80B-A3B": lambda: qwen35("Qwen3-Next-80B-A3B"),
    "Qwen3-VL-8B": lambda: qwen3_vl("Qwen3-VL-8B", "qwen3_vl_text"),
    "Qwen3-VL-30B-A3B": lambda: qwen3_vl("Qwen3-VL-30B-A3B", "qwen3_vl_moe_text"),
    "phi-2, fused": lambda: parallel("phi-2", 4, 4),
    "falcon-40b": lambda: parallel("falcon-40b", 8, 2),
    "gemma-3-1b": lambda: gemma3("gemma-3-1b", 6),
    "gemma-3-27b": lambda: gemma3("gemma-3-27b", 62, heads=2, kv_heads=1),
    "heads of 80, window": lambda: phi3("Phi-3.5-mini", 80, window=WINDOW),
    "Phi-3.5-mini, short factors": lambda: phi3("Phi-3.5-mini", 96, trained=128),
    "Phi-4-mini, long factors": lambda: phi3("Phi-4-mini", 128, trained=64),
    "gemma-4-E4B": lambda: gemma4("gemma-4-E4B", layers=6, shared_kv=3),
    "gemma-4-26B-A4B": lambda: gemma4("gemma-4-26B-A4B", layers=3),
    "gpt-oss-20b": gpt_oss,
    "Qwen3.5-27B": lambda: qwen35("Qwen3.5-27B"),
    "Qwen3.5-35B-A3B": lambda: qwen35("Qwen3.5-35B-A3B"),
}


def _stored(name):
    return FOLDER / (re.sub(r"[^\w.]+", "-", name) + ".npz")


def write_case(name, path):
    """Writes the case's GGUF file, and gives its shape, the tokens and their expected logits."""
    shape, _, keys, given = CASES[name]()
    stored = np.load(_stored(name))
    converted = dict(as_gguf(shape, random_weights(shape, json.loads(stored["shapes"].item()))))
    for block, ending in itertools.product(
        range(shape.layers * (shape.architecture == "phi2")), ("weight", "bias")
    ):
        qkv = [converted[f"blk.{block}.attn_{n}.{ending}"] for n in "qkv"]
        converted[f"blk.{block}.attn_qkv.{ending}"] = np.concatenate(qkv)
    converted |= stream_families.joined(shape, converted)
    write_family(
        path,
        shape,
        keys=keys,
        given={name: converted[name] for name in tensors(shape) if name not in given} | given,
    )
    logits = stored["logits"].astype(float)
    return shape, stored["tokens"].tolist() if "tokens" in stored else LONG_TOKENS[: len(logits)], logits


def model_of(name):
    """The case in `transformers`, and the shapes of its weights."""
    import torch
    import transformers

    shape, settings, _, _ = CASES[name]()
    config = transformers.AutoConfig.for_model(**settings)
    if "_vl_" in config.model_type:
        # The text part alone has no class with a head, so it borrows that of the same model without vision.
        without_vision = config.model_type.replace("_vl", "").removesuffix("_text")
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**settings | {"model_type": without_vision})
        )
        model.model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    else:
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.eval()
    shapes = {name: list(values.shape) for name, values in model.state_dict().items()}
    model.load_state_dict(
        {name: torch.from_numpy(values) for name, values in random_weights(shape, shapes).items()}
    )
    return model, shapes


def _without_near_ties(model, used):
    """Tokens at which every router's choice is clear. A recurrent state would carry a wrong one far on."""
    import torch

    tokens, margins = list(TOKENS), []

    def note(router, given, _):
        scores = (given[0].reshape(len(tokens), -1) @ router.weight.T).topk(used + 1).values
        margins.append(scores[:, -2] - scores[:, -1])

    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(note)
    while True:
        margins.clear()
        model(torch.tensor([tokens]), use_cache=False)
        if not len(ties := (torch.stack(margins) < 0.01).any(0).nonzero()):
            return tokens
        tokens[ties[0]] = 3 + (tokens[ties[0]] - 2) % 259


def _store(name):
    import torch

    shape, (model, shapes), tokens = CASES[name]()[0], model_of(name), LONG_TOKENS if "V4" in name else TOKENS
    stored = {"shapes": json.dumps(shapes).encode()}
    with torch.no_grad():
        if shape.delta[0] and shape.experts[0]:
            stored["tokens"] = tokens = _without_near_ties(model, shape.experts[1])
        logits = model(torch.tensor([tokens]), use_cache=False).logits[0, :, :COLUMNS].numpy()
    np.savez_compressed(_stored(name), **stored, logits=logits.astype(np.float16))


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        _store(case)
