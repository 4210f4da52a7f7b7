"""Ring attention, for arrays that are sharded by token. The keys stay, and the queries move.

In each round all devices attend one device's queries, so no device holds more than its share of
either. The backward pass computes each round again.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.attn.attend import attend
from lcattn.attn.parallel.context_parallel import ContextParallel
from lcattn.attn.parallel.shard_map_rules import TOKEN_ALIGNMENT
from lcattn.attn.patterns import Pattern
from lcattn.attn.planning.inputs import AttentionInputs, Part
from lcattn.pallas_kernels.plan import PROBE_ROWS, PagedKV, State

_PAGE_SIZE = TOKEN_ALIGNMENT


def stripe_kv(
    axes: tuple[str, ...], k: jax.Array, v: jax.Array
) -> tuple[ContextParallel, jax.Array, jax.Array]:
    """Turns each device's run of keys into stripes, which balances causal work.

    A run that does not divide into whole pages for all devices stays, as a single stripe.
    """
    count, length = lax.axis_size(axes), k.shape[1]
    if length % (count * _PAGE_SIZE):
        return ContextParallel(count, length, axes), k, v
    k, v = (lax.all_to_all(x, axes, 1, 1, tiled=True) for x in (k, v))
    return ContextParallel(count, length // count, axes), k, v


def as_pages(cp: ContextParallel, k: jax.Array, v: jax.Array, lens: jax.Array) -> PagedKV:
    """This device's stripes of k and v, [B, S / devices, K, D], behind a page of zeros."""
    batch, num_pages = len(k), k.shape[1] // _PAGE_SIZE
    k, v = (jnp.pad(x.reshape(-1, *x.shape[2:]), ((_PAGE_SIZE, 0), (0, 0), (0, 0))) for x in (k, v))
    own = 1 + jnp.arange(batch * num_pages, dtype=jnp.int32).reshape(batch, -1)
    places = cp.own(num_pages * cp.count, _PAGE_SIZE)
    table = jnp.zeros((batch, num_pages * cp.count), jnp.int32).at[:, places].set(own)
    return PagedKV(k=k, v=v, page_table=table, lens=lens, page_size=_PAGE_SIZE)


def ring_attention(whole: AttentionInputs, pattern: Pattern) -> State:
    """`whole` has the lengths of the whole call, and this device's run of its queries."""
    cp, (batch, length), last_q = whole.cp, whole.q.shape[:2], _last_queries(whole)

    def flat(x: jax.Array) -> jax.Array:
        return x.reshape(-1, *x.shape[2:])

    def by_sequence(x: jax.Array) -> jax.Array:
        return x[: batch * length].reshape(batch, length, *x.shape[1:])

    @jax.checkpoint
    def attend_round(its: tuple[jax.Array, jax.Array]) -> State:
        device, share = its
        inputs = dataclasses.replace(
            whole,
            q=by_sequence(cp.join(share)),
            q_lens=jnp.clip(whole.q_lens - device * length, 0, length),
            part=Part(first=device * length, q_lens=whole.q_lens, last_q=last_q),
        )
        out, lse, _ = attend(inputs, pattern)
        return cp.merge_and_split(flat(out), flat(lse))

    states = lax.map(attend_round, (jnp.arange(cp.count), cp.exchange(flat(whole.q))))
    out, lse = (by_sequence(flat(cp.exchange(flat(x)))) for x in states)
    return out, lse


def _last_queries(whole: AttentionInputs) -> jax.Array:
    cp, length = whole.cp, whole.q.shape[1]
    rows = jnp.maximum(whole.q_lens - PROBE_ROWS, 0)[:, None] + jnp.arange(PROBE_ROWS)
    q = lax.stop_gradient(whole.q)[jnp.arange(len(rows))[:, None], rows % length]
    return cp.sum(jnp.where((rows // length == cp.device())[..., None, None], q, 0))
