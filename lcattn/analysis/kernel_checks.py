"""Holds each of a back end's kernels to plain float32 attention, on the device at hand."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lcattn.attn.api import attention, attention_mask, modified_attention, whole_inputs
from lcattn.attn.attend import attend
from lcattn.attn.backends.protocol import Backend
from lcattn.attn.paged.cascade import SharedPrefixes, attend_cascade
from lcattn.attn.paged.fp8_cache import to_fp8_bits
from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.attn.patterns import AShape, Blocks, Dense, Lines, Pattern, QueryBlocks, probes
from lcattn.attn.planning.inputs import AttentionInputs
from lcattn.attn.positions.dual_chunk import DualChunk, Rotation
from lcattn.attn.positions.rope import Rope
from lcattn.attn.recurrent.api import gated_delta_rule
from lcattn.attn.recurrent.convolution import CausalConv
from lcattn.attn.recurrent.delta_rule import DeltaRule
from lcattn.attn.reference import reference_attention
from lcattn.fp8 import FP8
from lcattn.models.quantization import quantized_matmul
from lcattn.pallas_kernels.attention.decode.transposed import LATENT_DIM
from lcattn.pallas_kernels.delta_rule.inputs import Steps, Tokens
from lcattn.pallas_kernels.matmul import grouped_gemm
from lcattn.pallas_kernels.matmul.operands import Weights
from lcattn.pallas_kernels.plan import PROBE_ROWS, IndexQueries, PagedKV, State
from lcattn.shapes import round_up

TOLERANCE = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
"""On a row's relative error. Rounding alone leaves about a tenth of this."""

NUM_Q_HEADS, NUM_KV_HEADS = 14, 2
_RUNS = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setting:
    backend: Backend
    dtype: str
    head_dim: int
    length: int

    def draw(self, seed: int, batch: int, length: int, heads: int) -> jax.Array:
        shape = (batch, length, heads, self.head_dim)
        return jnp.asarray(np.random.default_rng(seed).normal(size=shape), self.dtype)

    def qkv(self, q_len: int, kv_len: int, batch: int = 1) -> tuple[jax.Array, ...]:
        k, v = (self.draw(seed, batch, kv_len, NUM_KV_HEADS) for seed in (1, 2))
        return self.draw(0, batch, q_len, NUM_Q_HEADS), k, v

    def inputs(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        kv_lens: np.ndarray | None = None,
        chunks: DualChunk | None = None,
    ) -> AttentionInputs:
        q_lens = None if kv_lens is None else jnp.minimum(kv_lens, q.shape[1])
        return whole_inputs(
            q,
            k,
            v,
            q_lens,
            None if kv_lens is None else jnp.asarray(kv_lens),
            None,
            rope=None if chunks is None else Rope(),
            dual_chunk=chunks,
            causal=True,
            scale=self.head_dim**-0.5,
            backend=self.backend,
        )


class Trial(NamedTuple):
    run: Callable[[], State]  # rows [..., n], and an lse or another number for each
    want: State


class Verdict(NamedTuple):
    error: float
    repeats: bool  # whether every run gave the same bits


def judge(trial: Trial) -> Verdict:
    """The worst row's relative error, or the worst lse's absolute one. NaN stays NaN."""
    first, *others = (jax.tree.map(_on_host, trial.run()) for _ in range(_RUNS))
    (out, lse), (want_out, want_lse) = first, map(_on_host, trial.want)
    sizes = np.maximum(np.linalg.norm(want_out, axis=-1), 1e-30)
    out_error = np.linalg.norm(out - want_out, axis=-1) / sizes
    lse_error = np.subtract(lse, want_lse, out=np.zeros_like(lse), where=lse != want_lse)
    repeats = all(
        np.array_equal(a, b, equal_nan=True)
        for other in others
        for a, b in zip(first, other, strict=True)
    )
    return Verdict(float(np.maximum(out_error.max(), np.abs(lse_error).max())), repeats)


def _on_host(x: jax.Array) -> np.ndarray:
    return np.asarray(x, np.float32)


jitted_attend = jax.jit(lambda inputs, pattern: attend(inputs, pattern)[:2])
reference = jax.jit(reference_attention)


def causal_mask(length: int) -> np.ndarray:
    return np.tri(length, dtype=bool)


def _prefill(setting: Setting, pattern: Pattern, mask: np.ndarray | None = None) -> Trial:
    q, k, v = setting.qkv(setting.length, setting.length)
    seen = attention_mask(q, k, pattern, backend="xla") if mask is None else mask
    run = functools.partial(jitted_attend, setting.inputs(q, k, v), pattern)
    return Trial(run, reference(q, k, v, seen))


def dense(setting: Setting) -> Trial:
    return _prefill(setting, Dense(), causal_mask(setting.length))


def window_and_sinks(setting: Setting) -> Trial:
    window, (i, j) = setting.length // 5, np.ogrid[: setting.length, : setting.length]
    mask = (j <= i) & ((j < 4) | (i - j < window))
    return _prefill(setting, AShape(initial=4, local=window), mask)


def blocks(setting: Setting, block_size: int = 64) -> Trial:
    num_blocks, block_of = -(-setting.length // block_size), np.arange(setting.length) // block_size
    lists = np.random.default_rng(0).integers(num_blocks, size=(NUM_Q_HEADS, num_blocks, 4))
    lists[..., 0] = np.arange(num_blocks)
    listed = (lists[..., None] == block_of).any(axis=2)[:, block_of]
    return _prefill(setting, Blocks(lists, block_size), listed & causal_mask(setting.length))


def lines(setting: Setting) -> Trial:
    columns, offsets = np.random.default_rng(0).integers(setting.length, size=(2, NUM_Q_HEADS, 250))
    return _prefill(setting, Lines(columns, offsets[:, :2]))


def dual_chunk(setting: Setting) -> Trial:
    q, k, v = setting.qkv(setting.length, setting.length)
    chunks = DualChunk(setting.length // 4, setting.length // 20)
    inputs, index = setting.inputs(q, k, v, chunks=chunks), jnp.arange(setting.length)[None]
    chunk = np.arange(setting.length) // chunks.chunk_len
    chunks_back = np.where(causal_mask(setting.length), np.minimum(chunk[:, None] - chunk, 2), -1)
    rotated_k, positions = inputs.positions.rotate_keys(k, index), inputs.positions
    rotated_q = positions.rotate_queries(q, index, [Rotation(index, n) for n in range(3)])
    states = [reference(rotated_q[n], rotated_k, v, chunks_back == n) for n in range(3)]
    return Trial(functools.partial(jitted_attend, inputs, Dense()), _merged(states))


def paged(setting: Setting, q_len: int) -> Trial:
    """Sequences of several lengths in shuffled pages, with NaN in the slots that are not theirs."""
    capacity = round_up(setting.length, PAGE_SIZE)
    q, k, v = setting.qkv(q_len, capacity, batch=4)
    lens = np.array([setting.length, q_len, capacity - 17, capacity])
    keys, queries = np.arange(capacity), lens[:, None] - q_len + np.arange(q_len)
    is_real = (keys < lens[:, None])[..., None, None]
    inputs = setting.inputs(q, jnp.where(is_real, k, jnp.nan), jnp.where(is_real, v, jnp.nan), lens)
    table = np.random.default_rng(0).permutation(4 * capacity // PAGE_SIZE)
    slots = (np.argsort(table)[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()
    kv = dataclasses.replace(
        inputs.kv,
        k=inputs.kv.k[slots],
        v=inputs.kv.v[slots],
        page_table=jnp.asarray(table.reshape(4, -1), jnp.int32),
        page_size=PAGE_SIZE,
    )
    run = functools.partial(jitted_attend, dataclasses.replace(inputs, kv=kv), Dense())
    return Trial(run, reference(q, k, v, keys <= queries[:, None, :, None]))


def cascade(setting: Setting) -> Trial:
    batch = setting.backend.max_cascade_heads(setting.head_dim) // (NUM_Q_HEADS // NUM_KV_HEADS)
    q, k, v = setting.qkv(1, setting.length, batch)
    common = setting.length // 32 * 16
    k, v = (x.at[:, :common].set(x[0, :common]) for x in (k, v))
    rows = jnp.arange(batch)
    shared = SharedPrefixes(
        members=rows[None], lens=jnp.full(1, common), places=rows, busy_groups=1
    )
    program = jax.jit(lambda inputs: attend_cascade(inputs, shared)[:2])
    return Trial(functools.partial(program, setting.inputs(q, k, v)), reference(q, k, v, True))


def estimation(setting: Setting) -> Trial:
    """Both probe kernels: the last queries' attention by key and by offset, and its total."""
    length = setting.length
    q, k, v = setting.qkv(PROBE_ROWS, length)
    offsets = np.arange(length - PROBE_ROWS, length)[:, None] - np.arange(length)
    keys = np.repeat(_on_host(k[0]), NUM_Q_HEADS // NUM_KV_HEADS, axis=1)
    scores = np.einsum("thd,shd->hts", _on_host(q[0]), keys) * setting.head_dim**-0.5
    weights = np.where(offsets >= 0, np.exp(scores), 0)
    weights /= weights.sum(axis=-1, keepdims=True)
    by_offset = [np.bincount(np.maximum(offsets, 0).ravel(), x.ravel(), length) for x in weights]

    @jax.jit
    def program(inputs: AttentionInputs) -> State:
        sums = jnp.concatenate(probes.line_scores(inputs))[..., :length]
        return sums, jnp.log(sums.sum(-1))

    sums = jnp.asarray([weights.sum(axis=1), by_offset])
    return Trial(functools.partial(program, setting.inputs(q, k, v)), (sums, jnp.log(sums.sum(-1))))


def merge(setting: Setting) -> Trial:
    outs = [setting.draw(seed, 1, setting.length, NUM_Q_HEADS) for seed in range(5)]
    lses = [out[..., 0].astype(jnp.float32) for out in outs]
    run = functools.partial(jax.jit(setting.backend.merge), outs, lses)
    return Trial(run, _merged(list(zip(outs, lses, strict=True))))


def _merged(states: list[State]) -> State:
    outs, lses = (jnp.stack(x).astype(jnp.float32) for x in zip(*states, strict=True))
    return (outs * jax.nn.softmax(lses, axis=0)[..., None]).sum(0), jax.nn.logsumexp(lses, axis=0)


CHECKS: dict[str, Callable[[Setting], Trial]] = {
    "dense": dense,
    "window and sinks": window_and_sinks,
    "blocks": blocks,
    "lines": lines,
    "dual chunk": dual_chunk,
    "paged prefill": functools.partial(paged, q_len=100),
    "split-KV decode": functools.partial(paged, q_len=1),
    "cascade decode": cascade,
    "estimation": estimation,
    "merge": merge,
}


def fp8_cache(setting: Setting, q_len: int) -> Trial:
    q, k, v = setting.qkv(q_len, round_up(setting.length, PAGE_SIZE))
    inputs, centres = setting.inputs(q, k, v, np.array([setting.length])), k[0, 0]
    kv = dataclasses.replace(
        inputs.kv,
        k=to_fp8_bits(inputs.kv.k),
        v=to_fp8_bits(inputs.kv.v),
        centres=inputs.kv.k[0],
    )
    k, v = (x[:, : setting.length].astype(FP8).astype(x.dtype) for x in (k, v))
    causal = np.tri(q_len, setting.length, setting.length - q_len, bool)
    run = functools.partial(jitted_attend, dataclasses.replace(inputs, kv=kv), Dense())
    return Trial(run, reference(q, k + centres, v, causal))


def latent_decode(setting: Setting) -> Trial:
    setting, rank = dataclasses.replace(setting, head_dim=LATENT_DIM), 512
    q, latents, _ = setting.qkv(1, round_up(setting.length, PAGE_SIZE))
    latents = latents[:, :, :1]
    inputs = setting.inputs(q, latents, latents, np.array([setting.length]))
    inputs = dataclasses.replace(inputs, kv=dataclasses.replace(inputs.kv, value_dim=rank))
    real = latents[:, : setting.length]
    out, lse = reference(q, real, real, True)
    return Trial(functools.partial(jitted_attend, inputs, Dense()), (out[..., :rank], lse))


def narrow_values(setting: Setting) -> Trial:
    """DeepSeek's heads, once they are expanded."""
    setting = dataclasses.replace(setting, head_dim=192)
    q, k, v = setting.qkv(setting.length, setting.length)
    out, lse = reference(q, k, v, causal_mask(setting.length))
    run = functools.partial(jitted_attend, setting.inputs(q, k, v[..., :128]), Dense())
    return Trial(run, (out[..., :128], lse))


def segments(setting: Setting) -> Trial:
    q, k, v = setting.qkv(setting.length, setting.length)
    ids = np.arange(setting.length) * 7 // setting.length % 3
    run = functools.partial(
        attention, q, k, v, segment_ids=ids[None], return_lse=True, backend=setting.backend.name
    )
    mask = (ids[:, None] == ids) & causal_mask(setting.length)
    return Trial(run, reference(q, k, v, mask))


def backward(setting: Setting, is_sparse: bool) -> Trial:
    q, k, v = setting.qkv(setting.length, setting.length)
    lines = np.random.default_rng(0).integers(setting.length, size=(2, q.shape[2], 100))
    pattern: Pattern = Lines(lines[0], lines[1, :, :2]) if is_sparse else Dense()
    ours = functools.partial(attention, pattern=pattern, backend=setting.backend.name)
    mask = attention_mask(q, k, pattern, backend="xla")
    return _gradients(setting, (q, k, v), ours, lambda *arrays: reference(*arrays, mask)[0])


def mods_backward(setting: Setting) -> Trial:
    backends = (setting.backend.name, "xla")
    ours, exact = (functools.partial(modified_attention, backend=name) for name in backends)
    return _gradients(setting, setting.qkv(setting.length, setting.length), ours, exact)


def _gradients(setting: Setting, qkv: Sequence[jax.Array], ours: Any, exact: Any) -> Trial:
    """A row is all the gradients of one token, since some queries' own are nearly zero."""
    cotangent = setting.draw(3, *qkv[0].shape[:3])

    def gradients(function: Callable[..., jax.Array], *arrays: jax.Array) -> State:
        out, back = jax.vjp(function, *arrays)
        by_token = jnp.concatenate(back(cotangent.astype(out.dtype)), axis=2)
        return _as_rows(by_token.reshape(setting.length, -1))

    want = gradients(exact, *(x.astype(jnp.float32) for x in qkv))
    return Trial(functools.partial(jax.jit(functools.partial(gradients, ours)), *qkv), want)


def matmul(setting: Setting, weight_type: str | None, count: int, num_tokens: int) -> Trial:
    """Tiles of tokens into a stack of `count` matrices; with no `weight_type`, unquantized ones."""
    with quantized_matmul.backend(setting.backend.name):
        rng, mma = np.random.default_rng(0), quantized_matmul.mma_for(jnp.dtype(setting.dtype))
    assert mma is not None
    quantized = rng.integers(-8, 8, (count, 128, 1024))
    weights, exact = (
        Weights(jnp.asarray(quantized, weight_type or setting.dtype)),
        quantized,
    )
    if weight_type is not None:
        scales, zeros = rng.uniform(0.5, 2, (count, 128, 8)), rng.integers(-2, 2, (count, 128, 8))
        weights = weights._replace(scales=jnp.float32(scales), zeros=jnp.int8(zeros))
        exact = (quantized - zeros.repeat(128, axis=2)) * scales.repeat(128, axis=2)
    x = jnp.asarray(rng.normal(size=(count, num_tokens, 1024)), setting.dtype)
    owners = jnp.arange(count, dtype=jnp.int32)[::-1]
    program = jax.jit(lambda *inputs: _as_rows(grouped_gemm.multiply(mma, *inputs)))
    want = np.einsum("nti,noi->nto", np.asarray(x, np.float64), exact[::-1])
    return Trial(functools.partial(program, x, weights, owners), _as_rows(jnp.float32(want)))


def delta_rule(setting: Setting, length: int | None = None) -> Trial:
    """Against the recurrence, a token at a time. The last state's rows follow the output's."""
    setting = dataclasses.replace(setting, head_dim=128)
    v, q, k = setting.qkv(length or setting.length, length or setting.length)
    g, beta = -jnp.abs(jnp.float32(v[..., 0])) / 100, jax.nn.sigmoid(jnp.float32(v[..., 1]))
    state = jnp.float32(setting.draw(3, v.shape[2], 1, 128)).swapaxes(0, 1)

    def rows(out: jax.Array, state: jax.Array) -> State:
        return _as_rows(jnp.concatenate([x.reshape(-1, 128) for x in (out, state)]))

    def step(state: jax.Array, token: Tokens) -> tuple[jax.Array, jax.Array]:
        return DeltaRule(None).step(token, state, Steps(*jnp.zeros((3, 1), jnp.int32)))[::-1]

    last, out = jax.lax.scan(step, state, Tokens(*(x.swapaxes(0, 1) for x in (q, k, v, g, beta))))
    options: dict[str, Any] = {"normalize_qk": True, "backend": setting.backend.name}
    options |= {"initial_state": state, "return_state": True}
    return Trial(lambda: rows(*gated_delta_rule(q, k, v, g, beta, **options)), rows(out, last))


def convolution(setting: Setting) -> Trial:
    """A decode row, and a draft that continues it. The states' rows follow the output's."""
    rng = np.random.default_rng(0)
    x, states, filters = (
        jnp.asarray(rng.normal(size=(*shape, 1024)), setting.dtype) for shape in ([2], [3, 3], [4])
    )

    def rows(conv: CausalConv, x: jax.Array, states: jax.Array) -> State:
        out, states = conv.step(x, states, Steps(*jnp.array([[1, 1], [1, 2], [0, 1]])))
        return _as_rows(jnp.concatenate([out, *states]))

    program = jax.jit(functools.partial(rows, CausalConv(filters, has_kernels=True)))
    want = rows(CausalConv(filters), jnp.float32(x), jnp.float32(states))
    return Trial(functools.partial(program, x, states), want)


def query_blocks(setting: Setting, q_len: int) -> Trial:
    """With the indexer's kernels. Its scores are whole numbers, so they are exact and often tie."""
    setting, rng = dataclasses.replace(setting, head_dim=256), np.random.default_rng(0)
    (q, k, v), num_blocks = setting.qkv(q_len, setting.length), setting.length // 4
    capacity, count = round_up(8 * setting.length, 64), num_blocks // 4
    queries, keys = (rng.integers(-2, 3, (*x, 128)) for x in ((q_len, 4), (capacity,)))
    best = np.argsort(-(queries @ keys.T).clip(0).sum(1), kind="stable")[:, :count]
    listed = (best[..., None] % num_blocks == np.arange(setting.length) // 4).any(1)

    @jax.jit
    def program(queries: jax.Array, keys: jax.Array) -> State:
        index = IndexQueries(queries, jnp.full((1, q_len), capacity))
        paged = PagedKV.from_dense(keys, keys, jnp.array([capacity]))
        pattern = QueryBlocks(setting.backend.best_blocks(index, paged, count)[1] % num_blocks)
        return attend(setting.inputs(q, k, v), pattern)[:2]

    arrays = (jnp.asarray(x[None], setting.dtype) for x in (queries, keys[:, None]))
    mask = listed & causal_mask(setting.length)[-q_len:]
    return Trial(functools.partial(program, *arrays), reference(q, k, v, mask))


def _as_rows(x: jax.Array) -> State:
    return x, jnp.zeros(x.shape[:-1])


FEATURE_CHECKS: dict[str, Callable[[Setting], Trial]] = {
    "fp8 cache prefill": functools.partial(fp8_cache, q_len=100),
    "fp8 cache decode": functools.partial(fp8_cache, q_len=1),
    "latent decode": latent_decode,
    "narrow values": narrow_values,
    "segments": segments,
    "dense backward": functools.partial(backward, is_sparse=False),
    "lines backward": functools.partial(backward, is_sparse=True),
    "mods backward": mods_backward,
    "int4 decode": functools.partial(matmul, weight_type="int4", count=1, num_tokens=1),
    "int8 decode": functools.partial(matmul, weight_type="int8", count=1, num_tokens=16),
    "fp8 experts": functools.partial(matmul, weight_type=FP8, count=3, num_tokens=32),
    "experts": functools.partial(matmul, weight_type=None, count=3, num_tokens=128),
    "delta rule prefill": delta_rule,
    "delta rule decode": functools.partial(delta_rule, length=1),
    "convolution decode": convolution,
    "indexed prefill": functools.partial(query_blocks, q_len=20),
    "indexed decode": functools.partial(query_blocks, q_len=1),
}
