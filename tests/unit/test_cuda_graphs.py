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


def test_the_stack_is_grown_as_kernels_load_and_not_at_their_first_launch(monkeypatch):
    frames, events, current = iter([0, 360, 176]), [], []

    def call(function, *arguments):
        if function is cuda.cu.cuCtxSetCurrent:
            current[:] = arguments
        elif function is cuda.cu.cuCtxSetLimit:
            events.append((arguments[1], *current))
        elif function is cuda.cu.cuStreamBeginCapture:
            events.append(("capture", *current))
        elif function is cuda.cu.cuDevicePrimaryCtxRetain:
            return "primary"
        return next(frames) if function is cuda.cu.cuFuncGetAttribute else 9

    monkeypatch.setattr(cuda, "call", call)
    monkeypatch.setattr(cuda, "_green_contexts", lambda *_: ["first", "second"])
    monkeypatch.setattr(cuda, "StagingRing", Mock())
    monkeypatch.setattr(cuda.Queue, "_launch", Mock())
    driver = cuda.Driver(H100, 2, Path())
    launches = [Launch(Kernel(entry, (), (), 256), (1, 1, 1), (), "") for entry in "abc"]
    driver.binaries = {cuda.module_of(launch.kernel): b"" for launch in launches}
    driver.queues[1].record(launches, {})
    assert events == [(128, "primary"), (360, "primary"), ("capture", "second")]
