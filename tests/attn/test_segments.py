"""`segment_ids`: sequences packed into one row get what each would get alone."""

import functools

import jax
import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import gradients, quadratic
from support import expected, load, needs_devices, random_prompt

import lcattn
from lcattn.attn.api import whole_inputs
from lcattn.attn.attend import attend
from lcattn.attn.backends.xla import XLA

xla = functools.partial(lcattn.attention, return_lse=True, backend="xla")


def same(ids, q_len):
    return ids[:, None, -q_len:, None] == ids[:, None, None]


@pytest.mark.parametrize(("q_len", "causal"), [(600, True), (150, False), (1, True)])
@given(
    cuts=st.lists(st.integers(0, 599), max_size=6),
    labels=st.lists(st.sampled_from([-1, 0, 7, 2**32, 2**40]), min_size=7, max_size=7),
)
def test_a_query_sees_the_keys_with_its_id_wherever_they_lie(q_len, causal, cuts, labels):
    row = np.array(labels)[np.searchsorted(sorted(cuts), np.arange(600))]
    ids, (q, k, v) = np.stack([row, row[::-1]]), oracle.draw(0, 2, q_len, 600, 2, 1, 8)
    mask = same(ids, q_len) & (np.tri(q_len, 600, 600 - q_len, bool) | (not causal))
    got = xla(q, k, v, segment_ids=ids, causal=causal)
    oracle.assert_state(got, oracle.attend(q, k, v, mask), "float32")


def test_with_rope_a_window_and_padding_each_sequence_gets_its_own_answer():
    ids, arrays = np.repeat([[3, 1, 2]], [170, 300, 30], axis=1), oracle.draw(1, 1, 500, 500)
    options = {"rope": lcattn.Rope(100), "segment_ids": ids, "kv_lens": [480], "backend": "xla"}
    q, k, v = (oracle.spoil_padding(x, [480]) for x in arrays)
    state = xla(q, k, v, lcattn.SlidingWindow(200), **options)
    for part in (np.s_[:, :170], np.s_[:, 170:470], np.s_[:, 470:480]):
        want = oracle.attend(q[part], k[part], v[part], oracle.first_and_last(0, 200), theta=100)
        oracle.assert_state([x[part] for x in state], want, "float32")
    mask = lcattn.attention_mask(q, k, lcattn.SlidingWindow(200), **options)[..., :480, :480]
    window = oracle.first_and_last(0, 200)(np.arange(480)[:, None], np.arange(480))
    assert (mask == same(ids[:, :480], 480) & window).all()


def test_gradients():
    ids, arrays = (
        np.repeat([[0, 1, 2]], [1, 270, 129], axis=1),
        oracle.draw(2, 1, 400, 400, 2, 1, 8),
    )
    mask = same(ids, 400) & np.tri(400, dtype=bool)
    want = gradients(functools.partial(quadratic, mask=mask), *arrays)
    got = gradients(functools.partial(xla, segment_ids=ids), *arrays)
    np.testing.assert_allclose(np.concatenate(got, 2), np.concatenate(want, 2), atol=1e-4)


def test_the_tiles_between_segments_are_skipped():
    @jax.jit
    def counts(q, k, v, ids):
        options = {"rope": None, "dual_chunk": None, "causal": True, "scale": 1, "backend": XLA}
        return attend(
            whole_inputs(q, k, v, None, None, None, segment_ids=ids, **options), lcattn.Dense()
        ).counts

    found = counts(*oracle.draw(3, 1, 4096, 4096, 1, 1, 8), np.arange(4096)[None] // 256)
    assert found[0, 0, 0] <= 4096 * 256


@needs_devices
@pytest.mark.parametrize(
    ("name", "count"),
    [("qwen2-window", 2), pytest.param("experts/deepseek-v3", 1, marks=pytest.mark.slow)],
)
def test_a_packed_document_gets_transformers_scores(name, count):
    model, want = load(name, dtype="float32", tensor_parallel=count).model, expected(name)
    tokens = np.array([random_prompt(77) + want["prompt"][:200]])
    ids = np.repeat([[0, 1]], [77, 200], axis=1)
    score = jax.jit(lambda model, ids: model.score(tokens, segment_ids=ids, backend="xla"))
    got = score(model, ids)[0, 76:]
    np.testing.assert_allclose(got, [0, *want["log_probabilities"][:199]], atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segment_ids": np.zeros(20, int)}, r"integers \[1, 20\], one for each key"),
        ({"segment_ids": np.zeros((1, 20))}, "not float64"),
        ({"pattern": lcattn.SlidingWindow(8, 2)}, "SlidingWindow.* cannot take segment_ids"),
        ({"pattern": lcattn.Adaptive()}, "Adaptive.* cannot take segment_ids"),
        ({"rope": lcattn.Rope(), "dual_chunk": lcattn.DualChunk(8, 2)}, "set dual_chunk=None"),
    ],
)
def test_what_would_depend_on_the_packing_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        xla(*oracle.draw(0, 1, 20, 20), **{"segment_ids": np.zeros((1, 20), int)} | options)
