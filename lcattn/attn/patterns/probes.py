"""Measures the attention of a few queries, the probes, for the estimators to choose from."""

import dataclasses

import jax
import jax.numpy as jnp

from lcattn.attn.planning.inputs import AttentionInputs
from lcattn.attn.positions.dual_chunk import Rotation
from lcattn.pallas_kernels.plan import PROBE_ROWS, Probes
from lcattn.shapes import UNBOUNDED, pad_axis


def line_scores(inputs: AttentionInputs) -> tuple[jax.Array, jax.Array]:
    """The last 64 queries' attention, summed by key and by offset: two arrays [B, H, keys]."""
    inputs = jax.lax.stop_gradient(inputs)
    if (part := inputs.part) is not None:
        q_lens = jnp.minimum(part.q_lens, PROBE_ROWS)
        inputs = dataclasses.replace(inputs, q=part.last_q, q_lens=q_lens, part=None)
    rows = inputs.q_lens[:, None] - PROBE_ROWS + jnp.arange(PROBE_ROWS)
    probes = make(inputs, rows, as_attended=False)
    if inputs.cp.count > 1:
        columns, diagonals = _line_sums_by_stripe(inputs, probes)
    else:
        lse = finite(jax.nn.logsumexp(inputs.backend.block_lse(probes, inputs.kv), axis=2))
        columns, diagonals = inputs.backend.line_sums(probes, inputs.kv, lse)
    # A diagonal is filed under the key at which it meets the last query.
    return columns, jax.vmap(lambda x, n: jnp.roll(x[:, ::-1], n, axis=1))(
        diagonals, inputs.kv.lens
    )


def _line_sums_by_stripe(inputs: AttentionInputs, probes: Probes) -> tuple[jax.Array, jax.Array]:
    """Takes each of a device's stripes as a sequence of its own, and joins the sums of all.

    It has a page of zeros after it, since its diagonals are filed up to 63 keys past its end.
    """
    kv, cp, size = inputs.kv, inputs.cp, inputs.cp.size
    batch, num_stripes, span = len(kv.lens), -(-kv.capacity // size), size + kv.page_size
    firsts = cp.own(num_stripes, size) * size
    places = (firsts[:, None] + jnp.arange(0, span, kv.page_size)) // kv.page_size
    table = jnp.take(kv.page_table, places, axis=1, mode="fill", fill_value=0)
    lens = jnp.clip(kv.lens[:, None] - firsts, 0, span)
    own = dataclasses.replace(kv, page_table=table.reshape(lens.size, -1), lens=lens.ravel())
    lo, hi = (
        jnp.clip(x[:, None] - firsts[:, None, None], 0, size).reshape(-1, *x.shape[1:])
        for x in (probes.lo, probes.hi)
    )
    probes = Probes(
        q=jnp.repeat(probes.q, len(firsts), axis=1),
        lo=jnp.where(lo < hi, lo, UNBOUNDED),
        hi=jnp.where(lo < hi, hi, 0),
        scoring=probes.scoring,
    )

    def from_all(x: jax.Array) -> jax.Array:
        return cp.in_order(x.reshape(batch, -1, *x.shape[1:]), num_stripes, size)

    by_stripe = from_all(jax.nn.logsumexp(inputs.backend.block_lse(probes, own), axis=2))
    lse = jnp.repeat(finite(jax.nn.logsumexp(by_stripe, axis=1)), len(firsts), axis=0)

    def joined(sums: jax.Array) -> jax.Array:
        sums = from_all(sums[..., : size + PROBE_ROWS]).swapaxes(1, 2)
        inside, past_the_end = jnp.split(sums, [size], axis=3)
        whole = inside.at[:, :, 1:].add(pad_axis(past_the_end[:, :, :-1], 3, size))
        return whole.reshape(*whole.shape[:2], -1)[..., : kv.capacity]

    columns, diagonals = inputs.backend.line_sums(probes, own, lse)
    return joined(columns), joined(diagonals)


def num_rotations(inputs: AttentionInputs) -> int:
    chunks = inputs.positions.dual_chunk
    return 1 if chunks is None or inputs.kv.capacity <= chunks.chunk_len else 3


def key_ranges(inputs: AttentionInputs, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The keys that tokens `index` [B, n] see with each rotation, as lo and hi [B, R, n]."""
    edges = [index + 1, jnp.maximum(index + 1 - (inputs.window or UNBOUNDED), 0)]
    if (chunks := inputs.positions.dual_chunk) and num_rotations(inputs) > 1:
        start = index - index % chunks.chunk_len
        edges[1:1] = [jnp.maximum(start - n * chunks.chunk_len, edges[-1]) for n in (0, 1)]
    return jnp.stack(edges[1:], axis=1), jnp.stack(edges[:-1], axis=1)


def make(inputs: AttentionInputs, rows: jax.Array, *, as_attended: bool) -> Probes:
    """Probes from the queries `rows` [B, n]. A row outside the real queries sees no key.

    They stand where attention puts them, or else where dual chunk's diagonals stay visible.
    """
    real = (rows >= 0) & (rows < inputs.q_lens[:, None])
    rows = jnp.where(real, rows, 0).astype(jnp.int32)
    q, index = inputs.q[jnp.arange(len(rows))[:, None], rows], inputs.offsets[:, None] + rows
    lo, hi = key_ranges(inputs, index)
    seen, positions = real[:, None] & (lo < hi), inputs.positions
    if as_attended:
        q = positions.rotate_queries(q, index, [Rotation(index, n) for n in range(lo.shape[1])])
    else:
        q = jnp.stack([positions.rotate_probes(q, index, n) for n in range(lo.shape[1])])
    return Probes(
        q=q,
        lo=jnp.where(seen, lo, UNBOUNDED),
        hi=jnp.where(seen, hi, 0),
        scoring=inputs.scoring,
    )


def finite(lse: jax.Array) -> jax.Array:
    """An lse to subtract, with 0 for that of no keys."""
    return jnp.where(jnp.isinf(lse), 0, lse)
