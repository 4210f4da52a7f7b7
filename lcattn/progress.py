"""Progress bars on standard error."""

from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def progress_bar(shown: bool, items: Iterable | None = None, **options: Any) -> Any:
    """A bar that appears only if the work takes a while, and leaves nothing behind."""
    return tqdm(items, disable=not shown, delay=0.5, leave=False, **options)
