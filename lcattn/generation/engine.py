"""The engine: takes requests, and advances them one dispatch at a time."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from lcattn.attn.cache import PAGE_SIZE, Batch, LayerCache
from lcattn.attn.pattern_files import PatternSet
from lcattn.attn.patterns import Dense, SlidingWindow
from lcattn.generation import pages, programs
from lcattn.generation.memory import Layout, bucket
from lcattn.generation.params import Sampling
from lcattn.generation.request import Request
from lcattn.generation.sampler import Sampler
from lcattn.models.decoder import Cache, Decoder, forward

MAX_RUNNING = 64


@dataclasses.dataclass
class _Seat:
    """What a running request holds."""

    table: pages.PageTable
    reserved: int  # the most pages it can need, so that it never finds the pool empty
    seen: np.ndarray  # [vocab] bool


class Engine:
    """Prefills one request at a time, and decodes all prefilled ones together.

    A waiting request starts as soon as finished ones have left it enough pages.
    """

    def __init__(self, model: Decoder, layout: Layout, backend: str) -> None:
        self.model, self.layout, self.backend = model, layout, backend
        self.pool = pages.PagePool(layout.num_pages)
        self._waiting: collections.deque[Request] = collections.deque()
        self._running: dict[Request, _Seat] = {}
        self._cache: Cache | None = self._empty_cache()

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def pages_needed(self, length: int) -> int:
        return pages.needed(length, self.layout.policy.window, self.layout.prefill_step)

    def add(self, request: Request) -> None:
        if request.max_length > self.layout.max_length:
            raise ValueError(
                f"{request.max_length:,} tokens are past this engine's {self.layout.max_length:,}"
            )
        self._waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Ends a request wherever it stands, and frees its pages."""
        if request.finish_reason is None:
            request.fail(RuntimeError("the request was interrupted"))
        if request in self._running:
            self._running.pop(request).table.release()

    def step(self, max_new_tokens: int = programs.MAX_DECODE_STEPS) -> None:
        """Runs one prefill step if there is one to run, and otherwise one decode dispatch."""
        self._admit()
        if not self._running:
            return
        # The programs consume the cache. If one is interrupted, the next step starts a new one.
        cache, self._cache = self._cache or self._empty_cache(), None
        try:
            if request := next((r for r in self._running if not r.prefilled), None):
                self._cache = self._prefill(request, cache)
            else:
                self._cache = self._decode(cache, min(max_new_tokens, programs.MAX_DECODE_STEPS))
        finally:
            for request in list(self._running):
                if request.finish_reason is not None or self._cache is None:
                    self.cancel(request)

    def _admit(self) -> None:
        spare = self.layout.num_pages - sum(seat.reserved for seat in self._running.values())
        while self._waiting and len(self._running) < MAX_RUNNING:
            request = self._waiting[0]
            if request.finish_reason is None:
                if (reserved := self.pages_needed(request.max_length)) > spare:
                    return
                spare -= reserved
                seen = np.zeros(self.model.config.vocab_size, bool)
                seen[request.prompt] = True
                table = pages.PageTable(self.pool, self.layout.policy.window)
                self._running[request] = _Seat(table, reserved, seen)
            self._waiting.popleft()

    def _prefill(self, request: Request, cache: Cache) -> Cache:
        layout, seat, prompt = self.layout, self._running[request], request.prompt
        start, end = request.cached, min(request.cached + layout.prefill_step, len(prompt))
        seat.table.prepare(start, end)
        pattern, width = layout.policy.for_prompt(len(prompt)), pages.pages_for(layout.max_length)
        if not isinstance(pattern, Dense | SlidingWindow):
            # Estimation's cost follows the table's width, so it is cut down to suit the prompt.
            width = min(width, bucket(pages.pages_for(len(prompt)), smallest=4))
        batch = self._batch([request], [end], 1, width, aligned=layout.prefill_step % 128 == 0)
        batch = jax.device_put(dataclasses.replace(batch, q_lens=np.int32([end - start])))
        size = bucket(end - start)
        hidden, cache, pairs = forward(
            self.model,
            _padded(prompt[start:end], size)[None],
            cache,
            batch,
            list(pattern) if isinstance(pattern, PatternSet) else [pattern] * len(cache),
            layout.mlp_slice,
        )
        request.cached = end
        if request.sampling is None:
            targets = prompt[start + 1 : end + 1]
            scores = programs.log_probabilities(self.model, hidden, _padded(targets, size))
            request.log_probabilities.append(np.asarray(scores)[: len(targets)])
            if (broken := np.flatnonzero(~np.isfinite(request.log_probabilities[-1]))).size:
                request.fail_on_logits(start + 1 + int(broken[0]))
            elif request.prefilled:
                request.finish_reason = "length"
        elif request.prefilled:
            sampler = Sampler.stack([request.sampling])
            token = programs.first_token(self.model, hidden, batch, sampler, seat.seen[None])
            self._append(request, np.asarray(token))
        request.pairs += np.sum(jax.device_get(pairs), axis=0, dtype=np.float64)
        return cache

    def _decode(self, cache: Cache, max_new_tokens: int) -> Cache:
        requests = list(self._running)
        size = bucket(len(requests), smallest=1)
        steps = [min(max_new_tokens, r.max_length - r.cached - 1) for r in requests]
        for request, count in zip(requests, steps, strict=True):
            self._running[request].table.prepare(request.cached, request.cached + count)
        width = pages.pages_for(self.layout.max_length)
        rows = programs.Rows(
            _padded([request.tokens[-1] for request in requests], size),
            _padded(steps, size),
            _padded([self._running[request].seen for request in requests], size, bool),
        )
        idle = [Sampling()] * (size - len(requests))
        generated, cache = programs.decode(
            self.model,
            cache,
            self._batch(requests, [request.cached for request in requests], size, width),
            self.layout.policy.for_decode,
            rows,
            Sampler.stack([request.sampling or Sampling() for request in requests] + idle),
            np.array(sorted({n for request in requests for n in request.eos_ids}), np.int32),
        )
        for request, count, tokens in zip(requests, steps, np.asarray(generated).T, strict=False):
            request.cached += count
            self._append(request, tokens[:count])
        return cache

    def _append(self, request: Request, tokens: np.ndarray) -> None:
        for token in tokens.tolist():
            if request.finish_reason is None:
                self._running[request].seen[token] = True
                request.append(token)

    def _batch(
        self,
        requests: Sequence[Request],
        kv_lens: Sequence[int],
        size: int,
        width: int,
        aligned: bool = False,
    ) -> Batch:
        return Batch(
            page_table=_padded([self._running[r].table.row(width) for r in requests], size),
            q_lens=_padded([1] * len(requests), size),
            kv_lens=_padded(kv_lens, size),
            prompt_lens=_padded([len(request.prompt) for request in requests], size),
            backend=self.backend,
            dual_chunk=self.layout.policy.dual_chunk,
            aligned=aligned,
        )

    def _empty_cache(self) -> Cache:
        config, slots = self.model.config, (self.layout.num_pages + pages.RESERVED) * PAGE_SIZE
        shape = (slots, config.num_kv_heads, config.head_dim)
        return [LayerCache.zeros(*shape, config.dtype) for _ in range(config.num_layers)]


def _padded(rows: Sequence | np.ndarray, size: int, dtype: type = np.int32) -> Any:
    """`rows` as a host array, with zeros up to `size` rows."""
    array: np.ndarray = np.asarray(rows, dtype)
    return np.pad(array, [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1))
