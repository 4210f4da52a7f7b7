"""`lcattn.attention` on arrays that are sharded by token, and one device's share of the keys."""

import dataclasses
import functools
import json
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import share
from jax.sharding import AxisType, NamedSharding
from support import backend_named, needs_devices
from test_own_pattern import Strided, strided_mask

import lcattn
from lcattn.attn.api import whole_inputs
from lcattn.attn.attend import attend

LENGTH = 1024
ROPE, CHUNKS = lcattn.Rope(100), lcattn.DualChunk(300, 50)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
exhaustive = functools.partial(pytest.param, marks=[pytest.mark.slow, pytest.mark.exhaustive])


def by_token(arrays, shape=(4,), kind=AxisType.Auto, names=("context", "model")):
    mesh = jax.make_mesh(shape, names[: len(shape)], (kind,) * len(shape))
    return jax.device_put(arrays, NamedSharding(mesh, jax.P(None, *mesh.axis_names)))


def blocks(length):
    return lcattn.Blocks(
        np.random.default_rng(0).integers(-1, length // 64, (4, length // 64, 5)), 64
    )


@needs_devices
@pytest.mark.parametrize(
    ("pattern", "length", "shape", "kind"),
    [
        slow(lcattn.Dense(), 1024, (2, 2), AxisType.Explicit),
        exhaustive(lcattn.VerticalSlash(40, 102), 1152, (3,), AxisType.Auto),
        exhaustive(lcattn.Adaptive(0.5, 1e-9), 3072, (2,), AxisType.Auto),
        exhaustive(lcattn.Dense(), 1024, (8,), AxisType.Auto),
        exhaustive(lcattn.SlidingWindow(200, 4), 1024, (4,), AxisType.Explicit),
        exhaustive(lcattn.BlockSparse(3), 1024, (4, 2), AxisType.Auto),
        exhaustive(blocks(1024), 1024, (4,), AxisType.Auto),
        exhaustive(lcattn.Lines([[5, 700]] * 4, [[400]] * 4), 1024, (2, 2), AxisType.Auto),
        exhaustive(Strided([1, 4], 200), 1024, (4,), AxisType.Auto),
    ],
    ids=str,
)
def test_outputs_and_gradients_equal_their_definition(pattern, length, shape, kind):
    q, k, v = oracle.draw(0, 1, length, length, head_dim=8)
    mask = strided_mask(0, length) if type(pattern) is Strided else oracle.mask_of(pattern, q, k)
    run = functools.partial(lcattn.attention, pattern=pattern, return_lse=True, backend="xla")
    sharded = by_token([q, k, v], shape, kind)
    got = run(*sharded)
    assert got[0].sharding.is_equivalent_to(sharded[0].sharding, 4)
    oracle.assert_state(got, oracle.attend(q, k, v, mask), "float32")
    want = oracle.gradients(functools.partial(oracle.quadratic, mask=mask), q, k, v)
    with jax.set_mesh(sharded[0].sharding.mesh):
        gradients = oracle.gradients(run, *sharded)
    for ours, theirs in zip(gradients, want, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4, rtol=1e-4)


@needs_devices
@pytest.mark.parametrize(
    "options",
    [
        {"rope": ROPE, "dual_chunk": CHUNKS},
        slow({"rope": ROPE, "causal": False}),
        exhaustive({"rope": ROPE, "pattern": lcattn.VerticalSlash(40, 102)}),
        exhaustive({"pattern": lcattn.Adaptive(0.5)}),
        exhaustive({"segment_ids": np.arange(3 * LENGTH).reshape(3, -1) // 333}),
    ],
    ids=lambda options: " ".join(options),
)
def test_a_ragged_batch_of_fewer_queries_than_keys(options):
    lens = {"q_lens": [512, 150, 0], "kv_lens": [1000, 190, 0]}
    q, k, v = oracle.draw(1, 3, 512, LENGTH, head_dim=8)
    arrays = list(map(oracle.spoil_padding, (q, k, v), [lens["q_lens"]] + [lens["kv_lens"]] * 2))
    run = functools.partial(lcattn.attention, **lens, **options, return_lse=True, backend="xla")
    sharded = by_token(arrays, (4,), names=("any",))
    oracle.assert_state(run(*sharded), run(*arrays), "float32")


@needs_devices
def test_no_device_holds_all_the_keys_or_queries_in_either_pass():
    length, heads = 2**15, 2
    arrays = by_token(oracle.draw(0, 1, length, length, heads, heads, 16), (8,))
    loss = jax.grad(lambda xs: lcattn.attention(*xs, backend="xla").sum())
    text = jax.jit(loss).lower(arrays).compile().as_text()
    sizes = [math.prod(json.loads(x)) for x in re.findall(r"f32(\[[\d,]*\])", text)]
    assert length * heads * 16 // 8 <= max(sizes) < length * heads * 16 // 4


@needs_devices
def test_tokens_that_do_not_divide_into_blocks_are_refused():
    with pytest.raises(ValueError, match=r"1,000 queries .* 4 devices.* multiples of 512; pad"):
        lcattn.attention(*by_token(oracle.draw(0, 1, 1000, 1000)))


def in_turn(q, k, v, pattern, backend, stripe):
    """Attends as each of two devices would, with no mesh, and merges their states."""
    options = {"rope": ROPE, "dual_chunk": CHUNKS, "causal": True, "scale": q.shape[-1] ** -0.5}
    inputs = whole_inputs(q, k, v, None, None, None, **options, backend=backend_named(backend))
    k, v = (jnp.pad(x, ((256, 0), (0, 0), (0, 0))) for x in (inputs.kv.k, inputs.kv.v))
    table = 1 + jnp.arange(len(k) // 256 - 1)[None]
    kv = dataclasses.replace(inputs.kv, k=k, v=v, page_table=table, page_size=256)
    devices = (share.Alone(2, stripe, number=n) for n in range(2))
    states = [
        attend(share.on_device(dataclasses.replace(inputs, kv=kv), x), pattern) for x in devices
    ]
    return lcattn.merge_states([x.out for x in states], [x.lse for x in states], backend="xla")


def assert_shares_merge(q_len, lines, backend, heads=4):
    columns, offsets = [[5, 900, 1700]] * heads, [[400, 1111]] * heads
    q, k, v = oracle.draw(2, 1, q_len, 1792, heads, 1, 64, "float16")
    pattern = lcattn.Lines(columns, offsets) if lines else lcattn.Dense()
    rule = oracle.lines_mask(columns, offsets, q_len, 1792)[None] if lines else oracle.causal
    got = jax.jit(in_turn, static_argnums=(4, 5))(q, k, v, pattern, backend, 768)
    oracle.assert_state(got, oracle.attend(q, k, v, rule, theta=100, chunks=CHUNKS), "float16")


@pytest.mark.parametrize(("q_len", "lines"), [(1, False), (400, False), (400, True)])
def test_the_kernels_attend_one_devices_stripes(kernels, q_len, lines):
    assert_shares_merge(q_len, lines, kernels)
