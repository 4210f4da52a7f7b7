"""Context parallelism: a sequence's keys are split over the devices in interleaved stripes.

The devices `join` their queries, each attends its own keys, and the states merge by LSE. An engine
step does that once, and ring attention once for each device's queries. One device does nothing.
A page table points every other device's page at page 0, which holds zeros.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.attn.backends.xla import forward
from lcattn.pallas_kernels.plan import State
from lcattn.shapes import pad_axis, round_up

CONTEXT_AXIS = "context"

_TOKEN_ALIGNMENT = 16


@dataclasses.dataclass(frozen=True)
class ContextParallel:
    """Stripe `n` of `size` keys lies on device `n % count` of a mesh axis.

    `size` is a multiple of 128 and of the page size. The methods that take arrays run inside
    `shard_map`.
    """

    count: int = 1
    size: int = 256
    axis: str | tuple[str, ...] = CONTEXT_AXIS

    def owner(self, keys: Any) -> Any:
        return keys // self.size % self.count

    def most_held(self, num_items: int, stride: int) -> int:
        """The most that a device holds of consecutive items of `stride` keys, such as pages."""
        rounds, rest = divmod(num_items, self.size // stride * self.count)
        return rounds * (self.size // stride) + min(rest, self.size // stride)

    def padded(self, num_tokens: int) -> int:
        """The tokens of a step, with the padding that lets the devices share them equally."""
        return round_up(num_tokens, _TOKEN_ALIGNMENT * self.count if self.count > 1 else 1)

    def device(self) -> jax.Array:
        return lax.axis_index(self.axis)

    def holds(self, keys: jax.Array) -> jax.Array:
        return jnp.bool(True) if self.count == 1 else self.owner(keys) == self.device()

    def own_pages(self, page_table: jax.Array, page_size: int) -> jax.Array:
        """`page_table` [B, pages], with page 0 in place of other devices' pages."""
        if self.count == 1:
            return page_table
        return jnp.where(self.holds(jnp.arange(page_table.shape[1]) * page_size), page_table, 0)

    def own(self, num_items: int, stride: int) -> jax.Array:
        """The numbers of this device's items of `stride` keys, among the first `num_items`.

        Every device gets as many, so the last ones may lie past the end.
        """
        if self.count == 1:
            return jnp.arange(num_items, dtype=jnp.int32)
        each = self.size // stride
        n = jnp.arange(round_up(num_items, each * self.count) // self.count, dtype=jnp.int32)
        return (n // each * self.count + self.device()) * each + n % each

    def in_order(self, x: jax.Array, num_items: int, stride: int) -> jax.Array:
        """Joins every device's x [B, its `own` items, ...] into [B, num_items, ...]."""
        if self.count == 1:
            return x
        parts = self.stack(x.reshape(len(x), -1, self.size // stride, *x.shape[2:]))
        return jnp.moveaxis(parts, 0, 2).reshape(len(x), -1, *x.shape[2:])[:, :num_items]

    def stack(self, x: jax.Array) -> jax.Array:
        """Every device's `x`, on a new first axis."""
        return lax.all_gather(x, self.axis)

    def sum(self, x: jax.Array) -> jax.Array:
        return lax.psum(x, self.axis)

    def join(self, x: jax.Array) -> jax.Array:
        """Every device's tokens x [n, ...], end to end."""
        return self.stack(x).reshape(-1, *x.shape[1:])

    def merge(self, out: jax.Array, lse: jax.Array) -> State:
        """Merges the devices' states. Each gets the whole result."""
        return (out, lse) if self.count == 1 else _merge(self.stack(out), self.stack(lse))

    def merge_and_split(self, out: jax.Array, lse: jax.Array) -> State:
        """Merges the states of tokens [n, ...]. Each device gets its share of the padded tokens."""
        return _merge(self.exchange(out), self.exchange(lse))

    def exchange(self, x: jax.Array) -> jax.Array:
        """This device's share of every device's tokens x [n, ...], padded: [count, share, ...]."""
        x = pad_axis(x, 0, self.padded(len(x))).reshape(self.count, -1, *x.shape[1:])
        return lax.all_to_all(x, self.axis, 0, 0)


def _merge(outs: jax.Array, lses: jax.Array) -> State:
    out, lse = forward.merge(outs, lses)
    return out.astype(outs.dtype), lse


ONE_DEVICE = ContextParallel()
