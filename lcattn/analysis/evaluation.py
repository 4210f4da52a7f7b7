"""Compares attention settings on one loaded model: perplexity by position, and needle retrieval."""

import dataclasses
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lcattn.analysis.haystack import Haystack, fitted
from lcattn.engine.engine import Engine
from lcattn.engine.frontend.calls import run_to_end
from lcattn.engine.frontend.params import SamplingParams

type Settings = Mapping[str, Engine]

_ANSWER_TOKENS = 32
_ANSWER = SamplingParams(max_tokens=_ANSWER_TOKENS, temperature=0, repetition_penalty=1)


def perplexity(settings: Settings, tokens: np.ndarray, band: int) -> dict[str, Any]:
    edges = np.r_[0 : len(tokens) : band, len(tokens)]
    edges = edges[edges != 1]  # The first token has no score.
    results = []
    for name, engine in loaded(settings, len(tokens)):
        run_to_end(engine, [request := engine.processor.to_score(tokens)])
        request.raise_if_failed()
        scores = request.scores.logprobs.astype(np.float64)
        results.append(
            {
                "name": name,
                "perplexity": np.exp(-scores.mean()),
                "by_position": [np.exp(-x.mean()) for x in np.split(scores, edges[1:-1] - 1)],
                "cache_bytes": engine.memory.cache_bytes,
            }
        )
    return {"edges": edges.tolist(), "settings": results}


@dataclasses.dataclass(frozen=True)
class Needle:
    prompt: np.ndarray
    key: str


def hide_key(haystack: Haystack, length: int, depth: float, trial: int) -> Needle:
    key = str(random.Random(repr((haystack.seed, length, depth, trial))).randrange(10**5, 10**6))
    hidden = [(depth, f"The secret code of the vault is {key}. Remember it.")]
    question = "What is the secret code of the vault?"
    start = "" if haystack.can_chat else "The secret code of the vault is"

    def make(count: int) -> np.ndarray:
        return haystack.ask(haystack.with_hidden(count, hidden), question, start)

    return Needle(fitted(length, _ANSWER_TOKENS, make), key)


def needle(
    settings: Settings,
    haystack: Haystack,
    lengths: Sequence[int],
    depths: Sequence[float],
    trials: int,
) -> dict[str, Any]:
    """`found` is [lengths, depths]. Every setting gets the same prompts."""
    cells = list(itertools.product(depths, range(trials)))
    needles = [[hide_key(haystack, length, *cell) for cell in cells] for length in lengths]
    results = []
    for name, engine in loaded(settings, max(lengths)):
        answers = []
        for row in needles:
            requests = [engine.processor.to_generate(x.prompt, _ANSWER)[0] for x in row]
            run_to_end(engine, requests)
            answers += [
                {"key": x.key, "answer": engine.processor.result([request]).text or ""}
                for x, request in zip(row, requests, strict=True)
            ]
        found = np.reshape([x["key"] in x["answer"] for x in answers], (-1, len(depths), trials))
        results.append({"name": name, "found": found.sum(-1).tolist(), "answers": answers})
    return {"lengths": lengths, "depths": depths, "trials": trials, "settings": results}


def loaded(settings: Settings, longest: int) -> Iterator[tuple[str, Engine]]:
    """Each setting in turn, with one copy of the weights and one cache at a time."""
    for engine in settings.values():
        engine.config.policy.check_length(
            longest, f"{longest:,} tokens", engine.config.max_model_len
        )
        engine.planner.check_fits(longest)
    weights = None
    for name, engine in settings.items():
        engine.load(longest, weights)
        weights = engine.model
        yield name, engine
        engine.unload()
