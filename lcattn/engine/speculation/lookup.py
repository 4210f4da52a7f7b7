"""Prompt lookup: drafts what followed the last few tokens in the prompt, or earlier in the
answer."""

import weakref
from collections.abc import Sequence

import numpy as np

from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.engine.request import Request
from lcattn.engine.scheduler.batch import Scheduled
from lcattn.engine.scheduler.prefill_plan import PrefillPlan
from lcattn.engine.speculation.speculator import Record

_GRAM = 3
_MAX_MATCH = 24
_MAX_CANDIDATES = 256  # from each part of a prompt
_LEAST_SHARED = 4096
_PLACE_BITS = 26
_HASH_MASK = 2 ** (63 - _PLACE_BITS) - 1


def _hash[N: (int, np.ndarray)](a: N, b: N, c: N) -> N:
    return (a * 0x1F3D5B79A7 + b * 0x9E3779B1 + c) & _HASH_MASK


class _Index:
    """The places `[start, end)` of a prompt, sorted by the three tokens before each."""

    def __init__(self, prompt: np.ndarray, start: int, end: int) -> None:
        places = np.arange(max(start, _GRAM), end, dtype=np.int64)
        before = (prompt[places - n].astype(np.int64) for n in range(_GRAM, 0, -1))
        self._entries = np.sort(_hash(*before) << _PLACE_BITS | places)

    def after(self, gram: int) -> np.ndarray:
        bounds = (gram << _PLACE_BITS, (gram + 1 << _PLACE_BITS) - 1)
        first, last = self._entries.searchsorted(bounds)
        return self._entries[max(first, last - _MAX_CANDIDATES) : last] & 2**_PLACE_BITS - 1


class _Follower:
    """Follows one answer, and the place that it seems to be copying from.

    It scores its guesses as the tokens come, whether or not they were drafted.
    """

    def __init__(self, prompt: np.ndarray, indices: Sequence[_Index]) -> None:
        self._prompt, self._indices = prompt, indices
        self._answer: list[int] = []
        self._in_answer: dict[int, list[int]] = {}
        self._record, self._source, self._matched = Record(), 0, 0

    def follow(self, tokens: list[int]) -> None:
        known = len(self._answer)
        for token in tokens[known:]:
            length = len(self._prompt) + len(self._answer)
            if length >= _GRAM:
                self._in_answer.setdefault(self._last_gram(), []).append(length)
            is_hit = bool(self._matched) and self._token(self._source) == token
            self._record.add(is_hit, bool(self._matched) and not is_hit, 1)
            self._source, self._matched = self._source + 1, (self._matched + 1) * is_hit
            self._answer.append(token)
        if len(tokens) > known and self._matched < _MAX_MATCH:
            self._search()

    @property
    def chance(self) -> float:
        return self._matched and self._record.chance(self._matched / (self._matched + 4), 8)

    def drafts(self, count: int) -> list[int]:
        """A source that runs into its own drafts repeats them."""
        period = len(self._prompt) + len(self._answer) - self._source
        return [self._token(self._source + n % period) for n in range(count)]

    def _search(self) -> None:
        """Takes the longest match, and of equals the latest."""
        if (length := len(self._prompt) + len(self._answer)) < _GRAM:
            return
        gram, back = self._last_gram(), np.arange(1, min(_MAX_MATCH, length) + 1)
        in_answer = np.array(self._in_answer.get(gram, [])[-_MAX_CANDIDATES:], np.int64)
        if not len(places := np.concatenate([*(x.after(gram) for x in self._indices), in_answer])):
            return
        before, answer = np.append(places, length)[:, None] - back, np.array(self._answer)
        tokens = np.where(
            before < len(self._prompt),
            self._prompt.take(before, mode="clip"),
            answer.take(before - len(self._prompt), mode="clip"),
        )
        matched = ((tokens[:-1] == tokens[-1]) & (before[:-1] >= 0)).cumprod(1).sum(1)
        best = len(places) - 1 - matched[::-1].argmax()
        if matched[best] > self._matched:
            self._source, self._matched = int(places[best]), int(matched[best])

    def _token(self, place: int) -> int:
        in_answer = place - len(self._prompt)
        return self._answer[in_answer] if in_answer >= 0 else int(self._prompt[place])

    def _last_gram(self) -> int:
        length = len(self._prompt) + len(self._answer)
        return _hash(*map(self._token, range(length - _GRAM, length)))


class Lookup:
    """A `Proposer`. Prompts with a common start share the indices of its parts."""

    def __init__(self) -> None:
        self._followers = weakref.WeakKeyDictionary[Request, _Follower]()
        self._indices = weakref.WeakValueDictionary[object, _Index]()

    def chance(self, request: Request) -> float:
        if request not in self._followers:
            self._followers[request] = _Follower(request.prompt, self._indices_of(request.plan))
        self._followers[request].follow(request.tokens)
        return self._followers[request].chance

    def cost(self, requests: Sequence[Request]) -> tuple[float, float]:
        return 0, 0

    def propose(
        self, decodes: Sequence[Scheduled], counts: Sequence[int], spare_slots: Sequence[int]
    ) -> list[list[int]]:
        followers = (self._followers[x.running.request] for x in decodes)
        return [x.drafts(count) for x, count in zip(followers, counts, strict=True)]

    def _indices_of(self, plan: PrefillPlan) -> list[_Index]:
        """Its parts have the lengths of the binary digits of its own, so there are few."""
        indices, start = [], 0
        while start < len(plan.prompt):
            size = 1 << max(plan.last_page - start, 1).bit_length() - 1
            end = start + size if size >= _LEAST_SHARED else len(plan.prompt)
            key = plan.page_hashes[end // PAGE_SIZE - 1] if size >= _LEAST_SHARED else plan
            indices.append(self._indices.get(key) or _Index(plan.prompt, start, end))
            self._indices[key], start = indices[-1], end
        return indices
