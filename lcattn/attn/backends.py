"""Chooses between the Pallas kernels and XLA."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from lcattn.pallas_kernels.hopper import primitives


class BackendChoice(NamedTuple):
    """A back end, "pallas" or "xla", and why it is the one."""

    name: str
    reason: str


def choose_backend(dtype: DTypeLike, head_dim: int, backend: str = "auto") -> BackendChoice:
    """Says which back end attention gets on the default device.

    Raises NotImplementedError if "pallas" is asked for by name and cannot serve.
    """
    return resolve(backend, dtype, head_dim, default_device())


def default_device() -> jax.Device:
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def resolve(
    backend: str, dtype: DTypeLike, head_dim: int, device: jax.Device, *, traced: bool = False
) -> BackendChoice:
    """Applies a request for `backend`. A traced program may be meant for a GPU elsewhere."""
    if backend not in ("auto", "pallas", "xla"):
        raise ValueError(f"backend={backend!r} must be 'auto', 'pallas' or 'xla'")
    if backend == "xla":
        return BackendChoice("xla", "asked for by name")
    elsewhere = (
        backend == "pallas" and device.platform == "cpu" and (traced or primitives.interpreting())
    )
    if not elsewhere and not str(getattr(device, "compute_capability", "")).startswith("9."):
        obstacle = f"the kernels need a Hopper GPU (H100, H200), not {device.device_kind}"
    elif jnp.dtype(dtype) not in primitives.DTYPES:
        obstacle = f"the kernels take bfloat16 or float16, not {jnp.dtype(dtype)}"
    elif head_dim not in primitives.HEAD_DIMS:
        obstacle = f"the kernels take head sizes 64 and 128, not {head_dim}"
    else:
        return BackendChoice("pallas", f"{jnp.dtype(dtype)} heads of {head_dim} on a Hopper GPU")
    if backend == "pallas":
        raise NotImplementedError(f"backend='pallas': {obstacle}; use backend='xla' or 'auto'")
    return BackendChoice("xla", obstacle)


def for_arrays(backend: str, arrays: Sequence[jax.Array]) -> str:
    """The back end for the device, type and head size of `arrays`."""
    traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
    device = default_device() if traced else next(iter(arrays[0].devices()))
    choice = resolve(backend, arrays[0].dtype, arrays[0].shape[-1], device, traced=traced)
    warn_if_slow(backend, choice, device)
    return choice.name


def warn_if_slow(backend: str, choice: BackendChoice, device: jax.Device) -> None:
    """On a GPU the user expects the kernels, so "auto" does not pass them over in silence."""
    if backend == "auto" and choice.name == "xla" and device.platform == "gpu":
        message = f"lcattn is using its slower XLA back end: {choice.reason}"
        warnings.warn(f"{message}. Pass backend='xla' to accept that.", stacklevel=4)
