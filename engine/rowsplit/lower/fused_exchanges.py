"""The launch of an exchange that is one kernel (see fused.cl), and the choice of what it sends."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from rowsplit.device import Device
from rowsplit.lower.fuse import Unit
from rowsplit.ops import add
from rowsplit.ops.common.launch_context import SCALAR, LaunchContext, kernel, pitch
from rowsplit.ops.common.step_metadata import FENCE_BASE
from rowsplit.ops.matmul import activation_bits
from rowsplit.program import FENCE_TABLE, INBOXES, WAITED, Argument, Launch, slot_name
from rowsplit.quant.formats import GROUP
from rowsplit_collectives.protocol import MOST_FUSED_RANKS, Fused
from rowsplit_partition.graph import Value
from rowsplit_partition.placement import Collective
from rowsplit_partition.plan import Mode, Task, Transfer

_FILES = tuple(f"rowsplit_collectives/{name}.cl" for name in ("atomics", "waiting", "inboxes", "fused"))
ROW_FILES = (
    *(*_FILES, *SCALAR, "common/reduce.cl", "matmul/common/rounding.cl"),
    *("rowsplit/lower/wire_formats.cl", "rowsplit_collectives/row_units.cl"),
)
"""What comes before a kernel that sends rows in a wire format."""
_PACKET_ITEMS = 256
_PEER_ROW_ITEMS, _HOST_ROW_ITEMS, _UNIT_ITEMS = 64, 128, 1024
"""A row waits for its peers most of the time, so many small work-groups keep the link busiest. The last is
the work-items that a compute unit has registers for."""
_PEER_ROWS, _HOST_ROWS = 512, 128
"""The most rows in flight. With more, too many are written before the first is read."""
_EXACT_SUM_ROWS = 64
"""Only larger steps, which are prefill, round an allreduce's addends."""
_NORM_INPUT_BITS = 20
"""What a norm keeps of its input where a matmul that rounds its activations applies it (see rounding.cl)."""

Readers = Mapping[Value, Sequence[Task | Transfer]]
"""The steps that take each value. A value that the host reads is left out."""


def edges(transfer: Transfer) -> list[int]:
    """The floats at which each member's piece of a row begins, and the end. Of an allreduce, its shard."""
    value, count = transfer.value, len(transfer.pieces)
    if transfer.collective is Collective.ALLREDUCE:
        groups = -(-value.width // GROUP)
        return [min(groups * at // count * GROUP, value.width) for at in range(count + 1)]
    unit = value.width // value.axes[0].size
    return [*(part.start * unit for part in transfer.pieces.values()), value.width]


def is_symmetric(transfer: Transfer) -> bool:
    """Whether every member both sends and receives."""
    return tuple(transfer.pieces) == transfer.receivers == transfer.members


def can_fuse(transfer: Transfer) -> bool:
    members, parts = transfer.members, list(transfer.pieces.values())
    in_order = transfer.collective is Collective.ALLREDUCE or (
        parts[0].start == 0
        and parts[-1].stop == transfer.value.axes[0].size
        and all(one.stop == following.start for one, following in pairwise(parts))
    )
    return (
        is_symmetric(transfer)
        and members == tuple(range(members[0], members[0] + len(members)))
        and 1 < len(members) <= MOST_FUSED_RANKS
        and in_order
        and not any(edge % 4 for edge in edges(transfer))
    )


def wire_bits(
    ctx: LaunchContext, transfer: Transfer, mode: Mode, devices: Sequence[Device], readers: Readers
) -> int:
    """Of each float that crosses. All members must agree."""
    if any(edge % GROUP for edge in edges(transfer)) or any(device.kind != "gpu" for device in devices):
        return 32
    if transfer.collective is Collective.ALLREDUCE:
        # In row mode the embedding is an allreduce too, and must keep its bits.
        is_exact = mode is Mode.ROW or ctx.rows <= _EXACT_SUM_ROWS or ctx.limits.deterministic
        return 32 if is_exact else 16

    def bits(value: Value, reader: Task | Transfer, device: Device) -> int:
        if isinstance(reader, Transfer) or (node := reader.node).inputs[0] is not value:
            return 32
        if node.op == "rms_norm" and len(value.axes) == 1:
            further = [bits(node.output, each, device) for each in readers.get(node.output, ())]
            return _NORM_INPUT_BITS if max(further, default=32) <= 16 else 32
        return activation_bits(device, ctx.limits, ctx.rows, node)

    others = [r for r in readers.get(transfer.value, ()) if r is not transfer and not _is_local(r, transfer)]
    wanted = {bits(transfer.value, reader, device) for device in devices for reader in others}
    return wanted.pop() if len(wanted) == 1 else 32


def _is_local(reader: Task | Transfer, gather: Transfer) -> bool:
    """Whether each rank reads only the piece that it gave, as the add of a residual does."""
    return isinstance(reader, Task) and all(
        gather.pieces.get(rank) == reader.part(gather.value, rank) for rank in reader.ranges
    )


def fused_launch(
    ctx: LaunchContext,
    transfer: Transfer,
    fused: Fused,
    summing: Unit | None,
    bits: int,
    devices: Sequence[Device],
    *,
    inboxes: bool,
) -> Launch:
    """`summing` adds up an allreduce, which this launch does too. `devices` are those of all ranks."""
    device = ctx.device
    defines = fused_defines(transfer, summing, inboxes=inboxes)
    if fused.flags is None:
        files = (*_FILES, "rowsplit_collectives/fused_packets.cl")
        size = device.group_size(_PACKET_ITEMS)
        chosen = kernel("exchange_packets", *files, group_size=size, resident=2, RUN=_PACKET_ITEMS, **defines)
        longest = transfer.value.width if summing else max(b - a for a, b in pairwise(edges(transfer)))
        runs, members = -(-longest // (3 * _PACKET_ITEMS)), [devices[rank] for rank in transfer.members]
        groups = _cpu_packet_groups(runs, members) if device.kind == "cpu" else runs, ctx.rows
    else:
        files = (*ROW_FILES, "rowsplit_collectives/fused_rows.cl")
        items = _PEER_ROW_ITEMS if inboxes else _HOST_ROW_ITEMS
        group_size, resident = device.group_size(items), _UNIT_ITEMS // items
        chosen = kernel(
            "exchange_rows", *files, group_size=group_size, resident=resident, WIRE=bits, **defines
        )
        # No more than can run at once, since each waits for rows that other work-groups send.
        most = min(ctx.rows, resident * device.units, _PEER_ROWS if inboxes else _HOST_ROWS)
        groups = 1 if device.kind == "cpu" else most, 1
    arguments = fused_arguments(ctx, transfer, fused, summing, inboxes=inboxes)
    return ctx.launch(chosen, groups, f"exchange {transfer.value.name}", *arguments)


def _cpu_packet_groups(runs: int, members: Sequence[Device]) -> int:
    """A work-group for each run of packets, or about one for each core, where a further one would wait.

    All CPUs must have the same number, or one might await a run that its peer sends only later. Groups that
    take several runs must number a multiple of the members, who take turns to sum them.
    """
    cores, count = min(member.units for member in members if member.kind == "cpu"), len(members)
    return min(runs, max(cores // count, 1) * count)


def fused_defines(transfer: Transfer, summing: Unit | None, *, inboxes: bool) -> dict[str, Any]:
    return {"FAR": 1, "INBOXES": int(inboxes), "RANKS": len(transfer.members), "SUMS": int(bool(summing))}


def fused_arguments(
    ctx: LaunchContext, transfer: Transfer, fused: Fused, summing: Unit | None, *, inboxes: bool
) -> list[Argument]:
    """FUSED_ARGUMENTS in fused.cl."""
    members, moved = transfer.members, transfer.value if summing is None else ctx.stacks[transfer.value]
    return [
        *(ctx.buffer_of[moved], pitch(moved)),
        *(add.ends(ctx, summing.tasks[0]) if summing else (None, None, 0)),
        *(slot_name(fused.slot), None if fused.flags is None else slot_name(fused.flags)),
        *(INBOXES if inboxes else None, FENCE_TABLE, WAITED, *ctx.counts, FENCE_BASE, fused.index),
        *(
            members[0],
            members.index(ctx.rank),
            *edges(transfer)[1:],
            *[0] * (MOST_FUSED_RANKS - len(members)),
        ),
    ]
