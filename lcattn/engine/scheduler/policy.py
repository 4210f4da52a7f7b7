"""How a model attends: its pattern and positions, and the lengths that they allow."""

import dataclasses
import inspect
import re
from collections.abc import Callable

from lcattn.attn import patterns
from lcattn.attn.paged.spec import CacheSpec
from lcattn.attn.patterns import Dense, ModelPattern, Pattern, SlidingWindow
from lcattn.attn.patterns.base import Window
from lcattn.attn.positions.dual_chunk import DualChunk
from lcattn.checkpoints.checkpoint import Checkpoint
from lcattn.models.config import ModelConfig, trained_length, with_dual_chunk

MAX_LENGTH = 2**29
"""Keeps sums of token indices within int32."""
TOO_LONG = "maximum context length"
"""Agents look for these words in an error, and then shorten their history."""

_PATTERN_NAMES: dict[str, Callable[..., Pattern]] = {
    "dense": Dense,
    "sliding-window": SlidingWindow,
    "a-shape": patterns.AShape,
    "vertical-slash": patterns.VerticalSlash,
    "block-sparse": patterns.BlockSparse,
    "adaptive": patterns.Adaptive,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Policy:
    config: ModelConfig
    pattern: ModelPattern
    dense_up_to: int  # Prompts no longer than this ignore `pattern`.
    any_length: bool = False  # for measuring how the model fails past its trained length

    @classmethod
    def choose(
        cls,
        config: ModelConfig,
        pattern: ModelPattern | str | None,
        dual_chunk: DualChunk | str | None,
        checkpoint: Checkpoint | None,
    ) -> "Policy":
        """Applies the user's choices. "auto" takes the checkpoint's own."""
        dense_up_to = 0
        if isinstance(pattern, str) and pattern == "auto":
            pattern = checkpoint.patterns if checkpoint else None
            dense_up_to = config.sparse_threshold if pattern else 0
        elif isinstance(pattern, str):
            pattern = _parse_pattern(pattern)
        if pattern is None:
            pattern = Dense()
        if not isinstance(pattern, ModelPattern):
            raise ValueError(
                f"pattern={pattern!r} must be 'auto', a pattern such as Adaptive(), "
                "or load_patterns(...)"
            )
        pattern = pattern.as_it_stands()
        pattern.check_model(config.num_layers, config.num_q_heads)
        if config.indexer is not None and pattern != Dense():
            raise ValueError(
                f"this model's indexer picks its keys, so {pattern} cannot; leave it out"
            )
        chunks = _parse_dual_chunk(dual_chunk, config)
        policy = cls(
            config=with_dual_chunk(config, chunks), pattern=pattern, dense_up_to=dense_up_to
        )
        if chunks and chunks != config.dual_chunk and chunks.chunk_size > policy.trained_length:
            raise ValueError(
                f"chunk_size={chunks.chunk_size:,} is past the {policy.trained_length:,} positions "
                f"that the model was trained on; try {policy._suggested_chunks()}"
            )
        return policy

    def for_prompt(self, prompt_len: int) -> ModelPattern:
        return self.pattern if prompt_len > self.dense_up_to else Dense()

    def window(self, spec: CacheSpec) -> Window | None:
        """The only keys that such a layer ever reads, if there are any that it does not."""
        return self.pattern.cache_window or (None if spec.window is None else Window(spec.window))

    @property
    def trained_length(self) -> int:
        return trained_length(self.config)

    @property
    def dual_chunk(self) -> DualChunk | None:
        return self.config.dual_chunk

    @property
    def max_length(self) -> int:
        """The longest sequence that keeps every distance within what the model has learned."""
        window = self.pattern.cache_window
        if self.any_length or (window and window.size + window.sinks <= self.trained_length):
            return MAX_LENGTH
        return MAX_LENGTH if self.config.dual_chunk_extends else self.config.max_position

    def check_length(self, length: int, what: str, max_model_len: int | None = None) -> None:
        """Raises ValueError if `what`, which is `length` tokens long, is too long for the model."""
        if length > self.max_length:
            extend = f", or extend the model with {self._suggested_chunks()}"
            raise ValueError(
                f"{what} is past the model's limit of {self.max_length:,} tokens, its "
                f"{TOO_LONG}; shorten it"
                + (extend if self.max_length < MAX_LENGTH and not self.config.indexer else "")
            )
        if max_model_len is not None and length > max_model_len:
            raise ValueError(
                f"{what} is past max_model_len={max_model_len:,}, the {TOO_LONG}; shorten it, "
                f"or raise max_model_len (--max-model-len) to {length}"
            )

    def _suggested_chunks(self) -> str:
        chunk_size, local_size = self.trained_length * 3 // 4, self.trained_length // 8
        sizes = f"{chunk_size}, {local_size}"
        return f"dual_chunk=DualChunk({sizes}) (--dual-chunk {sizes.replace(' ', '')})"


def _parse_pattern(text: str) -> Pattern:
    """Reads `name` or `name:a,b`, where the numbers are the pattern's arguments."""
    name, _, arguments = text.partition(":")
    plain = {key.replace("-", ""): kind for key, kind in _PATTERN_NAMES.items()}
    kind = (plain | {"window": SlidingWindow}).get(re.sub(r"[-_ ]", "", name.lower()))
    if kind is None:
        raise ValueError(
            f"unknown attention pattern {name!r}; use auto, {', '.join(_PATTERN_NAMES)}"
        )
    return _call_with_numbers(kind, arguments, f"attention pattern {text!r}", f"{name}:")


def _parse_dual_chunk(value: DualChunk | str | None, config: ModelConfig) -> DualChunk | None:
    if value is None or isinstance(value, DualChunk):
        return value
    if value in ("auto", "off", False):
        return config.dual_chunk if value == "auto" else None
    if not isinstance(value, str):
        raise ValueError(f"dual_chunk={value!r} must be 'auto', 'off' or DualChunk(...)")
    return _call_with_numbers(DualChunk, value, f"dual chunk setting {value!r}", "auto, off or ")


def _call_with_numbers[T](kind: Callable[..., T], text: str, what: str, prefix: str) -> T:
    signature = inspect.signature(kind)
    try:
        words = [word.strip() for word in text.split(",")] if text else []
        arguments = signature.bind(*(int(w) if w.isdigit() else float(w) for w in words))
    except (TypeError, ValueError):
        usage = prefix + ",".join(name.upper() for name in signature.parameters)
        raise ValueError(f"cannot read the {what}; write {usage.rstrip(':')}") from None
    return kind(*arguments.args)
