"""The public `gated_delta_rule`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from lcattn.attn.api import Lengths, check_lengths, check_segment_ids
from lcattn.attn.positions.rope import positions_in_segments
from lcattn.attn.recurrent import delta_rule
from lcattn.attn.recurrent.delta_rule import Tokens
from lcattn.checks import DTYPES


def gated_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    *,
    initial_state: ArrayLike | None = None,
    lens: Lengths = None,
    segment_ids: ArrayLike | None = None,
    normalize_qk: bool = False,
    return_state: bool = False,
) -> Any:
    """Linear attention as in Gated DeltaNet and Qwen3.5, in linear time and memory.

    For each token, `S = exp(g) * S`, `S += outer(k, beta * (v - k @ S))`, and the output is
    `q @ S / sqrt(key size)`.

    Args:
        q, k: [batch, tokens, key heads, key size].
        v: [batch, tokens, value heads, value size], with a multiple of the key heads.
        g: [batch, tokens, value heads], the logarithm of the decay: 0 or less.
        beta: likewise, how much of its correction a token writes: usually between 0 and 1.
        initial_state: [batch, value heads, key size, value size]; zeros by default.
        lens: [batch], for sequences that are padded on the right. Padding gives zeros.
        segment_ids: [batch, tokens], for packed sequences. A new id zeroes the state.
        normalize_qk: first brings q and k to unit length. Longer keys can make the state diverge.
        return_state: also returns the float32 state after each row's last token.

    Returns:
        The output in v's shape and type, or `(output, state)`.
    """
    tokens = _checked(Tokens(*map(jnp.asarray, (q, k, v, g, beta))))
    batch, length, num_heads, value_dim = tokens.v.shape
    shape = (batch, num_heads, tokens.k.shape[3], value_dim)
    state = jnp.zeros(shape) if initial_state is None else jnp.asarray(initial_state)
    if state.shape != shape:
        raise ValueError(f"initial_state has shape {list(state.shape)}, and must be {list(shape)}")
    lens = check_lengths("lens", lens, batch, length)
    ids = check_segment_ids(segment_ids, batch, length)
    out, state = _run(tokens, state.astype(jnp.float32), lens, ids, bool(normalize_qk))
    return (out, state) if return_state else out


def _checked(tokens: Tokens) -> Tokens:
    q, k, v, g, beta = (x.shape for x in tokens)
    has_axes = len(q) == len(v) == 4 and 0 not in (*q, *v)
    if not (has_axes and q == k and q[:2] == v[:2] and g == beta == v[:3] and v[2] % q[2] == 0):
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in tokens._asdict().items())
        raise ValueError(
            f"the shapes {shapes} do not agree; give q and k [batch, tokens, key heads, size], v "
            "[batch, tokens, a multiple of those heads, size], and g and beta without v's last axis"
        )
    if tokens.v.dtype.name not in DTYPES:
        raise ValueError(f"v is {tokens.v.dtype}, and must be one of {', '.join(DTYPES)}")
    return tokens


@jax.jit(static_argnums=4)
def _run(tokens: Tokens, states: jax.Array, lens: Any, ids: Any, normalizes: bool) -> Any:
    def of_row(tokens: Tokens, state: jax.Array, length: Any, ids: Any) -> Any:
        tokens = tokens if length is None else delta_rule.without_padding(tokens, length)
        if len(tokens.q) == 1:
            out, states = delta_rule.step(tokens, state[None], normalizes=normalizes)
            return out, states[0]
        restarts = None
        if ids is not None:
            index = jnp.arange(len(ids))
            restarts = (positions_in_segments(ids) == 0) & (index > 0)
            restarts &= True if length is None else index < length
        return delta_rule.chunked(tokens, state, restarts, normalizes=normalizes)

    return jax.vmap(of_row)(tokens, states, lens, ids)
