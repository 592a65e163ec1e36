"""A kernel's whole source for a device, and the cache of what it was compiled to."""

import contextlib
import fcntl
import hashlib
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import IO, TypeVar

from rowsplit.device import Device
from rowsplit.program import Kernel

Built = TypeVar("Built")

_FORMAT = b"rowsplit kernel 1\n"
_TURN_SECONDS = 60.0


@cache
def _text(name: str) -> str:
    """A file of an installed package, or any file by its absolute path."""
    package, _, path = name.partition("/")
    return (files(package) / path if package else Path(name)).read_text()


def source_of(kernel: Kernel, device: Device) -> str:
    defines: dict[str, int | str] = {
        "CUDA": int(device.driver == "cuda"),
        "NVIDIA": device.sm,
        "CLANG": int("clang" in device.features),
        "AVX2": int("avx2" in device.features),
        "AVX512": int("avx512vnni" in device.features),
        "X86_LINUX": int("x86_linux" in device.features),
        "GROUP_SIZE": kernel.group_size,
        "HELPERS": kernel.helpers,
        "RESIDENT_GROUPS": kernel.resident_groups,
        "LARGE_LOCAL_BYTES": kernel.large_local_bytes,
        **dict(kernel.defines),
    }
    lines = [f"#define {name} {value}" for name, value in defines.items()]
    lines += [f'#line 1 "{name}"\n{_text(name)}' for name in ("rowsplit/drivers/prelude.cl", *kernel.files)]
    return "\n".join(lines)


def opencl_options(kernel: Kernel, device: Device) -> str:
    registers = min(255, 65536 // (kernel.group_size * kernel.resident_groups))
    return "-cl-std=CL1.2" + (f" -cl-nv-maxrregcount={registers}" if device.sm else "")


def module_of(kernel: Kernel) -> Kernel:
    """Kernels that differ only in their entry are compiled together."""
    return replace(kernel, entry="")


def build_all(
    kernels: Iterable[Kernel],
    build: Callable[[Kernel], Built],
    progress: Callable[[int, int], None],
    threads: int | None = None,
) -> dict[Kernel, Built]:
    """Each distinct module, built by default on as many threads as there are cores."""
    modules = list(dict.fromkeys(map(module_of, kernels)))
    built = {}
    with ThreadPoolExecutor(threads or os.cpu_count()) as pool:
        for module, result in zip(modules, pool.map(build, modules), strict=True):
            built[module] = result
            progress(len(built), len(modules))
    return built


class BinaryCache:
    """Entries are keyed by all that goes into them, carry a checksum, and appear whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, *key: str) -> bytes | None:
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        binary = stored[len(_FORMAT) + 32 :]
        return binary if stored.startswith(_FORMAT + hashlib.sha256(binary).digest()) else None

    def write(self, binary: bytes, *key: str) -> None:
        # A cache that cannot be written costs only time.
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            # Not a temporary file, whose mode would keep a folder made by one user from all others.
            partial = self._folder / f"{uuid.uuid4().hex}.partial"
            try:
                partial.write_bytes(_FORMAT + hashlib.sha256(binary).digest() + binary)
                partial.replace(self._path(key))
            finally:
                partial.unlink(missing_ok=True)

    @contextlib.contextmanager
    def turn(self, source: str) -> Iterator[None]:
        """Keeps other processes from building this source now, unless one has held its turn for a minute."""
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError):
                locks = self._folder / "locks"
                locks.mkdir(parents=True, exist_ok=True)
                file = held.enter_context((locks / self._path((source,)).name[:2]).open("a"))
                deadline = time.monotonic() + _TURN_SECONDS
                while not _is_taken(file) and time.monotonic() < deadline:
                    time.sleep(0.02)
            yield

    def _path(self, key: tuple[str, ...]) -> Path:
        return self._folder / (hashlib.sha256("\0".join(key).encode()).hexdigest()[:40] + ".bin")


def _is_taken(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
