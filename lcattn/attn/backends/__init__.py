"""Chooses between the Pallas kernels and XLA."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from lcattn.attn.backends.hopper import HOPPER
from lcattn.attn.backends.protocol import Backend
from lcattn.attn.backends.xla import XLA
from lcattn.distributed import default_device
from lcattn.pallas_kernels.hopper.primitives import interpreting

BACKENDS: dict[str, Backend] = {HOPPER.name: HOPPER, XLA.name: XLA}


class BackendChoice(NamedTuple):
    """A back end, "pallas" or "xla", and why it is the one."""

    name: str
    reason: str


def choose_backend(dtype: DTypeLike, head_dim: int, backend: str = "auto") -> BackendChoice:
    """Says which back end attention gets on the default device.

    Raises NotImplementedError if "pallas" is asked for by name and cannot serve.
    """
    return resolve(backend, dtype, head_dim, default_device())


def resolve(
    backend: str, dtype: DTypeLike, head_dim: int, device: jax.Device, *, traced: bool = False
) -> BackendChoice:
    """Applies a request for `backend`. A traced program may be meant for a GPU elsewhere."""
    if backend not in ("auto", *BACKENDS):
        raise ValueError(f"backend={backend!r} must be 'auto', 'pallas' or 'xla'")
    if backend == XLA.name:
        return BackendChoice(XLA.name, "asked for by name")
    by_name = backend != "auto"
    elsewhere = by_name and device.platform == "cpu" and (traced or interpreting())
    obstacle = HOPPER.obstacle(None if elsewhere else device, dtype, head_dim)
    if obstacle is None:
        reason = f"{jnp.dtype(dtype)} heads of {head_dim} on a Hopper GPU"
        return BackendChoice(HOPPER.name, reason)
    if by_name:
        raise NotImplementedError(f"backend={backend!r}: {obstacle}; use backend='xla' or 'auto'")
    return BackendChoice(XLA.name, obstacle)


def for_arrays(backend: str, arrays: Sequence[jax.Array]) -> Backend:
    """The back end for the device, type and head size of `arrays`."""
    traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
    device = default_device() if traced else next(iter(arrays[0].devices()))
    choice = resolve(backend, arrays[0].dtype, arrays[0].shape[-1], device, traced=traced)
    warn_if_slow(backend, choice, device)
    return BACKENDS[choice.name]


def warn_if_slow(backend: str, choice: BackendChoice, device: jax.Device) -> None:
    """On a GPU the user expects the kernels, so "auto" does not pass them over in silence."""
    if backend == "auto" and choice.name == XLA.name and device.platform == "gpu":
        message = f"lcattn is using its slower XLA back end: {choice.reason}"
        warnings.warn(f"{message}. Pass backend='xla' to accept that.", stacklevel=4)
