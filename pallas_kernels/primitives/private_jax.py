"""Every private name of JAX that the kernels lean on. CI tries the oldest and the newest JAX."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu

from lcattn.pallas_kernels import card
from lcattn.pallas_kernels.card import Card


def relabelled(x: Any, layout: Any) -> Any:
    """The registers of a Mosaic array as they stand, under another layout."""
    with _explained("a FragmentedArray's registers"):
        registers = x.registers.reshape(layout.registers_shape(x.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)


def lane_of_registers(x: Any, lane: int, layout: Any) -> Any:
    """One number of the vector in each register of a Mosaic matrix, as a value for each row."""
    with _explained("a FragmentedArray's registers"):
        pick = np.frompyfunc(lambda v: mgpu.utils.vector_slice(v, slice(lane, lane + 1)), 1, 1)
        registers = pick(x.registers).reshape(layout.registers_shape(x.shape[:1]))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)


def with_joined_registers(x: Any, layout: Any) -> Any:
    """Joins each register of a Mosaic matrix with the one 8 columns on, and moves nothing."""
    with _explained("a FragmentedArray's registers"):
        join = np.frompyfunc(lambda *pair: mgpu.utils.vector_concat(pair), 2, 1)
        registers = join(x.registers[:, ::2], x.registers[:, 1::2])
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)


def with_whole_registers(x: Any, function: Callable[[Any], Any], element: Any) -> Any:
    """Maps each register of a 16-bit Mosaic array as one int32, to two numbers of a new type."""
    with _explained("a FragmentedArray's registers"):
        ir = mgpu.utils.ir
        whole, pair = ir.IntegerType.get_signless(32), ir.VectorType.get((2,), element)

        def mapped(register: Any) -> Any:
            x = mgpu.FragmentedArray.splat(mgpu.utils.bitcast(register, whole), (), is_signed=False)
            return mgpu.utils.bitcast(function(x).registers.item(), pair)

        registers = np.frompyfunc(mapped, 1, 1)(x.registers)
        return mgpu.FragmentedArray(_registers=registers, _layout=x.layout, _is_signed=None)


@contextlib.contextmanager
def standing_in_for(other: Card) -> Iterator[None]:
    """Gives this device the kernels and tiles of `other`, and so tests Ampere's on a Hopper card.

    The hardware has cp.async whatever its age, but Pallas takes TMA wherever it sees it.
    """
    with _explained("Pallas's choice between cp.async and TMA"):
        from jax._src.pallas.mosaic_gpu import primitives

        arch = mgpu.utils.Arch(other.major, other.minor)
        utils = _copy_of(primitives.mgpu.utils, get_arch=lambda: arch)
        mosaic = _copy_of(primitives.mgpu, utils=utils)
    with _within_limits_of(other), _replaced(primitives, "mgpu", mosaic):
        yield


@contextlib.contextmanager
def compiling_for(other: Card) -> Iterator[None]:
    """Makes Mosaic emit code for `other`, on a machine that need have no GPU."""
    with _within_limits_of(other), _replaced(mgpu.utils, "_infer_arch", lambda: tuple(other)):
        yield


@contextlib.contextmanager
def _within_limits_of(other: Card) -> Iterator[None]:
    with card.stand_in(other), _replaced(mgpu.core, "_SMEM_SIZE_BOUND", other.shared_bytes()):
        yield


def _copy_of(module: types.ModuleType, **changes: Any) -> types.SimpleNamespace:
    return types.SimpleNamespace(**vars(module) | changes)


@contextlib.contextmanager
def _replaced(module: types.ModuleType, name: str, value: Any) -> Iterator[None]:
    with _explained(f"{module.__name__}.{name}"):
        original = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        raise NotImplementedError(
            f"the portable kernels rely on {what}, which JAX {jax.__version__} has changed; "
            "install JAX 0.11.2 to 0.12.1, or use backend='xla'"
        ) from error
