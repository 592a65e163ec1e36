"""Lists one driver's devices, or tries one out, and prints the result as JSON. It runs as a process of its
own, since a broken runtime may abort whoever loads it.

    python -m rowsplit.drivers.probe cuda | opencl | (try | calls | replay) PLATFORM DEVICE
    python -m rowsplit.drivers.probe (try-cuda | free) ORDINAL
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec

from rowsplit.device import Device
from rowsplit.drivers.listing import list_cuda, list_opencl
from rowsplit.drivers.protocol import open_driver
from rowsplit.program import Kernel, Launch


def _try_opencl(platform: int, number: int) -> None:
    import pyopencl as cl

    from rowsplit.drivers.opencl import device_at

    context = cl.Context([device_at(platform, number)])
    queue = cl.CommandQueue(context)
    program = cl._cl._Program(context, "__kernel void mark(__global int *x) { x[get_global_id(0)] = 7; }")
    program._build(options=b"-cl-std=CL1.2", devices=None)
    kernel, marks = cl._cl.Kernel(program, "mark"), bytearray(4)
    buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)
    kernel.set_arg(0, buffer)
    cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,))
    cl.enqueue_copy(queue, marks, buffer)
    if marks[0] != 7:
        raise SystemExit("a trial kernel gave a wrong result")


def _try_batch(device: Device) -> None:
    """Compile, record and run two kernels as a worker would, with no cache."""
    driver = open_driver(device, 1, Path(os.devnull))
    kernel, (queue,) = Kernel("mark", ("rowsplit/drivers/trial.cl",), (), 1), driver.queues
    driver.compile([kernel], device, lambda *_: None)
    buffers = queue.allocate({"x": 3})
    queue.fill(buffers["x"], 0, 3)
    replay = queue.record([Launch(kernel, (n, 1, 1), ("x", n), "") for n in (2, 3)], buffers)
    replay()
    if bytes(queue.read(buffers["x"], 3)()) != bytes((5, 5, 3)):
        raise SystemExit("a trial batch gave a wrong result")


def _try_calls(platform: int, number: int) -> None:
    """pocl_x86.py leans on how PoCL compiles and loads kernels, which a new release may change."""
    features, address = ("clang", "x86_linux"), (platform, number)
    _try_batch(Device("cpu0", "cpu", "opencl", "", 2, 0, 0, 0, 1, features=features, address=address))


def _time_replays(platform: int, number: int) -> dict[str, float]:
    from rowsplit.drivers.command_buffer_trial import time_replays
    from rowsplit.drivers.opencl import device_at

    return time_replays(device_at(platform, number))


def _free_bytes(ordinal: int) -> int:
    from cuda.bindings import driver as cu

    from rowsplit.drivers.cuda_api import call

    call(cu.cuInit, 0)
    call(cu.cuCtxSetCurrent, call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, ordinal)))
    return int(call(cu.cuMemGetInfo)[0])


ACTIONS: dict[str, Callable[..., object]] = {
    "cuda": list_cuda,
    "opencl": list_opencl,
    "try": _try_opencl,
    "try-cuda": lambda ordinal: _try_batch(list_cuda()[ordinal].device),
    "calls": _try_calls,
    "replay": _time_replays,
    "free": _free_bytes,
}

if __name__ == "__main__":
    action, *address = sys.argv[1:]
    print(msgspec.json.encode(ACTIONS[action](*map(int, address))).decode(), flush=True)
    os._exit(0)  # The caller need not wait for a runtime to unload.
