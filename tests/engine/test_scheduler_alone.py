"""The scheduler with no model: a stand-in for the device stores token ids as keys."""

import dataclasses
import gc
import random
import zlib
from unittest import mock

import numpy as np
import pytest
from support import WIDE, random_prompt

import lcattn
from lcattn.attn.paged.spec import PAGE_SIZE, CacheSpec
from lcattn.attn.patterns.base import Window
from lcattn.attn.recurrent.state_cache import StateSpec
from lcattn.engine.config import EngineConfig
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
):
    config = EngineConfig(
        policy=policy(None),
        shards=Shards(WIDE, context_count=devices),
        cache_specs=tuple(CacheSpec(num_heads=1, head_dim=8, window=x) for x in windows)
        + (STATE,) * recurs,
        on_gpu=False,
        deterministic=deterministic,
    )
    sizes = {"max_length": length, "prefill_step": step, "mlp_slice": 512}
    return Scheduler(
        MemoryPlan(
            config=config, num_pages=(num_pages,) * len(windows), max_running=max_running, **sizes
        )
    )


def make_requests(prompt, max_tokens, *, n=1, pattern=None, step=512, stops=False, **fields):
    plan = PrefillPlan(np.int32(prompt), policy(pattern), step, shares=True, exact=False)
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

    def step(self):
        scheduler = self.scheduler
        self.batches.append(batch := scheduler.schedule())
        previous, self.in_flight = self.in_flight, (batch, self.run(batch))
        for request in scheduler.update(*previous) if previous else []:
            if request.finished:
                scheduler.remove(request)

    def finish(self):
        for _ in range(100_000):
            if not self.scheduler.running and not self.scheduler.waiting:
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
            return np.int32(x.running.request.token_ids(start, end)).tobytes()

        for x, slot in zip(batch.decodes, rows.decode_slots if batch.decodes else (), strict=False):
            assert states[slot] == tokens(x, 0, x.start)
            is_known = x.pending_row < 0
            states[slot] += (
                tokens(x, x.start, x.end)
                if is_known
                else np.int32(self.sampled[x.pending_row]).tobytes()
            )
        pieces = zip(*rows.pieces, strict=True) if batch.chunks else ()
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
                ids = x.running.request.token_ids(x.start, x.end)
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
        return StepOutput(tokens, {}, [np.ones(4)] * len(batch.chunks), Scores.zeros(0))


def run(scheduler, requests):
    scheduler.add(requests)
    (device := Device(scheduler)).finish()
    return device.batches


def random_job(seed, devices):
    """Requests arrive and are aborted at random steps. Returns what the scheduler went through."""
    rng = random.Random(seed)
    step, deterministic = rng.choice([100, 256, 512]), seed % 5 < 2
    scheduler = make_scheduler(
        -(-rng.randint(10, 16) // devices),
        max_running=rng.choice([4, 8]),
        step=step,
        deterministic=deterministic,
        devices=devices,
        windows=(windows := [(None,), (None, 300), (40,), (600, 40, None)][seed % 4]),
        recurs=seed % 7 < 4,
    )
    if seed % 3 == 0:
        scheduler = Scheduler(dataclasses.replace(scheduler.memory, serving=True, mlp_slice=256))
    device, requests, aborted, call = Device(scheduler), [], [], object()
    calls = []
    patterns = rng.sample(PATTERNS, rng.choice([1, 1, 4]))
    if seed % 10 in (0, 4):  # These outgrow the pool, and one is preempted.
        requests += make_requests([1], 1100, n=4, step=step)
        scheduler.add(requests)
    for number in range(rng.randint(4, 10)):
        prompt = rng.choice(DOCUMENTS)[: rng.choice([0, 0, 256, 700, 1500])]
        prompt += random_prompt(rng.choice([1, 20, 255, 300]), number)
        calls.append(call := rng.choice([call, object()]))
        options = {"n": rng.choice([1, 1, 3, 9]), "pattern": rng.choice(patterns), "call": call}
        options["client"] = calls.index(call) % 2
        count, stops = rng.choice([1, 2, 30, 300, 600]), rng.random() < 0.5
        scheduler.add(new := make_requests(prompt, count, step=step, stops=stops, **options))
        requests += new
        for _ in range(rng.choice([0, 0, 1, 5])):
            device.step()
        if rng.random() < 0.3 and not (victim := rng.choice(requests)).finished:
            victim.fail(RuntimeError())
            scheduler.remove(victim)
            aborted.append(victim)
    device.finish()

    for request in requests:
        want = solo(request, windows)
        assert request.tokens == (want[: len(request.tokens)] if request in aborted else want), seed
    scheduler.cache.evict_idle()
    assert not scheduler.cache.snapshots.by_hash, seed
    for pool in scheduler.cache.pools:
        free = sorted(page for of_one in pool._free for page in of_one)
        assert free == list(range(devices, (pool.num_pages + 1) * devices)), seed
    if deterministic:
        assert not any(batch.chunks and batch.decodes for batch in device.batches)
    return {
        "packed": any(len(batch.chunks) > 1 for batch in device.batches),
        "mixed": any(batch.chunks and batch.decodes for batch in device.batches),
        "forked": any(batch.forks for batch in device.batches),
        "preempted": scheduler.num_preemptions > 0,
        "replayed": any(None in batch.samplers for batch in device.batches),
        "aborted": bool(aborted),
        "reused": any(request.cached_tokens > PAGE_SIZE for request in requests),
    }


@pytest.mark.parametrize(
    "seeds",
    [range(20), pytest.param(range(20, 200), marks=[pytest.mark.slow, pytest.mark.exhaustive])],
)
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_each_answer_is_its_solo_run_and_no_page_leaks(seeds, devices):
    jobs = [random_job(seed, devices) for seed in seeds]
    assert [name for name in jobs[0] if not any(job[name] for job in jobs)] == []


def test_prompts_lie_end_to_end_and_join_running_decodes():
    scheduler = make_scheduler(32)
    device = Device(scheduler)
    scheduler.add(make_requests([1], 10))
    device.step()
    for length in (70, 200, 33, 150, 100):
        scheduler.add(make_requests(random_prompt(length), 1))
    device.step()
    batch = device.batches[-1]
    assert [chunk.offset for chunk in batch.chunks] == [0, 70, 270, 303]
    assert (len(batch.decodes), batch.prefill_shape.num_tokens) == (1, 512)


def test_a_long_prompt_holds_up_no_other_call():
    short, long = make_requests([1], 6), make_requests(DOCUMENTS[0] * 2, 1)
    batches = run(make_scheduler(32), long + short)
    assert all(batch.chunks and batch.decodes for batch in batches[1:6])


def test_samples_take_one_prefill():
    batches = run(make_scheduler(32), make_requests(DOCUMENTS[0][:700], 3, n=6))
    assert sum(x.end - x.start for batch in batches for x in batch.chunks) == 700


def test_pages_are_taken_as_they_are_needed():
    """Each could grow to four pages of the six, and they still start together."""
    scheduler, requests = make_scheduler(6), make_requests([1], 1000, n=3)
    batches = run(scheduler, requests)
    assert len(batches[1].decodes) == 3 and scheduler.num_preemptions
    assert [request.tokens for request in requests] == list(map(solo, requests))


def test_a_repeated_call_is_batched_as_before_whatever_the_cache_holds():
    scheduler = make_scheduler(128, max_running=4)
    device = Device(scheduler)

    def from_last_pages_on():
        call, first = object(), len(device.batches)
        prompts = [random_prompt(100 + 211 * n % 900, n) for n in range(12)]
        requests = [make_requests(x, 200, stops=True, call=call)[0] for x in prompts]
        scheduler.add(requests)
        device.finish()
        steps = [
            (
                [requests.index(decode.running.request) for decode in batch.decodes],
                [(requests.index(x.running.request), x.start, x.end) for x in batch.chunks],
                batch.prefill_shape,
            )
            for batch in device.batches[first:]
            if batch.samplers
        ]
        return steps, sum(request.cached_tokens for request in requests)

    (cold, none), (warm, many) = from_last_pages_on(), from_last_pages_on()
    assert cold == warm and none == 0 < many


def test_a_request_that_can_never_fit_raises():
    for prompt, max_tokens in ((DOCUMENTS[0], 1), ([1], 1000)):
        with pytest.raises(RuntimeError, match=r"cannot go on.* 2 pages"):
            run(make_scheduler(2), make_requests(prompt, max_tokens))


def test_tuning_checks_itself():
    tuning = make_scheduler(1).memory.config.tuning
    with pytest.raises(ValueError, match="mlp_slice=1000 must be a power of two"):
        dataclasses.replace(tuning, mlp_slice=1000)


def test_when_serving_a_long_prompt_holds_up_no_stream_and_no_shorter_prompt():
    scheduler = make_scheduler(64, step=2048)
    scheduler.memory = dataclasses.replace(scheduler.memory, serving=True, mlp_slice=256)
    (stream,), (long,), (short,) = (
        make_requests(random_prompt(length, length), count, step=2048)
        for length, count in ((5, 100), (4000, 2), (600, 2))
    )
    batches = run(scheduler, [stream, long, short])
    assert all(x.tokens == solo(x) for x in (stream, long, short))
    assert all(batch.decodes for batch in batches[1:100])
    assert max(chunk.end - chunk.start for batch in batches for chunk in batch.chunks) == 256
    ends = [chunk.running.request for batch in batches for chunk in batch.chunks if chunk.samples]
    assert ends == [stream, short, long]


def serving_scheduler(num_pages, **options):
    return Scheduler(dataclasses.replace(make_scheduler(num_pages, **options).memory, serving=True))


@pytest.mark.parametrize("num_pages", [100, 6], ids=["no slot is free", "no page is free"])
def test_clients_get_equal_shares_and_so_do_a_clients_calls(num_pages):
    device = Device(scheduler := serving_scheduler(num_pages, max_running=6))
    owners = [("a", "a1"), ("b", "b1"), ("b", "b2"), ("b", "b3")]
    calls = [make_requests([5, 6], 60, n=8, client=x, call=y) for x, y in owners]
    for call in calls:
        scheduler.add(call)
        for _ in range(6):
            device.step()
    assert sorted(x.call for x in scheduler.running) == ["a1"] * 3 + ["b1", "b2", "b3"]
    device.finish()
    assert all(x.tokens == solo(x) for call in calls for x in call)


def test_thousands_wait_for_a_full_cache_and_all_are_answered_in_flat_memory():
    device, rng = Device(scheduler := serving_scheduler(8)), random.Random(0)
    requests = [
        make_requests(DOCUMENTS[n % 2][: rng.randint(1, 600)], 3, client=n % 50)[0]
        for n in range(2000)
    ]
    scheduler.add(requests)
    sizes = []
    while scheduler.running or scheduler.waiting:
        device.step()
        if len(device.batches) == 300:
            device.batches.clear()
            gc.collect()
            sizes.append(len(gc.get_objects()))
    assert all(x.tokens == solo(x) for x in requests)
    assert len(sizes) > 3 and max(sizes) - sizes[0] < 4 * len(requests)  # their page hashes


@pytest.mark.parametrize("at_once", [False, True])
def test_questions_in_any_order_read_a_hybrids_document_once(at_once):
    scheduler = make_scheduler(2000, max_running=64, step=4096, recurs=True, length=2**16)
    document, rng, computed = random_prompt(50_000), random.Random(0), 0
    lengths = [rng.choice([5, 40, 300, 1000]) for _ in range(64)]
    calls = [
        make_requests(document + random_prompt(n, seed), 2, step=4096)
        for seed, n in enumerate(lengths, 1)
    ]
    device = Device(scheduler)
    for n, requests in enumerate([[x for call in calls for x in call]] if at_once else calls):
        scheduler.add(requests)
        device.batches.clear()
        device.finish()
        computed += sum(x.end - x.start for batch in device.batches for x in batch.chunks)
        for seed in range(10):  # These take more snapshots than there is room for.
            scheduler.add(make_requests(random_prompt(600, 100 + 10 * n + seed), 1))
        device.finish()
    assert computed < len(document) + sum(lengths) + 64 * PAGE_SIZE + 4 * max(lengths)
