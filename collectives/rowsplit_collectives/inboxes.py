"""The table that tells a rank's kernels where to write to each peer, and where to read (see inboxes.cl).

An inbox has a rank's fence table and slots. It is on the rank's own device, where peers may write there. The
peers that may not take a detour: they write to an inbox in host memory, which has the same layout.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass

from rowsplit_collectives.fence import MAX_RANKS

_TABLE = struct.Struct(f"<{MAX_RANKS + 2}Qq")
INBOX_TABLE_BYTES = _TABLE.size


@dataclass(frozen=True)
class Routes:
    """One rank's ways to its peers."""

    inboxes: Mapping[int, int]
    """The address at which it writes to each rank, and that of its own inbox."""
    is_any_shared: bool = False
    """Whether any rank at all writes to the inbox in host memory. All ranks must agree."""
    detoured: tuple[int, ...] = ()
    """The peers whose writes reach it there, and not in its own inbox."""
    detour_bytes: int = 0
    """From its own inbox to that one."""

    def table(self) -> bytes:
        addresses = (self.inboxes.get(rank, 0) for rank in range(MAX_RANKS))
        detoured = sum(1 << rank for rank in self.detoured)
        return _TABLE.pack(*addresses, self.is_any_shared, detoured, self.detour_bytes)
