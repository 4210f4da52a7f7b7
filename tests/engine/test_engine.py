"""The engine as others drive it: adding, aborting and being interrupted at any time."""

import dataclasses
import gc
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx
from support import (
    ROOT,
    WIDE,
    add_tokenizer,
    assert_no_page_leaks,
    copy_model,
    expected,
    greedy,
    load,
    needs_devices,
    random_prompt,
    shared_llm,
    tokens,
    with_pages,
)

import lcattn
from lcattn.attn.backends.xla import XLA
from lcattn.engine.runner import pending, program_cache, programs, weights
from lcattn.engine.runner.compiler import Compiler
from lcattn.engine.runner.model_runner import ModelRunner
from lcattn.engine.runner.pending import PendingOutput
from lcattn.engine.scheduler import token_budget
from lcattn.models import Decoder

DOCUMENT = random_prompt(700, 100)


@pytest.fixture
def batches(monkeypatch):
    seen, execute = [], ModelRunner.execute
    monkeypatch.setattr(ModelRunner, "execute", lambda self, x: seen.append(x) or execute(self, x))
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "seeds"),
    [
        ({}, range(1)),
        pytest.param({}, range(1, 8), marks=[pytest.mark.slow, pytest.mark.exhaustive]),
        pytest.param(
            {"deterministic": True}, range(4), marks=[pytest.mark.slow, pytest.mark.rounding]
        ),
        pytest.param(
            {"pattern": "a-shape:4,100", "dual_chunk": "300,44"}, range(4), marks=pytest.mark.slow
        ),
    ],
    ids=["quick", "more", "deterministic", "sparse"],
)
def test_packing_preemption_samples_and_aborts_leave_each_answer_as_if_alone(
    options, seeds, batches
):
    llm = load("qwen3", prefill_step=256, **options)
    engine, preemptions = with_pages(llm, 7), 0
    for seed in seeds:
        rng, jobs, aborted = random.Random(seed), [], []
        for number in range(6):
            is_long = number == 0  # Its samples outgrow the pool.
            prompt = DOCUMENT[: rng.choice([0, 0, 256])] + random_prompt(
                250 if is_long else rng.choice([20, 240]), number
            )
            params = lcattn.SamplingParams(
                max_tokens=270 if is_long else rng.choice([2, 40]),
                n=3 if is_long else rng.choice([1, 1, 3]),
                temperature=1,
                top_k=20,
                seed=number,
                frequency_penalty=0.1,
            )
            engine.add_requests(samples := engine.processor.to_generate(np.int32(prompt), params))
            jobs.append((prompt, params, samples))
            for _ in range(rng.choice([0, 0, 3])):
                engine.step()
            if number == 3:
                engine.abort(aborted := rng.choice(jobs[1:])[2][-1:])
        while engine.replicas[0].scheduler.running or engine.replicas[0].scheduler.waiting:
            engine.step()
        preemptions += engine.replicas[0].scheduler.num_preemptions
        assert_no_page_leaks(engine)

        for prompt, _, samples in jobs:
            for request in samples:
                own = lcattn.SamplingParams(**dataclasses.asdict(request.sampling) | {"n": 1})
                (want,) = tokens(llm.generate(prompt, own))
                assert request.tokens == want[: len(request.tokens) if request in aborted else None]
                engine.clear_cache()
        engine.replicas[0].scheduler.num_preemptions = 0
    assert preemptions and any(batch.forks for batch in batches)
    assert any(batch.chunks and batch.decodes for batch in batches) != bool(
        options.get("deterministic")
    )
    assert "pattern" in options or any(len(batch.chunks) > 1 for batch in batches)


def lines_run(call, stop_at=None):
    """The lines of lcattn that `call` runs. Ctrl-C comes before the one numbered `stop_at`."""
    lines, root = [], str(ROOT / "lcattn")

    def on_line(frame, event, _):
        if event == "line":
            if len(lines) == stop_at:
                raise KeyboardInterrupt
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(root) else None)
    try:
        call()
    except KeyboardInterrupt:
        return None
    finally:
        sys.settrace(None)
    return lines


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("method", "stride"),
    [
        pytest.param("generate", 37, marks=pytest.mark.slow),
        pytest.param("stream", 13, marks=[pytest.mark.slow, pytest.mark.exhaustive]),
        pytest.param("replicas", 3, marks=[pytest.mark.slow, pytest.mark.exhaustive]),
        *(
            pytest.param(x, 1, marks=[pytest.mark.slow, pytest.mark.exhaustive])
            for x in ("generate", "stream")
        ),
    ],
)
def test_an_interrupt_at_any_line_leaves_the_model_whole(tmp_path, method, stride):
    """Another stream is open meanwhile, and the call grows the cache, forks and shares pages."""
    folder = add_tokenizer(copy_model("qwen3", tmp_path / "model"))
    llm = load(folder, prefill_step=256, data_parallel=1 + (method == "replicas"))
    engine = llm._engine
    small = [dataclasses.replace(replica.memory, num_pages=(2,)) for replica in engine.replicas]
    params = greedy(3, n=2, logprobs=1, presence_penalty=1)
    other = greedy(12, logprobs=1, stop="never")

    def call():
        if method != "stream":
            return tokens(llm.generate([DOCUMENT[:260], DOCUMENT[:270]], params))
        return "".join(llm.stream(DOCUMENT[:260], params))

    def trial(stop_at):
        for memory in small:
            engine.resize(memory, keep=False)
        stream = llm.stream([1, 2, 3], other)
        text = next(stream)
        lines = lines_run(call, stop_at)
        if sum(not request.finished for request in engine._requests) > 1:
            gc.collect()  # A stream that was dropped, and is still held by the traceback.
        assert sum(not request.finished for request in engine._requests) <= 1
        text += "".join(stream)
        answer = call()
        assert not engine._requests
        assert_no_page_leaks(engine)
        return lines, (text, stream.result.token_ids, len(stream.result.logprobs), answer)

    trial(None)
    lines, want = trial(None)
    assert want[0] == llm.generate([1, 2, 3], other)[0].text
    # The first and the last time that each line runs.
    points = sorted(
        {lines.index(x) for x in set(lines)} | set(dict(map(reversed, enumerate(lines))).values())
    )
    assert len(points) > 800
    for point in points[::stride]:
        interrupted, got = trial(point)
        assert interrupted is None or method == "stream", lines[point]
        assert got == want, lines[point]


def test_an_interrupt_while_waiting_for_the_device_keeps_the_cache(monkeypatch):
    llm = load("qwen3")
    want = tokens(llm.generate(DOCUMENT, greedy(5)))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PendingOutput, "wait", mock.Mock(side_effect=KeyboardInterrupt))
        llm.generate([1, 2], greedy(5))
    (result,) = llm.generate(DOCUMENT, greedy(5))
    assert ([result.token_ids], result.cached_tokens) == (want, 512)


def test_a_step_that_fails_on_the_device_fails_only_its_call(monkeypatch):
    llm, read = load("qwen3"), PendingOutput.wait
    want, failed = tokens(llm.generate([1, 2], greedy(5))), []

    def wait(self):
        failed[:] = failed or [self]
        if self is failed[0]:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")
        return read(self)

    monkeypatch.setattr(PendingOutput, "wait", wait)
    with pytest.raises(jax.errors.JaxRuntimeError):
        llm.generate([1, 2], greedy(5))
    assert tokens(llm.generate([1, 2], greedy(5))) == want


def test_the_last_layer_only_writes_its_cache_where_no_logits_follow():
    llm = shared_llm("qwen3")
    llm.clear_cache()
    llm.generate(DOCUMENT, greedy(1))
    matmuls = {
        key[1].only_writes: future.result().as_text().count(" dot(")
        for key, future in llm._engine.replicas[0].runner.compiler._programs.items()
        if key[0] is programs.prefill_layers
    }
    assert matmuls[True] == 1 < matmuls[False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dual_chunk", "devices"),
    [
        (None, 1),
        (lcattn.DualChunk(300, 44, 400), 1),
        pytest.param(None, 2, marks=needs_devices),
    ],
    ids=["plain", "dual chunk", "sharded"],
)
@pytest.mark.in_ci("dual")
def test_a_short_chunk_splits_its_keys(backend, dtype, dual_chunk, devices, batches, monkeypatch):
    monkeypatch.setattr(token_budget, "_MIN_KEYS_TO_SPLIT", 700)
    if backend == "xla":
        monkeypatch.setattr(type(XLA), "parallel_walks", lambda *_: 16)
    model = Decoder(dataclasses.replace(WIDE, dtype=dtype, dual_chunk=dual_chunk), rngs=nnx.Rngs(0))
    layout = {"tensor_parallel": devices, "context_parallel": devices}
    llm, document = load(model, backend=backend, max_model_len=2048, **layout), random_prompt(1300)
    prompts = [document + random_prompt(5 + 40 * n, n) for n in range(3)]
    params = greedy(1, logprobs=20)
    results = llm.generate(prompts[0], params) + llm.generate(prompts[1:], params)
    shapes = [x.prefill_shape for x in batches]
    assert {x.packed for x in shapes if x.key_splits > 1} == {False, True}
    assert shapes[0].key_splits == 1 and {x.density for x in results} == {1}
    last = nnx.jit(lambda model, ids, n: model(ids, lens=n, backend="xla")[0, n[0] - 1])
    for prompt, result in zip(prompts, results, strict=True):
        ids = np.pad(prompt, (0, 1408 - len(prompt)))[None]
        want = np.asarray(jax.nn.log_softmax(last(model, ids, np.int32([len(prompt)]))))
        (got,) = result.top_logprobs
        np.testing.assert_allclose(list(got.values()), want[list(got)], atol=0.01)


@pytest.mark.parametrize(
    ("kinds", "size"), [("a" * 28, 7), ("aaab" * 10, 8), ("aaab" * 9, 12), ("b" + "a" * 60, 1)]
)
def test_decode_compiles_one_block_of_layers_where_it_can(kinds, size):
    assert weights._block_size(kinds, 8) == size


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        ("qwen3", 1),
        pytest.param("current/qwen3-next", 2, marks=[needs_devices, pytest.mark.slow]),
    ],
)
def test_decode_takes_small_weights_in_stacks(name, devices, stacked_weights):
    llm, case = load(name, tensor_parallel=devices), expected(name)
    assert tokens(llm.generate(case["prompt"], greedy(9))) == [case["greedy"][:9]]
    (block,) = llm._engine.replicas[0].runner._decode_blocks
    assert len(block.arrays) < 0.8 * block.structure.num_leaves


def test_many_tiny_prompts_share_one_small_step(batches):
    prompts = [DOCUMENT[: 1 + 3 * n] for n in range(12)]
    answers = tokens(shared_llm("qwen3").generate(prompts, greedy(1)))
    assert [batch.prefill_shape.num_tokens for batch in batches] == [256]
    assert answers == [tokens(shared_llm("qwen3").generate(x, greedy(1)))[0] for x in prompts]


def test_a_step_that_is_never_read_ends_before_python_does(monkeypatch):
    finished = []
    monkeypatch.setattr(pending, "_finish", lambda *arrays: finished.append(arrays))
    llm = load("qwen3")
    (first,), *_ = tokens(llm.generate([1], greedy(1)))
    llm.generate([1], greedy(9, stop_token_ids=[first]))
    ((_, unread),) = llm._engine.replicas[0].in_flight
    assert unread._finalizer.atexit and not finished
    del llm, unread, _
    assert len(finished) == 1


def test_an_unread_step_that_failed_is_not_reported_again_at_exit(monkeypatch):
    def run_out(_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    unraisable = []
    monkeypatch.setattr(sys, "unraisablehook", unraisable.append)
    monkeypatch.setattr(jax, "block_until_ready", run_out)
    finalizer = PendingOutput(None, None, None, None)._finalizer
    assert not finalizer.alive and not unraisable


def test_threads_share_one_engine():
    llm, case = shared_llm("qwen3"), expected("qwen3")
    with ThreadPoolExecutor(3) as pool:
        answers = pool.map(lambda n: tokens(llm.generate(case["prompt"], greedy(n))), (24, 5, 17))
    assert list(answers) == [[case["greedy"][:n]] for n in (24, 5, 17)]


def test_weights_updated_under_an_open_stream_leave_no_old_pages(tmp_path):
    llm = load(add_tokenizer(copy_model("qwen3", tmp_path / "model")))
    next(stream := llm.stream(DOCUMENT, greedy(50)))
    weight = llm.model.layers[0].self_attn.qkv_proj.weight
    weight[...] = -weight[...]
    stream.close()
    assert tokens(llm.generate(DOCUMENT, greedy(9))) == tokens(
        load(llm.model).generate(DOCUMENT, greedy(9))
    )


def test_the_cache_and_the_rows_follow_the_work():
    llm = load("qwen3")
    engine, first = llm._engine, llm._engine.memory

    def make_room(count):
        prompts = (np.int32(random_prompt(300, n)) for n in range(count))
        engine.make_room([engine.processor.to_generate(x, greedy(300))[0] for x in prompts])
        return engine.memory

    assert make_room(1) == first
    assert (make_room(500).max_running, engine.memory.num_pages) == (64, (64 * 3,))


def test_a_batch_larger_than_the_memory_gets_what_there_is(monkeypatch):
    monkeypatch.setattr("lcattn.distributed.free_bytes", lambda devices: 2**24)
    engine = load("qwen3")._engine
    prompts = (np.int32(random_prompt(700, n)) for n in range(64))
    engine.make_room([engine.processor.to_generate(x, greedy(300))[0] for x in prompts])
    assert 32 < engine.memory.num_pages[0] < 64 * 4


@pytest.fixture
def traces(tmp_path, monkeypatch):
    """Runs a program in a new compiler that keeps programs on disk, and counts its traces."""
    monkeypatch.setattr(program_cache, "_folder", tmp_path)
    monkeypatch.setattr(program_cache, "PLATFORMS", ("cpu", "gpu"))
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("model",))

    def traces(factor, length, copy=0):
        seen, x = [], np.arange(length, dtype=np.float32)
        program = programs.program(lambda n, x: seen.append(n) or x * n, static_argnums=0)
        compiler = Compiler(mesh, "xla", progress=False)
        (compiled,) = compiler.wait([compiler.start(program, factor, x, copy=copy)])
        np.testing.assert_array_equal(compiled(x), factor * x)
        return len(seen)

    return traces


def test_a_kept_program_is_not_traced_again(traces, tmp_path):
    assert [traces(17, 5, copy=1), traces(17, 5), traces(17, 5, copy=1)] == [1, 0, 0]
    assert [traces(17, 6), traces(19, 5)] == [1, 1]
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert traces(17, 5) == 1


@pytest.mark.gpu
def test_a_program_from_jaxs_cache_can_be_copied_and_kept(traces, tmp_path):
    traces(23, 5)
    for path in tmp_path.iterdir():
        path.unlink()
    assert [traces(23, 5, copy=1), traces(23, 5)] == [1, 0]


def test_a_mixed_batch_through_the_kernels(kernels):
    """Packed and mixed steps, preemption and forks, with two groups of layers in decode."""
    config = dataclasses.replace(WIDE, dtype="float16", num_layers=10, windows=(), vocab_size=5000)
    model = Decoder(config, rngs=nnx.Rngs(0))
    llm = load(model, backend=kernels, max_model_len=1024, prefill_step=512)
    engine = with_pages(llm, 24)
    lengths = [5, 700, 250, 9, 129, 511, 20, 300, 256, 1] * 2
    prompts = [random_prompt(n, seed, 5000) for seed, n in enumerate(lengths)]
    results = llm.generate(prompts, greedy(300, n=2, logprobs=0))
    assert engine.replicas[0].scheduler.num_preemptions
    tiny = [random_prompt(1 + 3 * n, n, 5000) for n in range(14)]  # These get short rows.
    prompts, results = prompts + tiny, results + llm.generate(tiny, greedy(300, logprobs=0))
    logits_of = nnx.jit(lambda model, ids: jax.nn.log_softmax(model(ids, backend="xla")[0]))
    for prompt, result in zip(prompts, results, strict=True):
        for sample in result.samples:
            ids = np.pad(prompt + sample.token_ids, (0, 724 - len(prompt)))
            want = np.asarray(logits_of(model, ids[None]))[len(prompt) - 1 :][:300]
            chosen = want[np.arange(300), sample.token_ids]
            np.testing.assert_allclose(sample.logprobs, chosen, atol=0.05)
            assert (want.max(-1) - chosen).max() < 0.05
    assert_no_page_leaks(engine)


@pytest.mark.slow
def test_questions_on_a_document_decode_with_the_programs_that_were_started_for_them(
    shared_decodes,
):
    llm, document = load("qwen3"), random_prompt(780)
    (runner,) = llm._engine.replicas[0].runners
    runner.expect = lambda requests: setattr(runner, "_expected", requests)  # as on a GPU
    start, sizes = runner.compiler.start, []

    def watched(program, static, *arguments, **options):
        known = len(runner.compiler._programs)
        future = start(program, static, *arguments, **options)
        if program is programs.decode_layers and len(runner.compiler._programs) > known:
            sizes.append((len(arguments[1]), len(shared_decodes)))
        return future

    runner.compiler.start = watched
    llm.generate([[*document, n] for n in range(6)], [greedy(n) for n in (2, 3, 4, 4, 4, 5)])
    assert sizes == [(16, 0), (4, 0), (1, 0)] and shared_decodes


def test_a_bundle_sends_each_run_of_equal_rows_once():
    rows = np.random.default_rng(0).integers(99, size=(3, 4000), dtype=np.int32)
    tree = {"table": rows[[0, 0, 0, 1, 1, 0, *[2] * 10]], "small": np.ones((2, 2), np.float32)}
    bundle = programs.Bundle.of(tree, has_repeats=True)
    assert len(bundle.words) < 4 * 4000 + 99
    jax.tree.map(np.testing.assert_array_equal, jax.jit(programs.Bundle.open)(bundle), tree)
