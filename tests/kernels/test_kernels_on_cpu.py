"""The Pallas kernels with no GPU: interpreted with race detection, and lowered for CUDA."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from oracle import assert_state, draw, spoil_padding
from support import backend_named, interpreted, lower
from test_ring_attention import assert_shares_merge

import lcattn
from lcattn.attn.api import whole_inputs
from lcattn.attn.paged.cascade import SharedPrefixes, attend_cascade
from lcattn.pallas_kernels.attention.hopper import attention
from lcattn.pallas_kernels.plan import PagedKV, Probes
from lcattn.pallas_kernels.scores import Scoring

pytestmark = [
    pytest.mark.timeout(180),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="the real kernels run instead"),
]
pallas = functools.partial(lcattn.attention, backend="pallas", return_lse=True)
ROPE, CHUNKS = lcattn.Rope(100), lcattn.DualChunk(64, 16, 100)
COLUMNS, OFFSETS = [[5, 300, 990]], [[400, 777]]


@pytest.fixture(params=["pallas", pytest.param("pallas-portable", marks=pytest.mark.slow)])
def name(request):
    """The portable kernels are interpreted with TMA, since the interpreter has no cp.async."""
    return request.param


@pytest.mark.parametrize(
    ("q_len", "kv_len", "options", "rule", "positions"),
    [
        (120, 600, {}, oracle.causal, {}),
        (
            100,
            200,
            {"rope": ROPE, "dual_chunk": CHUNKS},
            oracle.causal,
            {"theta": 100, "chunks": CHUNKS},
        ),
        (
            70,
            300,
            {"rope": ROPE, "pattern": lcattn.SlidingWindow(50, 3)},
            oracle.first_and_last(3, 50),
            {"theta": 100, "window": (50, 3)},
        ),
        (
            100,
            1000,
            {"pattern": lcattn.Lines(COLUMNS, OFFSETS)},
            oracle.lines_mask(COLUMNS, OFFSETS, 100, 1000)[None],
            {},
        ),
        (
            64,
            300,
            {"pattern": lcattn.Blocks([[[0, 2]]], 64)},
            lambda i, j: np.isin(j // 64, [0, 2]),
            {},
        ),
    ],
    ids=["dense", "dual chunk", "sinks", "lines", "blocks"],
)
def test_interpreted_prefill(name, q_len, kv_len, options, rule, positions):
    q, k, v = draw(0, 1, q_len, kv_len, 1, 1, dtype="float16")
    with interpreted():
        got = jax.block_until_ready(pallas(q, k, v, **options, backend=name))
    assert_state(got, oracle.attend(q, k, v, rule, **positions), "float16")


@pytest.mark.parametrize(("q_len", "heads"), [(1, 3), (20, 1)], ids=["decode", "prefill"])
def test_interpreted_ragged_batch(name, q_len, heads):
    lens = {"q_lens": [q_len, 1, 0], "kv_lens": [400, 133, 0]}
    q, k, v = draw(1, 3, q_len, 400, heads, 1, 128, "bfloat16")
    q, k, v = map(spoil_padding, (q, k, v), [lens["q_lens"], lens["kv_lens"], lens["kv_lens"]])
    with interpreted():
        got = jax.block_until_ready(pallas(q, k, v, **lens, backend=name))
    assert_state(got, oracle.attend(q, k, v, oracle.causal, **lens), "bfloat16")


@pytest.mark.parametrize(
    ("q_len", "head_dim", "pattern"),
    [
        (1, 80, None),
        pytest.param(1, 256, None, marks=pytest.mark.slow),
        pytest.param(100, 160, None, marks=pytest.mark.slow),
        pytest.param(100, 256, lcattn.Lines([[5]], [[0]]), marks=pytest.mark.slow),
    ],
    ids=["decode 80", "decode 256", "prefill 160", "lines 256"],
)
def test_interpreted_head_sizes(name, q_len, head_dim, pattern):
    q, k, v = draw(6, 1, q_len, 300, 1, 1, head_dim, "float16")
    rule = oracle.causal if pattern is None else oracle.lines_mask([[5]], [[0]], q_len, 300)[None]
    with interpreted():
        got = jax.block_until_ready(pallas(q, k, v, pattern, rope=ROPE, backend=name))
    assert_state(got, oracle.attend(q, k, v, rule, theta=100), "float16")


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(("q_len", "lines"), [(1, False), (100, False), (100, True)])
def test_interpreted_stripes(name, q_len, lines):
    with interpreted():
        assert_shares_merge(q_len, lines, name, heads=1)


def test_interpreted_block_that_serves_several_heads(monkeypatch):
    monkeypatch.setattr(attention, "_ENOUGH_BLOCKS", 1)
    lens = {"q_lens": [120, 0], "kv_lens": [150, 0]}
    q, k, v = draw(5, 2, 120, 150, 2, 1, dtype="float16")
    with interpreted():
        got = jax.block_until_ready(pallas(q, k, v, rope=ROPE, dual_chunk=CHUNKS, **lens))
    want = oracle.attend(q, k, v, oracle.causal, theta=100, chunks=CHUNKS, **lens)
    assert_state(got, want, "float16")


def test_interpreted_decode_gives_every_head_the_same_window():
    q, k, v = draw(4, 1, 1, 40, 3, 1, dtype="float16")
    with interpreted():
        got = jax.block_until_ready(pallas(q, k, v, lcattn.SlidingWindow(8, 2), rope=ROPE))
    want = oracle.attend(q, k, v, oracle.first_and_last(2, 8), theta=100, window=(8, 2))
    assert_state(got, want, "float16")


@pytest.mark.parametrize(
    "members", [2, pytest.param(16, marks=pytest.mark.slow)], ids=["one warpgroup", "two"]
)
def test_interpreted_decode_over_a_shared_prefix(name, members):
    q, k, v = draw(3, 2, 1, 512, 7, 1, dtype="float16")
    k, v = (x.at[1, :256].set(x[0, :256]) for x in (k, v))
    lens = jnp.array([300, 512])
    options = {"rope": ROPE, "dual_chunk": None, "causal": True, "scale": 1 / 8}
    step = whole_inputs(
        q, k, v, jnp.array([1, 1]), lens, None, **options, backend=backend_named(name)
    )
    shared = SharedPrefixes(
        members=jnp.zeros((1, members), int).at[0, -1].set(1),
        lens=jnp.array([256]),
        places=jnp.array([0, members - 1]),
        busy_groups=66,
    )
    with interpreted():
        got = jax.block_until_ready(jax.jit(attend_cascade)(step, shared))
    want = oracle.attend(q, k, v, oracle.causal, kv_lens=[300, 512], theta=100)
    assert_state(got[:2], want, "float16")


def test_interpreted_merge(name):
    outs = [draw(seed, 1, 35, 1, 2, dtype="float16")[0] for seed in range(5)]
    lses = np.random.default_rng(0).normal(size=(5, 1, 35, 2)).astype(np.float32)
    weights, lse = oracle.softmax(np.moveaxis(lses, 0, -1), True)
    want = (np.einsum("...n,n...d->...d", weights, np.array(outs, np.float64)), lse)
    with interpreted():
        empty = (jnp.full_like(outs[0], jnp.nan), np.full_like(lses[0], np.inf))
        got = jax.block_until_ready(
            lcattn.merge_states([*outs, empty[0]], [*lses, empty[1]], backend=name)
        )
    assert_state(got, want, "float16")


@pytest.mark.parametrize(
    ("name", "head_dim"),
    [
        ("xla", 64),
        ("pallas", 64),
        pytest.param("pallas-portable", 64, marks=pytest.mark.slow),
        pytest.param("pallas-portable", 256, marks=pytest.mark.slow),
    ],
)
def test_probe_sums_equal_their_definition(name, head_dim):
    module = backend_named(name)
    q, k, v = draw(2, 1, 64, 384, 2, 2, head_dim, "float16")
    i = np.arange(320, 384)
    probe = Probes(
        q=q[None],
        lo=jnp.zeros((1, 1, 64), jnp.int32),
        hi=jnp.asarray(i + 1)[None, None],
        scoring=Scoring(0.5),
    )
    kv = PagedKV.from_dense(k, v, jnp.array([384]))
    scores = oracle.logits(np.asarray(q[0], float), np.asarray(k[0], float), i) * 0.5
    weights, lse = oracle.softmax(scores, oracle.causal(i[:, None], np.arange(384)))
    with contextlib.nullcontext() if name == "xla" else interpreted():
        by_block = np.asarray(module.block_lse(probe, kv))[0].swapaxes(1, 2)
        columns, diagonals = map(
            np.asarray, module.line_sums(probe, kv, jnp.asarray(lse, "float32")[None])
        )
    np.testing.assert_allclose(
        np.exp(by_block - lse[..., None]), weights.reshape(2, 64, 3, 128).sum(-1), atol=1e-4
    )
    np.testing.assert_allclose(columns[0], weights.sum(1), atol=1e-4)
    np.testing.assert_allclose(
        diagonals[0].T, [np.trace(weights, j - 63, 1, 2) for j in range(384)], atol=1e-4
    )


@pytest.mark.parametrize(
    ("q_len", "head_dim", "dtype", "options", "kernels"),
    [
        (2**20, 128, "bfloat16", {}, 1),
        (509, 64, "float16", {"pattern": lcattn.SlidingWindow(64, 4), "rope": ROPE}, 1),
        (1, 128, "bfloat16", {"rope": ROPE, "dual_chunk": CHUNKS}, 2),
        (1, 64, "float16", {}, 2),
        (
            4096,
            128,
            "bfloat16",
            {"pattern": lcattn.VerticalSlash(), "rope": ROPE, "dual_chunk": CHUNKS},
            3,
        ),
        (4096, 64, "bfloat16", {"pattern": lcattn.Adaptive()}, 3),
        (4096, 128, "float16", {"pattern": lcattn.BlockSparse(block_size=64)}, 1),
    ],
)
def test_attention_lowers_for_cuda(name, q_len, head_dim, dtype, options, kernels):
    q = jax.ShapeDtypeStruct((1, q_len, 28, head_dim), dtype)
    k = jax.ShapeDtypeStruct((1, max(q_len, 8191), 4, head_dim), dtype)
    assert (
        lower(functools.partial(pallas, **options, backend=name), q, k, k).count(
            "custom_call @mosaic_gpu"
        )
        == kernels
    )


def test_every_grid_is_within_cudas_limits(monkeypatch):
    grids, kernel = [], plgpu.kernel
    monkeypatch.setattr(plgpu, "kernel", lambda f, **x: grids.append(x["grid"]) or kernel(f, **x))
    long, wide = (jax.ShapeDtypeStruct((*x, 2, 64), "bfloat16") for x in ((1, 2**23), (2**16, 16)))
    jax.eval_shape(functools.partial(pallas, pattern=lcattn.VerticalSlash()), long, long, long)
    assert len(grids) == 3 and all(max(grid[:-1]) < 2**16 <= grid[-1] for grid in grids)
    with pytest.raises(NotImplementedError, match=r"65,536 sequences .* split the call"):
        jax.eval_shape(pallas, wide, wide, wide)
    mask = functools.partial(
        lcattn.attention_mask, pattern=lcattn.VerticalSlash(), backend="pallas"
    )
    with pytest.raises(NotImplementedError, match=r"65,536 sequences .* split the call"):
        jax.eval_shape(mask, wide, wide)


@pytest.mark.parametrize(("states", "head_dim"), [(2, 128), (7, 64)])
def test_merge_lowers_for_cuda(name, states, head_dim):
    outs = [jax.ShapeDtypeStruct((613, 3, head_dim), jnp.bfloat16)] * states
    lses = [jax.ShapeDtypeStruct((613, 3), jnp.float32)] * states
    assert "@mosaic_gpu" in lower(functools.partial(lcattn.merge_states, backend=name), outs, lses)
