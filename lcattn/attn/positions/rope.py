"""Rotary position embeddings, with angles that stay accurate at any position."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from lcattn.checks import real_number, set_fields, whole_number


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearScaling:
    """Position interpolation: every frequency is divided by `factor`."""

    factor: float

    def slowed(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        """How far each frequency moves towards `frequency / factor`, from 0 to 1."""
        return np.ones_like(frequencies)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama3Scaling:
    """Slows the features that turn fewer than `high_freq_factor` times in the trained length."""

    factor: float
    original_max_position: int
    low_freq_factor: float
    high_freq_factor: float

    def slowed(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        turns = self.original_max_position * frequencies / (2 * math.pi)
        return np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1, 0])


@dataclasses.dataclass(frozen=True, kw_only=True)
class YarnScaling:
    """Slows the features along a ramp over their index, and scales q and k by `gain`."""

    factor: float
    original_max_position: int
    gain: float
    beta_fast: float = 32
    beta_slow: float = 1
    truncate: bool = True

    def slowed(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        pairs = len(frequencies)
        lo, hi = (
            pairs * math.log(self.original_max_position / (2 * math.pi * turns), theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            lo, hi = math.floor(lo), math.ceil(hi)
        lo, hi = max(lo, 0), min(hi, 2 * pairs - 1)
        return np.clip((np.arange(pairs) - lo) / (hi - lo or 1e-3), 0, 1)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotates features `f` and `f + D/2` together by the angle `position * theta ** (-2f / D)`.

    With `rotary_dim`, only that many of a head's first features are rotated, and D is that number.
    """

    theta: float = 10000.0
    scaling: LinearScaling | Llama3Scaling | YarnScaling | None = dataclasses.field(
        default=None, kw_only=True
    )
    rotary_dim: int | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        set_fields(self, theta=real_number("theta", self.theta, above=1))
        if self.rotary_dim is not None:
            set_fields(self, rotary_dim=(size := whole_number("rotary_dim", self.rotary_dim, 2)))
            if size % 2:
                raise ValueError(f"rotary_dim={size} must be even, since RoPE rotates pairs")

    @property
    def gain(self) -> float:
        """The factor on both q and k."""
        return self.scaling.gain if isinstance(self.scaling, YarnScaling) else 1.0

    def rotated(self, head_dim: int) -> slice:
        """The features that it turns."""
        if (self.rotary_dim or 0) > head_dim:
            raise ValueError(f"rotary_dim={self.rotary_dim} is past the head's {head_dim} features")
        return slice(0, self.rotary_dim or head_dim)

    def frequencies(self, head_dim: int) -> np.ndarray:
        """Radians per position, [D / 2] in float64."""
        size = self.rotary_dim or head_dim
        plain = self.theta ** (-np.arange(0, size, 2) / size)
        if self.scaling is None:
            return plain
        slowed = self.scaling.slowed(plain, self.theta)
        return plain * (1 - slowed + slowed / self.scaling.factor)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LatentRope(Rope):
    """Rotates a head's last `rotary_dim` features, as MLA does."""

    def rotated(self, head_dim: int) -> slice:
        return slice(head_dim - (self.rotary_dim or head_dim), head_dim)


@dataclasses.dataclass(frozen=True)
class QueryScale:
    """Multiplies the query at position p by `1 + beta * ln(1 + p // period)`, as Mistral does."""

    beta: float
    period: int

    def __call__(self, q: jax.Array, positions: jax.Array) -> jax.Array:
        """For q [..., heads, D] and `positions` [...]."""
        scale = 1 + self.beta * jnp.log1p((positions // self.period).astype(jnp.float32))
        return (q * scale[..., None, None]).astype(q.dtype)


def positions_in_segments(ids: jax.Array) -> jax.Array:
    """Each token's place in its run of equal `ids` [..., T]."""
    index = jnp.arange(ids.shape[-1], dtype=jnp.int32)
    firsts = jnp.where(ids != jnp.roll(ids, 1, axis=-1), index, 0)
    return index - jax.lax.cummax(firsts, axis=ids.ndim - 1)


def rotate(x: jax.Array, positions: jax.Array, rope: Rope, gain: jax.Array | float) -> jax.Array:
    """Rotates x [..., heads, D] to int32 `positions` [...], and scales it by `gain` [...]."""
    if (part := rope.rotated(x.shape[-1])) != slice(0, x.shape[-1]):
        turned = rotate(x[..., part], positions, rope, gain)
        x = (x * jnp.asarray(gain, jnp.float32)[..., None, None]).astype(x.dtype)
        return jnp.concatenate([x[..., : part.start], turned, x[..., part.stop :]], axis=-1)
    angles = _angles(positions, rope.frequencies(x.shape[-1]))
    gain = jnp.asarray(gain * rope.gain, jnp.float32)[..., None]
    cos, sin = ((f(angles) * gain)[..., None, :] for f in (jnp.cos, jnp.sin))
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    halves = (first * cos - second * sin, second * cos + first * sin)
    return jnp.concatenate([half.astype(x.dtype) for half in halves], axis=-1)


def _angles(positions: jax.Array, frequencies: np.ndarray) -> jax.Array:
    """`positions * frequencies` modulo a full turn, to about 1e-6 radians.

    A float32 product is off by up to 0.06 at position 1,000,000. So a turn is 2 ** 32 units here,
    and the integer product drops the whole turns by overflowing.
    """
    unit = 2 * math.pi / 2**32
    fraction, whole = np.modf(frequencies % (2 * math.pi) / unit)
    positions = positions[..., None]
    wrapped = positions * whole.astype(np.uint32).view(np.int32)
    rest = positions.astype(jnp.float32) * fraction.astype(np.float32)
    return (wrapped.astype(jnp.float32) + rest) * unit


def mix(x: jax.Array) -> jax.Array:
    """Multiplies x [..., D] by a Hadamard matrix with random signs, or by several side by side."""
    size = x.shape[-1] & -x.shape[-1]  # the largest power of two that divides D
    hadamard = np.eye(1)
    while len(hadamard) < size:
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]])
    signs = np.random.default_rng(0).choice([-1, 1], (x.shape[-1], 1))
    matrix = signs * np.kron(np.eye(x.shape[-1] // size), hadamard) * size**-0.5
    # In 16 bits the entries' size is off by about 1 in 10,000, and all are off alike.
    return jnp.matmul(x, jnp.asarray(matrix, x.dtype), precision="highest")
