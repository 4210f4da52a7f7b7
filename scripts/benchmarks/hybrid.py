"""Times the delta rule and Qwen4's sparse attention on one GPU, and checks their output."""

import functools
from collections.abc import Iterator

import contenders
import jax
import jax.numpy as jnp
import numpy as np
from contenders import OPTIONS, ours
from spot_check import check_rows
from timing import Row, compared, medians
from workloads import LENGTHS, normal

import lcattn
from lcattn.attn import backends
from lcattn.pallas_kernels.plan import IndexQueries, PagedKV

STEP, KEPT = 16384, 512


def delta_rule() -> Iterator[Row]:
    import peers  # PyTorch and flash-linear-attention are needed only here.

    shape = (1, LENGTHS["32K"])
    q, k = (normal(seed, (*shape, 16, 128)) for seed in (0, 1))
    q, k = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    for heads in (32, 48):
        v = normal(2, (*shape, heads, 128))
        arrays = (q, k, v, -jnp.abs(jnp.float32(v[..., 0])) / 20, jax.nn.sigmoid(v[..., 1]))
        run = functools.partial(lcattn.gated_delta_rule, *arrays, backend=OPTIONS["backend"])
        peer = peers.delta_rule(*arrays)
        times = medians({"lcattn": run, "FLA": peer.run}, 7, 20)
        got, want = (jnp.float32(x) for x in (run(), peer.outputs()[0]))
        error = float(jnp.linalg.norm(got - want) / jnp.linalg.norm(want))
        assert error < 0.02, error
        yield {"work": f"delta rule 32K, {heads} heads", **compared(times, "FLA"), "error": error}


def indexed() -> Iterator[Row]:
    """One layer of Qwen4-35B-A3B over a million tokens, in the engine's steps."""
    length, backend = LENGTHS["1M"], backends.for_arrays(OPTIONS["backend"], [normal(0, (128,))])
    q, k, v = (normal(n, (1, *x, 256)) for n, x in enumerate([(STEP, 16), *[(length, 2)] * 2]))
    keys, ends = normal(3, (1, length // 4, 1, 128)), np.arange(STEP, length + 1, STEP)[:, None]

    @jax.jit
    def choose(index_q: jax.Array, keys: jax.Array, end: jax.Array) -> jax.Array:
        queries = IndexQueries(index_q, (end[None] - STEP + 1 + jnp.arange(STEP)) // 4)
        return backend.best_blocks(queries, PagedKV.from_dense(keys, keys, end // 4), KEPT)[1]

    @jax.jit
    def last_row(qkv: tuple[jax.Array, ...], blocks: jax.Array | None, end: jax.Array) -> jax.Array:
        pattern = None if blocks is None else lcattn.QueryBlocks(blocks)
        return ours(*qkv, pattern, q_lens=jnp.array([STEP]), kv_lens=end)[0, -1]

    attend = functools.partial(last_row, (q, k, v))

    def layer(index_q: jax.Array) -> jax.Array:
        return jnp.stack([attend(choose(index_q, keys, end), end) for end in ends])

    attend(None, ends[0]).block_until_ready()
    dense = medians({"": lambda: [attend(None, end) for end in ends]}, 1, warm_up=False)[""]

    def timed(work: str, index_q: jax.Array) -> Row:
        blocks = choose(index_q, keys, ends[-1])
        for row in np.linspace(0, STEP - 1, 8, dtype=int):
            visible, own = (length - STEP + row + 1) // 4, np.asarray(blocks[0, row])
            scores = (np.asarray(index_q[0, row], float) @ exact_keys[:visible].T).clip(0).sum(0)
            assert scores[own].min() > np.sort(scores)[-KEPT] - 1e-3 and len(set(own)) == KEPT
        out, seen = layer(index_q), np.isin(np.arange(length) // 4, own)
        assert (layer(index_q) == out).all()
        times = medians({"lcattn": lambda: layer(index_q)}, 1, warm_up=False) | {"dense": dense}
        indexer = {"indexer": lambda: [choose(index_q, keys, x)[0, -1] for x in ends]}
        return {
            "work": f"indexed layer 1M, {work}",
            **compared(times, "dense"),
            "indexer_ms": medians(indexer, 1)["indexer"] * 1e3,
            "shared": len(np.intersect1d(own, blocks[0, -2])) / KEPT,
            "error": check_rows(out[None, -1:], q[:, -1:], k, v, lambda _: seen),
        }

    exact_keys = np.asarray(keys[0, :, 0], float)
    yield timed("random", own := normal(4, (1, STEP, 4, 128)))
    yield timed("neighbours alike", own / 20 + normal(5, (1, STEP // 64, 4, 128)).repeat(64, 1))


if __name__ == "__main__":
    contenders.main(__doc__, [delta_rule, indexed])
