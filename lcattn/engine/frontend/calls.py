"""Drives the engine for a caller who waits: to the end, or a piece of text at a time."""

import contextlib
from collections.abc import Generator, Iterator, Sequence

from lcattn.engine.engine import Engine
from lcattn.engine.frontend.params import Result
from lcattn.engine.request import Request
from lcattn.progress import progress_bar


def run_to_end(engine: Engine, requests: Sequence[Request], *, shows_progress: bool = True) -> None:
    """Runs `requests` as one call, until each has ended or failed."""
    if not requests:
        return
    call = object()
    for request in requests:
        request.call = call
    requests = _by_prefix(requests)
    engine.make_room(requests)

    started: dict[Request, None] = {}

    def feed() -> Iterator[list[Request]]:
        for request in requests:
            started[request] = None
            yield [request]

    is_shown = shows_progress and engine.config.progress
    total, done = sum(request.max_length for request in requests), 0
    with (
        progress_bar(is_shown, total=total, unit="tok", unit_scale=True) as bar,
        contextlib.closing(engine.run(feed())) as steps,
    ):
        for ended in steps:
            for request in ended:
                del started[request]
                done += request.max_length
            bar.update(done + sum(request.progress for request in started) - bar.n)


def _by_prefix(requests: Sequence[Request]) -> list[Request]:
    """Puts those that share a prefix together, in an order that every process finds.

    Under a user's pattern the hashes differ between processes, so each counts by its first use.
    """
    ranks: dict[bytes, int] = {}
    return sorted(
        requests, key=lambda x: [ranks.setdefault(page, len(ranks)) for page in x.plan.page_hashes]
    )


class Stream(Iterator[str]):
    """The pieces of an answer. They join to `result.text`."""

    def __init__(self, engine: Engine, samples: Sequence[Request]) -> None:
        self._engine, self._samples = engine, samples
        self._pieces = _pieces(engine, samples)
        self._result: Result | None = None

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self._result = self._result or end.value
            raise StopIteration from None

    def close(self) -> None:
        """Abandons the answer and frees its pages. Dropping the stream does the same."""
        self._engine.abort(self._samples)
        self._pieces.close()

    @property
    def result(self) -> Result:
        """The whole answer, once every piece has been read."""
        if self._result is None:
            raise ValueError("the stream has not ended; read all of its pieces first")
        return self._result


def _pieces(engine: Engine, samples: Sequence[Request]) -> Generator[str, None, Result]:
    request, sent = samples[0], 0
    assert request.text is not None
    # The bar covers the prompt alone, since the answer is written where the bar stands.
    total = len(request.prompt)
    with (
        progress_bar(engine.config.progress, total=total, unit="tok", unit_scale=True) as bar,
        contextlib.closing(engine.run([samples])) as steps,
    ):
        for _ in steps:
            if request.progress >= total:
                bar.close()
            elif request.progress:
                bar.update(request.progress - bar.n)
            while sent < len(request.text.pieces):
                sent += 1
                yield request.text.pieces[sent - 1]
    yield from request.text.pieces[sent:]
    return engine.processor.result(samples)
