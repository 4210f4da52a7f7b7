"""Fine-tuning: Flax's modules, sharded gradients, LoRA, the loss, and the way back out."""

import dataclasses
import functools
import json
import re

import finetune
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import safetensors.numpy
from flax import nnx
from support import FIXTURES, WIDE, expected, load, needs_devices, random_prompt, train

import lcattn
from lcattn.checkpoints import safetensors_files, tensors
from lcattn.models import Decoder, module_tree

slow = pytest.mark.slow
X = np.random.default_rng(0).normal(size=(2, 3, 20, 16)).astype(np.float32)
ours = functools.partial(lcattn.flax_attention, backend="xla")


def in_nnx(fields, **arguments):
    module = nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0), **fields)
    return module(X, **arguments)


def in_linen(fields, **arguments):
    module, rngs = nn.MultiHeadDotProductAttention(2, **fields), jax.random.key(0)
    return module.init_with_output({"params": rngs, "dropout": rngs}, X, **arguments)[0]


@pytest.mark.parametrize("run", [in_nnx, in_linen])
@pytest.mark.parametrize("causal", [True, False])
def test_flax_attention_equals_flaxs_own(run, causal):
    want = run({}, mask=nn.make_causal_mask(X[..., 0]) if causal else None)
    np.testing.assert_allclose(run({"attention_fn": ours(causal=causal)}), want, atol=1e-5)


@slow
def test_flax_attention_takes_a_mask_and_a_bias():
    rng = np.random.default_rng(1)
    mask = np.float32((rng.random((3, 1, 20, 20)) < 0.5) | np.eye(20, dtype=bool))
    q, bias = X.reshape(2, 3, 20, 2, 8), rng.standard_normal((2, 1, 2, 1, 20), np.float32)
    want = nn.dot_product_attention(q, q, q, bias, mask)
    np.testing.assert_allclose(ours(causal=False)(q, q, q, bias, mask), want, atol=1e-5)
    got = in_linen({"attention_fn": ours(causal=False)}, mask=mask[None])
    np.testing.assert_allclose(got, in_linen({}, mask=mask[None]), atol=1e-5)


@pytest.mark.parametrize("run", [in_nnx, in_linen])
@pytest.mark.parametrize(
    ("fields", "arguments", "message"),
    [
        ({"dropout_rate": 0.1}, {"deterministic": False}, "dropout_rate=0.1"),
        ({}, {"sow_weights": True}, "sow_weights"),
        ({}, {"inputs_k": X[..., :5, :]}, "20 queries and 5 keys"),
    ],
)
def test_flax_attention_refuses_what_it_cannot_honour(run, fields, arguments, message):
    with pytest.raises(ValueError, match=message):
        run({"attention_fn": ours(), **fields}, **arguments)


def test_attention_under_vmap_and_checkpoint():
    q, k, v = oracle.draw(0, 2, 20, 20, head_dim=8)

    def total(attend):
        return jax.jit(jax.value_and_grad(lambda q: (attend(q, k, v) ** 2).sum()))(q)

    def one(*arrays):
        return lcattn.attention(*(x[None] for x in arrays), backend="xla")[0]

    want = total(functools.partial(jax.nn.dot_product_attention, is_causal=True))
    for got, wanted in zip(total(jax.vmap(jax.checkpoint(one))), want, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


@functools.cache
def tuned_scores(heads, count, context=1):
    """Before and after ten steps. No size divides by the devices."""
    sizes = {"num_q_heads": heads[0], "num_kv_heads": heads[1], "head_dim": 8, "mlp_size": 50}
    sizes |= {"vocab_size": 63, "num_layers": 1, "windows": (), "qkv_bias": True, "qk_norm": True}
    model = Decoder(dataclasses.replace(WIDE, **sizes), rngs=nnx.Rngs(0))
    llm = load(model, tensor_parallel=count, context_parallel=context, max_model_len=256)
    before = llm.score(random_prompt(24))
    train(llm.model, nnx.Param, 10)
    # Reading the weights back takes one copy of each head, and drops the padding.
    again = tensors.shard_weights(tensors.reader(llm.model), llm.model.shards, progress=False)
    for got, want in zip(*map(jax.tree.leaves, (llm.model, again)), strict=True):
        np.testing.assert_array_equal(got, want)
    return before, llm.score(random_prompt(24))


@pytest.mark.exhaustive
@slow
@needs_devices
@pytest.mark.parametrize(
    "count", [4, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in (2, 8))]
)
@pytest.mark.parametrize("heads", [(14, 2), (9, 3)], ids=str)
def test_ten_adam_steps_give_one_devices_model(heads, count):
    before, want = tuned_scores(heads, 1)
    assert want.mean() > before.mean() + 0.5
    np.testing.assert_allclose(tuned_scores(heads, count)[1], want, atol=1e-3)


@slow
@pytest.mark.exhaustive
@needs_devices
def test_copies_that_share_a_sequence_train_as_one():
    got, want = tuned_scores((14, 2), 4, context=2), tuned_scores((14, 2), 1)
    np.testing.assert_allclose(got[1], want[1], atol=1e-3)


def add_lora(model):
    rngs, small = nnx.Rngs(1), nnx.initializers.normal(0.02)
    for layer in model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for owner, name in ((attention, "qkv_proj"), (attention, "o_proj"), (mlp, "down_proj")):
            base = getattr(owner, name)
            sizes = (base.in_features, 4, base.out_features)
            setattr(owner, name, nnx.LoRA(*sizes, base_module=base, b_initializer=small, rngs=rngs))


def test_lora_adds_its_matmul_and_is_merged_into_the_export(tmp_path):
    llm = load("qwen2")
    add_lora(llm.model)
    llm.save(tmp_path / "tuned", format="safetensors")
    before, after = (
        safetensors.numpy.load_file(folder / "model.safetensors")
        for folder in (FIXTURES / "qwen2", tmp_path / "tuned")
    )
    adapter, name = llm.model.layers[1].self_attn.qkv_proj, "model.layers.1.self_attn.k_proj.weight"
    product = adapter.lora_a[...] @ adapter.lora_b[...]
    np.testing.assert_allclose(after[name] - before[name], product[:, 32:48].T, atol=1e-6)
    assert before.keys() == after.keys()
    prompt = random_prompt(40)
    np.testing.assert_allclose(llm.score(prompt), load(tmp_path / "tuned").score(prompt), atol=1e-3)


@pytest.mark.exhaustive
@slow
@needs_devices
def test_lora_trains_over_sharded_quantized_weights_and_comes_back_out(tmp_path):
    prompt, scores = random_prompt(24), []
    for count in (1, 3):
        llm = load("quantized/gptq-int4-order", dtype="float32", tensor_parallel=count)
        add_lora(llm.model)
        untrained = llm.score(prompt)
        train(llm.model, nnx.LoRAParam, 10)
        scores.append(llm.score(prompt))
    assert scores[0].mean() > untrained.mean() + 0.2
    with pytest.raises(ValueError, match="cannot be merged into quantized weights"):
        llm.save(tmp_path / "orbax")
    llm.save(tmp_path / "tuned", format="safetensors")
    assert "quantization_config" not in json.loads((tmp_path / "tuned/config.json").read_text())
    scores += [load(source).score(prompt) for source in (llm.model, tmp_path / "tuned")]
    np.testing.assert_allclose(scores[1:], [scores[0]] * 3, atol=1e-3)


def test_a_lora_of_the_wrong_size_or_place_is_refused():
    model = Decoder(WIDE, rngs=nnx.Rngs(0))
    mlp = model.layers[0].mlp
    mlp.up_proj = nnx.LoRA(64, 2, 7, base_module=mlp.up_proj, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="from 64 to 7 features wraps a matrix from 64 to 64"):
        module_tree.without_lora(model)


@pytest.mark.slow
def test_the_loss_equals_transformers_and_holds_no_logits_for_the_whole_batch():
    want, model = expected("qwen2"), load("qwen2").model
    ids = np.array([want["prompt"], want["prompt"][:50] + [-1] * 250])
    scores = nnx.jit(lambda model: model.score(ids, lens=[300, 50], backend="xla"))(model)
    padded = want["log_probabilities"][:49] + [0] * 250
    np.testing.assert_allclose(scores, [want["log_probabilities"], padded], atol=1e-3)

    config = dataclasses.replace(WIDE, vocab_size=50_000, num_layers=1, windows=())
    model, ids = nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0))), jnp.ones((1, 8192), int)
    gradient = jax.jit(jax.grad(lambda model: model.score(ids, backend="xla", remat=True).sum()))
    temporaries = gradient.lower(model).compile().memory_analysis().temp_size_in_bytes
    assert temporaries < 8192 * 50_000 * 4 / 3


def test_convert_writes_shards_that_equal_transformers_own(run, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_files, "_SHARD_BYTES", 20_000)
    command = ["convert", "--model", FIXTURES / "orbax-v1", "--format", "safetensors"]
    assert run(*command, "--output", tmp_path / "out")[0] == 0

    def read(folder):
        index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        files = {file: safetensors.numpy.load_file(folder / file) for file in index.values()}
        return {name: files[file][name].tobytes() for name, file in index.items()}

    assert read(tmp_path / "out") == read(FIXTURES / "qwen3")
    with pytest.raises(ValueError, match="Transformers knows no such architecture"):
        load(Decoder(WIDE, rngs=nnx.Rngs(0))).save(tmp_path / "own", format="safetensors")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@slow
@needs_devices
def test_the_script_learns_and_resumes_on_another_mesh_as_if_never_stopped(model, tmp_path, capsys):
    (tmp_path / "text").write_text(text := "The cat sat on the mat. " * 30)

    def run(output, *flags):
        common = ["--model", model, "--length=64", "--learning-rate=1e-2", "--attention=adaptive"]
        finetune.main([str(x) for x in (tmp_path / "text", "--output", output, *common, *flags)])
        return [float(x) for x in re.findall(r"held-out .*: (.*)", capsys.readouterr().out)]

    before, after = run(tmp_path / "whole", "--steps=6")
    run(tmp_path / "parts", "--steps=3")
    with pytest.raises(SystemExit):
        run(tmp_path / "parts", "--steps=6", "--rank=2")
    assert "begun with another rank" in capsys.readouterr().err
    run(tmp_path / "parts", "--steps=6", "--tensor-parallel=2")
    whole, parts = (load(tmp_path / x / "step-6").score(text[-64:]) for x in ("whole", "parts"))
    assert after < before - 0.5 and -whole.mean() == pytest.approx(after, abs=1e-3)
    np.testing.assert_allclose(parts, whole, atol=1e-2)


@pytest.mark.in_ci("smollm3")
@slow
@pytest.mark.parametrize(("name", "devices"), [("smollm3", 2), ("current/qwen3-next", 1)])
def test_layers_with_lora_run_as_one_loop_with_the_same_gradients(name, devices):
    model, rngs = load(name, tensor_parallel=devices, dtype="float32").model, nnx.Rngs(0)
    for layer in model.layers:
        owner = getattr(layer, "self_attn", None) or layer.linear_attn
        path = "o_proj" if hasattr(owner, "o_proj") else "out_proj"
        base, start = getattr(owner, path), nnx.initializers.normal(0.1)
        sizes = (base.in_features, 2, base.out_features)
        setattr(owner, path, nnx.LoRA(*sizes, base_module=base, b_initializer=start, rngs=rngs))

    def gradients(remat):
        def loss(model):
            return model.score(np.arange(30)[None], pattern=lcattn.AShape(2, 9), remat=remat).sum()

        return jax.tree.leaves(
            nnx.jit(nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam)))(model)
        )

    traced = jax.make_jaxpr(lambda model: model.score(np.arange(30)[None], remat=True))(model)
    assert [x.params["length"] for x in traced.eqns if x.primitive.name == "scan"] == [2, 1]
    for got, want in zip(gradients(True), gradients(False), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4 * abs(want).max())
