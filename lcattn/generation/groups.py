"""Finds the rows of a decode batch that start with the same pages."""

import itertools
from collections.abc import Sequence

import numpy as np

from lcattn.attn.cache import PAGE_SIZE
from lcattn.attn.shared_prefix import TILE_ROWS, SharedPrefixes
from lcattn.generation.memory import Layout
from lcattn.generation.seat import Seat
from lcattn.shapes import bucket

type _Group = tuple[int, list[int]]  # the shared pages, and the rows


def shared_prefixes(
    seats: Sequence[Seat], batch_size: int, layout: Layout
) -> SharedPrefixes | None:
    """The groups for one dispatch, or None if reading row by row is as good."""
    local = layout.shards.local
    size = min(TILE_ROWS // (local.num_q_heads // local.num_kv_heads), batch_size)
    if size < 2 or layout.policy.window is not None:
        return None
    found = _by_own_length(seats, layout) if layout.deterministic else _by_common_pages(seats)
    groups = [(n, list(part)) for n, rows in found for part in itertools.batched(rows, size)]
    if layout.deterministic:
        count, busy = bucket(len(groups), smallest=1), 1
    else:
        # One count for each batch size, since every count is a program to compile.
        busy = -(-batch_size // size)
        count = min(max(2 * busy, 4), batch_size // 2)
        groups = sorted(filter(_saving, groups), key=_saving, reverse=True)[:count]
        if sum(map(_saving, groups)) * PAGE_SIZE < layout.tuning.worth_sharing:
            return None
    if not groups:
        return None
    members, lens = np.zeros((count, size), np.int32), np.zeros(count, np.int32)
    places = np.full(batch_size, -1, np.int32)
    for n, (num_pages, rows) in enumerate(groups):
        members[n], lens[n] = np.resize(rows, size), num_pages * PAGE_SIZE
        places[rows] = n * size + np.arange(len(rows))
    return SharedPrefixes(members=members, lens=lens, seats=places, busy_groups=busy)  # type: ignore[arg-type]


def _saving(group: _Group) -> int:
    return group[0] * (len(group[1]) - 1)


def _by_common_pages(seats: Sequence[Seat]) -> list[_Group]:
    """Sorts the rows, and cuts between neighbours that have much less in common than the next."""
    order = sorted(range(len(seats)), key=lambda row: seats[row].table.pages.tobytes())
    tables = [seats[row].table.pages for row in order]
    # Every table has a private page, so a difference is always found.
    common = [int(np.argmax(a[: len(b)] != b[: len(a)])) for a, b in itertools.pairwise(tables)]
    joins = [n > 0 and 2 * n >= max(common[max(i - 1, 0) : i + 2]) for i, n in enumerate(common)]
    groups = []
    for joined, run in itertools.groupby(range(len(common)), joins.__getitem__):
        if joined:
            links = list(run)
            groups.append((min(common[i] for i in links), order[links[0] : links[-1] + 2]))
    return groups


def _by_own_length(seats: Sequence[Seat], layout: Layout) -> list[_Group]:
    """Cuts each row at a point that its own length sets, so that company changes no rounding."""
    grain = layout.tuning.exact_sharing_grain
    rows: dict[tuple[int, int], list[int]] = {}
    for row, seat in enumerate(seats):
        num_pages = (len(seat.request.prompt) - grain // 2) // grain * grain // PAGE_SIZE
        if num_pages * PAGE_SIZE >= 4 * grain:
            rows.setdefault((num_pages, seat.table.pages[num_pages - 1]), []).append(row)
    return [(num_pages, members) for (num_pages, _), members in rows.items()]
