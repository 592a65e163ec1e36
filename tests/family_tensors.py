"""The names and shapes of the tensors in a GGUF file, for a Shape of family_models.py."""


def tensors(s):
    """Names and shapes. A name that has no ending gets `.weight`."""
    with_streams = _WITH_STREAMS.get(s.architecture)
    found = {"token_embd": (s.vocab, s.embed)}
    found |= with_streams(s, None) if with_streams else {"output_norm": (s.embed,)}
    found |= {} if s.tied else {"output": (s.vocab, s.embed)}
    if s.layer_input:
        inputs = s.layers * s.layer_input
        found |= {"per_layer_token_embd": (s.vocab, inputs), "per_layer_model_proj": (inputs, s.embed)}
        found["per_layer_proj_norm"] = (s.layer_input,)
    if s.architecture == "gemma4":
        found["rope_freqs"] = (s.head_dim,)
    if s.backbone:
        found |= {
            "nextn.pre_projection": (s.embed, 2 * s.backbone),
            "nextn.post_projection": (s.backbone, s.embed),
        }
    if s.mtp:
        found[f"blk.{s.layers}.nextn.eh_proj"] = (s.embed, 2 * s.embed)
        found |= {
            f"blk.{s.layers}.nextn.{name}": (s.embed,) for name in ("enorm", "hnorm", "shared_head_norm")
        }
    for layer in range(s.layers * (s.mtp == "only"), s.layers + bool(s.mtp)):
        if with_streams:
            parts = with_streams(s, layer)
        elif s.architecture in _BY_PARTS:
            parts = _by_parts(s, layer)
        else:
            parts = (
                _delta_net(s) if s.delta[0] and layer % 4 != 3 and layer < s.layers else _attention(s, layer)
            )
            parts |= {"attn_norm": (s.embed,), **_feed_forward(s)}
        found |= {f"blk.{layer}.{name}": shape for name, shape in parts.items()}
    if s.architecture in ("falcon", "phi2"):
        biased = [n for n in found if "norm" in n or (s.architecture == "phi2" and n != "token_embd")]
        found |= {f"{name}.bias": found[name][:1] for name in biased if not name.endswith(".bias")}
    ended = (".bias", ".scale", "ssm_a")
    return {name if name.endswith(ended) else f"{name}.weight": shape for name, shape in found.items()}


_BY_PARTS = ("deepseek2", "falcon", "glm4moe", "minimax-m2", "mistral3", "phi2", "qwen3vl", "qwen3vlmoe")


def _by_parts(s, layer):
    embed, (count, _, width), (query_rank, rank, value_dim) = s.embed, s.experts, s.latent
    queries, keys, plain = s.heads * s.head_dim, s.kv_heads * s.head_dim, s.head_dim - s.rotated
    found = {"attn_q": (queries, embed), "attn_k": (keys, embed), "attn_v": (keys, embed)}
    if rank:
        found = {
            "attn_q_a": (query_rank, embed),
            "attn_q_a_norm": (query_rank,),
            "attn_q_b": (queries, query_rank),
        }
        found = found if query_rank else {"attn_q": (queries, embed)}
        found |= {"attn_kv_a_mqa": (rank + s.rotated, embed), "attn_kv_a_norm": (rank,)}
        split = {"attn_k_b": (s.heads, rank, plain), "attn_v_b": (s.heads, value_dim, rank)}
        found |= {"attn_kv_b": (s.heads * (plain + value_dim), rank)} if "joined" in s.parts else split
    elif "fused" in s.parts:
        found = {"attn_qkv": (queries + 2 * keys, embed)}
    optional = {
        "biases": {f"{name}.bias": shape[:1] for name, shape in found.items()},
        "head_norms": dict.fromkeys(("attn_q_norm", "attn_k_norm"), (s.head_dim,)),
        "full_norms": {"attn_q_norm": (queries,), "attn_k_norm": (keys,)},
        "second_norm": {"attn_norm_2": (embed,)},
        "router_bias": {"exp_probs_b.bias": (count,)} if layer >= s.dense else {},
    }
    found |= {name: shape for part in s.parts.split() for name, shape in optional.get(part, {}).items()}
    found |= {"attn_norm": (embed,), "attn_output": (embed, s.heads * (value_dim or s.head_dim))}
    if s.architecture in ("falcon", "phi2"):
        return found | {"ffn_up": (s.ffn, embed), "ffn_down": (embed, s.ffn)}

    found["post_attention_norm" if s.architecture == "glm4moe" else "ffn_norm"] = (embed,)
    if not count or layer < s.dense:
        return found | _gated(s, "", s.ffn)
    return (
        found
        | _gated(s, "_exps", width, count)
        | _gated(s, "_shexp", width * s.shared)
        | {"ffn_gate_inp": (count, embed)}
    )


def _gated(s, ending, size, *stack):
    inward = dict.fromkeys((f"ffn_gate{ending}", f"ffn_up{ending}"), (*stack, size, s.embed))
    return inward | {f"ffn_down{ending}": (*stack, s.embed, size)} if size else {}


def _attention(s, layer):
    is_large = s.architecture == "gemma4" and (layer + 1) % s.period == 0
    size, keys_as_values = s.head_dim * (1 + is_large), is_large and s.global_kv_heads
    queries, keys = s.heads * size, (keys_as_values or s.kv_heads) * size
    found = {"attn_output": (s.embed, queries)}
    if s.architecture == "phi3":
        return found | {"attn_qkv": (queries + 2 * keys, s.embed)}
    found["attn_q"] = (queries * (2 if s.delta[0] else 1), s.embed)
    if layer < s.layers - s.shared_kv or s.mtp:
        found |= dict.fromkeys(("attn_k",) if keys_as_values else ("attn_k", "attn_v"), (keys, s.embed))
    if s.architecture == "gpt-oss":
        return (
            found | {f"{name}.bias": shape[:1] for name, shape in found.items()} | {"attn_sinks": (s.heads,)}
        )
    return found | {f"{name}_norm": (size,) for name in ("attn_q", "attn_k") if name in found}


def _delta_net(s):
    heads, key_heads, size = s.delta
    channels = (heads + 2 * key_heads) * size
    found = {"attn_qkv": (channels, s.embed), "ssm_conv1d": (channels, 4), "ssm_norm": (size,)}
    found |= {"attn_gate": (heads * size, s.embed), "ssm_out": (s.embed, heads * size)}
    apart = dict.fromkeys(("ssm_alpha", "ssm_beta"), (heads, s.embed))
    found |= {"ssm_ba": (2 * heads, s.embed)} if s.architecture == "qwen3next" else apart
    return found | dict.fromkeys(("ssm_a", "ssm_dt.bias"), (heads,))


def _feed_forward(s):
    (count, _, width), embed = s.experts, s.embed
    dense = {"ffn_gate": (s.ffn, embed), "ffn_up": (s.ffn, embed), "ffn_down": (embed, s.ffn)}
    experts = {"ffn_gate_inp": (count, embed), "ffn_down_exps": (count, embed, width)}
    gate_and_up = dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (count, width, embed))
    norms = ["post_attention_norm"]
    if s.architecture == "phi3":
        found, norms = {"ffn_up": (2 * s.ffn, embed), "ffn_down": (embed, s.ffn)}, ["ffn_norm"]
    elif s.architecture == "gpt-oss":
        found = experts | gate_and_up
        found |= {f"{name}.bias": shape[:-1] for name, shape in found.items()}
    elif s.architecture in ("qwen35moe", "qwen3next", "qwen4exp"):
        found = experts | gate_and_up | {f"{name}_shexp": shape for name, shape in dense.items()}
        found["ffn_gate_inp_shexp"] = (embed,)
    else:
        found = dense
    if s.architecture.startswith("gemma"):
        norms += ["ffn_norm", "post_ffw_norm"]
    if s.architecture == "gemma4":
        found["layer_output_scale"] = (1,)
    if s.architecture == "gemma4" and count:
        found |= experts | {"ffn_gate_up_exps": (count, 2 * width, embed), "ffn_down_exps.scale": (count,)}
        norms += ["ffn_gate_inp.scale", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"]
    if s.layer_input:
        found |= {"inp_gate": (s.layer_input, embed), "proj": (embed, s.layer_input), "post_norm": (embed,)}
    return found | dict.fromkeys(norms, (embed,))


def _qwen4exp(s, layer):
    streams, rank = s.keys["hyper_connection.count"], s.keys["hyper_connection.low_rank"]
    wide, found = streams * s.embed, {}
    for stem in ("output_hc",) if layer is None else ("hc_attn", "hc_ffn"):
        found |= {f"{stem}_norm": (wide,), f"{stem}_down": (rank, wide), f"{stem}_up": (wide, rank)}
        found |= {} if layer is None else {f"{stem}_inject": (streams, wide)}
    if layer is None:
        table = sum(s.keys["ple.head_vocab_sizes"]), s.keys["embedding_length_per_layer_input"]
        return found | {"per_layer_token_embd": table}
    found |= (_delta_net(s) if layer % 4 != 3 else _attention(s, layer)) | _feed_forward(s)
    del found["post_attention_norm"]
    if layer % 4 == 3:
        heads, size = (s.keys[f"attention.indexer.{key}"] for key in ("head_count", "key_length"))
        found |= {"indexer.q_proj": (heads * size, s.embed), "indexer.k_proj": (size, s.embed)}
        found |= dict.fromkeys(("indexer.q_norm", "indexer.k_norm"), (size,))
    if layer in s.keys["ple.layers"]:
        found |= {"ple_key": (wide, s.embed), "ple_value": (s.embed, s.embed), "ple_conv1d": (wide, 4)}
        found |= {f"ple_norm_{part}": (wide,) for part in ("key", "query", "conv")}
    for joined, (first, second) in JOINED.items() if "joined" in s.parts else ():
        if first in found:
            (rows, columns), (more, _) = found.pop(first), found.pop(second)
            found[joined] = rows + more, columns
    return found


def _deepseek4(s, layer):
    keys, embed, (count, used, width) = s.keys, s.embed, s.experts
    streams, found = keys["hyper_connection.count"], {}
    for stem in ("output_hc",) if layer is None else ("hc_attn", "hc_ffn"):
        rows, parts = (streams, 1) if layer is None else ((2 + streams) * streams, 3)
        found |= {f"{stem}_fn": (rows, streams * embed), f"{stem}_base": (rows,), f"{stem}_scale": (parts,)}
    if layer is None:
        return found | {"output_norm": (embed,)}
    low, groups, rank = (
        keys[f"attention.{key}"] for key in ("q_lora_rank", "output_group_count", "output_lora_rank")
    )
    found |= {"attn_q_a": (low, embed), "attn_q_a_norm": (low,), "attn_q_b": (s.heads * s.head_dim, low)}
    found |= {"attn_kv": (s.head_dim, embed), "attn_kv_a_norm": (s.head_dim,), "attn_sinks": (s.heads,)}
    found |= {
        "attn_output_a": (groups * rank, s.heads * s.head_dim // groups),
        "attn_output_b": (embed, groups * rank),
    }
    ratio, sizes = keys["attention.compress_ratios"][layer], {"attn": s.head_dim}
    if ratio == 4:
        heads, sizes["indexer"] = (keys[f"attention.indexer.{key}"] for key in ("head_count", "key_length"))
        found |= {"indexer.proj": (heads, embed), "indexer.attn_q_b": (heads * sizes["indexer"], low)}
    for stem, size in sizes.items() if ratio else ():
        wide = size * (2 if ratio == 4 else 1)
        shapes = {"kv": (wide, embed), "gate": (wide, embed), "ape": (ratio, wide), "norm": (size,)}
        found |= {f"{stem}_compressor_{part}": shape for part, shape in shapes.items()}
    found |= (
        {"ffn_gate_tid2eid": (s.vocab, used)}
        if layer < keys["hash_layer_count"]
        else {"exp_probs_b.bias": (count,)}
    )
    found |= _gated(s, "_exps", width, count) | _gated(s, "_shexp", width) | {"ffn_gate_inp": (count, embed)}
    return found | dict.fromkeys(("attn_norm", "ffn_norm"), (embed,))


JOINED = {
    **{f"{stem}_down_inject": (f"{stem}_down", f"{stem}_inject") for stem in ("hc_attn", "hc_ffn")},
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
"""The pairs of matrices that newer conversions of Qwen3.8 store as one."""
_WITH_STREAMS = {"qwen4exp": _qwen4exp, "deepseek4": _deepseek4}
"""Each gives a layer's tensors, or for no layer those that come after the last."""
