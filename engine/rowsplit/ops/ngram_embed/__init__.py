"""Embeds the n-grams that end with each token, from a table that stays in its file.

A kernel lists each token's n-gram, and keeps a sequence's latest ids. The host then reads the rows, so a
step waits for it once. An n-gram never reaches back past an end-of-text token, whose id fills the rest of it.
"""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
from numpy.typing import NDArray

from rowsplit.ops.common.builder import Builder, State, state
from rowsplit.ops.common.launch_context import LaunchContext, pitch
from rowsplit.ops.common.named_inputs import named_launch, named_node
from rowsplit.ops.common.op import Call, Floats, Lookup, Op
from rowsplit.ops.common.step_metadata import STEP
from rowsplit.program import FileLookup, Launch, NgramTable
from rowsplit.quant.ngram_table import ngram_embeddings
from rowsplit.step import NO_STATE
from rowsplit_partition.graph import Axis, Value
from rowsplit_partition.plan import Task


def ngram_embed(builder: Builder, ids: Value, table: NgramTable, embed: Axis, end_of_text: int) -> Value:
    """`embed` is the axis of all the heads' rows, side by side."""
    earlier = Axis("earlier", len(table.multipliers) - 1)
    source = State("float32", (earlier.size,), recurrent=True)
    inputs = {"ids": ids, "recurrent": state(builder.name("latest_ids"), (Axis("one", 1), earlier), source)}
    return named_node(builder, "ngram_embed", inputs, (embed,), table=asdict(table), end_of_text=end_of_text)


def _ngrams(call: Call) -> Floats:
    (ids, (recurrent,)), end, table = (
        call.inputs,
        call.attributes["end_of_text"],
        NgramTable(**call.attributes["table"]),
    )
    earlier, ngrams = recurrent.shape[1], np.empty((len(ids), len(table.multipliers)), np.float32)
    for tokens, slots in call.tables.spans:
        before = np.full(earlier, end) if slots.source == NO_STATE else recurrent[slots.source]
        latest = np.concatenate([before, ids[tokens, 0]])
        ngrams[tokens] = np.lib.stride_tricks.sliding_window_view(latest, earlier + 1)[:, ::-1]
        recurrent[slots.target] = latest[len(tokens) :]
        for done, slot in slots.snapshots.items():
            recurrent[slot] = latest[done:][:earlier]
    ngrams[:, 1:][np.logical_or.accumulate(ngrams[:, 1:] == end, axis=1)] = end
    return ngrams


def _reference(call: Call) -> Floats:
    def read(path: str, offsets: NDArray[np.int64], row_bytes: int) -> NDArray[np.uint8]:
        return np.array([np.fromfile(path, np.uint8, row_bytes, offset=at) for at in offsets.tolist()])

    return ngram_embeddings(NgramTable(**call.attributes["table"]), _ngrams(call), read)


def _lookup(ctx: LaunchContext, task: Task) -> FileLookup:
    output, table = task.node.output, NgramTable(**task.node.attributes["table"])
    ngrams = ctx.scratch("ngrams", 4 * ctx.rows * len(table.multipliers))
    return FileLookup(table, ngrams, ctx.buffer_of[output], pitch(output), output.name)


def _launches(ctx: LaunchContext, tasks: Sequence[Task]) -> list[Launch | FileLookup]:
    (task,) = tasks
    lookup = _lookup(ctx, task)
    groups, end = (min(ctx.rows, ctx.limits.step_outputs),), float(task.node.attributes["end_of_text"])
    files, earlier = ["ngram_embed/ngrams.cl"], len(lookup.table.multipliers) - 1
    return [
        named_launch(ctx, task, "list_ngrams", files, 128, groups, lookup.ngrams, end, STEP, EARLIER=earlier),
        lookup,
    ]


OP = Op(_reference, _launches, lookup=Lookup(_ngrams, _lookup))
