"""Checks a benchmark's output on sampled rows, against float32 attention from the definitions."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

import lcattn
from lcattn.attn.reference import reference_attention

type KeysOf = Callable[[int], np.ndarray]
"""For a query token, the keys that it sees if they are not in its future: bool [H or 1, S]."""

_TOLERANCE = 1e-2


def check_rows(
    out: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    keys_of: KeysOf | None = None,
    distances: Callable[[int], np.ndarray] | None = None,
    theta: float = 0.0,
) -> float:
    """Returns the worst relative error of the first, the last and 6 random rows, or raises.

    With RoPE, `distances` gives how far a query token is rotated from each key.
    """
    q_len, kv_len = q.shape[1], k.shape[1]
    errors = []
    for row in sorted({0, q_len - 1, *np.random.default_rng(0).integers(q_len, size=6).tolist()}):
        token = kv_len - q_len + row
        mask = (np.arange(kv_len) <= token) & (True if keys_of is None else keys_of(token))
        keys = k if distances is None else _turned_back(k, distances(token), theta)
        errors.append(float(_error(out, q, keys, v, mask.reshape(1, -1, 1, kv_len), row)))
    return _below_tolerance(errors)


def check_close(got: Sequence[jax.Array], want: Sequence[jax.Array]) -> float:
    """Returns the worst relative error among whole arrays, or raises."""
    errors = [float(_distance(*pair)) for pair in zip(got, want, strict=True)]
    return _below_tolerance(errors)


def _below_tolerance(errors: list[float]) -> float:
    if not np.max(errors) < _TOLERANCE:
        raise AssertionError(f"relative errors {errors} are not all below {_TOLERANCE}")
    return max(errors)


@jax.jit
def _distance(got: jax.Array, want: jax.Array) -> jax.Array:
    got, want = (x.astype(jnp.float32).ravel() for x in (got, want))
    return jnp.linalg.norm(got - want) / jnp.linalg.norm(want)


@jax.jit
def _error(
    out: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, row: int
) -> jax.Array:
    expected = reference_attention(q[:, row, None], k, v, mask)[0][:, 0]
    return _distance(out[:, row], expected[..., : out.shape[-1]])


def _turned_back(k: jax.Array, distances: np.ndarray, theta: float) -> jax.Array:
    """Rotating q ahead by a distance is the same as rotating k back by it."""
    half, distances = k.shape[-1] // 2, np.maximum(distances, 0)
    angles = np.arange(distances.max() + 1)[:, None] * theta ** (-np.arange(half) / half)
    return _rotate(k, np.exp(-1j * angles).astype(np.complex64), distances)


@jax.jit
def _rotate(k: jax.Array, table: jax.Array, distances: jax.Array) -> jax.Array:
    first, second = jnp.split(k.astype(jnp.float32), 2, axis=-1)
    turned = jax.lax.complex(first, second) * table[distances][:, None]
    return jnp.concatenate([turned.real, turned.imag], axis=-1)


def dual_chunk_distances(chunks: lcattn.DualChunk, kv_len: int) -> Callable[[int], np.ndarray]:
    size, cap, keys = chunks.chunk_len, chunks.chunk_size, np.arange(kv_len)

    def distances(token: int) -> np.ndarray:
        positions = np.array([token % size, min(token % size + size, cap), min(2 * size - 1, cap)])
        return positions[np.clip(token // size - keys // size, 0, 2)] - keys % size

    return distances


def keys_of_blocks(pattern: lcattn.Blocks, kv_len: int) -> KeysOf:
    indices, blocks = np.asarray(pattern.indices), np.arange(kv_len) // pattern.block_size
    return lambda token: np.stack(
        [np.isin(blocks, own) for own in indices[:, token // pattern.block_size]]
    )


def keys_of_lines(pattern: lcattn.Lines, kv_len: int) -> KeysOf:
    """Applies the documented rounding of diagonals to tiles."""
    columns, offsets = np.asarray(pattern.columns), np.sort(np.asarray(pattern.offsets))

    def keys_of(token: int) -> np.ndarray:
        seen, first = np.zeros((len(columns), kv_len), bool), token // 128 * 128
        for head, own in enumerate(offsets.tolist()):
            seen[head, columns[head]] = True
            floor = first + 128
            for offset in own:
                if first - offset < floor:
                    top = min(floor, -(-(first - offset + 128) // 16) * 16)
                    floor = top - 192
                    seen[head, max(floor, 0) : max(top, 0)] = True
        return seen

    return keys_of
