"""Compiles a pattern's selection of keys, and the positions they are seen at, to a tile plan."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lcattn.attn.planning.inputs import AttentionInputs
from lcattn.attn.positions.dual_chunk import Rotation
from lcattn.pallas_kernels.plan import (
    DECODE_ALIGNMENT,
    FP8_ALIGNMENT,
    KEY_ALIGNMENT,
    MAX_OVERHANG,
    WORD_BITS,
    Columns,
    KeyRun,
    Labels,
    SegmentIds,
    TilePlan,
    count_below,
    shared_index,
)
from lcattn.shapes import UNBOUNDED, pad_axis, round_up


class Band(NamedTuple):
    """The keys `j` in `[first_key, key_limit)` at a distance `i - j` in `[nearest, farthest)`.

    A bound is an int, or an array that broadcasts to [B, H, query tiles].
    """

    first_key: int | jax.Array = 0
    key_limit: int | jax.Array = UNBOUNDED
    nearest: int | jax.Array = 0
    farthest: int | jax.Array = UNBOUNDED
    position_cap: int | None = None  # these keys are seen from position `min(i, position_cap)`


class TileList(NamedTuple):
    """The only key tiles to visit: they start at `base + starts`, and do not overlap."""

    block_q: int
    block_kv: int
    starts: jax.Array  # [B, H, query tiles or 1, tiles], ascending
    base: jax.Array | int = 0  # [B, 1, query tiles]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Selection:
    """What a pattern asks for: disjoint bands, thinned to some tiles, plus gathered columns."""

    bands: tuple[Band, ...]
    tiles: TileList | None = None
    columns: Columns | None = None
    column_keys: jax.Array | None = None  # [B, H, columns]: which key each is, ascending
    heads: jax.Array | None = None  # [H] bool: the heads that take part; all by default
    recalled: jax.Array | None = None  # [B, H]: the estimated recall, summed over the queries
    within: tuple[jax.Array, jax.Array] | None = None  # disjoint ranges [n] that limit every band


def make_plan(
    inputs: AttentionInputs, selection: Selection, block_q: int, block_kv: int
) -> tuple[jax.Array, TilePlan]:
    """Returns the rotations of q that the plan calls for, [R, B, T, H, D], and the plan."""
    rotations: dict[tuple[int | None, int], Rotation] = {}
    key_runs, bands, ids = [], selection.bands, None
    bands = bands if inputs.causal else _on_both_sides(bands)
    if (key_ids := inputs.segment_ids) is not None:
        ids = _labelled(inputs, key_ids)
        bands = _within_reach(bands, ids.q.ids[:, : inputs.q.shape[1]], key_ids, block_q)
    for band in bands:
        seen_from = inputs.q_index
        if band.position_cap is not None:
            seen_from = jnp.minimum(seen_from, band.position_cap)
        for n, part in enumerate(_chunk_parts(inputs, seen_from, block_q)):
            name = (band.position_cap, n)
            rotations.setdefault(name, Rotation(seen_from, part.chunks_back))
            key_runs.append(_bounds(inputs, band, part, list(rotations).index(name), block_q))
    bounds = jnp.stack(jnp.broadcast_arrays(*(key_run.pack() for key_run in key_runs)), axis=3)
    if selection.within is not None:
        bounds = _cut_to_ranges(bounds, len(bands), *selection.within)
    alignment = _alignment(inputs, selection, block_q, block_kv)
    plan = TilePlan(
        key_runs=_with_tiles(KeyRun.unpack(bounds), selection, alignment, block_kv).pack(),
        q_lens=inputs.q_lens,
        starts=None if selection.tiles is None else selection.tiles.starts,
        columns=selection.columns,
        segment_ids=ids,
        block_q=block_q,
        block_kv=block_kv,
        alignment=alignment,
    )
    return inputs.positions.rotate_queries(inputs.q, inputs.q_index, rotations.values()), plan


def split_keys(plan: TilePlan, num_splits: int) -> TilePlan:
    """Shares the tiles of a one-query plan evenly among `num_splits` walks."""
    whole = KeyRun.unpack(plan.key_runs)
    counts = whole.last - whole.first
    cuts = jnp.arange(num_splits + 1, dtype=jnp.int32)[:, None] * counts.sum(-1, keepdims=True)
    done = jnp.clip(cuts // num_splits - (jnp.cumsum(counts, axis=-1) - counts), 0, counts)
    split = whole._replace(first=whole.first + done[:, :, :-1], last=whole.first + done[:, :, 1:])
    # The rows of these walks are heads of one token, so no band may move with the row. The key
    # range already holds that token's band.
    split = split._replace(band_lo=jnp.int32(-UNBOUNDED), band_hi=jnp.int32(UNBOUNDED))
    return dataclasses.replace(plan, key_runs=split.pack())


class Counts(NamedTuple):
    """What attention did. Each is a sum over queries, so counts of chunks, heads and layers add."""

    pairs: Any  # the query-key pairs in the tiles that were computed
    dense_pairs: Any  # those in dense causal attention's tiles
    recalled: Any  # the estimated recall, where the pattern has one
    estimated: Any  # the queries that have such an estimate


NUM_COUNTS = len(Counts._fields)


def count(inputs: AttentionInputs, selection: Selection, plan: TilePlan) -> jax.Array:
    """The fields of `Counts` for each head: [B, H, NUM_COUNTS]."""
    key_run = KeyRun.unpack(plan.key_runs)
    first_column, last_column = key_run.column_tiles(plan.block_kv)
    tiles = (key_run.last - key_run.first + last_column - first_column).sum(-1)
    lo, hi = (bound[:, None].astype(jnp.float32) for bound in inputs.tile_ranges(plan.block_q))
    keys = jnp.broadcast_arrays(jnp.minimum((tiles * plan.block_kv).astype(hi.dtype), hi), hi)
    pairs, dense_pairs = (((hi - lo) * x).sum(-1) for x in keys)
    none = jnp.zeros((inputs.q.shape[0], inputs.q.shape[2]), jnp.float32)
    counts = Counts(pairs, dense_pairs, recalled=none, estimated=none)
    if selection.recalled is not None:
        counts = counts._replace(recalled=selection.recalled, estimated=(hi - lo).sum(-1))
    return jnp.stack(jnp.broadcast_arrays(*counts), axis=-1)


def _on_both_sides(bands: tuple[Band, ...]) -> tuple[Band, ...]:
    """With no causal mask, a distance is `|i - j|`."""
    found = []
    for band in bands:
        ahead = band._replace(nearest=1 - band.farthest, farthest=1 - band.nearest)
        found += [band, ahead] if band.nearest else [band._replace(nearest=ahead.nearest)]
    return tuple(found)


def _labelled(inputs: AttentionInputs, key_ids: jax.Array) -> SegmentIds:
    changes = jnp.diff(key_ids, axis=1, prepend=key_ids[:, :1]) != 0
    ids = key_ids.astype(jnp.int32) if key_ids.itemsize < 4 else key_ids
    whole = Labels(ids, jnp.cumsum(changes, axis=1, dtype=jnp.int32))

    def of_tokens(first: jax.Array, count: int) -> Labels:
        index = first[:, None] + jnp.arange(round_up(count, KEY_ALIGNMENT) + MAX_OVERHANG)
        return jax.tree.map(lambda x: jnp.take_along_axis(x, index, 1, mode="clip"), whole)

    queries = of_tokens(inputs.offsets, inputs.q.shape[1])
    return SegmentIds(queries, of_tokens(jnp.zeros_like(inputs.offsets), key_ids.shape[1]))


def _within_reach(
    bands: tuple[Band, ...], q_ids: jax.Array, key_ids: jax.Array, block_q: int
) -> tuple[Band, ...]:
    """Cuts bands to the keys between the first and the last that share an id with a query tile."""
    order = jnp.argsort(key_ids, axis=1, stable=True)
    ascending = jnp.take_along_axis(key_ids, order, 1)

    def by_tile(side: str, padding: int) -> jax.Array:
        places = jax.vmap(functools.partial(jnp.searchsorted, side=side))(ascending, q_ids)
        keys = jnp.take_along_axis(order, places - (side == "right"), 1)
        keys = pad_axis(keys, 1, round_up(keys.shape[1], block_q), padding)
        return keys.reshape(len(keys), 1, -1, block_q)

    first, last = by_tile("left", UNBOUNDED).min(-1), by_tile("right", 0).max(-1)
    return tuple(
        band._replace(
            first_key=jnp.maximum(band.first_key, first),
            key_limit=jnp.minimum(band.key_limit, last + 1),
        )
        for band in bands
    )


class _Part(NamedTuple):
    """Keys `[lo, hi)` that each query of a tile sees with a single rotation."""

    lo: jax.Array | int  # [B, 1, query tiles]
    hi: jax.Array | int
    chunks_back: jax.Array | int  # [B, T]


def _chunk_parts(inputs: AttentionInputs, seen_from: jax.Array, block_q: int) -> list[_Part]:
    """Cuts the keys of each query tile at the dual chunk boundaries that change its rotation.

    All chunks two or more before the tile's first query form one part. Every later chunk is a part
    of its own, so a tile that itself crosses a boundary still reads each key once.
    """
    chunks, q_len = inputs.positions.dual_chunk, seen_from.shape[1]
    if chunks is None or inputs.kv.capacity <= chunks.chunk_len:
        return [_Part(0, UNBOUNDED, 0)]
    size = chunks.chunk_len
    crossings = -(-(min(block_q, q_len) - 1) // size)
    if inputs.aligned and size % block_q == 0 and 128 % block_q == 0:
        crossings = 0
    tile_chunk = seen_from[:, ::block_q] // size
    ahead = seen_from // size - jnp.repeat(tile_chunk, block_q, axis=1)[:, :q_len]
    start = tile_chunk[:, None] * size
    return [_Part(0, start - size, ahead + 2)] + [
        _Part(start + n * size, start + (n + 1) * size, ahead - n) for n in range(-1, crossings + 1)
    ]


def _bounds(
    inputs: AttentionInputs, band: Band, part: _Part, rotation: int, block_q: int
) -> KeyRun:
    """One band and part as a key run with no tiles yet. Fields broadcast to [B, H, query tiles]."""
    q_lo, q_hi = (bound[:, None] for bound in inputs.tile_ranges(block_q))
    band_lo = q_lo + 1 - jnp.minimum(band.farthest, inputs.window or UNBOUNDED)
    band_hi = q_lo + 1 - band.nearest
    limits = (band_hi + q_hi - q_lo - 1, part.hi, band.key_limit, inputs.kv.lens[:, None, None])
    return KeyRun.read(lambda _: jnp.int32(0))._replace(
        rotation=jnp.int32(rotation),
        key_lo=jnp.maximum(jnp.maximum(band_lo, part.lo), band.first_key),
        key_hi=functools.reduce(jnp.minimum, limits, jnp.where(q_lo < q_hi, UNBOUNDED, 0)),
        band_lo=band_lo,
        band_hi=band_hi,
    )


def _cut_to_ranges(bounds: jax.Array, num_bands: int, lo: jax.Array, hi: jax.Array) -> jax.Array:
    """Cuts packed key runs to each of some disjoint key ranges, and drops most empty results."""
    whole = KeyRun.unpack(bounds[..., None, :])
    cut = whole._replace(key_lo=jnp.maximum(whole.key_lo, lo), key_hi=jnp.minimum(whole.key_hi, hi))
    packed = cut.pack().reshape(*bounds.shape[:3], -1, bounds.shape[4])
    # A band's key runs are disjoint too, so each range adds at most one to their number.
    most = bounds.shape[3] + num_bands * (len(lo) - 1)
    order = jnp.argsort((cut.key_lo >= cut.key_hi).reshape(packed.shape[:4]), stable=True)
    return jnp.take_along_axis(packed, order[..., :most, None], axis=3)


def _alignment(inputs: AttentionInputs, selection: Selection, block_q: int, block_kv: int) -> int:
    if (tiles := selection.tiles) is not None:
        return block_kv if isinstance(tiles.base, int) else KEY_ALIGNMENT
    if block_q == 1:
        return math.gcd(block_kv, DECODE_ALIGNMENT)
    return FP8_ALIGNMENT if inputs.in_fp8 else KEY_ALIGNMENT


def _with_tiles(key_runs: KeyRun, selection: Selection, alignment: int, block_kv: int) -> KeyRun:
    """Finds the tiles and columns within the key ranges of key runs [B, H or 1, query tiles, n]."""
    key_lo, key_hi = key_runs.key_lo, key_runs.key_hi
    live = key_lo < key_hi
    if selection.heads is not None:
        live &= selection.heads[:, None, None]
    if selection.tiles is None:
        base = key_lo & -alignment
        first, last = jnp.int32(0), -((base - key_hi) // block_kv)
    else:
        base = jnp.asarray(selection.tiles.base, jnp.int32)[..., None]
        first, last = _entries_in(
            selection.tiles.starts, key_lo - base - block_kv + 1, key_hi - base
        )
    key_runs = key_runs._replace(base=base, first=live * first, last=live * last)
    if selection.column_keys is None:
        return key_runs
    lo, hi = _entries_in(selection.column_keys[:, :, None], key_lo, key_hi)
    live &= lo < hi
    return key_runs._replace(column_lo=live * lo, column_hi=live * hi)


def _entries_in(ascending: jax.Array, lo: jax.Array, hi: jax.Array) -> list[jax.Array]:
    """Where the entries in each range `[lo, hi)` [..., n] start and end in lists [..., m]."""
    return jnp.split(count_below(ascending, jnp.concatenate([lo, hi], axis=-1)), 2, axis=-1)


@jax.custom_vjp
def for_each_head(pages: jax.Array, slots: jax.Array) -> jax.Array:
    """Gathers each query head's `slots` [B, H, n] from its KV head in `pages` [slots, K, D]."""
    kv_heads = jnp.arange(slots.shape[1]) // (slots.shape[1] // pages.shape[1])
    return pages[slots, kv_heads[:, None]]


def _scatter_back(kept: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple:
    """The heads of a group take turns. At once, a GPU would add theirs in any order."""
    pages, slots = kept
    kv_heads = jnp.arange(pages.shape[1])
    group_size = slots.shape[1] // len(kv_heads)

    def add_member(n: jax.Array, sums: jax.Array) -> jax.Array:
        heads = kv_heads * group_size + n
        return sums.at[slots[:, heads], kv_heads[:, None]].add(cotangent[:, heads])

    sums = jax.lax.fori_loop(0, group_size, add_member, jnp.zeros(pages.shape, jnp.float32))
    return sums.astype(pages.dtype), None


for_each_head.defvjp(lambda *inputs: (for_each_head(*inputs), inputs), _scatter_back)


def plan_mask(plan: TilePlan, column_keys: jax.Array | None, q_len: int, kv_len: int) -> jax.Array:
    """The pairs that a back end attends when it walks `plan`: bool [B, H or 1, T, S]."""
    keys, rows = jnp.arange(kv_len), jnp.arange(plan.block_q)[:, None]

    def tile_mask(*here: jax.Array) -> jax.Array:
        mask = jnp.zeros((plan.block_q, kv_len), bool)
        for fields in plan.key_runs[here]:
            key_run = KeyRun(*fields)
            tile, in_tile = (keys - key_run.base) // plan.block_kv, jnp.bool(True)
            if plan.starts is not None:
                starts = key_run.base + plan.starts[shared_index(plan.starts, *here)[:3]]
                tile = jnp.searchsorted(starts, keys, side="right") - 1
                in_tile = keys < starts[tile] + plan.block_kv
            lo, hi = key_run.row_bounds(rows)
            visited = in_tile & (tile >= key_run.first) & (tile < key_run.last)
            mask |= visited & (keys >= lo) & (keys < hi)
            if plan.columns is not None and column_keys is not None:
                n = jnp.arange(column_keys.shape[2])
                kept = plan.columns.keep[here][n // WORD_BITS] >> (n % WORD_BITS) & 1 == 1
                kept &= (n >= key_run.column_lo) & (n < key_run.column_hi)
                mask |= jnp.zeros(kv_len, bool).at[column_keys[here[:2]]].set(kept, mode="drop")
        return mask

    grid = plan.key_runs.shape[:3]
    masks = jax.vmap(tile_mask)(*jnp.indices(grid).reshape(3, -1))
    masks = masks.reshape(*grid[:2], -1, kv_len)[:, :, :q_len]
    if (ids := plan.segment_ids) is not None:
        masks &= ids.q.ids[:, None, :q_len, None] == ids.keys.ids[:, None, None, :kv_len]
    return masks & (jnp.arange(q_len) < plan.q_lens[:, None])[:, None, :, None]
