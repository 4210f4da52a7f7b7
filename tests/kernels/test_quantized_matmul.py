"""The product kernel for quantized weights and experts, and fp8 on the tensor cores."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from support import HAS_KERNELS, WIDE, backend_named, lower, needs_devices, traced

import lcattn
from lcattn.checkpoints import tensors
from lcattn.engine.layout import choose_replicas
from lcattn.models import Decoder
from lcattn.models.config import with_quantization
from lcattn.models.layers.grouped_matmul import ExpertTiling, arrange
from lcattn.models.layers.linear import Linear
from lcattn.models.layers.moe import MoE
from lcattn.models.quantization import quantized_matmul
from lcattn.models.quantization.formats import WeightFormat
from lcattn.models.sharding import Shards
from lcattn.models.variants import ExpertConfig
from lcattn.pallas_kernels.card import Card, stand_in
from lcattn.pallas_kernels.matmul import grouped_gemm
from lcattn.pallas_kernels.matmul.operands import Rounded, Weights
from lcattn.pallas_kernels.primitives import layouts

pytestmark = pytest.mark.timeout(180)
slow, exhaustive, gpu = pytest.mark.slow, pytest.mark.exhaustive, pytest.mark.gpu
UP = "layers.0.mlp.up_proj"
FP8 = "float8_e4m3fn"
HALF = dataclasses.replace(WIDE, dtype="float16", hidden_size=128)


def random_weights(dtype, count, outputs, inputs, group_size, has_zeros):
    """Quantized values over their whole range, and the float64 weights that they stand for."""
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
        pytest.param(FP8, 128, True, 16, marks=slow),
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


@pytest.mark.parametrize("num_tokens", [8, 24])
@pytest.mark.parametrize(
    ("dtype", "group_size"), [(FP8, 128), ("int8", 32), ("int4", 128), ("float16", 512)]
)
def test_narrow_tiles_that_fill_the_card(kernels, dtype, group_size, num_tokens):
    weights, exact = random_weights(dtype, 4, 256, 512, group_size, dtype.startswith("int"))
    rng, up = np.random.default_rng(1), jax.tree.map(lambda x: x[::-1], weights)
    x, owners = np.float16(rng.normal(size=(64, num_tokens, 512)) / 8), rng.integers(4, size=64)
    mma = backend_named(kernels).mma
    multiply = functools.partial(grouped_gemm.multiply, mma, x, weights, np.int32(owners))
    gates, ups = (np.float64(x) @ stack[owners].mT for stack in (exact, exact[::-1]))
    assert_close(multiply(), gates)
    if mma.uses_wgmma:
        assert_close(multiply(up=up), gates * ups / (1 + np.exp(-gates)))


@slow
def test_each_expert_has_its_own_activation_order(any_kernels):
    weights, exact = random_weights("int4", 2, 64, 128, 32, False)
    rng, owners = np.random.default_rng(1), np.int32([1, 0])
    order = np.int32([rng.permutation(128) for _ in range(2)])
    x = np.float16(rng.normal(size=(2, 8, 128)))
    multiply = functools.partial(grouped_gemm.multiply, backend_named(any_kernels).mma)
    got = jax.jit(multiply)(x, weights._replace(order=order), owners)
    assert_close(got, [x[n][:, order[own]] @ exact[own].T for n, own in enumerate(owners)])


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


@pytest.mark.parametrize("inputs", [1024, 8448, pytest.param(18944, marks=pytest.mark.gpu)])
def test_fp8_activations_have_a_scale_for_each_token(inputs):
    sizes = np.array([0, 1e-3, 1, 1e2])[:, None]
    x = jnp.asarray(np.random.default_rng(1).normal(size=(4, inputs)) * sizes, "float16")
    linear, exact = quantized_linear(WeightFormat(FP8), 1024, inputs)
    with stand_in(Card(9, 0)), quantized_matmul.backend("pallas"), layouts.interpreted():
        got = np.float64(jax.jit(Linear.__call__)(linear, jnp.tile(x, (33, 1))))[:4]
    want = np.float64(x) @ exact.T
    # Rounding to four significant bits leaves an error of about 3%.
    assert (np.linalg.norm(got - want, axis=1) <= 0.05 * np.linalg.norm(want, axis=1)).all()


def swiglu(gate, up):
    return gate / (1 + np.exp(-gate)) * up


@slow
@pytest.mark.parametrize(
    ("dtype", "count", "num_tokens"),
    [("float16", 2, 128), ("int4", 1, 3), pytest.param(FP8, 2, 8, marks=exhaustive)],
)
def test_one_launch_gives_swiglu(any_kernels, dtype, count, num_tokens):
    both, exact = random_weights(dtype, count, 256, 1024 // count, 128, dtype == "int4")
    gate, up = (jax.tree.map(lambda w, n=n: w[:, n : n + 128], both) for n in (0, 128))
    x = np.float16(np.random.default_rng(1).normal(size=(1, num_tokens, 1024 // count)) / 10)
    multiply = functools.partial(grouped_gemm.multiply, backend_named(any_kernels).mma)
    got = jax.jit(multiply)(x, gate, np.int32([count - 1]), up=up)
    assert_close(got[0], swiglu(*np.split(np.float64(x[0]) @ exact[-1].T, 2, axis=1)))


@pytest.mark.parametrize(
    ("dtype", "num_tokens", "outputs", "inputs", "is_gated"),
    [
        pytest.param("int4", 130, 128, 256, True, marks=slow),
        pytest.param("int4", 512, 9472, 3584, True, marks=gpu),
        pytest.param("int4", 256, 3584, 4736, False, marks=gpu),  # with split inputs
        pytest.param("int8", 300, 1024, 1024, True, marks=gpu),
        pytest.param("int8", 129, 192, 1024, False, marks=gpu),
    ],
)
def test_a_few_tiles_meet_integer_weights(dtype, num_tokens, outputs, inputs, is_gated):
    both, exact = random_weights(dtype, 1, 2 * outputs, inputs, 128, True)
    gate, up = (jax.tree.map(lambda w, n=n: w[:, n : n + outputs], both) for n in (0, outputs))
    x = np.float16(np.random.default_rng(1).normal(size=(num_tokens, inputs)) / 100)
    multiply = quantized_matmul.choose(backend_named("pallas").mma, gate, num_tokens, "float16")
    with contextlib.nullcontext() if HAS_KERNELS else layouts.interpreted():
        got = jax.jit(multiply)(x, *[gate, up][: 1 + is_gated])
    gates, ups = np.split(np.float64(x) @ exact[0].T, 2, axis=1)
    assert_close(got, swiglu(gates, ups) if is_gated else gates)


@pytest.mark.parametrize(
    ("count", "num_tiles", "outputs", "inputs", "group_size", "is_gated"),
    [
        pytest.param(2, 2, 256, 256, 128, True, marks=slow),
        pytest.param(1, 3, 256, 512, 256, False, marks=slow),  # with split inputs
        pytest.param(1, 70, 1536, 3584, 128, True, marks=gpu),  # in pairs, past a whole band
        pytest.param(1, 37, 1536, 18944, 128, False, marks=gpu),
        pytest.param(1, 2, 1024, 4096, 128, True, marks=gpu),  # in pairs, with split inputs
        pytest.param(1, 64, 2048, 1024, 128, False, marks=gpu),
        pytest.param(9, 200, 512, 2048, 2048, False, marks=gpu),
        pytest.param(9, 200, 512, 2048, 128, True, marks=gpu),
    ],
)
def test_fp8_tokens_meet_fp8_blocks(count, num_tiles, outputs, inputs, group_size, is_gated):
    """All products are positive, which shows an accumulator of too few bits."""
    rng = np.random.default_rng(1)
    both, exact = random_weights(FP8, count, 2 * outputs, inputs, group_size, False)
    both, exact = both._replace(quantized=jnp.abs(both.quantized)), np.float32(np.abs(exact))
    gate, up = (jax.tree.map(lambda w, n=n: w[:, n : n + outputs], both) for n in (0, outputs))
    values = rng.integers(0, 448, (num_tiles, 128, inputs), np.int16).astype(
        ml_dtypes.float8_e4m3fn
    )
    scales = np.float32(rng.uniform(1, 4, (num_tiles, 128)) / 448 / inputs)
    owners = np.int32(rng.integers(count, size=num_tiles))

    @jax.jit
    def multiply(x, gate, up, owners):
        mma = backend_named("pallas").mma
        return grouped_gemm.multiply(mma, x, gate, owners, up=up, dtype="float16")

    arguments = (
        Rounded(values, scales),
        gate,
        up if is_gated else None,
        owners if count > 1 else None,
    )
    with contextlib.nullcontext() if HAS_KERNELS else layouts.interpreted():
        got = multiply(*arguments)
    x = np.float32(values) * scales[..., None]
    gates, ups = np.split(np.stack([a @ exact[n].T for a, n in zip(x, owners, strict=True)]), 2, 2)
    np.testing.assert_allclose(
        np.float32(got), swiglu(gates, ups) if is_gated else gates, rtol=4e-3
    )


@slow
@pytest.mark.filterwarnings("ignore:.*groups differ in size")
def test_an_activation_order_decodes_through_the_kernel(any_kernels):
    for is_even in (True, False):
        assert_an_order_is_kept(is_even)


def assert_an_order_is_kept(is_even):
    """The model is loaded as from a file. Groups of uneven sizes stay unsorted, and go to XLA."""
    rng, format = np.random.default_rng(0), WeightFormat("int4", 32, has_order=True)
    config = dataclasses.replace(HALF, mlp_size=128, weight_formats=((UP, format),))
    stored = {name: np.ones(*x) for name, x in tensors.layout(config).items()}
    own = {
        "weight": rng.integers(-8, 8, (128, 128)).astype(ml_dtypes.int4),
        "scaling.scales": np.float32(rng.uniform(0.1, 2, (128, 4))),
        "scaling.groups": np.int32(rng.permutation(128) // (32 if is_even else 40)),
    }
    stored |= {f"model.{UP}.{name}": x for name, x in own.items()}
    model = tensors.shard_weights(stored.__getitem__, *choose_replicas(config, 1), False)
    linear, x = model.layers[0].mlp.up_proj, np.float16(rng.normal(size=(3, 128)))
    exact = np.float64(own["weight"]) * own["scaling.scales"][:, own["scaling.groups"]]
    assert ("name=matmul" in str(jax.make_jaxpr(linear.local)(x))) == is_even
    assert_close(jax.jit(Linear.local)(jax.device_get(linear), x), x @ exact.T)
    assert_close(linear.matrix("float32"), exact)
    for name, tensor in own.items():
        np.testing.assert_array_equal(tensors.reader(model)(f"model.{UP}.{name}"), tensor)


@pytest.mark.parametrize("num_tokens", [2, 40, 700])
def test_each_choice_gets_a_row_in_a_tile_of_its_expert(num_tokens):
    groups = np.random.default_rng(num_tokens).integers(-1, 6, (num_tokens, 3))
    tiling = ExpertTiling.choose(groups.size, 5, 8, 1, 8)
    places, tiles = jax.device_get(jax.jit(arrange, static_argnums=(1, 2))(groups, 5, tiling))
    is_here = (groups.ravel() >= 0) & (groups.ravel() < 5)
    assert (places[~is_here] >= tiles.sources.size).all()
    assert (tiles.owners[places[is_here] // 8] == groups.ravel()[is_here]).all()
    assert (tiles.sources.ravel()[places[is_here]] == np.flatnonzero(is_here) // 3).all()
    assert (tiles.sources < num_tokens).sum() == len(set(places[is_here])) == is_here.sum()
    fewest = sum(-(-(groups == n).sum() // 8) for n in range(5))
    assert (tiles.owners[:fewest] < 5).all() and (tiles.owners[fewest:] >= 5).all()


def test_a_single_token_gets_a_tile_for_each_choice():
    tiling = ExpertTiling(rows=8, num_tiles=5, at_once=1)
    places, tiles = arrange(jnp.array([[-1, 3, 5, 0]]), 5, tiling)
    assert places.tolist() == [40, 8, 40, 24] and tiles.owners.tolist() == [5, 3, 5, 0, 5]
    assert tiles.sources.tolist() == [[0, *[1] * 7]] * 5


@gpu
@pytest.mark.parametrize("num_tokens", [1, 32, 2048])
def test_a_mixture_in_fp8_blocks_equals_its_dequantized_weights(num_tokens):
    experts = ExpertConfig(num_experts=16, top_k=4, width=512, shared_width=1024)
    config = with_quantization(dataclasses.replace(HALF, hidden_size=1024, experts=experts), "fp8")
    formats = tuple((name, WeightFormat(FP8, 128)) for name, _ in config.weight_formats)
    config = dataclasses.replace(config, weight_formats=formats)
    mixture = MoE(config, rngs=nnx.Rngs(0), path="layers.0.mlp")
    x = jnp.asarray(np.random.default_rng(1).normal(size=(num_tokens, 1024)), "float16")
    got = np.float32(jax.jit(MoE.__call__)(mixture, x))
    with quantized_matmul.backend("xla"):
        want = np.float32(jax.jit(MoE.__call__)(mixture, x))
    errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
    assert 0 < errors.max() < (0.08 if num_tokens > 128 else 0.005)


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


def test_the_inputs_of_q_k_and_v_are_not_rounded():
    formats = tuple((f"layers.0.self_attn.{x}_proj", WeightFormat(FP8)) for x in ("qkv", "o"))
    config = dataclasses.replace(HALF, hidden_size=1024, num_q_heads=16, weight_formats=formats)
    model = nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0)))
    attention, x = model.layers[0].self_attn, jax.ShapeDtypeStruct((512, 1024), "float16")
    with quantized_matmul.backend("auto"), stand_in(Card(9, 0)):
        texts = [lower(Linear.__call__, own, x) for own in (attention.qkv_proj, attention.o_proj)]
    dots = [next(line for line in text.splitlines() if "dot_general" in line) for text in texts]
    assert ["f8E4M3FN" in line for line in dots] == [False, True]


@pytest.mark.parametrize(
    ("format", "inputs", "reason"),
    [
        (WeightFormat("int4", 16), 128, "groups of 16"),
        (WeightFormat("int4", 64), 192, "no multiple of 64 x 128"),
        (WeightFormat("int8", 128, has_order=True), 192, "groups differ in size"),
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
