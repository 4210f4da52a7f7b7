"""A running request: what it holds, and how it takes up the pages that others have filled."""

from lcattn.attn.paged.metadata import PAGE_SIZE
from lcattn.engine.cache.page_pool import CountChain, Origin, PagePool, PageTable
from lcattn.engine.request import Request


class RunningRequest:
    """A request from its admission until it ends or is preempted."""

    def __init__(self, request: Request, pool: PagePool, *, deterministic: bool) -> None:
        self.request, self.plan, self._pool = request, request.plan, pool
        self.table = PageTable(
            pool, self.plan.policy.window, self.plan.page_hashes, request.max_length
        )
        self.position = 0
        """The tokens in the cache once the steps scheduled so far have run."""
        self.slot = 0
        """Its number among the running requests, for state that the device keeps."""
        self.sample_row = 0
        """Where the step in flight puts its next token."""
        self.counts: CountChain | None = None
        self.cached_tokens = 0

        self.prefill_end = request.length
        """Tokens up to here go in chunks, including those generated before a preemption."""
        if request.sampling is None and request.tokens:
            self.prefill_end -= 1  # The last token of a continuation predicts nothing.
        elif deterministic:  # Only decode would round those tokens as it did before.
            self.prefill_end = len(request.prompt)

    @property
    def before_last_page(self) -> bool:
        return self.position < self.plan.last_page

    @property
    def prefilling(self) -> bool:
        return self.position < self.prefill_end

    @property
    def decoding(self) -> bool:
        """Whether it has a token to feed. It has none while its last one is in flight."""
        generates = self.request.sampling is not None
        return generates and self.prefill_end <= self.position < self.request.max_length - 1

    def catch_up(self) -> None:
        """Skips to the furthest point for which the pool has every page that is still read."""
        position = self._furthest_cached()
        if position > self.position and self.table.hold(position, position):
            self.cached_tokens += position - self.position
            self.position, self.counts = position, self._origin_before(position).counts

    def advance(self, end: int, counts: CountChain) -> None:
        """Records a scheduled chunk, and offers its pages to other requests.

        They may be read from this step on, because the device runs its steps in order.
        """
        start, hashes = self.position, self.plan.page_hashes
        places = range(start // PAGE_SIZE, min(end // PAGE_SIZE, len(hashes)))
        for place in places:
            share = ((place + 1) * PAGE_SIZE - start) / (end - start)
            origin = Origin(start, places[-1], hashes[places[-1]], counts._replace(share=share))
            self._pool.mark_filled(hashes[place], origin)
        self.position = end
        if end <= len(self.plan.prompt):
            self.counts = counts

    def _furthest_cached(self) -> int:
        hashes, position, last_missing = self.plan.page_hashes, self.position, None
        # Only a request that has not begun looks past the pages that a window has freed.
        may_miss = self.table.forgotten(self.plan.last_page) if position == 0 else range(0)
        for place in range(position // PAGE_SIZE, len(hashes)):
            end = (place + 1) * PAGE_SIZE
            if self._pool.origin(hashes[place]) is None:
                if place not in may_miss:
                    break
                last_missing = place
                continue
            reads_no_gap = last_missing is None or last_missing in self.table.forgotten(end)
            if reads_no_gap and end in self.plan.resume_points:
                position = end
        if position > self.position and last_missing is None:
            return self._start_of_evicted_chunk(position)
        return position

    def _start_of_evicted_chunk(self, position: int) -> int:
        """A chunk that has lost some of its pages is run again whole, to round as it did before."""
        hashes, origin = self.plan.page_hashes, self._origin_before(position)
        went_further = position // PAGE_SIZE <= origin.last_place < len(hashes)
        lost = went_further and hashes[origin.last_place] == origin.last_hash
        can_start = origin.start == 0 or origin.start in self.plan.resume_points
        return origin.start if lost and can_start else position

    def _origin_before(self, position: int) -> Origin:
        origin = self._pool.origin(self.plan.page_hashes[position // PAGE_SIZE - 1])
        assert origin is not None
        return origin
