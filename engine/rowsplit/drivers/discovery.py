"""Finds this machine's devices, and says why one cannot be used. The calling process opens none of them."""

import contextlib
import importlib.util
import re
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import msgspec

from rowsplit.cache import cache_dir
from rowsplit.device import NO_SPARE_THREADS, POCL, Device, Survey
from rowsplit.drivers import host_resources, pci_diagnosis
from rowsplit.drivers.binary_cache import BinaryCache
from rowsplit.drivers.environment import child_environment, compiler_environment, compiler_folder
from rowsplit.drivers.listing import OLDEST_CUDA_SM, Listed, physical_gpus

_PROBE_SECONDS = 120
_TRIAL_FORMAT = "trial 2"
_REPLAY_GAIN = 1.25
"""What command buffers must gain in their trial in order to be used; less could be noise."""


class _ProbeError(Exception):
    pass


def survey(driver: str = "auto", *, cpus: bool = True, gpus: bool = True) -> Survey:
    """`driver` chooses for NVIDIA devices. Leaving out a kind of device saves the time to look for it."""
    cpu = _host_cpu()
    if driver == "reference":
        return Survey((cpu,))
    problems: list[str] = []
    wants_cuda = gpus and (driver == "cuda" or (driver == "auto" and _has_nvidia_node()))
    if wants_cuda and not _is_installed("cuda.bindings"):
        problems.append(
            "NVIDIA GPUs are faster under the cuda driver; install it: pip install 'rowsplit[cuda]'."
        )
        wants_cuda = False

    def listed(name: str, wanted: bool) -> list[Listed]:
        try:
            return msgspec.json.decode(_probe(name), type=list[Listed]) if wanted else []
        except _ProbeError as error:
            problems.append(
                f"The {name} driver finds no device ({error}); check that its runtime is installed."
            )
            return []

    wants_opencl = cpus or driver != "cuda"
    with ThreadPoolExecutor(2) as pool:
        from_cuda, from_opencl = pool.map(listed, ("cuda", "opencl"), (wants_cuda, wants_opencl))
        # Side by side, since a first run tries a kernel on each.
        tried = [pool.submit(_usable_gpus, from_cuda + from_opencl, driver, wants_opencl)] if gpus else []
        tried += [pool.submit(_usable_cpu, cpu, from_opencl)] if cpus else []
    problems += [problem for kind in tried for problem in kind.result().problems]
    host_bytes = host_resources.available_bytes()
    devices = [replace(device, host_bytes=host_bytes) for kind in tried for device in kind.result().devices]
    return Survey(tuple(map(_with_best_replay, devices)), tuple(dict.fromkeys(problems)))


def free_bytes(device: Device) -> int | None:
    """Asked by a process that has ended on return, since in exclusive-process mode it locks others out.

    None if the device cannot tell, as in that mode while a worker has it.
    """
    with contextlib.suppress(_ProbeError):
        return int(_probe("free", *device.address)) if device.reports_free_memory else None
    return None


def _has_nvidia_node() -> bool:
    """The second is WSL's, and the third a Jetson's."""
    return any(Path("/dev", node).exists() for node in ("nvidiactl", "dxg", "nvgpu"))


def _usable_gpus(entries: list[Listed], driver: str, asked_opencl: bool) -> Survey:
    entries = [entry for entry in entries if entry.device.kind == "gpu"]
    # A GPU that the choice of driver leaves out needs no explaining.
    unasked = () if asked_opencl else (pci_diagnosis.AMD, pci_diagnosis.INTEL)
    problems = [*pci_diagnosis.unlisted_gpus({*(entry.vendor for entry in entries), *unasked})]
    if driver == "cuda":
        entries = [e for e in entries if e.device.driver == "cuda" or e.vendor != pci_diagnosis.NVIDIA]
    found = _working_gpus(entries, problems)
    return Survey(tuple(found), tuple(problems))


def _working_gpus(entries: list[Listed], problems: list[str]) -> list[Device]:
    """Each GPU once, under the first driver that can run a kernel on it."""
    gpus, seen = physical_gpus(entries), Counter[str]()
    identities = []
    for first, *_ in gpus:
        # A driver may give like cards one identity, and only their order then tells them apart.
        identities.append(first.identity + (f" #{n + 1}" if (n := seen[first.identity]) else ""))
        seen[first.identity] += 1
    with ThreadPoolExecutor() as pool:
        tried = list(pool.map(_first_working, gpus, identities))
    problems += [problem for _, own in tried for problem in own]
    working = [gpu for gpu, _ in tried if gpu is not None]
    return [replace(gpu, name=f"gpu{number}") for number, gpu in enumerate(working)]


def _first_working(entries: list[Listed], identity: str) -> tuple[Device | None, list[str]]:
    problems = []
    free = next((entry.device.free_bytes for entry in entries if entry.device.free_bytes is not None), None)
    for entry in entries:
        gpu = replace(entry.device, identity=identity, free_bytes=free)
        if entry.obstacle:
            problems.append(f"{gpu.label} {entry.obstacle}.")
            continue
        try:
            _trial("try-cuda" if gpu.driver == "cuda" else "try", gpu)
            # A GPU from before Turing has nothing better than the OpenCL that it now runs under.
            return gpu, [] if 0 < entries[0].device.sm < OLDEST_CUDA_SM else problems
        except _ProbeError as error:
            needs = "NVIDIA's driver 580 or later" if gpu.driver == "cuda" else "its maker's latest OpenCL"
            problems.append(
                f"{gpu.label} cannot run a kernel under {gpu.runtime} ({error}); "
                f"it needs free memory, no other program's exclusive hold, and {needs}."
            )
    return None, problems


def _with_best_replay(device: Device) -> Device:
    """It keeps `command_buffers` only if they give right answers, and sooner than plain launches."""
    if "command_buffers" not in device.features:
        return device
    with contextlib.suppress(_ProbeError):
        seconds = msgspec.json.decode(_trial("replay", device), type=dict[str, float])
        if seconds["plain"] > _REPLAY_GAIN * seconds["recorded"]:
            return device
    return replace(device, features=tuple(name for name in device.features if name != "command_buffers"))


def _trial(action: str, device: Device) -> bytes:
    """A probe of one device. One that succeeds is not made again."""
    trials = BinaryCache(cache_dir() / "trials")
    key = (
        _TRIAL_FORMAT,
        action,
        device.runtime,
        device.label,
        device.identity,
        sys.prefix,
        shutil.which("ld") or "",
    )
    if (result := trials.read(*key)) is None:
        result = _probe(action, *device.address)
        trials.write(result, *key)
    return result


def _host_cpu() -> Device:
    memory = host_resources.memory_bytes()
    return Device(
        "cpu0",
        "cpu",
        "reference",
        host_resources.cpu_label(),
        len(host_resources.usable_cores()),
        memory,
        memory,
        0,
        1,
    )


def _usable_cpu(cpu: Device, entries: list[Listed]) -> Survey:
    folder, problems = compiler_folder(cache_dir() / "kernels")
    runtimes = [replace(entry.device, name="cpu0") for entry in entries if entry.device.kind == "cpu"]
    # With no folder PoCL fails in ways whose usual remedies would mislead.
    found = _best_cpu(cpu, runtimes, problems if folder else [])
    return Survey(tuple(found), tuple(problems))


def _best_cpu(cpu: Device, runtimes: list[Device], problems: list[str]) -> list[Device]:
    """The CPU under the newest PoCL that works, as only PoCL has x86 builtins; else under any runtime."""

    def merit(runtime: Device) -> tuple[bool, list[int]]:
        return runtime.runtime.startswith(POCL), [
            int(part) for part in re.findall(r"\d+", runtime.runtime)[:2]
        ]

    for runtime in sorted(runtimes, key=merit, reverse=True):
        # Side by side, since each trial takes a second.
        with ThreadPoolExecutor(1) as pool:
            tried = pool.submit(_trial, "try", runtime)
            features, lacks = _cpu_features(runtime)
        try:
            tried.result()
        except _ProbeError as error:
            problems.append(_remedy(runtime, str(error)))
            continue
        problems += lacks
        features += () if host_resources.has_spare_threads() else (NO_SPARE_THREADS,)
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


def _cpu_features(runtime: Device) -> tuple[tuple[str, ...], list[str]]:
    """And the problem, if it must do without one."""
    problems = []
    features = host_resources.cpu_features() if runtime.runtime.startswith(POCL) else ()
    if "x86_linux" in features:
        try:
            # The embedded PoCL is the one that every test runs on.
            if not runtime.runtime.startswith(f"{POCL} 3.0"):
                _trial("calls", runtime)
            # A batch is then a single launch, which a command buffer cannot better.
            return features, []
        except _ProbeError as error:
            problems.append(f"{runtime.runtime} cannot run a batch as one launch ({error}), so it is slower.")
    return (*(name for name in features if name != "x86_linux"), *runtime.features), problems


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


def _probe(action: str, *address: int) -> bytes:
    """The JSON that probe.py prints."""
    command = [sys.executable, "-P", "-m", "rowsplit.drivers.probe", action, *map(str, address)]
    environment = child_environment() | compiler_environment(cache_dir() / "kernels")
    if action == "try":
        # A trial must really compile and link, whatever an earlier one left in PoCL's cache.
        environment["POCL_KERNEL_CACHE"] = "0"
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            timeout=_PROBE_SECONDS,
            env=environment,
            stdin=subprocess.DEVNULL,
        )
    except subprocess.TimeoutExpired:
        raise _ProbeError(f"no answer in {_PROBE_SECONDS} s") from None
    if done.returncode:
        last_lines = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
        raise _ProbeError(last_lines[0][:200] if last_lines else f"exit status {done.returncode}")
    return done.stdout.splitlines()[-1]
