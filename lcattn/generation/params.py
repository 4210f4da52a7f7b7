"""What a request asks for, and what it gets."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from lcattn.checks import real_number, set_fields, whole_number

DEFAULT_MAX_TOKENS = 256

_NOT_IMPLEMENTED = {  # Fields of generation_config.json that change the text, and their off value.
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "min_p": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "suppress_tokens": [],
    "typical_p": 1,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to pick tokens. A field left at None comes from the checkpoint's generation config.

    Attributes:
        max_tokens: the most tokens to generate.
        temperature: 0 picks the likeliest token.
        top_p: keeps the fewest likeliest tokens whose probabilities reach this, after `top_k`.
        top_k: keeps this many likeliest tokens; 0 keeps all.
        repetition_penalty: above 1, makes tokens of the prompt and the answer less likely.
        seed: fixes the random draws; fresh ones by default, unless the model is deterministic.
        stop: strings that end the answer. They are not part of its text.
    """

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        checks = {
            "max_tokens": lambda name, x: whole_number(name, x, 1),
            "temperature": lambda name, x: real_number(name, x, above=None),
            "top_p": lambda name, x: real_number(name, x, at_most=1),
            "top_k": lambda name, x: whole_number(name, x, 0),
            "repetition_penalty": real_number,
            "seed": lambda name, x: whole_number(name, x, 0, 2**64 - 1),
            "stop": _stop_strings,
        }
        for name, check in checks.items():
            if (value := getattr(self, name)) is not None:
                set_fields(self, **{name: check(name, value)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """One answer.

    Attributes:
        text: the answer without special tokens or a stop string; None with no tokenizer.
        token_ids: the generated tokens, up to the one that ended the answer.
        finish_reason: "stop" for an end-of-text token or a stop string, or "length".
        prompt_tokens: the length of the prompt.
        cached_tokens: how many of them were taken from the cache, and not computed.
        pattern: the attention pattern that the prompt ran with.
        backend: "pallas" or "xla".
        density: the share of dense causal attention's tiles that were computed for the prompt.
    """

    text: str | None
    token_ids: list[int]
    finish_reason: str
    prompt_tokens: int
    cached_tokens: int
    pattern: str
    backend: str
    density: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """`SamplingParams` with every field decided."""

    max_tokens: int = DEFAULT_MAX_TOKENS
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    seed: int = 0
    stop: tuple[str, ...] = ()

    @classmethod
    def from_generation_config(cls, fields: Mapping[str, Any]) -> "Sampling":
        """A checkpoint's defaults."""
        unused = [k for k, off in _NOT_IMPLEMENTED.items() if fields.get(k) not in (None, off)]
        if unused:
            warnings.warn(
                f"generation_config.json sets {', '.join(unused)}, which lcattn does not apply",
                stacklevel=3,
            )
        try:
            params = SamplingParams(
                max_tokens=fields.get("max_new_tokens"),
                temperature=fields.get("temperature") if fields.get("do_sample") else 0,
                top_p=fields.get("top_p"),
                top_k=None if fields.get("top_k") == -1 else fields.get("top_k"),
                repetition_penalty=fields.get("repetition_penalty"),
                stop=fields.get("stop_strings"),
            )
        except ValueError as error:
            raise ValueError(f"generation_config.json: {error}") from None
        return cls(temperature=1.0)._under(params)

    def for_request(self, params: SamplingParams, room: int, seed: int) -> "Sampling":
        """These defaults under a request's own fields. A default length shrinks to fit `room`."""
        max_tokens = max(1, min(self.max_tokens, room))
        return dataclasses.replace(self, max_tokens=max_tokens, seed=seed)._under(params)

    def _under(self, params: SamplingParams) -> "Sampling":
        given = {name: value for name, value in vars(params).items() if value is not None}
        return dataclasses.replace(self, **given)


def _stop_strings(name: str, stop: Any) -> tuple[str, ...]:
    strings = tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"{name}={stop!r} must be a non-empty string, or a list of them")
    return strings
