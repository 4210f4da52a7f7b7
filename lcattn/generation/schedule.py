"""Where a prompt is cut into prefill steps, and which of its pages other prompts may share.

Everything here follows from the prompt alone. Two prompts get the same key for a page only if
each, run by itself, would compute the same page. So no answer depends on which came first.
"""

import bisect
import functools
import hashlib
import itertools

import numpy as np

from lcattn.attn.cache import PAGE_SIZE
from lcattn.attn.pattern_files import PatternSet
from lcattn.attn.patterns import Dense, Pattern
from lcattn.generation.pages import pages_for
from lcattn.generation.policy import Policy, is_sparse
from lcattn.shapes import bucket

MAX_DENSE_END = 1024
_LAST_STEP = 4096
_EXACT_SCALE_UP_TO = 1024
_QUERY_TILE = 128


class Schedule:
    """The steps of one prompt.

    The last page is a step of its own and is never shared, so it runs the same way after a cache
    hit as after a miss. A pattern that looks ahead would carry a question into the document's
    pages. Under one, the end of the prompt is attended densely, and the step before that is short.
    """

    def __init__(
        self, prompt: np.ndarray, policy: Policy, step: int, *, shares: bool, exact: bool
    ) -> None:
        """`exact` is for pages that are the same to the last bit."""
        length = len(prompt)
        self._pattern = policy.for_prompt(length)
        self.last_page = (length - 1) // PAGE_SIZE * PAGE_SIZE if shares else length
        self._cuts, self._dense_from = [self.last_page, length], length
        if self._pattern.looks_ahead and length > PAGE_SIZE:
            self._dense_from = _down(length - min(MAX_DENSE_END, length // 32), PAGE_SIZE, 1)
            self._cuts += [_down(length - _LAST_STEP, _LAST_STEP, 0), self._dense_from]
        self._cuts.sort()
        # Estimation's cost follows the page table's width, so sparse steps get one that fits.
        self.sparse_width = bucket(pages_for(length), smallest=4)

        self.scale_length = length
        chunks, scaled = policy.dual_chunk, False
        if chunks is not None and chunks.original_max_position:
            if shares and length > _EXACT_SCALE_UP_TO:
                self.scale_length = _down(length, bucket(length) // 64, 1)
            scaled = self.scale_length > chunks.original_max_position

        width = self.sparse_width if exact and is_sparse(self._pattern) else 0
        self._salt = repr((scaled * self.scale_length, width)).encode()
        self._prompt, self._step, self._shared_len = prompt, step, shares * self.last_page

    @property
    def keys(self) -> list[bytes]:
        """A key for each page before the last."""
        return self._hashed[0]

    @property
    def resume_points(self) -> set[int]:
        """The tokens at which prefill can take over from cached pages."""
        return self._hashed[1]

    def step_end(self, start: int, step: int) -> int:
        return min(start + step - start % step, self._cuts[bisect.bisect(self._cuts, start)])

    def pattern_at(self, start: int) -> Pattern | PatternSet:
        return self._pattern if start < self._dense_from else Dense()

    @functools.cached_property
    def _hashed(self) -> tuple[list[bytes], set[int]]:
        """Made on first use, since a batch job first checks its prompts without running them."""
        start, step, chain, keys, points = 0, self._step, self._salt, list[bytes](), set()
        while start < self._shared_len:
            # Pages go in whole steps where they depend on the end of theirs, or on its start.
            pattern, end = self.pattern_at(start), start + PAGE_SIZE
            if pattern.looks_ahead or (is_sparse(pattern) and step % _QUERY_TILE):
                ends = itertools.accumulate(itertools.repeat(step), self.step_end, initial=start)
                end = next(end for end in ends if end > start and end % PAGE_SIZE == 0)
            tokens = self._prompt[start:end].astype(np.int32).tobytes()
            chain = hashlib.sha256(chain + bytes([is_sparse(pattern)]) + tokens).digest()
            keys += [chain + n.to_bytes(4) for n in range((end - start) // PAGE_SIZE)]
            points.add(start := end)
        return keys, points


def _down(n: int, multiple: int, least: int) -> int:
    return max(n // multiple, least) * multiple
