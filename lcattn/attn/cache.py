"""The paged KV cache on the device. The host allocates pages; the device only reads tables."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Sharding
from jax.typing import DTypeLike

from lcattn.attn.attend import Attended, attend
from lcattn.attn.patterns import Pattern
from lcattn.attn.positions import DualChunk, Positions
from lcattn.attn.rope import Rope
from lcattn.attn.shared_prefix import SharedPrefixes, attend_shared
from lcattn.attn.step import Step
from lcattn.pallas_kernels.plan import PagedKV
from lcattn.shapes import static

PAGE_SIZE = 256


class LayerCache(NamedTuple):
    """One layer's pages, end to end. Keys are stored rotated."""

    k: jax.Array  # [slots, K, D]
    v: jax.Array

    @classmethod
    def zeros(
        cls, shape: tuple[int, int, int], dtype: DTypeLike, sharding: Sharding | None = None
    ) -> "LayerCache":
        return cls(*(jnp.zeros(shape, dtype, device=sharding) for _ in cls._fields))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Batch:
    """Where a step's tokens [B, T] stand in their sequences and in the cache."""

    page_table: jax.Array  # [B, pages per sequence]
    q_lens: jax.Array  # [B]: the real tokens of this step; 0 for an idle row
    kv_lens: jax.Array  # [B]: each sequence's length, this step included
    prompt_lens: jax.Array  # [B]
    shared: SharedPrefixes | None = None  # only for dense decode
    backend: str = static()
    dual_chunk: DualChunk | None = static(default=None)
    page_size: int = static(default=PAGE_SIZE)
    aligned: bool = static(default=False)  # every row starts at a multiple of 128


def attend_cached(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cache: LayerCache,
    batch: Batch,
    pattern: Pattern,
    *,
    rope: Rope,
    window: int | None,
    heads: jax.Array | None = None,
) -> tuple[Attended, LayerCache]:
    """Appends un-rotated k and v [B, T, K, D] to the cache, and attends q [B, T, H, D] over it."""
    positions = Positions(rope=rope, dual_chunk=batch.dual_chunk, prompt_lens=batch.prompt_lens)
    kv = PagedKV(
        k=cache.k,
        v=cache.v,
        page_table=batch.page_table,
        lens=batch.kv_lens,
        page_size=batch.page_size,
    )
    step = Step(
        q=q,
        q_lens=batch.q_lens,
        kv=kv,
        positions=positions,
        heads=heads,
        scale=q.shape[-1] ** -0.5,
        backend=batch.backend,
        window=window,
        aligned=batch.aligned,
    )
    index = step.q_index
    slots = kv.slots(jnp.arange(len(index))[:, None], index)
    # Padding goes past the end to be dropped; -1 would wrap around to the last slot. With no two
    # slots alike, a GPU needs no atomic writes.
    beyond = len(cache.k) + jnp.arange(index.size).reshape(index.shape)
    slots = jnp.where(index < batch.kv_lens[:, None], slots, beyond)
    cache = LayerCache(
        cache.k.at[slots].set(positions.rotate_keys(k, index), mode="drop", unique_indices=True),
        cache.v.at[slots].set(v, mode="drop", unique_indices=True),
    )
    step = dataclasses.replace(step, kv=dataclasses.replace(kv, k=cache.k, v=cache.v))
    if batch.shared is not None and window is None:
        return attend_shared(step, batch.shared), cache
    return attend(step, pattern), cache
