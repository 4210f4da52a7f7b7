"""The device side of the engine: holds the cache, and turns seats into calls of the programs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from lcattn.attn.cache import PAGE_SIZE, Batch, LayerCache
from lcattn.attn.pattern_files import by_layer
from lcattn.generation import groups, pages, programs
from lcattn.generation.memory import Layout
from lcattn.generation.params import Sampling
from lcattn.generation.policy import is_sparse
from lcattn.generation.sampler import Sampler
from lcattn.generation.seat import Seat
from lcattn.models.attention import CACHE_AXES
from lcattn.models.decoder import Cache, Decoder
from lcattn.shapes import bucket


class Executor:
    def __init__(self, model: Decoder, layout: Layout, backend: str) -> None:
        self.model, self.layout, self._backend = model, layout, backend
        self.cache: Cache | None = None
        """None while a program has it, and so after one was interrupted."""

    def allocate(self, layout: Layout, keep: bool) -> None:
        """Gives the cache the size of `layout`, with its pages so far if `keep`."""
        old, self.cache, self.layout = (self.cache if keep else None), None, layout
        local, slots = layout.shards.local, (layout.num_pages + pages.RESERVED) * PAGE_SIZE
        shape = (slots, layout.shards.count * local.num_kv_heads, local.head_dim)
        sharding, cache = layout.shards.sharding(*CACHE_AXES), []
        for _ in range(local.num_layers):
            layer = LayerCache.zeros(shape, local.dtype, sharding)
            cache.append(_with_first_slots(layer, old.pop(0)) if old else layer)
        self.cache = cache

    def prefill(self, seats: Sequence[Seat], num_rows: int, size: int) -> None:
        """Runs each seat's next step, padded to [num_rows, size]. They have one pattern."""
        spans, first = [seat.span for seat in seats], seats[0]
        for seat, span in zip(seats, spans, strict=True):
            seat.table.prepare(*span)
        pattern = first.schedule.pattern_at(spans[0][0])
        width = first.schedule.sparse_width if is_sparse(pattern) else None
        batch = dataclasses.replace(
            self._batch(seats, [end for _, end in spans], num_rows, width),
            q_lens=_padded([end - start for start, end in spans], num_rows),
            aligned=self.layout.prefill_step % 128 == 0,
        )
        whole = self.layout.shards.sharding()
        batch = jax.tree.map(lambda x: jax.make_array_from_process_local_data(whole, x), batch)
        prompts = [seat.request.prompt for seat in seats]
        tokens = [_padded(p[slice(*span)], size) for p, span in zip(prompts, spans, strict=True)]
        hidden, self.cache, pairs = programs.prefill(
            self.model,
            _padded(tokens, num_rows),
            self._take_cache(),
            batch,
            by_layer(pattern, len(self.model.layers)),
            self.layout.mlp_slice,
        )
        if first.request.sampling is None:
            targets = prompts[0][spans[0][0] + 1 : spans[0][1] + 1]
            scores = programs.log_probabilities(self.model, hidden, _padded(targets, size))
            first.request.add_scores(np.asarray(scores)[: len(targets)])
        elif ending := [n for n, (_, end) in enumerate(spans) if end == len(prompts[n])]:
            sampler, seen = self._sampling(seats, num_rows)
            picked = np.asarray(programs.first_token(self.model, hidden, batch, sampler, seen))
            for n in ending:
                _append(seats[n], picked[n, None])
        for seat, own_pairs in zip(seats, np.asarray(pairs, np.float64), strict=False):
            seat.finish_step(own_pairs)

    def decode(self, seats: Sequence[Seat], max_new_tokens: int) -> None:
        layout, requests = self.layout, [seat.request for seat in seats]
        size = layout.max_running if layout.deterministic else bucket(len(seats), smallest=1)
        steps = [min(max_new_tokens, r.max_length - r.position - 1) for r in requests]
        for seat, count in zip(seats, steps, strict=True):
            seat.table.prepare(seat.request.position, seat.request.position + count)
        batch = self._batch(seats, [request.position for request in requests], size, None)
        # Off the kernels, a GPU batches the groups' products, which would round them differently.
        if not (layout.deterministic and layout.on_gpu and self._backend == "xla"):
            batch = dataclasses.replace(batch, shared=groups.shared_prefixes(seats, size, layout))
        sampler, seen = self._sampling(seats, size)
        latest = _padded([request.tokens[-1] for request in requests], size)
        generated, self.cache = programs.decode(
            self.model,
            self._take_cache(),
            batch,
            layout.policy.for_decode,
            programs.Rows(latest, _padded(steps, size), seen),
            sampler,
            np.array(sorted({n for request in requests for n in request.eos_ids}), np.int32),
        )
        for seat, count, tokens in zip(seats, steps, np.asarray(generated).T, strict=False):
            seat.request.position += count
            _append(seat, tokens[:count])

    def _take_cache(self) -> Cache:
        cache, self.cache = self.cache, None
        assert cache is not None
        return cache

    def _sampling(self, seats: Sequence[Seat], size: int) -> tuple[Sampler, Any]:
        rows = [seat.request.sampling or Sampling() for seat in seats]
        sampler = Sampler.stack(rows + [Sampling()] * (size - len(rows)))
        return sampler, _padded([seat.seen for seat in seats], size, bool)

    def _batch(
        self, seats: Sequence[Seat], kv_lens: Sequence[int], size: int, width: int | None
    ) -> Batch:
        widest = pages.pages_for(self.layout.max_length)
        if self.layout.deterministic:
            # A narrow table has fewer splits and rotations, so it would be another program.
            width = width or max(widest, 32)
        else:
            width = min(width or widest, widest)
        return Batch(
            page_table=_padded([_padded(seat.table.pages[:width], width) for seat in seats], size),
            q_lens=_padded([1] * len(seats), size),
            kv_lens=_padded(kv_lens, size),
            prompt_lens=_padded([seat.schedule.scale_length for seat in seats], size),
            backend=self._backend,
            dual_chunk=self.layout.policy.dual_chunk,
        )


def _append(seat: Seat, tokens: np.ndarray) -> None:
    for token in tokens.tolist():
        if seat.request.finish_reason is None:
            seat.seen[token] = True
            seat.request.append(token)


@jax.jit(donate_argnums=0)
def _with_first_slots(new: LayerCache, old: LayerCache) -> LayerCache:
    return jax.tree.map(lambda a, b: jax.lax.dynamic_update_slice_in_dim(a, b, 0, 0), new, old)


def _padded(rows: Sequence | np.ndarray, size: int, dtype: type = np.int32) -> Any:
    """`rows` as a host array, with zeros up to `size` rows."""
    array: np.ndarray = np.asarray(rows, dtype)
    padded: np.ndarray = np.zeros((size, *array.shape[1:]), dtype)
    padded[: len(array)] = array
    return padded
