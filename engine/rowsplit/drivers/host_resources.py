"""What the operating system says of this machine's CPU and memory."""

import contextlib
import mmap
import os
import platform
import re
import sys
from collections.abc import Iterator, Sequence
from math import inf
from pathlib import Path

from rowsplit_collectives.host_memory import address_of

_HUGE_PAGE_BYTES = 2 << 20


def huge_pages(size_bytes: int) -> memoryview:
    """Zeroed private memory, on huge pages where the system grants them."""
    slab = mmap.mmap(-1, size_bytes + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        slab.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(slab)[-address_of(slab) % _HUGE_PAGE_BYTES :][:size_bytes]


def _allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def usable_cores() -> list[int]:
    """One logical CPU of each core that this process may run on; a second thread adds no bandwidth."""
    allowed = _allowed_cpus()
    siblings = {
        cpu: _read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in allowed
    }
    cores = sorted({siblings[cpu] or cpu: cpu for cpu in reversed(allowed)}.values())
    return cores[: max(1, int(quota))] if (quota := cpu_quota()) is not None else cores


def has_spare_threads() -> bool:
    """Whether another thread can run while all of `usable_cores` are at work, as with hyper-threading."""
    return min(len(_allowed_cpus()), cpu_quota() or inf) >= len(usable_cores()) + 1


def bind_to_cores(numbers: Sequence[int], among: int) -> None:
    """Bind the calling thread to some of `usable_cores`, by their positions in it."""
    cores = usable_cores()
    # If the site's own arguments to mpiexec have bound this process, it has fewer cores and stays on them.
    if numbers and len(cores) == among and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [cores[number] for number in numbers])


def memory_bytes() -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(total, memory_limit() or total)


def memory_limit(root: Path = Path("/")) -> int | None:
    """The least limit of this process's cgroup and those above it, in cgroup v2 or v1."""
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = [_read(folder / name) for folder in _cgroups("memory", root) for name in names]
    return min((int(limit) for limit in limits if limit.isdigit()), default=None)


def cpu_quota(root: Path = Path("/")) -> float | None:
    """As `memory_limit`, in cores."""
    limits = [
        _read(folder / "cpu.max").split()
        or [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        for folder in _cgroups("cpu", root)
    ]
    return min((int(quota) / int(period) for quota, period in limits if quota.isdigit()), default=None)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folder of this process's cgroup, and of each above it as far up as is mounted."""
    own: dict[str, Path] = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own |= dict.fromkeys(controllers.split(","), Path(path))
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, about = line.partition(" - ")
        kind, *_, options = about.split()
        key = (
            ""
            if kind == "cgroup2"
            else controller
            if kind == "cgroup" and controller in options.split(",")
            else None
        )
        if key in own:
            # A container's mount begins at its own cgroup, while the path may still be the host's.
            top, point = mount.split()[3:5]
            below = own[key].relative_to(top) if own[key].is_relative_to(top) else Path()
            yield from (root / point.lstrip("/") / level for level in (below, *below.parents))


def available_bytes() -> int:
    """The RAM that can be had without swapping."""
    found = re.search(r"MemAvailable: *(\d+) kB", _read("/proc/meminfo"))
    return min(memory_bytes(), int(found[1]) << 10) if found else memory_bytes()


def cpu_label() -> str:
    return _cpu_info().get("model name") or platform.processor() or platform.machine()


def cpu_features() -> tuple[str, ...]:
    """What kernels may use where the runtime is built on Clang."""
    if platform.machine() != "x86_64" or sys.platform != "linux":
        # Under an emulator /proc/cpuinfo may list the flags of the x86 CPU beneath.
        return ("clang",)
    info = _cpu_info()
    flags, found = set(info.get("flags", "").split()), ["clang", "x86_linux"]
    if {"avx2", "fma", "f16c"} <= flags:
        found.append("avx2")
        if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= flags:
            found.append("avx512")
            if "avx512_vnni" in flags:
                found += ["avx512vnni", "avx512vbmi"] if "avx512vbmi" in flags else ["avx512vnni"]
    return (*found, *["amd"] * (info.get("vendor_id") == "AuthenticAMD"))


def _cpu_info() -> dict[str, str]:
    lines = _read("/proc/cpuinfo").partition("\n\n")[0].splitlines()
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""
