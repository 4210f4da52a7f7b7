"""What the scheduler keeps of a running request, gives the model runner, and gets back."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from lcattn.attn.patterns import Dense, ModelPattern
from lcattn.engine.cache.manager import SequenceCache
from lcattn.engine.cache.page_pool import CountChain
from lcattn.engine.cache.restore import Restore
from lcattn.engine.cache.snapshots import StateMoves
from lcattn.engine.request import Logprobs, Request, Scores


class RunningRequest:
    """A request from its admission until it ends or is preempted."""

    def __init__(
        self, request: Request, cache: SequenceCache, restore: Restore, prefill_end: int, slot: int
    ) -> None:
        self.request, self.plan, self.cache = request, request.plan, cache
        self.restore = restore
        self.prefill_end = prefill_end
        """Tokens up to here go in chunks."""
        self.slot = slot
        """Its number among the running requests, for state that the device keeps."""
        self.position = 0
        """The tokens in the cache once the steps scheduled so far have run."""
        self.sample_row = 0
        """Where the step in flight puts its next token."""
        self.counts: CountChain | None = None
        self.cached_tokens = 0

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

    def skip_cached(self) -> None:
        if (skipped := self.cache.skip_cached(self.position)) is not None:
            self.restore.count_hit(self.position, skipped[0])
            self.cached_tokens += skipped[0] - self.position
            self.position, self.counts = skipped


class StateStep(NamedTuple):
    """A row of `Steps`, in running requests' slots. Drafts borrow those that are free."""

    source: int
    target: int
    depth: int = 0


class Scheduled(NamedTuple):
    """The tokens `[start, end)` of a request in a step, whether it prefills or decodes."""

    running: RunningRequest
    start: int
    end: int
    offset: int  # its first token's place among the step's decode tokens, or its prefill tokens
    pending_row: int  # where the step before is sampling that token; -1 if it is known
    samples: bool  # whether the token after `end` is new
    counts: np.ndarray | None  # of a prompt's tokens, for the step's results
    states: StateMoves | None = None  # of a chunk, if the model has recurrent layers
    drafts: tuple[int, ...] = ()  # what stands in for the tokens after those that the host knows
    step: StateStep | None = None  # of a decode, unless it stays in the request's own slot

    def token_ids(self, start: int, end: int) -> np.ndarray:
        request = self.running.request
        known = request.token_ids(start, end)
        if not self.drafts:
            return known
        drafts = self.drafts[max(start - request.length, 0) : max(end - request.length, 0)]
        return np.concatenate([known, np.array(drafts, np.int32)])

    @property
    def first_token(self) -> int:
        request = self.running.request
        if self.start >= request.length:
            return self.drafts[self.start - request.length]
        n = self.start - len(request.prompt)
        return request.prompt[self.start] if n < 0 else request.tokens[n]

    def at(self, position: int, **fields: Any) -> "Scheduled":
        return self._replace(start=position, end=position + 1, **fields)

    @property
    def scored(self) -> range:
        """The places of the tokens whose log-probabilities these give."""
        request = self.running.request
        if request.sampling is not None:
            return range(0)
        return range(max(self.start + 1, request.first_scored), min(self.end + 1, request.length))


class Fork(NamedTuple):
    """A request with the same prompt as `source`, which takes that chunk's page and logits."""

    chunk: Scheduled
    source: Scheduled


class PrefillShape(NamedTuple):
    """The padded sizes of a step's prefill. Attention takes the tokens as rows."""

    num_tokens: int
    num_rows: int
    row_len: int
    table_width: int
    key_splits: int = 1  # the walks that share each row's keys

    @property
    def packed(self) -> bool:
        """Whether the chunks lie end to end. If not, each starts a row."""
        return self.num_tokens != self.num_rows * self.row_len


@dataclasses.dataclass(kw_only=True)
class ScheduledBatch:
    """`decodes` and `chunks` differ only in the attention kernel that takes them.

    A decode is one row. A request that brings drafts has a row for each, after its own.
    """

    num_running: int
    decodes: list[Scheduled] = dataclasses.field(default_factory=list)
    decode_pattern: ModelPattern = dataclasses.field(default_factory=Dense)
    chunks: list[Scheduled] = dataclasses.field(default_factory=list)
    forks: list[Fork] = dataclasses.field(default_factory=list)
    answer_snapshots: dict[int, Scheduled] = dataclasses.field(default_factory=dict)
    """By a snapshot's slot, the decode whose state is copied there before the step."""
    pattern: ModelPattern = dataclasses.field(default_factory=Dense)  # of the chunks
    prefill_shape: PrefillShape | None = None
    sample_rows: list[Scheduled] = dataclasses.field(default_factory=list)
    """What each row of logits follows: every decode, and then each chunk that samples."""

    @property
    def is_empty(self) -> bool:
        return not self.decodes and not self.chunks

    @property
    def has_drafts(self) -> bool:
        return any(x.drafts for x in self.decodes)

    @property
    def has_logits(self) -> bool:
        return bool(self.sample_rows) or any(chunk.scored for chunk in self.all_chunks)

    @property
    def all_chunks(self) -> list[Scheduled]:
        return self.chunks + [fork.chunk for fork in self.forks]

    @functools.cached_property
    def samplers(self) -> list[RunningRequest | None]:
        """Whom each row's token is for. A decode that only replays a known token has None."""
        return [row.running if row.samples else None for row in self.sample_rows]


class StepOutput(NamedTuple):
    tokens: list[int]  # for each of the batch's samplers
    logprobs: dict[int, Logprobs]  # by row, for those that asked
    counts: list[np.ndarray]  # for each chunk
    scores: Scores  # for the scored tokens of `all_chunks`, end to end
