"""Reads a session's slice of a tensor and permutes its bytes into the one layout that all kernels read.

Rows go in tiles of 16, and a tile holds its blocks in order. Within a block the 16 rows are
interleaved in units: as many of `unit_bytes` as fit, then of 4, 2 and 1 bytes. So one wide load
fetches the same field of neighbouring rows. Only NVFP4 is widened. Otherwise padding rows to a whole
tile, and float rows to a whole group, is all that is added.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rowsplit.program import LOAD_PIECE_BYTES, FileRegion, Load
from rowsplit.quant import nvfp4
from rowsplit.quant.formats import FORMATS, TILE_ROWS, Format, dequantize


def pieces(load: Load) -> Iterator[tuple[int, Load]]:
    """The load in parts that fit a CPU's cache, each with its offset in the buffer."""
    if load.unit_bytes is None:
        yield 0, load
        return
    tile_bytes = fetched_bytes(replace(load, rows=(0, TILE_ROWS)))
    step = max(1, LOAD_PIECE_BYTES // tile_bytes) * TILE_ROWS
    (first, stop), (count, stack_rows) = load.rows, load.stacked
    padded_rows = -(-(stop - first) // TILE_ROWS) * TILE_ROWS if load.unit_bytes else stop - first
    for number in range(count):
        for start in range(first, stop, step):
            rows = number * stack_rows + start, number * stack_rows + min(start + step, stop)
            yield (number * padded_rows + start - first) * (tile_bytes // TILE_ROWS), replace(load, rows=rows)


def _format_of(load: Load) -> Format:
    """A vector may be of whole numbers too, which take the room of floats."""
    return FORMATS["F32" if load.type_name == "I32" else load.type_name]


def region_of(load: Load) -> FileRegion:
    entry = _format_of(load)
    row_bytes, (first, stop) = entry.file_bytes(load.tensor_columns), load.rows
    start_bytes, stop_bytes = map(entry.file_bytes, load.columns)
    return FileRegion(load.offset_bytes + first * row_bytes, row_bytes, stop - first, start_bytes, stop_bytes)


def fetched_bytes(piece: Load) -> int:
    rows, columns = piece.rows[1] - piece.rows[0], piece.columns[1] - piece.columns[0]
    if piece.unit_bytes is None:
        return 4 * (len(piece.literal) if piece.path is None else rows * columns)
    entry = FORMATS[piece.type_name]
    return entry.tiled_bytes(rows, columns) if piece.unit_bytes else rows * entry.loaded_bytes(columns)


def fetch(load: Load, read: Callable[[Path, FileRegion], NDArray[np.uint8]], into: memoryview) -> None:
    """Makes the bytes that one piece puts in its buffer. `into` has `fetched_bytes` of room."""
    out = np.frombuffer(into, np.uint8)
    if load.path is None:
        out.view(np.float32)[:] = load.literal
        return
    entry, rows = _format_of(load), read(load.path, region_of(load))
    if load.unit_bytes is None:
        out[:] = dequantize(rows, load.type_name).reshape(-1).view(np.uint8)
        return
    if entry.file_block_bytes:
        factor = 1.0
        if load.scales is not None:
            at = load.scales[1] + 4 * (load.rows[0] // load.stacked[1] if load.stacked[1] else 0)
            factor = read(load.scales[0], FileRegion(at, 4, 1, 0, 4)).view("<f4").item()
        rows = nvfp4.widened(rows, factor)
    if load.unit_bytes:
        _interleave(rows, entry, load.unit_bytes, out)
    else:
        out.reshape(rows.shape)[...] = rows


def loaded_floats(rows: NDArray[np.uint8], type_name: str) -> NDArray[np.float32]:
    """Of rows that were fetched and not interleaved."""
    return nvfp4.widened_floats(rows) if FORMATS[type_name].file_block_bytes else dequantize(rows, type_name)


def _interleave(rows: NDArray[np.uint8], entry: Format, unit_bytes: int, out: NDArray[np.uint8]) -> None:
    tiles, blocks = -(-len(rows) // TILE_ROWS), -(-rows.shape[1] // entry.block_bytes)
    padding = ((0, tiles * TILE_ROWS - len(rows)), (0, blocks * entry.block_bytes - rows.shape[1]))
    if padding != ((0, 0), (0, 0)):
        rows = np.pad(rows, padding)
    source = rows.reshape(tiles, TILE_ROWS, blocks, entry.block_bytes)
    tiled = out.reshape(tiles, blocks, TILE_ROWS * entry.block_bytes)
    if entry.order:
        source = np.concatenate([source[..., start:stop] for start, stop in entry.order], axis=-1)

    start = 0
    for unit in dict.fromkeys((unit_bytes, 4, 2, 1)):
        stop = start + (entry.block_bytes - start) // unit * unit
        if stop > start:
            to = tiled[..., start * TILE_ROWS : stop * TILE_ROWS].view(f"V{unit}")
            units = source[..., start:stop].view(f"V{unit}")
            to.reshape(tiles, blocks, -1, TILE_ROWS)[...] = units.transpose(0, 2, 3, 1)
        start = stop
