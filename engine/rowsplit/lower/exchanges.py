"""Turns a plan's transfers into the collectives' exchanges, and their actions into kernels or host work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from rowsplit.ops.common.launch_context import LaunchContext, kernel, pitch
from rowsplit.ops.common.step_metadata import FENCE_BASE
from rowsplit.program import FENCE_TABLE, FENCES, INBOXES, Argument, HostExchange, Kernel, Launch, slot_name
from rowsplit_collectives.protocol import Action, Exchange, Fence, Get, Put, SendRecv
from rowsplit_partition.graph import Value
from rowsplit_partition.placement import Collective
from rowsplit_partition.plan import Transfer

_COPY_UNIT_BYTES = 16


@dataclass(frozen=True)
class Transport:
    """What carries exchanges between sessions, and where its shared memory lies."""

    name: Literal["arena", "staged", "mpi"]
    near: bool = False
    """Every session reads the arena as fast as its own memory, so values can simply live there."""
    on_device: bool = False
    """The arena is in the memory of the one GPU that all sessions are slices of."""
    inboxes: bool = False
    """Each session has its own slots and fences, on its GPU where peers may write there."""
    domains: tuple[tuple[tuple[int, ...], "Transport"], ...] = ()
    """Of `mpi`: each set of ranks that share memory, with the transport among them."""
    halves_above: int = 0
    """If not 0, steps of more rows than this hide their exchanges behind arithmetic (see halves.py)."""

    def between(self, ranks: Sequence[int]) -> "Transport":
        """What carries an exchange among these ranks."""
        return next((inner for domain, inner in self.domains if all(r in domain for r in ranks)), self)


def moved(transfer: Transfer, stacks: Mapping[Value, Value]) -> Value:
    """The value whose bytes cross."""
    return stacks[transfer.value] if transfer.collective is Collective.ALLREDUCE else transfer.value


def exchange(transfer: Transfer, stacks: Mapping[Value, Value], rows: int, *, in_place: bool) -> Exchange:
    """The exchange for steps of up to `rows` rows."""
    value = transfer.value
    if transfer.collective is Collective.ALLREDUCE:
        size = 4 * pitch(value)
        pieces = {rank: (at * size, (at + 1) * size) for at, rank in enumerate(transfer.pieces)}
    else:
        unit = value.size_bytes // value.axes[0].size
        pieces = {
            rank: (part.start * unit, -(-part.stop * unit // _COPY_UNIT_BYTES) * _COPY_UNIT_BYTES)
            for rank, part in transfer.pieces.items()
        }
    row_bytes, batch = 4 * pitch(moved(transfer, stacks)), batch_name(transfer.section, rows)
    return Exchange(pieces, transfer.receivers, transfer.members, row_bytes, rows, batch, in_place)


def batch_name(section: str, rows: int) -> str:
    return f"{section} of {rows}"


def exchange_steps(
    ctx: LaunchContext, transport: Transport, actions: Sequence[Action], buffer: str, label: str
) -> list[Launch | HostExchange]:
    if transport.name != "arena":
        return [HostExchange(buffer, tuple(actions), label)] if actions else []
    return [*exchange_launches(ctx, transport, actions, buffer, label)]


def exchange_launches(
    ctx: LaunchContext, transport: Transport, actions: Sequence[Action], buffer: str, label: str
) -> list[Launch]:
    """Where kernels carry the exchange."""
    return [
        _fence(ctx, transport, action, label)
        if isinstance(action, Fence)
        else _copy(ctx, transport, action, buffer, label)
        for action in actions
        if not isinstance(action, SendRecv)
    ]


def _kernel(ctx: LaunchContext, transport: Transport, entry: str, group_size: int) -> Kernel:
    return kernel(
        entry,
        "rowsplit_collectives/atomics.cl",
        "rowsplit_collectives/waiting.cl",
        "rowsplit_collectives/inboxes.cl",
        "rowsplit_collectives/arena.cl",
        group_size=ctx.device.group_size(group_size),
        FAR=int(not transport.on_device),
        INBOXES=int(transport.inboxes),
    )


def _masks(ranks: Sequence[int]) -> list[int]:
    """A bit for each rank, in two int32s."""
    bits = sum(1 << rank for rank in ranks)
    return [(bits >> shift & 0xFFFF_FFFF ^ 1 << 31) - (1 << 31) for shift in (0, 32)]


def _fence(ctx: LaunchContext, transport: Transport, fence: Fence, label: str) -> Launch:
    fences = FENCES if transport.on_device or transport.inboxes else FENCE_TABLE
    numbers = (FENCE_BASE, fence.index, ctx.rank, *_masks(fence.peers))
    inboxes = [INBOXES] if transport.inboxes else []
    chosen = _kernel(ctx, transport, "fence", 32)
    return ctx.launch(chosen, (1,), f"wait {label}", fences, FENCE_TABLE, ctx.counts[0], *numbers, *inboxes)


def _copy(ctx: LaunchContext, transport: Transport, copy: Put | Get, buffer: str, label: str) -> Launch:
    slot = slot_name(copy.slot)
    start, stop, row = (size // _COPY_UNIT_BYTES for size in (copy.start, copy.stop, copy.pitch_bytes))
    entry, ends = "copy_rows", (slot, buffer) if isinstance(copy, Put) else (buffer, slot)
    where: list[Argument] = []
    if transport.inboxes and isinstance(copy, Put):
        entry, ends = "push_rows", (INBOXES, buffer)
        where = [(ctx.allocations.buffers[slot].arena_at or 0) // _COPY_UNIT_BYTES, *_masks(copy.readers)]
    elif isinstance(copy, Get) and copy.sender is not None:
        entry, where = "pull_rows", [INBOXES, copy.sender]
    chosen = _kernel(ctx, transport, entry, 256)
    groups = ctx.row_groups(chosen, stop - start)
    return ctx.launch(chosen, groups, f"copy {label}", *ends, *ctx.counts, start, stop, row, *where)
