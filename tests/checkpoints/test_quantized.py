"""Quantized checkpoints, against Transformers on the weights that their packers were given."""

import json
import re
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from support import (
    FIXTURES,
    PUBLISHED,
    WIDE,
    edit_json,
    expected,
    greedy,
    load,
    needs_devices,
    needs_published,
    write_lines,
)

import lcattn
from lcattn.attn.parallel.head_split import PADDING
from lcattn.checkpoints import tensors
from lcattn.checkpoints.checkpoint import Checkpoint
from lcattn.models import ModelConfig
from lcattn.models.config import with_quantization
from lcattn.models.quantization import hf_quantization
from lcattn.models.sharding import Groups, Shards

QUANTIZED = FIXTURES / "quantized"
NAMES = sorted(path.name for path in QUANTIZED.iterdir())
UP = "model.layers.0.mlp.up_proj"
slow = pytest.mark.slow


def assert_answers_as(name, llm):
    want = expected(f"quantized/{name}")
    np.testing.assert_allclose(llm.score(want["prompt"]), want["log_probabilities"], atol=1e-3)


def copy(name, tmp_path, **quantization):
    folder = shutil.copytree(QUANTIZED / name, tmp_path / name)
    fields = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=fields | quantization)
    return folder


def all_tensors(folder):
    checkpoint = Checkpoint.open(folder).as_stored(progress=False)
    read = checkpoint.reader(checkpoint.config, progress=False)
    return {name: read(name).tobytes() for name in tensors.layout(checkpoint.config)}


@needs_devices
@pytest.mark.parametrize(
    ("name", "count"),
    [
        pytest.param(name, count, marks=[] if (name, count) == ("gptq-int4-order", 3) else slow)
        for name in NAMES
        for count in (1, 3)
    ]
    + [pytest.param(name, 4, marks=[slow, pytest.mark.exhaustive]) for name in NAMES],
)
def test_each_format_equals_transformers_on_any_devices(name, count):
    """With three or four devices, their shares cut through the groups."""
    assert_answers_as(name, load(QUANTIZED / name, dtype="float32", tensor_parallel=count))


@slow
@needs_published
@needs_devices
@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize(
    "name",
    [
        *("qwen2-awq", "qwen2-ct-fp8-channel", "qwen2-gptq-int8-channel"),
        *("qwen3-ct-w4a16", "qwen3-fp8-block"),
    ],
)
def test_published_checkpoints_equal_transformers(name, count):
    want = np.load(PUBLISHED / "checkpoints" / f"{name}.npz")
    llm = load(PUBLISHED / "checkpoints" / name, dtype="float32", tensor_parallel=count)
    np.testing.assert_allclose(llm.score(want["ids"].tolist()), want["logprobs"], atol=1e-3)


@slow
@needs_devices
@pytest.mark.parametrize("name", ["mixed", "gptq-int4-order", "fp8-block"])
def test_a_quantized_model_is_saved_and_decodes_on_other_devices(name, tmp_path):
    load(QUANTIZED / name, dtype="float32", tensor_parallel=3).save(tmp_path / "saved")
    want, llm = expected(f"quantized/{name}"), load(tmp_path / "saved", deterministic=True)
    assert llm.generate(want["prompt"], greedy(8))[0].token_ids == want["greedy"]
    assert llm.analyze(want["prompt"], "dense").recall.min() == pytest.approx(1)


def test_an_orbax_folder_of_format_version_2_opens():
    llm = load("orbax-v2", dtype="float32")
    assert_answers_as("mixed", llm)
    mlp = llm.model.layers[1].mlp
    assert mlp.up_proj.weight[...].on_device_size_in_bytes() == 96 * 64 // 2


def test_other_spellings_of_a_format_give_the_same_tensors(tmp_path):
    autofp8 = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": []}
    edit_json(copy("fp8-tensor", tmp_path) / "config.json", quantization_config=autofp8)

    config = json.loads((old := copy("gptq-int4", tmp_path) / "config.json").read_text())
    del config["quantization_config"]
    old.write_text(json.dumps(config))
    (old.parent / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')

    # Its list of skipped modules is empty, so only the tensors say which are not quantized.
    config = json.loads((old := copy("mixed", tmp_path, ignore=[]) / "config.json").read_text())
    config["compression_config"] = config.pop("quantization_config")
    old.write_text(json.dumps(config))
    for name in ("fp8-tensor", "gptq-int4", "mixed"):
        assert all_tensors(tmp_path / name) == all_tensors(QUANTIZED / name)


def edit_tensors(folder, change):
    """The library's NumPy reader has no fp8, so this works on each tensor's bytes."""
    path = folder / "model.safetensors"
    found = change(dict(safetensors.deserialize(path.read_bytes())))
    header, start = {}, 0
    for name, x in found.items():
        header[name] = {
            "dtype": x["dtype"],
            "shape": x["shape"],
            "data_offsets": [start, start := start + len(x["data"])],
        }
    text = json.dumps(header).encode()
    path.write_bytes(
        len(text).to_bytes(8, "little") + text + b"".join(x["data"] for x in found.values())
    )


def test_what_changes_no_weight_is_let_through(tmp_path):
    one = {"dtype": "F32", "shape": [], "data": np.float32(2).tobytes()}
    unused = ["q_proj.activation_scale", "q_scale", "k_zero_point", "k_proj.output_scale"]
    mistral = copy("fp8-tensor", tmp_path)
    fields = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    edit_json(mistral / "config.json", quantization_config=fields)
    edit_tensors(
        mistral,
        lambda found: (
            {re.sub("weight_scale$", "weight_scale_inv", name): x for name, x in found.items()}
            | {f"model.layers.0.self_attn.{name}": one for name in unused}
        ),
    )
    copy("fp8-block", tmp_path, invented=None)
    assert hf_quantization.read({"quantization_config": fields | {"scale_fmt": "ue8m0"}})
    copy("mixed", tmp_path, sparsity_config={"format": "dense", "global_sparsity": 0.1})
    for name in ("fp8-tensor", "fp8-block", "mixed"):
        assert all_tensors(tmp_path / name) == all_tensors(QUANTIZED / name)

    tied = copy("awq", tmp_path)
    edit_json(tied / "config.json", tie_word_embeddings=True)
    edit_tensors(
        tied,
        lambda found: (
            {name: x for name, x in found.items() if name != "lm_head.weight"}
            | {f"lm_head.{x}": found[f"{UP}.{x}"] for x in ("qweight", "qzeros", "scales")}
        ),
    )
    assert all_tensors(tied).items() <= all_tensors(QUANTIZED / "awq").items()


def test_overlapping_groups_go_by_name_and_then_by_regex_alphabetically():
    def group(target, size):
        return {
            "targets": [target],
            "weights": {"num_bits": 4, "strategy": "group", "group_size": size},
        }

    groups = [group("Linear", 8), group("re:.*up_proj", 16), group("re:.*mlp", 32), group(UP, 64)]
    fields = {"config_groups": dict(zip("abcd", groups, strict=True)), "format": "pack-quantized"}
    schemes = hf_quantization.read({"quantization_config": fields})
    names = [UP, UP.replace("0", "1"), "model.layers.0.self_attn.o_proj"]
    assert [schemes.scheme_of(name).format.group_size for name in names] == [64, 32, 8]


def test_gptq_version_1_keeps_a_zero_of_zero(tmp_path):
    """GPTQModel takes 0x11111111 from the whole word, so a zero borrows from the next field."""
    path = copy("gptq-int4-order", tmp_path) / "model.safetensors"
    stored = safetensors.numpy.load_file(path)
    stored[f"{UP}.qzeros"] = np.full_like(stored[f"{UP}.qzeros"], 0x76540210 - 0x11111111)
    safetensors.numpy.save_file(stored, path)
    zeros = np.frombuffer(all_tensors(path.parent)[f"{UP}.scaling.zeros"], np.int8).reshape(96, 2)
    assert (zeros[:8, 0] + 8).tolist() == [0, 1, 2, 0, 4, 5, 6, 7]


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'"),
        ("awq", {"version": "gemv"}, "version='gemv'"),
        ("awq", {"group_size": 0}, "group_size=0"),
        ("awq", {"group_size": 16}, r"scales has shape \[3, 64\], not \[6, 64\]|qzeros has shape"),
        ("gptq-int4", {"bits": 3}, "bits=3"),
        ("gptq-int4", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("gptq-int4", {"checkpoint_format": "gptq_v2"}, "qzeros is not centred"),
        ("gptq-int4", {"dynamic": {"+:.*k_proj": {"bits": 8}}}, "quantized differently"),
        ("gptq-int4", {"dynamic": {"-:(": {}}}, "bad pattern"),
        ("gptq-int4-order", {"desc_act": False}, "no activation order, but .*g_idx has one"),
        ("gptq-int4", {"rotation": "hadamard"}, "rotation='hadamard'.* rotates"),
        ("gptq-int4", {"dynamic": {"+:.*": {"adapter": {"rank": 8}}}}, "adapter="),
        ("fp8-block", {"weight_scale_semantics": "inverse"}, "divides by its scales"),
        ("awq", {"backend": "llm-awq"}, "backend='llm-awq'"),
        ("awq", {"invented": 1}, "invented=1.* does not know"),
        ("mixed", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ("mixed", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("mixed", {"ignore": "lm_head"}, "ignore='lm_head'.* a list of names"),
        ("int4-order", {"format": "nvfp4-pack-quantized"}, "format='nvfp4-pack-quantized'"),
    ],
)
def test_other_variants_are_refused_by_name(tmp_path, name, fields, message):
    with pytest.raises(ValueError, match=message):
        all_tensors(copy(name, tmp_path, **fields))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (f"{UP}.bias", np.ones(96, np.float16), "up_proj.bias is unexpected"),
        (f"{UP}.lora", np.ones(1, np.float16), "up_proj.lora is unexpected"),
        (f"{UP}.g_idx", np.full(64, 2, np.int32), "holds 2 to 2, and there are 2 groups"),
        ("model.layers.0.self_attn.k_proj.g_idx", np.zeros(64, np.int32), "different activation"),
    ],
)
def test_tensors_that_would_be_misread_are_refused(tmp_path, name, value, message):
    path = copy("gptq-int4-order", tmp_path) / "model.safetensors"
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | {name: value}, path)
    with pytest.raises(ValueError, match=message):
        all_tensors(path.parent)


@given(
    st.integers(1, 4), st.integers(1, 300), st.integers(1, 130), st.sampled_from(["mlp", "heads"])
)
def test_every_column_on_every_device_gets_its_own_group(count, mlp_size, size, axis):
    shards = Shards(ModelConfig(**vars(WIDE) | {"mlp_size": mlp_size}), count)
    columns, groups = shards.sources(axis), shards.sources(Groups(axis, size))
    by_column = np.repeat(groups, columns.shape[1] // groups.shape[1], axis=1)
    assert (by_column == columns // size)[columns != PADDING].all()


@given(st.integers(0, 2**32 - 1), st.floats(-20, 20))
def test_fp8_keeps_each_weight_to_its_last_bit(seed, log_size):
    weight = np.random.default_rng(seed).normal(size=(64, 64)).astype(np.float32) * 10**log_size
    weight[0] = 0
    read = tensors.quantized(lambda _: weight, WIDE, with_quantization(WIDE, "fp8"))
    quantized, scales = read(f"{UP}.weight"), read(f"{UP}.scaling.scales")
    assert quantized.dtype == jnp.float8_e4m3fn
    # Three bits of mantissa, and subnormals 2 ** -9 apart, on a grid whose top is the row's peak.
    allowed = np.maximum(abs(weight) / 16, abs(weight).max(1, keepdims=True) / 448 / 2**10)
    assert (abs(quantized.astype(np.float32) * scales - weight) <= 1.001 * allowed).all()


def test_quantizing_a_checkpoint_or_a_loaded_model_is_the_same(run, tmp_path):
    arguments = ["--model", FIXTURES / "qwen2", "--quantization", "fp8"]
    assert run("convert", *arguments, "--output", tmp_path / "fp8")[0] == 0
    read = tensors.reader(load(load("qwen2").model, quantization="fp8").model)
    converted = all_tensors(tmp_path / "fp8")
    assert f"{UP}.scaling.scales" in converted
    assert converted == {name: read(name).tobytes() for name in converted}
    with pytest.raises(ValueError, match="these are int4 in groups of 32"):
        load(QUANTIZED / "awq", quantization="fp8")
    with pytest.raises(ValueError, match="quantization='awq' must be 'auto' or 'fp8'"):
        load("qwen2", quantization="awq")


def test_quantizing_while_loading_leaves_q_k_and_v_as_they_are():
    exact, rounded = (load("qwen2", quantization=x).model.layers[0] for x in ("auto", "fp8"))
    assert rounded.self_attn.o_proj.weight.dtype == jnp.float8_e4m3fn
    np.testing.assert_array_equal(*(x.self_attn.qkv_proj.weight[...] for x in (exact, rounded)))


def test_a_batch_does_not_resume_with_other_quantization(tmp_path):
    batch = FIXTURES / "batch-v1"
    output = shutil.copy(batch / "out.jsonl", tmp_path)
    source = write_lines(tmp_path / "in", (batch / "in.jsonl").read_text().splitlines())
    with pytest.raises(ValueError, match="quantization was None, and now it is fp8"):
        lcattn.run_batch(source, output, FIXTURES / "qwen3", backend="xla", quantization="fp8")


@needs_published
@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("Qwen2.5-7B-Instruct-FP8-dynamic.COMPOSITE", 8),
        ("Qwen2.5-7B-Instruct-GPTQ-Int4.COMPOSITE", 4.25),
        ("Qwen2.5-7B-Instruct-w4a16.COMPOSITE", 4.25),
    ],
)
def test_inspect_counts_quantized_weights(run, name, bits):
    report = json.loads(
        run("inspect", "--model", PUBLISHED / "configs/quantized" / name, "--json")[1]
    )
    embeddings = 2 * 152064 * 3584
    want = 2 * embeddings + (report["parameters"] - embeddings) * bits / 8
    assert report["weight_bytes"] == pytest.approx(want, rel=0.002)
