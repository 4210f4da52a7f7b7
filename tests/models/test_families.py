"""The manual's own example of a new family, against what Transformers computes for it."""

import dataclasses
import json
import re

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from support import FIXTURES, ROOT, copy_model, expected, greedy, load, tokens

from lcattn import models
from lcattn.models.families import registry

WANT = expected("granite")
EXAMPLE = re.findall(r"```python\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.S)[-1]


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_families", dict(registry._BUILT_IN))


def assert_as_transformers(llm, want=WANT):
    assert tokens(llm.generate(want["prompt"], greedy(24))) == [want["greedy"]]
    np.testing.assert_allclose(llm.score(want["prompt"]), want["log_probabilities"], atol=2e-4)


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_manual_adds_granite(devices):
    with pytest.raises(ValueError, match=r"'granite' is not supported.*register_family"):
        load("granite")
    assert len(EXAMPLE.splitlines()) < 40
    exec(EXAMPLE, {})
    assert_as_transformers(llm := load("granite", tensor_parallel=devices))
    trained = nnx.jit(lambda x: x.score(np.array([WANT["prompt"]]), backend="xla"))(llm.model)
    np.testing.assert_allclose(trained[0], WANT["log_probabilities"], atol=2e-4)


@pytest.mark.slow
def test_a_family_is_saved_with_or_without_a_checkpoint(tmp_path):
    exec(EXAMPLE, {})
    llm = load("granite")
    built = models.Decoder(llm.config, rngs=nnx.Rngs(0))
    nnx.update(built, nnx.state(llm.model))
    llm.save(tmp_path / "exported", "safetensors")
    load(built).save(tmp_path / "built")
    assert json.loads((tmp_path / "built/lcattn.json").read_text())["version"] == 3
    for folder in (tmp_path / "exported", tmp_path / "built", FIXTURES / "orbax-v3"):
        assert_as_transformers(load(folder))


@pytest.mark.slow
def test_a_family_may_have_other_names_and_more_weights(tmp_path):
    class Gated(models.DecoderLayer):
        def __init__(self, config, layer, *, rngs):
            super().__init__(config, layer, rngs=rngs)
            self.gain = nnx.Param(jnp.zeros(config.hidden_size))

        def add_residual(self, x, update):
            return x + update * self.gain[...]

    path = copy_model("qwen2", tmp_path / "model", model_type="own") / "model.safetensors"
    tensors = {
        name.replace(".mlp.", ".ffn."): x / (2 if re.search("o_proj|down_proj", name) else 1)
        for name, x in safetensors.numpy.load_file(path).items()
    }
    tensors |= {f"model.layers.{n}.gain": np.full(32, 2, np.float32) for n in range(2)}
    safetensors.numpy.save_file(tensors, path)
    models.register_family("own", like="qwen2", names={"mlp": "ffn"}, layer=Gated)
    assert_as_transformers(load(path.parent), expected("qwen2"))


def test_a_wrong_registration_is_refused():
    for model_type, options, message in [
        ("llama", {}, "that lcattn does not use"),
        ("own", {"like": "gpt2"}, "'gpt2' is not supported"),
        ("own", {"layer": print}, "layer=.* must be a class"),
    ]:
        with pytest.raises(ValueError, match=message):
            models.register_family(model_type, **options)
    with pytest.raises(ValueError, match=r"extras\['x'\]=\{\} must be a number"):
        dataclasses.replace(load("qwen2").config, extras={"x": {}})
