"""Decides how large the cache is at the start, and how it grows with the work."""

import copy
import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lcattn import distributed
from lcattn.engine.config import EngineConfig
from lcattn.engine.memory import prediction
from lcattn.engine.memory.prediction import MemoryPlan
from lcattn.engine.request import Request
from lcattn.engine.scheduler.policy import Policy
from lcattn.models.decoder import weight_bytes
from lcattn.models.sharding import Shards
from lcattn.shapes import bucket, round_up

_INITIAL_LENGTH = 32768
_MIN_PAGES = 32
"""Enough for a batch of short prompts to run together without growing the cache."""
_SMALLEST_POOL = 8
"""A window's pool gets at least one page for this many in the largest. A cached document can only
be reused while its last window is there too."""
_KEPT_SHARE, _KEPT_SHARE_OF_HOST = 0.5, 0.25
"""How much of the memory beside the weights the cache takes, at most, to keep earlier documents.
`_widened` gives pages only half of the host's share."""


class Resize(NamedTuple):
    plan: MemoryPlan
    keep: bool  # whether there is room to carry the cache's pages over


class MemoryPlanner:
    def __init__(self, config: EngineConfig, *, loaded: bool) -> None:
        """Raises ValueError if the weights, or `max_model_len`, cannot fit."""
        self._config = config
        devices = [device for shards in config.replicas for device in shards.local_devices]
        self._first_budget = distributed.free_bytes(devices) + loaded * weight_bytes(config.shards)
        self.initial = self._first_plan(config)
        self._last_step = (config.policy, self.initial.prefill_step)

    def for_replica(self, shards: Shards) -> "MemoryPlanner":
        """Replicas start with the same sizes, and then each grows with its own work."""
        if shards == self._config.shards:
            return self
        planner = copy.copy(self)
        planner._config = dataclasses.replace(self._config, shards=shards)
        planner.initial = dataclasses.replace(self.initial, config=planner._config)
        return planner

    def free_bytes(self) -> int:
        return distributed.free_bytes(self._config.shards.local_devices)

    def prefill_step(self, policy: Policy) -> int:
        """The step under `policy`, whatever the cache grows to."""
        if policy == self._config.policy:
            return self.initial.prefill_step
        if policy == self._last_step[0]:
            return self._last_step[1]
        # `max_model_len` was found to fit the model's own pattern, and may not fit this one.
        config = dataclasses.replace(self._config, policy=policy)
        plan = prediction.fit(config, config.max_model_len or 0, self._first_budget)
        if config.max_model_len is None or plan is None:
            plan = self._first_plan(dataclasses.replace(config, max_model_len=None))
        self._last_step = (policy, plan.prefill_step)
        return plan.prefill_step

    def check_fits(self, length: int) -> None:
        """Raises ValueError if `length` tokens would not fit beside the weights."""
        if length > self.initial.max_length:
            self._fit(self._config_for(self._config.policy), [length], self._first_budget)

    def for_job(self, length: int) -> MemoryPlan:
        """A first plan for sequences up to `length`."""
        if self._config.max_model_len is not None:
            return self.initial
        # Rounded up a little, so that jobs of a similar length reuse the compiled programs.
        policy = self._config.policy
        rounded = min(round_up(length, max(2048, bucket(length) // 64)), policy.max_length)
        plan = self._fit(self._config_for(policy), [rounded, length], self._first_budget)
        return _widened(plan, _MIN_PAGES, 1, self._first_budget)

    def longest_to_serve(self) -> int:
        """The model's own limit, halved until it fits."""
        lengths = _halvings(self._config.policy.config.max_position)
        return self._fit(self._config, lengths, self._first_budget).max_length

    def for_serving(self) -> MemoryPlan:
        """A plan for all the work to come, since growing would stall every stream."""
        config, plan = self._config, self.initial
        rows = config.batching.max_running
        # A GPU is the server's alone, and the host's memory is not.
        for_one = np.array(plan.num_pages)
        pages = rows * for_one if config.on_gpu else 2 * np.maximum(rows, for_one)
        return dataclasses.replace(_widened(plan, pages, rows, self._first_budget), serving=True)

    def make_room(
        self, current: MemoryPlan, live: Sequence[Request], new: Sequence[Request]
    ) -> Resize | None:
        """The change that lets `new` requests, of one policy, run beside the `live` ones."""
        if current.serving:
            return None
        policy, longest = new[0].plan.policy, max(request.max_length for request in new)
        must_change = longest > current.max_length or policy != current.config.policy
        requests = [*live, *new]
        rows = min(len(requests), self._config.batching.max_running)
        wanted = np.max([current.pages_needed(x) for x in itertools.batched(requests, rows)], 0)
        must_grow = (wanted > current.num_pages).any() or rows > current.max_running
        if not must_change and not must_grow:
            return None

        # Growing recompiles, so it goes in strides.
        strides = [round_up(n, max(_MIN_PAGES, bucket(n) // 8)) for n in wanted.tolist()]
        wanted = np.where(wanted > current.num_pages, strides, current.num_pages)
        rows = max(rows, current.max_running)
        beside_cache = self.free_bytes() + current.weight_bytes
        budget = beside_cache + current.cache_bytes
        plan = self._refit(current, policy, longest, bool(live), budget) if must_change else current
        # Dropping the pages of live requests would pay only for a request that needs the room.
        plan = _widened(plan, wanted, rows, beside_cache if live else budget)
        gains_little = current.cache_bytes < plan.cache_bytes < 1.1 * current.cache_bytes
        if gains_little and (wanted > plan.num_pages).any():
            needed = current.with_pages(np.max(list(map(plan.most_pages, new)), 0))
            plan = dataclasses.replace(plan, num_pages=needed.num_pages)
        sizes, before = (
            (*x.num_pages, x.num_state_slots * x.config.state_bytes) for x in (plan, current)
        )
        only_grows = np.greater_equal(sizes, before).all()
        grows_beside = bool(only_grows) and plan.peak_bytes <= prediction.usable(beside_cache)
        return Resize(plan, keep=sizes == before or grows_beside)

    def to_keep(self, current: MemoryPlan, new: Sequence[Request], kept: ArrayLike) -> MemoryPlan:
        """A plan, perhaps `current`, with room for the first of `new` beside `kept` pages."""
        wanted = current.pages_needed(new[: current.max_running]) + kept
        is_short = (wanted > current.num_pages) & np.greater(kept, 0)
        if not is_short.any():
            return current
        # Growing recompiles, so it goes in long strides.
        wanted = np.where(is_short, np.maximum(wanted, np.multiply(current.num_pages, 4)), 0)
        fixed = current.weight_bytes + current.working_bytes
        share = _KEPT_SHARE if self._config.on_gpu else _KEPT_SHARE_OF_HOST
        limit = fixed + int(share * (self._first_budget - fixed))
        budget = min(limit, self.free_bytes() + current.weight_bytes)
        plan = _widened(current, wanted, current.max_running, budget)
        return plan if plan.cache_bytes >= 1.25 * current.cache_bytes else current

    def _refit(
        self, current: MemoryPlan, policy: Policy, longest: int, busy: bool, budget: int
    ) -> MemoryPlan:
        """A plan for another policy or a longer sequence, which changes as little as it can."""
        rounded = self._config.max_model_len or min(bucket(longest), policy.max_length)
        lengths = [current.max_length] if longest <= current.max_length else [rounded]
        plan = self._fit(self._config_for(policy), [*lengths, longest], budget)
        if not busy:
            return plan
        plan = dataclasses.replace(
            plan.with_pages(current.num_pages),
            max_length=max(plan.max_length, current.max_length),
            max_running=current.max_running,
            min_working_bytes=current.working_bytes,
        )
        if plan.peak_bytes > prediction.usable(budget):
            raise ValueError(
                f"the cache cannot grow to {longest:,} tokens while other requests use it; "
                "finish or close them first"
            )
        return plan

    def _config_for(self, policy: Policy) -> EngineConfig:
        config = dataclasses.replace(self._config, policy=policy)
        if policy.pattern.looks_ahead:  # Its results depend on the step, which must stay.
            return dataclasses.replace(config, prefill_step=self.prefill_step(policy))
        return config

    def _first_plan(self, config: EngineConfig) -> MemoryPlan:
        lengths = _halvings(min(config.policy.max_length, _INITIAL_LENGTH))
        if config.max_model_len is not None:
            lengths = [config.max_model_len]
        plan = self._fit(config, lengths, self._first_budget)
        return _widened(plan, _MIN_PAGES, 1, self._first_budget)

    def _fit(self, config: EngineConfig, lengths: list[int], budget: int) -> MemoryPlan:
        """A plan for the first of `lengths` that fits in `budget` bytes."""
        for max_length in lengths:
            if plan := prediction.fit(config, max_length, budget):
                return plan
        assert config.shards.mesh is not None
        device = config.shards.mesh.devices.flat[0].device_kind
        raise prediction.refusal(config, lengths[-1], budget, device)


def _halvings(length: int) -> list[int]:
    return [max(length >> n, 1) for n in range(9)]


def _widened(plan: MemoryPlan, num_pages: ArrayLike, num_running: int, budget: int) -> MemoryPlan:
    """Adds rows and then pages up to those numbers, as far as memory allows."""
    config, room = plan.config, prediction.usable(budget)

    def bytes_to_reach(num_pages: ArrayLike) -> int:
        return plan.with_pages(num_pages).cache_bytes - plan.cache_bytes

    for_states = (room - plan.peak_bytes) // 2  # The rest is for pages.
    for_states += plan.max_running * config.state_bytes
    while plan.max_running < num_running:
        wider = dataclasses.replace(plan, max_running=2 * plan.max_running)
        # More rows help only if they get a page each.
        if wider.peak_bytes + bytes_to_reach(plan.max_running) > room:
            break
        if config.state_bytes and wider.max_running * config.state_bytes > for_states:
            break
        plan = wider
    spare = max(room - plan.peak_bytes, 0)
    if not config.on_gpu:
        spare //= 2  # The host's memory is shared with everything else.
    wanted = plan.with_pages(num_pages)
    wanted = wanted.with_pages(max(wanted.num_pages) // _SMALLEST_POOL)
    if (cost := wanted.cache_bytes - plan.cache_bytes) <= spare:
        return wanted
    pairs = zip(plan.num_pages, wanted.num_pages, strict=True)
    return plan.with_pages([has + (wants - has) * spare // cost for has, wants in pairs])
