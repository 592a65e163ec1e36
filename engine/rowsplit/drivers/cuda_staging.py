"""The pinned host memory that copies to and from a CUDA device go through."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver as cu

from rowsplit.drivers.cuda_api import call, new_event
from rowsplit.drivers.protocol import Bytes, StagedWrite
from rowsplit.program import LOAD_PIECE_BYTES

RING_BYTES = 32 << 20
_PIECE_BYTES = RING_BYTES // 4


def _pinned(size_bytes: int) -> tuple[int, memoryview]:
    address = int(call(cu.cuMemHostAlloc, size_bytes, 0))
    return address, memoryview((ctypes.c_char * size_bytes).from_address(address)).cast("B")


@dataclass
class _Piece:
    start: int
    size_bytes: int
    event: Any
    into: memoryview | None


class StagingRing:
    """Copies that never block: a pageable one can stall the driver, and so a peer that a kernel waits for."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._address, self._bytes = _pinned(RING_BYTES)
        self._pieces: deque[_Piece] = deque()
        self._events = deque(new_event() for _ in range(64))
        self._next = 0
        self._lock = threading.Lock()

    def write(self, device_address: int, data: Bytes) -> None:
        view = memoryview(data)
        for at in range(0, len(view), _PIECE_BYTES):
            size = min(_PIECE_BYTES, len(view) - at)
            start = self._reserve(size)
            self._bytes[start : start + size] = view[at : at + size]
            call(cu.cuMemcpyHtoDAsync, device_address + at, self._address + start, size, self._stream)
            self._queued(start, size, None)

    def read(self, device_address: int, size_bytes: int) -> Callable[[], Bytes]:
        data, pieces = bytearray(size_bytes), []
        for at in range(0, max(size_bytes, 1), _PIECE_BYTES):
            size = min(_PIECE_BYTES, size_bytes - at)
            start = self._reserve(size)
            if size:
                call(cu.cuMemcpyDtoHAsync, self._address + start, device_address + at, size, self._stream)
            pieces.append(self._queued(start, size, memoryview(data)[at : at + size]))

        def result() -> Bytes:
            for piece in pieces:
                self._settle(piece)
            return data

        return result

    def _queued(self, start: int, size_bytes: int, into: memoryview | None) -> _Piece:
        piece = _Piece(start, size_bytes, self._events[0], into)
        self._events.rotate(-1)
        call(cu.cuEventRecord, piece.event, self._stream)
        self._pieces.append(piece)
        return piece

    def _settle(self, piece: _Piece) -> None:
        event = piece.event
        if event is not None:
            call(cu.cuEventSynchronize, event)
        with self._lock:
            if piece.event is not None and piece.into is not None:
                piece.into[:] = self._bytes[piece.start : piece.start + piece.size_bytes]
            piece.event = None

    def _reserve(self, size_bytes: int) -> int:
        start = self._next if self._next + size_bytes <= RING_BYTES else 0
        self._next = start + -(-size_bytes // 256) * 256
        pieces = self._pieces
        while pieces and (pieces[0].event is None or len(pieces) >= len(self._events) // 2):
            self._settle(pieces.popleft())
        while any(p.start < self._next and start < p.start + p.size_bytes for p in pieces):
            self._settle(pieces.popleft())
        return start


class WeightSlots:
    """For a load's threads to repack weights into. One thread that copied them all would be the limit."""

    SIZES = range(64 << 10, LOAD_PIECE_BYTES + 1)
    """Of the writes that it takes. A shorter one is not worth a slot."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._sent: deque[tuple[int, memoryview, Any]] = deque()
        """Each slot's address and bytes, and the event of its copy."""

    def stage(self, device_address: int, size_bytes: int) -> StagedWrite:
        # The latest copy is left to keep the link busy.
        slot = self._sent.popleft() if len(self._sent) > 1 else (*_pinned(LOAD_PIECE_BYTES), new_event())
        address, view, event = slot
        call(cu.cuEventSynchronize, event)

        def send() -> None:
            call(cu.cuMemcpyHtoDAsync, device_address, address, size_bytes, self._stream)
            call(cu.cuEventRecord, event, self._stream)
            self._sent.append(slot)

        return view[:size_bytes], send

    def free(self) -> None:
        """Once the stream is idle."""
        while self._sent:
            address, _, event = self._sent.pop()
            call(cu.cuEventDestroy, event)
            call(cu.cuMemFreeHost, address)
