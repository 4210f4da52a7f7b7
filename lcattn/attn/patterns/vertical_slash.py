"""Vertical-slash patterns: columns are gathered, and diagonals are covered with tiles."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from lcattn.attn.patterns import probes
from lcattn.attn.patterns.base import ArrayPattern, Pattern, check_heads, index_array, own_indices
from lcattn.attn.planning import ranking
from lcattn.attn.planning.inputs import AttentionInputs, Workload
from lcattn.attn.planning.planner import Band, Selection, TileList, for_each_head
from lcattn.checks import set_fields, whole_number
from lcattn.pallas_kernels.plan import KEY_ALIGNMENT, Columns
from lcattn.shapes import UNBOUNDED, pad_axis, round_up

# The tile shape decides which keys are attended, so it is part of the pattern and not of tuning.
BLOCK_Q = 128
BLOCK_KV = 192
_TILE_PIECES = BLOCK_KV // KEY_ALIGNMENT

FORCED_COLUMNS = 30
FORCED_OFFSETS = 100
_MIN_OFFSETS = 50


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class VerticalSlash(Pattern):
    """The columns and diagonals that the last 64 queries attend most, rounded as in `Lines`.

    A budget is one number, or one per query head. Columns 0..29 and offsets 0..99 come first and
    count against it. It is at least 30 columns and 50 offsets.
    """

    verticals: int | Sequence[int] = 1000
    slashes: int | Sequence[int] = 6096
    looks_ahead = dense_end = True

    def __post_init__(self) -> None:
        for name in ("verticals", "slashes"):
            budget = getattr(self, name)
            if np.ndim(budget) == 0:
                set_fields(self, **{name: whole_number(name, budget, 0)})
            else:
                per_head = np.asarray(budget).tolist()
                set_fields(self, **{name: tuple(whole_number(name, n, 0) for n in per_head)})

    def check_shape(self, q_len: int, num_q_heads: int) -> None:
        for name, budget in dataclasses.asdict(self).items():
            if not isinstance(budget, int):
                check_heads(f"VerticalSlash's {name}", len(budget), num_q_heads)

    def select(self, inputs: AttentionInputs) -> list[Selection]:
        verticals, slashes = inputs.per_head(self.verticals), inputs.per_head(self.slashes)
        bounds = int(np.max(self.verticals)), int(np.max(self.slashes))
        return [estimate(inputs, verticals, slashes, *bounds)]

    def workspace_bytes(self, work: Workload) -> int:
        return workspace_bytes(work, int(np.max(self.verticals)))


class Lines(ArrayPattern):
    """The caller's own key `columns` [H, n] and diagonal `offsets` [H, n]; -1 pads.

    Query `i` sees each column `j <= i`, and key `i - s` for each offset `s`. Diagonals are widened
    to tiles of 128 queries by 192 keys, and the main diagonal is always among them.
    """

    arrays = ("columns", "offsets")

    def __init__(self, columns: ArrayLike | Sequence, offsets: ArrayLike | Sequence) -> None:
        self.columns = index_array("columns", columns, "[H, n]")
        self.offsets = index_array("offsets", offsets, "[H, n]")

    def check_shape(self, q_len: int, num_q_heads: int) -> None:
        check_heads("Lines' columns", len(self.columns), num_q_heads)
        check_heads("Lines' offsets", len(self.offsets), num_q_heads)

    def select(self, inputs: AttentionInputs) -> list[Selection]:
        columns, offsets = own_indices(inputs, self.columns), own_indices(inputs, self.offsets)
        return [_given(inputs, columns, offsets)]

    def workspace_bytes(self, work: Workload) -> int:
        return workspace_bytes(work, self.columns.shape[1])


def workspace_bytes(work: Workload, num_columns: int) -> int:
    """The scores of every line, and each gathered column's key, value and bit for each tile."""
    per_column = 2 * work.head_bytes + work.q_len // (8 * BLOCK_Q)
    per_head = 16 * work.kv_len + min(num_columns, work.kv_len) * per_column
    return work.num_q_heads * per_head


def _given(inputs: AttentionInputs, columns: jax.Array, offsets: jax.Array) -> Selection:
    """The selection for index lists [H, n] in any order."""
    batch, capacity = inputs.q.shape[0], inputs.kv.capacity
    offsets = jnp.where(offsets < 0, capacity, offsets)
    chosen = jax.vmap(lambda s: jnp.zeros(capacity, bool).at[s].set(True, mode="drop"))(offsets)
    columns = ranking.sorted_unique(columns, capacity)[:, :capacity]
    return _select(inputs, *(jnp.broadcast_to(x, (batch, *x.shape)) for x in (columns, chosen)))


def estimate(
    inputs: AttentionInputs,
    verticals: jax.Array,
    slashes: jax.Array,
    max_verticals: int,
    max_slashes: int,
) -> Selection:
    """The selection of each head's best lines. Budgets are scalars or [H], with static bounds."""
    column_scores, offset_scores = probes.line_scores(inputs)
    index = jnp.arange(column_scores.shape[-1])

    def best(scores: jax.Array, budget: jax.Array, max_budget: int, forced: int) -> jax.Array:
        scores = jnp.where(index < jnp.minimum(budget, forced)[..., None], jnp.inf, scores)
        return ranking.top_mask(scores, index < inputs.kv.lens[:, None, None], budget, max_budget)

    verticals, slashes = jnp.maximum(verticals, FORCED_COLUMNS), jnp.maximum(slashes, _MIN_OFFSETS)
    max_verticals, max_slashes = max(max_verticals, FORCED_COLUMNS), max(max_slashes, _MIN_OFFSETS)
    columns = best(column_scores, verticals, max_verticals, FORCED_COLUMNS)
    offsets = best(offset_scores, slashes, max_slashes, FORCED_OFFSETS)
    size = min(max_verticals, inputs.kv.capacity)
    return _select(inputs, ranking.true_indices(columns, size), offsets)


def _select(inputs: AttentionInputs, columns: jax.Array, offsets: jax.Array) -> Selection:
    """From ascending `columns` [B, H, n], padded with UNBOUNDED, and a mask [B, H, offsets]."""
    offsets = offsets.at[..., 0].set(True)
    if inputs.window is not None and inputs.window <= offsets.shape[-1]:
        # A gathered column is seen by a whole query tile, so tiles must cover the window's edge.
        offsets = offsets.at[..., inputs.window - 1].set(True)

    # Keys are counted in aligned pieces, backwards from `top`, just past each query tile. That puts
    # a diagonal at the same pieces for every query tile, so one list per head serves them all.
    q_lo, q_hi = inputs.tile_ranges(BLOCK_Q)
    top = round_up(q_lo + BLOCK_Q, KEY_ALIGNMENT)
    needed = jax.vmap(_needed_pieces)(offsets, top[:, 0] - q_lo[:, 0] - BLOCK_Q)
    first_pieces, covered = jax.vmap(jax.vmap(_cover))(needed)
    starts = -(first_pieces[:, :, None, ::-1] * KEY_ALIGNMENT + BLOCK_KV)

    columns = pad_axis(columns, 2, round_up(columns.shape[2], BLOCK_KV), UNBOUNDED)
    keys = columns[:, :, None]
    piece = (top[:, None, :, None] - 1 - keys) // KEY_ALIGNMENT
    in_a_tile = jax.vmap(jax.vmap(lambda table, at: table.at[at].get(mode="clip")))(
        covered, jnp.maximum(piece, 0)
    )
    keep = ~in_a_tile & (keys >= q_hi[:, None, :, None] - (inputs.window or UNBOUNDED))
    k, v = _gather(inputs, columns)
    return Selection(
        bands=(Band(),),
        tiles=TileList(BLOCK_Q, BLOCK_KV, starts, base=top[:, None]),
        columns=Columns(k=k, v=v, keep=ranking.pack_bits(keep)),
        column_keys=columns,
    )


def _needed_pieces(offsets: jax.Array, slack: jax.Array) -> jax.Array:
    """Which pieces the chosen diagonals [H, offsets] touch; `slack` keys lie above the tile."""
    size = round_up(offsets.shape[-1], KEY_ALIGNMENT) + BLOCK_Q + KEY_ALIGNMENT
    padded = jnp.pad(offsets, ((0, 0), (KEY_ALIGNMENT, size - offsets.shape[-1])))
    ends = lax.dynamic_slice_in_dim(padded, KEY_ALIGNMENT - slack, size, axis=1)
    ends = ends.reshape(len(offsets), -1, KEY_ALIGNMENT)
    # A diagonal spans BLOCK_Q keys, and so one piece more unless it ends on a piece's edge.
    span = BLOCK_Q // KEY_ALIGNMENT
    unaligned = jnp.pad(ends[..., 1:].any(-1), ((0, 0), (span, 0)))[:, :-span]
    return _extend(ends.any(-1), span) | unaligned


def _cover(needed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Covers the needed pieces with the fewest tiles, each starting at the first piece left over.

    Returns each tile's first piece, padded with the number of pieces, and a mask of those covered.
    """
    end = len(needed)
    next_needed = lax.cummin(jnp.where(needed, jnp.arange(end, dtype=jnp.int32), end), reverse=True)
    jump = pad_axis(next_needed[_TILE_PIECES:], 0, end + 1, end)
    tiles = jnp.arange(-(-end // _TILE_PIECES), dtype=jnp.int32)

    # Tile n is n jumps from the first. Squaring the jump takes them one bit of n at a time.
    def take_bit(bit: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        firsts, jump = state
        return jnp.where(tiles >> bit & 1, jump[firsts], firsts), jump[jump]

    state = (jnp.full_like(tiles, next_needed[0]), jump)
    # Two steps at a time swap buffers, where a single step would copy its result back.
    firsts, _ = lax.fori_loop(0, len(tiles).bit_length(), take_bit, state, unroll=2)
    return firsts, _extend(jnp.zeros(end, bool).at[firsts].set(True, mode="drop"), _TILE_PIECES)


def _extend(mask: jax.Array, length: int) -> jax.Array:
    """Turns each True on the last axis into a run of `length`."""
    ones = (1,) * (mask.ndim - 1)
    padding = [(0, 0)] * len(ones) + [(length - 1, 0)]
    return lax.reduce_window(mask, False, lax.bitwise_or, (*ones, length), (*ones, 1), padding)


def _gather(inputs: AttentionInputs, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each head's columns as compact k and v, [B, H, columns, D]. Padding repeats a real key."""
    slots = inputs.kv.slots(jnp.arange(len(columns))[:, None, None], columns)
    return for_each_head(inputs.kv.k, slots), for_each_head(inputs.kv.v, slots)
