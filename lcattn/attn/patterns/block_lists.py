"""What the block patterns share: a list of key blocks for each head and query block."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.attn.inputs import AttentionInputs
from lcattn.attn.patterns.base import Workload
from lcattn.attn.planner import Band, Selection, TileList
from lcattn.shapes import UNBOUNDED, round_up

_SLAB_SCORES = 2**27
"""Query blocks are scored in slabs of about this many floats, so that memory stays linear."""


class Grid:
    """The key blocks that some query blocks see, as masks [B, 1, query blocks, key blocks]."""

    def __init__(self, inputs: AttentionInputs, q_blocks: jax.Array, block_size: int) -> None:
        q_lo, q_hi = (x[:, None, q_blocks, None] for x in inputs.tile_ranges(block_size))
        key_lo = jnp.arange(0, inputs.kv.capacity, block_size)
        key_hi = key_lo + block_size
        self.visible = (key_lo < q_hi) & (key_hi > q_lo + 1 - (inputs.window or UNBOUNDED))
        self.diagonal = self.visible & (key_hi > q_lo)
        self.first = self.visible & (key_lo == 0)


def rank(
    inputs: AttentionInputs, q_blocks: jax.Array, scores: jax.Array, block_size: int
) -> tuple[jax.Array, jax.Array, Grid]:
    """Orders key blocks: the diagonal, the first, then by score. Returns the scores so ordered."""
    grid = Grid(inputs, q_blocks, block_size)
    largest = jnp.finfo(jnp.float32).max
    priority = jnp.where(grid.diagonal, jnp.inf, jnp.where(grid.first, largest, scores))
    index = lax.broadcasted_iota(jnp.int32, scores.shape, 3)
    operands = (jnp.where(grid.visible, -priority, jnp.inf), index, scores)
    _, order, scores = lax.sort(operands, num_keys=1)
    return order, scores, grid


def take(order: jax.Array, count: jax.Array, most: int) -> jax.Array:
    """The first `count` blocks of each order, ascending and padded with UNBOUNDED."""
    order = order[..., :most]
    return jnp.sort(jnp.where(jnp.arange(order.shape[-1]) < count[..., None], order, UNBOUNDED))


def in_slabs(
    inputs: AttentionInputs,
    choose: Callable[[jax.Array], jax.Array],
    block_size: int,
    floats_per_block: int,
) -> jax.Array:
    """Joins `choose(query blocks)`, each [B, H, slab, n], over all query blocks."""
    batch, q_len, num_q_heads, _ = inputs.q.shape
    num_blocks = -(-q_len // block_size)
    floats = batch * num_q_heads * -(-inputs.kv.capacity // block_size) * floats_per_block
    num_slabs = min(num_blocks, -(-num_blocks * floats // _SLAB_SCORES))
    q_blocks = jnp.minimum(jnp.arange(round_up(num_blocks, num_slabs)), num_blocks - 1)
    lists = jnp.moveaxis(lax.map(choose, q_blocks.reshape(num_slabs, -1)), 0, 2)
    return lists.reshape(batch, num_q_heads, len(q_blocks), -1)[:, :, :num_blocks]


def select(indices: jax.Array, block_size: int) -> Selection:
    starts = (jnp.minimum(indices, UNBOUNDED // block_size) * block_size).astype(jnp.int32)
    return Selection(bands=(Band(),), tiles=TileList(block_size, block_size, starts))


def workspace_bytes(work: Workload, block_size: int) -> int:
    """Two copies of the lists at their longest, and the scores of one slab as they are sorted."""
    num_blocks = (work.q_len // block_size + 1) * (work.kv_len // block_size + 1)
    lists = 2 * 4 * num_blocks * work.num_q_heads
    return lists + min(16 * lists, 2 * 4 * _SLAB_SCORES)
