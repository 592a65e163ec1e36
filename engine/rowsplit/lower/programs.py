"""Lowers a plan to one Program per session. A Program's buffers are all that the session will allocate."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import cast

from rowsplit.device import Device
from rowsplit.lower.exchange_schedule import ExchangeSchedule
from rowsplit.lower.exchanges import Transport, moved
from rowsplit.lower.fuse import Fuser, SessionStep, Unit
from rowsplit.lower.halves import HalvedRun, can_halve
from rowsplit.lower.memory import BufferLayout, lay_out, lifetimes
from rowsplit.lower.offload.host_weights import HostWeights
from rowsplit.lower.offload.pool import POOL, PoolLayout
from rowsplit.lower.offload.spec import SMALL_STEP_ROWS, Offload
from rowsplit.lower.parcels import CARRIER_GROUPS, PARCELS
from rowsplit.lower.prompt_cache import kv_buffers
from rowsplit.lower.reference_calls import reference_steps
from rowsplit.ops.common.builder import BODIES, BODY, SAMPLE
from rowsplit.ops.common.launch_context import Allocations, LaunchContext, pitch
from rowsplit.ops.common.round_table import round_bytes
from rowsplit.ops.common.step_metadata import HALF_STEPS, SAMPLING, STEP, table_bytes
from rowsplit.ops.matmul.common.prefetch import with_prefetch
from rowsplit.ops.matmul.common.repeated_packing import without_repeated_packing
from rowsplit.ops.registry import OPS
from rowsplit.ops.route.in_gemv import with_routing_in_gemv
from rowsplit.program import (
    FENCES,
    INBOXES,
    TABLE_HEADER_BYTES,
    WAITED,
    Arena,
    Buffer,
    Program,
    ProgramStep,
    slot_name,
)
from rowsplit.step import Limits
from rowsplit_collectives.fence import FENCE_TABLE_BYTES
from rowsplit_collectives.inboxes import INBOX_TABLE_BYTES
from rowsplit_partition.graph import Graph, Value, ValueKind
from rowsplit_partition.placement import Collective
from rowsplit_partition.plan import Plan, Transfer

SAMPLE_ALONE = "sample alone"
"""The sample section without the exchange that takes its tokens back to the first layer group."""

_PAGE_BYTES = 4096


def buckets(device: Device, most_rows: int) -> list[int]:
    """The row counts that batches are recorded for. A CPU does no work for rows that are not there."""
    if not device.runs_kernels:
        return [most_rows]
    if device.kind == "cpu" or most_rows == 1:
        return sorted({1, most_rows})
    return [1, *(8 << doublings for doublings in range(((most_rows - 1) // 8).bit_length() + 1))]


def sections_of(graph: Graph) -> dict[Value, str]:
    """The section that makes each value, or else the first that reads it."""
    found = {value: node.section for node in graph.nodes[::-1] for value in node.inputs}
    return found | {node.output: node.section for node in graph.nodes}


def _pack(sizes: Mapping[str, int]) -> tuple[dict[str, int], int]:
    """An offset for each, on a page of its own, and the size of the whole."""
    edges = list(accumulate((-(-size // _PAGE_BYTES) * _PAGE_BYTES for size in sizes.values()), initial=0))
    return dict(zip(sizes, edges, strict=False)), edges[-1]


@dataclass(frozen=True)
class Lowered:
    """A Program and a device for each rank."""

    programs: Sequence[Program]
    devices: Sequence[Device]
    fences: int
    """How far the base of the fence numbers moves with each submission."""


class Lowering:
    """Lowers one plan. `frame`, `units`, `contexts` and `launches` let the planner size it piece by piece."""

    def __init__(
        self,
        plan: Plan,
        devices: Sequence[Device],
        limits: Limits,
        transport: Transport,
        offloads: Mapping[int, Offload] | None = None,
        fuser: Fuser | None = None,
    ) -> None:
        """`offloads` has the ranks that keep weights in host memory."""
        if offloads:
            # Each half would fetch the weights again, over the link that its exchanges need.
            transport = replace(transport, halves_above=0)
        self._plan, self._devices, self._limits, self._transport = plan, devices, limits, transport
        fuser = fuser or Fuser(plan)
        self._stacks = fuser.stacks
        self._steps = [fuser.steps(rank, fused=d.runs_kernels) for rank, d in enumerate(devices)]
        nodes = plan.graph.nodes
        self._sections = sections_of(plan.graph)
        self._sections |= {stack: self._sections[value] for value, stack in self._stacks.items()}
        self._rows = {value: self._most_rows(section) for value, section in self._sections.items()}
        made = {node.output for node in nodes}
        given = [
            value for value in self._sections if value.kind is ValueKind.ACTIVATION and value not in made
        ]
        self._lasting = {*plan.graph.outputs, *given} - set(self._stacks.values())

        self._exchanges = ExchangeSchedule(plan, devices, transport, self._stacks, self._most_rows)
        self._schedule = self._exchanges.schedule
        shared = {moved(transfer, self._stacks) for transfer in plan.transfers if self._exchanges.in_place}
        found = lifetimes(self._steps, self._stacks, by_fence=True) if shared else {}
        found = {value: life for value, life in found.items() if value in shared}
        self._shared = lay_out(found, self._rows, self._lasting, "shared")
        self._steps = [
            [step for step in steps if isinstance(step, Unit) or rank in step.members]
            for rank, steps in enumerate(self._steps)
        ]
        self._host = self._host_weights(offloads or {})
        self._layouts = [self._lay_out_own(rank, steps) for rank, steps in enumerate(self._steps)]

    def with_offloads(self, offloads: Mapping[int, Offload]) -> "Lowering":
        """For other weights in host memory. The same ranks must have some, and pin them as before."""
        other = copy(self)
        other._host = self._host_weights(offloads)
        return other

    def lowered(self) -> Lowered:
        programs = [self.program(rank) for rank in range(len(self._devices))]
        return Lowered(programs, self._devices, self._schedule.fences)

    def program(self, rank: int) -> Program:
        frame = self.frame(rank)
        allocations = Allocations(dict(frame.buffers))
        contexts = {section: self.contexts(rank, section, allocations) for section in frame.sections}
        pool = None
        if rank in self._host and (everywhere := [ctx for each in contexts.values() for ctx in each]):
            for ctx in everywhere:
                self._run(ctx, None)
            pool, setup = self._host[rank].lay_out(everywhere[0])
            frame = replace(frame, setup=setup)
        sections = {
            section: {ctx.rows: tuple(self._run(ctx, pool)) for ctx in each}
            for section, each in contexts.items()
        }
        samplers = [unit for unit in self.units(rank) if unit.section == SAMPLE]
        if samplers and len(self._plan.request.groups) > 1:
            sections[SAMPLE_ALONE] = {
                ctx.rows: tuple(step for unit in samplers for step in self.launches(ctx, unit))
                for ctx in contexts[SAMPLE]
            }
        if any(self._limits.prompt_cache):
            frame = replace(frame, prompt_cache=kv_buffers(self._plan, rank, self._limits))
        loads = tuple(allocations.loads.values())
        return replace(frame, buffers=allocations.buffers, loads=loads, sections=sections)

    def frame(self, rank: int) -> Program:
        """The Program before any op is lowered: activations, tables and shared memory, and no launches."""
        layout, steps, sizes = self._layouts[rank], self._steps[rank], table_bytes(self._limits)
        arena, in_arena = self._lay_out_arena(rank)
        buffers = {name: Buffer(size, "scratch") for name, size in layout.sizes.items()} | in_arena
        samples_here = any(unit.section == SAMPLE for unit in self.units(rank))
        buffers[STEP] = Buffer(sizes[STEP], "counter")
        buffers[SAMPLING] = Buffer(sizes[SAMPLING] if samples_here else TABLE_HEADER_BYTES, "counter")
        if self._limits.draft_tokens:
            buffers |= {name: Buffer(size, "counter") for name, size in round_bytes(self._limits).items()}
        if self._halves(rank, BODY, self._most_rows(BODY)):
            buffers |= dict.fromkeys(HALF_STEPS, buffers[STEP])
            buffers |= dict.fromkeys(PARCELS, Buffer(self._exchanges.parcel_bytes, "scratch"))
        buffer_of = layout.buffer_of | self._shared.buffer_of
        named = {value.name: buffer_of[value] for value in self._lasting if value in buffer_of}
        frame = Program(rank, buffers, (), {step.section: {} for step in steps}, arena, named)
        if rank not in self._host:
            return frame
        offload = self._host[rank].offload
        if offload.pinned and offload.pool_bytes:
            buffers[POOL] = Buffer(offload.pool_bytes, "scratch")
        return replace(frame, pinned=offload.pinned, cpu=offload.cpu)

    def units(self, rank: int) -> list[Unit]:
        return [step for step in self._steps[rank] if isinstance(step, Unit)]

    def contexts(self, rank: int, section: str, allocations: Allocations) -> list[LaunchContext]:
        """One for each bucket of the section."""
        device, most_rows = self._devices[rank], self._most_rows(section)
        buffer_of = self._layouts[rank].buffer_of | self._shared.buffer_of
        found = [
            LaunchContext(device, rank, self._limits, section, rows, buffer_of, self._stacks, allocations)
            for rows in sorted({*buckets(device, most_rows), *self._exchanges.buckets(section)[:-1]})
        ]
        if rank not in self._host:
            # A matmul's work-groups fill their compute units, and must leave some to carry the parcels.
            fewer = replace(device, units=max(device.units - CARRIER_GROUPS * (device.kind == "gpu"), 1))
            return [replace(c, device=fewer) if self._halves(rank, section, c.rows) else c for c in found]
        return self._borrowing(list(map(self._host[rank].context, found)), self._layouts[rank], section)

    def is_offloaded(self, rank: int, unit: Unit) -> bool:
        return rank in self._host and unit in self._host[rank].units

    def launches(self, ctx: LaunchContext, unit: Unit) -> Sequence[ProgramStep]:
        """The unit's kernels. Its buffers are added to the context's allocations."""
        if not ctx.device.runs_kernels:
            return reference_steps(ctx, unit.tasks[0], self._sections)
        if self.is_offloaded(ctx.rank, unit):
            return self._host[ctx.rank].run(ctx).steps(unit)
        return OPS[unit.op].launches(ctx, unit.tasks)

    def _host_weights(self, offloads: Mapping[int, Offload]) -> dict[int, HostWeights]:
        names = [device.name for device in self._devices]
        return {
            rank: HostWeights(
                offload, self.units(rank), rank, self._devices[rank], sliced=names.count(names[rank]) > 1
            )
            for rank, offload in offloads.items()
        }

    def _borrowing(
        self, contexts: Sequence[LaunchContext], layout: BufferLayout, section: str
    ) -> list[LaunchContext]:
        """In the contexts that borrow, the activations that are sized for small steps move into the pool."""
        moved = {v: layout.buffer_of[v] for v in layout.transient if self._sections[v] == section}
        pitches: dict[str, int] = {}
        for value, name in moved.items():
            pitches[name] = max(pitches.get(name, 0), pitch(value))

        def in_pool(ctx: LaunchContext) -> LaunchContext:
            names = {name: ctx.borrow(name, 4 * ctx.rows * floats) for name, floats in pitches.items()}
            return replace(ctx, buffer_of={**ctx.buffer_of, **{v: names[name] for v, name in moved.items()}})

        return [in_pool(ctx) if ctx.borrows else ctx for ctx in contexts]

    def _most_rows(self, section: str) -> int:
        return self._limits.step_tokens if section in BODIES else self._limits.step_outputs

    def _lay_out_own(self, rank: int, steps: Sequence[SessionStep]) -> BufferLayout:
        def has_data(step: SessionStep) -> bool:
            return isinstance(step, Unit) or rank in step.pieces or rank in step.receivers

        found = lifetimes([filter(has_data, steps)], self._stacks, by_fence=False)
        own = {value: life for value, life in found.items() if value not in self._shared.buffer_of}
        borrows = rank in self._host and self._host[rank].offload.pinned
        return lay_out(own, self._rows, self._lasting, "rows", SMALL_STEP_ROWS if borrows else None)

    def _lay_out_arena(self, rank: int) -> tuple[Arena, dict[str, Buffer]]:
        """The arena of this rank's domain, and the buffers in shared memory that its kernels take."""
        everyone = tuple(range(len(self._devices))), self._transport
        ranks, transport = next((one for one in self._transport.domains if rank in one[0]), everyone)
        for_kernels: dict[str, int] = {}
        for_host: dict[str, int] = {}
        for slot, members in enumerate(self._schedule.slot_members):
            if set(members) & set(ranks):
                sizes = for_kernels if self._transport.between(members).name == "arena" else for_host
                sizes[slot_name(slot)] = self._schedule.slot_bytes[slot]
        for_kernels |= self._shared.sizes
        if for_kernels and (transport.on_device or transport.inboxes):
            for_kernels = {FENCES: FENCE_TABLE_BYTES} | for_kernels

        offsets, size_bytes = _pack(for_host if transport.inboxes else for_host | for_kernels)
        in_inbox, inbox_bytes = _pack(for_kernels if transport.inboxes else {})
        names = map(slot_name, range(len(self._schedule.slot_bytes)))
        slots = tuple((offsets[name], for_host[name]) if name in for_host else (0, 0) for name in names)
        owner = self._plan.lead if self._plan.lead in ranks else ranks[0]
        buffers = {
            name: Buffer(size, "counter" if name == FENCES else "scratch", (in_inbox or offsets)[name])
            for name, size in for_kernels.items()
        }
        if self._schedule.fused:
            buffers[WAITED] = Buffer(8, "counter")
        if inbox_bytes:
            buffers[INBOXES] = Buffer(INBOX_TABLE_BYTES, "scratch")
        return Arena(size_bytes, transport.on_device, owner, slots, ranks, inbox_bytes), buffers

    def _halves(self, rank: int, section: str, rows: int) -> bool:
        transfers = (
            step for step in self._steps[rank] if not isinstance(step, Unit) and step.section == section
        )
        return self._exchanges.is_halved(section, rows) and any(
            self._exchanges.has_parcels(transfer, rows) for transfer in transfers
        )

    def _run(self, ctx: LaunchContext, pool: PoolLayout | None) -> list[ProgramStep]:
        if self._halves(ctx.rank, ctx.section, ctx.rows):
            return self._halved_run(ctx)
        run = list(self._exchanges.opening(ctx))
        offloaded = self._host[ctx.rank].run(ctx, pool) if ctx.rank in self._host else None
        for step, summing in self._with_sums(ctx):
            if not isinstance(step, Unit):
                run += self._exchange(ctx, step, summing)
            elif offloaded and self.is_offloaded(ctx.rank, step):
                run += offloaded.steps(step)
            else:
                run += self.launches(ctx, step)
        run = with_prefetch(ctx, without_repeated_packing(offloaded.finished(run) if offloaded else run))
        return with_routing_in_gemv(ctx.device, run)

    def _halved_run(self, ctx: LaunchContext) -> list[ProgramStep]:
        own = (value for value in ctx.buffer_of if self._sections[value] == ctx.section)
        run = HalvedRun(ctx, {ctx.buffer_of[value]: pitch(value) for value in own})
        for step, summing in self._with_sums(ctx):
            if isinstance(step, Unit):
                (run.halved if can_halve(step) else run.whole)(self.launches(ctx, step))
            elif self._exchanges.has_parcels(step, ctx.rows):
                run.exchange(self._exchanges.parcels(ctx, step, summing))
            else:
                run.whole(self._exchange(ctx, step, summing))
        return without_repeated_packing(run.finished())

    def _with_sums(self, ctx: LaunchContext) -> Iterator[tuple[SessionStep, Unit | None]]:
        """The section's steps. The unit that adds up an allreduce comes with it, and not after it."""
        pending = deque(step for step in self._steps[ctx.rank] if step.section == ctx.section)
        while pending:
            step = pending.popleft()
            sums = not isinstance(step, Unit) and step.collective is Collective.ALLREDUCE
            receives = sums and ctx.rank in cast(Transfer, step).receivers
            yield step, cast(Unit, pending.popleft()) if receives else None

    def _exchange(self, ctx: LaunchContext, transfer: Transfer, summing: Unit | None) -> list[ProgramStep]:
        steps, has_summed = self._exchanges.steps(ctx, transfer, summing)
        return steps if summing is None or has_summed else [*steps, *self.launches(ctx, summing)]
