"""Replays a batch that uploads host-resident weights. A branch's uploads go on a second queue."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import pyopencl as cl

from rowsplit.drivers.protocol import Memory
from rowsplit.program import Branch, DeviceStep, Join, Launch, Upload

Replay = Callable[[], None]


class Uploader:
    """The second queue of one session. A branch may be joined in a later batch than its own."""

    def __init__(self, main: cl.CommandQueue) -> None:
        self._main, self._side = main, cl.CommandQueue(main.context)
        self._branches: dict[int, list[Any]] = {}
        # pyopencl waits for a copy when its event is dropped, so each upload keeps its latest.
        self._uploads: dict[Upload, Any] = {}

    def record(
        self,
        steps: Sequence[DeviceStep],
        buffers: Mapping[str, Memory],
        host: Mapping[str, memoryview],
        record_launches: Callable[[list[Launch]], Replay],
    ) -> Replay:
        def upload(queue: cl.CommandQueue, step: Upload, after: list[Any] | None = None) -> Any:
            if step in self._uploads:
                # Dropping the event would wait too, but stop every thread, such as the worker's heartbeat.
                self._uploads[step].wait()
            data = host[step.source][step.offset_bytes :][: step.size_bytes]
            self._uploads[step] = cl._cl._enqueue_write_buffer(
                queue, buffers[step.buffer], data, 0, after, False
            )
            return self._uploads[step]

        def branch(number: int, uploads: Sequence[Upload]) -> None:
            reached = cl.enqueue_marker(self._main)
            self._main.flush()
            self._branches[number] = [upload(self._side, step, [reached]) for step in uploads]
            self._side.flush()

        def join(number: int) -> None:
            if events := self._branches.pop(number):
                cl.enqueue_barrier(self._main, wait_for=events)

        def replays() -> Iterator[Replay]:
            for are_launches, group in groupby(steps, lambda step: isinstance(step, Launch)):
                if are_launches:
                    yield record_launches([step for step in group if isinstance(step, Launch)])
                    continue
                for step in group:
                    if isinstance(step, Upload):
                        yield partial(upload, self._main, step)
                    elif isinstance(step, Join):
                        yield partial(join, step.number)
                    elif isinstance(step, Branch):
                        # Its kernels run at once, which is one of the orders that a branch allows.
                        if launches := [one for one in step.steps if isinstance(one, Launch)]:
                            yield record_launches(launches)
                        yield partial(
                            branch, step.number, [one for one in step.steps if isinstance(one, Upload)]
                        )

        recorded = list(replays())

        def replay() -> None:
            for each in recorded:
                each()

        return replay
