"""Finds the decode rows that start with the same pages, for cascade attention."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lcattn.attn.attend import WAVES
from lcattn.attn.paged.cascade import SharedPrefixes
from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.engine.config import EngineConfig
from lcattn.engine.scheduler.batch import Scheduled
from lcattn.engine.scheduler.prefill_plan import PrefillPlan
from lcattn.models.config import cached_heads
from lcattn.shapes import bucket


class _Group(NamedTuple):
    num_pages: int
    rows: list[int]

    @property
    def saving(self) -> int:
        """The key reads that the group saves."""
        return self.num_pages * PAGE_SIZE * (len(self.rows) - 1)


def shared_prefixes(
    decodes: Sequence[Scheduled], page_table: np.ndarray, config: EngineConfig
) -> SharedPrefixes | None:
    """The groups for one step, or None if reading row by row is as good."""
    size, num_rows = _group_size(len(page_table), config), len(page_table)
    if size < 2 or not decodes:
        return None
    if grain := config.batching.cascade_grain:
        if not config.backend.is_batch_invariant(config.shards.local_devices[0]):
            return None
        groups = _in_tiles(_by_own_length(decodes, page_table, grain), size)
        count, busy = bucket(len(groups), smallest=1), 1
    else:
        count, busy = _group_counts(num_rows, size)
        groups = _in_tiles(_by_common_pages(decodes, page_table[: len(decodes)]), size)
        groups = sorted((x for x in groups if x.saving), key=lambda x: -x.saving)
        if groups and any(x.drafts for x in decodes):  # Each request's rows are a group.
            # Among so many rows, one that had no drafts would get too few splits by itself.
            alone = set(range(len(decodes))).difference(*(x.rows for x in groups))
            groups += [_Group(decodes[row].start // PAGE_SIZE, [row]) for row in sorted(alone)]
            count = config.batching.row_bucket(len(groups), num_rows)
            busy = -(-count // WAVES)
            narrow = config.backend.max_decode_heads(config.head_dim) // _heads_per_row(config)
            if all(len(x.rows) <= narrow for x in groups):  # That halves the arithmetic.
                size = min(size, narrow)
        groups = groups[:count]
        if sum(group.saving for group in groups) < config.tuning.worth_cascade:
            return None
    return _as_arrays(groups, (count, size), num_rows, busy) if groups else None


def expected(
    plans: Sequence[PrefillPlan], count: int, num_rows: int, config: EngineConfig
) -> SharedPrefixes | None:
    """Arrays like those of a step with `count` of these prompts, if they are on one document."""
    hashes = [plan.page_hashes for plan in plans]  # Each stands for all the pages up to it.
    pages = range(min(map(len, hashes), default=0))
    common = bisect.bisect(pages, False, key=lambda n: len({own[n] for own in hashes}) > 1)
    size, saving = _group_size(num_rows, config), _Group(common, [0] * count).saving
    if size < 2 or config.batching.cascade_grain or saving < config.tuning.worth_cascade:
        return None
    num_groups, busy = _group_counts(num_rows, size)
    return _as_arrays([], (num_groups, size), num_rows, busy)


def _heads_per_row(config: EngineConfig) -> int:
    return config.shards.local.num_q_heads // cached_heads(config.shards.local)


def _group_size(num_rows: int, config: EngineConfig) -> int:
    return min(
        config.backend.max_cascade_heads(config.head_dim) // _heads_per_row(config), num_rows
    )


def _group_counts(num_rows: int, size: int) -> tuple[int, int]:
    """All the groups, and the busy ones. They go by the batch's size, since each count compiles."""
    busy = -(-num_rows // size)
    return min(max(2 * busy, 4), num_rows // 2), busy


def _as_arrays(
    groups: Sequence[_Group], shape: tuple[int, int], num_rows: int, busy: int
) -> SharedPrefixes:
    members: Any = np.zeros(shape, np.int32)
    lens: Any = np.zeros(shape[0], np.int32)
    places: Any = np.full(num_rows, -1, np.int32)
    for n, (num_pages, rows) in enumerate(groups):
        members[n], lens[n] = np.resize(rows, shape[1]), num_pages * PAGE_SIZE
        places[rows] = n * shape[1] + np.arange(len(rows))
    return SharedPrefixes(members=members, lens=lens, places=places, busy_groups=busy)


def _in_tiles(groups: list[_Group], size: int) -> list[_Group]:
    return [_Group(n, list(part)) for n, rows in groups for part in itertools.batched(rows, size)]


def _by_common_pages(decodes: Sequence[Scheduled], table: np.ndarray) -> list[_Group]:
    """Sorts the rows, and cuts between neighbours that have much less in common than the next."""
    if len(np.unique(table[:, 0])) == len(table):
        return []
    order = sorted(range(len(table)), key=lambda row: table[row].tobytes())
    # A row's own page is never common, even with the rows of its drafts.
    differs = table[order[1:]] != table[order[:-1]]
    differs[np.arange(len(differs)), [decodes[row].start // PAGE_SIZE for row in order[1:]]] = True
    common = np.argmax(differs, axis=1).tolist()

    def joins_next(link: int) -> bool:
        most_nearby = max(common[max(link - 1, 0) : link + 2])
        return common[link] > 0 and 2 * common[link] >= most_nearby

    groups = []
    for joined, run in itertools.groupby(range(len(common)), joins_next):
        if joined:
            links = list(run)
            groups.append(_Group(min(common[n] for n in links), order[links[0] : links[-1] + 2]))
    return groups


def _by_own_length(decodes: Sequence[Scheduled], table: np.ndarray, grain: int) -> list[_Group]:
    """Cuts each row at a point that its own length sets, so no other row changes its rounding."""
    rows: dict[tuple[int, int], list[int]] = {}
    for row, decode in enumerate(decodes):
        shared_tokens = (len(decode.running.plan.prompt) - grain // 2) // grain * grain
        if shared_tokens >= 4 * grain:
            num_pages = shared_tokens // PAGE_SIZE
            last_page = table[row, num_pages - 1]
            rows.setdefault((num_pages, last_page), []).append(row)
    return [_Group(num_pages, members) for (num_pages, _), members in rows.items()]
