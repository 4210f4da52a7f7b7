"""Routes requests among replicas: to their document's pages, unless that leaves a replica idle."""

import bisect
from collections.abc import Iterable, Sequence

from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.engine.request import Request
from lcattn.engine.scheduler.prefill_plan import PrefillPlan
from lcattn.engine.scheduler.scheduler import Scheduler


class _Load:
    """The tokens that a replica has yet to compute, and the pages that it will then have."""

    def __init__(self, scheduler: Scheduler, new: Iterable[Request] = ()) -> None:
        self.scheduler, self.tokens, self.new = scheduler, 0, list[Request]()
        self._hashes: set[bytes] = set()
        self._plans: set[PrefillPlan] = set()
        for request in (*scheduler.running, *scheduler.waiting):
            self._count(request)
        for request in new:
            self.add(request)

    def add(self, request: Request) -> None:
        self.new.append(request)
        self._count(request)

    def known(self, request: Request) -> int:
        """The tokens of its prompt that it would not compute here."""
        if request.plan in self._plans:
            return len(request.prompt)

        def is_missing(page_hash: bytes) -> bool:
            return page_hash not in self._hashes and not self.scheduler.cache.has_page(page_hash)

        return bisect.bisect_left(request.plan.page_hashes, True, key=is_missing) * PAGE_SIZE

    def _count(self, request: Request) -> None:
        known = self.known(request)
        self.tokens += request.max_length - max(known, request.progress)
        self._hashes.update(request.plan.page_hashes[known // PAGE_SIZE :])
        self._plans.add(request.plan)


def route(requests: Sequence[Request], schedulers: Sequence[Scheduler]) -> list[list[Request]]:
    """The requests for each scheduler, in their order."""
    if len(schedulers) == 1:
        return [list(requests)]
    loads = [_Load(scheduler) for scheduler in schedulers]
    for request in requests:
        # A system prompt that all share is too little to follow.
        holders = [x for x in loads if 2 * x.known(request) >= len(request.prompt)]
        min(holders or loads, key=lambda load: load.tokens).add(request)

    for idle in [n for n, load in enumerate(loads) if not load.tokens]:
        busiest = max(range(len(loads)), key=lambda n: (len(loads[n].new) > 1, loads[n].tokens))
        new, half = loads[busiest].new, (len(loads[busiest].new) + 1) // 2
        helper = _Load(schedulers[idle], new[half:])
        # To compute a long document again can take longer than to wait for the replica that has it.
        if helper.tokens < loads[busiest].tokens:
            loads[busiest], loads[idle] = _Load(schedulers[busiest], new[:half]), helper
    return [load.new for load in loads]
