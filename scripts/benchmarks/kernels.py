"""Times attention against its peers on one GPU, in Qwen2.5-7B's shapes, and checks its output."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import contenders
import jax
import jax.numpy as jnp
import numpy as np
import spot_check
import timing
import workloads
from contenders import OPTIONS, cudnn, ours
from spot_check import check_rows
from timing import Row, compared, medians
from workloads import CHUNKS, HEAD_DIM, LENGTHS, NUM_Q_HEADS, ROPE, draw_qkv

import lcattn
from lcattn.attn import backends
from lcattn.attn.attend import attend, tile_shape
from lcattn.attn.paged.fp8_cache import to_fp8_bits
from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.attn.patterns import Pattern
from lcattn.attn.planning.inputs import AttentionInputs
from lcattn.attn.planning.planner import make_plan
from lcattn.attn.positions.dual_chunk import Positions
from lcattn.pallas_kernels.plan import PagedKV, TilePlan
from lcattn.pallas_kernels.scores import Scoring
from lcattn.shapes import pad_axis

CHAIN = 20
PREFILL_STEP = 65536


def dense() -> Iterator[Row]:
    for name, calls in (("32K", 10), ("128K", 1)):
        q, k, v = draw_qkv(LENGTHS[name], LENGTHS[name])
        run = functools.partial(ours, q, k, v)
        times = medians(
            {"lcattn": run, "cuDNN": functools.partial(cudnn, q, k, v, is_causal=True)}, 7, calls
        )
        rate = 2 * q.size * LENGTHS[name] / times["lcattn"] / 1e12
        yield {
            "work": f"dense prefill {name}",
            **compared(times, "cuDNN"),
            "TFLOP/s": rate,
            "error": check_rows(run(), q, k, v),
        }


def fp8_prefill() -> Iterator[Row]:
    """With the rounding of its operands. The values have a mean of 1, which tests its sums."""
    if OPTIONS["backend"] == "pallas-portable":
        return
    import peers

    for name, calls in (("32K", 10), ("128K", 1)):
        q, k, v = draw_qkv(LENGTHS[name], LENGTHS[name])
        v += 1
        run = functools.partial(ours, q, k, v, attention_dtype="fp8")
        peer = functools.partial(cudnn, q, k, v, is_causal=True)
        flash = peers.flash_attention_3_in_fp8(q, k, v)
        times = medians({"lcattn": run, "cuDNN": peer, "flash": flash.run}, 7, calls)
        exact = [peer()]
        yield {
            "work": f"fp8 prefill {name}",
            **compared(times, "cuDNN"),
            "error": spot_check.check_close([run()], exact),
            "flash_3_ms": times["flash"] * 1e3,
            "flash_3_error": spot_check.check_close(flash.outputs(), exact),
        }


def flash() -> Iterator[Row]:
    """FlashAttention 2 is the peer of the portable kernels, since it too uses `mma.sync`."""
    import peers

    for name in ("32K", "128K"):
        q, k, v = draw_qkv(LENGTHS[name], LENGTHS[name])
        run, peer = functools.partial(ours, q, k, v), peers.flash_attention(q, k, v)
        times = medians({"lcattn": run, "FlashAttention 2": peer.run}, 7)
        check_rows(peer.outputs()[0], q, k, v)
        row = {"work": f"dense prefill {name}", **compared(times, "FlashAttention 2")}
        yield row | {"error": check_rows(run(), q, k, v)}


def wide() -> Iterator[Row]:
    shapes = [(1, LENGTHS["32K"], heads, 256) for heads in (16, 2, 2)]
    q, k, v = (workloads.normal(seed, shape) for seed, shape in enumerate(shapes))
    run = functools.partial(ours, q, k, v)
    times = medians({"lcattn": run, "cuDNN": functools.partial(cudnn, q, k, v, is_causal=True)}, 7)
    row = {"work": "dense 32K, 16 / 2 heads of 256", **compared(times, "cuDNN")}
    yield row | {"error": check_rows(run(), q, k, v)}


def narrow_values() -> Iterator[Row]:
    import peers

    shapes = [(1, LENGTHS["32K"], 16, size) for size in (192, 192, 128)]
    q, k, v = (workloads.normal(seed, shape) for seed, shape in enumerate(shapes))
    run = functools.partial(ours, q, k, v)
    times = medians({"lcattn": run, "cuDNN": peers.cudnn_attention(q, k, v).run}, 7, 10)
    row = {"work": "dense 32K, keys of 192, values of 128", **compared(times, "cuDNN")}
    yield row | {"error": check_rows(run(), q, k, pad_axis(v, -1, 192))}


def short() -> Iterator[Row]:
    for batch, length in ((32, 512), (8, 2048)):
        q, k, v = draw_qkv(length, length, batch)
        run = functools.partial(ours, q, k, v)
        times = medians(
            {"lcattn": run, "cuDNN": functools.partial(cudnn, q, k, v, is_causal=True)}, 9, 50
        )
        error = check_rows(run()[-1:], q[-1:], k[-1:], v[-1:])
        yield {"work": f"dense {batch} x {length:,}", **compared(times, "cuDNN"), "error": error}


def decode() -> Iterator[Row]:
    for name in ("128K", "1M"):
        q, k, v = draw_qkv(1, LENGTHS[name])
        times = _chained_medians({"lcattn": (ours, k, v), "cuDNN": (cudnn, k, v)}, q)
        rate = timing.bandwidth(2 * k.nbytes, times["lcattn"])
        yield {
            "work": f"decode {name}",
            **compared(times, "cuDNN"),
            **rate,
            "error": check_rows(ours(q, k, v), q, k, v),
        }


def fp8_decode() -> Iterator[Row]:
    """cuDNN reads the same numbers in bfloat16."""
    q, k, v = draw_qkv(1, LENGTHS["1M"])
    step = _paged_step(q, to_fp8_bits(k), to_fp8_bits(v), centres=jnp.zeros(k.shape[2:], q.dtype))
    k, v = (step.kv.as_values(x)[None] for x in (step.kv.k, step.kv.v))
    times = _chained_medians({"lcattn": (_decode, step), "cuDNN": (cudnn, k, v)}, q)
    row = {"work": "decode 1M, fp8 cache", **compared(times, "cuDNN")}
    error = check_rows(_decode(q, step), q, k, v)
    yield row | timing.bandwidth(k.nbytes, times["lcattn"]) | {"error": error}


def latent_decode() -> Iterator[Row]:
    """The absorbed form, in DeepSeek's sizes."""
    q, latents = workloads.normal(0, (1, 1, 16, 576)), workloads.normal(1, (1, 2**17, 1, 576))
    step = _paged_step(q, latents, latents, value_dim=512)
    seconds = _chained_medians({"lcattn": (_decode, step)}, q)["lcattn"]
    row = {"work": "absorbed decode 128K", "ms": seconds * 1e3}
    error = check_rows(_decode(q, step), q, latents, latents)
    yield row | timing.bandwidth(latents.nbytes, seconds) | {"error": error}


def merge() -> Iterator[Row]:
    shape = (1, LENGTHS["128K"], NUM_Q_HEADS, HEAD_DIM)
    outs = [workloads.normal(seed, shape) for seed in (0, 1)]
    lses = [workloads.normal(seed, shape[:-1]).astype(jnp.float32) for seed in (2, 3)]
    run = functools.partial(lcattn.merge_states, outs, lses)
    times = medians({"lcattn": lambda: run(**OPTIONS), "XLA": lambda: run(backend="xla")}, 7, 20)
    a, b, got = (np.asarray(x[0, -256:], np.float64) for x in (*outs, run(**OPTIONS)[0]))
    share = np.asarray(jax.nn.sigmoid(lses[0] - lses[1])[0, -256:, :, None])
    np.testing.assert_allclose(got, share * a + (1 - share) * b, atol=1e-2, rtol=1e-2)
    rate = timing.bandwidth(3 * (outs[0].nbytes + lses[0].nbytes), times["lcattn"])
    yield {"work": "merge of two 128K states", **compared(times, "XLA"), **rate}


def blocks() -> Iterator[Row]:
    import peers  # PyTorch is needed only here.

    length = LENGTHS["128K"]
    (q, k, v), pattern = draw_qkv(length, length), workloads.blocks(length)
    flex = peers.flex_attention(np.asarray(pattern.indices), q, k, v)
    times = medians({"lcattn": lambda: ours(q, k, v, pattern), "FlexAttention": flex.run}, 9)
    keys_of = spot_check.keys_of_blocks(pattern, length)
    check_rows(flex.outputs()[0], q, k, v, keys_of)
    error = check_rows(ours(q, k, v, pattern), q, k, v, keys_of)
    yield {"work": "blocks 128K", **compared(times, "FlexAttention"), "error": error}


def lines() -> Iterator[Row]:
    for work, name, runs in (
        ("lines", "128K", (40, 50)),
        ("scattered lines", "128K", (200, 1)),
        ("lines", "1M", (40, 50)),
    ):
        length = LENGTHS[name]
        (q, k, v), pattern = draw_qkv(length, length), workloads.lines(length, *runs)
        run = functools.partial(ours, q, k, v, pattern)
        seconds = medians({"lcattn": run}, 5)["lcattn"]
        plan = jax.eval_shape(_plan, _step(q, k, v, length), pattern)
        indices = sum(
            x.size * x.dtype.itemsize for x in jax.tree.leaves(plan) if x.dtype == jnp.int32
        )
        error = check_rows(run(), q, k, v, spot_check.keys_of_lines(pattern, length))
        yield {
            "work": f"{work} {name}",
            "ms": seconds * 1e3,
            "index_MB": indices / 1e6,
            "error": error,
        }


def estimation() -> Iterator[Row]:
    """Estimating and planning alone. Random data has no structure, so nothing is attended."""
    q, k, v = draw_qkv(PREFILL_STEP, LENGTHS["1M"])
    last = _step(q, k, v, LENGTHS["1M"])
    ends = jnp.arange(PREFILL_STEP, LENGTHS["1M"] + 1, PREFILL_STEP)[:, None]
    steps = [dataclasses.replace(last, kv=dataclasses.replace(last.kv, lens=end)) for end in ends]

    def plan_all(pattern: Pattern) -> list[jax.Array]:
        return [_plan(step, pattern).key_runs for step in steps]

    # The commonest budgets of Qwen2.5-7B-1M's pattern file, and its largest.
    for budgets in ((1000, 6096), (22032, 24528)):
        run = functools.partial(plan_all, lcattn.VerticalSlash(*budgets))
        seconds = medians({"lcattn": run}, 5)["lcattn"]
        yield {"work": f"plans {budgets}, {len(steps)} steps to 1M", "ms": seconds * 1e3}

    @jax.jit
    def attend_densely(step: AttentionInputs) -> jax.Array:
        return attend(step, lcattn.Dense()).lse

    attend_densely(steps[0]).block_until_ready()
    dense = medians({"dense": lambda: list(map(attend_densely, steps))}, 1, warm_up=False)["dense"]
    for pattern in (lcattn.Adaptive(), workloads.IMPOSED):
        seconds = medians({"lcattn": functools.partial(plan_all, pattern)}, 5)["lcattn"]
        work = f"plans {pattern}, {len(steps)} steps to 1M"
        yield {
            "work": work,
            "ms": seconds * 1e3,
            "dense_ms": dense * 1e3,
            "of_dense": seconds / dense,
        }


def dual_chunk() -> Iterator[Row]:
    q, k, v = draw_qkv(LENGTHS["128K"], LENGTHS["128K"])
    plain = functools.partial(ours, q, k, v, rope=ROPE)
    times = medians({"lcattn": lambda: plain(dual_chunk=CHUNKS), "plain RoPE": plain}, 5)
    distances = spot_check.dual_chunk_distances(CHUNKS, k.shape[1])
    error = check_rows(plain(dual_chunk=CHUNKS), q, k, v, None, distances, ROPE.theta)
    yield {"work": "dual chunk prefill 128K", **compared(times, "plain RoPE"), "error": error}

    # Decode reads keys that were rotated when they were cached, so that is done outside the timing.
    q, k, v = draw_qkv(1, LENGTHS["1M"])
    chunked, unchunked = (_rotated_step(q, k, v, chunks) for chunks in (CHUNKS, None))
    times = _chained_medians({"lcattn": (_decode, chunked), "plain RoPE": (_decode, unchunked)}, q)
    distances = spot_check.dual_chunk_distances(CHUNKS, k.shape[1])
    error = check_rows(_decode(q, chunked), q, k, v, None, distances, ROPE.theta)
    yield {"work": "dual chunk decode 1M", **compared(times, "plain RoPE"), "error": error}


def window() -> Iterator[Row]:
    q, k, v = draw_qkv(LENGTHS["128K"], LENGTHS["128K"])
    run = functools.partial(ours, q, k, v, lcattn.SlidingWindow(4096))
    peer = functools.partial(cudnn, q, k, v, is_causal=True, local_window_size=(4095, 0))
    times = medians({"lcattn": run, "cuDNN": peer}, 7, 5)
    errors = [
        check_rows(f(), q, k, v, lambda i: i - np.arange(k.shape[1]) < 4096) for f in (run, peer)
    ]
    yield {"work": "window 4,096 at 128K", **compared(times, "cuDNN"), "error": errors[0]}


def _chained_medians(rivals: dict[str, tuple], q: jax.Array) -> dict[str, float]:
    """Times calls too short for Python to dispatch: each feeds the next inside one program."""

    @jax.jit(static_argnums=0)
    def chain(function: Callable[..., jax.Array], q: jax.Array, *rest: Any) -> jax.Array:
        for _ in range(CHAIN):
            q += pad_axis(function(q, *rest), -1, q.shape[-1])
        return q

    runs = {name: functools.partial(chain, f, q, *rest) for name, (f, *rest) in rivals.items()}
    return {name: seconds / CHAIN for name, seconds in medians(runs, 15, 5).items()}


def _step(q: jax.Array, k: jax.Array, v: jax.Array, kv_len: int) -> AttentionInputs:
    """What the model hands to a pattern, with keys as the cache holds them."""
    lens = jnp.full(1, kv_len, jnp.int32)
    return AttentionInputs(
        q=q,
        q_lens=jnp.full(1, q.shape[1], jnp.int32),
        kv=PagedKV.from_dense(k, v, lens),
        positions=Positions(rope=None, dual_chunk=None, head_dim=q.shape[-1], prompt_lens=lens),
        scoring=Scoring(q.shape[-1] ** -0.5),
        backend=backends.for_arrays(OPTIONS["backend"], [q[..., :HEAD_DIM]]),
    )


def _paged_step(q: jax.Array, k: jax.Array, v: jax.Array, **fields: Any) -> AttentionInputs:
    step, table = _step(q, k, v, k.shape[1]), jnp.arange(k.shape[1] // PAGE_SIZE)[None]
    kv = dataclasses.replace(step.kv, page_table=table, page_size=PAGE_SIZE, **fields)
    return dataclasses.replace(step, kv=kv)


@jax.jit
def _rotated_step(
    q: jax.Array, k: jax.Array, v: jax.Array, chunks: lcattn.DualChunk | None
) -> AttentionInputs:
    positions = Positions(
        rope=ROPE, dual_chunk=chunks, head_dim=k.shape[-1], prompt_lens=jnp.full(1, k.shape[1])
    )
    k = positions.rotate_keys(k, jnp.arange(k.shape[1])[None])
    return dataclasses.replace(_step(q, k, v, k.shape[1]), positions=positions)


@jax.jit
def _decode(q: jax.Array, step: AttentionInputs) -> jax.Array:
    return attend(dataclasses.replace(step, q=q), lcattn.Dense()).out


@jax.jit
def _plan(step: AttentionInputs, pattern: Pattern) -> TilePlan:
    (selection,) = pattern.select(step)
    return make_plan(step, selection, *tile_shape(step, selection))[1]


if __name__ == "__main__":
    dense_cases = (dense, flash, wide, narrow_values, short, decode, merge, dual_chunk, window)
    contenders.main(
        __doc__, [*dense_cases, fp8_prefill, fp8_decode, latent_decode, blocks, lines, estimation]
    )
