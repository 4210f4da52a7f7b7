"""Times one device's share of a 1M prefill's attention under `context_parallel=8`, on one GPU.

Nothing is exchanged, so this is a bound on the speed of eight GPUs and not a measurement of it.
"""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import timing
import workloads
from timing import Row, medians
from workloads import HEAD_DIM, LENGTHS, draw_qkv

import lcattn
from lcattn.attn import backends
from lcattn.attn.attend import attend
from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.attn.parallel.context_parallel import ContextParallel
from lcattn.attn.patterns import Pattern
from lcattn.attn.planning.inputs import AttentionInputs
from lcattn.attn.planning.planner import Selection
from lcattn.attn.positions.dual_chunk import Positions
from lcattn.engine.batching import GPU_TUNING
from lcattn.engine.config import GPU_STRIPE
from lcattn.pallas_kernels.plan import PagedKV
from lcattn.pallas_kernels.scores import Scoring

DEVICES = 8


@dataclasses.dataclass(frozen=True)
class Alone(ContextParallel):
    """One of the devices with no mesh. Its own arrays stand in for those that the others send."""

    number: int = 0

    def device(self) -> jax.Array:
        return jnp.int32(self.number)

    def stack(self, x: jax.Array) -> jax.Array:
        return jax.lax.optimization_barrier(jnp.broadcast_to(x, (self.count, *x.shape)))

    def sum(self, x: jax.Array) -> jax.Array:
        return x


def on_device(inputs: AttentionInputs, cp: ContextParallel) -> AttentionInputs:
    table = cp.own_pages(inputs.kv.page_table, inputs.kv.page_size)
    kv = dataclasses.replace(inputs.kv, page_table=table)
    return dataclasses.replace(inputs, kv=kv, cp=cp)


@jax.jit(static_argnums=2)
def whole_step(inputs: AttentionInputs, end: jax.Array, pattern: Pattern) -> tuple:
    inputs = _ending_at(inputs, end)
    (selection,) = pattern.select(inputs)
    return attend(inputs, selection).out, selection.tiles and selection.tiles.starts


@jax.jit(static_argnums=(3, 4))
def own_step(
    inputs: AttentionInputs,
    end: jax.Array,
    starts: jax.Array | None,
    pattern: Pattern,
    cp: Alone,
) -> tuple:
    """Does this device's part of the estimate, and attends its part of the true tiles, `starts`."""
    inputs = on_device(_ending_at(inputs, end), cp)
    (selection,) = pattern.select(inputs)
    if selection.tiles is None or starts is None:
        return attend(inputs, selection).out, None
    true = Selection(bands=selection.bands, tiles=selection.tiles._replace(starts=starts))
    return attend(inputs, true).out, selection.tiles.starts


def share(pattern: Pattern, step: int, length: int = LENGTHS["1M"]) -> Iterator[Row]:
    inputs, ends = paged_inputs(step, length), list(jnp.arange(step, length + 1, step)[:, None])
    is_sparse = whole_step(inputs, ends[0], pattern)[1] is not None
    lists = [whole_step(inputs, end, pattern)[1] if is_sparse else None for end in ends]
    jax.block_until_ready(lists)

    # Steps are queued, as the engine queues its layers, and only the last result is kept.
    def whole() -> tuple:
        for end in ends:
            result = whole_step(inputs, end, pattern)
        return result

    def own(number: int) -> tuple:
        cp = Alone(DEVICES, GPU_STRIPE, number=number)
        for end, starts in zip(ends, lists, strict=True):
            result = own_step(inputs, end, starts, pattern, cp)
        return result

    rounds = 3 if is_sparse else 1  # Dense attention takes many seconds.
    all_keys = medians({"whole": whole}, rounds, warm_up=False)["whole"]
    # The first device holds the most keys, and the last one estimates for the latest queries.
    times = medians({f"device {n}": functools.partial(own, n) for n in (0, DEVICES - 1)}, rounds)
    for name, seconds in times.items():
        row = {"ms": seconds * 1e3, "whole_ms": all_keys * 1e3}
        yield {"work": f"{pattern}, {name}", **row, "of_an_eighth": seconds * DEVICES / all_keys}


def paged_inputs(q_len: int, kv_len: int) -> AttentionInputs:
    q, k, v = draw_qkv(q_len, kv_len + PAGE_SIZE)
    lens, table = jnp.full(1, kv_len), 1 + jnp.arange(kv_len // PAGE_SIZE)[None]
    return AttentionInputs(
        q=q,
        q_lens=jnp.full(1, q_len),
        kv=PagedKV(k=k[0], v=v[0], page_table=table, lens=lens, page_size=PAGE_SIZE),
        positions=Positions(rope=None, dual_chunk=None, head_dim=HEAD_DIM, prompt_lens=lens),
        scoring=Scoring(HEAD_DIM**-0.5),
        backend=backends.for_arrays("auto", [q]),
    )


def _ending_at(inputs: AttentionInputs, end: jax.Array) -> AttentionInputs:
    return dataclasses.replace(inputs, kv=dataclasses.replace(inputs.kv, lens=end))


if __name__ == "__main__":
    cases = {
        "sparse": functools.partial(share, workloads.IMPOSED, GPU_TUNING.sparse_step),
        "dense": functools.partial(share, lcattn.Dense(), GPU_TUNING.dense_step),
    }
    arguments = timing.parser_for(__doc__, cases).parse_args()
    timing.report(cases, arguments.cases or list(cases), arguments.json)
