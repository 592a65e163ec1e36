"""What is known of a device without opening it. Kernels are chosen from this and from shapes alone."""

from dataclasses import dataclass, field
from typing import Literal

from rowsplit.errors import InputError

POCL = "Portable Computing Language"
"""How the `runtime` of a device under PoCL begins. Its version follows."""
NO_SPARE_THREADS = "no_spare_threads"
"""The feature of a CPU whose `units` are all the threads that its host can run at once."""


@dataclass(frozen=True)
class Device:
    """A GPU or a CPU under one driver. Outside `drivers`, ask its properties, not its driver's name."""

    name: str
    """`gpu0`, `cpu0`."""
    kind: Literal["gpu", "cpu"]
    driver: Literal["opencl", "cuda", "reference"]
    label: str
    """The maker's name for it."""
    units: int
    """SMs, compute units or cores."""
    memory_bytes: int
    max_allocation_bytes: int
    local_bytes: int
    """Local (shared) memory that one work-group may have."""
    max_group_size: int
    sm: int = 0
    """NVIDIA's compute capability, such as 90; 0 rules out every NVIDIA-only kernel."""
    features: tuple[str, ...] = ()
    """Of a CPU: `clang` where kernels may use Clang's builtins, then `avx2`, `avx512`, `avx512vnni`,
    `avx512vbmi`, `x86_linux`, `amd` for cores whose gathers are slow, and NO_SPARE_THREADS. Of a GPU
    under OpenCL: `integer_dot`, and `dp4a` if that is NVIDIA's."""
    runtime: str = ""
    """The driver's name and version."""
    address: tuple[int, ...] = ()
    """How its driver finds it: a CUDA ordinal, or an OpenCL platform and device."""
    unified_memory: bool = False
    """Of a GPU: its memory is the host's, so it shares the CPU's capacity and bandwidth."""
    watchdog: bool = False
    """Of a GPU: its driver ends a kernel that runs for seconds."""
    free_bytes: int | None = field(default=None, compare=False)
    """What other programs leave of its memory, where that is known."""
    host_bytes: int = field(default=0, compare=False)
    """The RAM that its host can spare, without swapping."""
    identity: str = ""
    """Of a GPU: its UUID or its PCI address, which stays the same when another GPU comes or goes."""

    @property
    def runs_kernels(self) -> bool:
        """False for the reference driver, which runs each op's NumPy reference instead."""
        return self.driver != "reference"

    @property
    def can_fence(self) -> bool:
        """Whether a running kernel can wait for a peer's writes to shared memory."""
        return self.driver == "cuda" or "clang" in self.features

    @property
    def has_device_addresses(self) -> bool:
        """Whether a buffer is a plain address, so that other processes' GPUs may map it."""
        return self.driver == "cuda"

    @property
    def partitions_units(self) -> bool:
        """Whether each slice of this GPU gets compute units of its own."""
        return self.driver == "cuda"

    @property
    def has_graphs(self) -> bool:
        """Whether the device replays a whole batch with no launch from the host for each kernel."""
        return self.driver == "cuda"

    @property
    def reads_host_memory(self) -> bool:
        """Whether kernels can read pinned host memory in place."""
        return self.driver == "cuda" or "clang" in self.features

    @property
    def reports_free_memory(self) -> bool:
        return self.driver == "cuda"

    @property
    def runs_portable_kernels(self) -> bool:
        """Whether its compiler takes the kernels that need only OpenCL 1.2."""
        return self.driver == "opencl"

    @property
    def tile_unit_bytes(self) -> int:
        """How finely weight rows are interleaved: a vector lane, a thread's widest load, or not at all."""
        if not self.runs_kernels:
            return 0
        return 4 if self.kind == "cpu" else 16

    @property
    def has_integer_dot(self) -> bool:
        """Whether a GPU multiplies four bytes in one instruction."""
        return self.sm > 0 or "integer_dot" in self.features

    @property
    def is_hopper(self) -> bool:
        """Whether kernels may use Hopper's bulk copies and warpgroup multiplies."""
        return self.sm == 90 and self.driver == "cuda"

    def group_size(self, on_gpu: int) -> int:
        """A CPU core runs a work-group as a loop, so there one work-item does all of a group's work."""
        return 1 if self.kind == "cpu" else min(on_gpu, 1 << (self.max_group_size.bit_length() - 1))


@dataclass(frozen=True)
class Survey:
    """The devices that were found."""

    devices: tuple[Device, ...]
    problems: tuple[str, ...] = ()
    """A sentence for each thing that is present and unusable, with its remedy."""

    def require_device(self, purpose: str = "") -> None:
        if not self.devices:
            raise InputError(" ".join((f"This machine has no usable device{purpose}.", *self.problems)))
