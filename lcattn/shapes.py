"""Static shapes: rounding sizes, and padding arrays to them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

UNBOUNDED = 2**30
"""A key index beyond any sequence that still leaves room for int32 sums."""


def static(**kwargs: Any) -> Any:
    """A dataclass field that is part of a pytree's structure, and so of the compiled program."""
    return dataclasses.field(metadata={"static": True}, **kwargs)


def round_up[N: (int, jax.Array)](n: N, multiple: int) -> N:
    return -(-n // multiple) * multiple


def bucket(n: int, smallest: int = 128) -> int:
    """The power of two that `n` is padded to, so that few shapes are compiled."""
    return max(smallest, 1 << (n - 1).bit_length())


def pad_axis(x: jax.Array, axis: int, size: int, value: float = 0) -> jax.Array:
    """Pads the end of one axis up to `size`."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return x if size == x.shape[axis] else jnp.pad(x, widths, constant_values=value)


def row_major(x: jax.Array) -> jax.Array:
    """Keeps XLA from choosing another layout for x, and so for the arrays that it comes from."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))
