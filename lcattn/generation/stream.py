"""What `LLM.stream` returns."""

from collections.abc import Generator, Iterator

from lcattn.generation.params import Result
from lcattn.generation.request import Request
from lcattn.generation.runner import Runner

_STEPS_A_PIECE = 4


class Stream(Iterator[str]):
    """The pieces of an answer. They join to `result.text`."""

    def __init__(self, runner: Runner, request: Request) -> None:
        self._pieces = _pieces(runner, request)
        self._result: Result | None = None

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self._result = self._result or end.value
            raise StopIteration from None

    def close(self) -> None:
        """Abandons the answer and frees its pages. Dropping the stream does the same."""
        self._pieces.close()

    @property
    def result(self) -> Result:
        """The whole answer, once every piece has been read."""
        if self._result is None:
            raise ValueError("the stream has not ended; read all of its pieces first")
        return self._result


def _pieces(runner: Runner, request: Request) -> Generator[str, None, Result]:
    assert request.text is not None
    steps, sent = runner.run([request], _STEPS_A_PIECE, whole_job=False), 0
    try:
        for _ in steps:
            while sent < len(request.text.pieces):
                sent += 1
                yield request.text.pieces[sent - 1]
        yield from request.text.pieces[sent:]
    finally:
        steps.close()
    return runner.result(request)
