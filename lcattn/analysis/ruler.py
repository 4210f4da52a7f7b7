"""Retrieval and tracing tasks of the kinds in RULER (Hsieh et al., 2024), made from a seed."""

import dataclasses
import functools
import random
import re
import statistics
import string
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lcattn.analysis.evaluation import Settings, loaded
from lcattn.analysis.haystack import Haystack, Hidden, fitted
from lcattn.engine.engine import Engine
from lcattn.engine.frontend.params import SamplingParams
from lcattn.progress import progress_bar

_THINGS = ("vault", "tower", "garden", "castle", "museum", "cellar", "bakery", "lighthouse")
_COUNT = 4  # of keys, of values, and of variables in a chain
_NUM_WORDS, _NUM_FREQUENT = 40, 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    document: Callable[[int], str]  # given the amount of filler
    question: str
    answer_start: str
    expected: list[str]
    max_tokens: int = 16


type Task = Callable[[Haystack, random.Random, float], Case]
"""The last argument is the trial's depth."""


def _needles(haystack: Haystack, rng: random.Random, depth: float, *, num_keys: int) -> Case:
    """The secret number of one thing. Those of any others lie at random depths."""
    things, numbers = rng.sample(_THINGS, num_keys), _numbers(rng, num_keys)
    depths = [depth, *(rng.random() for _ in things[1:])]
    facts = (f"secret number of the {x} is {n}." for x, n in zip(things, numbers, strict=True))
    hidden = [(at, f"The {x} Remember it: the {x}") for at, x in zip(depths, facts, strict=True)]
    return Case(
        document=_in(haystack, hidden),
        question=f"What is the secret number of the {things[0]}?",
        answer_start=f"The secret number of the {things[0]} is",
        expected=numbers[:1],
    )


def _multi_value(haystack: Haystack, rng: random.Random, depth: float) -> Case:
    thing, numbers = rng.choice(_THINGS), _numbers(rng, _COUNT)
    hidden = [(rng.random(), f"One of the secret numbers of the {thing} is {x}.") for x in numbers]
    return Case(
        document=_in(haystack, hidden),
        question=f"What are all {_COUNT} secret numbers of the {thing}?",
        answer_start=f"The {_COUNT} secret numbers of the {thing} are",
        expected=numbers,
        max_tokens=48,
    )


def _variables(haystack: Haystack, rng: random.Random, depth: float) -> Case:
    """A value is passed along a chain of variables, and another along a second chain."""
    names, values, hidden = _words(rng, 2 * _COUNT, string.ascii_uppercase), _numbers(rng, 2), []
    for value, chain in zip(values, (names[:_COUNT], names[_COUNT:]), strict=True):
        sources = [value, *(f"VAR {name}" for name in chain[:-1])]
        depths = sorted(rng.random() for _ in chain)
        for at, name, source in zip(depths, chain, sources, strict=True):
            hidden.append((at, f"VAR {name} = {source}."))
    return Case(
        document=_in(haystack, hidden),
        question=f"Which variables get the value {values[0]}, directly or from another variable?",
        answer_start=f"The {_COUNT} variables that get the value {values[0]} are",
        expected=names[:_COUNT],
        max_tokens=40,
    )


def _frequent_words(haystack: Haystack, rng: random.Random, depth: float) -> Case:
    """Made-up words in place of the text. The share of the `n`th goes as `1 / (n + 1) ** 2`."""
    words, seed = _words(rng, _NUM_WORDS, string.ascii_lowercase), rng.random()
    ends = np.cumsum(1 / np.arange(2, _NUM_WORDS + 2) ** 2)

    def document(count: int) -> str:
        times = np.diff(np.round(count * ends / ends[-1]), prepend=0).astype(int)
        drawn = np.repeat(words, times).tolist()
        random.Random(seed).shuffle(drawn)
        return " ".join(drawn)

    return Case(
        document=document,
        question=f"Which {_NUM_FREQUENT} words appear most often in the text above?",
        answer_start=f"The {_NUM_FREQUENT} most frequent words are",
        expected=words[:_NUM_FREQUENT],
        max_tokens=24,
    )


TASKS: dict[str, Task] = {
    "single": functools.partial(_needles, num_keys=1),
    "multi-key": functools.partial(_needles, num_keys=_COUNT),
    "multi-value": _multi_value,
    "variables": _variables,
    "frequent-words": _frequent_words,
}


@dataclasses.dataclass(frozen=True)
class Trial:
    task: str
    length: int
    case: Case
    prompt: np.ndarray


def make_trial(haystack: Haystack, task: str, length: int, number: int, trials: int) -> Trial:
    """The trials of a length take even steps in depth."""
    rng = random.Random(repr((haystack.seed, task, length, number)))
    case = TASKS[task](haystack, rng, (number + 0.5) / trials)

    def make(count: int) -> np.ndarray:
        return haystack.ask(case.document(count), case.question, case.answer_start)

    return Trial(task, length, case, fitted(length, case.max_tokens, make))


def num_found(expected: Sequence[str], answer: str) -> int:
    """How many of `expected` the answer has as whole words."""
    return len(set(expected) & set(re.findall(r"[A-Za-z0-9]+", answer)))


def run(
    settings: Settings,
    haystack: Haystack,
    tasks: Sequence[str],
    lengths: Sequence[int],
    trials: int,
) -> dict[str, Any]:
    """Every setting gets the same prompts, one at a time and with nothing cached."""
    everything = [
        make_trial(haystack, task, length, number, trials)
        for length in lengths
        for task in tasks
        for number in range(trials)
    ]
    results = []
    for name, engine in loaded(settings, max(lengths)):
        shown = progress_bar(engine.config.progress, everything, desc=name, unit="prompt")
        answers = [_answer(engine, trial) for trial in shown]
        by_length = [[x for x in answers if x["length"] == length] for length in lengths]
        found = [
            [sum(x["found"] for x in row if x["task"] == task) for row in by_length]
            for task in tasks
        ]
        results.append(
            {
                "name": name,
                "found": found,
                "density": [statistics.mean(x["density"] for x in row) for row in by_length],
                # The first prompts of a length compile.
                "seconds": [statistics.median_low(x["seconds"] for x in row) for row in by_length],
                "answers": answers,
            }
        )
    each = {trial.task: len(trial.case.expected) for trial in everything}
    return {
        "tasks": tasks,
        "lengths": lengths,
        "trials": trials,
        "possible": [trials * each[task] for task in tasks],
        "settings": results,
    }


def _answer(engine: Engine, trial: Trial) -> dict[str, Any]:
    params = SamplingParams(max_tokens=trial.case.max_tokens, temperature=0, repetition_penalty=1)
    requests = engine.processor.to_generate(trial.prompt, params)
    engine.reset_prefix_cache()
    started, seconds = time.perf_counter(), None
    for _ in engine.run([requests]):
        if seconds is None and requests[0].tokens:
            seconds = time.perf_counter() - started
    result = engine.processor.result(requests)
    return {
        "task": trial.task,
        "length": trial.length,
        "expected": trial.case.expected,
        "answer": result.text,
        "found": num_found(trial.case.expected, result.text or ""),
        "density": result.density,
        "estimated_recall": result.estimated_recall,
        "seconds": seconds,
    }


def _in(haystack: Haystack, hidden: Hidden) -> Callable[[int], str]:
    return functools.partial(haystack.with_hidden, hidden=hidden)


def _numbers(rng: random.Random, count: int) -> list[str]:
    return list(map(str, rng.sample(range(10**5, 10**6), count)))


def _words(rng: random.Random, count: int, letters: str) -> list[str]:
    words: dict[str, None] = {}
    while len(words) < count:
        words["".join(rng.choices(letters, k=5))] = None
    return list(words)
