"""`lcattn eval ruler`: its tasks hold their answers, and sparse attention keeps them."""

import collections
import contextlib
import json
import re
import sys

import numpy as np
import pytest
import trained
import workloads
from support import FIXTURES, load
from vocabularies import byte_level

import lcattn
from lcattn.analysis import figures, ruler, ruler_tasks
from lcattn.analysis.haystack import Haystack
from lcattn.checkpoints.checkpoint import Checkpoint
from lcattn.checkpoints.hub import DEFAULT_MODEL
from lcattn.checkpoints.text.tokenizer import Tokenizer
from lcattn.engine.frontend.prompts import Prompts


def solve(task, text):
    """The answer, read from the prompt alone."""
    document, question = text.rsplit("\n\n", 1)
    if task == "frequent-words":
        return [word for word, _ in collections.Counter(document.split()).most_common(3)]
    if task == "variables":
        holders = re.findall(r"\d{6}", question)[:1]
        for name, source in re.findall(r"VAR (\w+) = (?:VAR )?(\w+)", document):
            holders += [name] * (source in holders)
        return holders[1:]
    if task == "table":
        return [
            dict(x.split(": ") for x in document.splitlines())[re.search(r"of (\w+)", question)[1]]
        ]
    if task == "quote":
        cue = question.partition("words: ")[2]
        _, after = document.split(cue[: len(cue) // 2])  # The answer starts with it too.
        return [after]
    thing = re.search(r"of the ((?:\w+ )?\w+)\?", question)[1]
    if task == "two-hops":
        (keeper,) = re.findall(rf"keeper of the {thing} is (\w+)", document)
        return re.findall(rf"number of {keeper} is (\d+)", document)
    return re.findall(rf"of the {thing} is (\d+)", document)


@pytest.mark.parametrize("task", ruler_tasks.TASKS)
def test_each_prompt_has_its_length_and_holds_its_answer(tmp_path, task):
    tokenizer = Tokenizer(byte_level(tmp_path))
    text = " ".join(f"Some </s> words on page {n}." for n in range(200))
    haystack = Haystack(Prompts(tokenizer, 260), text, 3000, seed=1)
    work = ruler.Workload([task], [3000], 5, 12)
    trials = [ruler.make_trial(haystack, task, 3000, n, work) for n in range(5)]
    for n, trial in enumerate(trials):
        assert len({x.text for x in trial.questions}) == (
            12 if task in ruler_tasks.MANY_QUESTIONS else 1
        )
        depths = []
        for question, prompt in zip(trial.questions, trial.prompts(), strict=True):
            text = tokenizer.decode(prompt)
            if task == "quote":
                assert solve(task, text)[0].startswith(f" {question.expected[0]} ")
            else:
                assert sorted(set(solve(task, text))) == sorted(question.expected)
            assert 2850 < len(prompt) + question.max_tokens <= 3000 and prompt.max() < 256
            depths.append(text.index(question.expected[0]) / len(text))
        if task == "single":
            assert depths == pytest.approx([(n + 0.5) / 5], abs=0.07)
        if task in ("facts", "table"):
            assert depths == pytest.approx([(n + 0.5) / 12 for n in range(12)], abs=0.07)
    assert len({trial.questions[0].expected[0] for trial in trials}) >= 5 - (task == "quote")
    again = ruler.make_trial(haystack, task, 3000, 0, work)
    assert again.prompts()[0].tolist() == trials[0].prompts()[0].tolist()


def test_quotes_come_from_the_part_of_a_text_that_does_not_repeat(tmp_path):
    prompts = Prompts(tokenizer := Tokenizer(byte_level(tmp_path)), 260)
    distinct = " ".join(f"Some words on page {n}." for n in range(50))
    footers, work = " All rights are reserved." * 200, ruler.Workload(["quote"], [3000], 1, 12)
    trial = ruler.make_trial(Haystack(prompts, distinct + footers, 3000, 1), "quote", 3000, 0, work)
    assert len({x.text for x in trial.questions}) == 12
    for question, prompt in zip(trial.questions, trial.prompts(), strict=True):
        document = tokenizer.decode(prompt).rpartition("\n\n")[0]
        _, after = document.split(question.answer_start)
        assert after.startswith(question.answer)
    with pytest.raises(ValueError, match="too few distinct passages to quote 12"):
        ruler.make_trial(Haystack(prompts, footers, 3000, 1), "quote", 3000, 0, work)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("task", ruler_tasks.MANY_QUESTIONS)
def test_prompts_have_the_tokens_that_each_would_get_alone(task):
    prompts = Prompts(tokenizer := Checkpoint.open(DEFAULT_MODEL).tokenizer, 49152)
    haystack = Haystack(prompts, workloads.long_text(20_000), 3000, seed=0)
    trial = ruler.make_trial(haystack, task, 3000, 0, ruler.Workload([task], [3000], 1, 24))
    text = tokenizer.decode(trial.shared).partition("user\n")[2]
    for question, prompt in zip(trial.questions, trial.prompts(), strict=True):
        alone = haystack.ask(text.rpartition("\n\n")[0], question.text, question.answer_start)
        assert prompt.tolist() == alone.tolist() and question.expected[0] in text


def test_only_whole_words_count():
    expected = ["123456", "ABCDE", "654321", "or, 1234567", "ABCDE 1234567"]
    found = ruler_tasks.found_in("ABCDE, ABCDE or 1234567; 654321.", expected)
    assert found == [False, True, True, True, False]


@pytest.mark.parametrize(
    ("gain", "loss", "count"), [(0.02, 0.1, 48), (0.1, 0.1, 192), (0, 0.03, 480)]
)
def test_the_interval_holds_the_true_change_19_times_in_20(gain, loss, count):
    draws = np.random.default_rng(0).multinomial(count, [gain, loss, 1 - gain - loss], 4000)
    low, high = np.transpose([ruler.interval(*x[:2], count) for x in draws])
    assert 0.93 < np.mean((low <= count * (gain - loss)) & (count * (gain - loss) <= high)) < 0.985


@pytest.mark.slow
def test_a_users_pattern_is_compared_with_dense_on_one_prefill(byte_model, tmp_path, monkeypatch):
    class Near(lcattn.Pattern):
        def keys(self, grid):
            return [lcattn.Band(farthest=20)]

    llm, trials, make = load(byte_model), [], ruler.make_trial
    monkeypatch.setattr(ruler, "make_trial", lambda *x: trials.append(make(*x)) or trials[-1])
    found = llm.evaluate(Near(), 1000, tasks=["facts"], trials=1, questions=3)
    dense, near = found.results["settings"]
    assert (dense["name"], near["name"], found.results["possible"]) == ("Dense()", "Near", [3])
    assert llm._engine.tiers.hit_tokens["device"] == 2 * 5 * 768
    prompt, answer = trials[0].prompts()[2].tolist(), dense["answers"][2]
    right = llm.tokenizer.encode(f" {answer['expected'][0]}", add_special_tokens=False)
    assert answer["logprob"] == pytest.approx(
        llm.score(prompt + right)[-len(right) :].sum(), abs=1e-3
    )
    (change,) = near["against_dense"]["facts"]
    assert change["logprob"] == pytest.approx(near["logprob"][0][0] - dense["logprob"][0][0])
    assert change["logprob"] != 0 and "95% interval" in str(found)
    found.save(tmp_path)
    assert json.loads((tmp_path / "ruler.json").read_text())["dense"] == "Dense()"
    with pytest.raises(ValueError, match="questions=999 must be 256 or less"):
        llm.evaluate("adaptive", 1000, questions=999)


@pytest.mark.slow
def test_the_cache_has_its_last_size_before_the_first_trial(byte_model, monkeypatch):
    def answers(setting, trial):
        plans.append(setting.engine.memory)
        found = real(setting, trial)
        plans.append(setting.engine.memory)
        return found

    llm, plans, real = load(byte_model), [], ruler._answers
    initial = llm._engine.memory
    monkeypatch.setattr(ruler, "_answers", answers)
    llm.evaluate("dense", 1200, tasks=["single", "table"], trials=1, questions=20)
    assert plans == [plans[0]] * 4 and plans[0].num_pages > initial.num_pages


def test_the_benchmark_keeps_the_settings_that_ran_before_one_failed(
    byte_model, tmp_path, monkeypatch
):
    def answers(setting, trial):
        config = setting.engine.config
        if config.policy.config.weight_formats:
            raise MemoryError
        ran.append((setting.policy.pattern, config.cache_dtype is not None))
        scores = {"found": 0, "logprob": -1.0, "density": 1.0, "seconds": 1.0}
        return [{"task": trial.task, "length": 600, "answer": "", "expected": ["1"]} | scores]

    def main(*settings):
        flags = ["--length", 600, "--trials", 1, "--questions", 1, "--tasks", "facts"]
        words = ["", byte_model, tmp_path / "text", tmp_path, *flags, "--settings", *settings]
        monkeypatch.setattr(sys, "argv", list(map(str, words)))
        trained.main()

    ran, sparse = [], "adaptive:0.9+fp8-cache"
    (tmp_path / "text").write_text("Some words. " * 100)
    monkeypatch.setattr(ruler, "_answers", answers)
    monkeypatch.setattr(workloads, "smollm3", lambda folder, _: contextlib.nullcontext(folder))
    monkeypatch.setenv(trained.ASYNC_DISPATCH_VARIABLE, "0")
    with pytest.raises(ValueError, match="unknown option 'fp4'"):
        main(sparse, "dense+fp4")
    with pytest.raises(MemoryError):
        main(sparse, "dense+fp8-weights")
    assert ran == [(lcattn.Dense(), False), (lcattn.Adaptive(0.9), True)]
    saved = json.loads((tmp_path / "ruler.json").read_text())
    assert [x["name"] for x in saved["settings"]] == ["dense", sparse]


def test_lost_and_gained_answers_are_counted_in_pairs():
    def answers(*texts):
        return [{"expected": ["1"], "answer": x, "logprob": -1.0} for x in texts]

    change = ruler._change(answers("1", "2", "2", "2", "1"), answers("2", "1", "1", "2", "1"))
    assert (change["found"], change["lost"]) == (-1, 2) and change["low"] < -1 < change["high"]


@pytest.mark.slow
def test_the_command_writes_a_table_json_and_a_plot(run, model, tmp_path):
    (tmp_path / "text").write_text("Some words. " * 200)
    flags = ["--attention=dense", "--attention=a-shape:4,16", "--text-file", tmp_path / "text"]
    flags += ["--tasks=single,multi-value", "--lengths=1000", "--trials=2", "--output", tmp_path]
    status, out, _ = run("eval", "ruler", "--model", model, *flags)
    results = json.loads((tmp_path / "ruler.json").read_text())
    dense, sparse = results["settings"]
    assert status == 0 and out.splitlines()[1].split()[:5] == [
        "1,000",
        "dense",
        "0/2",
        "0/8",
        "1.00",
    ]
    assert sparse["density"][0] < dense["density"][0] == 1 and len(sparse["answers"]) == 4
    assert (tmp_path / "ruler.png").exists()
    stored = json.loads((FIXTURES / "ruler-v1.json").read_text())
    assert stored.keys() <= results.keys() and stored["settings"][0].keys() <= dense.keys()
    assert figures.ruler(stored)._repr_png_()
    assert "unknown task 'x'" in run("eval", "ruler", "--tasks=x", "--output", tmp_path)[2]


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.timeout(1200)
def test_sparse_patterns_keep_the_needles_of_a_trained_model(run, tmp_path):
    (tmp_path / "text").write_text(workloads.long_text(40_000), "utf-8")
    names = ["dense", "adaptive", "vertical-slash:200,400", "a-shape:128,512"]
    flags = ["--tasks=single", "--lengths=4096", "--trials=3", "--text-file", tmp_path / "text"]
    flags += [f"--attention={name}" for name in names]
    assert run("eval", "ruler", "--dtype=float32", "--output", tmp_path, *flags)[0] == 0
    results = json.loads((tmp_path / "ruler.json").read_text())["settings"]
    dense, adaptive, lines, local = (setting["found"][0][0] for setting in results)
    assert min(adaptive, lines) >= dense > local
    assert results[1]["density"][0] < 0.85
