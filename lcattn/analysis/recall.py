"""Measures a pattern against dense attention in every head of a model."""

import numpy as np

from lcattn.analysis import layers, pooling
from lcattn.analysis.report import Analysis
from lcattn.attn.pattern_files import PatternSet, by_layer
from lcattn.attn.patterns import Dense, Pattern
from lcattn.generation.policy import Policy
from lcattn.generation.runner import Runner


def chosen(runner: Runner, pattern: Pattern | PatternSet | str | None) -> Pattern | PatternSet:
    """The pattern that the user names, or else the model's own, which must not be dense."""
    if pattern is not None:
        return Policy.choose(runner.policy.config, pattern, None, runner.checkpoint).pattern
    if isinstance(runner.policy.pattern, Dense):
        raise ValueError(
            "the model's own pattern is dense, which keeps everything; name one to measure, "
            "such as Adaptive() (--attention adaptive)"
        )
    return runner.policy.pattern


def analyze(runner: Runner, prompt: np.ndarray, pattern: Pattern | PatternSet) -> Analysis:
    patterns = by_layer(pattern, runner.policy.config.num_layers)
    measured, dense_seconds, lowest = [], [], np.inf
    for n, layer in enumerate(layers.walk(runner, prompt, "Analyzing")):
        measured.append(found := layer.measure(patterns[n]))
        dense_seconds.append(layer.dense[1])
        if found.recall.min() < lowest:  # This is the head that is pictured by default.
            lowest, head = found.recall.min(), int(found.recall.argmin())
            at_hand = {(n, head): pooling.one_head(layer.inputs, head)}

    def pool(layer: int, head: int) -> pooling.Pooled:
        inputs = at_hand.get((layer, head))
        inputs = inputs or pooling.one_head(layers.inputs_of(runner, prompt, layer), head)
        return pooling.pool(inputs, head, patterns[layer])

    recall, density, error, seconds = map(np.array, zip(*measured, strict=True))
    return Analysis(
        pattern=str(pattern),
        backend=runner.backend.name,
        prompt_tokens=len(prompt),
        recall=recall,
        density=density,
        error=error,
        seconds=seconds,
        dense_seconds=np.array(dense_seconds),
        _pool=pool,
    )
