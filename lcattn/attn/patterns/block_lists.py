"""What the block patterns share: a list of key blocks for each head and query block."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.attn.patterns import probes
from lcattn.attn.planning.inputs import AttentionInputs, Workload
from lcattn.attn.planning.planner import Band, Selection, TileList
from lcattn.pallas_kernels.plan import KEY_ALIGNMENT
from lcattn.shapes import UNBOUNDED, pad_axis, round_up

_SLAB_SCORES = 2**27
"""Query blocks are scored in slabs of about this many floats, so that memory stays linear."""


class Grid:
    """The key blocks that some query blocks see, as masks [B, 1, query blocks, key blocks]."""

    def __init__(self, inputs: AttentionInputs, q_blocks: jax.Array, block_size: int) -> None:
        q_lo, q_hi = (x[:, None, q_blocks, None] for x in inputs.tile_ranges(block_size))
        key_lo = jnp.arange(0, inputs.kv.capacity, block_size)
        key_hi = key_lo + block_size
        end = q_hi if inputs.causal else inputs.kv.lens[:, None, None, None]
        self.visible = (key_lo < end) & (key_hi > q_lo + 1 - (inputs.window or UNBOUNDED))
        self.diagonal = self.visible & (key_hi > q_lo)
        self.first = self.visible & (key_lo == 0)


def key_means(inputs: AttentionInputs, block_size: int) -> jax.Array:
    """The mean of each block's keys, [B, key blocks, K, D] in float32.

    A sequence's last block may hold anything. It is always on the diagonal, where no score counts.
    """
    kv, num_blocks = inputs.kv, -(-inputs.kv.capacity // block_size)
    page_size = math.gcd(kv.page_size, block_size)
    starts = inputs.cp.own(num_blocks * block_size // page_size, page_size) * page_size
    pages = kv.slots(jnp.arange(len(kv.lens))[:, None], starts) // page_size
    k = kv.k.reshape(-1, page_size, kv.k[0].size).at[pages].get(mode="promise_in_bounds")
    # On an H100, XLA's reduction of a gather is five times slower than these additions.
    parts = (kv.as_values(part).astype(jnp.float32) for part in jnp.split(k, KEY_ALIGNMENT, axis=2))
    sums = lax.optimization_barrier(functools.reduce(jnp.add, parts))
    blocks = sums.reshape(len(pages), -1, block_size // KEY_ALIGNMENT, *kv.k.shape[1:])
    means = blocks.sum(2) / block_size
    means = means if kv.centres is None else means + kv.centres
    return inputs.cp.in_order(means, num_blocks, block_size)


def query_means(inputs: AttentionInputs, block_size: int) -> jax.Array:
    """The mean of each block's real queries in each rotation, [R, B, Q, H, D] in float32."""
    (batch, length), means = inputs.q.shape[:2], []
    size = round_up(length, block_size)
    is_real = (jnp.arange(size) < inputs.q_lens[:, None]).reshape(batch, -1, block_size, 1, 1)
    for n in range(probes.num_rotations(inputs)):
        q = pad_axis(inputs.positions.rotate_probes(inputs.q, inputs.q_index, n), 1, size)
        q = jnp.where(is_real, q.reshape(batch, -1, block_size, *q.shape[2:]), 0)
        means.append(q.astype(jnp.float32).sum(2) / jnp.maximum(is_real.sum(2), 1))
    return jnp.stack(means)


def mean_scores(
    inputs: AttentionInputs, q: jax.Array, k: jax.Array, first_query: jax.Array, block_size: int
) -> jax.Array:
    """The matmuls [B, H, Q, N] of means q [R, B, Q, H, D] and k [B, N, K, D].

    Each takes the rotation with which the query block's `first_query` [B, Q] sees the key block.
    """
    _, batch, num_q_blocks, num_q_heads, head_dim = q.shape
    key_lo, _ = probes.key_ranges(inputs, first_query)
    block_ends = (jnp.arange(k.shape[1]) + 1) * block_size

    precision = lax.Precision.HIGHEST if q.dtype == jnp.float32 else None

    def qk(rotation: int) -> jax.Array:
        # Unlike einsum, this leaves the compiler no transposition of the large result.
        rows = q[rotation].swapaxes(1, 2).reshape(batch, k.shape[2], -1, head_dim)
        axes = (((3,), (3,)), ((0, 1), (0, 2)))
        found = lax.dot_general(rows, k, axes, precision, preferred_element_type=jnp.float32)
        return found.reshape(batch, num_q_heads, num_q_blocks, -1)

    scores = qk(len(q) - 1)
    for n in reversed(range(len(q) - 1)):
        scores = jnp.where(block_ends > key_lo[:, n, None, :, None], qk(n), scores)
    return scores


def best(scores: jax.Array, visible: jax.Array, count: jax.Array | int, most: int) -> jax.Array:
    """The `count` [..., 1] best visible blocks, ascending, padded with UNBOUNDED to `most`."""
    order = jnp.argsort(jnp.where(visible, -scores, jnp.nan))[..., :most].astype(jnp.int32)
    count = jnp.minimum(count, visible.sum(-1, keepdims=True))
    return jnp.sort(jnp.where(jnp.arange(order.shape[-1]) < count, order, UNBOUNDED))


def in_slabs[T](inputs: AttentionInputs, choose: Callable[[jax.Array], T], block_size: int) -> T:
    """Joins the arrays of `choose(query blocks)`, each [B, H, slab, ...], over all query blocks.

    Devices that share the keys share the slabs, so `choose` must exchange nothing between them.
    """
    (batch, q_len, num_q_heads, _), cp = inputs.q.shape, inputs.cp
    num_blocks = -(-q_len // block_size)
    floats = batch * num_q_heads * -(-inputs.kv.capacity // block_size)
    num_slabs = round_up(min(num_blocks, -(-num_blocks * floats // _SLAB_SCORES)), cp.count)
    q_blocks = jnp.minimum(jnp.arange(round_up(num_blocks, num_slabs)), num_blocks - 1)

    def join(slabs: jax.Array) -> jax.Array:
        shape = (batch, num_q_heads, len(q_blocks), *slabs.shape[4:])
        return jnp.moveaxis(slabs, 0, 2).reshape(shape)[:, :, :num_blocks]

    if cp.count == 1:
        return jax.tree.map(join, lax.map(choose, q_blocks.reshape(num_slabs, -1)))
    mine = q_blocks.reshape(cp.count, num_slabs // cp.count, -1)[cp.device()]
    return jax.tree.map(lambda slabs: join(cp.join(slabs)), lax.map(choose, mine))


def select(indices: jax.Array, block_size: int) -> Selection:
    starts = (jnp.minimum(indices, UNBOUNDED // block_size) * block_size).astype(jnp.int32)
    return Selection(bands=(Band(),), tiles=TileList(block_size, block_size, starts))


def workspace_bytes(work: Workload, block_size: int, longest_list: int) -> int:
    """Two copies of the lists, and one slab's scores in each rotation and as they are ranked."""
    rows = (work.q_len // block_size + 1) * work.num_q_heads
    scores = min(rows * (work.kv_len // block_size + 1), _SLAB_SCORES)
    return 4 * (2 * rows * longest_list + 4 * scores)
