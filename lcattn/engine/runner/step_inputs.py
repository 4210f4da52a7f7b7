"""Turns a scheduled batch into the host arrays that the programs take."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lcattn.attn.paged.metadata import PAGE_SIZE, AttentionMetadata, Packing, Rows
from lcattn.attn.patterns import Dense, Pattern
from lcattn.attn.patterns.base import QUERY_TILE
from lcattn.engine.frontend.params import Sampling
from lcattn.engine.memory.prediction import MemoryPlan
from lcattn.engine.runner import cascade
from lcattn.engine.runner.programs import StepTokens
from lcattn.engine.runner.transfer import Bundle
from lcattn.engine.sampling.penalties import PenaltyMetadata
from lcattn.engine.sampling.sampler import Needs, SamplingMetadata
from lcattn.engine.scheduler.batch import Chunk, Decode, PrefillShape, ScheduledBatch
from lcattn.engine.scheduler.running import RunningRequest
from lcattn.engine.scheduler.token_budget import row_bucket, table_width
from lcattn.models.decoder import SCORE_SLICE
from lcattn.shapes import UNBOUNDED, bucket

_IDLE = Sampling()
_MIN_MIXED_ROWS = 16


class ForwardInputs(NamedTuple):
    tokens: StepTokens
    metadata: AttentionMetadata


class SampleInputs(NamedTuple):
    hidden_rows: np.ndarray  # the step's tokens to sample after
    needs: Needs
    penalizes: bool
    constrains: bool
    settings: Bundle


def for_forward(batch: ScheduledBatch, memory: MemoryPlan) -> ForwardInputs:
    if batch.prefill_shape is None:
        num_rows = row_bucket(len(batch.decodes), memory)
        return for_decode(batch.decodes, num_rows, batch.decode_pattern, memory)
    # Sized for all that run, so that a wave of prompts needs one program as they start.
    num_running = memory.max_running if memory.serving else batch.num_running
    num_rows = row_bucket(max(num_running, _MIN_MIXED_ROWS), memory) if batch.decodes else 0
    return for_chunks(batch, num_rows, memory)


def for_chunks(batch: ScheduledBatch, num_decode_rows: int, memory: MemoryPlan) -> ForwardInputs:
    """A step of chunks, behind that many rows for its decodes."""
    shape = batch.prefill_shape
    assert shape is not None
    ids = np.zeros(shape.num_tokens, np.int32)
    for chunk in batch.chunks:
        own = chunk.running.request.token_ids(chunk.start, chunk.end)
        ids[chunk.offset : chunk.offset + len(own)] = own
    sample_rows = np.full_like(ids, -1)
    parts: dict[str, Any] = {"prefills": _prefill_rows(batch.chunks, shape, memory)}
    if num_decode_rows:
        first, metadata = for_decode(batch.decodes, num_decode_rows, batch.decode_pattern, memory)
        ids = np.concatenate([first.ids[:, 0], ids])
        sample_rows = np.concatenate([first.sample_rows[:, 0], sample_rows])
        parts |= {"decodes": metadata.decodes, "shared": metadata.shared}
        parts |= {"decode_pattern": batch.decode_pattern}
    size = memory.config.cp.padded(len(ids))
    tokens = StepTokens(_padded(ids, size)[None], _padded(sample_rows, size, -1)[None])
    return ForwardInputs(tokens, _metadata(memory, **parts))


def for_decode(
    decodes: Sequence[Decode], num_rows: int, pattern: Pattern, memory: MemoryPlan
) -> ForwardInputs:
    """A step of `decodes` alone, padded with idle rows."""
    owners = [decode.running for decode in decodes]
    rows = Rows(
        page_table=_page_table(owners, num_rows, table_width(memory)),
        q_lens=_padded([1] * len(decodes), num_rows),
        kv_lens=_padded([decode.position + 1 for decode in decodes], num_rows),
        prompt_lens=_padded([running.plan.scale_length for running in owners], num_rows),
    )
    ids = _padded([decode.token or 0 for decode in decodes], num_rows)
    sample_rows = [decode.sample_row if decode.token is None else -1 for decode in decodes]
    tokens = StepTokens(ids[:, None], _padded(sample_rows, num_rows, -1)[:, None])
    shared = None
    if pattern == Dense():
        shared = cascade.shared_prefixes(decodes, np.asarray(rows.page_table), memory.config)
    return ForwardInputs(
        tokens, _metadata(memory, decodes=rows, shared=shared, decode_pattern=pattern)
    )


def for_sampling(batch: ScheduledBatch, num_decode_rows: int, memory: MemoryPlan) -> SampleInputs:
    size = row_bucket(len(batch.samplers), memory)
    rows = [_IDLE] * size
    for row, running in enumerate(batch.samplers):
        if running is not None and running.request.sampling is not None:
            rows[row] = running.request.sampling
    positions = [decode.position + 1 for decode in batch.decodes]
    positions += [chunk.end for chunk in batch.endings]
    hidden_rows = list(range(len(batch.decodes)))
    hidden_rows += [num_decode_rows + x.offset + x.end - x.start - 1 for x in batch.endings]
    constrains = any(x is not None and x.request.constraint for x in batch.samplers)
    penalizes = any(row.penalizes for row in rows)
    metadata = SamplingMetadata.stack(rows, _padded(positions, size))
    penalties = PenaltyMetadata.stack(rows, batch.samplers) if penalizes else None
    settings = Bundle.of((metadata, penalties))
    return SampleInputs(_padded(hidden_rows, size), Needs.of(rows), penalizes, constrains, settings)


def expected_sampling(requests: Sequence[Sampling], size: int) -> SampleInputs:
    """Inputs like those of `size` rows, if each kind of request is among them."""
    rows, zeros = [_IDLE] * size, _padded([], size)
    penalizes = any(request.penalizes for request in requests)
    constrains = any(x.json_schema is not None or x.regex is not None for x in requests)
    penalties = PenaltyMetadata.stack(rows, []) if penalizes else None
    settings = Bundle.of((SamplingMetadata.stack(rows, zeros), penalties))
    return SampleInputs(zeros, Needs.of(requests), penalizes, constrains, settings)


def allowed_tokens(
    batch: ScheduledBatch, last_sampled: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """A mask for each row to sample. `last_sampled` has the tokens that requests still lack."""
    allowed = np.full(shape, np.iinfo(np.uint32).max, np.uint32)
    for row, running in enumerate(batch.samplers):
        if running is None or (constraint := running.request.constraint) is None:
            continue
        tokens = running.request.tokens
        if row < len(batch.decodes) and (decode := batch.decodes[row]).token is None:
            tokens = [*tokens, max(int(last_sampled[decode.sample_row]), 0)]  # It may be BROKEN.
        allowed[row] = constraint.allowed_after(tokens)[: shape[1]]
    return allowed


def for_scoring(
    batch: ScheduledBatch, num_decode_rows: int, memory: MemoryPlan
) -> tuple[np.ndarray, np.ndarray] | None:
    """The step's tokens to score after, and the token that follows each."""
    hidden_rows, targets = [], []
    for chunk in batch.all_chunks:
        if scored := chunk.scored:
            first = num_decode_rows + chunk.offset + scored.start - 1 - chunk.start
            hidden_rows.append(np.arange(first, first + len(scored)))
            targets.append(chunk.running.request.token_ids(scored.start, scored.stop))
    if not targets:
        return None
    smallest = SCORE_SLICE if memory.config.deterministic else PAGE_SIZE
    size = bucket(sum(map(len, targets)), smallest)
    return _padded(np.concatenate(hidden_rows), size), _padded(np.concatenate(targets), size)


def for_forks(batch: ScheduledBatch) -> list[tuple[np.ndarray, np.ndarray]]:
    """The pages to copy from and to, in lists of one length."""

    def page(chunk: Chunk) -> int:
        return chunk.running.table.pages[chunk.start // PAGE_SIZE]

    size, copies = 16, []
    for forks in itertools.batched(batch.forks, size):
        sources = _padded([page(fork.source) for fork in forks], size)
        copies.append((sources, _padded([page(fork.chunk) for fork in forks], size, UNBOUNDED)))
    return copies


def rows_of(chunk: Chunk, shape: PrefillShape) -> range:
    """The first token of each of the chunk's rows, in its sequence."""
    return range(chunk.start, chunk.end, shape.row_len)


def _prefill_rows(chunks: Sequence[Chunk], shape: PrefillShape, memory: MemoryPlan) -> Rows:
    owners: list[RunningRequest] = []
    q_lens, kv_lens, query_starts = [], [], []
    places: Any = np.zeros(shape.num_tokens, np.int32)
    for chunk in chunks:
        length = chunk.end - chunk.start
        first_place = len(owners) * shape.row_len
        places[chunk.offset : chunk.offset + length] = first_place + np.arange(length)
        for start in rows_of(chunk, shape):
            end = min(start + shape.row_len, chunk.end)
            owners.append(chunk.running)
            q_lens.append(end - start)
            kv_lens.append(end)
            query_starts.append(chunk.offset + start - chunk.start)
    # Only dual chunk gains from knowing this, so without it one program serves either way.
    aligned = (
        memory.config.policy.dual_chunk is not None
        and shape.row_len % QUERY_TILE == 0
        and all(chunk.start % QUERY_TILE == 0 for chunk in chunks)
    )
    return Rows(
        page_table=_page_table(owners, shape.num_rows, shape.table_width),
        q_lens=_padded(q_lens, shape.num_rows),
        kv_lens=_padded(kv_lens, shape.num_rows),
        prompt_lens=_padded([running.plan.scale_length for running in owners], shape.num_rows),
        packing=Packing(_padded(query_starts, shape.num_rows), places) if shape.packed else None,
        row_len=shape.row_len,
        aligned=aligned,
    )


def _metadata(memory: MemoryPlan, **parts: Any) -> AttentionMetadata:
    config = memory.config
    return AttentionMetadata(
        backend=config.backend, dual_chunk=config.policy.dual_chunk, cp=config.cp, **parts
    )


def _page_table(owners: Sequence[RunningRequest], num_rows: int, width: int) -> Any:
    table = np.zeros((num_rows, width), np.int32)
    for row, running in enumerate(owners):
        pages = running.table.on_devices(width)
        table[row, : len(pages)] = pages
    return table


def _padded(values: Sequence[int] | np.ndarray, size: int, padding: int = 0) -> Any:
    array = np.full(size, padding, np.int32)
    array[: len(values)] = values
    return array
