"""PEFT's LoRA folders, against the log-probabilities that PEFT itself gave."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from support import (
    FIXTURES,
    copy_model,
    edit_json,
    expected,
    greedy,
    load,
    random_prompt,
    tokens,
    write_lines,
)

import lcattn

ADAPTERS = FIXTURES / "adapters"
BASES = {"patterns": "qwen3", "tied": "qwen2"}
slow = pytest.mark.slow


def assert_as_peft(llm, name):
    want = expected(f"adapters/{name}")
    np.testing.assert_allclose(llm.score(want["prompt"]), want["log_probabilities"], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "devices"), [("patterns", 1), pytest.param("tied", 2, marks=slow)]
)
def test_an_adapter_gives_pefts_answers(name, devices):
    llm, want = (
        load(BASES[name], adapter=ADAPTERS / name, tensor_parallel=devices),
        expected(f"adapters/{name}"),
    )
    assert_as_peft(llm, name)
    assert tokens(llm.generate(want["prompt"], greedy(8))) == [want["greedy"]]


def test_an_adapter_is_found_alone_or_beside_its_model_and_is_exported(tmp_path, monkeypatch, run):
    monkeypatch.chdir(FIXTURES)  # Its config names the base by a relative path.
    assert_as_peft(load(ADAPTERS / "tied"), "tied")
    both = shutil.copytree(
        ADAPTERS / "tied", copy_model("qwen2", tmp_path / "both"), dirs_exist_ok=True
    )
    assert (
        run("convert", "--model", both, "--format=safetensors", "--output", tmp_path / "merged")[0]
        == 0
    )
    assert_as_peft(load(tmp_path / "merged"), "tied")
    with pytest.raises(ValueError, match="has an adapter of its own"):
        load(both, adapter=ADAPTERS / "tied")
    with pytest.raises(ValueError, match="also changed some of its weights"):
        load(both).save(tmp_path / "lossy", "peft")


@slow
def test_our_own_adapter_has_pefts_layout_and_loads_on_quantized_weights(tmp_path):
    base, prompt = FIXTURES / "quantized" / "awq", random_prompt(30)
    llm = load(base, dtype="float32")
    for rank, layer in enumerate(llm.model.layers, 2):
        linear = layer.self_attn.qkv_proj
        sizes, normal = (
            (linear.in_features, rank, linear.out_features),
            nnx.initializers.normal(0.1),
        )
        layer.self_attn.qkv_proj = nnx.LoRA(
            *sizes, base_module=linear, b_initializer=normal, rngs=nnx.Rngs(0)
        )
    llm.save(tmp_path / "adapter", "peft")
    saved = safetensors.numpy.load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert saved["base_model.model.model.layers.0.self_attn.k_proj.lora_A.weight"].shape == (2, 64)
    np.testing.assert_allclose(
        load(tmp_path / "adapter", dtype="float32").score(prompt), llm.score(prompt), atol=1e-4
    )
    assert np.abs(load(base, dtype="float32").score(prompt) - llm.score(prompt)).max() > 0.05


@pytest.mark.parametrize(
    "fields",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"new": 1},
    ],
    ids=str,
)
def test_other_kinds_of_adapter_are_refused_by_name(tmp_path, fields):
    folder = shutil.copytree(ADAPTERS / "patterns", tmp_path / "adapter")
    edit_json(folder / "adapter_config.json", **fields)
    with pytest.raises(ValueError, match=f"has {next(iter(fields))}="):
        load("qwen3", adapter=folder)


def test_an_adapter_of_another_model_is_refused(tmp_path):
    with pytest.raises(ValueError, match="the model that it was trained on"):
        load("qwen2", adapter=ADAPTERS / "patterns")
    job = write_lines(tmp_path / "in", [{"prompt": [1], "max_tokens": 1}]), tmp_path / "out"
    lcattn.run_batch(*job, FIXTURES / "qwen3", backend="xla")
    with pytest.raises(ValueError, match="model was"):
        lcattn.run_batch(*job, FIXTURES / "qwen3", adapter=ADAPTERS / "patterns", backend="xla")


@slow
@pytest.mark.usefixtures("short_documents")
def test_the_disk_cache_keeps_an_adapters_pages_apart(tmp_path):
    def cached_tokens(**options):
        llm = load("qwen3", cache_dir=tmp_path, max_model_len=512, **options)
        (result,) = llm.generate(random_prompt(300), greedy(1))
        llm.clear_cache()  # It waits for the files.
        return result.cached_tokens

    adapted = {"adapter": ADAPTERS / "patterns"}
    assert [cached_tokens(**x) for x in (adapted, {}, adapted)] == [0, 0, 256]
