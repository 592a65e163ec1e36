"""Measures how fast sessions can read their memory, with a Program that does nothing else."""

import time
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from rowsplit.ops.common.site import kernel
from rowsplit.ops.common.tables import DRAWS, HEADER_WORDS, STEP
from rowsplit.options import Options
from rowsplit.program import Arena, Buffer, Launch, Program
from rowsplit.session.cluster import Cluster
from rowsplit.session.deployment import Deployment, Lowered
from rowsplit.session.seats import Seat

_READ_BYTES = {"cpu": 256 << 20, "gpu": 4 << 30}
"""For a whole device: far more than its caches hold."""
_PASSES = {"cpu": 2, "gpu": 12}
_SECTION = "read"


def measure_bandwidth(seats: Sequence[Seat], options: Options) -> float:
    """Bytes per second, summed over the devices, with all the slices of one reading at once."""
    names = dict.fromkeys(seat.device.name for seat in seats)
    return sum(_measure([seat for seat in seats if seat.device.name == name], options) for name in names)


def _measure(seats: Sequence[Seat], options: Options) -> float:
    device = seats[0].device
    size = min(_READ_BYTES[device.kind], device.memory_bytes // 16) // len(seats) >> 20 << 20
    if device.driver == "reference":
        data = np.ones(size // 8, np.int64)
        began = time.perf_counter()
        data.sum()
        return size / (time.perf_counter() - began)

    programs = [_program(rank, seat, size) for rank, seat in enumerate(seats)]
    with closing(Cluster(seats, options.kernel_folder, options=options)) as cluster:
        deployment = Deployment(cluster, Lowered(programs, [seat.device for seat in seats], 0))
        deployment.loaded.result()
        seconds = []
        for _ in range(5):
            began = time.perf_counter()
            deployment.submit(STEP, np.zeros(HEADER_WORDS, np.int32), [(_SECTION, 1)], flops=size).result()
            seconds.append(time.perf_counter() - began)
    return size * len(seats) * _PASSES[device.kind] / min(seconds)


def _program(rank: int, seat: Seat, size_bytes: int) -> Program:
    device = seat.device
    chosen = kernel("read_all", "rowsplit/session/read_all.cl", group_size=device.group_size(256))
    # Many small groups, so that none of a GPU stands idle at the end of a pass.
    groups = size_bytes >> 16 if device.kind == "gpu" else 4 * device.units
    launch = Launch(chosen, (groups, 1, 1), (DRAWS, "data", size_bytes // 16), _SECTION)
    buffers = {
        "data": Buffer(size_bytes, "scratch"),
        STEP: Buffer(128, "counter"),
        DRAWS: Buffer(128, "counter"),
    }
    return Program(rank, buffers, (), {_SECTION: {1: (launch,) * _PASSES[device.kind]}}, Arena(), {})
