"""Dense attention and the merge, on both back ends."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_state, causal, draw, spoil_padding
from support import CARD, backend_named

import lcattn
from lcattn.attn.attend import attend
from lcattn.attn.planning.inputs import AttentionInputs
from lcattn.attn.positions.dual_chunk import Positions
from lcattn.attn.reference import reference_attention
from lcattn.pallas_kernels.plan import PagedKV
from lcattn.pallas_kernels.scores import Scoring


def state(*arrays, **options):
    return lcattn.attention(*arrays, return_lse=True, **options)


@pytest.mark.parametrize(
    ("q_len", "kv_len", "heads", "kv_heads", "head_dim", "dtype"),
    [
        (1, 1, 2, 2, 64, "bfloat16"),
        (1, 5001, 28, 4, 128, "bfloat16"),
        (129, 129, 6, 2, 64, "float16"),
        (100, 1000, 7, 1, 128, "bfloat16"),
        (600, 600, 2, 1, 128, "float16"),
    ],
)
def test_dense(backend, q_len, kv_len, heads, kv_heads, head_dim, dtype):
    q, k, v = draw(0, 2, q_len, kv_len, heads, kv_heads, head_dim, dtype)
    assert_state(state(q, k, v, backend=backend), oracle.attend(q, k, v, causal), dtype)


@pytest.mark.parametrize("q_len", [1, 150])
@pytest.mark.parametrize("head_dim", [8, 80, 160, 256])
def test_other_head_sizes(kernels, q_len, head_dim):
    q, k, v = draw(6, 2, q_len, 420, 4, 2, head_dim, "float16")
    chunks = lcattn.DualChunk(200, 30)
    got = state(q, k, v, rope=lcattn.Rope(100), dual_chunk=chunks, backend=kernels)
    assert_state(got, oracle.attend(q, k, v, causal, theta=100, chunks=chunks), "float16")


@pytest.mark.parametrize(("head_dim", "value_dim"), [(96, 64), (16, 40)])
def test_values_with_their_own_head_size(backend, dtype, head_dim, value_dim):
    q, k, _ = draw(7, 2, 50, 300, head_dim=head_dim, dtype=dtype)
    _, _, v = draw(8, 2, 50, 300, head_dim=value_dim, dtype=dtype)
    got = state(q, k, v, rope=lcattn.Rope(100), backend=backend)
    assert_state(got, oracle.attend(q, k, v, causal, theta=100), dtype)
    assert lcattn.attention(q[:, :0], k, v, backend=backend).shape == (2, 0, 4, value_dim)


def test_not_causal_with_more_queries_than_keys(backend, dtype):
    q, k, v = draw(1, 1, 300, 70, dtype=dtype)
    got = state(q, k, v, causal=False, scale=0.3, backend=backend)
    assert_state(got, oracle.attend(q, k, v, lambda i, j: j >= 0, scale=0.3), dtype)


def test_ragged_last_tile_over_nan_padding_is_repeatable(backend, dtype):
    lens = [1, 127, 129, 192, 4092]
    q, k, v = (spoil_padding(x, lens) for x in draw(2, 5, 4096, 4096, 1, 1, dtype=dtype))
    got = state(q, k, v, kv_lens=lens, backend=backend)
    assert_state(got, oracle.attend(q, k, v, causal, q_lens=lens, kv_lens=lens), dtype)
    for _ in range(1 if backend == "xla" else 9):
        np.testing.assert_array_equal(state(q, k, v, kv_lens=lens, backend=backend)[0], got[0])


@pytest.mark.parametrize("q_len", [1, 150])
def test_any_lengths_equal_the_solo_runs(backend, dtype, q_len):
    arrays = draw(3, 32, q_len, 450, 2, 1, dtype=dtype)
    pairs = st.tuples(st.integers(0, q_len), st.integers(0, 450 - q_len))

    @given(st.lists(pairs, min_size=32, max_size=32))
    def check(rows):
        lens = {"q_lens": [t for t, _ in rows], "kv_lens": [t + cached for t, cached in rows]}
        q, k, v = map(spoil_padding, arrays, [lens["q_lens"], lens["kv_lens"], lens["kv_lens"]])
        assert_state(
            state(q, k, v, backend=backend, **lens), oracle.attend(q, k, v, causal, **lens), dtype
        )

    check()


@pytest.mark.parametrize(("q_len", "page_size"), [(1, 256), (200, 256), (200, 32)])
def test_shuffled_pages_at_an_unaligned_offset(backend, dtype, q_len, page_size):
    lens = [1021, 333]
    q, k, v = draw(4, 2, q_len, 1024, dtype=dtype)
    table = np.random.default_rng(0).permutation(2048 // page_size)
    k_pages, v_pages = (
        spoil_padding(x, lens).reshape(-1, page_size, 2, 64)[np.argsort(table)].reshape(-1, 2, 64)
        for x in (k, v)
    )
    step = AttentionInputs(
        q=q,
        q_lens=jnp.full(2, q_len),
        kv=PagedKV(
            k=k_pages,
            v=v_pages,
            page_table=table.reshape(2, -1),
            lens=jnp.array(lens),
            page_size=page_size,
        ),
        positions=Positions(rope=None, dual_chunk=None, head_dim=64, prompt_lens=jnp.array(lens)),
        scoring=Scoring(1 / 8),
        backend=backend_named(backend),
    )
    assert_state(
        jax.jit(attend)(step, lcattn.Dense())[:2],
        oracle.attend(q, k, v, causal, kv_lens=lens),
        dtype,
    )


def test_one_key_after_a_fully_masked_tile(backend, dtype):
    # With a window of one, the last rows of a query tile see nothing in its first key tile.
    q, k, v = draw(5, 1, 400, 655, dtype=dtype)
    out = lcattn.attention(q, k, jnp.full_like(v, 7), lcattn.SlidingWindow(1), backend=backend)
    np.testing.assert_allclose(np.asarray(out, np.float32), 7, rtol=1e-3)


def test_scores_are_kept_in_float32(backend):
    large = jnp.full((1, 2, 1, 64), 30, jnp.float16)
    np.testing.assert_allclose(
        lcattn.attention(large, large, large, backend=backend), 30, rtol=1e-3
    )
    q, k, v = (jnp.zeros((1, n, 1, 64), jnp.bfloat16) for n in (1, 2, 2))
    q, k = q.at[..., :2].set(1), k.at[..., 0].set(1000).at[0, 1, 0, 1].set(1)
    out = lcattn.attention(
        q, k, v.at[0, :, 0, :2].set(jnp.eye(2, dtype=v.dtype)), scale=1, backend=backend
    )
    np.testing.assert_allclose(np.asarray(out[0, 0, 0, :2], np.float32), [0.269, 0.731], atol=4e-3)


def test_memory_is_linear_in_the_length():
    def temporaries(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 64), jnp.float32)
        program = jax.jit(lambda *a: lcattn.attention(*a, backend="xla")).lower(x, x, x)
        return program.compile().memory_analysis().temp_size_in_bytes

    assert temporaries(2**18) < 9 * temporaries(2**15)


def test_the_reference_equals_the_definition():
    q, k, v = draw(6, 2, 9, 20)
    mask = np.random.default_rng(0).random((2, 4, 9, 20)) < 0.1
    assert not mask.any(-1).all()
    assert_state(reference_attention(q, k, v, mask), oracle.attend(q, k, v, mask), "float32")


@pytest.mark.parametrize("parts", [2, 6])
def test_merged_parts_equal_the_whole(backend, dtype, parts):
    q, k, v = draw(7, 1, 77, 60, 3, 1, dtype=dtype)
    owner = np.arange(60) % parts
    outs, lses = zip(
        *(oracle.attend(q, k, v, lambda i, j, n=n: owner == n) for n in range(parts)), strict=True
    )
    got = lcattn.merge_states([jnp.asarray(out, dtype) for out in outs], lses, backend=backend)
    assert_state(got, oracle.attend(q, k, v, lambda i, j: j >= 0), dtype)


@pytest.mark.parametrize("infinity", [-np.inf, np.inf])
def test_empty_states_are_ignored(backend, dtype, infinity):
    out = draw(8, 1, 10, 1, dtype=dtype)[0]
    real = (out, out[..., 0].astype(jnp.float32) * 100)
    empty = (jnp.full_like(out, jnp.nan), jnp.full_like(real[1], infinity))
    nothing = (jnp.zeros_like(out), jnp.full_like(real[1], -jnp.inf))
    for states, want in (((real, empty), real), ((empty, real), real), ((empty, empty), nothing)):
        got = lcattn.merge_states(*zip(*states, strict=True), backend=backend)
        assert (got[0] == want[0]).all() and (got[1] == want[1]).all()


X = np.zeros((1, 4, 2, 64), np.float32)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((X.astype(jnp.bfloat16), X, X), {}, "q is bfloat16, k is float32"),
        (
            (X.astype(jnp.bfloat16), X.astype(jnp.float8_e4m3fn), X),
            {},
            "q is bfloat16, k is float8_e4m3fn",
        ),
        ((X[0], X, X), {}, r"must be \[B, T, H, D\]"),
        ((X, X, X[:, :3]), {}, r"v \[1, 3, 2, 64\]"),
        ((X[:, :, :1], X, X), {}, "multiple of the KV heads"),
        ((X, X, X), {"kv_lens": [5]}, r"kv_lens=\[5\] must lie between 0 and the padded length, 4"),
        ((X, X, X), {"q_lens": [1.5]}, "q_lens must be integers"),
        ((X, X, X), {"scale": float("nan")}, "scale=nan"),
        ((X, X, X), {"backend": "triton"}, "backend='triton'"),
        ((X, X, X), {"pattern": lcattn.Dense}, "an object like lcattn.Dense"),
        ((X, X, X), {"pattern": lcattn.Adaptive(), "causal": False}, "needs causal=True"),
        ((X, X, X), {"dual_chunk": lcattn.DualChunk(8, 2)}, "needs causal=True and rope"),
    ],
)
def test_bad_input_is_refused_before_any_compile(arrays, options, message, compilations):
    with pytest.raises(ValueError, match=message):
        lcattn.attention(*arrays, **options)
    assert not compilations


def test_mismatched_states_are_refused():
    with pytest.raises(ValueError, match="state 1 has out"):
        lcattn.merge_states([X, X], [X[..., 0], X[..., 0].swapaxes(1, 2)])


def test_a_named_back_end_never_falls_back():
    with pytest.raises(NotImplementedError, match="use backend='xla'"):
        lcattn.attention(X, X, X, backend="pallas")
    assert lcattn.choose_backend("bfloat16", 264).name == "xla"


@pytest.mark.gpu
def test_auto_says_when_it_passes_over_the_kernels():
    kernels = "pallas" if CARD.has_wgmma else "pallas-portable"
    assert lcattn.choose_backend("bfloat16", 256).name == kernels
    with pytest.warns(UserWarning, match="head sizes up to 256, not 264"):
        lcattn.attention(*draw(0, 1, 4, 4, head_dim=264, dtype="bfloat16"))


def test_lengths_and_indices_may_be_lists_under_jit():
    x = jnp.asarray(np.random.default_rng(0).normal(size=(2, 8, 1, 16)), "float32")

    def attend(lens, columns):
        pattern = lcattn.Lines(columns, [[0]])
        return lcattn.attention(x, x, x, pattern, kv_lens=lens, backend="xla")

    np.testing.assert_allclose(jax.jit(attend)([8, 3], [[1]]), attend([8, 3], [[1]]), atol=1e-6)


def test_q_lens_alone_warns_of_the_padding():
    x = jnp.ones((1, 8, 1, 16))
    with pytest.warns(UserWarning, match="pass the lengths as kv_lens") as seen:
        lcattn.attention(x, x, x, q_lens=[3], backend="xla")
    assert seen[0].filename == __file__


@pytest.mark.parametrize("kind", ["blocks", "lines"])
def test_indices_that_a_function_closes_over_are_not_sorted_by_the_compiler(kind):
    indices = np.random.default_rng(0).integers(8, size=(1, 8, 4))
    pattern = lcattn.Blocks(indices) if kind == "blocks" else lcattn.Lines(indices[0, :1], [[9]])
    attend = jax.jit(lambda x: lcattn.attention(x, x, x, pattern, backend="xla"))
    assert " sort(" in attend.lower(jnp.ones((1, 1024, 1, 16))).compile().as_text()
