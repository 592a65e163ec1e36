"""Where a header's bytes come from: a local file here, a hub file in `remote`.

Readers ask only for the start of a file, so one parser serves the disk and the network.
"""

import mmap
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeAlias

from rowsplit.errors import InputError

Bytes: TypeAlias = bytes | bytearray | mmap.mmap


class Source(Protocol):
    @property
    def path(self) -> Path:
        """The name that messages and `TensorInfo` carry."""

    @property
    def size_bytes(self) -> int:
        """The size of the whole file."""

    def prefix(self, size_bytes: int) -> Bytes:
        """At least the first `size_bytes` of the file, or all of a shorter one."""


@dataclass(frozen=True)
class WholeFile:
    path: Path
    content: Bytes

    @property
    def size_bytes(self) -> int:
        return len(self.content)

    def prefix(self, size_bytes: int) -> Bytes:
        return self.content


@contextmanager
def open_local(path: Path) -> Iterator[Source]:
    content = map_range(path, 0, None)
    try:
        yield WholeFile(path, content)
    finally:
        if isinstance(content, mmap.mmap):
            content.close()


def map_range(path: Path, offset_bytes: int, size_bytes: int | None) -> bytes | mmap.mmap:
    """Map part of a file read-only, from an offset that `mmap` accepts; a size of None takes the rest."""
    try:
        # Checked before opening, since opening a pipe would block.
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            kind = "a folder" if stat.S_ISDIR(mode) else "a pipe or a device"
            raise InputError(f"{path} is {kind}, not a file; give the path of the model file itself.")
        with path.open("rb") as file:
            rest_bytes = os.fstat(file.fileno()).st_size - offset_bytes
            if size_bytes is None:
                size_bytes = rest_bytes
            if size_bytes > rest_bytes:
                raise InputError(f"{path} was truncated after its header was read; download it again.")
            if size_bytes == 0:
                return b""
            return mmap.mmap(file.fileno(), size_bytes, access=mmap.ACCESS_READ, offset=offset_bytes)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist; check the path.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check the file and its path.") from error
