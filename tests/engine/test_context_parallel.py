"""A model whose sequences are shared by several simulated CPU devices."""

import collections
import dataclasses
import functools
import json
import math
import re

import numpy as np
import pytest
import workloads
from jax.sharding import AbstractMesh, AxisType
from support import copy_model, greedy, load, needs_devices, random_prompt, tokens, traced_on
from test_own_pattern import Best, Strided
from test_sharding import QWEN_72B, awkward

import lcattn
from lcattn.engine import config as engine_config
from lcattn.engine.layout import choose_replicas
from lcattn.engine.memory import traffic
from lcattn.models import ModelConfig
from lcattn.models.sharding import Shards

pytestmark = needs_devices
PROMPT = random_prompt(2900)
CHUNKS = lcattn.DualChunk(700, 100, 1000)
KINDS = [["vertical_and_slash", 60, 50], ["stream_llm", 3, 400], ["block_sparse", 0, 0]]
PATTERNS = {
    "dense": lcattn.Dense(),
    "vertical-slash": lcattn.VerticalSlash([40, 60, 300, 30], 103),
    "adaptive": lcattn.Adaptive(0.6),
    "block-sparse": lcattn.BlockSparse(7, 64),
    "a-shape": lcattn.AShape(30, 500),
    "window": lcattn.SlidingWindow(300, 4),
    "file": lcattn.PatternSet([{str(n): KINDS[(n + m) % 3] for n in range(4)} for m in range(2)]),
    "own": Strided([1, 4], 200),
    "own scores": Best(),
}
SLOW, EXHAUSTIVE = [pytest.mark.slow], [pytest.mark.slow, pytest.mark.exhaustive]


def log_probabilities(llm, prompt=PROMPT):
    """Of a long prompt, and of samples after it, after a part of it, and after a single token."""
    results = llm.generate([prompt, [*prompt[:-620], 1], [3]], greedy(4, n=2, logprobs=1))
    answers = [sample.logprobs for result in results for sample in result.samples]
    facts = [(result.density, result.cached_tokens) for result in results]
    return np.concatenate([llm.score(prompt), *answers, *facts])


def tiny(name, dual_chunk, **layout):
    model = awkward(4, 2, max_position=4096)
    options = {"prefill_step": 1024, "max_model_len": 3072, "dual_chunk": dual_chunk and CHUNKS}
    return load(model, pattern=PATTERNS[name], **options, **layout)


@functools.cache
def on_one_device(name, dual_chunk):
    return log_probabilities(tiny(name, dual_chunk))


def cases():
    in_ci = [
        ("dense", True, 3, 2),
        ("adaptive", None, 2, 1),
        ("window", None, 4, 2),
    ]
    for name in PATTERNS:
        for n, layout in enumerate(
            [(2, 1), (3, 1), (4, 1), (8, 1), (2, 2), (3, 2), (4, 2), (2, 4)]
        ):
            for dual_chunk in (None, True):
                case = (name, dual_chunk, *layout)
                if case in in_ci:
                    yield pytest.param(*case, marks=SLOW)
                elif bool(dual_chunk) == (n % 2 == 0) and (n < 6 or name == "dense"):
                    yield pytest.param(*case, marks=EXHAUSTIVE)


@pytest.mark.parametrize(("name", "dual_chunk", "context", "tensor"), list(cases()))
def test_log_probabilities_equal_one_devices(name, dual_chunk, context, tensor):
    llm = tiny(name, dual_chunk, context_parallel=context, tensor_parallel=tensor)
    want = on_one_device(name, dual_chunk)
    np.testing.assert_allclose(log_probabilities(llm), want, atol=1e-4, rtol=0)
    assert (want[-6] < 0.9) == (name != "dense")  # The pattern has left keys out.


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("dense", marks=SLOW),
        *(pytest.param(x, marks=EXHAUSTIVE) for x in ("vertical-slash", "adaptive", "window")),
    ],
)
def test_stripes_of_several_pages(monkeypatch, name):
    monkeypatch.setattr(engine_config, "CPU_STRIPE", 768)
    got = log_probabilities(tiny(name, True, context_parallel=3))
    np.testing.assert_allclose(got, on_one_device(name, True), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        pytest.param("experts/deepseek-v3", "dense", marks=EXHAUSTIVE),
        pytest.param("experts/deepseek-v2", "adaptive:0.5", marks=EXHAUSTIVE),
        pytest.param("experts/mixtral-gptq", "dense", marks=EXHAUSTIVE),
        pytest.param("quantized/fp8-block", "dense", marks=EXHAUSTIVE),
        pytest.param("mistral-window", "dense", marks=EXHAUSTIVE),
        pytest.param("smollm3-window", "vertical-slash:40,50", marks=EXHAUSTIVE),
    ],
)
def test_experts_latents_quantized_weights_and_a_layers_own_window(tmp_path, name, pattern):
    folder = copy_model(name, tmp_path / "model", max_position_embeddings=2048)
    options = {"dtype": "float32", "pattern": pattern, "max_model_len": 1536, "prefill_step": 512}
    want = log_probabilities(load(folder, **options), PROMPT[:1400])
    llm = load(folder, context_parallel=3, tensor_parallel=2, **options)
    np.testing.assert_allclose(log_probabilities(llm, PROMPT[:1400]), want, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.rounding
def test_deterministic_answers_do_not_depend_on_the_batch():
    llm = load(awkward(4, 2, max_position=4096), context_parallel=3, deterministic=True)
    prompts = [[*PROMPT[:1300], n] for n in range(3)] + [[5], PROMPT[9:700]]
    params = lcattn.SamplingParams(max_tokens=9, temperature=1, seed=1, logprobs=1)
    together = llm.generate(prompts, params)
    for prompt, result in zip(prompts, together, strict=True):
        llm.clear_cache()
        (alone,) = llm.generate(prompt, params)
        assert (alone.token_ids, alone.logprobs) == (result.token_ids, result.logprobs)


@pytest.mark.slow
def test_a_cache_that_grows_keeps_its_pages_and_is_shared_equally():
    model = awkward(4, 2, max_position=2**16)
    llm, engine = (llm := load(model, context_parallel=2, prefill_step=1024)), llm._engine
    want = tokens(llm.generate(PROMPT[:1500], greedy(4)))
    assert engine.memory.num_pages[0] == 32768 // 256 // 2
    engine.make_room(engine.processor.to_generate(np.zeros(60_000, np.int32), greedy(1)))
    assert engine.memory.num_pages[0] == 2**16 // 256 // 2
    (result,) = llm.generate(PROMPT[:1500], greedy(4))
    assert ([result.token_ids], result.cached_tokens) == (want, 1280)
    keys = engine.replicas[0].runner.cache[0].k
    filled = [np.asarray(x.data).any((1, 2))[256:].sum() for x in keys.addressable_shards]
    assert filled == [3 * 256, 2 * 256 + 1503 % 256]


def collectives(step):
    """The bytes in the results of each kind of collective, on one device."""
    names = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    found = collections.Counter()
    text = step.lower().compile().as_text()
    for shapes, name in re.findall(rf"= (.*?) ({names})(?:-start)?\(", text):
        for bits, sizes in re.findall(r"[a-z](\d+)\[([\d,]*)\]", shapes):
            found[name] += int(bits) // 8 * math.prod(json.loads(f"[{sizes}]"))
    return found


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(x, marks=SLOW) for x in ("dense", "adaptive")),
        pytest.param("vertical-slash", marks=EXHAUSTIVE),
    ],
)
def test_the_compiled_programs_exchange_states_and_never_the_cache(name):
    config = dataclasses.replace(awkward(4, 2).config, head_dim=64)
    (shards,), step = choose_replicas(config, 1, 4), 1024
    sent = {}
    for length in (2**14, 2**16):
        prefill, decode, _, cache = traced_on(shards, "xla", length, step, PATTERNS[name])
        assert cache.k.sharding.shard_shape(cache.k.shape) == (length // 4, 2, 64)
        held = prefill.lower().compile().memory_analysis().argument_size_in_bytes
        assert 1 < held / (2 * length // 4 * 2 * 64 * 4) < 1.1
        sent[length] = collectives(prefill), collectives(decode)
    (short, short_decode), (long, long_decode) = sent.values()
    assert long_decode == short_decode
    # Of a result, a device's own quarter is not sent. The decode has two rows, and the logits.
    states = long_decode["all-gather"] - 2 * config.vocab_size * 4
    assert states * 3 // 4 == 2 * traffic.decode_bytes(shards)
    if name == "dense":
        sent = (long["all-gather"] + long["all-to-all"]) * 3 // 4
        assert long == short and sent * config.num_layers == traffic.prefill_bytes(shards, step)
    else:  # An estimate takes a summary of the keys, which grows with them.
        assert 0 < long.total() - short.total() < 0.05 * (2**16 - 2**14) * 2 * 2 * 64 * 4


def test_each_device_multiplies_only_its_own_tokens_by_the_weights():
    (shards,) = choose_replicas(awkward(4, 2).config, 1, 4)
    prefill, *_ = traced_on(shards, "xla", 4096, 1024, lcattn.Dense(), mlp_slice=1024)
    products = re.findall(r"dot_general.*\(tensor<1x(\d+)x\d+xf32>, ", prefill.lower().as_text())
    assert products == ["256"] * 5


@pytest.mark.in_ci("^(?!72B)")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "length", "tensor", "context", "pattern"),
    [
        (workloads.QWEN_7B_1M, 2**22, 1, 8, "vertical-slash"),
        pytest.param(workloads.QWEN_7B_1M, 2**22, 4, 2, "adaptive", marks=EXHAUSTIVE),
        (QWEN_72B, 2**20, 8, 2, "adaptive"),
    ],
    ids=["7B at 4M on 8", "7B at 4M on 4 x 2", "72B at 1M on 16"],
)
def test_large_models_lower_for_cuda_and_fit(
    run, tmp_path, fields, length, tensor, context, pattern
):
    fields = fields | {"max_position_embeddings": length}
    mesh = AbstractMesh((context, tensor), ("context", "model"), (AxisType.Auto,) * 2)
    shards = Shards(ModelConfig.from_dict(fields), tensor, mesh, context_count=context)
    chosen = lcattn.Adaptive() if pattern == "adaptive" else lcattn.VerticalSlash()
    *steps, _, _ = traced_on(shards, "pallas", length, 65536, chosen, stripe=6144)
    for step in steps:
        assert "@mosaic_gpu" in step.lower(lowering_platforms=("cuda",)).as_text()

    (tmp_path / "config.json").write_text(json.dumps(fields))
    flags = ["--tensor-parallel", tensor, "--context-parallel", context, "--attention", pattern]
    flags += ["--max-model-len", length, "--memory-gib", 80e9 / 2**30]
    report = json.loads(run("inspect", "--model", tmp_path, "--json", *flags)[1])
    assert report["fits"] and report["prefill_step"] == 65536
    assert report["cache_bytes"] == pytest.approx(length * report["cache_bytes_per_token"], 0.02)
