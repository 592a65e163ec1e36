"""The blocks that decoder-only models share. Tensors go by GGUF's names."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rowsplit.models.model_file import ModelFile
from rowsplit.models.pooling import pooling_of
from rowsplit.models.rope import rope_config
from rowsplit.ops.add import add
from rowsplit.ops.attention import attention
from rowsplit.ops.common.builder import MTP_BODY, Builder, activation, constant
from rowsplit.ops.embed import embed
from rowsplit.ops.fused_norm import fused_norm
from rowsplit.ops.gather_rows import gather_rows
from rowsplit.ops.glu import Function, glu
from rowsplit.ops.layer_norm import layer_norm
from rowsplit.ops.matmul import matmul
from rowsplit.ops.rms_norm import rms_norm
from rowsplit.ops.rope import RopeConfig, rope
from rowsplit.ops.rope.cache import kv_cache
from rowsplit.ops.sample import sample, sampled_tokens
from rowsplit.ops.softcap import softcap
from rowsplit.ops.token_ids import token_ids
from rowsplit_partition.graph import Axis, Graph, Signature, Value

MOST_LAYERS = 1024
LARGEST_HEAD = 512

Heads = tuple[Axis, Axis, Axis]
"""The query heads, the KV heads, and the dimensions of one."""


class SharedKv(NamedTuple):
    """What a later layer needs in order to attend to this one's keys and values."""

    keys: Value
    values: Value
    key_norm: Value
    cache: Value
    rotary: RopeConfig


class Drafting(NamedTuple):
    """What a multi-token prediction head is given."""

    embedded: Value
    """The token after each of the model's rows."""
    hidden: Value
    """Each of the model's rows, as its output matrix gets them."""
    fed_back: Value
    """The head must write this. In its next pass it takes the place of `hidden`."""
    logits_of: Callable[[Value], Value]


class Decoder(Builder):
    """Builds the graph of a decoder-only model from the tensors of its file."""

    def __init__(self, file: ModelFile, kv_type: str = "f16", mtp_file: ModelFile | None = None) -> None:
        """With `mtp_file`, which may be `file`, the graph has that multi-token prediction head too."""
        super().__init__()
        self.file, self._kv_type, self._mtp_file = file, kv_type, mtp_file
        self.block: int | None = None
        """The number in the names of the current tensors. It is `layer`, except in such a head."""
        self.embed = Axis("embed", file.count("embedding_length"))
        self.vocab = Axis("vocab", file.rows("token_embd.weight"))
        self.epsilon = file.number("attention.layer_norm_rms_epsilon", 1e-5)
        self._centres = False
        if not file.flag("attention.causal", True, 0):
            raise file.refuse("attends to later tokens, as embedding models do; use a model that writes text")
        stored = file.count("block_count")
        if stored > MOST_LAYERS:
            raise file.refuse(f"claims {stored} layers, over the limit of {MOST_LAYERS}; download it again")
        self.layer_count = stored - file.prediction_layers(stored)
        if self.layer_count < 1:
            raise file.refuse("has no layers but those that predict further tokens; give the main GGUF file")
        for layer in range(self.layer_count, stored):
            file.skip(f"blk.{layer}.")
        self._sampled = sampled_tokens()

    def layers(self) -> Iterator[int]:
        for layer in range(self.layer_count):
            self.layer = self.block = layer
            yield layer
        self.layer, self.block = self.layer_count, None

    def tensor_name(self, stem: str) -> str:
        return stem if self.block is None else f"blk.{self.block}.{stem}"

    def vector(self, name: str, *axes: Axis) -> Value:
        return self.file.vector(self.tensor_name(name), *axes)

    def tokens(self, stem: str = "token_embd", axes: tuple[Axis, ...] = (), scale: float = 1.0) -> Value:
        table = self.file.matrix(f"{stem}.weight", (self.vocab,), axes or (self.embed,))
        return embed(self, table, self._sampled, scale)

    def token_ids(self) -> Value:
        return token_ids(self, self._sampled)

    def use_layer_norm(self) -> None:
        """From here on `norm` is a layer norm with a bias, and not a root-mean-square norm."""
        self._centres, self.epsilon = True, self.file.number("attention.layer_norm_epsilon", 1e-5)

    def norm(self, x: Value, stem: str) -> Value:
        weights = self.vector(f"{stem}.weight", x.axes[-1])
        if self._centres:
            return layer_norm(self, x, weights, self.vector(f"{stem}.bias", *x.axes), self.epsilon, stem)
        return rms_norm(self, x, weights, self.epsilon, stem)

    def linear(self, x: Value, stem: str, *rows: Axis) -> Value:
        y = matmul(self, x, self.file.matrix(self.tensor_name(f"{stem}.weight"), rows, x.axes), stem)
        bias = self.file.optional_vector(self.tensor_name(f"{stem}.bias"), *rows)
        return y if bias is None else add(self, bias, y, f"{stem}_biased")

    def fused(self, x: Value, stem: str, *parts: tuple[Axis, ...]) -> list[Value]:
        """The products with each of the matrices that one tensor holds, given their rows."""
        weights = self.file.matrices(self.tensor_name(f"{stem}.weight"), parts, x.axes)
        if not self.file.has(name := self.tensor_name(f"{stem}.bias")):
            return [matmul(self, x, weight, stem) for weight in weights]
        pairs = zip(self.file.vectors(name, parts), weights, strict=True)
        return [add(self, bias, matmul(self, x, weight, stem), f"{stem}_biased") for bias, weight in pairs]

    def replicated(self, x: Value, stem: str, *rows: Axis) -> Value:
        """A product with so few rows that every session computes all, which is quicker than an all-gather."""
        return self.replicated_parts(x, stem, rows)[0]

    def replicated_parts(self, x: Value, stem: str, *parts: tuple[Axis, ...]) -> list[Value]:
        """As `replicated`, for each of the matrices that one tensor holds."""
        pairs = zip(self.file.matrices(self.tensor_name(f"{stem}.weight"), parts, x.axes), parts, strict=True)
        return [self.node("matmul", (x, weight), rows, Signature(), stem) for weight, rows in pairs]

    def residual(self, x: Value, change: Value) -> Value:
        return add(self, x, change, "residual")

    def add_normed(self, x: Value, change: Value, stem: str, gain: Value | None = None) -> Value:
        """A residual for a change that is normed first. `gain` scales the sum."""
        weights = self.vector(f"{stem}.weight", self.embed)
        return fused_norm(self, change, weights, self.epsilon, stem, residual=x, gain=gain)

    def heads(self, suffix: str = "") -> Heads:
        """`suffix` ends the keys of the head size."""
        file = self.file
        heads = file.count("attention.head_count", layer=self.layer)
        kv_heads = file.count("attention.head_count_kv", heads, self.layer)
        size = file.count(f"attention.key_length{suffix}", self.embed.size // heads, self.layer)
        if heads % kv_heads or file.count(f"attention.value_length{suffix}", size, self.layer) != size:
            raise file.refuse("has query, key and value heads that do not match; convert it again")
        if size > LARGEST_HEAD:
            raise file.refuse(f"has heads of {size}; use a model whose heads are {LARGEST_HEAD} at most")
        head = Axis("head", heads)
        return head, Axis("kv_head", kv_heads, follows=head), Axis("head_dim", size)

    def window(self, period: int = 0) -> int:
        """This layer's sliding window, or 0. By default the last of every `period` layers has none."""
        file, key = self.file, "attention.sliding_window_pattern"
        if not file.number("attention.sliding_window", 0):
            return 0
        if isinstance(file.get(key), int):
            sliding = (self.layer + 1) % file.count(key) != 0
        else:
            sliding = file.flag(key, not period or (self.layer + 1) % period != 0, self.layer)
        return file.count("attention.sliding_window") if sliding else 0

    def cache(self, heads: Heads, window: int = 0, **layout: Any) -> Value:
        """`layout` is as for kv_cache."""
        return kv_cache(self, *heads[1:], self._kv_type, window, **layout)

    def qkv(self, x: Value, heads: Heads) -> tuple[Value, Value, Value]:
        head, kv_head, head_dim = heads
        if self.file.has(self.tensor_name("attn_qkv.weight")):
            q, k, v = self.fused(x, "attn_qkv", (head, head_dim), (kv_head, head_dim), (kv_head, head_dim))
            return q, k, v
        q = self.linear(x, "attn_q", head, head_dim)
        return q, self.linear(x, "attn_k", kv_head, head_dim), self.linear(x, "attn_v", kv_head, head_dim)

    def head_norms(self, head_dim: Axis) -> tuple[Value, Value]:
        return self.vector("attn_q_norm.weight", head_dim), self.vector("attn_k_norm.weight", head_dim)

    def attend(
        self,
        qkv: tuple[Value, Value, Value],
        cache: Value,
        rotary: RopeConfig,
        norms: tuple[Value, Value] | None = None,
        scale: float | None = None,
        *,
        sinks: Value | None = None,
        norm_values: bool = False,
        selected: Value | None = None,
    ) -> Value:
        q = rope(self, qkv, cache, rotary, norms, self.epsilon, norm_values=norm_values)
        return attention(
            self, q, cache, self.file.number("attention.scale", 0) or scale, sinks, selected=selected
        )

    def self_attention(self, x: Value, *, neox: bool, head_norms: bool = False) -> Value:
        file, (*_, head_dim) = self.file, (heads := self.heads())
        qkv, rotary = self.qkv(x, heads), rope_config(file, head_dim.size, neox=neox)
        # Many files state a window that is no shorter than their context.
        windowed = file.number("attention.sliding_window", 0) < file.count("context_length", 4096)
        cache = self.cache(heads, self.window() if windowed else 0)
        attended = self.attend(qkv, cache, rotary, self.head_norms(head_dim) if head_norms else None)
        return self.linear(attended, "attn_output", self.embed)

    def outputs_only(self, x: Value) -> Value:
        """After the last attention, no token but those that need logits affects anything."""
        # A multi-token prediction head reads every row of the model, so its own layer is then the last.
        return gather_rows(self, x) if self.layer == self.layer_count - (self._mtp_file is None) else x

    def feed_forward(self, x: Value, function: Function = "silu") -> Value:
        ffn = Axis("ffn", self.file.count("feed_forward_length", layer=self.block))
        hidden = glu(self, self.linear(x, "ffn_gate", ffn), self.linear(x, "ffn_up", ffn), function)
        return self.linear(hidden, "ffn_down", self.embed)

    def lm_head(
        self,
        x: Value,
        logit_factor: float = 1.0,
        mtp: "Callable[[Decoder, Drafting], Value] | None" = None,
        *,
        is_normed: bool = False,
    ) -> Graph:
        """Ends the graph. It gives the logits, the sampled tokens, and an embedding model's hidden states.

        `mtp` adds the architecture's multi-token prediction head, and gives that head's logits.
        """
        file, every_row, carried = self.file, x, [self._sampled]
        if self._mtp_file is not None:
            # In the last layer's group, since no transfer of the head section could carry every row.
            self.layer -= 1
            x, self.layer = gather_rows(self, x), self.layer_count
        if logit_factor == 1:
            x = x if is_normed else self.norm(x, "output_norm")
        else:
            weights = self.vector("output_norm.weight", self.embed)
            x = fused_norm(self, x, weights, self.epsilon, "output_norm", gain=constant(logit_factor))
        name = "output.weight" if file.has("output.weight") else "token_embd.weight"
        weight, bias = (
            file.matrix(name, (self.vocab,), x.axes),
            file.optional_vector("output.bias", self.vocab),
        )

        def logits_of(rows: Value) -> Value:
            products = matmul(self, rows, weight, "output")
            return products if bias is None else add(self, bias, products, "output_biased")

        logits = logits_of(x)
        if cap := file.number("final_logit_softcapping", 0):
            logits = softcap(self, logits, cap)
        file.check_all_used()
        if self._mtp_file is not None:
            if mtp is None:
                raise file.refuse(
                    "has no multi-token prediction head that rowsplit can run; give --draft ngram"
                )
            self.section = MTP_BODY
            carried.append(activation("fed_back", x.axes))
            embedded = self.tokens(scale=self._nodes[0].attributes["scale"])
            given = Drafting(embedded, self.norm(every_row, "output_norm"), carried[-1], logits_of)
            self.file, self.block = self._mtp_file, self.layer_count
            mtp(self, given)
            self.redirect(logits)
        sampled = sample(self, logits, self._sampled, file.suppressed_tokens(self.vocab.size))
        hidden = (x,) if pooling_of(file.header) else ()
        return self.graph(self.layer_count, (logits, sampled, *hidden), tuple(carried))
