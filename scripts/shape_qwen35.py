"""Write a GGUF with the shapes of Qwen3.5-9B in a Q4_K_M mix, filled with random weights, for `bench`.

shape_qwen35.py qwen3.5-9b-Q4_K_M.gguf
"""

import sys
from functools import cache

import gguf
import numpy as np

from rowsplit.ops.common.case import random_rows
from rowsplit.weights.formats import FORMATS

LAYERS, WIDTH, FFN, VOCAB = 32, 4096, 12288, 248320
HEADS, KV_HEADS, HEAD_DIM = 16, 4, 256
KEY_HEADS, VALUE_HEADS, STATE, TAPS = 16, 32, 128, 4
POOL_ROWS = 1021
random = np.random.default_rng(0)


def layer_tensors(layer):
    wide = "Q6_K" if layer < 4 or layer >= 28 or layer % 3 == 0 else "Q4_K"
    yield from ((f"{stem}.weight", (WIDTH,), "F32") for stem in ("attn_norm", "post_attention_norm"))
    yield from ((f"{stem}.weight", (FFN, WIDTH), "Q4_K") for stem in ("ffn_gate", "ffn_up"))
    yield "ffn_down.weight", (WIDTH, FFN), wide
    if layer % 4 == 3:
        yield "attn_q.weight", (2 * HEADS * HEAD_DIM, WIDTH), "Q4_K"
        yield "attn_k.weight", (KV_HEADS * HEAD_DIM, WIDTH), "Q4_K"
        yield "attn_v.weight", (KV_HEADS * HEAD_DIM, WIDTH), wide
        yield "attn_output.weight", (WIDTH, HEADS * HEAD_DIM), "Q4_K"
        yield from ((f"attn_{part}_norm.weight", (HEAD_DIM,), "F32") for part in "qk")
        return
    mixed = (2 * KEY_HEADS + VALUE_HEADS) * STATE
    yield "attn_qkv.weight", (mixed, WIDTH), wide
    yield "attn_gate.weight", (VALUE_HEADS * STATE, WIDTH), "Q4_K"
    yield from ((f"ssm_{part}.weight", (VALUE_HEADS, WIDTH), "Q4_K") for part in ("alpha", "beta"))
    yield from ((name, (VALUE_HEADS,), "F32") for name in ("ssm_a", "ssm_dt.bias"))
    yield "ssm_conv1d.weight", (mixed, TAPS), "F32"
    yield "ssm_norm.weight", (STATE,), "F32"
    yield "ssm_out.weight", (WIDTH, VALUE_HEADS * STATE), "Q4_K"


@cache
def pool(type_name, columns):
    return random_rows(random, type_name, POOL_ROWS, columns)


tensors = [
    ("token_embd.weight", (VOCAB, WIDTH), "Q4_K"),
    ("output.weight", (VOCAB, WIDTH), "Q6_K"),
    ("output_norm.weight", (WIDTH,), "F32"),
    *((f"blk.{layer}.{name}", *rest) for layer in range(LAYERS) for name, *rest in layer_tensors(layer)),
]
counts = {
    "block_count": LAYERS,
    "context_length": 262144,
    "embedding_length": WIDTH,
    "feed_forward_length": FFN,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KV_HEADS,
    "attention.key_length": HEAD_DIM,
    "attention.value_length": HEAD_DIM,
    "rope.dimension_count": HEAD_DIM // 4,
    "ssm.conv_kernel": TAPS,
    "ssm.state_size": STATE,
    "ssm.group_count": KEY_HEADS,
    "ssm.time_step_rank": VALUE_HEADS,
    "ssm.inner_size": VALUE_HEADS * STATE,
}

out = gguf.GGUFWriter(sys.argv[1], "qwen35")
for key, count in counts.items():
    out.add_uint32(f"qwen35.{key}", count)
for name, shape, type_name in tensors:
    size_bytes = FORMATS[type_name].file_bytes(int(np.prod(shape)))
    out.add_tensor_info(name, shape, np.dtype(np.float32), size_bytes, gguf.GGMLQuantizationType[type_name])
out.write_header_to_file()
out.write_kv_data_to_file()
out.write_ti_data_to_file()
for name, shape, type_name in tensors:
    if len(shape) == 1:
        out.write_tensor_data(np.full(shape, -0.1 if name.endswith("ssm_a") else 1, np.float32))
    else:
        out.write_tensor_data(pool(type_name, shape[1])[random.integers(POOL_ROWS, size=shape[0])])
out.close()
