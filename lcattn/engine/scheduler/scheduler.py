"""The scheduler: continuous batching with chunked prefill, on the host alone and with no model.

It runs one step ahead of the device. `schedule` moves each request on as if its step had run, and
`update` later brings the tokens. A request that ends by a stop token is thus fed one token more,
whose result is dropped. A step with drafts is alone in flight, since its result says where its
requests stand.
"""

import dataclasses
import heapq
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence

import numpy as np

from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.attn.planning.planner import NUM_COUNTS
from lcattn.engine.cache.manager import CacheManager
from lcattn.engine.cache.offload import Offloader
from lcattn.engine.cache.page_pool import CountChain
from lcattn.engine.cache.restore import Restore
from lcattn.engine.memory.prediction import MemoryPlan
from lcattn.engine.request import Request
from lcattn.engine.scheduler.batch import (
    Fork,
    RunningRequest,
    Scheduled,
    ScheduledBatch,
    StepOutput,
)
from lcattn.engine.scheduler.fair_queue import FairQueue
from lcattn.engine.scheduler.token_budget import TokenBudget, wanted_tokens, with_key_splits
from lcattn.engine.speculation.speculator import Proposer, Speculator

_ADMISSION_WAVE = 16
"""Once the engine is full, one in this many requests must end before more are admitted. Their
prompts then fill a step between them."""


class Scheduler:
    def __init__(
        self, memory: MemoryPlan, offloader: Offloader, proposers: Sequence[Proposer] = ()
    ) -> None:
        self.memory = memory
        self._speculator = Speculator(memory.config, proposers) if proposers else None
        self._in_flight: list[ScheduledBatch] = []
        self.num_drafts = self.num_accepted = 0
        self.cache = CacheManager(memory, offloader)
        self._batching = memory.config.batching
        self.waiting = FairQueue(is_fair=memory.serving)
        self.running: dict[Request, RunningRequest] = {}  # oldest first
        self.num_preemptions = 0
        self._free_slots = list(range(memory.config.batching.max_running))
        self._ends_before_admitting = 0
        self._num_steps = 0
        self._before_preemption: ScheduledBatch | None = None
        self._last_chunks: list[Scheduled] = []

    def grow(self, memory: MemoryPlan) -> None:
        self.memory = memory
        self.cache.grow(memory)
        self._ends_before_admitting = 0

    def add(self, requests: Iterable[Request]) -> None:
        self.waiting.extend(requests)

    def remove(self, request: Request) -> None:
        """Takes out a request that has ended, wherever it stands, and frees its pages."""
        if request in self.running:
            self._release(self.running[request])
            self._ends_before_admitting -= 1
        else:
            self.waiting.remove(request)
        if not self.waiting:
            self._ends_before_admitting = 0

    def schedule(self) -> ScheduledBatch:
        """The next step: a token for each request that decodes, and chunks up to a budget."""
        if self._in_flight and (self._in_flight[-1].has_drafts or self._waits_to_draft()):
            return ScheduledBatch(num_running=len(self.running))
        for chunk in self._last_chunks:  # A window has a chunk's pages for just that step.
            chunk.running.cache.release_outside_windows(chunk.end)
        self.cache.offloader.begin_step()
        self._admit()
        for running in self.running.values():  # The device does this before any of the step.
            if running.restore.advance():
                running.skip_cached()
        self.cache.offloader.save_some(is_idle=not self.running)
        self._num_steps += 1
        batch = ScheduledBatch(num_running=len(self.running))
        # Only pages before the last can be cache hits. While a call has any such to go, its other
        # requests wait, so a repeated call batches its last pages and decodes as it did before.
        early = [x for x in self.running.values() if x.before_last_page]
        if self.memory.serving and self._num_steps // 2 % 2:  # Short prompts get half the steps.
            early.sort(key=lambda running: running.prefill_end - running.position)
        held_back = {running.request.call for running in early}
        ready = [x for x in self.running.values() if x.request.call not in held_back]
        prefilling = [running for running in ready if running.prefilling]
        prefilling += [running for running in early if running.restore.is_done]
        decoding = [running for running in ready if running.decoding]
        if self.memory.config.num_stages > 1:
            decoding = self._next_group(decoding)

        take_turns = not self._batching.mixes_decodes and prefilling and decoding
        if not take_turns or self._num_steps % 2:
            self._schedule_decodes(batch, decoding)
        if not take_turns or not batch.decodes:
            self._schedule_chunks(batch, prefilling)
        if self._speculator and batch.decodes and not (self._in_flight or prefilling or early):
            self._speculator.add_drafts(batch, heapq.nsmallest(self._num_spare, self._free_slots))
        self._last_chunks = batch.chunks
        self._in_flight += [] if batch.is_empty else [batch]
        return batch

    def update(self, batch: ScheduledBatch, output: StepOutput) -> list[Request]:
        """Gives a step's results to its requests. Returns those that got a token or ended."""
        changed, self._in_flight = [], [x for x in self._in_flight if x is not batch]
        for chunk, counts in zip(batch.chunks, output.counts, strict=True):
            if chunk.counts is not None:
                chunk.counts[:] = counts
        first = 0
        for chunk in batch.all_chunks:
            request, scored = chunk.running.request, chunk.scored
            these = slice(first, first + len(scored))
            first = these.stop
            if request.finished:
                continue
            request.progress = max(request.progress, chunk.end)
            if chunk.end == len(request.prompt) and request.counts is None:
                request.cached_tokens = chunk.running.cached_tokens
                request.counts = chunk.running.counts
            if request.sampling is None and chunk.end >= request.first_scored:
                request.add_scores(scored.start, output.scores.part(these, request.num_top))
                if request.finished:
                    changed.append(request)
        for row, running in enumerate(batch.samplers):
            if running is None or (batch.sample_rows[row].drafts and not self._accepts(batch, row)):
                continue
            if not running.request.finished:
                running.request.append(output.tokens[row], output.logprobs.get(row))
                running.request.progress = running.request.length
                changed.append(running.request)
        return list(dict.fromkeys(changed))

    def _accepts(self, batch: ScheduledBatch, row: int) -> bool:
        """Whether a row was fed the tokens that have been drawn. If so, its request moves past
        it."""
        running, drafts = (decode := batch.decodes[row]).running, decode.drafts
        request = running.request
        is_right = request.length == decode.end and request.tokens[-1] == drafts[-1]
        if is_accepted := is_right and not request.finished:
            running.position = decode.end
        request.draft_tokens, self.num_drafts = request.draft_tokens + 1, self.num_drafts + 1
        request.accepted_tokens += is_accepted
        self.num_accepted += is_accepted
        return is_accepted

    @property
    def _num_spare(self) -> int:
        return self.memory.max_rows - len(self.running)

    def _waits_to_draft(self) -> bool:
        """Whether the step in flight should end first, since a proposer needs its tokens."""
        if self._speculator is None or self._in_flight[-1].chunks or not self._num_spare:
            return False
        if any(running.prefilling for running in self.running.values()):
            return False
        decoding = [request for request, running in self.running.items() if running.decoding]
        return self._speculator.would_draft(decoding, self._num_spare)

    def _next_group(self, decoding: Sequence[RunningRequest]) -> list[RunningRequest]:
        """A pipeline has a group of decodes for each stage. Each waits until it has its tokens."""
        ready = [running for running in decoding if running.position < running.request.length]
        speculator = None if self._in_flight else self._speculator
        if speculator and speculator.would_draft([x.request for x in ready], self._num_spare):
            return ready
        return ready[: -(-len(decoding) // self.memory.config.num_stages)]

    def _admit(self) -> None:
        """Starts waiting requests in their order, and makes room for one that lacks its share."""
        if any(batch is self._before_preemption for batch in self._in_flight):
            return  # In a pipeline, the results of a preempted request may still be in flight.
        if self.waiting and (not self.running or self._ends_before_admitting <= 0):
            self._start(self.memory.max_running)
            if not self.running:
                raise self._stuck(self.waiting.first())
            if self.waiting:
                self._pause_admission()
        preempted = set()  # Their last tokens are in flight, so they cannot start again yet.
        while victim := self.waiting.to_preempt(self.running):
            if self.waiting.first() in preempted:
                break
            if not self._start(1):
                self._preempt(self.running[victim])
                preempted.add(victim)
                self._start(1, preempted)

    def _start(self, most: int, held_back: Container[Request] = ()) -> int:
        """Returns how many it has started, each with the pages of its prompt."""
        room = min(most, self.memory.max_running - len(self.running))

        def candidates() -> Iterator[tuple[Request, int]]:
            for _ in range(min(room, len(self.waiting))):
                if (request := self.waiting.first()) in held_back:
                    return
                yield request, self._prefill_end(request)

        before = len(self.running)
        for cache in self.cache.admit([x.cache for x in self.running.values()], candidates()):
            self.waiting.start(request := cache.request)
            slot = heapq.heappop(self._free_slots)
            restore, end = Restore(cache, self.cache.offloader), self._prefill_end(request)
            self.running[request] = RunningRequest(request, cache, restore, end, slot)
        return len(self.running) - before

    def _prefill_end(self, request: Request) -> int:
        if request.sampling is None and request.tokens:
            return request.length - 1  # The last token of a continuation predicts nothing.
        # Tokens generated before a preemption are prefilled too, unless they must round as before.
        return request.length if self._batching.mixes_decodes else len(request.prompt)

    def _pause_admission(self) -> None:
        self._ends_before_admitting = max(1, len(self.running) // _ADMISSION_WAVE)

    def _schedule_decodes(self, batch: ScheduledBatch, decoding: Sequence[RunningRequest]) -> None:
        if not decoding:
            return
        # A step has one pattern, so requests with different ones take turns.
        patterns = list(dict.fromkeys(running.plan.decode_pattern for running in decoding))
        batch.decode_pattern = patterns[self._num_steps // 2 % len(patterns)]
        if len(patterns) > 1:
            decoding = [x for x in decoding if x.plan.decode_pattern == batch.decode_pattern]
        for running in decoding:
            if not self._hold(running, 1, batch):
                continue
            batch.decodes.append(decode := self._advance(running, 1, len(batch.decodes), batch))
            if decode.start % PAGE_SIZE == 0 and running.counts is not None:
                slot = running.cache.offer_answer(decode.start, running.counts)
                if slot is not None:
                    batch.answer_snapshots[slot] = decode

    def _schedule_chunks(self, batch: ScheduledBatch, prefilling: Sequence[RunningRequest]) -> None:
        """Packs chunks in order until the budget is spent."""
        budget, kind, memory = None, None, self.memory
        if memory.serving and self._other_calls_are_running():
            memory = dataclasses.replace(memory, prefill_step=memory.shared_step)
        last_pages: dict[Hashable, Scheduled] = {}
        for index, running in enumerate(prefilling):
            if running.request not in self.running:  # It has just been preempted.
                continue
            if running.before_last_page:
                running.skip_cached()
                if not running.before_last_page:
                    continue
            elif source := last_pages.get((running.plan, running.position)):
                self._fork(running, source, batch)
                continue

            if budget is None:
                kind = self._kind(running)
                alike = [x for x in prefilling[index:] if self._kind(x) == kind]
                budget = TokenBudget.for_step(alike, memory)
                batch.pattern = running.plan.pattern_at(running.position)
            elif self._kind(running) != kind:
                continue
            in_last_page = running.plan.last_page <= running.position < len(running.plan.prompt)
            length = budget.fitting(wanted_tokens(running, memory), divisible=not in_last_page)
            if length == 0:
                break
            if self._hold(running, length, batch):
                chunk = self._advance(running, length, budget.take(length), batch)
                batch.chunks.append(chunk)
                if in_last_page:
                    last_pages[running.plan, chunk.start] = chunk
        if budget is not None and batch.chunks:
            num_keys = max(chunk.end for chunk in batch.chunks)
            batch.prefill_shape = with_key_splits(budget.shape(), batch.pattern, num_keys, memory)

    def _other_calls_are_running(self) -> bool:
        """Whether a long chunk would keep another call waiting, and may be cut shorter."""
        calls = {request.call for request in self.running}
        return len(calls) > 1 and not self._batching.is_invariant

    def _kind(self, running: RunningRequest) -> Hashable:
        """Chunks share a step if they are of one kind."""
        plan, position = running.plan, running.position
        pattern = plan.pattern_at(position)
        width = plan.sparse_width if pattern.is_sparse else None
        if self._batching.is_invariant:  # Each of these has a shape of its own.
            return pattern, width, running.before_last_page, position < len(plan.prompt)
        return pattern, width

    def _fork(self, running: RunningRequest, source: Scheduled, batch: ScheduledBatch) -> None:
        """Gives a request the chunk that another one, with the same prompt, is about to compute."""
        length = source.end - source.start
        if self._hold(running, length, batch):
            chunk = self._advance(running, length, source.offset, batch, source.counts)
            batch.forks.append(Fork(chunk, source))
            running.cached_tokens += length

    def _advance(
        self,
        running: RunningRequest,
        num_tokens: int,
        offset: int,
        batch: ScheduledBatch,
        counts: np.ndarray | None = None,
    ) -> Scheduled:
        """Moves a request on as if its next `num_tokens` had run."""
        request, start = running.request, running.position
        running.position = end = start + num_tokens
        if start < running.prefill_end or start % PAGE_SIZE == 0:
            running.cache.before_writing(start, end)
        if start < len(request.prompt):
            counts = np.zeros(NUM_COUNTS) if counts is None else counts
            running.counts = CountChain(running.counts, counts)
            running.cache.mark_filled(start, end, running.counts)
        length = request.length
        pending_row = running.sample_row if start >= length else -1
        samples = request.sampling is not None and end >= length
        states = running.cache.move_states(start, end) if start < running.prefill_end else None
        scheduled = Scheduled(running, start, end, offset, pending_row, samples, counts, states)
        if samples or start >= running.prefill_end:
            running.sample_row = len(batch.sample_rows)
            batch.sample_rows.append(scheduled)
        return scheduled

    def _hold(self, running: RunningRequest, num_tokens: int, batch: ScheduledBatch) -> bool:
        """Takes the pages for its next tokens, preempting the youngest request if need be.

        Returns False if `running` is itself preempted.
        """
        end = running.position + num_tokens
        if running.cache.holds(end - 1):
            return True
        while running.request in self.running:
            if running.cache.hold(running.position, end):
                return True
            if len(self.running) == 1:
                raise self._stuck(running.request)
            scheduled = {x.running for x in batch.decodes + batch.all_chunks}
            self._preempt(next(x for x in reversed(self.running.values()) if x not in scheduled))
        return False

    def _preempt(self, running: RunningRequest) -> None:
        """The request keeps its tokens, and computes their keys and values again later."""
        self._release(running)
        self.waiting.put_back(running.request)
        self.num_preemptions += 1
        self._before_preemption = self._in_flight[-1] if self._in_flight else None
        self._pause_admission()

    def _release(self, running: RunningRequest) -> None:
        del self.running[running.request]
        self.waiting.stop(running.request)
        running.cache.release()
        heapq.heappush(self._free_slots, running.slot)

    def _stuck(self, request: Request) -> RuntimeError:
        return RuntimeError(
            f"the engine cannot go on: a request of {request.max_length:,} tokens does not fit "
            f"in its {sum(self.memory.num_pages):,} pages even alone"
        )
