"""`lcattn eval ruler`: its tasks hold their answers, and sparse attention keeps them."""

import collections
import json
import re

import pytest
import workloads
from support import FIXTURES
from vocabularies import byte_level

from lcattn.analysis import figures, ruler
from lcattn.analysis.haystack import Haystack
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
    thing = re.search(r"of the (\w+)\?", question)[1]
    return re.findall(rf"of the {thing} is (\d+)", document)


@pytest.mark.parametrize("task", ruler.TASKS)
def test_each_prompt_has_its_length_and_holds_its_answer(tmp_path, task):
    tokenizer = Tokenizer(byte_level(tmp_path))
    haystack = Haystack(Prompts(tokenizer, 260), "Some </s> words. " * 400, 3000, seed=1)
    trials = [ruler.make_trial(haystack, task, 3000, n, 5) for n in range(5)]
    for n, trial in enumerate(trials):
        text = tokenizer.decode(trial.prompt)
        assert set(solve(task, text)) == set(trial.case.expected)
        assert 2900 < len(trial.prompt) + trial.case.max_tokens <= 3000 and trial.prompt.max() < 256
        if task == "single":
            assert text.index(trial.case.expected[0]) / len(text) == pytest.approx(
                (n + 0.5) / 5, abs=0.07
            )
    assert len({trial.case.expected[0] for trial in trials}) == 5
    assert ruler.make_trial(haystack, task, 3000, 0, 5).prompt.tolist() == trials[0].prompt.tolist()


def test_only_whole_words_count():
    assert ruler.num_found(["123456", "ABCDE", "654321"], "ABCDE, ABCDE or 1234567; 654321.") == 2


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
    assert results[1]["density"][0] < 0.7
