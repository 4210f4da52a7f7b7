"""Decides how large an `LLM`'s cache is at the start, and when it grows."""

import dataclasses

import jax

from lcattn.attn.cache import PAGE_SIZE
from lcattn.generation import memory, pages
from lcattn.generation.engine import Engine
from lcattn.generation.memory import Layout
from lcattn.generation.policy import Policy

_INITIAL_LENGTH = 32768
_MIN_PAGES = 32
"""Enough for a batch of short prompts to run together without growing the cache."""


@dataclasses.dataclass(frozen=True)
class Sizer:
    policy: Policy
    device: jax.Device
    max_model_len: int | None
    prefill_step: int | None

    def initial(self, *, weights_loaded: bool) -> Layout:
        """The first layout. Raises ValueError if the weights, or `max_model_len`, cannot fit."""
        budget = memory.free_bytes(self.device)
        budget += memory.weight_bytes(self.policy.config) if weights_loaded else 0
        if self.max_model_len is not None:
            return self._fit([self.max_model_len], [], budget)
        wanted = min(self.policy.max_length, _INITIAL_LENGTH)
        return self._fit([max(wanted >> n, 1) for n in range(9)], [], budget)

    def grown(self, engine: Engine | None, lengths: list[int]) -> Layout | None:
        """A layout that runs sequences of `lengths` together, if `engine` should make way for it."""
        longest = max(lengths)
        long_enough = engine is not None and longest <= engine.layout.max_length
        if engine is not None and long_enough:
            if engine.busy or sum(map(engine.pages_needed, lengths)) <= engine.layout.num_pages:
                return None
        budget = memory.free_bytes(self.device) + memory.weight_bytes(self.policy.config)
        if engine is not None and not engine.busy:
            budget += engine.layout.cache_bytes
        if engine is not None and long_enough:
            layout = self._widened(engine.layout, lengths, budget)
            # Growing recompiles, so a small gain is not worth it.
            return layout if layout.num_pages >= 1.5 * engine.layout.num_pages else None
        rounded = self.max_model_len or min(memory.bucket(longest), self.policy.max_length)
        return self._fit([rounded, longest], lengths, budget)

    def _fit(self, options: list[int], lengths: list[int], budget: int) -> Layout:
        """A layout for the first of `options` that fits in `budget` bytes."""
        on_gpu = self.device.platform == "gpu"
        for max_length in options:
            if layout := memory.fit(self.policy, max_length, self.prefill_step, on_gpu, budget):
                return self._widened(layout, lengths, budget)
        raise memory.refusal(self.policy, options[-1], self.prefill_step, self.device, budget)

    def _widened(self, layout: Layout, lengths: list[int], budget: int) -> Layout:
        """Adds pages for `lengths` to run side by side, as far as memory allows."""
        together = sum(pages.needed(n, self.policy.window, layout.prefill_step) for n in lengths)
        wanted = memory.bucket(together, _MIN_PAGES) if together > layout.num_pages else _MIN_PAGES
        spare = memory.usable(budget) - layout.peak_bytes
        if self.device.platform == "cpu":
            spare //= 2  # The host's memory is shared with everything else.
        extra = spare // (PAGE_SIZE * memory.cache_bytes_per_token(self.policy.config))
        num_pages = max(layout.num_pages, min(wanted, layout.num_pages + extra))
        return dataclasses.replace(layout, num_pages=num_pages)
