"""Lays out the tables of mods for the kernels, and applies the mods to a tile."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.mods import Mod, Mods
from lcattn.pallas_kernels.plan import MAX_OVERHANG, TilePlan, shared_index
from lcattn.pallas_kernels.primitives.layouts import (
    MATRIX,
    PER_ROW,
    ROWS,
    Ref,
    aligned,
    counted_from,
    filled,
    load_by_column,
)
from lcattn.pallas_kernels.scores import Mask, TileRules
from lcattn.shapes import round_up

_WIDE_TYPES = {"b": jnp.int32, "i": jnp.int32}


class _Table(NamedTuple):
    """One of its fields is set. Axes of queries and keys go on past the end of any tile."""

    single: Any = None  # [B, H]
    by_query: Any = None  # [B, H, T]
    first_query: Any = None  # [B, H], for the queries' own indices
    by_key: Any = None  # [B, H, MAX_OVERHANG + S]
    by_pair: Any = None  # [B, H, T, MAX_OVERHANG + S], or transposed for a kernel that is
    by_column: Any = None  # [B, H, gathered columns], beside `by_key`


def obstacle(plan: TilePlan) -> str | None:
    """Why the kernels cannot take a plan's mods, if they cannot."""
    for name, mod in plan.mods.given.items():
        if mod.obstacle:
            return f"a {name} that {mod.obstacle}"
        if plan.columns is not None and any(min(x.shape[2:4]) > 1 for x in mod.tables):
            return "a dense bias or mask beside a pattern's columns"
    return None


def for_kernels(plan: TilePlan, *, transposed: bool = False) -> TilePlan:
    def padded(x: jax.Array, *before: int) -> jax.Array:
        sizes = zip(before, x.shape[2:], strict=True)
        widths = [(n, round_up(size, 2 * ROWS) - size + MAX_OVERHANG) for n, size in sizes]
        return jnp.pad(x, [(0, 0), (0, 0), *widths], mode="edge")

    def laid_out(x: jax.Array) -> Any:
        if min(x.shape[2:]) > 1:
            x = padded(x.astype(jnp.int8) if x.dtype == bool else x, 0, MAX_OVERHANG)
            return _Table(by_pair=x.swapaxes(2, 3) if transposed else x)
        x = x.astype(_WIDE_TYPES.get(x.dtype.kind, jnp.float32))
        if x.shape[3] == 1:
            return _Table(by_query=padded(x[..., 0], 0)) if x.shape[2] > 1 else _Table(x[..., 0, 0])
        keys = None if plan.columns is None else plan.columns.keys
        by_column = None if keys is None else jnp.take_along_axis(x[:, :, 0], keys, 2, mode="clip")
        return _Table(by_key=padded(x[:, :, 0], MAX_OVERHANG), by_column=by_column)

    def of_mod(mod: Mod | None) -> Mod | None:
        if mod is None:
            return None
        tables: Any = tuple(
            _Table(first_query=x[..., 0, 0])
            if n == mod.query_table and x.shape[2] > 1
            else laid_out(x)
            for n, x in enumerate(mod.tables)
        )
        return dataclasses.replace(mod, tables=tables)

    score, mask, unmasked = plan.mods
    return dataclasses.replace(plan, mods=Mods(of_mod(score), of_mod(mask), unmasked))


def by_kv_head(mods: Mods, num_kv_heads: int) -> Mods:
    """For decode, whose rows are the query heads of a KV head."""

    def regrouped(x: jax.Array) -> jax.Array:
        return x if x.shape[1] == 1 else x.reshape(len(x), num_kv_heads, -1, x.shape[3])

    return mods.with_tables(regrouped)._replace(unmasked=None)


class Place(NamedTuple):
    """Where a tile of scores lies. The plan's arrays are references."""

    plan: TilePlan
    row: jax.Array
    head: jax.Array
    q_tile: jax.Array
    first_query: jax.Array
    first_key: jax.Array  # or gathered column
    gathered: bool
    transposed: bool = False  # whether its rows are keys

    def rules(self, mask: Mask) -> TileRules:
        """Adds the plan's mods to `mask`."""
        score_mod, mask_mod, unmasked = self.plan.mods

        def modify(scores: jax.Array, with_slope: bool) -> list[jax.Array]:
            assert score_mod is not None and score_mod.with_slope is not None
            formula = score_mod.with_slope if with_slope else score_mod.formula
            results = formula.over(2, *self._operands(score_mod, scores))
            return [plgpu.layout_cast(x, MATRIX) for x in results]

        def hide(scores: jax.Array) -> jax.Array:
            assert mask_mod is not None
            (is_seen,) = mask_mod.formula.over(2, *self._operands(mask_mod, scores))
            return jnp.where(is_seen, scores, -jnp.inf)

        def both(scores: jax.Array) -> jax.Array:
            if unmasked is None or self.gathered:
                return hide(mask(scores))
            at = shared_index(unmasked, self.row, self.head, self.q_tile)
            end = self.first_key + scores.shape[0 if self.transposed else 1]
            is_full = (unmasked[*at, 0] <= self.first_key) & (end <= unmasked[*at, 1])
            return lax.cond(is_full, lambda scores: scores, hide, mask(scores))

        return TileRules(mask if mask_mod is None else both, None if score_mod is None else modify)

    def _operands(self, mod: Mod, scores: jax.Array) -> list[jax.Array]:
        shape, key_axis = scores.shape, 0 if self.transposed else 1
        queries = aligned(self.first_query, shape[1 - key_axis])
        keys = aligned(self.first_key + MAX_OVERHANG * (not self.gathered), shape[key_axis])

        def own(table: Ref) -> Ref:
            return table.at[shared_index(table, self.row, self.head)]

        def along(axis: int, source: Ref) -> jax.Array:
            if axis == 1:
                return load_by_column(source, shape[0])
            return lax.broadcast_in_dim(
                plgpu.load(source, layout=PER_ROW, optimized=False), shape, (0,)
            )

        def read(table: Any) -> jax.Array:
            if table.single is not None:
                value = table.single[shared_index(table.single, self.row, self.head)]
                return filled(shape, value, value.dtype)
            if table.first_query is not None:
                first = table.first_query[shared_index(table.first_query, self.row, self.head)]
                return counted_from(first + self.first_query, shape, 1 - key_axis)
            if table.by_query is not None:
                return along(1 - key_axis, own(table.by_query).at[queries])
            if table.by_key is not None:
                return along(
                    key_axis, own(table.by_column if self.gathered else table.by_key).at[keys]
                )
            part = own(table.by_pair).at[(keys, queries) if self.transposed else (queries, keys)]
            values = plgpu.load(part, layout=MATRIX, optimized=False)
            return values.astype(jnp.int32) if values.dtype == jnp.int8 else values

        if self.gathered:
            assert self.plan.columns is not None
            index = along(key_axis, own(self.plan.columns.keys).at[keys])
        else:
            index = counted_from(self.first_key, shape, key_axis)
        return [scores, index, *map(read, mod.tables)]
