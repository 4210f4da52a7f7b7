"""The scheduler: continuous batching with chunked prefill, on the host alone and with no model.

It runs one step ahead of the device. `schedule` moves each request on as if its step had run, and
`update` later brings the tokens. A request that ends by a stop token is thus fed one token more,
whose result is dropped.
"""

import collections
import dataclasses
import heapq
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from lcattn.attn.paged.metadata import PAGE_SIZE
from lcattn.attn.planning.planner import NUM_COUNTS
from lcattn.engine.cache.page_pool import CountChain, PagePool, pages_for
from lcattn.engine.memory.prediction import MemoryPlan
from lcattn.engine.request import Request
from lcattn.engine.scheduler.batch import Chunk, Decode, Fork, ScheduledBatch, StepOutput
from lcattn.engine.scheduler.running import RunningRequest
from lcattn.engine.scheduler.token_budget import TokenBudget, wanted_tokens

_ADMISSION_WAVE = 16
"""Once the engine is full, one in this many requests must end before more are admitted. Their
prompts then fill a step between them."""


class Scheduler:
    def __init__(self, memory: MemoryPlan) -> None:
        self.memory = memory
        self.pool = PagePool(memory.num_pages, memory.config.cp)
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: dict[Request, RunningRequest] = {}  # oldest first
        self.num_preemptions = 0
        self._free_slots = list(range(memory.config.max_running))
        self._ends_before_admitting = 0
        self._num_steps = 0

    def grow(self, memory: MemoryPlan) -> None:
        self.memory = memory
        self.pool.grow(memory.num_pages)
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
        self._admit()
        self._num_steps += 1
        batch = ScheduledBatch(num_running=len(self.running))
        # Only pages before the last can be cache hits. While a call has any such to go, its other
        # requests wait, so a repeated call batches its last pages and decodes as it did before.
        early = [x for x in self.running.values() if x.before_last_page]
        if self.memory.serving and self._num_steps // 2 % 2:  # Short prompts get half the steps.
            early.sort(key=lambda running: running.prefill_end - running.position)
        held_back = {running.request.call for running in early}
        ready = [x for x in self.running.values() if x.request.call not in held_back]
        prefilling = [running for running in ready if running.prefilling] + early
        decoding = [running for running in ready if running.decoding]

        # Shared products would round a decode by the company that it keeps.
        take_turns = self.memory.config.deterministic and prefilling and decoding
        if not take_turns or self._num_steps % 2:
            self._schedule_decodes(batch, decoding)
        if not take_turns or not batch.decodes:
            self._schedule_chunks(batch, prefilling)
        return batch

    def update(self, batch: ScheduledBatch, output: StepOutput) -> list[Request]:
        """Gives a step's results to its requests. Returns those that got a token or ended."""
        changed = []
        for chunk, counts in zip(batch.chunks, output.counts, strict=True):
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
            if running is not None and not running.request.finished:
                running.request.append(output.tokens[row], output.logprobs.get(row))
                running.request.progress = running.request.length
                changed.append(running.request)
        return changed

    def _admit(self) -> None:
        """Starts waiting requests in order, each with the pages of its prompt."""
        if not self.waiting or (self.running and self._ends_before_admitting > 0):
            return
        claimed = sum(map(self._claim, self.running.values()))
        while self.waiting and len(self.running) < self.memory.max_running:
            request = self.waiting[0]
            running = RunningRequest(
                request, self.pool, deterministic=self.memory.config.deterministic
            )
            # A window takes its pages as it moves.
            end = 0 if request.plan.policy.window else running.prefill_end
            cost = running.table.cost(end)
            if cost + self._claim(running, end) + claimed > self.pool.available:
                break
            running.table.hold(0, end)
            running.slot = heapq.heappop(self._free_slots)
            self.running[self.waiting.popleft()] = running
            claimed += self._claim(running)
        if not self.running:
            raise self._stuck(self.waiting[0])
        if self.waiting:
            self._pause_admission()

    def _claim(self, running: RunningRequest, held_tokens: int = 0) -> int:
        """The pages that admission leaves free for a request: its next one, or all of a window."""
        held = max(running.table.num_held, pages_for(held_tokens))
        held = self.pool.cp.most_held(held, PAGE_SIZE)
        more = max(self.memory.most_pages(running.request) - held, 0)
        return more if running.plan.policy.window else min(more, 1)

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
            request, position = running.request, running.position
            if not self._hold(running, position + 1, batch):
                continue
            token = None
            if position < request.length:
                token = request.tokens[position - len(request.prompt)]
            batch.decodes.append(Decode(running, position, token, running.sample_row))
            running.position += 1
            running.sample_row = len(batch.samplers)
            batch.samplers.append(running if running.position >= request.length else None)

    def _schedule_chunks(self, batch: ScheduledBatch, prefilling: Sequence[RunningRequest]) -> None:
        """Packs chunks in order until the budget is spent."""
        budget, kind, memory = None, None, self.memory
        if memory.serving and self._other_calls_are_running():
            memory = dataclasses.replace(memory, prefill_step=memory.shared_step)
        last_pages: dict[Hashable, Chunk] = {}
        for index, running in enumerate(prefilling):
            if running.request not in self.running:  # It has just been preempted.
                continue
            if running.before_last_page:
                running.catch_up()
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
            start, end = running.position, running.position + length
            if self._hold(running, end, batch):
                chunk = Chunk(running, start, end, budget.take(length), np.zeros(NUM_COUNTS))
                batch.chunks.append(chunk)
                self._advance(chunk, batch)
                if in_last_page:
                    last_pages[running.plan, start] = chunk
        if budget is not None and batch.chunks:
            batch.prefill_shape = budget.shape()

    def _other_calls_are_running(self) -> bool:
        """Whether a long chunk would keep another call waiting, and may be cut shorter."""
        calls = {request.call for request in self.running}
        return len(calls) > 1 and not self.memory.config.deterministic

    def _kind(self, running: RunningRequest) -> Hashable:
        """Chunks share a step if they are of one kind."""
        plan, position = running.plan, running.position
        pattern = plan.pattern_at(position)
        width = plan.sparse_width if pattern.is_sparse else None
        if self.memory.config.deterministic:  # Each of these has a shape of its own.
            return pattern, width, running.before_last_page, position < len(plan.prompt)
        return pattern, width

    def _fork(self, running: RunningRequest, source: Chunk, batch: ScheduledBatch) -> None:
        """Gives a request the chunk that another one, with the same prompt, is about to compute."""
        if self._hold(running, source.end, batch):
            chunk = source._replace(running=running)
            batch.forks.append(Fork(chunk, source))
            running.cached_tokens += chunk.end - chunk.start
            self._advance(chunk, batch)

    def _advance(self, chunk: Chunk, batch: ScheduledBatch) -> None:
        running, request = chunk.running, chunk.running.request
        running.advance(chunk.end, CountChain(running.counts, chunk.counts))
        if request.sampling is not None and chunk.end == request.length:
            running.sample_row = len(batch.samplers)
            batch.samplers.append(running)
            batch.endings.append(chunk)

    def _hold(self, running: RunningRequest, end: int, batch: ScheduledBatch) -> bool:
        """Takes the pages for the tokens up to `end`, preempting the youngest request if need be.

        Returns False if `running` is itself preempted.
        """
        if running.table.pages[(end - 1) // PAGE_SIZE]:
            return True
        while running.request in self.running:
            if running.table.hold(running.position, end):
                return True
            if len(self.running) == 1:
                raise self._stuck(running.request)
            scheduled = {decode.running for decode in batch.decodes}
            scheduled |= {chunk.running for chunk in batch.all_chunks}
            self._preempt(next(x for x in reversed(self.running.values()) if x not in scheduled))
        return False

    def _preempt(self, running: RunningRequest) -> None:
        """The request keeps its tokens, and computes their keys and values again later."""
        self._release(running)
        self.waiting.appendleft(running.request)
        self.num_preemptions += 1
        self._pause_admission()

    def _release(self, running: RunningRequest) -> None:
        del self.running[running.request]
        running.table.release()
        heapq.heappush(self._free_slots, running.slot)

    def _stuck(self, request: Request) -> RuntimeError:
        return RuntimeError(
            f"the engine cannot go on: a request of {request.max_length:,} tokens does not fit "
            f"in its {self.memory.num_pages:,} pages even alone"
        )
