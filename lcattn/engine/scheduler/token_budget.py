"""How many tokens fit a step, and the few shapes that steps are padded to."""

import dataclasses
from collections.abc import Iterator, Sequence

from lcattn.attn.attend import WAVES
from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.attn.patterns import Dense, ModelPattern
from lcattn.attn.patterns.base import QUERY_TILE
from lcattn.distributed import default_device
from lcattn.engine.cache.page_pool import pages_for
from lcattn.engine.memory.prediction import MemoryPlan
from lcattn.engine.scheduler.batch import PrefillShape, RunningRequest
from lcattn.shapes import bucket

_SHORT_ROW = 32
_SHORT_ROW_KEYS = 1024
_MIN_KEYS_TO_SPLIT = 8192
_MAX_KEY_SPLITS = 16
_SPARSE_PAGE_ROWS = 4  # A sparse plan takes memory for each row.


def row_bucket(count: int, memory: MemoryPlan) -> int:
    return memory.config.batching.row_bucket(count, memory.max_running)


def table_width(memory: MemoryPlan) -> int:
    """The width of the page tables of decode, and of chunks with no estimate."""
    return max(pages_for(memory.max_length), memory.config.batching.min_table_width)


def wanted_tokens(running: RunningRequest, memory: MemoryPlan) -> int:
    """The length of a request's next chunk, if it had the step to itself."""
    end = running.plan.chunk_end(running.position, memory.step_for(running.plan))
    return min(end, running.prefill_end) - running.position


def with_key_splits(
    shape: PrefillShape, pattern: ModelPattern, num_keys: int, memory: MemoryPlan
) -> PrefillShape:
    """Split-KV, for dense chunks that are too short to fill the card with their queries."""
    config = memory.config
    num_keys = memory.max_length if memory.serving else num_keys  # It compiles ahead.
    if num_keys < _MIN_KEYS_TO_SPLIT or pattern != Dense() or config.batching.is_invariant:
        return shape
    parallel = config.backend.parallel_walks(default_device())
    walks = config.shards.local.num_q_heads * shape.num_rows * -(-shape.row_len // QUERY_TILE)
    if walks > parallel or shape.row_len > PAGE_SIZE:
        return shape
    return shape._replace(key_splits=min(WAVES * parallel // walks, _MAX_KEY_SPLITS))


@dataclasses.dataclass(kw_only=True)
class TokenBudget:
    """The room for chunks in one step. Each takes its tokens, and as many rows as hold them."""

    max_tokens: int
    row_len: int
    max_rows: int
    table_width: int
    packed: bool = False
    fixed: bool = False  # whether the step is padded to its largest shape
    tokens: int = 0
    rows: int = 0

    @classmethod
    def for_step(cls, candidates: Sequence[RunningRequest], memory: MemoryPlan) -> "TokenBudget":
        """The budget that suits the first of `candidates`, which can all share a step."""
        first = candidates[0]
        wanted = wanted_tokens(first, memory)
        if first.plan.pattern_at(first.position).is_sparse:
            return cls._for_sparse(first, wanted, memory)

        step, width = memory.step_for(first.plan), table_width(memory)
        if fixed := memory.config.batching.fixed_step(first.before_last_page):
            return cls._packed(min(step, fixed), QUERY_TILE, width, fixed=True)
        limit = min(step, memory.shared_step)
        if len(candidates) == 1 or wanted > limit:
            return cls._one_row(wanted, width, is_dense=True)
        lengths = [wanted_tokens(running, memory) for running in candidates]
        # Short rows let more prompts into a step, but each row reads all of its keys.
        few_keys = max(running.prefill_end for running in candidates) <= _SHORT_ROW_KEYS
        are_short = few_keys and sum(lengths) <= _SHORT_ROW * len(lengths)
        row_len = _SHORT_ROW if are_short and not memory.serving else QUERY_TILE
        return cls._packed(limit, row_len, width, fixed=False)

    @classmethod
    def dense_shapes(cls, memory: MemoryPlan) -> Iterator[PrefillShape]:
        """Every shape of a server's steps, under a pattern that is not sparse."""
        width = table_width(memory)
        if limits := list(filter(None, map(memory.config.batching.fixed_step, (True, False)))):
            for limit in limits:
                size = min(memory.prefill_step, limit)
                yield cls._packed(size, QUERY_TILE, width, fixed=True).shape()
            return
        pages = range(1, pages_for(min(memory.prefill_step, memory.max_length)) + 1)
        rows = (cls._one_row(n * PAGE_SIZE, width, is_dense=True) for n in pages)
        yield from dict.fromkeys(row.shape() for row in rows)
        for size in _buckets_up_to(memory.shared_step):
            yield cls._packed(size, QUERY_TILE, width, fixed=True).shape()

    def fitting(self, wanted: int, *, divisible: bool) -> int:
        """How much of a chunk joins the step. Only a `divisible` one is cut, at a page's edge."""
        free_rows = self.max_rows - self.rows
        if not self.packed:
            return wanted if free_rows and wanted <= self.row_len else 0
        room = min(self.max_tokens - self.tokens, free_rows * self.row_len)
        if wanted <= room:
            return wanted
        if self.tokens == 0:
            return room
        return room - room % PAGE_SIZE if divisible else 0

    def take(self, length: int) -> int:
        """Returns the chunk's offset among the step's prefill tokens."""
        offset = self.tokens if self.packed else self.rows * self.row_len
        self.tokens += length
        self.rows += -(-length // self.row_len)
        return offset

    def shape(self) -> PrefillShape:
        if not self.packed:
            num_rows = self.max_rows if self.fixed or self.rows > 1 else 1
            return PrefillShape(num_rows * self.row_len, num_rows, self.row_len, self.table_width)
        needed = self.max_tokens if self.fixed else max(self.tokens, self.rows * self.row_len // 2)
        size = bucket(needed, smallest=PAGE_SIZE)
        return PrefillShape(size, 2 * size // self.row_len, self.row_len, self.table_width)

    @classmethod
    def _packed(cls, max_tokens: int, row_len: int, width: int, *, fixed: bool) -> "TokenBudget":
        """The linear layers see no padding between chunks. Attention's rows may be half empty."""
        return cls(
            max_tokens=max_tokens,
            row_len=row_len,
            max_rows=2 * bucket(max_tokens, smallest=PAGE_SIZE) // row_len,
            table_width=width,
            packed=True,
            fixed=fixed,
        )

    @classmethod
    def _one_row(cls, length: int, width: int, *, is_dense: bool = False) -> "TokenBudget":
        size = bucket(length, smallest=PAGE_SIZE)
        # A prompt of up to four pages has three before its last.
        size = 3 * PAGE_SIZE if is_dense and pages_for(length) == 3 else size
        return cls(max_tokens=size, row_len=size, max_rows=1, table_width=width)

    @classmethod
    def _for_sparse(cls, first: RunningRequest, wanted: int, memory: MemoryPlan) -> "TokenBudget":
        """A pattern estimates from a whole chunk, so each chunk is one row."""
        plan, fixed = first.plan, memory.config.batching.fixed_step(first.before_last_page)
        if fixed is None:
            width = min(plan.sparse_width, table_width(memory))
            if wanted > PAGE_SIZE:
                return cls._one_row(wanted, width)
            num_rows = min(_SPARSE_PAGE_ROWS, max(memory.mlp_slice // PAGE_SIZE, 1))
        elif first.before_last_page:
            # Another request may cut these pages differently, unless the pattern looks ahead.
            length = wanted if plan.pattern.looks_ahead else memory.step_for(plan)
            return cls._one_row(length, plan.sparse_width)
        else:
            width, num_rows = plan.sparse_width, fixed // PAGE_SIZE
        return cls(
            max_tokens=num_rows * PAGE_SIZE,
            row_len=PAGE_SIZE,
            max_rows=num_rows,
            table_width=width,
            fixed=fixed is not None,
        )


def _buckets_up_to(tokens: int) -> list[int]:
    return [PAGE_SIZE << n for n in range((bucket(tokens, PAGE_SIZE) // PAGE_SIZE).bit_length())]
