"""An export is whole and is the same model, and other formats are named."""

import json

import numpy as np
import pytest
import safetensors.numpy
from support import copy_model, load

from lcattn.checkpoints import hub
from lcattn.checkpoints.checkpoint import Checkpoint
from lcattn.files import decode_text


def export(run, folder):
    assert (
        run("convert", "--model", folder, "--format=safetensors", "--output", folder / "out")[0]
        == 0
    )
    fields = json.loads((folder / "out/config.json").read_text())
    return fields, safetensors.numpy.load_file(folder / "out/model.safetensors")


def test_the_prediction_layer_is_exported(run, tmp_path):
    folder = copy_model(
        "experts/deepseek-v3",
        tmp_path / "model",
        num_nextn_predict_layers=1,
        auto_map={"AutoModel": "own.Model"},
    )
    name = f"model.layers.{Checkpoint.open(folder).config.num_layers}.eh_proj.weight"
    extra = {name: np.arange(6, dtype=np.float32).reshape(2, 3)}
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | extra, path)
    fields, tensors = export(run, folder)
    np.testing.assert_array_equal(tensors[name], extra[name])
    assert "auto_map" not in fields


def test_two_blocks_of_rope_become_one(run, tmp_path):
    scaling = {"type": "yarn", "factor": 2.0}
    fields, _ = export(run, copy_model("qwen3", tmp_path / "model", rope_scaling=scaling))
    assert fields["rope_parameters"] == {"rope_theta": 1e6, "rope_type": "yarn", "factor": 2.0}
    assert "rope_scaling" not in fields


def test_other_formats_are_named(tmp_path):
    (tmp_path / "a.gguf").touch()
    for given in (tmp_path, tmp_path / "a.gguf"):
        with pytest.raises(ValueError, match=r"GGUF.*safetensors"):
            load(given)
    (tmp_path / "params.json").touch()
    with pytest.raises(ValueError, match="Mistral's or Meta's own format"):
        load(tmp_path)
    with pytest.raises(ValueError, match="is a PDF; extract"):
        decode_text(b"%PDF-1.7\n\xe2\xe3", "book")


def test_offline_a_model_needs_no_quantize_config(monkeypatch, tmp_path):
    folder = copy_model("quantized/gptq-int4", tmp_path / "model")

    def cached(repo, revision, files, progress):
        if "quantize_config.json" in files:
            raise FileNotFoundError("the cached snapshot is incomplete")
        return folder

    monkeypatch.setattr(hub, "_snapshot", cached)
    assert Checkpoint.open("some/model").config.weight_formats
