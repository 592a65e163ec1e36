"""The tables of the types whose fields are indices, as lists of words for a kernel's source.

A table is named by the type of the gguf package that has it, and `zero` is the code of a weight of zero.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

GRID_WORDS = {"IQ3_S": 512, "IQ3_XXS": 256, "IQ2_S": 1024, "IQ2_XS": 512, "IQ2_XXS": 256, "IQ1_S": 2048}


@cache
def words(table: str, zero: int) -> str:
    return _listed(_codes(table, zero).view("<u4")[:, 0])


@cache
def words_in_order(table: str) -> str:
    """An IQ2 grid with weight n in nibble n. Where the eighth sign is implied, bit 30 evens the set bits."""
    codes = _codes(table, 0).astype(np.uint32)
    entries = (np.hstack([codes & 15, codes >> 4]) << np.arange(0, 32, 4)).sum(axis=1)
    if table != "IQ2_S":
        entries |= (np.bitwise_count(entries) & 1).astype(entries.dtype) << 30
    return _listed(entries)


@cache
def planes(table: str, zero: int) -> str:
    """A grid for x86's byte permutations, in half the bytes.

    Its words have under 16 different bytes. A palette lists those, four times over. Two planes follow, with
    a byte for each entry: their four nibbles say which of the palette's bytes the entry's word has.
    """
    codes = _codes(table, zero)
    palette = np.unique(codes)
    places = np.searchsorted(palette, codes).astype(np.uint8)
    palettes = np.tile(np.pad(palette, (0, 16 - len(palette))), 4)
    return _listed(np.concatenate([palettes, *(places[:, ::2] | places[:, 1::2] << 4).T]).view("<u4"))


def _codes(table: str, zero: int) -> NDArray[np.uint8]:
    """The table as codes, four to a word. A factor that all values share is left to the decoder's scale.

    A grid with eight weights to an entry has only three values, and takes a word for each entry: the low
    nibbles say which of them the first four weights have, and the high nibbles the others.
    """
    import gguf

    kind = getattr(gguf.quants, table)
    kind.init_grid()
    values = np.array(kind.kvalues if kind.grid is None else kind.grid).astype(int).reshape(-1)
    if kind.grid is not None and kind.grid.shape[-1] == 8:
        ranks = np.searchsorted(np.unique(values), values).reshape(-1, 2, 4)
        codes = ranks[:, 0] | ranks[:, 1] << 4
    else:
        codes = values // np.gcd.reduce(values) + zero
    return np.asarray(codes, np.uint8).reshape(-1, 4)


def _listed(values: NDArray[Any]) -> str:
    return ", ".join(f"{word:#x}u" for word in values)
