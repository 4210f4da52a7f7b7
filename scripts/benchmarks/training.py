"""Times attention's forward and backward passes together on one GPU, in Qwen2.5-7B's shapes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import contenders
import jax
import jax.numpy as jnp
import numpy as np
import peers
import workloads
from contenders import cudnn, ours
from spot_check import check_close
from timing import Row, compared, medians
from workloads import CHUNKS, LENGTHS, ROPE, draw_qkv

type Arrays = Sequence[jax.Array]


def both_passes(function: Callable[..., jax.Array], *arguments: Any) -> Callable[..., Arrays]:
    """From q, k, v and the output's cotangent to the output and the three gradients."""

    @jax.jit
    def run(arguments: Any, *arrays: jax.Array) -> Arrays:
        out, back = jax.vjp(lambda *qkv: function(*qkv, *arguments), *arrays[:3])
        return out, *back(arrays[3])

    return functools.partial(run, arguments)


def draw(length: int) -> list[jax.Array]:
    q, k, v = draw_qkv(length, length)
    return [q, k, v, workloads.normal(3, q.shape)]


def dense() -> Iterator[Row]:
    for name, calls in (("8K", 10), ("32K", 2)):
        arrays = draw(LENGTHS[name])
        runs = {
            "lcattn": functools.partial(both_passes(ours), *arrays),
            "cuDNN": functools.partial(both_passes(_causal_cudnn), *arrays),
        }
        times = medians({**runs, "FlashAttention 2": peers.flash_attention(*arrays).run}, 7, calls)
        yield {
            "work": f"dense {name}",
            **compared(times, "cuDNN"),
            "flash_ms": times["FlashAttention 2"] * 1e3,
            "error": check_close(runs["lcattn"](), runs["cuDNN"]()),
        }


def wide() -> Iterator[Row]:
    shapes = [(1, LENGTHS["32K"], heads, 256) for heads in (16, 2, 2, 16)]
    arrays = [workloads.normal(seed, shape) for seed, shape in enumerate(shapes)]
    run, peer = (functools.partial(both_passes(x), *arrays) for x in (ours, _causal_cudnn))
    times, error = medians({"lcattn": run, "cuDNN": peer}, 7, 2), check_close(run(), peer())
    yield {"work": "dense 32K, 16 / 2 heads of 256", **compared(times, "cuDNN"), "error": error}


def blocks() -> Iterator[Row]:
    arrays, pattern = draw(LENGTHS["128K"]), workloads.blocks(LENGTHS["128K"])
    run = functools.partial(both_passes(ours, pattern), *arrays)
    flex = peers.flex_attention(np.asarray(pattern.indices), *arrays)
    times = medians({"lcattn": run, "FlexAttention": flex.run}, 5)
    error = check_close(run(), flex.outputs())
    yield {"work": "blocks 128K", **compared(times, "FlexAttention"), "error": error}


def lines() -> Iterator[Row]:
    yield _beside_forward("lines 128K", ours, workloads.lines(LENGTHS["128K"]))


def dual_chunk() -> Iterator[Row]:
    yield _beside_forward("dual chunk 128K", functools.partial(ours, rope=ROPE, dual_chunk=CHUNKS))


def packed() -> Iterator[Row]:
    arrays, count = draw(LENGTHS["128K"]), 32
    ids = jnp.arange(count).repeat(LENGTHS["128K"] // count)[None]
    apart = [x.reshape(count, -1, *x.shape[2:]) for x in arrays]
    together = both_passes(lambda q, k, v, ids: ours(q, k, v, segment_ids=ids), ids)
    runs = {
        "lcattn": functools.partial(together, *arrays),
        "a batch": functools.partial(both_passes(ours), *apart),
    }
    times, error = medians(runs, 7), check_close(runs["lcattn"](), runs["a batch"]())
    yield {"work": f"{count} segments in 128K", **compared(times, "a batch"), "error": error}


def _causal_cudnn(*arrays: jax.Array) -> jax.Array:
    return cudnn(*arrays, is_causal=True)


def _beside_forward(work: str, function: Callable[..., jax.Array], *arguments: Any) -> Row:
    (*qkv, cotangent), run = draw(LENGTHS["128K"]), both_passes(function, *arguments)
    forward = functools.partial(function, *qkv, *arguments)
    times = medians({"lcattn": lambda: run(*qkv, cotangent), "forward": forward}, 3)
    # No peer has these gradients. But the output is linear in v, and sees only q times k.
    out, *gradients = run(*qkv, forward())
    pairs = zip([out, *gradients], [out, *qkv], strict=True)
    of_out, of_q, of_k, of_v = (jnp.vdot(*x, preferred_element_type=jnp.float32) for x in pairs)
    error = check_close([of_v, of_q], [of_out, of_k])
    ratio = times["lcattn"] / times["forward"]
    return {"work": work, "ms": times["lcattn"] * 1e3, "of_forward": ratio, "error": error}


if __name__ == "__main__":
    contenders.main(__doc__, [dense, wide, blocks, lines, dual_chunk, packed])
