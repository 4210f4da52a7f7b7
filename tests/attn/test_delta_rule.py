"""The gated delta rule, against its definition a token at a time."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import HAS_KERNELS, backend_named, lower, needs_devices

import lcattn
from lcattn.attn.recurrent.convolution import CausalConv
from lcattn.attn.recurrent.delta_rule import DeltaRule
from lcattn.pallas_kernels.delta_rule.inputs import Pieces, Steps, Tokens


def draw(length, batch=1, key_heads=2, value_heads=4, sizes=(16, 8), seed=0):
    rng = np.random.default_rng(seed)
    q, k = rng.normal(size=(2, batch, length, key_heads, sizes[0]))
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    v = rng.normal(size=(batch, length, value_heads, sizes[1]))
    g = -rng.random(v.shape[:3]) * np.geomspace(1e-4, 20, value_heads)
    return [np.float32(x) for x in (q, k, v, g, rng.random(v.shape[:3]))]


def by_token(q, k, v, g, beta, state=None, xp=np):
    """One sequence. With NumPy it is in float64."""
    q, k = (
        xp.repeat(x, v.shape[1] // k.shape[1], 1).astype(float if xp is np else "f4")
        for x in (q, k)
    )
    state, outs = xp.zeros((v.shape[1], k.shape[2], v.shape[2])) if state is None else state, []
    for t in range(len(q)):
        state = state * xp.exp(g[t].astype(q.dtype))[:, None, None]
        correction = beta[t, :, None] * (v[t] - xp.einsum("hk,hkv->hv", k[t], state))
        state = state + k[t, :, :, None] * correction[:, None]
        outs.append(xp.einsum("hk,hkv->hv", q[t], state) / k.shape[2] ** 0.5)
    return xp.stack(outs), state


@pytest.mark.parametrize("kind", ["random", "no decay", "equal keys", "forgets at once"])
@pytest.mark.parametrize("length", [2100, pytest.param(2**17, marks=pytest.mark.slow)])
def test_it_follows_the_recurrence(length, kind):
    q, k, v, g, beta = arrays = draw(length)
    if kind != "random":
        g[:] = 0
    if kind == "equal keys":
        k[:], beta[:] = np.repeat(k[:, ::64], 64, 1)[:, :length], 1
    if kind == "forgets at once":
        g[:, ::50] = -np.inf
    out, state = lcattn.gated_delta_rule(q, k, v, g, beta, return_state=True)
    want = by_token(*(x[0] for x in arrays))
    np.testing.assert_allclose(out[0], want[0], atol=5e-5)
    np.testing.assert_allclose(state[0], want[1], atol=2e-4)


def test_a_state_carries_on_through_any_cuts():
    arrays, state, outs = draw(130), None, []
    for part in (slice(0, 1), slice(1, 30), slice(30, 129), slice(129, 130)):
        out, state = lcattn.gated_delta_rule(
            *(x[:, part] for x in arrays), initial_state=state, return_state=True
        )
        outs.append(out[0])
    np.testing.assert_allclose(
        np.concatenate(outs), by_token(*(x[0] for x in arrays))[0], atol=1e-5
    )


def test_packed_and_padded_sequences_get_what_they_would_alone():
    arrays, cuts = draw(200, batch=2), [[0, 1, 64, 70, 200], [0, 130, 150]]
    ids = np.stack([np.searchsorted(row, np.arange(200), "right") for row in cuts])
    for x in arrays:
        x[1, 150:] = np.nan
    out, states = lcattn.gated_delta_rule(
        *arrays, segment_ids=ids, lens=[200, 150], return_state=True
    )
    for n, row in enumerate(cuts):
        alone = [by_token(*(x[n, a:b] for x in arrays)) for a, b in itertools.pairwise(row)]
        np.testing.assert_allclose(
            out[n, : row[-1]], np.concatenate([x for x, _ in alone]), atol=1e-5
        )
        np.testing.assert_allclose(states[n], alone[-1][1], atol=1e-5)
    assert not out[1, 150:].any()


def test_sixteen_bits_with_keys_of_any_length():
    q, k, v, g, beta = draw(300)
    narrow = [jnp.bfloat16(x) for x in (7 * q, 30 * k, v)]
    out = lcattn.gated_delta_rule(*narrow, g, beta, normalize_qk=True)
    assert out.dtype == jnp.bfloat16
    np.testing.assert_allclose(
        np.float32(out[0]), by_token(q[0], k[0], v[0], g[0], beta[0])[0], atol=1e-2
    )


def test_gradients_are_those_of_the_recurrence():
    arrays = [*draw(70), np.float32(np.random.default_rng(1).normal(size=(1, 4, 16, 8)))]

    def ours(*xs):
        return lcattn.gated_delta_rule(*xs[:5], initial_state=xs[5], return_state=True)

    def defined(*xs):
        def step(state, token):
            return by_token(*(x[None] for x in token), state, jnp)[::-1]

        return jax.lax.scan(step, xs[5][0], [x[0] for x in xs[:5]])

    got, want = (
        jax.jit(jax.grad(lambda xs, f=f: sum(jnp.sin(y).sum() for y in f(*xs))))(arrays)
        for f in (ours, defined)
    )
    for x, y in zip(got, want, strict=True):
        np.testing.assert_allclose(x, y, atol=1e-4)


@pytest.mark.slow
def test_the_backward_pass_keeps_no_state_for_each_token():
    def workspace(length):
        shapes = [
            jax.ShapeDtypeStruct((1, length, *x.shape[2:]), "f4") for x in draw(1, sizes=(128, 128))
        ]
        gradient = jax.jit(jax.grad(lambda xs: lcattn.gated_delta_rule(*xs).sum()))
        return gradient.lower(shapes).compile().memory_analysis().temp_size_in_bytes

    input_bytes = (2 * 2 + 4) * 128 * 4
    assert (workspace(2**17) - workspace(2**16)) / 2**16 < 3 * input_bytes


def test_shapes_that_disagree_are_named():
    q, k, v, g, beta = draw(4)
    with pytest.raises(ValueError, match=r"g \[1, 4, 3\]"):
        lcattn.gated_delta_rule(q, k, v, g[..., :3], beta)
    with pytest.raises(ValueError, match=r"must be \[1, 4, 16, 8\]"):
        lcattn.gated_delta_rule(q, k, v, g, beta, initial_state=np.zeros((1, 4, 8, 16)))


def narrow(arrays):
    return [jnp.bfloat16(x) for x in arrays[:3]] + list(arrays[3:])


def assert_rows_close(got, want):
    """Within two roundings of bfloat16, of a typical row."""
    errors = np.linalg.norm(np.float64(got) - want, axis=-1)
    assert errors.max() < 0.012 * np.sqrt(np.square(want).sum(-1).mean())


@pytest.mark.parametrize(
    "kind",
    ["equal keys", *(pytest.param(x, marks=pytest.mark.slow) for x in ("random", "no decay"))],
)
def test_the_kernels_follow_the_recurrence(any_kernels, kind):
    length, heads, size = (2**17, 2, 128) if HAS_KERNELS else (100, 1, 64)
    _, k, _, g, beta = arrays = draw(length, key_heads=1, value_heads=heads, sizes=(size, size))
    g *= 100 * (kind == "random")
    g.clip(-0.1, out=g)
    if kind == "equal keys":
        k[:], beta[:] = np.repeat(k[:, ::64], 64, 1)[:, :length], 0.9
        arrays[0] = k
    arrays = narrow(arrays)
    out, state = lcattn.gated_delta_rule(*arrays, return_state=True, backend=any_kernels)
    want = by_token(*(np.float64(x[0]) for x in arrays))
    assert_rows_close(out[0], want[0])
    assert_rows_close(state[0].swapaxes(1, 2), want[1].swapaxes(1, 2))


@pytest.mark.slow
def test_the_kernels_take_packed_padded_rows_of_any_norm(any_kernels):
    arrays, cuts = draw(128, 2, 1, 2, (128, 64)), [[0, 1, 64, 70, 128], [0, 30, 50]]
    arrays[3] = arrays[3].clip(-0.1)
    ids = np.stack([np.searchsorted(row, np.arange(128), "right") for row in cuts])
    given = [jnp.asarray(x).at[1, 50:].set(jnp.nan) for x in arrays]
    given[:2] = 8 * given[0], 32 * given[1]
    options = {"segment_ids": ids, "lens": [128, 50], "normalize_qk": True, "return_state": True}
    out, states = lcattn.gated_delta_rule(*narrow(given), **options, backend=any_kernels)
    for n, row in enumerate(cuts):
        alone = [by_token(*(x[n, a:b] for x in arrays)) for a, b in itertools.pairwise(row)]
        want = np.concatenate([x for x, _ in alone])
        np.testing.assert_allclose(np.float32(out[n, : row[-1]]), want, atol=5e-4, rtol=1e-2)
        np.testing.assert_allclose(states[n], alone[-1][1], atol=1e-2)
    assert not out[1, 50:].any()


def test_states_move_through_their_slots_in_order(anywhere):
    """A sequence leaves a snapshot that the next one starts from, and then each takes a step."""
    rule = DeltaRule(backend_named(anywhere).mma, normalizes=False)
    arrays = narrow(draw(64, 4, 1, 1, (64, 64)))
    first = np.float32(np.random.default_rng(1).normal(size=(5, 1, 64, 64)))
    pieces = Pieces(*jnp.array([[20, 64, 7, 0], [1, 3, 2, 0], [3, 3, 4, 0], [2, 3, 4, 0]]))
    steps = Steps(*jnp.array([[4, 0, 3, 3], [4, 9, 3, 2], [0, 0, 0, 1]]))  # The last is a draft.

    @jax.jit
    def run(tokens, states):
        out, states = rule.extend(tokens, states, pieces)
        return out, *rule.step(Tokens(*(x[3, :4] for x in tokens)), states, steps)

    out, stepped, states = run(Tokens(*arrays), first)
    want = list(first)
    for n, (length, source, target, snapshot) in enumerate(np.transpose(pieces)[:3]):
        own, want[target] = by_token(*(np.float64(x[n, :length]) for x in arrays), want[source])
        want[snapshot] = want[target]
        assert_rows_close(out[n, :length], own)
    for row, source, slot in ((0, 4, 4), (2, 3, 3), (3, 3, 2)):
        own, want[slot] = by_token(
            *(np.asarray(x[3, row, None], float) for x in arrays), want[source]
        )
        assert_rows_close(stepped[row], own[0])
    assert_rows_close(states, np.stack(want))
    assert (states[:2] == first[:2]).all()


@pytest.mark.parametrize("backend", ["pallas", "pallas-portable"])
@needs_devices
def test_the_kernels_lower_on_each_device_and_take_xlas_gradient(backend):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    sharding = jax.NamedSharding(mesh, jax.P("data", None, "model"))
    arrays = jax.device_put(narrow(draw(100, 2, sizes=(128, 128))), sharding)

    def loss(arrays):
        return jnp.float32(lcattn.gated_delta_rule(*arrays, backend=backend)).sum()

    text = lower(jax.value_and_grad(loss), arrays)
    assert text.count("custom_call @mosaic_gpu") == 2 and "tensor<1x2x128x128xf32>" in text
    with pytest.warns(UserWarning, match="XLA's for keys of 16 and values of 8"):
        assert "mosaic" not in lower(loss, narrow(draw(4)))


@pytest.mark.parametrize("length", [1, 100])
def test_prefill_and_decode_lower_for_hopper(length):
    def run(arrays):
        return lcattn.gated_delta_rule(*arrays, normalize_qk=True, backend="pallas")

    text = lower(run, narrow(draw(length, sizes=(128, 128))))
    assert text.count("custom_call @mosaic_gpu") == 1 + (length > 1)


@pytest.mark.parametrize("channels", [128, 768, 2048])
def test_the_convolution_steps_through_its_slots(anywhere, channels):
    rng = np.random.default_rng(channels)
    x, filters, first = (jnp.bfloat16(rng.normal(size=(*n, channels))) for n in ([6], [4], [7, 3]))
    # An idle row, a run of four with its drafts, and a row that starts from slot 0.
    steps = Steps(*jnp.array([[0, 3, 3, 3, 3, 0], [9, 3, 2, 5, 6, 4], [0, 0, 1, 2, 3, 0]]))
    conv = CausalConv(filters, has_kernels=backend_named(anywhere).mma is not None)
    out, states = jax.jit(conv.step)(x, first, steps)
    want = np.float64(first)
    for row, source, slot in ((1, 3, 3), (2, 3, 2), (3, 2, 5), (4, 5, 6), (5, 0, 4)):
        window = np.vstack([want[source], np.float64(x[row])])
        total, want[slot] = (window * np.float64(filters)).sum(0), window[1:]
        silu = total / (1 + np.exp(-total))
        np.testing.assert_allclose(np.float64(out[row]), silu, rtol=2**-8, atol=1e-6)
    np.testing.assert_array_equal(np.float64(states), want)
    assert np.isfinite(np.float32(out[0])).all()
