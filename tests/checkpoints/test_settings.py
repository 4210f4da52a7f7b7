"""Settings are read as their makers meant them, and go with the model wherever it goes."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from support import FIXTURES, copy_model, edit_json, expected, greedy, load, random_prompt

import lcattn
from lcattn.checkpoints.checkpoint import Checkpoint

CHUNKS = lcattn.DualChunk(48, 8)


@pytest.mark.parametrize("copy", [lambda model: model, nnx.clone, jax.jit(lambda model: model)])
def test_a_loaded_decoder_brings_its_tokenizer_and_end_tokens(model, copy):
    free = load(model).generate("Hello", greedy(8))[0].token_ids
    edit_json(model / "generation_config.json", eos_token_id=free[2])
    (result,) = load(copy(load(model).model)).generate("Hello", greedy(8))
    assert (result.token_ids, result.finish_reason) == (free[: free.index(free[2]) + 1], "stop")


def test_decoders_from_two_folders_can_be_averaged(model):
    first, second = load(model).model, load("qwen3").model
    mean = jax.tree.map(lambda a, b: (a + b) / 2, first, second)
    assert np.array_equal(mean.norm.weight[...], second.norm.weight[...])


@pytest.mark.slow
def test_dual_chunk_goes_with_the_model_and_its_saved_folder(tmp_path):
    llm, prompt = load("qwen3", dual_chunk=CHUNKS), random_prompt(1100)
    want = llm.score(prompt)
    logits = jax.nn.log_softmax(llm.model(np.array([prompt[:200]]), backend="xla")[0])
    np.testing.assert_allclose(
        logits[np.arange(199), np.array(prompt[1:200])], want[:199], atol=1e-3
    )
    llm.save(tmp_path / "saved")
    for again in (load(llm.model), load(tmp_path / "saved")):
        assert again.config.dual_chunk == CHUNKS
        np.testing.assert_allclose(again.score(prompt), want, atol=1e-5)
    plain = load(tmp_path / "saved", dual_chunk="off")
    with pytest.raises(ValueError, match="limit of 1,024"):
        plain.score(prompt)
    plain.save(tmp_path / "plain")
    assert Checkpoint.open(tmp_path / "plain").config == Checkpoint.open(FIXTURES / "qwen3").config


@pytest.mark.parametrize("name", ["pattern", "dual_chunk", "dtype", "deterministic", "backend"])
def test_assigning_a_setting_raises(name):
    with pytest.raises(AttributeError, match=f"{name} is fixed"):
        setattr(load("qwen3"), name, None)


@pytest.mark.parametrize("inner", [{}, {"original_max_position_embeddings": 64}])
def test_yarns_trained_length_at_the_top_level(tmp_path, inner):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0} | inner
    fields = {"rope_parameters": rope, "original_max_position_embeddings": 256}
    config = Checkpoint.open(copy_model("qwen2-yarn", tmp_path / "model", **fields)).config
    assert config == Checkpoint.open(FIXTURES / "qwen2-yarn").config


def test_yarns_attn_factor_multiplies_the_gain():
    rope = {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 4.0,
        "attn_factor": 0.8782488562869419,
    }
    fields = expected("qwen3", "config.json") | {"rope_parameters": rope}
    assert lcattn.models.ModelConfig.from_dict(fields).rope.scaling.gain == pytest.approx(1)


def test_sampling_fields_in_the_config_count_without_a_generation_config(tmp_path):
    folder = copy_model("qwen3", tmp_path / "model", max_new_tokens=3, repetition_penalty=5)
    assert len(load(folder).generate([1, 2])[0].token_ids) == 256
    (folder / "generation_config.json").unlink()
    (want,) = load("qwen3").generate([1, 2], greedy(3, repetition_penalty=5))
    assert load(folder).generate([1, 2])[0].token_ids == want.token_ids


def test_a_tied_matrix_under_its_other_name(tmp_path):
    path = copy_model("qwen2", tmp_path / "model") / "model.safetensors"
    tensors, want = safetensors.numpy.load_file(path), expected("qwen2")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    safetensors.numpy.save_file(tensors, path)
    assert load(path.parent).generate(want["prompt"], greedy(24))[0].token_ids == want["greedy"]


def test_thirty_verticals_in_a_checkpoints_file_are_130(run, tmp_path):
    def verticals(patterns):
        return patterns[0].firsts.tolist()

    path = copy_model("qwen3", tmp_path / "model") / "sparse_attention_config.json"
    kinds = [["vertical_and_slash", 30, 100], ["vertical_and_slash", 31, 30], ["stream_llm", 30, 9]]
    path.write_text(json.dumps([dict(enumerate([*kinds, kinds[0]]))] * 2))
    assert verticals(Checkpoint.open(path.parent).patterns) == [130, 31, 30, 130]
    assert verticals(lcattn.load_patterns(path)) == [30, 31, 30, 30]
    for name, flags, first in (("own", [], 130), ("given", ["--patterns", path], 30)):
        run("convert", "--model", path.parent, "--output", tmp_path / name, *flags)
        assert verticals(Checkpoint.open(tmp_path / name).patterns)[0] == first
