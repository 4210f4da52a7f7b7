"""The decoder against Transformers' outputs for tiny random checkpoints, and its loading."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from support import (
    FIXTURES,
    WIDE,
    copy_model,
    expected,
    greedy,
    load,
    random_prompt,
    shared_llm,
    traced_steps,
)

import lcattn
from lcattn.engine.runner import programs
from lcattn.models import Attention, Decoder
from lcattn.models.decoder import without_layers

TINY = sorted(path.parent.name for path in FIXTURES.glob("*/expected.json"))
TINY.remove("granite")  # It needs the family of `test_families.py`.


def log_probabilities(logits, prompt):
    return np.asarray(jax.nn.log_softmax(logits))[np.arange(len(prompt) - 1), prompt[1:]]


@pytest.mark.parametrize("name", TINY)
def test_tiny_checkpoints_equal_transformers(name):
    llm, want = load(name, prefill_step=128), expected(name)
    np.testing.assert_allclose(llm.score(want["prompt"]), want["log_probabilities"], atol=1e-3)
    assert llm.generate(want["prompt"], greedy(24))[0].token_ids == want["greedy"]
    assert llm.config.num_parameters == sum(x.size for x in jax.tree.leaves(llm.model))


def test_the_decoder_is_a_plain_flax_module():
    model, want = load("qwen2-window").model, expected("qwen2-window")
    tokens = np.array([want["prompt"], want["prompt"][:100] + [0] * 200])
    logits = jax.jit(lambda model, tokens: model(tokens, lens=[300, 100], backend="xla"))(
        model, tokens
    )
    for row, length in enumerate((300, 100)):
        got = log_probabilities(logits[row], want["prompt"][:length])
        np.testing.assert_allclose(got, want["log_probabilities"][: length - 1], atol=1e-3)
    assert Attention(WIDE, rngs=nnx.Rngs(0))(jnp.ones((1, 5, 64)), backend="xla").shape == (
        1,
        5,
        64,
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pattern": lcattn.SlidingWindow(100, 4)},
        {"pattern": lcattn.AShape(30, 200), "dual_chunk": lcattn.DualChunk(300, 44)},
        {"pattern": lcattn.VerticalSlash(2000, 2000), "dual_chunk": lcattn.DualChunk(300, 50, 400)},
    ],
    ids=["dense", "window", "a-shape", "vertical-slash"],
)
@pytest.mark.parametrize("head_dim", [64, 96])
def test_the_engine_gives_the_same_scores_through_the_kernels(kernels, head_dim, options):
    model = Decoder(dataclasses.replace(WIDE, dtype="float16", head_dim=head_dim), rngs=nnx.Rngs(0))
    prompt = random_prompt(1300)
    fast, xla = (
        load(model, backend=name, prefill_step=512, max_model_len=2048, **options)
        for name in (kernels, "xla")
    )
    np.testing.assert_allclose(fast.score(prompt), xla.score(prompt), atol=0.03)
    prompts = [prompt[:n] for n in (1300, 5, 500)]
    for ours, theirs in zip(
        *(llm.generate(prompts, greedy(3)) for llm in (fast, xla)), strict=True
    ):
        assert (ours.token_ids, ours.backend) == (theirs.token_ids, kernels)


@pytest.mark.slow
def test_programs_hold_one_cache_and_no_logits_for_the_whole_prompt():
    config = dataclasses.replace(WIDE, vocab_size=4096)
    model = nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0)))

    def temporaries(length):
        steps = traced_steps(model, length, 4096, lcattn.Dense(), "xla", mlp_slice=1024)
        stats = [program.lower().compile().memory_analysis() for program in steps]
        assert all(s.alias_size_in_bytes >= 2 * length * 2 * 64 * 4 for s in stats)
        return np.array([s.temp_size_in_bytes for s in stats])

    # A copy of one layer's keys would add 112 MiB.
    assert (temporaries(2**18) < temporaries(2**15) + 2**24).all()
    weights, structure = jax.tree.flatten(without_layers(model))
    hidden = jax.ShapeDtypeStruct((4096, 1, 64), jnp.float32)
    scoring = programs.score.lower(
        programs.Scorer(structure, 0), weights, hidden, np.zeros(4096, np.int32)
    ).compile()
    # All logits would take 64 MiB. A GPU adds 32 MiB of workspace.
    assert scoring.memory_analysis().temp_size_in_bytes < 48 * 2**20


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(NORM), f"{NORM} is missing"),
        (lambda t: t.update({"model.extra": t[NORM]}), "model.extra is unexpected"),
        (lambda t: t.update({NORM: t[NORM][:7]}), rf"{NORM} has shape \[7\], not \[32\]"),
        (lambda t: t.update({NORM: t[NORM].astype(np.int8)}), f"{NORM} is I8, and quantized"),
        (
            lambda t: t.update({"lm_head.weight": -t["model.embed_tokens.weight"]}),
            "lm_head.weight differs",
        ),
    ],
)
def test_wrong_tensors_are_refused_by_name(tmp_path, change, message):
    path = copy_model("qwen2", tmp_path / "model") / "model.safetensors"
    tensors = {name: np.array(x) for name, x in safetensors.numpy.load_file(path).items()}
    change(tensors)
    safetensors.numpy.save_file(tensors, path)
    with pytest.raises(ValueError, match=message):
        load(path.parent)


def test_cut_and_missing_files_are_refused(tmp_path):
    folder = copy_model("qwen3", tmp_path / "model")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{shard.name} is cut short"):
        load(folder)
    shard.unlink()
    with pytest.raises(ValueError, match=f"has no {shard.name}"):
        load(folder)
    with pytest.raises(ValueError, match="neither a folder nor a hub id"):
        load(tmp_path / "absent")


def test_an_unsupported_hub_model_is_refused_before_its_weights_are_fetched(tmp_path, monkeypatch):
    config = json.loads((FIXTURES / "qwen2" / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "bitsandbytes"}})
    )
    asked = []

    def download(repo, allow_patterns, **_):
        asked.extend(allow_patterns)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(ValueError, match=r"quantized weights .*bitsandbytes"):
        lcattn.LLM("someone/model")
    assert "config.json" in asked and not any(name.endswith(("safetensors", "*")) for name in asked)


def test_another_dtype_is_close_to_the_checkpoints():
    llm, prompt = load("qwen3", dtype=jnp.float16), expected("qwen3")["prompt"]
    assert {x.dtype for x in jax.tree.leaves(llm.model)} == {jnp.dtype("float16")}
    np.testing.assert_allclose(llm.score(prompt), shared_llm("qwen3").score(prompt), atol=0.1)


@pytest.mark.in_ci("None|Vertical")
@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern",
    [
        None,
        lcattn.VerticalSlash(999, 999),
        lcattn.BlockSparse(),
        lcattn.Adaptive(1),
        lcattn.SlidingWindow(999, 4),
    ],
    ids=str,
)
def test_layers_with_no_rope_are_not_moved_by_dual_chunk_under_any_pattern(pattern):
    model = load("smollm3").model
    config = dataclasses.replace(model.config, no_rope_layers=(0, 1))
    plain = Decoder(config, rngs=nnx.Rngs(0))
    nnx.update(plain, nnx.state(model))
    prompt = expected("smollm3")["prompt"]
    want = log_probabilities(plain(np.array([prompt]), backend="xla")[0], prompt)
    llm = load(plain, dual_chunk=lcattn.DualChunk(48, 8), pattern=pattern)
    np.testing.assert_allclose(llm.score(prompt), want, atol=1e-3)


def test_dual_chunks_length_scale_applies_with_no_rope():
    config = dataclasses.replace(WIDE, no_rope_layers=(0,), dual_chunk=lcattn.DualChunk(48, 8, 50))
    scaled = Attention(config, rngs=nnx.Rngs(0))
    plain = Attention(dataclasses.replace(config, dual_chunk=None), rngs=nnx.Rngs(0))
    plain.qkv_proj.weight[: 6 * 64] *= 1 + 0.1 * np.log(200 / 50)
    x = 3 * jax.random.normal(jax.random.key(0), (1, 200, 64))
    np.testing.assert_allclose(scaled(x, backend="xla"), plain(x, backend="xla"), atol=1e-3)
