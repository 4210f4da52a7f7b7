"""The checks of `kernel_checks.py`, for the kernels of training, quantization and experts."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from lcattn.analysis.kernel_checks import Setting, Trial, causal_mask, jitted_attend, reference
from lcattn.attn.api import attention, attention_mask
from lcattn.attn.paged.fp8_cache import to_fp8_bits
from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.attn.patterns import Dense, Lines, Pattern
from lcattn.fp8 import FP8
from lcattn.models.quantization import quantized_matmul
from lcattn.pallas_kernels.attention.decode.transposed import LATENT_DIM
from lcattn.pallas_kernels.matmul import grouped_gemm
from lcattn.pallas_kernels.plan import State
from lcattn.shapes import round_up


def fp8_cache(setting: Setting, q_len: int) -> Trial:
    q, k, v = setting.qkv(q_len, round_up(setting.length, PAGE_SIZE))
    inputs, centres = setting.inputs(q, k, v, np.array([setting.length])), k[0, 0]
    kv = dataclasses.replace(
        inputs.kv,
        k=to_fp8_bits(inputs.kv.k),
        v=to_fp8_bits(inputs.kv.v),
        centres=inputs.kv.k[0],
    )
    k, v = (x[:, : setting.length].astype(FP8).astype(x.dtype) for x in (k, v))
    causal = np.tri(q_len, setting.length, setting.length - q_len, bool)
    run = functools.partial(jitted_attend, dataclasses.replace(inputs, kv=kv), Dense())
    return Trial(run, reference(q, k + centres, v, causal))


def latent_decode(setting: Setting) -> Trial:
    setting, rank = dataclasses.replace(setting, head_dim=LATENT_DIM), 512
    q, latents, _ = setting.qkv(1, round_up(setting.length, PAGE_SIZE))
    latents = latents[:, :, :1]
    inputs = setting.inputs(q, latents, latents, np.array([setting.length]))
    inputs = dataclasses.replace(inputs, kv=dataclasses.replace(inputs.kv, value_dim=rank))
    real = latents[:, : setting.length]
    out, lse = reference(q, real, real, True)
    return Trial(functools.partial(jitted_attend, inputs, Dense()), (out[..., :rank], lse))


def narrow_values(setting: Setting) -> Trial:
    """DeepSeek's heads, once they are expanded."""
    setting = dataclasses.replace(setting, head_dim=192)
    q, k, v = setting.qkv(setting.length, setting.length)
    out, lse = reference(q, k, v, causal_mask(setting.length))
    run = functools.partial(jitted_attend, setting.inputs(q, k, v[..., :128]), Dense())
    return Trial(run, (out[..., :128], lse))


def segments(setting: Setting) -> Trial:
    q, k, v = setting.qkv(setting.length, setting.length)
    ids = np.arange(setting.length) * 7 // setting.length % 3
    run = functools.partial(
        attention, q, k, v, segment_ids=ids[None], return_lse=True, backend=setting.backend.name
    )
    mask = (ids[:, None] == ids) & causal_mask(setting.length)
    return Trial(run, reference(q, k, v, mask))


def backward(setting: Setting, is_sparse: bool) -> Trial:
    """A row is all the gradients of one token, since some queries' own are nearly zero."""
    q, k, v = setting.qkv(setting.length, setting.length)
    lines = np.random.default_rng(0).integers(setting.length, size=(2, q.shape[2], 100))
    pattern: Pattern = Lines(lines[0], lines[1, :, :2]) if is_sparse else Dense()
    cotangent = setting.draw(3, *q.shape[:3])

    def gradients(function: Callable[..., jax.Array], *arrays: jax.Array) -> State:
        out, back = jax.vjp(function, *arrays)
        by_token = jnp.concatenate(back(cotangent.astype(out.dtype)), axis=2)
        return _as_rows(by_token.reshape(setting.length, -1))

    ours = functools.partial(attention, pattern=pattern, backend=setting.backend.name)
    mask = attention_mask(q, k, pattern, backend="xla")
    exact = (x.astype(jnp.float32) for x in (q, k, v))
    want = gradients(lambda *arrays: reference(*arrays, mask)[0], *exact)
    return Trial(functools.partial(jax.jit(functools.partial(gradients, ours)), q, k, v), want)


def product(setting: Setting, code_type: str | None, count: int, num_tokens: int) -> Trial:
    """Tiles of tokens into a stack of `count` matrices; with no `code_type`, unquantized ones."""
    with quantized_matmul.backend(setting.backend.name):
        rng, machine = np.random.default_rng(0), quantized_matmul.mma_for(jnp.dtype(setting.dtype))
    assert machine is not None
    codes = rng.integers(-8, 8, (count, 128, 1024))
    weights, exact = grouped_gemm.Weights(jnp.asarray(codes, code_type or setting.dtype)), codes
    if code_type is not None:
        scales, zeros = rng.uniform(0.5, 2, (count, 128, 8)), rng.integers(-2, 2, (count, 128, 8))
        weights = weights._replace(scales=jnp.float32(scales), zeros=jnp.int8(zeros))
        exact = (codes - zeros.repeat(128, axis=2)) * scales.repeat(128, axis=2)
    x = jnp.asarray(rng.normal(size=(count, num_tokens, 1024)), setting.dtype)
    owners = jnp.arange(count, dtype=jnp.int32)[::-1]
    program = jax.jit(lambda *inputs: _as_rows(grouped_gemm.multiply(machine, *inputs)))
    want = np.einsum("nti,noi->nto", np.asarray(x, np.float64), exact[::-1])
    return Trial(functools.partial(program, x, weights, owners), _as_rows(jnp.float32(want)))


def _as_rows(x: jax.Array) -> State:
    return x, jnp.zeros(x.shape[:-1])


FEATURE_CHECKS: dict[str, Callable[[Setting], Trial]] = {
    "fp8 cache prefill": functools.partial(fp8_cache, q_len=100),
    "fp8 cache decode": functools.partial(fp8_cache, q_len=1),
    "latent decode": latent_decode,
    "narrow values": narrow_values,
    "segments": segments,
    "dense backward": functools.partial(backward, is_sparse=False),
    "lines backward": functools.partial(backward, is_sparse=True),
    "int4 decode": functools.partial(product, code_type="int4", count=1, num_tokens=1),
    "int8 decode": functools.partial(product, code_type="int8", count=1, num_tokens=16),
    "fp8 experts": functools.partial(product, code_type=FP8, count=3, num_tokens=32),
    "experts": functools.partial(product, code_type=None, count=3, num_tokens=128),
}
