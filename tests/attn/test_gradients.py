"""`jax.grad` through attention, against autodiff of the quadratic formula and differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import draw, gradients, quadratic, spoil_padding

import lcattn

PATTERNS = [
    lcattn.Dense(),
    lcattn.SlidingWindow(100, 4),
    lcattn.AShape(20, 90),
    pytest.param(lcattn.Lines([[3, 40, 200]] * 4, [[400]] * 4), marks=pytest.mark.slow),
    lcattn.Blocks([[[0, 2], [-1, -1]]] * 4),
    pytest.param(lcattn.VerticalSlash(40, 50), marks=pytest.mark.slow),
    pytest.param(lcattn.BlockSparse(3, 64), marks=pytest.mark.slow),
    pytest.param(lcattn.Adaptive(0.5, 1e-9), marks=pytest.mark.slow),
]


@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
def test_every_pattern(pattern, backend, dtype):
    arrays = draw(0, 1, 200, 900, dtype=dtype)
    mask = oracle.mask_of(pattern, *arrays[:2])
    ours = functools.partial(lcattn.attention, pattern=pattern, return_lse=True, backend=backend)
    want = gradients(
        functools.partial(quadratic, mask=mask), *(x.astype("float32") for x in arrays)
    )
    for got, expected in zip(gradients(ours, *arrays), want, strict=True):
        tolerance = 2 * oracle.TOLERANCE[dtype] * np.abs(expected).max()
        np.testing.assert_allclose(np.float32(got), expected, atol=tolerance)


@pytest.mark.parametrize("pattern", PATTERNS[:2] + PATTERNS[3:4], ids=str)
def test_dual_chunk_against_differences_in_float64(pattern):
    arrays, chunks = draw(1, 1, 150, 700, head_dim=16), lcattn.DualChunk(128, 28, 300)
    options = {"rope": lcattn.Rope(100), "dual_chunk": chunks, "backend": "xla"}
    mask = oracle.mask_of(pattern, *arrays[:2])
    got = gradients(lambda *xs: lcattn.attention(*xs, pattern, return_lse=True, **options), *arrays)
    window = (100, 4) if isinstance(pattern, lcattn.SlidingWindow) else None

    def exact(n, change):
        moved = [np.float64(x) + (change if m == n else 0) for m, x in enumerate(arrays)]
        rng = np.random.default_rng(0)
        state = oracle.attend(*moved, mask, theta=100, chunks=chunks, window=window)
        return sum((x * rng.standard_normal(x.shape)).sum() for x in state)

    for n, gradient in enumerate(got):
        direction = 1e-5 * np.random.default_rng(n + 1).standard_normal(gradient.shape)
        slope = (exact(n, direction) - exact(n, -direction)) / 2
        assert (np.float64(gradient) * direction).sum() == pytest.approx(slope, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", [lcattn.Dense(), lcattn.VerticalSlash()], ids=str)
def test_padding_and_empty_rows_give_zeros(pattern):
    lens = [130, 0, 7]
    arrays = [spoil_padding(x, lens) for x in draw(2, 3, 130, 130)]
    options = {"kv_lens": lens, "rope": lcattn.Rope(), "return_lse": True, "backend": "xla"}
    found = gradients(lambda *xs: lcattn.attention(*xs, pattern, **options), *arrays)
    for x, gradient in zip(arrays, found, strict=True):
        assert np.isfinite(gradient).all() and gradient[0].any()
        assert not gradient[np.isnan(x)].any()


def test_merged_halves_have_the_gradient_of_the_whole(backend, dtype):
    attend = functools.partial(lcattn.attention, causal=False, return_lse=True, backend=backend)

    def in_parts(q, k, v):
        states = [attend(q, k[:, part], v[:, part]) for part in (slice(70), slice(70, None))]
        states.append((jnp.full_like(q, jnp.nan), jnp.full(q.shape[:-1], -jnp.inf)))
        return lcattn.merge_states(*zip(*states, strict=True), backend=backend)

    arrays = draw(3, 1, 40, 200, dtype=dtype)
    whole = functools.partial(quadratic, mask=np.ones((1, 1, 40, 200), bool))
    want = gradients(whole, *(x.astype("float32") for x in arrays))
    for got, expected in zip(gradients(in_parts, *arrays), want, strict=True):
        np.testing.assert_allclose(np.float32(got), expected, atol=3 * oracle.TOLERANCE[dtype])


def test_the_backward_pass_takes_linear_memory():
    def temporaries(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 64), jnp.float32)
        gradient = jax.grad(lambda xs: lcattn.attention(*xs, backend="xla").sum())
        return jax.jit(gradient).lower((x, x, x)).compile().memory_analysis().temp_size_in_bytes

    # One head's scores would take 16 GiB at the greater length.
    assert temporaries(2**16) < 4.2 * temporaries(2**14) < 2**30


@pytest.mark.parametrize("size", [3_000, 100_000])
def test_very_large_scores(backend, size):
    """Each query's weights add to 1, so each column of v's gradient adds to the queries' number."""
    dtype = "float32" if backend == "xla" else "bfloat16"
    q, k, v = jnp.asarray(np.random.default_rng(0).normal(size=(3, 1, 40, 1, 128)), dtype)

    def total(arrays):
        return lcattn.attention(*arrays, backend=backend).astype("float32").sum()

    value, grads = jax.value_and_grad(total)((q * size, k * size, v))
    assert all(jnp.isfinite(x).all() for x in (value, *grads))
    np.testing.assert_allclose(np.float32(grads[2]).sum(1), 40, rtol=1e-5)
