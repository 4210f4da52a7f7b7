"""A researcher's scores and patterns inside a model, as it trains and as it generates."""

import functools
import sys

import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from oracle import assert_state, draw
from support import greedy, load, needs_devices, random_prompt, with_pages

import lcattn
from lcattn import Band, Dense, Mixed, SlidingWindow
from lcattn.engine.runner import program_cache
from lcattn.models import Attention

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
PROMPT = random_prompt(300)


class Changed(Attention):
    def __call__(self, x, **options):
        return super().__call__(x, **options, **self.changes(self))


def changed(changes, **options):
    """`changes` gives the options from a module, which has a learned array `logits` [H]."""
    llm = load("qwen3", **options)
    for layer in llm.model.layers:
        layer.self_attn.__class__ = type("Changed", (Changed,), {"changes": staticmethod(changes)})
        layer.self_attn.logits = nnx.Param(jnp.array([0.5, 3.0, 1.0, 2.0]))
    return llm


def all_four(module):
    slopes = module.logits[...] / 50
    return {
        "soft_cap": 4.0,
        "sink_logits": module.logits[...],
        "score_mod": lambda score, b, h, i, j: score - slopes[h] * (i - j),
        "mask_mod": lambda b, h, i, j: (j % 4 != h) | (i == j),
    }


class Exact(nnx.Module):
    """A layer's attention with `all_four`, from the definition."""

    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x):
        inner, (h, i, j) = self.inner, np.ogrid[:4, : x.shape[1], : x.shape[1]]
        heads = inner.qkv_proj(x).reshape(*x.shape[:2], 8, -1)
        q, k, v = inner.q_norm(heads[:, :, :4]), inner.k_norm(heads[:, :, 4:6]), heads[:, :, 6:]
        logits, mask = np.float64(inner.logits[...]), (j <= i) & ((j % 4 != h) | (i == j))
        bias = -logits[h] / 50 * (i - j)
        out, lse = oracle.attend(q, k, v, mask[None], soft_cap=4, bias=bias, theta=inner.rope.theta)
        out *= np.exp(lse - np.logaddexp(lse, logits))[..., None]
        return inner.o_proj(jnp.asarray(out.reshape(*x.shape[:2], -1), x.dtype))


def assert_generates_as(llm, scores_of, **sampling):
    for result in llm.generate(PROMPT, greedy(6, logprobs=0, **sampling)):
        want = scores_of(jnp.array([[*PROMPT, *result.token_ids]]))[0]
        np.testing.assert_allclose(result.logprobs, want[-6:], atol=2e-4)
    np.testing.assert_allclose(llm.score(PROMPT), want[:-6], atol=2e-4)


@needs_devices
@pytest.mark.in_ci("context")
@pytest.mark.parametrize(
    "layout",
    [slow({}), slow({"tensor_parallel": 2}), slow({"context_parallel": 2})],
    ids=["one", "tensor", "context"],
)
def test_a_subclass_passes_its_own_scores(layout):
    exact = changed(all_four).model
    for layer in exact.layers:
        layer.self_attn = Exact(layer.self_attn)
    llm = changed(all_four, **layout)
    assert_generates_as(llm, exact.score, n=2)
    tokens = jnp.array([PROMPT])
    np.testing.assert_allclose(llm.model.score(tokens), exact.score(tokens), atol=2e-4)


def test_a_function_of_the_batch_is_refused_under_an_llm():
    llm = changed(lambda _: {"mask_mod": lambda b, h, i, j: j >= b})
    with pytest.raises(ValueError, match=r"layers.0 .*reads `batch`"):
        llm.generate(PROMPT[:5], greedy(1))


class ByLayer(lcattn.Pattern):
    """The query's own block, and the one with the layer's number."""

    def keys(self, grid):
        return [grid.query_blocks, grid.layer]


class Nearest(lcattn.Pattern):
    def keys(self, grid):
        products = grid.pooled_queries() @ grid.pooled_keys().swapaxes(2, 3)
        return [Band(farthest=3), grid.best(products, 1)]


def with_masks(*rules):
    """A model that attends by `rule(i, j)` in each layer."""
    model = changed(None).model
    for layer, rule in zip(model.layers, rules, strict=True):
        mask = {"mask_mod": lambda b, h, i, j, rule=rule: rule(i, j)}
        type(layer.self_attn).changes = staticmethod(lambda _, mask=mask: mask)
    return model


def own_block_and(n):
    return lambda i, j: (j // 128 == i // 128) | (j // 128 == n)


@pytest.mark.in_ci("decode")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "rules"),
    [
        (
            Mixed([SlidingWindow(20), ByLayer()]),
            [lambda i, j: i - j < 20, lambda i, j: own_block_and(1)(i, j) | (i >= 300)],
        ),
        (ByLayer(), [lambda i, j, n=n: own_block_and(n)(i, j) | (i >= 300) for n in (0, 1)]),
        (
            Mixed(decode=ByLayer()),
            [lambda i, j, n=n: own_block_and(n)(i, j) | (i < 300) for n in (0, 1)],
        ),
    ],
    ids=["by layer", "alone", "decode"],
)
def test_patterns_know_their_layer_and_apply_in_decode(pattern, rules):
    llm, like = load("qwen3", pattern=pattern), with_masks(*rules)
    assert_generates_as(llm, like.score)
    tokens = jnp.array([PROMPT])
    np.testing.assert_allclose(
        llm.model.score(tokens, pattern=pattern), like.score(tokens), atol=2e-4
    )


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_sparse_decode_gives_the_same_answer_after_a_preemption():
    prompts, params = [random_prompt(200, seed) for seed in (1, 2)], greedy(330, logprobs=0)
    llm = load("qwen3", pattern=Mixed(decode=Nearest()))
    want = llm.generate(prompts, params)
    engine, got = with_pages(llm, 5), llm.generate(prompts, params)
    assert engine.replicas[0].scheduler.num_preemptions
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("causal", [True, False])
def test_pooled_queries_and_keys_and_no_causal_mask(causal):
    q, k, v = draw(0, 1, 300, 300, 4, 2, 8)
    means = [
        np.stack([np.float64(x[0, n : n + 128]).mean(0) for n in (0, 128, 256)]) for x in (q, k)
    ]
    products = oracle.logits(*means, np.zeros(3))
    best = np.where(np.tri(3, dtype=bool) | (not causal), products, -np.inf).argmax(2)
    i, j = np.ogrid[:300, :300]
    mask = (abs(i - j) < 3) | (best[:, i // 128] == j // 128)
    got = lcattn.attention(q, k, v, Nearest(), causal=causal, return_lse=True, backend="xla")
    assert_state(got, oracle.attend(q, k, v, (mask & ((j <= i) | (not causal)))[None]), "float32")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mixed("dense"), "prefill='dense' must be a pattern"),
        (lambda: Mixed(decode=lcattn.VerticalSlash()), "cannot decode"),
        (lambda: load("qwen3", pattern=Mixed([Dense()] * 3)), "3 patterns, and the model has 2"),
    ],
)
def test_a_bad_mixture_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.slow
def test_the_command_line_imports_a_pattern(run, model, tmp_path, monkeypatch):
    """Its programs are not kept by name, or an edited pattern would run as it was."""
    (kept := tmp_path / "programs").mkdir()
    monkeypatch.setattr(program_cache, "_folder", kept)
    monkeypatch.setattr(program_cache, "PLATFORMS", ("cpu", "gpu"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    source = "import lcattn\nclass Last(lcattn.Pattern):\n  def keys(self, grid):\n"
    (tmp_path / "my_patterns.py").write_text(source + "    return [lcattn.Band(farthest=2)]\n")
    arguments = ("generate", model, "--prompt", "a b c", "--max-tokens", 1, "--attention")
    status, _, report = run(*arguments, "my_patterns:Last")
    assert status == 0 and "Last" in report and not list(kept.iterdir())
    status, _, error = run(*arguments, "my_patterns:First")
    assert status != 0 and "has no attribute 'First'" in error
