"""The states of an engine's sequences, in slots that the host assigns. Slot 0 stays zero."""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from lcattn.attn.paged.packing import Packing
from lcattn.attn.parallel.head_split import HeadSplit
from lcattn.attn.recurrent.delta_net import State
from lcattn.pallas_kernels.delta_rule.inputs import CHUNK, Pieces, Steps


class Recurrence(Protocol):
    """A function of tokens that carries a state. Both are trees of arrays."""

    def whole(self, inputs: Any, lens: Any, positions: jax.Array | None, /) -> jax.Array:
        """For sequences [B, T, ...] with no cache. Another starts wherever a position is 0."""

    def extend(self, inputs: Any, states: Any, pieces: Pieces, /) -> tuple[jax.Array, Any]:
        """For tokens [pieces, CHUNK, ...]. Also returns all the slots' states."""

    def step(self, inputs: Any, states: Any, steps: Steps, /) -> tuple[jax.Array, Any]:
        """Likewise for the decode rows, [rows, ...]."""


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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class StateRows:
    """Where the tokens of a step find their states, and leave them."""

    steps: Steps | None = None  # of the decode rows
    pieces: Pieces | None = None  # of the chunks
    packing: Packing | None = None  # of the prefill tokens into those

    def run(self, net: Recurrence, inputs: Any, cache: Any) -> tuple[jax.Array, Any]:
        """For a step's tokens [N, ...]: one for each decode row, and then the prefill's."""
        outs, start = [], 0 if self.steps is None else len(self.steps.depths)
        if self.steps is not None:
            own = jax.tree.map(lambda x: x[:start], inputs)
            out, cache = net.step(own, cache, self.steps)
            outs.append(out)
        if self.pieces is not None and (packing := self.packing) is not None:
            own = jax.tree.map(lambda x: packing.gather(x[start:], CHUNK), inputs)
            out, cache = net.extend(own, cache, self.pieces)
            outs.append(packing.scatter(out))
        return jnp.concatenate(outs), cache
