"""Runs attention on each device's share of arrays that are sharded by batch, token or head."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from lcattn.attn.parallel.context_parallel import CONTEXT_AXIS

HEAD_AXIS = "model"

TOKEN_ALIGNMENT = 128
"""Each device's run of tokens is a multiple of this, so that patterns keep their blocks."""


class ArraySharding(NamedTuple):
    """The mesh axes that the sequences, their tokens and the query heads are split over."""

    mesh: Mesh | AbstractMesh
    batch: tuple[str, ...]
    heads: tuple[str, ...]
    tokens: tuple[str, ...] = ()


def sharding_of(x: jax.Array) -> NamedSharding | None:
    """How `x` lies on a mesh, if that matters. Inside `shard_map` it is already local."""
    sharding = jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else x.sharding
    if not isinstance(sharding, NamedSharding) or sharding.mesh.manual_axes:
        return None
    # A kernel cannot index an array whose type names an axis, even one of a single device.
    is_typed = sharding.mesh.explicit_axes and any(sharding.spec)
    return sharding if sharding.mesh.size > 1 or is_typed else None


def array_sharding(q: jax.Array, k: jax.Array) -> ArraySharding | None:
    if isinstance(q, jax.core.Tracer) and jax.typeof(q).manual_axis_type.varying:
        raise ValueError(
            "attention was called inside a shard_map that checks varying axes; give that "
            "shard_map check_vma=False, or pass the sharded arrays to attention directly"
        )
    if (sharding := sharding_of(q)) is None:
        return None
    mesh = sharding.mesh
    if isinstance(q, jax.core.Tracer) and not mesh.explicit_axes:
        return _by_axis_names(mesh, q, k)
    batch, tokens, heads, features = (
        () if axes is None else (axes,) if isinstance(axes, str) else tuple(axes)
        for axes in (*sharding.spec, *[None] * (4 - len(sharding.spec)))
    )
    if _size(mesh, features) > 1:
        raise ValueError(
            f"q is sharded as {sharding.spec}, but only its batch, token and head axes may be "
            "split; shard it as P(None, None, axis)"
        )
    if (count := _size(mesh, tokens)) == 1:
        return ArraySharding(mesh, batch, heads)
    if not _can_split_tokens(q, k, count):
        raise ValueError(
            f"{q.shape[1]:,} queries and {k.shape[1]:,} keys are split over {count} devices, so "
            f"both must be multiples of {count * TOKEN_ALIGNMENT:,}; pad them, and give the real "
            "lengths as kv_lens and q_lens"
        )
    return ArraySharding(mesh, batch, heads, tokens)


def _by_axis_names(mesh: Mesh | AbstractMesh, q: jax.Array, k: jax.Array) -> ArraySharding:
    """Under `jit`, automatic axes do not say how they split an array.

    Any split gives the same result, and none would leave every device with all of the work.
    """
    count = mesh.shape.get(CONTEXT_AXIS, 1)
    tokens = (CONTEXT_AXIS,) if count > 1 and _can_split_tokens(q, k, count) else ()
    others = tuple(name for name in mesh.axis_names if name not in tokens)
    heads = (HEAD_AXIS,) if HEAD_AXIS in others else others[-1:]
    heads = heads if q.shape[2] % _size(mesh, heads) == 0 else ()
    batch = tuple(name for name in others if name not in heads)
    return ArraySharding(mesh, batch if q.shape[0] % _size(mesh, batch) == 0 else (), heads, tokens)


def _can_split_tokens(q: jax.Array, k: jax.Array, count: int) -> bool:
    return all(x.shape[1] and x.shape[1] % (count * TOKEN_ALIGNMENT) == 0 for x in (q, k))


def per_shard(
    sharded: ArraySharding | None, function: Callable[..., Any], arrays: tuple, whole: Any
) -> Any:
    """Calls `function(*arrays, whole)` on each device, for results shaped [B, T, H, ...].

    `arrays` is q, k, v, any that have a row for each sequence, and `heads`. Each device gets its
    share of them, with the global numbers of its query heads as `heads`.
    """
    if sharded is None:
        return function(*arrays, whole)
    q, k, v, *lens, _ = arrays
    num_shards, num_kv_heads = _size(sharded.mesh, sharded.heads), k.shape[2]
    group_size = q.shape[2] // num_kv_heads
    by_batch = jax.P(sharded.batch or None)
    by_token = jax.P(*by_batch, sharded.tokens or None)
    by_head = jax.P(*by_token, sharded.heads or None)
    kv_spec = by_head if num_kv_heads % num_shards == 0 else by_token

    def local(q: jax.Array, k: jax.Array, v: jax.Array, lens: list, whole: Any) -> Any:
        count = q.shape[2]
        heads = jnp.arange(count) + (lax.axis_index(sharded.heads) * count if sharded.heads else 0)
        if num_kv_heads % num_shards:
            mine = heads[:: math.gcd(count, group_size)] // group_size
            k, v = k[:, :, mine], v[:, :, mine]
        return function(q, k, v, *lens, heads, whole)

    specs = (by_head, kv_spec, kv_spec, by_batch, jax.P())
    return on_mesh(sharded.mesh, local, specs, by_head)(q, k, v, lens, whole)


def on_mesh(
    mesh: Mesh | AbstractMesh, function: Callable[..., Any], in_specs: tuple, out_specs: Any
) -> Callable[..., Any]:
    """`shard_map`, for a mesh with automatic or explicit axes."""
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )

    def resharded(*arguments: Any) -> Any:
        pairs = zip(arguments, in_specs, strict=True)
        return mapped(*(jax.sharding.reshard(x, NamedSharding(mesh, spec)) for x, spec in pairs))

    return resharded if mesh.explicit_axes else mapped


def _size(mesh: Mesh | AbstractMesh, axes: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)
