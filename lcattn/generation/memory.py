"""Predicts device memory from the config alone, and sizes the cache and the steps to fit it."""

import dataclasses
import os
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import psutil

from lcattn.attn.cache import PAGE_SIZE
from lcattn.attn.pattern_files import PatternSet
from lcattn.attn.patterns import Adaptive, AShape, Dense, Lines, SlidingWindow, VerticalSlash
from lcattn.generation import pages
from lcattn.generation.policy import Policy
from lcattn.generation.programs import SCORE_SLICE
from lcattn.models.config import ModelConfig

MEMORY_FRACTION_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
FULL_MEMORY_FRACTION = 0.97
"""As much of a card as JAX can take while CUDA keeps enough for its own needs."""

MIN_STEP = 128
_ESTIMATION_SLAB_BYTES = 2**29


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """The sizes that an engine is built and compiled for."""

    policy: Policy
    max_length: int
    num_pages: int
    prefill_step: int
    mlp_slice: int
    on_gpu: bool

    @property
    def cache_bytes(self) -> int:
        slots = (self.num_pages + pages.RESERVED) * PAGE_SIZE
        return slots * cache_bytes_per_token(self.policy.config)

    @property
    def working_bytes(self) -> int:
        """The temporaries of a prefill step, at their largest."""
        policy, config = self.policy, self.policy.config
        step, itemsize = min(self.prefill_step, bucket(self.max_length)), _itemsize(config)
        q, kv = config.num_q_heads * config.head_dim, config.num_kv_heads * config.head_dim
        chunked = policy.dual_chunk is not None and self.max_length > policy.dual_chunk.chunk_len
        rotations = (4 if chunked else 1) * (2 if isinstance(policy.pattern, SlidingWindow) else 1)
        attention = step * ((2 + rotations) * q + 2 * kv) * itemsize + self._pattern_bytes(step)
        mlp = min(step, self.mlp_slice) * (3 * config.mlp_size + 2 * config.hidden_size) * itemsize
        logits = min(step, SCORE_SLICE) * config.vocab_size * 8
        # While it compiles, XLA times products on copies of the largest matrix.
        tuning = (
            3
            * self.on_gpu
            * max(config.vocab_size, config.mlp_size)
            * config.hidden_size
            * itemsize
        )
        return 2 * step * config.hidden_size * itemsize + max(attention, mlp, logits, tuning)

    @property
    def peak_bytes(self) -> int:
        return weight_bytes(self.policy.config) + self.cache_bytes + self.working_bytes

    def _pattern_bytes(self, step: int) -> int:
        """Estimation's scores, and the plan made from them."""
        config, pattern = self.policy.config, self.policy.for_prompt(self.max_length)
        if isinstance(pattern, Dense | SlidingWindow | AShape):
            return 0
        if isinstance(pattern, Adaptive):
            lists = 2 * 4 * (step // 128 + 1) * (self.max_length // 128 + 1) * config.num_q_heads
            return lists + min(16 * lists, 2 * _ESTIMATION_SLAB_BYTES)
        columns = 0
        if isinstance(pattern, PatternSet):
            columns = pattern.max_verticals
        elif isinstance(pattern, VerticalSlash):
            columns = int(jnp.max(jnp.asarray(pattern.verticals)))
        elif isinstance(pattern, Lines):
            columns = pattern.columns.shape[1]
        per_column = 2 * config.head_dim * _itemsize(config) + step // 1024
        return config.num_q_heads * (
            16 * self.max_length + min(columns, self.max_length) * per_column
        )


def weight_bytes(config: ModelConfig) -> int:
    return config.num_parameters * _itemsize(config)


def cache_bytes_per_token(config: ModelConfig) -> int:
    return 2 * config.num_layers * config.num_kv_heads * config.head_dim * _itemsize(config)


def bucket(n: int, smallest: int = MIN_STEP) -> int:
    """The power of two that `n` is padded to."""
    return max(smallest, 1 << (n - 1).bit_length())


def free_bytes(device: jax.Device) -> int:
    """What JAX can still allocate on `device`."""
    if (stats := device.memory_stats()) and stats.get("bytes_limit"):
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return psutil.virtual_memory().available


def layouts(
    policy: Policy, max_length: int, prefill_step: int | None, on_gpu: bool
) -> Iterator[Layout]:
    """Layouts for one sequence of `max_length` tokens, from the fastest to the smallest."""
    # Estimation is paid once a step, so sparse prefill gains from long steps. Dense steps of
    # 16,384 tokens already fill a GPU, and a window's cache grows with the step.
    sparse = not isinstance(policy.for_prompt(max_length), Dense | SlidingWindow)
    longest = (65536 if sparse else 16384) if on_gpu else (8192 if sparse else 1024)
    steps: Sequence[int] = [
        longest >> n for n in range(longest.bit_length()) if longest >> n >= MIN_STEP
    ]
    for step in steps if prefill_step is None else [prefill_step]:
        widest = min(bucket(step), 8192 if on_gpu else 1024)
        for mlp_slice in (widest, widest // 2, widest // 4):
            yield Layout(
                policy=policy,
                max_length=max_length,
                num_pages=pages.needed(max_length, policy.window, step),
                prefill_step=step,
                mlp_slice=mlp_slice,
                on_gpu=on_gpu,
            )


def fit(
    policy: Policy, max_length: int, prefill_step: int | None, on_gpu: bool, budget: int
) -> Layout | None:
    """The fastest layout whose peak, with a little to spare, is within `budget` bytes."""
    options = layouts(policy, max_length, prefill_step, on_gpu)
    return next((layout for layout in options if layout.peak_bytes <= usable(budget)), None)


def usable(budget: int) -> int:
    """Leaves room for library workspaces and the allocator's gaps."""
    return budget - min(budget // 50, 2**30)


def longest_fit(policy: Policy, prefill_step: int | None, on_gpu: bool, budget: int) -> int:
    """The longest sequence that both the model and the budget allow; 0 if there is none."""
    lo, hi = 0, policy.max_length
    while lo < hi:
        middle = (lo + hi + 1) // 2
        lo, hi = (
            (middle, hi) if fit(policy, middle, prefill_step, on_gpu, budget) else (lo, middle - 1)
        )
    return lo


def refusal(
    policy: Policy, length: int, prefill_step: int | None, device: jax.Device, budget: int
) -> ValueError:
    """Says why `length` tokens do not fit, and what to change."""
    on_gpu = device.platform == "gpu"
    *_, least = layouts(policy, length, prefill_step, on_gpu)
    longest = longest_fit(policy, prefill_step, on_gpu, budget)
    ways = [f"stay within {longest:,} tokens (max_model_len)" if longest else "use a smaller model"]
    if prefill_step is not None:
        ways.append("leave prefill_step unset")
    if policy.config.dtype == "float32":
        ways.append("use dtype bfloat16")
    if on_gpu and memory_fraction() < 0.95:
        ways.append(
            f"set XLA_PYTHON_CLIENT_MEM_FRACTION={FULL_MEMORY_FRACTION} before JAX starts, since it now takes only "
            f"{memory_fraction():.0%} of the card"
        )
    return ValueError(
        f"{length:,} tokens need {gib(least.peak_bytes)} of memory (weights "
        f"{gib(weight_bytes(policy.config))}, cache {gib(least.cache_bytes)}, working "
        f"{gib(least.working_bytes)}), but {gib(usable(budget))} is available on "
        f"{device.device_kind}; " + ", or ".join(ways)
    )


def memory_fraction() -> float:
    """The share of a GPU that JAX was told to take."""
    return float(next(filter(None, map(os.environ.get, MEMORY_FRACTION_VARIABLES)), 0.75))


def gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"


def _itemsize(config: ModelConfig) -> int:
    return jnp.dtype(config.dtype).itemsize
