"""Finds this machine's devices, and says why one cannot be used. The calling process opens none of them."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rowsplit.cache import cache_dir
from rowsplit.device import Device
from rowsplit.drivers import host
from rowsplit.drivers.source import BinaryCache

_PROBE_SECONDS = 120
_POCL = "Portable Computing Language"


@dataclass(frozen=True)
class Survey:
    devices: tuple[Device, ...]
    problems: tuple[str, ...] = ()
    """A sentence for each thing that is present and unusable, with its remedy."""


class _ProbeError(Exception):
    pass


def survey(driver: str = "auto", *, cpus: bool = True, gpus: bool = True) -> Survey:
    """`driver` chooses for NVIDIA devices. Leaving out a kind of device saves the time to look for it."""
    cpu = _host_cpu()
    if driver == "reference":
        return Survey((cpu,))
    problems: list[str] = []
    has_nvidia = gpus and any(Path(path).exists() for path in ("/dev/nvidiactl", "/dev/dxg"))
    wants_cuda = gpus and (driver == "cuda" or (driver == "auto" and has_nvidia))
    if wants_cuda and not _is_installed("cuda.bindings"):
        problems.append(
            "NVIDIA GPUs are faster under the cuda driver; install it: pip install 'rowsplit[cuda]'."
        )
        wants_cuda = False

    def listed(job: str, wanted: bool) -> list[dict[str, Any]]:
        try:
            return [{**fields, "driver": job} for fields in _probe(job)] if wanted else []
        except _ProbeError as error:
            problems.append(
                f"The {job} driver finds no device ({error}); check that its runtime is installed."
            )
            return []

    with ThreadPoolExecutor(2) as pool:
        from_cuda, from_opencl = pool.map(listed, ("cuda", "opencl"), (wants_cuda, cpus or driver != "cuda"))
    if driver == "cuda":
        from_opencl = [fields for fields in from_opencl if not fields.get("sm")]
    elif driver == "auto":
        # NVRTC 13 compiles for nothing older than Turing.
        from_cuda = [fields for fields in from_cuda if fields["sm"] >= 75]

    seen: dict[str, dict[str, Any]] = {}
    for fields in from_cuda + from_opencl:
        identity = fields.pop("identity")
        if fields["kind"] == "gpu" and gpus:
            seen.setdefault(identity, fields)
    devices = [Device.from_json({**fields, "name": f"gpu{n}"}) for n, fields in enumerate(seen.values())]
    if cpus:
        runtimes = [Device.from_json({**f, "name": "cpu0"}) for f in from_opencl if f["kind"] == "cpu"]
        devices += _best_cpu(cpu, runtimes, problems)
    return Survey(tuple(devices), tuple(problems))


def _host_cpu() -> Device:
    memory = host.memory_bytes()
    return Device(
        "cpu0", "cpu", "reference", host.cpu_label(), len(host.usable_cores()), memory, memory, 0, 1
    )


def _best_cpu(cpu: Device, runtimes: list[Device], problems: list[str]) -> list[Device]:
    """The CPU under the newest PoCL that works, as only PoCL has x86 builtins; else under any runtime."""

    def merit(runtime: Device) -> tuple[bool, list[int]]:
        return runtime.runtime.startswith(_POCL), [
            int(part) for part in re.findall(r"\d+", runtime.runtime)[:2]
        ]

    trials = BinaryCache(cache_dir() / "trials")
    for runtime in sorted(runtimes, key=merit, reverse=True):
        key = (runtime.runtime, runtime.label, sys.prefix, shutil.which("ld") or "")
        try:
            if trials.read(*key) is None:
                _probe("try", *map(str, runtime.address))
                trials.write(b"works", *key)
        except _ProbeError as error:
            problems.append(_remedy(runtime, str(error)))
            continue
        features = host.cpu_features() if runtime.runtime.startswith(_POCL) else ()
        return [
            replace(
                runtime, label=cpu.label, units=cpu.units, memory_bytes=cpu.memory_bytes, features=features
            )
        ]
    if not runtimes:
        problems.append(
            "No OpenCL runtime drives the CPU; install PoCL (on Debian: apt install pocl-opencl-icd)."
        )
    return []


def _remedy(runtime: Device, reason: str) -> str:
    if shutil.which("ld") is None or re.search(r"link|\bld\b|cannot find -l|crt\w*\.o", reason):
        remedy = "it needs a linker and libc's development files (on Debian: apt install binutils libc6-dev)"
    else:
        remedy = "it may not know this CPU, so install a newer PoCL (on Debian: apt install pocl-opencl-icd)"
    return f"{runtime.runtime} cannot run a kernel ({reason}); {remedy}."


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def _probe(*arguments: str) -> list[dict[str, Any]]:
    command = [sys.executable, "-P", "-m", "rowsplit.drivers.probe", *arguments]
    # A trial must really compile and link, whatever an earlier one left in PoCL's cache.
    environment = child_environment() | ({"POCL_KERNEL_CACHE": "0"} if arguments[0] == "try" else {})
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            timeout=_PROBE_SECONDS,
            env=environment,
            stdin=subprocess.DEVNULL,
        )
    except subprocess.TimeoutExpired:
        raise _ProbeError(f"no answer in {_PROBE_SECONDS} s") from None
    if done.returncode:
        last_lines = done.stderr.strip().splitlines()[-1:]
        raise _ProbeError(last_lines[0][:200] if last_lines else f"exit status {done.returncode}")
    found: list[dict[str, Any]] = json.loads(done.stdout.splitlines()[-1])
    return found


def child_environment() -> dict[str, str]:
    """For a process that must import the same packages as this one, wherever they came from."""
    paths = [path for path in sys.path[1:] if path] + [str(Path(__file__).parents[2])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(dict.fromkeys(paths)), "OPENBLAS_NUM_THREADS": "1"}
