"""`LLM` and its engine, on tiny models."""

import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    ALPHABET,
    BOS,
    add_tokenizer,
    copy_model,
    edit_json,
    expected,
    greedy,
    load,
    random_prompt,
    shared_llm,
    tokens,
)

import lcattn
from lcattn import distributed
from lcattn.engine.runner.model_runner import ModelRunner

PROMPT, GREEDY = (expected("qwen3")[key] for key in ("prompt", "greedy"))


@pytest.fixture
def folder(tmp_path):
    return copy_model("qwen3", tmp_path / "model")


def test_the_first_answer_equals_later_ones():
    llm = load("qwen3")
    scores = [llm.score(PROMPT).tobytes() for _ in range(5)]
    assert scores == scores[:1] * 5
    assert tokens(llm.generate([[1, 2], PROMPT, PROMPT], greedy(24)))[1:] == [GREEDY] * 2


def test_new_requests_in_warmed_buckets_compile_nothing(compilations):
    llm, rng = shared_llm("qwen3"), np.random.default_rng(0)
    for temperature in (0, 1):  # Greedy rows alone have a quicker sampler.
        params = lcattn.SamplingParams(max_tokens=2, temperature=temperature, top_k=1)
        llm.generate(random_prompt(256), params)
    compilations.clear()
    for n in range(20):
        params = lcattn.SamplingParams(
            max_tokens=int(rng.integers(1, 70)), temperature=n % 3 / 2, top_k=n, top_p=0.9, seed=n
        )
        llm.generate(random_prompt(rng.integers(129, 257), n), params)
    assert not compilations


def test_any_eos_stops_its_own_row_alone(folder):
    other = random_prompt(40, seed=3)
    (free,) = tokens(shared_llm("qwen3").generate(other, greedy(24)))
    ends = [next(t for t in GREEDY[2:] if t not in free[:8]), free[7]]
    edit_json(folder / "config.json", eos_token_id=ends[0])
    edit_json(folder / "generation_config.json", eos_token_id=[ends[1]])
    results = load(folder).generate([PROMPT, other], greedy(24))
    for result, whole in zip(results, (GREEDY, free), strict=True):
        end = next(n for n, token in enumerate(whole) if token in ends)
        assert (result.token_ids, result.finish_reason) == (whole[: end + 1], "stop")
    assert len(results[0].token_ids) != len(results[1].token_ids)


def test_unset_fields_come_from_the_generation_config(folder):
    edit_json(folder / "generation_config.json", do_sample=True, temperature=5.0, max_new_tokens=24)
    llm = load(folder)
    seeded = [
        tokens(llm.generate(PROMPT, lcattn.SamplingParams(seed=seed))) for seed in (1, 1, 2**63)
    ]
    assert seeded[0] == seeded[1] != seeded[2]
    assert tokens(llm.generate(PROMPT)) != tokens(llm.generate(PROMPT))
    assert tokens(llm.generate(PROMPT, lcattn.SamplingParams(top_k=1))) == [GREEDY]


def test_the_repetition_penalty_covers_the_prompt_and_the_answer():
    (answer,) = tokens(shared_llm("qwen3").generate([1, 2, 3], greedy(12, repetition_penalty=3)))
    whole = [1, 2, 3, *answer]
    logits = np.array(shared_llm("qwen3").model(np.array([whole]), backend="xla"))[0]
    for n in range(3, 15):
        row, seen = logits[n - 1], np.isin(np.arange(64), whole[:n])
        assert np.where(seen, np.where(row > 0, row / 3, row * 3), row).argmax() == whole[n]


def test_text_stream_and_stop_strings(folder):
    llm = load(add_tokenizer(folder))
    text = "".join(ALPHABET[token] for token in GREEDY if token < BOS)
    assert (
        llm.generate(PROMPT, greedy(24))[0].text == "".join(llm.stream(PROMPT, greedy(24))) == text
    )
    stream = llm.stream(PROMPT, greedy(24, stop=text[9:13]))
    assert "".join(stream) == stream.result.text == text[: text.index(text[9:13])]
    assert stream.result.finish_reason == "stop"
    assert llm.generate("Hello, world!", greedy(1))[0].prompt_tokens == 13


@pytest.mark.parametrize(
    ("adds_bos", "prefix", "count"), [(True, "{{ bos_token }}", 1), (False, "", 0)]
)
def test_never_two_bos_tokens(folder, adds_bos, prefix, count):
    template = (
        prefix
        + "{% for m in messages %}{{ m.content }}{% endfor %}{{ ':' if add_generation_prompt }}"
    )
    llm = load(add_tokenizer(folder, adds_bos=adds_bos, template=template))
    assert llm.chat([{"role": "user", "content": "abc"}], greedy(1))[0].prompt_tokens == count + 4
    assert llm.generate("<s>" * count + "abc", greedy(1))[0].prompt_tokens == count + 3


def test_a_template_cannot_leave_its_sandbox(folder):
    llm = load(add_tokenizer(folder, template="{{ messages.__class__.__mro__ }}"))
    with pytest.raises(ValueError, match=r"chat template refused.*unsafe"):
        llm.chat([{"role": "user", "content": "a"}])


def test_an_abandoned_stream_and_an_interrupt_leave_the_model_usable(folder, monkeypatch):
    llm = load(add_tokenizer(folder))
    free = llm._engine.replicas[0].scheduler.cache.pools[0].available
    stream = llm.stream(PROMPT, greedy(200))
    next(stream)
    assert tokens(llm.generate(PROMPT, greedy(24))) == [GREEDY]
    del stream
    assert llm._engine.replicas[0].scheduler.cache.pools[0].available == free

    def interrupted(runner, batch, execute=ModelRunner.execute):
        pending = execute(runner, batch)
        if batch.decodes:
            raise KeyboardInterrupt
        return pending

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ModelRunner, "execute", interrupted)
        llm.generate([PROMPT] * 2, greedy(24))
    assert tokens(llm.generate(PROMPT, greedy(24))) == [GREEDY]


def test_nan_fails_loudly_and_does_not_reach_the_next_request():
    llm = load("qwen3")
    spoiled = next(token for token in range(64) if token not in PROMPT[:9] + GREEDY)
    want = llm.score(PROMPT[:9])
    table = llm.model.embed_tokens.weight
    table[...] = table[...].at[spoiled].set(jnp.nan)
    for call in (llm.generate, llm.score):
        with pytest.raises(FloatingPointError, match="not finite"):
            call([spoiled] * 100)
    np.testing.assert_array_equal(llm.score(PROMPT[:9]), want)


@pytest.mark.slow
def test_the_cache_grows_for_a_batch():
    llm = load("qwen3")
    assert tokens(llm.generate([PROMPT] * 40, greedy(3))) == [GREEDY[:3]] * 40
    assert llm._engine.memory.num_pages[0] >= 40


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate([[1], []]), "the prompt is empty"),
        (lambda llm: llm.generate([1, 64]), "token id 64 is outside"),
        (lambda llm: llm.generate([1.5]), "list of token ids"),
        (lambda llm: llm.generate("Hi"), "needs a tokenizer"),
        (lambda llm: llm.generate([1], greedy(1, stop="a")), "a stop string needs a tokenizer"),
        (lambda llm: llm.generate([[1], [2]], [greedy(1)]), "1 params for 2 prompts"),
        (
            lambda llm: llm.generate([1] * 1000, greedy(25)),
            r"1,000 tokens plus max_tokens=25 .* 1,024 .*--dual-chunk 768,128",
        ),
        (lambda llm: llm.score([1] * 1025), "1,025 tokens is past the model's limit"),
        (lambda llm: load(llm.model, max_model_len=9).score([1] * 10), "past max_model_len=9"),
        (lambda llm: load(llm.model, dual_chunk="2000,100"), "chunk_size=2,000 is past the 1,024"),
        (lambda llm: load(llm.model, pattern="window:x"), "write window:WINDOW,SINKS"),
        (lambda llm: load("qwen3", dtype="int8"), "dtype='int8'"),
        (lambda llm: lcattn.SamplingParams(temperature=-1), "temperature=-1"),
        (lambda llm: lcattn.SamplingParams(top_p=0), "top_p=0"),
        (lambda llm: lcattn.SamplingParams(stop=[""]), "non-empty string"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(shared_llm("qwen3"))


def test_what_cannot_fit_in_memory_is_refused_before_the_weights_load(folder, monkeypatch):
    for shard in folder.glob("*.safetensors"):
        shard.unlink()
    monkeypatch.setattr(distributed, "free_bytes", lambda devices: 2**28)
    with pytest.raises(
        ValueError, match=r"1,000,000 tokens need 0.48 GiB .* stay within 5\d\d,\d+ tokens"
    ):
        load(folder, dual_chunk=lcattn.DualChunk(768, 128), max_model_len=10**6)
