"""What a back end declares, and the walks that it implements."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax

from lcattn.pallas_kernels.plan import (
    BlockLists,
    Differentiated,
    Fp8Operands,
    IndexQueries,
    PagedKV,
    Probes,
    State,
    TilePlan,
)
from lcattn.pallas_kernels.primitives.mma import Mma
from lcattn.pallas_kernels.scores import Scoring

type Tile = tuple[int, int]
"""`(block_q, block_kv)`."""


class Backend(Protocol):
    """A hashable object, since it is a static argument of compiled programs."""

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str: ...

    @property
    def mma(self) -> Mma | None:
        """The tensor cores for the matmul kernels, if it has kernels."""

    def max_decode_heads(self, head_dim: int) -> int:
        """The query heads of one KV head that `decode` takes for one sequence."""

    def max_cascade_heads(self, head_dim: int) -> int:
        """Likewise for all the sequences that read a shared prefix together."""

    def padded_head_dim(self, head_dim: int) -> int:
        """The D of the arrays that it takes. Heads are padded to it with zeros."""

    def prefill_tile(self, q_len: int, kv_capacity: int) -> Tile:
        """The fastest tile for these lengths. It never changes which keys are attended."""

    def decode_tile(self, kv_capacity: int) -> Tile: ...

    def parallel_walks(self, device: jax.Device) -> int:
        """The walks that `device` runs side by side; 0 if splitting one gains nothing."""

    def is_batch_invariant(self, device: jax.Device) -> bool:
        """Whether a sequence's bits stay the same in a batch of another size."""

    def prefill(self, q: jax.Array, kv: PagedKV, plan: TilePlan, scoring: Scoring) -> State:
        """Attends q [R, B, T, H, D]. Returns out [B, T, H, D] in q's type, and lse [B, T, H]."""

    def prefill_in_fp8(self, operands: Fp8Operands, scoring: Scoring, dtype: Any) -> State:
        """Likewise from rounded operands, to an output of that type."""

    def decode(self, q: jax.Array, kv: PagedKV, plan: TilePlan, scoring: Scoring) -> State:
        """Split-KV attention for q [R, B, 1, H, D]. The plan's query tiles are the splits."""

    def backward(
        self,
        inputs: Differentiated,
        kv: PagedKV,
        plan: TilePlan,
        scoring: Scoring,
        state: State,
        cotangents: State,
    ) -> Differentiated:
        """The gradients of a walk that returned `state`."""

    def merge(self, outs: Sequence[jax.Array], lses: Sequence[jax.Array]) -> State:
        """Merges states, each out [..., D] and float32 lse [...], into one of their type."""

    def block_lse(self, probes: Probes, kv: PagedKV, /) -> jax.Array:
        """The log-sum-exp of each probe over each block of keys: [B, H, key blocks, n]."""

    def line_sums(
        self, probes: Probes, kv: PagedKV, lse: jax.Array, /
    ) -> tuple[jax.Array, jax.Array]:
        """The weights of 64 consecutive probes, summed by column and by diagonal: [B, H, keys]."""

    def best_blocks(
        self, queries: IndexQueries, keys: PagedKV, count: int
    ) -> tuple[jax.Array, jax.Array]:
        """The scores [B, T, count] of each query's best blocks, and their numbers, in any order.

        A tie goes to the lower block. What pads a list is `(-inf, -1)`.
        """

    def attend_blocks(
        self, q: jax.Array, kv: PagedKV, lists: BlockLists, scoring: Scoring
    ) -> State:
        """Attends q [Q, H, D], each over its own blocks. It has gradients."""
