"""`merge_states`: joins attention over disjoint sets of keys."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from lcattn.attn import backends, spread, xla
from lcattn.checks import as_array, check_dtypes
from lcattn.pallas_kernels.hopper import merge as kernel

type _Arrays = list[jax.Array]


def merge_states(
    outs: Sequence[ArrayLike], lses: Sequence[ArrayLike], *, backend: str = "auto"
) -> tuple[jax.Array, jax.Array]:
    """Joins attention over disjoint sets of keys into attention over their union.

    Each of `outs` is [..., D] and each of `lses` is [...]. An lse of either infinity marks an empty
    state, whose out is ignored. If all are empty the result is `(0, -inf)`.
    """
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(f"got {len(outs)} outs and {len(lses)} lses; give one or more pairs")
    arrays, logs = list(map(as_array, outs)), list(map(as_array, lses))
    check_dtypes({f"outs[{n}]": out for n, out in enumerate(arrays)})
    shape = arrays[0].shape
    for n, (out, lse) in enumerate(zip(arrays, logs, strict=True)):
        if not shape or out.shape != shape or lse.shape != shape[:-1]:
            raise ValueError(
                f"state {n} has out {list(out.shape)} and lse {list(lse.shape)}; every out must be "
                f"{list(shape)} like the first, and every lse that without its last axis"
            )
    sharding = spread.sharding_of(arrays[0])
    # XLA's merge is elementwise, so it follows any sharding without being told which.
    backend = "xla" if backend == "auto" and sharding else backends.for_arrays(backend, arrays)
    return _merge(arrays, logs, backend, sharding)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _merge(outs: _Arrays, lses: _Arrays, backend: str, sharding: NamedSharding | None) -> xla.State:
    lses = [lse.astype(jnp.float32) for lse in lses]
    if backend == "xla" or not outs[0].size:
        return _with_xla(outs, lses)
    if sharding is None:
        return _with_kernel(outs, lses)
    spec = jax.P(*tuple(sharding.spec)[: lses[0].ndim])
    return spread.on_mesh(sharding.mesh, _with_kernel, (spec, spec), spec)(outs, lses)


def _with_xla(outs: _Arrays, lses: _Arrays) -> xla.State:
    out, lse = xla.merge(jnp.stack(outs), jnp.stack(lses))
    return out.astype(outs[0].dtype), lse


@jax.custom_vjp
def _with_kernel(outs: _Arrays, lses: _Arrays) -> xla.State:
    shape = outs[0].shape
    out, lse = kernel.merge([x.reshape(-1, shape[-1]) for x in outs], [x.ravel() for x in lses])
    return out.reshape(shape), lse.reshape(shape[:-1])


_with_kernel.defvjp(
    lambda *states: (_with_kernel(*states), states),
    lambda states, cotangents: jax.vjp(_with_xla, *states)[1](cotangents),
)
