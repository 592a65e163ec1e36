"""Weights cross pinned slots to a stand-in GPU, whose copies happen as late as CUDA allows."""

import ctypes
from collections import deque

import numpy as np
from cuda.bindings import driver as cu

from rowsplit.drivers import cuda_api, cuda_staging


class LateCopies:
    def __init__(self):
        self.pinned, self.most_pinned, self._stream = {}, 0, deque()

    def call(self, function, *arguments):
        if function is cu.cuMemHostAlloc:
            block = np.zeros(arguments[0], np.uint8)
            self.pinned[block.ctypes.data] = block
            self.most_pinned = max(self.most_pinned, len(self.pinned))
            return block.ctypes.data
        if function is cu.cuMemFreeHost:
            del self.pinned[arguments[0]]
        elif function is cu.cuMemcpyHtoDAsync:
            self._stream.append(arguments[:3])
        elif function is cu.cuEventRecord:
            self._stream.append(arguments[0])
        elif function is cu.cuEventSynchronize:
            self.run(lambda: arguments[0] in self._stream)
        return object()

    def run(self, unfinished):
        while unfinished():
            if isinstance(work := self._stream.popleft(), tuple):
                ctypes.memmove(*work)

    def finish(self):
        self.run(lambda: self._stream)


def test_a_slot_is_filled_again_only_after_its_copy_and_all_are_freed(monkeypatch):
    gpu, most_open, size = LateCopies(), 5, 70_000
    for module in (cuda_api, cuda_staging):
        monkeypatch.setattr(module, "call", gpu.call)
    slots, sends = cuda_staging.WeightSlots(None), deque()
    weights = np.random.default_rng(0).integers(256, size=(40, size), dtype=np.uint8)
    on_gpu = np.zeros_like(weights)
    for piece, to in zip(weights, on_gpu, strict=True):
        into, send = slots.stage(to.ctypes.data, size)
        into[:] = piece.data
        sends.append(send)
        if len(sends) == most_open:
            sends.popleft()()
    for send in sends:
        send()
    gpu.finish()
    slots.free()
    assert np.array_equal(on_gpu, weights) and not gpu.pinned and gpu.most_pinned == most_open + 1
