"""Orbax folders, and the memory that loading takes."""

import json
import os
import shutil
import subprocess

import jax
import pytest
import safetensors.numpy
from flax import nnx
from support import FIXTURES, ROOT, WIDE, edit_json, load, needs_devices, process

import lcattn
from lcattn.checkpoints import orbax_folder, tensors
from lcattn.models import Decoder, ModelConfig


def weights(llm):
    return {name: tensors.reader(llm.model)(name).tobytes() for name in tensors.shapes(llm.config)}


@needs_devices
def test_saved_from_four_devices_and_restored_on_any_number(tmp_path):
    config = ModelConfig(**vars(WIDE) | {"num_q_heads": 14, "mlp_size": 53, "dtype": "bfloat16"})
    model = Decoder(config, rngs=nnx.Rngs(0))
    want = weights(load(model))
    load(model, tensor_parallel=4).save(tmp_path / "saved")
    for count in (1, 2, 8):
        restored = load(tmp_path / "saved", tensor_parallel=count)
        assert (weights(restored), restored.config) == (want, config)


def test_convert_makes_a_self_contained_folder(run, model, tmp_path):
    edit_json(model / "generation_config.json", max_new_tokens=7)
    lcattn.PatternSet([dict.fromkeys("0123", ("stream_llm", 4, 30))] * 2).save(tmp_path / "p.json")
    want = load(model).chat([{"role": "user", "content": "Hi"}])
    stored = {
        k: v for x in model.glob("*.safetensors") for k, v in safetensors.numpy.load_file(x).items()
    }
    command = [
        "convert",
        "--model",
        model,
        "--output",
        tmp_path / "new",
        "--patterns",
        tmp_path / "p.json",
    ]
    assert run(*command)[0] == 0
    assert "never overwritten" in run(*command)[2]
    model.rename(tmp_path / "gone")
    llm = load((tmp_path / "new").rename(tmp_path / "moved"))
    assert llm.chat([{"role": "user", "content": "Hi"}]) == want and len(want[0].token_ids) == 7
    assert weights(llm) == {
        name: x.astype(llm.config.dtype).tobytes() for name, x in stored.items()
    }
    assert isinstance(llm._engine.config.policy.pattern, lcattn.PatternSet)


def test_an_interrupted_save_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(_):
        assert not (tmp_path / "saved").exists()
        raise KeyboardInterrupt

    llm = load("qwen3")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        llm.save(tmp_path / "saved")
    assert not list(tmp_path.iterdir())


def cut_the_data(folder):
    for path in (folder / "orbax" / "layers.1").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:-40])


def change_a_checksum(folder):
    entries = json.loads((folder / "lcattn.json").read_text())["tensors"]
    entries["model.norm.weight"]["crc32"] ^= 1
    edit_json(folder / "lcattn.json", tensors=entries)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: (x / "lcattn.json").unlink(), "its save did not finish"),
        (lambda x: (x / "generation_config.json").unlink(), "generation_config.json is missing"),
        (lambda x: edit_json(x / "lcattn.json", tensors=3), "is not a manifest"),
        (
            lambda x: edit_json(x / "lcattn.json", version=orbax_folder.FORMAT_VERSION + 1),
            "upgrade lcattn",
        ),
        (cut_the_data, "orbax/layers.1 cannot be read"),
        (change_a_checksum, "model.norm.weight does not match its checksum"),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    damage(folder := shutil.copytree(FIXTURES / "orbax-v1", tmp_path / "model"))
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.exhaustive
@pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="it counts the devices' share as the host's"
)
@pytest.mark.slow
def test_loading_holds_little_beside_the_weights(tmp_path):
    script = ROOT / "scripts" / "measure_loading.py"
    done = subprocess.run(**process(script, "--layers=12", cache=tmp_path), capture_output=True)
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert [row["format"] for row in rows] == ["safetensors", "orbax"], done.stderr
    for row in rows:
        assert 0.8 < row["peak_MiB"] / row["on_devices_MiB"] < 1.5, row  # A second copy gives 1.9.
