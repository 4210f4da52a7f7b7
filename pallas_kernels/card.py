"""The limits of an NVIDIA card that decide which kernels and tiles it gets."""

from typing import NamedTuple

import jax

from lcattn.distributed import default_device

_KIB = 1024

# A multiprocessor's shared memory. Cards that are not listed have the least.
_SHARED_KIB = {(8, 0): 164, (8, 7): 164, (9, 0): 228, (10, 0): 228, (10, 3): 228, (11, 0): 228}
_LEAST_SHARED_KIB = 100
_RESERVED_PER_BLOCK = _KIB  # CUDA's own

_MULTIPROCESSORS = 132  # H100 SXM and H200; for programs that are traced with no GPU.

stand_in = jax.make_user_context(default_value=None)
"""A card whose kernels are built in place of the device's own."""


class Card(NamedTuple):
    """A compute capability."""

    major: int
    minor: int

    @classmethod
    def of(cls, device: jax.Device | None) -> "Card | None":
        """None if it is no NVIDIA GPU. With no device, Pallas builds for Hopper."""
        if stand_in.value is not None:
            return stand_in.value
        capability = "9.0" if device is None else str(getattr(device, "compute_capability", ""))
        return cls.parse(capability) if capability[:1].isdigit() else None

    @classmethod
    def parse(cls, capability: str) -> "Card":
        return cls(*map(int, capability.split(".")))

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @property
    def has_wgmma(self) -> bool:
        return self.major == 9

    @property
    def has_tma(self) -> bool:
        return self.major >= 9

    @property
    def has_fp8(self) -> bool:
        return self >= (8, 9)

    def shared_bytes(self, num_blocks: int = 1) -> int:
        """The shared memory that each block gets when that many share a multiprocessor."""
        total = _SHARED_KIB.get(self, _LEAST_SHARED_KIB) * _KIB
        return total // num_blocks - _RESERVED_PER_BLOCK


def multiprocessors(device: jax.Device | None = None) -> int:
    return getattr(device or default_device(), "core_count", _MULTIPROCESSORS)
