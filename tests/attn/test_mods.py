"""`score_mod`, `mask_mod`, sink logits and the soft cap, against their definitions in float64."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import assert_state, draw, loss
from support import backend_named, lower, needs_devices

import lcattn
from lcattn.attn.api import whole_inputs
from lcattn.attn.attend import attend
from lcattn.attn.mods import bounds, planning
from lcattn.attn.mods.options import ScoreOptions

pytestmark = pytest.mark.timeout(400)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
HEADS, LONGEST = 2, 512
RNG = np.random.default_rng(0)
ARRAYS = {
    "slopes": np.float32([0.05, 0.01]),
    "sinks": np.float32([2.0, -0.5]),
    "by_key": RNG.standard_normal((HEADS, LONGEST), np.float32),
    "by_query": RNG.uniform(0.5, 1.5, LONGEST).astype(np.float32),
    "by_distance": RNG.standard_normal(2 * LONGEST, np.float32),
}
DOCUMENTS = np.repeat(np.int32([0, 1, 2, 3]), [40, 100, 200, 172])
SCORE_MODS = {
    "alibi": lambda x: lambda s, b, h, i, j: s - x["slopes"][h] * abs(i - j),
    "tables": lambda x: (
        lambda s, b, h, i, j: jnp.tanh(s) * x["by_query"][i] + x["by_key"][h, j] + b
    ),
    "relative": lambda x: lambda s, b, h, i, j: s + x["by_distance"][i - j + LONGEST],
}
MASK_MODS = {
    "prefix": lambda b, h, i, j: (j <= i) | (j < 70 + 90 * b),
    "documents": lambda b, h, i, j: jnp.asarray(DOCUMENTS)[i] == jnp.asarray(DOCUMENTS)[j],
    "strided": lambda b, h, i, j: ((i - j) % (3 + h) == 0) & (i % 7 != 3),
}


def options_of(names, arrays):
    options = {"causal": "prefix" not in names, "soft_cap": 1.5 if "cap" in names else None}
    options["sink_logits"] = arrays["sinks"] if "sinks" in names else None
    options["score_mod"] = next((SCORE_MODS[x](arrays) for x in names if x in SCORE_MODS), None)
    return options | {"mask_mod": next((MASK_MODS[x] for x in names if x in MASK_MODS), None)}


def definition(q, k, v, arrays, *, names, pattern):
    options = options_of(names, arrays)
    b, h, i, j = jnp.ogrid[: len(q), :HEADS, k.shape[1] - q.shape[1] : k.shape[1], : k.shape[1]]
    shapes = (np.zeros(x.shape) for x in (q, k))
    mask = oracle.mask_of(pattern, *shapes, causal=options["causal"])
    k, v = (x.repeat(HEADS // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bthd,bshd->bhts", q, k) * q.shape[3] ** -0.5
    if cap := options["soft_cap"]:
        scores = cap * jnp.tanh(scores / cap)
    if options["score_mod"]:
        scores = options["score_mod"](scores, b, h, i, j)
    if options["mask_mod"]:
        mask = mask & options["mask_mod"](b, h, i, j)
    weights, has_keys = jnp.where(mask, jnp.exp(scores), 0), mask.any(-1)
    total = weights.sum(-1) + (jnp.exp(arrays["sinks"])[:, None] if "sinks" in names else 0)
    total = jnp.where(has_keys, total, 1)
    out = jnp.einsum("bhts,bshd->bthd", weights / total[..., None], v)
    return out, jnp.where(has_keys, jnp.log(total), -jnp.inf).swapaxes(1, 2)


def check(names, qkv, backend, pattern=None, *, learned=(), backward=True):
    """`learned` names the closed-over arrays whose gradients are asked for."""

    def ours(q, k, v, arrays):
        options = options_of(names, arrays)
        return lcattn.attention(q, k, v, pattern, return_lse=True, backend=backend, **options)

    def run(function, qkv, convert):
        def with_state(qkv, own):
            state = function(*qkv, jax.tree.map(convert, ARRAYS) | own)
            return loss(*state), state

        inputs = (qkv, {name: convert(ARRAYS[name]) for name in learned})
        if not backward:
            return jax.device_get(((), with_state(*inputs)[1]))
        return jax.device_get(jax.jit(jax.grad(with_state, (0, 1), has_aux=True))(*inputs))

    with jax.enable_x64(), jax.set_mesh(None):
        exact = functools.partial(definition, names=names, pattern=pattern)
        wide = functools.partial(jnp.asarray, dtype=jnp.float64)
        want, state = run(exact, [wide(np.float64(x)) for x in qkv], wide)
    got, found = run(ours, qkv, jnp.asarray)
    assert_state(found, state, qkv[0].dtype)
    tolerance = 2 * oracle.TOLERANCE[qkv[0].dtype.name]
    for actual, expected in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        np.testing.assert_allclose(
            np.float64(actual), expected, atol=tolerance * abs(expected).max()
        )


@pytest.mark.in_ci("xla|pallas-alibi")
@pytest.mark.parametrize(
    "names",
    [
        slow("alibi documents"),
        slow("cap tables prefix sinks"),
        slow("strided sinks"),
    ],
)
def test_outputs_and_gradients(anywhere, names):
    batch = 2 if "prefix" in names else 1
    with warnings.catch_warnings(action="error"):
        qkv = draw(0, batch, 140, 270, HEADS, 1, dtype="float16")
        check(names.split(), qkv, anywhere, learned=["sinks"] * ("sinks" in names))


def test_gradients_reach_the_arrays_of_a_function():
    qkv, names = draw(1, 2, 70, 150, HEADS, 2, 8), ["cap", "tables", "documents", "sinks"]
    check(names, qkv, "xla", learned=["by_key", "by_query", "sinks"])


@pytest.mark.in_ci("pallas-(decode|columns)")
@pytest.mark.parametrize(
    ("q_len", "pattern"),
    [slow(1, None), slow(20, lcattn.Lines([[3, 160]] * 2, [[]] * 2))],
    ids=["decode", "columns"],
)
def test_decode_and_gathered_columns(anywhere, q_len, pattern):
    qkv = draw(2, 1, q_len, 500, HEADS, 1, dtype="float16")
    with warnings.catch_warnings(action="error"):
        check(["tables", "strided", "sinks"], qkv, anywhere, pattern, backward=q_len > 1)


@pytest.mark.in_ci("^[12]$")
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_seeded_mixtures(seed):
    rng = np.random.default_rng(seed)
    names = [rng.choice([*SCORE_MODS, ""]), rng.choice([*MASK_MODS, ""])]
    names += [x for x in ("cap", "sinks") if rng.random() < 0.5]
    kv_len = int(rng.integers(2, 400))
    q_len = int(rng.choice([1, kv_len, rng.integers(1, kv_len)]))
    blocks = rng.integers(-1, 4, (HEADS, -(-q_len // 128), 2))
    patterns = [None, lcattn.SlidingWindow(150, 3), lcattn.AShape(5, 90), lcattn.Blocks(blocks)]
    qkv = draw(seed, 2, q_len, kv_len, HEADS, int(rng.integers(1, 3)), 8)
    check(names, qkv, "xla", patterns[seed % 4], learned=list(ARRAYS))


@pytest.mark.slow
def test_with_dual_chunk_and_lengths_and_with_segments(backend, dtype):
    q, k, v = draw(3, 2, 200, 200, HEADS, 1, dtype=dtype)
    options = options_of(["alibi", "strided"], jax.tree.map(jnp.asarray, ARRAYS))
    run = functools.partial(lcattn.attention, q, k, v, return_lse=True, backend=backend, **options)
    h, i, j = np.ogrid[:HEADS, :200, :200]
    mask = np.stack([(j <= i) & MASK_MODS["strided"](0, h, i, j)] * 2)
    exact = functools.partial(oracle.attend, q, k, v, bias=-ARRAYS["slopes"][h] * abs(i - j))

    chunks, lens = lcattn.DualChunk(96, 24), [200, 131]
    got = run(rope=lcattn.Rope(100), dual_chunk=chunks, kv_lens=lens)
    assert_state(got, exact(mask, theta=100, chunks=chunks, q_lens=lens, kv_lens=lens), dtype)
    ids = DOCUMENTS[:200]
    assert_state(run(segment_ids=np.stack([ids] * 2)), exact(mask & (ids[i] == ids[j])), dtype)


@needs_devices
@pytest.mark.in_ci("1")
@pytest.mark.parametrize("axis", [slow(0), slow(1), slow(2)])
def test_sharded_arrays_keep_their_global_indices(axis):
    mesh = jax.make_mesh((2,), ("x",))
    with jax.set_mesh(mesh):
        qkv = jax.device_put(draw(4, 2, 256, 256, HEADS, 2, 8), jax.P(*[None] * axis, "x"))
        check(["tables", "prefix", "sinks"], qkv, "xla", learned=["by_key", "sinks"])


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 4))])
def test_the_bounds_of_a_tile_hold_for_each_of_its_pairs(seed):
    a, c, d = map(int, np.random.default_rng(seed).integers(1, 400, 3))
    ids = jnp.arange(900) // a

    def mask_mod(b, h, i, j):
        near = (abs(i - j) < c) & ~(jnp.maximum(j, d) * 3 >= 2 * i + 700)
        wraps = (i - j) * 2**23 > 0
        return jnp.where(i > d, near | (ids[i] == ids[j]), wraps) & (-j != -a)

    x = jnp.zeros((1, 900, 1, 8))
    mod = planning.mods_of(inputs_of(x, mask_mod)).mask
    surely, possibly = (
        np.kron(x[0, 0], np.ones((128, 128), bool))[:900, :900]
        for x in bounds.by_tile(mod, 128, 900, 900)
    )
    exact = np.asarray(mask_mod(0, 0, *jnp.ogrid[:900, :900]))
    assert exact[surely].all() and not exact[~possibly].any() and not possibly.all()
    np.testing.assert_array_equal(
        lcattn.attention_mask(x, x, causal=False, mask_mod=mask_mod)[0, 0], exact
    )


def inputs_of(x, mask_mod):
    options = {"rope": None, "dual_chunk": None, "causal": False, "scale": 1}
    options["score_options"] = ScoreOptions.checked(1, mask_mod=mask_mod)
    return whole_inputs(x, x, x, None, None, None, backend=backend_named("xla"), **options)


def test_empty_tiles_are_skipped():
    ids = jnp.arange(1024) // 256
    inputs = inputs_of(jnp.zeros((1, 1024, 1, 8)), lambda b, h, i, j: ids[i] == ids[j])
    assert jax.jit(attend)(inputs, lcattn.Dense()).counts[0, 0, 0] <= 1024 * 256


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_million_tokens_need_no_array_of_all_pairs():
    x, ids = jax.ShapeDtypeStruct((1, 2**20, 1, 8), "bfloat16"), jnp.arange(2**20) // 5000
    run = functools.partial(lcattn.attention, mask_mod=lambda b, h, i, j: ids[i] == ids[j])
    assert jax.jit(run).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes < 2**31


@pytest.mark.parametrize("name", ["pallas", slow("pallas-portable")])
def test_the_kernels_lower_with_mods_and_name_what_they_cannot_take(name):
    x = jax.ShapeDtypeStruct((1, LONGEST, HEADS, 128), "bfloat16")

    def num_kernels(names):
        options = options_of(names, jax.tree.map(jnp.asarray, ARRAYS))
        gradient = jax.grad(lambda xs: lcattn.attention(*xs, backend=name, **options).sum())
        return lower(gradient, (x, x, x)).count("custom_call @mosaic_gpu")

    assert num_kernels(["cap", "tables", "documents", "sinks"]) == 3
    with pytest.warns(match="XLA's for a score_mod that indexes an array by both the query and"):
        assert num_kernels(["relative"]) == 0


@pytest.mark.slow
def test_each_operation_that_the_kernels_take_lowers():
    def score_mod(s, b, h, i, j):
        names = [
            "abs",
            "sign",
            "square",
            "exp",
            "exp2",
            "log",
            "tanh",
            "sqrt",
            "sin",
            "cos",
            "negative",
        ]
        floats = [getattr(jnp, x)(s) for x in names] + [jax.nn.sigmoid(s), jax.lax.rsqrt(s), s**3]
        integers = [(i - j) // 3, (i - j) % 3, i ^ j, ~(i & j), (i > j) == (j > 3), s.astype(int)]
        return sum([*floats, *integers, jnp.clip(s, -1, 1) / s, jnp.float32(s.astype("bfloat16"))])

    x = jax.ShapeDtypeStruct((1, LONGEST, HEADS, 128), "bfloat16")
    run = functools.partial(lcattn.attention, backend="pallas", score_mod=score_mod)
    assert lower(jax.grad(lambda xs: run(*xs).sum()), (x, x, x)).count("call @mosaic_gpu") == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sink_logits": [0.0]}, r"shape \[1\]; give one for each of the 4"),
        ({"mask_mod": lambda b, h, i, j: i - j}, "gave int32 .* return one bool"),
        ({"mask_mod": lambda b, h, i, j: i > 0 and j > 0}, "could not be traced.*& and"),
        ({"score_mod": lambda score: score}, r"score_mod\(score, batch, head, query, key\)"),
        ({"score_mod": lambda s, b, h, i, j: s + np.ones(4)[h]}, "JAX arrays"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        lcattn.attention(*draw(0, 1, 4, 4), **options)
