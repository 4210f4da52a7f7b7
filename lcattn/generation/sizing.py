"""Decides how large the cache is at the start, and when it grows."""

import dataclasses
import itertools
from collections.abc import Sequence

from lcattn.attn.cache import PAGE_SIZE
from lcattn.generation import hosts, memory
from lcattn.generation.engine import Engine
from lcattn.generation.memory import Layout, Setup
from lcattn.generation.request import Request
from lcattn.shapes import bucket, round_up

_INITIAL_LENGTH = 32768
_MIN_PAGES = 32
"""Enough for a batch of short prompts to run together without growing the cache."""


class Sizer:
    def __init__(
        self, setup: Setup, max_model_len: int | None, prefill_step: int | None, *, loaded: bool
    ) -> None:
        """Raises ValueError if the weights, or `max_model_len`, cannot fit."""
        self._setup, self._max_model_len, self._step = setup, max_model_len, prefill_step
        wanted = min(setup.policy.max_length, _INITIAL_LENGTH)
        lengths = [max_model_len] if max_model_len else [max(wanted >> n, 1) for n in range(9)]
        self._first_budget = self.free_bytes() + loaded * setup.weight_bytes
        self.initial = self._fit(lengths, self._first_budget, self._step)
        self.initial = self._widened(self.initial, _MIN_PAGES, self._first_budget)
        if setup.policy.pattern.looks_ahead:  # Its results depend on the step, which must stay.
            self._step = self.initial.prefill_step

    def check_fits(self, length: int) -> None:
        """Raises ValueError if `length` tokens would not fit beside the weights."""
        if length > self.initial.max_length:
            self._fit([length], self._first_budget, self._step)

    def for_job(self, length: int) -> Layout:
        """A first layout for sequences up to `length`."""
        if self._max_model_len is not None:
            return self.initial
        # Rounded up a little, so that jobs of a similar length reuse the compiled programs.
        rounded = round_up(length, max(2048, bucket(length) // 64))
        options = [min(rounded, self._setup.policy.max_length), length]
        layout = self._fit(options, self._first_budget, self._step)
        return self._widened(layout, _MIN_PAGES, self._first_budget)

    def make_room(self, engine: Engine, requests: Sequence[Request]) -> None:
        """Grows the cache for the longest of `requests`, and for neighbours to run side by side."""
        current = engine.layout
        longest = max(request.max_length for request in requests)
        wanted = max(map(current.pages_needed, itertools.batched(requests, current.max_running)))
        if longest <= current.max_length and wanted <= current.num_pages:
            return
        # Growing recompiles, so it goes in strides.
        wanted = max(current.num_pages, round_up(wanted, max(_MIN_PAGES, bucket(wanted) // 8)))
        beside = self.free_bytes() + current.weight_bytes
        budget = beside if engine.busy else beside + current.cache_bytes
        layout = current
        if longest > current.max_length:
            step = current.prefill_step if engine.busy else self._step
            rounded = self._max_model_len or min(bucket(longest), current.policy.max_length)
            layout = self._fit([rounded, longest], budget, step)
        layout = self._widened(layout, wanted, budget)
        keep = layout.num_pages >= current.num_pages and layout.peak_bytes <= memory.usable(beside)
        if longest > current.max_length:
            if engine.busy and not keep:
                raise ValueError(
                    f"the cache cannot grow to {longest:,} tokens while other requests use it; "
                    "finish or close them first"
                )
            engine.resize(layout, keep=keep)
        elif layout.num_pages >= min(wanted, 1.1 * current.num_pages) and (keep or not engine.busy):
            engine.resize(layout, keep=keep)

    def free_bytes(self) -> int:
        assert self._setup.shards.mesh is not None
        return hosts.free_bytes(list(self._setup.shards.mesh.local_devices))

    def _fit(self, options: list[int], budget: int, step: int | None) -> Layout:
        """A layout for the first of `options` that fits in `budget` bytes."""
        for max_length in options:
            if layout := self._setup.fit(max_length, step, budget):
                return layout
        device = hosts.local_device(self._setup.shards).device_kind
        raise self._setup.refusal(options[-1], step, budget, device)

    def _widened(self, layout: Layout, wanted: int, budget: int) -> Layout:
        """Adds pages up to `wanted`, as far as memory allows."""
        spare = memory.usable(budget) - layout.peak_bytes
        if not layout.on_gpu:
            spare //= 2  # The host's memory is shared with everything else.
        extra = spare // (PAGE_SIZE * memory.cache_bytes_per_token(layout.shards.local))
        num_pages = max(layout.num_pages, min(wanted, layout.num_pages + extra))
        return dataclasses.replace(layout, num_pages=num_pages)
