"""SmolLM2's real weights: against Transformers, and through the kernels."""

import json
import os
import subprocess
import sys
from pathlib import Path

import measure_quality
import numpy as np
import pytest
from support import FIXTURES, ROOT, greedy, load

import lcattn
from lcattn.checkpoints.checkpoint import Checkpoint
from lcattn.checkpoints.hub import DEFAULT_MODEL
from lcattn.engine.frontend.detokenizer import Detokenizer


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.rounding
def test_the_default_model_equals_transformers():
    llm = lcattn.LLM(dtype="float32", max_model_len=256, backend="xla", progress=False)
    cases = json.loads((FIXTURES / "smollm2.json").read_text())
    results = llm.chat([case["messages"] for case in cases], greedy(40))
    assert [result.finish_reason for result in results] == ["length", "stop"]
    for case, result in zip(cases, results, strict=True):
        assert (result.token_ids, result.text) == (case["greedy"], case["text"])
        np.testing.assert_allclose(llm.score(case["prompt"]), case["log_probabilities"], atol=1e-3)


@pytest.mark.hub
def test_the_real_tokenizer_streams_split_characters_whole():
    tokenizer, text = Checkpoint.open(DEFAULT_MODEL).tokenizer, " naïve 🦜 日本語."
    stream = Detokenizer(tokenizer, tokenizer.encode("A"), [])
    for token in tokenizer.encode(text):
        stream.add(token)
    assert "".join(stream.pieces) == text


@pytest.fixture
def cut_model(tmp_path):
    if "LCATTN_CUT_MODEL" in os.environ:
        return Path(os.environ["LCATTN_CUT_MODEL"])
    script = [sys.executable, ROOT / "scripts" / "cut_model.py", tmp_path / "cut"]
    subprocess.run(script, check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    return tmp_path / "cut"


def test_real_layers_give_the_same_logits_through_the_kernels(kernels, cut_model):
    prompt = json.loads((cut_model / "prompt.json").read_text())
    exact = load(cut_model, dtype="float32")
    llms = {name: load(cut_model, backend=name, prefill_step=512) for name in (kernels, "xla")}
    want = np.asarray(exact.model(np.array([prompt]), backend="xla"))
    errors = {
        name: np.linalg.norm(llm.model(np.array([prompt]), backend=name) - want)
        / np.linalg.norm(want)
        for name, llm in llms.items()
    }
    print("relative error of the logits:", errors)
    assert errors[kernels] < min(1.5 * errors["xla"], 0.05)

    scores = {
        name: np.abs(llm.score(prompt) - exact.score(prompt)).mean() for name, llm in llms.items()
    }
    assert scores[kernels] < 1.5 * scores["xla"]

    # Decode repeats bit for bit, and each token is one that float32 ranks at or near the top.
    runs = [llms[kernels].generate(prompt[:-40], greedy(40))[0].token_ids for _ in range(5)]
    assert runs == runs[:1] * 5
    logits = np.asarray(exact.model(np.array([prompt[:-40] + runs[0]]), backend="xla"))[0, -41:-1]
    assert ((logits.max(-1) - logits[np.arange(40), runs[0]]) / logits.std(-1)).max() < 0.15


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.skipif("LCATTN_LARGE_MODEL" not in os.environ, reason="downloads 6 GB, and needs 16")
def test_smollm3_gives_transformers_greedy_tokens():
    llm = lcattn.LLM("HuggingFaceTB/SmolLM3-3B", dtype="float32", max_model_len=256)
    for case in json.loads((FIXTURES / "smollm3.json").read_text()):
        params = greedy(len(case["greedy"]))
        assert llm.generate(case["prompt"], params)[0].token_ids == case["greedy"]
        np.testing.assert_allclose(llm.score(case["prompt"]), case["log_probabilities"], atol=1e-3)


def test_the_real_models_perplexity_holds_through_the_kernels(kernels):
    """With no network, set LCATTN_WHOLE_MODEL to a folder that holds the default model."""
    name = os.environ.get("LCATTN_WHOLE_MODEL", DEFAULT_MODEL)
    exact, fast = (
        lcattn.LLM(name, dtype="float32", backend="xla"),
        lcattn.LLM(name, backend=kernels),
    )
    ids = exact.tokenizer.encode(measure_quality.reference_text())[:4096]
    assert np.exp(exact.score(ids).mean() - fast.score(ids).mean()) == pytest.approx(1, abs=0.005)
