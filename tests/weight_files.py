"""Builds tiny GGUF files and checkpoints without rowsplit's own writer."""

import json
import re
import struct

import numpy as np
import pytest

from rowsplit.errors import InputError


def refusal(function, *arguments):
    """The message of the `InputError` that the call must raise, which must be one sentence."""
    with pytest.raises(InputError) as caught:
        function(*arguments)
    message = str(caught.value)
    assert message.endswith(".") and "\n" not in message and not re.search(r"\w\. [A-Z]", message), message
    return message


def text(value):
    encoded = value if isinstance(value, bytes) else value.encode()
    return struct.pack("<Q", len(encoded)) + encoded


def typed(value):
    """A GGUF value with its type in front; bytes are taken as that already."""
    match value:
        case bytes():
            return value
        case str():
            return struct.pack("<I", 8) + text(value)
        case bool():
            return struct.pack("<I?", 7, value)
        case int():
            return struct.pack("<II", 4, value)
        case float():
            return struct.pack("<If", 6, value)
        case list():
            return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(text, value))
    return struct.pack("<IIQ", 9, 5, len(value)) + value.astype("<i4").tobytes()


def gguf_bytes(metadata=(), tensors=(), version=3):
    """A tensor is a float32 array, or (type number, shape, bytes)."""
    metadata, tensors = dict(metadata), dict(tensors)
    alignment = metadata.get("general.alignment") or 32
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(metadata))
    header += b"".join(text(key) + typed(value) for key, value in metadata.items())
    data = b""
    for name, tensor in tensors.items():
        number, shape, content = tensor if isinstance(tensor, tuple) else (0, tensor.shape, tensor.tobytes())
        data += bytes(-len(data) % alignment)
        header += text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], number, len(data))
        data += content
    return header + bytes(-len(header) % alignment) + data if tensors else header


def random_tensors(seed=0, **shapes):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def shard_files(stem, parts, metadata=()):
    """The name and content of a shard for each dict of tensors in `parts`."""
    files = {}
    for index, part in enumerate(parts):
        keys = {"general.architecture": "llama", **dict(metadata)} if index == 0 else {}
        keys |= {"split.no": index, "split.count": len(parts), "split.tensors.count": sum(map(len, parts))}
        files[f"{stem}-{index + 1:05}-of-{len(parts):05}.gguf"] = gguf_bytes(keys, part)
    return files


def write_files(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def safetensors_bytes(tensors, dtype="BF16"):
    entries, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        if dtype == "BF16":
            content = (values.view(np.uint32) >> 16).astype("<u2").tobytes()
        else:
            content = values.astype({"F16": "<f2", "F32": "<f4", "I8": "i1"}[dtype]).tobytes()
        offsets = [len(data), len(data) + len(content)]
        entries[name] = {"dtype": dtype, "shape": list(values.shape), "data_offsets": offsets}
        data += content
    header = json.dumps(entries).encode()
    return struct.pack("<Q", len(header)) + header + data


CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_hidden_layers": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000.0,
}
WORDS_AND_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
TOKENIZER = {
    "added_tokens": [
        {"id": 4, "content": "<|endoftext|>", "special": True},
        {"id": 5, "content": "<|im_end|>", "special": True},
        {"id": 6, "content": "<think>", "special": False},
        {"id": 7, "content": "<|fim_prefix|>", "special": False},
    ],
    "pre_tokenizer": WORDS_AND_BYTES,
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "Ġ": 2, "ab": 3}, "merges": [["a", "b"]]},
}


def checkpoint_tensors(config=CONFIG, vocab=10):
    """Values that F32, F16 and BF16 all hold exactly."""
    width, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
        "self_attn.q_proj.weight": (queries, width),
        "self_attn.k_proj.weight": (keys, width),
        "self_attn.v_proj.weight": (keys, width),
        "self_attn.o_proj.weight": (width, queries),
        "mlp.gate_proj.weight": (inner, width),
        "mlp.up_proj.weight": (inner, width),
        "mlp.down_proj.weight": (width, inner),
    }
    if config["model_type"] == "qwen2" or config.get("attention_bias"):
        layer |= {f"self_attn.{n}_proj.bias": (queries if n == "q" else keys,) for n in "qkv"}
    if config["model_type"] == "qwen3":
        layer |= {f"self_attn.{n}_norm.weight": (head,) for n in "qk"}
    shapes = {"model.embed_tokens.weight": (vocab, width), "model.norm.weight": (width,)}
    shapes["lm_head.weight"] = (vocab, width)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    return {name: (rng.integers(-127, 128, shape) / 256).astype(np.float32) for name, shape in shapes.items()}


def checkpoint_files(config=CONFIG, tensors=None, dtype="BF16", shards=1):
    tensors = checkpoint_tensors(config) if tensors is None else tensors
    files = {"config.json": config, "tokenizer.json": TOKENIZER}
    if shards == 1:
        return files | {"model.safetensors": safetensors_bytes(tensors, dtype)}
    places = {name: f"model-{n % shards + 1:05}-of-{shards:05}.safetensors" for n, name in enumerate(tensors)}
    for file in set(places.values()):
        files[file] = safetensors_bytes({n: v for n, v in tensors.items() if places[n] == file}, dtype)
    return files | {"model.safetensors.index.json": {"weight_map": places}}
