"""`dot_product_attention` against `jax.nn`'s."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import draw

import lcattn

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def arguments(seed, dtype, head_dim):
    rng = np.random.default_rng(seed)
    batch, heads, kv_len = (
        int(rng.integers(1, 3)),
        int(rng.choice([2, 4])),
        int(rng.integers(1, 300)),
    )
    q_len = int(rng.choice([1, kv_len, kv_len, rng.integers(1, 300)]))
    arrays = draw(seed, batch, q_len, kv_len, heads, int(rng.integers(1, 3)), head_dim, dtype)

    def shape():
        full = [n if rng.random() < 0.7 else 1 for n in (batch, heads, q_len, kv_len)]
        return full[rng.integers(3) :]

    options = {
        "bias": rng.standard_normal(shape(), np.float32),
        "mask": rng.random(shape()) < 0.7,
        "scale": 0.2,
        "is_causal": True,
        "query_seq_lengths": rng.integers(0, q_len + 1, batch, np.int32),
        "key_value_seq_lengths": rng.integers(0, kv_len + 1, batch, np.int32),
        "local_window_size": [40, (150, 0), (0, 7), (3, 200)][rng.integers(4)],
    }
    options = {name: x for name, x in options.items() if rng.random() < 0.45}
    if q_len == kv_len and "query_seq_lengths" in options and rng.random() < 0.5:
        options["key_value_seq_lengths"] = options["query_seq_lengths"]
    return [x[0] for x in arrays] if batch == 1 and rng.random() < 0.5 else arrays, options


def compare(arrays, options, backend, tolerance, *, of_bias):
    def run(function, arrays, has_keys=True):
        def total(arrays, own):
            out, lse = function(*arrays, **options | own, return_residual=True)
            weights = np.random.default_rng(0).standard_normal(out.shape)
            return (out * weights * jnp.expand_dims(has_keys, -1)).sum(), (out, lse)

        own = {"bias": options["bias"]} if of_bias and "bias" in options else {}
        return jax.jit(jax.grad(total, (0, 1), has_aux=True))(arrays, own)

    theirs, exact = jax.nn.dot_product_attention, [x.astype("float32") for x in arrays]
    has_keys = theirs(*exact, **options, return_residual=True)[1] > -1e30
    want, (want_out, want_lse) = run(theirs, exact, has_keys)
    ours = functools.partial(lcattn.dot_product_attention, implementation=backend)
    got, (out, lse) = run(ours, arrays)
    assert out.dtype == lse.dtype == arrays[0].dtype
    np.testing.assert_allclose(out, want_out * has_keys[..., None], atol=tolerance)
    np.testing.assert_allclose(lse, np.where(has_keys, want_lse, -np.inf), atol=3 * tolerance)
    for actual, expected in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance * max(abs(expected).max(), 20))


@pytest.mark.in_ci("^[34]$")
@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 60))])
def test_a_sweep_of_all_arguments(seed):
    compare(*arguments(seed, "float32", 8), "xla", 2e-5, of_bias=True)


@pytest.mark.timeout(400)
@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_kernels_read_a_bias_and_a_mask(any_kernels):
    rng = np.random.default_rng(0)
    options = {"bias": rng.standard_normal((2, 70, 150), np.float32)}
    options |= {"mask": rng.random((70, 150)) < 0.5, "local_window_size": (30, 100)}
    compare(draw(0, 1, 70, 150, 2, 1, dtype="float16"), options, any_kernels, 4e-3, of_bias=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": np.ones((4, 4))}, "mask has type float32; give bools"),
        ({"bias": np.ones((3, 4))}, r"must broadcast to \[B, H, T, S\], here \[1, 4, 4, 4\]"),
        ({"local_window_size": 1.5}, "local_window_size=1.5"),
        ({"implementation": "triton"}, "triton"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        lcattn.dot_product_attention(*draw(0, 1, 4, 4), **options)
