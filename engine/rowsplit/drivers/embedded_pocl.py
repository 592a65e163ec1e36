"""Lets the PoCL from PyPI compile for a CPU that is newer than its LLVM 14, such as AMD's Zen 5.

LLVM calls such a CPU "generic", and Clang then refuses that name. This PoCL has no setting for the name and
no later release on PyPI, so the name is replaced in its record of the device. Discovery tries the result in a
process of its own before anything relies on it.
"""

import ctypes

import pyopencl as cl

from rowsplit.drivers.host_resources import cpu_features

VERSION = "3.0-rc2"
_LLVM_CPU_OFFSET = 0x280
"""Of the field `llvm_cpu` in that build's `struct _cl_device_id`."""


def name_unknown_cpu(device: cl.Device) -> None:
    """Call it before the first build. It leaves other runtimes, and CPUs that LLVM knows, as they are."""
    if device.driver_version == VERSION and device.version.endswith("-x86_64-unknown-linux-gnu-generic"):
        # Kernels ask for AVX-512 themselves; see simd.cl.
        rename_cpu(device, b"x86-64-v3" if "avx2" in cpu_features() else b"x86-64", only_from=b"generic")


def rename_cpu(device: cl.Device, name: bytes, *, only_from: bytes) -> None:
    field = ctypes.c_char_p.from_address(device.int_ptr + _LLVM_CPU_OFFSET)
    if field.value == only_from:
        # PoCL owns the string, and may free it.
        strdup = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("strdup", ctypes.CDLL(None)))
        field.value = strdup(name)
