"""The numbers that fix the order of a row's sum on a GPU (see spans.cl). None depends on the bucket."""

from rowsplit.device import Device
from rowsplit.ops.matmul.common.problem import MatmulProblem
from rowsplit.quant.formats import TILE_ROWS, Format


def span_blocks(entry: Format) -> int:
    """SPAN_BLOCKS in spans.cl."""
    most = next(blocks for blocks, above in ((1, 68), (2, 40), (4, 18), (8, 0)) if entry.block_bytes > above)
    return min(most, 8 // entry.block_groups)


def span_bytes(entry: Format) -> int:
    """Of a tile."""
    return TILE_ROWS * span_blocks(entry) * entry.block_bytes


def staging_items(device: Device) -> int:
    """The work-items that quantize a token. Their number decides the order of the norm's sum of squares."""
    return device.group_size(512 if device.sm else 256)


def span_count(problem: MatmulProblem, entry: Format) -> int:
    return -(-entry.blocks(len(problem.columns)) // span_blocks(entry))


def slot_count(problem: MatmulProblem) -> int:
    spans = span_count(problem, problem.parts[0].format)
    few_rows = sum(part.all_rows for part in problem.served) * problem.slots <= 2048
    return min(
        1 << (spans - 1).bit_length(), 32 if few_rows else 16, staging_items(problem.ctx.device) // TILE_ROWS
    )
