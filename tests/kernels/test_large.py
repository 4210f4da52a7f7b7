"""Arrays too large for 32-bit offsets, or for a short axis of a CUDA grid."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from support import attend_cached, empty_cache

import lcattn
from lcattn.attn.paged.spec import PAGE_SIZE


def test_rows_past_two_to_the_31_query_elements(kernels):
    length = 640 * 1000
    q, k, v = oracle.draw(0, 1, 1000, 1000, 28, 4, 128, "bfloat16")
    whole = [jnp.tile(x, (1, length // 1000, 1, 1)) for x in (q, k, v)]
    out, lse = lcattn.attention(*whole, lcattn.SlidingWindow(300), return_lse=True, backend=kernels)
    want = oracle.attend(q[:, -50:], k, v, oracle.first_and_last(0, 300))
    oracle.assert_state((out[:, -50:], lse[:, -50:]), want, "bfloat16")


@pytest.mark.parametrize("q_len", [1, 100])
def test_the_last_page_of_a_cache_over_4_gib(kernels, q_len):
    num_pages = 2**32 // (PAGE_SIZE * 4 * 128 * 2) + 2
    q, k, v = oracle.draw(1, 1, q_len, q_len, 28, 4, 128, "bfloat16")
    lens = np.int32([q_len])
    rows = dict.fromkeys(["q_lens", "kv_lens", "prompt_lens"], lens)
    rows["page_table"] = np.int32([[num_pages - 1]])
    cache = empty_cache(num_pages * PAGE_SIZE, 4, 128, "bfloat16")
    got, _ = attend_cached(
        q, k, v, cache, rows, lcattn.Dense(), rope=lcattn.Rope(1e4), backend=kernels
    )
    oracle.assert_state(got[:2], oracle.attend(q, k, v, oracle.causal, theta=1e4), "bfloat16")


@pytest.mark.parametrize("pattern", [lcattn.VerticalSlash(30, 101), lcattn.Adaptive()], ids=str)
def test_estimators_search_more_than_65535_blocks_of_keys(kernels, pattern):
    length, starts = 2**23 + 4096, np.array([1024, 2**22, 2**23 + 1024])
    _, needles, values = oracle.draw(2, 1, 128, 128, 3, 3, 64, "bfloat16")
    # Each head's queries match 128 keys of their own so well that all the zero keys weigh nothing.
    q, at = 8 * needles, np.s_[:, starts + np.arange(128)[:, None], np.arange(3)]
    plant = jax.jit(lambda x: jnp.zeros((1, length, 3, 64), x.dtype).at[at].set(x))
    k, v = plant(needles), plant(values)
    got = lcattn.attention(q, k, v, pattern, return_lse=True, backend=kernels)
    oracle.assert_state(got, oracle.attend(q, needles, values, lambda i, j: True), "bfloat16")
