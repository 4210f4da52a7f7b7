"""Where a prompt is cut into chunks, and which of its pages other prompts may share.

Everything here follows from the prompt alone. Two prompts get the same hash for a page only if
each, run by itself, would compute the same page. So no answer depends on which came first. Files
on disk are named by these hashes.
"""

import bisect
import functools
import hashlib

import numpy as np

from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.attn.patterns import Dense, ModelPattern
from lcattn.attn.patterns.base import QUERY_TILE
from lcattn.engine.cache.page_pool import pages_for
from lcattn.engine.scheduler.policy import Policy
from lcattn.shapes import bucket

_MAX_DENSE_END = 1024
_LAST_STEP = 4096
_FIRST_SHARED_STEP = 1024
_EXACT_SCALE_UP_TO = 1024
_NUMBER_BYTES = 4
"""A hash ends with the page's number among those that are shared together."""


class PrefillPlan:
    """The chunks of one prompt.

    The last page is a chunk of its own and is never shared, so it runs the same way after a cache
    hit as after a miss. Under an estimated pattern the end of the prompt is attended densely, since
    each token of a question may look for something else. One that looks ahead would also carry the
    question into the document's pages, so there the chunk before the dense end is short.
    """

    def __init__(
        self,
        prompt: np.ndarray,
        policy: Policy,
        step: int,
        *,
        shares: bool,
        exact: bool,
        namespace: bytes = b"",
    ) -> None:
        """`exact` is for pages that are the same to the last bit. Only one `namespace` shares."""
        length = len(prompt)
        self.prompt, self.policy, self.step = prompt, policy, step
        self.pattern = policy.for_prompt(length)
        self.decode_pattern = self.pattern.decode_pattern
        self._shares, self._exact, self._namespace = shares, exact, namespace

        self.last_page = _round_down(length - 1, PAGE_SIZE) if shares else length
        """The first token of the last page."""
        self._dense_from = length
        cuts = [self.last_page, length]
        if self.pattern.dense_end and length > PAGE_SIZE:
            dense_end = min(_MAX_DENSE_END, length // 32)
            self._dense_from = max(_round_down(length - dense_end, PAGE_SIZE), PAGE_SIZE)
            cuts.append(self._dense_from)
        if self.pattern.looks_ahead:
            cuts.append(last_step := _round_down(max(length - _LAST_STEP, 0), _LAST_STEP))
            if shares and not last_step and (before := min(cuts[:-1])) > _FIRST_SHARED_STEP:
                cuts.append(bucket(before + 1) // 2)  # A longer prompt can then take over there.
        self._cuts = sorted(cuts)

        self.sparse_width = bucket(pages_for(length), smallest=4)
        """Estimation's cost follows the page table's width, so sparse chunks get one that fits."""

        self.scale_length = length
        """The prompt's length for dual chunk's scale, rounded so that similar prompts share."""
        if shares and length > _EXACT_SCALE_UP_TO:
            self.scale_length = _round_down(length, bucket(length) // 64)

    @property
    def page_hashes(self) -> list[bytes]:
        """A hash for each page before the last."""
        return self._hashed[0]

    @property
    def resume_points(self) -> set[int]:
        """The tokens at which prefill can take over from cached pages."""
        return self._hashed[1]

    @property
    def shares_answer(self) -> bool:
        """Whether a prompt that held the answer would compute the pages that decode does."""
        return self._shares and not self._exact and self.decode_pattern == self.pattern

    @property
    def is_portable(self) -> bool:
        """Whether its hashes hold in other processes, where a user's code may have changed."""
        return self.pattern.is_built_in

    def hash_after(self, page_hash: bytes | None, tokens: np.ndarray) -> bytes:
        """That of a page of the answer, which follows the page with `page_hash`."""
        chain = self._salt() if page_hash is None else page_hash[:-_NUMBER_BYTES]
        return _linked(chain, self.pattern.cache_key(), tokens) + bytes(_NUMBER_BYTES)

    def pattern_at(self, start: int) -> ModelPattern:
        if start >= len(self.prompt):
            return self.decode_pattern
        return self.pattern if start < self._dense_from else Dense()

    def depends_on_step(self, pattern: ModelPattern) -> bool:
        """Whether a page depends on the end of its chunk, or on its start."""
        return pattern.looks_ahead or (pattern.is_sparse and self.step % QUERY_TILE != 0)

    def chunk_end(self, start: int, step: int) -> int:
        """The end of the longest chunk from `start`. A sparse one must not be cut shorter."""
        if start >= len(self.prompt):
            return start + step
        end = start + step
        if self.pattern_at(start).is_sparse:
            end = _round_down(end, step)
        return min(end, self._cuts[bisect.bisect(self._cuts, start)])

    @functools.cached_property
    def _hashed(self) -> tuple[list[bytes], set[int]]:
        """Made on first use, since a batch job first checks its prompts without running them."""
        hashes: list[bytes] = []
        points: set[int] = set()
        key = functools.cache(lambda pattern: pattern.cache_key())
        start, chain = 0, self._salt()
        while self._shares and start < self.last_page:
            end = self._end_of_shared_unit(start)
            chain = _linked(chain, key(self.pattern_at(start)), self.prompt[start:end])
            hashes += [chain + n.to_bytes(_NUMBER_BYTES) for n in range((end - start) // PAGE_SIZE)]
            points.add(end)
            start = end
        return hashes, points

    def _salt(self) -> bytes:
        """What decides the content of a page, apart from the tokens and the pattern."""
        chunks, scale_length, table_width = self.policy.dual_chunk, None, None
        if chunks is not None and 0 < chunks.original_max_position < self.scale_length:
            scale_length = self.scale_length
        if self._exact and self.pattern.is_sparse:
            table_width = self.sparse_width
        parts = (scale_length, table_width, self.pattern.definition, self._namespace.hex())
        return "{} {} {} {} ".format(*parts).encode()

    def _end_of_shared_unit(self, start: int) -> int:
        if not self.depends_on_step(self.pattern_at(start)):
            return start + PAGE_SIZE
        end = self.chunk_end(start, self.step)
        while end % PAGE_SIZE:
            end = self.chunk_end(end, self.step)
        return end


def _linked(chain: bytes, pattern: str, tokens: np.ndarray) -> bytes:
    return hashlib.sha256(chain + pattern.encode() + tokens.astype(np.int32).tobytes()).digest()


def _round_down(n: int, multiple: int) -> int:
    return n - n % multiple
