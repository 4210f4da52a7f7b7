"""Compares attention settings on one loaded model: perplexity by position, and needle retrieval."""

import dataclasses
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lcattn.checkpoints.chat_template import ChatOptions
from lcattn.engine.calls import run_to_end
from lcattn.engine.engine import Engine
from lcattn.engine.params import SamplingParams
from lcattn.engine.prompts import Prompts

type Settings = Mapping[str, Engine]

_ANSWER = SamplingParams(max_tokens=32, temperature=0, repetition_penalty=1)
_PEOPLE = ("baker", "pilot", "farmer", "teacher", "sailor", "painter", "doctor", "gardener")
_DEEDS = ("walked past", "talked about", "looked at", "waited near", "wrote about", "returned to")
_PLACES = ("old bridge", "market", "harbour", "library", "green hill", "station", "orchard")


def perplexity(settings: Settings, tokens: np.ndarray, band: int) -> dict[str, Any]:
    edges = np.r_[0 : len(tokens) : band, len(tokens)]
    edges = edges[edges != 1]  # The first token has no score.
    results = []
    for name, engine in _loaded(settings, len(tokens)):
        run_to_end(engine, [request := engine.processor.to_score(tokens)])
        request.raise_if_failed()
        scores = request.scores.astype(np.float64)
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


class Haystack:
    """Hides keys in a text; by default, in seeded sentences that hold no number."""

    def __init__(self, prompts: Prompts, text: str | None, longest: int, seed: int) -> None:
        self._prompts, self._seed = prompts, seed
        self._tokenizer = prompts.tokenizer("the needle test")
        if text is None:
            pick = random.Random(seed).choice
            sentences = (
                f"The {pick(_PEOPLE)} {pick(_DEEDS)} the {pick(_PLACES)}."
                for _ in itertools.count()
            )
            text = " ".join(itertools.islice(sentences, longest // 6 + 1))
        self._tokens = self._tokenizer.encode(self._tokenizer.as_text(text))
        if len(self._tokens) < longest:
            raise ValueError(
                f"the text has {len(self._tokens):,} tokens, and the longest length is "
                f"{longest:,}; give a longer text, or none"
            )

    def hide(self, length: int, depth: float, trial: int) -> Needle:
        """A prompt that, with its answer, is just within `length` tokens."""
        key = str(random.Random(repr((self._seed, length, depth, trial))).randrange(10**5, 10**6))
        size = length - (_ANSWER.max_tokens or 0)
        count = size - len(self._prompt(0, depth, key))
        while count > 0 and (excess := len(prompt := self._prompt(count, depth, key)) - size) > 0:
            count -= excess
        if count <= 0:
            raise ValueError(f"length {length} leaves no room around the needle; use 256 or more")
        return Needle(prompt, key)

    def _prompt(self, count: int, depth: float, key: str) -> np.ndarray:
        text = self._tokenizer.decode(self._tokens[:count], skip_special_tokens=True)
        at = round(depth * len(text))
        # After a sentence if one ends nearby, and otherwise after a word.
        at = next(
            (n + 1 for end in (". ", " ") if (n := text.rfind(end, max(0, at - 400), at)) >= 0), at
        )
        needle = f" The secret code of the vault is {key}. Remember it. "
        question = "\n\nWhat is the secret code of the vault?"
        question += "" if self._prompts.can_chat else " The secret code of the vault is"
        whole = self._tokenizer.as_text(text[:at] + needle + text[at:].lstrip() + question)
        thinks = self._prompts.template_reads("enable_thinking")
        options = ChatOptions(chat_template_kwargs={"enable_thinking": False} if thinks else None)
        return self._prompts.question(whole, False, options)


def needle(
    settings: Settings,
    haystack: Haystack,
    lengths: Sequence[int],
    depths: Sequence[float],
    trials: int,
) -> dict[str, Any]:
    """`found` is [lengths, depths]. Every setting gets the same prompts."""
    cells = list(itertools.product(depths, range(trials)))
    needles = [[haystack.hide(length, *cell) for cell in cells] for length in lengths]
    results = []
    for name, engine in _loaded(settings, max(lengths)):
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


def _loaded(settings: Settings, longest: int) -> Iterator[tuple[str, Engine]]:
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
        del engine.runner
