"""A kernel's whole source for a device, and the building of many at once."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import TypeVar

from rowsplit.device import POCL, Device
from rowsplit.program import Kernel

Built = TypeVar("Built")


@cache
def _text(name: str) -> str:
    """A file of an installed package, or any file by its absolute path."""
    package, _, path = name.partition("/")
    return (files(package) / path if package else Path(name)).read_text()


def source_of(kernel: Kernel, device: Device) -> str:
    defines: dict[str, int | str] = {
        "CUDA": int(device.driver == "cuda"),
        "NVIDIA": device.sm,
        "DP4A": int("dp4a" in device.features),
        "CLANG": int("clang" in device.features),
        "AVX2": int("avx2" in device.features),
        "AVX512": int("avx512" in device.features),
        "VNNI": int("avx512vnni" in device.features),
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
    options = "-cl-std=CL1.2" + (f" -cl-nv-maxrregcount={registers}" if device.sm else "")
    # Only the harness runs a GPU's work-groups on a CPU. PoCL 5 and 7 get some wrong if they optimize them.
    stands_in_for_gpu = device.kind == "gpu" and "clang" in device.features and kernel.group_size > 1
    is_newer_pocl = device.runtime.startswith(POCL) and not device.runtime.startswith(f"{POCL} 3.")
    return options + (" -cl-opt-disable" if stands_in_for_gpu and is_newer_pocl else "")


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
    # Backwards, since the kernels of a program's largest steps take up to ten times as long as the others.
    modules = list(dict.fromkeys(map(module_of, kernels)))[::-1]
    built = {}
    with ThreadPoolExecutor(threads or os.cpu_count()) as pool:
        for module, result in zip(modules, pool.map(build, modules), strict=True):
            built[module] = result
            progress(len(built), len(modules))
    return built
