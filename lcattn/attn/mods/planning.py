"""Brings a call's mods into its plans."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from lcattn.attn.mods import bounds
from lcattn.attn.mods.tracing import Traced
from lcattn.attn.planning import ranking
from lcattn.attn.planning.inputs import AttentionInputs
from lcattn.attn.planning.planner import Selection, TileList
from lcattn.pallas_kernels.mods import Mod, Mods
from lcattn.pallas_kernels.plan import TilePlan
from lcattn.shapes import UNBOUNDED

TILE = (bounds.KEYS, bounds.KEYS)
"""It leaves a kernel the registers for a mod's operands."""


def mods_of(inputs: AttentionInputs) -> Mods:
    """With tables for this device's sequences, heads and queries."""
    options, (batch, length, num_heads, _) = inputs.options, inputs.q.shape
    if not options.mods:
        return Mods()
    rows = None if inputs.part is None else inputs.part.first + jnp.arange(length)

    def all_or(own: jax.Array | None, count: int) -> jax.Array:
        return jnp.arange(count, dtype=jnp.int32) if own is None else own

    queries = all_or(rows, length)[None] if options.counts_rows else inputs.q_index
    indices = (
        all_or(inputs.sequences, batch)[:, None, None, None],
        all_or(inputs.heads, num_heads)[None, :, None, None],
        queries[:, None, :, None],
        all_or(None, inputs.kv.capacity)[None, None, None],
    )

    def own_part(x: jax.Array) -> jax.Array:
        for axis, own in enumerate((inputs.sequences, inputs.heads, rows)):
            x = x if own is None or x.shape[axis] == 1 else jnp.take(x, own, axis, mode="clip")
        return x

    def at_hand(traced: Traced | None) -> Mod | None:
        return None if traced is None else traced.at(indices, list(map(own_part, traced.dense)))

    return Mods(at_hand(options.score_mod), at_hand(options.mask_mod))


def without_empty_tiles(inputs: AttentionInputs, mods: Mods, selection: Selection) -> Selection:
    """Lists the tiles that the mask may not empty. A pattern's own list is cut at both ends."""
    if mods.mask is None:
        return selection
    (batch, q_len), tiles = inputs.q.shape[:2], selection.tiles
    block_q = TILE[0] if tiles is None else tiles.block_q
    _, is_live = bounds.by_tile(mods.mask, block_q, q_len, inputs.kv.capacity)
    count = is_live.shape[3]
    if tiles is None and q_len > 1:
        starts = jnp.minimum(ranking.true_indices(is_live, count), UNBOUNDED // TILE[1]) * TILE[1]
        starts = jnp.broadcast_to(starts, (batch, *starts.shape[1:]))
        return dataclasses.replace(selection, tiles=TileList(*TILE, starts))
    is_live = is_live.any(1, keepdims=True)
    lo, hi = is_live.argmax(3) * bounds.KEYS, (count - is_live[..., ::-1].argmax(3)) * bounds.KEYS
    bands = tuple(
        x._replace(first_key=jnp.maximum(x.first_key, lo), key_limit=jnp.minimum(x.key_limit, hi))
        for x in selection.bands
    )
    return dataclasses.replace(selection, bands=bands)


def with_mods(
    inputs: AttentionInputs, mods: Mods, selection: Selection, plan: TilePlan
) -> TilePlan:
    if mods.mask is not None:
        is_full, _ = bounds.by_tile(mods.mask, plan.block_q, inputs.q.shape[1], inputs.kv.capacity)
        mods = mods._replace(unmasked=bounds.longest_run(is_full))
    columns: Any = plan.columns
    if mods.given and columns is not None:
        columns = dataclasses.replace(columns, keys=selection.column_keys)
    return dataclasses.replace(plan, mods=mods, columns=columns)
