"""Runs each row through the weights of its own group.

The rows are sorted by group, and each group is padded to whole tiles, so that a tile is one plain
matmul. In XLA, tiles run in batches, and a batch with no rows is skipped.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lcattn.attn.backends.xla.backward import with_gradient_of
from lcattn.shapes import bucket, pad_axis, round_up

_MIN_TILE, _NARROW_TILE = 8, 32
_FEW_ENTRIES, _BLOCK = 2048, 128


class ExpertTiling(NamedTuple):
    rows: int  # in a tile
    num_tiles: int  # enough however the rows fall, and a multiple of `at_once`
    at_once: int  # the tiles whose weights are gathered together

    @classmethod
    def choose(
        cls, num_rows: int, num_groups: int, usual_rows: int, at_once: int, max_rows: int
    ) -> "ExpertTiling":
        """`usual_rows` are those that a group gets on average."""
        # Narrow tiles cost little but their weights, so they leave room for a larger group.
        roomy = round_up(max(usual_rows * 3 // 2, 1), _MIN_TILE)
        rows = min(roomy if roomy <= _NARROW_TILE else bucket(usual_rows, _NARROW_TILE), max_rows)
        most = max(1, (num_rows + min(num_groups, num_rows) * (rows - 1)) // rows)
        at_once = -(-most // -(-most // at_once))  # Batches of equal size need the least padding.
        return cls(rows, round_up(most, at_once), at_once)


class ExpertTiles(NamedTuple):
    sources: jax.Array  # [tiles, rows]: which row each holds; padding is past the end
    owners: jax.Array  # [tiles]: their groups

    def of[T](self, rows: T, *, in_words: bool = False) -> T:
        """A tree of arrays [N, ...] as [tiles, rows, ...].

        Moved `in_words`, it has no gradient, and its padding repeats the last row.
        """
        take = _take_in_words if in_words else _take_or_zero
        return jax.tree.map(lambda x: take(x, self.sources), rows)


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
        return lax.cond(batch[0].min() < num_groups, run, lambda _, unused: unused, *batch)

    if len(tiles) == at_once:
        return run(owners, tiles)
    batches = owners.reshape(-1, at_once), tiles.reshape(-1, at_once, *tiles.shape[1:])
    return lax.map(run_if_used, batches).reshape(tiles.shape)


def arrange(
    groups: jax.Array, num_groups: int, tiling: ExpertTiling
) -> tuple[jax.Array, ExpertTiles]:
    """For `groups` [N, k], each entry's place among the tiles' rows, which may be past the end."""
    is_here = (groups >= 0) & (groups < num_groups)
    entries = jnp.where(is_here, groups, num_groups).ravel()
    if len(groups) == 1 and len(entries) <= tiling.num_tiles:
        return _of_one_row(entries, is_here.ravel(), num_groups, tiling)
    ranks, counts = _ranks_and_counts(entries, num_groups)
    first_tiles = _sums_before(-(-counts // tiling.rows))
    size, tokens = tiling.num_tiles * tiling.rows, jnp.arange(len(groups)).repeat(groups.shape[1])
    places = jnp.where(is_here.ravel(), first_tiles[entries] * tiling.rows + ranks, size)
    owners = (jnp.arange(tiling.num_tiles)[:, None] >= first_tiles[1:]).sum(1)
    sources = jnp.full(size, len(groups)).at[places].set(tokens, mode="drop")
    return places, ExpertTiles(sources.reshape(-1, tiling.rows), owners)


def _of_one_row(
    entries: jax.Array, is_here: jax.Array, num_groups: int, tiling: ExpertTiling
) -> tuple[jax.Array, ExpertTiles]:
    """Each entry gets a tile that starts with the row, so no kernel counts or scatters."""
    sources = np.ones((tiling.num_tiles, tiling.rows), np.int32)  # 1 is past the end.
    sources[:, 0] = 0
    owners = pad_axis(entries, 0, tiling.num_tiles, num_groups)
    places = jnp.where(is_here, np.arange(len(entries)) * tiling.rows, sources.size)
    return places, ExpertTiles(jnp.asarray(sources), owners)


def _ranks_and_counts(entries: jax.Array, num_groups: int) -> tuple[jax.Array, jax.Array]:
    """How many of its group come before each entry, and the size of groups `0..num_groups`.

    It compares the entries of a block with each other, which takes a GPU far less time than a sort.
    """
    size = max(len(entries), 1) if len(entries) <= _FEW_ENTRIES else _BLOCK
    blocks = pad_axis(entries, 0, round_up(len(entries), size), num_groups).reshape(-1, size)
    is_earlier = jnp.tri(size, k=-1, dtype=bool)
    ranks = ((blocks[:, :, None] == blocks[:, None]) & is_earlier).sum(2)
    counts = (blocks[:, None] == jnp.arange(num_groups + 1)[:, None]).sum(2)
    if len(blocks) > 1:
        ranks += jnp.take_along_axis(counts.cumsum(0) - counts, blocks, axis=1)
    return ranks.ravel()[: len(entries)], counts.sum(0)


def _sums_before(x: jax.Array) -> jax.Array:
    """In one kernel, where `cumsum` takes several."""
    return jnp.where(jnp.tri(len(x), k=-1, dtype=bool), x, 0).sum(1)


def _take_in_words(x: jax.Array, rows: jax.Array) -> jax.Array:
    """XLA would move one narrow number at a time, and take another kernel to zero the padding."""
    take = functools.partial(jnp.take, indices=rows, axis=0, mode="clip")
    if x.itemsize == 4:
        return take(x)
    words = lax.bitcast_convert_type(x.reshape(len(x), -1, 4 // x.itemsize), jnp.uint32)
    return lax.bitcast_convert_type(take(words), x.dtype).reshape(*rows.shape, -1)


def _take_or_zero(x: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.take(x, rows, axis=0, mode="fill", fill_value=0)
