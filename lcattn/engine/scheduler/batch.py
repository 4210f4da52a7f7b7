"""What the scheduler gives the model runner for one step, and what it gets back."""

import dataclasses
from typing import NamedTuple

import numpy as np

from lcattn.attn.patterns import Dense, ModelPattern, Pattern
from lcattn.engine.request import Logprobs, Scores
from lcattn.engine.scheduler.running import RunningRequest


class Decode(NamedTuple):
    """One token of a request."""

    running: RunningRequest
    position: int
    token: int | None  # None while the step before is still sampling it
    sample_row: int  # where that step puts it


class Chunk(NamedTuple):
    """The tokens `[start, end)` of a request."""

    running: RunningRequest
    start: int
    end: int
    offset: int  # its first token's place among the step's prefill tokens
    counts: np.ndarray  # for the step's results

    @property
    def scored(self) -> range:
        """The places of the tokens whose log-probabilities this chunk gives."""
        request = self.running.request
        if request.sampling is not None:
            return range(0)
        return range(max(self.start + 1, request.first_scored), min(self.end + 1, request.length))


class Fork(NamedTuple):
    """A request with the same prompt as `source`, which takes that chunk's page and logits."""

    chunk: Chunk
    source: Chunk


class PrefillShape(NamedTuple):
    """The padded sizes of a step's prefill. Attention takes the tokens as rows."""

    num_tokens: int
    num_rows: int
    row_len: int
    table_width: int

    @property
    def packed(self) -> bool:
        """Whether the chunks lie end to end. If not, each starts a row."""
        return self.num_tokens != self.num_rows * self.row_len


@dataclasses.dataclass(kw_only=True)
class ScheduledBatch:
    num_running: int
    decodes: list[Decode] = dataclasses.field(default_factory=list)
    decode_pattern: Pattern = dataclasses.field(default_factory=Dense)
    chunks: list[Chunk] = dataclasses.field(default_factory=list)
    forks: list[Fork] = dataclasses.field(default_factory=list)
    pattern: ModelPattern = dataclasses.field(default_factory=Dense)  # of the chunks
    prefill_shape: PrefillShape | None = None

    samplers: list[RunningRequest | None] = dataclasses.field(default_factory=list)
    """Whom each sampled token is for: a row for each decode, then one for each of `endings`.

    A decode that only replays a known token has None.
    """
    endings: list[Chunk] = dataclasses.field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not self.decodes and not self.chunks

    @property
    def all_chunks(self) -> list[Chunk]:
        return self.chunks + [fork.chunk for fork in self.forks]


class StepOutput(NamedTuple):
    tokens: list[int]  # for each of the batch's samplers
    logprobs: dict[int, Logprobs]  # by row, for those that asked
    counts: list[np.ndarray]  # for each chunk
    scores: Scores  # for the scored tokens of `all_chunks`, end to end
