"""Multi-head latent attention (MLA): all heads' keys and values come from one latent a token.

A latent is `[c, k_rope]`. A head's key is `[U c, k_rope]`, and its value is `V c`. There are two
ways to attend them. Expanding computes those keys and values. Absorbing moves U into the query and
V behind the output, so that every head reads the latents themselves, as both keys and values.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.attn.attend import Attended, attend, merged
from lcattn.attn.backends.xla import XLA
from lcattn.attn.parallel.context_parallel import ONE_DEVICE
from lcattn.attn.patterns import Dense
from lcattn.attn.patterns.base import InLayer, Pattern
from lcattn.attn.planning.inputs import AttentionInputs, pad_heads
from lcattn.attn.planning.planner import Band, Selection
from lcattn.pallas_kernels.plan import PagedKV
from lcattn.shapes import pad_axis

_EXPANDING_PAYS = 256
"""Expansion is paid for each key, and absorption for each pair. With DeepSeek's sizes they cost
the same at 171 queries, and rows of at least this many expand."""


class Expansion(NamedTuple):
    """U and V, for the heads of one device."""

    keys: jax.Array  # [H, the key's features with no RoPE, rank]
    values: jax.Array  # [H, the value's features, rank]

    def expand(self, latents: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Turns latents [..., 1, D] into keys and values [..., H, their sizes]."""
        c, k_rope = jnp.split(latents[..., 0, :], [self.keys.shape[2]], axis=-1)
        k, v = (_matmul("...r,hdr->...hd", c, matrix) for matrix in self)
        k_rope = jnp.broadcast_to(k_rope[..., None, :], (*k.shape[:-1], k_rope.shape[-1]))
        return jnp.concatenate([k, k_rope], axis=-1), v

    def absorb(self, q: jax.Array) -> jax.Array:
        """Queries [..., H, D] whose products with latents are those of q with their keys."""
        q_plain, q_rope = jnp.split(q, [self.keys.shape[1]], axis=-1)
        absorbed = _matmul("...hd,hdr->...hr", q_plain, self.keys)
        return jnp.concatenate([absorbed, q_rope], axis=-1)

    def values_of(self, out: jax.Array) -> jax.Array:
        """Turns each head's weighted sum of latents [..., H, D] into its sum of values."""
        c = out[..., : self.values.shape[2]]
        return _matmul("...hr,hdr->...hd", c, self.values)


def attend_latents(
    expansion: Expansion,
    pattern: Pattern,
    walk: Callable[[AttentionInputs], Attended],
    inputs: AttentionInputs,
) -> Attended:
    """Attends a cache of latents. `walk` is what would attend a cache of keys and values."""
    backend, q = inputs.backend, inputs.q[..., : inputs.positions.head_dim]

    def with_queries(q: jax.Array, value_dim: int) -> AttentionInputs:
        return dataclasses.replace(
            inputs,
            q=pad_axis(q, -1, backend.padded_head_dim(max(q.shape[-1], value_dim))),
            kv=dataclasses.replace(inputs.kv, value_dim=value_dim),
            positions=dataclasses.replace(inputs.positions, head_dim=q.shape[-1]),
        )

    # The kernels absorb only at decode.
    if q.shape[1] >= (_EXPANDING_PAYS if backend is XLA else 2):
        expanding = with_queries(q, expansion.values.shape[1])
        if type(pattern) is Dense:
            return _attend_expanded(expanding, expansion)
        # A user's pattern may compare heads.
        if pattern.is_built_in and not (isinstance(pattern, InLayer) and pattern.per_query):
            return _attend_by_heads(expanding, expansion, pattern)
    absorbed = walk(with_queries(expansion.absorb(q), expansion.values.shape[2]))
    return absorbed._replace(out=expansion.values_of(absorbed.out))


def _attend_expanded(inputs: AttentionInputs, expansion: Expansion) -> Attended:
    """Dense attention over cached latents, expanded a piece at a time and merged by LSE."""
    latents, (batch, q_len, *_) = inputs.kv, inputs.q.shape
    value_dim = expansion.values.shape[1]
    width, page_size = latents.page_table.shape[1], latents.page_size
    cp, num_pages = inputs.cp, min(width, 2 * -(-q_len // page_size))
    if cp.count > 1:  # Each device's pieces are its stripes.
        inputs = dataclasses.replace(inputs, cp=ONE_DEVICE)
        num_pages = cp.size // page_size
    size, rows = num_pages * page_size, jnp.arange(batch, dtype=jnp.int32)[:, None]
    # Every piece lies in the same few pages, so keys keep their indices and their masks.
    page_table = rows * num_pages + jnp.arange(width, dtype=jnp.int32) % num_pages

    def add_piece(n: jax.Array, so_far: Attended) -> Attended:
        if cp.count > 1:
            n = n * cp.count + cp.device()
        slots = latents.slots(rows, n * size + jnp.arange(size, dtype=jnp.int32)).ravel()
        piece = _expanded(inputs, expansion, latents.k[slots], page_table)
        band = Band(first_key=n * size, key_limit=(n + 1) * size)
        new = attend(dataclasses.replace(inputs, kv=piece), Selection(bands=(band,)))
        out = new.out[..., :value_dim].astype(jnp.float32)
        return merged(XLA, new._replace(out=out), so_far)

    empty = Attended.empty(inputs, jnp.float32)  # Or the rounding of each merge would add up.
    result = lax.fori_loop(0, -(-latents.lens.max() // (size * cp.count)), add_piece, empty)
    if cp.count > 1:  # Between them, the devices have computed every pair.
        result = result._replace(counts=result.counts.at[..., 0].set(result.counts[..., 1]))
    return result._replace(out=result.out.astype(inputs.q.dtype))


def _attend_by_heads(inputs: AttentionInputs, expansion: Expansion, pattern: Pattern) -> Attended:
    """A sparse pattern chooses among all the keys, so all are expanded, for a few heads at a time.

    Those take about the memory of dense attention's piece, unless one head alone takes more.
    """
    latents, (batch, q_len, num_heads, _) = inputs.kv, inputs.q.shape
    stored, page_table = latents.k, latents.page_table
    if batch * latents.capacity < len(stored):  # The pool also holds other sequences.
        stored = stored.reshape(-1, latents.page_size, *stored.shape[1:])[page_table]
        stored = stored.reshape(-1, *latents.k.shape[1:])
        page_table = jnp.arange(page_table.size, dtype=jnp.int32).reshape(page_table.shape)
    most = max(2 * batch * q_len * num_heads // len(stored), 1)
    size = max(n for n in range(1, most + 1) if num_heads % n == 0)
    numbers = jnp.arange(num_heads, dtype=jnp.int32) if inputs.heads is None else inputs.heads

    def add_heads(n: jax.Array, so_far: Attended) -> Attended:
        def own(x: jax.Array, axis: int = 0) -> jax.Array:
            return lax.dynamic_slice_in_dim(x, n * size, size, axis)

        kv = _expanded(inputs, Expansion(*map(own, expansion)), stored, page_table)
        part = dataclasses.replace(inputs, q=own(inputs.q, 2), kv=kv, heads=own(numbers))
        results = zip(so_far, attend(part, pattern), (2, 2, 1), strict=True)
        return Attended(
            *(lax.dynamic_update_slice_in_dim(x, new, n * size, axis) for x, new, axis in results)
        )

    return lax.fori_loop(0, num_heads // size, add_heads, Attended.empty(inputs, inputs.q.dtype))


def _expanded(
    inputs: AttentionInputs, expansion: Expansion, stored: jax.Array, page_table: jax.Array
) -> PagedKV:
    """The keys and values of some cached latents [slots, 1, D], which `page_table` maps."""
    (_, key_dim, rank), latents = expansion.keys.shape, inputs.kv
    values = latents.as_values(stored[..., : rank + inputs.positions.head_dim - key_dim])
    k, v = pad_heads(inputs.backend, *expansion.expand(values))
    return dataclasses.replace(latents, k=k, v=v, page_table=page_table, centres=None)


def _matmul(spec: str, x: jax.Array, matrix: jax.Array) -> jax.Array:
    """Float32 inputs are not rounded to TF32 on a GPU."""
    return jnp.einsum(spec, x, matrix, precision="highest" if x.dtype == jnp.float32 else None)
