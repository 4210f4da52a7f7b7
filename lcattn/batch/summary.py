"""What `run_batch` returns."""

import dataclasses


@dataclasses.dataclass(kw_only=True)
class BatchSummary:
    """What a run did. `resumed` counts the answers that it found in the output."""

    answered: int = 0
    resumed: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0.0

    def __str__(self) -> str:
        return (
            f"{self.answered:,} answered, {self.resumed:,} already done, {self.failed:,} failed; "
            f"{self.prompt_tokens:,} tokens in ({self.cached_tokens:,} cached), "
            f"{self.completion_tokens:,} out, {self.seconds:,.1f} s"
        )
