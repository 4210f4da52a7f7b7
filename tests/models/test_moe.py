"""Mixtures of experts, against Transformers' outputs for tiny random checkpoints."""

import dataclasses
import json
import subprocess

import finetune
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from support import (
    FIXTURES,
    PUBLISHED,
    ROOT,
    copy_model,
    edit_json,
    expected,
    greedy,
    load,
    needs_devices,
    needs_published,
    process,
    random_prompt,
    train,
)

import lcattn
from lcattn.checkpoints.checkpoint import Checkpoint
from lcattn.models import Decoder, ModelConfig, saved_config
from lcattn.models.layers import moe
from lcattn.models.layers.grouped_matmul import ExpertTiling, apply_grouped

NAMES = sorted(path.name for path in (FIXTURES / "experts").iterdir())
slow = pytest.mark.slow


def load_tiny(name, **options):
    return load(f"experts/{name}", **{"dtype": "float32"} | options)


def assert_scores(llm, name):
    want = expected(f"experts/{name}")
    np.testing.assert_allclose(llm.score(want["prompt"]), want["log_probabilities"], atol=1e-3)


def read_tensors(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


@pytest.mark.in_ci("-[13]$")
@needs_devices
@pytest.mark.parametrize(
    ("name", "count"),
    [
        pytest.param(name, count, marks=[] if (name, count) == ("deepseek-v3", 2) else slow)
        for name in NAMES
        for count in (1, 2)
    ]
    + [pytest.param(name, 4, marks=[slow, pytest.mark.exhaustive]) for name in NAMES]
    + [pytest.param(name, 3, marks=slow) for name in ("qwen2-moe", "deepseek-v2")],
)
def test_each_family_equals_transformers_in_chunks_and_in_decode(name, count):
    """Three experts split by width on 2 and 4 devices, and eight on 3. The rest split by expert."""
    want = expected(f"experts/{name}")
    llm = load_tiny(name, tensor_parallel=count, prefill_step=256, max_model_len=1024)
    assert_scores(llm, name)
    assert llm.generate(want["prompt"], greedy(12))[0].token_ids == want["greedy"]
    if count == 1:
        whole = jax.jit(lambda model: model.score(np.array([want["prompt"]]), backend="xla"))
        np.testing.assert_allclose(whole(llm.model)[0], want["log_probabilities"], atol=1e-3)
    if count == 1 and not llm.config.weight_formats:
        assert llm.config.num_parameters == sum(x.size for x in jax.tree.leaves(llm.model))


@slow
@needs_published
@needs_devices
@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("name", ["qwen3-moe", "mixtral", "deepseek-v2"])
def test_published_checkpoints_equal_transformers(name, count):
    want, folder = np.load(PUBLISHED / "checkpoints" / f"{name}.npz"), PUBLISHED / "checkpoints"
    step = 128 if count == 2 else 512
    llm = load(folder / name, dtype="float32", tensor_parallel=count, prefill_step=step)
    np.testing.assert_allclose(llm.score(want["ids"].tolist()), want["logprobs"], atol=1e-3)
    assert llm.generate(want["ids"].tolist(), greedy(24))[0].token_ids == want["greedy"].tolist()


@slow
@pytest.mark.parametrize("name", ["deepseek-v3-fp8", "qwen2-moe"])
def test_16_bits_stay_close_to_transformers(name, backend):
    """Rounding changes a few tokens' experts, so most are compared and not all."""
    want = expected(f"experts/{name}")
    llm = load_tiny(name, dtype="bfloat16", backend=backend, max_model_len=1024)
    assert np.median(np.abs(llm.score(want["prompt"]) - want["log_probabilities"])) < 0.05
    scored = llm.generate([want["prompt"], [1, 2]], greedy(3, logprobs=0))[0]
    again = llm.score(want["prompt"] + scored.token_ids)[-3:]
    assert np.median(np.abs(again - scored.logprobs)) < 0.1


@jax.jit(static_argnums=4)
def grouped_and_gradients(weights, x, groups, shares, tiling):
    def run(weights, x):
        return apply_grouped(lambda w, rows: rows @ w + 1, weights, x, groups, shares, tiling)

    out, pull_back = jax.vjp(run, weights, x)
    return out, *pull_back(jnp.ones_like(out))


@given(
    groups=st.lists(st.integers(-1, 5), min_size=40, max_size=40)
    | st.integers(-1, 5).map(lambda group: [group] * 40),
    at_once=st.sampled_from([2, 99]),
)
def test_rows_meet_their_own_groups_however_they_fall(groups, at_once):
    groups, rng = np.int32(groups).reshape(20, 2), np.random.default_rng(0)
    weights, x = rng.normal(size=(5, 4, 4)), rng.normal(size=(20, 4))
    shares = rng.random((20, 2))
    share_of = (groups[..., None] == np.arange(5)) * shares[..., None]
    wanted = (
        np.einsum("nkg,ni,gio->no", share_of, x, weights) + share_of.sum((1, 2))[:, None],
        np.einsum("nkg,ni,o->gio", share_of, x, np.ones(4)),
        np.einsum("nkg,gio->ni", share_of, weights),
    )
    tiling = ExpertTiling.choose(40, 5, 8, at_once, 512)
    found = grouped_and_gradients(weights, x, groups, shares, tiling)
    for got, want in zip(found, wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


@slow
@needs_devices
def test_large_experts_run_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(moe, "_WEIGHTS_AT_ONCE", 1)
    # Another config, so that no program is reused.
    model = load_tiny("deepseek-v3-fp8").model
    config = dataclasses.replace(model.config, max_position=1000)
    nnx.update(other := Decoder(config, rngs=nnx.Rngs(0)), nnx.state(model))
    assert_scores(load(other, tensor_parallel=2), "deepseek-v3-fp8")


@pytest.mark.in_ci("deepseek|gptq")
@slow
@needs_devices
@pytest.mark.parametrize("format", ["orbax", "safetensors"])
@pytest.mark.parametrize("name", ["qwen2-moe", "mixtral-gptq", "deepseek-v3-fp8"])
def test_saved_on_some_devices_and_opened_on_others(name, format, tmp_path):
    load_tiny(name, tensor_parallel=4).save(tmp_path / "saved", format)
    assert_scores(load(tmp_path / "saved"), name)


@pytest.mark.parametrize("name", ["qwen2-moe", "deepseek-v3"])
def test_an_export_has_the_tensors_that_transformers_wrote(name, tmp_path, run):
    source = FIXTURES / "experts" / name
    arguments = ("--model", source, "--output", tmp_path / "saved", "--format", "safetensors")
    assert not run("convert", *arguments)[0]
    want, got = read_tensors(source), read_tensors(tmp_path / "saved")
    assert {key: (x.dtype, x.tobytes()) for key, x in got.items()} == {
        key: (x.dtype, x.tobytes()) for key, x in want.items()
    }


@slow
def test_fp8_while_loading_rounds_the_experts_and_not_the_router():
    plain, rounded = (load_tiny("qwen2-moe", quantization=x) for x in ("auto", "fp8"))
    ours, theirs = (llm.model.layers[0].mlp for llm in (rounded, plain))
    np.testing.assert_array_equal(ours.gate.weight[...], theirs.gate.weight[...])
    up = ours.experts.up_proj
    weights = up.weight[...].astype("float32") * up.scaling.scales[...]
    assert up.weight.dtype == jnp.float8_e4m3fn
    np.testing.assert_allclose(weights, theirs.experts.up_proj.weight[...], rtol=2**-4, atol=1e-4)
    prompt = random_prompt(200)
    assert 0 < np.median(np.abs(rounded.score(prompt) - plain.score(prompt))) < 0.3


@pytest.mark.exhaustive
@slow
@needs_devices
@pytest.mark.parametrize(
    ("name", "count"),
    [("qwen2-moe", 3), pytest.param("deepseek-v3", 2, marks=pytest.mark.exhaustive)],
)
def test_sharded_training_gives_one_devices_model(name, count):
    prompt, after = random_prompt(24), []
    for devices in (1, count):
        llm = load_tiny(name, tensor_parallel=devices, max_model_len=256)
        before = llm.score(prompt)
        train(llm.model, nnx.Param, 4)
        after.append(llm.score(prompt))
    assert after[0].mean() > before.mean() + 0.2
    np.testing.assert_allclose(*after, atol=1e-3)


@slow
@pytest.mark.exhaustive
@needs_devices
def test_lora_trains_around_the_experts_and_is_merged(tmp_path):
    llm, prompt = load_tiny("deepseek-v3", tensor_parallel=2), random_prompt(24)
    before = llm.score(prompt)
    finetune.add_lora(llm.model, 4, nnx.Rngs(0))
    train(llm.model, nnx.LoRAParam, 4)
    llm.save(tmp_path / "tuned", format="safetensors")
    assert llm.score(prompt).mean() > before.mean()
    np.testing.assert_allclose(load(tmp_path / "tuned").score(prompt), llm.score(prompt), atol=1e-3)


@pytest.mark.parametrize("path", ["mlp.gate", "mlp.experts.up_proj", "self_attn.kv_b_proj"])
def test_lora_is_refused_where_it_would_be_passed_over(path):
    config = ModelConfig.from_dict(expected("experts/deepseek-v3", "config.json"))

    def run():
        model = Decoder(config, rngs=nnx.Rngs(0))
        owner, (*parents, name) = model.layers[1], path.split(".")
        for parent in parents:
            owner = getattr(owner, parent)
        base = getattr(owner, name)
        sizes = (base.in_features, 2, base.out_features)
        setattr(owner, name, nnx.LoRA(*sizes, base_module=base, rngs=nnx.Rngs(0)))
        return model(np.ones((1, 4), np.int32), backend="xla")

    with pytest.raises(ValueError, match="is wrapped in LoRA, and cannot be"):
        jax.eval_shape(run)


def open_weights(folder):
    checkpoint = Checkpoint.open(folder).as_stored(progress=False)
    return checkpoint.reader(checkpoint.config, progress=False)


def test_only_the_layers_that_predict_further_tokens_are_passed_over(tmp_path):
    folder = copy_model("experts/deepseek-v3", tmp_path / "model", num_nextn_predict_layers=1)
    extra = {"model.layers.2.eh_proj.weight": np.ones((32, 64), np.float32)}
    safetensors.numpy.save_file(read_tensors(folder) | extra, folder / "model.safetensors")
    open_weights(folder)
    edit_json(folder / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(ValueError, match=r"layers.2.eh_proj.weight is unexpected"):
        open_weights(folder)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("deepseek-v2", {"norm_topk_prob": True}, "norm_topk_prob=True is not supported"),
        ("deepseek-v2", {"topk_method": "noaux_tc"}, "topk_method='noaux_tc'"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ("deepseek-v3", {"moe_layer_freq": 2}, "moe_layer_freq=2"),
        ("deepseek-v3", {"n_group": 5}, "n_group=5 must divide the 12 experts"),
        ("deepseek-v3", {"num_experts_per_tok": 7}, "at most the 6 experts"),
        ("deepseek-v3", {"num_key_value_heads": 2}, "num_key_value_heads=2"),
        (
            "deepseek-v3",
            {"n_routed_experts": 8},
            r"experts.8.* is unexpected|experts.1\d.* is unex",
        ),
        ("qwen2-moe", {"mlp_only_layers": "1"}, "mlp_only_layers='1'"),
        ("mixtral-fused", {"num_local_experts": 4}, r"has shape \[3, .*not \[4, "),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, name, fields, message):
    with pytest.raises(ValueError, match=message):
        open_weights(copy_model(f"experts/{name}", tmp_path / "model", **fields))


def test_each_family_has_its_own_rule_for_windows():
    """The expected values are those of Transformers' config classes."""

    def windows(name):
        fields = {"num_hidden_layers": 5, "max_window_layers": 4, "layer_types": None}
        fields |= {"use_sliding_window": True, "sliding_window": 9}
        return ModelConfig.from_dict(expected(f"experts/{name}", "config.json") | fields).windows

    assert windows("qwen2-moe") == (9, None, 9, None, None)
    assert windows("qwen3-moe-fused") == (9,) * 5


def test_a_config_that_lcattn_wrote_for_such_a_model_opens():
    config = ModelConfig.from_dict(expected("experts/deepseek-v3", "config.json"))
    assert ModelConfig.from_dict(expected("own-config-v1", "experts.json")) == config
    assert ModelConfig.from_dict(json.loads(json.dumps(saved_config.describe(config)))) == config


@pytest.mark.exhaustive
@slow
@pytest.mark.parametrize("inline", [True, False])
def test_a_million_token_config_runs_dual_chunk_with_its_budgets(tmp_path, inline):
    folder = copy_model("experts/qwen3-moe-fused", tmp_path / "model")
    budgets = [{str(n): ["vertical_and_slash", 30 + n, 16, 1] for n in range(4)}] * 2
    chunks = {"chunk_size": 512, "local_size": 64, "original_max_position_embeddings": 512}
    chunks |= {"sparse_attention_enabled": True, "sparse_attention_threshold": 1024}
    if inline:
        chunks["sparse_attention_config"] = budgets
    else:
        (folder / "sparse_attention_config.json").write_text(json.dumps(budgets))
    fields = expected("experts/qwen3-moe-fused", "config.json")
    fields |= {"max_position_embeddings": 4096, "dual_chunk_attention_config": chunks}
    (folder / "config_1m.json").write_text(json.dumps(fields))
    prompt = random_prompt(1280)
    with pytest.raises(ValueError, match="limit of 1,024 tokens"):
        load(folder).score(prompt)

    (folder / "config_1m.json").replace(folder / "config.json")
    llm = load(folder, dtype="float32")
    as_run = [budgets[0] | {"0": ["vertical_and_slash", 130, 16, 1]}] * 2
    options = {"pattern": lcattn.PatternSet(as_run), "dual_chunk": lcattn.DualChunk(512, 64, 512)}
    by_hand = load_tiny("qwen3-moe-fused", **options)
    np.testing.assert_allclose(llm.score(prompt), by_hand.score(prompt), atol=1e-5)
    assert np.abs(llm.score(prompt) - llm.score(prompt, "dense")).max() > 0.1


@needs_published
@pytest.mark.parametrize(
    ("name", "num_parameters"),
    [
        ("DeepSeek-V2", 235_741_434_880),
        ("DeepSeek-V2-Lite", 15_706_484_224),
        ("DeepSeek-V3", 671_026_419_200),
        ("Mixtral-8x7B-v0.1", 46_702_792_704),
        ("Moonlight-16B-A3B-Instruct", 15_960_110_208),
        ("Qwen3-30B-A3B-FP8", 30_532_122_624),
    ],
)
def test_published_configs_have_the_sizes_that_transformers_gives(name, num_parameters):
    config = Checkpoint.open(PUBLISHED / "configs" / "experts" / name).config
    assert config.num_parameters == num_parameters


DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 163840,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


@slow
def test_deepseek_v3_in_fp8_lowers_for_cuda_on_16_devices_and_fits(tmp_path, run):
    code = (
        "import lcattn, support\n"
        f"config = lcattn.models.ModelConfig.from_dict({DEEPSEEK_V3})\n"
        "for step in support.traced(config, 16, 'xla', 2**17, 16384, lcattn.Dense())[:2]:\n"
        "    assert 'f8E4M3FN' in step.lower(lowering_platforms=('cuda',)).as_text()\n"
    )
    variables = {"JAX_NUM_CPU_DEVICES": 16, "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    subprocess.run(**process("-c", code, cache=tmp_path, **variables), check=True)

    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V3))
    options = ("--tensor-parallel", 16, "--memory-gib", 79, "--json")
    report = json.loads(run("inspect", "--model", tmp_path, *options)[1])
    assert report["fits"] and report["cache_bytes_per_token"] == 61 * 576 * 2
    assert 1 < report["weight_bytes"] / (report["parameters"] / 16) < 1.1
