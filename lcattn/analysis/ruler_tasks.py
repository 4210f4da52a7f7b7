"""Retrieval and tracing tasks of the kinds in RULER (Hsieh et al., 2024), made from a seed."""

import dataclasses
import functools
import itertools
import math
import random
import re
import string
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lcattn.analysis.haystack import Haystack, Hidden

_THINGS = ("vault", "tower", "garden", "castle", "museum", "cellar", "bakery", "lighthouse")
_COUNT = 4  # of keys, of values, and of variables in a chain
_NUM_WORDS, _NUM_FREQUENT = 40, 3


_COLOURS = (
    *("red", "blue", "green", "black", "white", "yellow", "purple", "orange"),
    *("silver", "golden", "brown", "grey", "pink", "crimson", "violet", "amber"),
)
_MORE_THINGS = (*_THINGS, "stable", "temple", "forge", "mill", "barn", "chapel", "tavern", "gate")
MAX_QUESTIONS = len(_COLOURS) * len(_MORE_THINGS)
_PASSAGE = re.compile(r"(?<!\S)(\S.{59,119}?\S)(\s.{24,39}?\w)\s", re.DOTALL)
"""The start of a passage to quote, and the words that follow it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Question:
    text: str
    answer_start: str
    expected: list[str]
    answer: str = ""  # as the model should go on; by default, `expected` with commas
    max_tokens: int = 16


@dataclasses.dataclass(frozen=True)
class Case:
    document: Callable[[int], str]  # given the amount of filler
    questions: list[Question]


class Shape(NamedTuple):
    length: int
    depth: float  # of a single fact
    num_questions: int  # in the tasks that ask several


type Task = Callable[[Haystack, random.Random, Shape], Case]


def _needles(haystack: Haystack, rng: random.Random, shape: Shape, *, num_keys: int) -> Case:
    """The secret number of one thing. Those of any others lie at random depths."""
    things, numbers = rng.sample(_THINGS, num_keys), _numbers(rng, num_keys)
    depths = [shape.depth, *(rng.random() for _ in things[1:])]
    facts = (f"secret number of the {x} is {n}." for x, n in zip(things, numbers, strict=True))
    hidden = [(at, f"The {x} Remember it: the {x}") for at, x in zip(depths, facts, strict=True)]
    question = Question(
        text=f"What is the secret number of the {things[0]}?",
        answer_start=f"The secret number of the {things[0]} is",
        expected=numbers[:1],
    )
    return Case(_in(haystack, hidden), [question])


def _multi_value(haystack: Haystack, rng: random.Random, shape: Shape) -> Case:
    thing, numbers = rng.choice(_THINGS), _numbers(rng, _COUNT)
    hidden = [(rng.random(), f"One of the secret numbers of the {thing} is {x}.") for x in numbers]
    question = Question(
        text=f"What are all {_COUNT} secret numbers of the {thing}?",
        answer_start=f"The {_COUNT} secret numbers of the {thing} are",
        expected=numbers,
        max_tokens=48,
    )
    return Case(_in(haystack, hidden), [question])


def _variables(haystack: Haystack, rng: random.Random, shape: Shape) -> Case:
    """A value is passed along a chain of variables, and another along a second chain."""
    names, values, hidden = _words(rng, 2 * _COUNT, string.ascii_uppercase), _numbers(rng, 2), []
    for value, chain in zip(values, (names[:_COUNT], names[_COUNT:]), strict=True):
        sources = [value, *(f"VAR {name}" for name in chain[:-1])]
        depths = sorted(rng.random() for _ in chain)
        for at, name, source in zip(depths, chain, sources, strict=True):
            hidden.append((at, f"VAR {name} = {source}."))
    question = Question(
        text=f"Which variables get the value {values[0]}, directly or from another variable?",
        answer_start=f"The {_COUNT} variables that get the value {values[0]} are",
        expected=names[:_COUNT],
        max_tokens=40,
    )
    return Case(_in(haystack, hidden), [question])


def _frequent_words(haystack: Haystack, rng: random.Random, shape: Shape) -> Case:
    """Made-up words in place of the text. The share of the `n`th goes as `1 / (n + 1) ** 2`."""
    words, seed = _words(rng, _NUM_WORDS, string.ascii_lowercase), rng.random()
    ends = np.cumsum(1 / np.arange(2, _NUM_WORDS + 2) ** 2)

    def document(count: int) -> str:
        times = np.diff(np.round(count * ends / ends[-1]), prepend=0).astype(int)
        drawn = np.repeat(words, times).tolist()
        random.Random(seed).shuffle(drawn)
        return " ".join(drawn)

    question = Question(
        text=f"Which {_NUM_FREQUENT} words appear most often in the text above?",
        answer_start=f"The {_NUM_FREQUENT} most frequent words are",
        expected=words[:_NUM_FREQUENT],
        max_tokens=24,
    )
    return Case(document, [question])


def _facts(haystack: Haystack, rng: random.Random, shape: Shape) -> Case:
    """Facts of one form, which differ in two words and a number. Each is asked for."""
    facts = list(zip(_places(rng, shape), _numbers(rng, shape.num_questions), strict=True))
    sentences = [f"The secret number of the {place} is {number}." for place, number in facts]
    questions = [_number_of(f"the secret number of the {x}", number) for x, number in facts]
    return Case(_in(haystack, _spread(sentences)), questions)


def _table(haystack: Haystack, rng: random.Random, shape: Shape) -> Case:
    """Keys and values in place of the text. Those that are asked for lie evenly among the rest."""
    count = shape.num_questions
    keys = _words(rng, count + shape.length // 6, string.ascii_lowercase, 6)
    values = [str(rng.randrange(10**5, 10**6)) for _ in keys]
    rows = [f"{key}: {value}" for key, value in zip(keys, values, strict=True)]

    def document(tokens: int) -> str:  # No row takes less than 6 tokens.
        others = _spread(rows[count : count + tokens // 6])
        return "\n".join(row for _, row in sorted([*_spread(rows[:count]), *others]))

    pairs = zip(keys[:count], values, strict=False)
    return Case(document, [_number_of(f"the value of {key} in the table", x) for key, x in pairs])


def _two_hops(haystack: Haystack, rng: random.Random, shape: Shape) -> Case:
    """One fact names a place's keeper, and another, anywhere else, gives that keeper's number."""
    count = shape.num_questions
    names = [x.capitalize() for x in _words(rng, count, string.ascii_lowercase)]
    facts = list(zip(_places(rng, shape), names, _numbers(rng, count), strict=True))
    keepers = [f"The keeper of the {place} is {name}." for place, name, _ in facts]
    badges = [(rng.random(), f"The badge number of {name} is {x}.") for _, name, x in facts]
    questions = [_number_of(f"the badge number of the keeper of the {x}", n) for x, _, n in facts]
    return Case(_in(haystack, [*_spread(keepers), *badges]), questions)


def _quote(haystack: Haystack, rng: random.Random, shape: Shape) -> Case:
    """Passages of the text itself, whose starts occur in it once.

    Each is the next one from an even step in depth, or if none follows, the last one before it.
    """
    whole = haystack.with_hidden(shape.length, [])
    surely_kept = haystack.with_hidden(max(shape.length - 512, 0), [])
    questions, tried = list[Question](), set[int]()

    def next_usable(places: Iterable[int]) -> re.Match[str] | None:
        for at in itertools.filterfalse(tried.__contains__, places):
            tried.add(at)
            found = _PASSAGE.match(surely_kept, at)
            if found and len(words_of(found[2])) >= 3 and whole.count(found[1]) == 1:
                return found
        return None

    for n in range(shape.num_questions):
        start = int((n + rng.random()) / shape.num_questions * max(len(surely_kept) - 256, 0))
        passage = next_usable(range(start, len(surely_kept))) or next_usable(reversed(range(start)))
        if passage is None:
            raise ValueError(
                f"{shape.length:,} tokens of the text have too few distinct passages to quote "
                f"{shape.num_questions}; give another text, a greater length or fewer questions"
            )
        question = Question(
            text=f"Quote the passage of the text above that begins with these words: {passage[1]}",
            answer_start=passage[1],
            expected=[passage[2].strip()],
            answer=passage[2],
            max_tokens=48,
        )
        questions.append(question)
    return Case(_in(haystack, []), questions)


ONE_QUESTION: dict[str, Task] = {
    "single": functools.partial(_needles, num_keys=1),
    "multi-key": functools.partial(_needles, num_keys=_COUNT),
    "multi-value": _multi_value,
    "variables": _variables,
    "frequent-words": _frequent_words,
}
MANY_QUESTIONS: dict[str, Task] = {
    "facts": _facts,
    "table": _table,
    "two-hops": _two_hops,
    "quote": _quote,
}
TASKS = ONE_QUESTION | MANY_QUESTIONS


def words_of(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text)


def found_in(answer: str, expected: Sequence[str]) -> list[bool]:
    """Whether the answer has each, as whole words in a row."""
    return [f" {' '.join(words_of(x))} " in f" {' '.join(words_of(answer))} " for x in expected]


def _number_of(what: str, number: str) -> Question:
    start = f"{what[0].upper()}{what[1:]} is"
    return Question(text=f"What is {what}?", answer_start=start, expected=[number])


def _places(rng: random.Random, shape: Shape) -> list[str]:
    """Made from few words, so that each word is in several of them."""
    size = math.isqrt(shape.num_questions - 1) + 1
    pairs = itertools.product(rng.sample(_COLOURS, size), rng.sample(_MORE_THINGS, size))
    return rng.sample(list(map(" ".join, pairs)), shape.num_questions)


def _spread(sentences: Sequence[str]) -> Hidden:
    return [((n + 0.5) / len(sentences), x) for n, x in enumerate(sentences)]


def _in(haystack: Haystack, hidden: Hidden) -> Callable[[int], str]:
    return functools.partial(haystack.with_hidden, hidden=hidden)


def _numbers(rng: random.Random, count: int) -> list[str]:
    return list(map(str, rng.sample(range(10**5, 10**6), count)))


def _words(rng: random.Random, count: int, letters: str, size: int = 5) -> list[str]:
    words: dict[str, None] = {}
    while len(words) < count:
        words["".join(rng.choices(letters, k=size))] = None
    return list(words)
