"""The matmuls that take the place of dequantizing a whole matrix, on a GPU in 16 bits."""

import math
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp

from lcattn.attn import backends
from lcattn.distributed import default_device
from lcattn.fp8 import FP8, FP8_MAX, to_fp8
from lcattn.pallas_kernels.matmul import grouped_gemm
from lcattn.pallas_kernels.matmul.grouped_gemm import Weights
from lcattn.pallas_kernels.primitives.layouts import DTYPES, HEAD_DIMS
from lcattn.pallas_kernels.primitives.mma import Mma

type Matmul = Callable[[Weights, jax.Array], jax.Array]

_MIN_FP8_SIDE = 1024
"""For a smaller matrix, rounding the activations costs about the time that fp8 matmuls save."""

_MAX_FUSED_ROW, _PIECE = 8192, 512
"""XLA fuses a row's maximum into the kernel that makes the row. A longer row needs pieces."""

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
    reason = "their groups are irregular" if weights is None else grouped_gemm.obstacle(weights)
    if reason:
        warnings.warn(f"lcattn multiplies some weights through XLA: {reason}", stacklevel=2)
    return not reason


def choose(mma: Mma, weights: Weights | None, num_tokens: int) -> Matmul | None:
    """For x [tokens, inputs] and one quantized matrix. With many tokens, dequantizing is cheap."""
    if num_tokens <= grouped_gemm.MAX_TOKENS:

        def with_kernel(weights: Weights, x: jax.Array) -> jax.Array:
            return grouped_gemm.multiply(mma, x[None], weights)[0]

        return with_kernel if num_tokens and kernel_takes(weights) else None
    if weights is None or weights.quantized.dtype != FP8 or not mma.card.has_fp8:
        return None
    _, outputs, inputs = weights.quantized.shape
    is_large = min(outputs, inputs) >= _MIN_FP8_SIDE
    return in_fp8 if is_large and weights.group_size == inputs else None


def in_fp8(weights: Weights, x: jax.Array) -> jax.Array:
    """Rounds x to fp8 too, with a scale for each token. The weights have one for each output."""
    assert weights.scales is not None
    sizes = jnp.abs(x)
    if x.shape[1] > _MAX_FUSED_ROW:
        # As two results of one step, x and the maxima of its pieces are made by one kernel.
        pieces = sizes.reshape(len(x), -1, math.gcd(x.shape[1], _PIECE))
        x, sizes = jax.lax.optimization_barrier((x, pieces.max(2)))
    scales = jnp.maximum(sizes.max(1, keepdims=True).astype(jnp.float32), 1e-12) / FP8_MAX
    # Sums of quantized values are far past float16's range.
    sums = jnp.einsum(
        "ti,oi->to", to_fp8(x / scales), weights.quantized[0], preferred_element_type=jnp.bfloat16
    )
    return sums * scales * weights.scales[0, :, 0]
