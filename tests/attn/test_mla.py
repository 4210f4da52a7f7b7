"""Latent attention's two forms, against each other. `test_moe` has Transformers' outputs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from support import (
    HAS_KERNELS,
    backend_named,
    expected,
    greedy,
    load,
    random_prompt,
    tokens,
    traced,
)

import lcattn
from lcattn.attn.attend import attend
from lcattn.attn.context import LayerAttention
from lcattn.attn.mla import Expansion, attend_latents
from lcattn.attn.paged.metadata import AttentionMetadata, Rows
from lcattn.attn.paged.spec import PAGE_SIZE, LayerCache
from lcattn.fp8 import FP8, FP8_BITS
from lcattn.models import Attention, Decoder, ModelConfig
from lcattn.models.config import with_quantization
from lcattn.models.quantization.formats import WeightFormat

slow = pytest.mark.slow
DEEPSEEK_SIZES = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 256),
    **dict.fromkeys(["qk_nope_head_dim", "v_head_dim", "q_lora_rank"], 128),
    **dict.fromkeys(["n_routed_experts", "num_experts_per_tok"], 4),
    **dict.fromkeys(["n_group", "topk_group"], 1),
    **dict.fromkeys(["qk_rope_head_dim", "head_dim"], 64),
    **{"qk_head_dim": 192, "kv_lora_rank": 512, "max_position_embeddings": 16384},
}


def deepseek(**options):
    return load("experts/deepseek-v3", dtype="float32", **options)


def assert_rows_equal_the_definition(
    backend, dtype, row_len, sizes, longest, in_fp8=False, *, a_shape=None, spare_pages=0
):
    """The cache holds NaN wherever no key has been written, and its pages are out of order."""
    (heads, rank, rope_dim, key_dim, value_dim), width = sizes, -(-longest // PAGE_SIZE)
    rng, size, scale = np.random.default_rng(0), rank + rope_dim, 1.5 * (key_dim + rope_dim) ** -0.5
    q_lens = np.int32([min(row_len, 200), row_len, 0])
    kv_lens = np.int32([q_lens[0], longest, 0])
    q, latents, _ = oracle.draw(0, 3, row_len, width * PAGE_SIZE, heads, 1, size, dtype)
    q, latents = q[..., : key_dim + rope_dim], oracle.spoil_padding(latents, kv_lens)
    latents = latents.astype(FP8) if in_fp8 else latents
    shapes = [(heads, n, rank) for n in (key_dim, value_dim)]
    u, v = (jnp.asarray(rng.normal(size=shape) * rank**-0.5, dtype) for shape in shapes)

    chosen, table = backend_named(backend), rng.permutation(3 * width).astype(np.int32)
    pages = latents.reshape(-1, PAGE_SIZE, 1, size)[np.argsort(table)].reshape(-1, 1, size)
    pages = pages.view(FP8_BITS) if in_fp8 else pages
    padding = [(0, spare_pages * PAGE_SIZE), (0, 0), (0, chosen.padded_head_dim(size) - size)]
    lens = {"q_lens": q_lens, "kv_lens": kv_lens, "prompt_lens": kv_lens}

    @jax.jit
    def read(q, pages, rows):
        layer = LayerAttention(None, scale=scale, expansion=Expansion(u, v))
        metadata = AttentionMetadata(prefills=rows, backend=chosen)
        pattern = lcattn.AShape(*a_shape) if a_shape else lcattn.Dense()
        inputs = metadata.inputs(LayerCache(pages, None), rows, q, pattern, layer)
        return attend_latents(layer.expansion, pattern, lambda x: attend(x, pattern), inputs)

    def rule(i, j):
        return (j <= i) & (not a_shape or (j < a_shape[0]) | (i - j < a_shape[1]))

    rows = Rows(page_table=table.reshape(3, width), **lens, row_len=row_len)
    got = read(q, jnp.pad(pages, padding), rows)
    c, k_rope = np.split(np.asarray(latents, np.float64), [rank], axis=-1)
    k, values = (np.einsum("bsr,hdr->bshd", c[:, :, 0], np.asarray(x, np.float64)) for x in (u, v))
    k = np.concatenate([k, np.repeat(k_rope, heads, axis=2)], axis=-1)
    want = oracle.attend(q, k, values, rule, q_lens=q_lens, kv_lens=kv_lens, scale=scale)
    oracle.assert_state(got[:2], want, dtype)
    assert a_shape or np.array_equal(got.counts[..., 0], got.counts[..., 1])


@pytest.mark.parametrize("row_len", [1, 256], ids=["absorbed", "expanded"])
def test_rows_with_an_empty_and_a_long_context_equal_the_definition(backend, dtype, row_len):
    assert_rows_equal_the_definition(backend, dtype, row_len, (4, 40, 8, 16, 12), 1400)


@slow
@pytest.mark.parametrize(
    ("row_len", "heads", "in_fp8"),
    [(1, 2, False), (1, 20, True), pytest.param(40, 1, False, marks=pytest.mark.exhaustive)],
)
def test_the_kernels_take_deepseeks_sizes(any_kernels, row_len, heads, in_fp8):
    sizes, longest = (heads, 512, 64, 128, 128), 9000 if HAS_KERNELS else 140
    assert_rows_equal_the_definition(any_kernels, "float16", row_len, sizes, longest, in_fp8)


@pytest.mark.parametrize("spare_pages", [0, 1], ids=["the whole pool", "their own pages"])
def test_sparse_rows_expand_a_few_heads_at_a_time(backend, dtype, spare_pages):
    options = {"a_shape": (20, 300), "spare_pages": spare_pages}
    assert_rows_equal_the_definition(backend, dtype, 256, (6, 40, 8, 16, 12), 1400, **options)


@slow
@pytest.mark.filterwarnings("error:lcattn's attention is XLA's")
def test_a_sparse_prefill_of_deepseeks_sizes_stays_in_the_kernels(any_kernels):
    sizes, longest = (2, 512, 64, 128, 128), 9000 if HAS_KERNELS else 140
    assert_rows_equal_the_definition(any_kernels, "float16", 40, sizes, longest, a_shape=(4, 30))


@slow
@pytest.mark.filterwarnings("error:lcattn's attention is XLA's")
@pytest.mark.parametrize("pattern", [lcattn.Adaptive(), lcattn.VerticalSlash()], ids=str)
def test_estimated_patterns_on_latents_lower_for_cuda(pattern):
    fields = expected("experts/deepseek-v3", "config.json") | DEEPSEEK_SIZES
    config = ModelConfig.from_dict(fields).with_dtype("float16")
    prefill, *_ = traced(config, 1, "pallas", 16384, 2048, pattern)
    assert "tile_walk" in prefill.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("in_fp8", [False, True])
def test_a_deepseek_decodes_through_the_kernels_as_through_xla(kernels, in_fp8):
    """Every token takes all of the experts, so that rounding cannot change its route."""
    fields = expected("experts/deepseek-v3", "config.json") | DEEPSEEK_SIZES
    config = ModelConfig.from_dict(fields).with_dtype("float16")
    if in_fp8:  # With int8 weights, which unlike fp8 ones never round the activations.
        formats = with_quantization(config, "fp8").weight_formats
        formats = tuple((name, WeightFormat("int8", 128)) for name, _ in formats)
        config = dataclasses.replace(config, weight_formats=formats)
    model, options = Decoder(config, rngs=nnx.Rngs(0)), {"kv_cache_dtype": "fp8"} if in_fp8 else {}
    prompts = [[5, 6], *([*random_prompt(2000), n] for n in range(3))]
    llm, plain = (load(model, backend=name, **options) for name in (kernels, "xla"))
    results = llm.generate(prompts, greedy(6, logprobs=0))
    want = [plain.score(p + x.token_ids)[-6:] for p, x in zip(prompts, results, strict=True)]
    np.testing.assert_allclose([x.logprobs for x in results], want, atol=0.3 if options else 0.02)


@pytest.mark.in_ci("True")
@slow
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_batch_on_a_cached_document_gives_each_rows_solo_answer(deterministic, shared_decodes):
    options = {"dual_chunk": lcattn.DualChunk(768, 128), "deterministic": deterministic}
    document, params = random_prompt(1500), greedy(6, logprobs=0)
    prompts = [[5, 6], *([*document, n] for n in range(3)), random_prompt(300, seed=1)]
    llm = deepseek(**options)
    llm.generate(document, greedy(1))
    results = llm.generate(prompts, params)
    assert [x.cached_tokens for x in results] == [0, 1280, 1280, 1280, 0] and shared_decodes
    for prompt, result in zip(prompts, results, strict=True):
        (solo,) = load(llm.model, **options).generate(prompt, params)
        assert tokens([result]) == tokens([solo])
        np.testing.assert_allclose(
            result.logprobs, solo.logprobs, atol=0 if deterministic else 1e-3
        )


@slow
@pytest.mark.parametrize(
    ("pattern", "chunks"),
    [
        (lcattn.Dense(), lcattn.DualChunk(300, 44)),
        pytest.param(
            lcattn.AShape(30, 200), lcattn.DualChunk(300, 44), marks=pytest.mark.exhaustive
        ),
        pytest.param(lcattn.SlidingWindow(100, 4), None, marks=pytest.mark.exhaustive),
        pytest.param(lcattn.VerticalSlash(20, 20), None, marks=pytest.mark.exhaustive),
        pytest.param(lcattn.BlockSparse(top_k=3), None, marks=pytest.mark.exhaustive),
        (lcattn.Adaptive(0.5), None),
    ],
    ids=str,
)
def test_patterns_choose_from_latents_what_they_choose_from_keys(pattern, chunks):
    llm, prompt = deepseek(pattern=pattern, dual_chunk=chunks), random_prompt(1024)
    expanded = llm.model.score(np.array([prompt]), pattern=pattern, backend="xla")[0]
    # The engine attends a prompt's last page densely, under some patterns.
    np.testing.assert_allclose(llm.score(prompt)[:700], expanded[:700], atol=1e-3)


@slow
def test_analysis_follows_the_model_from_layer_to_layer():
    llm, prompt = deepseek(), random_prompt(300)
    x = llm.model.embed_tokens.embed(np.array([prompt]))
    first, second = llm.model.layers
    x += first.self_attn(first.input_layernorm(x), backend="xla")
    x += first.mlp(first.post_attention_layernorm(x))
    attention, x = second.self_attn, second.input_layernorm(x)
    c = attention.kv_a_layernorm(x @ attention.kv_a_proj_with_mqa.weight[:24].T)
    values = (c @ attention.kv_b_proj.weight[...].T).reshape(1, 300, 4, -1)[..., 8:]
    np.testing.assert_allclose(llm.qkv(prompt, 1)[2], values, atol=1e-3)
    analysis = llm.analyze(prompt, "a-shape:4,50")
    assert 0 < analysis.recall.min() < analysis.recall.max() < 1
    np.testing.assert_allclose(analysis._pool(1, 2).mass.sum(1), 1, atol=1e-4)


def test_what_latent_attention_cannot_do_is_refused():
    config = ModelConfig.from_dict(expected("experts/deepseek-v3", "config.json"))
    with pytest.raises(ValueError, match="leave original_max_position at 0"):
        dataclasses.replace(config, dual_chunk=lcattn.DualChunk(300, 44, 500))
    with pytest.raises(ValueError, match="take the module from a Decoder"):
        Attention(config, rngs=nnx.Rngs(0))
