"""The weight types that kernels can read: a row here and a decoder in blocks/ for each.

Kernels see a row as groups of 32 weights. A quantized weight is `scale * (code - zero) - minimum`,
with an unsigned code; a float type is treated as blocks of one group.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

GROUP = 32
TILE_ROWS = 16


@dataclass(frozen=True)
class Format:
    name: str
    block_bytes: int
    block_groups: int = 1
    code_bits: int = 0
    """The widest code; 0 for a float type."""
    zero: int = 0
    scales_per_group: int = 1
    has_minimum: bool = False
    halves: tuple[int, ...] = ()
    """Where a block in the file has half-precision scales."""
    order: tuple[tuple[int, int], ...] = ()
    """The file block's byte ranges in the order that kernels want, widest fields first; () keeps it."""

    @property
    def block_weights(self) -> int:
        return GROUP * self.block_groups

    @property
    def quantized(self) -> bool:
        return self.code_bits > 0

    def file_bytes(self, weights: int) -> int:
        return weights * self.block_bytes // self.block_weights

    def blocks(self, columns: int) -> int:
        return -(-columns // self.block_weights)

    def tiled_bytes(self, rows: int, columns: int) -> int:
        return -(-rows // TILE_ROWS) * TILE_ROWS * self.blocks(columns) * self.block_bytes

    def unit_bytes(self, device_unit_bytes: int) -> int:
        # A CPU converts a vector of adjacent halves in one instruction.
        return 2 if self.name == "F16" and device_unit_bytes == 4 else device_unit_bytes


FORMATS = {
    entry.name: entry
    for entry in (
        Format("F32", 128),
        Format("F16", 64),
        Format("BF16", 64),
        Format("Q8_0", 34, code_bits=8, zero=128, halves=(0,), order=((2, 34), (0, 2))),
        Format("Q4_0", 18, code_bits=4, zero=8, halves=(0,), order=((2, 18), (0, 2))),
        Format("Q5_0", 22, code_bits=5, zero=16, halves=(0,), order=((6, 22), (2, 6), (0, 2))),
        Format("Q4_K", 144, 8, code_bits=4, has_minimum=True, halves=(0, 2)),
        Format("Q5_K", 176, 8, code_bits=5, has_minimum=True, halves=(0, 2)),
        Format("Q6_K", 210, 8, code_bits=6, zero=32, scales_per_group=2, halves=(208,)),
    )
}


def decoder_files(formats: Iterable[Format]) -> tuple[str, ...]:
    """What a kernel includes, after its own definition of `block`, in order to read these formats."""
    names = sorted({entry.name.lower() for entry in formats})
    return tuple(f"rowsplit/weights/blocks/{name}.cl" for name in ("fields", *names, "decode"))


def decoder_defines(formats: Iterable[Format], device_unit_bytes: int) -> dict[str, Any]:
    """Each format's constants packed in one number, as blocks/format.cl unpacks them, and their lists."""
    used = sorted(set(formats), key=lambda entry: entry.name)
    defines: dict[str, Any] = {}
    for number, entry in enumerate(used):
        fields = (entry.block_bytes, entry.block_groups, entry.code_bits, entry.zero, entry.scales_per_group)
        packed = bytes((*fields, entry.has_minimum, entry.unit_bytes(device_unit_bytes), number))
        defines[entry.name] = f"{int.from_bytes(packed, 'little'):#x}L"
    for macro, quantized in (("QUANTIZED_FORMATS(X)", True), ("FLOAT_FORMATS(X)", False)):
        defines[macro] = " ".join(f"X({e.name}, {e.name.lower()})" for e in used if e.quantized == quantized)
    return defines


def dequantize(rows: NDArray[np.uint8], type_name: str) -> NDArray[np.float32]:
    """Rows of file bytes as floats. The gguf package decodes the blocks, so it checks our decoders."""
    if type_name in ("F32", "F16"):
        return np.ascontiguousarray(rows).view("<f4" if type_name == "F32" else "<f2").astype(np.float32)
    import gguf

    return gguf.dequantize(np.ascontiguousarray(rows), gguf.GGMLQuantizationType[type_name])
