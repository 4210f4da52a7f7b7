"""`kv_cache_dtype="fp8"`: reading the codes, Qwen2's key biases, and the engine."""

import contextlib
import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import oracle
import pytest
import safetensors.numpy
from flax import nnx
from oracle import assert_state, draw, spoil_padding
from support import (
    FIXTURES,
    WIDE,
    backend_named,
    copy_model,
    expected,
    greedy,
    load,
    lower,
    needs_devices,
    random_prompt,
    write_lines,
)

import lcattn
from lcattn.attn.api import whole_inputs
from lcattn.attn.attend import attend
from lcattn.attn.context import LayerAttention
from lcattn.attn.paged.fp8_cache import KeyStatistics
from lcattn.attn.paged.metadata import AttentionMetadata, Rows
from lcattn.attn.paged.spec import LayerCache
from lcattn.attn.patterns import probes
from lcattn.pallas_kernels.attention.decode import transposed
from lcattn.pallas_kernels.card import Card
from lcattn.pallas_kernels.primitives import dequantize

FP8, BITS = ml_dtypes.float8_e4m3fn, "int8"
COLUMNS, OFFSETS = [[5, 300]] * 2, [[400]] * 2
slow = pytest.mark.slow


@pytest.mark.parametrize("card", [Card(8, 0), Card(9, 0)], ids=str)
def test_every_value_widens_to_its_value(card):
    quantized = np.arange(256, dtype=np.uint8).view(np.int8)
    got = dequantize.to_float32(card, jnp.asarray(quantized))
    np.testing.assert_array_equal(got, np.float32(quantized.view(FP8)))


def in_fp8_cache(backend, q, k, v, centres, q_lens=None, kv_lens=None):
    """A call on codes k and v [B, S, K, D]."""
    options = {"rope": None, "dual_chunk": None, "causal": True, "scale": q.shape[-1] ** -0.5}
    k, v = k.view(BITS), v.view(BITS)
    inputs = whole_inputs(q, k, v, q_lens, kv_lens, None, **options, backend=backend_named(backend))
    return dataclasses.replace(inputs, kv=dataclasses.replace(inputs.kv, centres=centres))


def draw_fp8(batch, q_len, kv_len, head_dim=64):
    """Queries, codes, centres, and the keys that they stand for. Each head has its own KV head."""
    q, k, v = draw(0, batch, q_len, kv_len, 2, 2, head_dim, "float16")
    k, v = (jnp.asarray(np.asarray(x).astype(FP8)) for x in (k, v))
    centres = draw(1, 1, 1, 1, 2, 2, head_dim, "float16")[0][0, 0]
    return q, k, v, centres, np.float16(k) + np.asarray(centres)


@pytest.mark.parametrize(
    ("q_len", "head_dim"),
    [(1, 128), (70, 64), pytest.param(1, 256, marks=[slow, pytest.mark.exhaustive])],
)
def test_a_ragged_batch_reads_fp8(anywhere, q_len, head_dim):
    lens = {"q_lens": np.array([q_len, 0]), "kv_lens": np.array([331, 0])}
    q, k, v, centres, keys = draw_fp8(2, q_len, 448, head_dim)
    k, v = (spoil_padding(x, lens["kv_lens"]) for x in (k, v))
    got = jax.jit(attend)(in_fp8_cache(anywhere, q, k, v, centres, **lens), lcattn.Dense())
    assert_state(got[:2], oracle.attend(q, keys, v, oracle.causal, **lens), "float16")


@slow
def test_decode_merges_many_splits_as_it_does_few(any_kernels, monkeypatch):
    monkeypatch.setattr(transposed, "_FEW_STATES", 0)
    q, k, v, centres, keys = draw_fp8(1, 1, 256, 128)
    got = jax.jit(lambda x: attend(x, lcattn.Dense()))(in_fp8_cache(any_kernels, q, k, v, centres))
    assert_state(got[:2], oracle.attend(q, keys, v, oracle.causal), "float16")


def test_a_large_batch_of_decodes_has_no_padded_splits():
    def run(q, k, centres):
        return attend(in_fp8_cache("pallas", q, k, k, centres), lcattn.Dense())

    q, centres = (jax.ShapeDtypeStruct(x, "bfloat16") for x in ((512, 1, 4, 128), (2, 128)))
    text = lower(run, q, jax.ShapeDtypeStruct((512, 1024, 2, 128), FP8), centres)
    assert "<4x512x2x16x128xf32>" in text and "<64x512x" not in text


@slow
def test_gathered_columns_are_fp8(anywhere):
    q, k, v, centres, keys = draw_fp8(1, 20, 700)
    got = jax.jit(attend)(in_fp8_cache(anywhere, q, k, v, centres), lcattn.Lines(COLUMNS, OFFSETS))
    mask = oracle.lines_mask(COLUMNS, OFFSETS, 20, 700)[None]
    assert_state(got[:2], oracle.attend(q, keys, v, mask), "float16")


@slow
def test_the_probes_read_fp8(anywhere):
    q, k, v, centres, keys = draw_fp8(1, 64, 256)
    columns, _ = jax.jit(probes.line_scores)(in_fp8_cache(anywhere, q, k, v, centres))
    i = np.arange(192, 256)
    scores = oracle.logits(np.float64(q[0]), np.float64(keys[0]), i) / 8
    weights, _ = oracle.softmax(scores, oracle.causal(i[:, None], np.arange(256)))
    np.testing.assert_allclose(columns[0], weights.sum(1), atol=1e-3)


@slow
@pytest.mark.parametrize("pattern", [lcattn.Adaptive(0.5), lcattn.BlockSparse(4)], ids=str)
def test_estimators_choose_as_they_would_from_the_keys(pattern):
    q, k, v, centres, keys = draw_fp8(1, 512, 4096)
    got = jax.jit(attend)(in_fp8_cache("xla", q, k, v, centres), pattern)
    mask = lcattn.attention_mask(q, keys, pattern, backend="xla")
    assert not mask[0, :, 0, :3584].all()
    assert_state(got[:2], oracle.attend(q, keys, v, mask), "float16")


@pytest.mark.parametrize("name", ["pallas", pytest.param("pallas-portable", marks=slow)])
def test_reading_fp8_lowers_for_cuda(name):
    def run(q, k, centres):
        return attend(in_fp8_cache(name, q, k, k, centres), lcattn.VerticalSlash())

    q, centres = (jax.ShapeDtypeStruct(x, "bfloat16") for x in ((1, 512, 4, 128), (2, 128)))
    text = lower(run, q, jax.ShapeDtypeStruct((1, 8192, 2, 128), FP8), centres)
    assert text.count("custom_call @mosaic_gpu") == 3 and "8192x2x128xbf16" not in text


@functools.partial(jax.jit, static_argnames=("cache_dtype", "theta", "num_positions"))
def through_cache(q, k, v, cache_dtype, theta=1e6, num_positions=32768, **origin):
    """The last queries' attention, with every key written to a cache and read back."""
    length, rope = k.shape[1], lcattn.Rope(theta)
    cache = LayerCache(*[jnp.zeros(k.shape[1:], cache_dtype)] * 2)
    lens = dict.fromkeys(["q_lens", "kv_lens", "prompt_lens"], jnp.full(1, length))
    rows = Rows(page_table=jnp.arange(length // 256)[None], **lens, row_len=length)
    metadata = AttentionMetadata(backend=backend_named("xla"))
    layer = LayerAttention(rope, key_statistics=KeyStatistics(num_positions, **origin))
    cache = metadata.write(cache, rows, k, v, layer)
    last = dataclasses.replace(rows, q_lens=jnp.full(1, q.shape[1]), row_len=q.shape[1])
    return attend(metadata.inputs(cache, last, q, lcattn.Dense(), layer), lcattn.Dense()).out


def error(q, k, v, cache_dtype, **origin):
    """Against float64 attention on the same un-rotated keys."""
    want, _ = oracle.attend(q, k, v, oracle.causal, theta=1e6)
    got = np.float64(through_cache(q, k, v, cache_dtype, **origin))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.parametrize("norm", [pytest.param(600, marks=slow), 900])
def test_key_biases_of_qwen2s_size(norm):
    """These norms are reported for Qwen2.5-7B. That they lie on the slowest pairs is assumed."""
    q, k, v = draw(0, 1, 32, 32768, 1, 1, 128, "bfloat16")
    bias, slowest = np.zeros((1, 128)), np.r_[60:64, 124:128]
    bias[0, slowest] = np.random.default_rng(norm).normal(size=8)
    bias = jnp.asarray(bias * norm / np.linalg.norm(bias), "bfloat16")
    errors = {
        "no biases": error(q, k, v, BITS, bias=0 * bias),
        "bfloat16": error(q, k + bias, v, "bfloat16"),
        "fp8": error(q, k + bias, v, BITS, bias=bias),
        "not centred": error(q, k + bias, v, BITS),
    }
    assert errors["fp8"] <= 2 * max(errors["no biases"], errors["bfloat16"]) < errors["not centred"]


@pytest.mark.parametrize("head_dim", [64, 80])
def test_features_that_are_large_in_both_queries_and_keys_do_little_harm(head_dim):
    q, k, v = draw(3, 1, 32, 2048, 1, 1, head_dim)
    q, k = q.at[..., -1].add(12), k.at[..., -1].set(12 + k[..., -1] / 3)
    plainly = oracle.attend(q, k.astype(FP8), v, oracle.causal)[0]
    want = oracle.attend(q, k, v, oracle.causal)[0]
    assert error(q, k, v, BITS) < np.linalg.norm(plainly - want) / np.linalg.norm(want) / 2


def test_normed_keys_past_448_are_not_clamped():
    q, k, v = draw(1, 1, 8, 256, 1, 1, 64)
    weight = jnp.full(64, 1000.0)
    k = k / jnp.sqrt(jnp.square(k).mean(-1, keepdims=True)) * weight
    assert error(q / 1000, k, v, BITS, norm_weight=weight) < 0.06
    assert error(q / 1000, k, v, BITS) > 0.2


def test_values_past_448_are_clamped():
    q, k, v = draw(2, 1, 1, 256, 1, 1, 64)
    out = through_cache(q, k, jnp.full_like(v, -1e4), BITS)
    np.testing.assert_allclose(out, -448, rtol=1e-5)


@pytest.mark.parametrize(
    "name", ["qwen2", *(pytest.param(x, marks=slow) for x in ("qwen3", "experts/deepseek-v3"))]
)
def test_a_model_stays_near_transformers_with_a_quarter_of_the_float32_cache(name):
    plain = load(name, dtype="float32")
    llm = load(plain.model, kv_cache_dtype="fp8")
    want = np.array(expected(name)["log_probabilities"])
    gap = np.abs(llm.score(expected(name)["prompt"]) - want).mean()
    assert 1e-4 < gap < want.std() / 5  # Random weights and heads of 8 amplify the rounding.
    sizes = [x._engine.config.cache_bytes_per_token[0] for x in (llm, plain)]
    assert 4 * sizes[0] == sizes[1]


@pytest.fixture
def biased(tmp_path):
    """A Qwen2 whose KV heads have unlike biases, in the hundreds, on a pair that never turns."""
    rope = {"rope_theta": 1e12, "rope_type": "default"}
    folder = copy_model("qwen2", tmp_path / "biased", rope_parameters=rope)
    size = lcattn.models.ModelConfig.from_dict(json.loads((folder / "config.json").read_text()))
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    for name, bias in weights.items():
        if name.endswith("k_proj.bias"):
            by_head = bias.reshape(size.num_kv_heads, size.head_dim)
            by_head[:, -1] = np.linspace(900, -100, size.num_kv_heads)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder


@slow
@needs_devices
def test_a_biased_model_decodes_over_a_shared_prefix(biased, shared_decodes):
    layout = {"tensor_parallel": 4, "context_parallel": 2}
    prompts = [random_prompt(1100) + random_prompt(5, n) for n in range(3)]
    options = {"dtype": "float32", "dual_chunk": lcattn.DualChunk(512, 64), "max_model_len": 2048}
    llm, plain = load(biased, kv_cache_dtype="fp8", **layout, **options), load(biased, **options)
    results = llm.generate(prompts, greedy(6, logprobs=0))
    assert shared_decodes and results[-1].cached_tokens >= 1024
    want = [plain.score(p + x.token_ids)[-6:] for p, x in zip(prompts, results, strict=True)]
    # A bias that is not centred puts these off by 5.
    np.testing.assert_allclose([x.logprobs for x in results], want, atol=0.5)


def test_a_batch_does_not_resume_with_another_cache(tmp_path):
    lines = write_lines(tmp_path / "in.jsonl", [{"prompt": [1, 2, 3], "max_tokens": 1}])
    run = functools.partial(
        lcattn.run_batch, lines, tmp_path / "out.jsonl", model=FIXTURES / "qwen2", progress=False
    )
    run()
    with pytest.raises(ValueError, match="kv_cache_dtype was None, and now it is fp8"):
        run(kv_cache_dtype="fp8")


def test_inspect_counts_one_byte_a_number(run):
    _, out, _ = run("inspect", "--model", FIXTURES / "qwen2", "--kv-cache-dtype=fp8", "--json")
    report = json.loads(out)
    numbers = 2 * report["num_layers"] * report["num_kv_heads"] * report["head_dim"]
    assert (report["kv_cache_dtype"], report["cache_bytes_per_token"]) == ("fp8", numbers)


def test_another_type_is_refused():
    with pytest.raises(ValueError, match=r"kv_cache_dtype='fp8_e5m2' must be 'auto'.* or 'fp8'"):
        load("qwen2", kv_cache_dtype="fp8_e5m2")


def rescaled(name, first, second, factor, **options):
    """The same function, with one projection smaller and the next one larger."""
    llm = load(name, **options)
    config = llm.config
    q, k, v = np.repeat(
        np.eye(3), np.array([config.num_q_heads, *[config.num_kv_heads] * 2]) * config.head_dim, 1
    )
    rows = {"q": q, "k": k, "v": v, "o": 0}
    for layer in llm.model.layers:
        attention = layer.self_attn
        attention.qkv_proj.weight[...] *= np.float32(factor ** (rows[second] - rows[first]))[
            :, None
        ]
        attention.o_proj.weight[...] *= factor if second == "o" else 1
    return llm


@pytest.mark.parametrize(
    ("first", "second", "factor"),
    [
        ("v", "o", 1024.0),
        *(pytest.param(*x, marks=slow) for x in (("v", "o", 2.0**-10), ("k", "q", 1024.0))),
    ],
)
def test_the_error_is_the_same_at_any_scale(first, second, factor):
    want = expected("mistral")

    def error(factor):
        scores = rescaled("mistral", first, second, factor, kv_cache_dtype="fp8").score(
            want["prompt"]
        )
        return np.abs(scores - want["log_probabilities"]).mean()

    assert error(factor) == pytest.approx(error(1.0), rel=0.2)


@pytest.mark.parametrize(("pairs", "is_refused"), [(slice(20, 24), True), (slice(31, 32), False)])
def test_a_large_bias_that_rope_turns_is_refused_by_its_layer(pairs, is_refused):
    config = dataclasses.replace(WIDE, qkv_bias=True, rope=lcattn.Rope(1e6), max_position=32768)
    model, bias = lcattn.models.Decoder(config, rngs=nnx.Rngs(0)), np.zeros((8, 2, 32), np.float32)
    bias[4:6, :, pairs] = 350
    model.layers[1].self_attn.qkv_proj.bias[...] = jnp.asarray(bias.ravel())
    refusal = pytest.raises(ValueError, match="layer 1 has a key bias of norm 990")
    with refusal if is_refused else contextlib.nullcontext():
        load(model, kv_cache_dtype="fp8", max_model_len=256)
