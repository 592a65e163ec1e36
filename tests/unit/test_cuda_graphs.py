"""What the CUDA driver puts in a graph, with a stand-in for NVIDIA's library."""

from pathlib import Path
from unittest.mock import Mock

import pytest

from rowsplit.device import Device
from rowsplit.drivers import cuda
from rowsplit.program import Kernel, Launch

H100 = Device("gpu0", "gpu", "cuda", "H100", 132, 80 << 30, 80 << 30, 227 << 10, 1024, 90, address=(0,))
SMALL = Launch(Kernel("add", (), (), 256), (1, 1, 1), (), "")
MATMUL = Launch(Kernel("matvec", (), (), 512, large_local_bytes=1 << 17), (1, 1, 1), (), "")


@pytest.fixture
def overlaps(monkeypatch):
    """Whether each launch may start before the one ahead of it has ended."""

    def overlaps(slices, launches):
        monkeypatch.setattr(cuda, "call", lambda *_: 9)
        monkeypatch.setattr(cuda, "_green_contexts", lambda _, count, __: [None] * count)
        monkeypatch.setattr(cuda, "StagingRing", Mock())
        monkeypatch.setattr(cuda.Queue, "_function", Mock())
        monkeypatch.setattr(cuda.Queue, "_launch", launch := Mock())
        driver = cuda.Driver(H100, slices, Path())
        driver.overlaps = True
        driver.queues[0].record(launches, {})
        return [call.kwargs["overlap"] for call in launch.call_args_list]

    return overlaps


@pytest.mark.parametrize("slices", [2, 4, 6, 16])
def test_slices_that_are_ahead_leave_room_for_the_kernels_of_one_that_is_behind(overlaps, slices):
    runs = "".join("+" if overlap else " " for overlap in overlaps(slices, [SMALL] * 200)).split()
    assert slices * (1 + max(map(len, runs))) < 128


def test_the_kernels_of_layers_all_overlap(overlaps):
    assert all(overlaps(8, [SMALL, SMALL, SMALL, MATMUL] * 50)[1:])
