"""Every op's cases, and the variants of a device that they run on."""

from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module

from rowsplit.device import Device
from rowsplit.ops.common.case import Case
from rowsplit.ops.registry import OPS


def all_cases() -> list[Case]:
    return [case for op in OPS for case in import_module(f"rowsplit.ops.{op}.cases").CASES]


def variants(device: Device) -> dict[str, Device]:
    """The device as it is, first, and then with fewer and fewer abilities, which select other kernels."""
    return dict(_variants(device))


def _variants(device: Device) -> Iterator[tuple[str, Device]]:
    if not device.runs_kernels:
        yield "reference", device
    elif device.kind == "cpu":
        for feature in ("avx512vbmi", "avx512vnni", "avx512", "avx2"):
            if feature in device.features:
                yield feature, device
                device = replace(device, features=tuple(name for name in device.features if name != feature))
        yield "vector", device
        # The kernels of AMD's and Intel's GPUs, under the least that such a GPU may offer.
        yield "portable", replace(device, kind="gpu", max_group_size=64, local_bytes=32 << 10)
    else:
        if device.sm:
            yield f"sm_{device.sm}", device
        if device.is_hopper:
            yield "sm_86", replace(device, sm=86, local_bytes=99 << 10)
        if device.sm >= 80:
            yield "sm_75", replace(device, sm=75, local_bytes=48 << 10)
        if device.runs_portable_kernels:
            # NVIDIA's dp4a stands in for the integer dot product of other makers' GPUs.
            features = (*device.features, *("integer_dot", "dp4a") * bool(device.sm))
            local_bytes = min(device.local_bytes, 48 << 10)
            yield "portable", replace(device, sm=0, local_bytes=local_bytes, features=features)
