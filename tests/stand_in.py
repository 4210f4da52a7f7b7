"""A stand-in for the device, which stores token ids as keys, to run the scheduler with no model."""

import zlib
from concurrent.futures import Future
from unittest import mock

import numpy as np
from support import WIDE, random_prompt

import lcattn
from lcattn.attn.paged.spec import PAGE_SIZE, CacheSpec
from lcattn.attn.patterns.base import Window
from lcattn.attn.planning.planner import NUM_COUNTS
from lcattn.attn.recurrent.state_cache import StateSpec
from lcattn.engine.cache.offload import Offloader
from lcattn.engine.cache.tiers import Tiers
from lcattn.engine.config import EngineArgs, EngineConfig
from lcattn.engine.frontend.params import Sampling
from lcattn.engine.memory.prediction import MemoryPlan
from lcattn.engine.request import Request, Scores
from lcattn.engine.runner import step_inputs
from lcattn.engine.scheduler.batch import StepOutput
from lcattn.engine.scheduler.policy import Policy
from lcattn.engine.scheduler.prefill_plan import PrefillPlan
from lcattn.engine.scheduler.scheduler import Scheduler
from lcattn.models.sharding import Shards

DOCUMENTS = [random_prompt(1500, seed) for seed in (100, 101)]
PATTERNS = [
    lcattn.Dense(),
    lcattn.SlidingWindow(200, 4),
    lcattn.Adaptive(),
    lcattn.VerticalSlash(),
]
STOP = 0
STATE = StateSpec(num_key_heads=1, num_value_heads=1, key_dim=4096, value_dim=4096, conv_size=2)
"""So large that only the fewest snapshots are kept."""


def policy(pattern):
    return Policy.choose(WIDE, pattern, None, None)


def make_scheduler(
    num_pages,
    *,
    max_running=8,
    step=512,
    deterministic=False,
    devices=1,
    windows=(None,),
    recurs=False,
    length=4096,
    tiers=None,
    proposers=(),
    **changes,
):
    config = EngineConfig(
        policy=policy(None),
        shards=Shards(WIDE, context_count=devices),
        cache_specs=tuple(CacheSpec(num_heads=1, head_dim=8, window=x) for x in windows)
        + (STATE,) * recurs,
        on_gpu=False,
        deterministic=deterministic,
        speculation="lookup" if proposers else "off",
    )
    sizes = {"max_length": length, "prefill_step": step, "mlp_slice": 512}
    sizes |= {"num_pages": (num_pages,) * len(windows), "max_running": max_running} | changes
    return Scheduler(
        MemoryPlan(config=config, **sizes), Offloader(tiers or Tiers(EngineArgs()), None), proposers
    )


def make_requests(
    prompt, max_tokens, *, n=1, pattern=None, step=512, stops=False, exact=False, **fields
):
    plan = PrefillPlan(np.int32(prompt), policy(pattern), step, shares=True, exact=exact)
    return [
        Request(
            plan=plan,
            sampling=Sampling(max_tokens=max_tokens, seed=seed),
            stop_ids=frozenset([STOP] if stops else []),
            **fields,
        )
        for seed in range(n)
    ]


def visible(request, length, layer_window):
    window = request.plan.pattern.cache_window or (layer_window and Window(layer_window))
    places = np.arange(length)
    if window is None:
        return places
    return places[(places < window.sinks) | (places >= length - window.size)]


def next_token(keys, request):
    """Depends on every key that a model would attend."""
    return zlib.crc32(np.int32(np.concatenate(keys)).tobytes(), request.sampling.seed) % 199


def solo(request, windows=(None,)):
    tokens = np.resize(request.prompt, request.max_length)
    for length in range(len(request.prompt), request.max_length):
        tokens[length] = next_token([tokens[visible(request, length, x)] for x in windows], request)
        if tokens[length] in request.stop_ids:
            break
    return tokens[len(request.prompt) : length + 1].tolist()


class Device:
    """Runs each batch through the page tables, and gives its results a step late."""

    def __init__(self, scheduler):
        self.scheduler, self.batches = scheduler, []
        self.count, self.groups = (
            scheduler.memory.config.cp.count,
            scheduler.memory.config.cache_groups,
        )
        self.caches = [np.full(slots * self.count, -1) for slots in scheduler.memory.num_slots]
        self.in_flight, self.sampled = None, []
        self.states = {0: b""}  # by slot, the tokens that have led to it
        scheduler.cache.offloader.device = self

    def size(self, group):
        return 4 * 4096 if group is None else 8 * PAGE_SIZE

    def room_to_read(self):
        return len(self.batches) % 3 * 8 * PAGE_SIZE

    def read(self, group, numbers):
        futures = [Future() for _ in numbers]
        for future, n in zip(futures, numbers, strict=True):
            if group is None:
                content = self.states[n].ljust(self.size(None), b"\xff")
            else:
                content = self.caches[group].reshape(-1, PAGE_SIZE)[n].tobytes()
            future.set_result(np.frombuffer(content, np.uint8))
        return futures

    def send(self, group, row):
        return row

    def write(self, group, numbers, rows):
        for n, row in zip(numbers, rows, strict=True):
            if group is None:
                self.states[n] = row.tobytes().rstrip(b"\xff")
            else:
                self.caches[group].reshape(-1, PAGE_SIZE)[n] = np.frombuffer(row.tobytes(), int)

    def step(self):
        scheduler = self.scheduler
        self.batches.append(batch := scheduler.schedule())
        previous, self.in_flight = self.in_flight, (batch, self.run(batch))
        changed = scheduler.update(*previous) if previous else []
        if previous and scheduler.memory.config.state_bytes:
            for sources, targets in step_inputs.for_accepted_states(previous[0], scheduler.memory):
                self.states.update(
                    (b, self.states[a]) for a, b in zip(sources, targets, strict=True)
                )
        for request in changed:
            if request.finished:
                scheduler.remove(request)

    def finish(self):
        for _ in range(100_000):
            scheduler = self.scheduler
            if not (scheduler.running or scheduler.waiting or scheduler.cache.offloader.is_saving):
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def slots(self, group, running, places):
        pages, count = running.cache.tables[group].pages[places // PAGE_SIZE], self.count
        assert (pages >= count).all() and (pages % count == places // PAGE_SIZE % count).all()
        return pages * PAGE_SIZE + places % PAGE_SIZE

    def keys(self, running, end):
        return [
            self.caches[n][self.slots(n, running, visible(running.request, end, spec.window))]
            for n, spec in enumerate(self.groups)
        ]

    def recur(self, batch):
        """Each state must hold just the tokens before those that continue it."""
        memory, states = self.scheduler.memory, self.states
        with mock.patch.object(step_inputs.cascade, "shared_prefixes", lambda *_: None):
            rows = step_inputs.for_forward(batch, memory).metadata[0].states

        def tokens(x, start, end):
            return np.int32(x.token_ids(start, end)).tobytes()

        for sources, targets in step_inputs.for_answer_snapshots(batch, memory):
            states.update((b, states[a]) for a, b in zip(sources, targets, strict=True))
        for row, x in enumerate(batch.decodes):
            source, slot, depth = (column[row] for column in rows.steps)
            source = rows.steps.targets[row - 1] if depth else source
            assert states[source] == tokens(x, 0, x.start) and slot < memory.num_state_slots
            is_known = x.pending_row < 0
            states[slot] = states[source] + (
                tokens(x, x.start, x.end)
                if is_known
                else np.int32(self.sampled[x.pending_row]).tobytes()
            )
        pieces = zip(rows.packing.query_starts, *rows.pieces, strict=True) if batch.chunks else ()
        for offset, length, source, target, snapshot in (x for x in pieces if x[1]):
            x = next(x for x in reversed(batch.chunks) if x.offset <= offset)
            start = x.start + offset - x.offset
            assert (
                states[source] == tokens(x, 0, start)
                and 0 < snapshot <= target < memory.num_state_slots
            )
            states[target] = states[snapshot] = tokens(x, 0, start + length)
        for sources, targets in step_inputs.for_forks(batch, None, memory):
            states.update((b, states[a]) for a, b in zip(sources, targets, strict=True))

    def run(self, batch):
        if self.scheduler.memory.config.state_bytes and not batch.is_empty:
            self.recur(batch)
        for group, cache in enumerate(self.caches):
            for x in batch.decodes + batch.chunks:
                ids = x.token_ids(x.start, x.end)
                slots = self.slots(group, x.running, np.arange(x.start, x.end))
                cache[slots] = ids if x.pending_row < 0 else self.sampled[x.pending_row]
            for chunk, source in batch.forks:
                places = np.arange(chunk.start // PAGE_SIZE * PAGE_SIZE, chunk.end)
                copied = cache[self.slots(group, source.running, places)]
                cache[self.slots(group, chunk.running, places)] = copied
        if batch.chunks:
            shape, last = batch.prefill_shape, batch.chunks[-1]
            assert last.offset + last.end - last.start <= shape.num_tokens
            rows = sum(-(-(x.end - x.start) // shape.row_len) for x in batch.chunks)
            assert rows <= shape.num_rows

        tokens = [
            x.samples and next_token(self.keys(x.running, x.end), x.running.request)
            for x in batch.sample_rows
        ]
        self.sampled = tokens or self.sampled
        return StepOutput(tokens, {}, [np.ones(NUM_COUNTS)] * len(batch.chunks), Scores.zeros(0))


def run(scheduler, requests):
    scheduler.add(requests)
    (device := Device(scheduler)).finish()
    return device.batches
