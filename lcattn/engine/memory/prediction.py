"""Predicts a device's memory from the config alone, and finds sizes that fit it."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from lcattn.attn import backends
from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.attn.patterns import Dense
from lcattn.attn.patterns.base import Window
from lcattn.attn.planning.inputs import Workload
from lcattn.attn.recurrent.state_cache import StateSpec
from lcattn.engine.batching import MIN_STEP
from lcattn.engine.cache import page_pool
from lcattn.engine.cache.page_pool import most_pages, pages_for
from lcattn.engine.config import EngineConfig
from lcattn.engine.memory import card_memory
from lcattn.engine.request import Request
from lcattn.engine.scheduler.prefill_plan import PrefillPlan
from lcattn.fp8 import FP8_BITS
from lcattn.models.config import head_sizes, residual_size, with_quantization
from lcattn.models.decoder import SCORE_SLICE, dequantized_bytes
from lcattn.models.layers import moe
from lcattn.models.sharding import Shards, valid_counts
from lcattn.pallas_kernels.indexer.best_blocks import MAX_SCORES
from lcattn.shapes import bucket

_FIRST_RUNNING = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """The sizes that an engine is built and compiled for. Bytes and pages are one device's."""

    config: EngineConfig
    max_length: int
    num_pages: tuple[int, ...]  # for each group of layers
    max_running: int
    prefill_step: int
    mlp_slice: int
    min_working_bytes: int = 0  # for running requests that have another pattern
    serving: bool = False
    """Whether requests come from people who wait. Such a plan never changes, has few shapes, and
    lets no long prompt hold up the others."""

    def step_for(self, plan: PrefillPlan) -> int:
        """The most tokens in a chunk of that prompt. Results may depend on the plan's own."""
        return (
            plan.step if plan.depends_on_step(plan.pattern) else min(plan.step, self.prefill_step)
        )

    @property
    def shared_step(self) -> int:
        """The most prompt tokens in a step that several requests share."""
        return min(self.prefill_step, self.mlp_slice, self.config.tuning.packed_step)

    def windows(self, request: Request) -> list[Window | None]:
        """For each group. A request that ends within a window has no pages to free."""
        length, cp = request.max_length, self.config.cp
        whole = most_pages(length, None, 1, cp)
        windows = map(request.plan.policy.window, self.config.cache_groups)
        return [x if most_pages(length, x, 1, cp) < whole else None for x in windows]

    def most_pages(self, request: Request, step: int | None = None) -> np.ndarray:
        """The most pages that `request` holds at once in each group, in its longest step."""
        step, cp = step or self.step_for(request.plan), self.config.cp
        windows = map(request.plan.policy.window, self.config.cache_groups)
        return np.array([most_pages(request.max_length, x, step, cp) for x in windows])

    def pages_of_step(self, request: Request) -> int:
        """The most that all the chunks of a step add to their windows."""
        return self.config.cp.most_held(pages_for(self.step_for(request.plan)), PAGE_SIZE)

    def pages_needed(self, requests: Sequence[Request]) -> np.ndarray:
        """The most pages that `requests` hold in each group when they run side by side."""
        between_steps = sum(self.most_pages(request, step=1) for request in requests)
        in_step = sum(map(self.most_pages, requests)) - between_steps
        in_step = np.minimum(in_step, max(map(self.pages_of_step, requests)))
        shared = [
            self._shared_pages(
                [x.plan for x, window in zip(requests, windows, strict=True) if window is None]
            )
            for windows in zip(*map(self.windows, requests), strict=True)
        ]
        return between_steps + in_step - shared

    def _shared_pages(self, plans: Sequence[PrefillPlan]) -> int:
        """Those that prompts save by their common prefixes, on the device that holds the most."""
        longest = max((len(plan.page_hashes) for plan in plans), default=0)
        on_first = (self.config.cp.owner(np.arange(longest) * PAGE_SIZE) == 0).tolist()
        hashes = {x: list(itertools.compress(x.page_hashes, on_first)) for x in set(plans)}
        return sum(len(hashes[x]) for x in plans) - len(set().union(*hashes.values()))

    def with_pages(self, num_pages: ArrayLike) -> "MemoryPlan":
        """With at least that many pages in each group."""
        num_pages = np.maximum(self.num_pages, num_pages)
        return dataclasses.replace(self, num_pages=tuple(num_pages.tolist()))

    @property
    def num_slots(self) -> tuple[int, ...]:
        return tuple((count + page_pool.RESERVED) * PAGE_SIZE for count in self.num_pages)

    @property
    def max_rows(self) -> int:
        """Of a step with drafts. In a recurrent layer each draft borrows a request's slot."""
        config = self.config
        if config.state_bytes or config.speculation == "off":
            return self.max_running
        return max(self.max_running, min(config.tuning.rows_per_read, config.batching.max_running))

    @property
    def num_state_slots(self) -> int:
        """One of zeros, the snapshots, and one for each running request."""
        return 1 + self.config.num_snapshots + self.max_running

    @property
    def weight_bytes(self) -> int:
        return self.config.weight_bytes

    @property
    def cache_bytes(self) -> int:
        states = self.num_state_slots * self.config.state_bytes
        return int(np.dot(self.num_slots, self.config.cache_bytes_per_token)) + states

    @property
    def working_bytes(self) -> int:
        """The temporaries of a step at their largest, and the penalties' tables."""
        policy, shards = self.config.policy, self.config.shards
        model, vocab_size = shards.local, policy.config.vocab_size
        itemsize = jnp.dtype(model.dtype).itemsize
        step = min(self.prefill_step, bucket(self.max_length))
        head_bytes = self.config.head_dim * itemsize

        rotations = 1
        if policy.dual_chunk is not None and self.max_length > policy.dual_chunk.chunk_len:
            rotations *= 4
        if (window := policy.pattern.cache_window) is not None and window.sinks:
            rotations *= 2

        def attention(tokens: int, row_tokens: int) -> int:
            num_heads = model.num_q_heads * (1 + model.gated_attention) + 2 * model.num_kv_heads
            projected = tokens * num_heads
            outputs = 1 if shards.context_count == 1 else 3  # as sent and as received too
            return (projected + row_tokens * (rotations + outputs) * model.num_q_heads) * head_bytes

        work = Workload(step, self.max_length, model.num_q_heads, head_bytes)
        estimation = policy.for_prompt(self.max_length).workspace_bytes(work)
        estimation *= min(shards.context_count, 2)  # The devices' results are joined.
        if model.latent is not None and policy.pattern != Dense():  # One head's keys, expanded.
            estimation += 2 * self.max_length * head_bytes
        if (indexer := model.indexer) is not None:  # Each query's blocks and their scores, twice.
            estimation += 16 * step * indexer.budget // indexer.block_size
            if self.config.backend.mma is not None:  # Scores with their maxima, and then the masks.
                scores = min(step * self.max_length // indexer.block_size, MAX_SCORES)
                estimation += max(5 * scores, step * indexer.budget * model.num_kv_heads * 2)
        if self.config.in_fp8:  # Each operand as it is gathered, in fp8, and as it is laid out.
            copies = 2 * (itemsize + 2) + 3 * policy.pattern.looks_ahead  # Diagonals shift values.
            heads = copies * self.max_length * model.num_kv_heads
            heads += (itemsize + 1) * step * rotations * model.num_q_heads
            estimation += heads * self.config.head_dim
        packed = self.shared_step  # Its rows hold up to twice its tokens.
        mlp_tokens = max(min(step, self.mlp_slice), packed) + self.max_running
        mlp_token = (3 * model.mlp_size + 2 * model.hidden_size) * itemsize
        largest = max(
            attention(step, step) + estimation,
            attention(packed, 2 * packed),
            self._recurrent_bytes(max(step, packed)),
            mlp_tokens * mlp_token,
            moe.workspace_bytes(shards, mlp_tokens),
            min(step, SCORE_SLICE) * vocab_size * 8,
            self.max_rows * vocab_size * 12,  # sampling
        )
        copies = 2 + (shards.count if shards.ordered_sums else 0)
        copies += 3 * (model.streams is not None)  # normed, gated, and with n-grams mixed
        hidden = copies * max(step, packed) * residual_size(model) * itemsize
        penalties = self.max_running * vocab_size * 8
        total = hidden + largest + penalties + dequantized_bytes(shards)
        return max(total, self.min_working_bytes)

    def _recurrent_bytes(self, num_tokens: int) -> int:
        """A layer's projections, as they come and in pieces, which may be half empty. XLA also
        holds two copies of each decode's state."""
        config = self.config
        if not (specs := [x for x in config.cache_specs if isinstance(x, StateSpec)]):
            return 0
        features = sum(config.shards.sources(x).shape[1] for x in ("delta_qkv", "delta_z"))
        in_pieces = max(num_tokens, 2 * self.shared_step)
        tokens = (num_tokens + 2 * in_pieces) * features
        states = 0 if config.backend.mma else 2 * self.max_running * config.slot_bytes(specs[0])
        return tokens * jnp.dtype(config.policy.config.dtype).itemsize + states

    @property
    def peak_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.working_bytes


def plans(config: EngineConfig, max_length: int) -> Iterator[MemoryPlan]:
    """Plans for one sequence of `max_length` tokens, from the fastest to the smallest."""
    batching, windows = config.batching, list(map(config.policy.window, config.cache_groups))
    steps = batching.prefill_steps(config.policy.pattern)
    # A recurrent state is large, so fewer are kept at first, unless their number must not change.
    starts_small = config.state_bytes and not batching.is_invariant
    max_running = min(_FIRST_RUNNING // (4 if starts_small else 1), batching.max_running)
    for step in steps if config.prefill_step is None else [config.prefill_step]:
        for mlp_slice in batching.mlp_slices(step):
            yield MemoryPlan(
                config=config,
                max_length=max_length,
                num_pages=tuple(most_pages(max_length, x, step, config.cp) for x in windows),
                max_running=max_running,
                prefill_step=step,
                mlp_slice=mlp_slice,
            )


def fit(config: EngineConfig, max_length: int, budget: int) -> MemoryPlan | None:
    """The fastest plan whose peak, with a little to spare, is within `budget` bytes."""
    fitting = (plan for plan in plans(config, max_length) if plan.peak_bytes <= usable(budget))
    return next(fitting, None)


def longest_fit(config: EngineConfig, budget: int) -> int:
    """The longest sequence that both the model and the budget allow; 0 if there is none."""
    lo, hi = 0, config.policy.max_length
    while lo < hi:
        middle = (lo + hi + 1) // 2
        lo, hi = (middle, hi) if fit(config, middle, budget) else (lo, middle - 1)
    return lo


def refusal(config: EngineConfig, length: int, budget: int, device: str) -> ValueError:
    """Says why `length` tokens do not fit, and what to change."""
    *_, least = plans(config, length)
    return ValueError(
        f"{length:,} tokens need {gib(least.peak_bytes)} of memory (weights "
        f"{gib(least.weight_bytes)}, cache {gib(least.cache_bytes)}, working "
        f"{gib(least.working_bytes)}), but {gib(usable(budget))} is available on {device}; "
        + ", or ".join(ways_to_fit(config, length, budget) + _more_of_the_card(config))
    )


def ways_to_fit(config: EngineConfig, length: int, budget: int) -> list[str]:
    """Settings under which `length` tokens, which do not fit in `budget` bytes, would."""
    model, longest = config.policy.config, longest_fit(config, budget)

    def fits(**changes: Any) -> bool:
        return fit(dataclasses.replace(config, **changes), length, budget) is not None

    ways = [f"stay within {longest:,} tokens (max_model_len)"] if longest else []
    if fits(prefill_step=MIN_STEP):
        ways.append(f"set prefill_step to {MIN_STEP}")
    if model.dtype == "float32":
        halved = model.with_dtype("bfloat16")
        policy = dataclasses.replace(config.policy, config=halved)
        chosen = backends.for_planning(
            "auto" if config.on_gpu else "xla", "bfloat16", *head_sizes(model)
        )
        if fits(policy=policy, shards=_planned(config.shards, config=halved), chosen=chosen):
            ways.append("use dtype bfloat16")
    if not model.weight_formats:
        smaller = with_quantization(model, "fp8")
        policy = dataclasses.replace(config.policy, config=smaller)
        if fits(policy=policy, shards=_planned(config.shards, config=smaller)):
            ways.append("set quantization to fp8")
    if fits(cache_dtype=FP8_BITS):
        ways.append("set kv_cache_dtype to fp8")
    counts = (n for n in valid_counts(model) if n > config.shards.count and config.on_gpu)
    if count := next((n for n in counts if fits(shards=_planned(config.shards, count=n))), None):
        ways.append(f"use {count} GPUs (tensor_parallel)")
    counts = (2**n for n in range(7) if 2**n > config.shards.context_count and config.on_gpu)
    if count := next(
        (n for n in counts if fits(shards=_planned(config.shards, context_count=n))), None
    ):
        ways.append(f"set context_parallel to {count}")
    return ways or ["use a smaller model"]


def _planned(shards: Shards, **changes: Any) -> Shards:
    stages = tuple(x._replace(mesh=None) for x in shards.stages)
    return dataclasses.replace(shards, mesh=None, stages=stages, **changes)


def _more_of_the_card(config: EngineConfig) -> list[str]:
    if not config.on_gpu:
        return []
    fraction = card_memory.current_fraction()
    full = card_memory.fraction_to_take()
    if fraction >= full - 0.02:
        return []
    return [
        f"set {card_memory.FRACTION_VARIABLES[0]}={full} before JAX starts, "
        f"since it now takes only {fraction:.0%} of the card"
    ]


def usable(budget: int) -> int:
    """Leaves room for library workspaces and the allocator's gaps."""
    return budget - min(budget // 50, 2**30)


def gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
