"""A session: one ordered queue with a Program loaded on it. Nothing is allocated once it is loaded."""

import os
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import groupby
from typing import Any, cast

import numpy as np

from rowsplit.drivers.protocol import Bytes, Queue, StagedWrite, StreamingQueue
from rowsplit.errors import RowsplitError
from rowsplit.ipc.messages import TimedSpan
from rowsplit.ipc.weight_file import WeightFile
from rowsplit.program import (
    EXPERT_TABLES,
    FENCE_TABLE,
    FENCES,
    INBOXES,
    TABLE_HEADER_BYTES,
    WAITED,
    CpuCall,
    DeviceStep,
    FileLookup,
    HostExchange,
    Launch,
    Program,
    ProgramStep,
    Upload,
    in_sequence,
)
from rowsplit.quant.ngram_table import ngram_embeddings
from rowsplit.quant.repack import fetch, fetched_bytes, pieces
from rowsplit.worker.host_buffers import HostBuffers
from rowsplit.worker.prompt_cache import PromptCache
from rowsplit.worker.shared_memory import SharedViews
from rowsplit.worker.weight_reader import WeightReader
from rowsplit_collectives.fence import (
    FENCE_TABLE_BYTES,
    FenceTable,
    blank_fence_table,
    waited_seconds,
)
from rowsplit_collectives.staged import Network, Staged

GUARD_BYTES = 4096
POISON = 0xFF
"""As a float or a half, a NaN."""

_WAITING_KERNELS = ("fence", "exchange_packets", "exchange_rows", "carry_parcel", "post_request")
_MOST_WARM_UP_BYTES = 256 << 20
"""A batch that uploads more weights than this is left out of the warm-up, which it would slow."""

Batch = Callable[[], None] | HostExchange | FileLookup


class Session:
    """The buffers and the recorded batches of one rank."""

    def __init__(
        self,
        queue: Queue,
        cpu_queue: Queue | None,
        program: Program,
        fence_table: FenceTable,
        arena: SharedViews,
        network: Network | None,
        *,
        guarded: bool,
    ) -> None:
        """`guarded` surrounds each buffer with guard bytes and starts it as NaN, for the test harness."""
        self.queue, self.program, self._fence_table = queue, program, fence_table
        # Memory must stay mapped for as long as a device has it registered.
        self._arena, self._guarded = arena, guarded
        own = {name: b.size_bytes for name, b in program.buffers.items() if b.is_allocated}
        margin = GUARD_BYTES if guarded else 0
        self._allocated = queue.allocate({name: size + 2 * margin for name, size in own.items()})
        self.buffers = dict(self._allocated)
        for name, size in own.items() if guarded else ():
            queue.fill(self._allocated[name], POISON, size + 2 * margin)
            self.buffers[name] = queue.window(self._allocated[name], margin, size)
        for name, buffer in program.buffers.items():
            if buffer.is_allocated:
                # Weights are touched as they load; the rest now, so that memory that is not there shows.
                if buffer.role == "counter" or (buffer.role != "weight" and not guarded):
                    queue.fill(self.buffers[name], 0, buffer.size_bytes)
            elif buffer.within is not None:
                whole, at = buffer.within
                self.buffers[name] = queue.window(self._allocated[whole], margin + at, buffer.size_bytes)
            elif buffer.arena_at is None:
                continue
            elif arena.on_device is None:
                self.buffers[name] = queue.share(arena.placed[buffer.arena_at :][: buffer.size_bytes])
            else:
                self.buffers[name] = queue.window(arena.on_device, buffer.arena_at, buffer.size_bytes)
        self.host = HostBuffers(program, cpu_queue, memoryview(fence_table.memory))
        self.prompt_cache = PromptCache(queue, program.prompt_cache)
        if any(kernel.entry in _WAITING_KERNELS for kernel in program.kernels):
            self.buffers[FENCE_TABLE] = queue.share(memoryview(fence_table.memory))

        if arena.routes is not None:
            queue.write(self.buffers[INBOXES], arena.routes.table())

        slots = [arena.host[at : at + size] for at, size in program.arena.slots]
        self._staged = Staged(program.rank, fence_table, slots, queue, network)
        self._tables: dict[str, WeightFile] = {}
        self._batches: dict[str, dict[int, list[Batch]]] = {}
        self.allocated_bytes = sum(own.values()) + program.shared_bytes
        self.weight_bytes = sum(size for name, size in own.items() if program.buffers[name].role == "weight")

    def load_weights(self, reader: WeightReader, progress: Callable[[int], None]) -> None:
        """Repack on all cores, with few enough pieces in hand that the host holds no second copy."""
        self._tables = {str(path): reader.keep_open(path) for path in self.program.table_paths}
        threads = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 4, 8)
        waiting: deque[tuple[Future[None], Callable[[], None], int]] = deque()

        def upload() -> None:
            fetched, send, size_bytes = waiting.popleft()
            fetched.result()
            send()
            progress(size_bytes)

        # Weights may land at once, so the fills of a guarded session must be over.
        self.queue.finish()
        with ThreadPoolExecutor(threads) as pool:
            for load in self.program.loads:
                for offset_bytes, piece in pieces(load):
                    into, send = self._stage(load.buffer, offset_bytes, fetched_bytes(piece))
                    waiting.append((pool.submit(fetch, piece, reader.read, into), send, len(into)))
                    if len(waiting) > threads + 2:
                        upload()
            while waiting:
                upload()
        if self.program.pinned and self.host.views:
            # Only now, since the driver would touch the pages on one thread.
            self.buffers |= self.host.pinned(self.queue)
        if self.program.setup:
            self._device_batch(self.program.setup)()
        self.queue.finish()

    def record(self) -> None:
        for section, buckets in self.program.sections.items():
            self._batches[section] = {
                rows: list(self._recorded(run)) for rows, run in sorted(buckets.items())
            }

    def warm_up(self, tables: Mapping[str, Bytes], first_sequence: int) -> None:
        """Run every batch for no rows, while the fence table is aborted so that no fence waits."""
        self.queue.attach()
        for name, table in tables.items():
            self.write_table(name, table)
        for section, buckets in self.program.sections.items():
            for rows, run in buckets.items():
                uploads = (step.size_bytes for step in in_sequence(run) if isinstance(step, Upload))
                if rows > 1 and sum(uploads) > _MOST_WARM_UP_BYTES:
                    continue
                for batch in self._batches[section][rows]:
                    if not isinstance(batch, HostExchange | FileLookup):
                        batch()
        self.host.finish()
        if FENCES in self.buffers:
            self.queue.write(self.buffers[FENCES], blank_fence_table(first_sequence))
        self.queue.finish()
        if self._arena.detour:
            self._arena.detour[:FENCE_TABLE_BYTES] = blank_fence_table(first_sequence)

    def write_table(self, name: str, table: Bytes) -> None:
        size_bytes = self.program.buffers[name].size_bytes
        if len(table) > size_bytes != TABLE_HEADER_BYTES:
            raise RowsplitError(f"the table {name} has {len(table)} bytes, and its buffer {size_bytes}")
        self.queue.write(self.buffers[name], table[:size_bytes])

    def run(self, section: str, rows: int, base: int, deadline: float) -> None:
        """Queue a section. It blocks only where the host must move data."""
        for batch in _bucket(self._batches.get(section, {}), rows):
            if isinstance(batch, HostExchange):
                self._staged.run(batch.actions, self.buffers[batch.buffer], rows, base, deadline)
            elif isinstance(batch, FileLookup):
                self._look_up(batch, rows)
            else:
                batch()

    def profile(
        self, section: str, rows: int, base: int, deadline: float, ready: Callable[[], None]
    ) -> list[TimedSpan]:
        """Run a section as `run` does, and give each kernel's and exchange's kind, label, start and end.

        `ready` is called once, just before the first of them starts.
        """
        spans = []
        signalled, steps = _signalled_calls(
            in_sequence(_bucket(self.program.sections.get(section, {}), rows))
        )
        # The CPU's batch must outlive its run.
        cpu_batch = self.host.record_signalled(signalled) if signalled else lambda: None
        cpu_batch()
        ready = cache(ready)
        if not steps or not isinstance(steps[0], Launch):
            ready()
        for are_launches, group in groupby(steps, lambda step: isinstance(step, Launch)):
            if are_launches:
                launches = [step for step in group if isinstance(step, Launch)]
                times = self.queue.profile(launches, self.buffers, ready)
                began = time.monotonic() - times[-1][1]
                spans += [
                    (k.kernel.entry, k.label, began + a, began + b)
                    for k, (a, b) in zip(launches, times, strict=True)
                ]
                continue
            for step in group:
                began = time.monotonic()
                if isinstance(step, HostExchange):
                    self._staged.run(step.actions, self.buffers[step.buffer], rows, base, deadline)
                    spans.append(("exchange", step.label, began, time.monotonic()))
                elif isinstance(step, FileLookup):
                    self._look_up(step, rows)
                    spans.append(("lookup", step.label, began, time.monotonic()))
                elif isinstance(step, CpuCall):
                    self.host.record_call(step, self.queue, self.buffers)()
                    spans.append(("cpu", step.label, began, time.monotonic()))
                elif isinstance(step, Upload):
                    self._device_batch([step])()
                    self.queue.finish()
                    spans.append(("upload", step.source, began, time.monotonic()))
        self.host.finish()
        return spans

    def expert_counts(self) -> tuple[int, int]:
        """How many experts small steps have found in the cache, and how many they have looked up."""
        if EXPERT_TABLES not in self.buffers:
            return 0, 0
        hits, look_ups = struct.unpack("<2Q", self.queue.read(self.buffers[EXPERT_TABLES], 16)())
        return hits, look_ups

    def waited_seconds(self) -> float:
        fences = (
            self.queue.read(self.buffers[FENCES], FENCE_TABLE_BYTES)() if FENCES in self.buffers else None
        )
        spun = waited_seconds(
            self._fence_table.memory if fences is None else bytes(fences), self.program.rank
        )
        if WAITED in self.buffers:
            spun += int.from_bytes(self.queue.read(self.buffers[WAITED], 8)(), "little") / 1e9
        return spun + self._staged.waited_seconds

    def broken_guards(self) -> list[str]:
        """The buffers of a guarded session that were written past an end."""
        broken = []
        for name, memory in self._allocated.items() if self._guarded else ():
            if self.program.buffers[name].role != "weight":
                data = self.queue.read(memory, self.program.buffers[name].size_bytes + 2 * GUARD_BYTES)()
                if {*data[:GUARD_BYTES], *data[-GUARD_BYTES:]} != {POISON}:
                    broken.append(name)
        return broken

    def _stage(self, name: str, offset_bytes: int, size_bytes: int) -> StagedWrite:
        if name in self.host.views:
            return self.host.views[name][offset_bytes : offset_bytes + size_bytes], lambda: None
        return self.queue.stage(self.buffers[name], offset_bytes, size_bytes)

    def _look_up(self, step: FileLookup, rows: int) -> None:
        table = step.table
        data = self.queue.read(self.buffers[step.ngrams], 4 * rows * len(table.multipliers))()
        ngrams = np.frombuffer(data, np.float32).reshape(rows, -1)
        found = ngram_embeddings(table, ngrams, lambda path, *where: self._tables[path].read_rows(*where))
        padded = np.pad(found, ((0, 0), (0, step.pitch - found.shape[1])))
        self.queue.write(self.buffers[step.buffer], padded.tobytes())

    def _recorded(self, run: Sequence[ProgramStep]) -> Iterator[Batch]:
        signalled, rest = _signalled_calls(run)
        if signalled:
            yield self.host.record_signalled(signalled)
        batch: list[DeviceStep] = []
        for step in rest:
            if not isinstance(step, HostExchange | CpuCall | FileLookup):
                batch.append(step)
                continue
            if batch:
                yield self._device_batch(batch)
            batch = []
            yield self.host.record_call(step, self.queue, self.buffers) if isinstance(step, CpuCall) else step
        if batch:
            yield self._device_batch(batch)

    def _device_batch(self, steps: Sequence[DeviceStep]) -> Callable[[], None]:
        launches = [step for step in steps if isinstance(step, Launch)]
        if not self.host.views and len(launches) == len(steps):
            return self.queue.record(launches, self.buffers)
        return cast(StreamingQueue, self.queue).record_streamed(steps, self.buffers, self.host.views)


def _signalled_calls(run: Sequence[ProgramStep]) -> tuple[list[CpuCall], list[ProgramStep]]:
    """The CPU calls that need nothing of the host, and all the other steps."""
    calls = [step for step in run if isinstance(step, CpuCall) and not step.inputs]
    return calls, [step for step in run if not isinstance(step, CpuCall) or step.inputs]


def _bucket(buckets: Mapping[int, Sequence[Any]], rows: int) -> Sequence[Any]:
    """The steps of the smallest bucket that holds `rows`; none if the session has no part in the section."""
    for most, steps in buckets.items():
        if rows <= most:
            return steps
    if buckets:
        raise RowsplitError(f"a step has {rows} rows, and the largest bucket {max(buckets)}")
    return ()
