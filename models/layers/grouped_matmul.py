"""Runs each row through the weights of its own group.

The rows are sorted by group, and each group is padded to whole tiles, so that a tile is one plain
matmul. In XLA, tiles run in batches, and a batch with no rows is skipped.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.attn.backends.xla.backward import with_gradient_of
from lcattn.shapes import bucket, round_up

_MIN_TILE = 8
_FEW_ENTRIES = 1024


class ExpertTiling(NamedTuple):
    rows: int  # in a tile
    num_tiles: int  # enough however the rows fall, and a multiple of `at_once`
    at_once: int  # the tiles whose weights are gathered together

    @classmethod
    def choose(
        cls, num_rows: int, num_groups: int, usual_rows: int, at_once: int, max_rows: int
    ) -> "ExpertTiling":
        """`usual_rows` are those that a group gets on average."""
        rows = min(bucket(usual_rows, _MIN_TILE), max_rows)
        most = max(1, (num_rows + min(num_groups, num_rows) * (rows - 1)) // rows)
        at_once = -(-most // -(-most // at_once))  # Batches of equal size need the least padding.
        return cls(rows, round_up(most, at_once), at_once)


class ExpertTiles(NamedTuple):
    sources: jax.Array  # [tiles, rows]: which row each holds; padding is past the end
    owners: jax.Array  # [tiles]: their groups

    def of[T](self, rows: T) -> T:
        """A tree of arrays [N, ...] as [tiles, rows, ...]."""
        return jax.tree.map(lambda x: _take_or_zero(x, self.sources), rows)


def apply_grouped[W](
    function: Callable[[W, jax.Array], jax.Array],
    weights: W,
    x: jax.Array,
    groups: jax.Array,
    shares: jax.Array,
    tiling: ExpertTiling,
    kernel: Callable[[W, jax.Array, ExpertTiles], jax.Array] | None = None,
) -> jax.Array:
    """Passes each row of x [N, D] to each of its `groups` [N, k], and sums those `shares` of them.

    The arrays of `weights` have a first axis of groups, and `function` takes one group's, with some
    rows. A group outside that axis gives zeros. A `kernel` does the same for all tiles of x at
    once.
    """
    num_groups = len(jax.tree.leaves(weights)[0])
    places, tiles = arrange(groups, num_groups, tiling)
    in_xla = functools.partial(_in_batches, function, tiling.at_once)
    if kernel is None:
        out = in_xla(weights, x, tiles)
    else:
        out = with_gradient_of(in_xla, kernel, weights, x, tiles)
    # XLA would fuse this sum with the work on both sides of it, into a very slow loop.
    out, places, shares = lax.optimization_barrier((out.reshape(-1, x.shape[1]), places, shares))
    choices = zip(places.reshape(groups.shape).T, shares.T, strict=True)
    total = sum(_take_or_zero(out, place) * share[:, None] for place, share in choices)
    return lax.optimization_barrier(jnp.asarray(total, x.dtype))


def _in_batches[W](
    function: Callable[[W, jax.Array], jax.Array],
    at_once: int,
    weights: W,
    x: jax.Array,
    arranged: ExpertTiles,
) -> jax.Array:
    num_groups, tiles, owners = len(jax.tree.leaves(weights)[0]), arranged.of(x), arranged.owners

    def run(owners: jax.Array, tiles: jax.Array) -> jax.Array:
        gathered = jax.tree.map(lambda w: jnp.take(w, owners, axis=0, mode="clip"), weights)
        return jax.vmap(function)(gathered, tiles)

    @jax.checkpoint  # The backward pass gathers the weights again.
    def run_if_used(batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        return lax.cond(batch[0][0] < num_groups, run, lambda _, unused: unused, *batch)

    if len(tiles) == at_once:
        return run(owners, tiles)
    batches = owners.reshape(-1, at_once), tiles.reshape(-1, at_once, *tiles.shape[1:])
    return lax.map(run_if_used, batches).reshape(tiles.shape)


def arrange(
    groups: jax.Array, num_groups: int, tiling: ExpertTiling
) -> tuple[jax.Array, ExpertTiles]:
    """For `groups` [N, k], each entry's place among the tiles' rows, which may be past the end."""
    is_here = (groups >= 0) & (groups < num_groups)
    place = _by_comparing if groups.size <= _FEW_ENTRIES else _by_sorting
    tokens = jnp.arange(len(groups)).repeat(groups.shape[1])
    entries = _Entries(jnp.where(is_here, groups, num_groups).ravel(), tokens, len(groups))
    return place(entries, num_groups, tiling)


class _Entries(NamedTuple):
    groups: jax.Array  # `num_groups` for one that is not here
    tokens: jax.Array
    num_tokens: int


def _by_sorting(
    entries: _Entries, num_groups: int, tiling: ExpertTiling
) -> tuple[jax.Array, ExpertTiles]:
    groups, size = entries.groups, tiling.num_tiles * tiling.rows
    order = jnp.argsort(groups, stable=True)
    starts = jnp.searchsorted(groups[order], jnp.arange(num_groups + 1), method="scan_unrolled")
    tiles = -(-jnp.diff(starts) // tiling.rows)
    first_tiles = jnp.cumulative_sum(tiles, include_initial=True)
    sorted_places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    places = first_tiles[groups] * tiling.rows + sorted_places - starts[groups]
    places = jnp.where(groups < num_groups, places, size)
    owners = (jnp.arange(tiling.num_tiles)[:, None] >= first_tiles[1:]).sum(1)
    sources = jnp.full(size, entries.num_tokens).at[places].set(entries.tokens, mode="drop")
    return places, ExpertTiles(sources.reshape(-1, tiling.rows), owners)


def _by_comparing(
    entries: _Entries, num_groups: int, tiling: ExpertTiling
) -> tuple[jax.Array, ExpertTiles]:
    """The same in fewer kernels, whose launches are what decode waits for."""
    groups, tokens, num_tokens = entries
    size, numbers = tiling.num_tiles * tiling.rows, jnp.arange(len(groups))
    is_alike, is_here = groups[:, None] == groups, groups < num_groups
    rows = (is_alike & (numbers < numbers[:, None])).sum(1) % tiling.rows
    is_ahead = (groups < groups[:, None]) | is_alike & (numbers <= numbers[:, None])
    tiles = (is_ahead & is_here & (rows == 0)).sum(1) - 1
    places = jnp.where(is_here, tiles * tiling.rows + rows, size)
    is_there = places == jnp.arange(size).reshape(-1, tiling.rows, 1)
    sources = jnp.where(is_there, tokens, num_tokens).min(2, initial=num_tokens)
    owners = jnp.where(is_there[:, 0], groups, num_groups).min(1, initial=num_groups)
    return places, ExpertTiles(sources, owners)


def _take_or_zero(x: jax.Array, rows: jax.Array) -> jax.Array:
    if x.itemsize == 1:  # XLA would move a byte at a time.
        words = _take_or_zero(lax.bitcast_convert_type(x.reshape(len(x), -1, 4), jnp.int32), rows)
        return lax.bitcast_convert_type(words, x.dtype).reshape(*rows.shape, -1)
    return jnp.take(x, rows, axis=0, mode="fill", fill_value=0)
