"""The Pallas backward pass, and `segment_ids` in the kernels: interpreted, or on a GPU."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import share
from hypothesis import given
from hypothesis import strategies as st
from oracle import draw, gradients, quadratic, spoil_padding
from support import backend_named, lower, needs_devices

import lcattn
from lcattn.attn.api import whole_inputs
from lcattn.attn.attend import attend as attend_plan
from lcattn.attn.parallel import ring_attention
from lcattn.attn.planning.planner import make_plan, plan_mask
from lcattn.pallas_kernels.attention.backward import gradients as launcher
from lcattn.pallas_kernels.attention.backward import visits
from lcattn.pallas_kernels.card import Card
from lcattn.pallas_kernels.primitives import private_jax

pytestmark = pytest.mark.timeout(240)
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
attend = functools.partial(lcattn.attention, return_lse=True)
ROPE, CHUNKS = lcattn.Rope(100), lcattn.DualChunk(96, 24, 100)


def assert_close(got, want):
    for actual, expected in zip(got, want, strict=True):
        tolerance = 2 * oracle.TOLERANCE["float16"] * np.abs(expected).max()
        np.testing.assert_allclose(np.float32(actual), expected, atol=tolerance, equal_nan=False)


def assert_gradients(name, arrays, pattern=None, **options):
    """Against autodiff of the quadratic formula, on the keys that the pattern documents."""
    mask = oracle.mask_of(pattern, *arrays[:2], **options)
    clean = [jnp.nan_to_num(x).astype("float32") for x in arrays]
    got = gradients(functools.partial(attend, pattern=pattern, backend=name, **options), *arrays)
    assert_close(got, gradients(functools.partial(quadratic, mask=mask), *clean))


def test_a_ragged_batch_of_grouped_heads(any_kernels):
    lens = {"q_lens": [70, 0], "kv_lens": [130, 0]}
    arrays = draw(0, 2, 100, 150, 2, 1, dtype="float16")
    spoiled = map(spoil_padding, arrays, [lens["q_lens"], lens["kv_lens"], lens["kv_lens"]])
    assert_gradients(any_kernels, list(spoiled), **lens)


@slow
@pytest.mark.parametrize(
    ("q_len", "kv_len", "pattern"),
    [
        (140, 400, lcattn.Lines([[3, 40, 100]], [[350]])),
        (128, 256, lcattn.Blocks([[[0, 2], [-1, -1]]], 64)),
        pytest.param(200, 500, lcattn.AShape(20, 90), marks=exhaustive),
        pytest.param(200, 900, lcattn.VerticalSlash(40, 50), marks=exhaustive),
        pytest.param(200, 500, lcattn.BlockSparse(3, 64), marks=exhaustive),
        pytest.param(200, 500, lcattn.Adaptive(0.5, 1e-9), marks=exhaustive),
    ],
    ids=lambda x: str(x).partition("(")[0],
)
def test_every_pattern(any_kernels, monkeypatch, q_len, kv_len, pattern):
    if isinstance(pattern, lcattn.Lines):  # Each query tile is then sorted alone.
        monkeypatch.setattr(launcher, "_ENTRIES_AT_ONCE", 1)
    assert_gradients(any_kernels, draw(1, 1, q_len, kv_len, 1, 1, dtype="float16"), pattern)


@slow
@exhaustive
@pytest.mark.parametrize(
    ("q_len", "head_dim", "causal"), [(1, 64, True), (130, 128, True), (130, 80, False)]
)
def test_other_shapes(any_kernels, q_len, head_dim, causal):
    arrays = draw(2, 1, q_len, 200, 4, 2, head_dim, "float16")
    assert_gradients(any_kernels, arrays, causal=causal)


@slow
@exhaustive
@pytest.mark.parametrize(
    ("head_dim", "pattern"),
    [
        (192, None),
        (256, lcattn.Lines([[3, 40, 100]] * 2, [[350]] * 2)),
        (256, lcattn.Blocks([[[0, 2], [1, 3]]] * 2)),
    ],
    ids=lambda x: str(x).partition("(")[0],
)
def test_wide_heads(any_kernels, head_dim, pattern):
    assert_gradients(any_kernels, draw(8, 1, 140, 400, 2, 1, head_dim, "float16"), pattern)


@pytest.mark.gpu
@pytest.mark.parametrize("pattern", [None, lcattn.Lines([[3, 40]] * 2, [[350]] * 2)])
def test_the_short_steps_that_a_b200_takes(pattern):
    if not Card.of(jax.devices()[0]).has_tma:
        pytest.skip("needs TMA")
    with private_jax.standing_in_for(Card(10, 0)):
        assert_gradients("pallas-portable", draw(5, 1, 140, 400, 2, 1, 128, "float16"), pattern)


@slow
@pytest.mark.parametrize(
    "pattern",
    [
        None,
        pytest.param(lcattn.SlidingWindow(50, 4), marks=exhaustive),
        pytest.param(lcattn.Lines([[3, 40]], [[0]]), marks=exhaustive),
    ],
    ids=lambda x: str(x).partition("(")[0],
)
def test_dual_chunk(any_kernels, pattern):
    """XLA's gradients are held to differences in float64 by test_gradients.py."""
    arrays = draw(3, 1, 60, 300, 1, 1, dtype="float16")
    run = functools.partial(attend, pattern=pattern, rope=ROPE, dual_chunk=CHUNKS)
    want = gradients(functools.partial(run, backend="xla"), *(x.astype("float32") for x in arrays))
    assert_close(gradients(functools.partial(run, backend=any_kernels), *arrays), want)


@slow
@pytest.mark.parametrize("q_len", [300, pytest.param(1, marks=exhaustive)])
def test_segment_ids(any_kernels, q_len):
    ids = np.repeat([[5, 1, 5, 2]], [20, 200, 50, 30], axis=1)
    arrays = draw(4, 1, q_len, 300, 1, 1, dtype="float16")
    mask = (ids[:, None, :, None] == ids[:, None, None]) & np.tri(300, dtype=bool)

    def with_state(*arrays):
        state = attend(*arrays, segment_ids=ids, backend=any_kernels)
        return oracle.loss(*state), state

    got, state = jax.jit(jax.grad(with_state, (0, 1, 2), has_aux=True))(*arrays)
    oracle.assert_state(state, oracle.attend(*arrays, mask[:, :, -q_len:]), "float16")
    exact = functools.partial(quadratic, mask=mask[:, :, -q_len:])
    assert_close(got, gradients(exact, *(x.astype("float32") for x in arrays)))


@slow
def test_very_large_scores(any_kernels):
    """Each query's weights add to 1, so each column of v's gradient adds to the queries' number."""
    q, k, v = jnp.asarray(np.random.default_rng(0).normal(size=(3, 1, 40, 1, 128)), "bfloat16")
    total = jax.grad(lambda xs: lcattn.attention(*xs, backend=any_kernels).sum())
    grads = jax.jit(total)((q * 100_000, k * 100_000, v))
    assert all(jnp.isfinite(x).all() for x in grads)
    np.testing.assert_allclose(np.float32(grads[2]).sum(1), 40, rtol=1e-5)


@pytest.mark.gpu
def test_the_same_call_gives_the_same_bits(kernels):
    arrays = draw(5, 2, 4096, 4096, 14, 2, 128, "bfloat16")
    run = functools.partial(attend, pattern=lcattn.Adaptive(0.5), backend=kernels)
    first, *others = (gradients(run, *arrays) for _ in range(3))
    assert all((a == b).all() for other in others for a, b in zip(first, other, strict=True))


@jax.jit
def visited_and_attended(blocks):
    """Both are [query tiles, key blocks], for lists of blocks of 64."""
    x = jnp.zeros((1, 512, 1, 8))
    options = {"rope": None, "dual_chunk": None, "causal": True, "scale": 1}
    inputs = whole_inputs(x, x, x, None, None, None, **options, backend=backend_named("xla"))
    _, plan = make_plan(inputs, lcattn.Blocks(blocks, 64).select(inputs)[0], 64, 64)
    found, entries = visits.of_listed(plan, 512, jnp.arange(8), 64), jnp.arange(8 * blocks.shape[2])
    in_run = (entries >= found.first[0, 0, 0, :, None]) & (entries < found.last[0, 0, 0, :, None])
    owns = found.q_tiles[0, 0, 0, : len(entries)] == jnp.arange(8)[:, None]
    attended = plan_mask(plan, None, 512, 512).reshape(8, 64, 8, 64).any((1, 3))
    return owns.astype(int) @ in_run.T, attended


@given(st.lists(st.integers(-1, 7), min_size=24, max_size=24))
def test_a_block_of_keys_is_visited_once_by_each_tile_that_attends_it_and_by_no_other(blocks):
    np.testing.assert_array_equal(*visited_and_attended(np.reshape(blocks, (1, 8, 3))))


@pytest.mark.parametrize("name", ["pallas", pytest.param("pallas-portable", marks=slow)])
def test_the_backward_pass_lowers_for_cuda(name):
    x = jax.ShapeDtypeStruct((1, 2**17, 4, 128), "bfloat16")
    gradient = jax.grad(lambda xs: lcattn.attention(*xs, backend=name).sum())
    assert lower(gradient, (x, x, x)).count("custom_call @mosaic_gpu") == 3


@pytest.mark.in_ci("pallas$")
@slow
def test_heads_of_256_on_a_mesh_of_one_device(any_kernels):
    arrays = draw(6, 1, 130, 130, 1, 1, 256, "float16")
    exact = functools.partial(quadratic, mask=oracle.mask_of(None, *arrays[:2]))
    want = gradients(exact, *(x.astype("float32") for x in arrays))
    with jax.set_mesh(jax.make_mesh((1,), ("x",))), warnings.catch_warnings(action="error"):
        arrays = jax.device_put(arrays, jax.P(None, "x"))
        assert_close(gradients(functools.partial(attend, backend=any_kernels), *arrays), want)


@pytest.mark.in_ci("pallas$")
@slow
def test_the_stripes_of_arrays_that_are_sharded_by_token(any_kernels):
    """Two devices take turns, since the interpreter cannot run under ring attention's remat."""

    def in_turn(q, k, v):
        options = {"rope": None, "dual_chunk": None, "causal": True, "scale": 1 / 8}
        whole = whole_inputs(
            q, k, v, None, None, None, backend=backend_named(any_kernels), **options
        )
        states = []
        for cp in (share.Alone(2, 128, number=n) for n in range(2)):
            own = (x[:, cp.own(512, 1)] for x in (k, v))
            kv = ring_attention.as_pages(cp, *own, whole.kv.lens)
            states.append(attend_plan(dataclasses.replace(whole, kv=kv, cp=cp), lcattn.Dense())[:2])
        return lcattn.merge_states(*zip(*states, strict=True), backend="xla")

    arrays = draw(7, 1, 140, 512, 1, 1, 64, "float16")
    exact = functools.partial(quadratic, mask=oracle.mask_of(None, *arrays[:2]))
    want = gradients(exact, *(x.astype("float32") for x in arrays))
    assert_close(gradients(in_turn, *arrays), want)


@slow
@needs_devices
def test_arrays_that_are_sharded_by_token_lower_with_no_warning():
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("x",))), warnings.catch_warnings(action="error"):
        sharding = jax.NamedSharding(mesh, jax.P(None, "x"))
        x = jax.ShapeDtypeStruct((1, 1024, 2, 64), "bfloat16", sharding=sharding)
        gradient = jax.grad(lambda xs: lcattn.attention(*xs, backend="pallas").sum())
        assert lower(gradient, (x, x, x)).count("custom_call @mosaic_gpu") >= 3
