"""What a user's pattern is given and returns, and the disjoint selections that this becomes."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from lcattn.attn.patterns import block_lists
from lcattn.attn.patterns.block_shares import BLOCK, BlockShares
from lcattn.attn.planning import planner, ranking
from lcattn.attn.planning.inputs import AttentionInputs
from lcattn.attn.planning.planner import Selection
from lcattn.checks import set_fields, whole_number
from lcattn.shapes import UNBOUNDED


@dataclasses.dataclass(frozen=True, kw_only=True)
class Band:
    """The keys `j` in `[first_key, key_limit)` at a distance `i - j` in `[nearest, farthest)`.

    A limit of None is no limit. With `causal=False` the distance is `|i - j|`.
    """

    first_key: int = 0
    key_limit: int | None = None
    nearest: int = 0
    farthest: int | None = None

    def __post_init__(self) -> None:
        given = {name: value for name, value in vars(self).items() if value is not None}
        set_fields(self, **{name: whole_number(name, x, 0) for name, x in given.items()})


class BlockGrid:
    """The blocks of 128 queries and 128 keys of one call. Its arrays broadcast to [B, H, Q, N].

    Q counts the query blocks, from the call's first query, and N the key blocks, from key 0.
    """

    def __init__(self, inputs: AttentionInputs) -> None:
        self._inputs, self._q_blocks = inputs, jnp.arange(-(-inputs.q.shape[1] // BLOCK))

    @property
    def heads(self) -> jax.Array:
        """The number of each query head in its layer."""
        heads = self._inputs.heads
        return (jnp.arange(self._inputs.q.shape[2]) if heads is None else heads)[:, None, None]

    @property
    def query_blocks(self) -> jax.Array:
        """For each query block, the key block that holds its first token."""
        return self._inputs.q_index[:, None, ::BLOCK, None] // BLOCK

    @property
    def key_blocks(self) -> jax.Array:
        return jnp.arange(-(-self._inputs.kv.capacity // BLOCK))

    @property
    def layer(self) -> jax.Array:
        """The layer's number, as a traced integer. It is 0 outside a model."""
        return jnp.int32(0) if self._inputs.layer is None else self._inputs.layer

    def pooled_queries(self) -> jax.Array:
        """The mean of each block's rotated queries: float32 [B, H, Q, D]."""
        means = block_lists.query_means(jax.lax.stop_gradient(self._inputs), BLOCK)[-1]
        return means.swapaxes(1, 2)[..., : self._inputs.positions.head_dim]

    def pooled_keys(self) -> jax.Array:
        """Likewise of the keys that each query head reads, [B, H, N, D], and 0 past their end."""
        inputs = jax.lax.stop_gradient(self._inputs)
        kv, blocks = inputs.kv, self.key_blocks[:, None, None]
        num_whole = kv.lens[:, None] // BLOCK
        rest = num_whole * BLOCK + jnp.arange(BLOCK)
        is_real = rest < kv.lens[:, None]
        k = kv.as_keys(kv.k[kv.slots(jnp.arange(len(rest))[:, None], rest * is_real)])
        is_here = (is_real & inputs.cp.holds(rest))[..., None, None]
        total = jnp.where(is_here, k, 0).sum(1, jnp.float32, keepdims=True)
        total = total if inputs.cp.count == 1 else inputs.cp.sum(total)
        last = total / jnp.maximum(is_real.sum(1), 1)[:, None, None, None]
        num_whole = num_whole[..., None, None]
        means = jnp.where(
            blocks < num_whole, block_lists.key_means(inputs, BLOCK), last * (blocks == num_whole)
        )
        means = means.repeat(inputs.q.shape[2] // means.shape[2], axis=2)
        return means.swapaxes(1, 2)[..., : inputs.positions.head_dim]

    def scores(self) -> jax.Array:
        """Each key block's share of each query block's attention, as `Adaptive` estimates it."""
        if not self._inputs.causal:
            raise ValueError("grid.scores() needs causal=True; rank blocks by their pooled keys")
        return jnp.exp2(BlockShares(self._inputs).log2(self._q_blocks))

    def best(self, scores: ArrayLike, count: int) -> jax.Array:
        """Block lists of the `count` visible key blocks with the highest `scores`."""
        count = whole_number("count", count, 1)
        visible = block_lists.Grid(self._inputs, self._q_blocks, BLOCK).visible
        scores = jnp.asarray(scores, jnp.float32)
        found = block_lists.best(scores, visible, count, count)
        return jnp.where(found == UNBOUNDED, -1, found)


def selections(name: str, parts: Any, inputs: AttentionInputs) -> list[Selection]:
    """One selection for the bands among `parts`, and one for what its block lists add to them."""
    if not isinstance(parts, Iterable) or hasattr(parts, "shape") or not (parts := list(parts)):
        raise ValueError(
            f"{name}.keys gave {parts!r:.60}; return a list of one or more bands and block lists"
        )
    inside, outside = _partition([part for part in parts if isinstance(part, Band)])
    lists = [_block_list(name, part, inputs) for part in parts if not isinstance(part, Band)]
    found = [Selection(bands=inside)] if inside else []
    if lists and outside:
        indices = ranking.sorted_unique(jnp.concatenate(lists, -1), -(-inputs.kv.capacity // BLOCK))
        found.append(dataclasses.replace(block_lists.select(indices, BLOCK), bands=outside))
    return found or [Selection(bands=(planner.Band(key_limit=0),))]


def _block_list(name: str, part: Any, inputs: AttentionInputs) -> jax.Array:
    batch, q_len, num_q_heads, _ = inputs.q.shape
    shape = (batch, num_q_heads, -(-q_len // BLOCK))
    try:
        indices = inputs.own_lists(jnp.atleast_1d(jnp.asarray(part)), BLOCK)
        if not jnp.issubdtype(indices.dtype, jnp.integer):
            raise TypeError
        indices = jnp.broadcast_to(indices.astype(jnp.int32), (*shape, indices.shape[-1]))
    except (TypeError, ValueError):
        raise ValueError(
            f"{name}.keys gave {part!r:.80}; give a lcattn.Band, or the numbers of key blocks as "
            f"integers that broadcast to [B, H, Q, n], here {[*shape, 'n']}"
        ) from None
    return jax.lax.optimization_barrier(indices)  # XLA would sort a constant while it compiles.


def _partition(bands: Sequence[Band]) -> tuple[tuple[planner.Band, ...], ...]:
    """Disjoint bands that cover `bands`, and others that cover all the remaining pairs.

    A band is a rectangle of keys by distances. The plane is cut at every limit on the keys, and
    each strip into runs of distances.
    """
    boxes = [
        planner.Band(**{name: x for name, x in vars(band).items() if x is not None})
        for band in bands
    ]
    key_edges = sorted({0, UNBOUNDED}.union(*((x.first_key, x.key_limit) for x in boxes)))
    distances = sorted({0, UNBOUNDED}.union(*((x.nearest, x.farthest) for x in boxes)))

    def is_inside(key: Any, span: tuple[Any, Any]) -> bool:
        return any(
            x.first_key <= key < x.key_limit and x.nearest <= span[0] < x.farthest for x in boxes
        )

    sides: dict[bool, list[planner.Band]] = {True: [], False: []}
    for first_key, key_limit in itertools.pairwise(key_edges):
        side_of = functools.partial(is_inside, first_key)
        for side, run in itertools.groupby(itertools.pairwise(distances), side_of):
            spans = list(run)
            sides[side].append(planner.Band(first_key, key_limit, spans[0][0], spans[-1][1]))
    return tuple(sides[True]), tuple(sides[False])
