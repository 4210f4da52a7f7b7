"""The backward pass: XLA walks the forward pass's plan again, recomputing each tile's weights."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.attn.backends.xla.forward import QueryTile, Tile, einsum
from lcattn.pallas_kernels.attention.backward.operands import live_rows
from lcattn.pallas_kernels.plan import NO_SCORE, Differentiated, PagedKV, State, TilePlan
from lcattn.pallas_kernels.scores import Scoring
from lcattn.shapes import pad_axis, round_up


def backward(
    inputs: Differentiated,
    kv: PagedKV,
    plan: TilePlan,
    scoring: Scoring,
    state: State,
    cotangents: State,
) -> Differentiated:
    live, q, d_out, d_lse = live_rows(inputs.q, state, cotangents)
    q_len, dtype = d_out.shape[1], d_out.dtype
    size = round_up(q_len, plan.block_q)
    q, d_out = pad_axis(q, 2, size), pad_axis(d_out[None], 2, size)
    per_row = pad_axis(jnp.stack([live, d_lse], -1)[None], 2, size)
    grid = plan.key_runs.shape[:3]

    def one_query_tile(item: jax.Array, grads: Differentiated) -> Differentiated:
        here = jnp.unravel_index(item, grid)
        walk = QueryTile(q, kv, plan, here, here[2] * plan.block_q)
        d_rows, (is_live, row_d_lse) = walk.read(d_out), jnp.split(walk.read(per_row), 2, -1)
        row_max, row_sum = _softmax_totals(walk, is_live.shape, scoring)
        share = jnp.where(is_live > 0, 1 / row_sum, 0)

        def visit(grads: Differentiated, tile: Tile) -> Differentiated:
            scores, times_slope = scoring.with_slope(tile.products(), walk.rules(tile))
            weights = jnp.exp((scores - row_max) * scoring.unit) * share
            d_weights = einsum("ktd,skd->kts", d_rows, tile.v)
            d_scores = weights * (d_weights + row_d_lse)
            if any(x is not None for x in grads.tables):
                grads = grads._replace(tables=_add_to_tables(walk, tile, scoring, d_scores, grads))
            d_scores = (times_slope(d_scores) * scoring.scale).astype(dtype)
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
    return jax.tree.map(lambda d, x: d.astype(x.dtype), grads, inputs)


def _add_to_tables(
    walk: QueryTile, tile: Tile, scoring: Scoring, d_scores: jax.Array, grads: Differentiated
) -> tuple[jax.Array | None, ...]:
    assert walk.plan.mods.score is not None
    entries = walk.entries(walk.plan.mods.score, tile)
    _, back = jax.vjp(lambda *xs: scoring.scores(tile.products(), walk.rules(tile, xs)), *entries)
    return tuple(
        None if total is None else total.at[walk.index_into(total, tile)].add(part)
        for total, part in zip(grads.tables, back(d_scores), strict=True)
    )


def _softmax_totals(walk: QueryTile, shape: tuple[int, ...], scoring: Scoring) -> State:
    """Each row's largest score, and the sum of its weights relative to that.

    The lse cannot stand in for these: at very large scores, its rounding error is larger than 1.
    """

    def visit(state: State, tile: Tile) -> State:
        scores = scoring.scores(tile.products(), walk.rules(tile))
        row_max = jnp.maximum(state[0], scores.max(-1, keepdims=True))
        added = jnp.exp((scores - row_max) * scoring.unit).sum(-1, keepdims=True)
        return row_max, state[1] * jnp.exp((state[0] - row_max) * scoring.unit) + added

    empty = jnp.full(shape, NO_SCORE, jnp.float32), jnp.zeros(shape, jnp.float32)
    return walk.run(empty, visit)


def with_gradient_of(plain: Callable[..., Any], fast: Callable[..., Any], *arguments: Any) -> Any:
    """`fast(*arguments)`, which stands for `plain(*arguments)` and is differentiated as that."""
    function = jax.custom_vjp(fast)
    function.defvjp(
        lambda *arguments: (fast(*arguments), arguments),
        lambda arguments, cotangent: jax.vjp(plain, *arguments)[1](cotangent),
    )
    return function(*arguments)
