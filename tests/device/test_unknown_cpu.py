"""The embedded PoCL builds kernels for a CPU that its LLVM does not know. Any x86 CPU can play one."""

import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has the embedded PoCL")

SCRIPT = """
import sys
from types import SimpleNamespace

import pyopencl as cl

from rowsplit.drivers import embedded_pocl, probe

found = [
    (device, (p, n))
    for p, platform in enumerate(cl.get_platforms())
    for n, device in enumerate(platform.get_devices())
]
device, address = next(one for one in found if one[0].driver_version == embedded_pocl.VERSION)
start, known = device.version.split("-gnu-")
embedded_pocl.rename_cpu(device, b"generic", only_from=known.encode())
embedded_pocl.name_unknown_cpu(
    SimpleNamespace(int_ptr=device.int_ptr, driver_version=sys.argv[1], version=f"{start}-gnu-generic")
)
embedded_pocl.VERSION = "no longer met"
probe.ACTIONS["try"](*address)
probe.ACTIONS["calls"](*address)
"""


def trial(driver_version):
    command, environment = [sys.executable, "-c", SCRIPT, driver_version], {"POCL_KERNEL_CACHE": "0"}
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=120)


def test_kernels_run_once_the_cpu_has_a_name():
    done = trial("3.0-rc2")
    assert done.returncode == 0, done.stderr


def test_another_release_of_pocl_is_left_alone():
    assert "BUILD_PROGRAM_FAILURE" in trial("3.1").stderr
