"""What `LLM.stream` returns."""

from collections.abc import Generator, Iterator

from lcattn.generation.params import Result


class Stream(Iterator[str]):
    """The pieces of an answer. They join to `result.text`."""

    def __init__(self, pieces: Generator[str, None, Result]) -> None:
        self._pieces = pieces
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
