"""Every architecture, by GGUF's name for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rowsplit.models import llama
from rowsplit.models.blocks import Decoder
from rowsplit.models.checkpoint import Checkpoint
from rowsplit.ops.common.tables import PAGE_TOKENS
from rowsplit.step import Limits
from rowsplit.weights.header import Header
from rowsplit_partition.graph import Graph

ARCHITECTURES: Mapping[str, Callable[[Decoder], Graph]] = {
    "llama": llama.llama,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "qwen3moe": llama.qwen3,
}


@dataclass(frozen=True)
class Model:
    graph: Graph
    vocab: int
    trained_context: int

    def limits(self, context: int, pages: int, step_tokens: int, step_outputs: int) -> Limits:
        return Limits(self.vocab, context, PAGE_TOKENS, pages, step_tokens, step_outputs)


def build_model(header: Header, kv_type: str = "f16") -> Model:
    file = Checkpoint(header)
    build = ARCHITECTURES.get(header.architecture)
    if build is None:
        raise file.refuse(
            f"has the architecture {header.architecture!r}, which rowsplit does not know; "
            f"it runs {', '.join(ARCHITECTURES)}"
        )
    decoder = Decoder(file)
    return Model(build(decoder), decoder.vocab.size, file.count("context_length", 4096))
