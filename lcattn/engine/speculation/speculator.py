"""Decides who drafts and how far, from counts alone, and adds the drafts' rows to a step.

A step's time is taken to be the bytes that it reads. A draft's row shares the weights and, through
cascade attention, the cache. But the host must know how many were accepted before it can start the
next step, so the device waits for it.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.engine.config import EngineConfig
from lcattn.engine.request import Request
from lcattn.engine.scheduler.batch import Scheduled, ScheduledBatch, StateStep

MAX_DRAFTS = 15
_MEMORY = 0.94  # what each count keeps of itself, for each token
_LEAST_CHANCE = 0.2
_LEAST_GAIN = 1.1
_ROWS_PER_WAIT = 128  # The host takes as long for this many rows as for the rest of a step.


@dataclasses.dataclass
class Record:
    """How a proposer has lately done on one request."""

    hits: float = 0
    misses: float = 0

    def add(self, hits: int, misses: int, num_tokens: int) -> None:
        kept = _MEMORY**num_tokens
        self.hits, self.misses = self.hits * kept + hits, self.misses * kept + misses

    def chance(self, prior: float, weight: float) -> float:
        return (self.hits + prior * weight) / (self.hits + self.misses + weight)


class Proposer(Protocol):
    def chance(self, request: Request) -> float:
        """That each of its next drafts is accepted, if those before it are."""

    def cost(self, requests: Sequence[Request]) -> tuple[float, float]:
        """The bytes that it reads to draft for them: once, and for each token in depth."""

    def propose(
        self, decodes: Sequence[Scheduled], counts: Sequence[int], spare_slots: Sequence[int]
    ) -> list[list[int]]:
        """Up to `counts` tokens after those of `decodes`. There is a slot for each that drafts."""


class _Choice(NamedTuple):
    gain: float
    proposer: Proposer
    counts: list[int]


class Speculator:
    def __init__(self, config: EngineConfig, proposers: Sequence[Proposer]) -> None:
        self._config, self._proposers = config, proposers
        self._least_gain = _LEAST_GAIN if config.speculation == "auto" else 0

    def would_draft(self, requests: Sequence[Request], num_spare: int) -> bool:
        """Once their next tokens have come."""
        return self._choose(requests, [MAX_DRAFTS] * len(requests), num_spare, ahead=1) is not None

    def add_drafts(self, batch: ScheduledBatch, spare_slots: Sequence[int]) -> None:
        """For a step of decodes whose tokens the host knows.

        Drafts stop at a page's end, so rejecting them frees no page and undoes no snapshot.
        """
        decodes, requests = batch.decodes, [x.running.request for x in batch.decodes]
        rooms = [
            min(-x.end % PAGE_SIZE, request.max_length - 1 - x.end)
            for x, request in zip(decodes, requests, strict=True)
        ]
        if (choice := self._choose(requests, rooms, len(spare_slots))) is None:
            return
        proposed, slots = (
            choice.proposer.propose(decodes, choice.counts, spare_slots),
            iter(spare_slots),
        )
        batch.decodes = rows = list[Scheduled]()
        for decode, request, drafts in zip(decodes, requests, proposed, strict=True):
            if request.constraint is not None:
                drafts = request.constraint.look_ahead(request.tokens, drafts)
            rows.append(decode._replace(offset=len(rows)))
            decode.running.sample_row = rows[-1].offset
            for depth in range(1, len(drafts) + 1):
                own, step = (
                    tuple(drafts[:depth]),
                    StateStep(decode.running.slot, next(slots), depth),
                )
                rows.append(
                    decode.at(decode.start + depth, offset=len(rows), drafts=own, step=step)
                )
        batch.sample_rows = rows

    def _choose(
        self, requests: Sequence[Request], rooms: Sequence[int], num_spare: int, ahead: int = 0
    ) -> _Choice | None:
        config, count, best = self._config, len(requests), None
        if not count or (self._least_gain and 2 * count > config.tuning.rows_per_read):
            return None
        for proposer in self._proposers:
            chances = [x if x >= _LEAST_CHANCE else 0 for x in map(proposer.chance, requests)]
            if not any(chances):
                continue
            cache = cache_read(config, requests)
            plain = count / (weights_read(config, count) + cache)
            rooms_of = [room if x else 0 for x, room in zip(chances, rooms, strict=True)]
            once, each = proposer.cost(list(itertools.compress(requests, chances)))
            if each:  # All wait for every draft, so the least lucky request sets the pace.
                chances = [min(filter(None, chances))] * count
            num_drafts, num_tokens, gain = 0, float(count), 0.0
            for depth in range(1, min(max(rooms_of), MAX_DRAFTS) + 1):
                power = depth if each else depth + ahead  # A match must outlast those tokens.
                added = [x**power for x, n in zip(chances, rooms_of, strict=True) if n >= depth]
                num_drafts, num_tokens = num_drafts + len(added), num_tokens + sum(added)
                if num_drafts > num_spare or sum(added) < gain * plain * each:
                    break
                wait = config.tuning.wait_bytes * (1 + (count + num_drafts) / _ROWS_PER_WAIT)
                cost = weights_read(config, count + num_drafts) + cache + wait
                gain = num_tokens / (cost + once + depth * each) / plain
                if gain > (best.gain if best else self._least_gain):
                    best = _Choice(gain, proposer, [min(depth, n) for n in rooms_of])
        return best


def weights_read(config: EngineConfig, num_rows: int) -> float:
    """A step's cost apart from its cache. More rows take more arithmetic, and more experts."""
    rows, share = config.batching.row_bucket(num_rows, num_rows), 1.0
    if (experts := config.policy.config.experts) is not None:
        share -= 0.9 * (1 - experts.top_k / experts.num_experts) ** num_rows
    weights = config.weight_bytes * (share + rows / config.tuning.rows_per_read)
    small_kernels = config.shards.config.num_layers * config.tuning.layer_bytes
    return weights + small_kernels + num_rows * config.state_bytes


def cache_read(config: EngineConfig, requests: Sequence[Request], most: int | None = None) -> float:
    """By a token of each, if it attends `most` keys at most."""
    model, total = config.policy.config, 0
    budget = None if model.indexer is None else model.indexer.budget
    # Questions on one document read it once.
    documents = {_document(x): x for x in requests}
    for spec, size in zip(config.cache_groups, config.cache_bytes_per_token, strict=True):
        for request in documents.values():
            window = request.plan.policy.window(spec)
            limits = (request.length, most, window and window.size, budget)
            total += size * min(filter(None, limits))
    return total / config.cp.count


def _document(request: Request) -> object:
    hashes = request.plan.page_hashes
    return hashes[len(hashes) // 16 * 16 - 1] if len(hashes) >= 16 else request
