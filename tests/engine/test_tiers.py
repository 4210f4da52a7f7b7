"""Reading a document once: across questions, turns, tiers and processes."""

import dataclasses
import json
import shutil
import subprocess

import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from support import FIXTURES, WIDE, copy_model, greedy, load, process, random_prompt, with_pages

import lcattn
from lcattn.engine.cache.disk import FOLDER
from lcattn.engine.cache.identity import identity
from lcattn.engine.cache.tiers import Key
from lcattn.engine.memory import sizing

SLOW = [pytest.mark.slow]
EXHAUSTIVE = [pytest.mark.slow, pytest.mark.exhaustive]
PROMPT = random_prompt(600)
KINDS = {
    "dense": ("qwen3", {}),
    "sparse": ("qwen3", {"pattern": "vertical-slash:30,50", "prefill_step": 256}),
    "windowed": ("qwen2-window", {}),
    "fp8": ("qwen3", {"kv_cache_dtype": "fp8", "dtype": "bfloat16"}),
    "latent": ("experts/deepseek-v3", {}),
    "hybrid": ("current/qwen3_5", {}),
    "qwen4": ("current/qwen4-moe", {}),
}
LAYOUTS = {"1": {}, "tensor": {"tensor_parallel": 2}, "context": {"context_parallel": 2}}


def long_model(name, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["max_position_embeddings"] = 8192
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def ask(llm, prompt=PROMPT):
    (result,) = llm.generate(prompt, greedy(4, logprobs=3, ignore_eos=True))
    llm._engine.tiers.wait_for_writes()
    return result


def bits(result):
    return [result.token_ids, result.logprobs, result.density]


@pytest.mark.slow
def test_three_documents_stay_on_the_device(tmp_path):
    llm = load(long_model("qwen3", tmp_path), host_cache_gib=0)
    documents = [random_prompt(4534, seed) for seed in range(3)]
    for question in range(2):
        cached = [llm.generate([*x, question], greedy(1))[0].cached_tokens for x in documents]
        assert cached == [4352 * question] * 3
    size = llm._engine.memory.num_pages
    llm.generate([random_prompt(600, seed) for seed in range(9, 13)], greedy(1))
    assert llm._engine.memory.num_pages == size
    llm.clear_cache()
    assert llm.generate(documents[0][:600], greedy(1))[0].cached_tokens == 0


@pytest.mark.slow
def test_the_cache_leaves_room_and_the_host_takes_the_rest(tmp_path, monkeypatch):
    llm = load(long_model("qwen3", tmp_path))
    before, documents = llm._engine.memory, [random_prompt(4534, seed) for seed in range(3)]
    monkeypatch.setattr(sizing, "_KEPT_SHARE_OF_HOST", 0)
    cold, warm = ([ask(llm, x) for x in documents] for _ in range(2))
    assert llm._engine.memory == before and llm._engine.tiers.hit_tokens["host"] > 9000
    assert [x.cached_tokens for x in warm] == [4352] * 3
    assert list(map(bits, warm)) == list(map(bits, cold))
    llm.clear_cache()
    assert ask(llm, documents[0]).cached_tokens == 0


@pytest.mark.parametrize(
    ("name", "options", "cached"),
    [
        ("qwen3", {}, 768),
        pytest.param("current/qwen3_5", {}, 768, marks=SLOW),
        pytest.param("current/qwen4-moe", {}, 768, marks=EXHAUSTIVE),
        pytest.param("qwen2-window", {}, 768, marks=EXHAUSTIVE),
        pytest.param("current/qwen3_5", {"context_parallel": 2}, 768, marks=EXHAUSTIVE),
        pytest.param("qwen3", {"pattern": "sliding-window:100,4"}, 768, marks=EXHAUSTIVE),
        pytest.param("qwen3", {"dual_chunk": "400,60,950"}, 768, marks=EXHAUSTIVE),
        pytest.param("qwen3", {"dual_chunk": "400,60,500"}, 0, marks=EXHAUSTIVE),
        pytest.param("qwen3", {"deterministic": True}, 256, marks=EXHAUSTIVE),
    ],
    ids=str,
)
def test_the_next_turn_reuses_the_answer_and_gives_the_cold_result(tmp_path, name, options, cached):
    llm, prompt = load(long_model(name, tmp_path), dtype="float32", **options), random_prompt(300)
    params = lcattn.SamplingParams(max_tokens=600, temperature=1, seed=0, ignore_eos=True)
    prompt += [*llm.generate(prompt, params)[0].token_ids, 1, 2, 3]
    warm, _, cold = ask(llm, prompt), llm.clear_cache(), ask(llm, prompt)
    assert (warm.cached_tokens, cold.cached_tokens) == (cached, 0)
    assert warm.token_ids == cold.token_ids
    tolerance = 0 if "deterministic" in options else 1e-4
    np.testing.assert_allclose(warm.logprobs, cold.logprobs, atol=tolerance, rtol=0)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_appended_prompt_gives_the_cold_result_under_vertical_slash(tmp_path):
    llm = load(long_model("qwen3", tmp_path), pattern="vertical-slash:30,50")
    ask(llm, (text := random_prompt(1700))[:1400])
    warm, _, cold = ask(llm, text), llm.clear_cache(), ask(llm, text)
    assert (warm.cached_tokens, cold.cached_tokens) == (1024, 0)
    np.testing.assert_allclose(warm.logprobs, cold.logprobs, atol=1e-5, rtol=0)


def cases():
    marks = {("dense", "1"): [], ("qwen4", "tensor"): SLOW, ("fp8", "context"): SLOW}
    for kind in KINDS:
        for layout in LAYOUTS:
            yield pytest.param(kind, layout, marks=marks.get((kind, layout), EXHAUSTIVE))


@pytest.mark.parametrize(("kind", "layout"), list(cases()))
@pytest.mark.usefixtures("short_documents")
def test_the_disk_gives_the_bits_of_the_devices_cache(tmp_path, kind, layout):
    name, options = KINDS[kind]
    options = options | LAYOUTS[layout] | {"cache_dir": tmp_path, "host_cache_gib": 0}
    llm = load(long_model(name, tmp_path), **options)
    ask(llm, prompt := random_prompt(900))
    want = ask(llm, prompt)
    llm._engine.resize(llm._engine.memory, keep=False)  # The cache is all zeros again.
    found = ask(llm, prompt)
    assert bits(found) == bits(want)
    assert found.cached_tokens == want.cached_tokens == llm._engine.tiers.hit_tokens["disk"] == 768


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_the_kernels_read_pages_from_the_host_and_the_disk(kernels, kv_cache_dtype, tmp_path):
    config = dataclasses.replace(WIDE, dtype="bfloat16", max_position=16384)
    options = {"backend": kernels, "kv_cache_dtype": kv_cache_dtype, "cache_dir": tmp_path}
    llm = load(lcattn.models.Decoder(config, rngs=nnx.Rngs(0)), **options)
    want = ask(llm, prompt := random_prompt(9000))
    for tier in ("host", "disk"):
        llm._engine.resize(llm._engine.memory, keep=False)
        assert bits(ask(llm, prompt)) == bits(want) and llm._engine.tiers.hit_tokens[tier] == 8960
        llm.clear_cache()


ANOTHER_PROCESS = """
import json, sys, lcattn
folder, options, prompt = json.load(sys.stdin)
llm = lcattn.LLM(folder, progress=False, backend="xla", **options)
if sys.argv[1:]:
    llm = lcattn.LLM(llm.model, progress=False, backend="xla", **options)
params = lcattn.SamplingParams(max_tokens=4, temperature=0, logprobs=3, ignore_eos=True)
for _ in range(2):
    (x,) = llm.generate(prompt, params)
    print(json.dumps([x.cached_tokens, x.token_ids, x.logprobs, x.density]))
"""


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "devices", "in_memory"),
    [(kind, *layout) for kind in KINDS for layout in ((1, False), (2, False), (1, True))],
)
def test_a_new_process_gives_the_same_bits(tmp_path, kind, devices, in_memory):
    name, options = KINDS[kind]
    options = options | {"cache_dir": str(tmp_path / "kv"), "tensor_parallel": devices}
    job = json.dumps([str(long_model(name, tmp_path)), options, random_prompt(2400)])
    script = process(
        "-c", ANOTHER_PROCESS, *["1"] * in_memory, cache=tmp_path, JAX_NUM_CPU_DEVICES=2
    )

    def run():
        done = subprocess.run(**script, input=job, capture_output=True)
        assert done.returncode == 0, done.stderr
        return list(map(json.loads, done.stdout.splitlines()))

    (cold, from_device), (from_disk, _) = run(), run()
    assert from_disk == from_device and (cold[0], from_disk[0]) == (0, 2304)


def test_a_folder_of_version_1_is_read(tmp_path):
    shutil.copytree(FIXTURES / "kv-v1", tmp_path / "kv")
    llm = load("qwen3", cache_dir=tmp_path / "kv", dtype="float16")
    prompt = [n * n % 61 for n in range(300)]
    found, _, _ = ask(llm, prompt), shutil.rmtree(tmp_path / "kv"), llm.clear_cache()
    cold = ask(llm, prompt)
    assert (found.cached_tokens, cold.cached_tokens) == (256, 0)
    np.testing.assert_allclose(found.logprobs, cold.logprobs, atol=0.01)


def finds_the_first_page(llm, namespace=b""):
    (request,) = llm._engine.processor.to_generate(np.int32(PROMPT), None, namespace=namespace)
    return llm._engine.tiers.has_on_disk(Key(0, request.plan.page_hashes[0]))


@pytest.mark.slow
@pytest.mark.usefixtures("short_documents")
def test_a_page_is_found_only_under_the_same_weights_and_settings(tmp_path):
    ask(llm := load("qwen3", cache_dir=tmp_path))
    assert finds_the_first_page(llm) and not finds_the_first_page(llm, b"another client")
    folder = copy_model("qwen3", tmp_path / "moved")
    for options in ({}, {"prefill_step": 256}, {"data_parallel": 2}, {"context_parallel": 2}):
        assert finds_the_first_page(load(folder, cache_dir=tmp_path, **options)), options
    for options in (
        {"dtype": "bfloat16"},
        {"quantization": "fp8"},
        {"kv_cache_dtype": "fp8"},
        {"dual_chunk": "400,60"},
        {"pattern": "sliding-window:100"},
        {"deterministic": True},
        {"tensor_parallel": 2},
    ):
        assert not finds_the_first_page(load(folder, cache_dir=tmp_path, **options)), options

    tensors = safetensors.numpy.load_file(path := max(folder.glob("*.safetensors")))
    tensors[max(tensors)].flat[3] += 1
    safetensors.numpy.save_file(tensors, path)
    assert not finds_the_first_page(load(folder, cache_dir=tmp_path))


@pytest.mark.usefixtures("short_documents")
def test_weights_that_change_in_memory_get_pages_of_their_own(tmp_path):
    ask(llm := load("qwen3", cache_dir=tmp_path))
    weight = llm.model.layers[0].mlp.down_proj.weight
    cached = []
    for factor in (-1, 2, 0.5):
        weight[...] = factor * weight[...]
        cached.append(ask(llm).cached_tokens)
    assert cached == [0, 0, 512]


@pytest.mark.slow
@pytest.mark.usefixtures("short_documents")
def test_an_n_gram_table_in_memory_is_part_of_the_model(tmp_path):
    model = load("current/qwen4-moe").model
    ask(load(model, cache_dir=tmp_path))
    assert finds_the_first_page(load(model, cache_dir=tmp_path))
    tensors = model.ngram_tables[0].tensors
    tensors[max(tensors)] = -tensors[max(tensors)]
    assert not finds_the_first_page(load(model, cache_dir=tmp_path))


@pytest.mark.usefixtures("short_documents")
def test_a_users_code_is_never_trusted_to_be_the_same(tmp_path):
    class Doubled(nnx.Module):
        def __init__(self, inner):
            self.inner = inner

        def __call__(self, *arguments):
            return 2 * self.inner(*arguments)

    class Near(lcattn.Pattern):
        def keys(self, grid):
            return [lcattn.Band(farthest=100)]

    llm = load("qwen3", cache_dir=tmp_path)
    with pytest.warns(UserWarning, match="no pages under a pattern of your own"):
        llm.generate(PROMPT[:300], greedy(1), Near())
    llm.clear_cache()
    assert not list((tmp_path / FOLDER).glob("*.kv"))
    llm.model.layers[0].mlp = Doubled(llm.model.layers[0].mlp)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"Doubled at layers\.0\.mlp.*leave it out"):
            ask(llm)


@pytest.mark.usefixtures("short_documents")
def test_a_damaged_page_costs_a_recomputation_and_one_warning(tmp_path):
    want = ask(llm := load("qwen3", cache_dir=tmp_path))
    llm.clear_cache()
    for path in (tmp_path / FOLDER).glob("*.kv"):
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.warns(UserWarning, match="damaged.*computed again") as caught:
        found = ask(llm)
    assert (len(caught), found.cached_tokens, bits(found)) == (1, 0, bits(want))
    llm.clear_cache()
    assert ask(llm).cached_tokens == 512


@pytest.mark.slow
def test_a_cache_that_is_made_again_leaves_its_documents_on_the_host(tmp_path):
    want = ask(llm := load(long_model("qwen3", tmp_path)), prompt := random_prompt(2400))
    with_pages(llm, 10)
    found = ask(llm, prompt)
    assert (found.cached_tokens, bits(found)) == (2304, bits(want))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host_cache_gib": -1}, "host_cache_gib=-1 must be a finite number, 0 or more"),
        ({"cache_dir_gib": 1}, "needs a folder; set cache_dir"),
        ({"cache_dir": "kv", "cache_dir_gib": 0}, "cache_dir_gib=0 must be .* above 0"),
        ({"cache_dir": "s3://bucket/kv"}, "only local paths"),
        ({"cache_dir": True}, "must be a path"),
        ({"cache_dir": __file__}, "cannot make the folder .*give another cache_dir"),
    ],
)
def test_a_wrong_setting_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        load("qwen3", **options)


@pytest.mark.parametrize("name", ["qwen3", "experts/deepseek-v3", "current/qwen4-moe"])
def test_two_models_with_the_same_weights_share_a_folder(name):
    models = [load(name).model for _ in range(2)]
    first, second = (identity(model, load(model)._engine.config, None) for model in models)
    assert first == second
