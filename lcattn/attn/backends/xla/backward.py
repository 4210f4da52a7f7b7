"""The backward pass: XLA walks the forward pass's plan again, recomputing each tile's weights."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.attn.backends.xla.forward import einsum
from lcattn.attn.backends.xla.walk import QueryTile, Tile
from lcattn.pallas_kernels.plan import Differentiated, PagedKV, State, TilePlan
from lcattn.shapes import pad_axis, round_up


def backward(
    inputs: Differentiated,
    kv: PagedKV,
    plan: TilePlan,
    scale: float,
    state: State,
    cotangents: State,
) -> Differentiated:
    out, lse = state
    q_len, dtype = out.shape[1], out.dtype
    # An empty row passes nothing back, whatever its query and its cotangents hold.
    live = lse != -jnp.inf
    q = jnp.where(live[..., None], inputs.q, 0)
    d_out = jnp.where(live[..., None], cotangents[0], 0)
    d_lse = jnp.where(live, cotangents[1], 0) - einsum("bthd,bthd->bth", d_out, out)
    # An lse of +inf gives every key a weight of zero.
    lse = jnp.where(live, lse, jnp.inf)
    size = round_up(q_len, plan.block_q)
    q, d_out = pad_axis(q, 2, size), pad_axis(d_out[None], 2, size)
    per_row = pad_axis(jnp.stack([lse, d_lse], -1)[None], 2, size)
    grid = plan.segments.shape[:3]

    def one_query_tile(item: jax.Array, grads: Differentiated) -> Differentiated:
        here = jnp.unravel_index(item, grid)
        walk = QueryTile(q, kv, plan, here, here[2] * plan.block_q)
        d_rows, (row_lse, row_d_lse) = walk.read(d_out), jnp.split(walk.read(per_row), 2, -1)

        def visit(grads: Differentiated, tile: Tile) -> Differentiated:
            weights = jnp.exp(einsum("ktd,skd->kts", tile.q, tile.k) * scale - row_lse)
            weights = jnp.where(tile.mask, weights, 0)
            d_weights = einsum("ktd,skd->kts", d_rows, tile.v)
            d_scores = (weights * (d_weights + row_d_lse) * scale).astype(dtype)
            d_k = einsum("kts,ktd->skd", d_scores, tile.q)
            d_v = einsum("kts,ktd->skd", weights.astype(dtype), d_rows)
            name = "gathered" if tile.gathered else "paged"
            sums = tuple(
                total.at[tile.at].add(part if walk.all_heads else part[:, 0])
                for total, part in zip(getattr(grads, name), (d_k, d_v), strict=True)
            )
            d_q = walk.add(grads.q, einsum("kts,skd->ktd", d_scores, tile.k), tile.rotation)
            return grads._replace(q=d_q, **{name: sums})

        return walk.run(grads, visit)

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), inputs._replace(q=q))
    grads = lax.fori_loop(0, math.prod(grid), one_query_tile, zeros)
    grads = grads._replace(q=grads.q[:, :, :q_len])
    return jax.tree.map(lambda x: x.astype(dtype), grads)
