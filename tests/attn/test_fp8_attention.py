"""`attention_dtype="fp8"`, against the definition, within what fp8's rounding explains."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import draw, spoil_padding
from support import load, lower, random_prompt

import lcattn

pytestmark = pytest.mark.timeout(300)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
in_fp8 = functools.partial(lcattn.attention, attention_dtype="fp8", return_lse=True)
CHUNKS = lcattn.DualChunk(160, 32)


HOPPER_OR_XLA = ["xla", "interpreted pallas", pytest.param("pallas", marks=pytest.mark.gpu)]


def assert_rounded(got, want):
    """Each of q, k, v and the weights is off by 2.7%, in the mean of the squares."""
    out, lse = (np.float64(x) for x in got)
    assert 0.01 < np.linalg.norm(out - want[0]) / np.linalg.norm(want[0]) < 0.07
    np.testing.assert_allclose(lse, want[1], atol=0.15)


@pytest.mark.in_ci("(dense|columns)-interpreted|chunk-xla")
@pytest.mark.parametrize("anywhere", HOPPER_OR_XLA, indirect=True)
@pytest.mark.parametrize(
    ("pattern", "head_dim", "options"),
    [
        slow(None, 128, {}),
        slow(lcattn.SlidingWindow(70), 64, {"soft_cap": 3.0}),
        slow(None, 256, {"soft_cap": 3.0}),
        slow(lcattn.Lines([[3, 40]] * 2, [[290]] * 2), 64, {}),
        slow(lcattn.Blocks([[[0, 5], [1, 6], [2, 6]]] * 2, 64), 128, {}),
        slow(lcattn.AShape(5, 100), 128, {"rope": lcattn.Rope(100), "dual_chunk": CHUNKS}),
    ],
    ids=["dense", "window", "wide and capped", "columns", "blocks of 64", "dual chunk"],
)
def test_each_kind_of_walk(anywhere, pattern, head_dim, options):
    q, k, v = draw(0, 1, 140, 450, 2, 1, head_dim, "float16")
    lens = {"q_lens": [135], "kv_lens": [440]}
    padded = spoil_padding(q, [135]), spoil_padding(k, [440]), spoil_padding(v, [440])
    got = in_fp8(*padded, pattern, backend=anywhere, **lens, **options)
    exact = {"theta": 100, "chunks": CHUNKS} if "rope" in options else options
    mask = oracle.mask_of(pattern, q, k, **lens)
    assert_rounded(got, oracle.attend(q, k, v, mask, **lens, **exact))


def test_the_error_follows_no_operands_size_and_no_bias_of_the_keys():
    q, k, v = draw(1, 1, 64, 100, 2, 2)
    q, k, v = q * 1e-4, (k + 30) * 1e4, v * jnp.array([1e-6, 1e6])[:, None]
    out, lse = in_fp8(q, k, v, backend="xla")
    want, sizes = oracle.attend(q, k, v, oracle.causal), np.array([[1e-6], [1e6]])
    assert_rounded((out / sizes, lse), (want[0] / sizes, want[1]))


@pytest.mark.gpu
def test_a_million_values_with_a_mean_add_up():
    q, k, v = draw(2, 1, 128, 2**20, 1, 1, 128, "bfloat16")
    want = lcattn.attention(q, k, v + 1, backend="pallas")
    got, _ = in_fp8(q, k, v + 1, backend="pallas")
    assert jnp.linalg.norm(jnp.float32(got - want)) < 0.01 * jnp.linalg.norm(jnp.float32(want))


def test_it_lowers_for_hopper_and_says_what_it_cannot_do():
    x = jax.ShapeDtypeStruct((1, 4096, 4, 128), "bfloat16")
    assert "@mosaic_gpu" in lower(functools.partial(in_fp8, backend="pallas"), x, x, x)
    with pytest.raises(NotImplementedError, match="needs the Hopper kernels"):
        lower(functools.partial(in_fp8, backend="pallas-portable"), x, x, x)
    with pytest.raises(ValueError, match="has no gradient"):
        jax.eval_shape(jax.grad(lambda x: in_fp8(x, x, x, backend="xla")[0].sum()), x)
    with pytest.raises(ValueError, match="attention_dtype='int8'"):
        lcattn.attention(*draw(0, 1, 4, 4), attention_dtype="int8")


@pytest.mark.slow
def test_a_model_rounds_its_long_chunks_alone_and_about_as_an_fp8_cache_does():
    """Its keys have biases, so an fp8 cache has centres."""
    llms = [
        load("qwen2", attention_dtype=attention, kv_cache_dtype=cache, max_model_len=1024)
        for cache in ("auto", "fp8")
        for attention in ("auto", "fp8")
    ]
    exact, *others = (llm.score(random_prompt(900)) for llm in llms)
    alone, of_cache, both = (np.abs(x - exact).mean() for x in others)
    assert of_cache / 2 < alone < 2 * of_cache and of_cache < both < 2 * of_cache
    np.testing.assert_array_equal(*(llm.score(random_prompt(9)) for llm in llms[:2]))
    assert llms[1]._engine.processor.describe()["attention_dtype"] == "fp8"


@pytest.mark.parametrize(
    ("name", "options"), [("experts/deepseek-v3", {}), ("qwen3", {"deterministic": True})]
)
def test_a_model_that_could_not_use_it_refuses_it(name, options):
    with pytest.raises(ValueError, match="attention_dtype='fp8' cannot"):
        load(name, attention_dtype="fp8", **options)
