"""What is known of a device without opening it. Kernels are chosen from this and from shapes alone."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, Self


@dataclass(frozen=True)
class Device:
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
    """Of a CPU: `clang` where kernels may use Clang's builtins, then `avx2`, `avx512vnni`, `x86_linux`."""
    runtime: str = ""
    """The driver's name and version."""
    address: tuple[int, ...] = ()
    """How its driver finds it: a CUDA ordinal, or an OpenCL platform and device."""

    @property
    def tile_unit_bytes(self) -> int:
        """How finely weight rows are interleaved: a vector lane, a thread's widest load, or not at all."""
        if self.driver == "reference":
            return 0
        return 4 if self.kind == "cpu" else 16

    @property
    def is_hopper(self) -> bool:
        """Whether kernels may use Hopper's bulk copies and warpgroup multiplies."""
        return self.sm == 90 and self.driver == "cuda"

    def group_size(self, on_gpu: int) -> int:
        """A CPU core runs a work-group as a loop, so there one work-item does all of a group's work."""
        return 1 if self.kind == "cpu" else min(on_gpu, 1 << (self.max_group_size.bit_length() - 1))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        frozen: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
        return cls(**frozen)
