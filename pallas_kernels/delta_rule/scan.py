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
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.delta_rule.inputs import CHUNK, Pieces, Tokens
from lcattn.pallas_kernels.delta_rule.solve import Gates, in_two_parts, solve
from lcattn.pallas_kernels.primitives import layouts, pipeline
from lcattn.pallas_kernels.primitives.layouts import ROWS, Ref, aligned, filled, tile_buffer
from lcattn.pallas_kernels.primitives.mma import Mma
from lcattn.pallas_kernels.primitives.pipeline import Pipeline, Tiles

MAX_KEY_SIZE = 128
"""A larger state would not fit in the registers."""

_MAX_STAGES = 3
_OWN_BYTES = 2 * CHUNK * ROWS + 2048  # the output's tile, the factors and the barriers
_NO_SLOT = -1

type _Carry = tuple[jax.Array, jax.Array, jax.Array]
"""The state, and the next chunk's factors and source."""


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
    (batch, num_chunks, _, num_heads, value_size), dtype = tokens.v.shape, tokens.v.dtype
    group_size, key_size = num_heads // tokens.k.shape[3], tokens.k.shape[4]
    widths = (key_size, key_size, ROWS, 3 * CHUNK)
    stage_bytes = 2 * CHUNK * sum(widths)
    stages = min((mma.card.shared_bytes() - _OWN_BYTES) // stage_bytes, _MAX_STAGES)
    slots = jax.new_ref(states)

    def scan_chunks(pipe: Pipeline, inputs: Any, out: Ref, out_tile: Ref, own_factors: Ref) -> None:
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

        if pipe.only_loads:
            pipe.run(jnp.int32(0), counts[row], None, sources, lambda *_: None)
            return

        def factors_of(n: jax.Array) -> jax.Array:
            at = factors.at[row, jnp.minimum(n, num_chunks - 1), head]
            return plgpu.load(at, layout=plgpu.Layout.WG_STRIDED(at.shape, 2), optimized=False)

        def visit(n: jax.Array, tiles: Tiles, carry: _Carry) -> _Carry:
            # Global memory is read a chunk before it is needed, since no other warp hides the wait.
            following = factors_of(n + 1), moves.sources[row, jnp.minimum(n + 1, num_chunks - 1)]
            state, own_factors[...], source = carry
            targets = moves.targets[row, n], moves.snapshots[row, n]
            own = _Factors(*(own_factors.at[pl.ds(x * CHUNK, CHUNK)] for x in range(4)))
            state = lax.cond(
                source == _NO_SLOT, lambda: state, lambda: layouts.load_transposed(state_in(source))
            )

            def emit(attended: jax.Array) -> None:
                layouts.store_transposed(out_tile, attended.astype(dtype))
                out[row, n, :, of_values] = layouts.load_rows(out_tile)

            state = _advance(mma, state, tiles, own, emit)
            for slot in targets:
                pl.when(slot != _NO_SLOT)(functools.partial(store, slot, state))
            return state, *following

        start = filled((ROWS, key_size), 0), factors_of(jnp.int32(0)), moves.sources[row, 0]
        pipe.run(jnp.int32(0), counts[row], start, sources, visit)

    arrays = [x.reshape(*x.shape[:3], -1) for x in tokens[:3]]
    out = pipeline.kernel(
        scan_chunks,
        mma.card,
        streamed=[tile_buffer((stages, CHUNK, width), dtype) for width in widths],
        groups=1,
        has_loader=mma.uses_wgmma,
        grid={"row": batch, "head": num_heads, "part": value_size // ROWS},
        out_type=jax.ShapeDtypeStruct(arrays[2].shape, dtype),
        scratch=[tile_buffer((CHUNK, ROWS), dtype), plgpu.SMEM(factors.shape[3:], jnp.float32)],
    )((arrays, solved, factors, moves, counts))
    return out.reshape(tokens.v.shape), jax.freeze(slots)


def _advance(
    mma: Mma, state: jax.Array, tiles: Tiles, factors: _Factors, emit: Callable[[jax.Array], None]
) -> jax.Array:
    """The state [features, key size] after a chunk. `emit` gets the output [features, tokens].

    Each matmul waits for the one before, so whatever can is done while one is in flight.
    """
    (q, k, v, solved), nothing = tiles, filled((ROWS, CHUNK), 0)
    high, low, scores = (solved.at[:, pl.ds(n * CHUNK, CHUNK)] for n in range(3))
    by_token = layouts.load_by_column

    (held, out), state = mma.sums(
        *((nothing, [(state, x)]) for x in (k, q)),
        transposed=True,
        meanwhile=lambda: state * factors.kept[0],
    )
    left = layouts.load_transposed(v).astype(jnp.float32) - by_token(factors.of_keys) * held
    (corrections,), out = mma.sums(
        (nothing, [(left, high), (left, low)]),
        transposed=True,
        meanwhile=lambda: by_token(factors.of_queries) * out,
    )
    (out,), written = mma.sums(
        (out, [(part, scores) for part in in_two_parts(corrections, v.dtype)]),
        transposed=True,
        meanwhile=lambda: in_two_parts(corrections * by_token(factors.until_end), v.dtype),
    )
    terms = [(part, k) for part in written]
    return mma.sums((state, terms), transposed=False, meanwhile=lambda: emit(out))[0][0]
