"""Sparse patterns, on both back ends."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_state, causal, draw, spoil_padding
from support import backend_named

import lcattn
from lcattn.attn.api import whole_inputs
from lcattn.attn.patterns import probes
from lcattn.attn.planning import ranking
from lcattn.pallas_kernels.plan import count_below

MIXED = lcattn.PatternSet(
    [
        {
            "0": ["stream_llm", 5, 70, 1],
            "1": ["vertical_and_slash", 40, 102, 1],
            "2": ["block_sparse", 1, 1, 1],
            "3": ["stream_llm", 0, 9, 1],
        }
    ]
)[0]
top_mask = jax.jit(ranking.top_mask, static_argnums=3)
true_indices = jax.jit(ranking.true_indices, static_argnums=1)


def run(q, k, v, pattern, **options):
    """The result and the reported mask, from one compiled program."""
    lens = {name: np.array(options.pop(name)) for name in ("q_lens", "kv_lens") if name in options}
    return _run(q, k, v, pattern, lens, **options)


@jax.jit(static_argnames=("backend", "scale"))
def _run(q, k, v, pattern, lens, **options):
    options |= lens
    return lcattn.attention(q, k, v, pattern, return_lse=True, **options), lcattn.attention_mask(
        q, k, pattern, **options
    )


def test_a_shape_is_exact(backend, dtype):
    q, k, v = draw(0, 1, 500, 777, dtype=dtype)
    got, mask = run(q, k, v, lcattn.AShape(200, 130), backend=backend)
    rule = oracle.first_and_last(200, 130)
    assert (mask == rule(np.arange(277, 777)[:, None], np.arange(777))).all()
    assert_state(got, oracle.attend(q, k, v, rule), dtype)


@pytest.mark.parametrize("size", [64, 128])
def test_any_block_lists(backend, dtype, size):
    q, k, v = draw(1, 1, 300, 700, 2, 1, dtype=dtype)
    i, j = np.arange(400, 700)[:, None], np.arange(700)

    @given(st.integers(0, 2**32))
    def check(seed):
        # Unsorted, repeated, padded, in the future and past the end.
        indices = np.random.default_rng(seed).integers(-1, 900 // size, (2, -(-300 // size), 4))
        want = (indices[:, np.arange(300) // size, :, None] == j // size).any(2) & causal(i, j)
        got, mask = run(q, k, v, lcattn.Blocks(indices, size), backend=backend)
        assert (mask == want).all()
        assert_state(got, oracle.attend(q, k, v, want[None]), dtype)

    check()


@pytest.mark.parametrize(("q_len", "num_columns"), [(100, 3), (290, 400)])
def test_any_lines(backend, dtype, q_len, num_columns):
    q, k, v = draw(2, 1, q_len, 1500, 2, 1, dtype=dtype)

    @given(st.integers(0, 2**32), st.integers(q_len, 1500))
    def check(seed, kv_len):
        rng = np.random.default_rng(seed)
        columns, offsets = rng.integers(-1, 1600, (2, num_columns)), rng.integers(-1, 1600, (2, 3))
        keys, values = spoil_padding(k, [kv_len]), spoil_padding(v, [kv_len])
        got, mask = run(
            q, keys, values, lcattn.Lines(columns, offsets), kv_lens=[kv_len], backend=backend
        )
        want = oracle.lines_mask(columns, offsets, q_len, kv_len)
        np.testing.assert_array_equal(mask[0], np.pad(want, [(0, 0), (0, 0), (0, 1500 - kv_len)]))
        assert_state(got, oracle.attend(q, k, v, want[None], kv_lens=[kv_len]), dtype)

    check()


@pytest.mark.parametrize(
    "pattern",
    [
        lcattn.AShape(2000, 2000),
        lcattn.Lines([range(1000)] * 4, [[]] * 4),
        lcattn.Blocks([[range(8)]] * 4),
        lcattn.VerticalSlash(5000, 5000),
        lcattn.BlockSparse(99, 64),
        lcattn.Adaptive(recall=1),
    ],
    ids=str,
)
def test_everything_selected_equals_dense(backend, dtype, pattern):
    q, k, v = draw(3, 1, 100, 1000, dtype=dtype)
    got = lcattn.attention(q, k, v, pattern, return_lse=True, backend=backend)
    assert_state(got, oracle.attend(q, k, v, causal), dtype)


@pytest.mark.parametrize(
    "pattern",
    [
        lcattn.VerticalSlash([30, 40, 300, 31], [50, 101, 102, 100]),
        lcattn.BlockSparse(4),
        lcattn.Adaptive(0.5),
        pytest.param(MIXED, marks=pytest.mark.slow),
    ],
    ids=lambda pattern: type(pattern).__name__,
)
def test_estimated_patterns_match_their_mask_and_ignore_padding(backend, dtype, pattern):
    lens = {"q_lens": [5, 49, 130, 270], "kv_lens": [5, 49, 130, 1400]}
    clean = draw(4, 4, 270, 1400, dtype=dtype)
    q, k, v = map(spoil_padding, clean, [lens["q_lens"], lens["kv_lens"], lens["kv_lens"]])
    chunks = lcattn.DualChunk(400, 70)
    options = {"rope": lcattn.Rope(1e3), "dual_chunk": chunks, "backend": backend}
    got, mask = run(q, k, v, pattern, **lens, **options)
    assert_state(got, oracle.attend(q, k, v, mask, theta=1e3, chunks=chunks, **lens), dtype)
    i, j = np.arange(1130, 1400)[:, None], np.arange(1400)
    assert mask[3][:, i == j].all() and not mask[3][:, i < j].any() and not mask[3][:, i >= j].all()

    # Other padding, and other neighbours, change nothing.
    reordered = {name: values[::-1] for name, values in lens.items()}
    _, again = run(*(x[::-1] for x in clean), pattern, **reordered, **options)
    np.testing.assert_array_equal(again[::-1], mask)


def planted(length, column, offset):
    """Head 0 attends `column`, and head 1 the key `offset` tokens back."""
    q, k, v = (np.array(x) for x in draw(5, 1, length, length, 2, 2))
    q[0, :, 0], q[0, offset:, 1] = 3 * k[0, column, 0], 3 * k[0, :-offset, 1]
    return q, k, v


def test_planted_lines_are_found_at_each_step(backend, dtype):
    q, k, _ = (jnp.asarray(x, dtype) for x in planted(3000, column=411, offset=1234))
    for end in (1800, 2403, 3000):
        mask = lcattn.attention_mask(
            q[:, end - 300 : end], k, lcattn.VerticalSlash(31, 101), kv_lens=[end], backend=backend
        )
        rows = np.arange(300)
        assert mask[0, 0, :, 411].all() and mask[0, 1, rows, rows + end - 300 - 1234].all()
        assert mask[..., :end].mean() < 0.5


@pytest.mark.parametrize("pattern", [lcattn.BlockSparse(3, 64), lcattn.Adaptive(0.9)], ids=str)
def test_planted_blocks_are_found_at_each_step(backend, dtype, pattern):
    q, k, _ = (np.array(x) for x in draw(6, 1, 256, 2048, 1, 1))
    q[0, :128, 0, 0] = k[0, 384:448, 0, 0] = q[0, 128:, 0, 1] = k[0, 1024:1088, 0, 1] = 12
    q, k = jnp.asarray(q, dtype), jnp.asarray(k, dtype)
    for end in (1536, 2048):
        mask = np.asarray(lcattn.attention_mask(q, k, pattern, kv_lens=[end], backend=backend))[
            0, 0
        ]
        assert mask[:128, 384:448].all() and mask[128:, 1024:1088].all() and mask[:, :64].all()
        assert mask.sum(1).max() <= 3 * 128


def test_estimation_under_dual_chunk_uses_its_own_positions(backend, dtype):
    # Every query and key is the same vector, so scores depend on position alone. In far chunks they
    # then form diagonals, which the capped positions of attention itself would turn into columns.
    chunks, length = lcattn.DualChunk(1100, 100), 4900
    q = k = np.ones((1, length, 1, 64))
    q = oracle.rotate(q[0], np.full(length, -1500), 1e4)[None, -64:]
    i = np.arange(length - 64, length)
    scores = oracle.logits(q[0], k[0], i, theta=1e4, chunks=chunks, probing=True)[0]
    weights, _ = oracle.softmax(scores, causal(i[:, None], np.arange(length)))
    by_offset = [np.trace(weights, length - 64 - s) for s in range(length)]
    offsets = [*range(100), *np.argsort(by_offset)[-4:]]
    assert min(offsets[100:]) > 1000
    mask = lcattn.attention_mask(
        *(jnp.asarray(x, dtype) for x in (q, k)),
        lcattn.VerticalSlash(30, 104),
        rope=lcattn.Rope(1e4),
        dual_chunk=chunks,
        scale=1,
        backend=backend,
    )
    np.testing.assert_array_equal(mask[0], oracle.lines_mask([range(30)], [offsets], 64, length))


def test_line_scores_equal_their_definition(backend, dtype):
    # On a GPU this is long enough for several thread blocks to share each multiprocessor.
    length = 700 if backend == "xla" else 20_000
    q_lens, kv_lens = np.array([64, 9]), np.array([length, length // 3])
    q, k, v = draw(10, 2, 64, length, 14, 2, 128, dtype)
    options = {"rope": None, "dual_chunk": None, "causal": True, "scale": 0.3}
    options["backend"] = backend_named(backend)
    step = whole_inputs(q, spoil_padding(k, kv_lens), v, q_lens, kv_lens, None, **options)
    columns, offsets = map(np.asarray, jax.jit(probes.line_scores)(step))
    for row, (q_len, kv_len) in enumerate(zip(q_lens, kv_lens, strict=True)):
        i, j = np.arange(kv_len - q_len, kv_len), np.arange(kv_len)
        pair = np.asarray(q[row, :q_len], float), np.asarray(k[row, :kv_len], float)
        weights, _ = oracle.softmax(oracle.logits(*pair, i) * 0.3, causal(i[:, None], j))
        by_offset = [np.bincount(abs(i[:, None] - j).ravel(), w.ravel()) for w in weights]
        np.testing.assert_allclose(columns[row, :, :kv_len], weights.sum(1), rtol=1e-3)
        np.testing.assert_allclose(offsets[row, :, :kv_len], by_offset, rtol=1e-3)


def test_the_estimator_keeps_scores_in_float32(backend):
    # In bfloat16, 1000 and 1001 are one number, and the two columns would tie.
    q, k = (jnp.zeros((1, n, 1, 64), jnp.bfloat16) for n in (64, 1200))
    k = k.at[0, [300, 600], 0, 0].set(1000).at[0, 600, 0, 1].set(1)
    mask = lcattn.attention_mask(
        q.at[..., :2].set(1), k, lcattn.VerticalSlash(31, 50), scale=1, backend=backend
    )
    assert mask[0, 0, :, 600].all() and not mask[0, 0, :, 300].any()


def test_max_density_bounds_structureless_attention(backend, dtype):
    q, k, _ = draw(7, 1, 4096, 4096, 1, 1, dtype=dtype)
    density = lcattn.attention_mask(q, k, lcattn.Adaptive(0.99, 0.25), backend=backend).sum() / (
        4096 * 4097 / 2
    )
    assert 0.15 < density <= 0.25


def test_traced_indices_out_of_range_select_nothing(backend, dtype):
    q, k, v = draw(8, 1, 100, 500, 1, 1, dtype=dtype)
    wild = jnp.array([[-(2**31), -7, 2**31 - 1, 2**30, 2]])
    got = jax.jit(
        lambda x: lcattn.attention(
            q, k, v, lcattn.Blocks(x[None]), return_lse=True, backend=backend
        )
    )(wild)
    assert_state(got, oracle.attend(q, k, v, lambda i, j: j // 128 == 2), dtype)


@pytest.mark.parametrize("max_budget", [7, 40, 1600], ids=["wide groups", "narrow", "none"])
@given(st.integers(0, 2**32), st.integers(0, 1501), st.sampled_from(["spread", "runs", "ties"]))
def test_ranking_equals_a_sort(max_budget, seed, length, kind):
    rng = np.random.default_rng(seed)
    scores = np.exp(rng.uniform(-60, 10, (3, 1501))).astype(np.float32)
    if kind == "runs":  # The best entries crowd into a few groups.
        scores = np.roll(np.sort(scores), seed, axis=1)
    if kind == "ties":  # Equal floats, and neighbours that differ in the last bit alone.
        scores = (0x3F800000 + rng.integers(300, size=scores.shape)).astype("u4").view("f4")
    budgets = np.array([0, rng.integers(max_budget), max_budget])
    masks = top_mask(scores, np.arange(1501) < length, budgets, max_budget)
    for row, budget, indices in zip(scores, budgets, true_indices(masks, max_budget), strict=True):
        best_left_out = np.sort(row[:length])[::-1][budget:].max(initial=-1)
        want = np.flatnonzero(row[:length] > best_left_out).tolist()
        assert indices.tolist() == want + [2**30] * (max_budget - len(want))
    assert (masks.sum(1) <= budgets).all()


@pytest.mark.parametrize("length", [1, 15, 16, 17, 256, 4097])
def test_counting_below_equals_a_binary_search(length):
    ascending = np.sort(np.random.default_rng(length).integers(-length, length, (2, length)))
    ascending[1, length // 2 :] = 2**30
    bounds = np.r_[-length - 1 : length + 2, 2**30, 2**30 + 1]
    got = jax.jit(count_below)(ascending, bounds)
    np.testing.assert_array_equal(got, [np.searchsorted(row, bounds) for row in ascending])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lcattn.SlidingWindow(0), "window=0 must be 1 or more"),
        (lambda: lcattn.VerticalSlash(1.5), "verticals=1.5 must be a whole number"),
        (lambda: lcattn.BlockSparse(block_size=32), "block_size=32 must be 64 or 128"),
        (lambda: lcattn.Adaptive(recall=95), "recall=95 .* at most 1"),
        (lambda: lcattn.Lines([[-2]], [[0]]), "columns holds -2"),
        (lambda: lcattn.Lines([1], [[0]]), r"columns must be integers \[H, n\]"),
        (lambda: lcattn.DualChunk(8, 8), "local_size=8 must be less than chunk_size=8"),
        (
            lambda: lcattn.attention(*draw(0, 1, 4, 4), lcattn.Lines([[1]], [[0]])),
            "1 heads given, but there are 4",
        ),
        (
            lambda: lcattn.attention(*draw(0, 1, 200, 200), lcattn.Blocks([[[0]]] * 4)),
            "200 queries make 2 blocks",
        ),
    ],
)
def test_bad_patterns_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    "pattern",
    [lcattn.SlidingWindow(9), lcattn.AShape(3, 200), lcattn.Lines([[5]] * 14, [[400]] * 14)],
    ids=str,
)
def test_a_single_query_with_many_heads_to_a_kv_head(backend, dtype, pattern):
    q, k, v = draw(9, 2, 1, 700, 14, 2, dtype=dtype)
    rule = {
        lcattn.SlidingWindow: oracle.first_and_last(0, 9),
        lcattn.AShape: oracle.first_and_last(3, 200),
        lcattn.Lines: np.stack([oracle.lines_mask([[5]] * 14, [[400]] * 14, 1, 700)] * 2),
    }[type(pattern)]
    got = lcattn.attention(q, k, v, pattern, return_lse=True, backend=backend)
    assert_state(got, oracle.attend(q, k, v, rule), dtype)
