"""Block-sparse selections: a list of key blocks for each head and query block."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.attn import probes, ranking, xla
from lcattn.attn.planner import Band, Selection, TileList
from lcattn.attn.step import Step
from lcattn.pallas_kernels.plan import PROBE_BLOCK
from lcattn.shapes import UNBOUNDED, pad_axis, round_up

_SLAB_SCORES = 2**27
"""Query blocks are scored in slabs of about this many floats, so that memory stays linear."""

_SAMPLES = 8
"""The queries of each block that `Adaptive` consults."""


def given(step: Step, indices: jax.Array, block_size: int) -> Selection:
    """The selection for block lists [H, query blocks, n] in any order."""
    indices = ranking.sorted_unique(indices, -(-step.kv.capacity // block_size))
    return _select(jnp.broadcast_to(indices, (step.q.shape[0], *indices.shape)), block_size)


def estimate_top_k(step: Step, top_k: int, block_size: int) -> Selection:
    """The `top_k` key blocks by the product of block means."""
    batch, q_len, num_q_heads, head_dim = step.q.shape
    keys = jnp.arange(round_up(step.kv.capacity, block_size))
    k = step.kv.k[step.kv.slots(jnp.arange(batch)[:, None], keys)]
    k_means = _block_means(k, keys < step.kv.lens[:, None], block_size)
    is_query = jnp.arange(q_len) < step.q_lens[:, None]
    q_means = [
        _block_means(step.positions.rotate_probes(step.q, step.q_index, n), is_query, block_size)
        for n in range(probes.num_rotations(step))
    ]

    def choose(q_blocks: jax.Array) -> jax.Array:
        key_lo, _ = probes.key_ranges(step, step.q_index[:, q_blocks * block_size])
        scores = jnp.float32(0)
        for n, means in reversed(list(enumerate(q_means))):
            grouped = means[:, q_blocks].reshape(batch, len(q_blocks), k.shape[2], -1, head_dim)
            products = xla.einsum("btkgd,bskd->bkgts", grouped, k_means)
            products = products.reshape(batch, num_q_heads, len(q_blocks), -1)
            reached = keys[::block_size] + block_size > key_lo[:, n, None, :, None]
            scores = jnp.where(reached, products, scores)
        order, _, grid = _rank(step, q_blocks, scores, block_size)
        count = jnp.maximum(top_k, (grid.diagonal | grid.first).sum(-1))
        return _take(order, jnp.minimum(count, grid.visible.sum(-1)), max(top_k, 3))

    return _select(_in_slabs(step, choose, block_size, floats_per_block=1), block_size)


def estimate_for_recall(step: Step, recall: float, max_density: float) -> Selection:
    """The fewest key blocks that hold `recall` of the attention of sampled queries."""
    size = PROBE_BLOCK
    most = max(2, int(max_density * -(-step.kv.capacity // size)))

    def choose(q_blocks: jax.Array) -> jax.Array:
        # The samples spread evenly over the block's real queries. Their phase changes from one
        # to the next, so that text with a period cannot hide from them.
        filled = jnp.clip(step.q_lens[:, None] - q_blocks * size, 1, size)[..., None]
        n, stride = jnp.arange(_SAMPLES), size // _SAMPLES
        rows = q_blocks[:, None] * size + (n * stride + 3 * n % stride) * filled // size
        mass = probes.block_mass(step, rows.reshape(len(rows), -1), _SAMPLES)
        order, mass, grid = _rank(step, q_blocks, mass, size)
        left = lax.cumsum(mass, axis=3, reverse=True)
        visible = grid.visible.sum(-1)
        count = visible if recall == 1 else (left > (1 - recall) * left[..., :1]).sum(-1)
        count = jnp.minimum(count, (max_density * visible).astype(jnp.int32))
        return _take(order, jnp.maximum(count, grid.diagonal.sum(-1)), most)

    return _select(_in_slabs(step, choose, size, floats_per_block=_SAMPLES), size)


class _Grid:
    """The key blocks that some query blocks see, as masks [B, 1, query blocks, key blocks]."""

    def __init__(self, step: Step, q_blocks: jax.Array, block_size: int) -> None:
        q_lo, q_hi = (x[:, None, q_blocks, None] for x in step.tile_ranges(block_size))
        key_lo = jnp.arange(0, step.kv.capacity, block_size)
        key_hi = key_lo + block_size
        self.visible = (key_lo < q_hi) & (key_hi > q_lo + 1 - (step.window or UNBOUNDED))
        self.diagonal = self.visible & (key_hi > q_lo)
        self.first = self.visible & (key_lo == 0)


def _rank(
    step: Step, q_blocks: jax.Array, scores: jax.Array, block_size: int
) -> tuple[jax.Array, jax.Array, _Grid]:
    """Orders key blocks: the diagonal, the first, then by score. Returns the scores so ordered."""
    grid = _Grid(step, q_blocks, block_size)
    largest = jnp.finfo(jnp.float32).max
    priority = jnp.where(grid.diagonal, jnp.inf, jnp.where(grid.first, largest, scores))
    index = lax.broadcasted_iota(jnp.int32, scores.shape, 3)
    operands = (jnp.where(grid.visible, -priority, jnp.inf), index, scores)
    _, order, scores = lax.sort(operands, num_keys=1)
    return order, scores, grid


def _take(order: jax.Array, count: jax.Array, most: int) -> jax.Array:
    """The first `count` blocks of each order, ascending and padded with UNBOUNDED."""
    order = order[..., :most]
    return jnp.sort(jnp.where(jnp.arange(order.shape[-1]) < count[..., None], order, UNBOUNDED))


def _in_slabs(
    step: Step, choose: Callable[[jax.Array], jax.Array], block_size: int, floats_per_block: int
) -> jax.Array:
    """Joins `choose(query blocks)`, each [B, H, slab, n], over all query blocks."""
    batch, q_len, num_q_heads, _ = step.q.shape
    num_blocks = -(-q_len // block_size)
    floats = batch * num_q_heads * -(-step.kv.capacity // block_size) * floats_per_block
    num_slabs = min(num_blocks, -(-num_blocks * floats // _SLAB_SCORES))
    q_blocks = jnp.minimum(jnp.arange(round_up(num_blocks, num_slabs)), num_blocks - 1)
    lists = jnp.moveaxis(lax.map(choose, q_blocks.reshape(num_slabs, -1)), 0, 2)
    return lists.reshape(batch, num_q_heads, len(q_blocks), -1)[:, :, :num_blocks]


def _block_means(x: jax.Array, valid: jax.Array, block_size: int) -> jax.Array:
    """Means of x [B, n, heads, D] over each block's valid [B, n] rows, in float32."""
    x = jnp.where(valid[..., None, None], x, 0).astype(jnp.float32)
    size = round_up(x.shape[1], block_size)
    sums = pad_axis(x, 1, size).reshape(len(x), -1, block_size, *x.shape[2:]).sum(2)
    counts = pad_axis(valid, 1, size).reshape(len(x), -1, block_size).sum(2)
    return sums / jnp.maximum(counts, 1)[..., None, None]


def _select(indices: jax.Array, block_size: int) -> Selection:
    starts = (jnp.minimum(indices, UNBOUNDED // block_size) * block_size).astype(jnp.int32)
    return Selection(bands=(Band(),), tiles=TileList(block_size, block_size, starts))
