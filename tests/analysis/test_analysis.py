"""`analyze`, `calibrate` and `eval`, against the full attention matrix."""

import dataclasses
import json

import numpy as np
import oracle
import pytest
from flax import nnx
from measure_quality import reference_tokens
from support import ALPHABET, WIDE, expected, load, random_prompt, shared_llm

import lcattn
from lcattn.analysis import calibration, evaluation, layers
from lcattn.analysis.haystack import Haystack
from lcattn.checkpoints.hub import DEFAULT_MODEL
from lcattn.engine.config import EngineArgs
from lcattn.engine.engine import Engine
from lcattn.models import Decoder

PROMPT = random_prompt(1000)
PNG = b"\x89PNG"


def full_matrix(llm, prompt, layer, pattern, chunks=None):
    """The dense weights [H, T, S], the pattern's mask, and the output's relative error [H]."""
    q, k, v = llm.qkv(prompt, layer)
    mask = np.asarray(
        lcattn.attention_mask(q, k, pattern, rope=llm.config.rope, dual_chunk=chunks, backend="xla")
    )
    i, positions = np.arange(len(prompt)), {"theta": llm.config.rope.theta, "chunks": chunks}
    scores = oracle.logits(np.float64(q[0]), np.float64(k[0]), i, **positions)
    weights, _ = oracle.softmax(scores * q.shape[-1] ** -0.5, oracle.causal(i[:, None], i))
    dense, sparse = (oracle.attend(q, k, v, x, **positions)[0][0] for x in (oracle.causal, mask))
    error = np.linalg.norm(sparse - dense, axis=(0, 2)) / np.linalg.norm(dense, axis=(0, 2))
    return weights, mask[0], error


@pytest.mark.parametrize(
    ("pattern", "chunks"),
    [
        pytest.param(
            lcattn.VerticalSlash(40, 50),
            lcattn.DualChunk(300, 44),
            marks=[pytest.mark.slow, pytest.mark.exhaustive],
        ),
        pytest.param(lcattn.Adaptive(0.6), None, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_figures_equal_those_of_the_full_matrix(pattern, chunks):
    llm = load("qwen3", dual_chunk=chunks)
    analysis = llm.analyze(PROMPT, pattern)
    for layer in range(2):
        weights, mask, error = full_matrix(llm, PROMPT, layer, pattern, chunks)
        np.testing.assert_allclose(
            analysis.recall[layer], (weights * mask).sum(2).mean(1), atol=1e-4
        )
        np.testing.assert_allclose(analysis.error[layer], error, atol=1e-4)
        # Whole tiles are computed, and one that spans chunks is computed for each of them.
        extra = analysis.density[layer] - mask.sum((1, 2)) / np.tri(1000).sum()
        assert (extra > -0.01).all() and (extra < (0.75 if chunks else 0.25)).all()

        pooled = analysis._pool(layer, 3)
        mass, kept, causal = (
            x.reshape(125, 8, 125, 8).sum((1, 3)) for x in (weights[3], mask[3], np.tri(1000))
        )
        np.testing.assert_allclose(pooled.mass, mass / 8, atol=1e-4)
        np.testing.assert_allclose(pooled.kept, kept / np.maximum(causal, 1), atol=1e-3)
    assert analysis.recall.min() < 0.9


@pytest.mark.hub
@pytest.mark.slow
def test_recall_on_the_real_model():
    llm, prompt = (
        lcattn.LLM(dtype="float32", max_model_len=1024, progress=False),
        reference_tokens(700),
    )
    analysis = llm.analyze(prompt, pattern := lcattn.Adaptive(0.8))
    for layer in (0, 11, 29):
        weights, mask, _ = full_matrix(llm, prompt, layer, pattern)
        np.testing.assert_allclose(
            analysis.recall[layer], (weights * mask).sum(2).mean(1), atol=1e-3
        )
    assert analysis.recall.min() < 0.95


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "qwen2-window"])
def test_the_walk_through_the_layers_is_the_models_own(name):
    llm, prompt = shared_llm(name), expected(name)["prompt"]
    first, second = llm.model.layers[:2]
    x = llm.model.embed_tokens.embed(np.array([prompt]))
    x += first.self_attn(first.input_layernorm(x), backend="xla")
    x += first.mlp(first.post_attention_layernorm(x))
    want, _ = second.self_attn._project(second.input_layernorm(x))
    for got, exact in zip(llm.qkv(prompt, 1), want, strict=True):
        np.testing.assert_allclose(got, exact, atol=1e-4)


def test_the_kernels_give_the_same_analysis(kernels):
    model = Decoder(dataclasses.replace(WIDE, dtype="float16"), rngs=nnx.Rngs(0))
    ours, xla = (load(model, backend=x).analyze(PROMPT, "a-shape:9,200") for x in (kernels, "xla"))
    np.testing.assert_allclose(ours.recall, xla.recall, atol=2e-3)
    for got, want in zip(ours._pool(1, 1), xla._pool(1, 1), strict=True):
        np.testing.assert_allclose(got, want, atol=5e-3)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text("".join(ALPHABET[n] for n in random_prompt(2000)))
    return tmp_path / "text"


@pytest.mark.slow
def test_the_analyze_command(run, model, text, tmp_path):
    command = ["analyze", "--model", model, "--prompt-file", text, "--output", tmp_path / "new"]
    assert "name one to measure" in run(*command)[2]
    assert "2,000 tokens is past" in run(*command, "--attention=adaptive")[2]
    status, out, _ = run(*command, "--attention=a-shape:4,99", "--dual-chunk=768,128", "--head=0,1")
    recall = np.array(json.loads((tmp_path / "new" / "analysis.json").read_text())["recall"])
    assert (status, recall.shape, out.split()[-6]) == (0, (2, 4), f"{recall.mean():.3f}")
    for name in ("heads", "tradeoff", "attention", "attention-0-1"):
        assert (tmp_path / "new" / f"{name}.png").read_bytes().startswith(PNG)


@pytest.mark.slow
def test_calibration_finds_the_cheapest_budget_that_reaches_the_target(run, model, text, tmp_path):
    command = ["calibrate", "--model", model, "--text-file", text, "--output", tmp_path / "p.json"]
    assert "give a longer text" in run(*command, "--length=1001")[2]
    status, out, _ = run(*command, "--recall=0.8")
    assert status == 0 and "On 1,000 unseen tokens" in out
    assert "never overwritten" in run(*command)[2]
    llm = shared_llm("qwen3")
    found = llm.analyze(PROMPT, lcattn.load_patterns(tmp_path / "p.json"))
    assert found.recall.min() >= 0.8
    first = next(layers.walk(llm._engine, np.array(PROMPT), ""))
    for budget in calibration.ladders(1000).reshape(-1, 2).tolist():
        recall, density, *_ = calibration.measure(first, np.array([budget] * 4))
        assert ((recall < 0.8) | (density >= found.density[0] - 1e-6)).all()


@pytest.mark.slow
def test_perplexity_by_position(run, model, tmp_path):
    want = expected("qwen3")
    ids = [n for n in want["prompt"] if n < 62] * 6
    (tmp_path / "text").write_text("".join(ALPHABET[n] for n in ids))
    command = [
        "eval",
        "perplexity",
        "--model",
        model,
        "--text-file",
        tmp_path / "text",
        "--band=512",
    ]
    settings = ["--attention=dense", "--attention=dual-chunk:768,128", "--attention=window:64,4"]
    assert "give a longer text" in run(*command, "--length=9999", "--output", tmp_path)[2]
    assert len(ids) > 1024 and run(*command, *settings, "--output", tmp_path)[0] == 0
    dense, chunked, window = json.loads((tmp_path / "perplexity.json").read_text())["settings"]
    first = np.exp(-shared_llm("qwen3").score(ids[:512]).mean())
    assert [x["by_position"][0] for x in (dense, chunked)] == pytest.approx([first] * 2, rel=1e-4)
    assert len({round(x["by_position"][-1], 3) for x in (dense, chunked, window)}) == 3
    assert (tmp_path / "perplexity.png").read_bytes().startswith(PNG)


@pytest.mark.hub
def test_the_needle_lies_where_it_is_asked_to():
    engine = Engine(DEFAULT_MODEL, EngineArgs())
    haystack = Haystack(engine.processor.prompts, None, 3000, seed=0)
    for depth in (0, 0.3, 1):
        needle = evaluation.hide_key(haystack, 3000, depth, 0)
        text = engine.checkpoint.tokenizer.decode(needle.prompt.tolist())
        assert 2950 < len(needle.prompt) <= 3000 - 32 and text.count(needle.key) == 1
        assert text.index(needle.key) / len(text) == pytest.approx(depth, abs=0.03)
        assert (
            needle.key
            == evaluation.hide_key(haystack, 3000, depth, 0).key
            != evaluation.hide_key(haystack, 3000, depth, 1).key
        )


@pytest.mark.hub
@pytest.mark.slow
def test_a_needle_is_found_and_a_window_misses_it(run, tmp_path):
    settings = ["--attention=dense", "--attention=window:100,4", "--dtype=float32"]
    assert (
        run("eval", "needle", *settings, "--lengths=400", "--depths=0.2", "--output", tmp_path)[0]
        == 0
    )
    results = json.loads((tmp_path / "needle.json").read_text())
    assert [x["found"] for x in results["settings"]] == [[[1]], [[0]]]
    assert (tmp_path / "needle.png").read_bytes().startswith(PNG)
