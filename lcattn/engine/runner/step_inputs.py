"""Turns a scheduled batch into the host arrays that the programs take."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lcattn.attn.paged.cascade import SharedPrefixes
from lcattn.attn.paged.metadata import AttentionMetadata, Rows
from lcattn.attn.paged.packing import Packing
from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.attn.patterns import Dense, ModelPattern
from lcattn.attn.patterns.base import QUERY_TILE
from lcattn.attn.recurrent.state_cache import StateRows
from lcattn.engine.frontend.params import Sampling
from lcattn.engine.memory.prediction import MemoryPlan
from lcattn.engine.runner import cascade
from lcattn.engine.runner.programs import Bundle, StepTokens
from lcattn.engine.sampling.penalties import PenaltyMetadata
from lcattn.engine.sampling.sampler import Needs, SamplingMetadata
from lcattn.engine.scheduler.batch import (
    PrefillShape,
    RunningRequest,
    Scheduled,
    ScheduledBatch,
    StateStep,
)
from lcattn.engine.scheduler.token_budget import row_bucket, table_width
from lcattn.models.ngram_table import NO_TOKEN
from lcattn.pallas_kernels.delta_rule.inputs import CHUNK, Pieces, Steps
from lcattn.shapes import UNBOUNDED, bucket, round_up

_IDLE = Sampling()
_MIN_MIXED_ROWS = 16

type _Span = tuple[RunningRequest, int, int]
"""The tokens `[start, end)` of a request."""


class ForwardInputs(NamedTuple):
    tokens: StepTokens
    metadata: tuple[AttentionMetadata, ...]  # for each group of layers


class SampleInputs(NamedTuple):
    hidden_rows: np.ndarray  # the step's tokens to sample after
    needs: Needs
    penalizes: bool
    constrains: bool
    settings: Bundle


def for_forward(batch: ScheduledBatch, memory: MemoryPlan) -> ForwardInputs:
    if batch.prefill_shape is None:
        num_rows = _sampled_rows(batch, memory)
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
    metadata = _metadata(memory)
    if num_decode_rows:
        first, metadata = for_decode(batch.decodes, num_decode_rows, batch.decode_pattern, memory)
        ids = np.concatenate([first.ids[:, 0], ids])
        sample_rows = np.concatenate([first.sample_rows[:, 0], sample_rows])
    rows = zip(metadata, _prefill_rows(batch.chunks, shape, memory), strict=True)
    metadata = tuple(dataclasses.replace(x, prefills=prefills) for x, prefills in rows)
    if memory.config.state_bytes:
        pieces, packing = _pieces(batch.chunks, shape, memory)
        metadata = _with_states(metadata, pieces=pieces, packing=packing)
    size = memory.config.cp.padded(len(ids))
    tokens = StepTokens(_padded(ids, size)[None], _padded(sample_rows, size, -1)[None])
    return ForwardInputs(tokens, metadata)


def for_decode(
    decodes: Sequence[Scheduled],
    num_rows: int,
    pattern: ModelPattern,
    memory: MemoryPlan,
    expected: SharedPrefixes | None = None,
) -> ForwardInputs:
    """A step of `decodes` alone, padded with idle rows. With none, its groups are `expected`."""
    tokens = _decode_tokens(decodes, num_rows)
    spans = [(x.running, x.start, x.end) for x in decodes]
    by_group = _rows(spans, num_rows, table_width(memory), memory)
    metadata = []
    for group, (empty, rows) in enumerate(zip(_metadata(memory), by_group, strict=True)):
        shared = None
        spec = memory.config.cache_groups[group]
        if pattern == Dense() and spec.window is None and spec.index is None:
            table = np.asarray(rows.page_table)
            shared = cascade.shared_prefixes(decodes, table, memory.config) or expected
        metadata.append(
            dataclasses.replace(empty, decodes=rows, shared=shared, decode_pattern=pattern)
        )
    if not memory.config.state_bytes:
        return ForwardInputs(tokens, tuple(metadata))
    own, first = (
        [x.step or StateStep(x.running.slot, x.running.slot) for x in decodes],
        _first_slot(memory),
    )
    steps = Steps(
        sources=_padded([first + x.source for x in own], num_rows),
        targets=_padded([first + x.target for x in own], num_rows, UNBOUNDED),
        depths=_padded([x.depth for x in own], num_rows),
    )
    return ForwardInputs(tokens, _with_states(metadata, steps=steps))


def for_head(batch: ScheduledBatch, inputs: ForwardInputs) -> ForwardInputs:
    """The same step, with the token that follows each. The last come from its own sampling."""
    ids, rows = np.zeros_like(inputs.tokens.ids), np.full_like(inputs.tokens.ids, -1)
    first_chunk = inputs.metadata[0].num_decode_rows
    for x in batch.chunks:
        following = x.token_ids(x.start + 1, x.end + 1)
        ids[0, first_chunk + x.offset :][: len(following)] = following
    rows.flat[_hidden_rows(batch, first_chunk)] = np.arange(len(batch.sample_rows))
    return inputs._replace(tokens=StepTokens(ids, rows))


def for_head_draft(batch: ScheduledBatch, memory: MemoryPlan) -> ForwardInputs:
    """Each token stands one place back."""
    back, size = [x.at(x.start - 1) for x in batch.decodes], row_bucket(len(batch.decodes), memory)
    inputs = for_decode(back, size, batch.decode_pattern, memory)
    return inputs._replace(tokens=_decode_tokens(batch.decodes, size))


def for_drafts(batch: ScheduledBatch, memory: MemoryPlan) -> SampleInputs:
    """Drafts are drawn with no penalty and no constraint."""
    size = row_bucket(len(batch.decodes), memory)
    rows = [x.running.request.sampling or _IDLE for x in batch.decodes]
    rows += [_IDLE] * (size - len(rows))
    metadata = SamplingMetadata.stack(rows, _padded([x.end for x in batch.decodes], size))
    return SampleInputs(
        np.arange(size),
        Needs.of(rows)._replace(top_logprobs=0),
        False,
        False,
        Bundle.of((metadata, None)),
    )


def for_sampling(batch: ScheduledBatch, num_decode_rows: int, memory: MemoryPlan) -> SampleInputs:
    size = _sampled_rows(batch, memory)
    rows = [_IDLE] * size
    for row, running in enumerate(batch.samplers):
        if running is not None and running.request.sampling is not None:
            rows[row] = running.request.sampling
    positions = [x.end for x in batch.sample_rows]
    hidden_rows = _hidden_rows(batch, num_decode_rows)
    constrains = any(x is not None and x.request.constraint for x in batch.samplers)
    penalizes = any(row.penalizes for row in rows)
    metadata = SamplingMetadata.stack(rows, _padded(positions, size))
    penalties = PenaltyMetadata.stack(rows, batch.sample_rows) if penalizes else None
    settings = Bundle.of((metadata, penalties))
    return SampleInputs(_padded(hidden_rows, size), Needs.of(rows), penalizes, constrains, settings)


def expected_sampling(requests: Sequence[Sampling], size: int) -> SampleInputs:
    """Inputs like those of `size` rows, if each kind of request is among them."""
    rows, zeros = [_IDLE] * size, _padded([], size)
    penalizes = any(request.penalizes for request in requests)
    constrains = any(x.constrains for x in requests)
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
        if drafts := batch.sample_rows[row].drafts:
            allowed[row] = constraint.ahead[len(drafts) - 1][: shape[1]]
            continue
        tokens = running.request.tokens
        if (pending_row := batch.sample_rows[row].pending_row) >= 0:
            tokens = [*tokens, max(int(last_sampled[pending_row]), 0)]  # It may be BROKEN.
        allowed[row] = constraint.allowed_after(tokens)[: shape[1]]
    return allowed


def ngram_windows(
    batch: ScheduledBatch, inputs: ForwardInputs, size: int, last_sampled: Any
) -> np.ndarray:
    """Each of the step's tokens, after the `size - 1` before it. It may wait for the last step."""
    ids, num_decode_rows = inputs.tokens.ids, inputs.metadata[0].num_decode_rows
    windows = np.full((ids.size, size), NO_TOKEN, np.int32)
    for first, scheduled in ((0, batch.decodes), (num_decode_rows, batch.chunks)):
        for x in scheduled:
            tokens = x.token_ids(max(x.start - size + 1, 0), x.end)
            if x.pending_row >= 0:
                tokens = np.append(tokens, np.asarray(last_sampled)[x.pending_row])
            tokens = np.concatenate([np.full(max(size - 1 - x.start, 0), NO_TOKEN), tokens])
            windows[first + x.offset :][: x.end - x.start] = sliding_window_view(tokens, size)
    return windows.reshape(*ids.shape, size)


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
    size = bucket(sum(map(len, targets)), memory.config.batching.min_scored_tokens)
    return _padded(np.concatenate(hidden_rows), size), _padded(np.concatenate(targets), size)


def for_forks(
    batch: ScheduledBatch, group: int | None, memory: MemoryPlan
) -> list[tuple[np.ndarray, np.ndarray]]:
    """A group's pages to copy from and to, or for None the states, in lists of one length."""

    def page(chunk: Scheduled) -> int:
        if group is None:
            return _state_slot(chunk, memory)
        return chunk.running.cache.tables[group].pages[chunk.start // PAGE_SIZE]

    return _in_lists([(page(fork.source), page(fork.chunk)) for fork in batch.forks])


def for_answer_snapshots(
    batch: ScheduledBatch, memory: MemoryPlan
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The states to copy from and to. A step has few, and padding would be copied too."""
    copies = [(_state_slot(x, memory), slot) for slot, x in batch.answer_snapshots.items()]
    return _in_lists(copies, size=2)


def for_accepted_states(
    batch: ScheduledBatch, memory: MemoryPlan
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Likewise after a step, from the last draft that each request has accepted."""
    steps = (x.step for x in batch.decodes if x.step and x.end == x.running.position)
    return _in_lists(
        [(_first_slot(memory) + x.target, _first_slot(memory) + x.source) for x in steps]
    )


def rows_of(chunk: Scheduled, shape: PrefillShape) -> range:
    """The first token of each of the chunk's rows, in its sequence."""
    return range(chunk.start, chunk.end, shape.row_len)


def _sampled_rows(batch: ScheduledBatch, memory: MemoryPlan) -> int:
    """A step that verifies drafts has fewer buckets, since their number keeps changing."""
    size, per_read = row_bucket(len(batch.sample_rows), memory), memory.config.tuning.rows_per_read
    if size > per_read // 2 or not any(x.step and x.step.depth for x in batch.decodes):
        return size
    return per_read // 8 if size <= per_read // 8 else per_read // 2


def _in_lists(
    copies: Sequence[tuple[int, int]], size: int = 16
) -> list[tuple[np.ndarray, np.ndarray]]:
    lists = (zip(*some, strict=True) for some in itertools.batched(copies, size))
    return [(_padded(sources, size), _padded(to, size, UNBOUNDED)) for sources, to in lists]


def _prefill_rows(
    chunks: Sequence[Scheduled], shape: PrefillShape, memory: MemoryPlan
) -> list[Rows]:
    spans: list[_Span] = []
    query_starts = []
    places: Any = np.zeros(shape.num_tokens, np.int32)
    for chunk in chunks:
        length = chunk.end - chunk.start
        first_place = len(spans) * shape.row_len
        places[chunk.offset : chunk.offset + length] = first_place + np.arange(length)
        for start in rows_of(chunk, shape):
            spans.append((chunk.running, start, min(start + shape.row_len, chunk.end)))
            query_starts.append(chunk.offset + start - chunk.start)
    # Only dual chunk gains from knowing this, so without it one program serves either way.
    aligned = (
        memory.config.policy.dual_chunk is not None
        and shape.row_len % QUERY_TILE == 0
        and all(chunk.start % QUERY_TILE == 0 for chunk in chunks)
    )
    packing = Packing(_padded(query_starts, shape.num_rows), places) if shape.packed else None
    return [
        dataclasses.replace(
            rows,
            packing=packing,
            row_len=shape.row_len,
            aligned=aligned,
            key_splits=shape.key_splits,
        )
        for rows in _rows(spans, shape.num_rows, shape.table_width, memory)
    ]


def _state_slot(scheduled: Scheduled, memory: MemoryPlan) -> int:
    return _first_slot(memory) + scheduled.running.slot


def _first_slot(memory: MemoryPlan) -> int:
    return 1 + memory.config.num_snapshots


def _hidden_rows(batch: ScheduledBatch, num_decode_rows: int) -> list[int]:
    """The step's token that each sample follows."""
    ends = (x.offset + x.end - x.start - 1 for x in batch.sample_rows)
    return [end + num_decode_rows * (row >= len(batch.decodes)) for row, end in enumerate(ends)]


def _decode_tokens(decodes: Sequence[Scheduled], num_rows: int) -> StepTokens:
    ids = [0 if x.pending_row >= 0 else x.first_token for x in decodes]
    pending_rows = _padded([x.pending_row for x in decodes], num_rows, -1)
    return StepTokens(_padded(ids, num_rows)[:, None], pending_rows[:, None])


def _pieces(
    chunks: Sequence[Scheduled], shape: PrefillShape, memory: MemoryPlan
) -> tuple[Pieces, Packing]:
    """Cut at multiples of CHUNK in each sequence, so a state rounds alike whatever the chunks."""
    found: list[tuple[int, ...]] = []
    places: Any = np.zeros(shape.num_tokens, np.int32)
    for chunk in chunks:
        assert chunk.states is not None
        (source, snapshots), own = chunk.states, _state_slot(chunk, memory)
        cuts = [chunk.start, *range(round_up(chunk.start + 1, CHUNK), chunk.end, CHUNK), chunk.end]
        for start, end in itertools.pairwise(cuts):
            offset = chunk.offset + start - chunk.start
            places[offset : offset + end - start] = len(found) * CHUNK + np.arange(end - start)
            slots = (own if source is None else source, own, snapshots.get(end, own))
            found.append((offset, end - start, *slots))
            source = None
    # There are more only if several chunks start inside a piece, and then another program runs.
    size = shape.num_rows * -(-shape.row_len // CHUNK) + 1
    table: Any = np.zeros((round_up(max(len(found), 1), size), 1 + len(Pieces._fields)), np.int32)
    table[: len(found)] = np.reshape(found, (-1, table.shape[1]))
    return Pieces(*table.T[1:]), Packing(table[:, 0], places)


def _with_states(
    metadata: Sequence[AttentionMetadata], **fields: Any
) -> tuple[AttentionMetadata, ...]:
    states = dataclasses.replace(metadata[0].states or StateRows(), **fields)
    return (dataclasses.replace(metadata[0], states=states), *metadata[1:])


def _metadata(memory: MemoryPlan) -> tuple[AttentionMetadata, ...]:
    """For a step with no rows yet."""
    config = memory.config
    empty = AttentionMetadata(
        backend=config.backend,
        dual_chunk=config.policy.dual_chunk,
        cp=config.cp,
        in_fp8=config.in_fp8,
    )
    return (empty,) * len(config.cache_groups)


def _rows(spans: Sequence[_Span], num_rows: int, width: int, memory: MemoryPlan) -> list[Rows]:
    """A row for each span, with the page table of each group of layers in turn."""
    lens = {
        "q_lens": _padded([end - start for _, start, end in spans], num_rows),
        "kv_lens": _padded([end for *_, end in spans], num_rows),
        "prompt_lens": _padded([running.plan.scale_length for running, *_ in spans], num_rows),
    }
    tables: Any = np.zeros((len(memory.num_pages), num_rows, width), np.int32)
    for row, (running, *_) in enumerate(spans):
        for group, table in enumerate(running.cache.tables):
            pages = table.on_devices(width)
            tables[group, row, : len(pages)] = pages
    return [Rows(page_table=table, **lens) for table in tables]


def _padded(values: Sequence[int] | np.ndarray, size: int, padding: int = 0) -> Any:
    array = np.full(size, padding, np.int32)
    array[: len(values)] = values
    return array
