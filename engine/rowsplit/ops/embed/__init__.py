"""Looks up each token's row of the embedding table.

The vocabulary is a summed axis: a session gives the rows that it holds, and zeros for the rest.
"""

from collections.abc import Sequence

import numpy as np

from rowsplit.ops.common.builder import Builder
from rowsplit.ops.common.op import Call, Floats, Op
from rowsplit.ops.common.site import SCALAR, Site, kernel, pitch, rectangle
from rowsplit.ops.common.tables import STEP
from rowsplit.program import Launch
from rowsplit.weights.formats import TILE_ROWS, decoder_defines, decoder_files
from rowsplit_partition.graph import Signature, Value
from rowsplit_partition.plan import Task


def embed(builder: Builder, table: Value, drawn: Value, scale: float = 1.0) -> Value:
    """`drawn` holds the tokens that the last step drew, for which negative ids stand."""
    signature = Signature(summed=table.axes[0], summed_granule=TILE_ROWS)
    return builder.node("embed", (table, drawn), table.axes[1:], signature, scale=scale)


def _reference(call: Call) -> Floats:
    table, drawn = call.inputs
    rows = (
        np.array([drawn[-1 - token, 0] if token < 0 else token for token in call.tables.ids], int)
        - call.first
    )
    here = (rows >= 0) & (rows < len(table))
    found: Floats = table[np.where(here, rows, 0)] * call.attributes["scale"]
    found[~here] = -0.0
    return found


def _launches(site: Site, tasks: Sequence[Task]) -> list[Launch]:
    (task,) = tasks
    table, drawn = task.node.inputs
    rows, columns = rectangle(task, table, site.rank)
    entry = table.source.format
    blocks = (
        "rowsplit/weights/blocks/format.cl",
        "rowsplit/weights/blocks/one_row.cl",
        *decoder_files([entry]),
    )
    chosen = kernel(
        "embed",
        *(*SCALAR, *blocks, "common/tables.cl", "embed/embed.cl"),
        group_size=site.device.group_size(128),
        **decoder_defines([entry], site.device.tile_unit_bytes),
        FORMAT_0=entry.name,
        BLOCK_SPACE="__global",
    )
    return [
        site.launch(
            chosen,
            site.row_groups(chosen, -(-len(columns) // 4)),
            task.node.output.name,
            *(
                *site.destination(task),
                buffer,
                band.start,
                len(band),
                len(columns),
                int(band.start == rows.start),
            ),
            *(float(task.node.attributes["scale"]), site.homes[drawn], pitch(drawn), STEP),
        )
        for buffer, band in site.bands(task, table).items()
    ]


OP = Op(_reference, _launches)
