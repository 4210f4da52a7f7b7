"""Measures a pattern against dense attention in every head of a model."""

import numpy as np

from lcattn.analysis import layers, pooling
from lcattn.analysis.report import Analysis
from lcattn.attn.patterns import Dense, ModelPattern
from lcattn.engine.engine import Engine


def chosen(engine: Engine, pattern: ModelPattern | str | None) -> ModelPattern:
    """The pattern that the user names, or else the model's own, which must not be dense."""
    if pattern is not None:
        return engine.processor.policy(pattern).pattern
    if isinstance(engine.config.policy.pattern, Dense):
        raise ValueError(
            "the model's own pattern is dense, which keeps everything; name one to measure, "
            "such as Adaptive() (--attention adaptive)"
        )
    return engine.processor.policy().pattern


def analyze(engine: Engine, prompt: np.ndarray, pattern: ModelPattern) -> Analysis:
    measured, dense_seconds, lowest = [], [], np.inf
    for layer in layers.walk(engine, prompt, "Analyzing"):
        measured.append(found := layer.measure(pattern.for_layer(layer.number)))
        dense_seconds.append(layer.dense[1])
        if found.recall.min() < lowest:  # This is the head that is pictured by default.
            lowest, head = found.recall.min(), int(found.recall.argmin())
            at_hand = {(layer.number, head): pooling.one_head(layer.inputs, head)}

    def pool(layer: int, head: int) -> pooling.Pooled:
        inputs = at_hand.get((layer, head))
        inputs = inputs or pooling.one_head(layers.inputs_of(engine, prompt, layer), head)
        return pooling.pool(inputs, head, inputs.as_in_model(pattern.for_layer(layer)))

    recall, density, error, seconds = map(np.array, zip(*measured, strict=True))
    return Analysis(
        pattern=str(pattern),
        backend=engine.config.backend.name,
        prompt_tokens=len(prompt),
        layers=layers.attending(engine),
        recall=recall,
        density=density,
        error=error,
        seconds=seconds,
        dense_seconds=np.array(dense_seconds),
        _pool=pool,
    )
