"""Carries the delta rule's state through the solved chunks, in order.

A block serves 64 of a head's value features, which are the rows of all its matrices. So the state
stays in registers, as the left operand of its matmuls, and every right operand is a tile just as it
was copied.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from lcattn.pallas_kernels.delta_rule.inputs import CHUNK, Pieces, Tokens
from lcattn.pallas_kernels.delta_rule.solve import Gates, in_two_parts, solve
from lcattn.pallas_kernels.primitives import layouts, pipeline
from lcattn.pallas_kernels.primitives.layouts import ROWS, Ref, aligned, filled, tile_buffer
from lcattn.pallas_kernels.primitives.mma import Mma
from lcattn.pallas_kernels.primitives.pipeline import Pipeline, Tiles

MAX_KEY_SIZE = 128
"""A larger state would not fit in the registers."""

_MAX_STAGES = 3
_OWN_BYTES = 2 * CHUNK * ROWS + 1024  # the output's tile and the barriers
_NO_SLOT = -1


class _Factors(NamedTuple):
    """One for each token of a chunk."""

    of_keys: Any  # on what a key reads from the chunk's first state
    of_queries: Any
    until_end: Any  # on what it writes to the chunk's last state
    kept: Any  # of the first state in the last, and equal for all tokens


def prefill(
    mma: Mma,
    tokens: Tokens,
    states: jax.Array,
    pieces: Pieces,
    restarts: jax.Array | None = None,
    *,
    normalizes: bool,
) -> tuple[jax.Array, jax.Array]:
    """Runs B lists of pieces side by side, on tokens [B, pieces, CHUNK, ...].

    `states` [slots, V, key size, value size] is updated in place, and is zeroed before `restarts`
    [B, pieces, CHUNK]. A piece that pads a list gets no output.
    """
    layouts.check_outer_axes(len(tokens.v), tokens.v.shape[3])
    gates, counts = _gates(tokens, restarts, normalizes), (pieces.lens > 0).sum(1, dtype=jnp.int32)
    solved = solve(mma, tokens.q, tokens.k, gates, counts)
    return _scan(mma, tokens, solved, _factors(gates), _moves(pieces), counts, states)


def _gates(tokens: Tokens, restarts: jax.Array | None, normalizes: bool) -> Gates:
    *_, g, beta = tokens.in_float32(normalizes)
    first = jnp.full(g.shape, -1, jnp.int32)
    if restarts is not None:
        first = lax.cummax(jnp.where(restarts[..., None], jnp.arange(CHUNK)[:, None], first), 2)
    scales = (jnp.repeat(x, g.shape[3] // x.shape[3], axis=3) for x in tokens.scales(normalizes))
    return Gates(*(x.swapaxes(2, 3) for x in (g.cumsum(2), first, beta, *scales)))


def _factors(gates: Gates) -> jax.Array:
    total, first = gates.total, gates.first
    since_start = jnp.where(first < 0, jnp.exp(total), 0)
    until_end = jnp.where(first == first[..., -1:], jnp.exp(total[..., -1:] - total), 0)
    factors = _Factors(
        of_keys=since_start * gates.k_scale,
        of_queries=since_start * gates.q_scale,
        until_end=until_end * gates.k_scale,
        kept=jnp.broadcast_to(since_start[..., -1:], total.shape),
    )
    return jnp.concatenate(factors, axis=-1)


def _moves(pieces: Pieces) -> Pieces:
    """With no slot wherever the state can stay in its registers for the next piece."""
    goes_on = (pieces.sources[:, 1:] == pieces.targets[:, :-1]) & (pieces.lens[:, 1:] > 0)
    goes_on &= pieces.targets[:, 1:] == pieces.targets[:, :-1]
    return pieces._replace(
        sources=jnp.where(jnp.pad(goes_on, ((0, 0), (1, 0))), _NO_SLOT, pieces.sources),
        targets=jnp.where(jnp.pad(goes_on, ((0, 0), (0, 1))), _NO_SLOT, pieces.targets),
        snapshots=jnp.where(pieces.snapshots == pieces.targets, _NO_SLOT, pieces.snapshots),
    )


def _scan(
    mma: Mma,
    tokens: Tokens,
    solved: jax.Array,
    factors: jax.Array,
    moves: Pieces,
    counts: jax.Array,
    states: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    (batch, _, _, num_heads, value_size), dtype = tokens.v.shape, tokens.v.dtype
    group_size, key_size = num_heads // tokens.k.shape[3], tokens.k.shape[4]
    widths = (key_size, key_size, ROWS, 3 * CHUNK)
    stage_bytes = 2 * CHUNK * sum(widths)
    stages = min((mma.card.shared_bytes() - _OWN_BYTES) // stage_bytes, _MAX_STAGES)
    slots = jax.new_ref(states)

    def scan_chunks(pipe: Pipeline, inputs: Any, out: Ref, out_tile: Ref) -> None:
        (q, k, v), solved, factors, moves, counts = inputs
        row, head, part = map(lax.axis_index, ("row", "head", "part"))
        of_keys = aligned(lax.div(head, jnp.int32(group_size)) * key_size, key_size, key_size)
        of_values = aligned(head * value_size + part * ROWS, ROWS, ROWS)

        def state_in(slot: jax.Array) -> Ref:
            return slots.at[slot, head, :, aligned(part * ROWS, ROWS, ROWS)]

        def store(slot: jax.Array, state: jax.Array) -> None:
            layouts.store_transposed(state_in(slot), state)

        def sources(n: jax.Array) -> Tiles:
            heads = (x.at[row, n, :, at] for x, at in ((q, of_keys), (k, of_keys), (v, of_values)))
            return *heads, solved.at[row, n, head]

        def visit(n: jax.Array, tiles: Tiles, state: jax.Array) -> jax.Array:
            own = _Factors(*(factors.at[row, n, head, pl.ds(x * CHUNK, CHUNK)] for x in range(4)))
            source = moves.sources[row, n]
            state = lax.cond(
                source == _NO_SLOT, lambda: state, lambda: layouts.load_transposed(state_in(source))
            )

            def emit(attended: jax.Array) -> None:
                layouts.store_transposed(out_tile, attended.astype(dtype))
                out[row, n, :, of_values] = layouts.load_rows(out_tile)

            state = _advance(mma, state, tiles, own, emit)
            for slot in (moves.targets[row, n], moves.snapshots[row, n]):
                pl.when(slot != _NO_SLOT)(functools.partial(store, slot, state))
            return state

        pipe.run(jnp.int32(0), counts[row], filled((ROWS, key_size), 0), sources, visit)

    arrays = [x.reshape(*x.shape[:3], -1) for x in tokens[:3]]
    out = pipeline.kernel(
        scan_chunks,
        mma.card,
        streamed=[tile_buffer((stages, CHUNK, width), dtype) for width in widths],
        groups=1,
        grid={"row": batch, "head": num_heads, "part": value_size // ROWS},
        out_type=jax.ShapeDtypeStruct(arrays[2].shape, dtype),
        scratch=[tile_buffer((CHUNK, ROWS), dtype)],
    )((arrays, solved, factors, moves, counts))
    return out.reshape(tokens.v.shape), jax.freeze(slots)


def _advance(
    mma: Mma, state: jax.Array, tiles: Tiles, factors: _Factors, emit: Callable[[jax.Array], None]
) -> jax.Array:
    """The state [features, key size] after a chunk. `emit` gets the output [features, tokens]."""
    (q, k, v, solved), nothing = tiles, filled((ROWS, CHUNK), 0)
    high, low, scores = (solved.at[:, pl.ds(n * CHUNK, CHUNK)] for n in range(3))

    def times(acc: jax.Array, x: jax.Array, tile: Ref) -> jax.Array:
        step = x.shape[1] if mma.uses_wgmma else CHUNK  # `mma.sync` loads the tile to registers.
        for n in range(0, x.shape[1], step):
            part = x[:, n : n + step].astype(tile.dtype)
            acc = mma.matmul_add_transposed(acc, part, tile.at[:, pl.ds(n, step)])
        return acc

    held = layouts.load_by_column(factors.of_keys) * times(nothing, state, k)
    left = (layouts.load_transposed(v).astype(jnp.float32) - held).astype(v.dtype)
    out = layouts.load_by_column(factors.of_queries) * times(nothing, state, q)
    corrections = times(times(nothing, left, high), left, low)
    state *= factors.kept[0]
    for part in in_two_parts(corrections, v.dtype):
        out = times(out, part, scores)
    emit(out)
    until_end = layouts.load_by_column(factors.until_end)
    for part in in_two_parts(corrections * until_end, v.dtype):
        (state,) = mma.matmuls_add((state, part, k))
    return state
