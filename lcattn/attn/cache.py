"""Attention over the paged KV cache. The host allocates pages; the device only reads tables."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from lcattn.attn.attend import Attended, attend
from lcattn.attn.backends.protocol import Backend
from lcattn.attn.cascade import SharedPrefixes, attend_cascade
from lcattn.attn.context import QKV, AttentionOutput, LayerSpec
from lcattn.attn.inputs import AttentionInputs, pad_heads
from lcattn.attn.patterns import Dense, Pattern
from lcattn.attn.positions import DualChunk, Positions
from lcattn.pallas_kernels.plan import PagedKV
from lcattn.shapes import static

PAGE_SIZE = 256


class LayerCache(NamedTuple):
    """One layer's pages, end to end. Keys are stored rotated."""

    k: jax.Array  # [slots, K, D]
    v: jax.Array


class Packing(NamedTuple):
    """Maps the N prefill tokens of a step, which lie end to end, to their rows and back."""

    query_starts: jax.Array  # [B]: each row's first token
    places: jax.Array  # [N]: each token's place in the flattened rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Rows:
    """B runs of up to `row_len` tokens, each of which continues a sequence in the cache.

    In a packed batch a row is one query tile, so a chunk of a prompt may take several.
    """

    page_table: jax.Array  # [B, pages per sequence]
    q_lens: jax.Array  # [B]: the real tokens of each row; 0 for an idle one
    kv_lens: jax.Array  # [B]: the sequence's length up to the row's end
    prompt_lens: jax.Array  # [B]
    packing: Packing | None = None  # None if the tokens already come as [B, row_len]
    row_len: int = static(default=1)
    aligned: bool = static(default=False)  # every row starts at a multiple of 128

    def gather(self, x: jax.Array) -> jax.Array:
        """Tokens [N, ...] as rows [B, row_len, ...]."""
        if self.packing is None:
            return x.reshape(-1, self.row_len, *x.shape[1:])
        tokens = self.packing.query_starts[:, None] + jnp.arange(self.row_len)
        return jnp.take(x, tokens, axis=0, mode="clip")

    def scatter(self, x: jax.Array) -> jax.Array:
        """Rows [B, row_len, ...] as tokens [N, ...]."""
        x = x.reshape(-1, *x.shape[2:])
        return x if self.packing is None else jnp.take(x, self.packing.places, axis=0, mode="clip")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionMetadata:
    """The tokens of an engine step: one for each decode row, and then those of the prefill rows."""

    decodes: Rows | None = None
    prefills: Rows | None = None
    shared: SharedPrefixes | None = None  # the decode rows that start with the same pages
    decode_pattern: Pattern = dataclasses.field(default_factory=Dense)
    backend: Backend = static()
    dual_chunk: DualChunk | None = static(default=None)

    @property
    def num_decode_rows(self) -> int:
        return 0 if self.decodes is None else len(self.decodes.q_lens)

    @property
    def num_tokens(self) -> jax.Array | None:
        rows = self.prefills
        if rows is None or (rows.packing is None and len(rows.q_lens) > 1):
            return None
        return self.num_decode_rows + rows.q_lens.sum()

    def attend(
        self, qkv: QKV, cache: LayerCache, pattern: Pattern | None, layer: LayerSpec
    ) -> AttentionOutput:
        """Appends k and v to the cache, and attends q over it; `pattern` is the prefill rows'.

        Reports the `Counts` of each prefill row: [B, NUM_COUNTS].
        """
        q, k, v = (x.reshape(-1, *x.shape[2:]) for x in qkv)
        first, rest = slice(self.num_decode_rows), slice(self.num_decode_rows, None)
        # Every write comes before any read, since a row may attend what another one brings.
        for rows, tokens in ((self.decodes, first), (self.prefills, rest)):
            if rows is not None:
                cache = self.write(
                    cache, rows, rows.gather(k[tokens]), rows.gather(v[tokens]), layer
                )

        outs, counts = [], None
        if (rows := self.decodes) is not None:
            decoded = self.read(cache, rows, rows.gather(q[first]), self.decode_pattern, layer)
            outs.append(rows.scatter(decoded.out))
        if (rows := self.prefills) is not None:
            assert pattern is not None
            prefilled = self.read(cache, rows, rows.gather(q[rest]), pattern, layer)
            outs.append(rows.scatter(prefilled.out))
            real = None if layer.is_real_head is None else layer.is_real_head[:, None]
            counts = prefilled.counts.sum(1, where=real)
        return AttentionOutput(jnp.concatenate(outs).reshape(qkv[0].shape), cache, counts)

    def write(
        self, cache: LayerCache, rows: Rows, k: jax.Array, v: jax.Array, layer: LayerSpec
    ) -> LayerCache:
        """Stores un-rotated k and v [B, row_len, K, D]."""
        index = (rows.kv_lens - rows.q_lens)[:, None] + jnp.arange(rows.row_len, dtype=jnp.int32)
        slots = _paged(cache, rows).slots(jnp.arange(len(index))[:, None], index)
        # Padding goes past the end to be dropped; -1 would wrap around to the last slot. With no
        # two slots alike, a GPU needs no atomic writes.
        beyond = len(cache.k) + jnp.arange(index.size).reshape(index.shape)
        slots = jnp.where(index < rows.kv_lens[:, None], slots, beyond)
        k = self._positions(rows, layer, k).rotate_keys(k, index)
        k, v = pad_heads(k, self.backend), pad_heads(v, self.backend)
        return LayerCache(
            cache.k.at[slots].set(k, mode="drop", unique_indices=True),
            cache.v.at[slots].set(v, mode="drop", unique_indices=True),
        )

    def read(
        self, cache: LayerCache, rows: Rows, q: jax.Array, pattern: Pattern, layer: LayerSpec
    ) -> Attended:
        """Attends un-rotated q [B, row_len, H, D] over the cache."""
        inputs = AttentionInputs(
            q=pad_heads(q, self.backend),
            q_lens=rows.q_lens,
            kv=_paged(cache, rows),
            positions=self._positions(rows, layer, q),
            heads=layer.heads,
            scale=q.shape[-1] ** -0.5,
            backend=self.backend,
            window=pattern.limiting_window(layer.window),
            aligned=rows.aligned,
        )
        if rows is self.decodes and self.shared is not None and inputs.window is None:
            return attend_cascade(inputs, self.shared)
        return attend(inputs, pattern)

    def _positions(self, rows: Rows, layer: LayerSpec, x: jax.Array) -> Positions:
        return Positions.of(layer.rope, self.dual_chunk, rows.prompt_lens, x.shape[-1])


def _paged(cache: LayerCache, rows: Rows) -> PagedKV:
    return PagedKV(
        k=cache.k, v=cache.v, page_table=rows.page_table, lens=rows.kv_lens, page_size=PAGE_SIZE
    )
