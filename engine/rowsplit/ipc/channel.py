"""A connection that carries messages, each with a payload of raw bytes. Nothing is ever unpickled."""

import contextlib
import os
import socket
import struct
import threading
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from rowsplit.drivers.protocol import Bytes
from rowsplit.ipc.messages import Message

Expected = TypeVar("Expected", bound=Message)

_SIZES = struct.Struct("<IQ")
# A path crosses as bytes, since it need not be UTF-8. The only other foreign type is a NumPy scalar.
_ENCODER = msgspec.msgpack.Encoder(enc_hook=lambda x: os.fsencode(x) if isinstance(x, Path) else x.item())
_DECODER: Any = msgspec.msgpack.Decoder(Message, dec_hook=lambda _, path: Path(os.fsdecode(path)))


def frame(message: Message, payload: Bytes) -> bytes:
    encoded = _ENCODER.encode(message)
    return b"".join((_SIZES.pack(len(encoded), len(payload)), encoded, payload))


class Channel:
    """One end of a socket pair, or of an authenticated connection. No other process has it."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._reader = connection, connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: Message, payload: Bytes = b"") -> None:
        self.send_bytes(frame(message, payload))

    def send_bytes(self, data: bytes) -> None:
        with self._sending:
            self._socket.sendall(data)

    def send_some(self, data: bytes) -> int:
        """Gives how many bytes left without waiting. The caller must send the rest before anything else."""
        with self._sending, contextlib.suppress(OSError):
            return self._socket.send(data, socket.MSG_DONTWAIT)
        return 0

    def receive(self) -> tuple[Message, bytes]:
        """Raises EOFError once the other end is gone."""
        message_bytes, payload_bytes = _SIZES.unpack(self._exactly(_SIZES.size))
        return _DECODER.decode(self._exactly(message_bytes)), self._exactly(payload_bytes)

    def expect(self, kind: type[Expected]) -> Expected:
        message, _ = self.receive()
        if not isinstance(message, kind):
            raise ConnectionError(f"{type(message).__name__} came in place of {kind.__name__}")
        return message

    def hang_up(self) -> None:
        """Both ends see the end, in whichever thread is waiting."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self._reader.close()
        self._socket.close()

    def _exactly(self, size_bytes: int) -> bytes:
        try:
            data = self._reader.read(size_bytes)
        except (OSError, ValueError):
            data = b""
        if len(data) < size_bytes:
            raise EOFError
        return data
