"""The host and disk tiers, and the reuse of answers, with a stand-in for the device."""

import random
import threading

import pytest
from stand_in import PATTERNS, Device, make_requests, make_scheduler, solo
from support import random_prompt

import lcattn
from lcattn.engine.cache import offload
from lcattn.engine.cache.tiers import Key, Tiers
from lcattn.engine.config import EngineArgs

DOCUMENTS = [random_prompt(2400, seed) for seed in range(200, 204)]
PAGE_GIB = 2048 / 2**30
LAYERS = {
    "full": {},
    "mixed": {"windows": (None, 300)},
    "window": {"windows": (40,)},
    "hybrid": {"recurs": True},
}
by_layers = pytest.mark.parametrize("layers", LAYERS.values(), ids=LAYERS)


def device_with(num_pages, *, host=0, cache_dir=None, cache_dir_gib=None, **options):
    args = EngineArgs(host_cache_gib=host, cache_dir=cache_dir, cache_dir_gib=cache_dir_gib)
    (tiers := Tiers(args)).set_sizes(keeps_documents=True)
    return Device(make_scheduler(num_pages, tiers=tiers, **options)), tiers


def ask(device, prompt, max_tokens=2, **options):
    (request,) = make_requests(prompt, max_tokens, **options)
    device.scheduler.add([request])
    device.finish()
    device.scheduler.cache.offloader.tiers.wait_for_writes()
    assert request.tokens == solo(request, [x.window for x in device.groups])
    return request


@by_layers
@pytest.mark.parametrize("length", [3, 300, 512])
def test_the_next_turn_reuses_the_answer(layers, length):
    device, _ = device_with(16, **layers)
    first = ask(device, prompt := random_prompt(length), 900 - length)
    assert ask(device, prompt + first.tokens + [1, 2, 3]).cached_tokens == 768


@pytest.mark.parametrize("pattern", [lcattn.Adaptive(), lcattn.VerticalSlash()], ids=str)
def test_an_answer_is_not_reused_where_a_prompt_would_attend_it_sparsely(pattern):
    device, _ = device_with(16)
    first = ask(device, prompt := random_prompt(300), 600, pattern=pattern)
    assert ask(device, prompt + first.tokens + [1] * 400, pattern=pattern).cached_tokens <= 256


def test_a_deterministic_answer_is_not_reused():
    device, _ = device_with(16, deterministic=True)
    first = ask(device, prompt := random_prompt(300), 600, exact=True)
    assert ask(device, prompt + first.tokens, exact=True).cached_tokens == 256


def test_appending_keeps_a_prefix_under_vertical_slash():
    device, _ = device_with(32, step=8192)
    options, text = {"pattern": lcattn.VerticalSlash(), "step": 8192}, random_prompt(3600)
    ask(device, text[:3000], **options)
    assert ask(device, text, **options).cached_tokens == 2048


@by_layers
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_documents_that_evict_each_other_come_back(tmp_path, layers, tier):
    settings = {"host": 1} if tier == "host" else {"cache_dir": tmp_path}
    device, tiers = device_with(11, **settings, **layers)
    for question in range(3):
        cached = [ask(device, [*document, question]).cached_tokens for document in DOCUMENTS]
        assert cached == [2304 if question else 0] * 4
    assert sum(tiers.hit_tokens.values()) == 8 * 2304 < 3 * tiers.hit_tokens[tier]


def test_two_documents_trade_places_with_a_host_tier_that_holds_one():
    device, _ = device_with(10, host=9 * PAGE_GIB)
    cached = [ask(device, DOCUMENTS[n % 2]).cached_tokens for n in range(6)]
    assert cached == [0, 0] + [2304] * 4


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_document_larger_than_the_tier_keeps_its_start(tmp_path, tier):
    size = 5 * PAGE_GIB
    settings = {"host": size} if tier == "host" else {"cache_dir": tmp_path, "cache_dir_gib": size}
    device, _ = device_with(10, **settings)
    ask(device, DOCUMENTS[0])
    device.scheduler.cache.evict_idle()
    assert 768 <= ask(device, DOCUMENTS[0]).cached_tokens <= 1280


def test_the_least_recently_used_leaves_the_disk_first(tmp_path):
    device, _ = device_with(40, cache_dir=tmp_path, cache_dir_gib=24 * PAGE_GIB)
    for n in (0, 1, 0, 2):  # The third is a hit on the device.
        ask(device, DOCUMENTS[n])
    device, _ = device_with(40, cache_dir=tmp_path)
    first, second, third = (ask(device, x).cached_tokens for x in DOCUMENTS[:3])
    assert first == third == 2304 > second


@by_layers
def test_short_prompts_reach_the_disk_only_as_the_start_of_a_document(tmp_path, layers):
    device, tiers = device_with(24, cache_dir=tmp_path, **layers)
    first = ask(device, prompt := random_prompt(1500), 700)
    assert not list(tiers.disk.files())
    assert ask(device, prompt := prompt + first.tokens + [1] * 300).cached_tokens == 2048
    assert ask(device_with(24, cache_dir=tmp_path, **layers)[0], prompt).cached_tokens == 2304


def test_streams_go_on_while_a_document_loads(tmp_path, monkeypatch):
    ask(device_with(16, cache_dir=tmp_path)[0], DOCUMENTS[0])
    monkeypatch.setattr(offload, "BYTES_IN_A_STEP", 4096)
    device, _ = device_with(16, cache_dir=tmp_path)
    device.scheduler.add(make_requests([1], 20))
    assert ask(device, DOCUMENTS[0]).cached_tokens == 2304
    assert [len(x.decodes) for x in device.batches[1:5]] == [1] * 4
    assert [n for n, x in enumerate(device.batches) if x.chunks] == [0, 4]


def test_a_disk_that_hangs_holds_up_no_decode_and_loses_no_page(tmp_path, monkeypatch):
    device, tiers = device_with(16, cache_dir=tmp_path)
    resumes, write = threading.Event(), tiers.disk.write
    monkeypatch.setattr(tiers.disk, "write", lambda x: resumes.wait(20) and write(x))
    tiers._max_queued_bytes = 4096
    device.scheduler.add(requests := make_requests(DOCUMENTS[0], 20))
    for _ in range(30):
        device.step()
    assert requests[0].finished and not list(tiers.disk.files())
    resumes.set()
    ask(device, [1])
    assert ask(device_with(16, cache_dir=tmp_path)[0], DOCUMENTS[0]).cached_tokens == 2304


def test_a_snapshot_that_its_own_step_evicts_is_not_saved():
    device, tiers = device_with(16, host=1, recurs=True)
    offloader, device.states[1] = device.scheduler.cache.offloader, b"an older state"
    offloader.begin_step()
    offloader.before_writing([(None, 1)])
    offloader.evicted(1, key := Key(None, b"hash"), None, last_use=1)
    offloader.before_writing([(None, 1)])
    assert not tiers.has(key, on_disk=False)


def random_job(seed, folder):
    """Questions and turns arrive at random steps, in a cache that holds about one of them."""
    rng = random.Random(seed)
    step, devices = rng.choice([100, 256, 512]), rng.choice([1, 1, 2])
    layers = rng.choice([*LAYERS.values(), {"windows": (600, 40, None), "recurs": True}])
    device, tiers = device_with(
        -(-rng.randint(16, 26) // devices),
        host=rng.choice([0, 12, 60, 1000]) * PAGE_GIB,
        **rng.choice(
            [{}, {"cache_dir": folder, "cache_dir_gib": rng.choice([30, 999]) * PAGE_GIB}]
        ),
        step=step,
        devices=devices,
        serving=rng.random() < 0.3,
        **layers,
    )
    scheduler, requests = device.scheduler, []
    pattern = rng.choice([None, None, *PATTERNS])
    for number in range(14):
        prompt = rng.choice(DOCUMENTS[:3])[: rng.choice([300, 2100, 2400, 2400])]
        turns = [x for x in requests if x.finished and x.length < 3000]
        if turns and rng.random() < 0.4:
            prompt = (turn := rng.choice(turns)).token_ids(0, turn.length).tolist()
        prompt = prompt + random_prompt(rng.choice([1, 20, 300]), number)
        count, n = rng.choice([1, 2, 2, 280]), rng.choice([1, 1, 3])
        scheduler.add(new := make_requests(prompt, count, step=step, pattern=pattern, n=n))
        requests += new
        for _ in range(rng.choice([0, 1, 3, 12, 40])):
            device.step()
        if rng.random() < 0.2 and not (victim := rng.choice(requests)).finished:
            victim.fail(RuntimeError())
            scheduler.remove(victim)
    device.finish()
    tiers.wait_for_writes()

    for request in (x for x in requests if x.error is None):
        assert request.tokens == solo(request, layers.get("windows", (None,))), seed
    scheduler.cache.evict_idle()
    for pool in scheduler.cache.pools:
        assert sum(map(len, pool._free)) == pool.num_pages * devices, seed
    assert sum(x.size for x in tiers._host.values()) <= tiers.max_host_bytes
    return tiers.hit_tokens


@pytest.mark.parametrize(
    "seeds",
    [range(12), pytest.param(range(12, 400), marks=[pytest.mark.slow, pytest.mark.exhaustive])],
)
def test_each_answer_is_its_solo_run_whatever_the_tiers_hold(tmp_path, seeds, monkeypatch):
    monkeypatch.setattr(offload, "BYTES_IN_A_STEP", 8192)
    hits = [random_job(seed, tmp_path / str(seed)) for seed in seeds]
    assert all(any(x[tier] for x in hits) for tier in ("device", "host", "disk"))
