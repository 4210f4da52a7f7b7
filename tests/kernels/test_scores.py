"""Every kernel, and XLA, makes its scores in one function. A soft cap shows that each does."""

import functools

import jax
import numpy as np
import oracle
import pytest
from oracle import assert_state, causal, draw, gradients, quadratic
from support import backend_named

import lcattn
from lcattn.attn.api import whole_inputs
from lcattn.attn.mods.options import ScoreOptions
from lcattn.attn.patterns import probes

CAP = 1.5
LINES = lcattn.Lines([[3, 40]] * 2, [[]] * 2)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.in_ci("pallas-(decode|columns)|portable-prefill")
@pytest.mark.parametrize(
    ("q_len", "kv_len", "heads", "pattern"),
    [(70, 130, 2, None), slow(1, 200, 2, None), slow(1, 200, 16, None), slow(20, 400, 2, LINES)],
    ids=["prefill", "decode", "decode of many heads", "columns"],
)
def test_the_forward_pass(anywhere, q_len, kv_len, heads, pattern):
    q, k, v = draw(0, 1, q_len, kv_len, heads, 1, dtype="float16")
    got = lcattn.attention(q, k, v, pattern, soft_cap=CAP, return_lse=True, backend=anywhere)
    assert_state(
        got, oracle.attend(q, k, v, oracle.mask_of(pattern, q, k), soft_cap=CAP), "float16"
    )


@pytest.mark.slow
def test_the_backward_pass(anywhere):
    arrays = draw(1, 1, 64, 100, 1, 1, dtype="float16")
    ours = functools.partial(lcattn.attention, soft_cap=CAP, return_lse=True, backend=anywhere)
    exact = functools.partial(quadratic, mask=oracle.mask_of(None, *arrays[:2]), soft_cap=CAP)
    want = gradients(exact, *(x.astype("float32") for x in arrays))
    for got, expected in zip(gradients(ours, *arrays), want, strict=True):
        np.testing.assert_allclose(np.float32(got), expected, atol=8e-3 * np.abs(expected).max())


@pytest.mark.slow
def test_the_probes(anywhere):
    q, k, v = draw(2, 1, 64, 400, 1, 1, dtype="float16")
    options = {"rope": None, "dual_chunk": None, "causal": True, "scale": 1 / 8}
    options["score_options"] = ScoreOptions(soft_cap=CAP)
    inputs = whole_inputs(q, k, v, None, None, None, backend=backend_named(anywhere), **options)
    columns, _ = jax.jit(probes.line_scores)(inputs)
    i = np.arange(336, 400)
    scores = CAP * np.tanh(oracle.logits(np.float64(q[0]), np.float64(k[0]), i) / 8 / CAP)
    weights, _ = oracle.softmax(scores, causal(i[:, None], np.arange(400)))
    np.testing.assert_allclose(columns[0, :, :400], weights.sum(1), rtol=5e-3)


def test_a_cap_must_be_positive():
    with pytest.raises(ValueError, match="soft_cap=0"):
        lcattn.attention(*draw(0, 1, 4, 4), soft_cap=0)
