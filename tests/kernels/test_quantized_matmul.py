"""The product kernel for quantized weights and experts, and fp8 on the tensor cores."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from support import WIDE, backend_named, lower, needs_devices, traced

import lcattn
from lcattn.models.config import with_quantization
from lcattn.models.layers.linear import Linear
from lcattn.models.layers.moe import MoE
from lcattn.models.quantization import quantized_matmul
from lcattn.models.quantization.formats import WeightFormat
from lcattn.models.sharding import Shards
from lcattn.models.variants import ExpertConfig
from lcattn.pallas_kernels.card import Card, stand_in
from lcattn.pallas_kernels.matmul import grouped_gemm
from lcattn.pallas_kernels.matmul.grouped_gemm import Weights
from lcattn.pallas_kernels.primitives import layouts

pytestmark = pytest.mark.timeout(180)
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
FP8 = "float8_e4m3fn"
HALF = dataclasses.replace(WIDE, dtype="float16", hidden_size=128)


def random_weights(dtype, count, outputs, inputs, group_size, has_zeros):
    """Fp8Staging over their whole range, and the float64 weights that they stand for."""
    rng = np.random.default_rng(0)
    shape, tables = (count, outputs, inputs), (count, outputs, inputs // group_size)
    if dtype == "float16":
        matrix = np.float16(rng.normal(size=shape))
        return Weights(jnp.asarray(matrix)), np.float64(matrix)
    limit = {"int4": 8, "int8": 128, FP8: 448}[dtype]
    drawn = rng.integers(-limit, limit, shape).astype(getattr(ml_dtypes, dtype, dtype))
    scales = np.float32(rng.uniform(0.5, 2, tables) / limit)
    zeros = rng.integers(-8, 8, tables, np.int8) * has_zeros
    exact = (np.float64(drawn) - zeros.repeat(group_size, 2)) * scales.repeat(group_size, 2)
    return Weights(jnp.asarray(drawn), scales, zeros if has_zeros else None), exact


def assert_close(got, want, tolerance=2e-3):
    atol = tolerance * np.abs(want).max()
    np.testing.assert_allclose(np.float64(got), want, atol=atol, equal_nan=False)


@pytest.mark.parametrize(
    ("dtype", "group_size", "has_zeros", "num_tokens"),
    [
        ("int4", 32, True, 5),
        pytest.param("int8", 512, False, 1, marks=slow),
        pytest.param(FP8, 128, False, 16, marks=slow),
        pytest.param("float16", 512, False, 128, marks=slow),
        pytest.param("int4", 256, False, 128, marks=[slow, exhaustive]),
        pytest.param("int8", 32, True, 40, marks=[slow, exhaustive]),
    ],
)
def test_each_tile_meets_its_own_matrix(any_kernels, dtype, group_size, has_zeros, num_tokens):
    weights, exact = random_weights(dtype, 3, 256, 512, group_size, has_zeros)
    x = np.float16(np.random.default_rng(1).normal(size=(3, num_tokens, 512)))
    multiply = functools.partial(grouped_gemm.multiply, backend_named(any_kernels).mma)
    got = jax.jit(multiply)(x, weights, np.int32([2, 0, 3]))
    assert_close(got[:2], np.einsum("nti,noi->nto", np.float64(x[:2]), exact[[2, 0]]))
    assert not got[2].any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("weight_type", ["int4", "int8", FP8])
def test_every_value_is_exact_at_each_place_of_a_word(any_kernels, weight_type, dtype):
    kind = getattr(ml_dtypes, weight_type, np.int8)
    every = np.arange(-128, 128, dtype=np.int8)
    every = every.view(kind) if weight_type == FP8 else every.astype(kind)
    every = every[np.isfinite(np.float32(every))]
    matrix = np.resize(every[: len(every) - 1 | 1], (256, 128))  # An odd period meets each place.
    matrix[0, :2] = every[-2:]
    weights = Weights(jnp.asarray(matrix)[None], jnp.ones((1, 256, 1)))
    multiply = functools.partial(grouped_gemm.multiply, backend_named(any_kernels).mma)
    got = jax.jit(multiply)(jnp.eye(128, dtype=dtype)[None], weights, np.int32([0]))
    np.testing.assert_array_equal(got[0].T, np.float32(matrix))


def test_a_lone_expert_with_many_tiles_has_no_partial_sums():
    multiply = functools.partial(grouped_gemm.multiply, backend_named("pallas").mma)
    x, stack = (jax.ShapeDtypeStruct(s, "float16") for s in ((64, 128, 4096), (1, 1024, 4096)))
    text = lower(multiply, x, Weights(stack), np.zeros(64, np.int32))
    assert "-> tensor<1x64x128x1024xf32>" in text


def quantized_linear(format, outputs, inputs):
    linear = Linear((outputs, inputs), Shards(HALF), nnx.Rngs(0), format)
    sizes = (outputs, inputs, format.group_size or inputs)
    weights, exact = random_weights(format.dtype, 1, *sizes, format.has_zeros)
    linear.weight.set_value(weights.quantized[0])
    linear.scaling.scales.set_value(jnp.asarray(weights.scales[0]))
    if format.has_zeros:
        linear.scaling.zeros.set_value(jnp.asarray(weights.zeros[0]))
    return linear, exact[0]


@slow
def test_a_linear_decodes_through_the_kernel_and_passes_gradients_back(any_kernels):
    linear, exact = quantized_linear(WeightFormat("int4", 128, has_zeros=True), 64, 384)
    x = jnp.asarray(np.random.default_rng(1).normal(size=(2, 1, 384)), "float16")

    @jax.jit
    def run(linear, x):
        y, back = jax.vjp(linear, x)
        return y, back(jnp.ones_like(y))[0]

    y, gradient = run(linear, x)
    assert y.dtype == x.dtype
    assert_close(y, np.float64(x) @ exact.T)
    assert_close(gradient, np.broadcast_to(exact.sum(0), x.shape))


@pytest.mark.parametrize("inputs", [256, 8448, pytest.param(18944, marks=pytest.mark.gpu)])
def test_fp8_activations_have_a_scale_for_each_token(inputs):
    weights, exact = random_weights(FP8, 1, 64, inputs, inputs, False)
    sizes = np.array([0, 1e-3, 1, 1e3])[:, None]
    x = jnp.asarray(np.random.default_rng(1).normal(size=(4, inputs)) * sizes, "float16")
    got, want = np.float64(jax.jit(quantized_matmul.in_fp8)(weights, x)), np.float64(x) @ exact[0].T
    # Rounding to four significant bits leaves an error of about 3%.
    assert (np.linalg.norm(got - want, axis=1) <= 0.05 * np.linalg.norm(want, axis=1)).all()


@pytest.mark.parametrize(
    ("card", "num_tokens", "outputs", "backend", "sign"),
    [
        (Card(9, 0), 1, 64, "auto", "kernel"),
        (Card(9, 0), 512, 1024, "auto", "fp8"),
        (Card(9, 0), 512, 960, "auto", "dequantized"),
        (Card(8, 6), 512, 1024, "auto", "dequantized"),
        (Card(9, 0), 1, 64, "xla", "dequantized"),
    ],
)
def test_which_matmul_a_card_gets(card, num_tokens, outputs, backend, sign):
    linear, _ = quantized_linear(WeightFormat(FP8), outputs, 1024)
    with quantized_matmul.backend(backend), stand_in(card):
        text = lower(lambda x: linear(x), jax.ShapeDtypeStruct((num_tokens, 1024), "float16"))
    dots = [line for line in text.splitlines() if "dot_general" in line]
    found = "kernel" if not dots else "fp8" if "f8E4M3FN" in dots[0] else "dequantized"
    assert found == sign and ("@mosaic_gpu" in text) == (sign == "kernel")


@pytest.mark.parametrize(
    ("format", "inputs", "reason"),
    [
        (WeightFormat("int4", 16), 128, "groups of 16"),
        (WeightFormat("int4", 64), 192, "no multiple of 64 x 128"),
        (WeightFormat("int8", 64, has_order=True), 128, "groups are irregular"),
    ],
)
def test_weights_that_the_kernel_cannot_take_are_named(format, inputs, reason):
    linear = Linear((64, inputs), Shards(HALF), nnx.Rngs(0), format)
    with layouts.interpreted(), quantized_matmul.backend("pallas"), pytest.warns(match=reason):
        jax.eval_shape(linear, jax.ShapeDtypeStruct((1, inputs), "float16"))


@slow
def test_a_mixture_of_experts_equals_its_definition(any_kernels):
    config = dataclasses.replace(HALF, experts=ExpertConfig(num_experts=3, top_k=2, width=64))
    mixture = MoE(config, rngs=nnx.Rngs(0), path="layers.0.mlp")
    x = jnp.asarray(np.random.default_rng(1).normal(size=(5, 128)), "float16")

    def definition(mixture, x):
        gate, up, down = (m.weight[...].astype("float32") for m in mixture.experts.matrices())
        experts, weights = mixture.gate.choose(x)
        hidden = jax.nn.silu(gate[experts] @ x[:, None, :, None]) * (
            up[experts] @ x[:, None, :, None]
        )
        return ((down[experts] @ hidden)[..., 0] * weights[..., None]).sum(1)

    def with_gradients(function):
        def loss(*inputs):
            y = function(*inputs)
            return jnp.square(y).sum(dtype="float32"), y

        return jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1), has_aux=True))(mixture, x))

    assert "name=matmul" in str(jax.make_jaxpr(mixture)(x))
    ours, exact = with_gradients(MoE.__call__), with_gradients(definition)
    for got, want in zip(ours, exact, strict=True):
        assert_close(got, np.float64(want), 1e-2)


@slow
@needs_devices
def test_a_sharded_fp8_mixture_lowers_for_cuda_with_no_weights_in_16_bits():
    experts = ExpertConfig(num_experts=4, top_k=2, width=384)
    config = with_quantization(dataclasses.replace(HALF, experts=experts), "fp8")
    with stand_in(Card(9, 0)):
        _, decode, *_ = traced(config, 2, "pallas", 8192, 512, lcattn.Dense())
        text = decode.lower(lowering_platforms=("cuda",)).as_text()
    kernels = [line for line in text.splitlines() if "custom_call @mosaic_gpu" in line]
    assert any("2x384x64xi16" in line for line in kernels)
    assert "384x128xf16" not in text
