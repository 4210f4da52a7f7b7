"""How much of a card JAX takes, and how much it could."""

import ctypes
import math
import os

FRACTION_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")

_MAX_FRACTION = 0.97
_MIN_LEFT = 3 * 2**29
"""CUDA's context, its libraries and a desktop take as much of a small card as of a large one."""
_INTEGRATED = 18  # CUDA's attribute of a GPU that shares the host's memory
_INTEGRATED_FRACTION = 0.7


def current_fraction() -> float:
    """The share of a GPU that JAX was told to take."""
    return float(next(filter(None, map(os.environ.get, FRACTION_VARIABLES)), 0.75))


def full_fraction(card_bytes: float | None) -> float:
    """As much of a card as JAX can take while CUDA keeps enough for its own needs."""
    if card_bytes is None:
        return _MAX_FRACTION
    hundredths = math.floor(100 * (1 - _MIN_LEFT / card_bytes))
    return min(_MAX_FRACTION, max(hundredths / 100, 0.5))


def fraction_to_take() -> float:
    return min(fractions_of_cards(), default=_MAX_FRACTION)


def fractions_of_cards() -> list[float]:
    """The driver is asked, since JAX takes its share before it answers."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, size = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    is_integrated, fractions = ctypes.c_int(), []
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    for n in range(count.value):
        if driver.cuDeviceGet(ctypes.byref(device), n) == 0:
            driver.cuDeviceTotalMem_v2(ctypes.byref(size), device)
            driver.cuDeviceGetAttribute(ctypes.byref(is_integrated), _INTEGRATED, device)
            most = _INTEGRATED_FRACTION if is_integrated.value else _MAX_FRACTION
            fractions.append(min(full_fraction(size.value or None), most))
    return fractions
