"""Attention patterns: which keys a query sees. Each is a pytree that yields selections to plan."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from lcattn.attn import blocks, lines
from lcattn.attn.planner import Band, Selection
from lcattn.attn.step import Step
from lcattn.checks import real_number, set_fields, whole_number
from lcattn.shapes import UNBOUNDED


class Pattern(abc.ABC):
    """The base of all patterns."""

    causal_only: ClassVar[bool] = True
    looks_ahead: ClassVar[bool] = False
    """Whether the keys of a query depend on the last queries of its step."""

    @abc.abstractmethod
    def select(self, step: Step) -> list[Selection]:
        """The keys to attend: one selection, or one for each disjoint set of heads."""

    def check_shape(self, q_len: int, num_q_heads: int) -> None:  # noqa: B027
        """Raises ValueError if the pattern was made for other queries."""

    def __str__(self) -> str:
        return repr(self)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Dense(Pattern):
    """Every key."""

    causal_only = False

    def select(self, step: Step) -> list[Selection]:
        return [Selection(bands=(Band(),))]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class SlidingWindow(Pattern):
    """The last `window` keys, the query's own included, and the first `sinks` keys.

    With RoPE the sinks stand just before the window, as in a cache that has dropped what lay
    between: they are seen from position `min(i, sinks + window - 1)`.
    """

    window: int
    sinks: int = 0

    def __post_init__(self) -> None:
        window = whole_number("window", self.window, 1)
        set_fields(self, window=window, sinks=whole_number("sinks", self.sinks, 0))

    def select(self, step: Step) -> list[Selection]:
        bands = [Band(farthest=self.window)]
        if self.sinks:
            cap = None if step.positions.rope is None else self.sinks + self.window - 1
            bands.insert(0, Band(key_limit=self.sinks, nearest=self.window, position_cap=cap))
        return [Selection(bands=tuple(bands))]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class AShape(Pattern):
    """The first `initial` keys and the last `local` keys, all at their true positions."""

    initial: int = 128
    local: int = 3968

    def __post_init__(self) -> None:
        initial = whole_number("initial", self.initial, 0)
        set_fields(self, initial=initial, local=whole_number("local", self.local, 1))

    def select(self, step: Step) -> list[Selection]:
        return [a_shape(self.initial, self.local)]


def a_shape(initial: int | jax.Array, local: int | jax.Array) -> Selection:
    return Selection(bands=(Band(key_limit=initial, nearest=local), Band(farthest=local)))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class VerticalSlash(Pattern):
    """The columns and diagonals that the last 64 queries attend most, rounded as in `Lines`.

    A budget is one number, or one per query head. Columns 0..29 and offsets 0..99 are always kept
    and count against it.
    """

    verticals: int | Sequence[int] = 1000
    slashes: int | Sequence[int] = 6096
    looks_ahead = True

    def __post_init__(self) -> None:
        for name in ("verticals", "slashes"):
            budget = getattr(self, name)
            if np.ndim(budget) == 0:
                set_fields(self, **{name: whole_number(name, budget, 0)})
            else:
                per_head = np.asarray(budget).tolist()
                set_fields(self, **{name: tuple(whole_number(name, n, 0) for n in per_head)})

    def check_shape(self, q_len: int, num_q_heads: int) -> None:
        for name, budget in dataclasses.asdict(self).items():
            if not isinstance(budget, int):
                check_heads(f"VerticalSlash's {name}", len(budget), num_q_heads)

    def select(self, step: Step) -> list[Selection]:
        verticals, slashes = step.per_head(self.verticals), step.per_head(self.slashes)
        bounds = int(np.max(self.verticals)), int(np.max(self.slashes))
        return [lines.estimate(step, verticals, slashes, *bounds)]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class BlockSparse(Pattern):
    """For each query block, the `top_k` key blocks whose mean best matches its own mean.

    The first block and the diagonal are always kept, and count against `top_k`.
    """

    top_k: int = 50
    block_size: int = 128

    def __post_init__(self) -> None:
        top_k = whole_number("top_k", self.top_k, 1)
        set_fields(self, top_k=top_k, block_size=_block_size(self.block_size))

    def select(self, step: Step) -> list[Selection]:
        return [blocks.estimate_top_k(step, self.top_k, self.block_size)]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Adaptive(Pattern):
    """For each block of 128 queries, the fewest key blocks that hold `recall` of its attention.

    The attention is measured on a sample of that block's own queries. No query block takes more
    than `max_density` of the key blocks that it could see, though it always keeps its diagonal.
    """

    recall: float = 0.95
    max_density: float = 1.0

    def __post_init__(self) -> None:
        set_fields(
            self,
            recall=real_number("recall", self.recall, at_most=1),
            max_density=real_number("max_density", self.max_density, at_most=1),
        )

    def select(self, step: Step) -> list[Selection]:
        return [blocks.estimate_for_recall(step, self.recall, self.max_density)]


class ArrayPattern(Pattern):
    """A pattern whose arrays are traced, so that other contents compile nothing."""

    arrays: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[Any], tuple]:
        rest = tuple((name, x) for name, x in vars(self).items() if name not in self.arrays)
        return [getattr(self, name) for name in self.arrays], rest

    @classmethod
    def _unflatten(cls, rest: tuple, arrays: Any) -> Self:
        pattern = object.__new__(cls)  # JAX passes placeholders, which would fail the checks.
        set_fields(pattern, **dict(rest), **dict(zip(cls.arrays, arrays, strict=True)))
        return pattern

    def __str__(self) -> str:
        return type(self).__name__


class Lines(ArrayPattern):
    """The caller's own key `columns` [H, n] and diagonal `offsets` [H, n]; -1 pads.

    Query `i` sees each column `j <= i`, and key `i - s` for each offset `s`. Diagonals are widened
    to tiles of 128 queries by 192 keys, and the main diagonal is always among them.
    """

    arrays = ("columns", "offsets")

    def __init__(self, columns: ArrayLike | Sequence, offsets: ArrayLike | Sequence) -> None:
        self.columns = _index_array("columns", columns, "[H, n]")
        self.offsets = _index_array("offsets", offsets, "[H, n]")

    def check_shape(self, q_len: int, num_q_heads: int) -> None:
        check_heads("Lines' columns", len(self.columns), num_q_heads)
        check_heads("Lines' offsets", len(self.offsets), num_q_heads)

    def select(self, step: Step) -> list[Selection]:
        return [lines.given(step, step.per_head(self.columns), step.per_head(self.offsets))]


class Blocks(ArrayPattern):
    """The caller's own key blocks for each query block: `indices` [H, query blocks, n]; -1 pads.

    Query blocks count from the first query, and key blocks from the first key.
    """

    arrays = ("indices",)
    causal_only = False

    def __init__(self, indices: ArrayLike | Sequence, block_size: int = 128) -> None:
        self.indices = _index_array("indices", indices, "[H, query blocks, n]")
        self.block_size = _block_size(block_size)

    def check_shape(self, q_len: int, num_q_heads: int) -> None:
        check_heads("Blocks' indices", len(self.indices), num_q_heads)
        if self.indices.shape[1] != (needed := -(-q_len // self.block_size)):
            raise ValueError(
                f"Blocks' indices has lists for {self.indices.shape[1]} query blocks, but {q_len} "
                f"queries make {needed} blocks of {self.block_size}; give one list for each"
            )

    def select(self, step: Step) -> list[Selection]:
        return [blocks.given(step, step.per_head(self.indices), self.block_size)]


def window_under(pattern: Pattern | None, window: int | None) -> int | None:
    """A layer's own `window` limits every pattern, except a window that replaces it."""
    return None if isinstance(pattern, SlidingWindow) else window


def check_heads(what: str, found: int, num_q_heads: int) -> None:
    if found != num_q_heads:
        raise ValueError(
            f"{what}: {found} heads given, but there are {num_q_heads} query heads; "
            "give one entry for each"
        )


def _block_size(value: int) -> int:
    if value not in (64, 128):
        raise ValueError(f"block_size={value!r} must be 64 or 128")
    return int(value)


def _index_array(name: str, value: Any, shape: str) -> jax.Array:
    """Checks a list of indices. Repeats, any order and indices past the end are all harmless."""
    array = value if isinstance(value, jax.core.Tracer) else np.asarray(value)
    is_integer = array.size == 0 or jnp.issubdtype(array.dtype, jnp.integer)
    if array.ndim != shape.count(",") + 1 or not is_integer:
        raise ValueError(f"{name} must be integers {shape}, not {array.dtype} {list(array.shape)}")
    if array.size == 0:
        return jnp.full((*array.shape[:-1], 1), -1, jnp.int32)
    if isinstance(array, np.ndarray):
        if array.min() < -1:
            raise ValueError(f"{name} holds {array.min()}; use indices from 0, and -1 for padding")
        array = np.minimum(array.astype(np.int64), UNBOUNDED)
    return jnp.asarray(array, jnp.int32)
