"""GPUs that are named and not present: what each can do, and how its kernels get into a cache.

A binary is stored under the very key that the driver of such a GPU looks for.
"""

import re
from dataclasses import dataclass, replace

from rowsplit import nvidia
from rowsplit.device import Device
from rowsplit.drivers import ocloc
from rowsplit.drivers.binary_cache import BinaryCache
from rowsplit.drivers.kernel_source import opencl_options, source_of
from rowsplit.errors import InputError
from rowsplit.program import Kernel

_NVIDIA_SMS = (75, 80, 86, 87, 89, 90, 100, 120, 121)
_INTEL_LOCAL_KIB = {"acm-g10": 64, "pvc": 128}
_INTEL_PCI_IDS = {
    "acm-g10": (0x5690, 0x5691, 0x5692, 0x56A0, 0x56A1, 0x56A2, 0x56C0),
    "pvc": (0x0BD5, 0x0BD6, 0x0BD7, 0x0BD9, 0x0BDA, 0x0BDB),
}
_AMPLE_BYTES = 1 << 42
"""No kernel depends on the memory, so any model may fit."""
_UNITS = 132
"""Those of an H100 SXM. Only Hopper's matmuls of a few tokens depend on them."""

TARGETS = (*(f"intel:{chip}" for chip in _INTEL_LOCAL_KIB), *(f"nvidia:sm_{sm}" for sm in _NVIDIA_SMS))


@dataclass(frozen=True)
class Target:
    """A kind of GPU that `rowsplit compile` builds for."""

    name: str
    device: Device

    def compile(self, kernel: Kernel, cache: BinaryCache) -> str:
        """Gives the compiler's log."""
        source, name = source_of(kernel, self.device), kernel.files[-1]
        if self.device.driver == "opencl":
            options = opencl_options(kernel, self.device)
            binary, log = ocloc.compile_source(source, options, self.name.partition(":")[2], name)
            cache.write(binary, source, options, self.name)
            return log
        from rowsplit.drivers import nvrtc

        flags = nvrtc.options_for(self.device.sm)
        binary, log = nvrtc.compile_source(source, [*flags, nvrtc.REPORTS_USAGE], name)
        cache.write(binary, source, *flags, nvrtc.version())
        return log

    def usage(self, log: str, entry: str) -> str:
        if self.device.driver == "opencl":
            return ocloc.usage(log, entry)
        from rowsplit.drivers import nvrtc

        return nvrtc.usage(log, entry)


def parse_target(text: str) -> Target:
    name = text.strip().lower()
    vendor, _, chip = name.partition(":")
    if pci_id := re.fullmatch(r"(?:intel:)?(?:8086:|0x)?([0-9a-f]{4})", name):
        name, *known = intel_target_names(int(pci_id[1], 16))
        vendor, chip = "intel", known[0].partition(":")[2] if known else ""
    elif name not in TARGETS:
        raise InputError(
            f"--target is {text!r:.40}; it takes {', '.join(TARGETS)}, or a PCI id like intel:0x56a0."
        )
    device = Device("gpu0", "gpu", "opencl", name, _UNITS, _AMPLE_BYTES, _AMPLE_BYTES, 0, 1024)
    if vendor == "intel":
        local_bytes = _INTEL_LOCAL_KIB.get(chip, 64) << 10
        return Target(name, replace(device, local_bytes=local_bytes, features=("integer_dot",)))
    _require_nvrtc()
    sm = int(chip.removeprefix("sm_"))
    return Target(name, replace(device, driver="cuda", sm=sm, local_bytes=nvidia.shared_bytes(sm)))


def intel_target_names(pci_id: int) -> list[str]:
    """The targets whose binaries may serve this GPU, the most exact first."""
    chips = [chip for chip, ids in _INTEL_PCI_IDS.items() if pci_id in ids]
    return [f"intel:{chip}" for chip in (f"{pci_id:#06x}", *chips)]


def _require_nvrtc() -> None:
    try:
        from rowsplit.drivers import nvrtc

        nvrtc.release()
    except (ImportError, RuntimeError, OSError):
        raise InputError(
            "NVIDIA's compiler, NVRTC, cannot be loaded; install it: pip install 'rowsplit[cuda]'."
        ) from None
