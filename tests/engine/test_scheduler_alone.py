"""The scheduler with no model."""

import dataclasses
import gc
import random

import pytest
from stand_in import DOCUMENTS, PATTERNS, Device, make_requests, make_scheduler, run, solo
from support import random_prompt

from lcattn.attn.paged.spec import PAGE_SIZE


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
        **({"serving": True, "mlp_slice": 256} if seed % 3 == 0 else {}),
    )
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
    return make_scheduler(num_pages, serving=True, **options)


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


@pytest.mark.slow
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
