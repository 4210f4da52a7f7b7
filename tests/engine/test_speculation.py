"""Speculation changes no answer, whatever is drafted."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import safetensors.numpy
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from stand_in import DOCUMENTS, Device, make_requests, make_scheduler, solo
from support import (
    PUBLISHED,
    WIDE,
    assert_no_page_leaks,
    backend_named,
    copy_model,
    edit_json,
    greedy,
    load,
    needs_devices,
    needs_published,
    random_prompt,
    tokens,
)

import lcattn
from lcattn.attn.api import whole_inputs
from lcattn.attn.context import WholeSequences
from lcattn.attn.paged import draft_attention
from lcattn.checkpoints import tensors
from lcattn.checkpoints.checkpoint import Checkpoint
from lcattn.engine import config as engine_config
from lcattn.engine import replica
from lcattn.engine.speculation.lookup import Lookup
from lcattn.engine.speculation.speculator import Speculator
from lcattn.models import Decoder
from lcattn.models.families.registry import find_family, text_config
from lcattn.models.prediction_head import head_config

slow = pytest.mark.slow


class Oracle:
    """Its drafts are right up to a random place."""

    def __init__(self, answer_of, seed=0):
        self.answer_of, self.rng = functools.cache(answer_of), np.random.default_rng(seed)

    def chance(self, request):
        return 0.99 * (hash(len(request.tokens) / 7) % 4 > 0)

    def cost(self, requests):
        return 0, 0

    def propose(self, decodes, counts, spare_slots):
        found = []
        for request, count in zip((x.running.request for x in decodes), counts, strict=True):
            drafts = np.resize(self.answer_of(request)[len(request.tokens) :] or [1], count)
            drafts[self.rng.integers(count + 2) :][:1] ^= 1
            found.append(drafts.tolist())
        return found


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(st.integers(1, 900), st.integers(1, 300), st.booleans()), min_size=1, max_size=3
    ),
    st.sampled_from([(None,), (None, 100)]),
    st.booleans(),
    st.integers(8, 14),
)
def test_drafts_that_are_right_up_to_any_place(jobs, windows, recurs, num_pages):
    """The stand-in's tokens depend on every key and state, so one that is not taken back shows."""
    proposer = Oracle(functools.partial(solo, windows=windows))
    scheduler = make_scheduler(
        num_pages, max_running=16, windows=windows, recurs=recurs, proposers=[proposer]
    )
    requests = [
        x
        for n, most, stops in jobs
        for x in make_requests(DOCUMENTS[0][:n], most, n=2, stops=stops)
    ]
    scheduler.add(requests)
    Device(scheduler).finish()
    assert [x.tokens for x in requests] == list(map(proposer.answer_of, requests))
    assert scheduler.num_accepted == sum(x.accepted_tokens for x in requests)
    assert (
        0 < scheduler.num_accepted < scheduler.num_drafts
        or max(len(x.tokens) for x in requests) < 30
    )


def assert_same(got, want):
    got, want = ([x for result in results for x in result.samples] for results in (got, want))
    assert [(x.token_ids, x.text, x.finish_reason) for x in got] == [
        (x.token_ids, x.text, x.finish_reason) for x in want
    ]
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a.logprobs or 0, b.logprobs or 0, atol=2e-4)
    return sum(x.draft_tokens for x in got), sum(x.accepted_tokens for x in got)


def with_oracle(monkeypatch, llm, results, prompts):
    answers = {
        (len(p), n): x.token_ids
        for p, r in zip(prompts, results, strict=True)
        for n, x in enumerate(r.samples)
    }

    def answer_of(request):
        own = (x for (length, _), x in answers.items() if length == len(request.prompt))
        return next(x for x in own if x[: len(request.tokens)] == request.tokens)

    monkeypatch.setattr(replica, "proposers", lambda *_: [Oracle(answer_of)])
    return load(llm.model, speculation="lookup", max_model_len=1024)


@slow
def test_every_sampling_field_holds(byte_model, monkeypatch):
    base = {"max_tokens": 40, "temperature": 1, "seed": 3, "logprobs": 2}
    fields = [
        {"repetition_penalty": 3, "frequency_penalty": 1, "logit_bias": {97: 6, 98: 6}, "n": 2},
        {"regex": "[ab]{5}(cd|e){9,20}"},
        {"stop": "aab", "logit_bias": {97: 20, 98: 18}},
        {"min_tokens": 20, "stop_token_ids": [97], "logit_bias": {97: 20}, "top_p": 0.9},
    ]
    prompts = [random_prompt(240 + n, n) for n in range(len(fields))]
    params = [lcattn.SamplingParams(**base | x) for x in fields]
    want = (plain := load(byte_model, max_model_len=1024)).generate(prompts, params)
    llm = with_oracle(monkeypatch, plain, want, prompts)
    drafted, accepted = assert_same(got := llm.generate(prompts, params), want)
    assert 0 < accepted < drafted and got[0].accepted_tokens and got[1].accepted_tokens
    assert "".join(llm.stream(prompts[2], params[2])) == want[2].text
    assert_no_page_leaks(llm._engine)


@pytest.fixture
def cheap_rows(monkeypatch):
    """As on a GPU, steps with drafts are then padded, and take cascade attention."""
    tuning = dataclasses.replace(engine_config.CPU_TUNING, rows_per_read=64, worth_cascade=256)
    for name in ("CPU_TUNING", "GPU_TUNING"):
        monkeypatch.setattr(engine_config, name, tuning)


@slow
@pytest.mark.usefixtures("cheap_rows")
def test_every_request_of_a_step_with_drafts_is_in_a_group(
    backend, dtype, monkeypatch, shared_decodes
):
    model = Decoder(dataclasses.replace(WIDE, dtype=dtype), rngs=nnx.Rngs(0))
    prompts, params = [random_prompt(300 + 9 * n, n) for n in range(4)], greedy(30, logprobs=0)
    want = load(model, backend=backend, max_model_len=1024).generate(prompts, params)
    answers = {len(p): x.token_ids for p, x in zip(prompts, want, strict=True)}
    monkeypatch.setattr(replica, "proposers", lambda *_: [Oracle(lambda x: answers[len(x.prompt)])])
    llm = load(model, backend=backend, max_model_len=1024, speculation="lookup")
    for got, own in zip(llm.generate(prompts, params), want, strict=True):
        np.testing.assert_allclose(got.logprobs[:12], own.logprobs[:12], atol=0.02)
        assert got.accepted_tokens
    sizes = [np.bincount(x.places[x.places >= 0] // x.members.shape[1]) for x in shared_decodes]
    assert any(x.min() == 1 for x in sizes) and max(x.sum() for x in sizes) > 32
    assert {len(x.places) for x in shared_decodes} <= {8, 32, 64}


def with_head(name, folder):
    """A fixture with a random head, under the hub's names."""
    checkpoint = Checkpoint.open(folder := copy_model(name, folder)).as_stored(False)
    text = text_config(checkpoint.fields)
    config = head_config(checkpoint.config, find_family(text["model_type"]))
    read, names = tensors.reader(Decoder(config, rngs=nnx.Rngs(0))), {"model.": "mtp."}
    if text["model_type"] == "deepseek_v3":
        edit_json(folder / "config.json", num_nextn_predict_layers=1)
        own = {"layers.0.": "", "fc.": "eh_proj.", "norm.": "shared_head.norm."}
        own |= {"pre_fc_norm_embedding.": "enorm.", "pre_fc_norm_hidden.": "hnorm."}
        names = {
            f"model.{a}": f"model.layers.{text['num_hidden_layers']}.{b}" for a, b in own.items()
        }
    stored = {}
    for path in list(folder.glob("model*.safetensors*")):  # It may be in several files.
        stored |= safetensors.numpy.load_file(path) if path.suffix == ".safetensors" else {}
        path.unlink()
    for tensor in tensors.layout(config):
        old = next(filter(tensor.startswith, names))
        stored[names[old] + tensor.removeprefix(old)] = read(tensor)
    safetensors.numpy.save_file(stored, folder / "model.safetensors")
    return folder


KINDS = {
    "dense": "qwen3",
    "windowed": "qwen3-layer-types",
    "latent": "experts/deepseek-v3",
    "hybrid": "current/qwen3_5",
    "qwen4": "current/qwen4-moe",
}


@slow
@pytest.mark.in_ci("hybrid-self-1|qwen4-mtp-1|latent-lookup-1")
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=needs_devices)])
@pytest.mark.parametrize("proposer", ["lookup", "self", "mtp"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_proposer_gives_the_answers_of_off(tmp_path, kind, proposer, devices, request):
    if devices == 1:
        request.getfixturevalue("cheap_rows")
    options = {"dtype": "float32", "max_model_len": 512}
    plain = load(with_head(KINDS[kind], tmp_path / "model"), **options)
    prompts = [random_prompt(245), random_prompt(245)[:40]]
    few = {"logit_bias": dict.fromkeys(range(2), 30), "logprobs": 0, "ignore_eos": True}
    params = [
        greedy(30, **few),
        lcattn.SamplingParams(max_tokens=30, temperature=0.8, seed=1, **few),
    ]
    layout = {"tensor_parallel": devices, "context_parallel": devices}
    llm = load(plain.model, speculation=proposer, **options, **layout)
    drafted, accepted = assert_same(llm.generate(prompts, params), plain.generate(prompts, params))
    assert drafted > accepted and (accepted or proposer != "lookup")


def head_logprobs(llm, ids):
    """Entry t scores the token after ids[t + 1], with no cache."""

    @nnx.jit
    def run(model, head):
        hidden = model._hidden(ids[None], WholeSequences(None, None, "xla"), None, False)
        x = head.layers[0](head.inputs(model, hidden[:, :-1], ids[None, 1:]), backend="xla")
        return jax.nn.log_softmax(head.ends(model).logits(x[0]))

    return np.asarray(run(llm.model, llm._engine.replicas[0].runner._head))


@slow
@needs_published
@pytest.mark.in_ci("qwen3_5")
@pytest.mark.parametrize("name", ["qwen3-next", "qwen3_5", "qwen4-exp"])
def test_the_head_is_that_of_vllm(name, monkeypatch):
    want = np.load(PUBLISHED / f"checkpoints/{name}.npz")
    ids, options = want["ids"], {"dtype": "float32", "speculation": "mtp", "prefill_step": 99}
    llm = load(PUBLISHED / "checkpoints" / name, **options)
    whole = head_logprobs(llm, jnp.concatenate([ids, want["greedy"]]))
    np.testing.assert_allclose(
        whole[np.arange(len(ids) - 2), ids[2:]], want["mtp_logprobs"], atol=1e-3
    )

    drafter, firsts = llm._engine.replicas[0].scheduler._speculator._proposers[0], {}
    propose = type(drafter).propose

    def watched(self, decodes, *others):
        drafts = propose(self, decodes, *others)
        firsts[decodes[0].start] = drafts[0][0]
        return drafts

    monkeypatch.setattr(type(drafter), "propose", watched)
    assert tokens(llm.generate(ids, greedy(24, ignore_eos=True))) == [want["greedy"].tolist()]
    assert len(firsts) > 5 and all(whole[at - 1].argmax() == x for at, x in firsts.items())


@slow
@pytest.mark.parametrize("chunks", [None, lcattn.DualChunk(256, 32)], ids=["rope", "dual chunk"])
@pytest.mark.in_ci("dual")
def test_a_model_that_attends_all_its_blocks_drafts_its_own_tokens(backend, chunks):
    config = dataclasses.replace(
        WIDE, head_dim=128, dtype="float32" if backend == "xla" else "float16"
    )
    options = {"dual_chunk": chunks, "max_model_len": 1024, "backend": backend}
    llm = load(Decoder(config, rngs=nnx.Rngs(0)), speculation="self", **options)
    (result,) = llm.generate(
        random_prompt(700), lcattn.SamplingParams(max_tokens=40, seed=0, temperature=1)
    )
    assert result.accepted_tokens >= result.draft_tokens * (1 if backend == "xla" else 0.8) > 10


@pytest.mark.in_ci("xla|pallas$")
@pytest.mark.slow
def test_drafts_attend_the_heaviest_blocks_and_the_latest(anywhere, monkeypatch):
    monkeypatch.setattr(draft_attention, "CHOSEN_BLOCKS", 2)
    monkeypatch.setattr(draft_attention, "LATEST_BLOCKS", 1)
    q, k, v = (np.array(x) for x in oracle.draw(0, 1, 1, 600, 2, 1, 128, "float16"))
    k[0, 5], k[0, 400] = q[0, 0] / 2
    options = {"rope": None, "dual_chunk": None, "causal": True, "scale": 128**-0.5}

    @jax.jit
    def run(*arrays):
        inputs = whole_inputs(*arrays, None, None, None, **options, backend=backend_named(anywhere))
        return draft_attention.attend_chosen(inputs, draft_attention.choose_blocks(inputs))[:2]

    want = oracle.attend(q, k, v, lambda i, j: np.isin(j // 128, [0, 3, 4]))
    oracle.assert_state(jax.block_until_ready(run(q, k, v)), want, "float16")


def test_lookup_follows_the_longest_match_and_shares_a_documents_index():
    document = np.random.default_rng(0).integers(100, 50_000, 2**18 - 300)
    document[1000:1010], document[90_003:90_010] = np.arange(10), [3, 4, 5, 6, 7, 77, 78]
    first, second = (make_requests([*document, *x], 9)[0] for x in ([0, 1, 2], [9] * 7 + [3, 4]))
    lookup = Lookup()

    def drafts(request, *answer):
        request.tokens += answer
        return lookup.chance(request) and lookup._followers[request].drafts(4)

    assert drafts(first, 3, 4, 5) == [6, 7, 8, 9] and drafts(second, 5) == [6, 7, 77, 78]
    assert not drafts(first, 60_000) and drafts(first, 1, 2, 1, 2, 1) == [2, 1, 2, 1]
    own = [lookup._followers[x]._indices for x in (first, second)]
    assert own[0][:-1] == own[1][:-1] and len(own[0]) == 7 and len(own[0][-1]._entries) < 4500


def test_auto_drafts_only_where_it_pays():
    seven_billion = dataclasses.replace(
        WIDE, hidden_size=4096, mlp_size=16384, num_layers=32, windows=(), dtype="bfloat16"
    )
    config = make_scheduler(1).memory.config
    config = dataclasses.replace(
        config, shards=type(config.shards)(seven_billion), on_gpu=True, speculation="auto"
    )

    def depths(count, chance):
        proposer, requests = Oracle(list), make_requests([1], 99, n=count)
        proposer.chance = lambda _: chance
        choice = Speculator(config, [proposer])._choose(requests, [15] * count, 512 - count)
        return choice.counts[0] if choice else 0

    assert depths(1, 0.95) == 15 and 0 < depths(32, 0.8) < depths(1, 0.8)
    assert depths(1, 0.25) == depths(100, 0.95) == 0

    proposer, requests = Oracle(list), make_requests([1], 99, n=4)
    speculator, chances = Speculator(config, [proposer]), dict.fromkeys(requests, 0.5)
    proposer.chance = chances.get
    # A weak match is worth drafting from, but not worth waiting for.
    assert speculator._choose(requests, [15] * 4, 99) and not speculator.would_draft(requests, 99)
    proposer.cost = lambda _: (0, 2**32)
    chances.update(dict.fromkeys(requests, 0.99))
    assert speculator.would_draft(requests, 99)
    chances[requests[0]] = 0.3
    assert not speculator.would_draft(requests, 99)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculation": "ngram"}, "must be one of 'auto'"),
        ({"speculation": "mtp"}, "qwen3 has none; use 'auto'"),
        ({"speculation": "self", "deterministic": True}, "leave out one"),
    ],
)
def test_what_cannot_draft_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        load("qwen3", **options)
