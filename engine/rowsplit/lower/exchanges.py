"""Turns a plan's transfers into the collectives' exchanges, and their actions into kernels or host work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from rowsplit.ops.common.site import Site, kernel, pitch
from rowsplit.ops.common.tables import FENCE_BASE
from rowsplit.program import BOARD, FENCES, Argument, HostExchange, Launch
from rowsplit_collectives.protocol import Action, Exchange, Fence, Put
from rowsplit_partition.graph import Value
from rowsplit_partition.placement import Collective
from rowsplit_partition.plan import Transfer

_COPY_UNIT_BYTES = 16


@dataclass(frozen=True)
class Transport:
    name: Literal["arena", "staged"]
    near: bool = False
    """Every session reads the arena as fast as its own memory, so values can simply live there."""
    on_device: bool = False
    """The arena is in the memory of the one GPU that all sessions are slices of."""


def moved(transfer: Transfer, stacks: Mapping[Value, Value]) -> Value:
    """The value whose bytes cross."""
    return stacks[transfer.value] if transfer.collective is Collective.ALLREDUCE else transfer.value


def exchange(transfer: Transfer, stacks: Mapping[Value, Value], rows: int, *, in_place: bool) -> Exchange:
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
    row_bytes = 4 * pitch(moved(transfer, stacks))
    return Exchange(pieces, transfer.receivers, transfer.members, row_bytes, rows, transfer.section, in_place)


def slot_name(slot: int) -> str:
    return f"slot{slot}"


def carry_out(
    site: Site, transport: Transport, actions: Sequence[Action], buffer: str, label: str
) -> list[Launch | HostExchange]:
    if transport.name != "arena":
        return [HostExchange(buffer, tuple(actions), label)]
    return [_kernel_for(site, transport, action, buffer, label) for action in actions]


def _kernel_for(site: Site, transport: Transport, action: Action, buffer: str, label: str) -> Launch:
    group_size = site.device.group_size(32 if isinstance(action, Fence) else 256)
    entry = "fence" if isinstance(action, Fence) else "copy_rows"
    chosen = kernel(
        entry, "rowsplit_collectives/arena.cl", group_size=group_size, FAR=int(not transport.on_device)
    )
    if isinstance(action, Fence):
        peers = sum(1 << peer for peer in action.peers)
        masks = [(peers >> shift & 0xFFFF_FFFF ^ 1 << 31) - (1 << 31) for shift in (0, 32)]
        fences = FENCES if transport.on_device else BOARD
        arguments: tuple[Argument, ...] = (
            fences,
            BOARD,
            site.counts[0],
            FENCE_BASE,
            action.index,
            site.rank,
            *masks,
        )
        return site.launch(chosen, (1,), f"wait {label}", *arguments)
    slot = slot_name(action.slot)
    start, stop, row = (size // _COPY_UNIT_BYTES for size in (action.start, action.stop, action.pitch_bytes))
    ends = (slot, buffer) if isinstance(action, Put) else (buffer, slot)
    groups = site.row_groups(chosen, stop - start)
    return site.launch(chosen, groups, f"copy {label}", *ends, *site.counts, start, stop, row)
