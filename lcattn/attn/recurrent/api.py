"""The public `gated_delta_rule`."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from lcattn.attn import backends
from lcattn.attn.api import Lengths, check_lengths, check_segment_ids
from lcattn.attn.backends import first_use
from lcattn.attn.parallel.shard_map_rules import ArraySharding, array_sharding, on_mesh
from lcattn.attn.positions.rope import positions_in_segments
from lcattn.attn.recurrent.delta_rule import DeltaRule, Result
from lcattn.checks import check_dtypes
from lcattn.pallas_kernels.delta_rule.inputs import Tokens
from lcattn.pallas_kernels.delta_rule.scan import MAX_KEY_SIZE
from lcattn.pallas_kernels.primitives.layouts import ROWS
from lcattn.pallas_kernels.primitives.mma import Mma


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
    backend: str = "auto",
) -> Any:
    """Linear attention as in Gated DeltaNet and Qwen3.5, in linear time and memory.

    For each token, `S = exp(g) * S`, `S += outer(k, beta * (v - k @ S))`, and the output is
    `q @ S / sqrt(key size)`.

    Args:
        q, k: [batch, tokens, key heads, key size], in bfloat16, float16 or float32.
        v: [batch, tokens, value heads, value size] of their type, with a multiple of the key heads.
        g: [batch, tokens, value heads], the logarithm of the decay: 0 or less.
        beta: likewise, how much of its correction a token writes: usually between 0 and 1.
        initial_state: [batch, value heads, key size, value size]; zeros by default.
        lens: [batch], for sequences that are padded on the right. Padding gives zeros.
        segment_ids: [batch, tokens], for packed sequences. A new id zeroes the state.
        normalize_qk: first brings q and k to unit length. Longer keys can make the state diverge.
        return_state: also returns the float32 state after each row's last token.
        backend: as for `attention`.

    Returns:
        The output in v's shape and type, or `(output, state)`.
    """
    tokens = _checked(Tokens(*map(jnp.asarray, (q, k, v, g, beta))))
    batch, length, num_heads, value_dim = tokens.v.shape
    shape = (batch, num_heads, tokens.k.shape[3], value_dim)
    state = None if initial_state is None else jnp.asarray(initial_state)
    if state is not None and state.shape != shape:
        raise ValueError(f"initial_state has shape {list(state.shape)}, and must be {list(shape)}")
    lens = check_lengths("lens", lens, batch, length)
    ids = check_segment_ids(segment_ids, batch, length)
    rule = DeltaRule(mma_for(backend, tokens.v, *shape[2:]), bool(normalize_qk))
    sharded = None if rule.mma is None else array_sharding(tokens.q, tokens.k)
    out, state = _run(rule, sharded, tokens, state, lens, ids)
    return (out, state) if return_state else out


def mma_for(asked: str, x: jax.Array, key_size: int, value_size: int) -> Mma | None:
    """The tensor cores for the kernels, if they serve x's type and device, and such heads."""
    chosen = backends.for_arrays(asked, [x], head_dim=ROWS)
    if chosen.mma is None:
        return None
    if key_size % ROWS or value_size % ROWS or key_size > MAX_KEY_SIZE:
        warnings.warn(
            f"lcattn's gated delta rule is XLA's for keys of {key_size} and values of {value_size};"
            f" the kernels take multiples of {ROWS}, and keys of up to {MAX_KEY_SIZE}",
            stacklevel=3,
        )
        return None
    heads = ((2, key_size), (2, key_size), (4, value_size))
    calls = ((*((2, n, *x) for x in heads), (2, 4, key_size, value_size)) for n in (300, 1))
    first_use.check(asked, _trial, chosen, x.dtype.name, *calls)
    return chosen.mma


def _checked(tokens: Tokens) -> Tokens:
    q, k, v, g, beta = (x.shape for x in tokens)
    has_axes = len(q) == len(v) == 4 and 0 not in (*q, *v)
    if not (has_axes and q == k and q[:2] == v[:2] and g == beta == v[:3] and v[2] % q[2] == 0):
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in tokens._asdict().items())
        raise ValueError(
            f"the shapes {shapes} do not agree; give q and k [batch, tokens, key heads, size], v "
            "[batch, tokens, a multiple of those heads, size], and g and beta without v's last axis"
        )
    check_dtypes({"q": tokens.q, "k": tokens.k, "v": tokens.v})
    return tokens


@jax.jit(static_argnums=(0, 1))
def _run(rule: DeltaRule, sharded: ArraySharding | None, *arguments: Any) -> Result:
    def local(tokens: Tokens, given: Any, lens: Any, ids: Any) -> Result:
        batch, _, num_heads, value_dim = tokens.v.shape
        states = (
            jnp.zeros((batch, num_heads, tokens.k.shape[3], value_dim)) if given is None else given
        )
        restarts = None
        if ids is not None:
            index = jnp.arange(ids.shape[1])
            restarts = (positions_in_segments(ids) == 0) & (index > 0)
            restarts &= True if lens is None else index < lens[:, None]
        return rule.whole(tokens, states.astype(jnp.float32), lens, restarts)

    if sharded is None:
        return local(*arguments)
    batch, heads = sharded.batch or None, sharded.heads or None
    specs = jax.P(batch, None, heads), jax.P(batch, heads)
    return on_mesh(sharded.mesh, local, (*specs, jax.P(batch), jax.P(batch)), specs)(*arguments)


def _trial(q: jax.Array, k: jax.Array, v: jax.Array, state: jax.Array, backend: str) -> jax.Array:
    g, beta = -jnp.abs(v[..., 0]) / 100, jax.nn.sigmoid(v[..., 1])
    options: dict[str, Any] = {"normalize_qk": True, "return_state": True, "backend": backend}
    out, state = gated_delta_rule(q, k, v, g, beta, initial_state=state, **options)
    return jnp.concatenate([x.reshape(-1, v.shape[3]) for x in (out, state)])
