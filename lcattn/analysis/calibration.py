"""Finds the cheapest vertical-slash budget at which each head reaches a recall."""

import numpy as np

from lcattn.analysis import layers
from lcattn.attn.patterns import PatternSet
from lcattn.attn.patterns.pattern_set import VERTICAL_SLASH, HeadPattern, LayerPattern
from lcattn.attn.patterns.vertical_slash import FORCED_COLUMNS, FORCED_OFFSETS
from lcattn.engine.engine import Engine

MIXES = ((1, 1 / 32), (1, 1 / 4), (1 / 4, 1))
"""Verticals and slashes, as shares of a budget's size. Recall grows with the size in each."""
_MAX_VERTICALS = 24576  # Each is copied for its head, so they take memory.


def ladders(length: int) -> np.ndarray:
    """Each mix's budgets in rising order, up to everything: [mixes, sizes, 2]."""
    sizes = np.geomspace(min(64, length), length, max(2, round(2 * np.log2(length / 64)) + 1))
    budgets = np.ceil(np.array(MIXES)[:, None] * sizes[:, None]).astype(int)
    return np.clip(budgets, (FORCED_COLUMNS, FORCED_OFFSETS), (_MAX_VERTICALS, 2**30))


def measure(layer: layers.Layer, budgets: np.ndarray) -> layers.Measured:
    """The layer with budgets [heads, 2], which are traced, so that one program serves them all."""
    heads = [HeadPattern(VERTICAL_SLASH, *budget) for budget in budgets.tolist()]
    length = layer.inputs.qkv[0].shape[1]
    return layer.measure(LayerPattern(heads, min(length, _MAX_VERTICALS), length))


def calibrate(engine: Engine, prompt: np.ndarray, recall: float) -> PatternSet:
    """Each entry's score is the recall that its head reached on `prompt`."""
    budgets = ladders(len(prompt))
    found = {
        x.number: _layer(x, budgets, recall) for x in layers.walk(engine, prompt, "Calibrating")
    }
    # A file has an entry for every layer, and a recurrent one ignores its own.
    unused, numbers = found[min(found)], range(len(engine.config.layer_specs))
    return PatternSet([found.get(n, unused) for n in numbers], name="calibrated")


def _layer(layer: layers.Layer, budgets: np.ndarray, target: float) -> dict[str, HeadPattern]:
    """Bisects each mix for all heads at once, and keeps the budget that computed the least."""
    num_heads, num_sizes = layer.inputs.qkv[0].shape[2], budgets.shape[1]
    best = [HeadPattern(VERTICAL_SLASH, *budgets[-1, -1].tolist())] * num_heads
    cost = np.full(num_heads, np.inf)
    for ladder in budgets:
        lo, hi = np.zeros(num_heads, int), np.full(num_heads, num_sizes)
        while (searching := lo < hi).any():
            middle = np.where(searching, (lo + hi) // 2, 0)
            recall, density, *_ = measure(layer, ladder[middle])
            enough = recall >= target
            for head in np.flatnonzero(enough & (density < cost)):
                first, second = ladder[middle[head]].tolist()
                best[head] = HeadPattern(VERTICAL_SLASH, first, second, float(recall[head]))
                cost[head] = density[head]
            # A size that falls short, and already costs more than the best, ends its search.
            lo = np.where(enough, lo, np.where(density >= cost, hi, np.maximum(lo, middle + 1)))
            hi = np.where(enough, middle, hi)
    return {str(head): entry for head, entry in enumerate(best)}
