"""Lets a matmul of a few tokens fetch weights of the next one into the L2 cache (see prefetch.cl).

A kernel that can has PIECE_BYTES defined, and its last three arguments say what to fetch.
"""

from dataclasses import replace
from itertools import pairwise

from rowsplit.ops.common.launch_context import LaunchContext
from rowsplit.program import Launch, ProgramStep

PIECE_BYTES, _MOST_PIECES = 4096, 32
"""What a work-group fetches. All groups together take a third of an H100's cache."""
NO_NEXT = None, 0, 0
_READERS = ("matvec", "mixed_matvec", "few_tokens_ring")


def with_prefetch(ctx: LaunchContext, run: list[ProgramStep]) -> list[ProgramStep]:
    run = list(run)
    found = [(at, s) for at, s in enumerate(run) if isinstance(s, Launch) and s.kernel.entry in _READERS]
    for (at, launch), (_, following) in pairwise(found):
        weights, piece_bytes = (
            str(following.arguments[0]),
            int(dict(launch.kernel.defines).get("PIECE_BYTES", 0)),
        )
        # Staged weights may not have arrived yet.
        is_staged = weights in ctx.allocations.borrowed.get(ctx.bucket, ())
        if piece_bytes and not dict(following.kernel.defines)["USED"] and not is_staged:
            each_bytes = ctx.allocations.buffers[weights].size_bytes // launch.groups[1]
            # Pieces are spread out, so that the next kernel always has some weights left to read from memory.
            stride = max(2 * piece_bytes, each_bytes // _MOST_PIECES // 1024 * 1024)
            pieces = min(_MOST_PIECES, each_bytes // stride) if launch.groups[0] == 1 else 0
            run[at] = replace(launch, arguments=(*launch.arguments[:-3], weights, pieces, stride))
    return run
