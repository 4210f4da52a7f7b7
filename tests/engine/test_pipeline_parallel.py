"""A model's layers split among stages, on simulated devices."""

import functools
import itertools
import json

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AbstractMesh, AxisType
from support import (
    assert_no_page_leaks,
    expected,
    greedy,
    load,
    needs_devices,
    random_prompt,
    tokens,
    traced_on,
    with_pages,
)

import lcattn
from lcattn.engine.runner.model_runner import ModelRunner
from lcattn.engine.runner.pending import PendingOutput
from lcattn.models import Decoder, ModelConfig
from lcattn.models.sharding import Shards
from lcattn.models.stages import balanced

pytestmark = needs_devices
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
DOCUMENT = random_prompt(600)
PROMPTS = [[*DOCUMENT, 1, 2], [*DOCUMENT, 3], random_prompt(9, 1)]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=8), st.integers(1, 8))
def test_no_other_split_has_a_smaller_largest_stage(sizes, count):
    count = min(count, len(sizes))
    runs = balanced(sizes, count)
    assert len(runs) == count and all(runs) and [*itertools.chain(*runs)] == [*range(len(sizes))]
    best = min(
        max(map(sum, np.split(sizes, cuts)))
        for cuts in itertools.combinations(range(1, len(sizes)), count - 1)
    )
    assert max(sum(sizes[n] for n in run) for run in runs) == best


def deeper_hybrid():
    fields = expected("current/qwen3-next", "config.json")
    kinds = ["linear_attention", "full_attention"] * 2 + ["linear_attention"]
    config = ModelConfig.from_dict(fields | {"num_hidden_layers": 5, "layer_types": kinds})
    return Decoder(config.with_dtype("float32"), rngs=nnx.Rngs(0))


def deepseek_in_awq():
    fields = expected("experts/deepseek-v3", "config.json") | {
        **{"num_hidden_layers": 3, "hidden_size": 64, "intermediate_size": 64, "v_head_dim": 16},
        **{"moe_intermediate_size": 64, "kv_lora_rank": 32, "q_lora_rank": 32},
        "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32},
    }
    model = Decoder(ModelConfig.from_dict(fields).with_dtype("float32"), rngs=nnx.Rngs(0))
    assert model.config.latent and model.config.experts and model.config.weight_formats
    return model


BUILT = {"hybrid": deeper_hybrid, "deepseek-awq": deepseek_in_awq}


def answers(llm):
    sampled = lcattn.SamplingParams(max_tokens=7, temperature=1, seed=3, n=2, logprobs=0)
    results = llm.generate(PROMPTS, [greedy(9, logprobs=0, presence_penalty=1), sampled, sampled])
    return [sample for result in results for sample in result.samples]


def assert_same(got, want):
    assert tokens(got) == tokens(want)
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)
        assert (ours.cached_tokens, ours.density) == (
            theirs.cached_tokens,
            pytest.approx(theirs.density),
        )


@pytest.mark.in_ci("^qwen3-2-1")
@pytest.mark.parametrize(
    ("name", "stages", "tensor", "options"),
    [
        slow("qwen3", 2, 1, {}),
        slow("qwen3", 2, 2, {"kv_cache_dtype": "fp8", "pattern": "block-sparse:3,64"}),
        slow("qwen2", 2, 1, {"context_parallel": 2, "data_parallel": 2, "deterministic": True}),
        slow("hybrid", 3, 1, {"speculation": "lookup"}),
        slow("hybrid", 3, 2, {}),
        slow("deepseek-awq", 2, 2, {}),
        slow("deepseek-awq", 3, 1, {}),
        slow("current/qwen4-exp-text-fused-fp8", 2, 1, {"dtype": "float32"}),
        slow("current/qwen3_5-text-awq", 2, 1, {"dtype": "float32"}),
        slow("experts/deepseek-v3-fp8", 2, 2, {"dtype": "float32"}),
    ],
)
def test_stages_answer_as_one_device(name, stages, tensor, options):
    name = BUILT[name]() if name in BUILT else name
    options = options | {"prefill_step": 256, "max_model_len": 1024}
    alone = load(name, **options | {"context_parallel": 1, "data_parallel": 1})
    llm = load(name, pipeline_parallel=stages, tensor_parallel=tensor, **options)
    assert_same(answers(llm), answers(alone))
    if tensor > 1:  # Its sums round otherwise, by up to 1.2e-4 among so many tokens.
        alone = load(name, tensor_parallel=tensor, **options)
    np.testing.assert_allclose(llm.score(DOCUMENT), alone.score(DOCUMENT), atol=1e-4)


def test_a_stage_holds_only_its_layers_and_starts_before_the_last_has_finished(monkeypatch):
    llm, events = load("qwen3", pipeline_parallel=2, prefill_step=256, max_model_len=1024), []
    for n, runner in enumerate(llm._engine.replicas[0].runners):
        (cache,) = runner.cache
        arrays = jax.tree.leaves((llm.model.layers[n], cache))
        assert {device for x in arrays for device in x.devices()} == {jax.devices()[n]}
    execute, wait = ModelRunner.execute, PendingOutput.wait

    def dispatched(runner, batch):
        events.extend((runner.shards.layers[0], chunk.start) for chunk in batch.chunks)
        return execute(runner, batch)

    def waited(pending):
        events.extend(("wait", chunk.start) for chunk in pending.batch.chunks)
        return wait(pending)

    monkeypatch.setattr(ModelRunner, "execute", dispatched)
    monkeypatch.setattr(PendingOutput, "wait", waited)
    llm.generate(DOCUMENT, greedy(1))
    assert events[:7] == [(n, start) for start in (0, 256, 512) for n in (0, 1)] + [("wait", 0)]


@pytest.mark.slow
def test_groups_of_decodes_take_turns_and_survive_preemption(monkeypatch):
    prompts, params = [random_prompt(200, seed) for seed in range(4)], greedy(330, logprobs=0)
    want = load("qwen3").generate(prompts, params)
    llm, sizes, execute = load("qwen3", pipeline_parallel=2), [], ModelRunner.execute
    monkeypatch.setattr(
        ModelRunner,
        "execute",
        lambda x, batch: sizes.append(len(batch.decodes)) or execute(x, batch),
    )
    engine = with_pages(llm, 10)
    assert_same(llm.generate(prompts, params), want)
    assert engine.replicas[0].scheduler.num_preemptions and max(sizes) == 2
    assert_no_page_leaks(engine)


@pytest.mark.slow
def test_its_model_can_be_changed_saved_and_laid_out_again(tmp_path):
    llm, alone = load("qwen3", pipeline_parallel=2), load("qwen3")
    for own in (llm, alone):
        own.model.layers[1].mlp.down_proj.weight[...] *= 3
        own.model.embed_tokens.weight[...] *= 2
    llm.save(tmp_path / "saved")
    want = alone.score(PROMPTS[2])
    for other in (llm, load(llm.model), load(tmp_path / "saved", pipeline_parallel=2)):
        np.testing.assert_allclose(other.score(PROMPTS[2]), want, atol=1e-4)
    with pytest.raises(ValueError, match="several stages"):
        llm.model(np.ones((1, 3), int))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline_parallel": 3}, "pipeline_parallel=3"),
        ({"pipeline_parallel": 2, "speculation": "self"}, "use 'lookup'"),
        ({"pipeline_parallel": 2, "host_cache_gib": 1}, "one process and one stage"),
    ],
)
def test_what_a_pipeline_cannot_do_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        load("qwen3", **options)


DEEPSEEK_V3 = {
    **{"num_hidden_layers": 61, "first_k_dense_replace": 3, "hidden_size": 7168},
    **{"num_attention_heads": 128, "num_key_value_heads": 128, "vocab_size": 129280},
    **{"kv_lora_rank": 512, "q_lora_rank": 1536, "v_head_dim": 128, "intermediate_size": 18432},
    **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "qk_head_dim": 192, "head_dim": 64},
    **{"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048},
    **{"n_group": 8, "topk_group": 4, "max_position_embeddings": 163840, "dtype": "bfloat16"},
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


@pytest.mark.exhaustive
@pytest.mark.slow
def test_deepseek_v3_as_two_stages_of_eight_lowers_for_cuda_and_fits(run, tmp_path):
    fields = expected("experts/deepseek-v3", "config.json") | DEEPSEEK_V3
    (tmp_path / "config.json").write_text(json.dumps(fields))
    flags = ["-tp", 8, "-pp", 2, "--memory-gib", 80e9 / 2**30, "--devices", 16, "--json"]
    report = json.loads(run("inspect", "--model", tmp_path, *flags)[1])
    assert report["fits"] and report["parameters"] == pytest.approx(671e9, 0.001)
    (best,) = (row for row in report["layouts"] if row["recommended"])
    assert (best["tensor_parallel"], best["pipeline_parallel"]) == (8, 2)

    # A stage runs the programs of any model on eight devices, for a dense layer and for experts.
    config = ModelConfig.from_dict(fields | {"num_hidden_layers": 2, "first_k_dense_replace": 1})
    shards = Shards(config, 8, AbstractMesh((8,), ("model",), (AxisType.Auto,)))
    for step in traced_on(shards, "pallas", 163840, 16384, lcattn.Dense())[:2]:
        assert "@mosaic_gpu" in step.lower(lowering_platforms=("cuda",)).as_text()
