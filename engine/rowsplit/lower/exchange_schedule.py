"""Chooses how a plan's transfers are carried out in steps of each size, and gives a session its part."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

from rowsplit.device import Device
from rowsplit.lower import fused_exchanges
from rowsplit.lower.exchanges import Transport, batch_name, exchange, exchange_launches, exchange_steps, moved
from rowsplit.lower.fuse import Unit
from rowsplit.lower.halves import first_half_rows
from rowsplit.lower.parcels import PARCELS, Parcel, in_parcel, parcel_launches
from rowsplit.ops import add
from rowsplit.ops.common.builder import BODY
from rowsplit.ops.common.launch_context import LaunchContext, pitch
from rowsplit.ops.common.step_metadata import STEP
from rowsplit.program import ProgramStep
from rowsplit_collectives.protocol import PACKET_ROWS, Exchange, schedule
from rowsplit_partition.chunks import Range
from rowsplit_partition.graph import Value
from rowsplit_partition.placement import Collective
from rowsplit_partition.plan import Plan, Task, Transfer


class ExchangeSchedule:
    """The exchanges of one plan on one transport."""

    def __init__(
        self,
        plan: Plan,
        devices: Sequence[Device],
        transport: Transport,
        stacks: Mapping[Value, Value],
        most_rows: Callable[[str], int],
    ) -> None:
        """`most_rows` gives the size of a section's largest step."""
        self._plan, self._devices, self._transport = plan, devices, transport
        self._stacks, self._most_rows = stacks, most_rows
        transfers = plan.transfers
        self.in_place = (
            transport.near
            and len({transfer.members for transfer in transfers}) == 1
            and len([group for group in plan.request.groups if plan.request.active(group)]) == 1
        )
        self._numbers: dict[tuple[Transfer, int], range] = {}
        exchanges: list[Exchange] = []
        # One schedule has every bucket, section by section, so that a submission's fence numbers only rise.
        for section in dict.fromkeys(transfer.section for transfer in transfers):
            for rows in self.buckets(section):
                for transfer in (transfer for transfer in transfers if transfer.section == section):
                    first = len(exchanges)
                    exchanges += self._exchanges(transfer, rows)
                    self._numbers[transfer, rows] = range(first, len(exchanges))
        self.parcel_bytes = max((e.pitch_bytes * e.max_rows for e in exchanges if e.in_parcel), default=0)
        self.schedule = schedule(exchanges, [ranks for ranks, _ in transport.domains])

    def buckets(self, section: str) -> list[int]:
        """The row counts that exchanges are scheduled for. Every session changes batch at each of them."""
        most_rows = self._most_rows(section)
        by_size = most_rows > PACKET_ROWS and self._differs_by_size
        whole = [self._transport.halves_above] if self.is_halved(section, most_rows) else []
        return sorted({PACKET_ROWS, *whole, most_rows}) if by_size else [most_rows]

    def is_halved(self, section: str, rows: int) -> bool:
        """Whether this bucket runs as two halves."""
        return section == BODY and 0 < self._halves_above < min(rows, self._most_rows(section))

    def has_parcels(self, transfer: Transfer, rows: int) -> bool:
        return self.is_halved(transfer.section, rows) and self._fuses(transfer)

    def parcels(self, ctx: LaunchContext, transfer: Transfer, summing: Unit | None) -> list[Parcel]:
        """The session's part for each half. They do the work of `summing`."""
        transport, rows = self._transport.between(transfer.members), first_half_rows(ctx.rows)
        bits, found = self._wire_bits(ctx, transfer), []
        for name, number in zip(PARCELS, self._numbers[transfer, self._rows(ctx)], strict=True):
            fused, actions = self.schedule.fused[number], self.schedule.actions[number][ctx.rank]
            parcel = parcel_launches(
                ctx, transfer, fused, summing, bits, name, rows, inboxes=transport.inboxes
            )
            fences = exchange_launches(ctx, transport, actions, name, transfer.value.name)
            found.append(replace(parcel, pack=(*fences, *parcel.pack)))
        return found

    def opening(self, ctx: LaunchContext) -> Sequence[ProgramStep]:
        """What a session does before anything else in this bucket."""
        fence = self.schedule.openings.get(batch_name(ctx.section, self._rows(ctx)), {}).get(ctx.rank)
        return exchange_steps(ctx, self._transport, [fence] if fence else [], STEP, ctx.section)

    def steps(
        self, ctx: LaunchContext, transfer: Transfer, summing: Unit | None
    ) -> tuple[list[ProgramStep], bool]:
        """The session's part, and whether that does the work of `summing`, which adds up an allreduce."""
        transport, numbers = (
            self._transport.between(transfer.members),
            self._numbers[transfer, self._rows(ctx)],
        )
        buffer = ctx.buffer_of.get(moved(transfer, self._stacks), STEP)
        first, *later = (
            exchange_steps(
                ctx, transport, self.schedule.actions[number][ctx.rank], buffer, transfer.value.name
            )
            for number in numbers
        )
        if fused := self.schedule.fused.get(numbers[0]):
            bits = self._wire_bits(ctx, transfer)
            launch = fused_exchanges.fused_launch(
                ctx, transfer, fused, summing, bits, self._devices, inboxes=transport.inboxes
            )
            return [*first, launch], True
        if not later:
            return [*first], False
        assert summing is not None
        shard = Range(*fused_exchanges.edges(transfer)[transfer.members.index(ctx.rank) :][:2])
        reducing, finishing = add.in_two_parts(ctx, summing.tasks[0], shard)
        return [*first, reducing, *later[0], finishing], True

    def _rows(self, ctx: LaunchContext) -> int:
        buckets = self.buckets(ctx.section)
        return next((rows for rows in buckets if rows >= ctx.rows), buckets[-1])

    def _wire_bits(self, ctx: LaunchContext, transfer: Transfer) -> int:
        return fused_exchanges.wire_bits(ctx, transfer, self._plan.request.mode, self._devices, self._readers)

    @cached_property
    def _halves_above(self) -> int:
        """0 where halves would not pay: each would read nearly all of a mixture's experts again."""
        plan = self._plan
        pays = (
            self._transport.halves_above > 0
            and all(node.op != "experts" for node in plan.graph.nodes)
            and any(transfer.section == BODY and self._fuses(transfer) for transfer in plan.transfers)
        )
        return self._transport.halves_above if pays else 0

    def _fuses(self, transfer: Transfer) -> bool:
        by_kernels = self._transport.between(transfer.members).name == "arena"
        return by_kernels and not self.in_place and fused_exchanges.can_fuse(transfer)

    def _scatters(self, transfer: Transfer) -> bool:
        """Whether a large allreduce is a reduce-scatter and an all-gather, which saves nothing for two."""
        return (
            transfer.collective is Collective.ALLREDUCE
            and not self.in_place
            and fused_exchanges.is_symmetric(transfer)
            and 2 < len(transfer.members) <= transfer.value.width // 32
            and all(self._devices[rank].runs_kernels for rank in transfer.members)
        )

    @cached_property
    def _differs_by_size(self) -> bool:
        return any(self._fuses(transfer) or self._scatters(transfer) for transfer in self._plan.transfers)

    @cached_property
    def _readers(self) -> fused_exchanges.Readers:
        found: dict[Value, list[Task | Transfer]] = {}
        for step in self._plan.steps:
            for value in step.node.inputs if isinstance(step, Task) else [step.value]:
                found.setdefault(value, []).append(step)
        return {value: steps for value, steps in found.items() if value not in self._plan.graph.outputs}

    def _exchanges(self, transfer: Transfer, rows: int) -> list[Exchange]:
        whole = exchange(transfer, self._stacks, rows, in_place=self.in_place)
        if self._transport.between(transfer.members).inboxes:
            whole = replace(whole, by_sender=True)
        if self.has_parcels(transfer, rows):
            return [in_parcel(whole, first_half_rows(rows))] * 2
        if self._fuses(transfer):
            return [replace(whole, fused=True)]
        if rows <= PACKET_ROWS or not self._scatters(transfer):
            return [whole]
        # Each member sums its shard into the first addend.
        edges = [*fused_exchanges.edges(transfer)[:-1], pitch(transfer.value)]
        shards = {
            rank: (4 * a, 4 * b) for rank, (a, b) in zip(transfer.members, pairwise(edges), strict=True)
        }
        return [replace(whole, shards=shards), replace(whole, pieces=shards)]
