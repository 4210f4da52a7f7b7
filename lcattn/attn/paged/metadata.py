"""Attention over the paged KV cache. The host allocates pages; the device only reads tables."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from lcattn.attn.attend import Attended, attend, attend_in_splits
from lcattn.attn.backends.protocol import Backend
from lcattn.attn.context import QKV, AttentionOutput, LayerAttention
from lcattn.attn.indexer import Index
from lcattn.attn.mla import attend_latents
from lcattn.attn.paged import draft_attention
from lcattn.attn.paged.cascade import SharedPrefixes, attend_cascade
from lcattn.attn.paged.fp8_cache import Fp8Scaling, to_fp8_bits
from lcattn.attn.paged.packing import Packing
from lcattn.attn.paged.spec import PAGE_SIZE, LayerCache
from lcattn.attn.parallel.context_parallel import ONE_DEVICE, ContextParallel
from lcattn.attn.patterns import Dense, ModelPattern, Pattern
from lcattn.attn.planning.inputs import AttentionInputs, pad_heads
from lcattn.attn.positions.dual_chunk import DualChunk, Positions
from lcattn.attn.recurrent.state_cache import Recurrence, StateRows
from lcattn.fp8 import FP8_BITS
from lcattn.pallas_kernels.plan import PagedKV
from lcattn.shapes import pad_axis, static

_FP8_PAYS = 512
"""Each row first rounds or transposes all of its values, which needs many queries to pay."""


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
    key_splits: int = static(default=1)  # for dense attention

    @property
    def num_tokens(self) -> int:
        """Padding included."""
        return len(self.q_lens) * self.row_len if self.packing is None else len(self.packing.places)

    @property
    def positions(self) -> jax.Array:
        """Each token's place in its sequence: [B, row_len]."""
        return (self.kv_lens - self.q_lens)[:, None] + jnp.arange(self.row_len, dtype=jnp.int32)

    def gather(self, x: jax.Array) -> jax.Array:
        """Tokens [N, ...] as rows [B, row_len, ...]."""
        if self.packing is None:
            return x.reshape(-1, self.row_len, *x.shape[1:])
        return self.packing.gather(x, self.row_len)

    def scatter(self, x: jax.Array) -> jax.Array:
        """Rows [B, row_len, ...] as tokens [N, ...]."""
        return x.reshape(-1, *x.shape[2:]) if self.packing is None else self.packing.scatter(x)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionMetadata:
    """The tokens of an engine step: one for each decode row, and then those of the prefill rows.

    Each group of layers with one `CacheSpec` gets its own, with that group's page tables.
    Devices that share the keys also share the tokens of a step with prefill rows, in equal runs.
    """

    decodes: Rows | None = None
    prefills: Rows | None = None
    shared: SharedPrefixes | None = None  # the decode rows that start with the same pages
    states: StateRows | None = None  # for the recurrent layers, in the first group's
    decode_pattern: ModelPattern = dataclasses.field(default_factory=Dense)  # or one layer's
    backend: Backend = static()
    dual_chunk: DualChunk | None = static(default=None)
    cp: ContextParallel = static(default=ONE_DEVICE)
    in_fp8: bool = static(default=False)
    chooses_draft_blocks: bool = static(default=False)

    @property
    def splits_tokens(self) -> bool:
        return self.cp.count > 1 and self.prefills is not None

    @property
    def num_decode_rows(self) -> int:
        return 0 if self.decodes is None else len(self.decodes.q_lens)

    @property
    def num_tokens(self) -> jax.Array | None:
        rows = self.prefills
        if rows is None or (rows.packing is None and len(rows.q_lens) > 1):
            return None
        count = self.num_decode_rows + rows.q_lens.sum()
        if not self.splits_tokens:
            return count
        each = self.cp.padded(self.num_decode_rows + rows.num_tokens) // self.cp.count
        return jnp.clip(count - self.cp.device() * each, 0, each)

    def attend(
        self, qkv: QKV, cache: LayerCache, pattern: Pattern | None, layer: LayerAttention
    ) -> AttentionOutput:
        """Appends k and v to the cache, and attends q over it; `pattern` is the prefill rows'.

        Reports the `Counts` of each prefill row: [B, NUM_COUNTS].
        """
        (q, k, v), index = map(self._of_step, qkv), layer.indexer
        if index is not None:
            index = dataclasses.replace(
                index, q=self._of_step(index.q), raw_keys=self._of_step(index.raw_keys)
            )
        start, length = self.num_decode_rows, self.prefills.num_tokens if self.prefills else 0
        parts: list[Any] = [(self.decodes, slice(start), self.decode_pattern)] if start else []
        parts += [(self.prefills, slice(start, start + length), pattern)] if length else []
        # Every write comes before any read, since a row may attend what another one brings.
        for rows, tokens, _ in parts:
            cache = self.write(cache, rows, rows.gather(k[tokens]), rows.gather(v[tokens]), layer)
            if index is not None:
                cache = self._write_index(cache, rows, rows.gather(index.raw_keys[tokens]), index)

        def draft(inputs: AttentionInputs) -> Attended:
            nonlocal cache
            if self.chooses_draft_blocks:
                cache = cache._replace(draft_blocks=draft_attention.choose_blocks(inputs)[:, None])
            assert cache.draft_blocks is not None
            return draft_attention.attend_chosen(inputs, cache.draft_blocks[:, 0])

        states, counts = [], None
        for rows, tokens, own_pattern in parts:
            if index is not None:
                keys = self._index_pages(cache.index_keys, rows, index.block_size)
                own_pattern = index.select(
                    self.backend, rows.gather(index.q[tokens]), rows.positions, keys, self.cp
                )
            inputs = self.inputs(cache, rows, rows.gather(q[tokens]), own_pattern, layer)
            walk: Any = functools.partial(attend, pattern=own_pattern)
            is_plain = inputs.window is None and not layer.options.mods
            if cache.draft_blocks is not None:
                walk = draft
            elif rows is self.decodes and self.shared is not None and is_plain:
                walk = functools.partial(attend_cascade, shared=self.shared)
            elif rows.key_splits > 1 and index is None and is_plain:
                walk = functools.partial(attend_in_splits, num_splits=rows.key_splits)
            if layer.expansion is not None:
                walk = functools.partial(attend_latents, layer.expansion, own_pattern, walk)
            attended = walk(inputs)
            states.append((rows.scatter(attended.out), rows.scatter(attended.lse)))
            if rows is self.prefills:
                real = None if layer.is_real_head is None else layer.is_real_head[:, None]
                counts = attended.counts.sum(1, where=real)
        out, lse = map(jnp.concatenate, zip(*states, strict=True))
        state = (self.cp.merge_and_split if self.splits_tokens else self.cp.merge)(out, lse)
        out, _ = layer.options.with_sinks(state, layer.heads)
        return AttentionOutput(out.reshape(*qkv[0].shape[:3], -1), cache, counts)

    def recur(self, inputs: Any, cache: Any, net: Recurrence) -> AttentionOutput:
        """Devices that share the keys each keep the whole state, and run all the tokens."""
        assert self.states is not None
        batch, length, _ = jax.tree.leaves(inputs)[0].shape
        out, cache = self.states.run(net, jax.tree.map(self._of_step, inputs), cache)
        if self.splits_tokens:
            out = pad_axis(out, 0, self.cp.count * length)
            out = jax.lax.dynamic_slice_in_dim(out, self.cp.device() * length, length)
        return AttentionOutput(out.reshape(batch, length, *out.shape[1:]), cache)

    def write(
        self, cache: LayerCache, rows: Rows, k: jax.Array, v: jax.Array, layer: LayerAttention
    ) -> LayerCache:
        """Stores un-rotated k and v [B, row_len, K, D]."""
        index, fp8 = rows.positions, self._fp8_scaling(cache, layer, k.dtype)
        slots = self._paged(cache, rows, fp8).slots(jnp.arange(len(index))[:, None], index)
        is_kept = (index < rows.kv_lens[:, None]) & self.cp.holds(index)
        k = k if fp8 is None else k.astype(jnp.float32)  # It is rounded once, to its fp8 value.
        k = self._positions(cache, rows, layer, k).rotate_keys(k, index)
        k, v = pad_heads(self.backend, k, v)
        if fp8 is not None:
            k, v = fp8.of_keys(k), to_fp8_bits(v)
        values = None if cache.v is None else _store(cache.v, slots, is_kept, v)
        return cache._replace(k=_store(cache.k, slots, is_kept, k), v=values)

    def inputs(
        self, cache: LayerCache, rows: Rows, q: jax.Array, pattern: Pattern, layer: LayerAttention
    ) -> AttentionInputs:
        """For un-rotated q [B, row_len, H, D], over this device's part of the cache."""
        fp8, head_dim = self._fp8_scaling(cache, layer, q.dtype), q.shape[-1]
        q = layer.scaled(q, rows.positions)
        q = q if fp8 is None else fp8.scaled_queries(q)
        return AttentionInputs(
            q=pad_axis(q, -1, self.backend.padded_head_dim(head_dim)),
            q_lens=rows.q_lens,
            kv=dataclasses.replace(self._paged(cache, rows, fp8), value_dim=head_dim),
            positions=self._positions(cache, rows, layer, q),
            heads=layer.heads,
            options=layer.options,
            scoring=layer.options.scoring(layer.scale or head_dim**-0.5),
            backend=self.backend,
            window=pattern.limiting_window(layer.window),
            aligned=rows.aligned,
            in_fp8=self.in_fp8 and rows.packing is None and rows.row_len >= _FP8_PAYS,
            cp=self.cp,
        )

    def _of_step(self, x: jax.Array) -> jax.Array:
        """All of the step's tokens [N, ...], from this device's [B, T, ...]."""
        x = x.reshape(-1, *x.shape[2:])
        return self.cp.join(x) if self.splits_tokens else x

    def _write_index(
        self, cache: LayerCache, rows: Rows, raw: jax.Array, index: Index
    ) -> LayerCache:
        """Stores raw keys [B, row_len, 1, D], and the index key of each block that they finish."""
        size, row, positions = index.block_size, jnp.arange(len(raw))[:, None], rows.positions
        tokens = self._index_pages(cache.raw_keys, rows, 1)
        is_kept = (positions < rows.kv_lens[:, None]) & self.cp.holds(positions)
        raw_keys = _store(tokens.k, tokens.slots(row, positions), is_kept, raw)

        pages = self._index_pages(cache.index_keys, rows, size)
        blocks = positions[:, :1] // size + jnp.arange(-(-rows.row_len // size), dtype=jnp.int32)
        members = tokens.slots(row[..., None], blocks[..., None] * size + jnp.arange(size))
        is_kept = (blocks < pages.lens[:, None]) & self.cp.holds(blocks * size)
        keys = _store(
            pages.k, pages.slots(row, blocks), is_kept, index.of_blocks(raw_keys[members], blocks)
        )
        return cache._replace(index_keys=keys, raw_keys=raw_keys)

    def _index_pages(self, keys: Any, rows: Rows, block_size: int) -> PagedKV:
        table, lens = self.cp.own_pages(rows.page_table, PAGE_SIZE), rows.kv_lens // block_size
        return PagedKV(
            k=keys, v=keys, page_table=table, lens=lens, page_size=PAGE_SIZE // block_size
        )

    def _positions(
        self, cache: LayerCache, rows: Rows, layer: LayerAttention, x: jax.Array
    ) -> Positions:
        positions = Positions.of(layer.rope, self.dual_chunk, rows.prompt_lens, x.shape[-1])
        # Latents are values too, and so stay as they are.
        mixes = cache.k.dtype == FP8_BITS and cache.v is not None
        return dataclasses.replace(positions, mixes=mixes)

    def _fp8_scaling(
        self, cache: LayerCache, layer: LayerAttention, dtype: jnp.dtype
    ) -> Fp8Scaling | None:
        if cache.k.dtype != FP8_BITS:
            return None
        key = jax.ShapeDtypeStruct(cache.k.shape[1:], dtype)
        return Fp8Scaling.of(layer.key_statistics, layer.rope, self.dual_chunk, key)

    def _paged(self, cache: LayerCache, rows: Rows, fp8: Fp8Scaling | None) -> PagedKV:
        return PagedKV(
            k=cache.k,
            v=cache.k if cache.v is None else cache.v,
            page_table=self.cp.own_pages(rows.page_table, PAGE_SIZE),
            lens=rows.kv_lens,
            centres=None if fp8 is None else fp8.centres,
            page_size=PAGE_SIZE,
        )


def _store(pages: jax.Array, slots: jax.Array, is_kept: jax.Array, x: jax.Array) -> jax.Array:
    # Padding goes past the end to be dropped; -1 would wrap around to the last slot. With no two
    # slots alike, a GPU needs no atomic writes.
    beyond = len(pages) + jnp.arange(slots.size).reshape(slots.shape)
    index: tuple = (jnp.where(is_kept, slots, beyond),)
    if slots.size == 1:  # XLA fuses RoPE into a scatter, and not into one row's update.
        index = (index[0][..., None], jnp.arange(pages.shape[1]))
    return pages.at[index].set(x, mode="drop", unique_indices=True)
