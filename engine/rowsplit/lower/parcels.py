"""The launches of an exchange that runs beside arithmetic (see parcels.cl)."""

from dataclasses import dataclass, replace
from itertools import pairwise

from rowsplit.lower.fuse import Unit
from rowsplit.lower.fused_exchanges import ROW_FILES, edges, fused_arguments, fused_defines
from rowsplit.ops.common.launch_context import LaunchContext, kernel
from rowsplit.program import Launch
from rowsplit_collectives.protocol import Exchange, Fused
from rowsplit_partition.plan import Transfer

PARCELS = ("parcel0", "parcel1")
"""The parcel of each half of a step."""
CARRIER_GROUPS = 2
"""Each takes a compute unit from the matmuls. All ranks must have equally many."""
_FILES = (*ROW_FILES, "rowsplit_collectives/parcels.cl", "rowsplit_collectives/carry_parcel.cl")
_CARRIER_ITEMS, _TEAM_ITEMS, _PACKING_ITEMS = 1024, 256, 256
_ROUND_BYTES, _SCATTERED_ROUND_BYTES = 80 << 10, 24 << 10
"""What a team fetches of a batch; of a gather from several peers, twice as much. A round takes over 10 us
however small it is, since its flag must follow its data. With larger rounds, the link is busy only one way
for more of the exchange."""
_LINE_BYTES, _MOST_BATCH_ROWS = 128, 32
"""A batch's exponents fill at most one cacheline."""


@dataclass(frozen=True)
class Parcel:
    """The launches of one exchange. Other kernels may run beside `carry`."""

    pack: tuple[Launch, ...]
    carry: Launch
    unpack: Launch


def in_parcel(whole: Exchange, rows: int) -> Exchange:
    """The exchange for so many of its rows, with room for each block's padding and exponents."""
    padded = whole.pitch_bytes + 2 * _LINE_BYTES * len(whole.members) ** 2
    return replace(whole, pitch_bytes=padded, max_rows=rows, fused=True, in_parcel=True)


def parcel_launches(
    ctx: LaunchContext,
    transfer: Transfer,
    fused: Fused,
    summing: Unit | None,
    bits: int,
    parcel: str,
    rows: int,
    *,
    inboxes: bool,
) -> Parcel:
    """For up to `rows` rows, which is a power of two."""
    defines = fused_defines(transfer, summing, inboxes=inboxes) | {"WIRE": bits}
    arguments = fused_arguments(ctx, transfer, fused, summing, inboxes=inboxes)
    arguments += [parcel, min(rows, _batch_rows(transfer, bits, sums=summing is not None))]

    def launch(verb: str, items: int, *groups: int) -> Launch:
        size = ctx.device.group_size(items)
        team = min(_TEAM_ITEMS, size)
        chosen = kernel(
            f"{verb}_parcel", *_FILES, group_size=size, resident=_CARRIER_ITEMS // items, TEAM=team, **defines
        )
        return ctx.launch(chosen, groups, f"{verb} parcel {transfer.value.name}", *arguments)

    return Parcel(
        (launch("pack", _PACKING_ITEMS, rows),),
        launch("carry", _CARRIER_ITEMS, CARRIER_GROUPS),
        launch("unpack", _PACKING_ITEMS, len(transfer.members) - (summing is None), rows),
    )


def _batch_rows(transfer: Transfer, bits: int, *, sums: bool) -> int:
    """The largest power of two that fits a round."""
    peers = len(transfer.members) - 1
    longest = max(stop - start for start, stop in pairwise(edges(transfer)))
    floats = transfer.value.width if sums and peers == 1 else peers * longest
    round_bytes = _SCATTERED_ROUND_BYTES if sums and peers > 1 else _ROUND_BYTES * min(peers, 2)
    fitting = round_bytes // (floats * (9 if bits == 8 else bits) // 8)
    return min(1 << max(fitting, 1).bit_length() - 1, _MOST_BATCH_ROWS)
