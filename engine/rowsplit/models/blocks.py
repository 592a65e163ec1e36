"""The blocks that decoder-only models share. Tensors go by GGUF's names."""

from collections.abc import Iterator

from rowsplit.models.checkpoint import Checkpoint
from rowsplit.models.rotation import rotation
from rowsplit.ops.add import add
from rowsplit.ops.attention import attention
from rowsplit.ops.common.builder import Builder
from rowsplit.ops.embed import embed
from rowsplit.ops.glu import glu
from rowsplit.ops.matmul import matmul
from rowsplit.ops.pick import pick
from rowsplit.ops.rms_norm import rms_norm
from rowsplit.ops.rope import kv_cache, rope
from rowsplit.ops.sample import drawn_tokens, sample
from rowsplit_partition.graph import Axis, Graph, Value

MOST_LAYERS = 1024


class Decoder(Builder):
    def __init__(self, file: Checkpoint) -> None:
        super().__init__()
        self.file = file
        self.embed = Axis("embed", file.count("embedding_length"))
        self.vocab = Axis("vocab", file.rows("token_embd.weight"))
        self.epsilon = file.number("attention.layer_norm_rms_epsilon", 1e-5)
        stored = file.count("block_count")
        if stored > MOST_LAYERS:
            raise file.refuse(f"claims {stored} layers, over the limit of {MOST_LAYERS}; download it again")
        # Layers at the end that predict further tokens take no part in the next one.
        self.layer_count = stored - int(file.number("nextn_predict_layers", 0))
        for layer in range(self.layer_count, stored):
            file.skip(f"blk.{layer}.")
        self._drawn = drawn_tokens()

    def layers(self) -> Iterator[int]:
        for layer in range(self.layer_count):
            self.layer = layer
            yield layer
        self.layer = self.layer_count

    def tensor_name(self, stem: str) -> str:
        return f"blk.{self.layer}.{stem}" if 0 <= self.layer < self.layer_count else stem

    def tokens(self) -> Value:
        return embed(self, self.file.matrix("token_embd.weight", (self.vocab,), (self.embed,)), self._drawn)

    def norm(self, x: Value, stem: str) -> Value:
        weights = self.file.vector(self.tensor_name(f"{stem}.weight"), x.axes[-1])
        return rms_norm(self, x, weights, self.epsilon, stem)

    def linear(self, x: Value, stem: str, *rows: Axis) -> Value:
        y = matmul(self, x, self.file.matrix(self.tensor_name(f"{stem}.weight"), rows, x.axes), stem)
        bias = self.file.optional_vector(self.tensor_name(f"{stem}.bias"), *rows)
        return y if bias is None else add(self, bias, y, f"{stem}_biased")

    def residual(self, x: Value, change: Value) -> Value:
        return add(self, x, change, "residual")

    def self_attention(self, x: Value, *, halved_rope: bool, head_norms: bool = False) -> Value:
        file = self.file
        heads = file.count("attention.head_count", layer=self.layer)
        kv_heads = file.count("attention.head_count_kv", heads, self.layer)
        size = file.count("attention.key_length", self.embed.size // heads, self.layer)
        if heads % kv_heads or file.count("attention.value_length", size, self.layer) != size:
            raise file.refuse("has query, key and value heads that do not match; convert it again")
        head, head_dim = Axis("head", heads), Axis("head_dim", size)
        kv_head = Axis("kv_head", kv_heads, follows=head)

        q = self.linear(x, "attn_q", head, head_dim)
        k = self.linear(x, "attn_k", kv_head, head_dim)
        v = self.linear(x, "attn_v", kv_head, head_dim)
        norms = None
        if head_norms:
            q_norm, k_norm = (file.vector(self.tensor_name(f"attn_{n}_norm.weight"), head_dim) for n in "qk")
            norms = q_norm, k_norm
        cache = kv_cache(self, kv_head, head_dim)
        q = rope(self, (q, k, v), cache, rotation(file, size, halved=halved_rope), norms, self.epsilon)
        return self.linear(attention(self, q, cache), "attn_output", self.embed)

    def outputs_only(self, x: Value) -> Value:
        """After the last attention, no token but those that need logits affects anything."""
        return pick(self, x) if self.layer == self.layer_count - 1 else x

    def feed_forward(self, x: Value) -> Value:
        ffn = Axis("ffn", self.file.count("feed_forward_length", layer=self.layer))
        hidden = glu(self, self.linear(x, "ffn_gate", ffn), self.linear(x, "ffn_up", ffn))
        return self.linear(hidden, "ffn_down", self.embed)

    def finish(self, x: Value) -> Graph:
        """The graph's outputs are the logits and the drawn tokens."""
        x = self.norm(x, "output_norm")
        if self.file.has("output.weight"):
            logits = self.linear(x, "output", self.vocab)
        else:
            logits = matmul(self, x, self.file.matrix("token_embd.weight", (self.vocab,), x.axes), "output")
        drawn = sample(self, logits, self._drawn)
        self.file.check_all_used()
        return self.graph(self.layer_count, (logits, drawn), carried=(drawn,))
