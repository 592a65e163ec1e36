"""The messages on their way to one worker. Nobody who adds one waits, not even for a frozen worker."""

import threading
from queue import Queue

from rowsplit.drivers.protocol import Bytes
from rowsplit.ipc.channel import Channel, frame
from rowsplit.ipc.messages import ToWorker


class Outbox:
    """Messages leave in order. A thread that runs `drain` sends those that cannot leave at once."""

    def __init__(self) -> None:
        self._waiting: Queue[tuple[ToWorker, Bytes] | bytes | None] = Queue()
        self._channel: Channel | None = None
        self._adding = threading.Lock()

    def put(self, message: ToWorker, payload: Bytes = b"") -> None:
        with self._adding:
            self._waiting.put((message, payload))

    def hurry(self, message: ToWorker, payload: Bytes) -> None:
        """As `put`, but sent from this thread if it can be: waking another can take as long as a step."""
        rest = frame(message, payload)
        with self._adding:
            if self._channel is not None and not self._waiting.unfinished_tasks:
                rest = rest[self._channel.send_some(rest) :]
            if rest:
                self._waiting.put(rest)

    def close(self) -> None:
        self._waiting.put(None)

    def drain(self, channel: Channel) -> None:
        """Until `close`."""
        self._channel = channel
        while (item := self._waiting.get()) is not None:
            channel.send_bytes(item if isinstance(item, bytes) else frame(*item))
            self._waiting.task_done()
