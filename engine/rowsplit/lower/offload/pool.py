"""Divides a session's pool: the GPU memory that is left once all else has its place.

    | copies of dense matrices | slot 0 of every layer's experts | slot 1 | ... |   borrowed by a step |

Each bucket borrows what it needs from the end. A large bucket reaches into the slots, whose experts are then
dropped from the cache, and perhaps into the copies, which it uploads again when it is done.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from rowsplit.lower.offload.spec import SMALL_STEP_ROWS, Offload
from rowsplit.ops.common.launch_context import Bucket

POOL = "pool"
PLACE_BYTES = 512
"""Offsets in the pool are multiples of this, which every driver accepts for a part of a buffer."""

Borrowed = Mapping[Bucket, Mapping[str, int]]


def aligned(size_bytes: int) -> int:
    return -(-size_bytes // PLACE_BYTES) * PLACE_BYTES


def borrowed_bytes(borrowed: Borrowed, most_rows: float = float("inf")) -> int:
    """The most that any bucket of up to so many rows borrows."""
    totals = (sum(map(aligned, sizes.values())) for (_, rows), sizes in borrowed.items() if rows <= most_rows)
    return max(totals, default=0)


@dataclass(frozen=True)
class PoolLayout:
    """Where things lie in the pool. The default stands for a pool that is not laid out yet."""

    size_bytes: int = 0
    offsets: Mapping[str, int] = field(default_factory=dict)
    """Of each borrowed buffer."""
    kept_bytes: Mapping[Bucket, int] = field(default_factory=dict)
    """Where each bucket's borrowing begins."""
    copies: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """The first and the end byte of each host buffer that has a copy."""
    slots_at: int = 0
    slot_stride: int = 0
    """From one of a layer's slots to its next: one expert of every layer."""
    slots: int = 0
    """For each layer."""

    def usable_slots(self, bucket: Bucket) -> int:
        if not self.slots or bucket not in self.kept_bytes:
            return self.slots
        return min(self.slots, max(self.kept_bytes[bucket] - self.slots_at, 0) // self.slot_stride)

    def is_overwritten(self, host_buffer: str, bucket: Bucket) -> bool:
        return bucket in self.kept_bytes and self.copies[host_buffer][1] > self.kept_bytes[bucket]


def lay_out_pool(
    offload: Offload,
    borrowed: Borrowed,
    dense: Iterable[Mapping[str, int]],
    slot_bytes: Sequence[int],
    experts: int,
) -> PoolLayout:
    """`dense` has the matrices of each fused matmul, and `slot_bytes` one expert's size in each layer."""
    end = offload.pool_bytes // PLACE_BYTES * PLACE_BYTES
    if end < borrowed_bytes(borrowed):
        raise ValueError(
            f"a pool of {end} bytes is less than the {borrowed_bytes(borrowed)} that a step borrows"
        )
    offsets: dict[str, int] = {}
    kept_bytes = {}
    for bucket, sizes in borrowed.items():
        kept_bytes[bucket] = end - sum(map(aligned, sizes.values()))
        offsets |= zip(
            sizes, accumulate(map(aligned, sizes.values()), initial=kept_bytes[bucket]), strict=False
        )

    # Every token reads a dense matrix, so those come before any cache but one of a fixed size. Small steps
    # are too frequent to overwrite them.
    fixed_bytes = min(offload.cache_bytes or 0, experts * sum(slot_bytes))
    limit = end - max(borrowed_bytes(borrowed, SMALL_STEP_ROWS), borrowed_bytes(borrowed, 1) + fixed_bytes)
    copies, at = {}, 0
    for matrices in dense:
        if at + sum(map(aligned, matrices.values())) <= limit:
            for name, size in matrices.items():
                copies[name], at = (at, at + size), at + aligned(size)

    room, stride = end - borrowed_bytes(borrowed, 1) - at, sum(slot_bytes)
    if offload.cache_bytes is not None:
        room = min(room, offload.cache_bytes)
    return PoolLayout(
        end, offsets, kept_bytes, copies, at, stride, min(experts, room // stride) if stride else 0
    )
