"""Finds the tiles that a mask empties or leaves whole, without visiting their pairs.

It evaluates the formula once for each tile, on the ranges of its operands. The ranges of the
results may be too wide, which costs time and changes no answer.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from lcattn.pallas_kernels.mods import Mod
from lcattn.shapes import round_up

KEYS = 128
_SAFE = 2.0**30


class _Range(NamedTuple):
    """Of int32 values, or of bools as 0 and 1. Any other type has all of int32's, for unknown."""

    lo: jax.Array
    hi: jax.Array

    @classmethod
    def unknown(cls, dtype: Any) -> "_Range":
        ends = (0, 1) if dtype == jnp.bool_ else (-(2**31), 2**31 - 1)
        return cls(*map(jnp.int32, ends))

    @classmethod
    def of(cls, surely: jax.Array, possibly: jax.Array) -> "_Range":
        return cls(surely.astype(jnp.int32), possibly.astype(jnp.int32))


def by_tile(mask: Mod, block_q: int, q_len: int, kv_len: int) -> tuple[jax.Array, jax.Array]:
    """Whether all pairs are surely seen, and whether any may be: [B or 1, H or 1, tiles, tiles]."""
    jaxpr, first_keys = mask.formula.jaxpr, jnp.arange(0, kv_len, KEYS, dtype=jnp.int32)
    operands = [_Range.unknown(jnp.float32), _Range(first_keys, first_keys + KEYS - 1)]
    operands += [_of_table(x, block_q) for x in mask.tables]
    ranges = dict(zip(jaxpr.invars, operands, strict=True))

    def read(atom: Any) -> _Range:
        if not _is_tracked(atom):
            return _Range.unknown(atom.aval.dtype)
        return _Range(*[jnp.int32(atom.val)] * 2) if isinstance(atom, Literal) else ranges[atom]

    for eqn in jaxpr.eqns:
        ranges |= {x: _Range.unknown(x.aval.dtype) for x in eqn.outvars}  # type: ignore[attr-defined]
        if all(map(_is_tracked, (*eqn.invars, *eqn.outvars))):
            dtype = eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]
            if found := _rule(eqn.primitive.name, dtype == jnp.bool_, *map(read, eqn.invars)):
                ranges[eqn.outvars[0]] = found
    grid = jnp.zeros((1, 1, -(-q_len // block_q), len(first_keys)), jnp.int32)
    surely, possibly = (x + grid > 0 for x in jnp.broadcast_arrays(*read(jaxpr.outvars[0])))
    return surely, possibly


def longest_run(is_full: jax.Array) -> jax.Array:
    """The keys `[lo, hi)` [..., 2] of the longest run of tiles [..., n]."""
    ends = jnp.arange(1, is_full.shape[-1] + 1, dtype=jnp.int32)
    lengths = ends - lax.cummax(jnp.where(is_full, 0, ends), is_full.ndim - 1)
    hi = lengths.argmax(-1).astype(jnp.int32) + 1
    return jnp.stack([hi - lengths.max(-1), hi], axis=-1) * KEYS


def _is_tracked(atom: Any) -> bool:
    return not atom.aval.shape and atom.aval.dtype in (jnp.int32, jnp.bool_)


def _of_table(x: jax.Array, block_q: int) -> _Range:
    if x.ndim > 4 or x.dtype not in (jnp.int32, jnp.bool_):
        return _Range.unknown(x.dtype)
    rows, columns = (
        1 if n == 1 else size for n, size in zip(x.shape[2:], (block_q, KEYS), strict=True)
    )
    widths = [
        (0, round_up(n, size) - n) for n, size in zip(x.shape, (1, 1, rows, columns), strict=True)
    ]
    x = jnp.pad(x, widths, mode="edge")
    tiles = x.reshape(*x.shape[:2], -1, rows, x.shape[3] // columns, columns)
    return _Range.of(tiles.min((3, 5)), tiles.max((3, 5)))


def _rule(name: str, gives_bool: bool, *xs: _Range) -> _Range | None:
    a, b = xs[0], xs[-1]
    match name:
        case "add" | "sub" | "mul":
            return _at_corners(getattr(lax, name), a, b)
        case "neg":
            return _at_corners(lax.sub, _Range(*[jnp.int32(0)] * 2), a)
        case "abs":
            minus = _at_corners(lax.sub, _Range(*[jnp.int32(0)] * 2), a)
            lo = jnp.where(minus.lo == -(2**31), minus.lo, jnp.maximum(a.lo, minus.lo).clip(0))
            return _Range(lo, jnp.maximum(a.hi, minus.hi))
        case "max" | "min":
            return _Range(*map(getattr(jnp, f"{name}imum"), a, b))
        case "lt" | "le":
            less = jnp.less if name == "lt" else jnp.less_equal
            return _Range.of(less(a.hi, b.lo), less(a.lo, b.hi))
        case "gt" | "ge":
            return _rule(name.replace("g", "l"), True, b, a)
        case "eq":
            return _Range.of((a.lo == b.hi) & (a.hi == b.lo), (a.lo <= b.hi) & (b.lo <= a.hi))
        case "ne":
            return _Range.of((a.hi < b.lo) | (b.hi < a.lo), (a.lo != b.hi) | (a.hi != b.lo))
        case "and" | "or" if gives_bool:
            return _rule("min" if name == "and" else "max", True, a, b)
        case "not" if gives_bool:
            return _Range(1 - a.hi, 1 - a.lo)
        case "convert_element_type" | "reshard" if not gives_bool:
            return a
        case "select_n" if len(xs) == 3:
            either = _Range(jnp.minimum(xs[1].lo, b.lo), jnp.maximum(xs[1].hi, b.hi))
            ends = zip(xs[1], b, either, strict=True)
            return _Range(
                *(jnp.where(a.hi == 0, x, jnp.where(a.lo == 1, y, z)) for x, y, z in ends)
            )
    return None


def _at_corners(operation: Any, a: _Range, b: _Range) -> _Range:
    """Unknown wherever the result may wrap around."""
    corners = [jnp.broadcast_arrays(*pair) for pair in itertools.product(a, b)]
    sizes = (jnp.abs(operation(*map(jnp.float32, pair))) for pair in corners)
    wraps, exact = functools.reduce(jnp.maximum, sizes) > _SAFE, [operation(*x) for x in corners]
    ends = (functools.reduce(f, exact) for f in (jnp.minimum, jnp.maximum))
    pairs = zip(_Range.unknown(jnp.int32), ends, strict=True)
    return _Range(*(jnp.where(wraps, widest, end) for widest, end in pairs))
