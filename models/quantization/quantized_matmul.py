"""The matmuls that take the place of dequantizing a whole matrix, on a GPU in 16 bits."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from lcattn.attn import backends
from lcattn.distributed import default_device
from lcattn.fp8 import FP8, FP8_MAX, to_fp8
from lcattn.pallas_kernels.matmul import grouped_gemm, operands
from lcattn.pallas_kernels.matmul.operands import Rounded, Weights
from lcattn.pallas_kernels.primitives.layouts import DTYPES, HEAD_DIMS
from lcattn.pallas_kernels.primitives.mma import Mma
from lcattn.shapes import pad_axis, round_up

type Matmul = Callable[..., jax.Array]
"""Takes x [tokens, inputs] and a matrix, or else SwiGLU's gate and up matrices."""

_MIN_FP8_SIDE = 1024
"""For a smaller matrix, rounding the activations costs about the time that fp8 matmuls save."""

_MAX_INTEGER_TOKENS = 512
"""The kernel saves dequantizing a whole matrix, but multiplies more slowly than cuBLAS."""

_MAX_FUSED_ROW, _PIECE = 8192, 512
"""XLA fuses a row's maximum into the kernel that makes the row. A longer row needs pieces."""

_IRREGULAR = "their groups differ in size, or have an activation order and are split over devices"

backend = jax.make_user_context(default_value="auto")
"""The name of the back end that was asked for, which chooses for these matmuls too."""


def mma_for(dtype: jnp.dtype) -> Mma | None:
    """None wherever weights are simply dequantized."""
    if dtype not in DTYPES:
        return None
    return backends.resolve(
        backend.value, dtype, HEAD_DIMS[0], default_device(), traced=True
    ).backend.mma


def kernel_takes(weights: Weights | None) -> bool:
    """None stands for weights whose groups are out of order, or of several sizes."""
    reason = _IRREGULAR if weights is None else operands.obstacle(weights)
    if reason:
        warnings.warn(f"lcattn multiplies some weights through XLA: {reason}", stacklevel=2)
    return not reason


def choose(
    mma: Mma, weights: Weights | None, num_tokens: int, dtype: Any, *, is_qkv: bool = False
) -> Matmul | None:
    """For one quantized matrix, and results in `dtype`. With many tokens, dequantizing is cheap."""
    if num_tokens <= grouped_gemm.MAX_TOKENS:
        is_taken = num_tokens and kernel_takes(weights)
        return functools.partial(_in_one_tile, mma, dtype) if is_taken else None
    in_tiles = functools.partial(_in_tiles, mma, dtype)
    if weights is not None and weights.quantized.dtype != FP8:
        is_few = mma.uses_wgmma and num_tokens <= _MAX_INTEGER_TOKENS
        return in_tiles if is_few and kernel_takes(weights) else None
    if weights is None or not mma.card.has_fp8:
        return None
    _, outputs, inputs = weights.quantized.shape
    if min(outputs, inputs) < _MIN_FP8_SIDE:
        return None
    if weights.group_size == inputs:
        # In SmolLM3, a third of the error from rounded activations came through this small matrix.
        return None if is_qkv else functools.partial(_by_row_in_fp8, dtype)
    return in_tiles if operands.multiplies_in_fp8(mma, weights) else None


def rounds_tiles(mma: Mma, weights: Weights | None, num_tokens: int) -> bool:
    """Whether experts multiply in fp8. Tiles that are not full width are bound by memory."""
    is_wide = num_tokens == grouped_gemm.MAX_TOKENS
    return is_wide and weights is not None and operands.multiplies_in_fp8(mma, weights)


def rounded(x: jax.Array) -> Rounded:
    """Tokens [..., inputs] in fp8, with a scale for each."""
    sizes = jnp.abs(x)
    if x.shape[-1] > _MAX_FUSED_ROW:
        # As two results of one step, x and the maxima of its pieces are made by one kernel.
        pieces = sizes.reshape(*x.shape[:-1], -1, math.gcd(x.shape[-1], _PIECE))
        x, sizes = jax.lax.optimization_barrier((x, pieces.max(-1)))
    scales = jnp.maximum(sizes.max(-1).astype(jnp.float32), 1e-12) / FP8_MAX
    return Rounded(to_fp8(x * (1 / scales)[..., None]), scales)


def _in_one_tile(mma: Mma, dtype: Any, x: jax.Array, *matrices: Weights) -> jax.Array:
    """Two launches side by side are quicker here than one for both matrices."""
    return _gated(*(grouped_gemm.multiply(mma, x[None], w, dtype=dtype)[0] for w in matrices))


def _in_tiles(
    mma: Mma, dtype: Any, x: jax.Array, weights: Weights, up: Weights | None = None
) -> jax.Array:
    size = grouped_gemm.MAX_TOKENS
    tiles = pad_axis(x, 0, round_up(len(x), size)).reshape(-1, size, x.shape[1])
    tokens = rounded(tiles) if weights.quantized.dtype == FP8 else tiles
    y = grouped_gemm.multiply(mma, tokens, weights, up=up, dtype=dtype)
    return y.reshape(-1, y.shape[2])[: len(x)]


def _by_row_in_fp8(dtype: Any, x: jax.Array, *matrices: Weights) -> jax.Array:
    """The weights have a scale for each output, so cuBLAS can multiply them."""
    values, scales = rounded(x)

    def product(weights: Any) -> jax.Array:
        # Sums of quantized values are far past float16's range.
        sums = jnp.einsum(
            "ti,oi->to", values, weights.quantized[0], preferred_element_type=jnp.bfloat16
        )
        return (sums * scales[:, None] * weights.scales[0, :, 0]).astype(dtype)

    return _gated(*map(product, matrices))


def _gated(y: jax.Array, up: jax.Array | None = None) -> jax.Array:
    return y if up is None else jax.nn.silu(y) * up
