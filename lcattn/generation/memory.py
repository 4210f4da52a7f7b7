"""Predicts a device's memory from the config alone, and sizes the cache and the steps to fit it."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from lcattn.attn.cache import PAGE_SIZE
from lcattn.attn.pattern_files import PatternSet
from lcattn.attn.patterns import Adaptive, AShape, Lines, Pattern, VerticalSlash
from lcattn.generation import pages
from lcattn.generation.policy import Policy, is_sparse
from lcattn.generation.programs import SCORE_SLICE
from lcattn.generation.request import Request
from lcattn.models.config import ModelConfig
from lcattn.models.sharding import Shards
from lcattn.shapes import bucket

MEMORY_FRACTION_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
FULL_MEMORY_FRACTION = 0.97
"""As much of a card as JAX can take while CUDA keeps enough for its own needs."""

MAX_RUNNING = 64
_MIN_STEP = 128
_ESTIMATION_SLAB_BYTES = 2**29


class Tuning(NamedTuple):
    """Sizes that suit one kind of device."""

    dense_step: int  # It fills the device. A window's cache grows with it.
    sparse_step: int  # Estimation is paid once a step, so this one is longer.
    mlp_slice: int
    worth_sharing: int  # the keys that decode must save before it reads them by group
    # In deterministic mode every product has one shape, whatever the work:
    exact_step: int
    exact_page_rows: int
    exact_decode_rows: int
    exact_sharing_grain: int


_GPU = Tuning(16384, 65536, 8192, 32768, 4096, 4, 32, 2048)
_CPU = Tuning(1024, 8192, 1024, 1024, 512, 1, 8, 256)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """What decides how a model runs, whatever the lengths."""

    policy: Policy
    shards: Shards
    on_gpu: bool
    deterministic: bool = False

    @property
    def tuning(self) -> Tuning:
        return _GPU if self.on_gpu else _CPU

    @property
    def max_running(self) -> int:
        return self.tuning.exact_decode_rows if self.deterministic else MAX_RUNNING

    @property
    def weight_bytes(self) -> int:
        return weight_bytes(self.shards.local)

    def layouts(self, max_length: int, prefill_step: int | None) -> Iterator["Layout"]:
        """Layouts for one sequence of `max_length` tokens, from the fastest to the smallest."""
        tuning, pattern = self.tuning, self.policy.pattern
        longest = tuning.exact_step if self.deterministic else tuning.dense_step
        if pattern.looks_ahead or (is_sparse(pattern) and not self.deterministic):
            longest = tuning.sparse_step
        steps = [longest >> n for n in range((longest // _MIN_STEP).bit_length())]
        # In deterministic mode the free memory must not choose a shape.
        choices = 1 if self.deterministic else None
        for step in [prefill_step] if prefill_step else steps[:choices]:
            widest = min(bucket(step), tuning.mlp_slice // (4 if self.deterministic else 1))
            for mlp_slice in (widest, widest // 2, widest // 4)[:choices]:
                yield Layout(
                    **{
                        field.name: getattr(self, field.name) for field in dataclasses.fields(Setup)
                    },
                    max_length=max_length,
                    num_pages=pages.needed(max_length, self.policy.window, step),
                    prefill_step=step,
                    mlp_slice=mlp_slice,
                )

    def fit(self, max_length: int, prefill_step: int | None, budget: int) -> "Layout | None":
        """The fastest layout whose peak, with a little to spare, is within `budget` bytes."""
        options = self.layouts(max_length, prefill_step)
        return next((layout for layout in options if layout.peak_bytes <= usable(budget)), None)

    def longest_fit(self, prefill_step: int | None, budget: int) -> int:
        """The longest sequence that both the model and the budget allow; 0 if there is none."""
        lo, hi = 0, self.policy.max_length
        while lo < hi:
            middle = (lo + hi + 1) // 2
            lo, hi = (middle, hi) if self.fit(middle, prefill_step, budget) else (lo, middle - 1)
        return lo

    def refusal(
        self, length: int, prefill_step: int | None, budget: int, device: str
    ) -> ValueError:
        """Says why `length` tokens do not fit, and what to change."""
        *_, least = self.layouts(length, prefill_step)
        longest = self.longest_fit(prefill_step, budget)
        ways = [f"stay within {longest:,} tokens (max_model_len)"]
        ways = ways if longest else ["use a smaller model"]
        if least.prefill_step > _MIN_STEP:
            ways.append(f"set prefill_step below {least.prefill_step}")
        if self.policy.config.dtype == "float32":
            ways.append("use dtype bfloat16")
        if self.on_gpu:
            ways.append("use more GPUs (tensor_parallel)")
        if self.on_gpu and (fraction := _memory_fraction()) < 0.95:
            ways.append(
                f"set {MEMORY_FRACTION_VARIABLES[0]}={FULL_MEMORY_FRACTION} before JAX starts, "
                f"since it now takes only {fraction:.0%} of the card"
            )
        return ValueError(
            f"{length:,} tokens need {gib(least.peak_bytes)} of memory (weights "
            f"{gib(self.weight_bytes)}, cache {gib(least.cache_bytes)}, working "
            f"{gib(least.working_bytes)}), but {gib(usable(budget))} is available on {device}; "
            + ", or ".join(ways)
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout(Setup):
    """The sizes that an engine is built and compiled for. Bytes are those of one device."""

    max_length: int
    num_pages: int
    prefill_step: int
    mlp_slice: int

    def pages_needed(self, requests: Sequence[Request]) -> int:
        """The pages that `requests` hold when they run side by side."""
        window, step = self.policy.window, self.prefill_step
        total = sum(pages.needed(request.max_length, window, step) for request in requests)
        if window is not None:
            return total
        keys = [key for request in requests for key in request.schedule.keys]
        return total - len(keys) + len(set(keys))

    def page_rows(self, count: int, pattern: Pattern | PatternSet) -> int:
        """How many steps of a single page run as one batch, when `count` are ready."""
        if self.deterministic:
            return self.tuning.exact_page_rows
        # A sparse plan takes memory for each row.
        most = min(count, self.mlp_slice // PAGE_SIZE, 4 if is_sparse(pattern) else count)
        return next(rows for rows in (16, 4, 1) if rows <= max(most, 1))

    @property
    def cache_bytes(self) -> int:
        slots = (self.num_pages + pages.RESERVED) * PAGE_SIZE
        return slots * cache_bytes_per_token(self.shards.local)

    @property
    def working_bytes(self) -> int:
        """The temporaries of a prefill step, at their largest."""
        policy, config = self.policy, self.shards.local
        step, itemsize = min(self.prefill_step, bucket(self.max_length)), _itemsize(config)
        q, kv = config.num_q_heads * config.head_dim, config.num_kv_heads * config.head_dim
        chunked = policy.dual_chunk is not None and self.max_length > policy.dual_chunk.chunk_len
        rotations = (4 if chunked else 1) * (2 if policy.window and policy.window.sinks else 1)
        attention = step * ((2 + rotations) * q + 2 * kv) * itemsize + self._pattern_bytes(step)
        mlp = min(step, self.mlp_slice) * (3 * config.mlp_size + 2 * config.hidden_size) * itemsize
        logits = min(step, SCORE_SLICE) * policy.config.vocab_size * 8
        copies = 2 + (self.shards.count if self.shards.ordered_sums else 0)
        return copies * step * config.hidden_size * itemsize + max(attention, mlp, logits)

    @property
    def peak_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.working_bytes

    def _pattern_bytes(self, step: int) -> int:
        """Estimation's scores, and the plan made from them."""
        config, pattern = self.shards.local, self.policy.for_prompt(self.max_length)
        if not is_sparse(pattern) or isinstance(pattern, AShape):
            return 0
        if isinstance(pattern, Adaptive):
            lists = 2 * 4 * (step // 128 + 1) * (self.max_length // 128 + 1) * config.num_q_heads
            return lists + min(16 * lists, 2 * _ESTIMATION_SLAB_BYTES)
        columns = 0
        if isinstance(pattern, PatternSet):
            columns = pattern.max_verticals
        elif isinstance(pattern, VerticalSlash):
            columns = int(np.max(pattern.verticals))
        elif isinstance(pattern, Lines):
            columns = pattern.columns.shape[1]
        per_column = 2 * config.head_dim * _itemsize(config) + step // 1024
        per_head = 16 * self.max_length + min(columns, self.max_length) * per_column
        return config.num_q_heads * per_head


def weight_bytes(config: ModelConfig) -> int:
    return config.num_parameters * _itemsize(config)


def cache_bytes_per_token(config: ModelConfig) -> int:
    return 2 * config.num_layers * config.num_kv_heads * config.head_dim * _itemsize(config)


def usable(budget: int) -> int:
    """Leaves room for library workspaces and the allocator's gaps."""
    return budget - min(budget // 50, 2**30)


def gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"


def _memory_fraction() -> float:
    """The share of a GPU that JAX was told to take."""
    return float(next(filter(None, map(os.environ.get, MEMORY_FRACTION_VARIABLES)), 0.75))


def _itemsize(config: ModelConfig) -> int:
    return jnp.dtype(config.dtype).itemsize
