"""The limits of NVIDIA's architectures, for GPUs whose driver is absent or does not tell them."""

SHARED_KIB = {70: 96, 72: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227}
SHARED_KIB |= {100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
"""The most shared memory that a block may ask for, by compute capability (CUDA Programming Guide)."""
DATA_CENTRE = (70, 80, 90, 100, 103)
"""The compute capabilities of data-centre cards, which most often have NVLink."""


def shared_bytes(sm: int) -> int:
    """Any GPU gives a block 48 KiB, and every one since Ampere at least 99."""
    return SHARED_KIB.get(sm, 99 if sm > 80 else 48) << 10
