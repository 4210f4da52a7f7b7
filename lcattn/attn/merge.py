"""`merge_states`: joins attention over disjoint sets of keys."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from lcattn.attn import backends
from lcattn.attn.backends.protocol import Backend
from lcattn.attn.backends.xla import XLA
from lcattn.attn.parallel import shard_map_rules
from lcattn.checks import as_array, check_dtypes
from lcattn.pallas_kernels.plan import State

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
    sharding = shard_map_rules.sharding_of(arrays[0])
    chosen = XLA if backend == "auto" and sharding else backends.for_arrays(backend, arrays)
    if chosen is XLA or not arrays[0].size:
        # XLA's merge is elementwise, so it follows any sharding without being told which.
        return _merge(arrays, logs, XLA, None)
    return _merge(arrays, logs, chosen, sharding)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _merge(outs: _Arrays, lses: _Arrays, backend: Backend, sharding: NamedSharding | None) -> State:
    lses = [lse.astype(jnp.float32) for lse in lses]
    if sharding is None:
        return backend.merge(outs, lses)
    spec = jax.P(*tuple(sharding.spec)[: lses[0].ndim])
    return shard_map_rules.on_mesh(sharding.mesh, backend.merge, (spec, spec), spec)(outs, lses)
