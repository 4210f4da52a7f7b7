"""What a back end is given: paged keys and values, and the tiles of them to visit.

Shape letters, here and everywhere: B batch, T queries, S keys, H query heads, K key/value heads,
D head size, R rotations of the queries. Ranges are half-open.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lcattn.fp8 import FP8
from lcattn.pallas_kernels.mods import Mods
from lcattn.pallas_kernels.scores import Scoring
from lcattn.shapes import pad_axis, round_up, static

KEY_ALIGNMENT = 16
"""Tile starts and page sizes are multiples of this, so a tile splits into pieces that each lie in
one page. TMA itself needs a multiple of 8."""

DECODE_ALIGNMENT = 64
"""The kernels' tiles for a single query start at multiples of this."""

FP8_ALIGNMENT = 256
"""In fp8, a tile that starts elsewhere costs more copies of the values."""

NO_SCORE = -1e30
"""A running maximum before any key. Finite, so that a fully masked tile gives 0 and not NaN."""

WORD_BITS = 32

MAX_OVERHANG = 192
"""No back end reads further than this past the keys that a query tile needs."""

PROBE_ROWS = 64
"""Probes come in multiples of this."""

PROBE_BLOCK = 128
"""The keys that a probe's attention is summed over."""


type State = tuple[jax.Array, jax.Array]
"""Attention's output and its lse."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class PagedKV:
    """The keys and values of B sequences. Slots past a sequence's length may hold anything."""

    k: jax.Array  # [slots, K, D]
    v: jax.Array  # [slots, K, D]
    page_table: jax.Array  # [B, pages per sequence]
    lens: jax.Array  # [B]
    centres: jax.Array | None = None  # [K, D], if k and v hold fp8, as in attn/paged/fp8_cache.py
    page_size: int = static()
    value_dim: int | None = static(default=None)  # No one reads the output's later features.

    @classmethod
    def from_dense(cls, k: jax.Array, v: jax.Array, lens: jax.Array) -> "PagedKV":
        """Views k, v [B, S, K, D] as one page per sequence."""
        page_size = round_up(max(k.shape[1], 1), KEY_ALIGNMENT)
        k, v = (pad_axis(x, 1, page_size).reshape(-1, *x.shape[2:]) for x in (k, v))
        page_table = jnp.arange(len(lens), dtype=jnp.int32)[:, None]
        return cls(k=k, v=v, page_table=page_table, lens=lens, page_size=page_size)

    def as_keys(self, k: jax.Array, kv_heads: Any = slice(None)) -> jax.Array:
        """What entries of `k` stand for. They are [..., K, D], or else those of `kv_heads`."""
        return k if self.centres is None else self.as_values(k) + self.centres[kv_heads]

    def as_values(self, v: jax.Array) -> jax.Array:
        return v if self.centres is None else v.view(FP8).astype(self.centres.dtype)

    @property
    def capacity(self) -> int:
        """The longest sequence that the page table can describe."""
        return self.page_table.shape[1] * self.page_size

    def slots(self, row: jax.Array, keys: jax.Array) -> jax.Array:
        """Where the keys of sequence `row` are stored. A key outside it maps to the nearest."""
        keys = jnp.maximum(jnp.minimum(keys, self.lens[row] - 1), 0)
        return self.page_table[row, keys // self.page_size] * self.page_size + keys % self.page_size


class KeyRun(NamedTuple):
    """A run of key tiles that one query tile visits with one rotation of its queries.

    Tile `n`, for `first <= n < last`, starts at key `base + starts[n]`, or at
    `base + n * block_kv` in a plan with no list of starts. Within those tiles, row `r` of the
    query tile sees the keys in both `[key_lo, key_hi)` and `[band_lo + r, band_hi + r)`.
    It also sees the kept gathered columns in `[column_lo, column_hi)`.
    """

    rotation: jax.Array
    first: jax.Array
    last: jax.Array
    base: jax.Array
    key_lo: jax.Array
    key_hi: jax.Array
    band_lo: jax.Array
    band_hi: jax.Array
    column_lo: jax.Array
    column_hi: jax.Array

    @classmethod
    def read(cls, field: Callable[[int], jax.Array]) -> "KeyRun":
        return cls(*map(field, range(len(cls._fields))))

    @classmethod
    def unpack(cls, packed: jax.Array) -> "KeyRun":
        return cls.read(lambda field: packed[..., field])

    def pack(self) -> jax.Array:
        return jnp.stack(jnp.broadcast_arrays(*self), axis=-1, dtype=jnp.int32)

    def is_empty(self) -> jax.Array:
        return (self.first >= self.last) & (self.column_lo >= self.column_hi)

    def column_tiles(self, block_kv: int) -> tuple[jax.Array, jax.Array]:
        """The range of tiles of the gathered columns. Planners give an empty one as `[0, 0)`."""
        size = jnp.int32(block_kv)
        return jax.lax.div(self.column_lo, size), jax.lax.div(self.column_hi + size - 1, size)

    def row_bounds(self, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The key range of each of the given rows."""
        lo = jnp.maximum(self.band_lo + rows, self.key_lo)
        return lo, jnp.minimum(self.band_hi + rows, self.key_hi)

    def is_edge(
        self, first_row: jax.Array, num_rows: int, first_key: jax.Array, num_keys: int
    ) -> jax.Array:
        """Whether any of these rows does not see all of these keys."""
        # The last row has the highest lower bound, and the first row the lowest upper bound.
        lo, hi = self.row_bounds(first_row + num_rows - 1)[0], self.row_bounds(first_row)[1]
        return (first_key < lo) | (first_key + num_keys > hi)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Columns:
    """Single keys, gathered per query head so that they can be read as tiles."""

    k: jax.Array  # [B, H, columns, D], as the pages hold them; finite even in the padding
    v: jax.Array  # [B, H, columns, D]
    keep: jax.Array  # [B, H, query tiles, columns / 32] int32: a bit per column, lowest first
    keys: jax.Array | None = None  # [B, H, columns]: which key each is, for mods


class Labels(NamedTuple):
    """Both are [B, tokens], and go on past the last token to the end of any tile."""

    ids: jax.Array
    runs: jax.Array  # counts the changes of id so far, so a span's two ends tell if it has any


class SegmentIds(NamedTuple):
    """The users' `segment_ids`. Equal ids may meet."""

    q: Labels
    keys: Labels


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class TilePlan:
    """The work of every query tile. An axis of size 1 is shared by all heads or query tiles."""

    key_runs: jax.Array  # [B, H or 1, query tiles, key runs, KeyRun's fields] int32
    q_lens: jax.Array  # [B]; later rows are padding
    starts: jax.Array | None = None  # [B, H, query tiles or 1, tiles] int32, ascending
    columns: Columns | None = None
    segment_ids: SegmentIds | None = None  # only with no columns
    mods: Mods = Mods()  # noqa: RUF009
    block_q: int = static()
    block_kv: int = static()
    alignment: int = static(default=KEY_ALIGNMENT)  # Every tile starts at a multiple of it.

    def allows_step(self, step: int) -> bool:
        """Whether a walk that is not split may take that many keys at a time."""
        return self.block_kv % step == 0 or (self.starts is None and self.columns is None)


class Fp8Operands(NamedTuple):
    """A prefill's inputs in fp8, as are its plan's columns. Padding is zero."""

    q: jax.Array  # [R, B, T, H, D]
    k: jax.Array  # [B, S, K, D]
    v: jax.Array
    plan: TilePlan
    factors: jax.Array  # [B, H]: a true product is `factor * (q . k) + shift`
    shifts: jax.Array  # [R, B, H, T]
    value_scales: jax.Array  # [B, H]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Probes:
    """Queries, a multiple of PROBE_ROWS, that each see the keys `[lo, hi)` with each rotation."""

    q: jax.Array  # [R, B, n, H, D]
    lo: jax.Array  # [B, R, n]
    hi: jax.Array  # [B, R, n]
    scoring: Scoring = static()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockLists:
    """Each of Q queries sees the keys of its own blocks that are in `[lo, hi)`."""

    rows: jax.Array  # [Q]: its sequence
    starts: jax.Array  # [Q, n]: each block's first key. No block crosses a page, or comes twice.
    lo: jax.Array  # [Q]
    hi: jax.Array  # [Q]
    block_size: int = static()

    def keys(self) -> tuple[jax.Array, jax.Array]:
        """The blocks' keys [Q, n * block_size], and which of them are seen."""
        keys = self.starts[..., None] + jnp.arange(self.block_size)
        keys = keys.reshape(*self.rows.shape, -1)
        return keys, (keys >= self.lo[..., None]) & (keys < self.hi[..., None])


class IndexQueries(NamedTuple):
    """An indexer's queries. One scores a block by the sum over its heads of `relu(q . key)`."""

    q: jax.Array  # [B, T, heads, D]
    visible: jax.Array  # [B, T]: how many blocks it may pick from
    is_held: jax.Array | None = None  # [pages of keys], where other devices hold some of them

    def holds(self, blocks: jax.Array, keys: PagedKV) -> jax.Array | bool:
        return True if self.is_held is None else self.is_held[blocks // keys.page_size]


class Differentiated(NamedTuple):
    """The arrays of a walk that get a gradient, or those gradients."""

    q: jax.Array
    paged: tuple[jax.Array, ...]  # k and v
    gathered: tuple[jax.Array, ...]  # the columns' k and v, if there are any
    tables: tuple[jax.Array | None, ...] = ()  # a score_mod's; None for one that needs no gradient


def shared_index(array: Any, *index: Any) -> tuple[Any, ...]:
    """An index into the leading axes of `array`, with 0 for those of size 1."""
    return tuple(0 if size == 1 else i for size, i in zip(array.shape, index, strict=False))


_SEARCH_BITS = 4


def count_below(ascending: jax.Array, bounds: jax.Array) -> jax.Array:
    """How many entries of lists [..., m] lie below each of `bounds` [..., n].

    `jnp.searchsorted` only halves its range in a step. On a GPU, so many steps are slow to launch
    as a loop, and slow to compile unrolled.
    """

    def search(ascending: jax.Array, bounds: jax.Array) -> jax.Array:
        count = jnp.zeros(bounds.shape, jnp.int32)
        for shift in reversed(range(0, len(ascending).bit_length(), _SEARCH_BITS)):
            at = count[:, None] + (jnp.arange(1, 2**_SEARCH_BITS, dtype=jnp.int32) << shift) - 1
            below = (at < len(ascending)) & (ascending.at[at].get(mode="clip") < bounds[:, None])
            count += below.sum(-1, dtype=jnp.int32) << shift
        return count

    return jnp.vectorize(search, signature="(m),(n)->(n)")(ascending, bounds)
