"""Progress on standard error: bars in a terminal or a notebook, and occasional lines in a log."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, TextIO

import tqdm.auto

_LOG_SECONDS = 30.0


class _Lines(tqdm.tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pace = dict.fromkeys(["delay", "mininterval", "maxinterval"], _LOG_SECONDS)
        super().__init__(*args, **(kwargs | pace | {"miniters": 0, "ncols": 0, "position": 0}))

    @staticmethod
    def status_printer(file: TextIO) -> Callable[[str], None]:
        return lambda line: print(line, file=file, flush=True)

    def close(self) -> None:
        self.disable = True


class _Hidden(tqdm.tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **(kwargs | {"disable": True}))


def bar_class(shown: bool) -> Any:
    """The kind of tqdm that suits standard error."""
    if not shown:
        return _Hidden
    return tqdm.auto.tqdm if "ipykernel" in sys.modules or sys.stderr.isatty() else _Lines


def progress_bar(shown: bool, items: Iterable | None = None, **options: Any) -> Any:
    """A bar that appears only if the work takes a while, and leaves nothing behind."""
    return bar_class(shown)(items, delay=0.5, leave=False, **options)
