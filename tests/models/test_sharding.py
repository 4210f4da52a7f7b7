"""Tensor parallelism, on simulated CPU devices."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import workloads
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from support import (
    expected,
    greedy,
    load,
    needs_devices,
    random_prompt,
    tokens,
    traced,
)

import lcattn
from lcattn.models import Decoder, ModelConfig

pytestmark = needs_devices
PROMPT = random_prompt(900)
KINDS = ("dense", "sparse", "dual chunk", "window")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.cache
def awkward(num_q_heads, num_kv_heads, max_position=1024):
    """A model whose MLP and vocabulary divide by nothing, with random biases and norms."""
    config = ModelConfig(
        vocab_size=67,
        hidden_size=32,
        mlp_size=53,
        num_layers=2,
        num_q_heads=num_q_heads,
        num_kv_heads=num_kv_heads,
        head_dim=8,
        max_position=max_position,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
    )
    model, rng = Decoder(config, rngs=nnx.Rngs(0)), np.random.default_rng(0)
    return jax.tree.map(lambda x: x + np.float32(rng.normal(0, 0.1, x.shape)), model)


def settings(heads):
    budgets = lcattn.VerticalSlash([30 + 20 * n for n in range(heads)], [50] * heads)
    kinds = [["vertical_and_slash", 60, 50], ["stream_llm", 3, 40], ["vertical_and_slash", 300, 50]]
    layers = [{str(n): kinds[(n + layer) % 3] for n in range(heads)} for layer in range(2)]
    return {
        "dense": {},
        "sparse": {"pattern": budgets},
        "file": {"pattern": lcattn.PatternSet(layers)},
        "dual chunk": {"dual_chunk": lcattn.DualChunk(200, 30, 300)},
        "window": {"pattern": lcattn.SlidingWindow(100, 4)},
    }


@functools.cache
def on_one_device(heads, setting):
    return load(awkward(*heads), max_model_len=1024, **settings(heads[0])[setting]).score(PROMPT)


@pytest.mark.in_ci("adaptive|vertical|file")
@pytest.mark.parametrize(
    ("heads", "count", "setting"),
    [((14, 2), 4, "dense"), *(slow((14, 2), 4, x) for x in KINDS[1:])]
    + [
        pytest.param((14, 2), n, x, marks=[pytest.mark.slow, pytest.mark.exhaustive])
        for x in KINDS
        for n in (2, 8)
    ]
    + [slow((28, 4), 8, "sparse"), slow((9, 3), 2, "file")],
    ids=str,
)
def test_scores_equal_one_devices(heads, count, setting):
    options = settings(heads[0])[setting]
    llm = load(awkward(*heads), tensor_parallel=count, max_model_len=1024, **options)
    np.testing.assert_allclose(llm.score(PROMPT), on_one_device(heads, setting), atol=1e-4)
    if setting != "dense":
        assert np.abs(on_one_device(heads, setting) - on_one_device(heads, "dense")).max() > 1e-2


@pytest.mark.in_ci("True")
@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [False, pytest.param(True, marks=pytest.mark.rounding)])
def test_a_batch_with_a_shared_document_on_the_callers_mesh(deterministic):
    options = {"dual_chunk": "600,88", "max_model_len": 2048, "deterministic": deterministic}
    prompts = [[*random_prompt(1300), n] for n in range(3)] + [[5]]
    sharded = load(awkward(14, 2), tensor_parallel=Mesh(jax.devices()[2:6], ("tp",)), **options)
    results = sharded.generate(prompts, greedy(12))
    assert tokens(results) == tokens(load(awkward(14, 2), **options).generate(prompts, greedy(12)))
    assert sum(result.cached_tokens for result in results) == 2 * 1280


@pytest.mark.slow
def test_samples_and_penalties_survive_growth_under_the_callers_own_mesh():
    params = greedy(6, n=2, logprobs=1, frequency_penalty=1, logit_bias={3: 2})
    prompts = [[n, 5] for n in range(20)]

    def answers(**options):
        engine = load(awkward(14, 2), max_model_len=256, **options)._engine
        requests = [engine.processor.to_generate(np.int32(x), params) for x in prompts]
        engine.add_requests(requests[0])
        engine.step()
        for _ in engine.run(requests[1:]):  # These need more rows and more pages.
            pass
        assert engine.memory.max_running == 64
        return [request.tokens for samples in requests for request in samples]

    with jax.set_mesh(jax.make_mesh((4,), ("mine",))):
        got = answers(tensor_parallel=2)
    assert (
        got == answers() and got[0] == tokens(load(awkward(14, 2)).generate(prompts[0], params))[0]
    )


@pytest.mark.slow
def test_a_checkpoint_loads_shard_by_shard_and_can_be_analyzed():
    llm, want = load("qwen2", tensor_parallel=4), expected("qwen2")
    np.testing.assert_allclose(llm.score(want["prompt"]), want["log_probabilities"], atol=1e-3)
    ours, theirs = (x.analyze(PROMPT[:300], "a-shape:4,50") for x in (llm, load("qwen2")))
    np.testing.assert_allclose(ours.recall, theirs.recall, atol=1e-4)
    np.testing.assert_allclose(ours._pool(1, 2).mass, theirs._pool(1, 2).mass, atol=1e-4)


def test_layouts_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match=r"4 query heads cannot be split .* use 1 to 4"):
        load("qwen3", tensor_parallel=8)
    with pytest.raises(ValueError, match=r"needs 14 devices, and JAX has 8"):
        load(awkward(14, 2), tensor_parallel=14)
    with pytest.raises(ValueError, match="split along one axis"):
        load("qwen3", tensor_parallel=jax.make_mesh((2, 2), ("a", "b")))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("jitted", [False, True])
def test_attention_takes_head_sharded_arrays(kind, jitted):
    mesh = jax.make_mesh((4,), ("x",), (kind,))
    q, k, v = oracle.draw(0, 1, 128, 700, 8, 2, 16)
    columns, offsets = [[n, 100 + n] for n in range(8)], [[50 * n] for n in range(8)]
    run = functools.partial(
        lcattn.attention, pattern=lcattn.Lines(columns, offsets), return_lse=True
    )
    by_head, whole = NamedSharding(mesh, jax.P(None, None, "x")), NamedSharding(mesh, jax.P())
    got = (jax.jit(run) if jitted else run)(*jax.device_put((q, k, v), (by_head, whole, whole)))
    assert got[0].sharding.is_equivalent_to(by_head, 4)
    mask = oracle.lines_mask(columns, offsets, 128, 700)[None]
    oracle.assert_state(got, oracle.attend(q, k, v, mask), "float32")


@pytest.mark.parametrize("pattern", [lcattn.Dense(), lcattn.VerticalSlash()], ids=str)
def test_attention_inside_the_callers_shard_map(pattern):
    mesh, by_head = jax.make_mesh((2,), ("x",), (AxisType.Auto,)), jax.P(None, None, "x")
    run = functools.partial(lcattn.attention, pattern=pattern, return_lse=True)
    mapped = jax.shard_map(run, mesh=mesh, in_specs=by_head, out_specs=by_head, check_vma=False)
    q, k, v = oracle.draw(1, 1, 200, 200)
    oracle.assert_state(jax.jit(mapped)(q, k, v), oracle.attend(q, k, v, oracle.causal), "float32")
    with pytest.raises(ValueError, match="check_vma=False"):
        jax.jit(jax.shard_map(run, mesh=mesh, in_specs=by_head, out_specs=by_head))(q, k, v)


@pytest.mark.slow
def test_two_all_reduces_a_layer_and_no_gather_but_the_logits():
    *steps, _, _ = traced(awkward(14, 2).config, 4, "xla", 2048, 512, lcattn.VerticalSlash())
    names = (
        "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast"
    )
    prefill, decode = (
        sorted(
            re.findall(
                rf"= \(?(\w+\[[\d,]*\]).* ({names})(?:-start)?\(", x.lower().compile().as_text()
            )
        )
        for x in steps
    )
    assert prefill == [("f32[1,256,32]", "all-reduce"), ("f32[1,512,32]", "all-reduce")]
    # Two layers, the embedding's lookup, and the logits of the padded vocabulary.
    assert decode == [("f32[2,1,32]", "all-reduce")] * 5 + [("f32[2,96]", "all-gather")]


QWEN_72B = workloads.QWEN_7B | {
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "count"),
    [
        pytest.param(QWEN_72B, 8, marks=pytest.mark.exhaustive),
        pytest.param(workloads.QWEN_7B_1M, 4, marks=pytest.mark.exhaustive),
        pytest.param(workloads.QWEN_7B_1M, 8, marks=pytest.mark.exhaustive),
    ],
    ids=["72B on 8", "7B-1M on 4", "7B-1M on 8"],
)
def test_large_models_lower_for_cuda(fields, count):
    config = ModelConfig.from_dict(fields)
    *steps, model, cache = traced(config, count, "pallas", 2**20, 65536, lcattn.VerticalSlash())
    for step in steps:
        assert "@mosaic_gpu" in step.lower(lowering_platforms=("cuda",)).as_text()

    def on_a_device(tree):
        leaves = jax.tree.leaves(tree)
        return sum(
            math.prod(x.sharding.shard_shape(x.shape)) * jnp.dtype(x.dtype).itemsize for x in leaves
        )

    assert 1 <= on_a_device(model) / (2 * config.num_parameters / count) < 1.05
    assert on_a_device(cache) == 2 * 2**20 * 128 * 2  # One KV head.


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    "count", [4, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in (2, 8))]
)
def test_the_real_model_gives_the_same_tokens(count):
    case = expected(".", "smollm2.json")[1]
    llm = lcattn.LLM(dtype="float32", max_model_len=256, tensor_parallel=count, progress=False)
    assert tokens(llm.chat(case["messages"], greedy(40))) == [case["greedy"]]
