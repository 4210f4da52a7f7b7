"""Rounds a prefill's queries, keys and values to fp8.

As for the fp8 cache, queries and keys are first mixed, and keys lose their centre. Its product with
a query is kept exact. Scales are powers of two, one for each head of a sequence.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from lcattn.attn.positions.rope import mix
from lcattn.fp8 import FP8, FP8_MAX, to_fp8
from lcattn.pallas_kernels.plan import Fp8Operands, PagedKV, TilePlan
from lcattn.shapes import row_major


def rounded(q: jax.Array, kv: PagedKV, plan: TilePlan) -> Fp8Operands:
    """For q [R, B, T, H, D]. What an fp8 cache holds is taken as it is."""
    keys, group_size = jnp.arange(kv.capacity), q.shape[3] // kv.k.shape[1]
    slots = kv.slots(jnp.arange(len(kv.lens))[:, None], keys)
    is_key = (keys < kv.lens[:, None])[..., None, None]
    k, v = (row_major(jnp.where(is_key, x[slots], 0)) for x in (kv.k, kv.v))
    q = jnp.where((jnp.arange(q.shape[2]) < plan.q_lens[:, None])[..., None, None], q, 0)
    columns: Any = plan.columns

    def by_query_head(x: jax.Array) -> jax.Array:
        return x.repeat(group_size, axis=1)

    if kv.centres is None:
        centres = k.sum(1, jnp.float32) / jnp.maximum(kv.lens, 1)[:, None, None]
        shifts = _products(q, by_query_head(centres))
        q, k = mix(q), mix(jnp.where(is_key, k - centres[:, None], 0).astype(k.dtype))
        key_scales, value_scales = _scales(k, (1, 3)), _scales(v, (1, 3))
        k, v = (_over(x, y[:, None, :, None]) for x, y in ((k, key_scales), (v, value_scales)))
        key_scales, value_scales = by_query_head(key_scales), by_query_head(value_scales)
        if columns is not None:
            centred = mix((columns.k - by_query_head(centres)[:, :, None]).astype(q.dtype))
            pairs = ((centred, key_scales), (columns.v, value_scales))
            own_k, own_v = (_over(x, scales[..., None, None]) for x, scales in pairs)
            columns = dataclasses.replace(columns, k=own_k, v=own_v)
    else:
        shifts = _products(q, by_query_head(kv.centres[None].repeat(len(k), 0)))
        key_scales = value_scales = jnp.ones((len(k), q.shape[3]))
        k, v = k.view(FP8), v.view(FP8)
        if columns is not None:
            columns = dataclasses.replace(columns, k=columns.k.view(FP8), v=columns.v.view(FP8))
    query_scales = _scales(q, (0, 2, 4))
    return Fp8Operands(
        q=_over(q, query_scales[:, None, :, None]),
        k=k,
        v=v,
        plan=dataclasses.replace(plan, columns=columns),
        factors=query_scales * key_scales,
        shifts=shifts,
        value_scales=value_scales,
    )


def _products(q: jax.Array, centres: jax.Array) -> jax.Array:
    """[R, B, H, T], for centres [B, H, D]."""
    return (q * centres[:, None].astype(jnp.float32)).sum(4).swapaxes(2, 3)


def _scales(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    _, exponent = jnp.frexp(jnp.abs(x).max(axes).astype(jnp.float32) / FP8_MAX)
    return jnp.ldexp(jnp.float32(1), exponent.clip(-40))


def _over(x: jax.Array, scales: jax.Array) -> jax.Array:
    return to_fp8(x.astype(jnp.float32) / scales)
