"""How often a draft from screened logits (see screened_matvec.cl) is the one that whole logits would give.

    draft_screening.py MODEL TEXT_FILE... [--tokens 500] [--groups 512]

The model's own hidden states stand in for a drafter's, and its output matrix is rounded to six bits with a
scale for every 16 weights, as in Q6_K. It runs through the NumPy references, so no device is needed.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rowsplit.gguf.header import map_tensor
from rowsplit.harness.reference_model import ReferenceModel
from rowsplit.hub.fetch import fetch_model
from rowsplit.models.registry import Model, build_model
from rowsplit.ops.common.step_metadata import PAGE_TOKENS, StepMetadata, sampling_table, step_table
from rowsplit.quant.formats import TILE_ROWS, dequantize
from rowsplit.step import Span
from rowsplit.text.tokenizer import Tokenizer
from rowsplit.text_file import read_text

Floats = NDArray[np.floating]

LOWERED_BY = 32


def head_operands(model: Model, tokens: Sequence[int]) -> tuple[Floats, Floats]:
    """Each token's last hidden state, and the output matrix."""
    count, pages = len(tokens), -(-len(tokens) // PAGE_TOKENS)
    tables = StepMetadata(step_table([Span(tokens, 0, range(pages), count)]), sampling_table([]))
    reference = ReferenceModel(model.graph, model.limits(count, pages, count, count), tables)
    *_, head = (node for node in model.graph.nodes if node.op == "matmul")
    for node in model.graph.nodes[: model.graph.nodes.index(head)]:
        hidden = reference.run(node)
    tensor = head.held[0].source.tensor
    return hidden, dequantize(map_tensor(tensor).reshape(tensor.shape[0], -1), tensor.type_name)


def whole_and_screened(hidden: Floats, matrix: Floats, groups: int) -> tuple[Floats, Floats]:
    runs = matrix.reshape(-1, 16)
    scales = np.take_along_axis(runs, np.abs(runs).argmax(axis=1)[:, None], axis=1) / -32
    codes = np.clip(np.rint(runs / np.where(scales, scales, 1)), -32, 31)
    whole, screened = (
        hidden @ (each * scales).reshape(matrix.shape).T for each in (codes, codes // 16 * 16 + 8)
    )
    tiles = np.arange(len(matrix)) // TILE_ROWS
    for group in range(groups):
        own = np.flatnonzero(tiles % groups == group)
        best = tiles[own[screened[:, own].argmax(axis=1)]]
        screened[:, own] = np.where(tiles[own] == best[:, None], whole[:, own], screened[:, own] - LOWERED_BY)
    return whole, screened


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--tokens", type=int, default=500, help="the most tokens of each text")
    parser.add_argument("--groups", type=int, default=512, help="the tiles that are multiplied in full")
    given = parser.parse_args()
    header = fetch_model(given.model)
    model, tokenizer = build_model(header), Tokenizer(header.metadata)
    for path in given.texts:
        tokens = tokenizer.encode(read_text(path), special=True)[: given.tokens]
        whole, screened = whole_and_screened(*head_operands(model, tokens), given.groups)
        noise = np.random.default_rng(0).gumbel(size=whole.shape)
        for temperature in (0.0, 0.7):
            drafts = [(logits + temperature * noise).argmax(axis=1) for logits in (whole, screened)]
            print(f"{path.name}, temperature {temperature}: {np.mean(drafts[0] == drafts[1]):.1%} alike")


if __name__ == "__main__":
    main()
