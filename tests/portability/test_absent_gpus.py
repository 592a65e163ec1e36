"""The kernels compile for GPUs that this machine lacks, and land where a run on one would look."""

import ctypes.util
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

from rowsplit.device import Survey
from rowsplit.drivers.binary_cache import BinaryCache
from rowsplit.drivers.compile_targets import intel_target_names, parse_target
from rowsplit.drivers.kernel_source import module_of, opencl_options, source_of
from rowsplit.errors import DeviceError
from rowsplit.gguf.header import read_header
from rowsplit.harness.kernel_sample import kernel_sample
from rowsplit.models.registry import build_model
from rowsplit.options import Options
from rowsplit.planning.planner import plan_fixed
from rowsplit.planning.topology import build_topology
from tiny_model import write_model

pytestmark = [pytest.mark.portability, pytest.mark.timeout(900)]

AMD_LIBRARIES = Path("/usr/lib/x86_64-linux-gnu/amdgcn/bitcode")


def rowsplit_compile(*arguments):
    command = [sys.executable, "-m", "rowsplit", "compile", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def compiled(*arguments):
    done = rowsplit_compile(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def kernels_of(path, device):
    options = Options("gpu0")
    execution_plan = plan_fixed(
        build_model(read_header(path)), options, build_topology(options, Survey((device,)))
    )
    return execution_plan.lowered.programs[0].kernels


@pytest.fixture
def ocloc(need):
    need(ctypes.util.find_library("ocloc"), "libocloc.so")


@pytest.fixture(scope="module")
def layer_of_8b(tmp_path_factory):
    shape = {"layers": 1, "embed": 4096, "ffn": 14336, "heads": 32, "kv_heads": 8, "head_dim": 128}
    return write_model(tmp_path_factory.mktemp("8b") / "m.gguf", weights=False, type_name="Q4_K", **shape)


@pytest.mark.parametrize(("target", "split", "cards"), [("sm_75", "row", 2), ("sm_120", "tensor", 4)])
def test_geforce_cards_prefill_in_halves_and_their_exchanges_compile(
    layer_of_8b, tmp_path, target, split, cards
):
    pytest.importorskip("cuda.bindings")
    chosen, options = parse_target(f"nvidia:{target}"), Options(f"gpu[0-{cards - 1}]", split)
    found = Survey(tuple(replace(chosen.device, name=f"gpu{number}") for number in range(cards)))
    plan = plan_fixed(build_model(read_header(layer_of_8b)), options, build_topology(options, found))
    kernels = [kernel for kernel in plan.lowered.programs[0].kernels if "/ops/" not in kernel.files[-1]]
    assert {"halve_step", "carry_parcel", "exchange_packets", "pull_rows"} <= {k.entry for k in kernels}
    for module in set(map(module_of, kernels)):
        chosen.compile(module, BinaryCache(tmp_path))


@pytest.mark.usefixtures("ocloc")
def test_every_kernel_for_an_arc(tmp_path):
    output = compiled("--target", "intel:acm-g10", "--out", tmp_path)
    assert "matvec.cl" in output and "tiled.cl" in output


@pytest.mark.usefixtures("ocloc")
def test_a_max_1100_finds_a_models_binaries(layer_of_8b, tmp_path):
    compiled("--target", "intel:pvc", layer_of_8b, "--out", tmp_path)
    card = replace(parse_target("intel:pvc").device, label="Max 1100", units=448, memory_bytes=48 << 30)
    for kernel in kernels_of(layer_of_8b, card):
        key = source_of(kernel, card), opencl_options(kernel, card)
        assert any(BinaryCache(tmp_path).read(*key, name) for name in intel_target_names(0x0BDA))


@pytest.mark.usefixtures("ocloc")
def test_an_unknown_pci_id_is_refused(tmp_path):
    done = rowsplit_compile("--target", "intel:0x1234", "--out", tmp_path)
    assert done.returncode == 2 and "does not know the GPU 0x1234" in done.stderr


@pytest.mark.parametrize("target", ["sm_80", "sm_120"], ids=["A100", "RTX 50"])
def test_every_kernel_for_cards_with_much_and_with_little_local_memory(target, tmp_path):
    output = compiled("--target", f"nvidia:{target}", "--out", tmp_path)
    assert "gemm_mma/sm80.cl" in output and "sm90.cl" not in output


def test_every_kernel_for_hopper(tmp_path):
    output = compiled("--target", "nvidia:sm_90", "--out", tmp_path)
    assert all(re.search(r"\d+ registers, \d+ bytes spilled", line) for line in output.splitlines()[:-1])
    names = (
        "gemm_mma/sm80.cl",
        "gemm_mma/sm90.cl",
        "attention/mma_decode.cl",
        "attention/mma_prefill.cl",
    )
    assert all(name in output for name in names)


@pytest.mark.rotated(2)
@pytest.mark.parametrize(("sm", "units"), [(75, 40), (86, 82), (100, 148), (121, 48)])
def test_the_cuda_driver_compiles_only_what_it_refuses(layer_of_8b, tmp_path, monkeypatch, sm, units):
    from rowsplit.drivers import cuda, nvrtc

    compiled("--target", f"nvidia:sm_{sm}", layer_of_8b, "--out", tmp_path)
    card = replace(parse_target(f"nvidia:sm_{sm}").device, units=units, memory_bytes=16 << 30)
    monkeypatch.setattr(nvrtc, "compile_source", lambda *_: pytest.fail("it compiled a kernel"))
    attributes = cuda.cu.CUdevice_attribute
    answers = {
        attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: sm // 10,
        attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: sm % 10,
    }
    monkeypatch.setattr(cuda, "call", lambda _, which=None, *rest: answers.get(which))
    queue = Mock()
    monkeypatch.setattr(cuda, "Queue", lambda *_: queue)
    driver = cuda.Driver(replace(card, address=(0,)), 1, tmp_path)
    driver.compile(kernels_of(layer_of_8b, card), card, lambda *_: None)
    assert driver.binaries and all(binary.startswith(b"\x7fELF") for binary in driver.binaries.values())

    queue.module.side_effect = DeviceError("cuModuleLoadData failed")
    monkeypatch.setattr(nvrtc, "compile_source", lambda *_: (b"afresh", ""))
    driver.compile(kernels_of(layer_of_8b, card), card, lambda *_: None)
    assert set(driver.binaries.values()) == {b"afresh"}


@pytest.fixture
def radeon(need):
    need(shutil.which("clang-15") and AMD_LIBRARIES.exists(), "clang-15 or rocm-device-libs")
    return replace(parse_target("intel:acm-g10").device, max_group_size=256, local_bytes=64 << 10)


def amd_assembly(kernel, radeon, *flags):
    command = ["clang-15", "-x", "cl", "-cl-std=CL1.2", "-O3", "-target", "amdgcn-amd-amdhsa", *flags]
    source = source_of(kernel, radeon)
    done = subprocess.run([*command, "-S", "-o", "-", "-"], input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_kernel_for_amdgcn(radeon):
    for kernel in kernel_sample(radeon):
        assembly = amd_assembly(kernel, radeon, "-mcpu=gfx1030", f"--rocm-device-lib-path={AMD_LIBRARIES}")
        assert f".amdhsa_kernel {kernel.entry}" in assembly


@pytest.mark.parametrize("chip", ["gfx1030", "gfx1100"])
def test_a_radeon_multiplies_bytes_with_its_dot_product(radeon, chip):
    kernel = next(k for k in kernel_sample(radeon) if k.entry == "matvec" and "Q4_K" in dict(k.defines))
    # Debian's device library has no build for gfx1100.
    assert "v_dot4" in amd_assembly(kernel, radeon, f"-mcpu={chip}", "-nogpulib")


@pytest.mark.parametrize("entry", ["accepted", "refused"])
def test_the_opencl_driver_takes_a_targets_binary_or_compiles_afresh(under, tmp_path, entry):
    # Intel's CPU runtime stands in for the GPU. The source in the key cannot be built when it need not be.
    script = """if True:
        import sys
        from pathlib import Path
        import pyopencl as cl
        from rowsplit.drivers import binary_cache, discovery, kernel_source, opencl
        from rowsplit.program import Kernel

        (device,), module = discovery.survey().devices, Kernel("k", ("k.cl",), (), 1)
        opencl._target_names = lambda _: ["intel:pvc"]
        driver, text = opencl.Driver(device, 1, Path(sys.argv[1])), "__kernel void k(__global int *x) {}"
        binary = b"not a binary"
        if sys.argv[2] == "accepted":
            binary, text = driver.build(text, module, device).get_info(cl.program_info.BINARIES)[0], "#error"
        cache = binary_cache.BinaryCache(Path(sys.argv[1]))
        cache.write(bytes(binary), text, kernel_source.opencl_options(module, device), "intel:pvc")
        print(cl._cl.Kernel(driver.build(text, module, device), "k").function_name)
    """
    under("intel")
    done = subprocess.run([sys.executable, "-c", script, tmp_path, entry], capture_output=True, text=True)
    assert done.stdout == "k\n", done.stderr
