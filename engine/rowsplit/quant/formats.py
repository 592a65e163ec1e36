"""The weight types that kernels can read: a row here and a decoder in blocks/ for each.

Kernels see a row as groups of 32 weights. A quantized weight is `scale * (code - zero) - minimum`,
with an unsigned code; a float type is treated as blocks of one group.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowsplit.quant import tables
from rowsplit.quant.nvfp4 import e4m3_floats

GROUP = 32
TILE_ROWS = 16


@dataclass(frozen=True)
class Format:
    """A block format, as far as the kernels need to know it."""

    name: str
    block_bytes: int
    block_groups: int = 1
    code_bits: int = 0
    """The widest code; 0 for a float type."""
    zero: int = 0
    scales_per_group: int = 1
    has_minimum: bool = False
    f16_scales: tuple[int, ...] = ()
    """Where a block in the file has half-precision scales."""
    order: tuple[tuple[int, int], ...] = ()
    """The file block's byte ranges in the order that kernels want, widest fields first; () keeps it."""
    exponents: tuple[int, ...] = ()
    """Where a block in the file has scales that are one byte of exponent."""
    scale_nibbles: tuple[int, ...] = ()
    """The bytes of a block in the file whose high nibbles together are a half-precision scale."""
    table: str = ""
    """The type of the gguf package in whose table of values this one's fields are indices."""
    file_block_bytes: int = 0
    """If given, a block is smaller in the file, and is widened as it loads."""

    @property
    def block_weights(self) -> int:
        return GROUP * self.block_groups

    @property
    def quantized(self) -> bool:
        return self.code_bits > 0

    def file_bytes(self, weights: int) -> int:
        return weights * (self.file_block_bytes or self.block_bytes) // self.block_weights

    def loaded_bytes(self, weights: int) -> int:
        return weights * self.block_bytes // self.block_weights

    def blocks(self, columns: int) -> int:
        return -(-columns // self.block_weights)

    def tiled_bytes(self, rows: int, columns: int) -> int:
        return -(-rows // TILE_ROWS) * TILE_ROWS * self.blocks(columns) * self.block_bytes

    def unit_bytes(self, device_unit_bytes: int) -> int:
        # A CPU converts a vector of adjacent f16 values in one instruction.
        return 2 if self.name == "F16" and device_unit_bytes == 4 else device_unit_bytes


_IQ3_S_ORDER = ((2, 66), (74, 106), (66, 74), (106, 110), (0, 2))


def _grid_of_eight(name: str, block_bytes: int, code_bits: int, scales_per_group: int) -> Format:
    """A type with a grid of eight weights to an entry, whose block begins with its half-precision scale."""
    order, zero = ((2, block_bytes), (0, 2)), 1 << code_bits - 1
    return Format(
        name, block_bytes, 8, code_bits, zero, scales_per_group, f16_scales=(0,), order=order, table=name
    )


FORMATS = {
    entry.name: entry
    for entry in (
        Format("F32", 128),
        Format("F16", 64),
        Format("BF16", 64),
        Format("Q8_0", 34, code_bits=8, zero=128, f16_scales=(0,), order=((2, 34), (0, 2))),
        Format("Q4_0", 18, code_bits=4, zero=8, f16_scales=(0,), order=((2, 18), (0, 2))),
        Format("Q5_0", 22, code_bits=5, zero=16, f16_scales=(0,), order=((6, 22), (2, 6), (0, 2))),
        Format("Q4_K", 144, 8, code_bits=4, has_minimum=True, f16_scales=(0, 2)),
        Format("Q5_K", 176, 8, code_bits=5, has_minimum=True, f16_scales=(0, 2)),
        Format("Q6_K", 210, 8, code_bits=6, zero=32, scales_per_group=2, f16_scales=(208,)),
        Format("Q4_1", 20, code_bits=4, has_minimum=True, f16_scales=(0, 2), order=((4, 20), (0, 4))),
        Format("Q5_1", 24, code_bits=5, has_minimum=True, f16_scales=(0, 2), order=((8, 24), (4, 8), (0, 4))),
        Format("Q2_K", 84, 8, code_bits=2, scales_per_group=2, has_minimum=True, f16_scales=(80, 82)),
        Format("Q3_K", 110, 8, code_bits=3, zero=4, scales_per_group=2, f16_scales=(108,)),
        Format("IQ4_NL", 18, code_bits=8, zero=128, f16_scales=(0,), order=((2, 18), (0, 2)), table="IQ4_NL"),
        Format("IQ4_XS", 136, 8, 8, zero=128, f16_scales=(0,), order=((8, 136), (0, 8)), table="IQ4_NL"),
        Format("IQ3_S", 110, 8, code_bits=5, zero=16, f16_scales=(0,), order=_IQ3_S_ORDER, table="IQ3_S"),
        Format(
            "IQ3_XXS", 98, 8, code_bits=6, zero=32, f16_scales=(0,), order=((2, 98), (0, 2)), table="IQ3_XXS"
        ),
        _grid_of_eight("IQ2_S", 82, 7, 2),
        _grid_of_eight("IQ2_XS", 74, 7, 2),
        _grid_of_eight("IQ2_XXS", 66, 7, 1),
        Format("IQ1_M", 56, 8, 5, zero=16, scales_per_group=2, scale_nibbles=(49, 51, 53, 55), table="IQ1_S"),
        _grid_of_eight("IQ1_S", 50, 5, 1),
        Format("MXFP4", 17, code_bits=5, zero=16, order=((1, 17), (0, 1)), exponents=(0,), table="MXFP4"),
        Format("NVFP4", 40, 2, code_bits=5, zero=16, scales_per_group=2, table="MXFP4", file_block_bytes=36),
        Format("Q2_0", 18, 2, code_bits=2, zero=1, f16_scales=(0,), order=((2, 18), (0, 2))),
    )
}


def decoder_files(formats: Iterable[Format]) -> tuple[str, ...]:
    """What a kernel includes, after its own definition of `block`, in order to read these formats."""
    used = set(formats)
    shared = (
        ["fields"] + ["look_up"] * any(entry.table for entry in used) + ["grid"] * bool(_with_grids(used))
    )
    names = sorted(entry.name.lower() for entry in used)
    return tuple(f"rowsplit/quant/blocks/{name}.cl" for name in (*shared, *names, "decode"))


def decoder_defines(formats: Iterable[Format], device_unit_bytes: int) -> dict[str, Any]:
    """Each format's constants packed in one number, as blocks/format.cl unpacks them, and their lists."""
    used = sorted(set(formats), key=lambda entry: entry.name)
    defines: dict[str, Any] = {}
    for number, entry in enumerate(used):
        fields = (entry.block_bytes, entry.block_groups, entry.code_bits, entry.zero, entry.scales_per_group)
        packed = bytes((*fields, entry.has_minimum, entry.unit_bytes(device_unit_bytes), number))
        defines[entry.name] = f"{int.from_bytes(packed, 'little'):#x}L"
        if entry.table:
            defines[f"{entry.name}_TABLE"] = tables.words(entry.table, entry.zero)
        if entry.name.startswith("IQ2"):
            defines[f"{entry.name}_IN_ORDER"] = tables.words_in_order(entry.table)
    for macro, quantized in (("QUANTIZED_FORMATS(X)", True), ("FLOAT_FORMATS(X)", False)):
        defines[macro] = " ".join(f"X({e.name}, {e.name.lower()})" for e in used if e.quantized == quantized)
    return defines


def local_grids(formats: Iterable[Format], room_bytes: int) -> tuple[dict[str, Any], int]:
    """The defines with which a CUDA kernel keeps the formats' grids in local memory, and their bytes."""
    used = _with_grids(formats)
    size_bytes = sum(4 * tables.GRID_WORDS[entry.table] for entry in used)
    if not 0 < size_bytes <= room_bytes:
        return {}, 0
    copies = 32 if 32 * size_bytes <= room_bytes else 1
    listed = " ".join(f"X({entry.name.lower()})" for entry in used)
    return {"GRID_COPIES": copies, "GRID_FORMATS(X)": listed}, copies * size_bytes


def alternating_sides(formats: Iterable[Format]) -> dict[str, Any]:
    """The define with which an NVIDIA kernel leaves looked-up nibbles in order; see blocks/format.cl."""
    names = sorted({e.name for e in formats if e.table in ("IQ4_NL", "MXFP4") and e.scales_per_group == 1})
    return {"SIDES_ALTERNATE(f)": f"({' || '.join(f'(f) == {name}' for name in names)})"} if names else {}


def grids_in_planes(formats: Iterable[Format], most_entries: int) -> dict[str, Any]:
    """The defines with which a CPU that has AVX-512 VBMI looks the formats' grids up without gathers."""
    used = _with_grids(formats)
    if not 0 < max((tables.GRID_WORDS[entry.table] for entry in used), default=0) <= most_entries:
        return {}
    return {"GRID_PLANES": 1} | {
        f"{entry.name}_TABLE": tables.planes(entry.table, entry.zero) for entry in used
    }


def _with_grids(formats: Iterable[Format]) -> list[Format]:
    return sorted({entry for entry in formats if entry.table in tables.GRID_WORDS}, key=lambda e: e.name)


def dequantize(rows: NDArray[np.uint8], type_name: str) -> NDArray[np.float32]:
    """Rows of file bytes as floats. The gguf package decodes the blocks, so it checks our decoders."""
    if plain := {"F32": "<f4", "F16": "<f2", "I32": "<i4"}.get(type_name):
        return np.ascontiguousarray(rows).view(plain).astype(np.float32)
    if type_name == "F8_E4M3":
        return e4m3_floats()[rows]
    if type_name == "Q2_0":  # The package's releases lack it.
        blocks = rows.reshape(-1, 18)
        codes = (blocks[:, 2:, None] >> np.arange(0, 8, 2) & 3).reshape(-1, 64)
        return np.asarray((codes - 1) * blocks[:, :2].copy().view("<f2"), np.float32).reshape(
            *rows.shape[:-1], -1
        )
    import gguf

    return gguf.dequantize(np.ascontiguousarray(rows), gguf.GGMLQuantizationType[type_name])
