"""Every architecture, by GGUF's name for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from rowsplit.gguf.header import Header
from rowsplit.models import (
    deepseek2,
    deepseek4,
    falcon,
    gemma3,
    gemma4,
    glm4moe,
    gpt_oss,
    granite,
    llama,
    minimax_m2,
    phi3,
    qwen4exp,
    qwen35,
)
from rowsplit.models.blocks import Decoder
from rowsplit.models.model_file import ModelFile
from rowsplit.models.mtp import ASSISTANT
from rowsplit.ops.common.step_metadata import PAGE_TOKENS
from rowsplit.step import HeadKind, Limits
from rowsplit_partition.graph import Graph, ValueKind

ARCHITECTURES: Mapping[str, Callable[[Decoder], Graph]] = {
    "deepseek2": deepseek2.deepseek2,
    "deepseek4": deepseek4.deepseek4,
    "falcon": falcon.falcon,
    "gemma3": gemma3.gemma3,
    "gemma4": gemma4.gemma4,
    "glm4moe": glm4moe.glm4moe,
    "gpt-oss": gpt_oss.gpt_oss,
    "granite": granite.granite,
    "granitemoe": granite.granite,
    "llama": llama.llama,
    "minimax-m2": minimax_m2.minimax_m2,
    "mistral3": llama.llama,
    "phi2": falcon.falcon,
    "phi3": phi3.phi3,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "qwen3moe": llama.qwen3,
    "qwen3next": qwen35.qwen35,
    "qwen3vl": llama.qwen3,
    "qwen3vlmoe": llama.qwen3,
    "qwen35": qwen35.qwen35,
    "qwen35moe": qwen35.qwen35,
    "qwen4exp": qwen4exp.qwen4exp,
}
WITH_HEADS = ("deepseek2", "gemma4", "glm4moe", "qwen3next", "qwen35", "qwen35moe")
"""The architectures whose multi-token prediction heads can run."""


@dataclass(frozen=True)
class Model:
    """A model's graph, and what planning needs to know beside it."""

    graph: Graph
    vocab: int
    trained_context: int
    window: int = 0
    recurrent: bool = False
    head: HeadKind | None = None
    """The kind of multi-token prediction head that the graph has."""
    draft: "Model | None" = None
    fallback: "Model | None" = None
    """The same without its head, which nobody asked for, to be run if this does not fit."""

    def limits(
        self, context: int, pages: int, step_tokens: int, streams: int, draft_tokens: int = 0
    ) -> Limits:
        draft_tokens = min(draft_tokens, step_tokens - 1)
        sizes = self.vocab, context, PAGE_TOKENS, pages, step_tokens, max(streams, 1 + draft_tokens)
        limits = Limits(*sizes, streams=streams, draft_tokens=draft_tokens, head=self.head)
        return limits.with_state(self.window, recurrent=self.recurrent)


def build_model(
    header: Header, kv_type: str = "f16", context: int | None = None, head: Header | None = None
) -> Model:
    """`context` is the one that the user asked for, if any. `head` holds an MTP head, and may be `header`."""
    file = ModelFile(header, context)
    build = ARCHITECTURES.get(header.architecture)
    if build is None:
        raise file.refuse(
            f"has the architecture {header.architecture!r}, which rowsplit does not know; "
            f"it runs {', '.join(ARCHITECTURES)}"
        )
    kind: HeadKind | None = (
        None if head is None else "assistant" if head.architecture == ASSISTANT else "layer"
    )
    if head is not None and head is not header:
        # Buffers go by their tensors' names, which the two files may have in common.
        head = replace(head, tensors={k: replace(info, name=f"mtp.{k}") for k, info in head.tensors.items()})
    decoder = Decoder(file, kv_type, None if head is None else ModelFile(head, context))
    graph = build(decoder)
    states = [value.source for node in graph.nodes for value in node.held if value.kind is ValueKind.STATE]
    window, recurrent = (
        max((state.window for state in states), default=0),
        any(state.recurrent for state in states),
    )
    return Model(graph, decoder.vocab.size, file.count("context_length", 4096), window, recurrent, kind)
