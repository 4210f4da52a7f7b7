"""Replicas of a model on simulated CPU devices, and the choice of a layout."""

import json
import random

import jax
import numpy as np
import pytest
import workloads
from flax import nnx
from support import (
    expected,
    greedy,
    load,
    needs_devices,
    random_prompt,
    shared_llm,
    tokens,
)
from test_processes import answers, batch
from test_scheduler_alone import Device, make_requests, make_scheduler, run

from lcattn.engine.scheduler.routing import route

DOCUMENTS = [random_prompt(2000, seed) for seed in range(4)]


def questions(document, count, max_tokens=5):
    return [make_requests([*document, n], max_tokens)[0] for n in range(count)]


def idle(count):
    return [make_scheduler(40) for _ in range(count)]


def test_each_document_goes_whole_to_one_replica():
    asked = [questions(document, 6) for document in DOCUMENTS]
    routed = route([request for of_one in zip(*asked, strict=True) for request in of_one], idle(2))
    assert list(map(set, routed)) == [{*asked[0], *asked[2]}, {*asked[1], *asked[3]}]


def test_one_document_keeps_no_replica_idle():
    assert list(map(len, route(questions(DOCUMENTS[0], 16), idle(4)))) == [4] * 4
    assert list(map(len, route(questions(DOCUMENTS[0], 1), idle(2)))) == [1, 0]


def test_a_shared_system_prompt_draws_no_one():
    asked = [make_requests(DOCUMENTS[0][:300] + random_prompt(900, n), 5)[0] for n in range(9)]
    assert list(map(len, route(asked, idle(3)))) == [3] * 3


def test_a_cached_document_is_worth_a_short_wait_but_not_a_long_one():
    schedulers = idle(2)
    run(schedulers[1], questions(DOCUMENTS[0], 1))
    schedulers[1].add(questions(DOCUMENTS[0], 1))
    Device(schedulers[1]).step()
    assert list(map(len, route(questions(DOCUMENTS[0], 2), schedulers))) == [0, 2]
    assert list(map(len, route(questions(DOCUMENTS[0], 8, 500), schedulers))) == [4, 4]


@pytest.mark.parametrize("seed", range(5))
def test_every_request_is_routed_once_and_in_order(seed):
    rng, requests = random.Random(seed), []
    for _ in range(30):
        prompt = [*rng.choice(DOCUMENTS)[: rng.choice([0, 300, 2000])], rng.randrange(9)]
        requests += make_requests(prompt, rng.randint(1, 400), n=rng.choice([1, 3]))
    places = [list(map(requests.index, own)) for own in route(requests, idle(2 + seed))]
    assert sorted(n for own in places for n in own) == list(range(len(requests)))
    assert all(own and own == sorted(own) for own in places)


@pytest.mark.slow
@needs_devices
@pytest.mark.parametrize(
    "layout",
    [
        {"data_parallel": 2},
        pytest.param(
            {"data_parallel": 2, "context_parallel": 2, "tensor_parallel": 2},
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_every_replica_gives_transformers_answers_on_its_own_devices(tmp_path, layout):
    llm, want = load("qwen3", **layout), expected("qwen3")
    results = llm.generate([want["prompt"]] * 4, greedy(12))
    assert tokens(results) == [want["greedy"][:12]] * 4
    caches = [replica.runner.cache[0].k for replica in llm._engine.replicas]
    assert all(np.asarray(cache).any() for cache in caches)
    assert not caches[0].devices() & caches[1].devices()
    np.testing.assert_allclose(llm.score(want["prompt"]), want["log_probabilities"], atol=1e-3)
    scored = llm.score_continuations(want["prompt"], [want["greedy"][:3], [1], want["greedy"][:5]])
    assert [x.is_greedy for x in scored] == [True, False, True]
    if len(layout) > 1:
        ours, theirs = (x.analyze(want["prompt"], "a-shape:4,9") for x in (llm, load("qwen3")))
        np.testing.assert_allclose(ours.recall, theirs.recall, atol=1e-4)
        llm.save(tmp_path / "saved")
        (result,) = load(tmp_path / "saved").generate(want["prompt"], greedy(12))
        assert result.token_ids == want["greedy"][:12]


@needs_devices
@pytest.mark.slow
def test_every_replica_takes_changed_weights_and_adapters():
    llm, prompts = load("qwen3", data_parallel=2), [random_prompt(40, n) for n in range(4)]
    before = tokens(llm.generate(prompts, greedy(6)))
    mlp = llm.model.layers[0].mlp
    sizes = mlp.up_proj.in_features, 2, mlp.up_proj.out_features
    options = {"b_initializer": jax.nn.initializers.normal(3), "rngs": nnx.Rngs(0)}
    mlp.up_proj = nnx.LoRA(*sizes, base_module=mlp.up_proj, **options)
    want = tokens(load(llm.model).generate(prompts, greedy(6)))
    assert tokens(llm.generate(prompts, greedy(6))) == want
    assert all(new != old for new, old in zip(want, before, strict=True))


@pytest.mark.exhaustive
@needs_devices
@pytest.mark.slow
@pytest.mark.rounding
def test_a_deterministic_job_resumes_with_other_replicas_and_keeps_its_answers(
    run, model, tmp_path
):
    job, output = batch(model, tmp_path, 50), tmp_path / "out"
    assert run(*job, "--output", tmp_path / "one")[0] == 0
    assert run(*job, "--output", output, "--data-parallel", 3)[0] == 0
    assert answers(output) == answers(tmp_path / "one")
    output.write_text("".join(output.read_text().splitlines(keepends=True)[:20]))
    status, printed, _ = run(*job, "--output", output, "--data-parallel", 2)
    assert status == 0 and "20 already done" in printed
    assert answers(output) == answers(tmp_path / "one")


@needs_devices
def test_a_layout_that_cannot_work_is_refused_with_those_that_can():
    wrong = "tensor_parallel=2 with data_parallel=8 needs 16 devices, and JAX has 8"
    with pytest.raises(ValueError, match=f"{wrong} .* use data_parallel=8, or context_parallel=8"):
        load("qwen3", tensor_parallel=2, data_parallel=8)
    with pytest.raises(ValueError, match="context_parallel=0"):
        load("qwen3", context_parallel=0)
    with pytest.raises(ValueError, match="give tensor_parallel as a number"):
        load("qwen3", tensor_parallel=jax.make_mesh((2,), ("x",)), context_parallel=2)
    with pytest.raises(AttributeError, match="data_parallel is fixed"):
        shared_llm("qwen3").data_parallel = 2


def test_inspect_compares_layouts_and_recommends_one(run, tmp_path):
    fields = workloads.QWEN_7B_1M | {"max_position_embeddings": 2**22}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    command = ["inspect", "--model", tmp_path, "--memory-gib", 79, "--max-model-len"]

    def layouts(length):
        rows = json.loads(run(*command, length, "--devices", 8, "--json")[1])["layouts"]
        names = [f"{x}_parallel" for x in ("tensor", "context", "data")]
        assert len(rows) == 20
        return {tuple(row[x] for x in names): row for row in rows if row["pipeline_parallel"] == 1}

    short, long = layouts(8192), layouts(2**22)
    assert len(short) == 10 and all(np.prod(layout) == 8 for layout in short)
    assert [layout for layout, row in short.items() if row["recommended"]] == [(1, 1, 8)]
    # 224 GiB of cache needs four devices or more.
    assert all(not row["fits"] for layout, row in long.items() if layout[2] > 2)
    assert [layout for layout, row in long.items() if row["recommended"]] == [(2, 2, 2)]
    assert long[1, 8, 1]["peak_bytes"] < 50 * 2**30 < long[8, 1, 1]["peak_bytes"]
    # Seven others get 28 heads' outputs and lses, in each of 28 layers.
    assert long[1, 8, 1]["decode_token_bytes"] == 7 * 28 * (2 * 128 + 4) * 28
    flags = "--tensor-parallel 2 --context-parallel 2 --data-parallel 2"
    assert f"Use {flags}." in run(*command, 2**22, "--devices", 8)[1]
    assert "None fits" in run(*command, 2**22, "--devices", 2)[1]
