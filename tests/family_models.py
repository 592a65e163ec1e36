"""Writes models of the families that differ from Llama, with random weights, tiny or as they are published.

python tests/family_models.py Qwen3.5-9B Q4_K_M out.gguf [--mtp]      a file to time
"""

import sys
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate
from pathlib import Path

import gguf
import numpy as np

from family_tensors import tensors
from rowsplit.gguf.tensor_types import TYPES_BY_NAME
from rowsplit.ops.common.case import random_rows
from tiny_model import CONTROLS, TEMPLATE, TOKENS


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    embed: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int = len(TOKENS)
    window: int = 0
    tied: bool = True
    rotated: int = 0
    experts: tuple[int, int, int] = (0, 0, 0)
    """How many there are, how many are used, and their width."""
    delta: tuple[int, int, int] = (0, 0, 0)
    """DeltaNet's value heads, key heads and head size."""
    period: int = 6
    global_kv_heads: int = 0
    """If given, Gemma 4's global layers have so many, and use keys as values."""
    shared_kv: int = 0
    layer_input: int = 0
    latent: tuple[int, int, int] = (0, 0, 0)
    """Latent attention's query rank, KV rank and value size."""
    dense: int = 0
    """The layers before those with experts."""
    shared: int = 0
    """Experts that every token uses."""
    parts: str = ""
    """Optional ones, of: biases, head_norms, full_norms, fused, joined, router_bias, second_norm."""
    mtp: str = ""
    """Whether the file has a multi-token prediction layer `too`, or `only` that."""
    backbone: int = 0
    """For Gemma 4's assistant, the width of the model that it drafts for."""
    keys: dict = field(default_factory=dict)


_GEMMA, _QWEN, _OPENAI = 262144, 248320, 201088
PUBLISHED = {
    "gemma-3-1b": Shape("gemma3", 26, 1152, 6912, 4, 1, 256, _GEMMA, 512),
    "gemma-3-4b": Shape("gemma3", 34, 2560, 10240, 8, 4, 256, _GEMMA, 1024),
    "gemma-3-27b": Shape("gemma3", 62, 5376, 21504, 32, 16, 128, _GEMMA, 1024),
    "Phi-3.5-mini": Shape("phi3", 32, 3072, 8192, 32, 32, 96, 32064, tied=False),
    "Phi-4-mini": Shape("phi3", 32, 3072, 8192, 24, 8, 128, 200064, rotated=96),
    "phi-4": Shape("phi3", 40, 5120, 17920, 40, 10, 128, 100352, tied=False),
    "gemma-4-E4B": Shape("gemma4", 42, 2560, 10240, 8, 2, 256, _GEMMA, 512, shared_kv=18, layer_input=256),
    "gemma-4-26B-A4B": Shape(
        "gemma4", 30, 2816, 2112, 16, 8, 256, _GEMMA, 1024, experts=(128, 8, 704), global_kv_heads=2
    ),
    "gemma-4-31B": Shape("gemma4", 60, 5376, 21504, 32, 16, 256, _GEMMA, 1024, global_kv_heads=4),
    "gpt-oss-20b": Shape("gpt-oss", 24, 2880, 2880, 64, 8, 64, _OPENAI, 128, False, experts=(32, 4, 2880)),
    "Qwen3.5-0.8B": Shape("qwen35", 24, 1024, 3584, 8, 2, 256, _QWEN, rotated=64, delta=(16, 16, 128)),
    "Qwen3.5-9B": Shape("qwen35", 32, 4096, 12288, 16, 4, 256, _QWEN, 0, False, 64, delta=(32, 16, 128)),
    "Qwen3.5-27B": Shape("qwen35", 64, 5120, 17408, 24, 4, 256, _QWEN, 0, False, 64, delta=(48, 16, 128)),
    "Qwen3.5-35B-A3B": Shape(
        "qwen35moe", 40, 2048, 512, 16, 2, 256, _QWEN, 0, False, 64, (256, 8, 512), (32, 16, 128)
    ),
}


def _router(function, factor, groups=1, used_groups=1):
    keys = "gating_func", "weights_scale", "group_count", "group_used_count", "weights_norm"
    values = function, factor, groups, used_groups, function == 2
    return {f"expert_{key}": value for key, value in zip(keys, values, strict=True)}


def _yarn(factor, original, weight):
    keys = {
        "type": "yarn",
        "factor": factor,
        "original_context_length": original,
        "yarn_log_multiplier": weight,
    }
    return {f"rope.scaling.{key}": value for key, value in keys.items()}


_V3 = Shape("deepseek2", 61, 7168, 18432, 128, 1, 192, 129280, 0, False, 64, (256, 8, 2048))
_V3 = replace(_V3, latent=(1536, 512, 128), dense=3, shared=1, parts="router_bias")
_AIR = Shape("glm4moe", 46, 4096, 10944, 96, 8, 128, 151552, 0, False, 64, (128, 8, 1408), dense=1, shared=1)
_FALCON = Shape("falcon", 32, 4544, 18176, 71, 1, 64, 65024, tied=False, parts="fused")
PUBLISHED |= {
    "DeepSeek-V3": replace(_V3, keys=_router(2, 2.5, 8, 4) | _yarn(40.0, 4096, 0.1)),
    "DeepSeek-V2-Lite": replace(
        Shape("deepseek2", 27, 2048, 10944, 16, 1, 192, 102400, 0, False, 64, (64, 6, 1408)),
        **{"latent": (0, 512, 128), "dense": 1, "shared": 2, "parts": "joined"},
        keys=_router(1, 1.0) | _yarn(40.0, 4096, 0.0707),
    ),
    "Kimi-K2": replace(
        _V3,
        **{"heads": 64, "vocab": 163840, "experts": (384, 8, 2048), "dense": 1},
        keys=_router(2, 2.827) | _yarn(32.0, 4096, 0.1) | {"rope.scaling.yarn_beta_fast": 1.0},
    ),
    "GLM-4.7-Flash": replace(
        Shape("deepseek2", 47, 2048, 10240, 20, 1, 256, 154880, 0, False, 64, (64, 4, 1536)),
        **{
            "latent": (768, 512, 256),
            "dense": 1,
            "shared": 1,
            "parts": "router_bias",
            "keys": _router(2, 1.8),
        },
    ),
    "GLM-4.5-Air": replace(_AIR, parts="biases router_bias", keys=_router(2, 1.0)),
    "GLM-4.6": replace(
        *(_AIR,),
        **{"layers": 92, "embed": 5120, "ffn": 12288, "experts": (160, 8, 1536), "dense": 3},
        **{"parts": "biases head_norms router_bias", "keys": _router(2, 2.5)},
    ),
    "MiniMax-M2": Shape(
        "minimax-m2",
        62,
        3072,
        1536,
        48,
        8,
        128,
        200064,
        0,
        False,
        64,
        (256, 8, 1536),
        parts="full_norms router_bias",
    ),
    "Qwen3-Next-80B-A3B": Shape(
        "qwen3next", 48, 2048, 512, 16, 2, 256, 151936, 0, False, 64, (512, 10, 512), (32, 16, 128)
    ),
    "Qwen3-VL-8B": Shape("qwen3vl", 36, 4096, 12288, 32, 8, 128, 151936, tied=False, parts="head_norms"),
    "Qwen3-VL-30B-A3B": Shape(
        "qwen3vlmoe", 48, 2048, 768, 32, 4, 128, 151936, 0, False, 0, (128, 8, 768), parts="head_norms"
    ),
    "Ministral-3-8B": replace(
        Shape("mistral3", 34, 4096, 14336, 32, 8, 128, 131072, tied=False),
        keys=_yarn(16.0, 16384, 1.0) | {"attention.temperature_scale": 0.1},
    ),
    "phi-2": Shape("phi2", 32, 2560, 10240, 32, 32, 80, 51200, 0, False, 32, parts="biases fused"),
    "falcon-7b": _FALCON,
    "falcon-40b": replace(
        _FALCON, layers=60, embed=8192, ffn=32768, heads=128, kv_heads=8, parts="fused second_norm"
    ),
}


def indexer_keys(heads, size, best):
    return {
        "attention.indexer.head_count": heads,
        "attention.indexer.key_length": size,
        "attention.indexer.top_k": best,
    }


def ngram_keys(width, *head_rows):
    keys = {
        "layers": [1],
        "ngram_size": 3,
        "heads_per_ngram": len(head_rows) // 2,
        "conv_kernel": 4,
        "eos_token_id": 7,
    }
    keys |= {"head_vocab_sizes": head_rows, "head_offsets": tuple(accumulate(head_rows[:-1], initial=0))}
    keys["layer_multipliers"] = 23703573157769, 20109073645365, 8052911324071
    return {f"ple.{key}": value for key, value in keys.items()} | {"embedding_length_per_layer_input": width}


_QWEN4 = {
    "hyper_connection.count": 4,
    "hyper_connection.low_rank": 320,
    "attention.compress_ratios": [0, 0, 0, 4] * 12,
}
_V4 = {
    "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 20,
    "hyper_connection.epsilon": 1e-6,
}
_V4 |= {"attention.q_lora_rank": 1024, "attention.output_group_count": 8, "attention.output_lora_rank": 1024}
_V4 |= {"attention.compress_ratios": [0, 0, *[4, 128] * 21], "attention.compress_rope_freq_base": 1.6e5}
_V4 |= {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 16.0,
    "rope.scaling.original_context_length": 65536,
}
_V4 |= _router(4, 1.5) | {"expert_weights_norm": True, "hash_layer_count": 3, "swiglu_clamp_exp": 10.0}
PUBLISHED["Qwen3.8-Flash-Next"] = replace(
    Shape("qwen4exp", 48, 2560, 640, 24, 2, 256, _QWEN, 0, False, 64, (512, 10, 640), (48, 16, 128)),
    parts="joined",
    keys=_QWEN4 | indexer_keys(4, 128, 2048) | ngram_keys(160, *[20_000_003] * 16),
)
PUBLISHED["DeepSeek-V4-Flash"] = replace(
    Shape("deepseek4", 43, 4096, 2048, 64, 1, 512, 129280, 128, False, 64, (256, 6, 2048), shared=1),
    keys=_V4 | indexer_keys(64, 128, 512),
)
NARROW_V4 = {"attention.q_lora_rank": 64, "attention.output_group_count": 2, "attention.output_lora_rank": 64}
NARROW_V4 |= {"hash_layer_count": 1, "swiglu_clamp_exp": 1.5}

# Head counts and sizes are those of the conformance files, so that the two share compiled kernels.
TINY = {
    "gemma3": Shape("gemma3", 6, 96, 192, 6, 2, 64, window=16),
    "phi3": Shape("phi3", 2, 192, 192, 2, 2, 96),
    "gemma4": Shape("gemma4", 5, 128, 192, 6, 2, 32, window=16, period=2, shared_kv=3, layer_input=32),
    "gpt-oss": Shape("gpt-oss", 2, 128, 64, 6, 2, 64, window=16, experts=(4, 2, 64)),
    "deepseek2": replace(
        Shape("deepseek2", 2, 128, 192, 4, 1, 96, rotated=32, experts=(8, 2, 64), latent=(64, 64, 64)),
        **{"dense": 1, "shared": 1, "parts": "router_bias", "keys": _router(2, 2.5, 4, 2)},
    ),
    "qwen35moe": Shape("qwen35moe", 4, 128, 64, 2, 1, 128, rotated=32, experts=(5, 2, 64), delta=(6, 2, 32)),
    "qwen4exp": replace(
        Shape("qwen4exp", 4, 128, 64, 2, 1, 128, rotated=32, experts=(5, 2, 64), delta=(6, 2, 32)),
        keys=_QWEN4
        | {"hyper_connection.low_rank": 32}
        | indexer_keys(8, 32, 64)
        | ngram_keys(32, 53, 59, 61, 67),
    ),
    "deepseek4": replace(
        Shape("deepseek4", 4, 128, 64, 4, 1, 64, window=16, rotated=32, experts=(8, 2, 64), shared=1),
        keys=_V4 | NARROW_V4 | indexer_keys(8, 32, 16),
    ),
}


def metadata(s):
    found = {
        "block_count": s.layers,
        "context_length": 131072,
        "embedding_length": s.embed,
        "feed_forward_length": s.ffn,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": s.head_dim,
        "attention.value_length": s.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.sliding_window": s.window,
        "rope.dimension_count": s.rotated or s.head_dim,
    }
    if s.experts[0]:
        keys = "expert_count", "expert_used_count", "expert_feed_forward_length"
        found |= dict(zip(keys, s.experts, strict=True))
    if s.delta[0]:
        found |= dict(zip(("ssm.time_step_rank", "ssm.group_count", "ssm.state_size"), s.delta, strict=True))
        found |= {"ssm.conv_kernel": 4, "ssm.inner_size": s.delta[0] * s.delta[2]}
        pairs = s.rotated // 2
        found["rope.dimension_sections"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3, 0]
    if s.architecture in ("qwen35moe", "qwen3next", "qwen4exp"):
        found["expert_shared_feed_forward_length"] = s.ffn
    if s.architecture == "gemma4":
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            found[key], found[f"{key}_swa"] = 2 * s.head_dim, s.head_dim
        sliding = [(layer + 1) % s.period != 0 for layer in range(s.layers)]
        found |= {
            "attention.sliding_window_pattern": sliding,
            "attention.head_count_kv": [
                s.kv_heads if on else s.global_kv_heads or s.kv_heads for on in sliding
            ],
            "attention.shared_kv_layers": s.shared_kv,
            "embedding_length_per_layer_input": s.layer_input,
            "final_logit_softcapping": 30.0,
        }
    if s.latent[1]:
        sizes = {"q_lora_rank": s.latent[0], "kv_lora_rank": s.latent[1], "value_length": s.latent[2]}
        if "joined" not in s.parts:
            sizes |= {"key_length_mla": s.head_dim, "value_length_mla": s.latent[2]}
            sizes |= {"key_length": s.latent[1] + s.rotated, "value_length": s.latent[1]}
        found |= {f"attention.{key}": size for key, size in sizes.items() if size}
    if s.shared:
        found |= {"leading_dense_block_count": s.dense, "expert_shared_count": s.shared}
    if s.mtp:
        found |= {"block_count": s.layers + 1, "nextn_predict_layers": 1}
    if s.backbone:
        found |= {"embedding_length_out": s.backbone, "nextn_predict_layers": s.layers}
    return found | s.keys


def assistant_of(s, embed, heads):
    sizes = {"layers": 4, "period": 4, "shared_kv": 4, "layer_input": 0, "experts": (0, 0, 0)}
    return replace(s, **sizes, embed=embed, ffn=2 * embed, heads=heads, backbone=s.embed, tied=True)


def _type_of(name, shape, mix):
    if "tid2eid" in name:
        return "I32"
    if len(shape) == 1 or any(part in name for part in (".bias", "conv1d", "ffn_gate_inp", "_ape")):
        return "F32"
    if mix == "MXFP4":
        return mix if "_exps" in name else "Q8_0"
    if mix != "Q4_K_M":
        return mix
    # As in such files, the logits and about half of the down projections get more bits.
    wide = name.startswith(("output", "token_embd")) or ("ffn_down" in name and int(name.split(".")[1]) % 2)
    return ("Q5_0", "Q8_0")[wide] if shape[-1] % 256 else ("Q4_K", "Q6_K")[wide]


def write_family(path, shape, mix="F16", *, weights=True, keys=(), given=()):
    """`keys` and `given` override hyperparameters and tensors. Without `weights` the data is a hole."""
    random, given = np.random.default_rng(0), dict(given)

    @cache
    def pool(type_name, columns):
        return random_rows(random, type_name, 1021, columns)

    def data(name, size, type_name):
        if type_name == "F8_E4M3":
            return given[name]
        if name in given:
            return np.ascontiguousarray(
                given[name], {"F16": np.float16, "I32": np.int32}.get(type_name, np.float32)
            )
        if type_name == "I32":
            return np.argsort(random.random((size[0], shape.experts[0])))[:, : size[1]].astype(np.int32)
        if len(size) > 1:
            return pool(type_name, size[-1])[random.integers(1021, size=size[:-1])]
        values = (
            random.normal(0, 0.1, size)
            if "bias" in name or "shexp" in name
            else random.uniform(0.7, 1.3, size)
        )
        return (values * (-0.1 if name.endswith("ssm_a") else 1)).astype(np.float32)

    architecture = shape.architecture + "-assistant" * bool(shape.backbone)
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (metadata(shape) | dict(keys)).items():
        wide = gguf.GGUFValueType.UINT64 if isinstance(value, tuple) else None
        value = list(value) if wide else value
        writer.add_key_value(f"{architecture}.{key}", value, _value_type(value), wide)
    _add_vocabulary(writer, shape.vocab)
    sizes = tensors(shape) | {name: values.shape for name, values in given.items()}
    as_bytes = {name: "F8_E4M3" for name, values in given.items() if values.dtype == np.uint8}
    listed = [(name, size, as_bytes.get(name) or _type_of(name, size, mix)) for name, size in sizes.items()]
    data_bytes = 0
    for name, size, type_name in listed:
        kind = TYPES_BY_NAME[type_name]
        size_bytes = kind.size_bytes(size)
        writer.add_tensor_info(name, size, np.dtype(np.float32), size_bytes, kind.number)
        data_bytes += size_bytes + writer.data_alignment
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in listed if weights else ():
        writer.write_tensor_data(data(*tensor))
    writer.close()
    with path.open("ab") as file:
        file.truncate(file.tell() + (0 if weights else data_bytes))
    return path


def _value_type(value):
    is_count = isinstance(value, int) and not isinstance(value, bool)
    return gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)


def _add_vocabulary(writer, size):
    kinds, words = gguf.TokenType, range(size - len(TOKENS))
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*TOKENS, *(f"▁w{n}" for n in words)])
    writer.add_token_types(
        [kinds.CONTROL] * len(CONTROLS) + [kinds.NORMAL] + [kinds.BYTE] * 256 + [kinds.NORMAL] * len(words)
    )
    writer.add_chat_template(TEMPLATE)


def narrowed(name, **changes):
    """A published model's heads, in a model that is otherwise small."""
    shape = PUBLISHED[name]
    experts = (8, 3, 96) if shape.experts[0] else shape.experts
    return replace(shape, **{"embed": 160, "ffn": 96, "vocab": len(TOKENS), "experts": experts, **changes})


if __name__ == "__main__":
    write_family(
        Path(sys.argv[3]), replace(PUBLISHED[sys.argv[1]], mtp="too" * ("--mtp" in sys.argv)), sys.argv[2]
    )
