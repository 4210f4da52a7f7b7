"""What a request asks for, and what it gets."""

import copy
import dataclasses
import functools
import json
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from lcattn.checks import real_number, set_fields, signed_number, whole_number

DEFAULT_MAX_TOKENS = 256
MAX_SAMPLES = 16384

_NOT_IMPLEMENTED = {  # Fields of generation_config.json that change the text, and their off value.
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "suppress_tokens": [],
    "typical_p": 1,
}


def _stop_strings(name: str, stop: Any) -> tuple[str, ...]:
    strings = tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"{name}={stop!r:.60} must be a non-empty string, or a list of them")
    return strings


def _choices(name: str, choices: Any) -> tuple[str, ...]:
    is_list = isinstance(choices, list | tuple) and all(isinstance(x, str) for x in choices)
    if not is_list or not choices:
        raise ValueError(f"{name}={choices!r:.60} must be a list of strings, like ['yes', 'no']")
    return tuple(choices)


def _logit_bias(name: str, bias: Any) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise ValueError(f"{name}={bias!r:.60} must map token ids to numbers, like {{42: -100}}")
    checked = {}
    for token, amount in bias.items():
        if isinstance(token, str) and token.isdecimal():  # JSON's keys are strings.
            token = int(token)
        checked[whole_number(f"{name}'s token id", token, 0)] = signed_number(
            f"{name}[{token}]", amount
        )
    return checked


def _token_ids(name: str, ids: Any) -> tuple[int, ...]:
    if isinstance(ids, str | bytes | Mapping) or not isinstance(ids, Iterable):
        raise ValueError(f"{name}={ids!r:.60} must be a list of token ids")
    return tuple(whole_number(f"an id in {name}", token, 0) for token in ids)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name}={value!r:.60} must be True or False")
    return value


def _schema(name: str, schema: Any) -> dict[str, Any]:
    """A copy, in JSON's types."""
    try:
        plain = json.loads(schema if isinstance(schema, str) else json.dumps(schema))
    except (TypeError, ValueError, RecursionError):
        plain = None
    if not isinstance(plain, dict):
        raise ValueError(
            f"{name}={schema!r:.60} must be a JSON schema, like {{'type': 'object'}}; for a "
            "pydantic class, pass its model_json_schema()"
        )
    return plain


def _regex(name: str, regex: Any) -> str:
    if not isinstance(regex, str) or not regex:
        raise ValueError(f"{name}={regex!r:.60} must be a non-empty string, like '[0-9]+'")
    return regex


def _whole(least: int, *most: int) -> Callable[[str, Any], int]:
    return lambda name, value: whole_number(name, value, least, *most)


_not_negative = partial(real_number, above=None)


def _field(check: Callable[[str, Any], Any], unset: Any, help: str, **options: Any) -> Any:
    """`unset` is the value if neither the request nor the checkpoint gives one."""
    options = {"default": None} | options
    return dataclasses.field(**options, metadata={"check": check, "unset": unset, "help": help})


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to pick tokens. A field left at None comes from the checkpoint's generation config.

    Attributes:"""

    # The flags, the fields of JSON requests, and `Sampling` are all made from this list.
    max_tokens: int | None = _field(_whole(1), DEFAULT_MAX_TOKENS, "The most tokens to generate.")
    temperature: float | None = _field(_not_negative, 0.0, "0 picks the likeliest token.")
    top_p: float | None = _field(
        partial(real_number, at_most=1), 1.0, "Sample from this much probability, after top_k."
    )
    top_k: int | None = _field(_whole(0), 0, "Sample from this many tokens; 0 for all.")
    repetition_penalty: float | None = _field(real_number, 1.0, "Above 1 discourages repeats.")
    seed: int | None = _field(_whole(0, 2**64 - 1), 0, "Fixes the random draws.")
    stop: str | Sequence[str] | None = _field(_stop_strings, (), "Strings that end the answer.")
    n: int = _field(_whole(1, MAX_SAMPLES), 1, "The number of answers, on one prefill.", default=1)
    logprobs: int | None = _field(
        _whole(0), None, "Give each token's log-probability, and this many of the top ones."
    )
    min_p: float | None = _field(
        partial(_not_negative, at_most=1),
        0.0,
        "Drop tokens less likely than this share of the likeliest.",
    )
    presence_penalty: float | None = _field(
        signed_number, 0.0, "Lowers the logit of each token that the answer has."
    )
    frequency_penalty: float | None = _field(
        signed_number, 0.0, "Lowers it once for each time that the answer has it."
    )
    logit_bias: Mapping[int, float] | None = _field(
        _logit_bias, {}, "Amounts to add to tokens' logits, by their ids.", hash=False
    )
    stop_token_ids: Sequence[int] | None = _field(
        _token_ids, (), "More tokens that end the answer."
    )
    ignore_eos: bool = _field(
        _flag, False, "Go on past the model's end-of-text tokens.", default=False
    )
    json_schema: Mapping[str, Any] | str | None = _field(
        _schema, None, "A JSON schema, or its text, that the answer must fit.", hash=False
    )
    regex: str | None = _field(
        _regex, None, "A regular expression that the whole answer must match."
    )
    choice: Sequence[str] | None = _field(_choices, None, "The texts that the answer may be.")
    min_tokens: int = _field(_whole(0), 0, "Nothing ends the answer before this many.", default=0)
    skip_special_tokens: bool = _field(
        _flag, True, "Leave special tokens out of the text.", default=True
    )

    def __post_init__(self) -> None:
        for field in SAMPLING_FIELDS:
            if (value := getattr(self, field.name)) is not None:
                set_fields(self, **{field.name: field.metadata["check"](field.name, value)})
        rules = [x for x in ("json_schema", "regex", "choice") if getattr(self, x) is not None]
        if len(rules := rules + ["min_tokens"] * bool(self.min_tokens)) > 1:
            raise ValueError(f"{rules[0]} and {rules[1]} both constrain the answer; give one")


SAMPLING_FIELDS = dataclasses.fields(SamplingParams)
SamplingParams.__doc__ = "\n        ".join(
    [str(SamplingParams.__doc__), *(f"{x.name}: {x.metadata['help']}" for x in SAMPLING_FIELDS)]
)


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
        backend: "pallas", "pallas-portable" or "xla".
        density: the share of dense causal attention's tiles that were computed for the prompt.
        estimated_recall: under `Adaptive`, the share of the prompt's attention that it expects to
            have kept. `max_density` can cut it below the `recall` that was asked for.
        logprobs: if asked for, each token's log-probability, before temperature and penalties.
        top_logprobs: likewise, for each token a dict from the likeliest ids to theirs.
        draft_tokens: how many tokens speculation drafted for it.
        accepted_tokens: how many of those it kept.
    """

    text: str | None
    token_ids: list[int]
    finish_reason: str
    prompt_tokens: int
    cached_tokens: int
    pattern: str
    backend: str
    density: float
    estimated_recall: float | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    draft_tokens: int = dataclasses.field(default=0, compare=False)
    accepted_tokens: int = dataclasses.field(default=0, compare=False)
    _token_spans: Sequence[tuple[int, int]] = dataclasses.field(
        default=(), repr=False, compare=False
    )
    _other_samples: tuple["Result", ...] = dataclasses.field(default=(), repr=False)

    @property
    def token_spans(self) -> Sequence[tuple[int, int]]:
        """Internal. The characters of `text` that each token wrote."""
        return self._token_spans

    @property
    def samples(self) -> list["Result"]:
        """The `n` answers to the prompt. The first is this one."""
        return [self, *self._other_samples]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ScoredContinuation:
    """What `LLM.score_continuations` says of one continuation.

    Attributes:
        token_ids: its tokens.
        logprobs: float32 [n], each token's log-probability given the context and those before it.
        is_greedy: whether each was the likeliest token in its place.
    """

    token_ids: list[int]
    logprobs: np.ndarray
    is_greedy: bool


_Decided: Any = dataclasses.make_dataclass(
    "_Decided",
    [
        (x.name, x.type, dataclasses.field(default_factory=partial(copy.copy, x.metadata["unset"])))
        for x in SAMPLING_FIELDS
    ],
    frozen=True,
    kw_only=True,
)


class Sampling(_Decided):
    """`SamplingParams` with every field decided."""

    @property
    def constrains(self) -> bool:
        return bool(self.min_tokens) or (self.json_schema, self.regex, self.choice) != (None,) * 3

    @functools.cached_property
    def penalizes(self) -> bool:
        """Whether anything changes the logits before the temperature does."""
        additive = self.presence_penalty or self.frequency_penalty or self.logit_bias
        return self.repetition_penalty != 1 or bool(additive)

    def check(self, vocab_size: int) -> None:
        for name, ids in (("logit_bias", self.logit_bias), ("stop_token_ids", self.stop_token_ids)):
            if max(ids, default=0) >= vocab_size:
                raise ValueError(
                    f"{name} has token id {max(ids)}, which is outside the vocabulary; ids run "
                    f"from 0 to {vocab_size - 1:,}"
                )
        if self.min_tokens > self.max_tokens:
            raise ValueError(
                f"min_tokens={self.min_tokens:,} is past max_tokens={self.max_tokens:,}; raise that"
            )
        if (self.logprobs or 0) > vocab_size:
            raise ValueError(
                f"logprobs={self.logprobs} must be {vocab_size:,} or less, the vocabulary's size"
            )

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
                min_p=fields.get("min_p"),
            )
        except ValueError as error:
            raise ValueError(f"generation_config.json: {error}") from None
        return cls(temperature=1.0)._under(params)

    def for_request(self, params: SamplingParams, room: int, seed: int) -> "Sampling":
        """These defaults under a request's own fields. A default length shrinks to fit `room`."""
        max_tokens = max(1, min(max(self.max_tokens, params.min_tokens or 0), room))
        return dataclasses.replace(self, max_tokens=max_tokens, seed=seed)._under(params)

    def _under(self, params: SamplingParams) -> "Sampling":
        given = {name: value for name, value in vars(params).items() if value is not None}
        return dataclasses.replace(self, **given)
