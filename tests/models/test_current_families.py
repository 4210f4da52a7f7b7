"""Hybrids, current Mistrals and the text models of multimodal ones, against Transformers."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from support import (
    FIXTURES,
    HAS_KERNELS,
    PUBLISHED,
    copy_model,
    edit_json,
    expected,
    greedy,
    load,
    needs_devices,
    needs_published,
    random_prompt,
    shared_llm,
    tokens,
    train,
)

from lcattn.checkpoints.checkpoint import Checkpoint
from lcattn.models import Decoder, ModelConfig

slow = pytest.mark.slow
NAMES = sorted(path.name for path in (FIXTURES / "current").iterdir())
QUICK = ("qwen3_5", "ministral3")


def assert_as_transformers(llm, name, *, generates=True):
    want = expected(f"current/{name}")
    np.testing.assert_allclose(llm.score(want["prompt"]), want["log_probabilities"], atol=3e-4)
    if generates:
        assert tokens(llm.generate(want["prompt"], greedy(12, ignore_eos=True))) == [want["greedy"]]


def wide(name, **options):
    return shared_llm(f"current/{name}", dtype="float32", **options)


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=slow) for x in NAMES])
def test_answers_are_those_of_transformers(name):
    llm = wide(name)
    assert_as_transformers(
        llm, name, generates=name in (*QUICK, "qwen3-next", "mistral4-fused-static")
    )
    if not llm.config.weight_formats:
        assert llm.config.num_parameters == sum(x.size for x in jax.tree.leaves(llm.model))


@slow
@needs_devices
@pytest.mark.in_ci("next-4|moe-2-2")
@pytest.mark.parametrize(
    ("name", "tensor", "context"),
    [
        ("qwen3-next", 4, 1),
        ("qwen3_5", 2, 2),
        ("qwen3_5", 3, 1),
        ("qwen4-moe", 2, 2),
        ("qwen3_5-gptq", 2, 1),
        ("qwen3_5-moe-text-fp8", 4, 1),
        ("mistral4-fused-static", 2, 2),
    ],
)
def test_on_several_devices_in_steps_that_cut_chunks(name, tensor, context):
    options = {"tensor_parallel": tensor, "context_parallel": context, "prefill_step": 99}
    assert_as_transformers(load(wide(name).model, **options), name)


@slow
@pytest.mark.exhaustive
@needs_published
@pytest.mark.parametrize("devices", [1, 2, 4])
@pytest.mark.parametrize("name", ["qwen3-next", "qwen3_5", "ministral3", "qwen4", "qwen4-exp"])
def test_checkpoints_with_the_hubs_names(name, devices):
    want, folder = np.load(PUBLISHED / f"checkpoints/{name}.npz"), PUBLISHED / "checkpoints" / name
    llm = load(folder, dtype="float32", tensor_parallel=devices, prefill_step=99)
    np.testing.assert_allclose(llm.score(want["ids"]), want["logprobs"], atol=1e-3)
    assert tokens(llm.generate(want["ids"], greedy(24, ignore_eos=True))) == [
        want["greedy"].tolist()
    ]


@slow
@pytest.mark.parametrize("name", QUICK)
def test_each_packed_sequence_starts_afresh(name):
    want = expected(f"current/{name}")
    ids, segments = (
        np.array([want["prompt"][:70] + want["prompt"]]),
        np.array([[0] * 70 + [1] * 300]),
    )
    got = nnx.jit(lambda x: x.score(ids, segment_ids=segments, backend="xla"))(wide(name).model)
    np.testing.assert_allclose(got[0, 70:], want["log_probabilities"], atol=3e-4)


@pytest.mark.exhaustive
@slow
@needs_devices
@pytest.mark.parametrize("devices", [2, 4])
def test_a_hybrid_trains_alike_on_several_devices(devices):
    llms = [load("current/qwen3_5", dtype="float32", tensor_parallel=n) for n in (1, devices)]
    want = expected("current/qwen3_5")
    for llm in llms:
        train(llm.model, nnx.Param, 3)
    one, several = (llm.score(want["prompt"]) for llm in llms)
    np.testing.assert_allclose(several, one, atol=2e-3)
    assert np.abs(one - want["log_probabilities"]).max() > 0.05


@slow
@pytest.mark.parametrize("name", [*QUICK, "qwen4-moe"])
def test_a_model_built_in_python_is_saved(name, tmp_path):
    built = Decoder(wide(name).config, rngs=nnx.Rngs(0))
    nnx.update(built, nnx.state(wide(name).model))
    built.ngram_tables = wide(name).model.ngram_tables
    load(built).save(tmp_path / "built")
    assert json.loads((tmp_path / "built/lcattn.json").read_text())["version"] == 3
    assert_as_transformers(load(tmp_path / "built"), name, generates=False)


@pytest.mark.parametrize("name", ["qwen3_5", "mistral3", "qwen2_5-vl", "qwen4-moe"])
def test_an_export_has_every_tensor_under_its_own_name(run, name, tmp_path):
    folder = copy_model(f"current/{name}", tmp_path / "model")
    stored = safetensors.numpy.load_file(folder / "model.safetensors")
    stored["mtp.fc.weight"] = np.ones((2, 2), np.float32)
    safetensors.numpy.save_file(stored, folder / "model.safetensors")
    assert (
        run("convert", "--model", folder, "--format=safetensors", "--output", tmp_path / "out")[0]
        == 0
    )
    written = safetensors.numpy.load_file(tmp_path / "out/model.safetensors")
    assert written.keys() == stored.keys()
    assert all(np.array_equal(np.float32(written[key]), np.float32(x)) for key, x in stored.items())


@slow
def test_a_wrapper_goes_through_orbax_and_peft(tmp_path):
    (llm := load("current/qwen3_5", dtype="float32")).save(tmp_path / "orbax")
    assert_as_transformers(saved := load(tmp_path / "orbax"), "qwen3_5", generates=False)
    with pytest.raises(ValueError, match="export from the original"):
        saved.save(tmp_path / "lossy", "safetensors")
    mixer, normal = llm.model.layers[0].linear_attn, nnx.initializers.normal(0.3)
    sizes = (32, 2, mixer.in_proj_qkv.out_features)
    mixer.in_proj_qkv = nnx.LoRA(
        *sizes, base_module=mixer.in_proj_qkv, b_initializer=normal, rngs=nnx.Rngs(0)
    )
    llm.save(tmp_path / "adapter", "peft")
    names = safetensors.numpy.load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert all(x.startswith("base_model.model.model.language_model.layers.0.") for x in names)
    got = load(tmp_path / "adapter", dtype="float32").score(prompt := list(range(40)))
    np.testing.assert_allclose(got, llm.score(prompt), atol=1e-4)
    assert np.abs(got - saved.score(prompt)).max() > 0.01


@slow
def test_analysis_and_the_fp8_cache_pass_over_recurrent_layers():
    llm, want = wide("qwen3_5"), expected("current/qwen3_5")
    analysis = llm.analyze(want["prompt"], "a-shape:4,400")
    assert analysis.layers == [1] and analysis.recall.shape == (1, 4)
    with pytest.raises(ValueError, match=r"layer=0 is recurrent.*\[1\]"):
        llm.qkv(want["prompt"], layer=0)
    got = load(llm.model, kv_cache_dtype="fp8").score(want["prompt"])
    assert 1e-4 < np.abs(got - want["log_probabilities"]).mean() < 0.05


def test_mistral_4_follows_its_params_json(tmp_path):
    folder = copy_model("current/mistral4-fused-static", tmp_path / "model")
    before = Checkpoint.open(folder).config
    assert before.latent.score_gain == pytest.approx((1 + 0.1 * np.log(64)) ** 2)
    edit_json(folder / "params.json", yarn={"apply_scale": False})
    after = Checkpoint.open(folder).config
    assert (after.latent.score_gain, after.rope) == (1, before.rope)


@pytest.mark.parametrize(
    ("outer", "inner", "message"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, {}, "move it into that section"),
        ({"architectures": ["Qwen3_5ForSequenceClassification"]}, {}, "is not supported"),
        ({}, {"output_gate_type": "sigmoid"}, "output_gate_type='sigmoid'"),
        ({}, {"layer_types": ["linear_attention"] * 2}, "at least one"),
        ({}, {"linear_num_value_heads": 5}, "must be a multiple"),
    ],
)
def test_a_config_that_means_something_else_is_refused(outer, inner, message):
    config = expected("current/qwen3_5", "config.json")
    with pytest.raises(ValueError, match=message):
        ModelConfig.from_dict(config | outer | {"text_config": config["text_config"] | inner})


@slow
@needs_published
@pytest.mark.parametrize(
    ("name", "billions", "state_mib"),
    [  # Their names count a vision tower and a prediction head too.
        ("Qwen3-Next-80B-A3B-Thinking", 80, 72),
        ("Qwen3.5-27B", 27, 144),
        ("Qwen3.6-35B-A3B", 35, 60),
        ("Qwen3.8-2.4T-A95B", 2400, 552),
        ("Qwen3.8-Flash-Next", 125, 108),
        ("Devstral-2-123B-Instruct", 123, 0),
        ("Devstral-Small-2-24B-Instruct", 24, 0),
    ],
)
def test_inspect_reads_the_real_configs(run, name, billions, state_mib):
    report = json.loads(
        run("inspect", "--model", PUBLISHED / "configs/current" / name, "--json")[1]
    )
    assert report["parameters"] == pytest.approx(billions * 1e9, rel=0.02)
    assert state_mib <= report["state_bytes_per_sequence"] / 2**20 <= 1.03 * state_mib


def test_experts_are_exported_as_stacks_where_transformers_reads_no_other_form(run, tmp_path):
    folder = FIXTURES / "current/qwen3-vl-moe"
    assert run("convert", "--model", folder, "--format=safetensors", "--output", tmp_path)[0] == 0
    stored, written = (
        safetensors.numpy.load_file(x / "model.safetensors") for x in (folder, tmp_path)
    )
    assert written.keys() == stored.keys()
    assert all(np.array_equal(written[x], stored[x].mT) for x in stored if ".experts." in x)


@slow
def test_qwen4_trains_through_its_selection_and_table():
    llm, want = load("current/qwen4-moe", dtype="float32"), expected("current/qwen4-moe")
    ids = np.array([want["prompt"][:80]])

    def loss(model):
        return -model.score(ids, backend="xla", remat=True).sum()

    value, gradients = nnx.jit(nnx.value_and_grad(loss))(llm.model)
    assert value == pytest.approx(-sum(want["log_probabilities"][:79]), abs=2e-3)
    for path, x in nnx.to_flat_state(gradients):
        assert np.isfinite(x[...]).all() and x[...].any() == ("indexer" not in path), path
    assert isinstance(list(llm.model.ngram_tables[0].tensors.values())[-1].rows, np.memmap)


def test_qwen4_takes_no_other_choice_of_keys():
    for options, message in (
        ({"pattern": "adaptive"}, "picks its keys"),
        ({"dual_chunk": "64,8"}, "true positions"),
    ):
        with pytest.raises(ValueError, match=message):
            load("current/qwen4", **options)


@slow
@pytest.mark.exhaustive
def test_the_engine_gives_xlas_answers_through_the_hybrid_kernels(any_kernels, recwarn):
    config = expected("current/qwen4", "config.json")
    config = config.get("text_config", config) | {
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "indexer_head_dim"], 64),
        **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 1),
        **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128},
        **{"indexer_n_heads": 2, "indexer_compress_ratio": 4, "dtype": "float16"},
        "indexer_budget": 2048,  # All blocks are kept, so no rounding changes the choice.
    }
    model = Decoder(ModelConfig.from_dict(config), rngs=nnx.Rngs(0))
    prompt = random_prompt(700 if HAS_KERNELS else 9)
    llm = load(model, backend=any_kernels, max_model_len=1024 if HAS_KERNELS else 256)
    (result,) = llm.generate(prompt, greedy(8 if HAS_KERNELS else 2, logprobs=0))
    prompt, got = prompt + result.token_ids, result.logprobs
    assert not [x for x in recwarn if "XLA" in str(x.message)]
    want = load(model).score(prompt)[-len(got) :]
    np.testing.assert_allclose(got, want, atol=0.02)


def test_a_long_steps_ngram_rows_are_those_of_its_tokens_alone():
    (table,) = shared_llm("current/qwen4-moe").model.ngram_tables
    windows = np.random.default_rng(0).integers(60, size=(128, 256, table.config.size))
    np.testing.assert_array_equal(table.rows(windows), list(map(table.rows, windows)))
