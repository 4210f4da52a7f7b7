"""Chooses between the Pallas kernels and XLA."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from lcattn.attn.backends import pallas
from lcattn.attn.backends.pallas import HOPPER, PortableBackend
from lcattn.attn.backends.protocol import Backend
from lcattn.attn.backends.xla import XLA
from lcattn.distributed import default_device
from lcattn.pallas_kernels.card import Card
from lcattn.pallas_kernels.primitives.layouts import interpreting

NAMES = ("auto", HOPPER.name, PortableBackend.name, XLA.name)


class BackendChoice(NamedTuple):
    """A back end, "pallas", "pallas-portable" or "xla", and why it is the one."""

    name: str
    reason: str


class Chosen(NamedTuple):
    backend: Backend
    reason: str

    @property
    def choice(self) -> BackendChoice:
        return BackendChoice(self.backend.name, self.reason)


def choose_backend(dtype: DTypeLike, head_dim: int, backend: str = "auto") -> BackendChoice:
    """Says which back end attention gets on the default device.

    Raises NotImplementedError if kernels are asked for by name and cannot serve.
    """
    return resolve(backend, dtype, head_dim, default_device()).choice


def resolve(
    backend: str,
    dtype: DTypeLike,
    head_dim: int,
    device: jax.Device,
    *,
    traced: bool = False,
    latent_dim: int = 0,
) -> Chosen:
    """Applies a request for `backend`. A traced program may be meant for a GPU elsewhere."""
    if backend not in NAMES:
        raise ValueError(f"backend={backend!r} must be one of {', '.join(map(repr, NAMES))}")
    if backend == XLA.name:
        return Chosen(XLA, "asked for by name")
    by_name = backend != "auto"
    elsewhere = by_name and device.platform == "cpu" and (traced or interpreting())
    card = Card.of(None if elsewhere else device)
    if obstacle := pallas.obstacle(card, device, dtype, head_dim, latent_dim):
        if by_name:
            raise NotImplementedError(
                f"backend={backend!r}: {obstacle}; use backend='xla' or 'auto'"
            )
        return Chosen(XLA, obstacle)
    assert card is not None
    heads = f"{jnp.dtype(dtype)} heads of {head_dim}"
    if card.has_wgmma and backend != PortableBackend.name:
        return Chosen(HOPPER, f"{heads} on a Hopper GPU")
    copies = "TMA" if card.has_tma else "cp.async"
    return Chosen(PortableBackend(card), f"{heads} on compute capability {card}, with {copies}")


def for_arrays(backend: str, arrays: Sequence[jax.Array], head_dim: int = 0) -> Backend:
    """The back end for the device, type and, unless it is given, largest head size of `arrays`."""
    traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
    device = default_device() if traced else next(iter(arrays[0].devices()))
    head_dim = head_dim or max(x.shape[-1] for x in arrays)
    chosen = resolve(backend, arrays[0].dtype, head_dim, device, traced=traced)
    warn_if_slow(backend, chosen, device)
    return chosen.backend


def warn_if_slow(backend: str, chosen: Chosen, device: jax.Device) -> None:
    """On a GPU the user expects the kernels, so "auto" does not pass them over in silence."""
    if backend == "auto" and chosen.backend is XLA and device.platform == "gpu":
        message = f"lcattn is using its slower XLA back end: {chosen.reason}"
        warnings.warn(f"{message}. Pass backend='xla' to accept that.", stacklevel=4)


def for_planning(name: str, dtype: DTypeLike, head_dim: int, latent_dim: int) -> Chosen:
    """The kernels wherever they could serve on a GPU, since they may pad the heads in the cache."""
    has_kernels = name != "xla" and not pallas.unsupported(dtype, head_dim, latent_dim)
    return Chosen(pallas.HOPPER if has_kernels else XLA, "for planning")
