"""Asks every attention setting the same questions, and compares each with dense attention."""

import dataclasses
import functools
import itertools
import math
import os
import random
import secrets
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lcattn.analysis import report
from lcattn.analysis.haystack import Haystack, fitted
from lcattn.analysis.ruler_tasks import MAX_QUESTIONS, TASKS, Question, Shape, found_in
from lcattn.attn.patterns import Dense
from lcattn.checks import whole_number
from lcattn.engine.engine import Engine
from lcattn.engine.frontend.calls import run_to_end
from lcattn.engine.frontend.params import SamplingParams
from lcattn.engine.frontend.processor import Processor
from lcattn.engine.request import Request
from lcattn.engine.scheduler.policy import Policy
from lcattn.files import local_path
from lcattn.progress import progress_bar

type Answer = dict[str, Any]


class Setting(NamedTuple):
    name: str
    engine: Engine
    policy: Policy


class Workload(NamedTuple):
    tasks: list[str]
    lengths: list[int]
    trials: int  # the documents for each task and length
    questions: int  # on each document, in the tasks that ask several

    @classmethod
    def checked(
        cls, tasks: Sequence[str] | str, lengths: Any, trials: int, questions: int
    ) -> "Workload":
        names = list(dict.fromkeys([tasks] if isinstance(tasks, str) else tasks))
        if (unknown := [name for name in names if name not in TASKS]) or not names:
            raise ValueError(f"unknown task {[*unknown, ''][0]!r}; use {', '.join(TASKS)}")
        return cls(
            names,
            sorted({whole_number("lengths", n, 1) for n in np.ravel(lengths).tolist() or [None]}),
            whole_number("trials", trials, 1),
            whole_number("questions", questions, 1, MAX_QUESTIONS),
        )


@dataclasses.dataclass(frozen=True)
class Trial:
    task: str
    length: int
    number: int
    questions: list[Question]
    shared: np.ndarray  # the tokens that all of its prompts start with
    endings: list[np.ndarray]

    def prompts(self) -> list[np.ndarray]:
        return [np.concatenate([self.shared, ending]) for ending in self.endings]


@dataclasses.dataclass(frozen=True, repr=False)
class Evaluation:
    """It prints as two tables. `results` is the content of `ruler.json`."""

    results: dict[str, Any]

    def plot(self) -> Any:
        """A matplotlib figure of each task's right answers, by length."""
        return report.plots().ruler(self.results)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes `ruler.json` and `ruler.png`."""
        report.write(local_path(folder), "ruler", self.results)
        report.save_plot(self.plot(), local_path(folder) / "ruler.png")

    def __repr__(self) -> str:
        tasks, possible = self.results["tasks"], self.results["possible"]
        counts = [["tokens", "setting", *tasks, "density", "seconds"]]
        changes = [
            ["tokens", "setting", "task", "against dense", "95% interval", "log-probability"]
        ]
        for n, length in enumerate(f"{x:,}" for x in self.results["lengths"]):
            for x in self.results["settings"]:
                found = (f"{a[n]}/{b}" for a, b in zip(x["found"], possible, strict=True))
                costs = (f"{x['density'][n]:.2f}", f"{x['seconds'][n]:.2f}")
                counts.append([length, x["name"], *found, *costs])
                for task, by_length in x.get("against_dense", {}).items():
                    change = by_length[n]
                    shown = ("{found:+d}", "{low:+.1f} to {high:+.1f}", "{logprob:+.3f}")
                    changes.append([length, x["name"], task, *(y.format(**change) for y in shown)])
        return "\n\n".join(report.as_text(rows) for rows in (counts, changes) if rows[1:])


def named_policies(processor: Processor, patterns: Any) -> dict[str, Policy]:
    """For one pattern, a list or a mapping of them. Dense attention is among the results."""
    if isinstance(patterns, Mapping):
        policies = {str(name): processor.policy(x) for name, x in patterns.items()}
    else:
        policies = {}
        for pattern in patterns if isinstance(patterns, list | tuple) else [patterns]:
            name = str((policy := processor.policy(pattern)).pattern)
            policies[f"{name} #{len(policies) + 1}" if name in policies else name] = policy
    if not any(x.pattern == Dense() for x in policies.values()):
        policies = {str(Dense()): processor.policy(Dense())} | policies
    return policies


def make_trial(haystack: Haystack, task: str, length: int, number: int, work: Workload) -> Trial:
    """The trials of a length take even steps in depth."""
    rng = random.Random(repr((haystack.seed, task, length, number)))
    case = TASKS[task](haystack, rng, Shape(length, (number + 0.5) / work.trials, work.questions))
    # A blank line ends the document, so it is tokenized once, and the questions apart from it.
    alone = [haystack.ask("A.", x.text, x.answer_start) for x in case.questions]
    num_shared = len(
        list(itertools.takewhile(lambda x: len(set(x)) == 1, zip(*alone, strict=False)))
    )
    endings = [x[num_shared:] for x in alone]
    first, *_ = case.questions

    def make(count: int) -> np.ndarray:
        return haystack.ask(case.document(count), first.text, first.answer_start)

    prompt = fitted(length, first.max_tokens + max(map(len, endings)) - len(endings[0]), make)
    shared = prompt[: len(prompt) - len(endings[0])]
    return Trial(task, length, number, case.questions, shared, endings)


def run(settings: Iterable[Setting], haystack: Haystack, work: Workload) -> dict[str, Any]:
    """The others are compared with the first dense setting, and there must be one."""
    *_, results = run_each(settings, haystack, work)
    return results


def run_each(
    settings: Iterable[Setting], haystack: Haystack, work: Workload
) -> Iterator[dict[str, Any]]:
    """The results so far, after each setting from that dense one on."""
    trials = [
        make_trial(haystack, task, length, number, work)
        for length in work.lengths
        for task in work.tasks
        for number in range(work.trials)
    ]
    each = {x.task: sum(len(question.expected) for question in x.questions) for x in trials}
    possible = [work.trials * each[task] for task in work.tasks]
    answers, dense = {}, None
    for setting in settings:
        setting.engine.clear_cache()
        for trial in trials:  # A cache that grew between trials would compile every step again.
            setting.engine.make_room(list(itertools.chain(*_requests(setting, trial))))
        shown = progress_bar(
            setting.engine.config.progress, trials, desc=setting.name, unit="prompt"
        )
        answers[setting.name] = [x for trial in shown for x in _answers(setting, trial)]
        if dense is None and setting.policy.pattern == Dense():
            dense = setting.name
        if dense is not None:
            summaries = [_summary(name, own, answers[dense], work) for name, own in answers.items()]
            found = {"possible": possible, "dense": dense, "settings": summaries}
            yield work._asdict() | {"seed": haystack.seed} | found


def interval(gained: int, lost: int, count: int) -> tuple[float, float]:
    """At 95%, for the change in right answers among `count` paired questions.

    It is Agresti and Min's (2005): Wald's interval, with half a question added to each outcome.
    """
    total, difference = count + 2, gained - lost
    error = math.sqrt(gained + lost + 1 - difference**2 / total)
    low, high = ((difference + x * error) * count / total for x in (-1.96, 1.96))
    return max(low, -count), min(high, count)


def _summary(name: str, answers: list[Answer], dense: list[Answer], work: Workload) -> Answer:
    def by_length(chosen: list[Answer], task: str = "all") -> list[list[Answer]]:
        of_task = [x for x in chosen if task in ("all", x["task"])]
        return [[x for x in of_task if x["length"] == length] for length in work.lengths]

    by_task = [by_length(answers, task) for task in work.tasks]
    firsts = by_length([x for x in answers if x["seconds"] is not None])
    summary: Answer = {
        "name": name,
        "found": [[sum(x["found"] for x in row) for row in rows] for rows in by_task],
        "logprob": [
            [statistics.mean(x["logprob"] for x in row) for row in rows] for rows in by_task
        ],
        "density": [statistics.mean(x["density"] for x in row) for row in firsts],
        # The first prompts of a length compile.
        "seconds": [statistics.median_low(x["seconds"] for x in row) for row in firsts],
    }
    if answers is not dense:
        summary["against_dense"] = {
            task: list(map(_change, by_length(answers, task), by_length(dense, task)))
            for task in [*work.tasks, *["all"] * (len(work.tasks) > 1)]
        }
    return summary | {"answers": answers}


def _change(answers: list[Answer], dense: list[Answer]) -> dict[str, Any]:
    own, other = (
        np.concatenate([found_in(x["answer"], x["expected"]) for x in some])
        for some in (answers, dense)
    )
    gained, lost = int((own & ~other).sum()), int((other & ~own).sum())
    low, high = interval(gained, lost, len(own))
    logprob = statistics.mean(
        a["logprob"] - b["logprob"] for a, b in zip(answers, dense, strict=True)
    )
    return {"found": gained - lost, "lost": lost, "low": low, "high": high, "logprob": logprob}


def _requests(setting: Setting, trial: Trial) -> tuple[list[Request], list[Request]]:
    """Those that answer each question, and those that score its right answer."""
    engine, processor, policy = setting.engine, setting.engine.processor, setting.policy
    greedy = functools.partial(SamplingParams, temperature=0, repetition_penalty=1)
    namespace = secrets.token_bytes() if engine.tiers.disk else b""
    generating, scoring = list[Request](), list[Request]()
    for question, prompt in zip(trial.questions, trial.prompts(), strict=True):
        params = greedy(max_tokens=question.max_tokens)
        generating += processor.to_generate(prompt, params, policy, namespace=namespace)
        text = processor.prompts.document(
            question.answer or f" {', '.join(question.expected)}", False
        )
        right = processor.prompts.continuation(prompt, text)
        scoring.append(
            Request(plan=generating[-1].plan, tokens=right.tolist(), first_scored=len(prompt))
        )
    return generating, scoring


def _answers(setting: Setting, trial: Trial) -> list[Answer]:
    """The first question is timed by itself, with nothing cached. The rest share its prefill."""
    engine, (generating, scoring) = setting.engine, _requests(setting, trial)
    engine.clear_cache()
    started, seconds = time.perf_counter(), None
    for _ in engine.run([generating[:1]]):
        if seconds is None and generating[0].tokens:
            seconds = time.perf_counter() - started
    run_to_end(engine, generating[1:] + scoring, shows_progress=False)

    answers = []
    for question, request, scored in zip(trial.questions, generating, scoring, strict=True):
        result = engine.processor.result([request])
        scored.raise_if_failed()
        answer = {
            "task": trial.task,
            "length": trial.length,
            "document": trial.number,
            "expected": question.expected,
            "answer": result.text,
            "found": sum(found_in(result.text or "", question.expected)),
            "logprob": float(scored.scores.logprobs.sum()),
            "density": result.density,
            "estimated_recall": result.estimated_recall,
            "seconds": seconds if request is generating[0] else None,
        }
        answers.append(answer)
    return answers
