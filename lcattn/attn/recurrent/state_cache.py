"""The states of an engine's sequences, in slots that the host assigns. Slot 0 stays zero."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from lcattn.attn.parallel.head_split import HeadSplit
from lcattn.attn.recurrent.delta_net import State
from lcattn.shapes import pad_axis, static


class Recurrence(Protocol):
    """A function of tokens [T, ...] that carries a state. Both are trees of arrays."""

    def empty(self, inputs: Any, /) -> Any:
        """The state before a sequence's first token."""

    def extend(
        self, state: Any, inputs: Any, length: Any, positions: jax.Array | None = None, /
    ) -> tuple[jax.Array, Any]:
        """Continues one sequence by `length` tokens. Another starts wherever a position is 0."""

    def step(self, states: Any, inputs: Any, /) -> tuple[jax.Array, Any]:
        """Continues each of T sequences by one token."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class StateSpec:
    """What a recurrent layer keeps of a sequence, however long that is."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int
    of_ngrams: tuple[int, int] | None = None  # the rows and features that their convolution keeps

    def shapes(
        self,
        num_slots: int,
        dtype: DTypeLike,
        tensor_parallel: int = 1,
        sharding: NamedSharding | None = None,
    ) -> State:
        """One device's arrays or, with a `sharding`, all devices' side by side on axis 1."""
        heads = HeadSplit(self.num_value_heads, self.num_key_heads, tensor_parallel)
        channels = 2 * heads.local_groups * self.key_dim + heads.local_heads * self.value_dim
        count = 1 if sharding is None else sharding.mesh.size

        def array(rows: int, *sizes: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((num_slots, count * rows, *sizes), dtype, sharding=sharding)

        return State(
            array(heads.local_heads, self.key_dim, self.value_dim, dtype=jnp.float32),
            array(self.conv_size - 1, channels, dtype=dtype),
            self.of_ngrams and array(*self.of_ngrams, dtype=dtype),
        )


class Pieces(NamedTuple):
    """A step's chunks, cut at each page's end so that a snapshot can be taken there."""

    offsets: Any  # [pieces]: each one's first token, among the prefill tokens
    lens: Any  # 0 for those that pad the list
    sources: Any  # the slot that it continues
    targets: Any  # its sequence's own slot
    snapshots: Any  # another slot that also gets its last state, or else that one again


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class StateRows:
    """Where the tokens of a step find their states, and leave them."""

    decode_slots: Any = None  # [decode rows]; past the end for an idle row
    pieces: Pieces | None = None
    piece_len: int = static(default=0)

    def run(self, net: Recurrence, inputs: Any, cache: Any) -> tuple[jax.Array, Any]:
        """For a step's tokens [N, ...]: one for each decode row, and then the prefill's."""
        outs, start = [], 0 if self.decode_slots is None else len(self.decode_slots)
        if start:
            slots = self.decode_slots
            states = jax.tree.map(lambda x: x.at[slots].get(mode="fill", fill_value=0), cache)
            out, states = net.step(states, jax.tree.map(lambda x: x[:start], inputs))
            states = lax.optimization_barrier(states)  # Fused, XLA would copy the whole cache.
            cache = jax.tree.map(lambda x, new: x.at[slots].set(new, mode="drop"), cache, states)
            outs.append(out)
        if self.pieces is not None:
            out, cache = self._prefill(net, jax.tree.map(lambda x: x[start:], inputs), cache)
            outs.append(out)
        return jnp.concatenate(outs), cache

    def _prefill(self, net: Recurrence, inputs: Any, cache: Any) -> tuple[jax.Array, Any]:
        """In order, so a piece may start from a snapshot that an earlier one takes."""
        pieces, size, num_tokens = self.pieces, self.piece_len, len(jax.tree.leaves(inputs)[0])
        assert pieces is not None
        inputs = jax.tree.map(lambda x: pad_axis(x, 0, num_tokens + size), inputs)

        def run(n: jax.Array, so_far: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            (outs, cache), (offset, length, source, target, snapshot) = (
                so_far,
                (x[n] for x in pieces),
            )

            def store(slots: jax.Array, state: jax.Array) -> jax.Array:
                slots = lax.dynamic_update_index_in_dim(slots, state, target, 0)
                return lax.dynamic_update_index_in_dim(slots, state, snapshot, 0)

            own = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, offset, size), inputs)
            state = lax.optimization_barrier(jax.tree.map(lambda x: x[source], cache))
            out, state = lax.optimization_barrier(net.extend(state, own, length))
            return lax.dynamic_update_slice_in_dim(outs, out, offset, 0), jax.tree.map(
                store, cache, state
            )

        like = jax.eval_shape(lambda x: net.extend(net.empty(x), x, 0)[0], inputs)
        first = (jnp.zeros(like.shape, like.dtype), cache)
        outs, cache = lax.fori_loop(0, (pieces.lens > 0).sum(), run, first)
        return outs[:num_tokens], cache
