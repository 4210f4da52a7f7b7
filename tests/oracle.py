"""Attention from the definitions, in float64 NumPy or by autodiff. It uses nothing of lcattn."""

import jax
import jax.numpy as jnp
import numpy as np

TOLERANCE = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


def draw(seed, batch, q_len, kv_len, heads=4, kv_heads=2, head_dim=64, dtype="float32"):
    rng = np.random.default_rng(seed)
    shapes = [(batch, q_len, heads, head_dim)] + [(batch, kv_len, kv_heads, head_dim)] * 2
    return [jnp.asarray(rng.standard_normal(shape, np.float32), dtype) for shape in shapes]


def spoil_padding(x, lens):
    return jnp.where((np.arange(x.shape[1]) < np.array(lens)[:, None])[..., None, None], x, jnp.nan)


def rotate(x, positions, theta):
    """x [n, heads, D] as complex numbers, times exp(i * angle)."""
    if theta is None:
        return x
    half = x.shape[-1] // 2
    angles = np.asarray(positions)[:, None, None] * theta ** (-np.arange(half) / half)
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], axis=-1)


def logits(q, k, i, *, theta=None, chunks=None, seen_from=None, prompt_len=None, probing=False):
    """Unscaled logits [H, T, S] of queries q [T, H, D], which are the tokens `i`."""
    j = np.arange(len(k))
    k = np.repeat(k, q.shape[1] // k.shape[1], axis=1)
    at = i if seen_from is None else seen_from

    def product(q_positions, k_positions):
        a, b = rotate(q, q_positions, theta), rotate(k, k_positions, theta)
        return a.transpose(1, 0, 2) @ b.transpose(1, 2, 0)

    if chunks is None:
        return product(at, j)
    size, trained = chunks.chunk_size, chunks.original_max_position
    c = size - chunks.local_size
    r, back = at % c, at[:, None] // c - j // c
    successive = r + c if probing else np.minimum(r + c, size)
    inter = r + size if probing else np.full_like(r, min(2 * c - 1, size))
    result = np.select(
        [back <= 0, back == 1],
        [product(r, j % c), product(successive, j % c)],
        product(inter, j % c),
    )
    if trained:
        length = np.maximum(prompt_len or len(k), j + 1)
        gain = np.maximum(1, 1 + 0.1 * np.log(length / trained))
        result = result * gain[i][:, None] * gain
    return result


def softmax(scores, mask):
    """Weights and lse; a row with no key gives zeros and -inf."""
    scores = np.where(mask, scores, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1)
    return np.exp(scores - np.where(np.isinf(lse), 0, lse)[..., None]), lse


def attend(
    q,
    k,
    v,
    rule,
    *,
    q_lens=None,
    kv_lens=None,
    scale=None,
    window=None,
    soft_cap=None,
    bias=None,
    **positions,
):
    """`rule` is a mask [B, H, T, S] or a function of token indices (i, j).

    `window=(w, sinks)` sees the keys behind the window from cache-relative positions.
    """
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    out, lse = np.zeros((*q.shape[:-1], v.shape[-1])), np.full(q.shape[:-1], -np.inf)
    for b in range(len(q)):
        t = q.shape[1] if q_lens is None else q_lens[b]
        s = k.shape[1] if kv_lens is None else kv_lens[b]
        if not t or not s:
            continue
        i, j = np.arange(s - t, s), np.arange(s)
        scores = logits(q[b, :t], k[b, :s], i, **positions)
        if window is not None:
            seen_from = np.minimum(i, sum(window) - 1)
            far = logits(q[b, :t], k[b, :s], i, seen_from=seen_from, **positions)
            scores = np.where(i[:, None] - j < window[0], scores, far)
        mask = rule(i[:, None], j) if callable(rule) else np.asarray(rule)[b, :, :t, :s]
        scores = scores * (scale or q.shape[-1] ** -0.5)
        scores = soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores
        weights, row_lse = softmax(scores if bias is None else scores + bias[:, :t, :s], mask)
        values = np.repeat(v[b, :s], q.shape[2] // v.shape[2], axis=1).transpose(1, 0, 2)
        out[b, :t], lse[b, :t] = (weights @ values).transpose(1, 0, 2), row_lse.T
    return out, lse


def causal(i, j):
    return j <= i


def first_and_last(initial, local):
    return lambda i, j: (j <= i) & ((j < initial) | (i - j < local))


def lines_mask(columns, offsets, q_len, kv_len):
    """The documented rounding of `Lines`, one tile at a time: [H, T, S]."""
    mask = np.zeros((len(columns), q_len, kv_len), bool)
    for head, (own_columns, own_offsets) in enumerate(zip(columns, offsets, strict=True)):
        mask[head, :, [j for j in own_columns if 0 <= j < kv_len]] = True
        for row in range(0, q_len, 128):
            first = kv_len - q_len + row
            asked = {first + r - s for s in [0, *own_offsets] if s >= 0 for r in range(128)}
            floor = np.inf
            for key in sorted(asked, reverse=True):
                if 0 <= key < floor:
                    top = key // 16 * 16 + 16
                    floor = top - 192
                    mask[head, row : row + 128, max(floor, 0) : top] = True
    return mask & causal(np.arange(kv_len - q_len, kv_len)[:, None], np.arange(kv_len))


def mask_of(pattern, q, k, *, q_lens=None, kv_lens=None, causal=True):
    """[B, H, T, S], by what the manual says of the pattern of that name and those attributes."""
    q, k = (np.asarray(x, np.float64) for x in (q, k))
    mask = np.zeros((len(q), q.shape[2], q.shape[1], k.shape[1]), bool)
    for b in range(len(q)):
        t = q.shape[1] if q_lens is None else q_lens[b]
        s = k.shape[1] if kv_lens is None else kv_lens[b]
        i, j = np.arange(s - t, s)[:, None], np.arange(s)
        if t and s:
            seen = _selected(pattern, q[b, :t], k[b, :s], i, j)
            mask[b, :, :t, :s] = seen & ((j <= i) | (not causal))
    return mask


def _selected(pattern, q, k, i, j):
    match type(pattern).__name__:
        case "Dense" | "NoneType":
            return True
        case "SlidingWindow":
            return (j < pattern.sinks) | (abs(i - j) < pattern.window)
        case "AShape":
            return (j < pattern.initial) | (abs(i - j) < pattern.local)
        case "Lines":
            columns, offsets = (np.asarray(x).tolist() for x in (pattern.columns, pattern.offsets))
            return lines_mask(columns, offsets, len(i), len(j))
        case "VerticalSlash":
            weights, _ = softmax(logits(q[-64:], k, i[-64:, 0]) * q.shape[-1] ** -0.5, j <= i[-64:])
            by_offset = [np.bincount(abs(i[-64:] - j).ravel(), w.ravel()) for w in weights]
            columns = _best(weights.sum(1), j < 30, pattern.verticals)
            offsets = _best(
                np.array(by_offset), j < np.clip(pattern.slashes, 50, 100), pattern.slashes
            )
            return lines_mask(columns.tolist(), offsets.tolist(), len(i), len(j))
        case "Blocks":
            return _in_blocks(np.asarray(pattern.indices), pattern.block_size, len(i), j)
        case "BlockSparse":
            return _best_blocks(q, k, i, j, pattern.top_k, pattern.block_size)
        case "Adaptive":  # Its choice rests on a sample, unless it has room for no choice.
            assert pattern.max_density < 1e-6
            return _best_blocks(q, k, i, j, 0, 128)
    raise NotImplementedError(pattern)


def _best(scores, is_kept, count):
    return np.argsort(np.where(is_kept, -np.inf, -scores))[..., : max(count, is_kept.sum())]


def _best_blocks(q, k, i, j, count, size):
    def means(x):
        return np.stack([x[n : n + size].mean(0) for n in range(0, len(x), size)])

    scores = logits(means(q), means(k), np.zeros(-(-len(q) // size)))
    blocks, chosen = np.arange(scores.shape[2]), np.full(scores.shape, -1)
    for n in range(scores.shape[1]):
        own = i[n * size : (n + 1) * size] // size
        is_kept = (blocks == 0) | np.isin(blocks, own)
        best = _best(np.where(blocks <= own.max(), scores[:, n], -np.inf), is_kept, count)
        chosen[:, n, : best.shape[1]] = best
    return _in_blocks(chosen, size, len(i), j)


def _in_blocks(indices, size, q_len, j):
    return np.repeat((indices[..., None] == j // size).any(2), size, axis=1)[:, :q_len]


def assert_state(got, want, dtype):
    tolerance = TOLERANCE[str(jnp.dtype(dtype))]
    assert got[0].dtype == jnp.dtype(dtype) and got[1].dtype == jnp.float32
    for actual, expected in zip(got, want, strict=True):
        actual = np.asarray(actual, np.float64)
        np.testing.assert_allclose(
            actual, expected, atol=tolerance, rtol=tolerance / 2, equal_nan=False
        )


def loss(out, lse):
    """Depends on every entry of both, each with another weight."""
    rng = np.random.default_rng(0)
    lse = jnp.where(jnp.isinf(lse), 0, lse)
    return sum((x.astype(jnp.float32) * rng.standard_normal(x.shape)).sum() for x in (out, lse))


def quadratic(q, k, v, mask, soft_cap=None):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bthd,bshd->bhts", q, k, precision="highest") * q.shape[-1] ** -0.5
    scores = soft_cap * jnp.tanh(scores / soft_cap) if soft_cap else scores
    weights = jnp.where(mask, jnp.exp(scores), 0)
    total = jnp.where(mask.any(-1), weights.sum(-1), 1)
    out = jnp.einsum("bhts,bshd->bthd", weights / total[..., None], v, precision="highest")
    return out, jnp.log(total).swapaxes(1, 2)


def gradients(function, *arrays):
    return jax.jit(jax.grad(lambda xs: loss(*function(*xs))))(arrays)
