"""What every pattern is: a pytree that yields selections to plan, and declares what it needs."""

import dataclasses
import zlib
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from lcattn.attn.patterns import block_lists
from lcattn.attn.patterns.block_shares import BLOCK
from lcattn.attn.patterns.custom import hook, own_class
from lcattn.attn.planning.inputs import AttentionInputs, Workload
from lcattn.attn.planning.planner import Band, Selection
from lcattn.checks import host_or_traced, set_fields
from lcattn.shapes import UNBOUNDED, static

QUERY_TILE = BLOCK
"""Sparse patterns count their blocks of this many queries from the start of a call."""


class Window(NamedTuple):
    """The last `size` keys and the first `sinks`."""

    size: int
    sinks: int = 0


class ModelPattern:
    """What the engine asks of the pattern of a whole model."""

    looks_ahead: bool = False
    """Whether the keys of a query depend on the last queries of its step."""

    dense_end: bool = False
    """Whether a model attends the end of a prompt densely."""

    definition: int = 0
    """Tells apart users' classes of one name, such as a notebook makes when a cell is run again.

    After `as_it_stands`, it also covers all that the pattern holds. It is for this process alone.
    """

    def as_it_stands(self) -> "ModelPattern":
        """What a call runs. A user's later changes count only once this is called again."""
        return self

    def for_layer(self, layer: int) -> "Pattern":
        raise NotImplementedError

    def check_model(self, num_layers: int, num_q_heads: int) -> None:
        """Raises ValueError unless the pattern can serve such a model."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """Equal for patterns that attend the same keys. Batch outputs store it."""
        raise NotImplementedError

    def cache_key(self) -> str:
        """Likewise, but a user's holds only in this process, and reads none of its globals."""
        return str(hash(self)) if self.definition else self.fingerprint()

    @property
    def decode_pattern(self) -> "ModelPattern":
        """The pattern of the tokens after the prompt."""
        return Dense()

    @property
    def is_sparse(self) -> bool:
        """Whether it thins out a prompt's attention in a way that decode does not."""
        return self.decode_pattern != self

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith("lcattn.")

    @property
    def wanted_recall(self) -> float | None:
        """What a pattern that estimates its own recall aims for."""
        return None

    @property
    def cache_window(self) -> Window | None:
        """The only keys that are ever read, if the cache may free the others."""
        return None

    def workspace_bytes(self, work: Workload) -> int:
        """The memory that estimation and the plan take."""
        return 0


class Pattern(ModelPattern):
    """The base of all patterns. In a model, one serves every layer.

    For a pattern of your own, subclass it and write `keys`. Attributes that are arrays are traced,
    and the others are static. Set `dense_end = True` to have a model attend the end of a prompt,
    where the question usually is, densely.
    """

    @property
    def causal_only(self) -> bool:
        return not self.definition

    def __new__(cls, *_: Any, **__: Any) -> Self:
        # This waits for the first instance, since decorators come after `__init_subclass__`.
        if cls.keys is not Pattern.keys and "definition" not in vars(cls):
            own_class.register(cls)
        elif cls.keys is Pattern.keys and cls.select is Pattern.select:
            raise ValueError(f"{cls.__name__} attends nothing; give it a method keys(self, grid)")
        return super().__new__(cls)

    def keys(self, grid: hook.BlockGrid) -> Iterable[Any]:
        """The keys to attend, as bands and block lists. A key in several of them counts once.

        A block list is integers that broadcast to [B, H, query blocks, n]: the blocks of 128 keys
        for each block of 128 queries, where -1 pads. A causal call stays causal whatever is
        returned.
        """
        raise NotImplementedError(f"{type(self).__name__} is built in; see attention_mask")

    def select(self, inputs: AttentionInputs) -> list[Selection]:
        """The keys to attend, as selections of which no two have a head's key in common."""
        return hook.selections(type(self).__name__, self.keys(hook.BlockGrid(inputs)), inputs)

    def workspace_bytes(self, work: Workload) -> int:
        return (
            block_lists.workspace_bytes(work, BLOCK, work.kv_len // BLOCK) if self.definition else 0
        )

    def check_shape(self, q_len: int, num_q_heads: int) -> None:
        """Raises ValueError if the pattern was made for other queries."""

    def limiting_window(self, layer_window: int | None) -> int | None:
        """A layer's own window limits every pattern, except a window that replaces it."""
        return layer_window if self.cache_window is None else None

    def without_rope(self) -> "Pattern":
        """What it becomes for a prompt, in a model's layer that has no RoPE."""
        return self

    def as_it_stands(self) -> Self:
        return own_class.as_it_stands(self) if self.definition else self

    def for_layer(self, layer: int) -> "Pattern":
        return InLayer(self, np.int32(layer)) if self.definition else self

    def check_model(self, num_layers: int, num_q_heads: int) -> None:
        self.check_shape(0, num_q_heads)

    def fingerprint(self) -> str:
        if self.definition:
            return f"{type(self).__name__}({own_class.content(self)})"
        arrays = [np.asarray(x).tobytes() for x in jax.tree.leaves(self)]
        return f"{self}({zlib.crc32(b'|'.join(arrays)):08x})" if arrays else str(self)

    def __str__(self) -> str:
        return type(self).__name__ if type(self).__repr__ is object.__repr__ else repr(self)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Dense(Pattern):
    """Every key."""

    causal_only = False

    def select(self, inputs: AttentionInputs) -> list[Selection]:
        return [Selection(bands=(Band(),))]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class InLayer(Pattern):
    """A pattern that is told its layer. The number is traced, so layers still share a program."""

    pattern: Pattern
    layer: Any
    per_query: bool = static(default=False)  # whether each query chooses alone, as at decode

    def select(self, inputs: AttentionInputs) -> list[Selection]:
        return self.pattern.select(dataclasses.replace(inputs, layer=self.layer))

    @property
    def is_built_in(self) -> bool:
        return self.pattern.is_built_in

    def check_shape(self, q_len: int, num_q_heads: int) -> None:
        self.pattern.check_shape(q_len, num_q_heads)

    def without_rope(self) -> Pattern:
        if self.per_query:  # It must repeat what decode did.
            return self
        return dataclasses.replace(self, pattern=self.pattern.without_rope())

    def __str__(self) -> str:
        return str(self.pattern)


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


def check_heads(what: str, found: int, num_q_heads: int) -> None:
    if found != num_q_heads:
        raise ValueError(
            f"{what}: {found} heads given, but there are {num_q_heads} query heads; "
            "give one entry for each"
        )


def own_indices(inputs: AttentionInputs, indices: jax.Array) -> jax.Array:
    """This device's rows of a pattern's indices, which XLA must not sort while it compiles."""
    return inputs.per_head(jax.lax.optimization_barrier(indices))


def index_array(name: str, value: Any, shape: str) -> jax.Array:
    """Checks a list of indices. Repeats, any order and indices past the end are all harmless."""
    is_large = isinstance(value, jax.Array) and value.dtype == jnp.int32 and value.size > 2**20
    array = value if is_large else host_or_traced(value)
    is_integer = array.size == 0 or jnp.issubdtype(array.dtype, jnp.integer)
    if array.ndim != shape.count(",") + 1 or not is_integer:
        raise ValueError(f"{name} must be integers {shape}, not {array.dtype} {list(array.shape)}")
    if array.size == 0:
        return jnp.full((*array.shape[:-1], 1), -1, jnp.int32)
    if not isinstance(array, jax.core.Tracer):
        with jax.ensure_compile_time_eval():  # A large one is checked on its device.
            if (least := int(array.min())) < -1:
                raise ValueError(f"{name} holds {least}; use indices from 0, and -1 for padding")
    if isinstance(array, np.ndarray):
        array = np.minimum(array.astype(np.int64), UNBOUNDED)
    return jnp.asarray(array, jnp.int32)
