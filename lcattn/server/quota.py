"""A limit on what the open requests hold between them."""

import contextlib
import dataclasses
from collections.abc import Iterator

from lcattn.server.errors import Refusal


@dataclasses.dataclass
class Quota:
    """For use in the event loop alone."""

    limit: int
    unit: str
    used: int = 0

    @contextlib.contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        if self.used + amount > self.limit:
            message = f"the server is at its limit of {self.limit:,} {self.unit}; try again shortly"
            raise Refusal(429, message, "rate_limit_exceeded")
        self.used += amount
        try:
            yield
        finally:
            self.used -= amount
